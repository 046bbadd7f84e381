"""Prediction intervals against two conformal baselines, and the cost of a monotone constraint.

    python -m benchmarks.intervals DATA_DIRECTORY [TABLE ...]

Every stack is the default one, on one thread. Every fifth row is a test row.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from scipy.stats import gmean
from sklearn.metrics import mean_poisson_deviance

from benchmarks.tables import TABLES, BenchmarkTable
from daskstack import StackingRegressor
from daskstack.intervals.sampling import FoldSample
from daskstack.stacking import intervals

COVERAGE = 0.9
INTERVAL_TABLES = ("diamonds", "california_housing", "flights")
CLAIMS = BenchmarkTable("motor_claims", "nclaims", False, leaking_columns=("amount",))


def compute_interval_score(y: np.ndarray, bounds: np.ndarray) -> float:
    lower, upper = bounds.T
    distance = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return float(np.mean(upper - lower + 2 / (1 - COVERAGE) * distance))


@contextmanager
def measure_interval_seconds() -> Iterator[list[float]]:
    """Yield the CPU seconds of each call that a fit makes only for the intervals."""
    seconds: list[float] = []

    def add_timer(function: Callable[..., Any]) -> Callable[..., Any]:
        def run_timed(*arguments: Any) -> Any:
            started, result = time.thread_time(), function(*arguments)
            seconds.append(time.thread_time() - started)
            return result

        return run_timed

    with (
        patch.object(FoldSample, "from_block", add_timer(FoldSample.from_block)),
        patch.object(intervals, "_fit_intervals", add_timer(intervals._fit_intervals)),
    ):
        yield seconds


def compute_constant_margin(stack: StackingRegressor, y: np.ndarray) -> float:
    """Return the half-width of a conformal interval from the same stack's absolute residuals."""
    meta_features = stack.oof_predictions_.compute()
    residuals = y - meta_features @ stack.weights_.to_numpy() - stack.intercept_
    return float(np.nanquantile(np.abs(residuals), COVERAGE))


def predict_with_mapie(
    train: pd.DataFrame, test: pd.DataFrame, target: str, tree_count: int
) -> Any:
    """Conformalized quantile regression, with a fifth of the training rows for calibration."""
    from mapie.regression import ConformalizedQuantileRegressor
    from sklearn.model_selection import train_test_split

    X = pd.concat([train, test], ignore_index=True).drop(columns=target)
    dates, numbers = (
        X.select_dtypes(["datetime", "datetimetz"]),
        X.select_dtypes(["number", "bool"]),
    )
    X = X.astype(
        {name: "int64" if name in dates else "category" for name in X if name not in numbers}
    )
    X_fit, X_calibrate, y_fit, y_calibrate = train_test_split(
        X[: len(train)], train[target], test_size=0.2, random_state=0
    )
    booster = LGBMRegressor(
        objective="quantile", alpha=0.5, n_estimators=tree_count, n_jobs=1, verbose=-1
    )
    model = ConformalizedQuantileRegressor(booster, COVERAGE).fit(X_fit, y_fit)
    return model.conformalize(X_calibrate, y_calibrate).predict_interval(X[len(train) :])[1][..., 0]


def benchmark_intervals(table: BenchmarkTable, directory: Path) -> dict[str, float]:
    train, test = table.load_split(directory)
    y, started = test[table.target].to_numpy(float), time.process_time()
    with measure_interval_seconds() as seconds:
        stack = StackingRegressor(n_jobs=1).fit(train, table.target)
    fit_seconds = time.process_time() - started
    prediction, bounds = stack.predict(test), stack.predict_interval(test, COVERAGE)
    is_covered = (bounds[:, 0] <= y) & (y <= bounds[:, 1])
    fifths = [100 * part.mean() for part in np.array_split(is_covered[prediction.argsort()], 5)]
    margin = compute_constant_margin(stack, train[table.target].to_numpy(float))
    constant_score = compute_interval_score(y, prediction[:, None] + [-margin, margin])
    mapie_score = min(
        compute_interval_score(y, predict_with_mapie(train, test, table.target, tree_count))
        for tree_count in (100, 400)
    )
    score = compute_interval_score(y, bounds)
    return {
        "coverage, %": 100 * is_covered.mean(),
        "lowest fifth, %": min(fifths),
        "highest fifth, %": max(fifths),
        "interval score": score,
        "over constant width": score / constant_score,
        "over MAPIE": score / mapie_score,
        "fit, CPU s": fit_seconds,
        "added, %": 100 * sum(seconds) / (fit_seconds - sum(seconds)),
    }


def benchmark_constraint(directory: Path) -> None:
    """Fit claim frequency, weighted by exposure, with and without a constraint on `bm`."""
    train, test = (
        frame.assign(nclaims=frame["nclaims"] / frame["expo"])
        for frame in CLAIMS.load_split(directory)
    )
    levels, deviances = np.arange(-5, 60), []
    swept = test.loc[test.index[:500].repeat(len(levels))].assign(bm=np.tile(levels, 500))
    for constraints in (None, {"bm": 1}):
        stack = StackingRegressor(loss="poisson", monotone_constraints=constraints, n_jobs=1)
        prediction = stack.fit(train, "nclaims", sample_weight="expo").predict(test)
        deviance = mean_poisson_deviance(test["nclaims"], prediction, sample_weight=test["expo"])
        steps = np.diff(stack.predict(swept).reshape(-1, len(levels)))
        deviances.append(deviance)
        print(
            f"monotone_constraints={constraints}: deviance {deviance:.5f}; the prediction falls "
            f"with bm for {(steps < -1e-12).any(axis=1).mean():.0%} of 500 policies",
            flush=True,
        )
    print(f"Deviance with the constraint: {deviances[1] / deviances[0] - 1:+.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*", default=[*INTERVAL_TABLES, CLAIMS.name])
    arguments, ratios = parser.parse_args(), []
    for name in arguments.tables:
        if name == CLAIMS.name:
            benchmark_constraint(arguments.directory)
            continue
        row = benchmark_intervals(TABLES[name], arguments.directory)
        ratios.append(row["over constant width"])
        print(f"{name}:", "; ".join(f"{key} {value:.5g}" for key, value in row.items()), flush=True)
    if ratios:
        print(f"Interval score over constant width, geometric mean: {gmean(ratios):.3f}")


if __name__ == "__main__":
    main()
