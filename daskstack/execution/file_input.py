"""Parquet and CSV files as the input of a job."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from daskstack.data.partition import is_column_name, make_unsupported_column_error, require_columns
from daskstack.data.schema import Column, ColumnName, Schema
from daskstack.errors import DataError
from daskstack.io import DataPath, FileDataset, open_dataset
from daskstack.io.column_types import has_large_integers
from daskstack.redaction import redact_credentials, redact_options

_DATA_SUFFIX = re.compile(r"\.(parquet|parq|pq|csv|tsv)(\.\w+)?$", re.I)
_NULLABLE_DTYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


@dataclass(frozen=True)
class Files:
    """A selection of rows and columns in files or a table. A plain path selects all.

    Parameters
    ----------
    path : str, path or list of them
        A Parquet or CSV file, a directory (optionally Hive-partitioned), a glob or an fsspec URL;
        or one Delta or Iceberg table.
    filters : sequence of str
        Conditions that every row must satisfy, such as ``"year >= 2020"``.
    features : sequence of str, optional
        The feature columns, in the order in which the models receive them.
    drop : sequence of str
        Columns to exclude from the features.
    storage_options : dict, optional
        Passed to fsspec. The repr masks the values.

    Examples
    --------
    >>> from daskstack import Files
    >>> recent = Files("sales/", filters=["year >= 2024"], drop=["receipt"])
    """

    path: DataPath
    filters: Sequence[str] = ()
    features: Sequence[str] | None = None
    drop: Sequence[str] = ()
    storage_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for field in ("filters", "features", "drop"):
            if isinstance(value := getattr(self, field), str):
                object.__setattr__(self, field, [value])

    def __repr__(self) -> str:
        return (
            f"Files(path={redact_credentials(repr(self.path))}, filters={self.filters!r}, "
            f"features={self.features!r}, drop={self.drop!r}, "
            f"storage_options={redact_options(self.storage_options)!r})"
        )

    @property
    def urls(self) -> list[str]:
        """``path`` as a list of strings."""
        paths = [self.path] if isinstance(self.path, str | os.PathLike) else self.path
        return [os.fspath(path) for path in paths]

    @classmethod
    def from_input(
        cls, data: Any, storage_options: dict[str, Any] | None = None, y: Any = None
    ) -> Files | None:
        is_path = isinstance(data, str | os.PathLike) or _is_path_list(data, y)
        files = cls(data) if is_path else data
        if not isinstance(files, Files):
            return None
        return replace(files, storage_options=files.storage_options or storage_options)

    def open(
        self, columns: Sequence[ColumnName] | None, types: Mapping[ColumnName, str], **options: Any
    ) -> FileDataset:
        return open_dataset(
            self.path,
            storage_options=self.storage_options,
            filters=self.filters,
            types={str(name): kind for name, kind in types.items()},
            columns=None if columns is None else list(map(str, columns)),
            **options,
        )


def _is_path_list(data: Any, y: Any) -> bool:
    """Strings are documents instead of paths if ``y`` has a target value for each."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if not (is_list and all(isinstance(item, str | os.PathLike) for item in data)):
        return False
    if y is None or is_column_name(y) or isinstance(data[0], os.PathLike):
        return True
    are_names = isinstance(y, list) and all(isinstance(name, str) for name in y)
    has_suffixes = are_names and all(_DATA_SUFFIX.search(os.fspath(path)) for path in data)
    return has_suffixes and len(set(y)) == len(y)


def get_reader_types(schema: Schema) -> dict[ColumnName, str]:
    """Return how to parse CSV fields and Hive keys for a model that was fitted on ``schema``."""
    kinds = {column.name: _get_reader_type(column) for column in schema.columns}
    return {name: kind for name, kind in kinds.items() if kind != "duration"}


def check_readable(
    dataset: FileDataset, names: Sequence[ColumnName], verbatim: Collection[ColumnName] = ()
) -> None:
    require_columns(names, dataset.columns)
    for name in (str(name) for name in names if str(name) not in verbatim):
        column = dataset.file_columns[name]
        if column.is_unsupported:
            raise make_unsupported_column_error(name, f"values of the type {column.storage_type}")
        if column.error:
            raise DataError(column.error)


def convert_to_frame(table: pa.Table, integer_columns: Collection[ColumnName] = ()) -> pd.DataFrame:
    """Convert with as few copies as possible.

    Integers with nulls become floats, unless that rounds them or they are in ``integer_columns``.
    """
    frame = table.to_pandas(
        split_blocks=True, date_as_object=False, use_threads=False, ignore_metadata=True
    )
    for name, values in zip(table.column_names, table.columns, strict=True):
        is_nullable_integer = values.null_count and values.type in _NULLABLE_DTYPES
        if is_nullable_integer and (name in integer_columns or has_large_integers(values)):
            frame[name] = values.to_pandas(types_mapper=_NULLABLE_DTYPES.get)
    return frame


def _get_reader_type(column: Column) -> str:
    """Return the kind of the values in the training data, which can differ from ``column.kind``."""
    if column.is_stored_as_text:
        return "text"
    category_types = set(map(type, column.categories))
    if column.kind != "text" or str in category_types:
        return column.kind
    return "boolean" if category_types == {bool} or column.dtype == "bool" else "number"
