"""The verdict, leaderboard and diagnostics of a fit, small enough to be saved with the model."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Self

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.combiners.base import WeightedCombiner
from daskstack.combiners.cross_fitting import CrossFitResult
from daskstack.data.schema import ColumnName
from daskstack.folds import Folds
from daskstack.folds.audit import FoldAudit
from daskstack.formatting import escape_text, format_metric_name, format_number
from daskstack.learners.sharded import average_importances
from daskstack.model.contribution_summary import ContributionSummary
from daskstack.model.stack import FittedStack
from daskstack.numerics.additive import ClusterSums
from daskstack.numerics.losses import Loss
from daskstack.numerics.metrics import ClassificationMetrics

_NO_SIGNAL = "Neither clearly beats a constant: the features may say little about the target."
_INTERCEPT_DROPPED = (
    "The target's mean drifts unevenly, so the weights were scaled to sum to 1, with no intercept."
)


@register_dataclass("verdict")
@dataclass(frozen=True)
class Verdict:
    """The stack compared with its best single model. ``print`` it for a summary.

    Attributes
    ----------
    gain, low, high : float
        The best model's loss minus the stack's, and the bounds of its 95% confidence interval.
    question : str
        What the validation rows represent: new rows, new groups, later times, ...
    scoring_cost : float
        The stack's scoring time as a multiple of the best model's.
    truncated_models : tuple of str
        The members whose training ``time_limit`` stopped early.
    """

    best_model: str
    best_loss: float
    stack_loss: float
    gain: float
    low: float
    high: float
    measure: str
    question: str
    by_group: bool = False
    scoring_cost: float = math.nan
    advice: str = ""
    truncated_models: tuple[str, ...] = ()

    @classmethod
    def from_losses(
        cls, sums: ClusterSums, loss: Loss, models: Sequence[str], question: str, by_group: bool
    ) -> Self:
        losses = {name: sums.estimate_loss(loss, name)[0] for name in [*models, "stack"]}
        best = min(models, key=losses.__getitem__)
        gain, low, high = sums.estimate_loss(loss, best, minus="stack")
        metric = loss.metric
        return cls(best, losses[best], losses["stack"], gain, low, high, metric, question, by_group)

    def widen_interval(self, in_sample_loss: float) -> Self:
        """Allow for the weights' variance, which shows as cross-fitted minus in-sample loss."""
        optimism = self.stack_loss - in_sample_loss
        return replace(self, high=max(self.high, self.gain + 2 * optimism))

    @property
    def outcome(self) -> str:
        """``"better"``, ``"worse"``, ``"unclear"``, or ``"truncated"`` if any member is."""
        if self.truncated_models:
            return "truncated"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"

    def __str__(self) -> str:
        relation = "not clearly different from"
        if self.low > 0 or self.high < 0:
            relation = "better than" if self.low > 0 else "worse than"
        percentage = f" ({self.gain / self.best_loss:+.2%})" if self.best_loss else ""
        gain, low, high = (f"{float(f'{x:.3g}'):,g}" for x in (self.gain, self.low, self.high))
        text = (
            f"On {self.question}, the stack is {relation} its best single model, "
            f"{self.best_model}: {format_metric_name(self.measure)} "
            f"{format_number(self.stack_loss)} against {format_number(self.best_loss)}. "
            f"The gain is {gain}{percentage}, with a 95% interval"
            f"{' by group' * self.by_group} of {low} to {high}."
        )
        if names := ", ".join(self.truncated_models):
            text = f"The time limit truncated {names}, so the stack is undertrained. {text}"
        if math.isfinite(self.scoring_cost) and self.scoring_cost:
            text += f" It takes {self.scoring_cost:.1f} times as long to score."
        return escape_text(f"{text} {self.advice}".rstrip())


class ModelStatus(StrEnum):
    USED = "used"
    TRUNCATED = "truncated"  # used, although time_limit stopped its training early
    PRUNED = "pruned"
    FAILED = "failed"
    SKIPPED = "skipped"
    NONE = ""  # the rows "constant", "average" and "stack"


