"""Applying the stack's fold rule to an estimator's `cv` and its early-stopping validation set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.model_selection import check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from daskstack.data.block import Labels
from daskstack.data.tables import Table, take_rows
from daskstack.folds import FoldRule, inner, resolve_fold_rule
from daskstack.folds.inherited import InheritedFolds
from daskstack.folds.inner import VALIDATION_FRACTION, IndexPairs
from daskstack.learners.base import FitOptions, TaskSpec
from daskstack.learners.lightgbm.model import get_parameter_aliases, resolve_aliases
from daskstack.learners.sklearn_adapter import wrappers
from daskstack.learners.sklearn_adapter.wrappers import is_dask_ml, list_nested_estimators

# These predict every row once, so their test folds must cover all rows, even with time order.
_CROSS_FITTERS = ("TargetEncoder", "StackingRegressor", "StackingClassifier")
# Without a `cv` these solve leave-one-out in closed form, without cv_estimators.
_CLOSED_FORM = ("RidgeCV", "RidgeClassifierCV")
_ROW_INDEX_NAME = "training row"
# HistGradientBoosting's early_stopping="auto" applies above this row count.
_AUTO_STOPPING_ROWS = 10_000
# For XGBoost and CatBoost. LightGBM has its own table of aliases.
_PATIENCE_PARAMETERS = ("early_stopping_rounds", "od_wait")
_VALIDATION_ARGUMENTS = ("eval_set", "eval_X", "X_val")
_ROUND_PARAMETERS = ("num_boost_round", "iterations", "num_trees", "n_estimators")


@dataclass(eq=False)
class RuleSplitter:
    """A splitter that follows the outer fold rule, or `original_cv` once `labels` is cleared."""

    labels: Labels | None
    original_cv: Any
    covers_every_row: bool
    seed: int
    gap: float

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[Any]:
        return iter(self.get_index_pairs(y) or self._check_original_cv(y).split(X, y, groups))

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return len(self.get_index_pairs(y)) or self._check_original_cv(y).get_n_splits(X, y, groups)

    def get_index_pairs(self, y: Any) -> IndexPairs:
        """Return no pairs if the rows are unknown or the fold rule cannot split them."""
        if (labels := self._select_labels(y)) is None:
            return []
        cv = self.original_cv
        n_splits = cv if isinstance(cv, int) else getattr(cv, "n_splits", 5)
        if self.covers_every_row:
            return inner.make_inner_kfold(labels, n_splits, self.seed)
        return inner.make_inner_splits(labels, n_splits, self.seed, self.gap)

    def to_fold_rule(self, y: Any) -> FoldRule:
        """Return the rule for a nested daskstack stack whose target is `y`."""
        cv, labels = self.original_cv, self._select_labels(y)
        pairs = self.get_index_pairs(y)
        if labels is None or not pairs:
            return resolve_fold_rule(cv)
        if isinstance(cv, float) and (
            pair := inner.make_inner_holdout(labels, cv, self.seed, self.gap)
        ):
            pairs = [pair]
        return InheritedFolds(labels, pairs, self.gap, may_stop_early=cv in ("auto", None))

    def _select_labels(self, y: Any) -> Labels | None:
        labels = self.labels
        if labels is not None and isinstance(y, pd.Series) and y.index.name == _ROW_INDEX_NAME:
            labels = labels.take(y.index.to_numpy())
        return None if labels is None or (y is not None and len(y) != len(labels)) else labels

    def _check_original_cv(self, y: Any) -> Any:
        cv = self.original_cv if not isinstance(self.original_cv, str | float) else None
        return check_cv(cv, y, classifier=np.asarray(y).dtype.kind != "f")

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.original_cv)

    def __deepcopy__(self, memo: Any) -> Self:
        # Clones share the instance, so that clearing `labels` after the fit affects all of them.
        return self

    def __repr__(self) -> str:
        return f"RuleSplitter({self.original_cv!r})"


@contextmanager
def apply_fold_rule(estimator: Any, y: np.ndarray, labels: Labels, task: TaskSpec) -> Iterator[Any]:
    """Replace every nested `cv` temporarily. Fit the estimator on the yielded target."""
    cv_estimators = find_cv_estimators(estimator) if inner.is_constrained(labels) else []
    splitters = [
        RuleSplitter(labels, nested.cv, _covers_every_row(nested), task.seed, task.time_gap)
        for nested in cv_estimators
    ]
    for nested, splitter in zip(cv_estimators, splitters, strict=True):
        # dask-ml rejects unknown splitter classes, but accepts index pairs.
        nested.cv = (splitter.get_index_pairs(y) or nested.cv) if is_dask_ml(nested) else splitter
    try:
        # A nested splitter sees a subset of the rows, which the target's index identifies.
        yield pd.Series(y).rename_axis(_ROW_INDEX_NAME) if len(cv_estimators) > 1 else y
    finally:
        for nested, splitter in zip(cv_estimators, splitters, strict=True):
            nested.cv, splitter.labels = splitter.original_cv, None


def find_cv_estimators(estimator: Any) -> list[Any]:
    return list(filter(_has_replaceable_cv, list_nested_estimators(estimator)))


def _has_replaceable_cv(estimator: Any) -> bool:
    cv = vars(estimator).get("cv", "prefit")
    if cv is None:
        return type(estimator).__name__ not in _CLOSED_FORM
    return not (isinstance(cv, FoldRule) or (isinstance(cv, str) and cv == "prefit"))


def _covers_every_row(estimator: Any) -> bool:
    is_single_calibrator = getattr(estimator, "ensemble", None) is False
    is_cross_fitter = type(estimator).__name__ in _CROSS_FITTERS
    return is_single_calibrator or (is_cross_fitter and not wrappers.is_stack(estimator))


def get_patience_parameters(estimator: Any) -> list[str]:
    """Return the parameters that enable early stopping in LightGBM, XGBoost or CatBoost."""
    booster = wrappers.get_final_step(estimator)
    if (library := wrappers.get_library_name(booster)) not in wrappers.BOOSTING_LIBRARIES:
        return []
    parameters = booster.get_params()
    if library != "lightgbm":
        return [name for name in _PATIENCE_PARAMETERS if parameters.get(name)]
    is_enabled = resolve_aliases(parameters).get("early_stopping_round", 0) > 0
    return _find_aliases(parameters, "early_stopping_round") if is_enabled else []


def fit_estimator(
    estimator: Any,
    table: Table,
    y: np.ndarray,
    labels: Labels,
    options: FitOptions,
    get_arguments: Callable[[Labels], dict[str, Any]],
) -> tuple[int, int | None]:
    """Fit in place. Return the early-stopped round count and its training rows, or (0, None)."""
    final_step, task = wrappers.get_final_step(estimator), options.task_spec
    patience_parameters, split = get_patience_parameters(estimator), None
    arguments = get_arguments(labels)
    if arguments.keys() & _VALIDATION_ARGUMENTS:
        patience_parameters = []  # early stopping uses the user's validation set in every fit
    elif options.rounds is None and (patience_parameters or _has_leaky_split(final_step, labels)):
        split = _split_validation_rows(labels, task)
    if split is None:
        if patience_parameters:
            _disable_early_stopping(final_step, patience_parameters, options.rounds)
        if wrappers.is_dask_incremental(estimator) and task.n_classes:
            arguments["classes"] = np.unique(y)  # its `fit` calls `partial_fit`
        with apply_fold_rule(estimator, y, labels, task) as target:
            estimator.fit(table, target, **arguments)
        return 0, None
    train, validation = split
    train_labels, validation_weight = labels.take(train), labels.take(validation).weight
    table, validation_table = take_rows(table, train), take_rows(table, validation)
    arguments = get_arguments(train_labels)
    while isinstance(estimator, Pipeline):
        transformer_arguments, arguments = _split_pipeline_arguments(estimator, arguments)
        if len(estimator.steps) > 1:
            transformers = estimator[:-1]
            with apply_fold_rule(transformers, y[train], train_labels, task) as target:
                table = transformers.fit_transform(table, target, **transformer_arguments)
            validation_table = transformers.transform(validation_table)
            estimator.steps[:-1] = transformers.steps
        estimator = estimator.steps[-1][1]
    validation_set = _get_eval_arguments(
        final_step, validation_table, y[validation], validation_weight
    )
    final_step.fit(table, y[train], **validation_set | arguments)
    return (_get_best_rounds(final_step), len(train)) if patience_parameters else (0, None)


def _split_pipeline_arguments(
    pipeline: Pipeline, arguments: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments of the transformers' `fit_transform`, and of the last step's `fit`."""
    name = pipeline.steps[-1][0]
    if all(key.startswith(f"{name}__") for key in arguments):
        return {}, {key.removeprefix(f"{name}__"): value for key, value in arguments.items()}
    routed = get_routing_for_object(pipeline).route_params(caller="fit", params=arguments)
    consumed = get_routing_for_object(pipeline[:-1]).consumes("fit_transform", arguments)
    return {key: arguments[key] for key in consumed}, dict(routed[name]["fit"])


