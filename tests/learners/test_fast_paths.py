"""Each fast path trains the same model as the estimator's `fit`."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from daskstack import DaskStackError, StackingClassifier, StackingRegressor
from daskstack.learners.lightgbm import binning
from daskstack.trees import Scorer
from tests.samples import make_mixed_table, make_numeric_table, partition_at


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, predict = [], Scorer.predict
    monkeypatch.setattr(Scorer, "predict", lambda *args: calls.append(1) or predict(*args))
    return calls


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        LinearRegression(),
        LinearRegression(fit_intercept=False),
        Ridge(30),
        RidgeCV(np.geomspace(0.1, 1e3, 25)),
        RidgeCV(np.geomspace(0.1, 1e3, 25), fit_intercept=False),
    ],
    ids=repr,
)
def test_least_squares_equals_scikit_learn(model, weighted):
    table = make_numeric_table(120)
    table = table.assign(twice=2 * table.a, flat=3.0, far=table.c + table.b**2 + 50, on=table.d > 0)
    X, y = table.drop(columns="y"), table.y
    weight = np.random.default_rng(0).exponential(size=120) if weighted else None
    stack = StackingRegressor([("member", model)]).fit(
        partition_at(X, [31, 90]), y, sample_weight=weight
    )
    assert stack.leaderboard_.loc["member", "strategy"] == "moments"
    folds = PredefinedSplit(stack.fold_ids_.compute())
    expected = cross_val_predict(model, X, y, cv=folds, params={"sample_weight": weight})
    np.testing.assert_allclose(stack.oof_predictions_.compute()[:, 0], expected, atol=1e-7)
    member, oracle = stack.named_estimators_.member, clone(model).fit(X, y, weight)
    np.testing.assert_allclose(member.coef_, oracle.coef_, atol=1e-7)
    np.testing.assert_allclose(member.predict(X), oracle.predict(X), atol=1e-7)


def test_subclass_or_unsupported_parameter_uses_general_path():
    class RidgeSubclass(Ridge):
        pass

    stack = StackingRegressor([("sub", RidgeSubclass()), ("positive", Ridge(positive=True))])
    assert set(stack.plan(make_numeric_table(), "y").models["strategy"]) == {"whole"}


def test_least_squares_names_non_finite_column():
    stack = StackingRegressor([("ridge", Ridge())]).fit(make_numeric_table(), "y")
    with pytest.raises(DaskStackError, match="'c' contains NaN"):
        stack.predict(make_numeric_table().assign(c=np.nan))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"colsample_bytree": 0.5, "subsample": 0.7, "subsample_freq": 1, "random_state": 3},
        {"objective": "huber", "max_bin": 31, "extra_trees": True},
    ],
    ids=repr,
)
def test_refit_equals_lightgbm_fit(options):
    table, random = make_numeric_table(3000), np.random.default_rng(0)
    hot = pd.get_dummies(random.integers(12, size=3000), prefix="hot", dtype=float)
    table = pd.concat([table, hot * random.random((3000, 12))], axis=1)
    table["y"] += hot.hot_3
    table.loc[::7, "b"] = np.nan
    X, model = table.drop(columns="y"), lgb.LGBMRegressor(n_estimators=30, verbose=-1, **options)
    stack = StackingRegressor([("member", model)], "average", cv=2).fit(
        partition_at(table, [1000]), "y"
    )
    expected = clone(model).set_params(n_jobs=1).fit(X, table.y).predict(X)
    np.testing.assert_allclose(stack.predict(X), expected, atol=1e-9)
    assert type(stack.estimators_[0]) is lgb.LGBMRegressor
    np.testing.assert_allclose(stack.estimators_[0].predict(X), expected, atol=1e-9)


def test_lightgbm_bins_once_for_all_models_and_folds(monkeypatch):
    calls, stream = [], binning.stream_into_bins
    monkeypatch.setattr(binning, "stream_into_bins", lambda *a: calls.append(1) or stream(*a))
    # A classifier, because a regressor also bins a sample for the model of its intervals.
    models = [(f"m{n}", lgb.LGBMClassifier(n_estimators=3, num_leaves=n)) for n in (4, 8)]
    table = make_mixed_table()
    StackingClassifier(models).fit(table.assign(y=table["y"] > table["y"].median()), "y")
    assert len(calls) == 1


def test_thread_count_does_not_change_trees():
    table = make_numeric_table(130_000)
    stack = StackingRegressor([("member", lgb.LGBMRegressor(n_estimators=3))], cv=0.1)
    one, two = (clone(stack).set_params(n_jobs=n).fit(table, "y") for n in (1, 4))
    assert "[num_threads: 4]" in two._stack.members["member"].text
    np.testing.assert_array_equal(one.predict(table), two.predict(table))


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_kernel_equals_member_predictions(classes, kernel_calls):
    table, new = make_mixed_table(1000), make_mixed_table(6000, seed=1).drop(columns="y")
    new.loc[::9, "city"] = "Quito"
    encode = make_column_transformer(
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), ["city"]),
        ("passthrough", ["amount", "count"]),
    )
    stack_class, boosted, forest = StackingRegressor, lgb.LGBMRegressor, RandomForestRegressor
    if classes:
        table["y"] = pd.qcut(table.y, classes, labels=False)
        stack_class, boosted, forest = StackingClassifier, lgb.LGBMClassifier, ExtraTreesClassifier
    models = [("boosted", boosted(n_estimators=50)), ("forest", make_pipeline(encode, forest(20)))]
    stack = stack_class(models, "average", cv=2).fit(table, "y")
    meta = stack.transform(new)
    assert len(kernel_calls) == 1
    method = "predict_proba" if classes else "predict"
    outputs = [getattr(member, method)(new).reshape(len(new), -1) for member in stack.estimators_]
    expected = np.hstack([columns[:, 1:] if classes == 2 else columns for columns in outputs])
    np.testing.assert_allclose(meta, expected, atol=1e-9)


def test_library_rejects_values_that_kernel_would_accept(kernel_calls):
    stack = StackingRegressor([("forest", RandomForestRegressor(20))], cv=2).fit(
        make_numeric_table(), "y"
    )
    new = make_numeric_table(20_000)
    new.loc[5, "a"] = np.inf
    with pytest.raises(ValueError, match="infinity"):
        stack.predict(new)
    assert kernel_calls


def test_scoring_reads_only_used_columns():
    table = make_numeric_table().assign(flat=1.0)
    stack = StackingRegressor([("member", lgb.LGBMRegressor(n_estimators=5))]).fit(table, "y")
    assert "flat" not in stack._stack.get_required_columns()
    np.testing.assert_array_equal(stack.predict(table.assign(flat="unread")), stack.predict(table))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "model",
    [LinearRegression(), Ridge(), Ridge(fit_intercept=False), RidgeCV([1e-2, 1e10, 1e13])],
    ids=repr,
)
def test_least_squares_is_accurate_on_nearly_collinear_timestamps(model, is_weighted):
    rng = np.random.default_rng(0)
    start = 1.6e12 + rng.uniform(0, 1e11, 600).round()
    duration, x = rng.uniform(1_000, 20_000, 600).round(), rng.normal(size=600)
    X = pd.DataFrame({"start": start, "x": x, "end": start + duration, "copy": start})
    y = duration / 5_000 + x + rng.normal(0, 0.1, 600)
    weight = rng.exponential(size=600) if is_weighted else None

    stack = StackingRegressor([("member", model)], "average", cv=2)
    stack.fit(partition_at(X, [2, 2, 250]), y, sample_weight=weight)

    assert stack.leaderboard_.loc["member", "strategy"] == "moments"
    oracle_features = np.column_stack([duration, x, start / 1e11])
    oracle = Ridge(1e-9, fit_intercept=model.fit_intercept).fit(oracle_features, y, weight)
    np.testing.assert_allclose(stack.predict(X), oracle.predict(oracle_features), atol=0.01)


def test_lightgbm_member_reports_feature_names():
    names = ["Tree", "threshold", "größe m", "a=b"]
    table = make_numeric_table().set_axis([*names, "y"], axis=1)
    model = lgb.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1)
    oracle = clone(model).fit(table[names], table.y)

    stack = StackingRegressor([("member", model)], "average", cv=2).fit(table, "y")

    assert stack.estimators_[0].feature_name_ == oracle.feature_name_
    np.testing.assert_array_equal(stack.estimators_[0].feature_names_in_, oracle.feature_names_in_)
    rows = pd.concat([table[names]] * 200)  # enough for the scoring kernel
    np.testing.assert_allclose(stack.predict(rows), oracle.predict(rows), atol=1e-9)


@pytest.mark.parametrize("alias", ["num_round", "max_iter", "num_iterations", "nrounds"])
def test_refit_of_lightgbm_pipeline_overrides_round_alias(alias):
    booster = lgb.LGBMRegressor(learning_rate=0.5, n_iter_no_change=2, **{alias: 300})
    stack = StackingRegressor([("member", make_pipeline("passthrough", booster))], cv=2)
    assert stack.fit(make_numeric_table(), "y").estimators_[0][-1].booster_.num_trees() < 50
