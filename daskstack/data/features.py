"""Feature rows, viewed either as the input table or as one float array per column."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from daskstack.data.schema import ColumnName, Schema
from daskstack.data.tables import Index, Table, concat_rows, get_table_bytes, take_rows


class Features(ABC):
    """`take` and `concat` are lazy, so only the view that a model requests is materialized."""

    schema: Schema

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_column(self, name: ColumnName) -> np.ndarray:
        """Return read-only floats: text as codes, dates as seconds, missing values as NaN."""

    @abstractmethod
    def get_raw_column(self, name: ColumnName) -> pd.Series:
        """Return the input values, including strings that are not in the vocabulary."""

    @abstractmethod
    def to_table(self) -> Table:
        """Return the ``X`` that a user's estimator receives."""

    def take(self, rows: Index) -> Features:
        return _SelectedFeatures(self, rows)

    def copy_rows(self, rows: Index) -> Features:
        """Like `take`, but keeps no reference to this table's memory."""
        return StoredFeatures(self.schema, self.take(rows).to_table())

    def to_matrix(self, spare_columns: int = 0) -> np.ndarray:
        """Return every column as float64, in column-major order."""
        matrix = np.empty((len(self), len(self.schema.columns) + spare_columns), order="F")
        for index, name in enumerate(self.schema.by_name):
            matrix[:, index] = self.get_column(name)
        return matrix

    @staticmethod
    def concat(parts: Sequence[Features]) -> Features:
        return _ConcatenatedFeatures(parts)


class StoredFeatures(Features):
    """Features backed by an input table."""

    def __init__(self, schema: Schema, data: Table) -> None:
        self.schema = schema
        self.data = data
        self._columns: dict[ColumnName, np.ndarray] = {}
        self._csc_matrix: Table = None

    def __len__(self) -> int:
        return int(self.data.shape[0])

    def __sizeof__(self) -> int:
        return get_table_bytes(self.data)

    def __reduce__(self) -> tuple[type, tuple[Schema, Table]]:
        return StoredFeatures, (self.schema, self.data)

    def get_column(self, name: ColumnName) -> np.ndarray:
        if name not in self._columns:
            values = self._convert_column(name)
            if sparse.issparse(self.data):
                return values
            self._columns[name] = values
        return self._columns[name]

    def get_raw_column(self, name: ColumnName) -> pd.Series:
        if isinstance(self.data, pd.DataFrame):
            return self.data[name]
        return pd.Series(self._get_array_column(name), name=name, copy=False)

    def to_table(self) -> Table:
        if not isinstance(self.data, pd.DataFrame):
            if self.schema.container != "frame":
                return self.data
            dense = self.data.toarray() if sparse.issparse(self.data) else self.data
            frame = pd.DataFrame(dense, columns=self.schema.names, copy=False)
            return StoredFeatures(self.schema, frame).to_table()
        frame = self._cast_frame()
        if self.schema.container == "frame":
            return frame
        return frame[0].to_numpy() if self.schema.container == "documents" else frame.to_numpy()

    def copy_rows(self, rows: Index) -> StoredFeatures:
        return StoredFeatures(self.schema, take_rows(self.data, rows))

    def _convert_column(self, name: ColumnName) -> np.ndarray:
        column = self.schema.by_name[name]
        if isinstance(self.data, pd.DataFrame):
            return column.to_float_array(self.data[name])
        values = self._get_array_column(name)
        if column.kind == "number" and values.dtype in (np.float64, np.float32):
            return values
        return column.to_float_array(pd.Series(values, name=name))

    def _get_array_column(self, name: ColumnName) -> np.ndarray:
        index = self.schema.names.index(name) if self.schema.container == "frame" else int(name)
        if not sparse.issparse(self.data):
            return self.data[:, index]
        if self._csc_matrix is None:
            self._csc_matrix = self.data.tocsc()
        return self._csc_matrix[:, [index]].toarray().ravel()

    def _cast_frame(self) -> pd.DataFrame:
        names = self.schema.names
        frame = self.data if list(self.data.columns) == names else self.data[names]
        frame = frame.reset_index(drop=True)
        for column, dtype in zip(self.schema.columns, frame.dtypes, strict=True):
            if column.dtype in ("category", "object") or dtype != column.dtype:
                frame[column.name] = column.cast_to_training_dtype(frame[column.name])
        return frame


class _SelectedFeatures(Features):
    def __init__(self, source: Features, rows: Index) -> None:
        self.schema = source.schema
        self._source = source
        self._rows = rows
        self._length = len(range(len(source))[rows] if isinstance(rows, slice) else rows)

    def __len__(self) -> int:
        return self._length

    def take(self, rows: Index) -> Features:
        if isinstance(self._rows, slice):
            return _SelectedFeatures(self, rows)
        return _SelectedFeatures(self._source, self._rows[rows])

    def copy_rows(self, rows: Index) -> Features:
        return self._source.copy_rows(np.arange(len(self._source))[self._rows][rows])

    def get_column(self, name: ColumnName) -> np.ndarray:
        return self._source.get_column(name)[self._rows]

    def get_raw_column(self, name: ColumnName) -> pd.Series:
        return self._source.get_raw_column(name).iloc[self._rows]

    def to_table(self) -> Table:
        if isinstance(self._source, StoredFeatures):
            return self._source.copy_rows(self._rows).to_table()
        table = take_rows(self._source.to_table(), self._rows)
        return table.reset_index(drop=True) if isinstance(table, pd.DataFrame) else table


class _ConcatenatedFeatures(Features):
    def __init__(self, parts: Sequence[Features]) -> None:
        self.schema = parts[0].schema
        self._parts = parts

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def take(self, rows: Index) -> Features:
        """Take sorted rows from each part, so that a batch does not concatenate all parts."""
        indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        if not len(indices) or (np.diff(indices) < 0).any():
            return super().take(rows)
        starts = np.cumsum([0, *map(len, self._parts[:-1])])
        part_indices = np.split(indices, np.searchsorted(indices, starts[1:]))
        triples = zip(self._parts, part_indices, starts, strict=True)
        return _ConcatenatedFeatures(
            [part.take(part_rows - start) for part, part_rows, start in triples if len(part_rows)]
        )

    def get_column(self, name: ColumnName) -> np.ndarray:
        return np.concatenate([part.get_column(name) for part in self._parts])

    def get_raw_column(self, name: ColumnName) -> pd.Series:
        return pd.concat([part.get_raw_column(name) for part in self._parts], ignore_index=True)

    def to_table(self) -> Table:
        return concat_rows([part.to_table() for part in self._parts])
