"""The MLflow flavor of a fitted stack. It requires ``pip install "daskstack[mlflow]"``."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.types import ColSpec, ParamSchema, ParamSpec, TensorSpec
from mlflow.types import Schema as MlflowSchema
from mlflow.types.schema import AnyType

from daskstack.data.schema import Column, Schema
from daskstack.errors import DataError, SettingError, StorageError
from daskstack.estimators import StackingClassifier, StackingRegressor, load
from daskstack.estimators.parameters import PathLike
from daskstack.persistence.versions import get_library_versions

__all__ = ["load_model", "log_model", "save_model"]

FLAVOR_NAME = "daskstack"
_METHODS = ("predict", "predict_proba", "decision_function", "predict_interval", "explain")
_DATA_NAME = "stack"
_MAX_PARAMETER_LENGTH = 6_000
_DEFAULT_COVERAGE = 0.9


def save_model(
    stack: StackingRegressor | StackingClassifier,
    path: PathLike,
    *,
    pyfunc_predict_fn: str = "predict",
    signature: ModelSignature | None = None,
    extra_pip_requirements: Sequence[str] = (),
    mlflow_model: Model | None = None,
    **options: Any,
) -> None:
    """Save a fitted stack as an MLflow model, with a pyfunc form and a signature.

    Parameters
    ----------
    stack : StackingRegressor or StackingClassifier
    path : str or path
        A local directory that is absent or empty.
    pyfunc_predict_fn : str
        The method that the pyfunc form calls, unless a request has the parameter ``method``:
        ``predict``, ``predict_proba``, ``decision_function``, ``predict_interval`` or ``explain``.
    signature : mlflow.models.ModelSignature, optional
        Default: derived from the training columns.
    extra_pip_requirements : list of str
        Packages that your own estimators need, in addition to the default requirements.
    mlflow_model : mlflow.models.Model, optional
        The model description to add the flavor to.
    **options
        Passed to ``mlflow.pyfunc.save_model``: ``input_example``, ``pip_requirements``,
        ``conda_env``, ``code_paths`` and ``metadata``.
    """
    default_signature = _create_signature(stack, pyfunc_predict_fn)
    with tempfile.TemporaryDirectory() as directory:
        stack.save(data_path := Path(directory, _DATA_NAME))
        if options.get("conda_env") is None:
            has_pickle = any(data_path.glob("pickle*"))
            base = options.get("pip_requirements") or _list_requirements(has_pickle)
            base = [f"-r {base}"] if isinstance(base, str) else base
            options["pip_requirements"] = [*base, *extra_pip_requirements]
        elif extra_pip_requirements:
            raise SettingError("Pass either conda_env or extra_pip_requirements, not both.")
        mlflow_model = mlflow_model or Model()
        mlflow_model.add_flavor(FLAVOR_NAME, daskstack_version=metadata.version("daskstack"))
        mlflow.pyfunc.save_model(
            os.fspath(path),
            loader_module=__name__,
            data_path=str(data_path),
            mlflow_model=mlflow_model,
            signature=default_signature if signature is None else signature,
            model_config={"method": pyfunc_predict_fn},
            **options,
        )


def log_model(
    stack: StackingRegressor | StackingClassifier,
    name: str = "model",
    *,
    registered_model_name: str | None = None,
    **options: Any,
) -> ModelInfo:
    """Log a fitted stack with its parameters, leaderboard metrics and HTML report.

    They go to the active run, or to a new one.

    Parameters
    ----------
    stack : StackingRegressor or StackingClassifier
    name : str
        The name of the logged model. The report is the run's artifact ``<name>_report.html``.
    registered_model_name : str, optional
        Also add a version of this name to the model registry.
    **options
        Those of ``save_model``, and ``tags``, ``params`` and ``step`` as in MLflow's flavors.

    Returns
    -------
    mlflow.models.model.ModelInfo
        Its ``model_uri`` loads or serves the model.
    """
    name, metrics = options.pop("artifact_path", name), _collect_metrics(stack)
    parameters = {
        k: str(v)[:_MAX_PARAMETER_LENGTH] for k, v in stack._get_saved_parameters().items()
    }
    active_run = mlflow.active_run()
    with nullcontext(active_run) if active_run else mlflow.start_run() as run:
        # A run's parameters are immutable, so a second stack gets keys of its own.
        logged = mlflow.get_run(run.info.run_id).data.params
        has_conflict = any(logged.get(key, value) != value for key, value in parameters.items())
        prefix = f"{_to_key(name)}." if has_conflict else ""
        mlflow.log_params({prefix + key: value for key, value in parameters.items()})
        info = Model.log(
            artifact_path=None,
            name=name,
            flavor=sys.modules[__name__],
            registered_model_name=registered_model_name,
            stack=stack,
            **options,
        )
        metrics = {prefix + key: value for key, value in metrics.items()}
        mlflow.log_metrics(metrics, options.get("step"), model_id=info.model_id)
        with tempfile.TemporaryDirectory() as directory:
            stack.report(report := Path(directory, f"{name}_report.html"))
            mlflow.log_artifact(str(report))
    return info


def load_model(
    model_uri: PathLike, dst_path: str | None = None, *, allow_pickle: bool = False
) -> StackingRegressor | StackingClassifier:
    """Load the stack itself from an MLflow model.

    Parameters
    ----------
    model_uri : str or path
        A local directory or an MLflow URI, such as ``models:/churn/3``.
    dst_path : str, optional
        An existing directory to download the model to.
    allow_pickle : bool
        As for ``daskstack.load``. It also puts the model's ``code_paths`` on ``sys.path``.

    Returns
    -------
    StackingRegressor or StackingClassifier
    """
    root = Path(mlflow.artifacts.download_artifacts(os.fspath(model_uri), dst_path=dst_path))
    if FLAVOR_NAME not in (flavors := Model.load(root).flavors):
        raise StorageError(f"The MLflow model has no daskstack flavor, only {', '.join(flavors)}.")
    if allow_pickle and (root / "code").is_dir():
        sys.path.insert(0, str(root / "code"))
    return load(root / "data" / _DATA_NAME, allow_pickle)


class _PyfuncModel:
    def __init__(self, stack: StackingRegressor | StackingClassifier, method: str) -> None:
        self._stack, self._method = stack, method

    def get_raw_model(self) -> StackingRegressor | StackingClassifier:
        return self._stack

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        params, schema = params or {}, self._stack._model.schema
        if isinstance(data, pd.DataFrame) and not _has_string_column_names(schema):
            data = data.set_axis(schema.names, axis=1)
        method = params.get("method", self._method)
        coverage = params.get("coverage", _DEFAULT_COVERAGE)
        options = {"coverage": coverage} if method == "predict_interval" else {}
        return _get_method(self._stack, method)(data, **options)


def _load_pyfunc(path: str, model_config: dict[str, Any]) -> _PyfuncModel:
    """The entry point of ``mlflow.pyfunc.load_model``."""
    # Any pyfunc model can name code to run, so MLflow's own setting decides about pickle.
    setting = os.environ.get("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "true")
    stack = load(path, allow_pickle=setting.lower() in ("true", "1"))
    with suppress(DataError):  # an estimator may reject the synthetic row and accept real ones
        stack.warm_up()
    return _PyfuncModel(stack, model_config["method"])


def _get_method(stack: StackingRegressor | StackingClassifier, method: str) -> Any:
    available = [name for name in _METHODS if hasattr(stack, name)]
    if method not in available:
        raise SettingError(f"The method must be one of {', '.join(available)}, not {method!r}.")
    return getattr(stack, method)


def _has_string_column_names(schema: Schema) -> bool:
    return all(isinstance(name, str) for name in schema.names)


def _create_signature(stack: StackingRegressor | StackingClassifier, method: str) -> ModelSignature:
    schema = stack._model.schema
    if schema.container in ("array", "sparse") and schema.is_numeric:
        dtype = np.result_type(*{column.dtype for column in schema.columns})
        inputs: list[Any] = [TensorSpec(dtype, (-1, len(schema.columns)))]
    else:
        names: list[Any] = (
            schema.names if _has_string_column_names(schema) else [None] * len(schema.columns)
        )
        inputs = list(map(ColSpec, map(_get_column_type, schema.columns), names))
    empty = _get_method(stack, method)([])
    if isinstance(empty, pd.DataFrame):
        outputs: list[Any] = [ColSpec("double", str(name)) for name in empty.columns]
    else:
        dtype = np.dtype(str) if empty.dtype.kind in "OU" else empty.dtype
        outputs = [TensorSpec(dtype, (-1, *empty.shape[1:]))]
    parameters = [ParamSpec("method", "string", method)]
    if hasattr(stack, "predict_interval"):
        parameters.append(ParamSpec("coverage", "double", _DEFAULT_COVERAGE))
    return ModelSignature(MlflowSchema(inputs), MlflowSchema(outputs), ParamSchema(parameters))


def _get_column_type(column: Column) -> Any:
    """MLflow casts a request to these types, so a column that a cast could alter is ``any``.

    Its integers truncate fractions and refuse nulls, its booleans read "false" as true, and its
    datetimes refuse time zones. The stack converts and checks such a column itself.
    """
    if column.dtype in ("float64", "float32"):
        return "double"
    return "string" if column.is_stored_as_text else AnyType()


def _list_requirements(has_pickle: bool) -> list[str]:
    versions = get_library_versions(include_optional=has_pickle)
    return [f"{name}=={version}" for name, version in versions.items() if name != "python"]


def _collect_metrics(stack: StackingRegressor | StackingClassifier) -> dict[str, float]:
    """Return the leaderboard's numbers, under keys such as ``lightgbm.loss``."""
    cells = stack.leaderboard_.select_dtypes("number").stack().astype(float)
    cells = cells[np.isfinite(cells)]
    return {".".join(map(_to_key, labels)): value for labels, value in cells.items()}


def _to_key(label: Any) -> str:
    """Replace the characters that MLflow refuses in a key, or reads as a path."""
    return re.sub(r"[^\w\- ]", "_", str(label))[:100]
