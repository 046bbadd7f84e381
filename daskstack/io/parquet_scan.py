"""Planning of a Parquet scan from the footers: one schema, and partitions of similar size."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product

import pyarrow as pa
import pyarrow.parquet as pq

from daskstack.io import column_types
from daskstack.io.column_types import DROP, KINDS, FileColumn, get_value_type, is_pandas_extension
from daskstack.io.parquet_reader import (
    CORRUPT_FILE_HINT,
    ParquetFragment,
    get_leaf_indices,
    open_reader,
)
from daskstack.io.partition import ScanOptions, ScanPlan, pack_fragments
from daskstack.io.storage import InputFile, map_concurrently

UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
# Reading a slice decodes all rows before it, so only far oversized row groups are sliced.
_SLICE_THRESHOLD = 2
_NANOSECONDS_PER_UNIT = {"ms": 10**6, "us": 10**3, "ns": 1}
# A file's schema -> the name under which the file stores each column.
_ColumnMapper = Callable[[pa.Schema], Mapping[str, str]]


@dataclass(frozen=True, eq=False)
class _FileSchema:
    """The ``names`` of all columns of a file, and the details of the requested ones."""

    names: Sequence[str]
    stored_names: Mapping[str, str]
    types: Mapping[str, pa.DataType]
    leaf_indices: Mapping[str, Sequence[int]]
    int96_columns: frozenset[str]
    fixed_row_bytes: int
    variable_leaves: Sequence[int]
    wide_decimals: Sequence[str]


@dataclass(frozen=True)
class Footer:
    """A summary of a footer, which itself can take megabytes."""

    file: InputFile
    schema: _FileSchema
    # The row groups that have rows, each with the minimum and maximum of the filter columns.
    row_groups: Sequence[tuple[ParquetFragment, Mapping[str, pa.Array | None]]]
    int64_overflows: Collection[str]  # the decimal columns of scale 0 that may not fit into int64


class FooterReader:
    """Reads the footers of one dataset. Consecutive files with equal schemas share one analysis."""

    def __init__(self, options: ScanOptions, map_columns: _ColumnMapper | None = None) -> None:
        self._options, self._map_columns = options, map_columns
        self._cached: tuple[pa.Schema, pq.ParquetSchema, _FileSchema] | None = None

    def read(self, file: InputFile) -> Footer:
        return file.read_with(partial(self._summarize_footer, file), CORRUPT_FILE_HINT)

    def _summarize_footer(self, file: InputFile, stream: object) -> Footer:
        reader, cached = open_reader(stream), self._cached
        arrow_schema, metadata = reader.schema_arrow, reader.metadata
        if not (cached and cached[0].equals(arrow_schema, True) and cached[1] == metadata.schema):
            schema = _analyze_schema(reader, self._options, self._map_columns)
            self._cached = cached = arrow_schema, metadata.schema, schema
        schema, groups = cached[2], list(map(metadata.row_group, range(metadata.num_row_groups)))
        overflows = {
            name
            for name, group in product(schema.wide_decimals, groups)
            if not _is_within_range(group.column(schema.leaf_indices[name][0]), -(2**63), 2**63 - 1)
        }
        filter_names = {f.column for f in self._options.filters if f.column in schema.types}
        row_groups = []
        for index, group in enumerate(groups):
            if row_count := group.num_rows:
                sizes = (group.column(i).total_uncompressed_size for i in schema.variable_leaves)
                nbytes = row_count * schema.fixed_row_bytes + sum(sizes)
                min_max = {
                    name: _get_min_max(
                        group.column(schema.leaf_indices[name][0]), schema.types[name]
                    )
                    for name in filter_names - schema.int96_columns
                }
                fragment = ParquetFragment(file, schema.int96_columns, (index,), row_count, nbytes)
                row_groups.append((fragment, min_max))
        return Footer(file, schema, row_groups, overflows)


def read_column_names(file: InputFile) -> Sequence[str]:
    return file.read_with(lambda stream: open_reader(stream).schema_arrow.names, CORRUPT_FILE_HINT)


def _check_all_chunks(
    footer: Footer, name: str, predicate: Callable[[pq.ColumnChunkMetaData], bool]
) -> bool:
    """Read the footer again, and return whether all chunks of a column satisfy ``predicate``."""
    metadata = footer.file.read_with(pq.read_metadata, CORRUPT_FILE_HINT)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return all(predicate(group.column(footer.schema.leaf_indices[name][0])) for group in groups)


def _is_all_null(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values


def _is_within_range(chunk: pq.ColumnChunkMetaData, low: int, high: int) -> bool:
    """Return whether the statistics prove that the stored integers lie in the closed range."""
    stats = chunk.statistics
    if stats is None or not stats.has_min_max:
        return _is_all_null(chunk)
    if stats.logical_type.type == "DECIMAL":
        return low <= stats.min and stats.max <= high
    return low <= stats.min_raw and stats.max_raw <= high


def _analyze_schema(
    reader: pq.ParquetReader, options: ScanOptions, map_columns: _ColumnMapper | None
) -> _FileSchema:
    schema, parquet_schema = reader.schema_arrow, reader.metadata.schema
    fields = [field for field in schema if not UNNAMED_INDEX.fullmatch(field.name)]
    leaves, stored_names = get_leaf_indices(reader), {}
    if map_columns:
        stored_names = dict(map_columns(schema))
        fields = [schema.field(stored).with_name(name) for name, stored in stored_names.items()]
        leaves = {name: leaves[stored] for name, stored in stored_names.items()}
    types = {field.name: field.type for field in fields if options.includes_column(field.name)}
    # Parquet restores only dictionaries of text; pandas records the others in its metadata.
    with suppress(KeyError, TypeError, ValueError):
        for column in schema.pandas_metadata["columns"]:
            name, type_ = column["field_name"], types.get(column["field_name"], pa.null())
            is_number = pa.types.is_integer(type_) or pa.types.is_floating(type_)
            if is_number and column["pandas_type"] == "categorical":
                types[name] = pa.dictionary(pa.int32(), type_, column["metadata"]["ordered"])
    physical = {name: parquet_schema.column(leaves[name][0]).physical_type for name in types}
    variable = [n for n, t in types.items() if physical[n] == "BYTE_ARRAY" or pa.types.is_nested(t)]
    decimals = [(name, type_) for name, type_ in types.items() if pa.types.is_decimal(type_)]
    return _FileSchema(
        names=[field.name for field in fields],
        stored_names=stored_names,
        types=types,
        leaf_indices=leaves,
        int96_columns=frozenset(name for name in types if physical[name] == "INT96"),
        fixed_row_bytes=max(sum(4 if p in ("INT32", "FLOAT") else 8 for p in physical.values()), 1),
        variable_leaves=[leaf for name in variable for leaf in leaves[name]],
        wide_decimals=[name for name, t in decimals if t.scale == 0 and t.precision > 18],
    )


def _get_min_max(chunk: pq.ColumnChunkMetaData, type_: pa.DataType) -> pa.Array | None:
    # Statistics only save work, so those that Python cannot represent are ignored.
    with suppress(ValueError, OverflowError, pa.ArrowException):
        stats, type_ = chunk.statistics, get_value_type(type_)
        if stats is not None and stats.has_min_max:
            if not pa.types.is_timestamp(type_):
                return pa.array([stats.min, stats.max], type_)
            unit = json.loads(stats.logical_type.to_json())["timeUnit"]
            unit = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}[unit]
            return pa.array([stats.min_raw, stats.max_raw], pa.timestamp(unit, type_.tz))
    return None


def plan_scan(files: Sequence[InputFile], options: ScanOptions) -> ScanPlan:
    footers = map_concurrently(FooterReader(options).read, files, remote=files[0].is_remote)
    footers = [footer for footer in footers if footer.row_groups] or footers[:1]
    # One footer for each run of equal schemas.
    samples = [next(run) for _, run in groupby(footers, lambda footer: footer.schema)]
    names = list(dict.fromkeys(name for footer in samples for name in footer.schema.names))
    columns = {
        name: _unify_column(name, footers, samples, options.types.get(name))
        for name in filter(options.includes_column, names)
    }
    return ScanPlan(names, columns, plan_partitions(footers, columns, options))


def plan_partitions(
    footers: Sequence[Footer], columns: Mapping[str, FileColumn], options: ScanOptions
) -> list[tuple[list[ParquetFragment], int]]:
    """Prune the row groups by their statistics. Return each partition's fragments and row count."""
    filters = [f.bind_column(columns[f.column]) for f in options.filters if f.column in columns]
    fragments = [
        fragment
        for footer in footers
        for row_group, min_max in footer.row_groups
        if all(f.may_match(min_max.get(f.column), columns[f.column].type) for f in filters)
        for fragment in _slice_row_group(row_group, options.partition_bytes)
    ]
    total_bytes = sum(fragment.nbytes for fragment in fragments)
    max_bytes = min(options.partition_bytes, total_bytes / max(options.min_partitions, 1))
    return [
        (list(_merge_row_groups(packed)), sum(fragment.row_count for fragment in packed))
        for packed in pack_fragments(fragments, max_bytes)
    ]


