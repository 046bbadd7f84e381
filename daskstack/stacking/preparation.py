"""The first step of a fit: reading the data, assigning folds, and planning the training."""

import logging
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from daskstack.combiners import create_combiner, require_monotone
from daskstack.combiners.base import Combiner
from daskstack.data.block import RowFilter, compute_sampling_rates
from daskstack.data.partition import ColumnRequirements
from daskstack.data.schema import ColumnName
from daskstack.data.target import Target
from daskstack.errors import SettingError
from daskstack.execution.dataset import Dataset
from daskstack.execution.executor import Executor
from daskstack.execution.ingest import ingest_datasets
from daskstack.execution.inputs import PartitionedInput
from daskstack.features.base import MonotoneConstraints
from daskstack.folds import FoldRule
from daskstack.folds.sklearn_splitter import Prefit
from daskstack.folds.target_view import TargetView
from daskstack.learners import monotone
from daskstack.learners.base import Learner, TaskSpec
from daskstack.learners.factory import create_learners, parse_estimators
from daskstack.learners.sklearn_adapter.routed import RoutedArguments
from daskstack.model.task import Task
from daskstack.numerics.losses import LogLoss, Loss, Quantile
from daskstack.persistence.checkpoint import Checkpoint
from daskstack.planning import Plan, make_plan
from daskstack.stacking.fit_task import FitSpec

log = logging.getLogger("daskstack")


@dataclass(frozen=True)
class FitSettings:
    """The validated parameters of a stacking estimator."""

    is_classifier: bool | None  # None: inferred from the target
    loss: Loss  # for a numeric target; with `quantiles`, that of the first
    fold_rule: FoldRule
    estimators: Any = None
    final_estimator: Any = None
    stack_method: str = "auto"
    passthrough: bool = False
    seed: int = 0
    time_limit: float | None = None
    checkpoint: Checkpoint | None = None
    categorical: Collection[ColumnName] = ()
    strategies: Mapping[str, str] = field(default_factory=dict)
    max_train_rows: int | None = None
    threshold: float | str | None = None
    monotone_constraints: MonotoneConstraints = field(default_factory=dict)
    quantiles: tuple[float, ...] = ()  # empty unless `quantile` is a list
    # By model: what metadata routing passes to it, if that is not just the sample weights.
    fit_arguments: Mapping[str, RoutedArguments] = field(default_factory=dict)
    # Refit even the models without weight, so that each can be evaluated on new rows.
    refit_all_models: bool = False

    @property
    def column_requirements(self) -> ColumnRequirements:
        rule = self.fold_rule
        return ColumnRequirements(
            rule.key_columns, rule.excluded_columns, rule.groups_are_features, self.categorical
        )


@dataclass(frozen=True)
class FitContext:
    dataset: Dataset
    task_spec: TaskSpec
    learners: dict[str, Learner]
    combiner: Combiner
    sampling_rates: np.ndarray | None
    plan: Plan
    settings: FitSettings

    def count_training_rows(self, fold: int | None) -> int:
        """Return the expected number of training rows of `fold`, or of the refit for None."""
        audit, rates = self.dataset.audit, self.sampling_rates
        class_counts = audit.class_counts if fold is None else audit.train_counts[fold]
        return int(class_counts.sum() if rates is None else (class_counts * rates).sum())

    def create_fit_spec(self, name: str, fold: int | None, rounds: int | None) -> FitSpec:
        folds, model_plan = self.dataset.labeler.folds, self.plan.by_model[name]
        all_buckets = np.ones(folds.train_mask.shape[1], bool)
        buckets = all_buckets if fold is None else folds.train_mask[fold]
        return FitSpec(
            self.learners[name],
            self.task_spec,
            RowFilter(buckets, self.sampling_rates, seed=self.task_spec.seed),
            max(1, self.count_training_rows(fold)),
            self.count_training_rows(None),
            model_plan.strategy,
            rounds,
            model_plan.shard_count,
            validation_filter=None if fold is None else RowFilter(folds.test_mask[fold]),
            table_id=self.dataset.table_id,
        )


