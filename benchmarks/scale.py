"""Tables larger than memory, and how time scales with rows, workers and files. Requires Linux.

python -m benchmarks.scale --data DIRECTORY [SUITE ...]
"""

import argparse
import os
import tempfile
import time
from contextlib import contextmanager

import dask.dataframe as dd
import lightgbm
import psutil
import pyarrow.parquet as pq
from lightgbm import LGBMRegressor
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge, SGDRegressor

from benchmarks.workloads import make_boosted_pair, open_client, time_call
from daskstack import StackingRegressor
from daskstack.learners.lightgbm.training import DETERMINISTIC_PARAMETERS
from tests.peak_memory import (
    get_unmanaged_memory,
    get_worker_pids,
    measure_fit_memory,
    track_peak_memory,
)
from tests.tall_table import TARGET, write_tall_files


def open_limited_client(worker_count, memory_limit):
    # No preloading: memory measurements must include only what a fit imports.
    return open_client(worker_count, memory_limit=memory_limit, preload=[])


@contextmanager
def open_warm_client(worker_count, root):
    with open_limited_client(worker_count, "4GB") as client:
        fit_tall_stack(write_tall_files(root, 20_000, 30, 4), cv=2)
        yield client


def print_result(label, value, target="", is_met=None):
    status = "" if is_met is None else "met" if is_met else "MISSED"
    print(f"{label:<58}{value:<34}{target:<20}{status}", flush=True)


