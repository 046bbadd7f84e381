"""Fold rules. To add one, subclass `FoldRule` in a new module."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from daskstack.errors import SettingError
from daskstack.folds.base import FoldRule, Folds
from daskstack.folds.column import ColumnFolds
from daskstack.folds.kfold import Holdout, KFolds
from daskstack.folds.sklearn_splitter import Prefit, SplitterFolds
from daskstack.folds.spatial import SpatialFolds
from daskstack.folds.time import TimeFolds

__all__ = ["ColumnFolds", "FoldRule", "Folds", "SpatialFolds", "TimeFolds", "resolve_fold_rule"]


def resolve_fold_rule(cv: Any) -> FoldRule:
    """Return the rule for a value of the ``cv`` parameter."""
    if isinstance(cv, FoldRule):
        return cv
    if cv is None or (isinstance(cv, str) and cv == "auto"):
        return KFolds(may_stop_early=True)
    if isinstance(cv, str):
        if cv == "prefit":
            return Prefit()
    elif isinstance(cv, Integral):
        return KFolds(int(cv))
    elif isinstance(cv, Real):
        return Holdout(float(cv))
    elif hasattr(cv, "split"):
        return SplitterFolds(cv)
    elif isinstance(cv, Iterable):
        return SplitterFolds(list(cv))
    raise SettingError(
        f"cv={cv!r} is not a fold rule. Use 'auto', a number of folds, a holdout fraction, "
        "TimeFolds, SpatialFolds, ColumnFolds, a scikit-learn splitter, index pairs or 'prefit'."
    )
