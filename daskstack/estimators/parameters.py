"""The parameters that all stacks share, scikit-learn's protocol for them, and their validation."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Bunch, Tags, check_random_state, get_tags

from daskstack.data.tables import normalize_name
from daskstack.errors import SettingError
from daskstack.estimators.builtin_models import (
    BuiltinEstimator,
    to_builtin_estimator,
    to_plain_entries,
)
from daskstack.folds import resolve_fold_rule
from daskstack.folds.sklearn_splitter import Prefit
from daskstack.learners import builtin
from daskstack.learners.factory import (
    DEFAULT_LIBRARY,
    METHODS,
    is_default_library,
    parse_estimators,
)
from daskstack.learners.sklearn_adapter.inner_splits import RuleSplitter
from daskstack.limits import MAX_QUANTILES
from daskstack.numerics.losses import Loss, SquaredError, create_regression_loss
from daskstack.persistence.checkpoint import Checkpoint
from daskstack.redaction import redact_credentials, redact_options
from daskstack.stacking.preparation import FitSettings

if TYPE_CHECKING:
    from distributed import Client
    from sklearn.model_selection import BaseCrossValidator

    from daskstack.folds import FoldRule

PathLike: TypeAlias = str | os.PathLike[str]
CrossValidation: TypeAlias = "str | float | FoldRule | BaseCrossValidator | Iterable[Any]"
DEFAULT_POWER, DEFAULT_QUANTILE = 1.5, 0.5
# A smaller random sample can leave a fold without training rows.
_MIN_TRAIN_ROWS = 20


class _RedactedOptions(dict[str, Any]):
    def __repr__(self) -> str:
        return repr(redact_options(self))


class _RedactedUrl(str):
    def __repr__(self) -> str:
        return repr(redact_credentials(str(self)))


@dataclass(eq=False, repr=False)
class StackParameters(BaseEstimator):
    _is_classifier: ClassVar[bool | None] = None  # None: inferred from the target

    estimators: Sequence[str | tuple[str, BaseEstimator | str]] | None = None
    final_estimator: str | Mapping[str, float] | BaseEstimator | None = None
    _: KW_ONLY
    cv: CrossValidation = "auto"
    stack_method: str = "auto"
    passthrough: bool = False
    n_jobs: int | None = None
    verbose: int = 0
    random_state: int | np.random.RandomState | None = 0
    time_limit: float | None = None
    checkpoint: PathLike | None = None
    client: Client | None = None
    categorical: Sequence[Hashable] | None = None
    monotone_constraints: Mapping[Hashable, int] | None = None
    max_train_rows: int | None = None
    strategies: Mapping[str, str] | None = None
    storage_options: dict[str, Any] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        # The values redact themselves, because a Pipeline's repr bypasses its steps' __repr__.
        if name == "storage_options" and isinstance(value, Mapping):
            value = _RedactedOptions(value)
        elif name == "checkpoint" and isinstance(value, str) and "://" in value:
            value = _RedactedUrl(value)
        super().__setattr__(name, value)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with ``deep``, also each base model and ``name__parameter``."""
        parameters = super().get_params(deep=deep)
        for name, estimator in self._get_settable_models().items() if deep else ():
            parameters[name] = estimator
            if hasattr(estimator, "get_params") and not isinstance(estimator, type):
                parameters |= {f"{name}__{k}": v for k, v in estimator.get_params().items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters. A base model's name replaces that model; ``"drop"`` excludes it."""
        self.estimators = parameters.pop("estimators", self.estimators)
        if parameters.keys() <= set(self._get_param_names()):
            for name, value in parameters.items():  # without importing the built-in learners
                setattr(self, name, value)
            return self
        for name, model in self._get_settable_models().items():
            prefix, updated = f"{name}__", parameters.pop(name, model)
            keys = [key for key in parameters if key.startswith(prefix)]
            if isinstance(to_builtin_estimator(updated, None), BuiltinEstimator):
                # A copy, so that a comparison with `model` shows whether anything has changed.
                values = {key.removeprefix(prefix): parameters.pop(key) for key in keys}
                updated = to_builtin_estimator(updated, self._is_classifier)
                updated = clone(updated).set_params(**values)
                if (
                    isinstance(model, BuiltinEstimator)
                    and model._to_config() == updated._to_config()
                ):
                    continue
            if updated is not model:
                self._replace_model(name, updated)
        return super().set_params(**parameters)

    @property
    def named_estimators(self) -> Bunch:
        """The unfitted base models that ``estimators`` lists, by name."""
        models = {k: v for k, v in self._get_entries().items() if not is_default_library(k, v)}
        return Bunch(**{k: to_builtin_estimator(v, self._is_classifier) for k, v in models.items()})

    def _get_plain_estimators(self) -> Any:
        return to_plain_entries(self.estimators)

    def _get_entries(self) -> dict[str, Any]:
        entries = [DEFAULT_LIBRARY] if self.estimators is None else self.estimators
        entries = entries if isinstance(entries, list | tuple) else ()
        pairs = [(entry, entry) if isinstance(entry, str) else entry for entry in entries]
        return {p[0]: p[1] for p in pairs if isinstance(p, list | tuple) and len(p) == 2}

    def _get_settable_models(self) -> dict[str, Any]:
        """Also has every model that the default library can contain, if the stack uses it."""
        has_library = any(is_default_library(*entry) for entry in self._get_entries().items())
        names = builtin.NAMES if has_library else ()
        library = {name: to_builtin_estimator(name, self._is_classifier) for name in names}
        return library | self.named_estimators

    def _replace_model(self, name: str, model: Any) -> None:
        entries = self._get_entries() | {name: model}
        self.estimators = [k if is_default_library(k, v) else (k, v) for k, v in entries.items()]

    def __sklearn_clone__(self) -> Self:
        # A client cannot be copied, and prefit models must stay fitted.
        is_prefit = isinstance(self.cv, str) and self.cv == "prefit"
        shared = ("client", "estimators") if is_prefit else ("client",)
        parameters = self.get_params(deep=False).items()
        copy = type(self)(**{k: v if k in shared else clone(v, safe=False) for k, v in parameters})
        for attribute in vars(self).keys() & {"_sklearn_output_config", "_metadata_request"}:
            setattr(copy, attribute, deepcopy(getattr(self, attribute)))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__()) | {"client": None}
        return state | {"_arrays": None} if "_arrays" in state else state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        models = self.named_estimators.values()
        inputs = [get_tags(m).input_tags for m in models if hasattr(m, "__sklearn_tags__")]
        tags.input_tags.allow_nan = all(input_tags.allow_nan for input_tags in inputs)
        tags.input_tags.sparse = all(input_tags.sparse for input_tags in inputs)
        tags.target_tags.required = True
        return tags


