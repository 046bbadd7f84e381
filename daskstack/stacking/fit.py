"""The stacking method. `_run_stacking` and `_fit_output` show its four steps."""

import logging
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from daskstack.combiners.base import WeightedCombiner
from daskstack.combiners.cross_fitting import CrossFitResult, cross_fit_combiner
from daskstack.errors import ModelFailedWarning
from daskstack.execution.executor import Executor, run_with_retries
from daskstack.execution.inputs import FitInputs, PartitionedInput, open_input
from daskstack.learners.base import Model
from daskstack.progress import FitStatus, Progress, track_job
from daskstack.stacking.fit_checkpoint import FitKey
from daskstack.stacking.fit_result import StackFitResult, build_fit_result, format_error
from daskstack.stacking.fit_tracker import FailureLog
from daskstack.stacking.fold_loop import FoldLoop, TimeBudget
from daskstack.stacking.intervals import submit_interval_fit
from daskstack.stacking.multi_output import (
    TaskFitResult,
    iter_fold_loops,
)
from daskstack.stacking.preparation import FitSettings, prepare_outputs

log = logging.getLogger("daskstack")


def _run_stacking(
    executor: Executor,
    source: PartitionedInput,
    settings: FitSettings,
    budget: TimeBudget | None,
    failures: defaultdict[str, FailureLog],
    progress: Progress,
) -> TaskFitResult:
    stages, results = _StageTimer(executor, progress), []
    # 1. Assign a fold to every row, and plan how each model trains.
    with stages.enter_stage("read"):
        task, contexts = prepare_outputs(executor, source, settings)
    with closing(iter_fold_loops(task, contexts, budget, failures, progress)) as loops:
        for folds in loops:
            results.append(_fit_output(folds, stages))
            stages.seconds.clear()
    return TaskFitResult.from_outputs(task, source.roles, results)


def _fit_output(folds: FoldLoop, stages: "_StageTimer") -> StackFitResult:
    """Run the steps that each target or quantile needs for itself."""
    settings = folds.context.settings
    # 2. Train each model per fold, and predict the rows that it has not seen.
    with stages.enter_stage("folds"):
        folds.run()
    members = None
    while members is None:  # repeats without any model that fails in its refit
        # 3. Fit the combiner on the Dask array of out-of-fold predictions.
        with stages.enter_stage("combine"):
            assessment = _fit_combiner(folds, settings)
            intervals = submit_interval_fit(folds.oof, assessment.cross_fitted)
        # 4. Refit the models that the combiner uses on all rows.
        with stages.enter_stage("refit"):
            members = _refit_members(folds, _select_members(folds, assessment, settings))
    return build_fit_result(folds, assessment, members, intervals, dict(stages.seconds))


def fit_stack(
    executor: Executor, inputs: FitInputs, settings: FitSettings, started: float
) -> TaskFitResult:
    """Fit a stack. `started` is the `clock` time from which `time_limit` counts."""
    if settings.time_limit is not None:
        executor.deadline = started + settings.time_limit
    source = open_input(inputs, settings.column_requirements, executor)
    return fit_source(executor, source, settings, started)


def fit_source(
    executor: Executor, source: PartitionedInput, settings: FitSettings, started: float
) -> TaskFitResult:
    if settings.checkpoint is not None:
        settings.checkpoint.open()
    budget = None if settings.time_limit is None else TimeBudget(started, settings.time_limit)
    failures = defaultdict[str, FailureLog](FailureLog)  # by output
    with track_job("fit", source.roles.target_label) as progress:
        run_job = partial(_run_stacking, executor, source, settings, budget, failures, progress)
        result = run_with_retries(executor, run_job)
    for title, output_failures in failures.items():
        stack = f"the stack of {title}" if len(failures) > 1 else "the stack"
        for name, error in output_failures.errors.items():
            message = f"Model {name!r} failed and is left out of {stack}: {format_error(error)}"
            warnings.warn(message, ModelFailedWarning, stacklevel=4)
    return result


def _fit_combiner(folds: FoldLoop, settings: FitSettings) -> CrossFitResult:
    layout, combiner = folds.context.dataset.labeler.folds, folds.context.combiner
    train_masks = layout.get_meta_train_mask(folds.oof.fold_count)
    cross_fit = partial(
        cross_fit_combiner, combiner, train_masks, layout.n_splits, settings.threshold
    )
    assessment = folds.get_combiner_input().run(cross_fit)
    if isinstance(fitted := assessment.combiner, WeightedCombiner):
        if not fitted.members:
            log.info("Every model has zero weight, so the intercept alone predicts.")
        for name, weight in zip(fitted.methods, fitted.weights.tolist(), strict=True):
            if model_progress := folds.tracker.progress.models.get(name):
                model_progress.weight = weight
    return assessment


def _select_members(
    folds: FoldLoop, assessment: CrossFitResult, settings: FitSettings
) -> list[str]:
    """The best single model is always kept, as the baseline of `evaluate`."""
    losses = assessment.metrics.by_cluster.losses
    best_model = min(folds.active_models, key=lambda name: losses[name].sum())
    selected = {best_model, *assessment.combiner.members}
    return [name for name in folds.active_models if name in selected or settings.refit_all_models]


def _refit_members(folds: FoldLoop, names: list[str]) -> dict[str, Model] | None:
    """Return the refitted models, or None if one of them failed."""
    tracker = folds.tracker
    # A truncated model's weight is valid only for that model, so it is not trained again.
    trainable = [
        n for n in names if n in folds.context.learners and n not in folds.truncated_models
    ]
    trainable.sort(key=lambda name: sum(tracker.get_fit_seconds(name)), reverse=True)
    keys: list[FitKey] = [(name, None) for name in trainable]
    tracker.cancel(tracker.fits.keys() - set(keys))
    rounds = {name: folds.get_refit_rounds(name) for name in trainable}
    deadline = folds.budget.training_deadline if folds.budget else math.inf
    tracker.submit(keys, rounds, folds.get_staged_deadlines(deadline))
    tracker.wait(keys, deadline)
    tracker.cancel(keys)
    if tracker.failures.errors.keys() & set(names):
        return None
    refitted = {
        key[0]: tracker.pop_model(key) for key in keys if tracker.get_status(key) == FitStatus.DONE
    }
    if late := [name for name in trainable if name not in refitted]:
        log.info("No time to refit %s; keeping the model of the first fold.", ", ".join(late))
    futures = [(folds.fallback_models | refitted)[name] for name in names]
    return dict(zip(names, folds.context.dataset.executor.gather(futures), strict=True))


@dataclass
class _StageTimer:
    executor: Executor
    progress: Progress
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @contextmanager
    def enter_stage(self, name: str) -> Iterator[None]:
        self.progress.set_stage(name)
        started = time.perf_counter()
        with self.executor.open_span(name):
            yield
        self.seconds[name] += time.perf_counter() - started