def _unify_column(
    name: str, footers: list[Footer], samples: list[Footer], kind: str | None
) -> FileColumn:
    for footer in samples:
        if name not in footer.schema.types:
            return FileColumn.as_missing(name, footer.file)
        if len(footer.schema.leaf_indices[name]) > 1 and footer.schema.names.count(name) > 1:
            return FileColumn.as_duplicated(name, footer.file)
    map_footers = partial(map_concurrently, items=footers, remote=footers[0].file.is_remote)
    type_ = _unify_types(name, samples)
    if type_ is None:
        # Writers give a column without values an arbitrary type.
        is_null = map_footers(partial(_check_all_chunks, name=name, predicate=_is_all_null))
        samples = [footer for footer, skip in zip(footers, is_null, strict=True) if not skip]
        type_ = _unify_types(name, samples)
    if type_ is None:
        urls = {footer.schema.types[name]: footer.file.url for footer in samples}
        conflict = ", but ".join(f"{file_type} in {url}" for file_type, url in urls.items())
        error = f"Column {name!r} contains {conflict}. Write all files with one type, or {DROP}."
        return FileColumn(name, error=error)
    if pa.types.is_null(type_) and kind:
        type_ = KINDS[kind]
    column = FileColumn.from_arrow_type(name, type_, categorical=pa.types.is_dictionary(type_))
    if kind == "number" and is_pandas_extension(type_) and get_value_type(type_) == pa.int64():
        # The model was fitted on the ordinals of the periods.
        return replace(column, type=pa.int64())
    if pa.types.is_decimal(type_) and type_.scale == 0:
        if not any(name in footer.int64_overflows for footer in footers):
            return replace(column, type=pa.int64())
    elif pa.types.is_timestamp(type_) and type_.unit != "ns":
        # A kept column needs the finest unit, unless other files exceed its range.
        units = {getattr(footer.schema.types[name], "unit", None) for footer in samples}
        if "ns" in units and all(map_footers(partial(_fits_nanoseconds, name=name))):
            return replace(column, storage_type=pa.timestamp("ns", type_.tz))
    return column


