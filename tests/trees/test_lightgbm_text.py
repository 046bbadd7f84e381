import re
import tracemalloc

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from daskstack.trees import Scorer, from_lightgbm


def train_booster(X, y, rounds=8, categorical="auto", **params):
    params = {"verbose": -1, "num_threads": 1, **params}
    return lgb.train(params, lgb.Dataset(X, y, categorical_feature=categorical), rounds)


@pytest.fixture
def check_booster(assert_matches):
    def check_booster(booster, X):
        forest = from_lightgbm(booster.model_to_string())
        assert_matches(forest, lambda rows: booster.predict(rows, num_threads=1), X)
        return forest

    return check_booster


@pytest.mark.parametrize("sqrt", [False, True])
@pytest.mark.parametrize("objective", ["l2", "l1", "huber", "fair", "quantile", "mape"])
def test_regression_objectives(check_booster, table, objective, sqrt):
    X, y = table
    check_booster(train_booster(X, y - 2, objective=objective, reg_sqrt=sqrt), X)


@pytest.mark.parametrize(
    "objective", ["poisson", "gamma", "tweedie", "cross_entropy", "cross_entropy_lambda"]
)
def test_objectives_with_a_link(check_booster, table, objective):
    X, y = table
    check_booster(train_booster(X, 1 / (1 + np.exp(-y)), objective=objective), X)


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "binary"},
        {"objective": "binary", "sigmoid": 0.7},
        {"objective": "binary", "boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1},
        {"objective": "multiclass", "num_class": 2},
        {"objective": "multiclass", "num_class": 5},
        {"objective": "multiclass", "num_class": 3, "boosting": "rf", "feature_fraction": 0.5},
        {"objective": "multiclassova", "num_class": 3, "sigmoid": 1.5},
    ],
    ids=str,
)
def test_classifiers(check_booster, table, params):
    X, y = table
    labels = np.minimum(np.digitize(y, [0, 2, 4]), params.get("num_class", 2) - 1)
    check_booster(train_booster(X, labels, **params), X)


