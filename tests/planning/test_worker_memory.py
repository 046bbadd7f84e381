import sys

import dask.dataframe as dd
import distributed
import pytest
from lightgbm import LGBMRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge, SGDRegressor

from daskstack import StackingRegressor
from tests.conftest import start_local_cluster
from tests.peak_memory import measure_fit_memory
from tests.tall_table import write_tall_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peaks from /proc")

STUMPS = ExtraTreesRegressor(1, max_depth=2, max_features=2)
# In ascending order, since a process does not return all freed memory to the system.
MODELS = {
    "moments": Ridge(),
    "incremental": SGDRegressor(),
    "binned": LGBMRegressor(n_estimators=3),
    "sharded": STUMPS,
    "whole": STUMPS,
}


@pytest.fixture(scope="module")
def small_worker():
    with (
        start_local_cluster(n_workers=1, memory_limit="1.12GB") as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return dd.read_parquet(write_tall_files(tmp_path_factory.mktemp("tall"), 500_000, 30, 20))


@pytest.mark.parametrize("strategy", MODELS)
def test_a_worker_peaks_between_half_the_plan_and_the_plan(strategy, small_worker, table):
    options = {"cv": 0.2, "strategies": {"m": strategy}, "client": small_worker}
    stack = StackingRegressor([("m", MODELS[strategy])], **options)
    plan, peak = measure_fit_memory(small_worker, stack, table, "y")
    assert not plan.dataset_size.is_resident
    assert plan.peak_memory / 2 <= peak <= plan.peak_memory
