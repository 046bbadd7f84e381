"""Nested cross-validation of the whole fit, including the combiner, pruning and the refit."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit

from daskstack import clock
from daskstack.data.partition import ColumnRequirements, Partition, find_labelled_rows
from daskstack.execution.executor import Executor
from daskstack.execution.ingest import ingest_datasets
from daskstack.execution.inputs import FitInputs, PartitionedInput, open_input
from daskstack.execution.readers import map_readers
from daskstack.folds import ColumnFolds, FoldRule, Folds
from daskstack.folds.block_builder import BlockBuilder, PartitionInfo
from daskstack.folds.kfold import KFolds
from daskstack.folds.sklearn_splitter import SplitterFolds
from daskstack.folds.target_view import TargetView
from daskstack.model.output_tables import concat_outputs
from daskstack.stacking.evaluate import evaluate_stack
from daskstack.stacking.evaluate_outputs import MultiOutputEvaluation
from daskstack.stacking.fit import fit_source
from daskstack.stacking.preparation import FitSettings


def compute_outer_losses(
    executor: Executor, inputs: FitInputs, settings: FitSettings, outer: FoldRule
) -> pd.DataFrame:
    inner = settings.fold_rule
    requirements = ColumnRequirements(
        tuple(dict.fromkeys(inner.key_columns + outer.key_columns)),
        inner.excluded_columns + outer.excluded_columns,
        inner.groups_are_features and outer.groups_are_features,
        settings.categorical,
    )
    source = open_input(inputs, requirements, executor)
    options = settings.is_classifier, settings.categorical, settings.seed
    dataset = ingest_datasets(executor, source, outer, *options)[0]
    labeler, partitions = (
        dataset.labeler,
        list(zip(dataset.readers, dataset.locations, strict=True)),
    )
    labeler = labeler.shared if isinstance(labeler, TargetView) else labeler
    del dataset  # releases the blocks
    inner = _choose_inner_rule(inner, outer, labeler.folds)
    settings = replace(settings, fold_rule=inner, refit_all_models=True)

    def select_buckets(mask: np.ndarray) -> PartitionedInput:
        readers = [
            map_readers(partial(_take_rows, mask, labeler, info), read) for read, info in partitions
        ]
        return PartitionedInput(readers, source.roles, futures=source.futures)

    losses: list[list[pd.Series]] = []  # by fold and output
    names: dict[str, None] = {}
    for train_mask, test_mask in zip(
        labeler.folds.train_mask, labeler.folds.test_mask, strict=True
    ):
        result = fit_source(executor, select_buckets(train_mask), settings, clock.now())
        test_input = replace(select_buckets(test_mask), roles=replace(source.roles, key_columns=()))
        evaluation = evaluate_stack(executor, result.stack, test_input)
        results: list[Any] = (
            list(evaluation.outputs.values())
            if isinstance(evaluation, MultiOutputEvaluation)
            else [evaluation]
        )
        if row_count := max(each.unknown_class_rows for each in results):
            message = (
                f"Outer fold {len(losses)} omits {row_count:,} rows of classes unseen in training."
            )
            warnings.warn(message, stacklevel=3)
        losses.append([each.measures.iloc[:, 0] for each in results])
        names |= dict.fromkeys(name for summary in result.summaries for name in summary.models)
    index, columns = pd.RangeIndex(len(losses), name="fold"), [*names, "average", "stack"]
    tables = [
        pd.DataFrame(list(rows), index).reindex(columns=columns).rename_axis(columns=None)
        for rows in zip(*losses, strict=True)
    ]
    task = result.stack.task
    return concat_outputs(task, tables, axis=1) if task.is_multi_output else tables[0]


def _choose_inner_rule(inner: FoldRule, outer: FoldRule, outer_folds: Folds) -> FoldRule:
    is_automatic = isinstance(inner, KFolds) and inner.may_stop_early
    if is_automatic and (outer.key_columns or outer_folds.is_time_ordered):
        inner = outer
    # Predefined indices refer to the whole table, and a single column value forms no folds.
    is_predefined = isinstance(inner, SplitterFolds) and inner.is_predefined
    has_one_value = isinstance(inner, ColumnFolds) and inner == outer and outer_folds.n_splits == 2
    if is_predefined and outer_folds.is_time_ordered:
        return SplitterFolds(TimeSeriesSplit())
    return KFolds() if is_predefined or has_one_value else inner


def _take_rows(
    mask: np.ndarray, labeler: BlockBuilder, info: PartitionInfo, partition: Partition
) -> Partition:
    is_selected = mask[labeler.build_labels(partition, info).fold_bucket]
    return partition.take(find_labelled_rows(partition, labeler.roles)[is_selected])
