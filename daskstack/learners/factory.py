"""Validating the `estimators` parameter, and selecting the learner for each estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from daskstack.data.target import Target
from daskstack.errors import InputTypeError, SettingError
from daskstack.learners import builtin
from daskstack.learners.base import Learner, TaskSpec
from daskstack.learners.builtin import BuiltinConfig
from daskstack.learners.least_squares import LeastSquaresLearner
from daskstack.learners.sklearn_adapter import wrappers
from daskstack.learners.sklearn_adapter.inputs import select_fit_labels
from daskstack.learners.sklearn_adapter.learner import EstimatorModel, PrefitLearner, SklearnLearner
from daskstack.learners.sklearn_adapter.nested_stack import NestedStackLearner
from daskstack.learners.sklearn_adapter.routed import RoutedArguments, RoutedLearner
from daskstack.numerics.losses import SquaredError

METHODS = ("predict_proba", "decision_function", "predict")
RESERVED_NAMES = ("constant", "average", "stack")
DEFAULT_LIBRARY = "default"
_ALL_DROPPED = "All estimators are dropped. At least one is required."


def is_dropped(estimator: Any) -> bool:
    return isinstance(estimator, str) and estimator == "drop"


def is_default_library(name: str, estimator: Any) -> bool:
    return isinstance(estimator, str) and name == estimator == DEFAULT_LIBRARY


def expand_estimators(estimators: Any, default_names: Sequence[str]) -> dict[str, Any]:
    """Return the models by name. An entry replaces the default library's model of that name."""
    pairs, models = parse_estimators(estimators), dict[str, Any]()
    for name, estimator in pairs:
        if is_default_library(name, estimator):
            models |= {default: models.get(default, default) for default in default_names}
        else:
            models[name] = estimator
    if all(map(is_dropped, models.values())):
        raise SettingError(_ALL_DROPPED)
    return models


def parse_estimators(estimators: Any) -> list[tuple[str, Any]]:
    """Return (name, estimator) pairs, after the checks that need no data."""
    estimators = [DEFAULT_LIBRARY] if estimators is None else estimators
    is_list = isinstance(estimators, Sequence) and not isinstance(estimators, str)
    items = estimators if is_list else []
    pairs = [(item, item) if isinstance(item, str) else item for item in items]
    if not pairs or not all(
        isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)
        for pair in pairs
    ):
        raise SettingError(
            "Invalid 'estimators' attribute, 'estimators' should be a non-empty list of "
            "(string, estimator) tuples or names of built-in models."
        )
    names = [name for name, _ in pairs]
    for name, estimator in pairs:
        if name in RESERVED_NAMES or names.count(name) > 1 or "__" in name:
            raise SettingError(
                f"Rename the model {name!r}: names must be unique, must not contain __, and "
                f"cannot be {', '.join(RESERVED_NAMES)}, which are rows of the leaderboard."
            )
        if not is_default_library(name, estimator):
            check_estimator(name, estimator)
    if all(is_dropped(estimator) for _, estimator in pairs):
        raise SettingError(_ALL_DROPPED)
    return [(name, estimator) for name, estimator in pairs]


def create_learners(
    estimators: Any,
    stack_method: str,
    task: TaskSpec,
    target: Target,
    is_prefit: bool,
    strategies: Mapping[str, str],
    fit_arguments: Mapping[str, RoutedArguments],
) -> dict[str, Learner]:
    learners = {}
    default_names = builtin.get_default_names(task)
    if builtin.prefers_stages(task):  # a model of smaller tables that the user gave a strategy
        default_names += tuple(name for name in strategies if name in builtin.NAMES)
    for name, estimator in expand_estimators(estimators, default_names).items():
        if is_dropped(estimator):
            continue
        if is_prefit:
            learners[name] = _create_prefit_learner(name, estimator, stack_method, target)
        elif isinstance(estimator, str | BuiltinConfig):
            learners[name] = builtin.create_builtin_learner(estimator, task, strategies.get(name))
        else:
            if task.is_weighted and name not in fit_arguments:
                wrappers.require_weights(name, estimator)
            method = resolve_stack_method(name, estimator, stack_method, task.n_classes)
            _check_trainable(name, estimator, method, task)
            strategy, arguments = strategies.get(name), fit_arguments.get(name)
            learners[name] = _create_learner(estimator, method, task, target, strategy, arguments)
    return learners


