"""A constrained stack never moves against a sign, inside or far outside the training range."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, Ridge

import daskstack
from daskstack import StackingClassifier, StackingRegressor
from daskstack.errors import SettingError
from daskstack.features.base import DatePart, QuantileBin, Ratio, RawColumn, WeightedSum

GRADES = ["poor", "fair", "good", "best"]
SIGNS = {"income": 1, "debt": -1, "opened": 1, "grade": -1}
EXTREMES = np.geomspace(1e2, 1e300, 8)
NUMBERS = np.unique([-np.inf, *-EXTREMES, *np.linspace(-4, 12, 81), *EXTREMES, np.inf])
GRIDS = {
    "income": NUMBERS,
    "debt": NUMBERS,
    "opened": pd.date_range("2019-06-01", periods=70, freq="11D").union(
        pd.to_datetime(["1800-01-01", "2200-01-01"])
    ),
    "grade": pd.Categorical(GRADES, GRADES, ordered=True),
}


def make_loans(row_count, seed):
    """The target is not monotone in any constrained column, and rewards derived features."""
    rng = np.random.default_rng(seed)
    income, debt, age = rng.uniform(0, 8, (3, row_count))
    days, grade, branch = (rng.integers(high, size=row_count) for high in (400, 4, 12))
    y = income - debt + 2 * np.sin(2 * income) + 2 * np.cos(debt - age) + income / (1 + debt)
    y += 2 * (days % 7 == 0) + 2 * (grade == 2) + 3 * (branch % 2) * (np.floor(income) % 2)
    return pd.DataFrame(
        {
            "income": np.where(rng.random(row_count) < 0.05, np.nan, income),
            "debt": debt,
            "age": age,
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "grade": pd.Categorical.from_codes(grade, GRADES, ordered=True),
            "branch": pd.Categorical(branch.astype(str)),
            "y": y + rng.normal(size=row_count),
        }
    )


def get_signed_steps(predict, name, rows, grid=None):
    """Return the change in the prediction, times the sign, at each step along the grid."""
    grid = GRIDS[name] if grid is None else grid
    swept = rows.loc[rows.index.repeat(len(grid))].reset_index(drop=True)
    swept[name] = grid.take(np.tile(np.arange(len(grid)), len(rows)))
    return SIGNS[name] * np.diff(predict(swept).reshape(len(rows), len(grid), -1), axis=1)


def assert_monotone(predict, names=tuple(SIGNS), rows=None):
    rows = make_loans(25, seed=99) if rows is None else rows
    for name in names:
        steps = get_signed_steps(predict, name, rows)
        assert steps.min() >= -1e-9, name
        assert name not in ("income", "debt") or (steps.max(axis=(0, 1)) > 0).all(), name


def test_default_stack_is_monotone_in_every_member_and_after_load_and_refit(tmp_path):
    stack = StackingRegressor(final_estimator="average", cv=0.2, monotone_constraints=SIGNS)
    stack.fit(make_loans(1_200, seed=0), "y")
    assert set(stack.weights_.index) == {"lightgbm", "linear", "pairs", "shallow", "random"}
    assert_monotone(stack.transform)
    test_rows = make_loans(500, seed=1)
    assert stack.score(test_rows, "y") > 0.6
    stack.save(tmp_path)
    assert_monotone(daskstack.load(tmp_path).refit(make_loans(300, seed=2)).predict)
    with pytest.raises(SettingError, match="monotone_constraints has changed"):
        stack.set_params(monotone_constraints={"income": -1}).refit(test_rows)


def test_unconstrained_stack_fails_the_same_check():
    stack = StackingRegressor(["lightgbm"], cv=0.2).fit(make_loans(1_000, seed=0), "y")
    for name in SIGNS:
        assert get_signed_steps(stack.predict, name, make_loans(25, seed=99)).min() < -0.01


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "quantile"])
def test_weighted_stack_is_monotone_under_each_loss(loss):
    rows = make_loans(600, seed=3)
    rows["y"], weight = np.maximum(rows["y"], 0), np.random.default_rng(0).uniform(0, 2, 600)
    stack = StackingRegressor(["lightgbm", "linear"], cv=0.3, loss=loss, monotone_constraints=SIGNS)
    assert_monotone(stack.fit(rows, "y", sample_weight=weight).predict)
    losses = stack.leaderboard_["loss"]
    assert losses[["lightgbm", "linear"]].max() < 0.7 * losses["constant"]


@pytest.mark.parametrize("loss", ["squared_error", "quantile"])
def test_staged_boosting_is_monotone(loss):
    stack = StackingRegressor(["lightgbm"], cv=0.3, loss=loss, monotone_constraints=SIGNS)
    stack.set_params(strategies={"lightgbm": "staged"}, lightgbm__n_estimators=60)
    assert_monotone(stack.fit(make_loans(2_000, seed=5), "y").predict)
    losses = stack.leaderboard_["loss"]
    assert losses["lightgbm"] < 0.7 * losses["constant"]


def test_probability_is_monotone_with_users_estimators_and_shards():
    rows = make_loans(600, seed=4).drop(columns="opened")
    rows["y"], rows["grade"] = np.where(rows["y"] > 2, "yes", "no"), rows["grade"].cat.codes
    models = [
        "linear",
        ("trees", LGBMClassifier(n_estimators=30, extra_trees=True, boosting_type="dart")),
        ("histogram", HistGradientBoostingClassifier(max_iter=20)),
    ]
    signs = {"income": 1, "debt": -1, "age": 0}
    stack = StackingClassifier(models, "average", cv=0.3, monotone_constraints=signs)
    stack.set_params(strategies={"trees": "sharded"}).fit(rows, "y")
    assert_monotone(stack.transform, ["income", "debt"], rows[:25])
    assert_monotone(lambda X: stack.predict_proba(X)[:, 1], ["income", "debt"], rows[:25])


def test_array_columns_are_named_by_index_and_a_positive_regression_can_combine():
    X = np.random.default_rng(0).uniform(0, 8, (300, 1))
    combiner = LinearRegression(positive=True)
    stack = StackingRegressor(["linear"], combiner, cv=2, monotone_constraints={0: -1})
    prediction = stack.fit(X, 2 * np.sin(X[:, 0]) - X[:, 0]).predict(np.sort(X, axis=0))
    assert np.diff(prediction).max() <= 1e-9 and np.ptp(prediction) > 4


def test_direction_of_derived_features():
    income, debt, age = map(RawColumn, ("income", "debt", "age"))
    expected = {
        WeightedSum((income, debt), (1.0, -2.0)): 1,
        WeightedSum((income, debt), (1.0, 2.0)): None,
        WeightedSum((age, debt), (1.0, -2.0)): 1,
        QuantileBin(debt, (1.0,)): -1,
        Ratio(income, age): None,  # the denominator can be negative
        Ratio(age, age): 0,
        DatePart("opened", "weekday"): None,
    }
    assert {feature: feature.get_direction(SIGNS) for feature in expected} == expected


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"estimators": ["linear", "network", "smooth"]}, "for 'network', 'smooth'"),
        ({"estimators": [("ridge", Ridge())]}, "for 'ridge'"),
        ({"estimators": [("median", LGBMRegressor(objective="l1"))]}, "for 'median'"),
        ({"estimators": [("lines", LGBMRegressor(linear_tree=True))]}, "for 'lines'"),
        ({"estimators": [("zero", LGBMRegressor(zero_as_missing=True))]}, "for 'zero'"),
        ({"estimators": [("own", LGBMRegressor(mc=[-1, 0, 0, 0, 0, 0]))]}, "for 'own'"),
        ({"estimators": [("h", HistGradientBoostingRegressor("absolute_error"))]}, "for 'h'"),
        ({"final_estimator": Ridge()}, "final_estimator=Ridge"),
        ({"passthrough": True}, "passthrough=True"),
        ({"monotone_constraints": {"incom": 1}}, "not a feature.*'income'"),
        ({"monotone_constraints": {"y": 1}}, "not a feature"),
        ({"monotone_constraints": {"branch": 1}}, "no order"),
        ({"monotone_constraints": {"income": 2}}, "1, -1 or 0"),
        ({"monotone_constraints": {"income": "up"}}, "1, -1 or 0"),
        ({"monotone_constraints": [1, -1]}, "a dict"),
    ],
)
def test_refuses_what_it_cannot_guarantee(parameters, message):
    stack = StackingRegressor(monotone_constraints=SIGNS).set_params(**parameters)
    with pytest.raises(SettingError, match=message):
        stack.fit(make_loans(100, seed=0), "y")


def test_refuses_more_than_two_classes():
    rows = make_loans(100, seed=0).assign(y=np.arange(100) % 3)
    with pytest.raises(SettingError, match="has 3 classes"):
        StackingClassifier(monotone_constraints=SIGNS).fit(rows, "y")
