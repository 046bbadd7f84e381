"""Exact checks of the folds: their sizes, classes and weights, and the groups that they share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskstack.data.hashing import hash_integers
from daskstack.data.partition import Partition
from daskstack.errors import DataError
from daskstack.folds.base import Folds, make_group_leakage_error
from daskstack.folds.block_builder import BlockBuilder, PartitionInfo, read_split_keys


@dataclass(frozen=True)
class FoldCounts:
    row_counts: np.ndarray  # by bucket and class
    weights: np.ndarray  # by bucket
    target_min: float
    target_max: float
    weighted_target_sum: float
    digest: int  # of the assignment of rows to buckets, for checkpoint keys

    @classmethod
    def from_partition(
        cls, builder: BlockBuilder, partition: Partition, location: PartitionInfo
    ) -> FoldCounts:
        labels, n_buckets = builder.build_labels(partition, location), builder.folds.n_buckets
        y, bucket = labels.y, labels.fold_bucket.astype(np.intp)
        width = max(1, builder.target.n_classes)
        counts = np.bincount(bucket * width + (y if width > 1 else 0), minlength=n_buckets * width)
        return cls(
            counts.reshape(n_buckets, width),
            np.bincount(bucket, labels.weight, n_buckets).astype(float),
            float(y.min()) if len(y) else np.inf,
            float(y.max()) if len(y) else -np.inf,
            float(y.sum() if labels.weight is None else y @ labels.weight),
            int(hash_integers(labels.position * n_buckets + bucket).sum()),
        )

    def __add__(self, other: FoldCounts) -> FoldCounts:
        return FoldCounts(
            self.row_counts + other.row_counts,
            self.weights + other.weights,
            min(self.target_min, other.target_min),
            max(self.target_max, other.target_max),
            self.weighted_target_sum + other.weighted_target_sum,
            (self.digest + other.digest) % 2**64,
        )

    def to_audit(self, folds: Folds, shared_group_count: int | None) -> FoldAudit:
        mean = self.weighted_target_sum / self.weights.sum() if self.weights.any() else 0.0
        mean = float(f"{mean:.9g}")  # the last digits depend on the partitioning
        return FoldAudit(
            self.row_counts.sum(axis=0),
            folds.train_mask @ self.row_counts,
            folds.test_mask @ self.row_counts,
            (self.target_min, mean, self.target_max),
            shared_group_count,
            self.digest,
            bool((np.vstack([folds.train_mask, folds.test_mask]) @ self.weights).all()),
        )


@dataclass(frozen=True)
class FoldAudit:
    """Row counts are by class. Regression has one class."""

    class_counts: np.ndarray
    train_counts: np.ndarray  # by split and class
    test_counts: np.ndarray
    target_range: tuple[float, float, float]  # minimum, mean, maximum
    shared_group_count: int | None  # None without groups
    digest: int
    has_weight_in_every_fold: bool

    @property
    def fold_sizes(self) -> list[tuple[int, int]]:
        """The numbers of training and held-out rows of each split."""
        train_sizes, test_sizes = self.train_counts.sum(axis=1), self.test_counts.sum(axis=1)
        return list(zip(train_sizes.tolist(), test_sizes.tolist(), strict=True))

    def validate_folds(self, folds: Folds) -> None:
        if not folds.splits_rows:
            return
        for purpose, counts in (("train on", self.train_counts), ("hold out", self.test_counts)):
            if len(empty_folds := np.flatnonzero(counts.sum(axis=1) == 0)):
                raise DataError(
                    f"Fold {empty_folds[0]} has no rows to {purpose} ({folds.description}). "
                    "Use fewer folds, a smaller gap or more data."
                )
        if not self.has_weight_in_every_fold:
            raise DataError(
                "The sample weights are all zero in a fold. Give more rows a weight above zero."
            )
        if self.shared_group_count and not folds.is_time_ordered:
            raise make_group_leakage_error(self.shared_group_count, folds.description)


def list_group_buckets(
    builder: BlockBuilder, partition: Partition, location: PartitionInfo
) -> pd.DataFrame:
    """Return the partition's distinct pairs of group key and fold bucket."""
    keys = read_split_keys(builder.roles, builder.target, partition, location)
    bucket = builder.folds.build_labels(keys).fold_bucket
    return pd.DataFrame({"key": keys.group, "bucket": bucket}).drop_duplicates(ignore_index=True)


def count_shared_groups(builder: BlockBuilder, pairs: pd.DataFrame) -> int:
    """Count the groups on both sides of any split. `pairs` has every bucket of its groups."""
    pairs = pairs[pairs["key"].duplicated(keep=False)]
    group, bucket = pd.factorize(pairs["key"])[0], pairs["bucket"].to_numpy()
    is_shared = np.zeros(len(pairs), bool)
    for train, test in zip(builder.folds.train_mask, builder.folds.test_mask, strict=True):
        is_in_train = np.bincount(group[train[bucket]], minlength=len(pairs)) > 0
        is_shared |= is_in_train & (np.bincount(group[test[bucket]], minlength=len(pairs)) > 0)
    return int(is_shared.sum())
