"""Training every model on each fold, for as many folds as `cv` and `time_limit` call for."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

from daskstack import clock
from daskstack.combiners.linear import LARGE_TABLE_ROWS, estimate_required_rows
from daskstack.execution.executor import Future
from daskstack.learners.base import PriorModel
from daskstack.learners.sharded import average_rounds
from daskstack.planning.strategies import STRATEGIES
from daskstack.progress import FitStatus
from daskstack.stacking.combiner_input import CombinerInput
from daskstack.stacking.fit_checkpoint import FitKey
from daskstack.stacking.fit_task import FitDeadlines
from daskstack.stacking.fit_tracker import FitTracker
from daskstack.stacking.out_of_fold import OutOfFold
from daskstack.stacking.strategies import get_distributed_fit

# A refit also trains on the validation and early-stopping rows, and for more rounds.
_REFIT_TO_FOLD_TIME_RATIO = 1.7
log = logging.getLogger("daskstack")
_PRIOR_MODEL = "(mean)"
# The relative loss reduction that a built-in model needs, times its share of the scoring cost.
_MIN_GAIN_PER_SCORING_TIME = 3e-4


class FirstFoldDeadlines(NamedTuple):
    last_start: float  # early enough that every model that has finished by then can be refitted
    abandon: float  # for estimators that cannot stop early, provided another model has finished
    truncate: float  # iterative learners return their current model
    final: float


@dataclass(frozen=True)
class TimeBudget:
    started: float
    seconds: float

    @property
    def training_deadline(self) -> float:
        """Leaves 5% of the limit for fetching the models."""
        return self.started + 0.95 * self.seconds

    def get_first_fold_deadlines(self) -> FirstFoldDeadlines:
        now = clock.now()
        remaining = max(0.0, self.training_deadline - now)
        return FirstFoldDeadlines(*(now + remaining * f for f in (0.33, 0.5, 0.75, 0.85)))

    def get_folds_deadline(self, fold_seconds: float) -> float:
        reserve = max(_REFIT_TO_FOLD_TIME_RATIO * fold_seconds, 0.1 * self.seconds)
        return self.training_deadline - reserve

    def count_affordable_folds(self, fold_seconds: float) -> int:
        """Return how many more folds leave enough time for the combiner and the refit."""
        remaining = self.get_folds_deadline(fold_seconds) - clock.now()
        return max(0, int(remaining / max(fold_seconds, 1e-3)))


class FoldLoop:
    def __init__(self, tracker: FitTracker, budget: TimeBudget | None) -> None:
        self.tracker, self.context, self.budget = tracker, tracker.context, budget
        self.oof = OutOfFold(self.context)
        self.skipped_models: set[str] = set()
        self.truncated_models: set[str] = set()
        # Under a time limit, the first fold's models replace the refits that do not finish.
        self.fallback_models: dict[str, Future] = {}
        self._folds = self.context.dataset.labeler.folds
        self._combiner_input: tuple[object, CombinerInput] | None = None

    @property
    def active_models(self) -> list[str]:
        excluded = self.skipped_models | self.tracker.failures.errors.keys()
        return [name for name in self.oof.methods if name not in excluded]

    @property
    def _can_stop_early(self) -> bool:
        return (
            self._folds.may_stop_early
            and self.context.combiner.allows_fold_early_stopping
            and self.context.dataset.row_count >= LARGE_TABLE_ROWS
        )

    @property
    def _required_folds(self) -> list[int]:
        """The folds that run whatever their results, if there is no time limit."""
        return self._folds.split_order[: 1 if self._can_stop_early else None]

    def submit_required_folds(self) -> None:
        """Queue the first fits of `run` without waiting for them."""
        self._submit_folds(self._required_folds, math.inf)

    def run(self) -> None:
        order, budget, fold_seconds = self._folds.split_order, self.budget, 0.0
        if budget is None:
            self._run_folds(self._required_folds)
        else:
            fold_seconds = self._run_timed_first_fold(order[0], budget)
        # Later folds would not reproduce a truncated model, so they cannot share its weight.
        has_time, reason = (
            not self.fallback_models.keys() & {_PRIOR_MODEL, *self.truncated_models},
            "the time limit is near",
        )
        while has_time and (done_count := self.oof.fold_count) < len(order):
            required_count, deadline = len(order), math.inf
            if self._can_stop_early:
                required_rows = self.get_combiner_input().run(estimate_required_rows)
                fold_ends = self.context.dataset.audit.test_counts[order].sum(axis=1).cumsum()
                required_count = 1 + int(fold_ends.searchsorted(required_rows))
            if required_count <= done_count:
                reason = "more would not change the stack"
                break
            if budget is not None:
                affordable_count = done_count + budget.count_affordable_folds(fold_seconds)
                required_count = min(required_count, affordable_count)
                deadline = budget.get_folds_deadline(fold_seconds)
            has_time = required_count > done_count and self._run_folds(
                order[done_count:required_count], deadline
            )
        blending = ", which is blending" if self.oof.fold_count == 1 else ""
        suffix = "" if self.oof.fold_count == len(order) else f": {reason}"
        log.info("Ran %d of %d folds%s%s.", self.oof.fold_count, len(order), blending, suffix)

    def get_combiner_input(self) -> CombinerInput:
        names = self._require_active_models()
        cache_key = names, self.oof.fold_count
        if self._combiner_input is None or self._combiner_input[0] != cache_key:
            min_gains = self._get_min_gains(names)
            self._combiner_input = (
                cache_key,
                CombinerInput(self.context, self.oof, names, min_gains),
            )
        return self._combiner_input[1]

    def get_refit_rounds(self, name: str) -> int | None:
        """Return the mean, over the folds, of the rounds that early stopping implies."""
        fits = (self.tracker.fits.get((name, fold)) for fold in self.oof.folds)
        return average_rounds(average_rounds(fit.summary.refit_rounds) for fit in fits if fit)

    def get_staged_deadlines(self, deadline: float) -> dict[str, FitDeadlines]:
        """A staged fit blocks the client, so it cannot be cancelled and must stop by itself."""
        learners = self.context.learners
        return {n: FitDeadlines(stop_at=deadline) for n in learners if learners[n].is_staged}

    def _require_active_models(self) -> list[str]:
        if not self.active_models:
            raise next(iter(self.tracker.failures.errors.values()))
        return self.active_models

    def _get_min_gains(self, names: list[str]) -> dict[str, float]:
        learners, first_fold = self.context.learners, self._folds.split_order[0]
        costs = {
            name: math.fsum(self.tracker.fits[name, first_fold].summary.scoring_costs)
            for name in names
            if name in learners and learners[name].is_builtin
        }
        total_cost = sum(costs.values()) or 1.0
        return {name: _MIN_GAIN_PER_SCORING_TIME * costs[name] / total_cost for name in costs}

    def _submit_folds(self, folds: list[int], deadline: float) -> tuple[list[str], list[FitKey]]:
        """Return the models, slowest first, and the keys of their fits."""
        names = sorted(self.active_models, key=self._estimate_fit_seconds, reverse=True)
        keys: list[FitKey] = [(name, fold) for fold in folds for name in names]
        self.tracker.submit(keys, deadlines=self.get_staged_deadlines(deadline))
        return names, keys

    def _run_folds(self, folds: list[int], deadline: float = math.inf) -> bool:
        """Train and predict these folds. Return False if `deadline` passed first."""
        tracker = self.tracker
        names, keys = self._submit_folds(folds, deadline)
        for fold in folds:
            fold_keys: list[FitKey] = [(name, fold) for name in names]
            while (pending := tracker.get_pending(fold_keys)) and clock.now() < deadline:
                self._submit_speculative_refits(names)
                tracker.wait(pending, deadline, for_any=True)
                self._collect_scores(wait=False)
            if pending:
                tracker.cancel(keys)
                break
            self._predict_fold(fold)
        self._collect_scores(wait=True)
        return folds[-1] in self.oof.folds

    def _estimate_fit_seconds(self, name: str) -> float:
        first_fit = self.tracker.fits.get((name, self._folds.split_order[0]))
        return first_fit.summary.seconds if first_fit else self.context.plan.by_model[name].seconds

    def _submit_speculative_refits(self, names: list[str]) -> None:
        """Use idle threads for refits that need no result of the folds and can be cancelled."""
        plans, dataset = self.context.plan.by_model.values(), self.context.dataset
        uses_cluster = any(learner.is_staged for learner in self.context.learners.values())
        uses_cluster |= any(get_distributed_fit(plan.strategy, dataset) for plan in plans)
        if self.budget is not None or uses_cluster:
            return
        for name in names:
            learner, key = self.context.learners[name], (name, None)
            is_eligible = learner.is_interruptible and not learner.stops_early
            if (
                is_eligible
                and key not in self.tracker.fits
                and self.tracker.count_idle_threads() > 0
            ):
                self.tracker.submit([key], is_speculative=True)

    def _run_timed_first_fold(self, fold: int, budget: TimeBudget) -> float:
        """Train the models that the time allows, and return the duration of one such fold."""
        tracker, started, limits = self.tracker, clock.now(), budget.get_first_fold_deadlines()
        # The model most likely to finish goes first, so that there is a usable stack.
        safest = min(self.active_models, key=self._rank_overrun_risk, default=None)
        names = sorted(self.active_models, key=lambda name: name != safest)
        keys: list[FitKey] = [(name, fold) for name in names]
        unbounded_keys = [key for key in keys if not self._can_stop_on_time(key[0])]
        stop_times = {key[0]: limits.last_start for key in unbounded_keys}
        deadlines = {
            name: FitDeadlines(limits.last_start, stop_times.get(name, limits.truncate))
            for name in names
        }
        tracker.submit(keys, deadlines=deadlines)
        tracker.wait(unbounded_keys, limits.abandon)
        tracker.wait(keys, limits.final, for_any=True)
        tracker.cancel(unbounded_keys)
        tracker.wait(keys, limits.final)
        tracker.cancel(keys)
        done = {k[0]: tracker.fits[k] for k in keys if tracker.get_status(k) == FitStatus.DONE}
        now = clock.now()
        idle_seconds = now - max((fit.finished_at for fit in done.values()), default=now)
        self.skipped_models = set(self.active_models) - done.keys()
        self.truncated_models = {name for name, fit in done.items() if fit.summary.is_truncated}
        if self.skipped_models:
            log.info("Skipped by time_limit: %s.", ", ".join(sorted(self.skipped_models)))
        if self.skipped_models and not done:
            self._predict_with_prior(fold)
        else:
            self.fallback_models = self._predict_fold(fold)
        self._collect_scores(wait=True)
        return clock.now() - started - idle_seconds

    def _can_stop_on_time(self, name: str) -> bool:
        learner = self.context.learners[name]
        return learner.is_builtin or learner.is_interruptible

    def _rank_overrun_risk(self, name: str) -> tuple[bool, float]:
        """The plan's time estimate is unreliable for an arbitrary estimator."""
        model_plan = self.context.plan.by_model[name]
        is_predictable = STRATEGIES[model_plan.strategy].has_predictable_time
        return not (is_predictable or self._can_stop_on_time(name)), model_plan.seconds

    def _predict_fold(self, fold: int) -> dict[str, Future]:
        names = self._require_active_models()
        models = {name: self.tracker.pop_model((name, fold)) for name in names}
        self.oof.predict(fold, models, self.tracker.pop_validation_rows(fold))
        return models

    def _predict_with_prior(self, fold: int) -> None:
        log.warning("No model finished within the time limit, so the stack predicts a constant.")
        dataset = self.context.dataset
        prior = PriorModel.from_target(dataset.audit.class_counts, dataset.audit.target_range[1])
        is_classifier = self.context.task_spec.n_classes
        self.oof.methods[_PRIOR_MODEL] = "predict_proba" if is_classifier else "predict"
        self.fallback_models = {_PRIOR_MODEL: dataset.executor.broadcast("prior", prior)}
        self.oof.predict(fold, self.fallback_models)

    def _collect_scores(self, wait: bool) -> None:
        try:
            updated_scores = self.oof.collect_scores(wait)
        except self.context.dataset.executor.transient_errors as error:
            self.tracker.failures.validate_all_rows |= self.oof.is_prediction_crash(error)
            raise
        progress = self.tracker.progress
        for name, score in updated_scores.items():
            if score.error is not None:
                self.tracker.record_failure(name, score.error, discard_checkpoint=True)
            elif score.weight_sum and name in progress.models:
                mean_loss = score.loss_sum / score.weight_sum
                progress.models[name].loss = float(self.context.task_spec.loss.to_metric(mean_loss))
                progress.notify_listeners()
