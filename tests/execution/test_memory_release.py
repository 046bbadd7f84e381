"""A fit returns its memory, so that the next job does not find the workers paused."""

import gc
import sys

import distributed
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge

from daskstack import StackingRegressor
from tests.conftest import start_local_cluster
from tests.fault_injection import make_linear_table, wait_until, write_files
from tests.peak_memory import get_unmanaged_memory
from tests.tall_table import TARGET, write_tall_files


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc can be asked to release memory")
def test_worker_memory_returns_to_its_initial_level(tmp_path):
    stack = StackingRegressor([("trees", LGBMRegressor(n_estimators=2, max_bin=15))], cv=0.2)
    small, large = (write_tall_files(tmp_path, count, 100, 8) for count in (8_000, 400_000))
    with (
        start_local_cluster(n_workers=1, memory_limit="4GB") as cluster,
        distributed.Client(cluster) as client,
    ):
        stack.fit(small, TARGET)
        [initial_memory] = get_unmanaged_memory(client).values()
        stack.fit(large, TARGET)  # 320 MB of features
        wait_until(lambda: max(get_unmanaged_memory(client).values()) < initial_memory + 100e6, 20)
        caches = client.run(lambda: len(sys.modules["daskstack.stacking.fit_task"]._caches))
    assert list(caches.values()) == [0]


def pause_with_fragmented_heap(dask_worker):
    """Free 400 MB between live allocations, which glibc keeps until it is trimmed."""
    manager = dask_worker.memory_manager
    threshold = psutil.Process().memory_info().rss + 250e6
    dask_worker.live_buffers = [b"x" * (50_000 + index) for index in range(8_000)][::50]
    manager.memory_pause_fraction = threshold / manager.memory_limit


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc can be asked to release memory")
def test_worker_paused_by_freed_memory_resumes(tmp_path):
    table = make_linear_table()
    stack = StackingRegressor([("ridge", Ridge())], cv=2).fit(table, "y")
    directory = write_files(table, tmp_path / "rows", 2)
    with (
        start_local_cluster(n_workers=1, memory_limit="4GB") as cluster,
        distributed.Client(cluster) as client,
    ):
        stack.predict_to_parquet(directory, tmp_path / "first")
        client.run(pause_with_fragmented_heap)
        [address] = client.nthreads()
        wait_until(lambda: client.scheduler_info()["workers"][address]["status"] == "paused")
        stack.predict_to_parquet(directory, tmp_path / "second")
    assert len(pd.read_parquet(tmp_path / "second")) == len(table)


def test_scored_partitions_are_freed_without_garbage_collection(tmp_path):
    directory = write_tall_files(tmp_path, 20_000, 50, 4)  # 8 MB of features
    stack = StackingRegressor([("ridge", Ridge())], cv=2, n_jobs=1).fit(directory, TARGET)
    gc.collect()
    gc.disable()
    try:
        initial_bytes = pa.total_allocated_bytes()
        stack.predict_to_parquet(directory, tmp_path / "scores")
        assert pa.total_allocated_bytes() - initial_bytes < 1e6
    finally:
        gc.enable()
