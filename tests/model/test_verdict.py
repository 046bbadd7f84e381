from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import TimeSeriesSplit
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from daskstack import ColumnFolds, SpatialFolds, StackingClassifier, StackingRegressor, TimeFolds
from daskstack.combiners.base import Candidates, OofLabels, OofPartition, OofTable
from daskstack.combiners.cross_fitting import cross_fit_combiner
from daskstack.combiners.linear import LinearCombiner
from daskstack.data.hashing import hash_to_bucket
from daskstack.folds.base import CLUSTER_COUNT
from daskstack.model.summary import Verdict
from daskstack.numerics.losses import SquaredError


class ColumnRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, index=0):
        self.index = index

    def fit(self, X, y):
        return self

    def predict(self, X):
        return X[:, self.index]


PAIR = [("a", ColumnRegressor(0)), ("b", ColumnRegressor(1))]
_ERRORS = np.array([0.6, 0.9])


def make_predictions(rng, groups, size):
    """A target and two predictions of it, whose errors are correlated within a group."""
    group = np.repeat(np.arange(groups), size)
    shared, individual = rng.normal(size=(groups, 2))[group], rng.normal(size=(len(group), 2))
    y = rng.normal(size=len(group))
    return y[:, None] + _ERRORS * (0.8 * shared + 0.6 * individual), y, group


def compute_true_gain(weights, intercept):
    """The better model's RMSE minus that of this combination, over the whole population."""
    variance = (1 - weights.sum()) ** 2 + np.sum((weights * _ERRORS) ** 2)
    return _ERRORS[0] - np.sqrt(variance + intercept**2)


def estimate_coverage(groups, size, by_group, trials=300):
    """Cross-fit the combiner on simulated predictions, and count the intervals that cover."""
    rng, loss, covered = np.random.default_rng(size), SquaredError(), 0
    candidates = Candidates({"a": "predict", "b": "predict"}, loss)
    for _ in range(trials):
        X, y, group = make_predictions(rng, groups, size)
        cluster = hash_to_bucket(group if by_group else np.arange(len(y)), CLUSTER_COUNT, "cluster")
        labels = OofLabels(y, None, group % 5, group % 5, cluster.astype(int))
        rows = OofPartition(labels, {"a": X[:, :1], "b": X[:, 1:]})

        def apply_to_rows(function, rows=rows):
            return function(rows)

        table = OofTable(candidates, len(y), y.mean(), {}, apply_to_rows, apply_to_rows)
        result = cross_fit_combiner(LinearCombiner(), ~np.eye(5, dtype=bool), 5, None, table)
        verdict = Verdict.from_losses(result.metrics.by_cluster, loss, ["a", "b"], "", by_group)
        verdict = verdict.widen_interval(result.in_sample_loss)
        truth = compute_true_gain(result.combiner.weights, result.combiner.intercept[0])
        covered += verdict.low <= truth <= verdict.high
    return covered / trials


@pytest.mark.parametrize(("groups", "size"), [(800, 1), (100, 15)], ids=["rows", "groups"])
def test_the_interval_covers_the_true_gain_95_times_in_100(groups, size):
    coverage = estimate_coverage(groups, size, by_group=True)
    print(f"coverage {coverage:.3f}")
    assert 0.92 <= coverage <= 0.98


@pytest.mark.parametrize("seed", range(5))
def test_a_stack_that_ties_with_its_only_model_is_not_called_worse(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1_000, 3))
    stack = StackingRegressor([("ridge", Ridge())]).fit(X, X[:, 0] + rng.normal(size=1_000))
    assert stack.verdict_.outcome == "unclear"
    assert "constant" not in str(stack.verdict_)


def test_the_verdict_says_when_nothing_beats_a_constant():
    noise = np.random.default_rng(2).normal(size=(1_000, 5))
    stack = StackingRegressor([("near", KNeighborsRegressor())]).fit(noise[:, 1:], noise[:, 0])
    assert "Neither clearly beats a constant" in str(stack.verdict_)


def test_a_few_separable_rows_do_not_make_the_stack_overconfident():
    def make_rows(count, seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(count, 3))
        return X, X[:, 0] + 0.2 * rng.normal(size=count) > 0

    stack = StackingClassifier(["linear"]).fit(*make_rows(40, seed=1))
    new = stack.evaluate(*make_rows(5_000, seed=99)).verdict
    assert stack.weights_.max() < 5
    assert new.stack_loss < 1.25 * new.best_loss


def test_an_interval_that_ignores_groups_undercovers():
    assert estimate_coverage(100, 15, by_group=False, trials=60) < 0.8


def test_a_fit_and_an_evaluation_give_the_interval_by_group():
    X, y, group = make_predictions(np.random.default_rng(0), 200, 15)
    by_row = StackingRegressor(PAIR).fit(X, y)
    stack = StackingRegressor(PAIR).fit(X, y, groups=group)
    truth = compute_true_gain(stack.weights_.to_numpy(), stack.intercept_)
    X, y, group = make_predictions(np.random.default_rng(1), 200, 15)
    for verdict in (stack.verdict_, stack.evaluate(X, y, groups=group).verdict):
        assert (verdict.best_model, verdict.outcome) == ("a", "better")
        assert verdict.low < truth < verdict.high
        assert verdict.high - verdict.low > 1.8 * (by_row.verdict_.high - by_row.verdict_.low)
        assert "95% interval by group" in str(verdict)
    assert "times as long to score" in str(stack.verdict_)