def resolve_stack_method(name: str, estimator: Any, stack_method: str, n_classes: int) -> str:
    if not n_classes:
        if wrappers.has_method(estimator, "predict_proba"):
            raise SettingError(
                f"The estimator {name!r} ({type(estimator).__name__}) should be a regressor."
            )
        stack_method = "predict"
    for method in METHODS if stack_method == "auto" else [stack_method]:
        if wrappers.has_method(estimator, method):
            return method
    raise SettingError(f"Underlying estimator {name} does not implement the method {method}.")


def check_estimator(name: str, estimator: Any) -> None:
    if isinstance(estimator, BuiltinConfig):
        estimator.parse_overrides()
    elif isinstance(estimator, str):
        if not is_dropped(estimator):
            builtin.check_name(estimator)
    elif isinstance(estimator, type) or not hasattr(estimator, "fit"):
        raise InputTypeError(
            f"The model {name!r} must be an estimator instance, such as Ridge(), not {estimator!r}."
        )


def _check_trainable(name: str, estimator: Any, method: str, task: TaskSpec) -> None:
    final_step = wrappers.get_final_step(estimator)
    if isinstance(final_step, FrozenEstimator):
        raise SettingError(
            f"The model {name!r} is frozen, so its predictions would not be out of fold. "
            "Unfreeze it, or use cv='prefit' on rows that it has not seen."
        )
    is_one_vs_one = getattr(final_step, "decision_function_shape", None) == "ovo"
    if task.n_classes > 2 and is_one_vs_one and method == "decision_function":
        raise SettingError(
            f"The model {name!r} scores pairs of classes. Set decision_function_shape='ovr'."
        )
    if task.n_classes > 2 and method != "predict" and wrappers.is_dask_glm(final_step):
        raise SettingError(
            f"The model {name!r} is dask-ml's LogisticRegression, which supports 2 classes, and "
            f"the target has {task.n_classes}. Use scikit-learn's LogisticRegression."
        )


def _create_learner(
    estimator: Any,
    method: str,
    task: TaskSpec,
    target: Target,
    strategy: str | None,
    arguments: RoutedArguments | None,
) -> Learner:
    """Use a fast path if it trains the same model as the estimator's `fit`."""
    estimator = wrappers.clone_estimator(estimator)
    fit_labels = select_fit_labels(estimator, target.classes)
    if arguments is not None:
        return RoutedLearner(estimator, method, fit_labels, arguments=arguments)
    if wrappers.is_stack(estimator):
        members = _create_nested_learners(estimator, task, target)
        return NestedStackLearner(estimator, method, fit_labels, members=members)
    if strategy not in ("whole", "incremental", "dask"):
        if strategy != "sharded" and LeastSquaresLearner.supports_estimator(estimator, task):
            return LeastSquaresLearner(estimator)
        if wrappers.get_library_name(estimator) == "lightgbm":
            from daskstack.learners.lightgbm.training import LightGBMLearner

            if LightGBMLearner.supports_estimator(estimator, method, task):
                return LightGBMLearner(estimator, method, fit_labels)
    # dask-ml's `Incremental` would pass the whole weight array to every `partial_fit` call.
    uses_dask = strategy == "dask" or (wrappers.is_dask_native(estimator) and not task.is_weighted)
    is_dense = task.schema.container in ("frame", "array")
    return SklearnLearner(estimator, method, fit_labels, uses_dask and is_dense)


def _create_nested_learners(stack: Any, task: TaskSpec, target: Target) -> tuple[Learner, ...]:
    if not wrappers.is_class_model(stack) and task.n_classes:  # it regresses on the class codes
        task, target = replace(task, loss=SquaredError()), replace(target, classes=None)
    estimators, is_prefit = stack._get_plain_estimators(), str(stack.cv) == "prefit"
    task = replace(task, monotone_constraints={})
    learners = create_learners(estimators, stack.stack_method, task, target, is_prefit, {}, {})
    return tuple(learners.values())


def _create_prefit_learner(name: str, estimator: Any, stack_method: str, target: Target) -> Learner:
    if isinstance(estimator, str | BuiltinConfig):
        raise SettingError(
            f"cv='prefit' needs fitted estimators, and {name!r} is a built-in model."
        )
    check_is_fitted(estimator)
    method, codes = resolve_stack_method(name, estimator, stack_method, target.n_classes), None
    if target.n_classes and wrappers.is_class_model(estimator):
        codes = target.get_class_codes(estimator.classes_)
        if (codes < 0).all():
            raise SettingError(
                f"The model {name!r} was fitted on other class labels than those of the target "
                f"{target.name!r}. Pass the target with the labels in the model's classes_."
            )
    return PrefitLearner(EstimatorModel(estimator, method, target.n_classes, codes, prefit=True))
