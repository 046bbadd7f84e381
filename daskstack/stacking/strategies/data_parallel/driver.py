"""The client side of a data-parallel fit: preparing, scheduling, monitoring and retrying ranks."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import dask
import distributed
import numpy as np
from dask.utils import parse_timedelta

from daskstack.data.block import Block, Labels, RowFilter
from daskstack.errors import ClusterError
from daskstack.execution.dask_executor import DaskExecutor
from daskstack.execution.dataset import Dataset
from daskstack.execution.executor import Executor, Future
from daskstack.execution.long_task import LongTask
from daskstack.formatting import format_bytes
from daskstack.learners.base import FitOptions, Model, TaskSpec
from daskstack.learners.builtin.link import Link, normalize_weights
from daskstack.learners.lightgbm import training
from daskstack.learners.lightgbm.binning import get_binning_parameters
from daskstack.learners.lightgbm.model import BoosterConfig, BoosterModel
from daskstack.learners.lightgbm.rank import Batch, RankConfig, RankLostError, serialize_bin_edges
from daskstack.learners.lightgbm.training import BoostingLearner, get_max_validation_rows
from daskstack.planning import WorkerSpec
from daskstack.stacking.fit_task import FitSpec
from daskstack.stacking.strategies.data_parallel import rank_task
from daskstack.stacking.strategies.data_parallel.rank_task import BatchBuilder, Rendezvous

log = logging.getLogger("daskstack")
_MAX_ATTEMPTS = 4
_POLL_SECONDS = 0.05
_WORKER_TIMEOUT_SECONDS = 300
_LABEL_SAMPLE_SIZE = 100_000
# For other objectives, LightGBM averages per-rank statistics (leaf quantiles, the logarithm of
# the mean). That is accurate only if each rank has a random sample of the rows.
_ADDITIVE_OBJECTIVES = ("regression", "regression_l2", "l2", "mse", "binary", "multiclass")


def fit_across_workers(name: str, spec: FitSpec, options: FitOptions, dataset: Dataset) -> Model:
    """`spec.shard_count` ranks train, so the model is the same after a worker is replaced."""
    executor, ports = dataset.executor, rank_task.get_allowed_ports()
    assert isinstance(spec.learner, BoostingLearner) and isinstance(executor, DaskExecutor)
    config = spec.learner.get_config(spec.task_spec)
    with _acquire_cluster_lock(executor, options.should_stop):
        inputs = _RankInputs(name, spec, replace(config, estimator=None), dataset)
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            workers = _select_workers(spec, len(inputs.partitions), dataset)
            rendezvous = Rendezvous(uuid.uuid4().hex, len(workers), ports)
            tasks = inputs.create_tasks(rendezvous, workers)
            try:
                model = _run_ranks(executor, tasks, rendezvous, options.should_stop)
                break
            except RankLostError as error:
                log.warning("Attempt %d at a data-parallel fit failed: %s", attempt, error)
                if attempt == _MAX_ATTEMPTS:
                    raise ClusterError(
                        f"Data-parallel LightGBM failed {attempt} times. {error} "
                        "The strategy 'sharded' needs no ports and less memory."
                    ) from error
                time.sleep(1)  # lets the scheduler detect a dead worker
    if model.early_stopping_row_count is not None:
        # The refit scales the round count by rows per rank, as it does by rows per shard.
        row_count = sum(partition.row_count for partition in inputs.partitions)
        model = replace(model, early_stopping_row_count=max(1, row_count // spec.shard_count))
    model, link = replace(model, estimator=config.estimator), inputs.builder.link
    return model if link is None else link.rescale_booster(model)


@contextmanager
def _acquire_cluster_lock(
    executor: DaskExecutor, should_stop: Callable[[], bool]
) -> Iterator[None]:
    """Allow one data-parallel fit per cluster, since each may need all of its memory."""
    with executor.client.as_current():
        lock = distributed.Lock("daskstack-data-parallel")
    try:
        while not lock.acquire(timeout=1):
            executor.check_progress()
            if should_stop():
                raise ClusterError("time_limit expired during another client's data-parallel fit.")
        try:
            yield
        finally:
            with suppress(OSError):
                lock.release()
    finally:
        lock.refresh_leases = False  # a lease that was granted during Ctrl-C now expires


def _select_workers(spec: FitSpec, rank_count: int, dataset: Dataset) -> list[WorkerSpec]:
    """Return a worker per rank. If some have left, others with enough memory take several."""
    rank_rows = spec.row_count // spec.shard_count
    memory = spec.learner.estimate_memory(spec.task_spec, rank_rows, spec.strategy)
    deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        workers = sorted(dataset.executor.get_workers(), key=lambda worker: -worker.memory_limit)
        slots = [
            worker
            for ranks_per_worker in range(1, rank_count + 1)
            for worker in workers
            if ranks_per_worker * (memory + dataset.size.read_memory) <= worker.available_memory
        ]
        if len(slots) >= rank_count:
            return slots[:rank_count]
        dataset.executor.check_progress()
        time.sleep(0.5)
    raise ClusterError(
        f"Data-parallel LightGBM needs {rank_count} workers with {format_bytes(memory)} available, "
        f"and has had fewer for {_WORKER_TIMEOUT_SECONDS} seconds. Restart the missing workers, "
        "or fit again to get a plan for the current ones."
    )


def _run_ranks(
    executor: DaskExecutor,
    tasks: Iterator[LongTask],
    rendezvous: Rendezvous,
    should_stop: Callable[[], bool],
) -> BoosterModel:
    futures: list[Future] = []
    addresses: set[str] = set()
    try:
        for task in tasks:
            addresses.update(task.preferred_workers)
            futures.append(executor.submit_long_task(task))
        while not futures[0].done():
            _raise_rank_errors(executor, futures[1:])
            if lost := addresses - {worker.address for worker in executor.get_workers()}:
                raise RankLostError(f"The worker at {min(lost)} died.")
            if should_stop():
                executor.client.set_metadata(rendezvous.get_keys("stop"), True)
            executor.wait_for_long_task(_POLL_SECONDS)
        if isinstance(result := executor.result(futures[0]), BaseException):
            # If a peer failed, rank 0 saw only a closed connection, and the peer has the cause.
            time.sleep(0.5)
            _raise_rank_errors(executor, futures[1:])
            raise result
        return result
    finally:
        executor.cancel(futures)
        with suppress(OSError):
            executor.client.set_metadata(rendezvous.get_keys(), {})


def _raise_rank_errors(executor: Executor, futures: list[Future]) -> None:
    for result in executor.gather([future for future in futures if future.done()]):
        if isinstance(result, BaseException):
            raise result


@dataclass(frozen=True)
class RankPartition:
    """The rows of one rank. Never empty, since a rank without rows would block the others."""

    block_indices: list[int]
    row_count: int
    row_filter: RowFilter


class _RankInputs:
    """The rows of each rank, their common bin edges and the validation set."""

    def __init__(self, name: str, spec: FitSpec, config: BoosterConfig, dataset: Dataset) -> None:
        self._name, self._spec, self._dataset = name, spec, dataset
        executor, task, row_filter = dataset.executor, spec.task_spec, spec.row_filter
        select = partial(row_filter.filter_labels, fraction=_LABEL_SAMPLE_SIZE / spec.row_count)
        sample = Labels.concat(executor.gather(dataset.map_labels(name, select)))
        self.builder = builder = _create_batch_builder(spec, config, sample)
        counts = dataset.map_labels(name, partial(_count_rows, builder, spec.shard_count))
        train_counts, validation_counts = map(np.array, zip(*executor.gather(counts), strict=True))
        if config.parameters.get("objective", "regression") in _ADDITIVE_OBJECTIVES:
            block_rows = train_counts.sum(axis=1).tolist()
            self.partitions = assign_blocks(block_rows, spec.shard_count, row_filter)
        else:
            self.partitions = _assign_random_rows(train_counts, row_filter)
        sample_size = get_binning_parameters(config.parameters)["bin_construct_sample_cnt"]
        validation_fraction = get_max_validation_rows(config) / max(1, validation_counts.sum())
        fractions = sample_size / train_counts.sum(), validation_fraction
        samples = dataset.map_blocks(name, partial(_sample_batches, builder, fractions))
        merged = executor.submit(name, partial(_merge_samples, config, task), samples)
        self._bin_edges = executor.submit(name, itemgetter(0), merged)
        self._validation_batch = executor.submit(name, itemgetter(1), merged)

    def create_tasks(self, rendezvous: Rendezvous, workers: list[WorkerSpec]) -> Iterator[LongTask]:
        name, spec, dataset = self._name, self._spec, self._dataset
        config, task = self.builder.config, spec.task_spec
        rounds = spec.rounds and min(spec.rounds, config.rounds)
        # On a large dataset, a single round can take longer than the configured timeout.
        timeout = parse_timedelta(dask.config.get("daskstack.stall-timeout", "10 minutes"))
        rank_rows = spec.row_count // len(workers)
        timeout += training.estimate_fit_seconds(replace(config, rounds=20), task, rank_rows)
        for rank, (worker, partition) in enumerate(zip(workers, self.partitions, strict=True)):
            thread_count = max(1, worker.thread_count // workers.count(worker))
            rank_config = RankConfig(config, task, rounds, partition.row_count, thread_count)
            builder = replace(self.builder, row_filter=partition.row_filter)
            blocks = [dataset.blocks[index] for index in partition.block_indices]
            validation_batch = self._validation_batch if rank == 0 else None
            arguments = [dataset.labeler_future, blocks, self._bin_edges, validation_batch]
            function = rank_task.RankTask(rank, rendezvous, builder, rank_config, timeout)
            addresses = [worker.address]
            yield LongTask(name, f"rank {rank}", function, arguments, preferred_workers=addresses)


def _create_batch_builder(spec: FitSpec, config: BoosterConfig, sample: Labels) -> BatchBuilder:
    task, builder = spec.task_spec, BatchBuilder(config, spec.row_filter)
    if config.patience is not None and spec.rounds is None:
        builder = builder.choose_cutoff(sample, task.time_gap)
    if spec.learner.is_builtin and sample.weight is not None and sample.weight.any():
        builder = replace(builder, mean_weight=sample.weight.mean())
    if not spec.learner.is_builtin or task.n_classes:
        return builder
    return replace(builder, link=Link.from_booster_target(task.loss, normalize_weights(sample)))


def assign_blocks(
    row_counts: Sequence[int], rank_count: int, row_filter: RowFilter
) -> list[RankPartition]:
    """Assign each block to the rank with the fewest rows, which interleaves a sorted dataset."""
    blocks: list[list[int]] = [[] for _ in range(rank_count)]
    totals = [0] * rank_count
    for index in np.flatnonzero(row_counts).tolist():
        rank = totals.index(min(totals))
        totals[rank] += row_counts[index]
        blocks[rank].append(index)
    return [RankPartition(b, totals[rank], row_filter) for rank, b in enumerate(blocks) if b]


def _assign_random_rows(counts: np.ndarray, row_filter: RowFilter) -> list[RankPartition]:
    """Every rank reads all blocks and keeps its shard. `counts` has shape (blocks, ranks)."""
    row_filter = replace(row_filter, shard_count=counts.shape[1])
    return [
        RankPartition(np.flatnonzero(n).tolist(), int(n.sum()), replace(row_filter, shard_index=i))
        for i, n in enumerate(counts.T)
        if n.any()
    ]


def _count_rows(builder: BatchBuilder, rank_count: int, labels: Labels) -> tuple[np.ndarray, int]:
    """Return the training row count of each random shard, and the validation row count."""
    labels = builder.row_filter.filter_labels(labels)
    train, validation = builder.split_rows(labels)
    shards = replace(builder.row_filter, shard_count=rank_count).assign_shards(labels)
    return np.bincount(shards[train], minlength=rank_count), len(validation)


def _sample_batches(builder: BatchBuilder, fractions: Sequence[float], block: Block) -> list[Batch]:
    """Return a sample of the training rows and one of the validation rows."""
    block, sampler = builder.row_filter.filter_block(block), RowFilter(seed=builder.row_filter.seed)
    return [
        builder.build_batch(sampler.filter_block(block.take(indices), fraction=fraction))
        for indices, fraction in zip(builder.split_rows(block.labels), fractions, strict=True)
    ]


def _merge_samples(
    config: BoosterConfig, task: TaskSpec, samples: list[list[Batch]]
) -> tuple[bytes, Batch | None]:
    bin_edges = serialize_bin_edges(np.concatenate([b.matrix for b, _ in samples]), config, task)
    return bin_edges, Batch.concat([batch for _, batch in samples]) or None
