"""A cluster that cannot make progress ends in an error that names the cause."""

import asyncio
import os
import re
import signal
from contextlib import contextmanager

import dask
import distributed
import pytest
from sklearn.linear_model import Ridge

from daskstack import ClusterError, SettingError, StackingRegressor
from daskstack.execution.dask_executor import DaskExecutor
from daskstack.execution.long_task import LongTask
from tests.conftest import start_local_cluster
from tests.fault_injection import make_linear_table, wait_until, write_files
from tests.killable_cluster import start_killable_cluster

SHORT_TIMEOUTS = {"daskstack.stall-timeout": "4s", "daskstack.no-workers-timeout": "1s"}


class SuspendingRidge(Ridge):
    def fit(self, X, y):
        os.kill(os.getpid(), signal.SIGSTOP)
        return super().fit(X, y)


@pytest.fixture(scope="module")
def private_cluster():
    with start_killable_cluster() as cluster:
        yield cluster


@pytest.fixture
def client(private_cluster):
    with distributed.Client(private_cluster.address) as client:
        client.wait_for_workers(2)
        yield client


@contextmanager
def resume_workers_afterwards(client):
    process_ids = client.run(os.getpid)
    try:
        yield process_ids
    finally:
        for process_id in process_ids.values():
            os.kill(process_id, signal.SIGCONT)


def fit_ridge(estimator=None, **parameters):
    stack = StackingRegressor([("ridge", estimator or Ridge())], cv=2, **parameters)
    return stack.fit(make_linear_table(), "y")


def set_memory_pause(dask_worker, is_paused):
    dask_worker.memory_manager.memory_pause_fraction = 1e-9 if is_paused else 0.8


def test_other_worker_does_the_work_of_a_suspended_one(client):
    with resume_workers_afterwards(client) as process_ids:
        os.kill(min(process_ids.values()), signal.SIGSTOP)
        assert fit_ridge().leaderboard_.status["ridge"] == "used"


def test_task_outlives_its_preferred_worker_and_an_empty_cluster():
    options = {"processes": False, "dashboard_address": None, "protocol": "inproc://"}
    with (
        dask.config.set(SHORT_TIMEOUTS | {"daskstack.no-workers-timeout": "1min"}),
        distributed.LocalCluster(n_workers=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        executor = DaskExecutor(client)
        addresses = [worker.address for worker in executor.wait_for_workers()]
        cluster.scale(0)
        wait_until(lambda: not cluster.scheduler.workers)
        task = LongTask("stranded", 0, lambda context: 7, [], preferred_workers=addresses)
        future = executor.submit_long_task(task)
        wait_until(lambda: any(t.key == future.key for t in list(cluster.scheduler.unrunnable)))
        cluster.scale(1)
        assert executor.result(future) == 7


def test_paused_workers_are_named(client, tmp_path):
    stack, directory = fit_ridge(), write_files(make_linear_table(), tmp_path / "rows", 2)
    client.run(set_memory_pause, is_paused=True)
    try:
        workers = lambda: client.scheduler_info()["workers"].values()  # noqa: E731
        wait_until(lambda: all(worker["status"] == "paused" for worker in workers()))
        with (
            dask.config.set(SHORT_TIMEOUTS),
            pytest.raises(ClusterError, match=r"worker at tcp://\S+ is paused .* memory_limit"),
        ):
            stack.predict_to_parquet(directory, tmp_path / "scores")
    finally:
        client.run(set_memory_pause, is_paused=False)


@pytest.mark.parametrize("time_limit", [None, 6])
def test_worker_that_is_suspended_during_a_fit_is_named(time_limit):
    config = {} if time_limit else SHORT_TIMEOUTS
    with (
        start_killable_cluster() as cluster,
        distributed.Client(cluster.address) as client,
        resume_workers_afterwards(client) as process_ids,
    ):
        addresses = "|".join(map(re.escape, process_ids))
        with (
            dask.config.set(config),
            pytest.raises(ClusterError, match=f"({addresses}) has stopped"),
        ):
            fit_ridge(SuspendingRidge(), time_limit=time_limit)


def test_cluster_without_workers_times_out():
    with (
        start_local_cluster(n_workers=0) as cluster,
        distributed.Client(cluster),
        dask.config.set(SHORT_TIMEOUTS),
        pytest.raises(ClusterError, match="no workers"),
    ):
        fit_ridge()


def test_asynchronous_client_is_refused(private_cluster):
    async def fit_with_asynchronous_client():
        async with distributed.Client(private_cluster.address, asynchronous=True) as client:
            with pytest.raises(SettingError, match="asynchronous=True"):
                fit_ridge(client=client)

    asyncio.run(fit_with_asynchronous_client())
