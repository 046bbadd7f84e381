"""Converting class labels and feature columns to the form that an estimator's library accepts."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from daskstack.data.features import Features
from daskstack.data.schema import Column, Schema
from daskstack.data.tables import Table
from daskstack.data.values import factorize_as_text
from daskstack.learners.lightgbm.model import sanitize_names
from daskstack.learners.sklearn_adapter import wrappers

_LABEL_PARAMETERS = ("pos_label", "labels", "constant", "class_names")
_LABEL_KEYED_PARAMETERS = ("class_weight", "class_weights", "sampling_strategy")
_BINARY_SCORERS = ("f1", "precision", "recall", "jaccard", "average_precision")  # pos_label=1


def select_fit_labels(estimator: Any, classes: np.ndarray | None) -> np.ndarray | None:
    """Return the training label of each class code, or None if no parameter names a class.

    Parameters may also name class codes, as scikit-learn's stacking estimators require.
    """
    nested = wrappers.list_nested_estimators(estimator)
    if classes is None or any(
        wrappers.get_library_name(each) == "xgboost" or wrappers.is_dask_glm(each)
        for each in nested
    ):
        return None  # these libraries accept only class codes
    named = {label for each in nested for label in _find_labels(each.get_params(deep=False))}
    if not named:
        return None
    names_codes = named <= set(range(len(classes))) and not named <= set(classes.tolist())
    # CatBoost rejects class weights for boolean labels, and True == 1 as a key.
    return np.arange(len(classes)) if names_codes or classes.dtype == bool else classes


def _find_labels(parameters: Mapping[str, Any]) -> Iterator[Any]:
    for path, value in parameters.items():
        name = path.rpartition("__")[2]
        if name in _LABEL_KEYED_PARAMETERS and isinstance(value, Mapping):
            yield from value
        elif name in _LABEL_PARAMETERS and value is not None:
            yield from np.ravel(value).tolist()
        elif name == "scoring":
            for scorer in value.values() if isinstance(value, Mapping) else np.ravel(value):
                default = {"pos_label": 1} if scorer in _BINARY_SCORERS or callable(scorer) else {}
                yield from _find_labels(default | getattr(scorer, "_kwargs", {}))
        elif name in ("param_grid", "param_distributions", "parameters"):
            grids = value if isinstance(value, list) else [value]
            for grid in (grid for grid in grids if isinstance(grid, Mapping)):
                for key, candidates in grid.items():
                    for candidate in candidates if isinstance(candidates, list | tuple) else ():
                        yield from _find_labels({key: candidate})


class ClassEncoder:
    """Maps the stack's class codes to the target values of one fit."""

    def __init__(self, codes: np.ndarray, fit_labels: np.ndarray | None) -> None:
        """`codes` are the sorted codes that occur in the training rows."""
        self._codes, self._fit_labels = codes, fit_labels
        # XGBoost requires consecutive integers, even if the rows lack a class.
        self.labels = np.arange(len(codes)) if fit_labels is None else fit_labels[codes]

    def encode_target(self, y: np.ndarray) -> np.ndarray:
        return self.labels[np.searchsorted(self._codes, y)]

    def drop_absent_weights(self, estimator: Any) -> None:
        """Remove the weights of classes that the rows lack, which the libraries reject."""
        if self._fit_labels is None or len(self._codes) == len(self._fit_labels):
            return
        absent = set(np.delete(self._fit_labels, self._codes).tolist())
        for nested in wrappers.list_nested_estimators(estimator):
            for name, value in nested.get_params(deep=False).items():
                if name in _LABEL_KEYED_PARAMETERS and isinstance(value, Mapping):
                    nested.set_params(**{name: {k: v for k, v in value.items() if k not in absent}})

    def get_class_codes(self, estimator: Any) -> np.ndarray:
        """Return the code of each output column. CatBoost orders them as in `class_weights`."""
        if self._fit_labels is None or not hasattr(estimator, "classes_"):
            return self._codes
        return self._codes[pd.Index(self.labels).get_indexer(estimator.classes_)]


def requires_category_codes(estimator: Any, schema: Schema) -> bool:
    """An unwrapped LightGBM estimator gets the same encoding as on its fast path."""
    return wrappers.get_library_name(estimator) == "lightgbm" and not schema.is_numeric


