"""The default multiclass combiner, against itself without calibration and logistic regression."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sklearn.ensemble
from lightgbm import LGBMClassifier
from sklearn.datasets import make_friedman1
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import daskstack


def to_quartiles(values: Any) -> np.ndarray:
    return pd.qcut(np.asarray(values), 4, labels=False)


def iter_tables(directory: Path, row_count: int) -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    X, y = make_friedman1(row_count, noise=3.0, random_state=0)
    yield "Friedman 1, quartiles", pd.DataFrame(X).add_prefix("x"), to_quartiles(y)
    for name, target, is_numeric in [
        ("california_housing", "median_house_value", True),
        ("bike_sharing", "weather", False),
        ("diamonds", "cut", False),
        ("adult", "relationship", False),
        ("covertype", "Target", False),
    ]:
        table = pd.read_parquet(directory / f"{name}.parquet").dropna(subset=target)
        table = table.sample(min(row_count, len(table)), random_state=0)
        y = to_quartiles(table.pop(target)) if is_numeric else table.pop(target).to_numpy()
        table = table.astype(dict.fromkeys(table.select_dtypes(["str", "object"]), "category"))
        label = f"`{name}`, {'quartiles' if is_numeric else target}"
        yield label, table.select_dtypes(exclude="datetime"), y


def measure_losses(X: pd.DataFrame, y: np.ndarray, use_library: bool) -> dict[str, float]:
    """Return the log loss on every fifth row."""
    is_test = np.arange(len(y)) % 5 == 0
    train, X_test = (X[~is_test], y[~is_test]), X[is_test]
    models = [
        (
            f"lightgbm_{leaves}",
            LGBMClassifier(n_estimators=rounds, num_leaves=leaves, n_jobs=1, verbose=-1),
        )
        for rounds, leaves in [(20, 15), (30, 7)]
    ]
    stack = daskstack.StackingClassifier(None if use_library else models, n_jobs=1).fit(*train)
    probabilities = {"stack": stack.predict_proba(X_test)}
    combiner = replace(stack._stack.combiner, calibration=None)
    stack._stack = replace(stack._stack, combiner=combiner)
    probabilities["uncalibrated"] = stack.predict_proba(X_test)
    if not use_library:
        reference = sklearn.ensemble.StackingClassifier(models, LogisticRegression(max_iter=1_000))
        probabilities["logistic"] = reference.fit(*train).predict_proba(X_test)
    return {k: log_loss(y[is_test], p, labels=stack.classes_) for k, p in probabilities.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of Parquet tables")
    parser.add_argument("--rows", type=int, default=20_000, help="the most rows of each table")
    parser.add_argument("--library", action="store_true", help="use the default stack's models")
    options = parser.parse_args()
    print("| table | classes | log loss | / uncalibrated | / logistic |\n|---|--:|--:|--:|--:|")
    for label, X, y in iter_tables(options.data, options.rows):
        losses = measure_losses(X, y, options.library)
        loss = losses.pop("stack")
        ratios = " | ".join(f"{loss / other:.3f}" for other in losses.values())
        print(f"| {label} | {len(np.unique(y))} | {loss:.4f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
