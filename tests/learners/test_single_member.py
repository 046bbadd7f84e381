"""A stack of one member with the "average" combiner predicts what the estimator predicts alone."""

import json

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import (
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeCV,
    SGDClassifier,
)
from sklearn.metrics import make_scorer, recall_score
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from daskstack import StackingClassifier, StackingRegressor

ROW_COUNT = 240
LABEL_SETS = [(1, 2), (-1, 1), ("yes", "no"), (True, False), (3, 1, 2), ("b", "c", "a"), (2.0, 7.0)]
# Names of one parameter, and its candidate values. Each name gets its own value, so they conflict.
LIGHTGBM_PARAMETERS = [
    (["learning_rate", "eta", "shrinkage_rate"], [0.05, 0.2, 0.4]),
    (["n_estimators", "num_round", "max_iter", "num_iterations", "n_iter"], [2, 5, 9]),
    (["num_leaves", "max_leaves", "num_leaf"], [3, 6, 12]),
    (["min_child_samples", "min_data", "min_samples_leaf", "min_data_in_leaf"], [2, 9, 25]),
    (["reg_lambda", "lambda", "lambda_l2", "l2_regularization"], [0.0, 3.0, 20.0]),
    (["reg_alpha", "l1_regularization", "lambda_l1"], [0.0, 0.5, 2.0]),
    (["subsample", "bagging", "bagging_fraction"], [0.6, 0.8, 1.0]),
    (["subsample_freq", "bagging_freq"], [0, 1, 2]),
    (["colsample_bytree", "sub_feature", "feature_fraction"], [0.5, 1.0]),
    (["random_state", "seed", "random_seed"], [1, 2, 3]),
    (["max_bin", "max_bins"], [7, 31]),
    (["boosting_type", "boost"], ["gbdt", "dart"]),
    (["extra_trees", "extra_tree"], [True, False]),
    (["linear_tree", "linear_trees"], [False, False, True]),
    (["use_missing"], [True, False]),
    (["categorical_feature", "cat_feature"], [[3], np.array([3])]),
    (["max_bin_by_feature"], [[4, 9, 20, 5], np.array([30, 3, 8, 9])]),
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def make_data(rng):
    X = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=list("abc"))
    X["d"] = rng.integers(5, size=ROW_COUNT)
    y = X["a"] + X["b"] * X["c"] + X["d"] % 2 + rng.normal(size=ROW_COUNT)
    return X, y, choose_item(rng, [None, rng.exponential(size=ROW_COUNT)])


def make_class_labels(y, labels):
    return np.array(labels)[pd.qcut(y, len(labels), labels=False)]


def make_lightgbm_parameters(rng):
    parameters = {"n_estimators": 6, "verbose": -1, "n_jobs": 1}
    for names, values in LIGHTGBM_PARAMETERS:
        parameters |= {name: choose_item(rng, values) for name in names if rng.random() < 0.2}
    return parameters


def make_stack(estimator, stack_class=StackingClassifier, cv=2, **parameters):
    return stack_class([("member", estimator)], "average", cv=cv, n_jobs=1, **parameters)


@pytest.mark.parametrize("seed", range(40))
def test_regressor_predicts_as_it_does_alone(seed):
    rng = np.random.default_rng(seed)
    X, y, weight = make_data(rng)
    objectives = ["l2", "huber", "fair"]
    names = [name for name in ("objective", "loss") if rng.random() < 0.4]
    parameters = make_lightgbm_parameters(rng) | {n: choose_item(rng, objectives) for n in names}
    fit_intercept, alphas = bool(rng.integers(2)), 10 ** rng.uniform(-2, 3, 4)
    linear_models = [
        LinearRegression(fit_intercept=fit_intercept),
        Ridge(alphas[0], fit_intercept=fit_intercept),
        RidgeCV(alphas, fit_intercept=fit_intercept),
    ]
    estimator = LGBMRegressor(**parameters) if seed % 4 else choose_item(rng, linear_models)

    stack = make_stack(estimator, StackingRegressor).fit(X, y, sample_weight=weight)

    expected = clone(estimator).fit(X, y, sample_weight=weight).predict(X)
    np.testing.assert_allclose(stack.predict(X), expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(42))
