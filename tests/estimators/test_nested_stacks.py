"""A stack as a member of another."""

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier

import daskstack
from daskstack import (
    BuiltinClassifier,
    SettingError,
    StackingClassifier,
    StackingRegressor,
    TimeFolds,
)

rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"group": rng.integers(24, size=240), "time": rng.permutation(240) // 2})
TARGET = rng.normal(size=24)[TABLE["group"]]


def share_group(train, test):
    return test["group"].isin(train["group"]).to_numpy()


def precede_gap(train, test):
    return (test["time"] <= train["time"].max() + 2).to_numpy()


class LeakDetector(RegressorMixin, BaseEstimator):
    """Predicts 1,000 for a row that leaks, and fails if a split of its own `cv` leaks."""

    def __init__(self, find_leaks=None, cv=2):
        self.find_leaks, self.cv = find_leaks, cv

    def fit(self, X, y):
        self.rows_ = X
        for train, test in self.cv.split(X, y):
            assert not self.find_leaks(X.iloc[train], X.iloc[test]).any()
        return self

    def predict(self, X):
        return 1_000.0 * self.find_leaks(self.rows_, X)


@pytest.mark.parametrize(
    ("cv", "is_searched"), [("auto", False), (0.3, False), (KFold(2, shuffle=True), True)]
)
def test_every_layer_keeps_the_outer_groups_whole(cv, is_searched):
    def require_no_leak(stack, X, y):
        assert stack.leaderboard_.loc["detector", "loss"] < 10
        return 0.0

    inner = StackingRegressor([("detector", LeakDetector(share_group))], "average", cv=cv)
    if is_searched:
        inner = GridSearchCV(inner, {}, scoring=require_no_leak, cv=2, error_score="raise")
    outer = StackingRegressor([("inner", inner)], "average", cv=2)
    fitted = outer.fit(TABLE, TARGET, groups=TABLE["group"]).named_estimators_["inner"]
    require_no_leak(fitted.best_estimator_ if is_searched else fitted, TABLE, TARGET)


def test_every_layer_trains_on_the_past_with_the_outer_gap():
    inner = StackingRegressor([("detector", LeakDetector(precede_gap))], "average", cv=2)
    outer = StackingRegressor([("inner", inner)], "average", cv=TimeFolds("time", 2, gap=2))
    fitted = outer.fit(TABLE, TARGET).named_estimators_["inner"]
    assert fitted.leaderboard_.loc["detector", "loss"] < 10
    assert fitted.verdict_.question == "later times"


def test_inner_stack_does_not_reward_memorized_groups():
    models = [("knn", KNeighborsRegressor(1)), ("ridge", Ridge())]
    outer = StackingRegressor([("inner", StackingRegressor(models))], "average", cv=2)
    inner = outer.fit(TABLE[["group"]], TARGET, groups=TABLE["group"]).named_estimators_["inner"]
    assert inner.leaderboard_.loc["knn", "loss"] > 0.5 * TARGET.std()
    assert inner.cv == "auto"


def test_two_layers_train_on_one_thread_of_a_cluster(tmp_path):
    X = TABLE.assign(name=TABLE["group"].astype(str), date=pd.to_datetime(TABLE["time"], unit="D"))
    y = np.where(TARGET > 0, "high", "low")
    with Client(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        dashboard_address="127.0.0.1:0",
        protocol="tcp",
        host="127.0.0.1",
    ) as client:
        trees = BuiltinClassifier("lightgbm", n_estimators=20, learning_rate=0.5)
        inner = StackingClassifier([("trees", trees), "linear"], cv=2, client=client)
        outer = StackingClassifier([("inner", inner)], cv=2, categorical=["group"]).fit(X, y)
    assert outer.score(X, y) > 0.95
    kinds = {c.name: c.kind for c in outer.named_estimators_["inner"]._fitted.schema.columns}
    assert kinds == {"group": "text", "time": "number", "name": "text", "date": "date"}
    outer.save(tmp_path)
    loaded = daskstack.load(tmp_path, allow_pickle=True)
    np.testing.assert_array_equal(loaded.predict_proba(X), outer.predict_proba(X))


def test_classifier_takes_a_nested_regressor():
    models = [("inner", StackingRegressor(["linear"], cv=2)), ("tree", DecisionTreeClassifier())]
    stack = StackingClassifier(models, LogisticRegression(), cv=2).fit(TABLE, TARGET > 0)
    assert stack.stack_method_ == ["predict", "predict_proba"]


def test_invalid_parameter_of_an_inner_stack_is_refused_before_training():
    outer = StackingRegressor([("inner", StackingRegressor()), ("ridge", Ridge())])
    with pytest.raises(SettingError, match="num_leaves of the built-in model 'lightgbm'"):
        outer.set_params(inner__lightgbm__num_leaves=0).fit(TABLE, TARGET)
