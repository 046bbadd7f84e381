import errno
import traceback
from types import SimpleNamespace

import pytest

from daskstack import retry
from daskstack.errors import DataError, StorageError


class DriverError(Exception):
    def __init__(self, status=None):
        self.status = status


@pytest.fixture
def delays(monkeypatch):
    delays = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=delays.append))
    return delays


def make_operation(*errors):
    pending = list(errors)

    def run_operation():
        if pending:
            raise pending.pop(0)
        return "result"

    return run_operation


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        ConnectionResetError(),
        OSError(errno.EIO, ""),
        DriverError(),
        DriverError(503),
    ],
)
def test_transient_error_is_retried_with_backoff(error, delays):
    assert retry.retry_io(make_operation(error, error, error), "a.parquet") == "result"
    assert delays == [0.2, 0.4, 0.8]


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(),
        PermissionError(),
        OSError(errno.ENOSPC, ""),
        DataError(),
        AttributeError(),
        KeyboardInterrupt(),
        DriverError(403),
    ],
)
def test_permanent_error_propagates_unchanged(error, delays):
    with pytest.raises(type(error)) as raised:
        retry.retry_io(make_operation(error), "a.parquet")
    assert raised.value is error
    assert delays == []


def test_exhausted_retries_name_the_file_and_cause_without_credentials(delays):
    url, options = "sftp://ann:hunter2@host/a.parquet", {"token": "t0ps3cret"}
    operation = make_operation(*[TimeoutError(f"{url} t0ps3cret")] * retry.MAX_ATTEMPTS)
    with pytest.raises(StorageError, match=r"write .*a\.parquet.*TimeoutError") as raised:
        retry.retry_io(operation, url, "write", options)
    text = "".join(traceback.format_exception(raised.value))
    assert "hunter2" not in text
    assert "t0ps3cret" not in text
