"""Shards: the training rows as compact arrays, in random parts that are spread over the workers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Protocol, Self

import numpy as np

from daskstack.data.block import Labels, RowAlignedArrays, RowFilter
from daskstack.data.hashing import hash_to_bucket, hash_to_uniform

INNER_FOLD_COUNT = 8
# The roles of a row in one fold's fit. The refit trains on the rows of every role.
TRAINING, VALIDATION, HELD_OUT = range(3)
_MIN_SHARD_COUNT = 8
_MANY_SHARDS = 256
_MAX_SHARD_ROWS = 640_000
_MAX_SHARD_VALUES = 32_000_000
_MAX_MERGED_RESULTS = 16
_VALIDATION_FRACTION = 0.05
_MIN_TRAINING_FRACTION = 0.45
_MAX_VALIDATION_ROWS = 500_000
# A wider table keeps the features with the most gain in the pilot model.
MAX_BINNED_FEATURES = 300
MAX_FIELDS = 96

# A result on the workers. As a task's input, also inside a list, it resolves to its value.
Handle = Any


class TaskRunner(Protocol):
    """The methods of `execution.executor.Executor` that staged training needs."""

    def map(
        self, name: str, function: Callable[..., Any], *inputs: Sequence[Any]
    ) -> list[Handle]: ...

    def map_evenly(
        self, name: str, function: Callable[..., Any], *inputs: Sequence[Any]
    ) -> list[Handle]: ...

    def submit(self, name: str, function: Callable[..., Any], *inputs: Any) -> Handle: ...

    def broadcast(self, name: str, value: Any) -> Handle: ...

    def tree_reduce(self, name: str, futures: Sequence[Handle]) -> Handle: ...

    def gather(self, futures: Sequence[Handle]) -> list[Any]: ...

    def result(self, future: Handle) -> Any: ...


@dataclass(frozen=True)
class StageRunner:
    """Runs the stages of one fit. Each stage's result passes through the client."""

    tasks: TaskRunner
    name: str  # of the tasks, on the dashboard
    should_stop: Callable[[], bool]
    # Called with a stage's key and its function. It may return the result from a checkpoint.
    run_stage: Callable[[object, Callable[[], Any]], Any]

    def map_shards(
        self, step: str, function: Callable[..., Any], *inputs: Any, is_even: bool = False
    ) -> list[Handle]:
        """Submit one task per shard. A list has one input per shard; other inputs are shared.

        `is_even` is for large shared inputs, whose worker would otherwise get most of the tasks.
        """
        count = next(len(value) for value in inputs if isinstance(value, list))
        columns = (value if isinstance(value, list) else [value] * count for value in inputs)
        submit = self.tasks.map_evenly if is_even else self.tasks.map
        return submit(f"{self.name}_{step}", function, *columns)

    def sum_shards(self, step: str, function: Callable[..., Any], *inputs: Any) -> Any:
        results = self.map_shards(step, function, *inputs)
        return self.tasks.result(self.tasks.tree_reduce(f"{self.name}_sum", results))

    def merge_results(
        self, merge: Callable[[Any, Any], Any], state: Handle, results: list[Handle]
    ) -> Handle:
        """Submit ``merge(state, sum of results)``. The last level of the sum is in that task."""
        if len(results) > _MAX_MERGED_RESULTS:
            results = [self.tasks.tree_reduce(f"{self.name}_sum", results)]
        return self.tasks.submit(f"{self.name}_merge", partial(_merge_sum, merge), state, results)

    def broadcast(self, value: Any) -> Handle:
        """A broadcast value has no dependencies, so Dask never repeats training to recover it."""
        return self.tasks.broadcast(f"{self.name}_state", value)


def _merge_sum(merge: Callable[[Any, Any], Any], state: Any, results: list[Any]) -> Any:
    return merge(state, reduce(operator.add, results))


