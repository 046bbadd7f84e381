"""Results on standard output."""

import json
import math
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from daskstack import formatting
from daskstack.evaluation import Evaluation
from daskstack.formatting import escape_text, format_count, format_duration, format_snapshot
from daskstack.model.summary import FitReport
from daskstack.model.task import Task
from daskstack.planning import Plan
from daskstack.redaction import redact_credentials
from daskstack.stacking.evaluate_outputs import MultiOutputEvaluation

_COLUMN_SPACING = 2
TextColumn = list[str]  # the header, then the cells


def print_line(text: str) -> None:
    """Print escaped, redacted text. It is wrapped only in a terminal, to keep files greppable."""
    line = escape_text(redact_credentials(text))
    if sys.stdout.isatty():
        line = textwrap.fill(
            line, _get_line_width(), break_long_words=False, break_on_hyphens=False
        )
    print(line, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(_replace_non_finite(value), indent=2), flush=True)


def print_outputs(task: Task, results: Iterable[Any], print_result: Callable[[Any], None]) -> None:
    """Print each output's result, under a title if there are several."""
    for title, result in zip(task.output_titles, results, strict=True):
        if task.is_multi_output:
            print()
            print_line(f"Results for {title}:")
        print_result(result)


def print_leaderboard(summary: FitReport) -> None:
    leaderboard = summary.to_leaderboard()
    columns = {
        summary.verdict.measure: leaderboard["loss"],
        "weight": leaderboard["weight"].map(formatting.format_fixed),
        "status": leaderboard["status"],
        "strategy": leaderboard["strategy"],
        "error corr": leaderboard["error_correlation"].map(formatting.format_fixed),
        "fit time": [format_duration(s) if s else "" for s in leaderboard["fit_seconds"]],
    }
    print_tables(pd.DataFrame(columns))
    for name, error in leaderboard["error"].items():
        if error:
            print_line(f"{name} failed: {error}")
    print_line(f"{summary.fold_rule}; {summary.folds_run} of {len(summary.fold_rows)} ran.")
    print_line(str(summary.verdict))


def print_plan(plan: Plan) -> None:
    for line in plan.format_summary():
        print_line(line)
    models = plan.models
    columns = {
        "strategy": models["strategy"],
        "task memory": models["task_memory"].map(formatting.format_bytes),
        "time per fit": models["seconds_per_fit"].map(format_duration),
    }
    print_tables(plan.folds, pd.DataFrame(columns))
    for name, row in models.iterrows():
        print_line(f"{name}: {row['strategy']}, as {row['reason']}.")


def print_evaluation(result: Evaluation | MultiOutputEvaluation) -> None:
    if isinstance(result, MultiOutputEvaluation):
        return print_outputs(result.task, result.outputs.values(), print_evaluation)
    tables = [result.measures.rename_axis("model").drop(columns="rows")]
    if (segments := result.segments) is not None:
        tables.append(segments.drop(columns=segments.filter(regex="_top_|balanced")))
    if result.confidence_intervals is not None:
        tables.append(_format_bounds(result.confidence_intervals))
    print_tables(*tables)
    print_line(f"Evaluated {format_count(result.rows, 'row')}.")
    if count := result.unlabelled_rows:
        print_line(f"Excluded {format_count(count, 'row')} without a target.")
    if count := result.unknown_class_rows:
        print_line(f"Excluded {format_count(count, 'row')} of a class unseen in training.")
    print_line(str(result.verdict))


def _format_bounds(bounds: pd.DataFrame) -> pd.DataFrame:
    """Join each pair of ``_low`` and ``_high`` columns."""
    columns = {}
    for name in (column.removesuffix("_low") for column in bounds.columns[::2]):
        pairs = bounds[[f"{name}_low", f"{name}_high"]].map(_format_cell).to_numpy()
        header = f"{formatting.format_metric_name(name)} (95% CI)"
        columns[header] = [low and f"{low} to {high}" for low, high in pairs]
    return pd.DataFrame(columns, bounds.index)


def print_scoring(result: dict[str, Any], out: str) -> None:
    rows = format_count(result["rows"], "row")
    if "snapshot" in result:
        rows += f" of {format_snapshot(result['snapshot'])}"
    if result["parts_scored"]:
        print_line(f"Scored {rows} into {out}.")
    else:
        print_line(f"{out} holds the scores of {rows}; nothing was left to score.")
    if result["columns"]:
        columns = pd.DataFrame.from_dict(result["columns"], orient="index")
        print_tables(columns.rename_axis("column"))


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _get_line_width() -> int:
    return Console().width if sys.stdout.isatty() else 80


def print_tables(*frames: pd.DataFrame) -> None:
    """Print formatted frames. A wide one is split by columns, so that no value is truncated."""
    console = Console(width=10_000)
    for frame in frames:
        for table in _build_tables(frame):
            console.print()
            console.print(table)
    console.print()


def _build_tables(frame: pd.DataFrame) -> Iterator[Table]:
    levels = map(frame.index.get_level_values, range(frame.index.nlevels))
    index = [[escape_text(label) for label in (level.name, *level)] for level in levels]
    headers = map(formatting.format_metric_name, frame.columns)
    columns = [[header, *map(_format_cell, frame.iloc[:, i])] for i, header in enumerate(headers)]
    for group in _split_columns(index, columns, _get_line_width()):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for position, (header, *cells) in enumerate(group):
            is_text = position < len(index) or any(cell[:1].isalpha() for cell in cells)
            # rich would parse square brackets in a plain string as markup.
            table.add_column(Text(header), justify="left" if is_text else "right")
        for row in list(zip(*group, strict=True))[1:]:
            table.add_row(*map(Text, row), style="bold" if row[0] == "stack" else None)
        yield table


def _split_columns(
    index: list[TextColumn], columns: list[TextColumn], max_width: int
) -> Iterator[list[TextColumn]]:
    """Yield groups of columns that fit in ``max_width``, each starting with the index."""
    group = list(index)
    for column in columns:
        width = sum(max(map(cell_len, cells)) for cells in (*group, column))
        if len(group) > len(index) and width + _COLUMN_SPACING * len(group) > max_width:
            yield group
            group = list(index)
        group.append(column)
    yield group


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return escape_text(value)
    return "" if pd.isna(value) else formatting.format_number(float(value))
