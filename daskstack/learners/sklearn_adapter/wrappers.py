"""Inspecting and configuring estimators, also inside pipelines, searches and dask-ml wrappers."""

import copy
import inspect
from typing import Any

from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from daskstack.errors import InputTypeError

BOOSTING_LIBRARIES = ("lightgbm", "xgboost", "catboost")
CATBOOST_COLUMN_PARAMETERS = ("cat_features", "text_features", "embedding_features")
_LIGHTGBM_THREAD_ALIASES = {"num_threads", "num_thread", "nthreads", "nthread"}


def list_nested_estimators(estimator: Any) -> list[Any]:
    """Return the estimator and those among its parameters at any depth, without duplicates."""
    nested = estimator.get_params(deep=True).values() if hasattr(estimator, "get_params") else ()
    unique = {id(value): value for value in (estimator, *nested) if not isinstance(value, type)}
    return [value for value in unique.values() if hasattr(value, "get_params")]


def get_final_step(estimator: Any) -> Any:
    return get_final_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def get_library_name(estimator: Any) -> str:
    """Return the top-level package of the estimator, or of the library class that it extends."""
    packages = [cls.__module__.partition(".")[0] for cls in type(estimator).__mro__]
    return next((p for p in packages if p in (*BOOSTING_LIBRARIES, "dask_ml")), packages[0])


def clone_estimator(estimator: Any) -> Any:
    try:
        return clone(estimator)
    except RuntimeError:
        # CatBoost copies list and dict parameters, which fails the identity check in `clone`.
        if "catboost" not in map(get_library_name, list_nested_estimators(estimator)):
            raise
        return copy.deepcopy(estimator)


def has_method(estimator: Any, method: str) -> bool:
    """dask-ml's wrappers define every method, even if the wrapped estimator lacks it."""
    wrapped = getattr(estimator, "estimator", None) if is_dask_ml(estimator) else None
    return hasattr(estimator, method) and (wrapped is None or has_method(wrapped, method))


def is_class_model(estimator: Any) -> bool:
    if any(has_method(estimator, name) for name in ("predict_proba", "decision_function")):
        return True
    if is_dask_ml(estimator, "ParallelPostFit"):  # which has no tags of a classifier
        return is_class_model(estimator.estimator)
    return hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator)


def is_stack(estimator: Any) -> bool:
    """Match by attribute, since the estimators are a higher layer."""
    return hasattr(estimator, "_get_plain_estimators")


def is_forest(estimator: Any) -> bool:
    is_sklearn = get_library_name(estimator) == "sklearn"
    return is_sklearn and type(estimator).__name__.startswith(("RandomForest", "ExtraTrees"))


def is_dask_ml(estimator: Any, *class_names: str) -> bool:
    """Match by name, since importing dask_ml is slow and replaces Dask's tokenizer."""
    return any(
        cls.__module__.startswith("dask_ml.") and (not class_names or cls.__name__ in class_names)
        for cls in type(estimator).__mro__
    )


def is_dask_glm(estimator: Any) -> bool:
    return is_dask_ml(estimator, "LogisticRegression", "LinearRegression", "PoissonRegression")


def is_dask_incremental(estimator: Any) -> bool:
    return is_dask_ml(estimator, "Incremental", "BaseIncrementalSearchCV")


def is_dask_native(estimator: Any) -> bool:
    """A plain `ParallelPostFit` would collect its training rows in the client."""
    is_post_fit = is_dask_ml(estimator, "ParallelPostFit") and not is_dask_incremental(estimator)
    return is_dask_ml(estimator) and not is_post_fit


def set_thread_count(estimator: Any, thread_count: int = 1) -> None:
    """Set thread counts and silence the boosting libraries, in place and at any depth."""
    for nested in list_nested_estimators(estimator):
        parameters, library = nested.get_params(deep=False), get_library_name(nested)
        is_parallel_forest = thread_count > 1 and is_forest(nested)
        if library == "lightgbm":
            names = {"n_jobs", *parameters.keys() & _LIGHTGBM_THREAD_ALIASES}
            nested.set_params(**dict.fromkeys(names, thread_count))
            if not parameters.keys() & {"verbose", "verbosity"}:
                nested.set_params(verbosity=-1)
        elif library == "catboost":
            nested.set_params(thread_count=thread_count, allow_writing_files=False)
            if not parameters.keys() & {"verbose", "silent", "logging_level"}:
                nested.set_params(silent=True)
        elif library == "dask_ml" and "scheduler" in parameters:
            # A search waits for its subtasks without seceding, which deadlocks busy workers.
            nested.set_params(scheduler="synchronous")
        elif library == "xgboost" or is_parallel_forest or parameters.get("n_jobs"):
            nested.set_params(n_jobs=thread_count)


def get_weight_parameter(estimator: Any, method: str = "fit") -> str | None:
    """Return the keyword argument for sample weights, or None if they are not supported."""
    if isinstance(estimator, Pipeline):
        step_name, final_step = estimator.steps[-1]
        inner = get_weight_parameter(final_step)
        return inner and f"{step_name}__{inner}"
    parameters = inspect.signature(getattr(estimator, method)).parameters
    if "sample_weight" in parameters:
        return "sample_weight"
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    for attribute in ("estimator", "regressor"):
        if hasattr(wrapped := getattr(estimator, attribute, None), method):
            return get_weight_parameter(wrapped, method)
    return "sample_weight"


def get_weight_arguments(estimator: Any, weight: Any, method: str = "fit") -> dict[str, Any]:
    return {} if weight is None else {str(get_weight_parameter(estimator, method)): weight}


def require_weights(name: str, estimator: Any) -> None:
    if get_weight_parameter(estimator) is None:
        raise InputTypeError(
            f"The model {name!r} ({type(estimator).__name__}) does not support sample weights. "
            "Remove it from the stack, or fit without weights and max_train_rows."
        )
