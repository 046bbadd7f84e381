"""Fuzzing the number and date parsers, with Python's own parsers as the oracle."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

from daskstack.data.type_inference import TextProfile
from daskstack.data.value_formats import VALUE_FORMATS
from daskstack.errors import DataError

SEEDS = [
    "1234.5",
    "1.234,5",
    "-1e5",
    "2024-01-31",
    "31.01.2024 1:05 pm",
    "2024-01-31T12:00:00+01:00",
    "Jan 31, 2024",
    "true",
    "2024-01",
]
ALPHABET = [*"0123456789.,-+/: TZe'", "\u00a0", "\u2212", "\u0663", "\n", "am", "Feb"]


def mutate_text(rng, text):
    for _ in range(rng.integers(3)):
        start = rng.integers(len(text) + 1)
        text = text[:start] + rng.choice(ALPHABET) + text[start + rng.integers(2) :]
    return text.strip()


@pytest.mark.parametrize("seed", range(5))
def test_any_text_is_parsed_or_refused(seed):
    rng, parsed_count = np.random.default_rng(seed), 0
    for _ in range(150):
        original = rng.choice(SEEDS)
        cells = pa.array([mutate_text(rng, original) for _ in range(rng.integers(1, 4))])
        profile = TextProfile.from_cells(cells, None)
        try:
            value_format = profile.resolve_format("x", allow_text=True)
        except DataError as error:
            assert "'x'" in str(error)
            continue
        assert len(value_format.parse_text(cells)) == len(cells)
        parsed_count += value_format.kind != "text"
    assert parsed_count > 20


@pytest.mark.parametrize(
    "pattern",
    ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S"],
)
@pytest.mark.parametrize("row_count", [40, 2_000])  # for Python's regex engine, and for Arrow's
def test_formatted_dates_round_trip_in_any_partitioning(pattern, row_count):
    seconds = np.random.default_rng(0).integers(-(10**9), 4 * 10**9, row_count).tolist()
    expected = [dt.datetime(1970, 1, 1) + dt.timedelta(seconds=second) for second in seconds]
    cells = pa.array([time.strftime(pattern) for time in expected])
    profile = TextProfile.from_cells(cells[:1], None) + TextProfile.from_cells(cells[1:], None)
    assert profile.resolve_format("x", allow_text=True).parse_text(cells).to_pylist() == expected


@pytest.mark.parametrize(
    "text", ["1" * 10**6 + "x", "1," * 10**6, "$ " * 10**6 + "x", "1" * 4_000 + "x"], ids=len
)
def test_very_long_cell_is_text_or_refused(text):
    profile = TextProfile.from_cells(pa.array([text, "a", "b"]), None)
    assert profile.resolve_format("x", allow_text=True) is VALUE_FORMATS["text"]
