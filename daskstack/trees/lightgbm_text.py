"""Parses LightGBM's model text."""

import re

import numpy as np

from daskstack.trees.forest import ZERO_THRESHOLD, Forest

_REGRESSIONS = ("regression", "regression_l1", "huber", "fair", "quantile", "mape")
_INVERSE_LINKS = {
    **dict.fromkeys((*_REGRESSIONS, "lambdarank", "rank_xendcg"), "identity"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    **dict.fromkeys(("binary", "cross_entropy", "multiclassova"), "sigmoid"),
    "cross_entropy_lambda": "softplus",
    "multiclass": "softmax",
}
# The bits of ``decision_type``.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_MISSING, _NAN_MISSING = 1, 2, 4, 8


def from_lightgbm(model_text: str) -> Forest | None:
    """Convert ``Booster.model_to_string()``, or return None if it is unsupported or malformed."""
    first, last = model_text.find("\nTree=0\n"), model_text.find("\nend of trees")
    if not 0 <= first < last:
        return None
    header = dict(line.partition("=")[::2] for line in model_text[:first].split("\n"))
    trees = model_text[first:last]
    if header.get("version") != "v4" or "\nis_linear=1" in trees:
        return None
    try:
        return _parse_forest(header, trees)
    except (KeyError, IndexError, ValueError):
        return None


def _parse_forest(header: dict[str, str], trees: str) -> Forest:
    n_leaves = _parse_field(trees, "num_leaves", np.int32)
    n_outputs = int(header["num_tree_per_iteration"])
    if not 0 < n_outputs <= len(n_leaves):
        raise ValueError("an output without a tree")
    # A model with a custom objective has no such line, and predicts raw scores.
    inverse_link, scale = _parse_objective(header.get("objective", "regression"))
    if "average_output" in header:
        scale /= len(n_leaves) // n_outputs

    n_splits = int(n_leaves.sum()) - len(n_leaves)
    flags = _parse_field(trees, "decision_type", np.int32, n_splits)
    threshold = _parse_field(trees, "threshold", np.float64, n_splits)
    feature = _parse_field(trees, "split_feature", np.int32, n_splits)
    # Sizes are now checked against the text's length, so it is safe to allocate from them.
    tree = np.repeat(np.arange(len(n_leaves)), n_leaves - 1)
    n_features = int(header["max_feature_idx"]) + 1
    if n_features > len(header["feature_names"]) or np.isnan(threshold).any():
        raise ValueError("invalid max_feature_idx or threshold")
    if np.any((flags < 0) | (flags >= 12) | (feature < 0) | (feature >= n_features)):
        raise ValueError("unknown decision_type or split_feature")

    categorical = flags & _CATEGORICAL > 0
    bounds, categories = _parse_categories(trees, tree, categorical, threshold)
    # Without a missing-value type, LightGBM treats NaN as zero.
    has_missing = flags & (_ZERO_MISSING | _NAN_MISSING) > 0
    return Forest(
        n_features=n_features,
        n_leaves=n_leaves,
        output=np.arange(len(n_leaves), dtype=np.int32) % n_outputs,
        children=_parse_children(trees, tree, n_leaves),
        feature=feature,
        threshold=_adjust_zero_thresholds(threshold),
        missing_right=np.where(has_missing, flags & _DEFAULT_LEFT == 0, threshold < 0),
        zero_is_missing=flags & _ZERO_MISSING > 0,
        category_bounds=bounds,
        categories=categories,
        values=_parse_field(trees, "leaf_value", np.float64, int(n_leaves.sum()))[:, None],
        start=np.zeros(n_outputs),
        scale=scale,
        inverse_link=inverse_link,
        cover=_parse_cover(trees, n_leaves),
    )


def _parse_cover(trees: str, n_leaves: np.ndarray) -> np.ndarray | None:
    # Some LightGBM versions write no count for a tree with a single leaf.
    counts = _parse_field(trees.replace("\nleaf_count=\n", "\nleaf_count=1\n"), "leaf_count", int)
    return counts if len(counts) == n_leaves.sum() else None


def _parse_field(trees: str, name: str, dtype: type, size: int | None = None) -> np.ndarray:
    """Concatenate the numbers on the line ``name=...`` of every tree."""
    text = " ".join(re.findall(f"\n{name}=(.+)", trees))
    numbers: np.ndarray = np.fromstring(text, dtype=dtype, sep=" ")
    if size is not None and len(numbers) != size:
        raise ValueError(f"wrong length of {name}")
    return numbers


def _parse_objective(line: str) -> tuple[str, float]:
    name, *words = line.split()
    options = dict(word.partition(":")[::2] for word in words)
    options.pop("num_class", None)
    scale = float(options.pop("sigmoid", 1))
    if list(options) == ["sqrt"] and name in _REGRESSIONS:
        return "signed_square", scale
    if options:
        raise ValueError("unknown option of the objective")
    return _INVERSE_LINKS[name], scale


def _parse_children(trees: str, tree: np.ndarray, n_leaves: np.ndarray) -> np.ndarray:
    first_leaf = (np.cumsum(n_leaves) - n_leaves)[tree]
    first_split = first_leaf - tree
    size, parent = n_leaves[tree], np.arange(len(tree)) - first_split
    children = np.empty((len(tree), 2), np.int32)
    for side, name in enumerate(("left_child", "right_child")):
        child = _parse_field(trees, name, np.int32, len(tree))
        # The kernels have no bounds checks, so malformed text must be rejected here.
        if np.any((child < -size) | (child >= size - 1) | ((child >= 0) & (child <= parent))):
            raise ValueError("child outside its tree")
        children[:, side] = np.where(child < 0, child - first_leaf, child + first_split)
    if len(tree) and np.bincount(children.ravel() - children.min()).max() > 1:
        raise ValueError("child with two parents")
    return children


def _adjust_zero_thresholds(threshold: np.ndarray) -> np.ndarray:
    """Move thresholds so that all values within ZERO_THRESHOLD are on the same side as zero."""
    edge = np.where(threshold < 0, np.nextafter(-ZERO_THRESHOLD, -1), ZERO_THRESHOLD)
    return np.where(np.abs(threshold) <= ZERO_THRESHOLD, edge, threshold)


def _parse_categories(
    trees: str, tree: np.ndarray, categorical: np.ndarray, threshold: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Unpack the bit sets into lists of codes, which stay small however large the codes are."""
    bounds = np.zeros(len(tree) + 1, np.int32)
    splits = np.flatnonzero(categorical)
    if not len(splits):
        return bounds, np.empty(0, np.int32)
    # A categorical split's threshold is the index of its set within the tree.
    expected = np.arange(len(splits)) - tree[splits].searchsorted(tree[splits])
    if np.any(threshold[splits] != expected):
        raise ValueError("category sets out of order")
    # Each tree's boundaries restart at zero, which gives the only negative differences.
    lengths = np.diff(_parse_field(trees, "cat_boundaries", np.int64))
    lengths = lengths[lengths >= 0]
    words = _parse_field(trees, "cat_threshold", np.uint32, int(lengths.sum()))
    nonzero = np.flatnonzero(words)
    bits = np.unpackbits(words[nonzero].astype("<u4").view(np.uint8), bitorder="little")
    index, bit = np.divmod(np.flatnonzero(bits), 32)
    first_word = np.cumsum(lengths) - lengths
    set_index = first_word.searchsorted(nonzero, side="right") - 1
    counts = np.bincount(set_index[index], minlength=len(splits))
    if len(lengths) != len(splits) or not counts.all():
        raise ValueError("empty category set")
    bounds[splits + 1] = counts
    codes = (nonzero - first_word[set_index])[index] * 32 + bit
    return np.cumsum(bounds, dtype=np.int32), codes.astype(np.int32)