def _has_leaky_split(estimator: Any, labels: Labels) -> bool:
    """HistGradientBoosting draws validation rows at random, ignoring groups and time."""
    if not type(estimator).__name__.startswith("HistGradientBoosting"):
        return False
    setting = estimator.early_stopping
    stops_early = len(labels) > _AUTO_STOPPING_ROWS if setting == "auto" else setting
    return bool(stops_early and estimator.validation_fraction and inner.is_constrained(labels))


def _split_validation_rows(labels: Labels, task: TaskSpec) -> tuple[np.ndarray, np.ndarray] | None:
    split = inner.make_inner_holdout(labels, VALIDATION_FRACTION, task.seed, task.time_gap)
    if split is None or not task.n_classes:
        return split
    # The rows of a class that occurs only in the validation set move to the training set.
    train, validation = split
    is_seen = np.isin(labels.y[validation], labels.y[train])
    return (np.union1d(train, validation[~is_seen]), validation[is_seen]) if is_seen.any() else None


def _get_eval_arguments(estimator: Any, table: Table, y: Any, weight: Any) -> dict[str, Any]:
    weights, library = None if weight is None else [weight], wrappers.get_library_name(estimator)
    if library == "lightgbm":
        # LightGBM 4.7 deprecates eval_set, and 4.6 has nothing else.
        if has_fit_parameter(estimator, "eval_X"):
            return {"eval_X": table, "eval_y": y, "eval_sample_weight": weights}
        return {"eval_set": [(table, y)], "eval_sample_weight": weights}
    if library == "xgboost":
        return {"eval_set": [(table, y)], "sample_weight_eval_set": weights, "verbose": False}
    if library == "catboost":
        from catboost import Pool

        parameters = estimator.get_params()
        columns = {name: parameters.get(name) for name in wrappers.CATBOOST_COLUMN_PARAMETERS}
        return {"eval_set": Pool(table, y, weight=weight, **columns)}
    return {"X_val": table, "y_val": y, "sample_weight_val": weight}


