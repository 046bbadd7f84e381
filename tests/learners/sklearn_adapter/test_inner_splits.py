"""Inner splits follow the fold rule. Fits run in this process, so spies can record their rows."""

import pickle

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from dask_ml import model_selection as dask_search
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, TargetEncoder
from sklearn.svm import LinearSVC

from daskstack import SpatialFolds, StackingClassifier, StackingRegressor, TimeFolds
from daskstack.data.block import Labels
from daskstack.folds.inner import make_inner_holdout
from daskstack.learners.builtin.link import Link

ROW_COUNT, GAP = 600, 3
RULES = {
    "groups": (3, "key"),
    "time": (TimeFolds("day", 2, GAP), None),
    "space": (SpatialFolds(["shop"], 1, 3), None),
}
_SPLITS = []


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    shop, x = rng.integers(0, 60, ROW_COUNT), rng.normal(size=ROW_COUNT)
    y = x + rng.normal(size=60)[shop] + rng.normal(size=ROW_COUNT)
    return pd.DataFrame({"day": rng.integers(0, 200, ROW_COUNT), "shop": shop, "x": x, "y": y})


@pytest.fixture
def splits():
    _SPLITS.clear()
    return _SPLITS


def fit_stack(model, rule, table, target="y", stack_class=StackingRegressor):
    cv, groups = RULES[rule]
    frame = table.assign(key=table["shop"]) if groups else table
    return stack_class([("model", model)], cv=cv).fit(frame, target, groups=groups)


def assert_follows_rule(rule, splits):
    assert splits
    for train, test in splits:
        train, test = np.asarray(train), np.asarray(test)
        if rule == "time":
            assert train[:, 0].max() + GAP < test[:, 0].min()
        else:
            assert not set(train[:, 1]) & set(test[:, 1])


class Spy(RegressorMixin, BaseEstimator):
    """Records the rows on which a search trains and scores it."""

    def __init__(self, setting=0):
        self.setting = setting

    def fit(self, X, y):
        self.rows_ = np.asarray(X)
        return self

    def predict(self, X):
        return np.asarray(X)[:, 2]

    def score(self, X, y):
        _SPLITS.append((self.rows_, X))
        return self.setting