@register_dataclass("standing")
@dataclass(frozen=True)
class LeaderboardRow:
    """One row of ``leaderboard_``.

    Attributes
    ----------
    loss, loss_low, loss_high : float
        The out-of-fold loss, and the bounds of its 95% confidence interval.
    weight : float
        The model's weight in a linear combiner; NaN with any other combiner.
    status : str
        ``"used"``, ``"truncated"``, ``"pruned"``, ``"failed"`` or ``"skipped"``.
    strategy : str
        How the model was trained.
    folds : int
        The number of folds that the model completed.
    fit_seconds, score_microseconds : float
        The total training time, and the scoring time per row.
    error_correlation : float
        The correlation of its residuals with those of the best single model.
    error : str
        Why the model failed.
    """

    loss: float = math.nan
    loss_low: float = math.nan
    loss_high: float = math.nan
    weight: float = math.nan
    status: ModelStatus = ModelStatus.NONE
    strategy: str = ""
    folds: int = 0
    fit_seconds: float = 0.0
    score_microseconds: float = math.nan  # per row
    error_correlation: float = math.nan  # with the best single model
    error: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", ModelStatus(self.status))  # saved as a string


@register_dataclass("summary")
@dataclass(frozen=True)
class FitReport:
    """All results of a fit: the value of ``summary_``. It is saved with the model.

    Attributes
    ----------
    leaderboard_rows : dict of LeaderboardRow
        By model name, followed by ``"constant"``, ``"average"`` and ``"stack"``.
    verdict : Verdict
    fold_rule : str
        A description of the folds.
    rows, unlabelled_rows : int
        The numbers of rows with and without a target.
    fold_rows : list of tuple
        The training and validation row counts of every fold of the rule.
    groups_shared : int or None
        The number of groups in both a training and its validation set. None without groups.
    fold_losses : dict
        By leaderboard row, the loss of each fold that ran.
    correlated, correlation : list of str, ndarray
        Model names, and the correlation matrix of their residuals.
    measures : dict
        The metrics of the stack's cross-fitted predictions.
    binned : dict of ndarray
        Regression: ``edges`` and ``density`` (actual by predicted). Classification: ``confusion``
        and ``calibration`` (rows: predicted, observed, weight).
    importances : dict
        The members' own importances by feature. ``feature_importances_`` has the stack's.
    stage_seconds : dict
        The duration of each stage of the fit.
    contributions : ContributionSummary or None
        Aggregates of the feature contributions on a sample of the training rows.
    fit_threshold : float or None
        The decision threshold that ``measures`` and ``binned`` were computed with.
    """

    leaderboard_rows: dict[str, LeaderboardRow]
    verdict: Verdict
    fold_rule: str
    rows: int
    unlabelled_rows: int
    fold_rows: list[tuple[int, int]]
    groups_shared: int | None
    fold_losses: dict[str, dict[int, float]]
    correlated: list[str]
    correlation: np.ndarray
    measures: dict[str, float]
    binned: dict[str, np.ndarray]
    importances: dict[ColumnName, float]
    stage_seconds: dict[str, float] = field(default_factory=dict)
    fit_threshold: float | None = None
    contributions: ContributionSummary | None = None

    @property
    def models(self) -> list[str]:
        """The names of the base models."""
        return list(self.leaderboard_rows)[:-3]

    @property
    def folds_run(self) -> int:
        """The number of folds that ran, which can be fewer than ``fold_rows`` lists."""
        return self.leaderboard_rows["stack"].folds

    def describe_folds(self) -> str:
        fold_count = len(self.fold_rows)
        return self.fold_rule + f", of which {self.folds_run} ran" * (self.folds_run < fold_count)

    def to_leaderboard(self) -> pd.DataFrame:
        rows = self.leaderboard_rows
        records = [asdict(row) | {"status": row.status.value} for row in rows.values()]
        return pd.DataFrame(records, index=pd.Index(list(rows), name="model"))


