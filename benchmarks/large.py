"""The default stack on large tables: against one LightGBM, and on more workers. Requires Linux.

python -m benchmarks.large [SUITE ...] --data DIRECTORY [--flights FILE] [--tables NAME ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path

import distributed
import lightgbm
import numpy as np
import pandas as pd
import psutil
import pyarrow.dataset as ds
from dask.utils import key_split
from sklearn.metrics import log_loss, root_mean_squared_error

import daskstack
from benchmarks.large_tables import TARGET, TEST_ROWS, write_flights_table, write_synthetic_table
from benchmarks.scale import open_limited_client, print_result
from benchmarks.wall_time import WallTimeEstimator
from benchmarks.workloads import open_client, time_call
from daskstack import StackingClassifier, StackingRegressor
from tests.peak_memory import get_worker_pids, measure_fit_memory, track_peak_memory
from tests.staged_table import make_staged_stack, make_store_table
from tests.tall_table import make_tall_table, write_tall_files

TRAINING_ROWS = {"clicks": 4_000_000, "trips": 2_000_000, "sensors": 2_000_000}
INTERFACES = ("python", "command")
CLASSIFICATION_TABLES = ("clicks", "sensors")
BASELINE_PARAMETERS = {
    "learning_rate": 0.1,
    "num_leaves": 127,
    "min_data_in_leaf": 100,
    "feature_fraction": 0.7,
    "lambda_l2": 5,
    "seed": 0,
    "verbosity": -1,
}


def get_paths(options, name):
    """Return the directories of the training and test rows."""
    if name == "us_flights":
        return [write_flights_table(options.data, options.flights, flag) for flag in (False, True)]
    sizes = TRAINING_ROWS[name], TEST_ROWS
    return [
        write_synthetic_table(options.data, name, size, seed) for seed, size in enumerate(sizes)
    ]


def read_baseline_features(directory):
    """Return X, with text as categories and dates as hour, weekday and day of the year, and y."""
    frame = pd.read_parquet(directory)
    y = frame.pop(TARGET)
    for name in list(frame):
        if frame[name].dtype.kind == "M":
            dates = frame.pop(name).dt
            frame[f"{name}_hour"] = dates.hour + dates.minute / 60
            frame[f"{name}_weekday"], frame[f"{name}_day"] = dates.day_of_week, dates.day_of_year
        elif not pd.api.types.is_numeric_dtype(frame[name]):
            frame[name] = frame[name].astype("category")
    return frame, y


def train_baseline(directory):
    """The single LightGBM model that a practised user would train, on all cores."""
    X, y = read_baseline_features(directory)
    is_validation = np.random.default_rng(0).random(len(y)) < 0.05
    dataset = lightgbm.Dataset(X[~is_validation], y[~is_validation])
    return lightgbm.train(
        BASELINE_PARAMETERS | {"objective": "binary" if y.nunique() == 2 else "l2"},
        dataset,
        1_000,
        valid_sets=[dataset.create_valid(X[is_validation], y[is_validation])],
        callbacks=[lightgbm.early_stopping(20, verbose=False)],
    )


def compute_test_loss(stack, directory):
    test = pd.read_parquet(directory)
    if isinstance(stack, StackingClassifier):
        return log_loss(test[TARGET], stack.predict_proba(test))
    return root_mean_squared_error(test[TARGET], stack.predict(test))


def create_default_stack(name):
    return StackingClassifier() if name in CLASSIFICATION_TABLES else StackingRegressor()


def warm_up_workers():
    """Load the libraries and the compiled kernels, as on a cluster that has run a job."""
    make_staged_stack().fit(make_store_table(), "y")


def run_command(client, *arguments):
    """Run the command against the cluster. Return its peak memory in bytes."""
    command = [
        sys.executable,
        "-m",
        "daskstack",
        *arguments,
        "--scheduler",
        client.scheduler.address,
    ]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed"
    return 1024 * usage.ru_maxrss


def fit_default_stack(client, interface, name, path):
    """The command's time includes its start, and saving the model."""
    with tempfile.TemporaryDirectory() as directory:
        with WallTimeEstimator() as timing:
            if interface == "python":
                return create_default_stack(name).fit(path, TARGET), timing
            run_command(client, "fit", path, "--target", TARGET, "--out", f"{directory}/model")
        return daskstack.load(f"{directory}/model"), timing