def validate_parameters(stack: StackParameters, y: Any = None) -> FitSettings:
    """Return the settings of a fit. A parameter that is invalid or would be ignored is refused.

    `y` identifies the rows of a stack that trains inside another.
    """
    parameters = stack.get_params(deep=False)

    def check_parameter(name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise SettingError(f"Parameter {name} must be {expected}, not {parameters[name]!r}.")

    estimators = stack._get_plain_estimators()
    for name, model in parse_estimators(estimators):
        if isinstance(model, StackParameters):
            validate_parameters(model)
        if name in parameters:
            raise SettingError(f"Rename the model {name!r}: a parameter has that name.")
    methods = ("auto", "predict") if stack._is_classifier is False else ("auto", *METHODS)
    check_parameter("stack_method", stack.stack_method in methods, f"one of {', '.join(methods)}")
    check_parameter("passthrough", stack.passthrough in (True, False), "True or False")
    check_parameter("verbose", isinstance(stack.verbose, Integral | None), "an integer")
    threshold = parameters.get("threshold")
    is_valid = _is_in_range(threshold, 0, 1) or threshold in (None, "f1")
    check_parameter("threshold", is_valid, 'between 0 and 1, or "f1"')
    seconds, rows, n_jobs = stack.time_limit, stack.max_train_rows, stack.n_jobs
    is_valid = seconds is None or (_is_in_range(seconds, 0, np.inf) and seconds > 0)
    check_parameter("time_limit", is_valid, "a positive number or None")
    is_valid = rows is None or _is_in_range(rows, _MIN_TRAIN_ROWS, 2**63)
    check_parameter("max_train_rows", is_valid, f"at least {_MIN_TRAIN_ROWS}, or None")
    is_valid = n_jobs is None or (isinstance(n_jobs, Integral) and n_jobs != 0)
    check_parameter("n_jobs", is_valid, "a nonzero number of threads, or None")
    check_parameter("strategies", isinstance(stack.strategies, Mapping | None), "a dict or None")
    signs = {} if stack.monotone_constraints is None else stack.monotone_constraints
    is_valid = isinstance(signs, Mapping) and all(map(_is_sign, signs.values()))
    check_parameter("monotone_constraints", is_valid, "a dict from feature names to 1, -1 or 0")
    is_valid = isinstance(stack.random_state, Integral | np.random.RandomState | None)
    check_parameter("random_state", is_valid, "an integer, a RandomState or None")
    if not isinstance(stack.storage_options, Mapping | None):  # the value may hold credentials
        raise SettingError("Parameter storage_options must be a dict or None.")
    if stack._is_classifier:
        check_parameter("loss", parameters["loss"] == "log_loss", '"log_loss" for a classifier')
    cv = stack.cv.to_fold_rule(y) if isinstance(stack.cv, RuleSplitter) else stack.cv
    if isinstance(fold_rule := resolve_fold_rule(cv), Prefit):
        for name in ("max_train_rows", "strategies"):
            check_parameter(name, not parameters[name], "None with cv='prefit'")
    checkpoint, categorical = stack.checkpoint, stack.categorical
    if isinstance(categorical, str) or not isinstance(categorical, Iterable):
        categorical = [] if categorical is None else [categorical]
    if not isinstance(seed := stack.random_state, Integral):
        seed = check_random_state(seed).randint(np.iinfo(np.int32).max)
    return FitSettings(
        is_classifier=stack._is_classifier,
        loss=_create_loss(parameters) if stack._is_classifier is False else SquaredError(),
        fold_rule=fold_rule,
        estimators=estimators,
        final_estimator=stack.final_estimator,
        stack_method=stack.stack_method,
        passthrough=bool(stack.passthrough),
        seed=int(seed) % 2**31,
        time_limit=seconds,
        checkpoint=None if checkpoint is None else Checkpoint(checkpoint, stack.storage_options),
        categorical=tuple(map(normalize_name, categorical)),
        strategies=dict(stack.strategies or {}),
        max_train_rows=None if rows is None else int(rows),
        threshold=threshold,
        quantiles=_parse_quantiles(parameters.get("quantile")),
        monotone_constraints={normalize_name(k): int(sign) for k, sign in signs.items() if sign},
    )


def _is_in_range(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high


def _is_sign(value: Any) -> bool:
    return _is_in_range(value, -1, 1) and value == int(value)


def _parse_quantiles(value: Any) -> tuple[float, ...]:
    """Return the levels in a list, or nothing if `value` is a single level."""
    if not isinstance(value, list | tuple) and not np.ndim(value):
        return ()
    are_levels = all(_is_in_range(level, 0, 1) and 0 < level < 1 for level in value)
    if not (are_levels and 0 < len(set(value)) == len(value) <= MAX_QUANTILES):
        raise SettingError(
            f"A list as quantile must have 1 to {MAX_QUANTILES} distinct numbers between 0 and 1, "
            f"not {value!r}."
        )
    return tuple(map(float, value))


def _create_loss(parameters: Mapping[str, Any]) -> Loss:
    quantile = (*_parse_quantiles(parameters["quantile"]), parameters["quantile"])[0]
    loss = create_regression_loss(parameters["loss"], parameters["power"], quantile)
    owners = [("power", DEFAULT_POWER, "tweedie"), ("quantile", DEFAULT_QUANTILE, "quantile")]
    for name, default, required_loss in owners:
        if loss.name != required_loss and not np.array_equal(parameters[name], default):
            raise SettingError(
                f"Parameter {name}={parameters[name]!r} has no effect with loss={loss.name!r}. "
                f"Set loss={required_loss!r}, or leave {name} at its default of {default}."
            )
    return loss
