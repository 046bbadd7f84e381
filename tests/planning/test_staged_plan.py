from dataclasses import replace

from daskstack import StackingRegressor
from daskstack.data.schema import Column
from daskstack.estimators.parameters import validate_parameters
from daskstack.execution.inputs import FitInputs, open_input
from daskstack.execution.thread_executor import ThreadExecutor
from daskstack.learners.factory import create_learners
from daskstack.planning import DatasetSize, WorkerSpec, make_plan
from daskstack.stacking.preparation import prepare_outputs
from tests.samples import make_numeric_table


def plan_billion_rows(worker_count):
    """Plan the default stack for 90 numeric and 10 text columns, on 16 GB workers."""
    settings, executor = validate_parameters(StackingRegressor()), ThreadExecutor(1)
    inputs = FitInputs(make_numeric_table(1_000), "y")
    source = open_input(inputs, settings.column_requirements, executor)
    _, (small,) = prepare_outputs(executor, source, settings)
    vocabulary = tuple(map(str, range(100_000)))
    columns = [Column(f"x{index}", "number", "float64") for index in range(90)]
    columns += [Column(f"t{index}", "text", "str", vocabulary=vocabulary) for index in range(10)]
    schema = replace(small.task_spec.schema, columns=tuple(columns))
    task = replace(small.task_spec, schema=schema, row_count=10**9, row_bytes=1_000)
    audit, labeler = small.dataset.audit, small.dataset.labeler
    scaled = {name: getattr(audit, name) * 10**6 for name in ("train_counts", "test_counts")}
    return make_plan(
        create_learners(None, "auto", task, labeler.target, False, {}, {}),
        task,
        DatasetSize(10_000, 10**12, 10**8, is_resident=False),
        labeler.folds,
        replace(audit, **scaled),
        10**9,
        [WorkerSpec(f"tls://10.0.0.{index}:1", 4, 16 * 10**9) for index in range(worker_count)],
        {},
        small.combiner,
    )


def test_default_stack_is_planned_for_a_billion_rows_with_text():
    few, many = plan_billion_rows(25), plan_billion_rows(100)
    assert many.models["strategy"].to_dict() == {"lightgbm": "staged", "network": "staged"}
    assert many.by_model["network"].shard_count == few.by_model["network"].shard_count
    assert many.peak_memory <= 0.8 * 16e9
    assert many.seconds < few.seconds / 3
