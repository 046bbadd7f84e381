"""Several targets against separate fits, and the coverage of quantiles, on real tables.

Usage: python -m benchmarks.outputs DATA_DIRECTORY [targets] [quantiles] [--model NAME ...]
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.comparison import HEADER, Comparison
from benchmarks.tables import TABLES
from benchmarks.workloads import open_client, time_call, write_partitions
from daskstack import Files, StackingRegressor, TimeFolds

POLLUTANTS = ["PM2.5", "PM10", "SO2", "NO2", "CO", "O3"]
LEVELS = [0.1, 0.5, 0.9]


def compare_targets(data: Path, models: list[str] | None, station_count: int) -> None:
    """Train on the first 80% of the hours, evaluate on the rest, and score the whole table."""
    table = pd.read_parquet(data / "beijing_air.parquet")
    table = table[table["station"].isin(sorted(table["station"].unique())[:station_count])]
    is_train = table["time"] < table["time"].quantile(0.8)
    with tempfile.TemporaryDirectory() as name, open_client():
        directory = Path(name)
        train = write_partitions(table[is_train], directory / "train", 4)
        batch = write_partitions(table, directory / "batch", 4)

        def measure_stack(targets: list[str], label: str) -> tuple[pd.DataFrame, float, float]:
            stack = StackingRegressor(models, cv=TimeFolds("time"))
            files = Files(train, drop=[other for other in POLLUTANTS if other not in targets])
            fit_seconds = time_call(stack.fit, files, targets)
            score_seconds = time_call(stack.predict_to_parquet, batch, directory / label)
            errors = stack.predict(table[~is_train]).reshape(-1, len(targets))
            errors = table.loc[~is_train, targets] - errors
            losses = {
                "out of fold": [each.verdict_.stack_loss for each in stack.outputs_.values()],
                "test": np.sqrt((errors**2).mean()),
            }
            print(f"{label}: fit {fit_seconds:.1f} s, score {score_seconds:.2f} s", flush=True)
            return pd.DataFrame(losses, targets), fit_seconds, score_seconds

        # Load the libraries and the tree kernel, so that neither side pays for them.
        warm_up = StackingRegressor(["lightgbm"], cv=2).fit(table[:5_000].dropna(), "O3")
        warm_up.predict_to_parquet(batch, directory / "warm_up")
        losses, *seconds = measure_stack(POLLUTANTS, "together")
        tables, *separate_seconds = zip(*(measure_stack([n], n) for n in POLLUTANTS), strict=True)
    print(HEADER)
    for step, together, separate, target in zip(
        ("fit", "score"), seconds, separate_seconds, (1.25, 2.0), strict=True
    ):
        print(Comparison(f"{step} six targets", together, sum(separate), target))
    print("\nRMSE of one fit over that of separate fits:")
    print((losses / pd.concat(tables)).round(4).T.to_string())


def measure_coverage(data: Path, models: list[str] | None) -> None:
    table = TABLES["flights"]
    train, test = table.load_split(data)
    stack = StackingRegressor(models, loss="quantile", quantile=LEVELS).fit(train, table.target)
    predictions = stack.predict(test)
    coverage = (test[[table.target]].to_numpy() <= predictions).mean(axis=0)
    for level, fraction in zip(LEVELS, coverage, strict=True):
        print(f"quantile {level}: {fraction:.2%} of {len(test):,} held-out rows are at or below it")
    print(f"rows with crossing quantiles: {(np.diff(predictions) < 0).any(axis=1).sum()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the Parquet tables")
    parser.add_argument("parts", nargs="*", default=["targets", "quantiles"])
    parser.add_argument("--model", action="append", help="default: the built-in library")
    parser.add_argument("--stations", type=int, default=12, help="how many of the 12 to use")
    arguments = parser.parse_args()
    if "targets" in arguments.parts:
        compare_targets(arguments.data, arguments.model, arguments.stations)
    if "quantiles" in arguments.parts:
        measure_coverage(arguments.data, arguments.model)


if __name__ == "__main__":
    main()
