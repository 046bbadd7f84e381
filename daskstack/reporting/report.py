"""A self-contained HTML report on a fitted stack, from the summaries that are saved with it."""

import math
import os
from typing import Any

from daskstack.combiners.estimator import FittedEstimatorCombiner
from daskstack.errors import StorageError
from daskstack.model.multi_output import AnyStack, list_outputs
from daskstack.model.stack import FittedStack
from daskstack.model.summary import FitReport
from daskstack.persistence.directory import Directory, is_local
from daskstack.reporting import plots
from daskstack.reporting.member_settings import describe_member
from daskstack.templates import render_template

# Identifies an existing file as a report, which may be overwritten.
_GENERATOR_TAG = '<meta name="generator" content="daskstack report">'
_HEADER_BYTES = 256


def write_report(
    stack: AnyStack,
    summaries: tuple[FitReport, ...],
    url: str,
    storage_options: dict[str, Any] | None,
) -> None:
    """Write the report to a new or empty file, or over an earlier report."""
    parent, name = os.path.split(url) if is_local(url) else url.rpartition("/")[::2]
    directory = Directory.from_path(parent or ".", storage_options)
    path = os.path.join(directory.url, name)
    # The write is an atomic rename, which would also replace a device or a pipe.
    if not name or (is_local(url) and os.path.exists(path) and not os.path.isfile(path)):
        raise StorageError(f"{url!r} is not a file. Pass a file name such as report.html.")
    header = directory.read(name, 0, _HEADER_BYTES)
    if header and _GENERATOR_TAG.encode() not in header:
        raise StorageError(f"{url} exists and is not a daskstack report. Choose another name.")
    directory.write(name, _render_report(stack, summaries).encode(errors="backslashreplace"))


def _render_report(stack: AnyStack, summaries: tuple[FitReport, ...]) -> str:
    task, label = stack.task, stack.roles.target_label
    outputs = []
    for index, (output, summary) in enumerate(zip(list_outputs(stack), summaries, strict=True)):
        heading, suffix = (
            (task.output_titles[index], f"-{index}") if task.is_multi_output else ("", "")
        )
        html = _render_output(output, summary, heading, suffix)
        outputs.append({"heading": heading, "suffix": suffix, "summary": summary, "html": html})
    title = f"Stack report: {label}" if label else "Stack report"
    return render_template(
        "report.html", generator_tag=_GENERATOR_TAG, title=title, outputs=outputs
    )


def _render_output(stack: FittedStack, summary: FitReport, heading: str, suffix: str) -> str:
    """`suffix` makes the ids of the sections unique among the outputs."""
    target, combiner = stack.target, stack.combiner
    classes = [] if target.classes is None else list(map(str, target.classes.tolist()))
    estimator = combiner.estimator if isinstance(combiner, FittedEstimatorCombiner) else None
    return render_template(
        "report_output.html",
        heading=heading,
        suffix=suffix,
        summary=summary,
        classes=classes,
        feature_count=len(stack.schema.columns),
        threshold=stack.threshold,
        combiner="" if estimator is None else type(estimator).__name__,
        metrics=[item for item in summary.measures.items() if not math.isnan(item[1])],
        plots=plots.render_plots(summary, classes, stack.schema),
        members={name: describe_member(model) for name, model in stack.members.items()},
        constraints=stack.monotone_constraints,
        limits=plots.DISPLAY_LIMITS,
    )
