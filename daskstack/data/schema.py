"""The description of the features that is shared by every partition and saved with the model."""

import pickle
import weakref
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from daskstack.class_registry import register_dataclass
from daskstack.data.tables import Table, to_table
from daskstack.data.values import (
    BOOLEAN_STRINGS,
    decode_categorical,
    factorize_as_text,
    format_category,
    get_numpy_dtype,
    infer_kind,
    normalize_text,
    to_floats,
    to_seconds,
    to_timestamps,
)
from daskstack.errors import DataError, format_suggestion

ColumnName: TypeAlias = str | int
_MIN_INTERNED_VOCABULARY = 1_000


@register_dataclass("column")
@dataclass(frozen=True)
class Column:
    """A feature. Built-in models read it by its `kind`; a user's estimator gets its `dtype`."""

    name: ColumnName
    kind: str  # number, boolean, date, duration or text
    dtype: str
    missing_fraction: float = 0.0
    zone: str | None = None
    # For text: a value's category code is its index in the vocabulary.
    vocabulary: tuple[str, ...] = ()
    categories: tuple[Any, ...] = ()
    ordered: bool = False
    date_order: str = ""  # for dates that were text such as 31/01/2024

    def __reduce__(self) -> tuple[Any, ...]:
        """Every block carries its schema, so a process decodes a large vocabulary only once."""
        if len(self.vocabulary) < _MIN_INTERNED_VOCABULARY:
            return Column, self._get_field_values()
        return _intern_column, (self._payload,)

    def _get_field_values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _payload(self) -> bytes:
        return cloudpickle.dumps(self._get_field_values())

    @property
    def is_categorical(self) -> bool:
        return self.kind == "text" and not self.ordered

    @property
    def is_stored_as_text(self) -> bool:
        return self.dtype in ("str", "object")

    def to_float_array(self, values: pd.Series) -> np.ndarray:
        """Return the built-in models' input, with NaN for missing values and unseen categories."""
        if self.kind == "text":
            return self._encode_categories(values)
        if self.kind == "date":
            return to_seconds(self._to_timestamps(values))
        if self.kind == "duration":
            return to_seconds(self.cast_to_training_dtype(values))
        return to_floats(values)

    def cast_to_training_dtype(self, values: pd.Series) -> pd.Series:
        if self.dtype == "category":
            return self._to_categorical(values)
        if self.is_stored_as_text:
            codes, text = factorize_as_text(values)
            taken = text.astype("str").array.take(codes, allow_fill=True)
            return pd.Series(taken, index=values.index).astype(self.dtype)
        if self.kind == "date":
            return self._to_timestamps(values)
        if self.kind == "duration":
            return pd.to_timedelta(values).astype("timedelta64[us]")
        if values.dtype == self.dtype:
            return values
        dtype = pd.api.types.pandas_dtype(self.dtype)
        is_nullable = not isinstance(dtype, np.dtype)
        if values.dtype.kind in "iu" and dtype.kind in "iu" and (is_nullable or not values.hasnans):
            # A conversion through float64 would round integers above 2**53.
            integers = values.astype(dtype if is_nullable else get_numpy_dtype(values))
            converted = integers.astype(dtype)
            return converted if (converted == integers).all() else integers
        numbers = to_floats(values)
        with np.errstate(invalid="ignore"):
            cast = numbers if is_nullable else numbers.astype(dtype)
        # A missing or fractional value in an integer column must not be rounded.
        is_exact = cast.dtype.kind == "f" or np.array_equal(cast, numbers)
        return pd.Series(cast if is_exact else numbers, index=values.index)

    def _to_timestamps(self, values: pd.Series) -> pd.Series:
        timestamps = to_timestamps(values.rename(self.name), self.date_order)
        if (timestamps.dt.tz is None) == (self.zone is None):
            return timestamps if self.zone is None else timestamps.dt.tz_convert(self.zone)
        if timestamps.isna().all():
            return timestamps.dt.tz_localize(self.zone)
        if self.zone is None:
            raise DataError(
                f"Column {self.name!r} has a time zone, but had none in training. Convert it to "
                "the zone of the training data, then drop the zone (Series.dt.tz_localize(None))."
            )
        raise DataError(
            f"Column {self.name!r} has no time zone, but had {self.zone} in training. Add its "
            "zone (Series.dt.tz_localize), or write the times with a UTC offset."
        )

    def _encode_categories(self, values: pd.Series) -> np.ndarray:
        row_codes, text = factorize_as_text(values)
        distinct = pa.array(text, pa.large_string())
        matches = pc.index_in(distinct, value_set=self._vocabulary_array)
        codes = matches.to_numpy(zero_copy_only=False).astype("f4")
        if matches.null_count:
            unmatched = distinct.filter(matches.is_null())
            if infer_kind(decode_categorical(values.dropna()[:1])) in ("number", "boolean"):
                keys, lookup = _parse_numeric_keys(unmatched.to_pylist()), self._codes_by_number
            else:
                keys, lookup = normalize_text(unmatched), self._codes_by_normalized_text
            codes[np.isnan(codes)] = pd.Series(keys).map(lookup).to_numpy("f4")
        return np.append(codes, np.float32("nan"))[row_codes]

    @cached_property
    def code_lookups(self) -> tuple[dict[Any, int], ...]:
        """The category codes by exact text, by normalized text and by number, for single values."""
        by_text = {text: code for code, text in enumerate(self.vocabulary)}
        return by_text, self._codes_by_normalized_text.to_dict(), self._codes_by_number.to_dict()

    @cached_property
    def _vocabulary_array(self) -> pa.Array:
        return pa.array(self.vocabulary, pa.large_string())

    @cached_property
    def _codes_by_number(self) -> pd.Series:
        """Matches a category across dtypes: "007" as 7, True as 1, 1.1 as a float32."""
        codes = pd.Series(np.arange(len(self.vocabulary)), _parse_numeric_keys(self.vocabulary))
        return codes[codes.index.notna() & ~codes.index.duplicated(keep=False)]

    @cached_property
    def _codes_by_normalized_text(self) -> pd.Series:
        codes = pd.Series(np.arange(len(self.vocabulary)), normalize_text(self.vocabulary))
        return codes[~codes.index.duplicated(keep=False)]

    def _to_categorical(self, values: pd.Series) -> pd.Series:
        """Known categories keep their codes. Unseen ones are appended, for users' pipelines."""
        known_codes = self.to_float_array(values)
        codes = np.nan_to_num(known_codes, nan=-1).astype(np.int32)
        categories = list(self.categories)
        if (is_unseen := np.isnan(known_codes) & values.notna().to_numpy()).any():
            new_codes, unseen = pd.factorize(decode_categorical(values[is_unseen]))
            codes[is_unseen] = len(categories) + new_codes
            is_text = all(isinstance(category, str) for category in categories)
            categories += [format_category(value) if is_text else value for value in unseen]
        array = pd.Categorical.from_codes(codes, categories, ordered=self.ordered)
        return pd.Series(array, index=values.index)