def prepare_table(estimator: Any, features: Features) -> Table:
    schema, consumers = features.schema, _find_consumers(estimator)
    if schema.is_numeric and any(map(wrappers.is_dask_glm, consumers)):
        return features.to_matrix()  # these accept no DataFrames
    libraries = set(map(wrappers.get_library_name, consumers))
    if schema.container == "frame" and libraries == {"catboost"}:
        return _prepare_catboost_frame(consumers[0], features)
    if schema.is_numeric or not libraries <= {"lightgbm", "xgboost"}:
        return features.to_table()
    uses_codes = requires_category_codes(estimator, schema)
    accepts_categories = all(getattr(each, "enable_categorical", True) for each in consumers)
    # XGBoost checks names at prediction, so they change only if a library rejects them.
    rejected = r'[",:<\[\]{}]' if "lightgbm" in libraries else r"[<\[\]]"
    should_rename = uses_codes or re.search(rejected, "".join(map(str, schema.names)))
    names, columns = sanitize_names(schema.names) if should_rename else schema.names, {}
    for name, column in zip(names, schema.columns, strict=True):
        values: Any = features.get_column(column.name)
        is_category_dtype = column.dtype == "category" and not uses_codes
        if accepts_categories and (column.is_categorical or is_category_dtype):
            text = column.categories if is_category_dtype else column.vocabulary
            categories = range(len(text)) if uses_codes else list(text)
            codes = np.nan_to_num(values, nan=-1).astype(np.int32)  # unseen values are missing
            values = pd.Categorical.from_codes(codes, categories, column.ordered)
        columns[name] = values
    return pd.DataFrame(columns, copy=False)


def declare_categorical_columns(estimator: Any, schema: Schema) -> None:
    """Add the text columns to CatBoost's `cat_features`, in place."""
    for consumer in _find_consumers(estimator) if schema.container == "frame" else ():
        if wrappers.get_library_name(consumer) != "catboost":
            continue
        declared = _get_declared_columns(consumer, schema, *wrappers.CATBOOST_COLUMN_PARAMETERS)
        added = [c for c in schema.columns if c.kind == "text" and c not in declared]
        if columns := _get_declared_columns(consumer, schema, "cat_features") + added:
            # Unlike a list, a tuple survives `clone`, which a search calls.
            consumer.set_params(cat_features=tuple(column.name for column in columns))


def _find_consumers(estimator: Any) -> list[Any]:
    """Return the innermost estimators that receive the input table unchanged."""
    if isinstance(estimator, Pipeline):
        return _find_consumers(estimator.steps[0][1])
    if wrappers.is_stack(estimator):  # which converts the table for each of its members
        return [estimator]
    attributes = getattr(estimator, "__dict__", {})
    wrapped = [attributes.get("estimator"), attributes.get("regressor")]
    if isinstance(pairs := attributes.get("estimators"), list):
        wrapped += [pair[-1] for pair in pairs if isinstance(pair, tuple)]
    inner = [each for each in wrapped if hasattr(each, "fit")]
    return [consumer for each in inner for consumer in _find_consumers(each)] or [estimator]


def _get_declared_columns(catboost_model: Any, schema: Schema, *parameters: str) -> list[Column]:
    values = catboost_model.get_params()
    keys = [key for name in parameters for key in values.get(name, ())]
    return [schema.by_name[key] if isinstance(key, str) else schema.columns[key] for key in keys]


def _prepare_catboost_frame(catboost_model: Any, features: Features) -> pd.DataFrame:
    schema, frame = features.schema, features.to_table().copy(deep=False)
    categorical = _get_declared_columns(catboost_model, schema, "cat_features", "text_features")
    for column in categorical:
        # CatBoost rejects nulls and floats here. It hashes True, 1 and "1" to one category.
        values = frame[column.name]
        values = values.astype("Int8") if column.kind == "boolean" else values
        codes, text = factorize_as_text(values)
        frame[column.name] = pd.Series(np.append(text.to_numpy(object), "")[codes], dtype=object)
    for column in schema.columns:
        if column.kind in ("date", "duration") and column not in categorical:
            frame[column.name] = features.get_column(column.name)
    return frame
