"""Running a step for each output of a stack, and assembling the results."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from daskstack import clock
from daskstack.data.partition import ColumnRoles
from daskstack.execution.dataset import Dataset
from daskstack.model.multi_output import AnyStack, MultiOutputStack
from daskstack.model.summary import FitReport
from daskstack.model.task import Task
from daskstack.progress import Progress
from daskstack.stacking.fit_result import StackFitResult
from daskstack.stacking.fit_task import release_cache
from daskstack.stacking.fit_tracker import FailureLog, FitTracker
from daskstack.stacking.fold_loop import FoldLoop, TimeBudget
from daskstack.stacking.out_of_fold import OofArrays
from daskstack.stacking.preparation import FitContext
from daskstack.stacking.strategies import get_distributed_fit

log = logging.getLogger("daskstack")
_PRIORITIES_PER_OUTPUT = 1_000_000  # more than the fits of any output


@dataclass(frozen=True)
class TaskFitResult:
    """The tuples have one entry per output."""

    stack: AnyStack
    summaries: tuple[FitReport, ...]
    arrays: tuple[OofArrays, ...]

    @classmethod
    def from_outputs(
        cls, task: Task, roles: ColumnRoles, results: Sequence[StackFitResult]
    ) -> "TaskFitResult":
        stacks = tuple(result.stack for result in results)
        stack = MultiOutputStack(task, roles, stacks) if task.is_multi_output else stacks[0]
        return cls(stack, tuple(r.summary for r in results), tuple(r.arrays for r in results))


def iter_fold_loops(
    task: Task,
    contexts: Sequence[FitContext],
    budget: TimeBudget | None,
    failures: Mapping[str, FailureLog],
    progress: Progress,
) -> Generator[FoldLoop, None, None]:
    """Yield each output's loop. `failures` has the log of each output by its title.

    On a cluster the next output's fits are queued too, at a lower priority. They use the threads
    that this output's last folds, combiner and refits leave idle.
    """
    titles, loops = task.output_titles, dict[int, FoldLoop]()

    def open_loop(index: int, loop_progress: Progress) -> FoldLoop:
        priority = -2 - index * _PRIORITIES_PER_OUTPUT
        tracker = FitTracker(contexts[index], failures[titles[index]], loop_progress, priority)
        loops[index] = FoldLoop(tracker, split_budget(budget, len(titles) - index, len(titles)))
        return loops[index]

    overlaps = budget is None and all(map(_can_overlap, contexts))
    with share_cache([context.dataset for context in contexts]):
        try:
            for index, context in enumerate(contexts):
                announce_output(task, index, progress)
                progress.fold_count = context.dataset.labeler.folds.n_splits
                loop = loops.get(index) or open_loop(index, progress)
                progress.models = loop.tracker.progress.models
                progress.row_count, loop.tracker.progress = context.dataset.row_count, progress
                if overlaps and index + 1 < len(contexts):
                    loop.submit_required_folds()
                    # The progress views show only the current output.
                    open_loop(index + 1, replace(progress)).submit_required_folds()
                yield loop
                loops.pop(index).tracker.close()
        finally:
            for loop in loops.values():
                loop.tracker.close()


def _can_overlap(context: FitContext) -> bool:
    """Threads ignore priorities, and a fit across the cluster blocks the client."""
    strategies = {plan.strategy for plan in context.plan.by_model.values()}
    is_blocking = any(s == "staged" or get_distributed_fit(s, context.dataset) for s in strategies)
    return hasattr(context.dataset.executor, "client") and not is_blocking


def announce_output(task: Task, index: int, progress: Progress) -> None:
    if task.is_multi_output:
        titles = task.output_titles
        progress.target = f"{titles[index]} ({index + 1} of {len(titles)})"
        log.info("Fitting %s.", progress.target)


def split_budget(budget: TimeBudget | None, remaining_count: int, total: int) -> TimeBudget | None:
    """Return the next output's equal share of the time that is left."""
    if budget is None or total == 1:
        return budget
    now = clock.now()
    return TimeBudget(now, max(0.0, budget.started + budget.seconds - now) / remaining_count)


@contextmanager
def share_cache(datasets: Sequence[Dataset]) -> Iterator[None]:
    """Free what the outputs' fits have shared on the workers, such as LightGBM's bins, on exit."""
    try:
        yield
    finally:
        for table_id in {dataset.table_id for dataset in datasets if dataset.table_id}:
            datasets[0].executor.run_on_workers(partial(release_cache, table_id, False))
