"""The estimator that the options and ``--config`` describe. A config file can import code."""

import importlib
import inspect
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from sklearn.pipeline import make_pipeline

from daskstack.errors import DaskStackError, SettingError, format_suggestion
from daskstack.estimators import StackingClassifier, StackingRegressor
from daskstack.estimators.base import AutoStack, BaseStack
from daskstack.estimators.parameters import validate_parameters
from daskstack.folds import ColumnFolds, SpatialFolds, TimeFolds
from daskstack.learners.builtin import NAMES, BuiltinConfig

Options = Mapping[str, Any]
_DIRECT_OPTIONS = ("task", "loss", "power", "max_train_rows", "time_limit")
_MODEL_KEYS = ("task", "loss", "power", "quantile", "threshold", "stack_method", "passthrough")
_SCALAR_KEYS = (*_MODEL_KEYS, "cv", "random_state", "time_limit", "categorical", "max_train_rows")
_ESTIMATOR_KEYS = ("class", "params", "steps")
_FOLD_RULES: dict[str, Any] = {"time": TimeFolds, "spatial": SpatialFolds, "column": ColumnFolds}


def create_estimator(options: Options) -> BaseStack:
    """Return an unfitted estimator, validated so that errors come before the cluster starts."""
    config = read_config(options["config"]) if options["config"] else {}
    signs = {name: _parse_number(sign) for name, sign in options["monotone"].items()}
    quantiles = options["quantile"]
    overrides: dict[str, Any] = {
        **{name: options[name] for name in _DIRECT_OPTIONS},
        "quantile": quantiles[0] if len(quantiles) == 1 else list(quantiles) or None,
        "estimators": [*config.get("estimators", ()), *options["model"]] or None,
        "final_estimator": options["combiner"],
        "cv": _resolve_cv(options, config.get("cv")),
        "threshold": _parse_number(options["threshold"]),
        "categorical": list(options["categorical"]) or None,
        "strategies": config.pop("strategies", {}) | options["strategy"] or None,
        "monotone_constraints": config.pop("monotone_constraints", {}) | signs or None,
        "random_state": options["seed"],
        "checkpoint": options["checkpoint"],
        "storage_options": options["storage_option"],
    }
    parameters = config | {name: value for name, value in overrides.items() if value is not None}
    for name, loss in (("power", "tweedie"), ("quantile", "quantile")):
        if name in parameters and parameters.setdefault("loss", loss) != loss:
            raise SettingError(f"--{name} requires --loss {loss}, not {parameters['loss']}.")
    if unused := set(options["categorical"]).intersection(options["drop"]):
        raise SettingError(f"--categorical {min(unused)!r} has no effect, since --drop names it.")
    stack = _select_estimator_class(parameters.pop("task", None), parameters)(**parameters)
    validate_parameters(stack)
    return stack


def _select_estimator_class(task: str | None, parameters: Mapping[str, Any]) -> type[BaseStack]:
    if task is None and "loss" in parameters:
        task = "classification" if parameters["loss"] == "log_loss" else "regression"
    if task == "regression":
        if "threshold" in parameters:
            raise SettingError("--threshold requires a binary classification, not a regression.")
        return StackingRegressor
    needs_classes = parameters.get("stack_method") in ("predict_proba", "decision_function")
    if task is None and not needs_classes and "threshold" not in parameters:
        return AutoStack
    for name in parameters.keys() & {"power", "quantile"}:
        raise SettingError(f"--{name} requires a regression; a classification uses log_loss.")
    return StackingClassifier


