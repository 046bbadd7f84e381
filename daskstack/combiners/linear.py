"""The default combiner (an intercept and non-negative weights), and the rows that it needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from daskstack.combiners.base import (
    Candidates,
    Combiner,
    FittedCombiner,
    OofPartition,
    OofTable,
    WeightedCombiner,
)
from daskstack.combiners.selection import sum_losses
from daskstack.folds.base import CLUSTER_COUNT
from daskstack.numerics.losses import NewtonTerms, Quantile, SquaredError
from daskstack.numerics.newton import Quadratic, invert_hessian, minimize_bounded

# The standard deviation of a classifier's normal prior on each weight. Without it, the weights
# diverge on a small separable dataset, and the stack becomes overconfident.
_PRIOR_STD = 2.0
# Keeps the intercept of an absent class finite.
_RIDGE = 1e-8
# A model with a smaller relative loss reduction is redundant.
_MIN_GAIN = 1e-9
# For solutions that are only used to estimate a loss.
_COARSE_TOLERANCE = 1e-7
# An increase in a time fold's loss is significant if it exceeds both of these.
_MIN_RELATIVE_INCREASE, _MIN_STANDARD_ERRORS = 0.05, 4.0
# A smaller dataset runs all folds: they are cheap, and the verdict needs every row.
LARGE_TABLE_ROWS = 100_000
# Stop once the variance of the weights is expected to cost less than this fraction of the loss.
_MAX_EXCESS_LOSS = 6e-4
# With fewer rows in some class, or fewer groups, that estimate is itself unreliable.
_MIN_CLASS_ROWS = _MIN_GROUPS = 200


@dataclass(frozen=True)
class LinearCombiner(Combiner):
    is_intercept_only: bool = False  # the leaderboard's "constant" baseline

    def fit(self, table: OofTable, train_masks: Sequence[np.ndarray]) -> list[FittedCombiner]:
        problem = _WeightProblem(table, {} if self.is_intercept_only else table.candidates.methods)
        return problem.fit_combiners(problem.solve_with_pruning(), train_masks)


class _WeightProblem:
    """The optimization of `theta`: one weight for each of `methods`, then the intercepts."""

    def __init__(self, table: OofTable, methods: dict[str, str]) -> None:
        loss, count = table.candidates.loss, len(methods)
        if isinstance(loss, Quantile):
            identity = np.eye(len(table.candidates.names))
            sums = table.sum_partitions(partial(sum_losses, table.candidates, identity, None))
            loss = loss.to_smoothed(sums[:-1].min() / sums[-1], table.row_count)
        size = count + loss.n_intercepts
        prior_precision = np.full(size, _RIDGE if loss.n_classes else 0.0)
        if loss.n_classes and count:
            # The smallest sample weight counts as one row, so the weights' scale has no effect.
            minima, totals = np.array(table.sum_partitions(_get_weight_min_and_sum)).T
            prior_precision[:count] += minima.min() / totals.sum() / _PRIOR_STD**2
        offset = 0.0 if loss.requires_positive or loss.n_classes else table.target_mean
        self.objective = _Objective(Candidates(methods, loss), offset, prior_precision)
        self.table, self.model_count, self.is_free = table, count, np.ones(size, bool)
        # Newton's method converges from the plain average.
        self.initial, self.lower = np.zeros(size), np.full(size, -np.inf)
        self.initial[:count], self.lower[:count] = 1 / max(1, count), 0
        if loss.requires_positive:
            self.initial[-1] = table.target_mean * (0.01 if count else 1)
            self.lower[-1] = table.target_mean * 1e-6

    def solve_weights(
        self, start: np.ndarray, tolerance: float, mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, Quadratic]:
        def evaluate(theta: np.ndarray) -> Quadratic:
            return self.table.sum_partitions(partial(self.objective.evaluate, theta, mask))

        return minimize_bounded(evaluate, start, self.lower, self.is_free, tolerance)

    def solve_with_pruning(self) -> np.ndarray:
        """Backward elimination: fix at zero, one by one, the weights with too small a gain."""
        names, theta = self.objective.candidates.names, self.initial.copy()
        min_gains = np.maximum(_MIN_GAIN, [self.table.min_gains.get(name, 0) for name in names])
        while True:
            theta, optimum = self.solve_weights(theta, 1e-12)
            used = np.flatnonzero(theta[: self.model_count] > 0)
            if not len(used):
                return theta
            active = np.concatenate([used, np.arange(self.model_count, len(theta))])
            variance = invert_hessian(optimum.hessian[np.ix_(active, active)]).diagonal()
            # The increase in loss if a model is removed and the other weights are refitted.
            gain = theta[used] ** 2 / (2 * variance[: len(used)])
            gain_ratio = gain / min_gains[used]
            # The second term is for a perfect fit, whose loss is only rounding error.
            if gain_ratio.min() > optimum.value + _MIN_GAIN * gain.max():
                return theta
            weakest = used[np.flatnonzero(gain_ratio <= gain_ratio.min() * (1 + 1e-3))[-1]]
            theta[weakest], self.is_free[weakest] = 0.0, False

    def fit_combiners(self, theta: np.ndarray, masks: Sequence[np.ndarray]) -> list[FittedCombiner]:
        """Return the combiner of `theta`, and then one fitted on each mask's meta folds."""
        if masks and isinstance(self.objective.candidates.loss, SquaredError):
            # The objective is exactly quadratic, so one pass over the data serves all masks.
            evaluate = partial(self.objective.evaluate_folds, theta, len(masks[0]))
            by_fold = self.table.sum_partitions(evaluate)
            solutions = [
                minimize_bounded(objective, theta, self.lower, self.is_free, _COARSE_TOLERANCE)
                for objective in (partial(by_fold[mask].sum().shift_to, theta) for mask in masks)
            ]
        else:
            solutions = [self.solve_weights(theta, _COARSE_TOLERANCE, mask) for mask in masks]
        return list(map(self._to_combiner, (theta, *(point for point, _ in solutions))))

    def estimate_excess_loss(self) -> float:
        """Return the relative loss expected from the weights' variance (a sandwich estimate)."""
        theta, optimum = self.solve_weights(self.initial, _COARSE_TOLERANCE)
        gradients = self.table.sum_partitions(partial(self.objective.sum_cluster_gradients, theta))
        gradients = gradients[gradients.any(axis=1)]
        if len(gradients) < 2 or not optimum.value > 0:
            return 0.0
        centered = gradients - gradients.mean(axis=0)
        trace = np.sum(invert_hessian(optimum.hessian) * (centered.T @ centered))
        return float(trace / (2 * optimum.value))

    def _to_combiner(self, theta: np.ndarray) -> FittedCombiner:
        weights, methods = theta[: self.model_count], self.objective.candidates.methods
        intercept = theta[self.model_count :] + self.objective.offset * (1 - weights.sum())
        return WeightedCombiner(methods, self.table.candidates.loss, weights, intercept)


