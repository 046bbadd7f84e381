import pickle
from functools import reduce
from operator import add

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from daskstack.errors import DataError
from daskstack.numerics.metrics import ClassificationMetrics, RegressionMetrics

pytestmark = pytest.mark.filterwarnings("error")

SCORES = {
    "ordinary": expit,
    "tiny": lambda z: 1e-12 * np.exp(z),
    "near one": lambda z: 1 - 1e-12 * np.exp(-z),
    "narrow": lambda z: 0.3 + 1e-9 * z,
    "tied": lambda z: expit(z).round(1),
    "constant": lambda z: np.full_like(z, 0.5),
    "overconfident": lambda z: expit(40 * z),
    "single precision": lambda z: expit(8 * z).astype(np.float32),
}


def summarize_partitions(metrics_class, split_indices, *columns, **options):
    bounds = zip([0, *split_indices], [*split_indices, None], strict=True)
    parts = [[c if c is None else c[start:stop] for c in columns] for start, stop in bounds]
    return reduce(add, [metrics_class.from_predictions(*part, **options) for part in parts])


def to_probabilities(p):
    return np.column_stack([1 - p, p])


def make_binary_data(row_count, offset=-2.0):
    rng = np.random.default_rng(0)
    z = rng.normal(size=row_count)
    return (rng.random(row_count) < expit(2 * z + offset)).astype(int), z


def make_weights(row_count):
    rng = np.random.default_rng(1)
    return rng.exponential(size=row_count) * (rng.random(row_count) > 0.1)


def assert_metrics(summary, expected, tolerance):
    actual = summary.compute_metrics()
    assert {name: actual[name] for name in expected} == pytest.approx(expected, **tolerance)


@pytest.mark.parametrize("weight", [None, make_weights(1000)])
@pytest.mark.parametrize("offset", [0.0, 1e12])
def test_regression_agrees_with_scikit_learn(weight, offset):
    rng = np.random.default_rng(0)
    y = offset + np.sort(rng.normal(size=1000))
    p = y + rng.normal(size=1000) / 2
    w = np.ones(1000) if weight is None else weight
    expected = {
        "rmse": metrics.root_mean_squared_error(y, p, sample_weight=weight),
        "mae": metrics.mean_absolute_error(y, p, sample_weight=weight),
        "r2": metrics.r2_score(y - offset, p - offset, sample_weight=weight),
        "actual_total": w @ y,
        "predicted_total": w @ p,
        "rows": 1000,
    }
    for split_indices in ([], [0, 0, 1, 400, 1000], range(1, 1000, 7)):
        assert_metrics(
            summarize_partitions(RegressionMetrics, split_indices, y, p, weight),
            expected,
            {"rel": 1e-10},
        )


def test_regression_without_rows_or_variance():
    empty = (RegressionMetrics() + RegressionMetrics.from_predictions([], [])).compute_metrics()
    assert np.isnan([empty["rmse"], empty["mae"], empty["r2"]]).all()
    y = np.full(9, 0.1)
    assert summarize_partitions(RegressionMetrics, [2], y, y).compute_metrics()["r2"] == 1
    assert summarize_partitions(RegressionMetrics, [2], y, y + 1).compute_metrics()["r2"] == 0


@pytest.mark.parametrize("shape", SCORES)
@pytest.mark.parametrize(("offset", "weight"), [(-2, None), (-7, make_weights(100_000))])
def test_ranking_agrees_with_scikit_learn_under_any_partitioning(shape, offset, weight):
    y, z = make_binary_data(100_000, offset)
    p = SCORES[shape](z)
    unpartitioned = ClassificationMetrics.from_predictions(y, to_probabilities(p), weight)
    expected = {
        "auc": metrics.roc_auc_score(y, p, sample_weight=weight),
        "average_precision": metrics.average_precision_score(y, p, sample_weight=weight),
    }
    assert_metrics(unpartitioned, expected, {"abs": 1e-4})
    parts = summarize_partitions(
        ClassificationMetrics, [0, 3, 10_000, 95_000], y, to_probabilities(p), weight
    )
    assert parts.compute_metrics() == pytest.approx(
        unpartitioned.compute_metrics(), rel=1e-9, nan_ok=True
    )
    assert parts.find_best_threshold() == unpartitioned.find_best_threshold()
    np.testing.assert_allclose(
        parts.compute_calibration(), unpartitioned.compute_calibration(), rtol=1e-9
    )


