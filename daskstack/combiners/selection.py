"""Combiners that average the models' predictions: fixed weights, average, best and greedy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from daskstack.combiners.base import (
    Candidates,
    Combiner,
    FittedCombiner,
    OofPartition,
    OofTable,
    WeightedCombiner,
)
from daskstack.errors import SettingError


@dataclass(frozen=True)
class FixedCombiner(Combiner):
    """The user's weights, or equal ones. For classification they are normalized to sum to one."""

    weights: Mapping[str, float] | None = None

    def fit(self, table: OofTable, train_masks: Sequence[np.ndarray]) -> list[FittedCombiner]:
        methods, loss = table.candidates.methods, table.candidates.loss
        requested = self.weights or dict.fromkeys(methods, 1 / len(methods))
        weights = np.array([float(requested.get(name, 0)) for name in methods])
        if not weights.any():
            raise SettingError(f"Every model with a weight in final_estimator={requested} failed.")
        # Redistribute the weight of a failed model, so that the predictions keep their scale.
        if any(weight and name not in methods for name, weight in requested.items()):
            weights *= sum(requested.values()) / weights.sum()
        return [WeightedCombiner(methods, loss, weights)] * (1 + len(train_masks))


@dataclass(frozen=True)
class GreedyCombiner(Combiner):
    """Forward selection with replacement (Caruana et al. 2004). One step picks the best model."""

    steps: int = 25

    def fit(self, table: OofTable, train_masks: Sequence[np.ndarray]) -> list[FittedCombiner]:
        return [self._select_models(table, mask) for mask in (None, *train_masks)]

    def _select_models(self, table: OofTable, mask: np.ndarray | None) -> FittedCombiner:
        candidates, counts = table.candidates, np.zeros(len(table.candidates.names))
        best_weights, best_loss = counts, np.inf
        for step in range(1, self.steps + 1):
            mixtures = (counts + np.eye(len(counts))) / step
            losses = table.sum_partitions(partial(sum_losses, candidates, mixtures, mask))
            index = int(losses[:-1].argmin())
            counts = np.round(mixtures[index] * step)
            if losses[index] < best_loss * (1 - 1e-12):
                best_weights, best_loss = mixtures[index], losses[index]
        return WeightedCombiner(candidates.methods, candidates.loss, best_weights)


def sum_losses(
    candidates: Candidates, mixtures: np.ndarray, mask: np.ndarray | None, rows: OofPartition
) -> np.ndarray:
    """Return the weighted loss of each mixture of the models, followed by the total weight."""
    rows = rows.select_cv_folds(mask)
    predictions = np.stack(candidates.to_predictions(rows.meta_features, candidates.names))
    mixed = (np.tensordot(weights, predictions, 1) for weights in mixtures)
    losses = (rows.weight @ candidates.loss.compute_row_losses(rows.labels.y, p) for p in mixed)
    return np.array([*losses, rows.weight.sum()])