def _parse_number(text: Any) -> Any:
    """Return ``text`` as an int or a float if it is one, and otherwise unchanged."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text or "")
    return text


def _resolve_cv(options: Options, config_cv: Any) -> Any:
    rules = [name for name in ("time", "space", "fold-column") if options[name.replace("-", "_")]]
    if len(rules) > 1:
        raise SettingError(f"Choose one of --{' and --'.join(rules)}.")
    if options["gap"] is not None and not options["time"]:
        raise SettingError("--gap needs --time.")
    if (options["cell_size"] is None) == bool(options["space"]):
        raise SettingError("--space and --cell-size must be used together.")
    cv = _parse_number(options["cv"])
    if options["fold_column"]:
        if cv is not None:
            raise SettingError("--fold-column determines the number of folds; omit --cv.")
        return ColumnFolds(options["fold_column"])
    rule = config_cv if isinstance(config_cv, TimeFolds | SpatialFolds) else None
    if options["time"]:
        rule = TimeFolds(options["time"], gap=_parse_number(options["gap"]) or 0)
    elif options["space"]:
        rule = SpatialFolds(list(options["space"]), options["cell_size"])
    if rule is None:
        return cv
    if cv is None and isinstance(config_cv, int):
        cv = config_cv
    if cv == "auto":
        cv = type(rule).n_splits  # the default, overriding the file's
    return rule if cv is None else replace(rule, n_splits=cv)


def read_config(path: str) -> dict[str, Any]:
    """Return the estimator parameters that the file sets, and its ``task`` if present."""
    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingError(f"Cannot read the configuration {path}: {error}") from error
    _check_keys(
        document, (*_SCALAR_KEYS, "models", "combiner", "folds", "monotone_constraints"), path
    )
    parameters = {key: document[key] for key in _SCALAR_KEYS if key in document}
    if parameters.get("task") not in (None, "regression", "classification"):
        raise SettingError(f"The task in {path} must be 'regression' or 'classification'.")
    if not isinstance(parameters.get("passthrough", False), bool):
        raise SettingError(f"passthrough in {path} must be true or false, without quotes.")
    if "cv" in document and "folds" in document:
        raise SettingError(f"{path} has both cv and [folds]. Keep one.")
    if "models" in document:
        parameters |= _parse_models(_require_table(document["models"], "[models]"))
    if "monotone_constraints" in document:
        signs = _require_table(document["monotone_constraints"], "[monotone_constraints]")
        parameters["monotone_constraints"] = dict(signs)
    if "combiner" in document:
        parameters["final_estimator"] = _parse_combiner(document["combiner"])
    if "folds" in document:
        parameters["cv"] = _parse_folds(_require_table(document["folds"], "[folds]"))
    return parameters


def _parse_models(tables: Mapping[str, Any]) -> dict[str, Any]:
    estimators, strategies = [], {}
    for name, value in tables.items():
        location = f"[models.{name}]"
        table = dict(_require_table(value, location))
        _check_keys(table, (*_ESTIMATOR_KEYS, "builtin", "strategy"), location)
        if "strategy" in table:
            strategies[name] = table.pop("strategy")
        if table.keys() <= {"builtin"}:
            model = table.get("builtin", name)
        elif table.keys() <= {"builtin", "params"} and ("builtin" in table or name in NAMES):
            values = _require_table(table["params"], f"The params of {location}")
            model = BuiltinConfig(table.get("builtin", name), dict(values))
        else:
            model = _build_estimator(table, location)
        estimators.append((name, model))
    return {"estimators": estimators, "strategies": strategies}


def _parse_combiner(value: Any) -> Any:
    if isinstance(value, str):
        return value
    _check_keys(_require_table(value, "[combiner]"), (*_ESTIMATOR_KEYS, "weights"), "[combiner]")
    has_weights = value.keys() == {"weights"}
    return value["weights"] if has_weights else _build_estimator(value, "[combiner]")


def _parse_folds(table: Mapping[str, Any]) -> Any:
    if "class" in table:
        return _build_estimator(table, "[folds]")
    if "rule" not in table:
        rule_keys = {field.name: None for rule in _FOLD_RULES.values() for field in fields(rule)}
        _check_keys(table, ("rule", *rule_keys, "class", "params"), "[folds]")
        raise SettingError(f"[folds] needs a rule ({', '.join(_FOLD_RULES)}) or a splitter class.")
    settings = dict(table)
    rule = settings.pop("rule")
    if str(rule) not in _FOLD_RULES:
        hint = f"{format_suggestion(rule, _FOLD_RULES)} Choose from {', '.join(_FOLD_RULES)}."
        raise SettingError(f"There is no fold rule {rule!r}.{hint}")
    return _instantiate_class(_FOLD_RULES[rule], settings, "[folds]")


def _build_estimator(table: Mapping[str, Any], location: str) -> Any:
    _check_keys(table, _ESTIMATOR_KEYS, location)
    if table.keys() == {"steps"} and isinstance(table["steps"], list) and table["steps"]:
        steps = [_require_table(step, location) for step in table["steps"]]
        return make_pipeline(*(_build_estimator(step, location) for step in steps))
    if "class" not in table or "steps" in table:
        raise SettingError(f"{location} needs a class, with optional params, or a list of steps.")
    parameters = _require_table(table.get("params", {}), f"The params of {location}")
    arguments = {name: _parse_value(value, location) for name, value in parameters.items()}
    return _instantiate_class(_import_class(str(table["class"]), location), arguments, location)


def _parse_value(value: Any, location: str) -> Any:
    """Recursively build an estimator from each table that has ``class`` or ``steps``."""
    if isinstance(value, dict):
        if value.keys() & {"class", "steps"}:
            return _build_estimator(value, location)
        return {key: _parse_value(item, location) for key, item in value.items()}
    if isinstance(value, list):
        items = [_parse_value(item, location) for item in value]
        # TOML has no tuples, but scikit-learn requires them for (name, step) pairs.
        is_named_step = len(items) > 1 and isinstance(items[0], str) and hasattr(items[1], "fit")
        return tuple(items) if is_named_step else items
    return value


def _import_class(path: str, location: str) -> Any:
    module_name, _, name = path.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, TypeError, ValueError) as error:
        raise SettingError(
            f"Cannot import {path!r} in {location}: {error}. Use a full path, such as "
            "sklearn.linear_model.Ridge, of a package that is installed here and on the workers."
        ) from error
    if not hasattr(module, name):
        hint = format_suggestion(name, dir(module))
        raise SettingError(f"{module_name} has no {name!r}, in {location}.{hint}")
    if not callable(cls := getattr(module, name)):
        raise SettingError(f"{path!r} in {location} is not a class.")
    return cls


def _instantiate_class(cls: Any, arguments: Mapping[str, Any], location: str) -> Any:
    location = f"{cls.__name__} in {location}"
    if (valid_keys := _get_parameter_names(cls)) is not None:
        _check_keys(arguments, valid_keys, location)
    signature = inspect.signature(cls).parameters
    # TOML has no tuples, but parameters such as `ngram_range` reject a list.
    tuples = {
        name: tuple(value)
        for name, value in arguments.items()
        if isinstance(value, list) and name in signature and type(signature[name].default) is tuple
    }
    try:
        return cls(**{**arguments, **tuples})
    except DaskStackError:
        raise
    except (TypeError, ValueError) as error:
        raise SettingError(f"Cannot construct {location}: {error}") from error


def _get_parameter_names(cls: Any) -> list[str] | None:
    """Return the constructor's keyword names, or None if it accepts any keyword."""
    parameters = inspect.signature(cls).parameters
    if cls.__module__.startswith("lightgbm"):
        # LightGBM silently ignores a misspelt keyword.
        from daskstack.learners.lightgbm.model import get_parameter_aliases

        return [*parameters, *get_parameter_aliases()]
    if cls.__module__.startswith("xgboost"):
        return [*parameters, *cls().get_params()]
    kinds = {parameter.kind for parameter in parameters.values()}
    return None if inspect.Parameter.VAR_KEYWORD in kinds else [*parameters]


def _require_table(value: Any, location: str) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise SettingError(f"{location} must be a table such as [models.ridge], not {value!r}.")
    return value


def _check_keys(table: Mapping[str, Any], valid_keys: Collection[str], location: str) -> None:
    for key in table:
        if key not in valid_keys:
            hint = format_suggestion(key, valid_keys)
            if len(valid_keys) <= 20:
                hint += f" The keys are {', '.join(valid_keys)}."
            raise SettingError(f"Unknown key {key!r} for {location}.{hint}")
