"""Batch scoring through the estimator and the command."""

import datetime
import json
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import daskstack
from daskstack import DaskStackError, Files, StackingClassifier, StackingRegressor
from tests.fault_injection import FaultInjector, make_linear_table, write_files


def make_shop_rows(rows=2_000, seed=3):
    frame = make_linear_table(rows, seed)
    return frame.assign(shop=np.where(frame["b"] > 0, "north", "south")).drop(columns="b")


def fit_stack(seed=0):
    rows = make_shop_rows(600, seed).drop(columns="id")
    return StackingRegressor(["shallow"], cv=2, n_jobs=1).fit(rows, "y")


def take_snapshot(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.fixture(scope="module")
def stack():
    return fit_stack()


@pytest.fixture
def model(stack, tmp_path):
    stack.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def input_directory(tmp_path):
    return write_files(make_shop_rows(), tmp_path / "new", 12)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "scores"


def assert_scores(output, stack, rows, **options):
    scores = pd.read_parquet(output, **options)
    assert scores.columns.tolist() == ["id", "prediction"]
    np.testing.assert_array_equal(scores["id"], rows["id"])
    np.testing.assert_allclose(scores["prediction"], stack.predict(rows), rtol=1e-12)


@pytest.mark.parametrize("form", ["path", "dask", "pandas"])
def test_each_row_appears_once_and_in_order(client, stack, input_directory, output, form):
    data = {
        "path": input_directory,
        "dask": dd.from_pandas(make_shop_rows(), npartitions=12),
        "pandas": make_shop_rows(),
    }[form]
    assert stack.predict_to_parquet(data, output, keep=["id"])["rows"] == 2_000
    assert_scores(output, stack, make_shop_rows())
    assert (output / "_SUCCESS").exists()


def test_rerun_after_success_does_nothing(cli, model, input_directory, output):
    command = "predict", model, input_directory, "--out", output, "--keep", "id", "--json"
    assert cli(*command)[0] == 0
    before = take_snapshot(output)
    for extra_arguments in ([], ["--overwrite"]):
        status, stdout, _ = cli(*command, *extra_arguments)
        assert (status, json.loads(stdout)["parts_scored"]) == (0, 0)
        assert take_snapshot(output) == before


@pytest.mark.parametrize("change", ["model", "file", "fewer files", "filter"])
def test_rerun_leaves_no_duplicate_or_stale_files(stack, input_directory, output, change):
    stack.predict_to_parquet(input_directory, output, keep=["id"])
    before, rows, data = take_snapshot(output), make_shop_rows(), input_directory
    if change == "model":
        stack = fit_stack(seed=1)
    elif change == "file":
        rows["a"] *= -1
        write_files(rows, input_directory, 12)
    elif change == "filter":
        rows, data = rows[rows["a"] > 0], Files(input_directory, filters=["a > 0"])
    else:
        (input_directory / "part-11.parquet").unlink()
        rows = rows[:-166]
    with pytest.raises(DaskStackError, match="overwrite"):
        stack.predict_to_parquet(data, output, keep=["id"])
    assert take_snapshot(output) == before
    stack.predict_to_parquet(data, output, keep=["id"], overwrite=True)
    assert_scores(output, stack, rows)


def test_parts_of_a_failed_run_are_not_used_for_another_model(stack, tmp_path, output):
    injector, rows = FaultInjector(tmp_path / "injector"), make_shop_rows(8_000)
    input_directory = write_files(rows, tmp_path / "new", 8)
    other = StackingRegressor([injector.make_member("a")], cv=2, n_jobs=1).fit(
        make_shop_rows(600), "y"
    )
    injector.inject_fault("a", "score", "raise")
    with pytest.raises(ArithmeticError):
        other.predict_to_parquet(input_directory, output, keep=["id"])
    assert list(output.rglob("*.staged")) and not (output / "_SUCCESS").exists()
    assert stack.predict_to_parquet(input_directory, output, keep=["id"])["parts_scored"] == 8
    assert_scores(output, stack, rows)


@pytest.mark.parametrize("command", ["predict", "fit"])
def test_overwrite_keeps_other_files_and_the_input(cli, model, input_directory, output, command):
    arguments = ["predict", model, input_directory]
    if command == "fit":
        arguments = ["fit", input_directory, "--target", "y", "--model", "shallow", "--cv", "2"]
    output.mkdir()
    (output / "notes.txt").write_text("mine")
    status, _, message = cli(*arguments, "--out", output)
    assert status == 2 and "notes.txt" in message and "--overwrite" in message
    assert cli(*arguments, "--out", output, "--overwrite")[0] == 0
    assert (output / "notes.txt").read_text() == "mine"
    before = take_snapshot(input_directory)
    for inside in (input_directory, input_directory / "results"):
        status, _, message = cli(*arguments, "--out", inside, "--overwrite")
        assert status == 2 and "input" in message
    assert take_snapshot(input_directory) == before


def test_failed_fit_keeps_the_previous_model(cli, model, input_directory):
    before = take_snapshot(model)
    assert cli("fit", input_directory, "--target", "y", "--out", model)[0] == 2
    assert cli("fit", input_directory, "--target", "absent", "--out", model, "--overwrite")[0] == 2
    assert take_snapshot(model) == before


def test_output_inside_the_source_of_a_dask_frame_is_refused(stack, input_directory):
    with pytest.raises(DaskStackError, match="input"):
        stack.predict_to_parquet(
            dd.read_parquet(input_directory), input_directory / "scores", overwrite=True
        )


def test_kept_columns_keep_their_types_and_timestamps_become_microseconds(stack, tmp_path, output):
    kept = {
        "a": pa.array([1, 2, None], pa.int16()),
        "key": pa.array([2**62 + 1, None, 3]),
        "code": pa.array(["007", None, ""]),
        "price": pa.array([Decimal("1.10"), None, Decimal("0.05")], pa.decimal128(9, 2)),
        "day": pa.array([datetime.date(2024, 2, 29), None, datetime.date(9999, 12, 31)]),
        "flag": pa.array([True, None, False]),
        "tags": pa.array([[1], [], None]),
    }
    timestamps = pa.array([1_000, 2_000, None], pa.timestamp("ns", "Asia/Tokyo"))
    rows = pa.table(kept | {"moment": timestamps, "shop": ["north"] * 3})
    pq.write_table(rows, tmp_path / "new.parquet")
    stack.predict_to_parquet(tmp_path / "new.parquet", output, keep=[*kept, "moment"])
    expected = pa.table(kept | {"moment": timestamps.cast(pa.timestamp("us", "Asia/Tokyo"))})
    assert pq.read_table(output).drop_columns("prediction").equals(expected)


def test_kept_column_that_parquet_cannot_represent_is_named(stack, output):
    with pytest.raises(DaskStackError, match="'mixed'"):
        stack.predict_to_parquet(make_shop_rows(2).assign(mixed=[1, "one"]), output, keep=["mixed"])


@pytest.mark.parametrize("labels", [["no", "yes/é"], [False, True], [3, 20]])
def test_classifier_writes_labels_and_probabilities(input_directory, output, labels):
    rows = make_shop_rows(600).drop(columns="id")
    rows["y"] = pd.Series([labels[high] for high in rows["y"] > 0], dtype=object)
    rows.loc[0, "y"] = None
    stack = StackingClassifier(["shallow"], cv=2, n_jobs=1).fit(rows, "y")
    stack.predict_to_parquet(input_directory, output)
    scores = pd.read_parquet(output)
    assert scores.columns.tolist() == ["prediction", *(f"probability_{label}" for label in labels)]
    assert scores["prediction"].tolist() == stack.predict(make_shop_rows()).tolist()
    np.testing.assert_allclose(
        scores.iloc[:, 1:], stack.predict_proba(make_shop_rows()), rtol=1e-12
    )


def test_report_counts_unseen_categories_and_newly_missing_values(cli, model, tmp_path, output):
    rows = make_shop_rows()
    rows.loc[:6, "shop"], rows.loc[1_990:, "shop"], rows.loc[100:139, "a"] = "west", None, np.nan
    input_directory = write_files(rows, tmp_path / "drifted", 3)
    status, stdout, _ = cli("predict", model, input_directory, "--out", output, "--json")
    report = json.loads(stdout)
    assert (status, report["rows"]) == (0, 2_000)
    assert report["columns"] == {
        "a": {"unseen_categories": 0, "newly_missing": 40},
        "shop": {"unseen_categories": 7, "newly_missing": 10},
    }


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (make_shop_rows()[:0], "no rows"),
        (make_shop_rows().assign(a=None), "'a'"),
        (make_shop_rows().assign(shop=None), "'shop'"),
    ],
)
def test_degenerate_batch_is_refused_and_keeps_the_previous_scores(
    cli, stack, model, input_directory, tmp_path, output, rows, cause
):
    stack.predict_to_parquet(input_directory, output, keep=["id"])
    before = take_snapshot(output)
    broken = write_files(rows, tmp_path / "broken", 2)
    command = "predict", model, broken, "--out", output, "--keep", "id", "--overwrite"
    status, _, message = cli(*command)
    assert status == 2 and cause in message and "--allow-empty" in message
    assert take_snapshot(output) == before
    assert cli(*command, "--allow-empty")[0] == 0
    scores = pd.read_parquet(output)
    assert (len(scores), scores.columns.tolist()) == (len(rows), ["id", "prediction"])


