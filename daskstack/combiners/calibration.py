"""A penalized calibration of the linear combiner that moves probability between classes.

One weight per model cannot express that a class is confused with particular others, such as its
neighbors on an ordered scale. This extends Dirichlet calibration by a term that is linear in the
probabilities, and shrinks it towards no change.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag
from scipy.special import log_softmax

from daskstack.combiners.base import (
    FittedCombiner,
    OofPartition,
    OofTable,
    WeightedCombiner,
    to_calibration_features,
)
from daskstack.folds.base import CLUSTER_COUNT
from daskstack.numerics.newton import Quadratic, minimize_bounded

# The cost of the Hessian grows with the fourth power of the class count.
MAX_CLASSES = 12
_MIN_ROWS_PER_PARAMETER = 10
# Per unit of sample weight.
_PENALTIES = np.logspace(-5.5, -1, 10)
# Relative to a probability's coefficient. Log-probabilities vary more, so theirs shrink more.
_LOG_PENALTY, _INTERCEPT_PENALTY = 10.0, 0.1
# The reduction of the cross-fitted loss must exceed both: the first is relative.
_MIN_GAIN, _MIN_STANDARD_ERRORS = 5e-4, 1.5
_TOLERANCE, _FOLD_TOLERANCE = 1e-11, 1e-6
_BATCH_ROWS = 2_048

CrossFitted = tuple[FittedCombiner, dict[int, FittedCombiner]]


def calibrate_classes(
    table: OofTable,
    final: FittedCombiner,
    by_fold: dict[int, FittedCombiner],
    train_masks: dict[int, np.ndarray],
) -> CrossFitted:
    """Return the combiners with a calibration, or unchanged unless it lowers the held-out loss."""
    n_classes = table.candidates.loss.n_classes
    shape = 2 * n_classes + 1, n_classes
    has_enough_rows = table.row_count >= _MIN_ROWS_PER_PARAMETER * np.prod(shape)
    if not (2 < n_classes <= MAX_CLASSES and has_enough_rows and by_fold and final.members):
        return final, by_fold
    if (precision := _select_precision(table, final, train_masks)) is None:
        return final, by_fold

    def fit_calibration(
        combiner: FittedCombiner, mask: np.ndarray | None, start: np.ndarray, tolerance: float
    ) -> WeightedCombiner:
        def evaluate(theta: np.ndarray) -> Quadratic:
            return table.sum_partitions(partial(_evaluate, combiner, precision, theta, mask))

        assert isinstance(combiner, WeightedCombiner)
        lower, is_free = np.full(len(start), -np.inf), np.ones(len(start), bool)
        theta, _ = minimize_bounded(evaluate, start, lower, is_free, tolerance)
        return replace(combiner, calibration=theta.reshape(shape, order="F"))

    calibrated = fit_calibration(final, None, np.zeros_like(precision), _TOLERANCE)
    start = np.asarray(calibrated.calibration).ravel(order="F")
    calibrated_by_fold: dict[int, FittedCombiner] = {
        fold: fit_calibration(combiner, train_masks[fold], start, _FOLD_TOLERANCE)
        for fold, combiner in by_fold.items()
    }
    before, after = table.sum_partitions(partial(_sum_losses, by_fold, calibrated_by_fold))
    gains = (before - after)[before > 0]
    standard_error = gains.std() * np.sqrt(len(gains)) if len(gains) else 0.0
    if gains.sum() > max(_MIN_GAIN * before.sum(), _MIN_STANDARD_ERRORS * standard_error):
        return calibrated, calibrated_by_fold
    return final, by_fold


def _select_precision(
    table: OofTable, combiner: FittedCombiner, train_masks: dict[int, np.ndarray]
) -> np.ndarray | None:
    """Cross-validate the penalty on each meta fold's quadratic model of the loss, in one pass."""
    n_classes, fold_count = table.candidates.loss.n_classes, len(next(iter(train_masks.values())))
    scales = np.repeat([_LOG_PENALTY, 1.0, _INTERCEPT_PENALTY], [n_classes, n_classes, 1])
    scales = np.tile(scales, n_classes)
    weights = table.sum_partitions(partial(_sum_fold_weights, fold_count))
    quadratics = table.sum_partitions(partial(_evaluate_folds, combiner, len(scales), fold_count))
    gains, zero = np.zeros(len(_PENALTIES)), np.zeros(len(scales))
    for fold, mask in train_masks.items():
        train, test = quadratics[mask].sum(), quadratics[fold]
        for index, penalty in enumerate(_PENALTIES * weights[mask].sum()):
            theta = -np.linalg.solve(train.hessian + np.diag(penalty * scales), train.gradient)
            gains[index] += test.value - test.shift_to(zero, theta).value
    is_promising = gains.max() > _MIN_GAIN * quadratics.sum().value
    return _PENALTIES[gains.argmax()] * scales if is_promising else None


