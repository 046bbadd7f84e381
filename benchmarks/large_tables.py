"""The large benchmark tables: three seeded generators, and a public table of US flights.

The target column is `y`. A generator's `seed` changes its rows but not the function behind them.
"""

from pathlib import Path

import numpy as np
import pandas as pd

TARGET = "y"
ROWS_PER_FILE = 250_000
TEST_ROWS = 500_000
CARDINALITIES = (4, 7, 12, 24, 60, 150, 400, 2_000, 10_000, 50_000, 200_000, 500_000)


def sample_skewed_codes(rng, cardinality, row_count):
    return (cardinality ** rng.random(row_count) - 1).astype(np.int64)


def format_codes(prefix, codes):
    unique_codes, inverse = np.unique(codes, return_inverse=True)
    labels = np.array([f"{prefix}{code * 2654435761 % 2**32:08x}" for code in unique_codes])
    return pd.array(labels[inverse], dtype="str")


def make_clicks(structure, rng, row_count):
    """3% positives, from sparse counts and skewed categories with pair effects."""
    codes = [sample_skewed_codes(rng, size, row_count) for size in CARDINALITIES]
    logit = np.zeros(row_count)
    for size, column in zip(CARDINALITIES, codes, strict=True):
        logit += structure.normal(0, 0.2 if size < 1_000 else 0.4, size)[column]
    for left, right in ((1, 4), (2, 5), (3, 6), (5, 7), (0, 8)):
        left_factors = structure.normal(0, 0.45, (CARDINALITIES[left], 3))
        right_factors = structure.normal(0, 0.45, (CARDINALITIES[right], 3))
        logit += (left_factors[codes[left]] * right_factors[codes[right]]).sum(axis=1)
    latent = rng.normal(size=(row_count, 10))
    logit += np.tanh(latent @ structure.normal(0, 0.45, (10, 6))) @ structure.normal(0, 0.35, 6)
    counts = np.floor(np.exp(1.5 * latent + 1))
    counts[:, :4][rng.random((row_count, 4)) < 0.3] = np.nan
    frame = pd.DataFrame(counts, columns=[f"count_{index}" for index in range(10)])
    for index, column in enumerate(codes):
        frame[f"category_{index}"] = format_codes("c", column)
    probability = 1 / (1 + np.exp(4.3 - logit))
    return frame.assign(y=(rng.random(row_count) < probability).astype("int8")), probability


def make_trips(structure, rng, row_count):
    """A skewed duration, from coordinates, the time of day and a driver."""
    centers = structure.normal(0, 6, (40, 2))
    start, end = (
        centers[rng.integers(0, 40, row_count)] + rng.normal(0, 1.5, (row_count, 2)) for _ in "ab"
    )
    seconds = rng.integers(0, 365 * 86_400, row_count)
    hour, day = seconds / 3_600 % 24, seconds // 86_400
    rush = np.exp(-((hour - 8.3) ** 2) / 2) + np.exp(-((hour - 17.5) ** 2) / 3)
    rush *= np.where(day % 7 > 4, 0.2, 1)
    frequencies, phases = structure.normal(0, 0.5, (2, 24)), structure.uniform(0, 6.3, 24)
    congestion = sum(np.cos(point @ frequencies + phases).sum(axis=1) for point in (start, end)) / 5
    driver = sample_skewed_codes(rng, 30_000, row_count)
    log_slowness = 0.2 * congestion * (0.5 + rush) + 0.4 * rush
    log_slowness += structure.normal(0, 0.12, 30_000)[driver] + structure.normal(0, 0.08, 365)[day]
    minutes = 3 + 1.4 * np.abs(start - end).sum(axis=1) * np.exp(log_slowness)
    frame = pd.DataFrame(np.hstack([start, end]), columns=["start_x", "start_y", "end_x", "end_y"])
    frame["started_at"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, unit="s")
    frame["driver"] = format_codes("d", driver)
    frame["passengers"] = rng.integers(1, 6, row_count)
    frame["payment"] = format_codes("p", rng.integers(0, 4, row_count))
    return frame.assign(y=minutes * rng.lognormal(0, 0.15, row_count)), minutes * np.exp(
        0.15**2 / 2
    )


def make_sensors(structure, rng, row_count):
    """Two classes, from 28 dense features through a random network."""
    features = rng.normal(size=(row_count, 28)).astype("float32")
    first = structure.normal(size=(28, 48)) * (structure.random((28, 48)) < 0.1)
    hidden = np.tanh(features @ first + structure.normal(0, 0.7, 48))
    hidden = np.abs(
        hidden @ (structure.normal(0, 0.6, (48, 24)) * (structure.random((48, 24)) < 0.15))
    )
    logit = hidden @ np.resize([0.7, -0.7], 24)
    frame = pd.DataFrame(features, columns=[f"sensor_{index}" for index in range(28)])
    probability = 1 / (1 + np.exp(-logit))
    return frame.assign(y=(rng.random(row_count) < probability).astype("int8")), probability


# Each returns the frame and the true conditional mean of `y`, whose loss is the lower bound.
GENERATORS = {"clicks": make_clicks, "trips": make_trips, "sensors": make_sensors}


def write_synthetic_table(root, name, row_count, seed=0):
    """Write the table as Parquet under `root`, unless it exists. Return its directory."""

    def generate_files():
        for index, first_row in enumerate(range(0, row_count, ROWS_PER_FILE)):
            structure, rng = np.random.default_rng(0), np.random.default_rng([1, seed, index])
            yield GENERATORS[name](structure, rng, min(ROWS_PER_FILE, row_count - first_row))[0]

    return _write_once(Path(root, f"{name}-{row_count}-seed-{seed}"), generate_files())


def write_flights_table(root, source, is_test):
    """Every fifth row of `source` is a test row."""

    def generate_files():
        frame = pd.read_parquet(source).rename(columns={"delay": TARGET})
        frame = frame[(np.arange(len(frame)) % 5 == 0) == is_test]
        yield from (frame[row : row + ROWS_PER_FILE] for row in range(0, len(frame), ROWS_PER_FILE))

    return _write_once(Path(root, f"us_flights-{'test' if is_test else 'train'}"), generate_files())


def _write_once(directory, frames):
    if not (directory / "_SUCCESS").exists():
        directory.mkdir(parents=True, exist_ok=True)
        for index, frame in enumerate(frames):
            frame.to_parquet(directory / f"part-{index:05}.parquet", index=False)
        (directory / "_SUCCESS").touch()
    return str(directory)
