"""Folds of whole grid cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.hashing import hash_integers, hash_to_bucket, to_canonical_keys
from daskstack.data.schema import ColumnName
from daskstack.data.tables import normalize_name
from daskstack.data.values import to_floats
from daskstack.errors import SettingError
from daskstack.folds.base import (
    CLUSTER_COUNT,
    BucketAssignment,
    FoldRule,
    Folds,
    SplitContext,
    SplitKeys,
    check_n_splits,
)
from daskstack.folds.kfold import assign_groups


@register_dataclass("spatial_folds")
@dataclass(frozen=True)
class SpatialFolds(FoldRule):
    """Hold out whole cells of a grid, so that spatial autocorrelation does not lower the loss.

    Parameters
    ----------
    columns : sequence of str
        The coordinate columns. They remain features.
    cell_size : float or sequence of float
        The side of a cell in the coordinates' unit: one value, or one for each column.
    n_splits : int, default=5

    Examples
    --------
    >>> from daskstack import SpatialFolds
    >>> SpatialFolds(["longitude", "latitude"], cell_size=0.5).n_splits
    5
    """

    columns: Sequence[ColumnName]
    cell_size: float | Sequence[float]
    n_splits: int = 5

    def __post_init__(self) -> None:
        check_n_splits(self.n_splits)
        sizes = np.atleast_1d(self.cell_size)
        is_valid = sizes.dtype.kind in "iuf" and len(sizes) in (1, len(self.key_columns))
        if not (self.key_columns and is_valid and (sizes > 0).all()):
            raise SettingError(
                "SpatialFolds needs coordinate columns and a positive cell_size, one for all or "
                f"one for each; got columns={self.columns!r} and cell_size={self.cell_size!r}."
            )

    @property
    def key_columns(self) -> tuple[ColumnName, ...]:
        columns = [self.columns] if isinstance(self.columns, str) else self.columns
        return tuple(map(normalize_name, columns))

    def assign_folds(self, context: SplitContext) -> Folds:
        fractions = np.full(self.n_splits, 1 / self.n_splits)
        cell_to_bucket = assign_groups(context, self._hash_grid_cells, fractions, "grid cells")
        test_mask = np.eye(self.n_splits, dtype=bool)

        def assign_buckets(keys: SplitKeys) -> BucketAssignment:
            cell = self._hash_grid_cells(keys)
            cluster = hash_to_bucket(cell, CLUSTER_COUNT, "cluster")
            return BucketAssignment(cell_to_bucket(cell), inner_group_id=cell, cluster_id=cluster)

        description = f"{self.n_splits} spatial folds"
        return Folds(description, "unseen locations", ~test_mask, test_mask, assign_buckets)

    def _hash_grid_cells(self, keys: SplitKeys) -> np.ndarray:
        cell, names = np.zeros(len(keys.y), np.uint64), self.key_columns
        for name, size in zip(names, np.resize(self.cell_size, len(names)), strict=True):
            index = np.floor(to_floats(keys.role_columns[name]).astype(np.float64) / size)
            cell = hash_integers(cell) + to_canonical_keys(pd.Series(index))
        return cell
