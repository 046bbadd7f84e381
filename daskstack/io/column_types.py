"""The type that a column has in every partition, regardless of what each file stores."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from daskstack.io.storage import InputFile

KINDS = {
    "number": pa.float64(),
    "text": pa.string(),
    "boolean": pa.bool_(),
    "date": pa.timestamp("us"),
}
DROP = "exclude the column with --drop"


@dataclass(frozen=True)
class FileColumn:
    """How to read one column.

    ``storage_type`` represents the values of every file unchanged, and ``type`` is the type for
    computation. If either is None, ``error`` gives the reason.
    """

    name: str
    storage_type: pa.DataType | None = None
    type: pa.DataType | None = None
    error: str = field(default="", repr=False)
    is_unsupported: bool = False
    categorical: bool = False
    is_key: bool = False
    value_format: str = "text"

    @classmethod
    def from_arrow_type(cls, name: str, storage_type: pa.DataType, **fields: Any) -> Self:
        if (type_ := _get_compute_type(storage_type)) is not None:
            return cls(name, storage_type, type_, **fields)
        error = (
            f"Column {name!r} contains {storage_type}, but only numbers, text, booleans and dates "
            f"are supported. Convert it, or {DROP}."
        )
        return cls(name, storage_type, None, error, is_unsupported=True)

    @classmethod
    def as_missing(cls, name: str, file: InputFile, is_key: bool = False) -> Self:
        error = f"Column {name!r} is missing from {file.url}, although other files have it."
        return cls(name, error=f"{error} Add it there, or {DROP}.", is_key=is_key)

    @classmethod
    def as_duplicated(cls, name: str, file: InputFile) -> Self:
        error = f"Column {name!r} occurs twice in {file.url}. Rename one of them, or {DROP}."
        return cls(name, error=error)


def is_text(type_: pa.DataType) -> bool:
    return type_ in (pa.string(), pa.large_string(), pa.string_view())


def is_pandas_extension(type_: pa.DataType) -> bool:
    return getattr(type_, "extension_name", "").startswith("pandas.")


def has_large_integers(column: pa.ChunkedArray) -> bool:
    """Return whether the column has integers that float64 cannot represent."""
    extremes = pc.min_max(column).as_py().values() if pa.types.is_integer(column.type) else ()
    return any(abs(extreme or 0) > 2**53 for extreme in extremes)


def get_value_type(type_: pa.DataType) -> pa.DataType:
    """Return the type of the values in a dictionary or an extension type."""
    type_ = type_.value_type if pa.types.is_dictionary(type_) else type_
    return type_.storage_type if isinstance(type_, pa.BaseExtensionType) else type_


def find_common_type(types: Collection[pa.DataType]) -> pa.DataType | None:
    """Return a type that can represent the values of all ``types``, if there is one."""
    types = {type_ for type_ in types if not pa.types.is_null(type_)}
    if len(types) <= 1:
        return next(iter(types), pa.null())
    # The integers that store periods of different frequencies are not comparable.
    if any(map(is_pandas_extension, types)):
        return None
    types = set(map(get_value_type, types))
    if any(map(is_text, types)):
        return pa.string() if all(map(is_text, types)) else None
    if all(pa.types.is_timestamp(type_) or pa.types.is_date(type_) for type_ in types):
        return _find_common_temporal_type(types)
    if any(map(pa.types.is_decimal, types)):
        types = {pa.decimal128(20) if pa.types.is_integer(type_) else type_ for type_ in types}
    try:
        schemas = [pa.schema([("", type_)]) for type_ in sorted(types, key=str)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def cast_column(values: pa.ChunkedArray, target: pa.DataType) -> pa.ChunkedArray:
    """Return ``values`` as ``target``, without a copy if they have that type."""
    if values.type == target:
        return values
    if values.null_count == len(values):
        return pa.chunked_array([pa.nulls(len(values), target)])
    if isinstance(values.type, pa.BaseExtensionType):
        return cast_column(pa.chunked_array([chunk.storage for chunk in values.chunks]), target)
    if pa.types.is_dictionary(target):
        return pa.chunked_array([_encode_dictionary(c, target) for c in values.chunks], target)
    is_float = pa.types.is_floating(target)
    if is_float and pa.types.is_decimal(values.type):
        # Arrow's direct cast is not correctly rounded: 0.1 at two scales would differ.
        values = values.cast(pa.string())
    options = pc.CastOptions(target, allow_time_truncate=True, allow_float_truncate=is_float)
    return pc.cast(values, options=options)


def _find_common_temporal_type(types: Collection[pa.DataType]) -> pa.DataType | None:
    zones = {type_.tz for type_ in types if pa.types.is_timestamp(type_)}
    if not zones:
        return pa.date32()
    if len(zones) > 1 and None in zones:
        return None
    # Nanosecond timestamps end in 2262, so they cannot represent all values of other units.
    unit = "ns" if all(getattr(type_, "unit", None) == "ns" for type_ in types) else "us"
    return pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC")


def _get_compute_type(storage_type: pa.DataType) -> pa.DataType | None:
    if is_pandas_extension(storage_type):
        return storage_type
    type_ = get_value_type(storage_type)
    if is_text(type_):
        type_ = pa.string()
    elif pa.types.is_decimal(type_):
        type_ = pa.int64() if type_.scale == 0 and type_.precision <= 18 else pa.float64()
    elif pa.types.is_nested(type_) or "binary" in str(type_):
        return None
    widened = {pa.float16(): pa.float32(), pa.null(): pa.float64(), pa.date64(): pa.date32()}
    type_ = widened.get(type_, type_)
    if pa.types.is_dictionary(storage_type):
        return pa.dictionary(pa.int32(), type_, storage_type.ordered)
    return pa.dictionary(pa.int32(), type_) if is_text(type_) else type_


def _encode_dictionary(chunk: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(chunk.type):
        codes, categories = chunk.indices, chunk.dictionary
    else:
        chunk = chunk.cast(pa.string()) if is_text(chunk.type) else chunk
        categories = chunk.unique().drop_null()
        categories = categories if is_text(chunk.type) else categories.sort()
        codes = pc.index_in(chunk, categories)
    codes, categories = codes.cast(target.index_type), categories.cast(target.value_type)
    return pa.DictionaryArray.from_arrays(codes, categories, ordered=target.ordered, safe=False)
