"""Recognition of a path or URL as a table, and loading of its current snapshot."""

import glob
import importlib
import re
from functools import partial
from types import ModuleType
from typing import Any

from daskstack.errors import DataError
from daskstack.io.lakehouse.snapshot import Snapshot, TableLocation
from daskstack.io.listing import find_table_formats, resolve_location
from daskstack.io.storage import run_storage_operation
from daskstack.redaction import redact_credentials

_CATALOG_URL = re.compile(r"iceberg://(?P<catalog>[^/]+)/(?P<table>[^/]+)")
_METADATA_FILE = re.compile(r"(?P<root>.*?)(/metadata)?/[^/]*\.metadata\.json")


def open_snapshot(url: str, storage_options: dict[str, Any] | None) -> Snapshot | None:
    """Return the current snapshot of the table at ``url``, or None if it is not a table."""
    if url.startswith("iceberg://"):
        url = _find_metadata_in_catalog(url)
    fs, path = resolve_location(url, storage_options)
    if match := _METADATA_FILE.fullmatch(path):
        location = TableLocation("Iceberg", match["root"], fs)
        snapshot_class = _import_format("Iceberg", url).IcebergSnapshot
        return location.run_operation(partial(snapshot_class, location, path))
    # A remote glob is not probed, since that takes several requests.
    formats = [] if fs and glob.has_magic(path) else find_table_formats(path, fs)
    # Delta can also write Iceberg metadata, and Hudi both. Such copies can lag behind.
    if not formats or "Hudi" in formats:
        return None
    location = TableLocation("Delta" if "Delta" in formats else "Iceberg", path.rstrip("/"), fs)
    module = _import_format(location.format_name, url)
    snapshot_class = getattr(module, f"{location.format_name}Snapshot")
    return location.run_operation(partial(snapshot_class, location))


def _find_metadata_in_catalog(url: str) -> str:
    if not (match := _CATALOG_URL.fullmatch(url)):
        raise DataError(
            f"{redact_credentials(url)} does not have the form iceberg://CATALOG/NAMESPACE.TABLE."
        )
    find_metadata = _import_format("Iceberg", url).find_metadata_in_catalog
    hint = "Check the table's name, and the catalog in .pyiceberg.yaml or PYICEBERG_CATALOG__*."
    return run_storage_operation(partial(find_metadata, *match.groups()), url, None, hint)


def _import_format(format_name: str, url: str) -> ModuleType:
    extra = format_name.lower()
    try:
        return importlib.import_module(f"daskstack.io.lakehouse.{extra}")
    except ImportError as error:
        raise DataError(
            f"The {format_name} table {redact_credentials(url)} needs daskstack's {extra!r} extra "
            f'({error}). In daskstack\'s source directory, run: pip install ".[{extra}]"'
        ) from error
