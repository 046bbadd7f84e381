"""Aggregates of the contributions of a sample of the training rows, saved with the model."""

from dataclasses import dataclass

import numpy as np

from daskstack.class_registry import register_dataclass
from daskstack.data.schema import ColumnName


@register_dataclass("dependence")
@dataclass(frozen=True)
class Dependence:
    """A feature's contribution in each bin of its values."""

    # The bins' mean values or category codes, as in `Features.get_column`. NaN is missing.
    positions: np.ndarray
    means: np.ndarray
    lows: np.ndarray  # 10th percentiles
    highs: np.ndarray  # 90th percentiles


@register_dataclass("contribution_summary")
@dataclass(frozen=True)
class ContributionSummary:
    row_count: int
    mean_magnitudes: np.ndarray  # per feature; with over two classes, for the predicted class
    dependences: dict[ColumnName, Dependence]  # of the leading features
    class_index: int | None = None  # with over two classes, the one that `dependences` describe

    @property
    def importances(self) -> np.ndarray:
        """They sum to 1, unless the stack is constant."""
        return self.mean_magnitudes / (self.mean_magnitudes.sum() or 1.0)
