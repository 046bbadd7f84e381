"""Forward-chaining folds, which train on earlier rows and hold out later ones."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.hashing import hash_to_uniform
from daskstack.data.schema import ColumnName
from daskstack.data.tables import normalize_name
from daskstack.data.values import (
    decode_categorical,
    infer_kind,
    to_floats,
    to_seconds,
    to_timestamps,
)
from daskstack.errors import DataError, SettingError
from daskstack.folds.base import (
    MAX_META_FOLDS,
    TIME_CLUSTER_COUNT,
    BucketAssignment,
    FoldRule,
    Folds,
    SplitContext,
    SplitKeys,
    check_n_splits,
)

# The period boundaries are quantiles of a sample of this size.
SAMPLE_ROWS = 200_000


@register_dataclass("time_folds")
@dataclass(frozen=True)
class TimeFolds(FoldRule):
    """Train on the past and predict what follows.

    Time is divided into ``n_splits + 1`` periods of about equal row count; equal timestamps stay
    together. The first period only trains. Rows without a time train only in the refit.

    Parameters
    ----------
    column : str
        A column of dates or numbers. It remains a feature.
    n_splits : int, default=5
    gap : number, str or timedelta, default=0
        The time to exclude before each held-out period: a number in the column's unit, or a
        duration such as ``"60D"`` for dates.

    Examples
    --------
    >>> from daskstack import TimeFolds
    >>> TimeFolds("date", gap="7D")
    TimeFolds(column='date', n_splits=5, gap='7D')
    """

    column: ColumnName
    n_splits: int = 5
    gap: float | str | datetime.timedelta = 0

    groups_are_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_n_splits(self.n_splits, minimum=1)
        object.__setattr__(self, "column", normalize_name(self.column))

    @property
    def key_columns(self) -> tuple[ColumnName, ...]:
        return (self.column,)

    def assign_folds(self, context: SplitContext) -> Folds:
        fraction = SAMPLE_ROWS / context.row_count
        sample = context.sum_partitions(partial(self._sample_times, fraction))
        times = np.sort(np.concatenate([times for times, _ in sample]))
        if len(np.unique(times)) <= self.n_splits:
            # The sample can miss rare times, so only the whole column justifies an error.
            earliest = np.unique(context.sum_partitions(self._list_earliest_times))
            times = np.sort(np.append(times, np.setdiff1d(earliest[: self.n_splits + 1], times)))
        starts = _find_boundaries(times, self.n_splits + 1)
        if len(starts) < self.n_splits:
            raise DataError(
                f"Column {self.column!r} has {len(np.unique(times))} distinct times, too few for "
                f"{self.n_splits} folds after a first training period. Lower n_splits (--cv)."
            )
        gap = self._parse_gap(any(is_temporal for _, is_temporal in sample))
        edges = np.unique(np.concatenate([starts, starts - gap]))
        # The last bucket holds the rows without a time.
        bucket_starts = np.concatenate([[-np.inf], edges, [np.nan]])
        ends = np.append(starts[1:], np.inf)
        assign_times = partial(_assign_times, edges, _find_boundaries(times, TIME_CLUSTER_COUNT))
        return Folds(
            f"{self.n_splits} time folds on {self.column!r}",
            "later times",
            bucket_starts < (starts - gap)[:, None],
            (bucket_starts >= starts[:, None]) & (bucket_starts < ends[:, None]),
            partial(self._assign_buckets, assign_times),
            meta_fold_starts=compute_meta_fold_starts(times, starts),
            gap=gap,
            assign_times=assign_times,
        )

    def _parse_gap(self, is_temporal: bool) -> float:
        try:
            gap, is_duration = float(self.gap), False  # type: ignore[arg-type]
        except (TypeError, ValueError):
            try:
                gap, is_duration = pd.Timedelta(self.gap).total_seconds(), True
            except ValueError:
                gap, is_duration = -1.0, is_temporal
        if not gap >= 0 or (gap and is_duration != is_temporal):
            expected = (
                'a duration such as "60D"' if is_temporal else "a number, in the column's unit"
            )
            raise SettingError(f"The gap on {self.column!r} must be {expected}, not {self.gap!r}.")
        return gap

    def _read_times(self, keys: SplitKeys) -> tuple[np.ndarray, bool]:
        """Return the times as floats, and whether they are dates or durations (in seconds)."""
        values = decode_categorical(keys.role_columns[self.column])
        kind = infer_kind(values) if values.notna().any() else None
        if kind in ("date", "text"):
            return to_seconds(to_timestamps(values)), True
        if kind == "duration":
            return to_seconds(pd.to_timedelta(values)), True
        numbers = to_floats(values).astype(np.float64)
        return np.where(np.isfinite(numbers), numbers, np.nan), False

    def _sample_times(self, fraction: float, keys: SplitKeys) -> list[tuple[np.ndarray, bool]]:
        times, is_temporal = self._read_times(keys)
        is_sampled = hash_to_uniform(keys.position, "time") < fraction
        return [(times[is_sampled & ~np.isnan(times)], is_temporal)]

    def _list_earliest_times(self, keys: SplitKeys) -> list[float]:
        times, _ = self._read_times(keys)
        return list(np.unique(times[~np.isnan(times)])[: self.n_splits + 1])

    def _assign_buckets(
        self, assign_times: Callable[[np.ndarray], BucketAssignment], keys: SplitKeys
    ) -> BucketAssignment:
        return assign_times(self._read_times(keys)[0])


def _assign_times(
    edges: np.ndarray, cluster_edges: np.ndarray, times: np.ndarray
) -> BucketAssignment:
    bucket = np.where(np.isnan(times), len(edges) + 1, np.searchsorted(edges, times, "right"))
    cluster = np.searchsorted(cluster_edges, times, "right")
    return BucketAssignment(bucket, time=times, cluster_id=cluster)


def compute_meta_fold_starts(sorted_times: np.ndarray, fold_starts: np.ndarray) -> np.ndarray:
    """The first fold is subdivided, so that few rows lack earlier ones to fit the combiner on."""
    starts = fold_starts[:: -(-len(fold_starts) // MAX_META_FOLDS)]
    is_in_first = (sorted_times >= starts[0]) & (sorted_times < np.append(starts, np.inf)[1])
    return np.unique(np.concatenate([starts, _find_boundaries(sorted_times[is_in_first], 4)]))


def _find_boundaries(sorted_times: np.ndarray, period_count: int) -> np.ndarray:
    """Return the distinct times that divide the rows into at most `period_count` even periods."""
    distinct, offsets = np.unique(sorted_times, return_index=True)
    period_count, indices = min(period_count, len(distinct)), [0]
    for period in range(1, period_count):
        nearest = int(np.abs(offsets - len(sorted_times) * period / period_count).argmin())
        indices.append(min(max(nearest, indices[-1] + 1), len(distinct) - period_count + period))
    return distinct[indices[1:]]
