"""A user's estimator as a `Learner` (`fit`, `partial_fit` or prefit) and as a fitted `Model`."""

import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline

from daskstack.class_registry import register_dataclass
from daskstack.data.block import BlockStream, Labels
from daskstack.data.features import Features
from daskstack.data.hashing import hash_integers
from daskstack.data.memory import release_free_memory
from daskstack.data.schema import ColumnName, Schema
from daskstack.data.tables import Table, take_rows
from daskstack.features.base import (
    FeatureCache,
    FeatureTransform,
    aggregate_importances,
    get_raw_columns,
)
from daskstack.learners import monotone
from daskstack.learners.base import FitOptions, KernelTrees, Learner, Model, TaskSpec, scale_rounds
from daskstack.learners.sharded import open_shards
from daskstack.learners.sklearn_adapter import inner_splits, wrappers
from daskstack.learners.sklearn_adapter.inputs import (
    ClassEncoder,
    declare_categorical_columns,
    prepare_table,
    requires_category_codes,
)
from daskstack.trees import Forest, from_lightgbm, from_sklearn

# A class that was absent from training gets the row's lowest decision value minus this.
_ABSENT_MARGIN = 10.0
_BATCH_BYTES = 32 << 20
# Incremental training repeats epochs until it has seen this many rows, up to `_MAX_EPOCHS`.
_TARGET_ROW_COUNT = 5_000_000
_MAX_EPOCHS = 5


def to_meta_features(
    output: Any, method: str, class_codes: np.ndarray | None, n_classes: int
) -> np.ndarray:
    """Convert an estimator's output. `class_codes` has the code of each of its classes."""
    output = np.asarray(output, dtype=np.float64)
    output = output.reshape(len(output), -1)
    if class_codes is None:
        return output
    if method == "predict":
        return class_codes[output.astype(np.intp)].astype(np.float64)
    is_proba = method == "predict_proba"
    if not np.array_equal(class_codes, np.arange(n_classes)):
        if output.shape[1] == 1 and len(class_codes) == 2:
            output = np.hstack([1 - output if is_proba else np.zeros_like(output), output])
        absent = 0.0 if is_proba else output.min(axis=1, keepdims=True) - _ABSENT_MARGIN
        aligned = np.zeros((len(output), n_classes)) + absent
        aligned[:, class_codes[class_codes >= 0]] = output[:, class_codes >= 0]
        output = aligned if is_proba or n_classes > 2 else aligned[:, 1:] - aligned[:, :1]
    return output[:, -1:] if n_classes == 2 else output


@register_dataclass("estimator")
@dataclass(frozen=True, eq=False)
class EstimatorModel(Model):
    estimator: Any
    method: str
    n_classes: int = 0
    class_codes: np.ndarray | None = None  # None for a regressor
    # The inputs of the final step, if the scoring kernel can replace that step.
    inputs: tuple[FeatureTransform, ...] | None = None
    rounds: int = 0
    early_stopping_row_count: int | None = None
    prefit: bool = False  # fitted by the user, on the original columns and labels
    predicts_labels: bool = False  # `predict` returns values of `classes_`, not indices
    takes_array: bool = False  # fitted on a Dask array, without column names

    def predict(self, features: Features) -> np.ndarray:
        if self.prefit or self.takes_array:
            table = features.to_table() if self.prefit else features.to_matrix()
        else:
            table = prepare_table(self.estimator, features)
        output = getattr(self.estimator, self.method)(table)
        is_label = self.method == "predict" and (self.prefit or self.predicts_labels)
        if is_label and self.class_codes is not None:
            output = pd.Index(self.estimator.classes_).get_indexer(np.ravel(output))
        return to_meta_features(output, self.method, self.class_codes, self.n_classes)

    @cached_property
    def n_trees(self) -> int:
        final_step = wrappers.get_final_step(self.estimator)
        if self.inputs is None:
            return 0
        tree_count = np.size(getattr(final_step, "estimators_", ()))
        return int(tree_count or np.max(getattr(final_step, "n_iter_", 1)))

    @cached_property
    def kernel_trees(self) -> KernelTrees | None:
        if self.inputs is None or (forest := _extract_forest(self.estimator)) is None:
            return None
        return KernelTrees(forest, self.inputs)

    def get_refit_rounds(self, row_count: int) -> int | None:
        return scale_rounds(self.rounds, self.early_stopping_row_count, row_count)

    def get_importances(self, schema: Schema) -> dict[ColumnName, float]:
        importances = getattr(self.estimator, "feature_importances_", None)
        if importances is None or len(importances) != len(schema.columns):
            return {}
        return aggregate_importances(get_raw_columns(schema), np.nan_to_num(importances))

    def to_estimator(self, schema: Schema) -> Any:
        is_encoded = not self.prefit and requires_category_codes(self.estimator, schema)
        return None if is_encoded else self.estimator


