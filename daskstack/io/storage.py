"""Access to one input file: retries, error messages and change detection."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa
import xxhash
from fsspec import AbstractFileSystem

from daskstack.errors import DaskStackError, DataError
from daskstack.redaction import redact_credentials
from daskstack.retry import retry_io

T = TypeVar("T")
R = TypeVar("R")

# Below this size, one request for the whole file is faster than several range requests.
_SMALL_FILE_BYTES = 1 << 20
_MAX_CONCURRENT_REQUESTS = 16
# HTTP's Last-Modified header is not listed: a rewrite within the same second keeps its value.
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_CHECKSUM_PREFIX = "tail-checksum:"
_ACCESS_HINT = "Check the path and your access to it."


@dataclass(frozen=True)
class InputFile:
    """A file as it was listed. ``name`` is relative, and ``fs`` is None for the local disk."""

    path: str = field(repr=False)
    name: str
    size: int
    version: str
    fs: AbstractFileSystem | None = field(default=None, repr=False, compare=False)
    hive_keys: Mapping[str, str | None] = field(default_factory=dict, compare=False)

    @property
    def unredacted_url(self) -> str:
        return self.path if self.fs is None else self.fs.unstrip_protocol(self.path)

    @property
    def url(self) -> str:
        return self.path if self.fs is None else redact_credentials(self.unredacted_url)

    @property
    def is_remote(self) -> bool:
        return self.fs is not None

    @property
    def has_version(self) -> bool:
        return not self.version.startswith(_CHECKSUM_PREFIX)

    def open(self, *, sequential: bool = False) -> Any:
        """Return a seekable binary stream."""
        if self.fs is None:
            return pa.OSFile(self.path)
        if self.size <= _SMALL_FILE_BYTES:
            return pa.BufferReader(self.fs.cat_file(self.path))
        return self.fs.open(self.path, "rb", cache_type="readahead" if sequential else "none")

    def read_with(self, read: Callable[[Any], T], hint: str = _ACCESS_HINT) -> T:
        """Return ``read(stream)``, with retries. For metadata; rows need `run_read`."""

        def open_and_read() -> T:
            with self.open() as stream:
                return read(stream)

        return run_storage_operation(open_and_read, self.url, self.fs, hint)

    def run_read(self, operation: Callable[[], T], hint: str = _ACCESS_HINT) -> T:
        """Return ``operation()``, with retries, if the file is still unchanged afterwards."""
        try:
            result = run_storage_operation(operation, self.url, self.fs, hint)
        except DataError:
            # A rewritten file usually fails to decode; report the rewrite as the cause.
            self.check_unchanged()
            raise
        self.check_unchanged()
        return result

    def check_unchanged(self) -> None:
        current = run_storage_operation(lambda: stat_file(self.path, self.fs), self.url, self.fs)
        if current != (self.size, self.version):
            raise DataError(
                f"{self.url} changed while it was being read. "
                "Wait until its writer has finished, then run again."
            )


def stat_file(
    path: str, fs: AbstractFileSystem | None, info: Mapping[str, Any] | None = None
) -> tuple[int, str]:
    """Return a file's size and version. ``info`` is its fsspec listing entry, if there is one."""
    if fs is None:
        stat = os.stat(path)
        return stat.st_size, str(stat.st_mtime_ns)
    # Some listings omit a version that a request for the single file reports.
    if info is None or not any(map(info.get, _VERSION_FIELDS)):
        fs.invalidate_cache(path)
        info = fs.info(path)
    size = len(fs.cat_file(path)) if info.get("size") is None else info["size"]
    if version := next(filter(None, map(info.get, _VERSION_FIELDS)), None):
        return size, str(version)
    # A checksum of the file's tail only, so equal checksums do not imply equal content.
    tail = fs.cat_file(path, start=size - _SMALL_FILE_BYTES if size > _SMALL_FILE_BYTES else None)
    return size, _CHECKSUM_PREFIX + xxhash.xxh3_128_hexdigest(tail)


def run_storage_operation(
    operation: Callable[[], T],
    url: str,
    fs: AbstractFileSystem | None,
    hint: str = _ACCESS_HINT,
    storage_options: Mapping[str, Any] | None = None,
) -> T:
    """Return ``operation()``. Retry transient errors, and name ``url`` in all others."""

    def run_attempt() -> T:
        try:
            return operation()
        except OSError as error:
            # Arrow reports corrupt data as an OSError without errno, which no retry fixes.
            if "://" not in url and type(error) is OSError and error.errno is None:
                raise ValueError(error) from error
            raise

    storage_options = storage_options if fs is None else fs.storage_options
    try:
        return retry_io(run_attempt, url, storage_options=storage_options)
    except (DaskStackError, MemoryError):
        raise
    # Every storage driver and decompressor has its own exception classes.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        message = f"{url} cannot be read: {cause}. {hint}"
        if isinstance(error, FileNotFoundError):
            message = f"{url} does not exist. Check the path; every worker needs access to it."
        elif isinstance(error, PermissionError):
            message = f"{url} may not be read: {cause}. Check its permissions and your credentials."
        # A driver's traceback can contain credentials.
        chained = None if "://" in url else error
        raise DataError(redact_credentials(message, storage_options)) from chained


def map_concurrently(function: Callable[[T], R], items: Sequence[T], *, remote: bool) -> list[R]:
    """Map in order. For remote files, a bounded number of calls run concurrently."""
    if not remote or len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, items))