@pytest.mark.parametrize("threshold", [None, 0.2])
@pytest.mark.parametrize("weight", [None, make_weights(2000)])
def test_decisions_agree_with_scikit_learn(threshold, weight):
    y, z = make_binary_data(2000)
    p = expit(2 * z - 2).round(2)
    predicted = p > 0.5 if threshold is None else p >= threshold
    w = np.ones(2000) if weight is None else weight
    names = ["accuracy", "balanced_accuracy", "precision", "recall", "f1"]
    expected = {n: getattr(metrics, f"{n}_score")(y, predicted, sample_weight=w) for n in names}
    expected |= {"actual_total": w @ y, "predicted_total": w @ p, "rows": 2000}
    expected["log_loss"] = metrics.log_loss(y, to_probabilities(p), sample_weight=w)
    summary = summarize_partitions(
        ClassificationMetrics, [5, 900], y, to_probabilities(p), weight, threshold=threshold
    )
    assert_metrics(summary, expected, {"rel": 1e-10})
    confusion = metrics.confusion_matrix(y, predicted, sample_weight=w)
    np.testing.assert_allclose(summary.confusion, confusion)


def test_the_top_of_the_ranking_and_the_best_threshold():
    y, z = make_binary_data(20_000, -5)
    p = expit(2 * z - 5)
    summary, ranked = (
        ClassificationMetrics.from_predictions(y, to_probabilities(p)),
        y[np.argsort(-p)],
    )
    for label, top in [("0.1%", ranked[:20]), ("1%", ranked[:200])]:
        expected = {
            f"precision_top_{label}": top.mean(),
            f"recall_top_{label}": top.sum() / y.sum(),
        }
        assert_metrics(summary, expected, {"rel": 1e-10})
    precision, recall, thresholds = metrics.precision_recall_curve(y, p)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    assert summary.find_best_threshold() == thresholds[f1.argmax()]
    tied = ClassificationMetrics.from_predictions(y, np.full((len(y), 2), 0.5))
    assert_metrics(tied, {"precision_top_1%": y.mean(), "recall_top_1%": 0.01}, {"rel": 1e-10})
    assert (
        ClassificationMetrics.from_predictions(
            [0, 1], to_probabilities(np.array([0.8, 0.9]))
        ).find_best_threshold()
        == 0.9
    )


def test_calibration_bins_have_equal_weight():
    y, z = make_binary_data(1000)
    order = np.argsort(z)
    predicted, observed, weight = ClassificationMetrics.from_predictions(
        y, to_probabilities(expit(z))
    ).compute_calibration(5)
    np.testing.assert_allclose(weight, 200)
    np.testing.assert_allclose(predicted, expit(z)[order].reshape(5, -1).mean(axis=1))
    np.testing.assert_allclose(observed, y[order].reshape(5, -1).mean(axis=1))


@pytest.mark.parametrize("n_classes", [3, 120])
def test_many_classes_agree_with_scikit_learn_in_bounded_space(n_classes):
    rng = np.random.default_rng(0)
    z, w = 2 * rng.normal(size=(10_000, n_classes)), make_weights(10_000)
    y, p = (z + rng.gumbel(size=z.shape)).argmax(axis=1), softmax(z, axis=1)
    summary = summarize_partitions(ClassificationMetrics, [0, 50, 4000], y, p, w)
    expected = {
        "log_loss": metrics.log_loss(y, p, sample_weight=w),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, p.argmax(1), sample_weight=w),
        "auc": metrics.roc_auc_score(y, p, sample_weight=w, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(y, p, sample_weight=w),
    }
    assert_metrics(summary, expected, {"abs": 1e-4})
    assert len(pickle.dumps(summary)) < 14e6
    predicted, observed, _ = summary.compute_calibration()
    np.testing.assert_allclose(predicted, observed, atol=0.08)
    with pytest.raises(DataError, match="two classes"):
        summary.find_best_threshold()


def test_undefined_metrics_are_nan():
    negatives = ClassificationMetrics.from_predictions([0, 0], [[1.0, -0.0], [0.9, 0.1]])
    undefined = {name for name, value in negatives.compute_metrics().items() if np.isnan(value)}
    assert {"auc", "average_precision", "precision", "recall", "balanced_accuracy"} <= undefined
    assert np.isnan(negatives.find_best_threshold())
    assert np.isnan(
        ClassificationMetrics.from_predictions([0, 1], np.eye(3)[:2]).compute_metrics()["auc"]
    )
    for n_classes in (2, 3):
        empty = ClassificationMetrics.from_predictions([], np.empty((0, n_classes)))
        assert all(
            np.isnan(value) or value == 0 for value in (empty + empty).compute_metrics().values()
        )
        assert len(empty.compute_calibration().weight) == 0


@pytest.mark.parametrize(("code", "p"), [(-1, 0.5), (2, 0.5), (1, np.nan)])
def test_unknown_classes_and_missing_probabilities_are_refused(code, p):
    with pytest.raises(DataError):
        ClassificationMetrics.from_predictions([code], [[p, p]])
