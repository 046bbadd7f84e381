"""Converts scikit-learn's fitted trees, forests and gradient boosting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from daskstack.trees.forest import Forest

# Link class name -> (inverse link, scale applied before it).
_LINKS = {
    "IdentityLink": ("identity", 1.0),
    "LogLink": ("exp", 1.0),
    "LogitLink": ("sigmoid", 1.0),
    "HalfLogitLink": ("sigmoid", 2.0),
    "MultinomialLogit": ("softmax", 1.0),
}


class _Nodes(NamedTuple):
    """One tree as scikit-learn numbers it: splits and leaves together, parents first."""

    is_leaf: np.ndarray
    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    cover: np.ndarray
    values: np.ndarray


def from_sklearn(estimator: object) -> Forest | None:
    """Convert a fitted tree model, or return None for any other class, subclasses included."""
    if not type(estimator).__module__.startswith(("sklearn.tree.", "sklearn.ensemble.")):
        return None
    family = type(estimator).__name__.removesuffix("Regressor").removesuffix("Classifier")
    converters = {
        **dict.fromkeys(("DecisionTree", "ExtraTree", "RandomForest", "ExtraTrees"), _convert_mean),
        "GradientBoosting": _convert_gbm,
        "HistGradientBoosting": _convert_histogram_gbm,
    }
    try:
        return converters[family](estimator)
    except (AttributeError, KeyError):
        # Another class, an unfitted model, or a version with different private attributes.
        return None


def _convert_mean(model: Any) -> Forest | None:
    estimators = getattr(model, "estimators_", [model])
    n_classes = getattr(model, "n_classes_", None)
    if model.n_outputs_ != 1 or n_classes == 1:
        return None
    outputs = slice(1, 2) if n_classes == 2 else slice(None)
    trees = [_read_nodes(item.tree_, item.tree_.value[:, 0, outputs]) for item in estimators]
    forest = _join_trees(trees, model.n_features_in_, np.zeros(trees[0].values.shape[1]))
    accepts_nan = estimators[0].__sklearn_tags__().input_tags.allow_nan
    return replace(_cast_to_float32(forest), scale=1 / len(trees), accepts_nan=accepts_nan)


def _convert_gbm(model: Any) -> Forest | None:
    if model.init not in (None, "zero"):
        return None
    trees = [
        _read_nodes(item.tree_, model.learning_rate * item.tree_.value[:, 0])
        for item in model.estimators_.ravel()
    ]
    start = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    forest = _cast_to_float32(_join_trees(trees, model.n_features_in_, start))
    return replace(_set_link(forest, model), accepts_nan=False)


def _convert_histogram_gbm(model: Any) -> Forest | None:
    # With categorical features it recodes the raw values, which the scorer never sees.
    if model._preprocessor is not None or len(getattr(model, "classes_", (0, 1))) < 2:
        return None
    fields = ("left", "right", "feature_idx", "num_threshold", "missing_go_to_left", "count")
    tables = [predictor.nodes for iteration in model._predictors for predictor in iteration]
    trees = [
        _Nodes._make([nodes["is_leaf"] > 0, *(nodes[f] for f in fields), nodes["value"][:, None]])
        for nodes in tables
    ]
    return _set_link(_join_trees(trees, model.n_features_in_, model._baseline_prediction[0]), model)


def _read_nodes(tree: Any, values: np.ndarray) -> _Nodes:
    left, right, missing_left = tree.children_left, tree.children_right, tree.missing_go_to_left
    cover = tree.weighted_n_node_samples
    return _Nodes(left < 0, left, right, tree.feature, tree.threshold, missing_left, cover, values)


def _join_trees(trees: Sequence[_Nodes], n_features: int, start: np.ndarray) -> Forest:
    parts = []
    n_splits = n_leaves = 0
    for tree in trees:
        splits, leaves = np.flatnonzero(~tree.is_leaf), np.flatnonzero(tree.is_leaf)
        reference = np.empty(len(tree.is_leaf), np.int32)
        reference[splits] = n_splits + np.arange(len(splits))
        reference[leaves] = ~(n_leaves + np.arange(len(leaves)))
        n_splits, n_leaves = n_splits + len(splits), n_leaves + len(leaves)
        children = np.column_stack([reference[tree.left[splits]], reference[tree.right[splits]]])
        conditions = tree.feature[splits], tree.threshold[splits], tree.missing_left[splits]
        parts.append((children, *conditions, tree.cover[leaves], tree.values[leaves]))
    arrays = map(np.concatenate, zip(*parts, strict=True))
    children, feature, threshold, missing_left, cover, values = arrays
    return Forest(
        n_features=int(n_features),
        n_leaves=np.array([tree.is_leaf.sum() for tree in trees], np.int32),
        output=np.arange(len(trees), dtype=np.int32) % (len(start) // values.shape[1]),
        children=children,
        feature=feature.astype(np.int32),
        threshold=threshold,
        missing_right=missing_left == 0,
        zero_is_missing=np.zeros(n_splits, bool),
        category_bounds=np.zeros(n_splits + 1, np.int32),
        categories=np.empty(0, np.int32),
        values=values,
        start=np.array(start, np.float64),
        cover=cover,
    )


def _set_link(forest: Forest, model: Any) -> Forest:
    inverse_link, scale = _LINKS[type(model._loss.link).__name__]
    return replace(forest, inverse_link=inverse_link, scale=scale)


def _cast_to_float32(forest: Forest) -> Forest:
    """Raise each threshold to the largest float64 whose float32 rounding does not exceed it."""
    with np.errstate(over="ignore"):
        below = forest.threshold.astype(np.float32)
        below = np.where(below > forest.threshold, np.nextafter(below, -np.inf), below)
        middle = (below.astype(np.float64) + np.nextafter(below, np.inf)) / 2
        rounds_up = middle.astype(np.float32) > below
    threshold = np.where(rounds_up, np.nextafter(middle, -np.inf), middle)
    return replace(forest, threshold=threshold, float32=True, accepts_inf=False)
