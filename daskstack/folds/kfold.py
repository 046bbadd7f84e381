"""Shuffled K-fold and holdout splits, stratified by class and keeping any groups whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import numpy as np
from scipy import sparse

from daskstack.data.hashing import hash_integers, hash_to_bucket, hash_to_uniform
from daskstack.errors import DataError, SettingError
from daskstack.folds.base import (
    BucketAssignment,
    FoldRule,
    Folds,
    SplitContext,
    SplitKeys,
    check_n_splits,
)

_CHUNK_ROWS = 1024
_PERMUTATION_COUNT = 16
# With more groups, a random assignment balances the folds well enough.
MAX_BALANCED_GROUPS = 100_000
# With cv="auto", the first fold holds out no more than these need: in all, and of the rarest class.
_COMBINER_ROWS, _COMBINER_CLASS_ROWS = 250_000, 5_000
_MIN_FIRST_FRACTION = 0.02

BucketFunction = Callable[[np.ndarray], np.ndarray]
GroupGetter = Callable[[SplitKeys], np.ndarray]


@dataclass(frozen=True)
class KFolds(FoldRule):
    n_splits: int = 5
    may_stop_early: bool = False

    def __post_init__(self) -> None:
        check_n_splits(self.n_splits)

    def assign_folds(self, context: SplitContext) -> Folds:
        if context.row_count < self.n_splits:
            raise DataError(
                f"Cannot make {self.n_splits} folds from {context.row_count} sample(s) with a "
                "target. Provide more rows, or lower cv."
            )
        count, description = self.n_splits, f"{self.n_splits} {{}} folds"
        test_mask, fractions = np.eye(count, dtype=bool), np.full(count, 1 / count)
        first_fraction = _choose_first_fraction(context) if self.may_stop_early else 1.0
        get_bucket = partial(_get_kfold_bucket, count, first_fraction)
        folds = _build_folds(context, description, test_mask, fractions, get_bucket)
        return replace(folds, may_stop_early=self.may_stop_early)


def _choose_first_fraction(context: SplitContext) -> float:
    """Return the fraction of the rows that the combiner needs. Other rows are better trained on."""
    rarest_count = context.class_counts[context.class_counts > 0].min()
    fractions = _COMBINER_ROWS / context.row_count, _COMBINER_CLASS_ROWS / rarest_count
    return float(max(_MIN_FIRST_FRACTION, *fractions))


def _get_kfold_bucket(count: int, first_fraction: float, rank: np.ndarray) -> np.ndarray:
    """The first fold gets at most `first_fraction` of the ranks, and the others equal shares."""
    if first_fraction >= 1 / count:
        return rank % count
    preceding_count = np.floor(rank * first_fraction + 0.5).astype(np.int64)
    later_bucket = 1 + (rank - preceding_count) % (count - 1)
    return np.where(_is_held_out(first_fraction, rank), 0, later_bucket)


def _is_held_out(fraction: float, rank: np.ndarray) -> np.ndarray:
    """Hold out evenly spaced ranks."""
    return np.floor((rank + 1) * fraction + 0.5) > np.floor(rank * fraction + 0.5)


@dataclass(frozen=True)
class Holdout(FoldRule):
    fraction: float

    def __post_init__(self) -> None:
        if not 0 < self.fraction < 1:
            raise SettingError(
                f"A holdout fraction must be between 0 and 1, but cv={self.fraction}. "
                "For K folds, pass an integer."
            )

    def assign_folds(self, context: SplitContext) -> Folds:
        description = f"blending on a {{}} holdout of {self.fraction:.0%}"
        test_mask = np.array([[False, True]])
        fractions = np.array([1 - self.fraction, self.fraction])
        get_bucket = partial(_is_held_out, self.fraction)
        return _build_folds(context, description, test_mask, fractions, get_bucket)


def _build_folds(
    context: SplitContext,
    template: str,
    test_mask: np.ndarray,
    fractions: np.ndarray,
    rank_to_bucket: BucketFunction,
) -> Folds:
    if context.roles.group is not None:
        group_to_bucket = assign_groups(context, attrgetter("group"), fractions, "groups")
        kind, subject, assign = (
            "grouped",
            "new groups",
            partial(_assign_buckets_by_group, group_to_bucket),
        )
    else:
        kind, subject = "stratified" if len(context.class_counts) > 1 else "shuffled", "new rows"
        assign = partial(
            _assign_buckets_by_rank, context.class_counts, context.seed, rank_to_bucket
        )
    description = template.format(kind)
    return Folds(description, subject, ~test_mask, test_mask, assign, keeps_groups_whole=True)


def _assign_buckets_by_group(group_to_bucket: BucketFunction, keys: SplitKeys) -> BucketAssignment:
    assert keys.group is not None
    return BucketAssignment(group_to_bucket(keys.group))


def _assign_buckets_by_rank(
    class_counts: np.ndarray, seed: int, rank_to_bucket: BucketFunction, keys: SplitKeys
) -> BucketAssignment:
    """Shuffle each class in chunks, concatenate the classes, and assign by the resulting rank.

    A chunk's permutation depends only on its index, so a partition needs only its own offsets.
    """
    n_classes = len(class_counts)
    label = keys.y.astype(np.intp) if n_classes > 1 else np.zeros(len(keys.y), np.intp)
    chunk, offset = np.divmod(keys.class_rank, _CHUNK_ROWS)
    hashes = hash_integers(np.arange(_PERMUTATION_COUNT * _CHUNK_ROWS), "fold", seed)
    permutations = hashes.reshape(_PERMUTATION_COUNT, _CHUNK_ROWS).argsort(axis=1)
    chunk_hash = hash_to_bucket(chunk * n_classes + label, hashes.size, "run", seed)
    permutation_index, rotation = np.divmod(chunk_hash, _CHUNK_ROWS)
    shuffled = permutations[permutation_index, (offset + rotation) % _CHUNK_ROWS]
    is_in_last_chunk = chunk == class_counts[label] // _CHUNK_ROWS
    for code in np.unique(label[is_in_last_chunk]):
        rows = is_in_last_chunk & (label == code)
        offsets = np.arange(class_counts[code] % _CHUNK_ROWS)
        shuffled[rows] = hash_integers(offsets, "last run", int(code), seed).argsort()[offset[rows]]
    class_starts = np.cumsum(class_counts) - class_counts
    return BucketAssignment(rank_to_bucket(class_starts[label] + chunk * _CHUNK_ROWS + shuffled))


@dataclass(frozen=True)
class GroupClassCounts:
    groups: np.ndarray | None  # sorted; None above MAX_BALANCED_GROUPS
    counts: sparse.csr_array  # by group and class

    @classmethod
    def from_keys(cls, get_group: GroupGetter, n_classes: int, keys: SplitKeys) -> GroupClassCounts:
        label = keys.y if n_classes > 1 else np.zeros(len(keys.y), np.intp)
        return _sum_counts(get_group(keys), label, np.ones(len(label)), n_classes)

    def __add__(self, other: GroupClassCounts) -> GroupClassCounts:
        if self.groups is None or other.groups is None:
            return self if self.groups is None else other
        counts = sparse.vstack([self.counts, other.counts], format="coo")
        groups = np.concatenate([self.groups, other.groups])
        return _sum_counts(groups[counts.row], counts.col, counts.data, counts.shape[1])


def assign_groups(
    context: SplitContext, get_group: GroupGetter, fractions: np.ndarray, noun: str
) -> BucketFunction:
    """Return a function from groups to buckets, whose sizes approximate `fractions`."""
    count = partial(GroupClassCounts.from_keys, get_group, len(context.class_counts))
    total = context.sum_partitions(count)
    if (groups := total.groups) is None:
        edges, seed = np.cumsum(fractions)[:-1], context.seed
        return lambda group: np.searchsorted(edges, hash_to_uniform(group, "fold", seed), "right")
    if len(groups) < len(fractions):
        raise DataError(
            f"There are only {len(groups)} {noun}, but the folds need at least "
            f"{len(fractions)}. Lower the number of folds (cv), or use more or smaller {noun}."
        )
    buckets = _balance_groups(groups, total.counts, fractions, context.seed)
    return lambda group: buckets[np.searchsorted(groups, group)]


def _sum_counts(
    group: np.ndarray, label: np.ndarray, count: np.ndarray, n_classes: int
) -> GroupClassCounts:
    groups, index = np.unique(group, return_inverse=True)
    if len(groups) > MAX_BALANCED_GROUPS:
        return GroupClassCounts(None, sparse.csr_array((0, n_classes)))
    shape = len(groups), n_classes
    return GroupClassCounts(groups, sparse.csr_array((count, (index, label)), shape=shape))


def _balance_groups(
    groups: np.ndarray, counts: sparse.csr_array, fractions: np.ndarray, seed: int
) -> np.ndarray:
    """Greedily assign each group, largest first, to the bucket with the least of its classes."""
    class_fractions = counts.data / counts.sum(axis=0)[counts.indices]
    group_size = np.maximum.reduceat(class_fractions, counts.indptr[:-1])
    # The jitter makes the seed matter even if all group sizes differ.
    jitter = 1 + hash_to_uniform(hash_integers(groups), "order", seed)
    class_loads, loads = np.zeros((counts.shape[1], len(fractions))), np.zeros(len(fractions))
    buckets = np.empty(len(groups), np.int16)
    for step, group in enumerate(np.argsort(-group_size * jitter, kind="stable")):
        entries = slice(counts.indptr[group], counts.indptr[group + 1])
        classes, load = counts.indices[entries], class_fractions[entries]
        remaining = len(groups) - step
        if remaining <= len(fractions) and (loads == 0).sum() >= remaining:
            bucket = loads.argmin()  # otherwise a bucket would stay empty
        else:
            cost = (load @ class_loads[classes] + load @ load / 2) / fractions
            bucket = (cost + loads * 1e-15).argmin()
        class_loads[classes, bucket] += load
        loads[bucket] += load.sum()
        buckets[group] = bucket
    return buckets
