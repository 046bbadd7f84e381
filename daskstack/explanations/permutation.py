"""The general method: Shapley values of any function, from seeded antithetic permutations.

A path starts at a reference row and replaces its values with the row's, one feature at a time.
Each change in the output goes to the replaced feature, so the changes sum to the output minus the
reference's. Each reference has two paths, in opposite orders, which is exact for a function whose
interactions are pairwise. All rows take the same paths.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from daskstack.data.features import Features, StoredFeatures
from daskstack.data.hashing import hash_integers
from daskstack.data.schema import ColumnName
from daskstack.data.tables import Table, concat_rows
from daskstack.errors import DataError
from daskstack.explanations.attribution import Attribution

_MAX_REFERENCES = 16
# Each segment of a path costs one more evaluation, of its start.
_MIN_SEGMENT_STEPS = 8
_MAX_BATCH_ROWS, _MAX_BATCH_VALUES = 65_536, 4_000_000
# The features of all paths after a step, and the index of the column that each path has replaced.
_Steps = Iterator[tuple[Features, np.ndarray]]


def count_references(column_count: int, max_evaluations: int) -> int:
    """Return the power of two that keeps a row's paths within `max_evaluations`, or else 1."""
    affordable = max(1, max_evaluations // (2 * max(1, column_count)))
    return min(_MAX_REFERENCES, 1 << affordable.bit_length() - 1)


def compute_permutation_shap(
    function: Callable[[Features], np.ndarray],
    features: Features,
    references: Features,
    names: Sequence[ColumnName] | None = None,
) -> Attribution:
    """Attribute `function` to the columns `names`, which must be all that it reads.

    `function` returns shape (rows, outputs). With ``names=None`` it may call `Features.to_table`.
    """
    outputs = function(references)
    is_finite = np.isfinite(outputs).all(axis=1)
    if not is_finite.any():
        raise DataError("Its output is NaN or infinity for every reference row.")
    references, base = references.take(np.flatnonzero(is_finite)), outputs[is_finite].mean(axis=0)
    is_sparse = names is None and features.schema.container == "sparse"
    names = features.schema.names if names is None else names
    if not names:
        return Attribution.from_constant(base, len(features), 0)
    keys = hash_integers(np.arange(len(references) * len(names)), "permutation")
    orders = keys.reshape(len(references), -1).argsort()
    orders = np.vstack([orders, orders[:, ::-1]])
    batch_size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // len(names)) // len(orders))
    values = np.zeros((len(features), len(names), len(base)))
    for start in range(0, len(features), batch_size):
        rows = slice(start, start + batch_size)
        batch = features.take(rows)
        if is_sparse:
            _add_changes(function, _iter_sparse_steps(batch, orders), values[rows])
            continue
        sources = _PathSources(batch, references, names)
        segment_count = max(1, min(batch_size // len(batch), len(names) // _MIN_SEGMENT_STEPS))
        for count in (segment_count, 1):
            if _add_changes(function, _iter_dense_steps(sources, orders, count), values[rows]):
                break
    return Attribution(base, values.transpose(2, 0, 1) / len(orders))


def _add_changes(
    function: Callable[[Features], np.ndarray], steps: _Steps, totals: np.ndarray
) -> bool:
    """Return False, and add nothing, if a path or segment starts without a finite output."""
    # A path keeps its position in every call, so that rounding is the same before and after a
    # step, and a feature that `function` ignores gets exactly zero.
    previous = function(next(steps)[0])
    if not np.isfinite(previous).all():
        return False
    rows = np.arange(len(previous)) % len(totals)
    for mixed, columns in steps:
        output = function(mixed)
        # If a mixture of two rows has no finite output, the next feature gets the change.
        output = np.where(np.isfinite(output), output, previous)
        np.add.at(totals, (rows, columns), output - previous)
        previous = output
    return True


class _PathSources:
    """The rows followed by the references, in each form that a model may request."""

    def __init__(self, rows: Features, references: Features, names: Sequence[ColumnName]) -> None:
        self.indices = {name: index for index, name in enumerate(names)}
        self.rows, self.references = rows, references
        self.combined = Features.concat([rows, references])
        self._columns: dict[ColumnName, np.ndarray] = {}

    def get_column(self, name: ColumnName) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = self.combined.get_column(name)
        return self._columns[name]

    @cached_property
    def table(self) -> Table:
        tables = [self.rows.to_table(), self.references.to_table()]
        table = concat_rows([each.toarray() if sparse.issparse(each) else each for each in tables])
        # The two tables may differ in their categories, or in the dtype of an integer column.
        is_frame = isinstance(table, pd.DataFrame)
        return StoredFeatures(self.rows.schema, table).to_table() if is_frame else table

    @cached_property
    def blocks(self) -> list[tuple[np.ndarray, Any]]:
        """The frame's column indices and values: a matrix per NumPy dtype, or one Series."""
        groups: dict[Any, list[int]] = {}
        for index, dtype in enumerate(self.table.dtypes):
            is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
            groups.setdefault(dtype.name if is_plain else index, []).append(index)
        return [
            (np.array(indices), self.table.iloc[:, indices].to_numpy())
            if isinstance(key, str)
            else (np.array(indices), self.table.iloc[:, key])
            for key, indices in groups.items()
        ]


class _MixedFeatures(Features):
    """One row per path and source row. Each value is the row's or the path's reference's."""

    def __init__(self, sources: _PathSources, is_replaced: np.ndarray) -> None:
        """`is_replaced` has shape (paths, columns)."""
        self.schema, self._sources, self._is_replaced = sources.rows.schema, sources, is_replaced

    def __len__(self) -> int:
        return len(self._is_replaced) * len(self._sources.rows)

    def get_column(self, name: ColumnName) -> np.ndarray:
        return self._mix_values(self._sources.get_column(name), self._sources.indices[name])

    def get_raw_column(self, name: ColumnName) -> pd.Series:
        values = self._sources.combined.get_raw_column(name)
        return self._mix_series(values, self._sources.indices[name])

    def to_table(self) -> Table:
        table = self._sources.table
        if not isinstance(table, pd.DataFrame):
            return self._mix_values(table, slice(None) if table.ndim == 2 else 0)
        parts = [
            self._mix_series(values, indices[0])
            if isinstance(values, pd.Series)
            else pd.DataFrame(self._mix_values(values, indices), None, table.columns[indices])
            for indices, values in self._sources.blocks
        ]
        return pd.concat(parts, axis=1)[table.columns]

    def _mix_values(self, values: np.ndarray, columns: Any) -> np.ndarray:
        rows, references = np.split(values, [len(self._sources.rows)])
        by_path = references[np.arange(len(self._is_replaced)) % len(references), None]
        mixed = np.where(self._is_replaced[:, columns][:, None], rows, by_path)
        return mixed.reshape(len(self), *values.shape[1:])

    def _mix_series(self, values: pd.Series, column: int) -> pd.Series:
        array = values.array.take(self._mix_values(np.arange(len(values)), column))
        return pd.Series(array, dtype=values.dtype, name=values.name, copy=False)


def _iter_dense_steps(sources: _PathSources, orders: np.ndarray, segment_count: int) -> _Steps:
    """Cut each path into segments that advance side by side, which takes fewer calls."""
    ranks, column_count = orders.argsort(), orders.shape[1]
    length = max(1, -(-column_count // segment_count))
    for step in range(-1, length):
        positions = np.arange(0, column_count, length) + step
        mixed = _MixedFeatures(sources, np.vstack([ranks <= position for position in positions]))
        columns = orders.take(positions, axis=1, mode="clip").T  # past the end, nothing changes
        yield mixed, np.repeat(columns, len(sources.rows))


def _iter_sparse_steps(rows: Features, orders: np.ndarray) -> _Steps:
    """The reference is all zeros, so a path has one step for each stored value."""
    table = rows.to_table()
    entries = sparse.vstack([sparse.csr_matrix(table)] * len(orders), format="csr").tocoo()
    order = np.lexsort((orders.argsort()[entries.row // len(rows), entries.col], entries.row))
    data, row, column = entries.data[order], entries.row[order], entries.col[order]
    ranks = np.arange(len(row)) - row.searchsorted(row)
    for step in range(-1, ranks.max(initial=-1) + 1):
        is_replaced, is_current = ranks <= step, ranks == step
        coordinates = row[is_replaced], column[is_replaced]
        mixed = sparse.csr_matrix((data[is_replaced], coordinates), entries.shape)
        columns = np.zeros(entries.shape[0], np.intp)  # a finished path adds zero to column 0
        columns[row[is_current]] = column[is_current]
        yield StoredFeatures(rows.schema, mixed), columns