def _sum_fold_weights(fold_count: int, rows: OofPartition) -> np.ndarray:
    return np.bincount(rows.labels.cv_fold, rows.weight, fold_count)


def _evaluate_folds(
    combiner: FittedCombiner, size: int, fold_count: int, rows: OofPartition
) -> np.ndarray:
    zero, masks = np.zeros(size), np.eye(fold_count, dtype=bool)
    return np.array([_evaluate(combiner, zero, zero, mask, rows) for mask in masks])


def _evaluate(
    combiner: FittedCombiner,
    precision: np.ndarray,
    theta: np.ndarray,
    mask: np.ndarray | None,
    rows: OofPartition,
) -> Quadratic:
    """Return the penalized log loss. `theta` is the calibration matrix, one class after another."""
    assert isinstance(combiner, WeightedCombiner)
    rows = rows.select_cv_folds(mask)
    precision = precision * float(rows.weight.sum())
    total = Quadratic(precision * theta @ theta / 2, precision * theta, np.diag(precision))
    matrix = theta.reshape(combiner.loss.n_classes, -1).T
    for start in range(0, len(rows), _BATCH_ROWS):
        batch = rows.take(slice(start, start + _BATCH_ROWS))
        score = combiner.compute_scores(batch.meta_features, len(batch))
        total += _compute_terms(score, matrix, batch.labels.y, batch.weight)
    return total


def _compute_terms(
    score: np.ndarray, matrix: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> Quadratic:
    features, indices = to_calibration_features(score), np.arange(len(y))
    log_p = log_softmax(score + features @ matrix, axis=1)
    residuals = np.exp(log_p)
    root = np.sqrt(weight)[:, None] * features
    products = (residuals[:, :, None] * root[:, None, :]).reshape(len(y), -1)
    diagonal_blocks = np.split(products.T @ root, score.shape[1])
    hessian = block_diag(*diagonal_blocks) - products.T @ products
    residuals[indices, y] -= 1
    gradient = (weight[:, None] * residuals).T @ features
    return Quadratic(float(-weight @ log_p[indices, y]), gradient.ravel(), hessian)


def _sum_losses(
    before: dict[int, FittedCombiner], after: dict[int, FittedCombiner], partition: OofPartition
) -> np.ndarray:
    """Return the cross-fitted loss of each cluster, before and after the calibration."""
    sums = np.zeros((2, CLUSTER_COUNT))
    for fold in before:
        rows = partition.take(np.flatnonzero(partition.labels.cv_fold == fold))
        for total, combiner in zip(sums, (before[fold], after[fold]), strict=True):
            assert isinstance(combiner, WeightedCombiner)
            losses = combiner.loss.compute_row_losses(
                rows.labels.y, combiner.predict_partition(rows)
            )
            total += np.bincount(rows.labels.cluster, rows.weight * losses, CLUSTER_COUNT)
    return sums
