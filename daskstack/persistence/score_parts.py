"""One Parquet file of scores. Its statistics are in its footer, so both are written atomically."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from daskstack.errors import DataError
from daskstack.io.column_types import has_large_integers, is_text
from daskstack.persistence.directory import Directory
from daskstack.persistence.json_codec import decode_json, encode_json

# Includes the format version: a format-1 part can hold altered keys, so it is scored again.
_METADATA_KEY = b"daskstack:2"
PARQUET_MAGIC = b"PAR1"
_FOOTER_PREFETCH_BYTES = 1 << 16
_MAX_STRING_BYTES = 1 << 31


@dataclass(frozen=True)
class ScorePart:
    """The footer of a complete part."""

    name: str
    size: int
    row_count: int
    schema: pa.Schema
    stats: dict
    null_counts: list[int]
    large_integer_columns: list[str]  # with values that float64 cannot represent


def write_part(directory: Directory, name: str, table: pa.Table, stats: dict) -> None:
    """Write a part on a worker. Repeated or concurrent calls leave one complete file."""
    # Rebuilding the table also drops the pandas metadata, which differs between parts.
    names = table.column_names
    table = pa.table(list(map(_cast_to_portable_type, names, table.columns)), names)
    directory.write(name, _encode_parquet(table, stats), sync=False)


def read_part_footer(directory: Directory, name: str, size: int) -> ScorePart | None:
    """Return None for a file that is missing, truncated or of another format version."""
    tail = directory.read(name, max(size - _FOOTER_PREFETCH_BYTES, 0), size) if size else None
    if not tail or not tail.endswith(PARQUET_MAGIC):
        return None
    footer_size = int.from_bytes(tail[-8:-4], "little") + 8
    if len(tail) < footer_size <= size:
        tail = directory.read(name, size - footer_size, size) or b""
    try:
        footer = pq.read_metadata(pa.BufferReader(tail))
    except (pa.ArrowException, OSError):
        return None
    if (metadata := decode_json((footer.metadata or {}).get(_METADATA_KEY))) is None:
        return None
    schema = footer.schema.to_arrow_schema().remove_metadata()
    return ScorePart(name, size, footer.num_rows, schema, **metadata)


def unify_part_schemas(parts: Sequence[ScorePart]) -> pa.Schema:
    """Return a schema that can represent the values of every part."""
    names = parts[0].schema.names if parts else []
    for index, part in enumerate(parts):
        if part.schema.names != names:
            raise DataError(
                f"Part {index} of the scores has the columns {part.schema.names}, but part 0 has "
                f"{names}. Keep only columns that every input file has."
            )
    schema = pa.schema(_unify_field(parts, index) for index in range(len(names)))
    # Without metadata, pandas reads integers with nulls as float64, which rounds large ones.
    large_integers = {name for part in parts for name in part.large_integer_columns}
    with_nulls = {names[i] for part in parts for i, count in enumerate(part.null_counts) if count}
    if nullable_names := sorted(large_integers & with_nulls):
        frame = schema.empty_table().select(nullable_names).to_pandas().convert_dtypes()
        return schema.with_metadata(pa.Schema.from_pandas(frame, preserve_index=False).metadata)
    return schema


def cast_part(directory: Directory, part: ScorePart, schema: pa.Schema) -> bytes:
    """Return the part's file with `schema`. Raise DataError if a value would change."""
    table = pq.ParquetFile(pa.BufferReader(directory.read(part.name) or b"")).read()
    columns = []
    for column, field in zip(table.columns, schema, strict=True):
        is_null = column.null_count == len(column)
        try:
            columns.append(pa.nulls(len(table), field.type) if is_null else column.cast(field.type))
        except pa.ArrowException as error:
            raise _build_type_conflict_error(field.name, [column.type, field.type]) from error
    return _encode_parquet(pa.table(columns, schema=schema), part.stats)


def _encode_parquet(table: pa.Table, stats: dict) -> bytes:
    metadata = {
        "stats": stats,
        "null_counts": [column.null_count for column in table.columns],
        "large_integer_columns": [n for n in table.column_names if has_large_integers(table[n])],
    }
    # Scores are incompressible, and their statistics would span the same range in every part.
    non_floats = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(
        buffer := io.BytesIO(),
        table.schema,
        use_dictionary=[field.name for field in table.schema if is_text(field.type)],
        compression={n: "snappy" if n in non_floats else "none" for n in table.column_names},
        write_statistics=non_floats,
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_METADATA_KEY: encode_json(metadata)})
    return buffer.getvalue()


def _unify_field(parts: Sequence[ScorePart], index: int) -> pa.Field:
    fields = [part.schema.field(index) for part in parts]
    # The type of an all-null column is only the reader's default.
    non_null = [p.schema.field(index) for p in parts if p.null_counts[index] < p.row_count]
    typed = [field for field in fields if not pa.types.is_null(field.type)]
    candidates = list(dict.fromkeys(non_null or typed[:1] or fields))
    try:
        schemas = [pa.schema([field]) for field in candidates]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException as error:
        raise _build_type_conflict_error(fields[0].name, [f.type for f in candidates]) from error


def _build_type_conflict_error(name: str, types: Sequence[pa.DataType]) -> DataError:
    return DataError(
        f"Column {name!r} is {' in one input partition and '.join(map(str, types[:2]))} in "
        "another, and no type represents all its values. Cast it to one type, or do not keep it."
    )


def _cast_to_portable_type(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast to a type that Spark reads, unless that would change a value."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if is_text(column.type):
        return column.cast(pa.string() if column.nbytes < _MAX_STRING_BYTES else pa.large_string())
    if pa.types.is_timestamp(column.type):
        try:
            return column.cast(pa.timestamp("us", column.type.tz))
        except pa.ArrowInvalid as error:
            if column.type.unit != "ns":
                raise DataError(
                    f"Column {name!r} has a timestamp outside the range of microseconds: {error}. "
                    "Correct the value, or do not keep the column."
                ) from error
    return column
