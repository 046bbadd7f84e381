"""Folds that are defined by the values of a column."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.hashing import to_canonical_keys
from daskstack.data.schema import ColumnName
from daskstack.data.tables import normalize_name
from daskstack.data.values import decode_categorical
from daskstack.errors import DataError
from daskstack.folds.base import BucketAssignment, FoldRule, Folds, SplitContext, SplitKeys
from daskstack.limits import MAX_FOLDS


@register_dataclass("column_folds")
@dataclass(frozen=True)
class ColumnFolds(FoldRule):
    """One fold for each value of a column, in sorted order. Rows without a value only train.

    Parameters
    ----------
    column : str
        The column of fold labels. It is not used as a feature.

    Examples
    --------
    >>> from daskstack import ColumnFolds
    >>> ColumnFolds("hospital")
    ColumnFolds(column='hospital')
    """

    column: ColumnName

    def __post_init__(self) -> None:
        object.__setattr__(self, "column", normalize_name(self.column))

    @property
    def key_columns(self) -> tuple[ColumnName, ...]:
        return (self.column,)

    @property
    def excluded_columns(self) -> tuple[ColumnName, ...]:
        return self.key_columns

    def assign_folds(self, context: SplitContext) -> Folds:
        values = dict(context.sum_partitions(self._list_distinct_values))
        if not 2 <= len(values) <= MAX_FOLDS:
            raise self._make_count_error(len(values))
        fold_keys = np.array(sorted(values, key=values.__getitem__), dtype=np.uint64)
        # The last bucket holds the rows without a value.
        test_mask = np.eye(len(values), len(values) + 1, dtype=bool)
        description = f"{len(values)} folds from {self.column!r}"
        assign = partial(self._assign_buckets, fold_keys)
        return Folds(description, f"new values of {self.column!r}", ~test_mask, test_mask, assign)

    def _list_distinct_values(self, keys: SplitKeys) -> list[tuple[int, Any]]:
        values = decode_categorical(keys.role_columns[self.column]).dropna().drop_duplicates()
        if len(values) > MAX_FOLDS:
            raise self._make_count_error(len(values))
        return list(zip(to_canonical_keys(values).tolist(), values.tolist(), strict=True))

    def _assign_buckets(self, fold_keys: np.ndarray, keys: SplitKeys) -> BucketAssignment:
        key = to_canonical_keys(keys.role_columns[self.column])
        bucket = pd.Index(fold_keys).get_indexer(key) % (len(fold_keys) + 1)  # -1 is missing
        # With two folds, the training rows have one value, so an inner split cannot group by it.
        return BucketAssignment(bucket, inner_group_id=key if len(fold_keys) > 2 else None)

    def _make_count_error(self, count: int) -> DataError:
        return DataError(
            f"Column {self.column!r} gives {count:,} folds, but there must be 2 to {MAX_FOLDS:,}. "
            "To keep the rows of each value in one fold, pass the column as groups."
        )
