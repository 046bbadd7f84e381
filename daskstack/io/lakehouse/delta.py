"""The current snapshot of a Delta table, through deltalake."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable

from daskstack.errors import DataError
from daskstack.io.filters import Filter
from daskstack.io.lakehouse.snapshot import DataFile, TableLocation, get_names_by_field_id

_MAX_READER_VERSION = 3
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
# The fsspec options that deltalake knows under another name.
_OPTION_NAMES = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "region_name": "aws_region",
    "profile": "aws_profile",
    "anon": "skip_signature",
    "requester_pays": "aws_request_payer",
}


class DeltaSnapshot:
    def __init__(self, location: TableLocation) -> None:
        self.location = location
        self._table = DeltaTable(location.unredacted_url, storage_options=_get_options(location))
        protocol = self._table.protocol()
        if protocol.min_reader_version > _MAX_READER_VERSION:
            raise location.make_feature_error(f"reader version {protocol.min_reader_version}")
        if features := sorted(set(protocol.reader_features or ()) - _READER_FEATURES):
            raise location.make_feature_error(f"the reader feature {', '.join(features)}")
        self.snapshot_id: int | None = self._table.version()
        self.schema = pa.schema(self._table.schema().to_arrow())
        metadata = self._table.metadata()
        self._partition_names = metadata.partition_columns
        self._mapping_mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()

    def list_data_files(self, filters: Sequence[Filter]) -> list[DataFile]:
        if not self._table.file_uris():
            return []
        actions = pa.table(self._table.get_add_actions())
        paths = list(map(self._resolve_path, actions["path"].to_pylist()))
        values = pa.table({"": pa.nulls(len(paths))}).select([])
        if self._partition_names:
            values = pa.Table.from_struct_array(actions["partition"])
        is_selected = np.ones(len(paths), bool)
        for condition in filters:
            if condition.column in self._partition_names:
                is_selected &= condition.compute_mask(values[condition.column]).to_numpy()
        deleted_rows = self._read_deletion_vectors()
        if unknown_paths := deleted_rows.keys() - paths:
            raise DataError(
                f"{self.location} has a deletion vector for {min(unknown_paths)}, which is not "
                "among its files. Export its current rows to Parquet."
            )
        return [
            DataFile(path, constants, deleted_rows.get(path))
            for path, constants, keep in zip(paths, values.to_pylist(), is_selected, strict=True)
            if keep
        ]

    def map_columns(self, file_schema: pa.Schema) -> dict[str, str]:
        fields = [field for field in self.schema if field.name not in self._partition_names]
        if self._mapping_mode == "id":
            if not (names := get_names_by_field_id(file_schema)):
                raise self.location.make_feature_error("column mapping by ID without field IDs")
            keys = {f.name: int(f.metadata[b"delta.columnMapping.id"]) for f in fields}
            return {name: names[key] for name, key in keys.items() if key in names}
        # Delta's column names are case-insensitive.
        stored_names = {name.lower(): name for name in file_schema.names}
        physical_names = {field.name: self._get_physical_name(field).lower() for field in fields}
        return {n: stored_names[key] for n, key in physical_names.items() if key in stored_names}

    def _get_physical_name(self, field: pa.Field) -> str:
        if self._mapping_mode == "name":
            return field.metadata[b"delta.columnMapping.physicalName"].decode()
        return field.name

    def _resolve_path(self, uri: str) -> str:
        """The log has percent-encoded URIs, which are absolute or relative to the table."""
        is_absolute = uri.startswith(("/", "file:")) or "://" in uri
        url = uri if is_absolute else f"{self._table.table_uri.rstrip('/')}/{uri}"
        return self.location.resolve_url(unquote(url))

    def _read_deletion_vectors(self) -> dict[str, np.ndarray]:
        if "deletionVectors" not in (self._table.protocol().reader_features or ()):
            return {}
        return {
            self._resolve_path(uri.as_py()): np.flatnonzero(~np.asarray(is_live.values))
            for batch in pa.RecordBatchReader.from_stream(self._table.deletion_vectors())
            for uri, is_live in zip(batch["filepath"], batch["selection_vector"], strict=True)
        }


def _get_options(location: TableLocation) -> dict[str, str]:
    """Translate the file system's fsspec options, since deltalake has its own storage clients."""
    if location.fs is None:
        return {}
    options: dict[str, Any] = dict(location.fs.storage_options)
    options |= options.pop("client_kwargs", None) or {}
    token_name = "aws_session_token" if "s3" in location.fs.protocol else "service_account"
    names = _OPTION_NAMES | {"token": token_name}
    if str(options.get("endpoint_url")).startswith("http://"):
        options["allow_http"] = True
    return {
        names.get(name, name): str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in options.items()
        if value is not None and not isinstance(value, Mapping)
    }
