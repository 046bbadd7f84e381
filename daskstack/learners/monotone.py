"""Monotone constraints: their validation against the data and the members."""

from collections.abc import Mapping
from typing import Any

from daskstack.errors import SettingError, format_suggestion
from daskstack.learners.base import Learner, TaskSpec

_MONOTONE_HISTOGRAM_LOSSES = ("squared_error", "poisson", "gamma", "log_loss")


def check_constraints(task: TaskSpec) -> None:
    """Refuse constraints that have no meaning for these features or this target."""
    if task.monotone_constraints and task.n_classes > 2:
        raise SettingError(
            "monotone_constraints needs a numeric target or two classes, but the target has "
            f"{task.n_classes} classes. Remove the constraints, or merge the classes into two."
        )
    for name in task.monotone_constraints:
        if (column := task.schema.by_name.get(name)) is None:
            suggestion = format_suggestion(name, task.schema.names)
            raise SettingError(
                f"monotone_constraints names {name!r}, which is not a feature.{suggestion}"
            )
        if column.is_categorical:
            raise SettingError(
                f"monotone_constraints names {name!r}, whose categories have no order. Convert it "
                "to numbers or to an ordered categorical, or remove its constraint."
            )


def require_enforcement(learners: Mapping[str, Learner], task: TaskSpec) -> None:
    if names := [name for name in learners if not learners[name].enforces_constraints(task)]:
        raise SettingError(
            f"monotone_constraints cannot be guaranteed for {', '.join(map(repr, names))}. Use the "
            "default stack, the built-in 'linear' and boosting models, or an unfitted LightGBM or "
            "HistGradientBoosting estimator with no monotone constraints of its own and a loss "
            "other than absolute error or quantile."
        )


def get_column_signs(task: TaskSpec) -> list[int]:
    return [task.monotone_constraints.get(name, 0) for name in task.schema.names]


def accepts_histogram_constraints(estimator: Any) -> bool:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    return (
        type(estimator) in (HistGradientBoostingClassifier, HistGradientBoostingRegressor)
        and estimator.loss in _MONOTONE_HISTOGRAM_LOSSES
        and estimator.monotonic_cst is None
    )
