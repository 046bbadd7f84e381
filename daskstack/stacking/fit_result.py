"""Assembling the fitted stack and its summary at the end of a fit."""

import math
from dataclasses import dataclass, replace

import sklearn

from daskstack.combiners.cross_fitting import CrossFitResult
from daskstack.execution.executor import Future
from daskstack.learners.base import Model
from daskstack.model.stack import SKLEARN_DEFAULTS, FittedStack
from daskstack.model.summary import FitReport, LeaderboardRow, ModelStatus, build_fit_report
from daskstack.stacking.explain import compute_background
from daskstack.stacking.fold_loop import FoldLoop
from daskstack.stacking.out_of_fold import OofArrays


@dataclass(frozen=True)
class StackFitResult:
    stack: FittedStack
    summary: FitReport
    arrays: OofArrays


def build_fit_result(
    folds: FoldLoop,
    assessment: CrossFitResult,
    members: dict[str, Model],
    interval_fit: Future | None,
    stage_seconds: dict[str, float],
) -> StackFitResult:
    dataset, labeler, oof = folds.context.dataset, folds.context.dataset.labeler, folds.oof
    intervals, coverage = dataset.executor.result(interval_fit) if interval_fit else (None, {})
    stack = FittedStack(
        labeler.schema,
        labeler.roles,
        labeler.target,
        folds.context.task_spec.loss,
        members,
        {name: oof.methods[name] for name in members},
        {name: oof.get_column_count(name) for name in members},
        assessment.combiner,
        folds.context.settings.passthrough,
        assessment.threshold,
        {name: rounds for name in members if (rounds := folds.get_refit_rounds(name))},
        sklearn_config={k: v for k, v in sklearn.get_config().items() if k in SKLEARN_DEFAULTS},
        monotone_constraints=dict(folds.context.task_spec.monotone_constraints),
        intervals=intervals,
        background=compute_background(dataset, folds.context.task_spec),
    )
    rows = {name: _build_leaderboard_row(name, folds, name in members) for name in oof.methods}
    unlabeled_count = dataset.input_row_count - dataset.row_count
    summary = build_fit_report(
        stack, assessment, rows, labeler.folds, dataset.audit, unlabeled_count
    )
    arrays = OofArrays(oof, folds.active_models)
    summary = replace(summary, binned=summary.binned | coverage, stage_seconds=stage_seconds)
    return StackFitResult(stack, summary, arrays)


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _build_leaderboard_row(name: str, folds: FoldLoop, is_member: bool) -> LeaderboardRow:
    model_plan = folds.context.plan.by_model.get(name)
    strategy = model_plan.strategy if model_plan else ""
    row = LeaderboardRow(strategy=strategy, fit_seconds=sum(folds.tracker.get_fit_seconds(name)))
    if (error := folds.tracker.failures.errors.get(name)) is not None:
        return replace(row, status=ModelStatus.FAILED, error=format_error(error))
    if name in folds.skipped_models:
        return replace(row, status=ModelStatus.SKIPPED)
    member_status = ModelStatus.TRUNCATED if name in folds.truncated_models else ModelStatus.USED
    microseconds = 1e6 * folds.oof.scores[name].seconds_per_row
    return replace(
        row,
        status=member_status if is_member else ModelStatus.PRUNED,
        folds=folds.oof.fold_count,
        score_microseconds=microseconds if math.isfinite(microseconds) else math.nan,
    )
