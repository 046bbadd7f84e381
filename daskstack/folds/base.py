"""The interface of fold rules.

A rule assigns each row to a bucket, and states which buckets each split trains on and holds out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from daskstack.data.block import Labels
from daskstack.data.hashing import hash_to_bucket
from daskstack.data.partition import ColumnRoles
from daskstack.data.schema import ColumnName
from daskstack.errors import DataError, SettingError
from daskstack.limits import MAX_FOLDS

# Groups are hashed into clusters, which bounds the size of the confidence intervals' summaries.
CLUSTER_COUNT = 4096
# Errors are autocorrelated in time, so confidence intervals treat a period as one observation.
TIME_CLUSTER_COUNT = 100
# Meta folds partition the held-out rows to cross-fit the combiner.
MAX_META_FOLDS = 10
_HOLDOUT_META_FOLDS = 5


@dataclass(frozen=True)
class SplitKeys:
    """A rule's inputs for the labelled rows of one partition."""

    y: np.ndarray
    weight: np.ndarray | None
    group: np.ndarray | None
    role_columns: pd.DataFrame
    position: np.ndarray  # index among the table's labelled rows
    class_rank: np.ndarray  # index among the rows of the same class
    input_row: np.ndarray  # index among all rows, labelled or not


@dataclass(frozen=True)
class SplitContext:
    """A rule's access to the whole table."""

    roles: ColumnRoles
    input_row_count: int
    class_counts: np.ndarray  # one entry for regression
    seed: int
    # Sums a function of each partition's keys, on the workers.
    sum_partitions: Callable[[Callable[[SplitKeys], Any]], Any]
    # Calls a function of all keys and the features (None unless resident) on one worker.
    apply_to_table: Callable[[Callable[[list[SplitKeys], Any], Any]], Any]

    @property
    def row_count(self) -> int:
        return int(self.class_counts.sum())


@dataclass(frozen=True)
class BucketAssignment:
    """The fields of `Labels` that a rule determines."""

    fold_bucket: np.ndarray
    inner_group_id: np.ndarray | None = None
    time: np.ndarray | None = None
    cluster_id: np.ndarray | None = None


@dataclass(frozen=True)
class Folds:
    description: str
    generalizes_to: str  # what the held-out rows represent: "new rows", "new groups", ...
    train_mask: np.ndarray  # by split and bucket
    test_mask: np.ndarray
    assign_buckets: Callable[[SplitKeys], BucketAssignment]
    may_stop_early: bool = False
    splits_rows: bool = True
    keeps_groups_whole: bool = False  # by construction, so the audit need not count shared groups
    meta_fold_starts: np.ndarray | None = None  # start times; only for time-ordered folds
    gap: float = 0.0
    # If the buckets depend only on `Labels.time`: `assign_buckets` for those values.
    assign_times: Callable[[np.ndarray], BucketAssignment] | None = None

    @property
    def n_splits(self) -> int:
        return len(self.test_mask)

    @property
    def n_buckets(self) -> int:
        return int(self.test_mask.shape[1])

    @property
    def is_time_ordered(self) -> bool:
        return self.meta_fold_starts is not None

    @property
    def split_order(self) -> list[int]:
        """The order in which to run the splits: newest first if they are time-ordered."""
        return list(range(self.n_splits))[:: -1 if self.is_time_ordered else 1]

    def build_labels(self, keys: SplitKeys) -> Labels:
        assigned = self.assign_buckets(keys)
        inner_group, cluster, time = assigned.inner_group_id, assigned.cluster_id, assigned.time
        if inner_group is None and not self.is_time_ordered:
            inner_group = keys.group
        if keys.group is not None or cluster is None:
            cluster_key = keys.position if keys.group is None else keys.group
            cluster = hash_to_bucket(cluster_key, CLUSTER_COUNT, "cluster")
        bucket = assigned.fold_bucket.astype(np.min_scalar_type(self.n_buckets))
        cluster = cluster.astype(np.uint16)
        return Labels(keys.y, keys.weight, keys.position, bucket, cluster, inner_group, time)

    def get_fold_ids(self, labels: Labels) -> np.ndarray:
        """Return the first split that holds out each row, or -1."""
        first_split = np.where(self.test_mask.any(axis=0), self.test_mask.argmax(axis=0), -1)
        return first_split.astype(np.int16)[labels.fold_bucket]

    def get_meta_fold_ids(self, labels: Labels, splits_run: int) -> np.ndarray:
        if self.meta_fold_starts is not None:
            assert labels.time is not None
            following = np.searchsorted(self.meta_fold_starts, labels.time, "right")
            return following.astype(np.int16) - 1
        if splits_run == 1:
            return (labels.cluster_id % _HOLDOUT_META_FOLDS).astype(np.int16)
        return self.get_fold_ids(labels) % MAX_META_FOLDS

    def get_meta_train_mask(self, splits_run: int) -> np.ndarray:
        """Return, for each meta fold, the meta folds on which its combiner is fitted."""
        if self.meta_fold_starts is not None:
            return np.tri(len(self.meta_fold_starts), k=-1, dtype=bool)
        count = _HOLDOUT_META_FOLDS if splits_run == 1 else min(splits_run, MAX_META_FOLDS)
        return ~np.eye(count, dtype=bool)


class FoldRule(ABC):
    groups_are_features: ClassVar[bool] = False

    @property
    def key_columns(self) -> tuple[ColumnName, ...]:
        """The columns that the rule reads."""
        return ()

    @property
    def excluded_columns(self) -> tuple[ColumnName, ...]:
        """The key columns that are not features."""
        return ()

    @abstractmethod
    def assign_folds(self, context: SplitContext) -> Folds: ...


def check_n_splits(n_splits: object, minimum: int = 2) -> None:
    if not isinstance(n_splits, int | np.integer) or not minimum <= n_splits <= MAX_FOLDS:
        raise SettingError(
            f"The number of folds (cv, n_splits) must be an integer from {minimum} to "
            f"{MAX_FOLDS:,}, not {n_splits!r}."
        )


def make_group_leakage_error(group_count: int, description: str) -> DataError:
    return DataError(
        f"These folds ({description}) put {group_count:,} groups on both sides of a split, which "
        "leaks. Use cv=5, GroupKFold or another rule that keeps groups whole, or omit groups."
    )