@dataclass(frozen=True)
class _Objective:
    """The per-partition reductions, which are sent to the workers."""

    candidates: Candidates
    offset: float  # subtracted from the target and the predictions, to avoid cancellation
    # Per unit of sample weight, so that the penalty does not depend on the partitioning.
    prior_precision: np.ndarray

    def evaluate(self, theta: np.ndarray, mask: np.ndarray | None, rows: OofPartition) -> Quadratic:
        meta = {name: rows.meta_features[name] for name in self.candidates.names}
        rows = OofPartition(rows.labels, meta).select_cv_folds(mask)
        precision = self.prior_precision * float(rows.weight.sum())
        penalty = Quadratic(precision * theta @ theta / 2, precision * theta, np.diag(precision))
        if not len(rows):
            return penalty
        losses, gradients, hessian = self._compute_terms(theta, rows)
        return Quadratic(float(losses.sum()), gradients.sum(axis=0), hessian) + penalty

    def evaluate_folds(self, theta: np.ndarray, fold_count: int, rows: OofPartition) -> np.ndarray:
        return np.array([self.evaluate(theta, m, rows) for m in np.eye(fold_count, dtype=bool)])

    def sum_cluster_gradients(self, theta: np.ndarray, rows: OofPartition) -> np.ndarray:
        entries = np.ones(len(rows)), (rows.labels.cluster, np.arange(len(rows)))
        indicator = sparse.csc_array(entries, shape=(CLUSTER_COUNT, len(rows)))
        return indicator @ self._compute_terms(theta, rows).gradients

    def _compute_terms(self, theta: np.ndarray, rows: OofPartition) -> NewtonTerms:
        loss, names = self.candidates.loss, self.candidates.names
        scores = np.empty((len(names), len(rows), loss.n_intercepts))
        for i, prediction in enumerate(self.candidates.to_predictions(rows.meta_features, names)):
            scores[i] = loss.apply_link(prediction) - self.offset
        y = rows.labels.y - self.offset if self.offset else rows.labels.y
        return loss.compute_newton_terms(y, rows.weight, scores, theta)


