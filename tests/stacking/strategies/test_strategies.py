from types import SimpleNamespace

import dask_ml.model_selection
import dask_ml.wrappers
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge, RidgeCV, SGDRegressor

from daskstack import StackingRegressor
from daskstack.data.block import BlockStream, Labels, RowFilter
from daskstack.execution import dataset, ingest
from daskstack.execution.thread_executor import ThreadExecutor
from daskstack.learners.base import FitOptions
from daskstack.learners.sharded import fit_shards
from daskstack.learners.sklearn_adapter import learner
from daskstack.limits import MAX_CATEGORIES
from daskstack.stacking.strategies.data_parallel import driver
from tests.samples import make_numeric_table, partition_at

TABLE = make_numeric_table(12_000).sort_values("y", ignore_index=True)
TEST_TABLE = make_numeric_table(5_000, seed=1)
FEATURES = list("abcd")
CASES = {
    "moments": (RidgeCV(), 1e-9),
    "binned": (LGBMRegressor(n_estimators=40, verbose=-1), 0.01),
    "data-parallel": (LGBMRegressor(n_estimators=40, verbose=-1), 0.01),  # with no cluster
    "incremental": (SGDRegressor(random_state=0), 0.02),
    "sharded": (ExtraTreesRegressor(10, min_samples_leaf=5, random_state=0), None),
    "whole": (ExtraTreesRegressor(3, min_samples_leaf=5, random_state=0), 1e-9),
}


def fit_stack(model, strategy, table=TABLE, edges=(0, 1_000, 1_000, 5_000, 9_000)):
    stack = StackingRegressor([("m", model)], cv=3, strategies={"m": strategy})
    return stack.fit(partition_at(table, edges), "y")


def compute_rmse(model):
    return np.sqrt(np.mean((model.predict(TEST_TABLE[FEATURES]) - TEST_TABLE.y) ** 2))


def force_streaming(monkeypatch):
    monkeypatch.setattr(ingest, "get_resident_budget", lambda workers: 0)
    monkeypatch.setattr(dataset, "LARGE_BLOCK_BYTES", 100_000)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(learner, "_BATCH_BYTES", 0)


@pytest.mark.parametrize("strategy", CASES)
def test_strategy_matches_whole_fit_on_sorted_input(strategy, monkeypatch):
    model, tolerance = CASES[strategy]
    resident = fit_stack(model, strategy)
    force_streaming(monkeypatch)
    streamed = fit_stack(model, strategy, edges=(7_000,))
    # The average of the shards must beat a single model trained on a random half of the rows.
    rows = TABLE.sample(frac=0.5, random_state=0) if strategy == "sharded" else TABLE
    oracle = clone(model).fit(rows[FEATURES], rows.y)
    ratio = compute_rmse(streamed.named_estimators_["m"]) / compute_rmse(oracle)
    assert ratio < 1 if strategy == "sharded" else ratio == pytest.approx(1, rel=tolerance)
    np.testing.assert_allclose(
        streamed.predict(TEST_TABLE), resident.predict(TEST_TABLE), atol=1e-8
    )
    np.testing.assert_allclose(streamed.oof_predictions_, resident.oof_predictions_, atol=1e-8)


class RowRecorder(RegressorMixin, BaseEstimator):
    """Predicts 1 for the rows that it was trained on, and rejects a biased sample."""

    def fit(self, X, y):
        assert 1 < len(X) < 0.6 * len(TABLE), "expected a shard or a batch"
        assert abs(X["id"].mean() / len(TABLE) - 0.5) < 0.05
        self.seen_ = getattr(self, "seen_", set()) | set(X["id"])
        return self

    partial_fit = fit

    def predict(self, X):
        return X["id"].isin(self.seen_).to_numpy(float)


@pytest.mark.parametrize("strategy", ["sharded", "incremental"])
def test_shards_are_random_and_exclude_held_out_fold(strategy, monkeypatch):
    force_streaming(monkeypatch)
    table = TABLE.assign(id=TABLE.index)
    stack = fit_stack(RowRecorder(), strategy, table)
    assert stack.leaderboard_.strategy["m"] == strategy
    assert not np.asarray(stack.oof_predictions_).any()
    assert stack.named_estimators_["m"].predict(table).all()


