"""The built-in models as scikit-learn estimators, whose parameters users can set and search."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import _num_samples, check_is_fitted

import daskstack
from daskstack.learners import builtin
from daskstack.learners.builtin import BuiltinConfig

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_FITTED_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "classes_")
# The holdout only chooses the rounds of the refit. A smaller table cannot spare one.
_HOLDOUT_FRACTION, _MIN_HOLDOUT_ROWS = 0.1, 1_000


class BuiltinEstimator(BaseEstimator):
    def __init__(self, name: str = "lightgbm", **parameters: Any) -> None:
        self.name, self._parameters = name, parameters

    def __getattr__(self, attribute: str) -> Any:
        if not attribute.startswith("_") and "name" in vars(self):
            parameters = self.get_params()
            if attribute in parameters:
                return parameters[attribute]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute == "name" or attribute.startswith("_") or attribute.endswith("_"):
            super().__setattr__(attribute, value)
        else:
            self.set_params(**{attribute: value})

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        values = "".join(f", {k}={v!r}" for k, v in self._to_config().parameters.items())
        return f"{type(self).__name__}({self.name!r}{values})"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return ``name`` and the model's parameters. None means chosen for the table."""
        is_known = self.name in builtin.NAMES
        declared = builtin.get_learner_class(self.name).parameters if is_known else ()
        return {"name": self.name} | dict.fromkeys(declared) | self._parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters under any of their aliases. An unknown one raises ``SettingError``."""
        name = parameters.pop("name", self.name)
        learner_class, values = builtin.get_learner_class(name), self._to_config().parameters
        replaced = {learner_class.resolve_parameter(key, name) for key in parameters}
        values = {
            key: value
            for key, value in values.items()
            if learner_class.resolve_parameter(key, name) not in replaced
        }
        self.name, self._parameters = name, values | parameters
        return self

    def _to_config(self) -> BuiltinConfig:
        """Return the name and the parameters that are set, as plain data."""
        return BuiltinConfig(
            self.name, {k: v for k, v in self._parameters.items() if v is not None}
        )

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train this model alone, on a table in memory.

        Parameters
        ----------
        X : pandas DataFrame, NumPy array or sparse matrix
        y, sample_weight : series or array

        Returns
        -------
        self
        """
        has_classes = is_classifier(self)
        stack_class = daskstack.StackingClassifier if has_classes else daskstack.StackingRegressor
        cv = _HOLDOUT_FRACTION if _num_samples(X) >= _MIN_HOLDOUT_ROWS else 2
        stack = stack_class([(self.name, self._to_config())], "average", cv=cv)
        self.stack_: Any = stack.fit(X, y, sample_weight=sample_weight)
        for attribute in _FITTED_ATTRIBUTES:
            self.__dict__.pop(attribute, None)
            if attribute in vars(stack):
                setattr(self, attribute, getattr(stack, attribute))
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the target."""
        check_is_fitted(self)
        return self.stack_.predict(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


class BuiltinRegressor(RegressorMixin, BuiltinEstimator):
    """A built-in model with parameters: a member of a stack, or a regressor by itself.

    In a stack it trains under the stack's loss, with every strategy of the built-in model. By
    itself it minimizes the squared error.

    Parameters
    ----------
    name : str
        A built-in model, such as ``"lightgbm"``, ``"linear"`` or ``"network"``.
    **parameters
        Those of that model, which ``get_params`` lists. None: chosen for the table.

    Attributes
    ----------
    stack_ : StackingRegressor
        After ``fit``, a stack of this model alone.

    Examples
    --------
    >>> from daskstack import BuiltinRegressor, StackingRegressor
    >>> stumps = BuiltinRegressor("lightgbm", num_leaves=2)
    >>> StackingRegressor(["default", ("stumps", stumps)]).get_params()["stumps__num_leaves"]
    2
    """


class BuiltinClassifier(ClassifierMixin, BuiltinEstimator):
    """A built-in model with parameters: a member of a stack, or a classifier by itself.

    Parameters
    ----------
    name : str
        A built-in model, such as ``"lightgbm"``, ``"linear"`` or ``"network"``.
    **parameters
        Those of that model, which ``get_params`` lists. None: chosen for the table.

    Attributes
    ----------
    classes_ : ndarray
    stack_ : StackingClassifier
        After ``fit``, a stack of this model alone.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskstack import BuiltinClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> BuiltinClassifier("lightgbm", num_leaves=4).fit(X, y).predict(X[[0, 75, 149]]).tolist()
    [0, 1, 2]
    """

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict the probability of each of ``classes_``."""
        check_is_fitted(self)
        return self.stack_.predict_proba(X)


def to_builtin_estimator(model: Any, has_classes: bool | None) -> Any:
    """Convert a built-in model's name or `BuiltinConfig`. Any other model is unchanged."""
    model = BuiltinConfig(model) if isinstance(model, str) and model in builtin.NAMES else model
    if not isinstance(model, BuiltinConfig):
        return model
    estimator_class = BuiltinClassifier if has_classes else BuiltinRegressor
    return estimator_class(model.name, **model.parameters)


def to_plain_entries(estimators: Any) -> Any:
    """Return the `estimators` parameter with a `BuiltinConfig` for each built-in estimator."""

    def convert_entry(entry: Any) -> Any:
        match entry:
            case [name, BuiltinEstimator() as model]:
                return name, model._to_config()
        return entry

    is_list = isinstance(estimators, list | tuple)
    return type(estimators)(map(convert_entry, estimators)) if is_list else estimators
