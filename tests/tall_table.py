"""The generated regression table of the memory tests and the benchmarks."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

TARGET = "y"


def make_tall_table(row_count: int, seed: int, feature_count: int = 30) -> pd.DataFrame:
    """Generate Friedman #1, plus half the sum of features 5 to 24, plus unit Gaussian noise."""
    rng = np.random.default_rng(seed)
    X = rng.random((feature_count, row_count)).T
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2
    y += 10 * X[:, 3] + 5 * X[:, 4] + X[:, 5:25].sum(axis=1) / 2 + rng.normal(size=row_count)
    return pd.DataFrame(X, copy=False).add_prefix("x").assign(**{TARGET: y})


def write_tall_files(root: str | Path, row_count: int, feature_count: int, file_count: int) -> str:
    """Write the table as Parquet under ``root``, unless it exists. Return its directory."""
    directory = Path(root, f"tall-{row_count}x{feature_count}-in-{file_count}")
    if not (directory / "_SUCCESS").exists():
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(file_count):
            table = make_tall_table(row_count // file_count, index, feature_count)
            path = directory / f"part-{index:04}.parquet"
            table.to_parquet(path, index=False, use_dictionary=False)
        (directory / "_SUCCESS").touch()
    return str(directory)
