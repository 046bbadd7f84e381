"""The interfaces of a combiner, of its fitted form, and of the out-of-fold table it trains on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from daskstack.class_registry import register_dataclass
from daskstack.data.block import RowAlignedArrays
from daskstack.data.tables import Table, concat_rows, get_table_bytes
from daskstack.numerics.losses import Loss, to_prediction

MetaFeatures = dict[str, np.ndarray]  # by model name
# A reduction gets the predictions in batches of this size, which bounds its temporary arrays.
BATCH_BYTES = 8 << 20
# Bounds the calibration's inputs, so that it cannot extrapolate. Saved models depend on it.
CALIBRATION_FLOOR = 1e-5


@dataclass(frozen=True)
class OofLabels(RowAlignedArrays):
    y: np.ndarray
    weight: np.ndarray | None
    fold: np.ndarray
    cv_fold: np.ndarray  # the meta fold, by which the combiner is cross-fitted
    cluster: np.ndarray


@dataclass(frozen=True)
class OofPartition:
    """Rows with the meta-features of models that did not train on them."""

    labels: OofLabels
    meta_features: MetaFeatures
    passthrough_features: Table = None

    def __len__(self) -> int:
        return len(self.labels)

    def __sizeof__(self) -> int:
        tables = [*self.meta_features.values(), self.passthrough_features]
        return self.labels.__sizeof__() + sum(get_table_bytes(t) for t in tables if t is not None)

    @property
    def weight(self) -> np.ndarray:
        return np.ones(len(self)) if self.labels.weight is None else self.labels.weight

    def take(self, rows: Any) -> Self:
        meta = {name: values[rows] for name, values in self.meta_features.items()}
        features = None if self.passthrough_features is None else self.passthrough_features[rows]
        return type(self)(self.labels.take(rows), meta, features)

    def select_cv_folds(self, mask: np.ndarray | None) -> Self:
        """Return the rows of the meta folds that `mask` selects, or all rows for None."""
        return self if mask is None else self.take(np.flatnonzero(mask[self.labels.cv_fold]))

    def sum_batches(self, function: Callable[[Self], Any], output_count: int) -> Any:
        size = max(1, BATCH_BYTES // (8 * output_count * len(self.meta_features)))
        batches = (self.take(slice(i, i + size)) for i in range(0, len(self) or 1, size))
        return reduce(add, map(function, batches))

    @classmethod
    def concat(cls, *parts: Self) -> Self:
        parts = tuple(filter(len, parts)) or parts[:1]
        names = parts[0].meta_features
        meta = {name: np.concatenate([p.meta_features[name] for p in parts]) for name in names}
        tables = [part.passthrough_features for part in parts]
        features = None if tables[0] is None else concat_rows(tables)
        return cls(OofLabels.concat([part.labels for part in parts]), meta, features)


@dataclass(frozen=True)
class Candidates:
    """The models that a combiner may use, each with its `stack_method`."""

    methods: dict[str, str]
    loss: Loss

    @property
    def names(self) -> list[str]:
        return list(self.methods)

    def to_predictions(self, meta: MetaFeatures, names: Sequence[str]) -> list[np.ndarray]:
        outputs = (to_prediction(meta[n], self.methods[n], self.loss.n_classes) for n in names)
        return list(map(self.loss.clip_prediction, outputs))


@dataclass(frozen=True)
class OofTable:
    """All out-of-fold rows, behind operations that run where the partitions are."""

    candidates: Candidates
    row_count: int
    target_mean: float
    # By model: the relative loss reduction that justifies its scoring cost.
    min_gains: dict[str, float]
    # Returns the sum of a function over the partitions.
    sum_partitions: Callable[[Callable[[OofPartition], Any]], Any]
    # Calls a function on one worker with all rows, or with the largest sample that fits.
    apply_in_memory: Callable[[Callable[[OofPartition], Any]], Any]
    # Takes (estimator, to_arrays, classes), and fits the estimator in the client, on Dask arrays
    # of the (X, y, weight) that `to_arrays` makes of each partition.
    fit_on_dask_arrays: Callable[..., None] | None = None


class FittedCombiner(ABC):
    @property
    @abstractmethod
    def members(self) -> list[str]:
        """The models whose meta-features it reads."""

    @abstractmethod
    def predict(self, meta: MetaFeatures, passthrough: Table, row_count: int) -> np.ndarray:
        """Return one column for regression, or one probability per class."""

    def predict_partition(self, rows: OofPartition) -> np.ndarray:
        return self.predict(rows.meta_features, rows.passthrough_features, len(rows))


class Combiner(ABC):
    # It has so few parameters that one fold of a large dataset can determine them.
    allows_fold_early_stopping = True
    # It trains on Dask arrays, so it must run in the client and not inside a task.
    is_dask_native = False
    # It gathers the out-of-fold table on one worker, and needs this multiple of its size.
    memory_factor = 0

    @abstractmethod
    def fit(self, table: OofTable, train_masks: Sequence[np.ndarray]) -> list[FittedCombiner]:
        """Fit on all rows, and then on the meta folds that each of `train_masks` selects."""


@register_dataclass("weighted")
@dataclass(frozen=True)
class WeightedCombiner(FittedCombiner):
    """A weighted sum of predictions or, with an intercept, of scores on the link scale."""

    methods: dict[str, str]
    loss: Loss
    weights: np.ndarray  # one for each entry of `methods`
    intercept: np.ndarray | None = None
    # Multiclass: maps `to_calibration_features(score)` to a correction of each class's score.
    calibration: np.ndarray | None = None

    @property
    def members(self) -> list[str]:
        return [name for name, weight in zip(self.methods, self.weights, strict=True) if weight]

    def predict(self, meta: MetaFeatures, passthrough: Table, row_count: int) -> np.ndarray:
        if self.intercept is not None:
            return self.apply_inverse_link(self.compute_scores(meta, row_count))
        terms = [weight * prediction for weight, prediction in self._list_terms(meta)]
        mixture = np.sum(terms, axis=0)
        return mixture / self.weights.sum() if self.loss.n_classes else mixture

    def compute_scores(self, meta: MetaFeatures, row_count: int) -> np.ndarray:
        """Return the intercept plus the weighted sum on the link scale."""
        assert self.intercept is not None
        score = np.tile(self.intercept, (row_count, 1))
        for weight, prediction in self._list_terms(meta):
            score += weight * self.loss.apply_link(prediction)
        return score

    def apply_inverse_link(self, score: np.ndarray) -> np.ndarray:
        """Convert the result of `compute_scores` to the stack's prediction."""
        if self.calibration is None:
            return self.loss.apply_inverse_link(score)
        return softmax(score + to_calibration_features(score) @ self.calibration, axis=-1)

    def _list_terms(self, meta: MetaFeatures) -> list[tuple[float, np.ndarray]]:
        predictions = Candidates(self.methods, self.loss).to_predictions(meta, self.members)
        return list(zip(self.weights[self.weights != 0], predictions, strict=True))


def to_calibration_features(score: np.ndarray) -> np.ndarray:
    """Return the floored log-probabilities of multiclass scores, the probabilities, and a 1."""
    p = softmax(score, axis=-1)
    return np.concatenate([np.log(p + CALIBRATION_FLOOR), p, np.ones_like(p[..., :1])], axis=-1)
