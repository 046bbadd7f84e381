from dataclasses import replace

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from daskstack import StackingRegressor
from daskstack.errors import ClusterError, SettingError
from daskstack.estimators.parameters import validate_parameters
from daskstack.execution import thread_executor
from daskstack.execution.inputs import FitInputs, open_input
from daskstack.planning import DatasetSize, WorkerSpec, make_plan
from daskstack.planning.plan import IDLE_WORKER_BYTES
from daskstack.stacking.preparation import prepare_outputs
from tests.samples import make_numeric_table

LIGHTGBM = {"m": LGBMRegressor()}


def make_workers(*gigabytes, address="tcp://10.0.0.{}:1"):
    return [
        WorkerSpec(address.format(n + 1), 1, int(size * 1e9)) for n, size in enumerate(gigabytes)
    ]


def plan_scaled(models, rows, cluster, **forced):
    """Plan for a small dataset whose counts are scaled up to `rows`."""
    settings = validate_parameters(StackingRegressor(list(models.items()), cv=5))
    executor = thread_executor.ThreadExecutor(1)
    source = open_input(
        FitInputs(make_numeric_table(1_000), "y"), settings.column_requirements, executor
    )
    _, (small,) = prepare_outputs(executor, source, settings)
    audit, factor = small.dataset.audit, rows // 1_000
    scaled = {name: getattr(audit, name) * factor for name in ("train_counts", "test_counts")}
    return make_plan(
        small.learners,
        replace(small.task_spec, row_count=rows),
        DatasetSize(rows // 10**6, 32 * rows, 32 * 10**6, is_resident=False),
        small.dataset.labeler.folds,
        replace(audit, **scaled),
        rows,
        cluster,
        forced,
        small.combiner,
    )


def test_each_model_gets_the_best_strategy_that_fits():
    models = LIGHTGBM | {"r": Ridge(), "s": SGDRegressor(), "t": DecisionTreeRegressor(max_depth=5)}
    large, small = (plan_scaled(models, 10**8, make_workers(*[size] * 8)) for size in (64, 4))
    assert large.models.strategy.tolist() == ["binned", "moments", "whole", "whole"]
    assert small.models.strategy.tolist() == ["data-parallel", "moments", "incremental", "sharded"]
    assert small.peak_memory <= 0.8 * 4e9


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{}", "tls://10.0.0.{}:1"])
def test_a_private_or_encrypted_cluster_opens_ports_only_on_request(address):
    cluster = make_workers(*[4] * 8, address=address)
    assert plan_scaled(LIGHTGBM, 10**8, cluster).by_model["m"].strategy == "sharded"
    forced = plan_scaled(LIGHTGBM, 10**8, cluster, m="data-parallel")
    assert forced.by_model["m"].strategy == "data-parallel"


def test_a_small_worker_is_left_out_of_a_data_parallel_fit():
    model_plan = plan_scaled(LIGHTGBM, 10**8, make_workers(6, 1, 6, 6)).by_model["m"]
    assert (model_plan.strategy, model_plan.shard_count) == ("data-parallel", 3)


def test_more_rows_than_lightgbm_can_count_are_refused_with_advice():
    cluster = make_workers(*[1_000] * 4)
    with pytest.raises(ClusterError, match=r"at most 2,147,483,647 rows.*'sharded'"):
        plan_scaled(LIGHTGBM, 5 * 10**9, cluster)
    assert (
        5e9 / plan_scaled(LIGHTGBM, 5 * 10**9, cluster, m="sharded").by_model["m"].shard_count
        < 2**31
    )


def test_every_shard_is_trained_however_many_there_are():
    models = {"m": DecisionTreeRegressor(max_depth=5)}
    model_plan = plan_scaled(models, 10**9, make_workers(4, 4)).by_model["m"]
    assert model_plan.model_count == model_plan.shard_count > 50


@pytest.mark.parametrize("model", [KNeighborsRegressor(), RandomForestRegressor()])
def test_a_model_too_large_to_send_is_refused(model):
    with pytest.raises(ClusterError, match="would itself take"):
        plan_scaled({"m": model}, 10**8, make_workers(2, 2))


def test_a_wrong_strategy_or_name_is_refused_with_a_suggestion():
    with pytest.raises(SettingError, match="Did you mean 'sharded'"):
        plan_scaled(LIGHTGBM, 10**6, make_workers(4), m="shards")
    with pytest.raises(SettingError, match="no model of this stack"):
        plan_scaled(LIGHTGBM, 10**6, make_workers(4), other="sharded")


def test_a_refit_that_would_not_fit_is_planned_for_before_any_fold(monkeypatch):
    sizes = []

    class RecordingTree(DecisionTreeRegressor):
        def fit(self, X, y):
            sizes.append(len(X))
            return super().fit(X, y)

    def make_stack(**options):
        return StackingRegressor([("m", RecordingTree(max_depth=2))], cv=2, **options)

    table = make_numeric_table(100_000)
    plan = make_stack().plan(table, "y")
    available_memory = plan.resident_memory + 0.8 * plan.by_model["m"].memory
    monkeypatch.setattr(
        thread_executor, "get_memory_limit", lambda: (IDLE_WORKER_BYTES + available_memory) / 0.8
    )
    assert make_stack().plan(table[:50_000], "y").by_model["m"].strategy == "whole"
    with pytest.raises(ClusterError, match=r"The refit of 'm' needs .* more memory"):
        make_stack(strategies={"m": "whole"}).fit(table, "y")
    assert not sizes
    assert make_stack().fit(table, "y").leaderboard_.strategy["m"] == "sharded"
    assert np.max(sizes) < 0.8 * len(table)
