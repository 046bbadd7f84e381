"""The interfaces of a learner and of the fitted model that it returns."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

import numpy as np

from daskstack.class_registry import register_dataclass
from daskstack.data.block import BlockStream
from daskstack.data.features import Features
from daskstack.data.schema import ColumnName, Schema
from daskstack.features.base import (
    FeatureCache,
    FeatureTransform,
    MonotoneConstraints,
    get_source_columns,
)
from daskstack.numerics.losses import Loss
from daskstack.trees import Forest

T = TypeVar("T")


@dataclass(frozen=True)
class TaskSpec:
    """The properties of the dataset and target that are known before training."""

    schema: Schema
    loss: Loss
    row_count: int
    row_bytes: float  # in-memory size of one row of features
    seed: int = 0
    is_weighted: bool = False
    time_gap: float = 0.0  # between the training and validation rows of an inner time split
    monotone_constraints: MonotoneConstraints = field(default_factory=dict)
    max_train_rows: int | None = None

    @property
    def training_row_count(self) -> int:
        """The approximate rows of a refit."""
        return min(self.row_count, self.max_train_rows or self.row_count)

    @property
    def n_classes(self) -> int:
        return self.loss.n_classes

    @property
    def n_outputs(self) -> int:
        return self.loss.n_intercepts

    @property
    def n_features(self) -> int:
        return len(self.schema.columns)


class JobCache:
    """A thread-safe cache for results that the fits of one job share within a process."""

    def __init__(self, shared: "JobCache | None" = None) -> None:
        self._shared = shared
        self._values: dict[Hashable, Any] = {}
        self._recent: deque[tuple[Hashable, Any]] = deque(maxlen=2)
        self._locks: dict[Hashable, threading.Lock] = {}

    @property
    def shared(self) -> "JobCache":
        """The cache for results that depend on no label, which all outputs of a stack share."""
        return self._shared or self

    def get_lock(self, key: Hashable) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self.get_lock(key):
            if key not in self._values:
                self._values[key] = compute()
            return self._values[key]

    def get_or_compute_fold_result(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Like `get`, for per-fold results: only the two most recent values are kept."""
        with self.get_lock(key):
            recent = dict(self._recent.copy())
            if key not in recent:
                recent[key] = compute()
                self._recent.append((key, recent[key]))
            return recent[key]


@dataclass(frozen=True)
class FitOptions:
    task_spec: TaskSpec
    thread_count: int = 1
    rounds: int | None = None  # for a refit: the folds' round count, replacing early stopping
    # Long loops poll this while work remains. It raises if the task is cancelled. If it
    # returns True, the learner returns its current model, which is reported as truncated.
    should_stop: Callable[[], bool] = lambda: False
    cache: JobCache | None = None  # None if the stream's blocks are not the whole dataset
    scratch_directory: str | None = None


@dataclass(frozen=True)
class KernelTrees:
    """A tree ensemble and its input features, in the form that the scoring kernel takes."""

    forest: Forest
    inputs: Sequence[FeatureTransform]


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A fitted base model. It predicts meta-features of shape (rows, outputs)."""

    @abstractmethod
    def predict(self, features: Features) -> np.ndarray:
        """Predict with the model's library, not with the scoring kernel."""

    def predict_cached(self, cache: FeatureCache) -> np.ndarray:
        """Like `predict`, reusing the derived features that other models have computed."""
        return self.predict(cache.features)

    @property
    def transforms(self) -> Sequence[FeatureTransform]:
        return ()

    @property
    def n_trees(self) -> int:
        return 0

    @property
    def kernel_trees(self) -> KernelTrees | None:
        return None

    @property
    def columns(self) -> frozenset[ColumnName] | None:
        """The columns that prediction reads, or None for all."""
        return None

    @property
    def scoring_cost(self) -> float | None:
        """Nanoseconds per row, estimated from the model's structure, or None if unknown."""
        return None if self.kernel_trees is None else self.kernel_trees.forest.cost

    def get_refit_rounds(self, row_count: int) -> int | None:
        """Return the rounds for a refit on `row_count` rows, or None without early stopping."""
        return None

    def get_importances(self, schema: Schema) -> dict[ColumnName, float]:
        return {}

    def to_estimator(self, schema: Schema) -> Any:
        """Return an equivalent fitted estimator that takes the user's columns, or None."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        # Excludes cached properties, which are rebuilt in the process that uses them.
        return {item.name: getattr(self, item.name) for item in fields(self)}


class TransformModel(Model):
    """A model that reads only its `transforms`. Subclasses implement `predict_cached`."""

    def predict(self, features: Features) -> np.ndarray:
        return self.predict_cached(FeatureCache(features))

    @property
    def columns(self) -> frozenset[ColumnName]:
        return frozenset(get_source_columns(self.transforms))


def scale_rounds(rounds: int, early_stopping_row_count: int | None, row_count: int) -> int | None:
    """Scale an early-stopped round count by the square root of the growth in rows."""
    if early_stopping_row_count is None:
        return None
    return max(1, round(rounds * min(row_count / early_stopping_row_count, 2.0) ** 0.5))


class Learner(ABC):
    """An unfitted base model, with its training strategies and cost estimates."""

    method = "predict"
    # In order of preference. The planner selects the first one that fits in memory.
    strategies: tuple[str, ...] = ("whole", "sharded")
    is_multithreaded = False  # more threads speed up the fit without changing the model
    stops_early = False  # the refit takes `FitOptions.rounds` from the folds
    is_interruptible = False  # polls `should_stop` often enough for a speculative fit
    is_builtin = False  # may be pruned for its scoring cost
    is_staged = False  # the client drives its fit, in stages that occupy every worker
    revision = 1  # increment it to invalidate this learner's checkpoint entries

    @abstractmethod
    def fit(self, rows: BlockStream, options: FitOptions) -> Model: ...

    @abstractmethod
    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        """Return the peak bytes of one fit, excluding the block being read."""

    @abstractmethod
    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        """Return a rough single-threaded fit time. It affects only scheduling."""

    def estimate_model_memory(self, task: TaskSpec, row_count: int) -> int:
        """Return the bytes of the fitted model, or 0 if they are negligible."""
        return 0

    def enforces_constraints(self, task: TaskSpec) -> bool:
        """Return whether every model of this learner satisfies `task.monotone_constraints`."""
        return False

    def estimate_shared_memory(self, task: TaskSpec) -> int:
        """Return the bytes that the workers hold together between this learner's tasks."""
        return 0

    def get_checkpoint_identity(self) -> tuple[str, int, dict[str, Any]]:
        """Return the values that determine the model: by default, the dataclass fields."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}  # type: ignore[arg-type]
        return type(self).__name__, self.revision, values

    def fit_incrementally(self, rows: BlockStream, options: FitOptions) -> Model:
        """Required if `strategies` contains "incremental"."""
        raise NotImplementedError


@register_dataclass("prior")
@dataclass(frozen=True, eq=False)
class PriorModel(Model):
    """The fallback if no model finishes within `time_limit`: the target's mean or class priors."""

    meta: np.ndarray

    @classmethod
    def from_target(cls, class_counts: np.ndarray, mean: float) -> Self:
        """``class_counts`` has a single entry for regression."""
        priors = class_counts / class_counts.sum()
        return cls(np.array([mean]) if len(priors) == 1 else priors[len(priors) == 2 :])

    def predict(self, features: Features) -> np.ndarray:
        return np.tile(self.meta, (len(features), 1))

    @property
    def columns(self) -> frozenset[ColumnName]:
        return frozenset()
