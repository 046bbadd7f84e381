"""Choosing each model's strategy, and estimating the memory, task count and time of a fit."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from daskstack.combiners.base import BATCH_BYTES, Combiner
from daskstack.errors import ClusterError, SettingError, format_suggestion
from daskstack.folds import Folds
from daskstack.folds.audit import FoldAudit
from daskstack.formatting import format_bytes
from daskstack.learners.base import Learner, TaskSpec
from daskstack.limits import MAX_LIGHTGBM_ROWS
from daskstack.planning.plan import IDLE_WORKER_BYTES, DatasetSize, ModelPlan, Plan, WorkerSpec
from daskstack.planning.strategies import STAGED_REFIT_COST, STRATEGIES

log = logging.getLogger("daskstack")

_READ_BYTES_PER_SECOND = 5e8
# Predictions and labels get this fraction of a worker's available memory. Dask spills the rest.
_UNSPILLED_FRACTION = 0.1
# Memory that allocators retain, and the JIT compiler on a machine's first run.
_OVERHEAD_BYTES = 100_000_000
_MIN_STAGED_ROWS = 2_000  # so that no shard is empty
_TASKS_PER_SHARD = 70  # of one staged fit
_ADD_MEMORY = "Give each worker more memory (--memory-limit, or fewer --workers on one machine)"


def make_plan(
    learners: Mapping[str, Learner],
    task_spec: TaskSpec,
    size: DatasetSize,
    folds: Folds,
    audit: FoldAudit,
    training_rows: int,
    workers: Sequence[WorkerSpec],
    forced: Mapping[str, str],
    combiner: Combiner,
    passthrough: bool = False,
    optional: Collection[str] = (),
) -> Plan:
    """Plan for the refit on `training_rows`, and omit the `optional` models that do not fit."""
    for name in forced.keys() - learners.keys():
        suggestion = format_suggestion(name, learners)
        raise SettingError(f"strategies names {name!r}, no model of this stack.{suggestion}")
    largest = max(workers, key=lambda worker: worker.memory_limit)
    available, row_count = largest.available_memory, task_spec.row_count
    oof_row_bytes = 8 * len(learners) * task_spec.n_outputs
    if passthrough:
        is_sparse = task_spec.schema.container == "sparse"
        oof_row_bytes += int(2 * task_spec.row_bytes) if is_sparse else 8 * task_spec.n_features
    # Predictions are held three times: by fold, as array chunks, and joined with their labels.
    oof_rows = int(audit.test_counts.sum())
    spillable = (16 * row_count + oof_rows * (24 + 3 * oof_row_bytes)) // len(workers)
    resident = spillable
    if largest.can_spill:
        resident = min(spillable, int(max(0, available) * _UNSPILLED_FRACTION))
    spillable -= resident
    if size.is_resident:  # with its labels, and the bins that LightGBM models share
        binnings = min(3, sum("binned" in learner.strategies for learner in learners.values()))
        resident += size.resident_memory + row_count * (20 + binnings * task_spec.n_features)
    staged_bytes = max(learner.estimate_shared_memory(task_spec) for learner in learners.values())
    if size.is_spread:
        staged_bytes += size.byte_count + size.converted_bytes + 20 * row_count
    elif staged_bytes and not size.is_resident and largest.can_spill:
        # The first fold's held-out rows.
        staged_bytes += int(audit.test_counts[0].sum() * task_spec.row_bytes)
    if largest.can_spill:
        spillable += staged_bytes // len(workers)
    else:
        resident += staged_bytes
    free_memory = sorted((worker.available_memory - resident for worker in workers), reverse=True)

    planner = _StrategyPlanner(task_spec, training_rows, size, workers, free_memory)
    models: dict[str, ModelPlan] = {}
    for name, learner in learners.items():
        try:
            models[name] = planner.plan(name, learner, forced.get(name))
        except ClusterError:
            if name not in optional:
                raise
            log.warning("Leaving out the model %r, for which the workers are too small.", name)

    block_rows = min(oof_rows, size.max_block_bytes / max(1, task_spec.row_bytes))
    oof_task = _estimate_oof_task_memory(int(block_rows * oof_row_bytes), task_spec.n_outputs)
    if oof_task > free_memory[0]:
        raise ClusterError(
            f"The out-of-fold predictions of one partition need {format_bytes(oof_task)} on a "
            f"worker, which has {format_bytes(max(0, free_memory[0]))} available. {_ADD_MEMORY}, "
            "or use smaller partitions or fewer models."
        )
    fit_count, threads = folds.n_splits + 1, largest.thread_count
    # Folds are predicted while others train.
    tasks = [model.memory for model in models.values()] * fit_count + [oof_task] * size.block_count
    combining = oof_task + combiner.memory_factor * oof_rows * (oof_row_bytes + 24)
    working = max(sum(sorted(tasks)[-threads:]), combining)
    # A fitted model has a second copy while it is sent or compiled.
    fitted = 2 * sum(model.model_memory for model in models.values())
    peak = IDLE_WORKER_BYTES + resident + spillable + working + fitted + _OVERHEAD_BYTES
    return Plan(
        rows=row_count,
        features=task_spec.n_features,
        dataset_size=size,
        fold_rule=folds.description,
        fold_rows=audit.fold_sizes,
        by_model=models,
        workers=tuple(workers),
        resident_memory=resident,
        # Admission control, spilling and the combiner's sampling enforce the usable memory.
        peak_memory=int(min(peak, largest.usable_memory)),
        tasks=size.block_count * (6 + 2 * folds.n_splits) + fit_count * _count_fit_tasks(models),
        seconds=_estimate_seconds(models, size, audit.train_counts.sum() / row_count + 1, workers),
    )


def _count_fit_tasks(models: dict[str, ModelPlan]) -> int:
    return sum(
        _TASKS_PER_SHARD * model.shard_count if model.strategy == "staged" else 3
        for model in models.values()
    )


def _estimate_oof_task_memory(block_bytes: int, output_count: int) -> int:
    """Return the peak of copying a block's predictions, or of a combiner's pass over a batch."""
    # Per class: a row of the Hessian, its factors and the confusion matrix, and a histogram.
    class_bytes = output_count * (96 * output_count + 64_000)
    return max(2 * block_bytes, 12 * min(block_bytes, BATCH_BYTES) + class_bytes)


def _estimate_seconds(
    models: dict[str, ModelPlan], size: DatasetSize, passes: float, workers: Sequence[WorkerSpec]
) -> float:
    """`passes` is the training rows of all folds and the refit, as a multiple of the dataset."""
    threads = sum(worker.thread_count for worker in workers)
    reading = 0 if size.is_resident else 2 * size.byte_count / _READ_BYTES_PER_SECOND
    total = longest = staged = 0.0
    for model in models.values():
        seconds = model.seconds + reading * min(model.model_count, threads)
        if model.strategy == "staged":  # one after another; the refit only continues a fold
            staged += seconds * (passes - 1 + STAGED_REFIT_COST) / min(model.shard_count, threads)
        else:
            total += seconds
            longest = max(longest, model.seconds / min(model.shard_count, threads))
    return float(max(total * passes / threads, 2 * longest) + staged + 1)


@dataclass(frozen=True)
class _StrategyPlanner:
    task_spec: TaskSpec
    row_count: int
    size: DatasetSize
    workers: Sequence[WorkerSpec]
    free_memory: list[int]  # of each worker, beside its resident data, in descending order

    def plan(self, name: str, learner: Learner, forced: str | None) -> ModelPlan:
        self._check_request(name, learner, forced)
        reason = "it was requested"
        rank_count = min(len(self.workers), self.size.block_count)
        if forced and STRATEGIES[forced].spans_workers and rank_count == 1:
            forced, reason = "binned", "one worker or one block leaves nothing to parallelize"
        threads, shortfalls = sum(worker.thread_count for worker in self.workers), []
        for key in [forced] if forced else learner.strategies:
            strategy = STRATEGIES[key]
            if strategy.spans_workers and not (forced or self._may_open_ports):
                continue
            shape = self.row_count, self.task_spec.n_features
            for count in strategy.list_shard_counts(*shape, threads, rank_count):
                # Ranks get equal shards, so the smallest participating worker is the limit.
                available = self.free_memory[count - 1 if strategy.spans_workers else 0]
                memory = self._estimate_memory(learner, key, count)
                if memory <= available:
                    reason = reason if forced else self._explain_choice(learner, key)
                    return self._create_plan(name, learner, key, reason, memory, count)
                shortfalls.append((memory - available, memory, max(0, available)))
        _, memory, available = min(shortfalls)
        can_span = any(STRATEGIES[key].spans_workers for key in learner.strategies)
        raise ClusterError(
            f"The refit of {name!r} needs at least {format_bytes(memory)} on a worker, which has "
            f"{format_bytes(available)} available. {_ADD_MEMORY}, {'add machines, ' * can_span}"
            "set max_train_rows, use smaller partitions, or "
            + ("let the plan choose the strategy." if forced else "drop the model.")
        )

    def _check_request(self, name: str, learner: Learner, forced: str | None) -> None:
        options = learner.strategies
        if forced is not None and forced not in options:
            raise SettingError(
                f"Model {name!r} cannot use the strategy {forced!r}."
                f"{format_suggestion(forced, options)} Choose from {', '.join(options)}."
            )
        if forced == "staged" and self.row_count < _MIN_STAGED_ROWS:
            raise SettingError(
                f"The strategy 'staged' needs {_MIN_STAGED_ROWS:,} training rows, and {name!r} has "
                f"{self.row_count:,}. Remove its entry from strategies."
            )
        if "binned" in options and self.row_count > MAX_LIGHTGBM_ROWS and forced != "sharded":
            raise ClusterError(
                f"LightGBM takes at most {MAX_LIGHTGBM_ROWS:,} rows, and {name!r} would train on "
                f"{self.row_count:,}. Set max_train_rows, or use the strategy 'sharded'."
            )

    def _estimate_memory(self, learner: Learner, key: str, shard_count: int) -> int:
        """Return the larger of a task's peaks: while it reads blocks, and while it trains."""
        rows = self.row_count // shard_count
        if STRATEGIES[key].spills_rows and self.workers[0].can_spill:
            rows //= self.size.block_count
        gathered = peak = learner.estimate_memory(self.task_spec, rows, key)
        if STRATEGIES[key].gathers_rows and not self.size.is_resident:
            gathered = int(rows * (self.task_spec.row_bytes + 60))
            if "binned" in learner.strategies:
                gathered = max(int(0.45 * peak), rows * (self.task_spec.n_features + 40))
        return max(peak + self.size.read_memory // 5, min(peak, gathered) + self.size.read_memory)

    @property
    def _may_open_ports(self) -> bool:
        """LightGBM listens on every interface, and its traffic is unencrypted."""
        is_private = all(worker.is_loopback for worker in self.workers)
        return not (is_private or any(worker.is_encrypted for worker in self.workers))

    def _explain_choice(self, learner: Learner, key: str) -> str:
        if key == (preferred := learner.strategies[0]):
            return STRATEGIES[key].reason
        required = format_bytes(self._estimate_memory(learner, preferred, 1))
        available = format_bytes(self.free_memory[0])
        reason = f"{preferred!r} needs {required} and a worker has {available}"
        is_opt_in = "data-parallel" in learner.strategies and not self._may_open_ports
        if is_opt_in and len(self.workers) > 1:
            reason += " (on this cluster, data-parallel is opt-in)"
        return reason

    def _create_plan(
        self, name: str, learner: Learner, key: str, reason: str, memory: int, shard_count: int
    ) -> ModelPlan:
        strategy, shard_rows = STRATEGIES[key], self.row_count // shard_count
        copies = shard_count if strategy.is_sharded else 1
        seconds = learner.estimate_seconds(self.task_spec, shard_rows) * copies
        model_bytes = learner.estimate_model_memory(self.task_spec, shard_rows) * copies
        if strategy.spans_workers:
            seconds, reason = seconds * shard_count, f"{reason}; {shard_count} workers take part"
        if key == "staged":
            seconds, reason = seconds * shard_count, f"{reason}, on {shard_count} shards"
        if strategy.is_sharded:
            reason += f"; {copies} copies share the rows"
            if model_bytes > self.free_memory[0] / 2:
                raise ClusterError(
                    f"The fitted model {name!r} would itself take {format_bytes(model_bytes)}, too "
                    "much to send to a worker. Set max_depth, min_samples_leaf or max_train_rows."
                )
        return ModelPlan(key, reason, memory, seconds, shard_count, copies, model_bytes)
