"""Real SIGKILLs of worker processes, at every stage."""

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge

from daskstack import DaskStackError, StackingRegressor
from daskstack.errors import ModelFailedWarning
from daskstack.stacking import fit_tracker
from tests.fault_injection import FaultInjector, make_linear_table, wait_until, write_files
from tests.killable_cluster import start_killable_cluster


@pytest.fixture(scope="module")
def killable():
    with start_killable_cluster(thread_count=2) as cluster:
        yield cluster


@pytest.fixture
def client(killable):
    with distributed.Client(killable.address) as client:
        client.wait_for_workers(2)
        yield client
    killable.trigger.set_trigger("", 0, None)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(make_linear_table(), tmp_path_factory.mktemp("rows"), 4)


@pytest.fixture(scope="module")
def baseline_results():
    return {}


def make_input(input_type, files):
    if input_type in ("files", "pandas"):
        return files if input_type == "files" else make_linear_table()
    frame = dd.from_pandas(make_linear_table(), npartitions=4)
    return (
        frame.shuffle("id") if input_type == "shuffled" else frame.assign(b=frame.b * 2).persist()
    )


def fit_and_predict(data):
    trees = LGBMRegressor(n_estimators=8, subsample=0.5, subsample_freq=1, random_state=0)
    stack = StackingRegressor([("ridge", Ridge(500)), ("trees", trees)], cv=2).fit(data, "y")
    return (
        stack.weights_,
        stack.oof_predictions_.compute(),
        stack.predict(make_linear_table(50, seed=1)),
    )


@pytest.mark.parametrize(
    ("input_type", "task", "task_index"),
    [
        ("files", "read", 6),
        ("files", "block", 2),
        ("files", "fit_trees", 2),
        ("files", "predict_fold", 5),
        ("files", "combine", 1),
        ("files", "refit_", 1),
        ("shuffled", "shuffle", 3),
        ("shuffled", "read", 3),
        ("shuffled", "fit_trees", 2),
        ("shuffled", "combine", 1),
        ("persisted", "read", 3),
        ("persisted", "predict_fold", 2),
        ("pandas", "fit_trees", 1),
        ("pandas", "combine", 1),
    ],
)
def test_a_worker_dies_mid_fit(
    killable, client, files, baseline_results, input_type, task, task_index
):
    if input_type not in baseline_results:
        baseline_results[input_type] = fit_and_predict(make_input(input_type, files))
    initial_workers = set(client.nthreads())
    killable.trigger.set_trigger(task, task_index, killable.kill_worker)
    actual_results = fit_and_predict(make_input(input_type, files))
    assert killable.trigger.triggered_by
    wait_until(lambda: initial_workers - set(client.nthreads()))
    for actual, expected in zip(actual_results, baseline_results[input_type], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("stage", ["fold", "refit"])
def test_preempted_worker_does_not_fail_the_model(client, tmp_path, stage):
    injector = FaultInjector(tmp_path)
    stack = StackingRegressor([injector.make_member("a"), injector.make_member("b")], cv=2)
    expected = stack.fit(make_linear_table(), "y").predict(make_linear_table(50, seed=1))
    injector.inject_fault("a", stage, "die", once=True)
    np.testing.assert_array_equal(
        stack.fit(make_linear_table(), "y").predict(make_linear_table(50, seed=1)), expected
    )
    assert injector.count_triggered() == 1


@pytest.mark.parametrize("stage", ["folds", "predict", "last", "refit"])
def test_a_model_that_crashes_its_process_fails_alone(client, tmp_path, monkeypatch, stage):
    if stage != "folds":  # one stage with the default limit suffices, as each crash takes seconds
        monkeypatch.setattr(fit_tracker, "_MAX_CRASHES", 3)
    injector = FaultInjector(tmp_path)
    injector.inject_fault("a", stage, "die")
    stack = StackingRegressor(
        [injector.make_member("a"), injector.make_member("b"), injector.make_member("id")], cv=2
    )
    with pytest.warns(ModelFailedWarning, match="'a'.*crashed its worker"):
        stack.fit(make_linear_table(), "y")
    assert stack.leaderboard_.query("status == 'failed'").index.tolist() == ["a"]
    unaffected_stack = StackingRegressor(
        [injector.make_member("b"), injector.make_member("id")], cv=2
    ).fit(make_linear_table(), "y")
    np.testing.assert_allclose(
        stack.predict(make_linear_table(50)),
        unaffected_stack.predict(make_linear_table(50)),
        rtol=1e-9,
    )


def test_a_local_cluster_keeps_the_workers_that_a_model_crashed(killable, tmp_path):
    injector = FaultInjector(tmp_path)
    injector.inject_fault("a", "refit", "die")
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"}),
        distributed.Client(killable.cluster) as client,
    ):
        with pytest.warns(ModelFailedWarning):
            StackingRegressor([injector.make_member("a"), injector.make_member("b")], cv=2).fit(
                make_linear_table(), "y"
            )
        client.wait_for_workers(2, timeout=60)
    assert len(killable.cluster.workers) == 2


@pytest.mark.parametrize("input_type", ["files", "persisted"])
def test_a_worker_dies_while_scoring(client, tmp_path, input_type):
    injector, rows = FaultInjector(tmp_path / "injector"), make_linear_table(8_000, seed=2)
    stack = StackingRegressor([injector.make_member("a"), injector.make_member("b")], cv=2).fit(
        make_linear_table(), "y"
    )
    expected = stack.predict(rows)
    input_directory = write_files(rows, tmp_path / "new", 8)
    data = input_directory if input_type == "files" else dd.read_parquet(input_directory).persist()
    injector.inject_fault("a", "score", "die", once=True)
    stack.predict_to_parquet(data, tmp_path / "out", keep=["id"])
    scores = pd.read_parquet(tmp_path / "out")
    assert injector.count_triggered() == 1
    np.testing.assert_array_equal(scores["id"], rows["id"])
    np.testing.assert_allclose(scores["prediction"], expected, rtol=1e-12)
    assert not (tmp_path / "out" / "_daskstack_staging").exists()


def test_lost_scattered_input_raises(killable, client):
    workers = list(client.nthreads())
    frame = dd.from_delayed(client.scatter([make_linear_table()]), meta=make_linear_table(0))
    killable.trigger.set_trigger("fit_", 1, lambda _: list(map(killable.kill_worker, workers)))
    with pytest.raises(DaskStackError, match="scatter"):
        fit_and_predict(frame)