@cache
def measure_fit(interface, name, path, worker_count):
    """Suites that need the same fit share it."""
    with open_client(worker_count) as client:
        warm_up_workers()
        stack, timing = fit_default_stack(client, interface, name, path)
    print_result(
        f"  {Path(path).name}, {worker_count} workers, {interface}",
        f"{timing.wall_seconds:.1f} s, estimated {timing.estimated_seconds:.1f}, "
        f"CPU {timing.cpu_seconds:.0f}",
    )
    return stack, timing


def print_ratio(label, ratio, target, is_minimum=False):
    is_met = ratio >= target if is_minimum else ratio <= target
    print_result(
        label, f"{ratio:.2f}x", f"at {'least' if is_minimum else 'most'} {target}x", is_met
    )


def compare_with_baseline(options):
    totals, baseline_total = Counter(), 0.0
    for name in options.tables:
        train, test = get_paths(options, name)
        baseline_total += (baseline_seconds := time_call(train_baseline, train))
        print_result(f"{name}: one LightGBM", f"{baseline_seconds:.1f} s")
        for interface in options.interfaces:
            stack, timing = measure_fit(interface, name, train, 2)
            totals[interface] += timing.wall_seconds
            print_result("  test loss", f"{compute_test_loss(stack, test):.5f}")
            print_ratio("  over one LightGBM's time", timing.wall_seconds / baseline_seconds, 2)
    for interface, seconds in totals.items():
        print_ratio(f"All tables over one LightGBM, {interface}", seconds / baseline_total, 1)


def compare_worker_counts(options, name, path, worker_count, min_speedup):
    for interface in options.interfaces:
        few, many = (measure_fit(interface, name, path, count)[1] for count in (2, worker_count))
        label = f"{name}: {worker_count} workers against 2, {interface}"
        print_ratio(label, few.estimated_seconds / many.estimated_seconds, min_speedup, True)
        if worker_count == 8:
            print_ratio("  CPU time", many.cpu_seconds / few.cpu_seconds, 1.3)


def benchmark_eight_workers(options):
    for name in sorted({"us_flights", "clicks"}.intersection(options.tables)):
        compare_worker_counts(options, name, get_paths(options, name)[0], 8, 3)


def benchmark_sixteen_workers(options):
    path = write_synthetic_table(options.data, "sensors", 8_000_000)
    compare_worker_counts(options, "sensors", path, 16, 5)


def benchmark_row_count(options):
    paths = [write_synthetic_table(options.data, "sensors", count) for count in (10**6, 10**7)]
    for interface in options.interfaces:
        few, many = (measure_fit(interface, "sensors", path, 2)[1].wall_seconds for path in paths)
        print_ratio(f"sensors: 10M rows against 1M, {interface}", many / few, 11)


def fit_and_score_in_python(client, path, directory):
    """Return the stack, and the growth of this process's memory."""
    initial_rss = psutil.Process().memory_info().rss
    with track_peak_memory([os.getpid()], include_children=False) as peaks:
        stack = StackingRegressor().fit(path, TARGET)
        print_result("  scoring", f"{time_call(stack.predict_to_parquet, path, directory):.0f} s")
    return stack, peaks[os.getpid()] - initial_rss


def fit_and_score_by_command(client, path, directory):
    """Return the stack, and the commands' peak memory over that of a fit of a few rows."""
    make_tall_table(100, 0).to_parquet(small_path := f"{directory}-small.parquet")
    options = "--target", TARGET, "--model", "linear", "--out", f"{directory}-small"
    initial_rss, model = run_command(client, "fit", small_path, *options), f"{directory}-model"
    fit_peak = run_command(client, "fit", path, "--target", TARGET, "--out", model)
    scoring_peak = run_command(client, "predict", model, path, "--out", directory)
    return daskstack.load(model), max(fit_peak, scoring_peak) - initial_rss


