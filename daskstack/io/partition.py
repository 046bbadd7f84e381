"""Partitions of a dataset: the scan that plans them, and reading one in any process."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskstack.errors import DataError, format_suggestion
from daskstack.io.column_types import DROP, FileColumn, cast_column
from daskstack.io.csv_reader import CsvFragment
from daskstack.io.filters import Filter
from daskstack.io.hive import get_key_values
from daskstack.io.parquet_reader import ParquetFragment
from daskstack.io.storage import InputFile, map_concurrently
from daskstack.io.table_fragment import TableFragment

# Below this mean chunk length, the later overhead per chunk costs more than one copy.
_MIN_CHUNK_ROWS = 16_384


Fragment = CsvFragment | ParquetFragment | TableFragment  # consecutive rows of one file
FragmentT = TypeVar("FragmentT", bound=Fragment)
# (task name, function, items) -> the results in order.
TaskMapper = Callable[[str, Callable[[Any], Any], Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class ScanOptions:
    """The parameters of `open_dataset` that concern the content of the files."""

    columns: Collection[str] | None
    hive_keys: Collection[str]
    types: Mapping[str, str]
    filters: Sequence[Filter]
    partition_bytes: int = 64 << 20
    min_partitions: int = 1
    targets: Sequence[str] = ()
    csv_formats: Sequence[str] = ()
    check_header: Callable[[Sequence[str]], None] = lambda _: None
    map_tasks: TaskMapper = lambda _, function, items: list(map(function, items))

    def includes_column(self, name: str) -> bool:
        return name not in self.hive_keys and (self.columns is None or name in self.columns)


@dataclass(frozen=True)
class ScanPlan:
    """All column names, the requested columns, and each partition's fragments and row count."""

    names: Sequence[str]
    columns: Mapping[str, FileColumn]
    partitions: Sequence[tuple[Sequence[Fragment], int]]
    csv_formats: tuple[str, ...] = ()


def pack_fragments(fragments: list[FragmentT], max_bytes: float) -> Iterator[list[FragmentT]]:
    """Group consecutive fragments as long as their total size is at most ``max_bytes``."""
    group: list[FragmentT] = []
    nbytes = 0
    for fragment in fragments:
        if group and nbytes + fragment.nbytes > max_bytes:
            yield group
            group, nbytes = [], 0
        group.append(fragment)
        nbytes += fragment.nbytes
    if group:
        yield group


@dataclass(frozen=True)
class FilePartition:
    """Consecutive rows of a dataset. ``row_count`` is None if it depends on a row filter."""

    row_count: int | None
    _fragments: tuple[Fragment, ...] = field(repr=False)
    _columns: Mapping[str, FileColumn] = field(repr=False, hash=False)
    _names: tuple[str, ...] = field(repr=False)
    _filters: tuple[Filter, ...] = field(repr=False)

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash that changes with the rows or their types; None if a file has no version."""
        if not all(fragment.file.has_version for fragment in self._fragments):
            return None
        ranges = [
            (f.file.unredacted_url, f.file.size, f.file.version, f.extent) for f in self._fragments
        ]
        filters = [(f.column, f.operator, f.literals) for f in self._filters]
        # Score directories store this hash, so the text must not follow renames in the code.
        columns = ", ".join(
            f"Column(name={name!r}, stored={c.storage_type!r}, type={c.type!r}, "
            f"unusable={c.is_unsupported}, categorical={c.categorical}, is_key={c.is_key}, "
            f"spelling={c.value_format!r})"
            for name, c in sorted(self._columns.items())
        )
        return hashlib.sha256(f"({ranges}, {filters}, [{columns}])".encode()).hexdigest()[:32]

    def read(
        self, names: Sequence[str] | None = None, *, verbatim: Collection[str] = ()
    ) -> pa.Table:
        """Read the columns ``names``, by default all that have a supported type.

        Text is dictionary-encoded. Columns in ``verbatim`` keep their stored type and values.
        """
        if names is None:
            names = [n for n in self._names if n in verbatim or not self._columns[n].is_unsupported]
        types = {name: self._get_type(name, verbatim) for name in names}
        if not self._fragments:
            return pa.Table.from_batches([], pa.schema(types))
        filter_types = {f.column: self._get_type(f.column, ()) for f in self._filters}
        table = self._read_columns(filter_types | types, verbatim)
        if not self._filters:
            return table
        cast = {name: cast_column(table[name], type_) for name, type_ in filter_types.items()}
        masks = (condition.compute_mask(cast[condition.column]) for condition in self._filters)
        return table.filter(reduce(pc.and_, masks)).select(list(types))

    def _get_type(self, name: str, verbatim: Collection[str]) -> pa.DataType:
        if name not in self._columns:
            suggestion = format_suggestion(name, self._names)
            raise DataError(f"Column {name!r} is missing from the input.{suggestion}")
        column = self._columns[name]
        type_ = column.storage_type if name in verbatim else column.type
        if type_ is None:
            raise DataError(column.error)
        return type_

    def _read_columns(
        self, types: Mapping[str, pa.DataType], verbatim: Collection[str]
    ) -> pa.Table:
        columns = [self._columns[name] for name in types]
        files = [fragment.file for fragment in self._fragments]
        read = methodcaller("read", [column for column in columns if not column.is_key], verbatim)
        tables = map_concurrently(read, self._fragments, remote=files[0].is_remote)
        row_counts = [table.num_rows for table in tables]
        if not columns:
            return pa.table({"": pa.nulls(sum(row_counts))}).select([])
        arrays = {}
        for column, (name, type_) in zip(columns, types.items(), strict=True):
            if column.is_key:
                keys = pa.chunked_array([get_key_values(column, files)])
                file_indices = np.repeat(np.arange(len(tables)), row_counts)
                arrays[name] = cast_column(keys, type_).take(file_indices)
            else:
                arrays[name] = _concat_column(files, tables, name, type_, name in verbatim)
        return pa.table(arrays)


def _concat_column(
    files: list[InputFile], tables: list[pa.Table], name: str, type_: pa.DataType, is_verbatim: bool
) -> pa.ChunkedArray:
    # cast_column rounds integers to floats and truncates time units; Arrow's safe cast raises.
    needs_safe_cast = is_verbatim and (pa.types.is_timestamp(type_) or pa.types.is_floating(type_))
    chunks = []
    for file, table in zip(files, tables, strict=True):
        values = table[name]
        try:
            chunks += cast_column(values, type_).chunks
            if needs_safe_cast and values.null_count < len(values):
                values.cast(type_, safe=True)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"Column {name!r} of {file.url} cannot be cast to {type_}, the common type of "
                f"all files: {error}. Write all files with one type, or {DROP}."
            ) from error
    values = pa.chunked_array(chunks, type_)
    if len(chunks) > 1 and len(values) < _MIN_CHUNK_ROWS * len(chunks):
        values = pa.table([values], [name]).combine_chunks()[0]
    return values
