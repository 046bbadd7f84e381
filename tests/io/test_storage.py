import functools
import http.server
import os
import threading
import traceback

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import daskstack
from daskstack import retry
from daskstack.errors import DataError, StorageError
from daskstack.io import open_dataset

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0)


class FlakyFileSystem(LocalFileSystem):
    """The local disk as flaky://, with a hook before each request."""

    protocol = "flaky"

    @staticmethod
    def before_request(method, path):
        pass

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def unstrip_protocol(self, name):
        return f"flaky://{name}"

    def ls(self, path, *args, **kwargs):
        self.before_request("ls", path)
        return super().ls(path, *args, **kwargs)

    def _open(self, path, *args, **kwargs):
        self.before_request("open", path)
        return super()._open(path, *args, **kwargs)


@pytest.fixture
def set_hook(monkeypatch):
    fsspec.register_implementation("flaky", FlakyFileSystem, clobber=True)
    return lambda hook: monkeypatch.setattr(FlakyFileSystem, "before_request", staticmethod(hook))


@pytest.fixture
def http_server(tmp_path):
    """Serve tmp_path without ETags. Each entry of ``statuses`` replaces one response."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return (
                self.send_error(server.statuses.pop()) if server.statuses else super().send_head()
            )

        def log_message(self, *args):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.statuses, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("pattern", ["", "/*/*", "/**", "/k=*"])
def test_transient_errors_lose_no_rows(
    tmp_path, write_file, read_dataset, set_hook, suffix, pattern
):
    for index in range(6):
        content = {"x": np.arange(50) + 50 * index}
        content = content if suffix == "parquet" else "\n".join(map(str, ["x", *content["x"]]))
        write_file(f"k={index // 3}/part-{index}.{suffix}", content)
    request_counts = {}

    def fail_some_requests(method, path):
        count = request_counts[method, path] = request_counts.get((method, path), 0) + 1
        if count == 1 or (method == "open" and count % 3 == 0):
            raise TimeoutError("timed out")

    set_hook(fail_some_requests)
    table = read_dataset(f"flaky://{tmp_path}{pattern}", partition_bytes=150)
    assert table["x"].to_pylist() == list(range(300))


def test_exhausted_retries_name_the_file_and_cause(write_file, set_hook):
    url = f"flaky://{write_file('a.parquet', {'x': [1]})}"
    partition = open_dataset(url, storage_options={"token": SECRET}).partitions[0]

    def reset_connection(method, path):
        raise ConnectionResetError(f"reset for token {SECRET}")

    set_hook(reset_connection)
    with pytest.raises(StorageError, match=r"a\.parquet.*ConnectionResetError") as raised:
        partition.read()
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_rewrite_during_or_after_a_read_is_detected(write_file, set_hook):
    path = write_file("a.parquet", {"x": [1]})
    dataset = open_dataset(f"flaky://{path}")
    dataset.partitions[0].read()
    dataset.check_unchanged()
    set_hook(lambda method, _: os.utime(path, ns=(10**9, 10**9)))
    for operation in (dataset.partitions[0].read, dataset.check_unchanged):
        with pytest.raises(DataError, match=r"a\.parquet changed"):
            operation()


def test_file_without_a_version_has_no_fingerprint(write_file, http_server):
    write_file("a.csv", "x\n1\n")
    dataset = open_dataset(f"http://{http_server.host}/a.csv")
    assert dataset.partitions[0].fingerprint is None
    dataset.check_unchanged()
    write_file("a.csv", "x\n2\n")
    with pytest.raises(DataError, match=r"a\.csv changed"):
        dataset.check_unchanged()


def test_in_memory_directory_is_read(write_file, read_dataset, tmp_path):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put_file(
        write_file("a.parquet", {"x": [1]}), f"{url}/k=2/a.parquet"
    )
    assert read_dataset(url).to_pydict() == {"x": [1], "k": [2]}


def test_http_server_errors_are_retried(write_file, read_dataset, http_server):
    write_file("a.parquet", {"x": [1]})
    http_server.statuses = [503] * 4
    assert read_dataset(f"http://{http_server.host}/a.parquet").to_pydict() == {"x": [1]}


@pytest.mark.parametrize(
    "template", ["http://ann:{secret}@{host}/{name}", "http://{host}/{name}?sig=a/{secret}"]
)
def test_url_credentials_appear_in_no_repr_or_error(write_file, http_server, template):
    make_url = functools.partial(template.format, secret=SECRET, host=http_server.host)
    write_file("a.parquet", {"x": [1]})
    write_file("corrupt.parquet", "PAR1")
    url = make_url(name="a.parquet")
    dataset = open_dataset(url)
    assert dataset.partitions[0].read().to_pydict() == {"x": [1]}
    files = daskstack.Files(url, storage_options={"token": SECRET})
    assert SECRET not in repr([files, dataset, dataset.partitions])
    for name in ("corrupt.parquet", "absent.parquet"):
        with pytest.raises(DataError, match=name) as raised:
            open_dataset(make_url(name=name))
        assert SECRET not in "".join(traceback.format_exception(raised.value))
