import numpy as np
import pandas as pd

from daskstack.execution import keyed_reduction
from daskstack.execution.factory import open_executor


def test_shards_are_exact_and_bounded(monkeypatch):
    monkeypatch.setattr(keyed_reduction, "MAX_SHARD_ROWS", 1000)
    table = pd.DataFrame({"key": np.random.default_rng(0).integers(30_000, size=20_000), "n": 1})
    input_lengths = []

    def sum_by_key(rows):
        input_lengths.append(len(rows))
        return rows.groupby("key", as_index=False).sum()

    parts = [table[start : start + 500] for start in range(0, len(table), 500)]
    with open_executor(None) as executor:
        futures = executor.map("copy", pd.DataFrame.copy, parts)
        shards = keyed_reduction.reduce_by_key(executor, "sum", sum_by_key, futures, [500] * 40)
        actual = pd.concat(executor.gather(shards)).set_index("key").sort_index()
    pd.testing.assert_frame_equal(actual, table.groupby("key").sum())
    assert max(input_lengths) < 1200
