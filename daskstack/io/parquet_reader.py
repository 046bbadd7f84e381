"""Decoding of Parquet row groups, and of slices of an oversized one."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

# Registers pandas' extension types, without which Arrow reads a period as an integer.
import pandas.core.arrays.arrow.extension_types  # noqa: F401
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from daskstack.errors import DataError
from daskstack.io import stream_cache
from daskstack.io.column_types import DROP, FileColumn, get_value_type, is_text
from daskstack.io.storage import InputFile

CORRUPT_FILE_HINT = "If it is truncated or not Parquet, write it again or remove it."
_BATCH_ROWS = 65_536
_STREAM_BUFFER_BYTES = 1 << 20
# The years 0 to 10000, in microseconds since the Unix epoch.
_INT96_RANGE = range(-62_167_219_200 * 10**6, 253_433_923_200 * 10**6)
# The column names, those of them to dictionary-encode, and the unit of INT96 timestamps.
_Selection = tuple[tuple[str, ...], tuple[str, ...], str]


@dataclass(frozen=True)
class ParquetFragment:
    """Whole row groups of a file or, if ``start`` is set, a slice of one row group."""

    file: InputFile
    int96_columns: frozenset[str]
    row_groups: tuple[int, ...]
    row_count: int
    nbytes: int
    start: int | None = None

    @property
    def extent(self) -> object:
        return self.row_groups, self.start, self.row_count

    def read(self, columns: Sequence[FileColumn], verbatim: Collection[str]) -> pa.Table:
        """Read ``columns``. Text is dictionary-encoded, unless its column is in ``verbatim``."""
        if not columns:
            self.file.check_unchanged()
            return pa.table({"": pa.nulls(self.row_count)})
        names = tuple(column.name for column in columns)
        text_names = tuple(
            c.name for c in columns if c.name not in verbatim and is_text(get_value_type(c.type))
        )
        table = self._read_table((names, text_names, "us"))
        for name in self.int96_columns.intersection(names):
            if pa.types.is_timestamp(table[name].type):
                self._check_int96(table[name].cast(pa.int64()), name, name in verbatim)
        for name in text_names:
            _check_utf8(table[name], name, self.file)
        return table

    def _read_table(self, selection: _Selection) -> pa.Table:
        decode = self._decode_row_groups if self.start is None else self._decode_slice
        return self.file.run_read(lambda: decode(selection), CORRUPT_FILE_HINT)

    def _decode_row_groups(self, selection: _Selection) -> pa.Table:
        with self.file.open() as stream:
            is_remote = not isinstance(stream, pa.NativeFile)
            reader, leaves = self._open_reader(stream, selection, pre_buffer=is_remote)
            return reader.read_row_groups(self.row_groups, leaves, use_threads=False)

    def _decode_slice(self, selection: _Selection) -> pa.Table:
        """Arrow cannot seek within a row group, so earlier rows are decoded and discarded."""
        start = self.start or 0
        key, stop = (self.file, self.row_groups, selection), start + self.row_count
        if cached := stream_cache.take_stream(key, start):
            position, (buffered, stream, group_row_count) = cached
        else:
            options = {"pre_buffer": False, "buffer_size": _STREAM_BUFFER_BYTES}
            reader, leaves = self._open_reader(self.file.open(), selection, **options)
            batch_rows = min(_BATCH_ROWS, self.row_count)
            stream = reader.iter_batches(batch_rows, self.row_groups, leaves, use_threads=False)
            group_row_count = reader.metadata.row_group(self.row_groups[0]).num_rows
            position, buffered = 0, []
        batches = []
        for batch in chain(buffered, stream):
            first, last = max(start - position, 0), min(stop - position, batch.num_rows)
            if first < last:
                batches.append(batch.slice(first, last - first))
            position += last
            if position == stop:
                break
        if stop < group_row_count:
            state = [batch.slice(last)], stream, group_row_count
            stream_cache.store_stream(key, stop, state, column_count=len(selection[0]))
        return pa.Table.from_batches(batches)

    def _check_int96(self, microseconds: pa.ChunkedArray, name: str, is_verbatim: bool) -> None:
        extremes = pc.min_max(microseconds).as_py().values()
        if any(value is not None and value not in _INT96_RANGE for value in extremes):
            raise DataError(
                f"Column {name!r} of {self.file.url} contains an INT96 timestamp outside the "
                f"years 1 to 9999, which cannot be read reliably. Correct that value, or {DROP}."
            )
        if is_verbatim:
            nanoseconds = self._read_table(((name,), (), "ns"))[name].cast(pa.int64())
            # Outside the range of nanoseconds, both sides overflow to the same value.
            if not nanoseconds.equals(pc.multiply(microseconds, 1000)):
                raise DataError(
                    f"Column {name!r} of {self.file.url} contains INT96 timestamps with "
                    "nanoseconds, which cannot be kept exactly. Write it as timestamp[ns]."
                )

    def _open_reader(
        self, stream: object, selection: _Selection, **options: Any
    ) -> tuple[pq.ParquetReader, list[int]]:
        names, text_names, unit = selection
        reader = open_reader(stream, unit, **options)
        leaves, metadata = get_leaf_indices(reader), reader.metadata
        groups = list(map(metadata.row_group, self.row_groups))
        dictionary_leaves = [
            leaf
            for leaf in (leaves[name][0] for name in text_names)
            if all(_supports_dictionary(group.column(leaf)) for group in groups)
        ]
        if dictionary_leaves:
            options |= {"metadata": metadata, "read_dictionary": dictionary_leaves}
            reader = open_reader(stream, unit, **options)
        return reader, [leaf for name in names for leaf in leaves[name]]


def open_reader(stream: object, int96_unit: str = "us", **options: object) -> pq.ParquetReader:
    """Open a file. Arrow's default INT96 unit, ns, overflows outside the years 1677 to 2262."""
    reader = pq.ParquetReader()
    options |= {"coerce_int96_timestamp_unit": int96_unit, "arrow_extensions_enabled": True}
    reader.open(stream, **options)
    return reader


def get_leaf_indices(reader: pq.ParquetReader) -> dict[str, list[int]]:
    """Return each column's leaf indices. Selection by name would take 'a.b' as a nested field."""
    indices = defaultdict(list)
    for index, path in enumerate(reader.column_paths):
        indices[path[0]].append(index)
    return indices


def _supports_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Arrow cannot decode the delta encodings directly into a dictionary."""
    return chunk.physical_type == "BYTE_ARRAY" and not any("DELTA" in e for e in chunk.encodings)


def _check_utf8(values: pa.ChunkedArray, name: str, file: InputFile) -> None:
    try:
        for chunk in values.chunks:
            getattr(chunk, "dictionary", chunk).validate(full=True)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {name!r} of {file.url} contains text that is not UTF-8. "
            f"Write it again as UTF-8, or {DROP}."
        ) from error