@register_dataclass("transformed")
@dataclass(frozen=True)
class PipelineOutput(FeatureTransform):
    """One column of the input to a pipeline's final step."""

    pipeline: Any
    index: int

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return ()

    def compute(self, cache: FeatureCache) -> np.ndarray:
        def transform() -> np.ndarray:
            table = cache.features.to_table()
            return np.asfortranarray(self.pipeline[:-1].transform(table), float)

        return cache.get_or_compute(id(self.pipeline), transform)[:, self.index]


def get_kernel_inputs(
    estimator: Any, method: str, schema: Schema, sample: Table
) -> tuple[FeatureTransform, ...] | None:
    """Return the scoring kernel's inputs, or None if the kernel cannot score this estimator."""
    final_step = wrappers.get_final_step(estimator)
    kernel_method = "predict_proba" if hasattr(final_step, "predict_proba") else "predict"
    packages = ("sklearn.ensemble.", "sklearn.tree.", "lightgbm.")
    if method != kernel_method or not type(final_step).__module__.startswith(packages):
        return None
    if estimator is final_step:
        is_dense = schema.is_numeric and schema.container != "sparse"
        return get_raw_columns(schema) if is_dense else None
    if type(estimator) is not Pipeline or len(estimator) < 2 or estimator[-1] is not final_step:
        return None
    transformed = estimator[:-1].transform(sample)
    if not isinstance(transformed, np.ndarray | pd.DataFrame):
        return None
    if any(dtype.kind not in "biuf" for dtype in pd.DataFrame(transformed).dtypes):
        return None
    return tuple(PipelineOutput(estimator, index) for index in range(transformed.shape[1]))


def _extract_forest(estimator: Any) -> Forest | None:
    estimator = wrappers.get_final_step(estimator)
    if wrappers.get_library_name(estimator) != "lightgbm":
        return from_sklearn(estimator)
    forest = from_lightgbm(estimator.booster_.model_to_string())
    is_two_class_softmax = forest is not None and forest.n_outputs == 2
    return None if is_two_class_softmax or callable(estimator.objective) else forest


