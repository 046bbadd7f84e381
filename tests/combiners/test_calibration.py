"""The multiclass calibration of the default combiner."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import daskstack
from daskstack.combiners.base import Candidates, OofLabels, OofPartition, OofTable
from daskstack.combiners.cross_fitting import cross_fit_combiner
from daskstack.combiners.linear import LinearCombiner
from daskstack.numerics.losses import LogLoss


def fit_combiner(probabilities, y, weight=None, partition_count=1):
    indices = np.arange(len(y))
    labels = OofLabels(y, weight, indices % 3, indices % 3, indices)
    rows = OofPartition(labels, {"model": probabilities})
    parts = list(map(rows.take, np.array_split(indices, partition_count)))

    def sum_partitions(function):
        first, *others = map(function, parts)
        return sum(others, first)

    candidates = Candidates({"model": "predict_proba"}, LogLoss(probabilities.shape[1]))
    table = OofTable(candidates, len(y), 0.0, {}, sum_partitions, None)
    return cross_fit_combiner(LinearCombiner(), ~np.eye(3, dtype=bool), 3, None, table).combiner


def sample_classes(probabilities, seed):
    draws = np.random.default_rng(seed).random((len(probabilities), 1))
    return (draws > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)


PREDICTED = softmax(2 * np.random.default_rng(0).normal(size=(3_000, 3)), axis=1)
# The model never predicts that 30% of its first class are the second.
CONFUSED = PREDICTED @ np.array([[0.7, 0.3, 0], [0, 1, 0], [0, 0, 1]])


def test_probability_moves_to_the_class_that_the_model_confuses():
    combiner = fit_combiner(PREDICTED, sample_classes(CONFUSED, 1))
    errors = [
        np.abs(c.predict({"model": PREDICTED}, None, len(PREDICTED)) - CONFUSED).mean()
        for c in (combiner, replace(combiner, calibration=None))
    ]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("seed", range(1, 5))
def test_calibrated_model_is_not_changed(seed):
    assert fit_combiner(PREDICTED, sample_classes(PREDICTED, seed)).calibration is None


def test_partitioning_and_weight_scale_have_no_effect():
    y, weight = sample_classes(CONFUSED, 1), np.random.default_rng(2).uniform(1, 2, len(CONFUSED))
    expected = fit_combiner(PREDICTED, y, weight).calibration
    actual = fit_combiner(PREDICTED, y, 1e4 * weight, partition_count=4).calibration
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture(scope="module")
def ordered_classes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9_000, 4))
    y = np.digitize(X.sum(axis=1) + rng.normal(size=len(X)), [-1.5, 0, 1.5])
    models = [(f"m{n}", LGBMClassifier(n_estimators=8, num_leaves=n)) for n in (6, 12)]
    create_stack = partial(daskstack.StackingClassifier, models, cv=3)
    stacks = [
        create_stack(final).fit(X[:4_000], y[:4_000]) for final in (None, LogisticRegression())
    ]
    return *stacks, X[4_000:], y[4_000:]


def test_default_combiner_matches_logistic_regression(ordered_classes):
    stack, reference, X, y = ordered_classes
    assert log_loss(y, stack.predict_proba(X)) < 1.002 * log_loss(y, reference.predict_proba(X))
    assert (stack.weights_ >= 0).all()
    assert stack.final_estimator_.calibration_.loc["probability"].shape == (4, 4)


def test_calibration_is_saved(ordered_classes, tmp_path):
    stack, _, X, _ = ordered_classes
    stack.save(tmp_path)
    np.testing.assert_array_equal(daskstack.load(tmp_path).predict_proba(X), stack.predict_proba(X))


@pytest.mark.parametrize("class_label", [None, 1])
def test_contributions_sum_to_the_calibrated_log_probability(ordered_classes, class_label):
    stack, _, X, _ = ordered_classes
    log_probabilities = np.log(stack.predict_proba(X[:100]))
    expected = log_probabilities.max(axis=1) if class_label is None else log_probabilities[:, 1]
    totals = stack.explain(X[:100], class_label).sum(axis=1)
    np.testing.assert_allclose(totals, expected, rtol=0, atol=1e-9)
