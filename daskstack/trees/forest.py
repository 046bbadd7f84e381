"""A library-independent representation of tree ensembles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

# LightGBM treats values within this distance of zero as zero.
ZERO_THRESHOLD = float(np.float32(1e-35))

Method = Literal["scan", "descend", "walk"]
# The values of leaf ``l`` of a tree start at ``values[origin + l * width]``.
_TREE = np.dtype(
    [*((name, np.int32) for name in ("root", "n_leaves", "output", "width")), ("origin", np.int64)]
)


def _compute_exp(raw: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.exp(raw)


def _compute_softmax(raw: np.ndarray) -> np.ndarray:
    weights = _compute_exp(raw - raw.max(axis=0))
    # np.sum's order of addition, and so its rounding, depends on the number of rows.
    weights /= sum(weights)
    return weights


_INVERSE_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda raw: raw,
    "signed_square": lambda raw: raw * np.abs(raw),
    "exp": _compute_exp,
    "sigmoid": lambda raw: 1 / (1 + _compute_exp(-raw)),
    "softplus": lambda raw: np.log1p(_compute_exp(raw)),
    "softmax": _compute_softmax,
}


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Binary trees as flat arrays. It predicts ``inverse_link(scale * (start + leaves))``.

    Splits and leaves are numbered across the forest, tree by tree, and a split comes before its
    children. A reference ``r`` names split ``r`` or, when negative, leaf ``~r``.

    Attributes
    ----------
    n_features : int
        Width of the model's input.
    n_leaves, output : ndarray of shape (trees,)
        Each tree's size, and the first output that it adds to.
    children : ndarray of shape (splits, 2)
        References to the left and right child.
    feature, threshold : ndarray of shape (splits,)
        A numeric split sends ``x[feature] <= threshold`` left, compared in float64.
    missing_right, zero_is_missing : ndarray of shape (splits,)
        Where a numeric split sends NaN, and whether zero goes with it.
    category_bounds, categories : ndarray
        Split ``s`` is categorical if ``categories[category_bounds[s]:category_bounds[s + 1]]``
        is not empty. Those codes are sorted and go left; all other values go right.
    values : ndarray of shape (leaves, width)
        What a leaf adds to ``width`` consecutive outputs.
    start : ndarray of shape (outputs,)
    scale : float
    inverse_link : str
    float32 : bool
        The library casts its input to float32, so values beyond that range count as infinite.
        The thresholds already allow for the rounding.
    accepts_nan, accepts_inf : bool
        Whether the library's ``predict`` accepts such values. The scorer does not check.
    output_offset, output_scale : float
        An affine map applied after the inverse link, for a model of a standardized target.
    cover : ndarray of shape (leaves,) or None
        The training rows of each leaf, or their weight. Only TreeSHAP needs it.
    """

    n_features: int
    n_leaves: np.ndarray
    output: np.ndarray
    children: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_right: np.ndarray
    zero_is_missing: np.ndarray
    category_bounds: np.ndarray
    categories: np.ndarray
    values: np.ndarray
    start: np.ndarray
    scale: float = 1.0
    inverse_link: str = "identity"
    float32: bool = False
    accepts_nan: bool = True
    accepts_inf: bool = True
    output_offset: float = 0.0
    output_scale: float = 1.0
    cover: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"Forest({len(self.n_leaves)} trees, {len(self.values)} leaves)"

    @property
    def n_outputs(self) -> int:
        """Columns of the prediction."""
        return len(self.start)

    @cached_property
    def used_features(self) -> np.ndarray:
        """Ascending indices of the features that some tree splits on."""
        return np.flatnonzero(np.bincount(self.feature))

    @property
    def roots(self) -> np.ndarray:
        """A reference to each tree's root."""
        first_leaf = np.cumsum(self.n_leaves) - self.n_leaves
        first_split = first_leaf - np.arange(len(first_leaf))
        return np.where(self.n_leaves > 1, first_split, ~first_leaf).astype(np.int32)

    @property
    def method(self) -> Method:
        """The kernel for large batches: scan evaluates every split, the others a single path."""
        leaves_per_tree = len(self.values) / len(self.n_leaves)
        # Above 256 leaves, scan also adds every output once per tree segment.
        if self.float32 and leaves_per_tree > (1024 if self.values.shape[1] <= 4 else 256):
            return "descend"
        return "scan" if leaves_per_tree <= 16_384 else "walk"

    @property
    def cost(self) -> float:
        """Estimated nanoseconds per row in a large batch, from the tree structure alone."""
        read_cost = 1.0 * len(self.used_features) + 2.0 * self.n_outputs
        addition_count = len(self.n_leaves) * self.values.shape[1]
        if self.method == "scan":
            n_sets = int(np.count_nonzero(np.diff(self.category_bounds)))
            return read_cost + 0.004 * len(self.feature) + 0.005 * n_sets + 0.07 * addition_count
        depth = int(np.frexp(self.n_leaves)[1].sum())
        return (
            read_cost + (2.0 if self.method == "descend" else 10.0) * depth + 0.5 * addition_count
        )

    def to_predictions(self, sums: np.ndarray) -> np.ndarray:
        """Convert ``start + leaves`` of shape (outputs, rows) to predictions (rows, outputs)."""
        raw = sums if self.scale == 1 else sums * self.scale
        predictions = _INVERSE_LINKS[self.inverse_link](raw)
        if self.output_offset or self.output_scale != 1:
            predictions = self.output_offset + self.output_scale * predictions
        return np.ascontiguousarray(predictions.T)


class ForestEntry(NamedTuple):
    forest: Forest
    columns: np.ndarray  # the scorer's column index for each of the forest's features
    first_output: int  # its first row in the scorer's sums


class MergedForests:
    """The concatenated arrays of `Forest`. All are copies, so Numba sees one set of array types."""

    def __init__(self, entries: Sequence[ForestEntry]) -> None:
        trees, children = [], []
        n_splits = n_leaves = n_values = 0
        for forest, _, first_output in entries:
            table = np.empty(len(forest.n_leaves), _TREE)
            table["root"] = _shift_references(forest.roots, n_splits, n_leaves)
            table["n_leaves"] = forest.n_leaves
            table["output"] = forest.output + first_output
            table["width"] = forest.values.shape[1]
            table["origin"] = n_values - n_leaves * forest.values.shape[1]
            trees.append(table)
            children.append(_shift_references(forest.children, n_splits, n_leaves))
            n_splits += len(forest.feature)
            n_leaves += len(forest.values)
            n_values += forest.values.size
        forests = [entry.forest for entry in entries]
        set_sizes = np.concatenate([[0], *(np.diff(forest.category_bounds) for forest in forests)])
        self.trees, self.children = np.concatenate(trees), np.concatenate(children)
        self.column = np.concatenate([columns[forest.feature] for forest, columns, _ in entries])
        self.threshold = np.concatenate([forest.threshold for forest in forests])
        self.missing_right = np.concatenate([forest.missing_right for forest in forests])
        self.zero_is_missing = np.concatenate([forest.zero_is_missing for forest in forests])
        self.category_bounds = np.cumsum(set_sizes, dtype=np.int32)
        self.categories = np.concatenate([forest.categories for forest in forests])
        self.values = np.concatenate([forest.values.ravel() for forest in forests])


def _shift_references(references: np.ndarray, n_splits: int, n_leaves: int) -> np.ndarray:
    return np.where(references < 0, references - n_leaves, references + n_splits)
