"""The plan of a stack with several outputs, which are fitted one after another."""

from collections.abc import Mapping
from dataclasses import replace

from daskstack.planning.plan import Plan


def merge_plans(plans: Mapping[str, Plan]) -> Plan:
    """Return a plan whose models are named ``output: model``. Row counts are the largest."""
    largest = max(plans.values(), key=lambda plan: plan.rows)
    # A finished output keeps a row index and its out-of-fold predictions.
    kept = [
        sum(rows for _, rows in plan.fold_rows) * (4 + 8 * len(plan.by_model))
        for plan in plans.values()
    ]
    peak = max(plan.peak_memory for plan in plans.values()) + sum(kept[:-1]) // len(largest.workers)
    return replace(
        largest,
        by_model={
            f"{output}: {name}": model
            for output, plan in plans.items()
            for name, model in plan.by_model.items()
        },
        peak_memory=int(min(peak, max(worker.usable_memory for worker in largest.workers))),
        tasks=sum(plan.tasks for plan in plans.values()),
        seconds=sum(plan.seconds for plan in plans.values()),
    )
