"""One class per loss: its metric, its LightGBM objective and its derivatives for the combiner.

A prediction has shape (rows, 1) for regression and (rows, classes) for classification. The
linear combiner's parameters, `theta`, are one weight per model followed by the intercepts.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import expit, softmax, xlogy

from daskstack.class_registry import register_dataclass
from daskstack.errors import DataError, SettingError, format_suggestion

# Forests and nearest neighbors predict exact zeros, whose logarithm would dominate the sum.
_PROBABILITY_FLOOR = 1e-6
# The lowest predicted mean: relative to the row's target, so that deviance scales with the target.
_RELATIVE_FLOOR = 1e-12
_TINY = 1e-100


class NewtonTerms(NamedTuple):
    """Weighted losses and gradients per row, and the summed Hessian."""

    losses: np.ndarray
    gradients: np.ndarray
    hessian: np.ndarray


@dataclass(frozen=True)
class Loss(ABC):
    name: ClassVar[str]
    metric: ClassVar[str]
    requires_positive: ClassVar[bool] = False
    predicts_mean: ClassVar[bool] = False  # of a numeric target

    @property
    def n_classes(self) -> int:
        return 0

    @property
    def n_intercepts(self) -> int:
        return 1

    @abstractmethod
    def compute_row_losses(self, y: np.ndarray, prediction: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def get_lightgbm_objective(self) -> dict[str, Any]:
        """Return LightGBM's `objective` and early-stopping `metric` for this loss."""

    @abstractmethod
    def compute_derivatives(self, y: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return per row the combiner's objective, and its gradient and Hessian in `score`."""

    def to_metric(self, mean: Any) -> Any:
        """Convert a mean loss to the reported metric."""
        return mean

    def check_range(self, target: object, low: float, high: float) -> None:
        if self.requires_positive and (low < 0 or high <= 0):
            cause = f"holds {low:g}" if low < 0 else "is zero in every row"
            raise DataError(
                f"The {self.name} loss needs a target of zero or more, not all zero, but "
                f"{target!r} {cause}. Correct the target or use the squared_error loss."
            )

    def clip_prediction(self, prediction: np.ndarray) -> np.ndarray:
        return np.maximum(prediction, 0) if self.requires_positive else prediction

    def apply_link(self, prediction: np.ndarray) -> np.ndarray:
        """Convert a prediction to the scores that the linear combiner sums."""
        return self.clip_prediction(prediction)

    def apply_inverse_link(self, score: np.ndarray) -> np.ndarray:
        return self.clip_prediction(score)

    def compute_newton_terms(
        self, y: np.ndarray, weight: Any, scores: np.ndarray, theta: np.ndarray
    ) -> NewtonTerms:
        """`scores` has shape (models, rows, outputs)."""
        design = np.vstack([scores[:, :, 0], np.ones(len(y))])
        value, gradient, curvature = self.compute_derivatives(y, theta @ design)
        hessian = (design * (weight * curvature)) @ design.T
        return NewtonTerms(weight * value, (design * (weight * gradient)).T, hessian)


@register_dataclass("squared_error")
@dataclass(frozen=True)
class SquaredError(Loss):
    name = "squared_error"
    metric = "rmse"
    predicts_mean = True

    def compute_row_losses(self, y: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return (y - prediction[:, 0]) ** 2

    def to_metric(self, mean: Any) -> Any:
        return np.sqrt(np.maximum(mean, 0))

    def get_lightgbm_objective(self) -> dict[str, Any]:
        return {"objective": "regression", "metric": "l2"}

    def compute_derivatives(self, y: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, ...]:
        error = score - y
        return error**2, 2 * error, np.full(len(y), 2.0)


@register_dataclass("tweedie")
@dataclass(frozen=True)
class Tweedie(Loss):
    power: float = 1.5

    name = "tweedie"
    metric = "tweedie_deviance"
    requires_positive = True
    predicts_mean = True

    def compute_row_losses(self, y: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        mean, p = np.maximum(prediction[:, 0], _RELATIVE_FLOOR * y + _TINY), self.power
        if p == 1:
            return 2 * (xlogy(y, y / mean) - y + mean)
        saturated = y ** (2 - p) / ((1 - p) * (2 - p))
        return 2 * (saturated + mean ** (1 - p) * (mean / (2 - p) - y / (1 - p)))

    def get_lightgbm_objective(self) -> dict[str, Any]:
        return {"objective": "tweedie", "metric": "tweedie", "tweedie_variance_power": self.power}

    def compute_derivatives(self, y: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, ...]:
        mean = np.maximum(score, _RELATIVE_FLOOR * y + _TINY)
        precision = 2 * mean**-self.power
        # Only the convex part of the Hessian, so that every step is a descent direction.
        curvature = self.power * y * precision / mean
        return self.compute_row_losses(y, mean[:, None]), precision * (mean - y), curvature


@register_dataclass("poisson")
@dataclass(frozen=True)
class Poisson(Tweedie):
    power: float = 1.0

    name = "poisson"
    metric = "poisson_deviance"

    def get_lightgbm_objective(self) -> dict[str, Any]:
        return {"objective": "poisson", "metric": "poisson"}


@register_dataclass("quantile")
@dataclass(frozen=True)
class Quantile(Loss):
    quantile: float = 0.5
    bandwidth: float = 1.0  # of the softplus that smooths the loss for Newton's method

    name = "quantile"
    metric = "pinball_loss"

    def compute_row_losses(self, y: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        residual = y - prediction[:, 0]
        return residual * (self.quantile - (residual < 0))

    def get_lightgbm_objective(self) -> dict[str, Any]:
        return {"objective": "quantile", "metric": "quantile", "alpha": self.quantile}

    def to_smoothed(self, typical_loss: float, row_count: int) -> "Quantile":
        return Quantile(self.quantile, max(typical_loss * row_count**-0.4, _TINY))

    def compute_derivatives(self, y: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, ...]:
        residual = (y - score) / self.bandwidth
        cdf = expit(-residual)
        value = self.bandwidth * (self.quantile * residual + np.logaddexp(0, -residual))
        return value, cdf - self.quantile, (cdf * (1 - cdf) + 1e-6) / self.bandwidth


@register_dataclass("log_loss")
@dataclass(frozen=True)
class LogLoss(Loss):
    classes: int = 2

    name = "log_loss"
    metric = "log_loss"

    @property
    def n_classes(self) -> int:
        return self.classes

    @property
    def n_intercepts(self) -> int:
        return 1 if self.classes == 2 else self.classes

    def compute_row_losses(self, y: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return -np.log(np.maximum(prediction[np.arange(len(y)), y], np.finfo(float).eps))

    def get_lightgbm_objective(self) -> dict[str, Any]:
        if self.classes == 2:
            return {"objective": "binary", "metric": "binary_logloss"}
        return {"objective": "multiclass", "metric": "multi_logloss", "num_class": self.classes}

    def apply_link(self, prediction: np.ndarray) -> np.ndarray:
        floored = prediction + _PROBABILITY_FLOOR
        return np.log(floored[:, 1:] / floored[:, :1] if self.classes == 2 else floored)

    def apply_inverse_link(self, score: np.ndarray) -> np.ndarray:
        return expit(np.hstack([-score, score])) if self.classes == 2 else softmax(score, axis=1)

    def compute_derivatives(self, y: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, ...]:
        positive = expit(score)
        return np.logaddexp(0, score) - y * score, positive - y, positive * (1 - positive)

    def compute_newton_terms(
        self, y: np.ndarray, weight: Any, scores: np.ndarray, theta: np.ndarray
    ) -> NewtonTerms:
        if self.classes == 2:
            return super().compute_newton_terms(y, weight, scores, theta)
        model_count, rows = len(scores), np.arange(len(y))
        p = softmax(np.tensordot(theta[:model_count], scores, 1) + theta[model_count:], axis=1)
        weight = np.broadcast_to(weight, len(y))
        weighted_p = weight[:, None] * p
        centered = scores - np.einsum("mnk,nk->mn", scores, p)[:, :, None]
        gradients = weight[:, None] * np.hstack([-centered[:, rows, y].T, p])
        gradients[rows, model_count + y] -= weight
        weighted, flat_shape = centered * weighted_p, (model_count, p.size)
        model_block = weighted.reshape(flat_shape) @ centered.reshape(flat_shape).T
        cross_block = weighted.sum(axis=1)
        class_block = np.diag(weighted_p.sum(axis=0)) - weighted_p.T @ p
        hessian = np.block([[model_block, cross_block], [cross_block.T, class_block]])
        return NewtonTerms(-weight * np.log(np.maximum(p[rows, y], 1e-300)), gradients, hessian)


def create_regression_loss(name: str, power: float, quantile: float) -> Loss:
    if name == "tweedie" and not (isinstance(power, Real) and 1 < power < 2):
        raise SettingError(f"power must be between 1 and 2 for the tweedie loss, not {power!r}.")
    if name == "quantile" and not (isinstance(quantile, Real) and 0 < quantile < 1):
        raise SettingError(f"quantile must be between 0 and 1, not {quantile!r}.")
    losses = {x.name: x for x in (SquaredError(), Poisson(), Tweedie(power), Quantile(quantile))}
    if not isinstance(name, str) or name not in losses:
        raise SettingError(
            f"Unknown regression loss {name!r}.{format_suggestion(name, losses)} "
            f"Choose from {', '.join(losses)}."
        )
    return losses[name]


def to_prediction(output: np.ndarray, method: str, n_classes: int) -> np.ndarray:
    """Return a regression output unchanged, and otherwise one probability per class."""
    if not n_classes:
        return output
    if method == "predict_proba":
        return np.hstack([1 - output, output]) if output.shape[1] == 1 else output
    if method == "decision_function":
        scores = np.hstack([np.zeros_like(output), output]) if output.shape[1] == 1 else output
        return softmax(scores, axis=1)
    # A label becomes one-hot. A regressor's value is interpolated between the two nearest codes.
    return np.maximum(0, 1 - np.abs(output.clip(0, n_classes - 1) - np.arange(n_classes)))