def test_the_leaderboard_shows_losses_and_error_correlations():
    X, y, _ = make_predictions(np.random.default_rng(0), 500, 1)
    X[:, 1] = (X[:, 0] + 2 * X[:, 1]) / 3
    stack = StackingRegressor(PAIR).fit(X, y)
    leaderboard, errors = stack.leaderboard_, X - y[:, None]
    assert leaderboard.index.tolist() == ["a", "b", "constant", "average", "stack"]
    np.testing.assert_allclose(leaderboard["loss"][:2], np.sqrt(np.mean(errors**2, axis=0)))
    assert sorted(leaderboard["error_correlation"][:2]) == pytest.approx(
        [np.corrcoef(errors.T)[0, 1], 1]
    )
    assert stack.verdict_.gain == pytest.approx(
        leaderboard["loss"][:2].min() - leaderboard["loss"]["stack"]
    )


@pytest.mark.parametrize(
    ("final", "reference"),
    [(None, LinearRegression(positive=True)), (Ridge(), Ridge())],
    ids=["linear", "estimator"],
)
def test_the_stacks_loss_is_cross_fitted(final, reference):
    X, y, _ = make_predictions(np.random.default_rng(0), 60, 1)
    stack = StackingRegressor(PAIR, final).fit(X, y)
    folds, cross_fitted = stack.fold_ids_.compute(), np.empty(len(y))
    for fold in range(5):
        is_validation = folds == fold
        cross_fitted[is_validation] = reference.fit(X[~is_validation], y[~is_validation]).predict(
            X[is_validation]
        )
    expected = np.sqrt(np.mean((y - cross_fitted) ** 2))
    assert stack.leaderboard_.at["stack", "loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("cv", [5, 0.5, TimeSeriesSplit(3)], ids=["folds", "blending", "time"])
@pytest.mark.parametrize("final", [None, "greedy", DecisionTreeRegressor()], ids=str)
def test_on_a_noise_target_the_stack_does_not_beat_a_constant(final, cv):
    rng, gains = np.random.default_rng(0), []
    models = [(f"x{index}", ColumnRegressor(index)) for index in range(15)]
    for _ in range(3):
        X, y = 0.3 * rng.normal(size=(80, 15)), rng.normal(size=80)
        loss = StackingRegressor(models, final, cv=cv).fit(X, y).leaderboard_["loss"]
        gains.append(1 - loss["stack"] / loss["constant"])
    # A mix of these columns is near zero, the true mean, which the constant has to estimate.
    assert np.mean(gains) < (0.03 if final == "greedy" else 0)


def test_on_noise_labels_the_stack_does_not_beat_a_constant():
    rng = np.random.default_rng(0)
    models = [(f"k{k}", KNeighborsClassifier(k)) for k in (1, 5)]
    stack = StackingClassifier([*models, ("tree", DecisionTreeClassifier(random_state=0))])
    loss = stack.fit(rng.normal(size=(400, 4)), rng.integers(0, 3, 400)).leaderboard_["loss"]
    assert loss["stack"] > 0.998 * loss["constant"]


def test_on_group_noise_a_memorizing_model_gets_no_weight():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(150), 6)
    X, y = rng.normal(size=(150, 3))[group], rng.normal(size=150)[group]
    stack = StackingRegressor([("nearest", KNeighborsRegressor(1))])
    assert stack.fit(X, y).weights_["nearest"] > 0.95
    assert stack.fit(X, y, groups=group).weights_["nearest"] < 0.15


@pytest.mark.parametrize(
    ("cv", "groups", "question", "suggests_time_folds"),
    [
        ("auto", None, "new rows", True),
        (0.3, "shop", "new groups", True),
        (TimeFolds("sold"), None, "later times", False),
        (TimeSeriesSplit(2), None, "later times", False),
        (SpatialFolds(["shop"], 2), None, "unseen locations", False),
        (ColumnFolds("shop"), None, "new values of 'shop'", False),
    ],
)
def test_the_verdict_says_which_question_it_answered(cv, groups, question, suggests_time_folds):
    row = np.arange(100)
    frame = pd.DataFrame({"sold": pd.date_range("2024", periods=100), "shop": row % 12, "y": row})
    stack = StackingRegressor([("mean", DummyRegressor())], cv=cv)
    verdict = str(stack.fit(frame, "y", groups=groups).verdict_)
    assert verdict.startswith(f"On {question},")
    assert ("--time sold" in verdict) == suggests_time_folds


def test_a_truncated_member_overrides_the_outcome_and_is_named():
    X, y, _ = make_predictions(np.random.default_rng(0), 500, 1)
    verdict = StackingRegressor(PAIR).fit(X, y).verdict_
    assert (verdict.outcome, verdict.truncated_models) == ("better", ())
    verdict = replace(verdict, truncated_models=("a", "two\nlines"))
    assert verdict.outcome == "truncated"
    assert str(verdict).startswith(r"The time limit truncated a, two\nlines, so")
