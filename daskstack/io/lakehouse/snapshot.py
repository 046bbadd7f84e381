"""What a table format must provide: the schema, data files and deleted rows of one snapshot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem

from daskstack.errors import DataError
from daskstack.io.filters import Filter
from daskstack.io.storage import run_storage_operation
from daskstack.redaction import redact_credentials

T = TypeVar("T")

FIELD_ID_KEY = b"PARQUET:field_id"


@dataclass(frozen=True)
class TableLocation:
    """The root directory of a table. ``fs`` is None for the local disk."""

    format_name: str
    path: str = field(repr=False)
    fs: AbstractFileSystem | None = field(repr=False)

    @property
    def unredacted_url(self) -> str:
        return self.path if self.fs is None else self.fs.unstrip_protocol(self.path)

    def __str__(self) -> str:
        return f"The {self.format_name} table {redact_credentials(self.unredacted_url)}"

    def run_operation(self, operation: Callable[[], T]) -> T:
        """Return ``operation()``, with retries, and with library errors as `DataError`."""
        hint = f"Check that it is a complete {self.format_name} table, and your access to it."
        return run_storage_operation(operation, self.unredacted_url, self.fs, hint)

    def resolve_url(self, url: str) -> str:
        """Return the path in ``fs`` of a URL from the table's metadata."""
        fs = self.fs or LocalFileSystem()
        protocols = (fs.protocol,) if isinstance(fs.protocol, str) else fs.protocol
        if (split_protocol(url)[0] or "file") not in protocols:
            raise DataError(
                f"{self} refers to {redact_credentials(url)}, which is on another file system. "
                "Give the URL at which the table was written."
            )
        return fs._strip_protocol(url)

    def make_feature_error(self, feature: str) -> DataError:
        return DataError(
            f"{self} uses {feature}, which cannot be read. Rewrite the table without that "
            "feature, or export its current rows to Parquet."
        )


@dataclass(frozen=True)
class DataFile:
    """A Parquet file of a snapshot.

    ``constants`` has the partition value or default of columns that the file does not store, and
    ``deleted_rows`` the sorted indices of the rows that are no longer in the table.
    """

    path: str
    constants: Mapping[str, Any]
    deleted_rows: np.ndarray | None


class Snapshot(Protocol):
    """One version of a table. Later commits do not affect it."""

    location: TableLocation
    snapshot_id: int | None
    schema: pa.Schema

    def list_data_files(self, filters: Sequence[Filter]) -> list[DataFile]:
        """Return the files that can contain rows which satisfy the bound ``filters``."""

    def map_columns(self, file_schema: pa.Schema) -> dict[str, str]:
        """Return the stored name of each table column that a file with this schema contains."""


def get_names_by_field_id(file_schema: pa.Schema) -> dict[int, str]:
    fields = (field for field in file_schema if FIELD_ID_KEY in (field.metadata or {}))
    return {int(field.metadata[FIELD_ID_KEY]): field.name for field in fields}
