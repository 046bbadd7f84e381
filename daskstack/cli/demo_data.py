"""Synthetic delivery data with categorical features, missing values, and couriers as groups."""

from pathlib import Path

import numpy as np
import pandas as pd

from daskstack.errors import StorageError

TARGET, GROUP, KEY = "minutes", "courier", "delivery"
# A subset of the built-in models keeps the demo short.
MODELS = ("lightgbm", "shallow", "linear", "network")
OUTPUTS = ("train", "new", "model", "scores", "report.html")


def prepare_directory(directory: Path) -> None:
    """Create ``directory``, unless the demo would overwrite files that it did not write."""
    marker = directory / ".daskstack-demo"
    existing = [name for name in OUTPUTS if (directory / name).exists()]
    if existing and not marker.exists():
        raise StorageError(f"{directory} already contains {existing[0]!r}. Choose another --out.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        raise StorageError(f"Cannot write to {directory}: {error}. Change --out.") from error


def write_deliveries(directory: Path, row_count: int, file_count: int, seed: int) -> None:
    """Each seed generates different couriers, so another seed gives an independent test set."""
    rng = np.random.default_rng(seed)
    courier_count = row_count // 25
    courier = rng.integers(courier_count, size=row_count)
    vehicle = rng.integers(3, size=courier_count)[courier]
    district = rng.integers(24, size=row_count)
    hour = rng.uniform(7, 22, row_count)
    kilometers = rng.gamma(3, 1.4, row_count)
    rain = rng.exponential(1.5, row_count) * (rng.random(row_count) < 0.3)
    kilograms = rng.lognormal(0.5, 0.7, row_count)
    floor = rng.integers(12, size=row_count)
    lift = rng.random(row_count) < 0.6
    rush = np.exp(-((hour - 8.5) ** 2) / 2) + np.exp(-((hour - 17.5) ** 2) / 3)
    minutes_per_km = np.take([3.4, 2.3, 1.9], vehicle) + rush * np.take([0.2, 0.8, 2.2], vehicle)
    minutes = (
        6
        + kilometers * (minutes_per_km + 0.15 * rain * (vehicle < 2))
        + 2.5 * np.sin(district * 1.7)
        + 0.4 * floor * ~lift * np.sqrt(kilograms)
        + rng.normal(0, 1, courier_count)[courier]
        + rng.normal(0, 1.5, row_count)
    )
    columns = {
        KEY: seed * 10**6 + np.arange(row_count),
        GROUP: [f"c{seed}-{number}" for number in courier],
        "vehicle": np.array(["bicycle", "scooter", "van"])[vehicle],
        "district": [f"district {number}" for number in district],
        "hour": hour,
        "kilometres": kilometers,
        "rain_mm": np.where(rng.random(row_count) < 0.05, np.nan, rain),
        "kilograms": kilograms,
        "floor": floor,
        "lift": lift,
        TARGET: minutes,
    }
    table = pd.DataFrame(columns)
    directory.mkdir(parents=True, exist_ok=True)
    for index, positions in enumerate(np.array_split(np.arange(row_count), file_count)):
        table.iloc[positions].to_parquet(directory / f"part-{index}.parquet", index=False)
