"""The training strategies. To add one, add a `STRATEGIES` entry, with a subclass if needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskstack.data.block import BlockStream
from daskstack.learners.base import FitOptions, Learner, Model
from daskstack.learners.sharded import fit_shards
from daskstack.learners.staged.shards import count_shards
from daskstack.limits import MAX_LIGHTGBM_ROWS

_MIN_SHARD_ROWS = 1_000
# A staged refit only continues a fold's model, for this fraction of the time of a fit.
STAGED_REFIT_COST = 0.25


@dataclass(frozen=True)
class Strategy:
    """By default, one task trains one model on all training rows."""

    reason: str = "its rows fit on one worker"  # shown where this is a learner's first choice
    gathers_rows: bool = True  # it keeps its rows, or their bins, in memory
    spills_rows: bool = False  # Dask holds its rows, so a task needs one block if workers can spill
    is_sharded: bool = False  # its tasks return lists of models, which are averaged
    spans_workers: bool = False  # each shard is on its own worker, and the model depends on them
    has_predictable_time: bool = False

    def list_shard_counts(
        self, row_count: int, feature_count: int, threads: int, workers: int
    ) -> Sequence[int]:
        """Return the possible numbers of row shards, best first."""
        return [1]

    def train_models(
        self, learner: Learner, rows: BlockStream, options: FitOptions, *shards: Any
    ) -> list[Model]:
        """Train inside one task. `shards` are the shard count and this task's shard indices."""
        return [learner.fit(rows, options)]


class IncrementalStrategy(Strategy):
    def train_models(
        self, learner: Learner, rows: BlockStream, options: FitOptions, *shards: Any
    ) -> list[Model]:
        return [learner.fit_incrementally(rows, options)]


class DataParallelStrategy(Strategy):
    def list_shard_counts(
        self, row_count: int, feature_count: int, threads: int, workers: int
    ) -> Sequence[int]:
        return range(workers, 1, -1)


class StagedStrategy(Strategy):
    def list_shard_counts(
        self, row_count: int, feature_count: int, threads: int, workers: int
    ) -> Sequence[int]:
        return [count_shards(row_count, feature_count)]


class ShardedStrategy(Strategy):
    def list_shard_counts(
        self, row_count: int, feature_count: int, threads: int, workers: int
    ) -> Sequence[int]:
        minimum = row_count // MAX_LIGHTGBM_ROWS + 2
        maximum = max(minimum, row_count // _MIN_SHARD_ROWS)
        counts = np.unique(np.geomspace(minimum, maximum, 400).astype(int))
        # Round up to a multiple of the thread count, so that no thread idles in the last wave.
        return np.where(threads < counts, -(-counts // threads) * threads, counts).tolist()

    def train_models(
        self, learner: Learner, rows: BlockStream, options: FitOptions, *shards: Any
    ) -> list[Model]:
        return fit_shards(learner, rows, options, *shards)


STRATEGIES: dict[str, Strategy] = {
    "whole": Strategy(),
    "binned": Strategy("its bins fit on one worker"),
    "prefit": Strategy("it is already fitted", gathers_rows=False),
    "moments": Strategy(
        "sufficient statistics solve it exactly", gathers_rows=False, has_predictable_time=True
    ),
    "dask": Strategy("it trains on Dask collections", gathers_rows=False, spills_rows=True),
    "incremental": IncrementalStrategy(gathers_rows=False),
    "data-parallel": DataParallelStrategy(gathers_rows=False, spans_workers=True),
    "staged": StagedStrategy("it trains across all workers", gathers_rows=False),
    "sharded": ShardedStrategy(is_sharded=True),
}