def build_fit_report(
    stack: FittedStack,
    result: CrossFitResult,
    models: dict[str, LeaderboardRow],
    folds: Folds,
    audit: FoldAudit,
    unlabelled_rows: int,
) -> FitReport:
    """The rows in `models` hold what training knows: status, strategy, times and error."""
    metrics, loss, combiner = result.metrics, stack.loss, stack.combiner
    names = [name for name in models if name in metrics.by_cluster.losses]
    microseconds = sum(models[name].score_microseconds for name in combiner.members)
    verdict = _build_verdict(stack, result, {n: models[n] for n in names}, folds, microseconds)
    norms = np.sqrt(metrics.errors.scatter.diagonal())
    with np.errstate(invalid="ignore", divide="ignore"):
        correlation = metrics.errors.scatter / np.outer(norms, norms)
    with_best = dict(zip(names, correlation[names.index(verdict.best_model)].tolist(), strict=True))
    weights = dict.fromkeys(models, math.nan)
    if isinstance(combiner, WeightedCombiner):
        weights = dict.fromkeys(models, 0.0)
        weights.update(zip(combiner.methods, combiner.weights.tolist(), strict=True))
    rows = {
        name: replace(row, weight=weights[name], error_correlation=with_best.get(name, math.nan))
        for name, row in models.items()
    }
    baseline = LeaderboardRow(folds=max(row.folds for row in models.values()))
    seconds = sum(row.fit_seconds for row in models.values())
    rows["constant"] = rows["average"] = baseline
    rows["stack"] = replace(baseline, fit_seconds=seconds, score_microseconds=microseconds)
    for name in metrics.by_cluster.losses:
        value, low, high = metrics.by_cluster.estimate_loss(loss, name)
        rows[name] = replace(rows[name], loss=value, loss_low=low, loss_high=high)
    fold_weights = {i: weight for i, weight in enumerate(metrics.by_fold.weight) if weight}
    binned = {"edges": result.density_edges, "density": metrics.density}
    if isinstance(metrics.stack, ClassificationMetrics):
        calibration = np.array(metrics.stack.compute_calibration())
        binned = {"confusion": metrics.stack.confusion, "calibration": calibration}
        binned |= {f"curve_{code}": curve for code, curve in metrics.stack.compute_curves().items()}
    members = [(model, np.nan_to_num(weights[n], nan=1)) for n, model in stack.members.items()]
    return FitReport(
        leaderboard_rows=rows,
        verdict=verdict,
        fold_rule=folds.description,
        rows=int(audit.class_counts.sum()),
        unlabelled_rows=unlabelled_rows,
        fold_rows=audit.fold_sizes,
        groups_shared=audit.shared_group_count,
        fold_losses={
            name: {i: float(loss.to_metric(sums[i] / fold_weights[i])) for i in fold_weights}
            for name, sums in metrics.by_fold.losses.items()
        },
        correlated=names,
        correlation=correlation,
        measures=metrics.stack.compute_metrics(),
        binned=binned,
        importances=average_importances(members, stack.schema),
    )


def _build_verdict(
    stack: FittedStack,
    result: CrossFitResult,
    models: dict[str, LeaderboardRow],
    folds: Folds,
    score_microseconds: float,
) -> Verdict:
    sums, loss, question = result.metrics.by_cluster, stack.loss, folds.generalizes_to
    verdict = Verdict.from_losses(sums, loss, list(models), question, stack.roles.group is not None)
    if result.in_sample_loss is not None:
        verdict = verdict.widen_interval(result.in_sample_loss)
    advice, best = [], verdict.best_model
    if all(sums.estimate_loss(loss, "constant", minus=name)[1] <= 0 for name in ("stack", best)):
        advice.append(_NO_SIGNAL)
    dates = [column.name for column in stack.schema.columns if column.kind == "date"]
    if result.is_intercept_dropped:
        advice.append(_INTERCEPT_DROPPED)
    elif dates and question in ("new rows", "new groups"):
        advice.append(
            "These folds mix past and future: if you will predict later times, use "
            f"--time {dates[0]} (cv=TimeFolds({dates[0]!r}))."
        )
    cost = score_microseconds / (models[best].score_microseconds or math.nan)
    truncated = tuple(name for name in models if models[name].status == ModelStatus.TRUNCATED)
    return replace(verdict, scoring_cost=cost, advice=" ".join(advice), truncated_models=truncated)
