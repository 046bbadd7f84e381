"""The scikit-learn estimators: the entry point of both the Python API and the command line."""

from typing import Any

from daskstack.estimators.base import cross_validate
from daskstack.estimators.builtin_models import BuiltinClassifier, BuiltinRegressor
from daskstack.estimators.classifier import StackingClassifier
from daskstack.estimators.parameters import PathLike
from daskstack.estimators.regressor import StackingRegressor
from daskstack.persistence.directory import Directory
from daskstack.persistence.model_io import SkippedPickle, load_model

__all__ = [
    "BuiltinClassifier",
    "BuiltinRegressor",
    "StackingClassifier",
    "StackingRegressor",
    "cross_validate",
    "load",
]


def load(
    path: PathLike, allow_pickle: bool = False, storage_options: dict[str, Any] | None = None
) -> StackingRegressor | StackingClassifier:
    """Load a stack that ``save`` or ``daskstack fit`` wrote.

    Parameters
    ----------
    path : str or path
        A local directory or an fsspec URL.
    allow_pickle : bool
        Required if the stack contains estimators other than built-in, LightGBM and least-squares
        ones. Unpickling can run arbitrary code, so load only trusted models.
    storage_options : dict, optional
        Passed to fsspec.

    Returns
    -------
    StackingRegressor or StackingClassifier
    """
    directory = Directory.from_path(path, storage_options)
    fitted, summaries, parameters = load_model(directory, allow_pickle)
    stack = StackingClassifier() if fitted.task.is_classification else StackingRegressor()
    for name in parameters.keys() & stack.get_params(deep=False):
        if not isinstance(parameters[name], SkippedPickle):
            setattr(stack, name, parameters[name])
    models = stack.named_estimators.items()
    stack.set_params(**{name: "drop" for name, model in models if isinstance(model, SkippedPickle)})
    stack._set_fitted_state(fitted, summaries)
    return stack