@pytest.mark.parametrize(
    "params",
    [
        {"boosting": "dart", "drop_rate": 0.5},
        {"boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"extra_trees": True},
        {"num_leaves": 2},
        {"min_gain_to_split": 1e12},
        {"min_gain_to_split": 3000, "feature_fraction": 0.2},
        {"num_leaves": 500, "max_bin": 2000, "min_data_in_bin": 1, "min_data_in_leaf": 1},
        *(
            {"num_leaves": leaves, "min_data_in_leaf": 1}
            for leaves in (16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 506, 507, 1000)
        ),
    ],
    ids=str,
)
def test_tree_shapes(check_booster, table, params):
    X, y = table
    check_booster(train_booster(X, y, **params), X)


@pytest.mark.parametrize("num_leaves", [31, 600])
@pytest.mark.parametrize("largest_code", [5, 300, 100_000])
def test_categorical_splits(check_booster, table, rng, largest_code, num_leaves):
    X, y = table
    for column in (4, 5):
        codes = np.append(rng.choice(largest_code, min(largest_code, 150), replace=False), np.nan)
        indices = rng.integers(len(codes), size=len(X))
        X[:, column], y = codes[indices], y + 3 * rng.normal(size=len(codes))[indices]
    unregularized = {"min_data_per_group": 1, "min_data_in_leaf": 1, "cat_smooth": 0, "cat_l2": 0}
    booster = train_booster(X, y, categorical=[4, 5], num_leaves=num_leaves, **unregularized)
    X[::7, 4] = rng.uniform(-3, 2 * largest_code, len(X[::7]))
    assert len(check_booster(booster, X).categories)


def test_flights(check_booster, shared_data):
    frame = pd.read_parquet(shared_data / "flights.parquet").iloc[::40].drop(columns="time_hour")
    y = frame.pop("arr_delay").fillna(0)
    text = ["carrier", "tailnum", "origin", "dest"]
    X = frame.assign(**{name: pd.factorize(frame[name])[0] for name in text}).to_numpy(float)
    check_booster(
        train_booster(X, y, 40, categorical=[frame.columns.get_loc(name) for name in text]), X
    )


def test_structure(table):
    X, y = table
    booster = train_booster(X, y)
    forest = from_lightgbm(booster.model_to_string())
    assert (forest.n_features, forest.n_outputs) == (6, 1)
    assert list(forest.used_features) == list(np.flatnonzero(booster.feature_importance()))
    assert 0 < forest.cost < from_lightgbm(train_booster(X, y, 30).model_to_string()).cost


def test_linear_trees_are_not_converted(table):
    assert from_lightgbm(train_booster(*table, linear_tree=True).model_to_string()) is None


def test_custom_objective_predicts_raw_scores_as_lightgbm_does(table):
    def compute_squared_error(raw, data):
        return raw - data.get_label(), np.ones(len(raw))

    X, booster = table[0], train_booster(*table, objective=compute_squared_error)
    scorer = Scorer([from_lightgbm(booster.model_to_string())], [range(X.shape[1])])
    [predictions] = scorer.predict(X.T.__getitem__, len(X))
    np.testing.assert_allclose(predictions[:, 0], booster.predict(X), atol=1e-9)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("version=v4", "version=v5"),
        ("objective=regression", "objective=novel"),
        ("objective=regression", "objective=regression novel:1"),
        ("end of trees", ""),
        (r"left_child=\S+", "left_child=999"),
        (r"left_child=\S+", "left_child=0"),
        (r"left_child=\S+", "left_child=-31"),
        (r"split_feature=\S+", "split_feature=6"),
        (r"decision_type=\S+", "decision_type=18"),
        (r"leaf_value=\S+ ", "leaf_value="),
        (r"leaf_value=\S+", "leaf_value=x"),
        (r"num_leaves=\S+", "num_leaves=2000000000"),
        (r"max_feature_idx=\S+", "max_feature_idx=2000000000"),
        (r"threshold=\S+", "threshold=nan"),
        ("num_tree_per_iteration=1", "num_tree_per_iteration=0"),
    ],
)
def test_unsupported_or_malformed_text_is_rejected(table, pattern, replacement):
    text = train_booster(*table, 2).model_to_string()
    assert from_lightgbm(re.sub(pattern, replacement, text, count=1)) is None


def mutate_text(text, rng):
    """Replace, delete, duplicate or swap a few tokens of a model text."""
    tokens = re.split(r"([ =\n])", text)
    replacements = ["0", "1", "-1", "2", "9", "-9", "1e9", "2147483647", "-2147483648", "9" * 30]
    replacements += ["nan", "inf", "-inf", "1e308", "0.5", "x", "", "\n", "\0"]
    for _ in range(rng.integers(1, 4)):
        index, other = 2 * rng.integers(len(tokens) // 2, size=2)
        choices = [rng.choice(replacements), tokens[other], f"{tokens[index]} {tokens[index]}"]
        tokens[index] = choices[rng.choice(3, p=[0.7, 0.2, 0.1])]
    return "".join(tokens)


def test_mutated_text_is_rejected_or_scored_within_bounded_memory(table, rng):
    X, y = table
    X[:, 4] += 3
    y = y + 9 * (X[:, 4] % 2) > 5
    booster = train_booster(X, y, 3, categorical=[4], objective="binary", num_leaves=6)
    text = booster.model_to_string().partition("end of trees")[0] + "end of trees"
    assert len(from_lightgbm(text).categories)
    accepted_count = 0
    for _ in range(400):
        mutated = mutate_text(text, rng)
        tracemalloc.start()
        try:
            forest = from_lightgbm(mutated)
            # The cap allows for other threads. An array sized by a mutated count takes gigabytes.
            assert tracemalloc.get_traced_memory()[1] < 20e6, mutated
        finally:
            tracemalloc.stop()
        if forest is not None:
            accepted_count += 1
            scorer = Scorer([forest], [range(forest.n_features)])
            with np.errstate(all="ignore"):
                scanned = scorer.predict(lambda key: X[:64, key % 6], 64)[0]
                walked = scorer.predict(lambda key: X[:4, key % 6], 4)[0]
            np.testing.assert_array_equal(walked, scanned[:4], err_msg=mutated)
    assert 0 < accepted_count < 400
