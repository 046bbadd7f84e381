"""Fit time and latency against scikit-learn's StackingRegressor."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask.dataframe as dd
from sklearn import ensemble
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error

from benchmarks.comparison import Comparison
from benchmarks.workloads import make_boosted_pair, open_client, time_call, write_partitions
from daskstack import StackingRegressor
from tests.tall_table import TARGET, make_tall_table


def benchmark_large_fit(directory: Path, scale: float) -> Iterator[Comparison]:
    train, test = make_tall_table(int(500_000 * scale), seed=0), make_tall_table(100_000, seed=1)
    X, y = train.drop(columns=TARGET), train[TARGET]
    path = write_partitions(train, directory / "fit", file_count=10)

    def compute_test_rmse(model: Any) -> float:
        return root_mean_squared_error(test[TARGET], model.predict(test.drop(columns=TARGET)))

    def fit_from_parquet(stack: StackingRegressor) -> None:
        stack.fit(dd.read_parquet(path), TARGET)

    baselines = _make_baselines()
    baseline_seconds = min(time_call(baseline.fit, X, y) for baseline in baselines)
    baseline_rmse = compute_test_rmse(baselines[0])
    lower_bound = sum(time_call(model.fit, X, y) for _, model in _make_models())
    # The targets apply to two one-thread workers; one two-thread worker is shown for comparison.
    for worker_count, targets in ((2, {"auto": 3.0, 5: 1.3}), (1, {"auto": None})):
        thread_count = 2 // worker_count
        with open_client(worker_count, thread_count):
            StackingRegressor(_make_models(), cv=2).fit(train[:20_000], TARGET)  # warm-up
            for cv, target in targets.items():
                stack = StackingRegressor(_make_models(), cv=cv)
                seconds = time_call(fit_from_parquet, stack)
                workload = f"fit {len(X):,} rows, cv={cv}, {worker_count} x {thread_count} threads"
                note = f"test RMSE {compute_test_rmse(stack):.4f} against {baseline_rmse:.4f}"
                yield Comparison(workload, seconds, baseline_seconds, target, lower_bound, note)


def benchmark_small_inputs() -> Iterator[Comparison]:
    train = make_tall_table(2_000, seed=0)
    X, y = train.drop(columns=TARGET), train[TARGET]
    stack, baselines = StackingRegressor(_make_models()), _make_baselines()

    baseline_seconds = min(_time_best_of(3, baseline.fit, X, y) for baseline in baselines)
    seconds = _time_best_of(3, stack.fit, X, y)
    yield Comparison("fit 2,000 rows, no client", seconds, baseline_seconds, 1.0)

    baseline_seconds = min(_time_best_of(100, baseline.predict, X[:1]) for baseline in baselines)
    seconds = _time_best_of(100, stack.predict, X[:1])
    yield Comparison("predict one row", seconds, baseline_seconds, 1.0)

    baseline_seconds = _time_best_of(5, _run_command, sys.executable, "-c", "import pandas")
    seconds = _time_best_of(5, _run_command, Path(sys.executable).with_name("daskstack"), "--help")
    yield Comparison("daskstack --help", seconds, baseline_seconds, 1.0)


def _make_models(**params: Any) -> list[tuple[str, Any]]:
    return [("ridge", RidgeCV()), *make_boosted_pair(100, **params)]


def _make_baselines() -> list[ensemble.StackingRegressor]:
    """Return one stack with multithreaded models, and one with a process per fit."""
    return [
        ensemble.StackingRegressor(_make_models(), cv=5),
        ensemble.StackingRegressor(_make_models(n_jobs=1), cv=5, n_jobs=2),
    ]


def _time_best_of(repeat_count: int, function: Callable[..., object], *args: Any) -> float:
    return min(time_call(function, *args) for _ in range(repeat_count))


def _run_command(*arguments: str | Path) -> None:
    subprocess.run(arguments, check=True, capture_output=True)