def test_nan_scores_are_counted_and_an_all_nan_batch_is_refused(tmp_path, output):
    injector, rows = FaultInjector(tmp_path / "injector"), make_linear_table(50)
    stack = StackingRegressor([injector.make_member("a")], cv=2, n_jobs=1).fit(
        make_linear_table(), "y"
    )
    rows.loc[:2, "a"] = np.nan
    assert stack.predict_to_parquet(rows, output)["rows_without_score"] == 3
    injector.inject_fault("a", "refit", "nan")
    with pytest.raises(DaskStackError, match="NaN or infinity for all 50 rows"):
        stack.fit(make_linear_table(), "y").predict_to_parquet(
            make_linear_table(50), output, overwrite=True
        )
    assert pd.read_parquet(output)["prediction"].count() == 47


def test_data_checkpoint_model_and_scores_on_s3(s3, tmp_path):
    url, options, injector = f"{s3.url}/python", s3.storage_options, FaultInjector(tmp_path)
    make_linear_table().to_parquet(f"{url}/rows/part-0.parquet", storage_options=options)
    stack = StackingRegressor([injector.make_member("a")], cv=2, checkpoint=f"{url}/checkpoint")
    stack.set_params(storage_options=options)
    for rows, fits in ((f"{url}/rows", {"a": 3}), (Files(f"{url}/rows"), {})):
        stack.fit(rows, "y")
        assert injector.pop_fit_counts() == fits
    stack.save(f"{url}/model")
    loaded = daskstack.load(f"{url}/model", allow_pickle=True, storage_options=options)
    assert loaded.storage_options is None
    for parts in (1, 0):
        report = loaded.predict_to_parquet(f"{url}/rows", f"{url}/scores", "id", False, options)
        assert report["parts_scored"] == parts
    assert_scores(f"{url}/scores", stack, make_linear_table(), storage_options=options)


def test_commands_work_on_s3(cli, s3):
    url, options = f"{s3.url}/commands", s3.storage_options
    flags = [f"--storage-option={key}={value}" for key, value in options.items()]
    make_shop_rows().to_parquet(f"{url}/rows/part-0.parquet", storage_options=options)
    fit = "fit", f"{url}/rows", "--target=y", "--drop=id", "--model=shallow", "--cv=2", *flags
    assert cli(*fit, "--out", f"{url}/model", "--checkpoint", f"{url}/checkpoint")[0] == 0
    predict = "predict", f"{url}/model", f"{url}/rows", "--keep=id", *flags
    assert cli(*predict, "--out", f"{url}/scores")[0] == 0
    stack = daskstack.load(f"{url}/model", storage_options=options)
    assert_scores(f"{url}/scores", stack, make_shop_rows(), storage_options=options)