def prepare_outputs(
    executor: Executor, source: PartitionedInput, settings: FitSettings
) -> tuple[Task, list[FitContext]]:
    """Read and fold the table once, and return the context of each of the task's outputs."""
    task, datasets = ingest_outputs(executor, source, settings)
    losses: list[Loss] = [Quantile(level) for level in task.quantiles] or [settings.loss]
    pairs = zip(datasets, losses * len(task.targets), strict=True)
    return task, [prepare_fit(dataset, replace(settings, loss=loss)) for dataset, loss in pairs]


def ingest_outputs(
    executor: Executor,
    source: PartitionedInput,
    settings: FitSettings,
    fitted_targets: Sequence[Target] = (),
) -> tuple[Task, list[Dataset]]:
    """Return each output's dataset. The data must have the classes of `fitted_targets`."""
    if isinstance(settings.fold_rule, Prefit) and (
        source.roles.other_targets or settings.quantiles
    ):
        raise SettingError(
            "cv='prefit' takes one target and one quantile, because each output has its own "
            "models. Fit one stack for each, or choose another cv."
        )
    options = settings.is_classifier, settings.categorical, settings.seed
    datasets = ingest_datasets(executor, source, settings.fold_rule, *options, fitted_targets)
    task = Task(tuple(dataset.labeler.target for dataset in datasets), settings.quantiles)
    table_id = uuid.uuid4().hex if task.is_multi_output else None
    for index, dataset in enumerate(datasets):
        if not (isinstance(dataset.labeler, TargetView) and dataset.labeler.has_separate_folds):
            datasets[index] = replace(dataset, table_id=table_id)
    return task, [datasets[index] for index in task.target_indices]


def prepare_fit(dataset: Dataset, settings: FitSettings) -> FitContext:
    labeler, audit, forced = dataset.labeler, dataset.audit, settings.strategies
    target, folds, has_weights = labeler.target, labeler.folds, labeler.roles.weight is not None
    loss = LogLoss(target.n_classes) if target.n_classes else settings.loss
    loss.check_range(target.name, audit.target_range[0], audit.target_range[2])
    if settings.threshold is not None and target.n_classes != 2:
        raise SettingError(f"threshold={settings.threshold!r} needs exactly two target classes.")
    rates = compute_sampling_rates(audit.class_counts, settings.max_train_rows)
    row_count = dataset.row_count if rates is None else int(audit.class_counts @ rates)
    if rates is not None:
        log.info("Training on a sample of about %s rows.", f"{row_count:,}")
    row_bytes = dataset.size.byte_count / dataset.input_row_count
    is_weighted = has_weights or (rates is not None and bool(target.n_classes))
    spec = TaskSpec(
        labeler.schema,
        loss,
        dataset.row_count,
        row_bytes,
        settings.seed,
        is_weighted,
        folds.gap,
        settings.monotone_constraints,
        None if rates is None else row_count,
    )
    monotone.check_constraints(spec)
    estimators, is_prefit = settings.estimators, not folds.train_mask.any()
    learners = create_learners(
        estimators, settings.stack_method, spec, target, is_prefit, forced, settings.fit_arguments
    )
    # The default stack omits a member that does not fit in memory and cannot be sharded.
    unshardable = [name for name in learners if "sharded" not in learners[name].strategies]
    listed = dict(parse_estimators(estimators))
    optional = [name for name in unshardable if name not in listed]
    optional = optional if len(optional) < len(learners) else []
    passthrough, workers = settings.passthrough, dataset.executor.wait_for_workers()
    combiner = create_combiner(settings.final_estimator, passthrough, learners, target, has_weights)
    if spec.monotone_constraints:
        monotone.require_enforcement(learners, spec)
        require_monotone(combiner, passthrough)
    if not all(learner.is_staged for learner in learners.values()):
        dataset = dataset.drop_spread_blocks()
    data = spec, dataset.size, folds, audit, row_count
    plan = make_plan(learners, *data, workers, forced, combiner, passthrough, optional)
    learners = {name: learners[name] for name in plan.by_model}
    return FitContext(dataset, spec, learners, combiner, rates, plan, settings)
