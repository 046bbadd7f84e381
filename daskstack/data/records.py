"""Rows given as dicts. Plain Python values become floats without pandas."""

import datetime
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from daskstack.data.features import Features, StoredFeatures
from daskstack.data.schema import Column, ColumnName, Schema
from daskstack.data.tables import Table, normalize_name
from daskstack.data.values import format_category
from daskstack.errors import DataError, InputTypeError

Record: TypeAlias = Mapping[Any, Any]

_NUMBER_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32})
_COLLECTION_TYPES = (list, tuple, set, Mapping, np.ndarray, pd.Series)
# Only text that `datetime.fromisoformat` and the table parser read alike.
_ISO_DATE = re.compile(
    r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+][01]\d:[0-5]\d)?)?",
    re.ASCII,
)


class _NeedsTableError(Exception):
    """A value has no direct conversion, so its column is converted and checked as a Series."""


def is_records(data: Any) -> bool:
    """Return whether `data` is a dict, or a list of dicts."""
    if isinstance(data, list | tuple):
        return not data or isinstance(data[0], Mapping)
    return isinstance(data, Mapping) and not sparse.issparse(data)  # a DOK matrix is a dict


class RecordFeatures(Features):
    """One row per dict. Every result and error is that of the same rows in a DataFrame."""

    def __init__(self, schema: Schema, records: Record | Sequence[Record]) -> None:
        self.schema = schema
        records = [records] if isinstance(records, Mapping) else records
        self._records = [_validate_record(schema, records, index) for index in range(len(records))]
        self._columns: dict[ColumnName, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._records)

    def get_column(self, name: ColumnName) -> np.ndarray:
        if name not in self._columns:
            column = self.schema.by_name[name]
            convert = _CONVERTERS[column.kind]
            try:
                floats = np.array(
                    [convert(column, record[name]) for record in self._records], float
                )
            except (_NeedsTableError, ValueError):
                floats = column.to_float_array(self.get_raw_column(name))
            except OverflowError:
                raise DataError(f"Column {name!r} holds an integer beyond float64.") from None
            self._columns[name] = floats
        return self._columns[name]

    def get_raw_column(self, name: ColumnName) -> pd.Series:
        values = [record[name] for record in self._records]
        if nested := [type(v).__name__ for v in values if isinstance(v, _COLLECTION_TYPES)]:
            raise DataError(
                f"Column {name!r} should hold one value per dict, but holds a {nested[0]}. For "
                "several rows, pass a list of dicts or a DataFrame."
            )
        # Beside a None, inference would round a category such as 2**53 + 1 to a float.
        is_exact = self.schema.by_name[name].kind == "text" and int in map(type, values)
        return pd.Series(values, dtype=object if is_exact else None, name=name)

    def to_table(self) -> Table:
        return StoredFeatures(self.schema, self.frame).to_table()

    @cached_property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: self.get_raw_column(name) for name in self.schema.by_name})


def _validate_record(schema: Schema, records: Sequence[Record], index: int) -> Record:
    record = records[index]
    if not isinstance(record, Mapping):
        raise InputTypeError(f"X[{index}] must be a dict like X[0], not {type(record).__name__}.")
    if not record.keys() >= schema.by_name.keys():
        record = {normalize_name(name): value for name, value in record.items()}
        schema.require_columns(record, "the data" if len(records) == 1 else f"X[{index}]")
    return record


def _convert_missing(column: Column, value: Any) -> float:
    if value is None or (type(value) is float and math.isnan(value)):
        return math.nan
    raise _NeedsTableError


def _convert_number(column: Column, value: Any) -> float:
    return float(value) if type(value) in _NUMBER_TYPES else _convert_missing(column, value)


def _convert_category(column: Column, value: Any) -> float:
    by_text, by_normalized_text, by_number = column.code_lookups
    if type(value) is str:
        if value in by_text:
            return by_text[value]
        if value.isascii() and value == value.strip():  # already in normal form
            return by_normalized_text.get(value, math.nan)
    elif type(value) in (int, bool) or (type(value) is float and value.is_integer()):
        return by_text.get(format_category(value), by_number.get(value, math.nan))
    return _convert_missing(column, value)


def _convert_date(column: Column, value: Any) -> float:
    if type(value) is datetime.date or (type(value) is str and _ISO_DATE.fullmatch(value)):
        value = datetime.datetime.fromisoformat(str(value))
    if type(value) not in (datetime.datetime, pd.Timestamp):
        return _convert_missing(column, value)
    # The table's conversion refuses a zone mismatch, and clips sentinels such as 9999-12-31.
    if (value.tzinfo is None) != (column.zone is None) or not 1 < value.year < 9999:
        raise _NeedsTableError
    epoch = datetime.datetime(1970, 1, 1, tzinfo=value.tzinfo and datetime.UTC)
    return (value - epoch) // datetime.timedelta(microseconds=1) / 1e6


_CONVERTERS: dict[str, Callable[[Column, Any], float]] = {
    "number": _convert_number,
    "boolean": _convert_number,
    "text": _convert_category,
    "date": _convert_date,
    "duration": _convert_missing,
}
