"""Time one row as a dict against LightGBM, and the first calls after ``warm_up``."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import daskstack
from benchmarks.tables import TABLES

ROW_COUNTS = (1, 100, 10_000)
Clock = Callable[[], float]


def time_calls(clock: Clock, function: Callable[[Any], Any], inputs: Sequence[Any]) -> list[float]:
    seconds = []
    for rows in inputs:
        start = clock()
        function(rows)
        seconds.append(clock() - start)
    return seconds


def compare_one_row(
    clock: Clock, model: Path, train: pd.DataFrame, y: pd.Series, test: pd.DataFrame
) -> None:
    """Every call gets another row. The competitors alternate in rounds of 200 calls."""
    from lightgbm import LGBMClassifier

    stack, records = daskstack.load(model).warm_up(), test[:1_000].to_dict("records")
    predictions = np.vstack([stack.predict_proba(record) for record in records])
    np.testing.assert_allclose(predictions, stack.predict_proba(test)[:1_000], atol=1e-12)
    dtypes = {name: pd.Categorical(train[name]).dtype for name in train.select_dtypes("str")}

    def to_codes(frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(**{name: frame[name].astype(dtypes[name]).cat.codes for name in dtypes})

    calls = {"default stack, dict": (stack.predict_proba, records)}
    for label, encode in (("categories", lambda f: f.astype(dtypes)), ("integer codes", to_codes)):
        booster, frame = LGBMClassifier(verbose=-1).fit(encode(train), y), encode(test[:1_000])
        rows = [frame.iloc[index : index + 1] for index in range(len(frame))]
        calls[f"default LightGBM, frame of {label}"] = booster.predict_proba, rows
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for start in range(0, len(records), 200):
        for name, (function, inputs) in calls.items():
            seconds[name] += time_calls(clock, function, inputs[start : start + 200])
    stack_median = np.median(seconds["default stack, dict"])
    print("| one row | median, ms | 99th percentile, ms | over the stack's median |")
    print("|---|--:|--:|--:|")
    for name, values in seconds.items():
        median, tail = np.quantile(values, [0.5, 0.99])
        print(f"| {name} | {median * 1e3:.2f} | {tail * 1e3:.2f} | {median / stack_median:.1f}x |")


def time_first_calls(clock: Clock, model: Path, test: pd.DataFrame, as_records: bool) -> None:
    frames = [test.sample(count, replace=True, random_state=0) for count in ROW_COUNTS]
    inputs = [frame.to_dict("records") if as_records else frame for frame in frames]
    stack = daskstack.load(model)
    [warm_up_seconds] = time_calls(clock, stack.warm_up, [None])
    first_seconds = time_calls(clock, stack.predict_proba, inputs)
    for count, rows, first in zip(ROW_COUNTS, inputs, first_seconds, strict=True):
        later = np.median(time_calls(clock, stack.predict_proba, [rows] * 9))
        cells = f"{warm_up_seconds:.1f} | {first * 1e3:.2f} | {later * 1e3:.2f}"
        label = f"{count:,}, as {'dicts' if as_records else 'a frame'}"
        print(f"| {label} | {cells} | {first / later:.1f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of adult.parquet")
    parser.add_argument("--model", type=Path, help="keeps the fitted stack for the next run")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options, table = parser.parse_args(), TABLES["adult"]
    clock = time.process_time if options.cpu_time else time.perf_counter
    train, test = table.load_split(options.data)
    y, _ = train.pop(table.target), test.pop(table.target)
    with tempfile.TemporaryDirectory() as directory:
        model = options.model or Path(directory, "model")
        if not model.exists():
            daskstack.StackingClassifier().fit(train, y).save(model)
        compare_one_row(clock, model, train, y, test)
        print("\n| rows | warm_up, s | first call, ms | later call, ms | ratio |")
        print("|---|--:|--:|--:|--:|", flush=True)
        for as_records in (True, False):
            # A new process, with an empty Numba cache.
            os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=directory)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(time_first_calls, clock, model, test, as_records).result()


if __name__ == "__main__":
    main()
