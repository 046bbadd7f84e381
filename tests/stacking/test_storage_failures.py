"""Scoring and checkpointing on a file system that fails at random."""

import threading
from typing import ClassVar
from urllib.parse import urlsplit

import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem
from sklearn.linear_model import Ridge

import daskstack
from daskstack import DaskStackError, StackingRegressor, retry
from tests.fault_injection import FaultInjector, make_linear_table, write_files

SECRET = "s3cr3t-t0ken"
FILE_COUNT = 8
ROWS = make_linear_table(800, seed=2)


class FlakyFileSystem(fsspec.AbstractFileSystem):
    """Local files under `flaky://` URLs. Calls `before_request(path)` for every operation."""

    protocol = "flaky"
    cachable = False
    local: ClassVar = LocalFileSystem()
    before_request = staticmethod(lambda path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path.rstrip("/")

    def _delegate(self, method, path, *arguments, **options):
        self.before_request(path := self._strip_protocol(path))
        return getattr(self.local, method)(path, *arguments, **options)

    def info(self, path, **_):
        return self._delegate("info", path)

    def ls(self, path, detail=True, **_):
        return self._delegate("ls", path, detail=detail)

    def _open(self, path, mode="rb", **_):
        return self._delegate("open", path, mode)

    def cat_file(self, path, start=None, end=None, **_):
        return self._delegate("cat_file", path, start, end)

    def makedirs(self, path, exist_ok=False):
        self._delegate("makedirs", path, exist_ok)

    def mv(self, source, target, **_):
        self._delegate("mv", source, target)

    def rm_file(self, path):
        self._delegate("rm_file", path)

    def rmdir(self, path):
        self._delegate("rmdir", path)


@pytest.fixture
def set_hook(monkeypatch):
    fsspec.register_implementation("flaky", FlakyFileSystem, clobber=True)
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0)
    return lambda hook: monkeypatch.setattr(FlakyFileSystem, "before_request", staticmethod(hook))


@pytest.fixture(scope="module")
def stack():
    rows = make_linear_table().drop(columns="id")
    return StackingRegressor([("ridge", Ridge())], cv=2, n_jobs=1).fit(rows, "y")


def make_random_hook(seed, probability, error_class):
    rng, thread_state = np.random.default_rng(seed), threading.local()

    def raise_at_random(path):
        # A few requests succeed after each error, so no operation exhausts its attempts.
        thread_state.cooldown = getattr(thread_state, "cooldown", 0) - 1
        if thread_state.cooldown < 0 and rng.random() < probability:
            thread_state.cooldown = 5
            raise error_class("injected")

    return raise_at_random


def assert_scores(output, stack):
    scores = pd.read_parquet(output)
    assert (output / "_SUCCESS").exists()
    np.testing.assert_array_equal(scores["id"], ROWS["id"])
    np.testing.assert_allclose(scores["prediction"], stack.predict(ROWS), rtol=1e-12)


def list_part_indices(output):
    return {path.name.split("-")[1] for path in output.rglob("*part-*")}


@pytest.mark.parametrize("seed", range(3))
def test_scoring_succeeds_despite_transient_errors(stack, set_hook, tmp_path, seed):
    write_files(ROWS, tmp_path / "input", FILE_COUNT)
    set_hook(make_random_hook(seed, 0.3, TimeoutError))
    stack.predict_to_parquet(f"flaky://{tmp_path}/input", f"flaky://{tmp_path}/output", keep="id")
    assert_scores(tmp_path / "output", stack)


@pytest.mark.parametrize("seed", range(5))
def test_scoring_keeps_finished_parts_after_permanent_errors(stack, set_hook, tmp_path, seed):
    write_files(ROWS, tmp_path / "input", FILE_COUNT)
    set_hook(make_random_hook(seed, 0.02, PermissionError))
    urls, output = (f"flaky://{tmp_path}/input", f"flaky://{tmp_path}/output"), tmp_path / "output"
    finished = set()
    for _ in range(200):
        try:
            report = stack.predict_to_parquet(*urls, keep="id")
            break
        except DaskStackError:
            assert finished <= (finished := list_part_indices(output))
            if (output / "_SUCCESS").exists():
                assert_scores(output, stack)
    assert report["parts_scored"] <= FILE_COUNT - len(finished)
    assert_scores(output, stack)


def test_parts_survive_an_invalid_input_file(stack, tmp_path):
    directory, output = write_files(ROWS, tmp_path / "input", FILE_COUNT), tmp_path / "output"
    last_file = max(directory.iterdir())
    original = last_file.read_bytes()
    last_file.write_bytes(original[:4] + bytes(2_000) + original[2_004:])  # the footer is intact
    with pytest.raises(DaskStackError, match=last_file.name):
        stack.predict_to_parquet(directory, output, keep="id")
    last_file.write_bytes(original)
    assert stack.predict_to_parquet(directory, output, keep="id")["parts_scored"] == 1
    assert_scores(output, stack)


@pytest.mark.parametrize(
    ("seed", "probability", "error_class"),
    [(0, 0.15, TimeoutError), (1, 0.04, PermissionError), (2, 0.04, PermissionError)],
)
def test_checkpointed_fit_keeps_finished_fits(set_hook, tmp_path, seed, probability, error_class):
    injector, directory = FaultInjector(tmp_path / "injector"), tmp_path / "checkpoint"
    stack = StackingRegressor(
        [injector.make_member("a"), injector.make_member("b")], cv=3, n_jobs=1
    )
    expected = stack.fit(make_linear_table(), "y").predict(ROWS)
    stack.set_params(checkpoint=f"flaky://{directory}")
    set_hook(make_random_hook(seed, probability, error_class))
    entries = set()
    for _ in range(100):
        injector.pop_fit_counts()
        try:
            stack.fit(make_linear_table(), "y")
            break
        except daskstack.StorageError:
            assert error_class is PermissionError
            assert entries <= (entries := set(directory.glob("*.entry")))
    assert sum(injector.pop_fit_counts().values()) <= 8 - len(entries)
    assert len(list(directory.glob("*.entry"))) == 8
    np.testing.assert_array_equal(stack.predict(ROWS), expected)


def test_credentials_appear_in_no_file_log_or_error(stack, set_hook, tmp_path, caplog):
    caplog.set_level("INFO", "daskstack")
    url = f"flaky://analyst:{SECRET}@localhost{tmp_path}"
    write_files(ROWS, tmp_path / "input", 2)
    for _ in range(2):
        stack.predict_to_parquet(f"{url}/input", f"{url}/output")
    stack.save(f"{url}/model")

    def reject_token(path):
        raise PermissionError(f"The token {SECRET} has expired")

    messages = []
    for call in (
        lambda: stack.predict_to_parquet(f"{url}/input", f"{url}/output", keep="id"),
        lambda: stack.predict_to_parquet(f"{url}/input", f"{url}/input/output"),
        lambda: stack.predict_to_parquet(f"{url}/input", url),
        lambda: daskstack.load(f"{url}/output"),
        lambda: set_hook(reject_token) or daskstack.load(url, storage_options={"token": SECRET}),
    ):
        with pytest.raises(daskstack.StorageError) as error:
            call()
        messages.append(str(error.value))
    assert "analyst:***@" in caplog.text
    assert SECRET not in " ".join([caplog.text, *messages])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
