"""The strategy "dask", with scikit-learn as the oracle."""

import os
import pickle
import subprocess
import sys
import time

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from dask_ml import linear_model, model_selection
from dask_ml.wrappers import Incremental, ParallelPostFit
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from daskstack import DaskStackError, StackingClassifier, StackingRegressor
from tests.samples import make_mixed_table, make_numeric_table, partition_at

TABLE = make_numeric_table(600)
X = TABLE.drop(columns="y")
LABELS = np.where(TABLE.y > 0, "yes", "no")


def make_stack(model, stack_class=StackingClassifier, **parameters):
    return stack_class([("member", model)], "average", **{"cv": 2} | parameters)


class RecordingLogisticRegression(linear_model.LogisticRegression):
    """Records the IDs of the processes that compute its training chunks."""

    def fit(self, X, y):
        assert isinstance(X, da.Array) and isinstance(y, da.Array)
        get_pid = dask.delayed(lambda chunk: os.getpid())
        self.pids_ = set(dask.compute(*map(get_pid, X.to_delayed().ravel())))
        return super().fit(X, y)


def assert_equals_logistic_regression(stack, tolerance=1e-3):
    assert stack.leaderboard_.strategy["member"] == "dask"
    oracle, folds = (
        LogisticRegression(C=1e9, tol=1e-9),
        PredefinedSplit(np.asarray(stack.fold_ids_)),
    )
    expected = cross_val_predict(oracle, X, LABELS, cv=folds, method="predict_proba")
    np.testing.assert_allclose(np.asarray(stack.oof_predictions_), expected[:, 1:], atol=tolerance)
    expected = oracle.fit(X, LABELS).predict_proba(X)
    np.testing.assert_allclose(stack.predict_proba(X), expected, atol=tolerance)


@pytest.mark.parametrize("is_partitioned", [False, True])
def test_logistic_regression_trains_across_two_workers(cluster, is_partitioned):
    with distributed.Client(cluster, set_as_default=False) as client:
        stack = make_stack(RecordingLogisticRegression(solver="newton"), client=client)
        stack.fit(partition_at(X, [0, 150, 300, 450]) if is_partitioned else X, LABELS)
        assert stack.estimators_[0].pids_ == set(client.run(os.getpid).values())
        with client.as_current():
            assert_equals_logistic_regression(stack)


@pytest.mark.parametrize(("solver", "tolerance"), [("admm", 0.05), ("lbfgs", 1e-3)])
def test_logistic_regression_trains_without_cluster(solver, tolerance):
    stack = make_stack(linear_model.LogisticRegression(solver=solver, C=1e9))
    assert_equals_logistic_regression(stack.fit(partition_at(X, [300]), LABELS), tolerance)


def test_incremental_uses_class_weight_and_every_partition():
    sgd = SGDClassifier(class_weight={"no": 5}, random_state=0)
    stack = make_stack(Incremental(sgd, shuffle_blocks=False)).fit(partition_at(X, [300]), LABELS)
    for rows in (slice(0, None, 2), slice(1, None, 2)):
        sgd.partial_fit(X[rows], LABELS[rows], classes=["no", "yes"])
    np.testing.assert_array_equal(stack.predict(X), sgd.predict(X))


def test_incremental_is_not_biased_by_sorted_partitions():
    table = make_numeric_table(6_000).sort_values("y", ignore_index=True)
    features, labels = table.drop(columns="y"), (table.y > 0).to_numpy()
    sgd = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.01, random_state=0)
    stack = make_stack(Incremental(sgd, shuffle_blocks=False))
    stack.fit(partition_at(features, range(1_000, 6_000, 1_000)), labels)
    assert stack.predict_proba(features)[:, 1].mean() == pytest.approx(labels.mean(), abs=0.05)


def test_search_over_pipeline_receives_named_columns(client):
    table = make_mixed_table(300).dropna()
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), ("passthrough", ["amount"]))
    pipeline, grid = make_pipeline(encoder, Ridge()), {"ridge__alpha": [1, 1e4]}
    search = model_selection.GridSearchCV(pipeline, grid, cv=2)

    stack = make_stack(search, StackingRegressor).fit(partition_at(table, [100]), "y")

    features = table.drop(columns="y")
    expected = GridSearchCV(pipeline, grid, cv=2).fit(features, table.y).predict(features)
    assert stack.leaderboard_.strategy["member"] == "dask"
    np.testing.assert_allclose(stack.predict(features), expected, atol=1e-8)
    assert b"distributed" not in pickle.dumps(stack.estimators_[0])


def test_search_with_failing_candidate_raises(client):
    search = model_selection.GridSearchCV(Ridge(), {"alpha": [-1]}, cv=2)
    with pytest.raises(ValueError, match="alpha"):
        make_stack(search, StackingRegressor).fit(TABLE, "y")


def test_hyperband_search_trains_on_cluster(client):
    sgd, grid = SGDClassifier("log_loss", random_state=0), {"alpha": [1e-2, 2e-2, 3e-2]}
    search = model_selection.HyperbandSearchCV(sgd, grid, max_iter=3, random_state=0)
    stack = make_stack(search, cv=0.3).fit(partition_at(X, [300]), LABELS)
    assert stack.score(X, LABELS) > 0.7


class SlowMean(RegressorMixin, BaseEstimator):
    def __init__(self, seconds=0):
        self.seconds = seconds

    def fit(self, X, y):
        time.sleep(self.seconds)
        self.mean_ = y.mean().compute()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


def test_strategy_can_be_named_for_any_estimator():
    stack = make_stack(SlowMean(), StackingRegressor, strategies={"member": "dask"})
    np.testing.assert_allclose(stack.fit(TABLE, "y").predict(X), TABLE.y.mean())


def test_time_limit_skips_unfinished_member():
    models = [("slow", SlowMean(60)), ("ridge", Ridge())]
    stack = StackingRegressor(models, cv=2, time_limit=3, strategies={"slow": "dask"})
    status = stack.fit(TABLE, "y").leaderboard_.status
    assert (status["slow"], status["ridge"]) == ("skipped", "used")


def test_default_strategy_is_whole_where_collections_do_not_work():
    models = [("post_fit", ParallelPostFit(SGDClassifier())), ("sgd", Incremental(SGDClassifier()))]
    stack = StackingClassifier(models)
    assert stack.plan(X, LABELS).models.strategy.tolist() == ["whole", "dask"]
    assert set(stack.plan(X, LABELS, sample_weight=np.ones(600)).models.strategy) == {"whole"}


def test_logistic_regression_rejects_three_classes():
    with pytest.raises(DaskStackError, match="supports 2 classes"):
        make_stack(linear_model.LogisticRegression()).fit(X, np.arange(600) % 3)


def test_fit_does_not_import_dask_ml():
    script = (
        "import sys, numpy, daskstack; from sklearn.tree import DecisionTreeRegressor as Tree;"
        "x = numpy.arange(40.0); daskstack.StackingRegressor([('t', Tree())]).fit(x[:, None], x);"
        "assert 'dask_ml' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
