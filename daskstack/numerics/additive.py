"""Per-partition summaries that merge with `+`, and confidence intervals from sums of losses."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from daskstack.numerics.losses import Loss


class Additive:
    """Makes a dataclass add field by field. Dicts add by key, and None is the identity."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**_add_values(vars(self), vars(other)))


def _add_values(left: Any, right: Any) -> Any:
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, dict):
        return {key: _add_values(left.get(key), right.get(key)) for key in left | right}
    return left + right


@dataclass(frozen=True)
class ClusterSums(Additive):
    """The sample weight, and each predictor's weighted loss, per cluster of correlated rows."""

    weight: np.ndarray
    losses: dict[str, np.ndarray]

    @classmethod
    def from_losses(
        cls, losses: dict[str, np.ndarray], weight: np.ndarray, cluster: np.ndarray, size: int
    ) -> Self:
        sums = {name: np.bincount(cluster, weight * losses[name], size) for name in losses}
        return cls(np.bincount(cluster, weight, size), sums)

    def estimate_loss(self, loss: Loss, name: str, minus: str | None = None) -> tuple[float, ...]:
        """Return the metric of `name`, less that of `minus`, and the bounds of its interval."""
        value, influence = self._linearize_metric(loss, name)
        if minus is not None:
            other_value, other_influence = self._linearize_metric(loss, minus)
            value, influence = value - other_value, influence - other_influence
        cluster_count = np.count_nonzero(self.weight)
        if cluster_count < 2:
            return value, np.nan, np.nan
        standard_error = np.sqrt(influence @ influence * cluster_count / (cluster_count - 1))
        margin = float(stdtrit(cluster_count - 1, 0.975) * standard_error)
        return value, value - margin, value + margin

    def _linearize_metric(self, loss: Loss, name: str) -> tuple[float, np.ndarray]:
        """Return the metric and each cluster's influence on it, by the delta method."""
        total = self.weight.sum()
        mean = self.losses[name].sum() / total
        step = 1e-6 * abs(mean) or 1.0
        slope = (loss.to_metric(mean + step) - loss.to_metric(mean)) / step
        return float(loss.to_metric(mean)), slope * (self.losses[name] - mean * self.weight) / total