@dataclass(frozen=True, eq=False)
class SklearnLearner(Learner):
    estimator: Any
    method: str = "predict"
    fit_labels: np.ndarray | None = None  # see `select_fit_labels`
    uses_dask: bool = False

    @property
    def strategies(self) -> tuple[str, ...]:  # type: ignore[override]
        incremental = ("incremental",) if hasattr(self.estimator, "partial_fit") else ()
        return (*(("dask",) if self.uses_dask else ()), "whole", *incremental, "sharded")

    @property
    def is_multithreaded(self) -> bool:  # type: ignore[override]
        return wrappers.is_forest(self.estimator)

    @property
    def stops_early(self) -> bool:  # type: ignore[override]
        return bool(inner_splits.get_patience_parameters(self.estimator))

    def enforces_constraints(self, task: TaskSpec) -> bool:
        return monotone.accepts_histogram_constraints(self.estimator)

    def create_estimator(self, task: TaskSpec, y: np.ndarray) -> tuple[Any, ClassEncoder | None]:
        """Return an unfitted clone and, for a classifier, the encoder of the classes in `y`."""
        estimator = wrappers.clone_estimator(self.estimator)
        declare_categorical_columns(estimator, task.schema)
        if task.monotone_constraints:
            estimator.set_params(monotonic_cst=monotone.get_column_signs(task))
        if not (task.n_classes and wrappers.is_class_model(estimator)):
            return estimator, None
        encoder = ClassEncoder(np.unique(y).astype(np.int64), self.fit_labels)
        if len(encoder.labels) == 1 and self.method != "decision_function":
            return DummyClassifier(), encoder
        encoder.drop_absent_weights(estimator)
        return estimator, encoder

    def create_model(
        self, estimator: Any, encoder: ClassEncoder | None, task: TaskSpec, **fields: Any
    ) -> EstimatorModel:
        codes = encoder.get_class_codes(estimator) if encoder else None
        fields["predicts_labels"] = self.fit_labels is not None
        return EstimatorModel(estimator, self.method, task.n_classes, codes, **fields)

    def get_fit_arguments(self, estimator: Any, labels: Labels) -> dict[str, Any]:
        return wrappers.get_weight_arguments(estimator, labels.weight)

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        task, block = options.task_spec, rows.gather()
        labels, y = block.labels, block.labels.y
        estimator, encoder = self.create_estimator(task, y)
        if task.n_classes:
            y = encoder.encode_target(y) if encoder else y.astype(np.int64)
        table = prepare_table(estimator, block.features)
        del block  # only the concatenated table stays in memory during the fit
        if not rows.is_in_memory:
            release_free_memory()
        sample = copy.deepcopy(take_rows(table, slice(2)))
        wrappers.set_thread_count(estimator, options.thread_count)
        rounds, row_count = inner_splits.fit_estimator(
            estimator, table, y, labels, options, partial(self.get_fit_arguments, estimator)
        )
        if options.thread_count > 1:
            wrappers.set_thread_count(estimator)
        inputs = None
        if encoder is None or len(encoder.labels) == task.n_classes:
            inputs = get_kernel_inputs(estimator, self.method, task.schema, sample)
        fields = {"inputs": inputs, "rounds": rounds, "early_stopping_row_count": row_count}
        return self.create_model(estimator, encoder, task, **fields)

    def fit_incrementally(self, rows: BlockStream, options: FitOptions) -> Model:
        """Call `partial_fit` on batches that are random samples of all the training rows."""
        task, row_count = options.task_spec, rows.expected_row_count
        estimator, encoder = self.create_estimator(task, np.arange(task.n_classes))
        wrappers.set_thread_count(estimator)
        classes = {"classes": encoder.labels} if encoder else {}
        batch_count = -(-row_count // _get_batch_size(task))
        # Naive Bayes accumulates counts, so it must see each row once.
        is_naive_bayes = "NB" in type(getattr(estimator, "estimator", estimator)).__name__
        epochs = 1 if is_naive_bayes else min(_MAX_EPOCHS, -(-_TARGET_ROW_COUNT // row_count))
        with open_shards(rows, batch_count, range(batch_count), options) as shards:
            for step, (epoch, shard) in enumerate(product(range(epochs), shards)):
                if step and options.should_stop():
                    break
                batch = shard.gather()
                shuffle_keys = hash_integers(batch.labels.position, "epoch", epoch, task.seed)
                batch = batch.take(np.argsort(shuffle_keys))
                y, weight = batch.labels.y, batch.labels.weight
                y = encoder.encode_target(y) if encoder else y
                weights = wrappers.get_weight_arguments(estimator, weight, "partial_fit")
                estimator.partial_fit(batch.features.to_table(), y, **classes, **weights)
        return self.create_model(estimator, encoder, task)

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        """The rows, their copies during concatenation and conversion, and the model."""
        if strategy == "incremental":
            row_count = min(row_count, _get_batch_size(task))
        elif strategy == "dask" and wrappers.is_dask_ml(self.estimator, "DaskBaseSearchCV"):
            row_count = task.row_count  # each candidate is fitted on all rows in one task
        row_bytes = max(task.row_bytes, 8 * task.n_features * (task.schema.container != "sparse"))
        copies = 2.7 if wrappers.is_forest(self.estimator) else 3.3
        model_bytes = self.estimate_model_memory(task, row_count)
        return int(row_count * (row_bytes * copies + 100) + model_bytes)

    def estimate_model_memory(self, task: TaskSpec, row_count: int) -> int:
        model = wrappers.get_final_step(self.estimator)
        if type(model).__name__.startswith(("KNeighbors", "RadiusNeighbors")):
            return int(row_count * task.row_bytes)
        if not wrappers.is_forest(model):
            return 0
        leaf_size = model.min_samples_leaf * (1 if model.min_samples_leaf >= 1 else row_count)
        max_leaves = min(2.0 ** min(model.max_depth or 40, 40), model.max_leaf_nodes or row_count)
        node_count = model.n_estimators * 2 * min(row_count / leaf_size, max_leaves)
        return int(node_count * (64 + 8 * max(1, task.n_classes)))

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        model, value_count = wrappers.get_final_step(self.estimator), row_count * task.n_features
        if not wrappers.is_forest(model):
            passes = getattr(model, "n_estimators", None) or 10
            return value_count * 2e-8 * (passes if isinstance(passes, int) else 10)
        depth = min(model.max_depth or 40, row_count.bit_length())
        feature_fraction = model.max_features if isinstance(model.max_features, float) else 0.3
        seconds_per_value = 8e-9 if type(model).__name__.startswith("Extra") else 4e-8
        return model.n_estimators * depth * value_count * feature_fraction * seconds_per_value


@dataclass(frozen=True)
class PrefitLearner(Learner):
    model: EstimatorModel

    strategies = ("prefit",)

    @property
    def method(self) -> str:  # type: ignore[override]
        return self.model.method

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        return copy.copy(self.model)

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        return 0

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        return 0.0


def _get_batch_size(task: TaskSpec) -> int:
    return max(1_000, _BATCH_BYTES // (8 * task.n_features))
