"""Monotone constraints on columns, as LightGBM's constraints on a model's inputs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskstack.features.base import RawColumn
from daskstack.learners.base import TaskSpec
from daskstack.learners.lightgbm.model import BoosterConfig

# The other objectives overwrite the leaf values after the constrained tree is grown.
_MONOTONE_OBJECTIVES = frozenset(
    ("regression", "regression_l2", "l2", "mse", "mean_squared_error", "rmse", "huber", "fair")
) | {"poisson", "gamma", "tweedie", "binary", "cross_entropy", "xentropy"}


def accepts_lightgbm_constraints(parameters: Mapping[str, Any]) -> bool:
    """`parameters` are those of a user's estimator, under LightGBM's main names."""
    return (
        parameters.get("objective", "regression") in _MONOTONE_OBJECTIVES
        and "monotone_constraints" not in parameters
        # A zero that counts as missing is outside the order of the other values.
        and not parameters.get("zero_as_missing")
    )


def constrain_config(config: BoosterConfig, task: TaskSpec) -> BoosterConfig:
    """Constrain each input that reads a constrained column, and drop those that have no sign."""
    if not (constraints := task.monotone_constraints):
        return config
    inputs = [item for item in config.inputs if item.get_direction(constraints) is not None]
    # Feature discovery may have replaced a constrained column with an encoding.
    inputs += [column for column in map(RawColumn, constraints) if column not in inputs]
    parameters = config.parameters | {
        "monotone_constraints": [item.get_direction(constraints) for item in inputs],
        # The only method that LightGBM supports with feature sampling and in distributed fits.
        "monotone_constraints_method": "basic",
    }
    if parameters.get("objective") == "quantile":
        parameters["objective"] = partial(_compute_pinball_gradients, config.parameters["alpha"])
    return replace(config, inputs=tuple(inputs), parameters=parameters)


def _compute_pinball_gradients(
    quantile: float, scores: np.ndarray, dataset: Any
) -> tuple[np.ndarray, np.ndarray]:
    """LightGBM's quantile objective without its leaf refitting. The target is standardized."""
    weight = dataset.get_weight()
    weight = np.ones(len(scores)) if weight is None else weight
    # This Hessian gives steps of the same relative size at every quantile.
    curvature = 2 * np.sqrt(quantile * (1 - quantile))
    return ((dataset.get_label() < scores) - quantile) * weight, curvature * weight
