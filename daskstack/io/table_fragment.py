"""Reading of a Delta or Iceberg data file under the table's schema, without its deleted rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import xxhash

from daskstack.io.column_types import FileColumn
from daskstack.io.parquet_reader import ParquetFragment
from daskstack.io.storage import InputFile


@dataclass(frozen=True)
class TableFragment:
    """Rows of a data file. ``live_bitmap`` has a bit for each, and is None if none is deleted."""

    source: ParquetFragment
    stored_names: Mapping[str, str]
    constants: Mapping[str, Any]
    live_bitmap: bytes | None
    row_count: int

    @property
    def file(self) -> InputFile:
        return self.source.file

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    @property
    def extent(self) -> object:
        # A commit can delete rows or rename columns without a change to the file.
        deletions = self.live_bitmap and xxhash.xxh3_128_hexdigest(self.live_bitmap)
        columns = sorted(self.stored_names.items()), sorted(self.constants.items())
        return self.source.extent, deletions, columns

    def read(self, columns: Sequence[FileColumn], verbatim: Collection[str]) -> pa.Table:
        names, stored_row_count = self.stored_names, self.source.row_count
        stored = self.source.read(
            [replace(c, name=names[c.name]) for c in columns if c.name in names],
            [names[name] for name in verbatim if name in names],
        )
        if self.live_bitmap is not None:
            buffers = [None, pa.py_buffer(self.live_bitmap)]
            stored = stored.filter(pa.Array.from_buffers(pa.bool_(), stored_row_count, buffers))
        arrays = {
            c.name: stored[names[c.name]] if c.name in names else self._repeat_constant(c)
            for c in columns
        }
        return pa.table(arrays) if arrays else stored

    def _repeat_constant(self, column: FileColumn) -> pa.Array:
        if (value := self.constants.get(column.name)) is None:
            return pa.nulls(self.row_count, column.storage_type)
        return pa.repeat(pa.scalar(value, column.storage_type), self.row_count)
