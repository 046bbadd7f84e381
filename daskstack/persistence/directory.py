"""A directory on any fsspec file system, with atomic writes, retries and actionable errors."""

import errno
import os
import posixpath
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from fsspec import AbstractFileSystem
from fsspec.core import split_protocol, url_to_fs
from fsspec.implementations.local import LocalFileSystem

from daskstack.errors import DaskStackError, StorageError
from daskstack.redaction import redact_credentials
from daskstack.retry import retry_io

T = TypeVar("T")

TEMPORARY_FILE_PATTERN = re.compile(r"\.daskstack-[0-9a-f]{32}\.tmp")
# These have no real directories, and an upload becomes visible only when it is complete.
_OBJECT_STORE_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az", "oss", "memory"}
_URL_HINT = "Check the URL's protocol and storage_options, and install its package (s3fs for s3)."
_MAX_RENAME_ATTEMPTS = 3
_MAX_CONCURRENT_REQUESTS = 10


@dataclass(frozen=True, repr=False)
class Directory:
    """Stores only an address, so each process opens its own connection. Prints no credentials."""

    url: str
    storage_options: dict[str, Any]

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], storage_options: dict | None = None) -> Self:
        if not (url := os.fspath(path)):
            raise StorageError("The directory path is empty. Pass a path or a URL.")
        if is_local(url):
            # Made absolute now, because a worker has a different working directory.
            return cls(LocalFileSystem._strip_protocol(url) or "/", {})
        directory = cls(url, dict(storage_options or {}))
        directory.resolve_path()
        return directory

    def __repr__(self) -> str:
        return redact_credentials(self.url)

    def resolve_path(self, name: str = "") -> tuple[AbstractFileSystem, str]:
        """Return the file system, and the path of `name` on it."""
        try:
            fs, root = url_to_fs(self.url, **self.storage_options)
        except (ImportError, OSError, TypeError, ValueError) as error:
            raise self._build_error("open", f"{str(error).rstrip('.')}. {_URL_HINT}") from None
        return fs, posixpath.join(root, name) if name else root

    def list_entries(self, subdirectory: str = "") -> dict[str, int | None]:
        """Map each entry's name to its size, None for a directory. A missing directory is empty."""
        fs, path = self.resolve_path(subdirectory)
        fs.invalidate_cache()
        sizes = {}
        for entry in self._run_io("list", lambda: fs.ls(path, detail=True), missing_ok=True) or ():
            entry_path, is_directory = entry["name"].rstrip("/"), entry["type"] == "directory"
            if entry_path != path.rstrip("/"):
                sizes[posixpath.basename(entry_path)] = None if is_directory else entry["size"]
            # Object store consoles mark a directory with an empty key that ends in a slash.
            elif not is_directory and not entry["name"].endswith("/"):
                raise self._build_error("list", _describe_error(NotADirectoryError()))
        return sizes

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """Return a file's bytes, or a range of them, or None if the file is missing."""
        fs, path = self.resolve_path(name)
        read_range = partial(fs.cat_file, path, start=start, end=end)
        return self._run_io(f"read {name} in", read_range, missing_ok=True)

    def write(self, name: str, data: bytes, *, sync: bool = True) -> None:
        """Write a file atomically. With `sync`, it also survives a power failure."""
        fs, path = self.resolve_path(name)
        self._run_io("write to", partial(_write_atomically, fs, path, data, sync))

    def move_file(self, source: str, target: str) -> None:
        (fs, source_path), (_, target_path) = self.resolve_path(source), self.resolve_path(target)
        # Copy and removal are retried separately, since each is idempotent only by itself.
        operation = fs.cp_file if _is_object_store(fs) else partial(_rename_file, fs)
        self._run_io(f"move {source} in", partial(operation, source_path, target_path))
        if _is_object_store(fs):
            self.remove_files([source])

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove those of the files that exist. Names are never expanded as glob patterns."""

        def remove_file(name: str) -> None:
            fs, path = self.resolve_path(name)
            self._run_io(f"remove {name} from", partial(fs.rm_file, path), missing_ok=True)

        self.map_requests(remove_file, names)

    def map_requests(self, request: Callable[..., T], *arguments: Iterable) -> list[T]:
        """Like `map`, but concurrent on an object store, where latency dominates."""
        if not _is_object_store(self.resolve_path()[0]):
            return list(map(request, *arguments))
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(request, *arguments))

    def remove_if_empty(self, subdirectory: str = "") -> None:
        fs, path = self.resolve_path(subdirectory)
        # On an object store, rmdir could only remove the bucket.
        if not _is_object_store(fs):
            with suppress(OSError):
                fs.rmdir(path)

    def check_writable(self, *, create: bool = False) -> bool:
        """Write a probe file, to fail before a long job. Return whether the directory existed."""
        fs, root = self.resolve_path()
        existed = bool(self.list_entries() or fs.exists(root))
        self.write(probe_name := _generate_temporary_name(), b"daskstack", sync=False)
        self.remove_files([probe_name])
        if not (existed or create):
            self.remove_if_empty()
        return existed

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other jobs where the file system has locks. Process exit releases the lock."""
        with ExitStack() as exit_stack:
            if sys.platform != "win32" and is_local(self.url):
                import fcntl

                with suppress(OSError):
                    descriptor = os.open(self.url, os.O_RDONLY)
                    exit_stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _run_io(self, action: str, operation: Callable[[], Any], missing_ok: bool = False) -> Any:
        try:
            return retry_io(operation, self.url, action, self.storage_options)
        except (DaskStackError, MemoryError):
            raise
        # Object store clients raise their own exception classes, such as for missing credentials.
        except Exception as error:
            if missing_ok and isinstance(error, FileNotFoundError):
                return None
            # Not chained, because the client's traceback can contain credentials.
            raise self._build_error(action, _describe_error(error)) from None

    def _build_error(self, action: str, cause: str) -> StorageError:
        cause = redact_credentials(cause, self.storage_options)
        return StorageError(f"Cannot {action} {self}: {cause}")


