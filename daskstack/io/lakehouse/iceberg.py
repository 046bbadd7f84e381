"""The current snapshot of an Iceberg table, through pyiceberg."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import time
from typing import Any

import numpy as np
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from pyiceberg import expressions
from pyiceberg.catalog import load_catalog
from pyiceberg.io import FileIO
from pyiceberg.io.fsspec import FsspecInputFile
from pyiceberg.io.pyarrow import _read_all_delete_files, schema_to_pyarrow
from pyiceberg.manifest import FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.transforms import IdentityTransform

from daskstack.errors import DataError
from daskstack.io.column_types import is_text
from daskstack.io.filters import Filter
from daskstack.io.lakehouse.snapshot import DataFile, TableLocation, get_names_by_field_id

_METADATA_VERSION = re.compile(r"/v?(\d+)[^/]*\.metadata\.json(\.gz)?$")
_COMPARISONS: dict[str, Any] = {
    "<": expressions.LessThan,
    "<=": expressions.LessThanOrEqual,
    ">": expressions.GreaterThan,
    ">=": expressions.GreaterThanOrEqual,
}


class _ReadOnlyFileIO(FileIO):
    """Makes pyiceberg use the job's fsspec file system, and therefore its storage options."""

    def __init__(self, location: TableLocation) -> None:
        super().__init__()
        self._location, self.fs = location, location.fs or LocalFileSystem()

    def new_input(self, location: str) -> FsspecInputFile:
        return FsspecInputFile(self._location.resolve_url(location), self.fs)

    def new_output(self, location: str) -> Any:
        raise PermissionError(f"{location} is part of an input table.")

    delete = new_output  # type: ignore[assignment]


def find_metadata_in_catalog(catalog_name: str, table_name: str) -> str:
    """Return the URL of a table's current metadata file. pyiceberg's settings name the catalog."""
    return load_catalog(catalog_name).load_table(table_name).metadata_location


class IcebergSnapshot:
    def __init__(self, location: TableLocation, metadata_path: str | None = None) -> None:
        self.location, self._io = location, _ReadOnlyFileIO(location)
        self._metadata = self._read_metadata(metadata_path or self._find_current_metadata())
        self.snapshot_id = self._metadata.current_snapshot_id
        self._fields = self._metadata.schema().fields
        self.schema = schema_to_pyarrow(self._metadata.schema(), include_field_ids=False)

    def list_data_files(self, filters: Sequence[Filter]) -> list[DataFile]:
        scan = DataScan(self._metadata, self._io)
        for condition in filters:
            scan = scan.filter(
                _translate_filter(condition, self.schema.field(condition.column).type)
            )
        try:
            tasks = list(scan.plan_files())
        except ValueError as error:
            if "equality deletes" not in str(error):
                raise
            raise self.location.make_feature_error("equality deletes") from error
        for file in (task.file for task in tasks):
            if file.file_format != FileFormat.PARQUET:
                raise self.location.make_feature_error(f"{file.file_format.name} data files")
            if file.key_metadata:
                raise self.location.make_feature_error("encryption")
        # The public scan decodes whole files, which can exceed a worker's memory.
        deletes = _read_all_delete_files(self._io, tasks)
        return [
            DataFile(
                self.location.resolve_url(task.file.file_path),
                self._get_constants(task),
                _merge_positions(deletes.get(task.file.file_path)),
            )
            for task in tasks
        ]

    def map_columns(self, file_schema: pa.Schema) -> dict[str, str]:
        if not (names := get_names_by_field_id(file_schema)):
            if (name_mapping := self._metadata.name_mapping()) is None:
                raise self.location.make_feature_error("files without field IDs or a name mapping")
            stored = set(file_schema.names)
            names = {f.field_id or 0: n for f in name_mapping.root for n in f.names if n in stored}
        return {f.name: names[f.field_id] for f in self._fields if f.field_id in names}

    def _get_constants(self, task: FileScanTask) -> dict[str, Any]:
        partition_values = {
            field.source_id: task.file.partition[index]
            for index, field in enumerate(self._metadata.specs()[task.file.spec_id].fields)
            if isinstance(field.transform, IdentityTransform)
        }
        values = {f.name: partition_values.get(f.field_id, f.initial_default) for f in self._fields}
        return {name: value for name, value in values.items() if value is not None}

    def _read_metadata(self, path: str) -> TableMetadata:
        return FromInputFile.table_metadata(FsspecInputFile(path, self._io.fs))

    def _find_current_metadata(self) -> str:
        """Return the metadata file with the highest version, unless the history is ambiguous.

        version-hint.text is not used: it is written after the commit, so it can be stale.
        """
        by_version = defaultdict(list)
        for path in self._io.fs.ls(f"{self.location.path}/metadata", detail=False):
            if match := _METADATA_VERSION.search(path):
                by_version[int(match[1])].append(path)
        newest, oldest = by_version[max(by_version)], by_version[min(by_version)]
        # A dropped table leaves its files behind, and a failed commit leaves its metadata file.
        table_uuids = {self._read_metadata(path).table_uuid for path in {*newest, *oldest}}
        if len(newest) > 1 or len(table_uuids) > 1:
            cause = "several tables" if len(table_uuids) > 1 else "concurrent commits"
            raise DataError(
                f"{self.location} has metadata files of {cause}, and only its catalog tells which "
                "is current. Give iceberg://CATALOG/NAMESPACE.TABLE, or the current metadata file."
            )
        return newest[0]


def _merge_positions(chunks: list[pa.ChunkedArray] | None) -> np.ndarray | None:
    return np.unique(np.concatenate([chunk.to_numpy() for chunk in chunks])) if chunks else None


def _translate_filter(condition: Filter, type_: pa.DataType) -> Any:
    """Return a predicate for pruning: it is true at least for the rows that ``condition`` keeps."""
    values = [value.as_py() for value in condition.values]
    if pa.types.is_date(type_):
        is_exact = all(value.time() == time.min for value in values)
        values = [value.date() for value in values]
    elif pa.types.is_integer(type_):
        is_exact = all(isinstance(value, int) for value in values)
    else:
        # pyiceberg rounds float and decimal literals to the column's type.
        is_exact = is_text(type_) or type_ == pa.bool_() or getattr(type_, "unit", "") == "us"
        is_exact = is_exact and not pa.types.is_time(type_)
    if is_exact and condition.operator == "in":
        return expressions.In(condition.column, values)  # type: ignore[call-arg,arg-type]
    if is_exact and condition.operator in _COMPARISONS:
        return _COMPARISONS[condition.operator](condition.column, values[0])
    return expressions.AlwaysTrue()
