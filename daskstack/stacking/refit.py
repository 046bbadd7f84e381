"""Retraining a fitted stack's members on new rows, with no folds and unchanged weights."""

import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from daskstack.data.schema import Schema
from daskstack.errors import DataError
from daskstack.execution.executor import Executor, run_with_retries
from daskstack.execution.inputs import PartitionedInput
from daskstack.model.multi_output import AnyStack, MultiOutputStack, list_outputs
from daskstack.model.stack import FittedStack
from daskstack.progress import Progress, track_job
from daskstack.stacking.explain import compute_background
from daskstack.stacking.fit_checkpoint import FitKey
from daskstack.stacking.fit_tracker import FailureLog, FitTracker
from daskstack.stacking.multi_output import announce_output, share_cache
from daskstack.stacking.preparation import FitContext, FitSettings, ingest_outputs, prepare_fit


def refit_stack(
    executor: Executor, source: PartitionedInput, settings: Sequence[FitSettings], stack: AnyStack
) -> AnyStack:
    """Each output's `settings` list its members, with a fold rule that holds out no rows."""
    if (checkpoint := settings[0].checkpoint) is not None:
        checkpoint.open()
    outputs = list_outputs(stack)
    failures = [FailureLog() for _ in outputs]

    def run_refit() -> AnyStack:
        with executor.open_span("read"):
            _, datasets = ingest_outputs(executor, source, settings[0], stack.task.targets)
            contexts = list(map(prepare_fit, datasets, settings))
        refitted = []
        with share_cache(datasets):
            for index, context in enumerate(contexts):
                announce_output(stack.task, index, progress)
                refitted.append(_refit_output(context, outputs[index], failures[index], progress))
        if isinstance(stack, MultiOutputStack):
            return replace(stack, outputs=tuple(refitted))
        return refitted[0]

    with track_job("fit", source.roles.target_label) as progress:
        return run_with_retries(executor, run_refit)


def _refit_output(
    context: FitContext, stack: FittedStack, failures: FailureLog, progress: Progress
) -> FittedStack:
    executor = context.dataset.executor
    keys: list[FitKey] = [(name, None) for name in stack.members]
    # The schema is inferred again, so that the members learn new categories.
    schema = context.task_spec.schema
    if stack.passthrough:
        _require_same_categories(stack.schema, schema)
    with closing(FitTracker(context, failures, progress)) as tracker:
        progress.set_stage("refit")
        with executor.open_span("refit"):
            tracker.submit(keys, rounds=stack.rounds)
            tracker.wait(keys)
        for error in failures.errors.values():
            raise error
        models = executor.gather([tracker.pop_model(key) for key in keys])
    members = dict(zip(stack.members, models, strict=True))
    background, identity = (
        compute_background(context.dataset, context.task_spec),
        uuid.uuid4().hex,
    )
    return replace(stack, schema=schema, members=members, background=background, identity=identity)


def _require_same_categories(fitted_schema: Schema, new_schema: Schema) -> None:
    for column in fitted_schema.columns:
        if column.vocabulary != new_schema.by_name[column.name].vocabulary:
            raise DataError(
                f"The categories of {column.name!r} have changed, and with passthrough=True the "
                "combiner depends on the previous ones. Call fit instead of refit."
            )