def test_dask_ml_members_run_on_single_threaded_workers(client):
    sgd = SGDRegressor(random_state=0)
    models = [
        ("incremental", dask_ml.wrappers.Incremental(sgd, random_state=0)),
        ("post_fit", dask_ml.wrappers.ParallelPostFit(Ridge())),
        ("search", dask_ml.model_selection.GridSearchCV(Ridge(), {"alpha": [1, 1e6]}, cv=2)),
        ("plain", Ridge()),
    ]
    stack = StackingRegressor(models, final_estimator="average", cv=3)
    loss = stack.fit(partition_at(make_numeric_table(3_000), [1_000, 2_000]), "y").leaderboard_.loss
    for name, _ in models:
        assert loss[name] == pytest.approx(loss["plain"], rel=0.03)
    assert stack.score(partition_at(TEST_TABLE, [100]), "y") > 0.6


def test_block_assignment_interleaves_and_skips_empty_blocks():
    partitions = driver.assign_blocks([5, 0, 5, 5, 5, 0], 2, RowFilter())
    assert [(p.block_indices, p.row_count) for p in partitions] == [([0, 3], 10), ([2, 4], 10)]
    assert [p.block_indices for p in driver.assign_blocks([0, 7, 0], 3, RowFilter())] == [[1]]


@pytest.mark.parametrize("rule", ["inner_group_id", "time"])
def test_rank_validation_split_follows_fold_rule(rule):
    position = np.arange(5_000)
    key = (position % 200).astype(float if rule == "time" else np.uint64)
    labels = Labels(position / 1, None, position, 0 * position, 0 * position, **{rule: key})
    gap = 10 * (rule == "time")
    builder = driver.BatchBuilder(None, RowFilter()).choose_cutoff(labels, gap)
    train, validation = (key[indices] for indices in builder.split_rows(labels))
    assert len(validation) == pytest.approx(500, abs=50)
    assert not set(train) & set(validation)
    assert rule != "time" or train.max() < validation.min() - gap


def test_sharded_fit_stops_between_shards():
    rows = BlockStream(list, RowFilter(), 100)
    stub_learner = SimpleNamespace(fit=lambda shard, options: shard.row_filter.shard_index)
    options = FitOptions(None, should_stop=iter([False, True]).__next__)
    assert fit_shards(stub_learner, rows, options, 4, range(4)) == [0, 1]


def test_graph_size_is_linear_in_partition_count(monkeypatch):
    def count_inputs(value):
        return sum(map(count_inputs, value)) if isinstance(value, list | tuple) else 1

    edges, submit = [], ThreadExecutor.map
    monkeypatch.setattr(ingest, "_MERGED_BYTES", 0)
    monkeypatch.setattr(
        ThreadExecutor, "map", lambda *a: edges.append(count_inputs(a[3:])) or submit(*a)
    )
    totals = []
    for partitions in (15, 60):
        fit_stack(Ridge(), "moments", edges=range(200, 200 * partitions, 200))
        totals.append(sum(edges))
        edges.clear()
    assert 3 < totals[1] / totals[0] <= 4.1


def test_million_groups_and_categories_keep_model_small(monkeypatch):
    force_streaming(monkeypatch)
    monkeypatch.setattr(dataset, "LARGE_BLOCK_BYTES", 2**30)
    row = np.arange(1_500_000)
    key = row % 1_100_000
    words = pd.Series(key).astype("int64[pyarrow]").astype("string[pyarrow]").astype("str")
    table = pd.DataFrame({"group": key, "word": words, "x": row % 7, "y": row % 7 + 0.5})
    stack = StackingRegressor([("m", LGBMRegressor(n_estimators=2))], cv=0.2)
    stack.fit(partition_at(table, [500_000, 1_000_000]), "y", groups="group")
    folds = np.asarray(stack.fold_ids_)
    np.testing.assert_array_equal(folds[1_100_000:], folds[:400_000])
    assert (folds == 0).mean() == pytest.approx(0.2, abs=0.005)
    assert len(stack._stack.schema.by_name["word"].vocabulary) == MAX_CATEGORIES
