import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge

from daskstack import StackingRegressor
from daskstack.errors import ClusterError
from tests.conftest import start_local_cluster
from tests.fault_injection import wait_until
from tests.killable_cluster import fork_workers
from tests.samples import make_numeric_table, partition_at


def fit_ridge(client):
    stack = StackingRegressor([("m", Ridge())], cv=2, client=client)
    return stack.fit(partition_at(make_numeric_table(), [100]), "y")


def make_recording_regressor(directory, wait_for=0):
    """Records its worker's memory limit, then waits for `wait_for` distinct limits."""

    class RecordingRegressor(DummyRegressor):
        def fit(self, X, y):
            Path(directory, str(distributed.get_worker().memory_manager.memory_limit)).touch()
            wait_until(lambda: len(list(Path(directory).iterdir())) >= wait_for)
            return super().fit(X, y)

    return RecordingRegressor()


@pytest.fixture(scope="module")
def scalable_cluster():
    with fork_workers(), start_local_cluster(n_workers=0, memory_limit=700_000_000) as cluster:
        yield cluster


def test_an_adaptive_cluster_grows_from_zero(scalable_cluster):
    adaptive = scalable_cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=1_000)
    with distributed.Client(scalable_cluster) as client:
        assert fit_ridge(client).leaderboard_.status["m"] == "used"
    adaptive.stop()


def test_late_worker_is_used_and_large_fits_run_only_on_it(scalable_cluster, tmp_path_factory):
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    scalable_cluster.scale(1)
    with distributed.Client(scalable_cluster) as client, ThreadPoolExecutor(1) as pool:
        client.wait_for_workers(1)
        stack = StackingRegressor(
            [("m", make_recording_regressor(first, wait_for=2))], cv=3, client=client
        )
        fitting = pool.submit(stack.fit, make_numeric_table(), "y")
        wait_until(lambda: any(first.iterdir()))
        scalable_cluster.new_spec["options"] = scalable_cluster.new_spec["options"] | {
            "memory_limit": 2 * 10**9
        }
        scalable_cluster.scale(2)
        assert fitting.result().leaderboard_.status["m"] != "failed"

        large = StackingRegressor([("m", make_recording_regressor(second))], cv=3).fit(
            make_numeric_table(800_000), "y"
        )
        assert large.leaderboard_.strategy["m"] == "whole"
        assert [path.name for path in second.iterdir()] == [str(2 * 10**9)]


def test_a_worker_with_other_libraries_is_named_at_the_start(scalable_cluster, tmp_path):
    (other := tmp_path / "lightgbm-3.0.0.dist-info").mkdir()
    (other / "METADATA").write_text("Name: lightgbm\nVersion: 3.0.0\n")
    scalable_cluster.scale(2)
    with distributed.Client(scalable_cluster) as client:
        client.wait_for_workers(2)
        mismatched_worker = min(client.nthreads())
        client.run(lambda: sys.path.insert(0, str(tmp_path)), workers=[mismatched_worker])
        with pytest.raises(
            ClusterError, match=f"{re.escape(mismatched_worker)} has lightgbm 3.0.0, and this"
        ):
            fit_ridge(client)
        client.run(lambda: sys.modules.update(daskstack=None), workers=[mismatched_worker])
        with pytest.raises(ClusterError, match=f"{re.escape(mismatched_worker)} has no daskstack"):
            fit_ridge(client)
