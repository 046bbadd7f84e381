"""Regression and classification metrics, from per-partition summaries that merge with `+`."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from daskstack.errors import DataError
from daskstack.numerics.additive import Additive

_KEY_OF_ONE = 2 * int(np.float64(0.5).view(np.int64))
_COARSER_BITS = 4
_TOP_FRACTIONS = {"0.1%": 0.001, "1%": 0.01}
# A histogram bin takes 32 bytes: at most 2 MB for two classes, and 13 MB for up to 800.
_MAX_BINS, _MIN_BINS, _TOTAL_BINS = 65_536, 500, 400_000


class Calibration(NamedTuple):
    """For each bin: the mean predicted probability, the observed rate and the weight."""

    predicted: np.ndarray
    observed: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class ScoreHistogram:
    """The occupied bins, in ascending order of score. Rows in one bin count as tied.

    The bins follow a piecewise-linear logit, taken from the bit pattern of the probability or of
    its distance from one. The finest bins separate any two floats. Their width doubles until at
    most `capacity` are occupied, so a narrow range of scores is resolved as well as a wide one. The
    final width depends only on the set of scores, not on their partitioning.
    """

    keys: np.ndarray  # of the lowest score in each bin; the bin index is `key >> shift`
    sums: np.ndarray  # three rows: weight of positives, weight of negatives, weighted scores
    shift: int
    capacity: int

    @classmethod
    def from_scores(
        cls,
        is_positive: np.ndarray,
        score: np.ndarray,
        weight: np.ndarray,
        capacity: int,
        coarse_below: float = 0.0,
    ) -> Self:
        """Bins below `coarse_below` are wider, which leaves more bins for the top scores."""
        # Adding zero clears the sign bit of -0.0.
        score = np.clip(score.astype(np.float64), 0.0, 1.0) + 0.0
        keys = _to_sort_keys(score)
        if coarse_below:
            pivot = _to_sort_keys(np.array([coarse_below]))
            keys = np.where(keys < pivot, pivot + ((keys - pivot) >> _COARSER_BITS), keys)
        positive = weight * is_positive
        sums = np.stack([positive, weight - positive, weight * score])
        return cls._merge_bins(keys, sums, 0, capacity)

    def __add__(self, other: Self) -> Self:
        keys, sums = np.hstack([self.keys, other.keys]), np.hstack([self.sums, other.sums])
        return self._merge_bins(keys, sums, max(self.shift, other.shift), self.capacity)

    @classmethod
    def _merge_bins(cls, keys: np.ndarray, sums: np.ndarray, shift: int, capacity: int) -> Self:
        if not len(keys):
            return cls(keys, sums, shift, capacity)
        order = np.argsort(keys)
        keys = keys[order]
        # Adjacent keys share a bin once the shift drops the highest bit in which they differ.
        differences = keys[1:] ^ keys[:-1]
        if np.count_nonzero(differences) >= capacity:
            shift = max(shift, int(np.partition(differences, -capacity)[-capacity]).bit_length())
        starts = np.concatenate([[0], np.flatnonzero(differences >> shift) + 1])
        sums = np.add.reduceat(sums.take(order, axis=1), starts, axis=1)
        return cls(keys[starts], sums, shift, capacity)

    def compute_auc(self) -> float:
        positive, negative, _ = self.sums
        negatives_below = np.cumsum(negative) - negative / 2
        return divide_or_nan((positive * negatives_below).sum(), positive.sum() * negative.sum())

    def compute_average_precision(self) -> float:
        true_positives, selected = self._accumulate_descending()
        precision = true_positives[1:] / selected[1:]
        return divide_or_nan((np.diff(true_positives) * precision).sum(), true_positives[-1])

    def compute_precision_recall_at(self, fraction: float) -> tuple[float, float]:
        """Return both for the top `fraction` of the weight. A tie at the cutoff is prorated."""
        true_positives, selected = self._accumulate_descending()
        cutoff = fraction * selected[-1]
        hits = float(np.interp(cutoff, selected, true_positives))
        return divide_or_nan(hits, cutoff), divide_or_nan(hits, true_positives[-1])

    def find_best_threshold(self) -> float:
        """Return the score at which `score >= threshold` has the highest F1."""
        true_positives, selected = self._accumulate_descending()
        if not true_positives[-1]:
            return np.nan
        f1 = 2 * true_positives / (selected + true_positives[-1])
        # The tolerance keeps rounding errors from deciding between equal F1 scores.
        key = int(self.keys[-np.argmax(f1 >= f1.max() * (1 - 1e-12))])
        distance = float(np.int64(min(key, _KEY_OF_ONE - key)).view(np.float64))
        return distance if 2 * key <= _KEY_OF_ONE else 1 - distance

    def compute_calibration(self, bins: int) -> Calibration:
        """Return up to `bins` bins of about equal weight. A tie is never split."""
        positive, negative, scores = self.sums
        weight = positive + negative
        middle = (np.cumsum(weight) - weight / 2) / weight.sum()
        index = np.minimum((middle * bins + 1e-9).astype(np.intp), bins - 1)
        totals = np.array([np.bincount(index, row) for row in (scores, positive, weight)], float)
        predicted, observed, weight = totals[:, totals[2] > 0]
        return Calibration(predicted / weight, observed / weight, weight)

    def compute_curve(self, max_points: int = 200) -> np.ndarray:
        """Return the false positive rate, recall and precision at some descending thresholds."""
        true_positives, selected = (values[1:] for values in self._accumulate_descending())
        false_positives = np.cumsum(self.sums[1, ::-1])
        rates = false_positives / false_positives[-1], true_positives / true_positives[-1]
        # Evenly spaced along the ROC curve, so that a rare class's steep start is resolved.
        distance = rates[0] + rates[1]
        points = np.unique(np.searchsorted(distance, np.linspace(0, distance[-1], max_points)))
        return np.array([*rates, true_positives / selected])[:, points]

    def _accumulate_descending(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of positives, and of all rows, in the highest 0, 1, 2, ... bins."""
        positive, negative = np.cumsum(np.pad(self.sums[:2, ::-1], ((0, 0), (1, 0))), axis=1)
        return positive, positive + negative


