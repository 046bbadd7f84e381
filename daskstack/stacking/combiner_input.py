"""Running a combiner's reductions over the chunks of the out-of-fold Dask array."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from daskstack.combiners.base import OofLabels, OofPartition, OofTable
from daskstack.data.hashing import hash_to_uniform
from daskstack.data.partition import Partition
from daskstack.data.tables import concat_rows
from daskstack.folds.block_builder import BlockBuilder, PartitionInfo
from daskstack.stacking.out_of_fold import FoldPredictions, OutOfFold
from daskstack.stacking.preparation import FitContext

T = TypeVar("T")

# Chunks are concatenated up to this size, so that each of the combiner's passes has few tasks.
_PARTITION_BYTES = 24 << 20


class CombinerInput:
    """The out-of-fold array of the models in `names`, joined with the labels of its rows."""

    def __init__(
        self, context: FitContext, oof: OutOfFold, names: list[str], min_gains: dict[str, float]
    ) -> None:
        dataset, plan = context.dataset, context.plan
        self._executor = executor = dataset.executor
        array = oof.to_dask_array(names)
        chunks = executor.compute(list(array.to_delayed(optimize_graph=False).ravel()))
        predictions = map(oof.get_block_predictions, range(len(chunks)))
        inputs = list(
            zip(chunks, dataset.label_partitions, dataset.locations, predictions, strict=True)
        )
        groups = [[list(inputs[i]) for i in indices] for indices in _group_blocks(oof.block_bytes)]
        column_counts = {name: oof.get_column_count(name) for name in names}
        join_labels = _LabelJoin(column_counts, oof.is_predicted_bucket)
        labelers = [dataset.labeler_future] * len(groups)
        self._partitions = executor.map("oof_partition", join_labels, labelers, groups)
        row_count, target_mean = oof.scores[names[0]].row_count, dataset.audit.target_range[1]
        self._create_table = partial(
            OofTable, oof.get_candidates(names), row_count, target_mean, min_gains
        )
        worker_memory = max(worker.available_memory for worker in plan.workers)
        required_memory = max(1, context.combiner.memory_factor * int(oof.block_bytes.sum()))
        self._sample_fraction = min(1.0, (worker_memory - plan.resident_memory) / required_memory)
        self._is_dask_native = context.combiner.is_dask_native
        self._output_count = context.task_spec.n_outputs

    def run(self, function: Callable[[OofTable], T]) -> T:
        """Call `function` with a table whose reductions run on the workers."""
        if len(self._partitions) == 1 and not self._is_dask_native:
            # One task runs all passes, which saves a scheduler round trip for each.
            task = partial(_run_on_partition, function, self._create_table, self._output_count)
            return self._executor.result(self._executor.submit("combine", task, *self._partitions))
        operations = self._sum_partitions, self._apply_to_sample, self._fit_on_dask_arrays
        return function(self._create_table(*operations))

    def _sum_partitions(self, function: Callable[[OofPartition], Any]) -> Any:
        task = partial(OofPartition.sum_batches, function=function, output_count=self._output_count)
        futures = self._executor.map("combine", task, self._partitions)
        return self._executor.result(self._executor.tree_reduce("combine", futures))

    def _fit_on_dask_arrays(self, *arguments: Any) -> None:
        # Imported here, because a fit with no cluster should not pay for dask.dataframe.
        from daskstack.stacking.strategies.dask_native import fit_final_estimator

        fit_final_estimator(self._executor, self._partitions, *arguments)

    def _apply_to_sample(self, function: Callable[[OofPartition], Any]) -> Any:
        executor, sample = self._executor, partial(_sample_partition, self._sample_fraction)
        samples = executor.map("combine", sample, self._partitions, range(len(self._partitions)))
        return executor.result(
            executor.submit("combine", partial(_apply_joined, function), samples)
        )


@dataclass(frozen=True)
class _LabelJoin:
    column_counts: dict[str, int]
    is_predicted_bucket: np.ndarray

    def __call__(self, labeler: BlockBuilder, blocks: list[list[Any]]) -> OofPartition:
        return OofPartition.concat(*(self._join_block(labeler, *inputs) for inputs in blocks))

    def _join_block(
        self,
        labeler: BlockBuilder,
        chunk: np.ndarray,
        partition: Partition,
        location: PartitionInfo,
        predictions: list[FoldPredictions],
    ) -> OofPartition:
        labels, folds = labeler.build_labels(partition, location), labeler.folds
        labels = labels.take(np.flatnonzero(self.is_predicted_bucket[labels.fold_bucket]))
        cv_fold = folds.get_meta_fold_ids(labels, len(predictions))
        oof_labels = OofLabels(
            labels.y, labels.weight, folds.get_fold_ids(labels), cv_fold, labels.cluster_id
        )
        columns = np.hsplit(chunk, np.cumsum(list(self.column_counts.values()))[:-1])
        meta_features = dict(
            zip(self.column_counts, map(np.ascontiguousarray, columns), strict=True)
        )
        predictions = [fold for fold in predictions if fold.passthrough_features is not None]
        if not predictions:
            return OofPartition(oof_labels, meta_features)
        _, first = np.unique(np.concatenate([fold.row_indices for fold in predictions]), True)
        features = concat_rows([fold.passthrough_features for fold in predictions])[first]
        return OofPartition(oof_labels, meta_features, features)


def _group_blocks(block_bytes: np.ndarray) -> Iterator[list[int]]:
    """Yield runs of non-empty blocks of up to `_PARTITION_BYTES`."""
    group: list[int] = []
    group_bytes = 0
    for index in np.flatnonzero(block_bytes).tolist():
        if group and group_bytes + block_bytes[index] > _PARTITION_BYTES:
            yield group
            group, group_bytes = [], 0
        group.append(index)
        group_bytes += block_bytes[index]
    yield group


def _run_on_partition(
    function: Callable[[OofTable], T],
    create_table: Callable[..., OofTable],
    output_count: int,
    partition: OofPartition,
) -> T:
    sum_batches = partial(partition.sum_batches, output_count=output_count)
    return function(create_table(sum_batches, lambda reduction: reduction(partition)))


def _sample_partition(fraction: float, partition: OofPartition, index: int) -> OofPartition:
    draws = hash_to_uniform(np.arange(len(partition)), "combiner", index)
    return partition.take(np.flatnonzero(draws < fraction))


def _apply_joined(function: Callable[[OofPartition], Any], partitions: list[OofPartition]) -> Any:
    return function(OofPartition.concat(*partitions))