def count_shards(row_count: int, feature_count: int) -> int:
    """Return a power of two that depends only on the table's shape, never on the cluster."""
    max_rows = min(_MAX_SHARD_ROWS, _MAX_SHARD_VALUES // min(feature_count, MAX_BINNED_FEATURES))
    count = max(_MIN_SHARD_COUNT, 1 << (max(0, row_count - 1) // max_rows).bit_length())
    # Beyond this count the scheduler is the bottleneck, so shards grow, to four times the size.
    return max(min(count, _MANY_SHARDS), count // 4)


@dataclass(frozen=True)
class Shard(RowAlignedArrays):
    """Rows in table order, under one `TableLayout`."""

    y: np.ndarray  # in the units of the layout's link
    weight: np.ndarray | None
    shard_id: np.ndarray
    role: np.ndarray
    inner_fold: np.ndarray  # the fold whose encodings the row reads
    source_fold: np.ndarray  # the fold whose sums it is added to
    residuals: np.ndarray  # the pilot model's, of shape (rows, outputs, 2): gradient and Hessian
    bins: np.ndarray  # (rows, binned features), one byte each
    codes: np.ndarray  # (rows, fields)


@dataclass(frozen=True)
class InnerSplit:
    """Assigns roles and inner folds row by row. It keeps groups whole and time in order."""

    training_filter: RowFilter
    seed: int
    validation_fraction: float
    # For time-ordered rows: where each inner fold after the first starts, then the validation rows.
    period_starts: np.ndarray | None = None
    time_gap: float = 0.0

    @classmethod
    def from_sample(
        cls, labels: Labels, training_filter: RowFilter, row_count: int, seed: int, gap: float
    ) -> Self:
        fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_ROWS / row_count)
        split = cls(training_filter, seed, fraction)
        if labels.time is not None:
            quantiles = np.linspace(0, 1 - fraction, INNER_FOLD_COUNT + 1)[1:]
            starts = np.quantile(_get_times(labels), quantiles, method="higher")
            split = cls(training_filter, seed, fraction, starts, gap)
        # A large group, or many rows with one time, would leave too few rows to train on.
        is_usable = (split.assign_roles(labels) == TRAINING).mean() >= _MIN_TRAINING_FRACTION
        return split if is_usable else replace(split, validation_fraction=0.0)

    @property
    def source_mask(self) -> np.ndarray:
        """For each inner fold, and last for new rows: the source folds that encode it."""
        shape = INNER_FOLD_COUNT + 1, INNER_FOLD_COUNT
        if self.period_starts is None:
            return ~np.eye(*shape, dtype=bool)
        return np.tri(*shape, k=-1, dtype=bool)

    def assign_roles(self, labels: Labels) -> np.ndarray:
        if self.period_starts is None or not self.validation_fraction:
            draws = hash_to_uniform(_get_units(labels), "validation", self.seed)
            roles = np.where(draws < self.validation_fraction, VALIDATION, TRAINING)
        else:
            times, start = _get_times(labels), self.period_starts[-1]
            # The gap may remove at most half of the training rows.
            end = max(start - self.time_gap, self.period_starts[INNER_FOLD_COUNT // 2 - 1])
            roles = np.select([times >= start, times >= end], [VALIDATION, HELD_OUT], TRAINING)
        if (bucket_mask := self.training_filter.bucket_mask) is not None:
            roles[~bucket_mask[labels.fold_bucket]] = HELD_OUT
        return roles.astype(np.uint8)

    def assign_folds(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's inner fold and source fold, which differ only within a time gap."""
        if self.period_starts is None:
            folds = hash_to_bucket(_get_units(labels), INNER_FOLD_COUNT, "inner", self.seed)
            return folds.astype(np.uint8), folds.astype(np.uint8)
        times, starts = _get_times(labels), self.period_starts[:-1]
        folds, sources = (
            np.searchsorted(starts, times + gap, "right") for gap in (0, self.time_gap)
        )
        return folds.astype(np.uint8), sources.astype(np.uint8)


def _get_units(labels: Labels) -> np.ndarray:
    return labels.position if labels.inner_group_id is None else labels.inner_group_id


def _get_times(labels: Labels) -> np.ndarray:
    assert labels.time is not None
    return np.nan_to_num(labels.time, nan=np.finfo(float).min)