def _to_sort_keys(score: np.ndarray) -> np.ndarray:
    return np.where(score <= 0.5, score.view(np.int64), _KEY_OF_ONE - (1 - score).view(np.int64))


def divide_or_nan(numerator: float, denominator: float) -> float:
    return float(numerator) / float(denominator) if denominator else np.nan


@dataclass(frozen=True)
class RegressionMetrics(Additive):
    """Weighted sums. The target's mean is `anchor + offset`, split to avoid cancellation."""

    row_count: int = 0
    weight: float = 0.0
    anchor: float = 0.0
    offset: float = 0.0
    squared_deviation: float = 0.0
    squared_error: float = 0.0
    absolute_error: float = 0.0
    actual_total: float = 0.0
    predicted_total: float = 0.0

    @classmethod
    def from_predictions(
        cls, y: ArrayLike, prediction: ArrayLike, weight: ArrayLike | None = None
    ) -> Self:
        actual = np.asarray(y, dtype=np.float64).ravel()
        predicted = np.asarray(prediction, dtype=np.float64).reshape(len(actual))
        weights = _to_weights(weight, len(actual))
        if not (total := float(weights.sum())):
            return cls(row_count=len(actual))
        anchor = float(actual[weights.argmax()])
        centered, error = actual - anchor, actual - predicted
        offset = float((weights * centered).sum()) / total
        terms = (centered - offset) ** 2, error**2, np.abs(error), actual, predicted
        return cls(len(actual), total, anchor, offset, *(float((weights * x).sum()) for x in terms))

    def __add__(self, other: Self) -> Self:
        """The mean and squared deviation merge by the pairwise update; the other fields add."""
        total = super().__add__(other)
        larger, smaller = (self, other) if self.weight >= other.weight else (other, self)
        fraction = smaller.weight / total.weight if total.weight else 0.0
        delta = (smaller.anchor - larger.anchor) + (smaller.offset - larger.offset)
        deviation = total.squared_deviation + fraction * larger.weight * delta * delta
        offset = larger.offset + fraction * delta
        return replace(total, anchor=larger.anchor, offset=offset, squared_deviation=deviation)

    def compute_metrics(self) -> dict[str, float]:
        return {
            "rmse": divide_or_nan(self.squared_error, self.weight) ** 0.5,
            "mae": divide_or_nan(self.absolute_error, self.weight),
            "r2": self._compute_r2(),
            "actual_total": self.actual_total,
            "predicted_total": self.predicted_total,
            "rows": self.row_count,
        }

    def _compute_r2(self) -> float:
        if self.row_count < 2 or not self.weight or np.isnan(self.squared_error):
            return np.nan
        if not self.squared_deviation:  # scikit-learn's convention for a constant target
            return 0.0 if self.squared_error else 1.0
        return 1 - self.squared_error / self.squared_deviation


