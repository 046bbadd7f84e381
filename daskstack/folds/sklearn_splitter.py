"""Folds from a scikit-learn splitter or from index pairs, and the two rules that do not split."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from daskstack.data.schema import ColumnName
from daskstack.data.tables import concat_rows
from daskstack.data.values import decode_categorical
from daskstack.errors import DataError, SettingError
from daskstack.folds.base import (
    TIME_CLUSTER_COUNT,
    BucketAssignment,
    FoldRule,
    Folds,
    SplitContext,
    SplitKeys,
    make_group_leakage_error,
)
from daskstack.folds.time import compute_meta_fold_starts
from daskstack.limits import MAX_FOLDS, MAX_SPLITTER_ROWS

# A row's membership in one split. Zero means that the split does not use the row.
_TRAIN, _TEST = 1, 2


@dataclass(frozen=True)
class SplitterFolds(FoldRule):
    splitter: Any  # has `split`, or is a list of (train, test) indices into the input

    @property
    def is_predefined(self) -> bool:
        """Whether the folds refer to particular rows, and so apply to no other table."""
        return not hasattr(self.splitter, "split") or hasattr(self.splitter, "test_fold")

    @property
    def name(self) -> str:
        return type(self.splitter).__name__ if hasattr(self.splitter, "split") else "index pairs"

    def assign_folds(self, context: SplitContext) -> Folds:
        if context.input_row_count > MAX_SPLITTER_ROWS:
            raise DataError(
                f"Folds from {self.name} need all labels on one worker, and are limited to "
                f"{MAX_SPLITTER_ROWS:,} rows. Use cv=5, TimeFolds or ColumnFolds."
            )
        group, row_count = context.roles.group, context.row_count
        task = partial(self._compute_buckets, group, context.input_row_count, context.seed)
        buckets, memberships, starts = context.apply_to_table(task)
        subject = "new rows" if group is None else "new groups"
        if starts is not None:
            positions = np.arange(0, row_count, max(1, row_count // 10_000))
            subject, starts = "later times", compute_meta_fold_starts(positions, starts)
        return Folds(
            f"{len(memberships)} folds from {self.name}",
            subject,
            memberships == _TRAIN,
            memberships == _TEST,
            partial(_look_up_buckets, buckets, starts is not None),
            keeps_groups_whole=True,
            meta_fold_starts=starts,
            gap=float(getattr(self.splitter, "gap", 0)),
        )

    def _compute_buckets(
        self, group: ColumnName | None, input_rows: int, seed: int, keys: list[SplitKeys], X: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return row buckets, memberships by split and bucket, and time-ordered test starts."""
        groups = None
        if group is not None:
            values = concat_rows([part.role_columns[[group]] for part in keys])[group]
            hashes = np.concatenate([np.asarray(part.group) for part in keys])
            _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
            # With codes in value order, a group splitter breaks ties as it would on the values.
            distinct = decode_categorical(values.iloc[first])
            groups = pd.factorize(distinct, sort=True, use_na_sentinel=False)[0][inverse]
        buckets = np.zeros(sum(len(part.y) for part in keys), np.int64)
        memberships = np.zeros((0, 1), np.int8)
        starts, is_ordered = [], True
        for split in islice(self._iter_splits(input_rows, seed, keys, X, groups), MAX_FOLDS + 1):
            train, test = np.flatnonzero(split == _TRAIN), np.flatnonzero(split == _TEST)
            if groups is not None and len(shared := np.intersect1d(groups[train], groups[test])):
                raise make_group_leakage_error(len(shared), self.name)
            is_ordered = is_ordered and bool(len(train) and len(test) and train[-1] < test[0])
            starts.append(test[:1])
            # Subdivide the buckets by the three possible memberships in this split.
            buckets, codes = pd.factorize(buckets * 3 + split, sort=True)
            memberships = np.vstack([memberships[:, codes // 3], (codes % 3).astype(np.int8)])
        if not 1 <= len(memberships) <= MAX_FOLDS:
            raise SettingError(f"cv must give 1 to {MAX_FOLDS:,} splits, and {self.name} does not.")
        test_starts = np.unique(np.concatenate(starts)) if is_ordered and len(starts) > 1 else None
        return buckets.astype(np.min_scalar_type(memberships.shape[1])), memberships, test_starts

    def _iter_splits(
        self, row_count: int, seed: int, keys: list[SplitKeys], X: Any, groups: np.ndarray | None
    ) -> Iterator[np.ndarray]:
        """Yield the membership of each labelled row, for each split."""
        y = np.concatenate([part.y for part in keys])
        pairs, labelled_rows = self.splitter, np.concatenate([part.input_row for part in keys])
        if hasattr(self.splitter, "test_fold"):  # predefined for every input row
            pairs = self.splitter.split()
        elif hasattr(self.splitter, "split"):
            splitter = copy.deepcopy(self.splitter)
            if getattr(splitter, "random_state", seed) is None:
                splitter.random_state = seed
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The groups parameter is ignored")
                pairs = splitter.split(np.empty((len(y), 0)) if X is None else X, y, groups)
            row_count, labelled_rows = len(y), np.arange(len(y))
        try:
            for train, test in pairs:
                membership = np.zeros(row_count, np.int8)
                membership[np.asarray(train)] = _TRAIN
                if membership[np.asarray(test)].any():
                    raise ValueError("a split holds out rows that it also trains on, which leaks")
                membership[np.asarray(test)] = _TEST
                yield membership[labelled_rows]
        except (ValueError, IndexError, TypeError) as error:
            raise SettingError(f"The folds from {self.name} cannot be used: {error}") from error


def _look_up_buckets(buckets: np.ndarray, is_ordered: bool, keys: SplitKeys) -> BucketAssignment:
    if not is_ordered:
        return BucketAssignment(buckets[keys.position])
    time, cluster = keys.position.astype(float), keys.position * TIME_CLUSTER_COUNT // len(buckets)
    return BucketAssignment(buckets[keys.position], time=time, cluster_id=cluster)


@dataclass(frozen=True)
class Prefit(FoldRule):
    """The models are already fitted, so every row is held out."""

    def assign_folds(self, context: SplitContext) -> Folds:
        description, mask = "prefit models on all rows", np.ones((1, 1), bool)
        assign = partial(_assign_single_bucket, None)
        return Folds(description, "these rows", ~mask, mask, assign, splits_rows=False)


@dataclass(frozen=True)
class NoFolds(FoldRule):
    """Every row trains, for a refit that keeps the weights. Inner splits still follow `rule`."""

    rule: FoldRule | None = None

    @property
    def key_columns(self) -> tuple[ColumnName, ...]:
        return () if self.rule is None else self.rule.key_columns

    def assign_folds(self, context: SplitContext) -> Folds:
        try:
            inner = None if self.rule is None else self.rule.assign_folds(context)
        except DataError:  # too few distinct times or grid cells
            inner = None
        mask, assign = np.ones((1, 1), bool), partial(_assign_single_bucket, inner)
        folds = Folds("no folds", "", mask, ~mask, assign, splits_rows=False)
        if inner is None:
            return folds
        return replace(folds, meta_fold_starts=inner.meta_fold_starts, gap=inner.gap)


def _assign_single_bucket(inner: Folds | None, keys: SplitKeys) -> BucketAssignment:
    bucket = np.zeros(len(keys.y), np.uint8)
    if inner is None:
        return BucketAssignment(bucket)
    return replace(inner.assign_buckets(keys), fold_bucket=bucket)
