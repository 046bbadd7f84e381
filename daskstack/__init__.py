"""Stacked ensembles for tables too big for one machine, on Dask."""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING, Any

from daskstack.errors import (
    ClusterError,
    DaskStackError,
    DataError,
    ModelFailedWarning,
    SettingError,
    StorageError,
)

if TYPE_CHECKING:
    from daskstack.estimators import (
        BuiltinClassifier,
        BuiltinRegressor,
        StackingClassifier,
        StackingRegressor,
        cross_validate,
        load,
    )
    from daskstack.execution.file_input import Files
    from daskstack.folds import ColumnFolds, SpatialFolds, TimeFolds

__all__ = [
    "BuiltinClassifier",
    "BuiltinRegressor",
    "ClusterError",
    "ColumnFolds",
    "DaskStackError",
    "DataError",
    "Files",
    "ModelFailedWarning",
    "SettingError",
    "SpatialFolds",
    "StackingClassifier",
    "StackingRegressor",
    "StorageError",
    "TimeFolds",
    "cross_validate",
    "load",
]

logging.getLogger("daskstack").addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    # Lazy imports, so that `daskstack --help` loads neither pandas nor scikit-learn.
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("daskstack")
    if name == "mlflow":
        return importlib.import_module("daskstack.mlflow")
    if name not in __all__:
        raise AttributeError(f"module 'daskstack' has no attribute {name!r}")
    module = "folds" if name.endswith("Folds") else "estimators"
    module = "execution.file_input" if name == "Files" else module
    return getattr(importlib.import_module(f"daskstack.{module}"), name)


def __dir__() -> list[str]:
    return __all__
