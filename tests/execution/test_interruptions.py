"""Ctrl-C, SIGKILL and a lost scheduler. A model hangs until it is stopped, so none is timed."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import psutil
import pytest

import daskstack
from daskstack import StackingRegressor
from daskstack.errors import ClusterError
from tests.fault_injection import FaultInjector, make_linear_table, wait_until, write_files


@pytest.fixture
def injector(tmp_path):
    item = FaultInjector(tmp_path / "injector")
    yield item
    item.clear_faults()


@pytest.fixture
def fit_command(injector, tmp_path):
    config = tmp_path / "stack.toml"
    config.write_text(
        "".join(
            f"[models.{name}]\nclass = 'tests.fault_injection.FaultyRegressor'\n"
            f"params = {{ column = '{name}', directory = '{injector.directory}' }}\n"
            for name in "ab"
        )
    )
    rows = write_files(make_linear_table(), tmp_path / "rows", 2)
    return "fit", rows, "--target=y", "--cv=3", "--config", config, "--out", tmp_path / "model"


@contextmanager
def start_command(*arguments):
    """The command in a process group of its own, as a shell would start it."""
    with subprocess.Popen(
        [sys.executable, "-m", "daskstack", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_while_running(process, condition):
    wait_until(lambda: condition() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()


@contextmanager
def run_after_hang(injector, action, fit_count=1):
    watcher = threading.Thread(
        target=lambda: (wait_until(lambda: injector.count_triggered() >= fit_count), action())
    )
    watcher.start()
    try:
        yield
    finally:
        watcher.join()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def count_scheduler_tasks(dask_scheduler):
    return len(dask_scheduler.tasks)


def is_idle(client):
    busy = client.run(lambda dask_worker: len(dask_worker.active_threads))
    return not (client.run_on_scheduler(count_scheduler_tasks) or any(busy.values()))


@pytest.mark.parametrize("location", ["in process", "on a cluster"])
def test_ctrl_c_in_python_leaves_no_tasks(injector, request, location):
    client = request.getfixturevalue("client") if location == "on a cluster" else None
    injector.inject_fault("a", "folds", "hang")
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    with (
        run_after_hang(injector, lambda: os.kill(os.getpid(), signal.SIGINT), fit_count=2),
        pytest.raises(KeyboardInterrupt) as retained_traceback,
    ):
        StackingRegressor([injector.make_member("a")], cv=5, n_jobs=None if client else 2).fit(
            make_linear_table(), "y"
        )
    if client is not None:
        wait_until(lambda: not client.run_on_scheduler(count_scheduler_tasks))
    # A running estimator cannot be interrupted, but the queued folds must never start.
    injector.clear_faults()
    if client is None:
        wait_until(lambda: not any("daskstack-fit" in item.name for item in threading.enumerate()))
    else:
        wait_until(lambda: is_idle(client))
    assert injector.pop_fit_counts() == {} and retained_traceback


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_fit_leaves_no_process_and_resumes(
    cli, injector, fit_command, tmp_path, signal_number
):
    command = *fit_command, "--checkpoint", tmp_path / "checkpoint"
    injector.inject_fault("a", "refit", "hang"), injector.inject_fault("b", "refit", "hang")
    with start_command(*command, "--workers=1") as process:
        wait_while_running(process, injector.count_triggered)
        children = psutil.Process(process.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        message = process.communicate()[1]
        wait_until(lambda: not any(map(is_alive, children)))
    assert children and process.returncode and "Traceback" not in message, message
    assert injector.pop_fit_counts() == {"a": 3, "b": 3} and not (tmp_path / "model").exists()
    injector.clear_faults()
    assert cli(*command)[0] == 0
    assert injector.pop_fit_counts() == {"a": 1, "b": 1}
    uninterrupted = StackingRegressor(
        [injector.make_member("a"), injector.make_member("b")], cv=3
    ).fit(make_linear_table(), "y")
    resumed = daskstack.load(tmp_path / "model", allow_pickle=True)
    np.testing.assert_allclose(
        resumed.predict(make_linear_table(20)),
        uninterrupted.predict(make_linear_table(20)),
        rtol=1e-9,
    )


def test_killed_scoring_publishes_nothing_and_resumes(cli, cluster, injector, tmp_path):
    rows, output_directory = make_linear_table(8_000), tmp_path / "scores"
    stack = StackingRegressor([injector.make_member("a")], cv=2).fit(make_linear_table(), "y")
    stack.save(tmp_path / "model")
    input_directory = write_files(rows, tmp_path / "new", 8)
    command = (
        "predict",
        tmp_path / "model",
        input_directory,
        "--out",
        output_directory,
        "--keep=id",
        "--allow-pickle",
    )
    injector.inject_fault("a", "score", "hang")
    with start_command(*command, "--scheduler", cluster.scheduler_address) as process:
        wait_while_running(
            process, lambda: injector.count_triggered() and list(output_directory.rglob("*.staged"))
        )
        process.kill()
    injector.clear_faults()
    with distributed.Client(cluster) as client:
        wait_until(lambda: is_idle(client))
    staged = len(list(output_directory.rglob("*.staged")))
    assert pd.read_parquet(output_directory).empty and not (output_directory / "_SUCCESS").exists()
    status, stdout, _ = cli(*command, "--json")
    assert status == 0 and 0 < json.loads(stdout)["parts_scored"] == 8 - staged
    scores = pd.read_parquet(output_directory)
    np.testing.assert_array_equal(scores["id"], rows["id"])
    np.testing.assert_allclose(scores["prediction"], stack.predict(rows), rtol=1e-12)


def test_a_lost_scheduler_ends_in_an_error(injector, tmp_path):
    program = (
        "import distributed, time\n"
        "cluster = distributed.LocalCluster(n_workers=1, processes=False, protocol='tcp',\n"
        "    host='127.0.0.1', dashboard_address='127.0.0.1:0')\n"
        "print(cluster.scheduler_address, flush=True)\n"
        "time.sleep(600)"
    )
    injector.inject_fault("a", "folds", "hang")
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **options) as scheduler:
        try:
            with (
                distributed.Client(scheduler.stdout.readline().strip(), timeout=5),
                run_after_hang(injector, scheduler.kill),
                pytest.raises(ClusterError, match="scheduler was lost"),
            ):
                StackingRegressor([injector.make_member("a")], cv=2).fit(make_linear_table(), "y")
        finally:
            scheduler.kill()
