"""An estimator as the combiner: fitted on one worker, or on Dask arrays if it is Dask-native."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from daskstack.class_registry import register_dataclass
from daskstack.combiners.base import (
    Candidates,
    Combiner,
    FittedCombiner,
    MetaFeatures,
    OofPartition,
    OofTable,
)
from daskstack.combiners.selection import FixedCombiner
from daskstack.data.features import Features
from daskstack.data.tables import Table
from daskstack.learners.factory import resolve_stack_method
from daskstack.learners.sklearn_adapter import wrappers
from daskstack.learners.sklearn_adapter.inputs import ClassEncoder, select_fit_labels
from daskstack.learners.sklearn_adapter.learner import to_meta_features
from daskstack.numerics.losses import Loss, to_prediction


def get_passthrough_features(features: Features) -> Table:
    """Return the features as numbers, with categories as codes and dates as seconds."""
    return features.to_table() if features.schema.container == "sparse" else features.to_matrix()


def hstack_features(columns: Sequence[np.ndarray], passthrough: Table) -> Table:
    if sparse.issparse(passthrough):
        return sparse.hstack([*columns, passthrough], format="csr")
    return np.hstack(columns if passthrough is None else [*columns, passthrough])


@register_dataclass("estimator_combination")
@dataclass(frozen=True)
class FittedEstimatorCombiner(FittedCombiner):
    estimator: Any
    names: tuple[str, ...]
    loss: Loss
    class_codes: np.ndarray | None  # of the estimator's classes

    @property
    def members(self) -> list[str]:
        return list(self.names)

    def call_method(self, method: str, meta: MetaFeatures, passthrough: Table, **kw: Any) -> Any:
        X = hstack_features([meta[name] for name in self.names], passthrough)
        return getattr(self.estimator, method)(X, **kw)

    def predict_class_indices(self, meta: MetaFeatures, passthrough: Table) -> np.ndarray:
        """Return the estimator's decisions as indices into `class_codes`."""
        labels = np.ravel(self.call_method("predict", meta, passthrough))
        if hasattr(self.estimator, "classes_"):
            return pd.Index(self.estimator.classes_).get_indexer(labels)
        return labels.astype(np.intp)

    def predict(self, meta: MetaFeatures, passthrough: Table, row_count: int) -> np.ndarray:
        n_classes = self.loss.n_classes
        method = resolve_stack_method("final_estimator", self.estimator, "auto", n_classes)
        if n_classes and method == "predict":
            output = self.predict_class_indices(meta, passthrough)
        else:
            output = self.call_method(method, meta, passthrough)
        output = to_meta_features(output, method, self.class_codes, n_classes)
        return self.loss.clip_prediction(to_prediction(output, method, n_classes))


@dataclass(frozen=True)
class EstimatorCombiner(Combiner):
    estimator: Any
    class_labels: np.ndarray | None  # the user's label for each class code
    is_dask_native: bool

    allows_fold_early_stopping = False
    memory_factor = 8

    def fit(self, table: OofTable, train_masks: Sequence[np.ndarray]) -> list[FittedCombiner]:
        fit_all = partial(self._fit_all, table.candidates, train_masks)
        fitted = fit_all(table) if self.is_dask_native else table.apply_in_memory(fit_all)
        return [combiner or FixedCombiner().fit(table, ())[0] for combiner in fitted]

    def _fit_all(
        self, candidates: Candidates, masks: Sequence[np.ndarray], rows: OofTable | OofPartition
    ) -> list[FittedCombiner | None]:
        fitted: list[FittedCombiner | None] = [self._fit_estimator(candidates, None, rows)]
        for mask in masks:
            try:
                fitted.append(self._fit_estimator(candidates, mask, rows))
            except ValueError:  # these meta folds have too few rows or classes for the estimator
                fitted.append(None)
        return fitted

    def _fit_estimator(
        self, candidates: Candidates, mask: np.ndarray | None, rows: OofTable | OofPartition
    ) -> FittedCombiner:
        estimator, encoder = wrappers.clone_estimator(self.estimator), None
        wrappers.set_thread_count(estimator)
        if self.class_labels is not None:
            count = partial(_count_classes, len(self.class_labels), mask)
            counts = count(rows) if isinstance(rows, OofPartition) else rows.sum_partitions(count)
            fit_labels = select_fit_labels(estimator, self.class_labels)
            encoder = ClassEncoder(np.flatnonzero(counts), fit_labels)
            encoder.drop_absent_weights(estimator)
        to_arrays = partial(_to_training_arrays, candidates.names, encoder, mask)
        if isinstance(rows, OofPartition):
            X, y, weight = to_arrays(rows)
            estimator.fit(X, y, **wrappers.get_weight_arguments(estimator, weight))
        else:
            assert rows.fit_on_dask_arrays is not None
            rows.fit_on_dask_arrays(estimator, to_arrays, encoder and encoder.labels)
        codes = encoder.get_class_codes(estimator) if encoder else None
        return FittedEstimatorCombiner(estimator, tuple(candidates.names), candidates.loss, codes)


def _count_classes(n_classes: int, mask: np.ndarray | None, rows: OofPartition) -> np.ndarray:
    is_selected = None if mask is None else mask[rows.labels.cv_fold]
    return np.bincount(rows.labels.y, is_selected, n_classes)


def _to_training_arrays(
    names: list[str], encoder: ClassEncoder | None, mask: np.ndarray | None, rows: OofPartition
) -> tuple[Table, np.ndarray, np.ndarray | None]:
    rows = rows.select_cv_folds(mask)
    X = hstack_features([rows.meta_features[name] for name in names], rows.passthrough_features)
    return X, encoder.encode_target(rows.labels.y) if encoder else rows.labels.y, rows.labels.weight