_interned_columns = weakref.WeakValueDictionary[int, Column]()


def _intern_column(payload: bytes) -> Column:
    if (column := _interned_columns.get(digest := xxhash.xxh3_128_intdigest(payload))) is None:
        column = _interned_columns[digest] = Column(*pickle.loads(payload))
        vars(column)["_payload"] = payload
    return column


@register_dataclass("schema")
@dataclass(frozen=True)
class Schema:
    """The features in the user's order. `container` is frame, array, sparse or documents."""

    columns: tuple[Column, ...]
    container: str = "frame"
    # The date order and decimal mark of the training files, which a small file may not reveal.
    csv_formats: tuple[str, ...] = ()

    @cached_property
    def by_name(self) -> dict[ColumnName, Column]:
        return {column.name: column for column in self.columns}

    @property
    def names(self) -> list[ColumnName]:
        return list(self.by_name)

    @cached_property
    def is_numeric(self) -> bool:
        return all(column.kind in ("number", "boolean") for column in self.columns)

    def require_columns(self, present: Any, where: str = "the data") -> None:
        """Raise DataError for the first feature that is not in `present`."""
        for name in self.by_name:
            if name not in present:
                hint = format_suggestion(name, (n for n in present if n not in self.by_name))
                raise DataError(
                    f"Column {name!r} is missing from {where}.{hint} The model was trained with "
                    f"it; add it or refit with --drop {name}."
                )

    def validate_input(self, data: Any, owner: str = "the stack") -> Table:
        """Return `data` as a table whose columns have this schema's names."""
        table, container = to_table(data)
        if container == self.container == "frame":
            if not table.columns.is_unique:
                table = self._drop_duplicate_columns(table)
            self.require_columns(table.columns)
            return table
        if table.shape[1] != len(self.columns):
            raise DataError(
                f"X has {table.shape[1]} features, but {owner} is expecting "
                f"{len(self.columns)} features as input."
            )
        return table.set_axis(self.names, axis=1) if isinstance(table, pd.DataFrame) else table

    def _drop_duplicate_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        is_duplicate = frame.columns.duplicated(keep=False)
        for name in frame.columns[is_duplicate]:
            if name in self.by_name:
                raise DataError(f"Column {name!r} appears twice. Rename or drop one of them.")
        return frame.loc[:, ~is_duplicate]


def _parse_numeric_keys(values: Any) -> np.ndarray:
    text = pd.Series(values, dtype=object).replace(BOOLEAN_STRINGS)
    exact = pd.to_numeric(text, errors="coerce").to_numpy(np.float64)
    with np.errstate(over="ignore"):
        rounded = np.where(exact == np.floor(exact), exact, exact.astype(np.float32))
    return np.where(np.abs(exact) < 2**53, rounded, np.nan)
