"""Checkpointing of a job's fits. The client writes them, since workers may lack the directory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import sklearn

from daskstack.execution.dataset import Dataset
from daskstack.execution.executor import Future
from daskstack.learners.base import Model
from daskstack.persistence.checkpoint import Checkpoint
from daskstack.persistence.fingerprint import compute_fingerprint
from daskstack.persistence.versions import get_library_versions
from daskstack.planning.strategies import STRATEGIES
from daskstack.stacking.fit_task import FitSpec, StopCondition

log = logging.getLogger("daskstack")

T = TypeVar("T")
FitKey = tuple[str, int | None]  # the model name and the split index, which is None for the refit


@dataclass
class FitCheckpoint:
    """If `checkpoint` is None, no fit is found and none is written."""

    checkpoint: Checkpoint | None
    dataset: Dataset
    worker_count: int
    _entry_keys: dict[FitKey, str] = field(default_factory=dict)
    # By `id`. The reference keeps the id unique.
    _spec_keys: dict[int, tuple[FitSpec, str]] = field(default_factory=dict)
    _queue: dict[FitKey, tuple[Future, float]] = field(default_factory=dict)

    def find_fit(self, key: FitKey, spec: FitSpec) -> tuple[Model, float] | None:
        """Return the stored model and its training time. Must precede `queue_fit` for `key`."""
        if self.checkpoint is None:
            return None
        self._entry_keys[key] = self._compute_entry_key(spec)
        return None if spec.validate_all_rows else self.checkpoint.read(self._entry_keys[key])

    def run_stage(
        self,
        spec: FitSpec,
        key: object,
        description: str,
        compute: Callable[[], T],
        should_stop: StopCondition,
    ) -> T:
        """Return the stored result of one stage of the fit `spec`, or compute and store it."""
        if self.checkpoint is None:
            return compute()
        if id(spec) not in self._spec_keys:
            self._spec_keys[id(spec)] = spec, self._compute_entry_key(spec)
        entry_key = compute_fingerprint(self._spec_keys[id(spec)][1], key)
        if (stored := self.checkpoint.read(entry_key)) is not None:
            log.info("Reusing %s from the checkpoint.", description)
            return stored
        result = compute()
        if not should_stop.was_triggered:
            self.checkpoint.write(entry_key, result)
        return result

    def queue_fit(self, key: FitKey, model: Future, seconds: float) -> None:
        if self.checkpoint is not None:
            self._queue[key] = model, seconds

    def write_queued(self) -> None:
        while self.checkpoint is not None and self._queue:
            key, (future, seconds) = self._queue.popitem()
            model = self.dataset.executor.result(future)
            self.checkpoint.write(self._entry_keys[key], (model, seconds))

    def discard_model(self, name: str) -> None:
        """Remove all fits of a failed model, since those that have not predicted may fail too."""
        self._queue = {key: fit for key, fit in self._queue.items() if key[0] != name}
        if self.checkpoint is not None:
            self.checkpoint.remove_entries(v for k, v in self._entry_keys.items() if k[0] == name)

    def _compute_entry_key(self, spec: FitSpec) -> str:
        """Hash every value that determines the model. `Checkpoint` adds the code revision."""
        dataset, labeler = self.dataset, self.dataset.labeler
        return compute_fingerprint(
            (dataset.checksum, labeler.roles, labeler.target),
            (dataset.audit.digest, labeler.folds.generalizes_to, spec.row_filter, spec.row_count),
            (spec.learner.get_checkpoint_identity(), spec.rounds),
            replace(spec.task_spec, row_bytes=0),
            (spec.strategy, spec.shard_count, spec.shard_indices),
            self.worker_count if STRATEGIES[spec.strategy].spans_workers else None,
            get_library_versions(),
            sklearn.get_config() | {"display": None, "print_changed_only": None},
        )
