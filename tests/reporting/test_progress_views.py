import io
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from rich.console import Console
from sklearn.linear_model import Ridge

import daskstack
from daskstack.progress import ModelProgress, Progress, poll_progress, track_job
from daskstack.reporting.progress_views import render_progress

X = np.random.default_rng(0).normal(size=(100, 2))


def fit_stack(verbose):
    daskstack.StackingRegressor([("[red]ridge", Ridge())], verbose=verbose).fit(X, X[:, 0] ** 3)


def render_lines(progress):
    console = Console(file=io.StringIO(), width=80)
    console.print(render_progress(progress))
    return [" ".join(line.split()) for line in console.file.getvalue().strip().splitlines()]


def test_silent_by_default_and_plain_text_when_not_a_terminal(capfd):
    fit_stack(verbose=0)
    assert capfd.readouterr() == ("", "")
    fit_stack(verbose=1)
    out, err = capfd.readouterr()
    assert out == "" and "\x1b" not in err
    stages = [line.split()[1] for line in err.splitlines()]
    assert stages == ["Reading", "Training", "Combining", "Refitting", "Done:"]


def test_terminal_shows_grid_and_restores_cursor(monkeypatch, capsys):
    class FakeTerminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stderr := FakeTerminal())
    fit_stack(verbose=1)
    output = stderr.getvalue()
    assert "[red]ridge" in output and "■" in output and "Fit done" in output
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")
    assert sys.stderr is stderr and capsys.readouterr().out == ""


def test_grid_shows_folds_loss_and_remaining_time():
    fits = {"0": "done", "1": "running", "2": "waiting"}
    models = {"[b]a\x1b[2J": ModelProgress("binned", fits, 2.5, None, 75)}
    progress = Progress(
        "fit", "folds", 1, fold_count=3, metric="rmse", models=models, remaining_seconds=40
    )
    assert render_lines(progress) == [
        "Training on the folds 1 row, 0.0 s, about 40 s left",
        "model folds refit RMSE weight time left",
        "[b]a\\x1b[2J ■ ▶ · · 2.5000 1 min 15 s",
    ]
    progress.fold_count = 400
    assert "1 of 400" in render_lines(progress)[2]


def test_resumed_job_estimates_time_from_current_run():
    progress = Progress("predict", partition_count=10, completed_partition_count=6)
    progress.set_stage("score")
    progress.completed_partition_count, progress.completed_row_count, progress.elapsed_seconds = (
        7,
        np.int64(8000),
        4.0,
    )
    expected = ["7 of 10 partitions", "8,000 rows", "2,000 rows/s", "4.0 s", "about 12 s left"]
    assert Progress.from_json(progress.to_json()).format_status() == expected


def test_blocked_view_does_not_block_job():
    released, stages = threading.Event(), []

    @contextmanager
    def open_view():
        yield lambda progress: released.wait() and stages.append(progress.stage)

    with poll_progress(open_view, interval_seconds=60), track_job("fit") as progress:
        progress.set_stage("folds")
    assert stages == []
    released.set()


def test_each_job_opens_view_that_receives_final_stage():
    seen = []

    @contextmanager
    def open_view():
        seen.append(stages := [])
        yield lambda progress: stages.append(progress.stage)

    with poll_progress(open_view, interval_seconds=60):
        with track_job("fit"), track_job("a stack within the stack"):
            pass
        with pytest.raises(KeyError), track_job("predict"):
            raise KeyError
    assert [stages[-1] for stages in seen] == ["done", "failed"]


def test_notebook_output_is_updated_in_place():
    import nbclient
    import nbformat

    code = (
        "from daskstack.reporting.progress_views import show_progress as showing\n"
        "from daskstack.progress import ModelProgress, track_job as tracked\n"
        "with showing(), tracked('fit') as progress:\n"
        "    progress.models['<b>'] = ModelProgress('whole', {'refit': 'done'})"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    (output,) = notebook.cells[0].outputs
    page = output.data["text/html"]
    assert "Done" in page and "&lt;b&gt;" in page and 'class="cell done"' in page
