import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from daskstack import (
    ColumnFolds,
    DaskStackError,
    SpatialFolds,
    StackingClassifier,
    StackingRegressor,
    TimeFolds,
    cross_validate,
)

MODELS = [
    ("ridge", Ridge()),
    ("tree", DecisionTreeRegressor(max_depth=3, random_state=0)),
    ("mean", DummyRegressor()),
]


@pytest.fixture(scope="module")
def table():
    rng, row = np.random.default_rng(0), np.arange(240)
    x = rng.normal(size=240)
    y = x + np.abs(x) + rng.normal(size=240)
    return pd.DataFrame({"day": row // 2, "shop": row % 24, "half": row % 2, "x": x, "y": y})


class TimeOrderChecker(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.latest_ = X["day"].max()
        return self

    def predict(self, X):
        assert X["day"].min() >= self.latest_
        return X["x"].to_numpy()


def test_each_outer_fold_fits_whole_stack(table):
    X, y, weight = table.drop(columns="y"), table["y"], 1.0 + table["shop"]
    stack = StackingRegressor(MODELS, cv=2)
    losses = cross_validate(stack, X, y, sample_weight=weight, cv=KFold(3))
    assert losses.columns.tolist() == ["ridge", "tree", "mean", "average", "stack"]
    assert not hasattr(stack, "n_features_in_")
    for fold, (train, test) in enumerate(KFold(3).split(X)):
        predictions = [
            clone(model).fit(X.iloc[train], y[train], sample_weight=weight[train]).predict(X)[test]
            for model in (*dict(MODELS).values(), stack)
        ]
        predictions.insert(3, np.mean(predictions[:3], axis=0))
        expected = [
            root_mean_squared_error(y[test], inner, sample_weight=weight[test])
            for inner in predictions
        ]
        np.testing.assert_allclose(losses.loc[fold], expected)


def test_classifier_reports_log_loss(table):
    X, y = table[["x"]], np.where(table["y"] > 1, "high", "low")
    stack = StackingClassifier([("logistic", LogisticRegression())], cv=2)
    expected = log_loss(y[:120], LogisticRegression().fit(X[120:], y[120:]).predict_proba(X[:120]))
    assert cross_validate(stack, X, y, cv=KFold(2)).at[0, "logistic"] == pytest.approx(expected)
    y = np.where(table.index < 4, "odd", y)
    with pytest.warns(UserWarning, match="fold 0 omits 4 rows"):
        cross_validate(stack, X, y, cv=KFold(2))


def test_groups_apply_to_outer_and_inner_folds():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(100), 5)
    X, y = rng.normal(size=(100, 3))[group], rng.normal(size=100)[group]
    stack = StackingRegressor([("nearest", KNeighborsRegressor(1))], cv=3)
    losses = cross_validate(stack, X, y, groups=group).mean() / y.std()
    assert losses["nearest"] > 1.2
    assert 0.95 < losses["stack"] < 1.1


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        (TimeFolds("day", 2), None),
        ("auto", TimeFolds("day", 2)),
        ("auto", TimeSeriesSplit(2)),
        (list(TimeSeriesSplit(2).split(range(240))), None),
    ],
)
def test_time_order_applies_to_outer_and_inner_folds(table, inner, outer):
    stack = StackingRegressor([("forward", TimeOrderChecker())], cv=inner)
    assert cross_validate(stack, table, "y", cv=outer).notna().to_numpy().sum() == 6


@pytest.mark.parametrize(
    ("cv", "folds"), [(0.3, 1), (ColumnFolds("half"), 2), (SpatialFolds(["shop"], 2, 3), 3)]
)
def test_default_cv_follows_stack_and_ignores_partitioning(table, cv, folds):
    stack = StackingRegressor(MODELS[:2], cv=cv)
    losses = cross_validate(stack, table, "y")
    assert losses.notna().to_numpy().sum() == 4 * folds
    pd.testing.assert_frame_equal(cross_validate(stack, dd.from_pandas(table, 4), "y"), losses)


def test_files_on_cluster_match_in_memory_result(table, tmp_path, request):
    stack = StackingRegressor(MODELS[:2], cv=2)
    expected = cross_validate(stack, table, "y", groups="shop")
    dd.from_pandas(table, 3).to_parquet(tmp_path, write_index=False)
    request.getfixturevalue("client")
    pd.testing.assert_frame_equal(cross_validate(stack, tmp_path, "y", groups="shop"), expected)


def test_prefit_without_outer_cv_is_refused(table):
    with pytest.raises(DaskStackError, match="Pass cv to cross_validate"):
        cross_validate(StackingRegressor(MODELS, cv="prefit"), table, "y")
