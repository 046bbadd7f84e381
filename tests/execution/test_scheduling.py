"""Fits are ordinary Dask tasks: the scheduler sees them and applies its usual controls."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import sklearn
from dask.utils import key_split
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge

from daskstack import StackingRegressor
from daskstack.execution.long_task import AdmissionController, TaskResources
from daskstack.stacking.out_of_fold import OutOfFold
from tests.conftest import start_local_cluster
from tests.fault_injection import FaultInjector, make_linear_table, wait_until


class BarrierRegressor(DummyRegressor):
    """Blocks until fits have started on `worker_count` workers."""

    def __init__(self, directory=None, worker_count=1):
        super().__init__()
        self.directory, self.worker_count = directory, worker_count

    def fit(self, X, y):
        Path(self.directory, str(distributed.get_worker().name)).touch()
        wait_until(lambda: len(list(Path(self.directory).iterdir())) >= self.worker_count)
        return super().fit(X, y)


class ConfigRecorder(DummyRegressor):
    def fit(self, X, y):
        self.working_memory_ = sklearn.get_config()["working_memory"]
        return super().fit(X, y)


def get_fit_priorities(dask_scheduler):
    tasks = dask_scheduler.tasks.values()
    return [-task.priority[0] for task in tasks if key_split(task.key) == "fit_a"]


def test_scheduler_has_every_fold_with_the_annotated_priority(client, tmp_path):
    injector = FaultInjector(tmp_path)
    injector.inject_fault("a", "folds", "hang")

    def fit_stack():
        with dask.annotate(priority=1_000):
            StackingRegressor([injector.make_member("a")], cv=8).fit(make_linear_table(), "y")

    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(fit_stack)
        try:
            wait_until(lambda: len(client.run_on_scheduler(get_fit_priorities)) == 8)
            priorities = client.run_on_scheduler(get_fit_priorities)
        finally:
            injector.clear_faults()
        fitting.exception()
    assert all(900 < priority < 1_000 for priority in priorities)


def test_annotated_retries_apply_to_a_failing_fit(client, tmp_path):
    injector = FaultInjector(tmp_path)
    injector.inject_fault("a", "fold", "raise", once=True)
    with dask.annotate(retries=1):
        stack = StackingRegressor([injector.make_member("a")], cv=3).fit(make_linear_table(), "y")
    assert injector.count_triggered() == 1
    assert stack.leaderboard_.status["a"] == "used"


def test_adaptive_cluster_grows_to_its_maximum_for_five_folds(tmp_path):
    options = {"processes": False, "protocol": "tcp", "memory_limit": "8GB"}
    with start_local_cluster(n_workers=0, **options) as cluster, distributed.Client(cluster):
        cluster.adapt(minimum=0, maximum=4, interval="200ms")
        stack = StackingRegressor([("member", BarrierRegressor(str(tmp_path), 4))], cv=5)
        stack.fit(make_linear_table(), "y")
    assert len(list(tmp_path.iterdir())) >= 4


def test_combiner_is_fitted_on_the_dask_array(client, monkeypatch):
    to_dask_array = OutOfFold.to_dask_array

    def halve_predictions(oof, names):
        array = to_dask_array(oof, names)
        assert isinstance(array, da.Array)
        return array / 2

    stack = StackingRegressor([("ridge", Ridge())], cv=3)
    weight = stack.fit(make_linear_table(), "y").weights_["ridge"]
    monkeypatch.setattr(OutOfFold, "to_dask_array", halve_predictions)
    assert stack.fit(make_linear_table(), "y").weights_["ridge"] == pytest.approx(2 * weight, 0.01)


def test_fit_leaves_worker_settings_unchanged_and_gets_the_sklearn_config(client):
    def get_settings():
        return dask.config.get("scheduler", None), sklearn.get_config()

    before = client.run(get_settings)
    with sklearn.config_context(working_memory=7):
        stack = StackingRegressor([("member", ConfigRecorder())], cv=2)
        stack.fit(make_linear_table(), "y")
    assert stack.named_estimators_["member"].working_memory_ == 7
    assert client.run(get_settings) == before


@pytest.mark.parametrize("seed", range(3))
def test_admission_never_exceeds_memory_or_threads(seed):
    controller, active, lock = AdmissionController(4, 100), [], threading.Lock()
    rng = np.random.default_rng(seed)
    requests = [
        TaskResources(int(rng.choice([1, 2])), int(rng.integers(1, 80)), 20, rng.random() < 0.1)
        for _ in range(60)
    ]

    def run_task(resources):
        with controller.reserve_resources(resources, lambda: False, timeout=60) as is_admitted:
            assert is_admitted
            with lock:
                active.append(resources)
                snapshot = list(active)
            time.sleep(0.002)
            with lock:
                active.remove(resources)
        return snapshot

    with ThreadPoolExecutor(8) as pool:
        snapshots = list(pool.map(run_task, requests))
    assert max(map(len, snapshots)) > 1
    for snapshot in snapshots:
        assert sum(task.memory for task in snapshot) <= 80
        assert sum(task.thread_count for task in snapshot) <= 4
        assert len(snapshot) == 1 or not any(task.is_exclusive for task in snapshot)
