"""Combiners train on the out-of-fold table. To add one, add its module and a `_BY_NAME` entry."""

from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from sklearn.linear_model import (
    ElasticNet,
    Lasso,
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeCV,
)

from daskstack.combiners.base import Combiner
from daskstack.combiners.estimator import EstimatorCombiner
from daskstack.combiners.linear import LinearCombiner
from daskstack.combiners.selection import FixedCombiner, GreedyCombiner
from daskstack.data.target import Target
from daskstack.errors import SettingError, format_suggestion
from daskstack.learners.factory import check_estimator, resolve_stack_method
from daskstack.learners.sklearn_adapter import wrappers

_BY_NAME: dict[str, Combiner] = {
    "linear": LinearCombiner(),
    "average": FixedCombiner(),
    "best": GreedyCombiner(steps=1),
    "greedy": GreedyCombiner(),
}
_SIGN_CONSTRAINED_CLASSES = (LinearRegression, Ridge, Lasso, ElasticNet)


def create_combiner(
    final: Any, passthrough: bool, models: Collection[str], target: Target, is_weighted: bool
) -> Combiner:
    """Validate the `final_estimator` parameter, and return its combiner."""
    if final is None and passthrough:
        # Features need coefficients of either sign, so scikit-learn's defaults apply.
        final = LogisticRegression() if target.n_classes else RidgeCV()
    if hasattr(final, "fit"):
        check_estimator("final_estimator", final)
        if is_weighted:
            wrappers.require_weights("final_estimator", final)
        resolve_stack_method("final_estimator", final, "auto", target.n_classes)
        if target.n_classes and not wrappers.is_class_model(final):
            raise SettingError(f"'final_estimator' parameter should be a classifier, not {final}.")
        if target.n_classes > 2 and wrappers.is_dask_glm(wrappers.get_final_step(final)):
            raise SettingError(
                f"final_estimator={final} from dask-ml supports two classes, and the target has "
                f"{target.n_classes}. Use scikit-learn's LogisticRegression."
            )
        return EstimatorCombiner(final, target.classes, wrappers.is_dask_native(final))
    if passthrough:
        raise SettingError(f"passthrough needs an estimator as final_estimator, not {final!r}.")
    if isinstance(final, Mapping):
        return _create_fixed_combiner(final, models)
    name = "linear" if final is None else final
    if not isinstance(name, str) or name not in _BY_NAME:
        raise SettingError(
            f"Unknown combiner {final!r}.{format_suggestion(final, _BY_NAME)} Choose from "
            f"{', '.join(_BY_NAME)}, or pass a dict of weights or an estimator."
        )
    return _BY_NAME[name]


def require_monotone(combiner: Combiner, passthrough: bool) -> None:
    """Refuse a combiner that can decrease when a member's prediction increases."""
    if not isinstance(combiner, EstimatorCombiner):
        return  # the built-in combiners have non-negative weights
    estimator = combiner.estimator
    if passthrough or not (type(estimator) in _SIGN_CONSTRAINED_CLASSES and estimator.positive):
        raise SettingError(
            f"monotone_constraints cannot be guaranteed for final_estimator="
            f"{type(estimator).__name__}{' with passthrough=True' * passthrough}. Use a built-in "
            "combiner, or a linear regression with positive=True, without passthrough."
        )


def _create_fixed_combiner(weights: Mapping[str, Any], models: Collection[str]) -> Combiner:
    for name, weight in weights.items():
        if name not in models:
            suggestion = format_suggestion(name, models)
            raise SettingError(f"final_estimator weights the unknown model {name!r}.{suggestion}")
        if not isinstance(weight, Real) or not 0 <= float(weight) < float("inf"):
            raise SettingError(f"The weight of {name!r} must be zero or more, not {weight!r}.")
    if not any(weights.values()):
        raise SettingError(f"final_estimator={weights} needs at least one weight above zero.")
    return FixedCombiner(dict(weights))
