import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import daskstack
from daskstack.errors import StorageError
from daskstack.persistence.checkpoint import Checkpoint
from daskstack.persistence.versions import compute_source_revision


def test_values_round_trip_under_any_key(tmp_path):
    checkpoint = Checkpoint(tmp_path / "deep" / "directory")
    assert checkpoint.read("ridge/0") is None
    checkpoint.write("ridge/0", (np.arange(3), lambda x: x + 1))
    checkpoint.write("../" + "é" * 500, 0)
    array, function = checkpoint.read("ridge/0")
    assert function(array).tolist() == [1, 2, 3]
    assert checkpoint.read("../" + "é" * 500) == 0
    assert os.listdir(tmp_path / "deep") == ["directory"]


def test_relative_path_is_resolved_at_construction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = Checkpoint("checkpoint")
    checkpoint.open()
    assert os.listdir("checkpoint") == []
    checkpoint.write("key", 1)
    monkeypatch.chdir("checkpoint")
    assert pickle.loads(pickle.dumps(checkpoint)).read("key") == 1


def test_every_truncation_and_bit_flip_is_detected(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    checkpoint.write("key", [1.5, "text"])
    (file,) = tmp_path.iterdir()
    original = file.read_bytes()
    for index, byte in enumerate(original):
        for damaged in (
            original[:index],
            original[:index] + bytes([byte ^ 1]) + original[index + 1 :],
        ):
            file.write_bytes(damaged)
            assert checkpoint.read("key") is None
    checkpoint.write("key", 2)
    assert checkpoint.read("key") == 2


def test_entry_that_fails_to_unpickle_is_a_miss(tmp_path):
    class Stale:
        def __reduce__(self):
            return int, ("not a number",)

    Checkpoint(tmp_path).write("key", Stale())
    assert Checkpoint(tmp_path).read("key") is None


def test_concurrent_writers_leave_a_complete_entry(tmp_path):
    checkpoint = Checkpoint(tmp_path)

    def write_and_read(number):
        checkpoint.write("key", bytes([number]) * 100_000)
        return len(set(checkpoint.read("key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(20))) == {1}
    assert len(os.listdir(tmp_path)) == 1


def test_file_at_the_directory_path_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="a file is where a directory should be"):
        Checkpoint(tmp_path / "file").open()


def test_checkpoint_round_trip_on_s3(s3):
    checkpoint = Checkpoint(f"{s3.url}/entries", s3.storage_options)
    checkpoint.open()
    assert checkpoint.read("key") is None
    pickle.loads(pickle.dumps(checkpoint)).write("key", {"rounds": 7})
    assert checkpoint.read("key") == {"rounds": 7}
    assert s3.storage_options["secret"] not in repr(vars(checkpoint))


@pytest.mark.parametrize(
    ("package", "is_reused"),
    [("learners", False), ("features", False), ("numerics", False), ("reporting", True)],
)
def test_entry_is_reused_only_by_the_same_training_code(tmp_path, monkeypatch, package, is_reused):
    Checkpoint(tmp_path / "checkpoint").write("key", "model")
    source = Path(daskstack.__file__).parent
    copy = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    with (copy / package / "__init__.py").open("a") as file:
        file.write("LEARNING_RATE = 0.2\n")
    revision = compute_source_revision(copy)
    monkeypatch.setattr("daskstack.persistence.checkpoint.TRAINING_CODE_REVISION", revision)
    assert Checkpoint(tmp_path / "checkpoint").read("key") == ("model" if is_reused else None)
