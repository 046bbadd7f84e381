"""End-to-end tests of the command in a subprocess, with its local cluster."""

import json
import os
import re
import signal
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import pandas as pd
import psutil
import pytest

from daskstack.cli import demo_data

COMMAND = [sys.executable, "-m", "daskstack"]
UNEXPECTED_OUTPUT = re.compile(r"Traceback|Warning|Error|distributed|leaked|\x1b")
FIT = ["fit", "train", "--target", "minutes", "--group", "courier", "--drop", "delivery"]


def run_command(directory, *arguments):
    return subprocess.run([*COMMAND, *arguments], cwd=directory, capture_output=True, text=True)


def run_successfully(directory, *arguments):
    result = run_command(directory, *arguments)
    assert result.returncode == 0, result.stderr
    assert not UNEXPECTED_OUTPUT.search(result.stderr), result.stderr
    tables = [line for line in result.stdout.splitlines() if "  " in line]
    assert max(map(len, tables), default=0) <= 80
    return result


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("work")
    demo_data.write_deliveries(directory / "train", 1000, file_count=2, seed=1)
    return directory


@pytest.fixture(scope="module")
def fit_result(directory):
    return run_successfully(directory, *FIT, "--model", "shallow", "--cv", "2", "--out", "model")


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "daskstack", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("demo", "fit", "plan", "predict", "report"))
    assert not re.search(r"\| +(numpy|pandas|dask|rich|jinja2)$", result.stderr, re.MULTILINE)


def test_demo_writes_model_scores_and_report(tmp_path):
    result = run_successfully(tmp_path, "demo", "--out", "demo")
    assert "On new groups, the stack" in result.stdout
    assert len(result.stderr.splitlines()) < 35
    scores, new = (pd.read_parquet(tmp_path / "demo" / name) for name in ("scores", "new"))
    assert scores["delivery"].tolist() == new["delivery"].tolist()
    assert scores["prediction"].corr(new["minutes"]) > 0.9
    assert "Groups shared: 0" in (tmp_path / "demo" / "report.html").read_text()


def test_fit_predict_evaluate_and_report(directory, fit_result):
    assert "Started a local cluster" in fit_result.stderr and "Trained" not in fit_result.stderr
    assert re.search(r"^shallow +\d\.\d{4} .* used", fit_result.stdout, re.MULTILINE)

    scored = run_successfully(
        directory, "predict", "model", "train", "--out", "scores", "--json", "--workers=1"
    )
    assert json.loads(scored.stdout)["rows"] == 1000
    assert "of 1 worker." in scored.stderr and "rows/s" in scored.stderr

    evaluated = run_successfully(directory, "evaluate", "model", "train", "--json", "--quiet")
    errors = (
        pd.read_parquet(directory / "scores")["prediction"]
        - pd.read_parquet(directory / "train")["minutes"]
    )
    rmse = json.loads(evaluated.stdout)["measures"]["stack"]["rmse"]
    assert rmse == pytest.approx((errors**2).mean() ** 0.5)
    assert evaluated.stderr == ""

    assert run_successfully(directory, "report", "model", "--out", "report.html").stderr == ""
    assert "shallow" in (directory / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "nowhere", "--target", "minutes", "--out", "m"], "nowhere"),
        (["fit", "train", "--target", "minute", "--out", "m"], "Did you mean 'minutes'?"),
        ([*FIT, "--out", "m", "--memory-limit", "4"], "Try 4GB"),
        (["predict", "model", "narrow.parquet", "--out", "s"], "missing"),
    ],
)
def test_invalid_input_is_refused_before_cluster_starts(directory, fit_result, arguments, message):
    pd.DataFrame({"hour": [9.0]}).to_parquet(directory / "narrow.parquet")
    result = run_command(directory, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ") and message in line


@pytest.mark.skipif(sys.platform != "linux", reason="reads other processes' sockets")
@pytest.mark.parametrize("stop", ["kill", "ctrl-c"])
def test_local_cluster_listens_on_loopback_and_exits_with_command(directory, stop):
    arguments = [*COMMAND, *FIT, "--cv", "40", "--out", "never", "--workers", "2"]
    options = {"cwd": directory, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with psutil.Popen(arguments, **options) as command:
        try:
            link = command.stderr.readline().split()[-1]
            next(line for line in command.stderr if "Training on the folds" in line)
            with build_opener(ProxyHandler({})).open(link) as response:
                assert b"2 workers" in response.read()
            children = command.children(recursive=True)
            sockets = [
                connection
                for process in (command, *children)
                for connection in process.net_connections()
            ]
            assert {
                connection.laddr.ip for connection in sockets if connection.status == "LISTEN"
            } == {"127.0.0.1"}
            if stop == "kill":
                command.kill()
            else:
                os.killpg(command.pid, signal.SIGINT)
            # The pipe closes once every process that holds it has exited.
            remaining_stderr = command.communicate(timeout=120)[1]
        finally:
            if command.poll() is None:
                command.kill()
    if stop == "ctrl-c":
        assert command.returncode == 1 and not UNEXPECTED_OUTPUT.search(remaining_stderr), (
            remaining_stderr
        )
    assert len(children) >= 2 and not (directory / "never").exists()
