import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from daskstack.errors import StorageError
from daskstack.persistence.bundle import (
    FORMAT_VERSION,
    check_destination,
    read_bundle,
    write_bundle,
)
from daskstack.persistence.directory import Directory
from tests.persistence.crash_injection import kill_at_every_step

OLD = {"name": "old", "weights": [0.1, 1e-300]}, {"trees.txt": b"old", "shared": b"same"}
NEW = {"name": "né"}, {"trees.txt": b"new", "shared": b"same", "members/0.pkl": b""}


def write_model(path, header, files, storage_options=None):
    write_bundle(Directory.from_path(path, storage_options), header, files)


def read_model(path, storage_options=None):
    return read_bundle(Directory.from_path(path, storage_options))[:2]


@pytest.fixture
def model_directory(tmp_path):
    write_model(tmp_path / "model", *OLD)
    return tmp_path / "model"


def edit_manifest(directory, **changes):
    manifest = directory / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def test_saving_replaces_the_model_and_keeps_other_files(model_directory):
    assert read_model(model_directory) == OLD
    (model_directory / "notes.txt").write_text("mine")
    write_model(model_directory, *NEW)
    assert read_model(model_directory) == NEW
    assert (model_directory / "notes.txt").read_text() == "mine"
    assert len(os.listdir(model_directory)) == len(NEW[1]) + 2


def test_header_keeps_key_order_and_accepts_numpy_values(tmp_path):
    write_model(tmp_path, {"z": np.int64(1), "a": np.array([np.inf]), "n": {2: 0, 1: 0}}, {})
    edit_manifest(tmp_path)
    header, _ = read_model(tmp_path)
    assert list(header.items()) == [("z", 1), ("a", [np.inf]), ("n", {"2": 0, "1": 0})]


def test_kill_at_any_step_leaves_a_complete_model(tmp_path):
    for step in range(30):
        write_model(tmp_path / str(step), *OLD)
    step_count = kill_at_every_step(
        lambda step: write_bundle(Directory.from_path(tmp_path / str(step)), *NEW)
    )
    models = [read_model(tmp_path / str(step)) for step in range(step_count)]
    assert models == [OLD] * models.count(OLD) + [NEW] * models.count(NEW)
    assert min(models.count(OLD), models.count(NEW)) > 1
    for step in range(step_count):
        write_model(tmp_path / str(step), *OLD)
        assert len(os.listdir(tmp_path / str(step))) == len(OLD[1]) + 1


def test_concurrent_readers_and_writers_see_complete_models(model_directory):
    def save_and_load(model):
        write_model(model_directory, *model)
        return read_model(model_directory)

    with ThreadPoolExecutor(3) as pool:
        assert all(model in (OLD, NEW) for model in pool.map(save_and_load, [OLD, NEW] * 10))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: next(path.glob("trees*")).write_bytes(b"odd"), "damaged.*checksum"),
        (lambda path: next(path.glob("trees*")).unlink(), "damaged.*trees.* is missing"),
        (lambda path: os.truncate(path / "model.json", 90), "damaged"),
        (lambda path: os.truncate(path / "model.json", 0), "damaged"),
        (lambda path: edit_manifest(path, header={"name": "edited"}), "damaged"),
        (lambda path: edit_manifest(path, files={}), "damaged"),
        (lambda path: edit_manifest(path, files={"a": "../../elsewhere"}), "damaged"),
        (lambda path: edit_manifest(path, format=FORMAT_VERSION + 1), "newer.*Upgrade"),
        (lambda path: (path / "model.json").unlink(), "not a daskstack model"),
    ],
)
def test_corruption_is_reported_and_can_be_overwritten(model_directory, corrupt, message):
    corrupt(model_directory)
    with pytest.raises(StorageError, match=message):
        read_model(model_directory)
    write_model(model_directory, *OLD)
    assert read_model(model_directory) == OLD


def test_payload_names_cannot_leave_the_directory(tmp_path):
    files = {"../out": b"1", f"{tmp_path}/out": b"2", "..": b"3", "a*": b"4", "a?": b"5"}
    write_model(tmp_path / "model", {}, files)
    assert os.listdir(tmp_path) == ["model"]
    assert read_model(tmp_path / "model")[1] == files


def test_non_empty_directory_requires_overwrite(tmp_path, model_directory):
    check_destination(tmp_path / "absent", overwrite=False)
    assert not (tmp_path / "absent").exists()
    (tmp_path / "empty").mkdir()
    check_destination(tmp_path / "empty", overwrite=False)
    assert os.listdir(tmp_path / "empty") == []
    for directory, message in [
        (model_directory, "contains a model.*--overwrite"),
        (tmp_path, "other files"),
    ]:
        with pytest.raises(StorageError, match=message):
            check_destination(directory, overwrite=False)
        check_destination(directory, overwrite=True)


@pytest.mark.parametrize("content", ['{"format": "layers-model"}', "not JSON"])
def test_unrecognized_manifest_is_never_replaced(tmp_path, content):
    (tmp_path / "model.json").write_text(content)
    with pytest.raises(StorageError, match="did not write"):
        check_destination(tmp_path, overwrite=True)
    with pytest.raises(StorageError, match="did not write"):
        write_model(tmp_path, *NEW)
    with pytest.raises(StorageError, match="not a daskstack model"):
        read_model(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize(
    ("source", "output", "is_refused"),
    [
        ("data", "data/", True),
        ("data/", "other/../data/model", True),
        ("link", "data/model", True),
        ("data/*", "data/model", True),
        ("data/*.csv", "data/model", False),
        ("data", "data/_model", False),
        ("data", "data-model", False),
    ],
)
def test_output_inside_the_input_is_refused(tmp_path, monkeypatch, source, output, is_refused):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    os.symlink("data", "link")
    if is_refused:
        with pytest.raises(StorageError, match="the input"):
            check_destination(output, overwrite=True, inputs=[source])
    else:
        check_destination(output, overwrite=True, inputs=[source])


def test_invalid_paths_raise_storage_error(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "model"):
        with pytest.raises(StorageError, match="a file is where a directory should be"):
            check_destination(path, overwrite=True)
        with pytest.raises(StorageError, match="a file is where a directory should be"):
            read_model(path)
    with pytest.raises(StorageError, match="does not exist"):
        read_model(tmp_path / "absent")
    with pytest.raises(StorageError, match="protocol"):
        check_destination("nosuch://bucket/model", overwrite=False)


@pytest.mark.parametrize(
    ("code", "message"), [(errno.ENOSPC, "disk is full"), (errno.EACCES, "Get permission")]
)
def test_failed_save_keeps_the_previous_model(model_directory, monkeypatch, code, message):
    def fail_fsync(_):
        raise OSError(code, os.strerror(code))

    before = sorted(os.listdir(model_directory))
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(StorageError, match=message):
        write_model(model_directory, *NEW)
    assert read_model(model_directory) == OLD
    assert sorted(os.listdir(model_directory)) == before


def test_bundle_round_trip_on_s3(s3):
    url, options = f"{s3.url}/bundle/model/", s3.storage_options
    check_destination(url, overwrite=False, storage_options=options)
    for model in (OLD, NEW):
        write_model(url, *model, storage_options=options)
        assert read_model(url, options) == model
    with pytest.raises(StorageError, match="contains a model"):
        check_destination(url, overwrite=False, storage_options=options)
    with pytest.raises(StorageError, match="a file is where"):
        check_destination(f"{url}model.json", overwrite=True, storage_options=options)
    with pytest.raises(StorageError, match="bucket does not exist"):
        check_destination("s3://absent/model", overwrite=False, storage_options=options)
