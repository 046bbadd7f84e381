"""A threshold that is set after the fit, and the metrics of decisions by segment."""

import copy

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

import daskstack
from daskstack.errors import DaskStackError, SettingError
from daskstack.numerics.metrics import ClassificationMetrics
from daskstack.numerics.ratios import RatioSums

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": rng.normal(size=2_000), "sex": rng.integers(2, size=2_000)})
ROWS["y"] = rng.random(2_000) < expit(2 * ROWS["x"] + ROWS["sex"] - 2)


@pytest.fixture(scope="module")
def fitted():
    return daskstack.StackingClassifier([("logistic", LogisticRegression())], cv=2).fit(ROWS, "y")


def test_threshold_changes_eager_lazy_and_saved_decisions(fitted, tmp_path):
    stack, frame = copy.copy(fitted), dd.from_pandas(ROWS, npartitions=2)
    probability, before = stack.predict_proba(ROWS)[:, 1], stack.predict(frame).compute()
    stack.threshold_ = 0.2
    stack.save(tmp_path / "model")
    for decisions in (
        stack.predict(ROWS),
        stack.predict(frame).compute(),
        daskstack.load(tmp_path / "model", allow_pickle=True).predict(ROWS),
    ):
        np.testing.assert_array_equal(decisions, probability >= 0.2)
    stack.report(tmp_path / "report.html")
    assert "These figures use the fit's, 0.500" in (tmp_path / "report.html").read_text()
    stack.threshold_ = None
    np.testing.assert_array_equal(stack.predict(frame).compute(), before)


def test_scores_are_reused_only_with_the_same_threshold(fitted, tmp_path):
    ROWS.to_parquet(data := tmp_path / "rows.parquet")
    first, second, out = copy.copy(fitted), copy.copy(fitted), tmp_path / "scores"
    first.threshold_, second.threshold_ = 0.2, 0.3
    first.predict_to_parquet(data, out)
    with pytest.raises(DaskStackError, match="overwrite"):
        second.predict_to_parquet(data, out)
    second.threshold_ = 0.2
    assert second.predict_to_parquet(data, out)["parts_scored"] == 0


@pytest.mark.parametrize("threshold", [-0.1, 20, np.nan, "f1", True])
def test_invalid_threshold_is_refused(fitted, threshold):
    with pytest.raises(SettingError, match="threshold_ must be"):
        fitted.threshold_ = threshold


def test_segments_agree_with_scikit_learn_and_scipy(fitted):
    stack, rows = copy.copy(fitted), ROWS.assign(region=np.arange(2_000) % 2)
    stack.threshold_ = 0.3
    result = stack.evaluate(dd.from_pandas(rows, npartitions=3), by=["sex", "region"])
    assert len(result.segments) == 4
    for (sex, region), segment in rows.groupby(["sex", "region"]):
        y, p, key = segment["y"], stack.predict_proba(segment)[:, 1], (str(sex), str(region))
        observed, predicted = calibration_curve(y, p, n_bins=10, strategy="quantile")
        actual, bounds = result.segments.loc[key], result.confidence_intervals.loc[key]
        assert actual["brier_score"] == pytest.approx(metrics.brier_score_loss(y, p))
        assert actual["calibration_error"] == pytest.approx(
            abs(observed - predicted).mean(), abs=0.005
        )
        for name, values in {
            "selection_rate": p >= 0.3,
            "false_positive_rate": p[~y] >= 0.3,
        }.items():
            expected = binomtest(values.sum(), len(values)).proportion_ci(method="wilson")
            assert actual[name] == pytest.approx(values.mean())
            np.testing.assert_allclose(bounds[[f"{name}_low", f"{name}_high"]], expected, atol=5e-4)
        assert bounds["log_loss_low"] < actual["log_loss"] < bounds["log_loss_high"]


def test_confidence_interval_counts_a_group_once():
    values, group = np.repeat(np.arange(50) % 2, 40), np.repeat(np.arange(50), 40)
    grouped = RatioSums.from_values(values, np.ones(2_000), group)
    distinct = RatioSums.from_values(values[::40], np.ones(50), None)
    assert grouped.compute_rate_interval() == pytest.approx(distinct.compute_rate_interval())
    assert grouped.compute_mean_interval() == pytest.approx(distinct.compute_mean_interval())
    assert RatioSums.from_values(np.zeros(50), np.ones(50), None).compute_rate_interval()[1] > 0.05


def test_multiclass_brier_score_and_curves_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    y, weight = rng.integers(3, size=900), rng.random(900)
    p = softmax(rng.normal(size=(900, 3)) + np.eye(3)[y], axis=1)
    summary = ClassificationMetrics.from_predictions(y, p, weight)
    expected = metrics.brier_score_loss(y, p, sample_weight=weight)
    assert summary.compute_metrics()["brier_score"] == pytest.approx(expected)
    false_positive_rate, recall, precision = summary.compute_curves()[2]
    arguments = {"y_true": y == 2, "y_score": p[:, 2], "sample_weight": weight}
    area = metrics.auc(false_positive_rate, recall)
    assert area == pytest.approx(metrics.roc_auc_score(**arguments), abs=0.005)
    area = np.diff(recall, prepend=0) @ precision
    assert area == pytest.approx(metrics.average_precision_score(**arguments), abs=0.01)
