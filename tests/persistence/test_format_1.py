"""Artifacts written by the first release. Every later release must open them: never regenerate.

Each `<name>.zip` is a saved model. `<name>.parquet` has new rows and, in its `expected` columns,
the predictions of the stack and of each member at the time of saving.
"""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import daskstack
from daskstack.persistence import output_committer
from daskstack.persistence.directory import Directory

FIXTURES = Path(__file__).parent / "format_1"
CSV_MODELS = ["csv_day_first", "csv_month_first"]
PLAIN_MODELS = ["regressor", "classifier", "ridge", "text", "poisson", "tweedie", "quantile"]
PLAIN_MODELS += ["serial", "prior", *CSV_MODELS]
PICKLED_MODELS = ["pipeline", "search", "sharded", "nested"]
FORMAT_1_TAG_COUNT = 40


def unpack_fixture(name, directory):
    shutil.unpack_archive(FIXTURES / f"{name}.zip", directory / name)
    return directory / name


def load_fixture(name, directory):
    stack = daskstack.load(unpack_fixture(name, directory), allow_pickle=name in PICKLED_MODELS)
    return stack, pd.read_parquet(FIXTURES / f"{name}.parquet")


@pytest.mark.filterwarnings("ignore:The pickled")
@pytest.mark.parametrize("name", PLAIN_MODELS + PICKLED_MODELS)
def test_format_1_model_predicts_the_same_before_and_after_saving_again(name, tmp_path):
    stack, rows = load_fixture(name, tmp_path)
    stack.save(tmp_path / "saved_again")
    for model in (stack, daskstack.load(tmp_path / "saved_again", name in PICKLED_MODELS)):
        predict = model.predict_proba if name == "classifier" else model.predict
        actual = np.c_[predict(rows), model.transform(rows)]
        np.testing.assert_allclose(actual, rows.filter(like="expected"), rtol=1e-5, atol=1e-6)
    stack.report(tmp_path / "report.html")
    assert stack.leaderboard_.index[0] in (tmp_path / "report.html").read_text()
    # An estimator as combiner has no weights, and "prior" has skipped members.
    if name not in ("pipeline", "prior"):
        assert (stack.leaderboard_.loc[stack.weights_.index, "status"] == "used").all()


def test_fixtures_cover_every_tag_of_format_1():
    tags = set()
    for name in PLAIN_MODELS + PICKLED_MODELS:
        with zipfile.ZipFile(FIXTURES / f"{name}.zip") as archive:
            tags.update(re.findall(r'"class": "(\w+)"', archive.read("model.json").decode()))
    assert len(tags) == FORMAT_1_TAG_COUNT


@pytest.mark.parametrize("name", CSV_MODELS)
def test_stored_value_formats_resolve_an_ambiguous_csv_file(name, tmp_path):
    """No day in the file is above 12, and every price has three decimals."""
    stack, rows = load_fixture(name, tmp_path)
    stack.predict_to_parquet(FIXTURES / f"{name}.csv", tmp_path / "scores")
    scores = pd.read_parquet(tmp_path / "scores")
    np.testing.assert_allclose(scores["prediction"], rows["expected_0"], rtol=1e-6)


def test_format_1_checkpoint_is_trained_again_and_not_modified(tmp_path, caplog):
    directory = unpack_fixture("checkpoint", tmp_path)
    entries = {path: path.read_bytes() for path in directory.iterdir()}
    rows = pd.read_parquet(FIXTURES / "checkpoint.parquet")
    models = [
        ("ridge", Ridge()),
        ("trees", LGBMRegressor(n_estimators=5, num_leaves=4, verbose=-1)),
        ("tree", DecisionTreeRegressor(max_depth=3, random_state=0)),
    ]
    stack = daskstack.StackingRegressor(models, "average", cv=2, n_jobs=1, checkpoint=directory)
    stack.fit(rows.drop(columns="expected"), "y")
    np.testing.assert_allclose(stack.predict(rows), rows["expected"], rtol=1e-6)
    assert "9 entries from another revision" in caplog.text
    assert {path: path.read_bytes() for path in entries} == entries
    assert len(list(directory.iterdir())) == 2 * len(entries)


@pytest.mark.parametrize("state", ["staged", "half_published", "finished"])
def test_format_1_score_directory_is_completed(tmp_path, state):
    """The input's path and modification times differ from those in the fixture."""
    stack, _ = load_fixture("poisson", tmp_path)
    output = unpack_fixture("scores", tmp_path) / state
    rows = pd.read_parquet(FIXTURES / "scores.parquet")
    rows.to_parquet(tmp_path / "input.parquet")
    stack.predict_to_parquet(tmp_path / "input.parquet", output, "id", state == "finished")
    np.testing.assert_allclose(pd.read_parquet(output), rows[["id", "expected"]], rtol=1e-6)
    assert {path.name for path in output.glob("_*")} == {"_SUCCESS", "_daskstack.json"}


@pytest.mark.parametrize(
    ("state", "overwrite", "is_finished"),
    [
        ("finished", False, True),
        ("finished", True, False),
        ("staged", False, False),
        ("half_published", False, False),
    ],
)
def test_format_1_parts_of_the_same_job_are_not_reused(
    tmp_path, monkeypatch, state, overwrite, is_finished
):
    """They can hold truncated keys. Only a finished batch stands, until it is overwritten."""
    root = unpack_fixture("scores", tmp_path)
    manifest = json.loads((root / "finished" / "_daskstack.json").read_text())
    part_keys = [name.removesuffix(".parquet").split("-")[-1] for name in manifest["files"]]
    keys = iter(["job", *part_keys, manifest["batch"]])
    monkeypatch.setattr(output_committer, "_compute_key", lambda _: next(keys))
    directory = Directory.from_path(root / state)
    committer = output_committer.OutputCommitter(directory, manifest["job"], part_keys, overwrite)
    assert committer.finished_report == (manifest["report"] if is_finished else None)
    assert committer.find_pending_parts() == [0, 1, 2, 3]
    if not is_finished:
        for index in range(4):
            committer.get_writer(index)(pa.table({"index": [index]}), {})
        committer.commit_job({})
        assert pd.read_parquet(root / state).to_dict("list") == {"index": [0, 1, 2, 3]}
