"""Fitting the combiner, and scoring it on rows that it did not train on."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskstack.combiners.base import Candidates, Combiner, FittedCombiner, OofPartition, OofTable
from daskstack.combiners.calibration import calibrate_classes
from daskstack.combiners.linear import LinearCombiner, drop_harmful_intercept
from daskstack.combiners.selection import FixedCombiner
from daskstack.folds.base import CLUSTER_COUNT
from daskstack.numerics.additive import Additive, ClusterSums
from daskstack.numerics.losses import Loss
from daskstack.numerics.metrics import ClassificationMetrics, RegressionMetrics
from daskstack.numerics.moments import Moments

_DENSITY_BINS = 48


@dataclass(frozen=True)
class OofMetrics(Additive):
    """Summaries of the out-of-fold predictions of each model, the baselines and the stack."""

    by_cluster: ClusterSums
    by_fold: ClusterSums
    errors: Moments  # of the models' residuals
    stack: RegressionMetrics | ClassificationMetrics
    density: np.ndarray  # regression: weight by actual and predicted bin


@dataclass(frozen=True)
class CrossFittedCombiner:
    """Predicts each meta fold with a combiner that did not train on it."""

    default: FittedCombiner  # for the meta folds that are not in `by_fold`
    by_fold: dict[int, FittedCombiner]

    @property
    def members(self) -> set[str]:
        return {name for each in (self.default, *self.by_fold.values()) for name in each.members}

    def predict_partition(self, rows: OofPartition, output_count: int = 1) -> np.ndarray:
        if not self.by_fold:
            return self.default.predict_partition(rows)
        prediction = np.empty((len(rows), output_count))
        for fold in np.unique(rows.labels.cv_fold):
            indices = np.flatnonzero(rows.labels.cv_fold == fold)
            combiner = self.by_fold.get(fold, self.default)
            prediction[indices] = combiner.predict_partition(rows.take(indices))
        return prediction


@dataclass(frozen=True)
class CrossFitResult:
    combiner: FittedCombiner
    cross_fitted: CrossFittedCombiner
    metrics: OofMetrics
    density_edges: np.ndarray
    threshold: float | None
    is_intercept_dropped: bool
    in_sample_loss: float | None  # of the linear combiner, on its training rows


def cross_fit_combiner(
    combiner: Combiner,
    train_masks: np.ndarray,
    n_folds: int,
    threshold: float | str | None,
    table: OofTable,
) -> CrossFitResult:
    """`train_masks[i]` selects the meta folds that train the combiner which predicts fold `i`."""
    loss, is_linear = table.candidates.loss, isinstance(combiner, LinearCombiner)
    size = len(train_masks)
    weights = table.sum_partitions(lambda rows: np.bincount(rows.labels.cv_fold, rows.weight, size))
    masks = {i: mask for i, mask in enumerate(train_masks) if weights[i] and weights[mask].any()}

    def fit_folds(combiner: Combiner) -> tuple[FittedCombiner, dict[int, FittedCombiner]]:
        final, *by_fold = combiner.fit(table, list(masks.values()))
        return final, dict(zip(masks, by_fold, strict=True))

    fitted, by_fold = fit_folds(combiner)
    final, is_time_ordered = fitted, not np.triu(train_masks).any()
    if is_time_ordered and is_linear and loss.predicts_mean:
        final, by_fold = drop_harmful_intercept(table, fitted, by_fold)
    is_intercept_dropped = final is not fitted
    if is_linear:
        final, by_fold = calibrate_classes(table, final, by_fold, masks)
    average = FixedCombiner().fit(table, ())[0]
    combiners = {
        "constant": CrossFittedCombiner(*fit_folds(LinearCombiner(is_intercept_only=True))),
        "average": CrossFittedCombiner(average, {}),
        # The first time fold has no earlier rows to train on, so it gets the average.
        "stack": CrossFittedCombiner(average if masks else final, by_fold),
    }
    edges = np.empty(0) if loss.n_classes else _compute_density_edges(table)
    scorer = _OofScorer(table.candidates, combiners, n_folds, edges)
    if isinstance(threshold, str):
        threshold = float(table.sum_partitions(scorer).stack.find_best_threshold())
    metrics = table.sum_partitions(replace(scorer, threshold=threshold))
    in_sample = None
    if is_linear and not is_time_ordered:
        total_loss = table.sum_partitions(partial(_sum_loss, loss, final))
        in_sample = float(loss.to_metric(total_loss / weights.sum()))
    return CrossFitResult(
        final, combiners["stack"], metrics, edges, threshold, is_intercept_dropped, in_sample
    )


@dataclass(frozen=True)
class _OofScorer:
    candidates: Candidates
    combiners: dict[str, CrossFittedCombiner]  # by leaderboard row
    n_folds: int
    edges: np.ndarray
    threshold: float | None = None

    def __call__(self, rows: OofPartition) -> OofMetrics:
        loss, names = self.candidates.loss, self.candidates.names
        y, weight = rows.labels.y, rows.weight
        outputs = self.candidates.to_predictions(rows.meta_features, names)
        predictions = dict(zip(names, outputs, strict=True))
        for name, combiner in self.combiners.items():
            predictions[name] = combiner.predict_partition(rows, max(1, loss.n_classes))
        losses = {name: loss.compute_row_losses(y, p) for name, p in predictions.items()}
        stack, density = predictions["stack"], np.empty(0)
        metrics: RegressionMetrics | ClassificationMetrics
        if loss.n_classes:
            metrics = ClassificationMetrics.from_predictions(y, stack, weight, self.threshold)
        else:
            metrics = RegressionMetrics.from_predictions(y, stack, weight)
            density = np.histogram2d(y, stack[:, 0], [self.edges] * 2, weights=weight)[0]
        # The multiclass residual is one minus the probability of the true class.
        residuals = [
            1 - p[np.arange(len(y)), y] if loss.n_classes > 2 else y - p[:, -1] for p in outputs
        ]
        by_cluster = ClusterSums.from_losses(losses, weight, rows.labels.cluster, CLUSTER_COUNT)
        by_fold = ClusterSums.from_losses(losses, weight, rows.labels.fold, self.n_folds)
        errors = Moments.from_matrix(np.column_stack(residuals), weight)
        return OofMetrics(by_cluster, by_fold, errors, metrics, density)


def _sum_loss(loss: Loss, combiner: FittedCombiner, rows: OofPartition) -> float:
    return rows.weight @ loss.compute_row_losses(rows.labels.y, combiner.predict_partition(rows))


def _compute_density_edges(table: OofTable) -> np.ndarray:
    ranges = np.array(table.sum_partitions(_compute_target_quantiles))
    low, high = ranges[:, 0].min(), ranges[:, 1].max()
    return np.linspace(low, high if high > low else low + max(1.0, abs(low)), _DENSITY_BINS + 1)


def _compute_target_quantiles(rows: OofPartition) -> list[np.ndarray]:
    return [np.quantile(rows.labels.y, [0.001, 0.999])] if len(rows) else []