def _unify_types(name: str, footers: Sequence[Footer]) -> pa.DataType | None:
    types = {f.schema.types[name] for f in footers if name not in f.schema.int96_columns}
    # INT96 stores no time zone; its writers use UTC.
    is_zoned = any(getattr(type_, "tz", None) for type_ in types)
    for type_ in (f.schema.types[name] for f in footers if name in f.schema.int96_columns):
        types.add(pa.timestamp("us", "UTC") if is_zoned and pa.types.is_timestamp(type_) else type_)
    dictionaries = list(filter(pa.types.is_dictionary, types))
    common = column_types.find_common_type(
        set(map(get_value_type, types)) if dictionaries else types
    )
    if common is None or not dictionaries or pa.types.is_null(common):
        return common
    return pa.dictionary(pa.int32(), common, all(type_.ordered for type_ in dictionaries))


def _fits_nanoseconds(footer: Footer, name: str) -> bool:
    unit = getattr(footer.schema.types[name], "unit", "day")
    limit = (2**63 - 1) // _NANOSECONDS_PER_UNIT.get(unit, 86_400 * 10**9)
    is_in_range = partial(_is_within_range, low=-limit, high=limit)
    return unit == "ns" or _check_all_chunks(footer, name, is_in_range)


def _slice_row_group(group: ParquetFragment, max_bytes: int) -> Iterator[ParquetFragment]:
    """Yield a whole row group, or slices of about ``max_bytes`` if it is oversized."""
    if group.nbytes <= _SLICE_THRESHOLD * max_bytes:
        yield group
        return
    slice_count = -(-group.nbytes // max_bytes)
    step = -(-group.row_count // slice_count)
    for start in range(0, group.row_count, step):
        row_count = min(step, group.row_count - start)
        nbytes = group.nbytes * row_count // group.row_count
        yield replace(group, start=start, row_count=row_count, nbytes=nbytes)


def _merge_row_groups(fragments: Sequence[ParquetFragment]) -> Iterator[ParquetFragment]:
    """Merge consecutive whole row groups of a file, so that it is opened once."""
    for _, group in groupby(fragments, lambda f: (f.file.path, f.start is None or f.extent)):
        run = list(group)
        yield replace(
            run[0],
            row_groups=tuple(index for fragment in run for index in fragment.row_groups),
            row_count=sum(fragment.row_count for fragment in run),
            nbytes=sum(fragment.nbytes for fragment in run),
        )