GRID = {"setting": [0, 1]}
SEARCHES = {
    "scikit-learn": GridSearchCV(Spy(), GRID, cv=3),
    "shuffled": GridSearchCV(Spy(), GRID, cv=KFold(3, shuffle=True)),
    "in a pipeline": make_pipeline(FunctionTransformer(), GridSearchCV(Spy(), GRID, cv=3)),
    "in a search": GridSearchCV(GridSearchCV(Spy(), GRID, cv=2), {}, cv=2, scoring="r2"),
    "dask-ml": dask_search.GridSearchCV(Spy(), GRID, cv=3, return_train_score=False),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("search", SEARCHES)
def test_search_follows_fold_rule(table, splits, search, rule):
    fit_stack(SEARCHES[search], rule, table)
    assert_follows_rule(rule, splits)


@pytest.mark.parametrize("rule", RULES)
def test_search_follows_fold_rule_in_refit(table, splits, rule):
    stack = fit_stack(SEARCHES["scikit-learn"], rule, table)
    splits.clear()
    stack.refit(table.assign(key=table["shop"]))
    assert_follows_rule(rule, splits)


@pytest.mark.parametrize("search", [GridSearchCV, dask_search.GridSearchCV])
def test_search_is_tuned_inside_each_fold(table, search, client):
    X, y, grid = table[["x", "shop"]].to_numpy(), table["y"], {"n_neighbors": [1, 4, 5, 6, 7, 30]}
    cv = KFold(3, shuffle=True, random_state=0)
    tuned = search(KNeighborsRegressor(), grid, cv=KFold(2))
    stack = StackingRegressor([("tuned", tuned)], cv=cv).fit(X, y)
    oracle = GridSearchCV(KNeighborsRegressor(), grid, cv=2)
    expected = cross_val_predict(oracle, X, y, cv=cv)
    np.testing.assert_allclose(stack.oof_predictions_.compute()[:, 0], expected)
    assert stack.estimators_[0].best_params_ == oracle.fit(X, y).best_params_


def make_target_encoded_ridge():
    encoder = make_column_transformer((TargetEncoder(target_type="continuous"), ["shop"]))
    return make_pipeline(encoder, Ridge())


@pytest.mark.parametrize("searched", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_target_encoder_follows_fold_rule(table, monkeypatch, rule, searched):
    column, overlaps = ("day" if rule == "time" else "shop"), []
    fit_transform = TargetEncoder.fit_transform

    def record_fit(self, X, y, **options):
        for train, test in self.cv.split(X, y):
            overlaps.append(set(X["shop"].iloc[train]) & set(X["shop"].iloc[test]))
        return fit_transform(self, X, y, **options)

    monkeypatch.setattr(TargetEncoder, "fit_transform", record_fit)
    model = (
        GridSearchCV(make_target_encoded_ridge(), {}, cv=2)
        if searched
        else make_target_encoded_ridge()
    )
    fit_stack(model, rule, table.assign(shop=table[column]))
    assert overlaps
    assert not any(overlaps)


def test_fitted_member_holds_no_rows_and_is_refittable(table):
    small, large = (
        fit_stack(make_target_encoded_ridge(), "groups", frame).estimators_[0]
        for frame in (table, pd.concat([table] * 5))
    )
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 100
    encoder = clone(small[0].transformers_[0][1])
    assert encoder.fit_transform(table[["shop"]], table["y"]).shape == (ROW_COUNT, 1)


@pytest.mark.parametrize("ensemble", [True, False])
@pytest.mark.parametrize("rule", ["groups", "time"])
def test_calibration_follows_fold_rule(table, rule, ensemble):
    model = CalibratedClassifierCV(LinearSVC(), cv=3, ensemble=ensemble)
    frame = table.assign(y=table["y"] > 0)
    member = fit_stack(model, rule, frame, stack_class=StackingClassifier).estimators_[0]
    assert member.score(frame.drop(columns="y"), frame["y"]) > 0.65


def test_ridge_cv_uses_closed_form_on_both_paths(table):
    fast, general = RidgeCV(), make_pipeline(FunctionTransformer(), RidgeCV())
    fast, general = (fit_stack(model, "groups", table) for model in (fast, general))
    np.testing.assert_allclose(fast.oof_predictions_.compute(), general.oof_predictions_.compute())


class LightGBMSubclass(lightgbm.LGBMRegressor):
    pass


STOPPING = {"learning_rate": 0.5, "n_estimators": 300, "early_stopping_rounds": 3}
BOOSTERS = {
    "lightgbm": lightgbm.LGBMRegressor(**STOPPING),
    "lightgbm subclass": LightGBMSubclass(**STOPPING),
    "lightgbm pipeline": make_pipeline(FunctionTransformer(), lightgbm.LGBMRegressor(**STOPPING)),
    "xgboost": xgboost.XGBRegressor(**STOPPING),
    "catboost": catboost.CatBoostRegressor(**STOPPING, depth=3, use_best_model=True),
    "histogram": HistGradientBoostingRegressor(
        learning_rate=0.5, early_stopping=True, n_iter_no_change=3, random_state=0
    ),
    "built-in": "lightgbm",
}


@pytest.fixture
def validation_splits(table, splits, monkeypatch):
    """Record each booster's training and validation rows, identified by their target values."""
    by_target = table.set_axis(table["y"].astype("f4"))

    def record_split(train, validation):
        if validation is not None:
            splits.append([by_target.loc[np.asarray(y, "f4")] for y in (train, validation)])

    def spy_on(cls, get_validation_target):
        fit = cls.fit

        def record_fit(self, X, y, sample_weight=None, **options):
            record_split(y, get_validation_target(options) if options else None)
            return fit(self, X, y, sample_weight=sample_weight, **options)

        monkeypatch.setattr(cls, "fit", record_fit)

    spy_on(xgboost.XGBRegressor, lambda options: options["eval_set"][0][1])
    spy_on(catboost.CatBoostRegressor, lambda options: options["eval_set"].get_label())
    spy_on(HistGradientBoostingRegressor, lambda options: options["y_val"])
    monkeypatch.setattr(Link, "transform_target", lambda self, y: y)
    # The booster of the prediction intervals is no member, and its target is a residual.
    monkeypatch.setattr("daskstack.stacking.fit.submit_interval_fit", lambda *_: None)
    train = lightgbm.train

    def spy_on_lightgbm(params, train_set, *arguments, valid_sets=None, **options):
        booster = train(params, train_set, *arguments, valid_sets=valid_sets, **options)
        record_split(train_set.get_label(), valid_sets[0].get_label() if valid_sets else None)
        return booster

    monkeypatch.setattr(lightgbm, "train", spy_on_lightgbm)
    monkeypatch.setattr(lightgbm.sklearn, "train", spy_on_lightgbm)
    return splits


@pytest.mark.parametrize("rule", ["groups", "time"])
@pytest.mark.parametrize("booster", BOOSTERS)
def test_early_stopping_follows_fold_rule(table, validation_splits, booster, rule):
    fit_stack(BOOSTERS[booster], rule, table)
    assert_follows_rule(rule, validation_splits)


@pytest.mark.parametrize("booster", BOOSTERS)
def test_held_out_labels_do_not_affect_their_predictions(table, booster):
    fold = np.arange(ROW_COUNT) % 2
    stack = StackingRegressor([("model", BOOSTERS[booster])], cv=PredefinedSplit(fold))
    X, y = table.drop(columns="y"), table["y"]
    original = stack.fit(X, y).oof_predictions_.compute()
    perturbed = stack.fit(X, y.where(fold == 1, -y)).oof_predictions_.compute()
    np.testing.assert_array_equal(perturbed[fold == 0], original[fold == 0])
    assert not np.allclose(perturbed[fold == 1], original[fold == 1])


@pytest.mark.parametrize(
    ("booster", "count_rounds"),
    [
        ("lightgbm", lambda member: member.booster_.num_trees()),
        ("lightgbm pipeline", lambda member: member[-1].booster_.num_trees()),
        ("xgboost", lambda member: member.get_booster().num_boosted_rounds()),
        ("catboost", lambda member: member.tree_count_),
    ],
)
def test_refit_uses_rounds_from_folds(table, validation_splits, booster, count_rounds):
    stack = StackingRegressor([("model", BOOSTERS[booster])], cv=3)
    weight = 1.0 + table["day"] % 2
    stack.fit(table, "y", sample_weight=weight)
    assert len(validation_splits) == 3
    assert 1 < (round_count := count_rounds(stack.estimators_[0])) < 40
    refitted = stack.refit(table[:400], "y", sample_weight=weight[:400])
    assert count_rounds(refitted.estimators_[0]) == round_count


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBClassifier(**STOPPING),
        catboost.CatBoostClassifier(**STOPPING, depth=2),
        make_pipeline(FunctionTransformer(), lightgbm.LGBMClassifier(**STOPPING)),
        lightgbm.LGBMClassifier(**STOPPING),
        LogisticRegression(max_iter=500),
    ],
    ids=lambda model: type(model).__name__,
)
def test_early_stopping_accepts_class_absent_from_training_split(table, model):
    late = table["day"].between(126, 140) & (table.index % 2 == 0)
    frame = table.assign(y=np.where(late, "b", np.where(table["x"] > 0, "a", "c")))
    stack = fit_stack(model, "time", frame, stack_class=StackingClassifier)
    assert stack.predict_proba(frame).shape == (ROW_COUNT, 3)
    assert (stack.estimators_[0].predict(frame.drop(columns="y")).ravel() == 0).mean() > 0.4


def test_large_gap_leaves_half_of_rows_for_training():
    days = np.arange(100.0)
    labels = Labels(days, None, np.arange(100), np.zeros(100), np.zeros(100), time=days)
    train, validation = make_inner_holdout(labels, 0.1, seed=0, gap=85)
    assert (train.tolist(), validation.tolist()) == (list(range(45)), list(range(90, 100)))