def _get_weight_min_and_sum(rows: OofPartition) -> list[tuple[float, float]]:
    return [(rows.weight.min(where=rows.weight > 0, initial=np.inf), rows.weight.sum())]


def drop_harmful_intercept(
    table: OofTable, final: FittedCombiner, by_fold: dict[int, FittedCombiner]
) -> tuple[FittedCombiner, dict[int, FittedCombiner]]:
    """Normalize the combiners that follow the first time fold with a significant loss increase.

    The intercept and the weight sum learn the models' bias in a few past periods. That corrects
    a steady trend, but adds error under irregular drift.
    """
    sums = table.sum_partitions(partial(_sum_loss_increase, by_fold))
    for fold, (increase, squares, loss) in zip(by_fold, sums, strict=True):
        if increase > max(_MIN_RELATIVE_INCREASE * loss, _MIN_STANDARD_ERRORS * np.sqrt(squares)):
            later = {i: _normalize_weights(by_fold[i]) for i in by_fold if i > fold}
            return _normalize_weights(final), by_fold | later
    return final, by_fold


def _normalize_weights(combiner: FittedCombiner) -> FittedCombiner:
    """Scale the weights to sum to one, and remove the intercept."""
    if not isinstance(combiner, WeightedCombiner) or not combiner.weights.any():
        return combiner
    return replace(combiner, weights=combiner.weights / combiner.weights.sum(), intercept=None)


def _sum_loss_increase(by_fold: dict[int, FittedCombiner], partition: OofPartition) -> np.ndarray:
    """Return per fold: the increase over the normalized loss, its sum of squares, and that loss."""
    sums = np.zeros((len(by_fold), 3))
    for index, (fold, combiner) in enumerate(by_fold.items()):
        assert isinstance(combiner, WeightedCombiner)
        rows = partition.take(np.flatnonzero(partition.labels.cv_fold == fold))
        fitted, normalized = (
            rows.weight * combiner.loss.compute_row_losses(rows.labels.y, c.predict_partition(rows))
            for c in (combiner, _normalize_weights(combiner))
        )
        increase = fitted - normalized
        sums[index] = increase.sum(), increase @ increase, normalized.sum()
    return sums


def estimate_required_rows(table: OofTable) -> int:
    """For `cv="auto"`, extrapolate to the out-of-fold row count that determines the weights."""
    n_classes, methods = table.candidates.loss.n_classes, table.candidates.methods
    counts = table.sum_partitions(partial(_count_rows, n_classes))
    clusters, classes = np.split(counts, [CLUSTER_COUNT])
    problem = _WeightProblem(table, methods)
    theta, _ = problem.solve_weights(problem.initial, _COARSE_TOLERANCE)
    # A weight at its bound of zero has no variance, however noisy its model is.
    used = {name: methods[name] for index, name in enumerate(methods) if theta[index] > 0}
    factor = max(
        _WeightProblem(table, used or methods).estimate_excess_loss() / _MAX_EXCESS_LOSS,
        _MIN_GROUPS / (clusters.sum() ** 2 / (clusters @ clusters)),  # the effective group count
        _MIN_CLASS_ROWS / max(1, classes.min()) if n_classes else 0,
    )
    return math.ceil(table.row_count * min(factor, 1e6))


def _count_rows(n_classes: int, rows: OofPartition) -> np.ndarray:
    """Return the weight of each cluster, followed by the row count of each class."""
    classes = np.bincount(rows.labels.y, minlength=n_classes) if n_classes else np.empty(0)
    return np.concatenate([np.bincount(rows.labels.cluster, rows.weight, CLUSTER_COUNT), classes])