def benchmark_small_workers(options):
    path = write_tall_files(options.data, 10_000_000, 100, 100)
    test, losses = make_tall_table(100_000, 100, 100), {}
    for interface in options.interfaces:
        print_result(f"10M x 100 on two 2 GB workers, {interface}", "")
        run_job = fit_and_score_in_python if interface == "python" else fit_and_score_by_command
        with open_limited_client(2, "2GB") as client, tempfile.TemporaryDirectory() as directory:
            pids, started = get_worker_pids(client), time.perf_counter()
            with track_peak_memory(pids) as peaks:
                stack, growth = run_job(client, path, f"{directory}/scores")
            print_result("  fit and scoring", f"{time.perf_counter() - started:.0f} s")
            print_result("  rows scored", f"{ds.dataset(f'{directory}/scores').count_rows():,}")
            restart_count = len(set(pids) - set(get_worker_pids(client)))
            print_result("  worker restarts", str(restart_count), "0", not restart_count)
            if interface == "python":
                print_peak_memory(StackingRegressor().plan(path, TARGET), max(peaks.values()))
        print_result("  client growth", f"{growth / 1e6:,.0f} MB", "under 400 MB", growth < 4e8)
        losses[interface] = root_mean_squared_error(test[TARGET], stack.predict(test))
        print_result("  test loss", f"{losses[interface]:.5f}")
    stack = measure_fit("python", "tall", path, 2)[0]
    ample_loss = root_mean_squared_error(test[TARGET], stack.predict(test))
    for interface, loss in losses.items():
        print_ratio(f"Loss over that with ample memory, {interface}", loss / ample_loss, 1.01)


def print_peak_memory(plan, peak):
    value = f"{peak / 1e6:,.0f} of {plan.peak_memory / 1e6:,.0f} MB"
    is_met = plan.peak_memory / 2 <= peak <= plan.peak_memory
    print_result("  peak worker memory, of the plan's", value, "0.5 to 1", is_met)


def benchmark_costs(options):
    """Print the inputs of the billion-row projection, and the peak memory against the plan."""
    for name in options.tables:
        path = get_paths(options, name)[0]
        with open_limited_client(2, "6GB") as client:
            warm_up_workers()
            cpu_start = time.process_time()
            with distributed.get_task_stream() as stream:
                plan, peak = measure_fit_memory(client, create_default_stack(name), path, TARGET)
            cpu_seconds = time.process_time() - cpu_start
            sent = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        print_result(f"{name}: by task name", "microseconds per row")
        seconds = Counter()
        for task in stream.data:
            steps = [step for step in task["startstops"] if step["action"] == "compute"]
            seconds[key_split(task["key"])] += sum(step["stop"] - step["start"] for step in steps)
        for task_name, total in seconds.most_common(16):
            print_result(f"  {task_name}", f"{1e6 * total / plan.rows:.2f}")
        task_count = len(stream.data)
        value = f"{1e3 * cpu_seconds / task_count:.1f} ms for each of {task_count:,}"
        print_result("  CPU time of the scheduler and client, per task", value)
        print_result("  sent between workers", f"{sum(sent.values()) / 1e6:,.0f} MB")
        print_peak_memory(plan, peak)


SUITES = {
    "baseline": compare_with_baseline,
    "8-workers": benchmark_eight_workers,
    "16-workers": benchmark_sixteen_workers,
    "rows": benchmark_row_count,
    "small-workers": benchmark_small_workers,
    "costs": benchmark_costs,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="cache directory for generated tables")
    parser.add_argument("--flights", help="the 3M US flights as Parquet; skipped if omitted")
    parser.add_argument("--tables", nargs="+", choices=[*TRAINING_ROWS, "us_flights"])
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    options = parser.parse_args()
    options.tables = options.tables or [*TRAINING_ROWS, *["us_flights"] * bool(options.flights)]
    if "us_flights" in options.tables and not options.flights:
        parser.error("the table us_flights needs --flights")
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(sorted(unknown))}")
    for name in options.suites or SUITES:
        SUITES[name](options)


if __name__ == "__main__":
    main()
