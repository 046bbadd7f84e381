"""A distributed group-by in which every task holds a bounded number of rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import pandas as pd

from daskstack.data.hashing import hash_to_bucket
from daskstack.execution.executor import Executor, Future

MAX_SHARD_ROWS = 1_000_000
_FAN_IN = 4

Combine = Callable[[pd.DataFrame], pd.DataFrame]


def reduce_by_key(
    executor: Executor, name: str, combine: Combine, tables: Sequence[Future], max_rows: list[int]
) -> list[Future]:
    """Merge `tables` into shards that share no value of the integer column ``"key"``.

    `combine` aggregates the rows that have equal keys, and `max_rows` bounds each table's length.
    Each level merges `_FAN_IN` tables and splits the result by hash until a shard is within
    `MAX_SHARD_ROWS`. For n tables that takes O(n log n) tasks, where a direct shuffle takes O(n²).
    """
    sharded_tables = [[table] for table in tables]
    while len(sharded_tables) > 1:
        starts = range(0, len(sharded_tables), _FAN_IN)
        max_rows = [sum(max_rows[start : start + _FAN_IN]) for start in starts]
        # A multiple of the previous count, so that each shard has one parent in each table.
        parent_count = len(sharded_tables[0])
        count = parent_count * max(1, math.ceil(max(max_rows) / (parent_count * MAX_SHARD_ROWS)))
        parents = [
            [shards[index % parent_count] for shards in sharded_tables[start : start + _FAN_IN]]
            for start in starts
            for index in range(count)
        ]
        indices = list(range(count)) * len(starts)
        futures = executor.map(name, partial(_merge_shard, combine, count), parents, indices)
        sharded_tables = [futures[start : start + count] for start in range(0, len(futures), count)]
    return sharded_tables[0]


def _merge_shard(
    combine: Combine, shard_count: int, tables: list[pd.DataFrame], shard_index: int
) -> pd.DataFrame:
    shards = [
        table[hash_to_bucket(table["key"].to_numpy(), shard_count, "reduce") == shard_index]
        for table in tables
    ]
    return combine(pd.concat(shards, ignore_index=True))
