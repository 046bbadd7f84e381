"""The progress of a running job, and the listeners that observe it. Jobs never render output."""

from __future__ import annotations

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import partial

from daskstack.formatting import format_count, format_duration


class Stage(StrEnum):
    READ = "read"
    FOLDS = "folds"
    COMBINE = "combine"
    REFIT = "refit"
    SCORE = "score"
    DONE = "done"
    FAILED = "failed"


class FitStatus(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"

    @property
    def is_pending(self) -> bool:
        return self in (FitStatus.WAITING, FitStatus.RUNNING)


REFIT = "refit"  # the refit's key in ModelProgress.fit_states
_STAGE_LABELS = {
    Stage.READ: "Reading the data",
    Stage.FOLDS: "Training on the folds",
    Stage.COMBINE: "Combining the models",
    Stage.REFIT: "Refitting on all rows",
    Stage.SCORE: "Scoring",
    Stage.DONE: "Done",
    Stage.FAILED: "Stopped",
}
_TIME_FORMAT = "%Y-%m-%d %H:%M:%S UTC"
# A view can block, for example on a lost scheduler, and must not delay the end of the job.
_VIEW_JOIN_TIMEOUT_SECONDS = 1.0


@dataclass
class ModelProgress:
    strategy: str
    fit_states: dict[str, FitStatus] = field(default_factory=dict)  # by str(fold), or REFIT
    loss: float | None = None  # over the completed folds
    weight: float | None = None
    remaining_seconds: float | None = None

    @property
    def completed_fold_count(self) -> int:
        return sum(state == "done" for fold, state in self.fit_states.items() if fold != REFIT)

    @property
    def is_busy(self) -> bool:
        return not {"waiting", "running"}.isdisjoint(self.fit_states.values())


@dataclass
class Progress:
    """The state of one job. It is JSON-serializable, so that it can be sent to the scheduler."""

    job: str  # fit, predict or evaluate
    stage: Stage = Stage.READ
    row_count: int | None = None
    completed_row_count: int = 0
    partition_count: int = 0
    completed_partition_count: int = 0
    reused_partition_count: int = 0  # completed by an earlier run
    fold_count: int = 0
    metric: str = ""
    models: dict[str, ModelProgress] = field(default_factory=dict)
    remaining_seconds: float | None = None
    start_time: float = field(default_factory=time.monotonic)
    target: str = ""  # empty unless the target is a named column
    started_at: str = field(default_factory=lambda: time.strftime(_TIME_FORMAT, time.gmtime()))
    elapsed_seconds: float = 0.0  # set only in snapshots
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def notify_listeners(self) -> None:
        for listener in _listeners.get():
            listener(self)

    def set_stage(self, stage: Stage | str) -> None:
        if stage == Stage.SCORE and not self.completed_row_count:
            self.reused_partition_count = self.completed_partition_count
        self.stage = Stage(stage)
        self.notify_listeners()

    def take_snapshot(self) -> Progress:
        """Return an independent copy. Thread-safe, because `dict` copies atomically."""
        models = {
            name: replace(model, fit_states=dict(model.fit_states))
            for name, model in dict(self.models).items()
        }
        return replace(self, models=models, elapsed_seconds=time.monotonic() - self.start_time)

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=lambda numpy_scalar: numpy_scalar.item())

    @classmethod
    def from_json(cls, text: str) -> Progress:
        state = json.loads(text)
        models = {name: ModelProgress(**model) for name, model in state["models"].items()}
        return cls(**state | {"models": models, "stage": Stage(state["stage"])})

    @property
    def is_finished(self) -> bool:
        return self.stage in (Stage.DONE, Stage.FAILED)

    @property
    def stage_label(self) -> str:
        return _STAGE_LABELS[self.stage]

    def format_status(self) -> list[str]:
        """Return the counts, throughput, elapsed time and remaining time of a snapshot."""
        items, remaining, elapsed = [], self.remaining_seconds, self.elapsed_seconds
        if total := self.partition_count:
            completed = self.completed_partition_count
            items.append(f"{completed:,} of {format_count(total, 'partition')}")
            scored = completed - self.reused_partition_count
            remaining = elapsed * (total - completed) / scored if scored else None
        if self.completed_row_count and elapsed:
            rate = self.completed_row_count / elapsed
            items += [format_count(self.completed_row_count, "row"), f"{rate:,.0f} rows/s"]
        elif self.row_count and not total:
            items.append(format_count(self.row_count, "row"))
        items.append(format_duration(elapsed))
        if remaining and remaining >= 1 and not self.is_finished:
            items.append(f"about {format_duration(remaining, whole_seconds=True)} left")
        return items


Listener = Callable[[Progress], None]
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def register_listener(listener: Listener) -> Iterator[None]:
    """Call ``listener`` on every update of the jobs that this thread runs in the context."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def poll_progress(
    open_view: Callable[[], AbstractContextManager[Listener]], interval_seconds: float
) -> Iterator[None]:
    """Open a view for each job and update it from a background thread, so no job blocks on it."""
    current: Progress | None = None

    def send_snapshots(progress: Progress, view: Listener, stopped: threading.Event) -> None:
        view(progress.take_snapshot())
        while not stopped.wait(interval_seconds):
            view(progress.take_snapshot())
        view(progress.take_snapshot())

    def handle_update(progress: Progress) -> None:
        nonlocal current
        if current is None:
            current = progress
            view, stopped = contexts.enter_context(open_view()), threading.Event()
            target = partial(send_snapshots, progress, view, stopped)
            thread = threading.Thread(target=target, name="daskstack-progress", daemon=True)
            thread.start()
            contexts.callback(thread.join, _VIEW_JOIN_TIMEOUT_SECONDS)
            contexts.callback(stopped.set)  # runs before the join
        if progress is current and progress.is_finished:
            current = None
            contexts.close()

    with ExitStack() as contexts, register_listener(handle_update):
        yield


@contextmanager
def track_job(job: str, target: str = "") -> Iterator[Progress]:
    progress = Progress(job, target=target)
    progress.notify_listeners()
    try:
        yield progress
    except BaseException:
        progress.set_stage(Stage.FAILED)
        raise
    progress.set_stage(Stage.DONE)
