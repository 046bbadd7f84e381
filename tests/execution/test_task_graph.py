import gc
import os
from pathlib import Path

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pytest
from dask.utils import key_split
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_info

from daskstack import StackingRegressor
from tests.fault_injection import wait_until
from tests.samples import make_numeric_table


def append_log(directory, text):
    with Path(directory, "notes").open("a") as file:
        print(text, file=file)


def read_log(directory):
    return Path(directory, "notes").read_text().split()


class UnpickleCounter(RegressorMixin, BaseEstimator):
    """Logs its process ID each time that it is unpickled."""

    def __init__(self, directory=None, size=50_000):
        self.directory = directory
        self.size = size

    def fit(self, X, y):
        self.payload_ = np.random.default_rng(0).random(self.size)
        return self

    def predict(self, X):
        return X["a"].to_numpy()

    def __setstate__(self, state):
        vars(self).update(state)
        append_log(self.directory, os.getpid())


class ThreadCounter(RegressorMixin, BaseEstimator):
    def __init__(self, directory=None, n_jobs=-1):
        self.directory = directory
        self.n_jobs = n_jobs

    def fit(self, X, y):
        self.fitted_ = True
        self.predict(X)
        return self

    def predict(self, X):
        append_log(
            self.directory,
            max(self.n_jobs % 999, *(pool["num_threads"] for pool in threadpool_info())),
        )
        return X["a"].to_numpy()


def test_tasks_are_named_by_model_and_only_kept_models_are_refitted(client):
    models = [
        ("my-ridge", Ridge()),
        ("forest", RandomForestRegressor(5)),
        ("idle", DummyRegressor()),
    ]
    with distributed.get_task_stream() as stream:
        stack = StackingRegressor(models).fit(dd.from_pandas(make_numeric_table(), 4), "y")
    names = [key_split(task["key"]) for task in stream.data]
    assert [names.count(f"fit_{name}") for name in ("my_ridge", "forest", "idle")] == [5, 5, 5]
    assert {name for name in names if name.startswith("refit")} == {
        "refit_my_ridge",
        "refit_forest",
    }
    assert len({task["worker"] for task in stream.data if "fit_" in str(task["key"])}) == 2
    assert stack.named_estimators_.idle == "drop"
    assert stack.leaderboard_.loc["idle", "status"] == "pruned"


def test_blocks_are_released_when_the_fit_ends(client):
    gc.collect()
    gc.disable()
    try:
        stack = StackingRegressor([("ridge", Ridge())]).fit(
            dd.from_pandas(make_numeric_table(200), 4), "y"
        )
        wait_until(lambda: "block" not in map(key_split, list(client.futures)), timeout=20)
        del stack
        wait_until(lambda: not client.futures, timeout=20)
    finally:
        gc.enable()


def test_each_partition_is_read_once(client, tmp_path):
    def read(index):
        append_log(tmp_path, index)
        return make_numeric_table(50, seed=index)

    frame = dd.from_map(read, range(30), meta=make_numeric_table(0))
    StackingRegressor([("ridge", Ridge()), ("boosted", LGBMRegressor(n_estimators=5))], cv=2).fit(
        frame, "y"
    )
    assert sorted(map(int, read_log(tmp_path))) == list(range(30))


def test_predict_is_lazy_and_sends_the_model_once_per_worker(client, tmp_path):
    table = make_numeric_table()
    stack = StackingRegressor([("member", UnpickleCounter(str(tmp_path)))], "average", cv=2).fit(
        table, "y"
    )
    frame = dd.from_pandas(table, npartitions=20)
    Path(tmp_path, "notes").write_text("")

    def fail_on_compute(*_, **__):
        raise AssertionError("predict computed something")

    with dask.config.set(scheduler=fail_on_compute):
        lazy = stack.predict(frame)
    assert len(distributed.protocol.pickle.dumps(dict(lazy.optimize().dask))) < 2 * 8 * 50_000
    np.testing.assert_array_equal(lazy.compute(), table.a)
    stack.predict_to_parquet(frame, tmp_path / "scores")
    unpickled = read_log(tmp_path)
    assert 1 <= len(unpickled) == len(set(unpickled)) <= 2


@pytest.mark.filterwarnings("error:Sending large graph")
def test_a_large_model_scores_frames_and_arrays_without_a_warning(client, tmp_path):
    table = make_numeric_table()
    stack = StackingRegressor(
        [("member", UnpickleCounter(str(tmp_path), 2_000_000))], "average", cv=0.5
    )
    stack.fit(table, "y")
    frame = dd.from_pandas(table.drop(columns="y"), npartitions=3)
    for X in (frame, frame.to_dask_array(lengths=True)):
        lazy = stack.predict(X)
        gc.collect()
        np.testing.assert_array_equal(lazy.compute(), table.a)
        np.testing.assert_array_equal(lazy.compute(), table.a)


@pytest.mark.parametrize("on_cluster", [True, False])
def test_a_task_uses_no_more_threads_than_it_is_given(request, tmp_path, on_cluster):
    if on_cluster:
        request.getfixturevalue("client")
    before = [pool["num_threads"] for pool in threadpool_info()]
    stack = StackingRegressor([("member", ThreadCounter(str(tmp_path)))]).fit(
        make_numeric_table(), "y"
    )
    stack.predict(dd.from_pandas(make_numeric_table(), 3)).compute()
    assert set(read_log(tmp_path)) == {"1"}
    assert [pool["num_threads"] for pool in threadpool_info()][: len(before)] == before


def test_lightgbm_takes_its_threads_from_the_worker(client):
    stack = StackingRegressor([("boosted", LGBMRegressor(n_estimators=2, n_jobs=16))], cv=0.2)
    stack.fit(make_numeric_table(110_000), "y")
    assert "[num_threads: 1]" in stack._stack.members["boosted"].text


def test_identical_and_constant_models_give_finite_repeatable_weights():
    models = [
        ("one", Ridge()),
        ("twin", Ridge()),
        ("flat", DummyRegressor(strategy="constant", constant=5)),
    ]
    weights = [StackingRegressor(models).fit(make_numeric_table(), "y").weights_ for _ in range(2)]
    assert weights[0].equals(weights[1])
    assert weights[0].tolist() == [pytest.approx(1, abs=0.05), 0, 0]


def test_with_no_weight_at_all_the_intercept_predicts(caplog):
    table = make_numeric_table()
    with caplog.at_level("INFO", "daskstack"):
        stack = StackingRegressor([("mean", DummyRegressor())]).fit(table, "y")
    assert stack.weights_.tolist() == [0]
    np.testing.assert_allclose(stack.predict(table), table.y.mean())
    assert "intercept alone" in caplog.text
    assert isinstance(stack.named_estimators_.mean, DummyRegressor)
