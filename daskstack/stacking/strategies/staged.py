"""The strategy "staged": preparing each fold's shards once, and running its learners on them."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, cast

import numpy as np

from daskstack.data.block import Block, RowFilter
from daskstack.execution.dataset import Dataset
from daskstack.execution.executor import Executor, Future
from daskstack.learners.base import Model
from daskstack.learners.staged import layout as layouts
from daskstack.learners.staged.base import StagedFit, StagedLearner
from daskstack.learners.staged.cross_search import ScoredCross, search_crosses
from daskstack.learners.staged.layout import TableLayout
from daskstack.learners.staged.shards import Shard, StageRunner, count_shards
from daskstack.learners.staged.table import StagedTable, build_table
from daskstack.stacking.fit_checkpoint import FitCheckpoint, FitKey
from daskstack.stacking.fit_task import FitSpec, StopCondition

log = logging.getLogger("daskstack")

# Each level of the shuffle joins this many tables, and splits the result as many ways.
_SHUFFLE_RADIX = 16


@dataclass
class _FoldData:
    """What the learners of one fold share."""

    fold: int | None
    spec: FitSpec
    layout: TableLayout | None = None
    shards: list[Future] = field(default_factory=list)  # with the held-out rows too
    crosses: Sequence[ScoredCross] | None = None
    fits: dict[str, StagedFit] = field(default_factory=dict)


class StagedTrainer:
    """A refit continues from the first fold's model, so that fold's shards are kept."""

    def __init__(self, dataset: Dataset, checkpoint: FitCheckpoint) -> None:
        self._dataset, self._checkpoint = dataset, checkpoint
        # If the table is not cached: the first fold's held-out rows, for `FoldPredictor`.
        self.validation_rows: dict[int | None, list[Future]] = {}
        self._first_fold: _FoldData | None = None
        self._folds: dict[int | None, _FoldData] = {}
        self._table: tuple[object, StagedTable] | None = None  # the latest one

    @staticmethod
    def sort_fits(specs: Mapping[FitKey, FitSpec]) -> list[FitKey]:
        """Return the fits fold by fold, since the models of a fold share their shards."""
        folds = [fold for _, fold in specs]
        orders = {
            key: cast(StagedLearner, spec.learner).training_order for key, spec in specs.items()
        }
        return sorted(specs, key=lambda key: (folds.index(key[1]), orders[key]))

    def fit_model(
        self, name: str, fold: int | None, spec: FitSpec, should_stop: StopCondition
    ) -> Model:
        """`fold` is None for the refit."""
        if fold is not None or self._first_fold is None or name not in self._first_fold.fits:
            # With no fold to continue from, the refit starts like a fold that holds out no rows.
            fit = self._fit_fold(name, fold, spec, should_stop)
            if fold is not None or should_stop.was_triggered:
                return fit.model
        assert self._first_fold is not None
        data, learner = self._first_fold, spec.learner
        assert isinstance(learner, StagedLearner)
        previous = data.fits[name]
        identity = "refit", learner.get_checkpoint_identity(), previous.validation_loss
        stages = self._create_runner(f"refit_{name}", data, identity, should_stop)

        def continue_fit() -> Model:
            table = self._get_table(data, spec.row_count, True, should_stop)
            return learner.continue_stages(stages, table, spec.task_spec, previous)

        return stages.run_stage("model", continue_fit)

    def _fit_fold(
        self, name: str, fold: int | None, spec: FitSpec, should_stop: StopCondition
    ) -> StagedFit:
        learner = spec.learner
        assert isinstance(learner, StagedLearner)
        if fold not in self._folds:
            self._folds = {fold: _FoldData(fold, spec)}
        data = self._folds[fold]
        self._first_fold = self._first_fold or data
        best_loss = min((fit.validation_loss for fit in data.fits.values()), default=math.inf)
        identity = "fold", learner.get_checkpoint_identity(), best_loss
        stages = self._create_runner(f"fit_{name}", data, identity, should_stop)

        def fit_stages() -> StagedFit:
            table = self._get_table(data, spec.row_count, False, should_stop)
            return learner.fit_stages(stages, table, spec.task_spec, best_loss)

        data.fits[name] = stages.run_stage("model", fit_stages)
        return data.fits[name]

    def _create_runner(
        self, name: str, data: _FoldData, identity: object, should_stop: StopCondition
    ) -> StageRunner:
        def run_stage(key: object, compute: Callable[[], Any]) -> Any:
            description = f"{name}, stage {key}"
            return self._checkpoint.run_stage(
                data.spec, (identity, key), description, compute, should_stop
            )

        return StageRunner(self._dataset.executor, name, should_stop, run_stage)

    def _get_table(
        self, data: _FoldData, row_count: int, is_refit: bool, should_stop: StopCondition
    ) -> StagedTable:
        if self._table is not None and self._table[0] == (data.fold, is_refit):
            return self._table[1]
        self._table = None  # lets the workers free the previous one first
        stages = self._create_runner("table", data, "table", should_stop)
        if data.layout is None:
            data.layout = stages.run_stage("layout", partial(self._fit_layout, data.spec))
            _raise_if_expired(should_stop)
            data.shards = self._create_shards(data, data.layout)
        if data.crosses is None:
            search = partial(search_crosses, stages, data.layout, data.shards, data.spec.row_count)
            data.crosses = stages.run_stage("crosses", search)
        _raise_if_expired(should_stop)
        table = build_table(stages, data.layout, data.crosses, data.shards, row_count, is_refit)
        self._table = (data.fold, is_refit), table
        return table

    def _fit_layout(self, spec: FitSpec) -> TableLayout:
        executor, task = self._dataset.executor, spec.task_spec
        fraction = layouts.get_sample_size(task) / spec.row_count
        sample = partial(_sample_block, spec.row_filter, fraction)
        blocks = self._dataset.map_blocks("table_sample", sample)
        fit = partial(layouts.fit_layout, task, spec.row_filter, spec.row_count)
        return executor.result(executor.submit("table_layout", fit, blocks))

    def _create_shards(self, data: _FoldData, layout: TableLayout) -> list[Future]:
        spec, executor = data.spec, self._dataset.executor
        all_rows = replace(spec.row_filter, bucket_mask=None)
        shard_count = count_shards(spec.refit_row_count, spec.task_spec.n_features)
        can_spill = all(worker.can_spill for worker in executor.get_workers())
        should_keep = data is self._first_fold and can_spill and not self._dataset.cached_blocks
        kept_filter = spec.validation_filter if should_keep else None
        encode = partial(_encode_block, all_rows, shard_count, kept_filter)
        shared_layout = executor.broadcast("table_layout", layout)
        blocks = self._dataset.map_blocks("table_convert", encode, shared_layout)
        if kept_filter is not None:
            self.validation_rows[data.fold] = executor.map("table_keep", itemgetter(1), blocks)
            blocks = executor.map("table_keep", itemgetter(0), blocks)
        return shuffle_rows(executor, blocks, shard_count)


def shuffle_rows(executor: Executor, tables: list[Future], shard_count: int) -> list[Future]:
    """Regroup `tables` by `Shard.shard_id`, keeping the order of the rows.

    For n tables and shards this takes O(n log n) tasks, where a direct shuffle takes O(n²).
    """
    if len(tables) > shard_count:
        runs = np.array_split(np.arange(len(tables)), shard_count)
        tables = executor.map(
            "table_join", Shard.concat, [[tables[i] for i in run] for run in runs]
        )
    groups, count = [[table] for table in tables], 1  # each group's rows are split `count` ways
    while len(groups) > 1 or count < shard_count:
        new_count = min(shard_count, count * _SHUFFLE_RADIX)
        parents = [group[index % count] for group in groups for index in range(new_count)]
        indices = list(range(new_count)) * len(groups)
        pieces = executor.map("table_split", partial(_select_rows, new_count), parents, indices)
        stride = new_count * _SHUFFLE_RADIX
        joins = [
            pieces[start + index : start + stride : new_count]
            for start in range(0, len(pieces), stride)
            for index in range(new_count)
        ]
        joined = executor.map_evenly("table_shard", Shard.concat, joins)
        groups = [joined[start : start + new_count] for start in range(0, len(joined), new_count)]
        count = new_count
    return groups[0]


def _sample_block(row_filter: RowFilter, fraction: float, block: Block) -> Block:
    return row_filter.filter_block(block, copy=True, fraction=fraction).materialize_features()


def _encode_block(
    row_filter: RowFilter,
    shard_count: int,
    kept_filter: RowFilter | None,
    block: Block,
    layout: TableLayout,
) -> Shard | tuple[Shard, tuple[np.ndarray, Block]]:
    shard = layout.encode_block(block, row_filter, shard_count)
    if kept_filter is None:
        return shard
    indices = kept_filter.select_indices(block.labels)
    return shard, (indices, block.copy_rows(indices))


def _select_rows(count: int, table: Shard, index: int) -> Shard:
    return table.take(np.flatnonzero(table.shard_id % count == index))


def _raise_if_expired(should_stop: StopCondition) -> None:
    if should_stop():
        raise TimeoutError("The time limit passed before the shards were ready.")
