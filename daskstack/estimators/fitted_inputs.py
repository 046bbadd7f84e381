"""New labeled rows for a fitted stack, read with its saved schema and column roles."""

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskstack.data.partition import (
    GROUP_COLUMN,
    WEIGHT_COLUMN,
    ColumnRequirements,
    ColumnRoles,
    get_target_label,
    is_value_column,
)
from daskstack.data.tables import normalize_name
from daskstack.data.value_formats import MISSING_LABELS
from daskstack.errors import DataError, InputTypeError, SettingError
from daskstack.execution.executor import Executor
from daskstack.execution.file_input import Files, get_reader_types
from daskstack.execution.inputs import FitInputs, PartitionedInput, open_input
from daskstack.execution.target_input import TargetNames
from daskstack.folds import SpatialFolds, TimeFolds
from daskstack.folds.sklearn_splitter import NoFolds, Prefit
from daskstack.learners import builtin
from daskstack.learners.factory import expand_estimators, is_dropped
from daskstack.model.multi_output import AnyStack, list_outputs
from daskstack.model.stack import FittedStack
from daskstack.model.summary import FitReport, Verdict
from daskstack.model.task import Task
from daskstack.stacking.preparation import FitSettings
from daskstack.stacking.refit import refit_stack


def open_labeled_input(
    executor: Executor, stack: AnyStack, inputs: FitInputs, class_name: str, keys: Any = None
) -> PartitionedInput:
    """Open ``inputs`` with the stack's schema. ``keys`` names extra columns: one, or a list."""
    keys = keys if isinstance(keys, list) else [] if keys is None else [keys]
    if invalid := [type(key).__name__ for key in keys if not isinstance(key, Hashable)]:
        raise InputTypeError(f"by takes a column name or a list of names, not a {invalid[0]}.")
    if isinstance(inputs.X, np.ndarray):
        stack.schema.validate_input(inputs.X, class_name)
    types, categorical = {}, []
    for target in stack.task.targets:
        types[target.name], classes = "number", target.classes
        if classes is not None and classes.dtype.kind not in "iuf":
            types[target.name] = "boolean" if classes.dtype == bool else "text"
        # A class such as "NA" must not be parsed as a missing label.
        if classes is not None and not set(MISSING_LABELS).isdisjoint(classes.tolist()):
            categorical.append(target.name)
    requirements = ColumnRequirements(
        key_columns=tuple(dict.fromkeys(map(normalize_name, keys))),
        categorical=categorical,
        schema=stack.schema,
        types=types,
    )
    source = open_input(inputs, requirements, executor)
    return replace(source, roles=_match_targets(stack.task, source.roles))


def _match_targets(task: Task, roles: ColumnRoles) -> ColumnRoles:
    """Match the targets by name if any has a name from the fit, and otherwise by position."""
    expected, columns = task.target_labels, {get_target_label(n): n for n in roles.targets}
    has_known_name = len(expected) > 1 and not columns.keys().isdisjoint(expected)
    if len(columns) != len(expected) or (has_known_name and columns.keys() != set(expected)):
        raise DataError(
            f"y (--target) has the targets {list(columns)}, but the stack was fitted on "
            f"{expected}. Pass a value or a column for each of those."
        )
    first, *others = [columns[label] for label in expected] if has_known_name else roles.targets
    return replace(roles, target=first, other_targets=tuple(others))


def apply_saved_roles(stack: AnyStack, inputs: FitInputs) -> FitInputs:
    """Default the target, groups and weights to the columns that ``fit`` got by name."""
    roles, groups, weights = stack.roles, inputs.groups, inputs.sample_weight
    if inputs.y is None and is_value_column(roles.target):
        raise SettingError("fit got y as an array, not as a column name. Pass y (--target).")
    # In an evaluation, groups affect only the confidence interval, so they are optional.
    if groups is None and roles.group not in (None, GROUP_COLUMN):
        groups = roles.group if roles.group in _list_columns(inputs.X, stack) else None
    if weights is None and roles.weight != WEIGHT_COLUMN:
        weights = roles.weight
    y = TargetNames(roles.targets) if inputs.y is None else inputs.y
    return replace(inputs, y=y, groups=groups, sample_weight=weights)


def refit_on_inputs(
    executor: Executor,
    stack: AnyStack,
    summaries: Sequence[FitReport],
    inputs: FitInputs,
    settings: FitSettings,
) -> AnyStack:
    pairs = zip(list_outputs(stack), summaries, strict=True)
    by_output = [
        _get_refit_settings(output, summary.verdict, settings) for output, summary in pairs
    ]
    has_same_loss = stack.task.is_classification or settings.loss == by_output[0].loss
    if not has_same_loss or settings.quantiles != stack.task.quantiles:
        raise SettingError("The loss has changed since fit, and refit keeps it. Call fit instead.")
    _require_role("groups", "--group", stack.roles.group, inputs.groups)
    _require_role("sample_weight", "--weight", stack.roles.weight, inputs.sample_weight)
    keys = list(by_output[0].fold_rule.key_columns)
    source = open_labeled_input(executor, stack, inputs, "the stack", keys)
    return refit_stack(executor, source, by_output, stack)


def _get_refit_settings(stack: FittedStack, verdict: Verdict, settings: FitSettings) -> FitSettings:
    estimators = expand_estimators(settings.estimators, builtin.NAMES)
    if isinstance(settings.fold_rule, Prefit):
        raise SettingError("refit cannot retrain prefit models (cv='prefit'). Call fit instead.")
    for name in stack.members:
        if is_dropped(estimators.get(name, "drop")):
            raise SettingError(f"Cannot refit {name!r}: it is not in estimators. Call fit instead.")
        if name in verdict.truncated_models:
            raise SettingError(
                f"Cannot refit {name!r}: time_limit truncated it, so its weight does not apply to "
                "a fully trained model. Call fit instead."
            )
    if settings.monotone_constraints != stack.monotone_constraints:
        raise SettingError("monotone_constraints has changed since fit. Call fit instead of refit.")
    # Time and spatial rules also order the inner splits, and their columns are features.
    keeps_rule = isinstance(settings.fold_rule, TimeFolds | SpatialFolds)
    return replace(
        settings,
        loss=stack.loss,
        fold_rule=NoFolds(settings.fold_rule if keeps_rule else None),
        estimators=[(name, estimators[name]) for name in stack.members],
        final_estimator=None,
        passthrough=False,
        strategies={k: v for k, v in settings.strategies.items() if k in stack.members},
    )


def _require_role(parameter: str, option: str, saved_column: Hashable, value: Any) -> None:
    if saved_column is not None and value is None:
        is_array = saved_column in (GROUP_COLUMN, WEIGHT_COLUMN)
        source = "an array" if is_array else f"the column {saved_column!r}, which the data lacks"
        raise SettingError(
            f"refit needs {parameter} ({option}), because fit got {parameter} as {source}."
        )


def _list_columns(X: Any, stack: AnyStack) -> Container[Hashable]:
    if isinstance(X, Files):
        return X.open(stack.schema.names[:1], get_reader_types(stack.schema)).columns
    return list(map(normalize_name, getattr(X, "columns", ())))