def test_classifier_predicts_as_it_does_alone(seed):
    rng = np.random.default_rng(seed)
    X, y, weight = make_data(rng)
    labels = LABEL_SETS[seed % len(LABEL_SETS)]
    y, named = make_class_labels(y, labels), {choose_item(rng, labels): 8.0}
    class_weight = choose_item(rng, [None, "balanced", named, named, named])
    logistic = LogisticRegression(class_weight=class_weight)
    estimator = [
        LGBMClassifier(class_weight=class_weight, **make_lightgbm_parameters(rng)),
        LGBMClassifier(class_weight=class_weight, **make_lightgbm_parameters(rng)),
        logistic,
        RandomForestClassifier(3, class_weight=class_weight, random_state=0),
        make_pipeline(StandardScaler(), logistic),
        GridSearchCV(LogisticRegression(), {"class_weight": [class_weight]}, cv=2),
    ][seed % 6]
    arguments = {"sample_weight": weight} if seed % 6 < 4 else {}

    stack = make_stack(estimator).fit(X, y, **arguments)

    expected = clone(estimator).fit(X, y, **arguments).predict_proba(X)
    np.testing.assert_allclose(stack.predict_proba(X), expected, atol=1e-4)


WEIGHT_GRID = {"class_weight": [{1: 30, 2: 1}, {1: 1, 2: 30}]}
LABEL_MODELS = {
    "catboost": lambda: CatBoostClassifier(
        5, class_weights={2: 5, 1: 1}, silent=True, thread_count=1, allow_writing_files=False
    ),
    "constant": lambda: DummyClassifier(strategy="constant", constant=1),
    "default pos_label": lambda: GridSearchCV(LogisticRegression(), WEIGHT_GRID, scoring="recall"),
    "scorer": lambda: GridSearchCV(
        LogisticRegression(), WEIGHT_GRID, scoring=make_scorer(recall_score, pos_label=2)
    ),
    "voting": lambda: VotingClassifier([("a", LogisticRegression(class_weight={1: 9}))]),
}


@pytest.mark.parametrize("stack_method", ["auto", "predict"])
@pytest.mark.parametrize("name", LABEL_MODELS)
def test_parameters_refer_to_original_labels(name, stack_method):
    X, y, _ = make_data(np.random.default_rng(0))
    y = make_class_labels(y, (1, 2))
    stack = make_stack(LABEL_MODELS[name](), stack_method=stack_method).fit(X, y)
    np.testing.assert_array_equal(stack.predict(X), LABEL_MODELS[name]().fit(X, y).predict(X))


def test_class_weight_keyed_by_codes_works_as_in_scikit_learn_stacking():
    X, y, _ = make_data(np.random.default_rng(0))
    y, estimator = (
        make_class_labels(y, ("no", "yes")),
        LogisticRegression(class_weight={0: 1, 1: 9}),
    )
    expected = clone(estimator).fit(X, y == "yes").predict_proba(X)
    np.testing.assert_allclose(
        make_stack(estimator).fit(X, y).predict_proba(X), expected, atol=1e-6
    )


def test_class_weight_applies_when_a_fold_lacks_a_class():
    X, y, _ = make_data(np.random.default_rng(0))
    y, fold = make_class_labels(y, (1, 2)), np.arange(ROW_COUNT) % 2
    y[:20:2] = 0  # only in fold 0, so its training rows lack the class
    estimator = LogisticRegression(class_weight={0: 2, 1: 9})

    stack = make_stack(estimator, cv=PredefinedSplit(fold)).fit(X, y)

    oracle = LogisticRegression(class_weight={1: 9}).fit(X[fold == 1], y[fold == 1])
    actual = np.asarray(stack.oof_predictions_)[fold == 0, 1:]
    np.testing.assert_allclose(actual, oracle.predict_proba(X[fold == 0]), atol=1e-5)


def test_class_weight_applies_in_incremental_training():
    X, y, _ = make_data(np.random.default_rng(0))
    estimator = SGDClassifier(class_weight={1: 50}, alpha=1, random_state=0)
    stack = make_stack(estimator, strategies={"member": "incremental"})
    assert (stack.fit(X, make_class_labels(y, (1, 2))).predict(X) == 1).mean() > 0.8


def test_lightgbm_forced_bins(tmp_path):
    X, y, _ = make_data(np.random.default_rng(0))
    path = tmp_path / "bins.json"
    path.write_text(json.dumps([{"feature": 0, "bin_upper_bound": [-0.5, 0.5]}]))
    estimator = LGBMRegressor(n_estimators=5, max_bin=4, forcedbins_filename=str(path), n_jobs=1)
    stack, expected = (
        make_stack(estimator, StackingRegressor).fit(X, y),
        estimator.fit(X, y).predict(X),
    )
    path.unlink()
    np.testing.assert_allclose(stack.predict(X), expected, atol=1e-9)