def _get_best_rounds(estimator: Any) -> int:
    if (library := wrappers.get_library_name(estimator)) == "lightgbm":
        return int(estimator.best_iteration_ or estimator.n_iter_)
    return int(estimator.best_iteration + 1 if library == "xgboost" else estimator.tree_count_)


def _disable_early_stopping(estimator: Any, patience_names: list[str], rounds: int | None) -> None:
    parameters, library = estimator.get_params(), wrappers.get_library_name(estimator)
    if library != "catboost":  # which ignores its patience without a validation set
        estimator.set_params(**dict.fromkeys(patience_names))
    elif parameters.get("use_best_model"):
        estimator.set_params(use_best_model=False)
    if rounds is None:
        return
    if library == "lightgbm":
        names = _find_aliases(parameters, "num_iterations")
        max_rounds = resolve_aliases(parameters)["num_iterations"]
    else:
        names = [name for name in _ROUND_PARAMETERS if parameters.get(name)] or ["n_estimators"]
        max_rounds = parameters.get(names[0]) or rounds
    estimator.set_params(**dict.fromkeys(names, min(rounds, max_rounds)))


def _find_aliases(parameters: dict[str, Any], main_name: str) -> list[str]:
    return [name for name in parameters if get_parameter_aliases().get(name) == main_name]
