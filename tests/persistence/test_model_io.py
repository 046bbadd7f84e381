"""Saved models through `save`, `load` and the command."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import daskstack
from daskstack import StackingClassifier, StackingRegressor
from daskstack.errors import StorageError
from daskstack.persistence.bundle import read_bundle, write_bundle
from daskstack.persistence.directory import Directory
from daskstack.persistence.versions import get_library_versions
from tests.fault_injection import make_linear_table

ROWS = make_linear_table().drop(columns="id")


@pytest.fixture(scope="module")
def plain_stack():
    models = ["shallow", ("ridge", Ridge()), ("trees", LGBMRegressor(n_estimators=5))]
    return StackingRegressor(models, "average", cv=2, n_jobs=1).fit(ROWS, "y")


@pytest.fixture(scope="module")
def pickled_stack():
    return StackingRegressor([("near", KNeighborsRegressor())], cv=2, n_jobs=1).fit(ROWS, "y")


def edit_bundle(path, change):
    directory = Directory.from_path(path)
    header, files, _ = read_bundle(directory)
    change(header, files)
    write_bundle(directory, header, files)


def set_older_version(header, _):
    header["versions"] = header["versions"] | {"scikit-learn": "0.1.2"}


@pytest.mark.filterwarnings("error")
def test_plain_models_load_without_pickle_under_other_library_versions(plain_stack, tmp_path):
    plain_stack.save(tmp_path)
    assert not list(tmp_path.glob("pickle*"))
    edit_bundle(tmp_path, set_older_version)
    loaded = daskstack.load(tmp_path)
    np.testing.assert_array_equal(loaded.predict(ROWS), plain_stack.predict(ROWS))
    pd.testing.assert_frame_equal(loaded.leaderboard_, plain_stack.leaderboard_)


def test_pickle_requires_allow_pickle(pickled_stack, cli, tmp_path):
    pickled_stack.save(tmp_path / "model")
    with pytest.raises(StorageError, match=r"KNeighborsRegressor.*allow_pickle"):
        daskstack.load(tmp_path / "model")
    status, _, message = cli("predict", tmp_path / "model", "rows", "--out", tmp_path / "out")
    assert status == 2 and "--allow-pickle" in message
    loaded = daskstack.load(tmp_path / "model", allow_pickle=True)
    np.testing.assert_array_equal(loaded.predict(ROWS), pickled_stack.predict(ROWS))


def test_version_mismatch_of_a_pickle_names_both_versions(pickled_stack, tmp_path):
    both_versions = rf"scikit-learn 0\.1\.2 \(installed: {get_library_versions()['scikit-learn']}\)"
    pickled_stack.save(tmp_path)
    edit_bundle(tmp_path, set_older_version)
    with pytest.warns(UserWarning, match=both_versions):
        daskstack.load(tmp_path, allow_pickle=True)

    def rename_pickled_module(_, files):
        files.update({n: item.replace(b"_regression", b"_elsewhere_") for n, item in files.items()})

    edit_bundle(tmp_path, rename_pickled_module)
    with pytest.raises(StorageError, match=both_versions):
        daskstack.load(tmp_path, allow_pickle=True)


def test_pruned_estimator_does_not_require_allow_pickle(tmp_path):
    models = [("ridge", Ridge()), ("near", KNeighborsRegressor(200))]
    stack = StackingRegressor(models, "best", cv=2, n_jobs=1).fit(ROWS, "y")
    stack.save(tmp_path)
    np.testing.assert_array_equal(daskstack.load(tmp_path).predict(ROWS), stack.predict(ROWS))


def test_corruption_of_any_file_is_an_error(plain_stack, cli, tmp_path):
    plain_stack.save(tmp_path)
    files = list(tmp_path.iterdir())
    assert len(files) > 1
    for file in files:
        original = file.read_bytes()
        file.write_bytes(original[: len(original) // 2])
        status, _, message = cli("evaluate", tmp_path, "rows")
        assert status == 2 and "damaged" in message
        file.write_bytes(original)


def test_model_of_a_later_format_requests_an_upgrade(plain_stack, tmp_path):
    plain_stack.save(tmp_path)
    edit_bundle(tmp_path, lambda header, _: header["stack"]["fields"].update(invented=1))
    with pytest.raises(StorageError, match="Upgrade daskstack"):
        daskstack.load(tmp_path)
    manifest = tmp_path / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    with pytest.raises(StorageError, match=r"format 3.*Upgrade daskstack"):
        daskstack.load(tmp_path)


def test_special_characters_in_names_and_labels_round_trip(tmp_path):
    column, name = '../größe "a"\n{x}', "../my model/<b>"
    rows = ROWS.rename(columns={"a": column}).assign(y=np.where(ROWS["y"] > 0, "../a", "NaN"))
    stack = StackingClassifier([(name, "shallow")], cv=2, n_jobs=1).fit(rows, "y")
    stack.save(tmp_path / "model")
    loaded = daskstack.load(tmp_path / "model")
    assert [item.name for item in tmp_path.iterdir()] == ["model"]
    assert (loaded.feature_names_in_[0], loaded.weights_.index[0]) == (column, name)
    np.testing.assert_array_equal(loaded.predict(rows), stack.predict(rows))


@pytest.mark.parametrize(
    "categories",
    [
        pd.to_datetime(["2024-01-01", "2024-07-01"]),
        pd.to_datetime(["2024-01-01", "2024-07-01"]).tz_localize("Europe/Paris"),
        [datetime.date(2024, 1, 1), datetime.date(2024, 7, 1)],
        [Decimal("0.10"), Decimal("0.20")],
        pd.IntervalIndex.from_breaks([0.0, 0.5, np.inf]),
    ],
    ids=["times", "zoned", "dates", "decimals", "intervals"],
)
def test_categories_of_any_type_are_stored_without_pickle(tmp_path, categories):
    kind = pd.Categorical.from_codes((ROWS["y"] > 0).astype(int), categories)
    rows = ROWS[["y"]].assign(kind=kind)
    stack = StackingRegressor(["shallow"], cv=2, n_jobs=1).fit(rows, "y")
    stack.save(tmp_path)
    predictions = daskstack.load(tmp_path).predict(rows)
    np.testing.assert_array_equal(predictions, stack.predict(rows))
    assert np.corrcoef(predictions, rows["y"])[0, 1] > 0.7
