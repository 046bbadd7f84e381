"""Standardizes the target, and maps the raw scores of a built-in model back to predictions."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit, softmax

from daskstack.class_registry import register_dataclass
from daskstack.data.block import Labels
from daskstack.learners.lightgbm.model import BoosterModel, ScaledBoosterModel
from daskstack.numerics.losses import Loss, Quantile, SquaredError, Tweedie

# Keeps exp(score) finite in float32.
_MAX_LOG_SCORE = 30.0
_QUANTILE_BANDWIDTH = 0.05
_LOG_LINK_TWEEDIE_POWER = 1.3


@register_dataclass("link")
@dataclass(frozen=True, eq=False)
class Link:
    """A raw score of 0 is the best constant prediction, and 1 is the target's typical deviation.

    Models train in these units, so they do not depend on the offset or scale of the target.
    """

    loss: Loss
    offset: np.ndarray  # per output
    scale: float

    @classmethod
    def from_target(cls, loss: Loss, y: np.ndarray, weight: np.ndarray | None) -> Self:
        if loss.n_classes:
            logs = np.log(np.bincount(y, weight, loss.n_classes) + 1e-3)
            return cls(loss, np.diff(logs) if loss.n_classes == 2 else logs - logs.max(), 1.0)
        mean = float(np.average(y, weights=weight))
        if loss.requires_positive:
            return cls(loss, np.zeros(1), mean or 1e-12)
        if isinstance(loss, Quantile):
            offset = np.quantile(y, [loss.quantile], weights=weight, method="inverted_cdf")
            deviation = float(np.average(np.abs(y - offset), weights=weight))
            return cls(replace(loss, bandwidth=_QUANTILE_BANDWIDTH), offset, deviation or 1.0)
        # Scaling by a power of two is exact, and keeps the squares from overflowing.
        unit = 2.0 ** np.frexp(np.ptp(y))[1]
        std = unit * np.sqrt(np.average(((y - mean) / unit) ** 2, weights=weight))
        return cls(loss, np.array([mean]), float(std) or 1.0)

    @classmethod
    def from_booster_target(
        cls,
        loss: Loss,
        labels: Labels,
        use_log_link: bool = False,
        min_mean_to_median: float = 1.2,
    ) -> Self:
        """Return the standardization for LightGBM, which fits its intercept itself.

        ``use_log_link`` replaces squared error if the target is right-skewed, because effects on
        such a target tend to multiply. The Tweedie loss still estimates the mean.
        """
        labels = labels if labels.weight is None else labels.take(np.flatnonzero(labels.weight))
        y, weight = labels.y, labels.weight
        if loss.requires_positive and y.any():
            # Scale the typical nonzero target to 1, so lambda_l2 is independent of the event rate.
            return cls(loss, np.zeros(1), float(max(np.median(y[y > 0]), y.mean())))
        if use_log_link and isinstance(loss, SquaredError):
            left, right = np.diff(np.quantile(y, [0, 0.5, 1]))
            # The lower bound of a shifted lognormal with this minimum, median and maximum. Unlike
            # a fixed zero, it moves with the target's offset.
            bound = y.min() - left * (left / (right - left)) if right > left else np.nan
            mean = float(np.average(y - bound, weights=weight))
            if mean > min_mean_to_median * (np.median(y) - bound):
                return cls(Tweedie(_LOG_LINK_TWEEDIE_POWER), np.array([bound]), mean)
        return cls.from_target(loss, y, weight)

    def transform_target(self, y: np.ndarray) -> np.ndarray:
        # LightGBM casts to float32, and rejects all-zero counts, which a fold or shard can have.
        minimum = 1e-30 if self.loss.requires_positive else -1e30
        return y if self.loss.n_classes else np.clip((y - self.offset) / self.scale, minimum, 1e30)

    def transform_labels(self, labels: Labels) -> Labels:
        return replace(labels, y=self.transform_target(labels.y))

    def compute_loss_and_gradient(
        self, target: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss per row and its gradient in ``scores``, for a transformed target."""
        loss = self.loss
        if loss.n_classes > 2:
            gradient = self.to_meta_features(scores)
            row_losses = loss.compute_row_losses(target, gradient)
            gradient[np.arange(len(target)), target] -= 1
            return row_losses, gradient
        output = scores[:, 0].astype(float) + (self.offset if loss.n_classes else 0)
        if loss.requires_positive:
            output = _compute_clipped_exp(output)
        row_losses, gradient, _ = loss.compute_derivatives(target, output)
        return row_losses, (gradient * output if loss.requires_positive else gradient)[:, None]

    def to_meta_features(self, scores: np.ndarray) -> np.ndarray:
        """Convert raw scores to probabilities, or to the units of the target."""
        scores = scores.astype(float)
        if self.loss.n_classes:
            scores += self.offset
            return expit(scores) if self.loss.n_classes == 2 else softmax(scores, axis=1)
        if self.loss.requires_positive:
            scores = _compute_clipped_exp(scores)
        return self.offset + self.scale * scores

    def rescale_booster(self, model: BoosterModel) -> BoosterModel:
        """Make a model trained on ``transform_target(y)`` predict in the units of ``y``."""
        if self.loss.n_classes:
            return model
        state, offset = model.__getstate__(), float(self.offset[0])
        return ScaledBoosterModel(**state, target_offset=offset, target_scale=self.scale)


def normalize_weights(labels: Labels) -> Labels:
    """Rescale the weights to a mean of 1, so that penalties do not depend on their scale."""
    weight = labels.weight
    if weight is None or not weight.any():
        return replace(labels, weight=None)
    return replace(labels, weight=weight / weight.mean())


def get_unit_weights(labels: Labels) -> np.ndarray:
    weight = normalize_weights(labels).weight
    return np.ones(len(labels)) if weight is None else weight


def _compute_clipped_exp(scores: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(scores, -_MAX_LOG_SCORE, _MAX_LOG_SCORE))