@dataclass(frozen=True, eq=False)
class ClassificationMetrics(Additive):
    """Weighted sums and histograms. Of two classes, the second is the positive one."""

    row_count: int
    total_log_loss: float
    total_brier_score: float
    confusion: np.ndarray  # weight by actual class (rows) and predicted class (columns)
    rankings: dict[int, ScoreHistogram]  # one-vs-rest by class code; if binary, only class 1
    confidence: ScoreHistogram | None  # multiclass: the top probability against its correctness

    @classmethod
    def from_predictions(
        cls,
        y_codes: ArrayLike,
        probabilities: ArrayLike,
        weight: ArrayLike | None = None,
        threshold: float | None = None,
    ) -> Self:
        codes, scores = np.asarray(y_codes, dtype=np.intp), np.asarray(probabilities)
        row_count, n_classes = scores.shape
        if row_count and not 0 <= codes.min() <= codes.max() < n_classes:
            raise DataError(f"The target has a class that is not among the model's {n_classes}.")
        if not np.isfinite(scores).all():
            raise DataError("Some predicted probabilities are NaN or infinite.")
        weights = _to_weights(weight, row_count)
        if not weights.all():
            codes, scores, weights = (values[weights != 0] for values in (codes, scores, weights))

        # scikit-learn clips at the precision of the probabilities' dtype.
        eps = float(np.finfo(scores.dtype if scores.dtype.kind == "f" else np.float64).eps)
        likelihood = np.clip(scores[np.arange(len(codes)), codes].astype(float), eps, 1 - eps)
        log_loss = -float((weights * np.log(likelihood)).sum())
        # For two classes, the score counts only the positive one, as in scikit-learn.
        squares = np.einsum("rk,rk->r", scores, scores, dtype=float)
        squared_errors = np.maximum(0, squares - 2 * scores[np.arange(len(codes)), codes] + 1)
        brier_score = float(weights @ squared_errors) / (2 if n_classes == 2 else 1)
        predicted = decide_classes(scores, threshold)
        confusion = np.bincount(codes * n_classes + predicted, weights, n_classes**2).astype(float)

        bins = min(max(_TOTAL_BINS // n_classes, _MIN_BINS), _MAX_BINS)
        confidence, coarse_below = None, 0.0
        if n_classes != 2:
            # Most scores of a class are below this, where they barely affect average precision.
            coarse_below, is_correct = 1 / n_classes, predicted == codes
            confidence = ScoreHistogram.from_scores(is_correct, scores.max(axis=1), weights, bins)
        rankings = {
            k: ScoreHistogram.from_scores(codes == k, scores[:, k], weights, bins, coarse_below)
            for k in ([1] if n_classes == 2 else range(n_classes))
        }
        confusion = confusion.reshape(n_classes, -1)
        return cls(row_count, log_loss, brier_score, confusion, rankings, confidence)

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics by name, with NaN for those that are undefined on these rows."""
        correct, actual = self.confusion.diagonal(), self.confusion.sum(axis=1)
        recalls, rankings = correct[actual > 0] / actual[actual > 0], self.rankings.values()
        predicted, observed, weight = self.compute_calibration()
        return {
            "log_loss": divide_or_nan(self.total_log_loss, actual.sum()),
            "auc": float(np.mean([ranking.compute_auc() for ranking in rankings])),
            "average_precision": float(np.mean([r.compute_average_precision() for r in rankings])),
            "brier_score": divide_or_nan(self.total_brier_score, actual.sum()),
            "calibration_error": divide_or_nan(weight @ np.abs(predicted - observed), weight.sum()),
            **(self._compute_binary_metrics() if len(actual) == 2 else {}),
            # Listed late, because a model that never predicts a rare class has a high accuracy.
            "accuracy": divide_or_nan(correct.sum(), actual.sum()),
            "balanced_accuracy": float(recalls.mean()) if len(recalls) > 1 else np.nan,
            "rows": self.row_count,
        }

    def compute_calibration(self, bins: int = 10) -> Calibration:
        """Compare predicted with observed rates, of the positive class or of the top class."""
        return (self.confidence or self.rankings[1]).compute_calibration(bins)

    def find_best_threshold(self) -> float:
        """Return the threshold with the highest F1, or NaN if there is no positive row."""
        _require_binary(len(self.confusion))
        return self.rankings[1].find_best_threshold()

    def compute_curves(self, max_classes: int = 8) -> dict[int, np.ndarray]:
        """Return the one-vs-rest curves of the largest classes, by class code."""
        actual = self.confusion.sum(axis=1)
        codes = [code for code in self.rankings if 0 < actual[code] < actual.sum()]
        largest = sorted(codes, key=lambda code: -actual[code])[:max_classes]
        return {code: self.rankings[code].compute_curve() for code in sorted(largest)}

    def _compute_binary_metrics(self) -> dict[str, float]:
        ranking, true_positives = self.rankings[1], self.confusion[1, 1]
        actual, predicted = self.confusion[1].sum(), self.confusion[:, 1].sum()
        metrics: dict[str, float] = {}
        for label, fraction in _TOP_FRACTIONS.items():
            precision, recall = ranking.compute_precision_recall_at(fraction)
            metrics |= {f"precision_top_{label}": precision, f"recall_top_{label}": recall}
        return metrics | {
            "precision": divide_or_nan(true_positives, predicted),
            "recall": divide_or_nan(true_positives, actual),
            "f1": divide_or_nan(2 * true_positives, actual + predicted),
            "selection_rate": divide_or_nan(predicted, self.confusion.sum()),
            "false_positive_rate": divide_or_nan(self.confusion[0, 1], self.confusion[0].sum()),
            "actual_total": float(actual),
            "predicted_total": float(ranking.sums[2].sum()),
        }


def decide_classes(probabilities: np.ndarray, threshold: float | None) -> np.ndarray:
    """Return the argmax, or with `threshold` class 1 where `p >= threshold`."""
    if threshold is None:
        return probabilities.argmax(axis=1)
    _require_binary(probabilities.shape[1])
    return (probabilities[:, 1] >= np.float64(threshold)).astype(np.intp)


def _to_weights(weight: ArrayLike | None, row_count: int) -> np.ndarray:
    return np.ones(row_count) if weight is None else np.asarray(weight, float).reshape(row_count)


def _require_binary(n_classes: int) -> None:
    if n_classes != 2:
        raise DataError(f"threshold needs two classes, but the target has {n_classes}. Omit it.")