def get_cpu_seconds():
    """Sum over this process and its workers. It is less sensitive to load than wall time."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def time_and_print(label, function, *args):
    cpu_start = get_cpu_seconds()
    seconds = time_call(function, *args)
    print_result(f"  {label}", f"{seconds:.1f} s ({get_cpu_seconds() - cpu_start:.1f} s of CPU)")
    return seconds


def fit_tall_stack(data, cv, round_count=30):
    models = [("ridge", Ridge()), *make_boosted_pair(round_count)]
    StackingRegressor(models, cv=cv).fit(data, TARGET)


def make_small_forest():
    return ExtraTreesRegressor(4, max_depth=8, max_features=0.1, random_state=0)


def benchmark_larger_than_memory(root):
    path = write_tall_files(root, 10_000_000, 100, 100)
    stack = StackingRegressor(
        [("ridge", Ridge()), ("lgbm", LGBMRegressor(n_estimators=15)), ("et", make_small_forest())]
    )
    with open_limited_client(2, "2GB") as client, tempfile.TemporaryDirectory() as directory:
        # A small job first, so that the workers' initial memory includes the libraries.
        sample = write_tall_files(root, 40_000, 100, 4)
        clone(stack).fit(sample, TARGET).predict_to_parquet(sample, f"{directory}/sample")
        initial_memory = get_unmanaged_memory(client)
        pids, initial_rss = get_worker_pids(client), psutil.Process().memory_info().rss
        with (
            track_peak_memory(pids) as worker_peaks,
            track_peak_memory([os.getpid()], include_children=False) as client_peaks,
        ):
            time_and_print("fit 10M x 100", stack.fit, path, TARGET)
            time_and_print("score it", stack.predict_to_parquet, path, f"{directory}/scores")
        row_count = pq.read_table(f"{directory}/scores", columns=[]).num_rows
        final_memory = get_unmanaged_memory(client)
        retained_mb = max(final_memory[w] - initial_memory.get(w, 0) for w in final_memory) / 1e6
        restart_count = len(set(pids) - set(get_worker_pids(client)))
    print(stack.leaderboard_[["strategy", "status", "loss", "weight", "fit_seconds"]].to_string())
    growth_mb = (client_peaks[os.getpid()] - initial_rss) / 1e6
    label = "10M x 100 on two 2 GB workers: rows scored"
    print_result(label, f"{row_count:,}", "all", row_count == 10**7)
    print_result("  worker restarts", str(restart_count), "0", not restart_count)
    print_result("  peak worker memory", f"{max(worker_peaks.values()) / 1e6:,.0f} MB")
    print_result(
        "  memory retained by a worker", f"{retained_mb:,.0f} MB", "under 200 MB", retained_mb < 200
    )
    print_result("  client memory growth", f"{growth_mb:,.0f} MB", "under 400 MB", growth_mb < 400)


def benchmark_row_and_worker_count(root):
    small, large = (write_tall_files(root, count, 30, 20) for count in (100_000, 1_000_000))
    # With fewer rounds, the binning that each worker repeats is a larger fraction of the time.
    for round_count in (100, 30):

        def time_fit(label, path, round_count=round_count):
            return time_and_print(label, fit_tall_stack, path, 5, round_count)

        with open_warm_client(2, root):
            small_seconds = time_fit("100,000 rows, two workers", small)
            large_seconds = time_fit("1M rows, two workers", large)
        with open_warm_client(1, root):
            one_worker_seconds = time_fit("1M rows, one worker", large)
        ratio, speedup = large_seconds / small_seconds, one_worker_seconds / large_seconds
        case = f"cv=5, {round_count} rounds"
        print_result(f"Ten times the rows, {case}", f"{ratio:.2f}x", "at most 11x", ratio <= 11)
        print_result(
            f"Two workers against one, {case}", f"{speedup:.2f}x", "1.7x or more", speedup >= 1.7
        )


def benchmark_file_count(root):
    paths = {count: write_tall_files(root, 1_000_000, 30, count) for count in (20, 1_000)}

    def open_and_fit(open_input, path):
        fit_tall_stack(open_input(path), "auto")

    with open_warm_client(2, root):
        for input_name, open_input in (("a path", str), ("dd.read_parquet", dd.read_parquet)):
            seconds = {
                count: time_and_print(f"{count:,} files", open_and_fit, open_input, path)
                for count, path in paths.items()
            }
            ratio, label = seconds[1_000] / seconds[20], f"1,000 files against 20, as {input_name}"
            print_result(label, f"{ratio:.2f}x", "at most 1.5x", ratio <= 1.5)


def compare_memory_with_plan(root, models_by_strategy):
    path = write_tall_files(root, 1_000_000, 30, 20)
    with open_limited_client(2, "1.6GB") as client:
        for strategy, model in models_by_strategy.items():
            stack = StackingRegressor([("m", model)], cv=0.2, strategies={"m": strategy})
            plan, peak = measure_fit_memory(client, stack, path, TARGET)
            ratio, label = peak / plan.peak_memory, f"Peak memory against the plan: {strategy}"
            value = f"{peak / 1e6:,.0f} of {plan.peak_memory / 1e6:,.0f} MB ({ratio:.2f})"
            print_result(label, value, "0.5 to 1", 0.5 <= ratio <= 1)


def benchmark_memory(root):
    # In ascending order of memory: the allocator does not return all freed memory to the OS.
    models_by_strategy = {
        "moments": Ridge(),
        "incremental": SGDRegressor(random_state=0),
        "binned": LGBMRegressor(n_estimators=10),
        "sharded": make_small_forest(),
        "whole": make_small_forest(),
    }
    compare_memory_with_plan(root, models_by_strategy)


def benchmark_data_parallel_memory(root):
    compare_memory_with_plan(root, {"data-parallel": LGBMRegressor(n_estimators=10)})


def benchmark_step_costs(root):
    """Measure the single-thread CPU time of each step, for the projection in docs/scaling.md."""
    row_count, feature_count = 400_000, 100
    path = write_tall_files(root, row_count, feature_count, 4)

    def print_cpu_time(label, function, repeat_count=1):
        start = time.process_time()
        function()
        nanoseconds = (time.process_time() - start) * 1e9 / repeat_count
        print_result(label, f"{nanoseconds / (row_count * feature_count):.1f} ns per value")

    def plan_fit():
        StackingRegressor([("m", Ridge())], cv=0.2, n_jobs=1).plan(path, TARGET)

    plan_fit()  # warm-up
    print_cpu_time("Read, validate and plan", plan_fit)
    X = pq.read_table(path).to_pandas()
    y, params = X.pop(TARGET), {"num_threads": 1, "verbosity": -1} | DETERMINISTIC_PARAMETERS
    reference = lightgbm.Dataset(X[:5_000], y[:5_000], params=params).construct()
    dataset = lightgbm.Dataset(X, y, reference=reference, params=params)
    print_cpu_time("Bin", dataset.construct)
    print_cpu_time("One tree of 31 leaves", lambda: lightgbm.train(params, dataset, 10), 10)


DEFAULT_SUITES = {
    "large": benchmark_larger_than_memory,
    "ratios": benchmark_row_and_worker_count,
    "files": benchmark_file_count,
    "memory": benchmark_memory,
    "costs": benchmark_step_costs,
}
# Distributed LightGBM listens on every interface, so its suite runs only when named.
SUITES = DEFAULT_SUITES | {"data-parallel": benchmark_data_parallel_memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="cache directory for generated tables (9 GB)")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(sorted(unknown))}")
    for name in options.suites or DEFAULT_SUITES:
        SUITES[name](options.data)


if __name__ == "__main__":
    main()
