"""Retries with exponential backoff, for every read from and write to storage."""

import errno
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from daskstack.errors import DaskStackError, StorageError
from daskstack.redaction import redact_credentials

T = TypeVar("T")

MAX_ATTEMPTS = 6
INITIAL_BACKOFF_SECONDS = 0.2
_PERMANENT_ERRORS = (
    *(DaskStackError, ValueError, TypeError, LookupError, NotImplementedError, MemoryError),
    *(PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError),
)
# deltalake's exceptions are in the module _internal. It raises OSError for storage failures.
_PERMANENT_ERROR_PACKAGES = ("builtins", "pyarrow", "daskstack", "_internal", "pyiceberg")
_PERMANENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ELOOP, errno.ENAMETOOLONG}


def retry_io(
    operation: Callable[[], T],
    url: str,
    action: str = "read",
    storage_options: Mapping[str, Any] | None = None,
) -> T:
    """Call the idempotent ``operation``, and retry it after a transient error.

    A permanent error propagates unchanged. When all attempts have failed, `StorageError` names
    ``action``, ``url`` and the last cause.
    """
    # tenacity costs 25 to 50 microseconds per call, which is measurable on many small files.
    for attempt in range(MAX_ATTEMPTS):
        if attempt:
            time.sleep(INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1))
        try:
            return operation()
        except Exception as error:
            if not is_transient_error(error):
                raise
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    message = (
        f"Cannot {action} {url} after {MAX_ATTEMPTS} attempts: {type(cause).__name__}: {cause}. "
        "Check the connection to the storage, then run again."
    )
    # The cause is not chained, since a driver's traceback can contain credentials.
    raise StorageError(redact_credentials(message, storage_options))


def is_transient_error(error: BaseException | None) -> bool:
    """Return whether the operation that raised ``error`` can succeed when it is repeated."""
    package = type(error).__module__.partition(".")[0]
    if isinstance(error, FileNotFoundError):
        # fsspec's HTTP file system wraps every failed request in FileNotFoundError.
        is_wrapper = type(error.__cause__).__module__.startswith(("aiohttp", "builtins"))
        return is_wrapper and is_transient_error(error.__cause__)
    if isinstance(error, _PERMANENT_ERRORS):
        return False
    if isinstance(http_status := getattr(error, "status", None), int):
        return http_status in (408, 429) or http_status >= 500
    if isinstance(error, OSError):
        return error.errno not in _PERMANENT_ERRNOS
    # Storage drivers define network errors that do not derive from OSError.
    return isinstance(error, Exception) and package not in _PERMANENT_ERROR_PACKAGES
