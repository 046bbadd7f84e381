"""Progress views: live in a terminal or a notebook, and log lines in a pipe or a file."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from daskstack import formatting
from daskstack.progress import (
    REFIT,
    Listener,
    ModelProgress,
    Progress,
    Stage,
    poll_progress,
    register_listener,
)
from daskstack.templates import render_template

_LOG_INTERVAL_SECONDS = 30
_SYMBOLS = {
    "done": ("■", "blue"),
    "running": ("▶", "yellow"),
    "failed": ("x", "red"),
    "skipped": ("-", "dim"),
}
_MAX_FOLD_SYMBOLS = 10


def show_progress() -> AbstractContextManager[None]:
    """Show the progress of the jobs that this thread runs in the context."""
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return poll_progress(_open_notebook_view, interval_seconds=0.5)
    if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        return poll_progress(_open_terminal_view, interval_seconds=0.2)
    return register_listener(LogView())


class LogView:
    """Prints one line per stage, and periodic lines within a long stage."""

    def __init__(self) -> None:
        self._last_state: tuple[str, Stage] | None = None
        self._last_time = 0.0

    def __call__(self, progress: Progress) -> None:
        # Only a fit spends measurable time in the read stage.
        if progress.stage == Stage.READ and progress.job != "fit":
            return
        state, now = (progress.id, progress.stage), time.monotonic()
        if state == self._last_state and now - self._last_time < _LOG_INTERVAL_SECONDS:
            return
        status = progress.take_snapshot().format_status()
        if progress.stage == Stage.FOLDS and state == self._last_state:
            fit_count = sum(model.completed_fold_count for model in progress.models.values())
            status.insert(0, f"{formatting.format_count(fit_count, 'fit')} done")
        self._last_state, self._last_time = state, now
        line = f"[{progress.job}] {progress.stage_label}: {', '.join(status)}"
        print(line, file=sys.stderr, flush=True)


@contextmanager
def _open_notebook_view() -> Iterator[Listener]:
    from IPython.display import display

    output = display({"text/plain": ""}, raw=True, display_id=True)

    def update(progress: Progress) -> None:
        html = render_template("notebook_progress.html", progress=progress)
        text = f"{progress.stage_label}: {', '.join(progress.format_status())}"
        output.update({"text/html": html, "text/plain": text}, raw=True)

    yield update


@contextmanager
def _open_terminal_view() -> Iterator[Listener]:
    """Show live progress on standard error. One summary line remains after the job."""
    console, latest = Console(stderr=True), None

    def update(progress: Progress) -> None:
        nonlocal latest
        latest = progress
        live.update(render_progress(progress), refresh=True)

    # Standard output is reserved for results, and may be redirected to a file.
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield update
    if latest is not None and latest.stage == Stage.DONE:
        console.print(_render_header(latest))


def render_progress(progress: Progress) -> RenderableType:
    if progress.partition_count:
        total, completed = progress.partition_count, progress.completed_partition_count
        bar = ProgressBar(total, completed, width=60, complete_style="blue")
        return Group(_render_header(progress), bar)
    if progress.models:
        return Group(Text(), _render_header(progress), _render_models(progress))
    return _render_header(progress)


def _render_header(progress: Progress) -> Text:
    is_done = progress.stage == Stage.DONE
    title = f"{progress.job.capitalize()} done" if is_done else progress.stage_label
    return Text.assemble((title, "bold"), ("  " + ", ".join(progress.format_status()), "dim"))


def _render_models(progress: Progress) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for title in ("model", "folds", "refit"):
        table.add_column(title, no_wrap=True)
    for title in (formatting.format_metric_name(progress.metric), "weight", "time left"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, model in progress.models.items():
        seconds = model.remaining_seconds
        table.add_row(
            Text(formatting.escape_text(name, 20)),
            _render_folds(model, progress.fold_count),
            _render_fit_state(model, REFIT),
            formatting.format_number(model.loss),
            formatting.format_fixed(model.weight),
            formatting.format_duration(seconds) if model.is_busy and seconds else "",
        )
    return table


def _render_folds(model: ModelProgress, fold_count: int) -> Text:
    if fold_count > _MAX_FOLD_SYMBOLS:
        return Text(f"{model.completed_fold_count} of {fold_count}")
    return Text(" ").join(_render_fit_state(model, str(fold)) for fold in range(fold_count))


def _render_fit_state(model: ModelProgress, fold: str) -> Text:
    return Text(*_SYMBOLS.get(model.fit_states.get(fold, ""), ("·", "dim")))
