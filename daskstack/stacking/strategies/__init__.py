"""The strategies that the client drives across the cluster. The others run as a single task."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from daskstack.data.block import BlockStream
from daskstack.execution.dataset import Dataset
from daskstack.execution.factory import is_inside_task
from daskstack.learners.base import FitOptions, Model
from daskstack.stacking.fit_task import FitSpec

DistributedFit = Callable[[str, FitSpec, FitOptions, Dataset], Model]


def get_distributed_fit(strategy: str, dataset: Dataset) -> DistributedFit | None:
    # A resident dataset is summed faster in one task than in many.
    if strategy == "moments" and not dataset.size.is_resident:
        return fit_from_reductions
    # The imports are deferred so that a fit without a cluster does not import Dask.
    if strategy == "data-parallel":
        from daskstack.stacking.strategies.data_parallel.driver import fit_across_workers

        return fit_across_workers
    if strategy == "dask" and not is_inside_task():  # a task must not wait for other tasks
        from daskstack.stacking.strategies.dask_native import fit_on_collections

        return fit_on_collections
    return None


def fit_from_reductions(name: str, spec: FitSpec, options: FitOptions, dataset: Dataset) -> Model:
    """The workers sum statistics over their blocks, and the client solves for the model."""
    rows = BlockStream(tuple, spec.row_filter, spec.row_count, is_in_memory=False)
    rows = replace(rows, distributed_sum=partial(dataset.reduce_blocks, name))
    return spec.learner.fit(rows, options)
