"""Fit AutoGluon once and print the result as a final JSON line. Runs in a separate environment."""

from __future__ import annotations

import json
import sys
import tempfile
import time

import pandas as pd
from autogluon.tabular import TabularPredictor


def main(
    train_path: str, test_path: str, target: str, task: str, preset: str, time_limit: str
) -> None:
    train, test = pd.read_parquet(train_path), pd.read_parquet(test_path)
    if task == "regression":
        problem_type, metric = task, "root_mean_squared_error"
    else:
        problem_type = "binary" if train[target].nunique() == 2 else "multiclass"
        metric = "log_loss"
    with tempfile.TemporaryDirectory() as directory:
        predictor = TabularPredictor(target, problem_type, metric, path=directory, verbosity=0)
        fit_start = time.perf_counter()
        presets = None if preset == "default" else preset
        predictor.fit(train, presets=presets, time_limit=float(time_limit), num_cpus=2)
        fit_end = time.perf_counter()
        loss = -predictor.evaluate(test, auxiliary_metrics=False)[metric]
        throughput = len(test) / (time.perf_counter() - fit_end)
    print(json.dumps({"loss": loss, "seconds": fit_end - fit_start, "rows_per_second": throughput}))


if __name__ == "__main__":
    main(*sys.argv[1:])