def is_local(url: str) -> bool:
    return split_protocol(url)[0] in (None, "file", "local")


def _is_object_store(fs: AbstractFileSystem) -> bool:
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    return not _OBJECT_STORE_PROTOCOLS.isdisjoint(protocols)


def _generate_temporary_name() -> str:
    return f".daskstack-{uuid.uuid4().hex}.tmp"


def _write_atomically(fs: AbstractFileSystem, path: str, data: bytes, sync: bool) -> None:
    if _is_object_store(fs):
        return fs.pipe_file(path, data)
    for _ in range(_MAX_RENAME_ATTEMPTS - 1):
        # The cleanup of a concurrent job can remove the temporary file or its directory.
        with suppress(FileNotFoundError):
            return _write_and_rename(fs, path, data, sync)
    return _write_and_rename(fs, path, data, sync)


def _write_and_rename(fs: AbstractFileSystem, path: str, data: bytes, sync: bool) -> None:
    parent = posixpath.dirname(path)
    temporary_path = posixpath.join(parent, _generate_temporary_name())
    sync = sync and isinstance(fs, LocalFileSystem)
    fs.makedirs(parent, exist_ok=True)
    try:
        with fs.open(temporary_path, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        _rename_file(fs, temporary_path, path)
    except BaseException:
        with suppress(OSError):
            fs.rm_file(temporary_path)
        raise
    if sync:
        # A rename is durable once its directory is synced, which not every system supports.
        with suppress(OSError), ExitStack() as exit_stack:
            descriptor = os.open(parent, os.O_RDONLY)
            exit_stack.callback(os.close, descriptor)
            os.fsync(descriptor)


def _rename_file(fs: AbstractFileSystem, source: str, target: str) -> None:
    (os.replace if isinstance(fs, LocalFileSystem) else fs.mv)(source, target)


def _describe_error(error: Exception) -> str:
    code = getattr(error, "errno", None)
    cause = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
    if isinstance(error, PermissionError) or code == errno.EROFS:
        return f"{cause}. Get permission (or check the credentials), or choose another directory."
    if isinstance(error, NotADirectoryError | FileExistsError):
        return "a file is where a directory should be. Pass the path of a directory."
    if isinstance(error, IsADirectoryError):
        return "a directory is where a file should be. Move it, or choose another directory."
    if code in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full. Free some space, or choose another directory."
    return f"{cause}. Check the path, and for a URL the connection and storage_options."
