import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

from daskstack.errors import SettingError
from daskstack.io import open_dataset
from daskstack.io.column_types import FileColumn
from daskstack.io.filters import parse_filter

DAYS = [dt.datetime(2012, 8, 31), dt.datetime(2012, 9, 1), dt.datetime(2012, 9, 2), None]
ROWS = {
    "row": [0, 1, 2, 3],
    "year": pa.array([2019, 2020, 2021, None], pa.int16()),
    "origin": ["JFK", "O'Hare, IL", "in or out", None],
    "date": pa.array(DAYS).cast(pa.date32()),
    "stamp": pa.array(DAYS, pa.timestamp("ns")),
    "tokyo": pa.array(DAYS, pa.timestamp("ms", "Asia/Tokyo")),
    "unit price": pa.array([0.1, float("nan"), 2.0, None], pa.float32()),
    "ok": [True, False, True, None],
}


@pytest.mark.parametrize(
    ("filters", "rows"),
    [
        (["year >= 2020"], [1, 2]),
        (["year>2019.5", "year < 100000", "row != 2"], [1]),
        (["year in (2019, 2021)"], [0, 2]),
        (["year NOT IN (2019)"], [1, 2]),
        (["year > 3000"], []),
        (["origin == 'JFK'"], [0]),
        (["origin = JFK"], [0]),
        (["origin <> JFK"], [1, 2]),
        (["origin in ('O''Hare, IL', \"in or out\")"], [1, 2]),
        (["date < 2012-09-01"], [0]),
        (["stamp >= '2012-09-01 00:00:01'"], [2]),
        (["tokyo = 2012-09-01 09:00"], [1]),
        (["tokyo <= 2012-09-01T00:00:00Z"], [0, 1]),
        (["unit price = 0.1"], [0]),
        (["`unit price` is not null"], [0, 2]),
        (["origin is null"], [3]),
        (["ok = true"], [0, 2]),
    ],
)
@pytest.mark.parametrize("row_group_size", [1, 4])
def test_filters_select_rows(write_file, read_dataset, filters, rows, row_group_size):
    path = write_file("a.parquet", ROWS, row_group_size=row_group_size)
    assert read_dataset(path, columns=["row"], filters=filters).to_pydict() == {"row": rows}


@pytest.mark.parametrize("condition", ["year > 2020", "tokyo = 2012-09-01 09:00", "origin = JFK"])
def test_statistics_prune_row_groups(write_file, condition):
    path = write_file("a.parquet", pa.table(ROWS)[:3], row_group_size=1)
    assert open_dataset(path, filters=[condition]).row_count == 1


def test_pruned_directories_are_never_opened(tmp_path, write_file, read_dataset):
    write_file("month=06/a.parquet", {"x": [6]})
    write_file("month=07/a.parquet", "corrupt")
    write_file("month=10/a.parquet", {"x": [10]})
    assert read_dataset(tmp_path, filters=["month > 7"]).to_pydict() == {"x": [10], "month": ["10"]}
    assert read_dataset(tmp_path, filters=["month != 7"])["x"].to_pylist() == [6, 10]
    assert read_dataset(tmp_path, filters=["month = 12"]).to_pydict() == {"x": [], "month": []}


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("yaer > 1", "Did you mean 'year'"),
        ("year", "invalid syntax"),
        ("year => 1", "invalid syntax"),
        ("year in ()", "invalid syntax"),
        ("year > 1 and row < 2", "one condition per filter"),
        ("origin = JFK or LGA", "one condition per filter"),
        ("origin = null", "is null"),
        ("year = abc", "contains int16"),
        ("date < 01/09/2012", "2024-01-31"),
        ("origin > 5", "contains text"),
    ],
)
def test_invalid_filter_error_names_the_cause(write_file, condition, message):
    with pytest.raises(SettingError, match=message):
        open_dataset(write_file("a.parquet", ROWS), filters=[condition])


def generate_filter_texts(seed, count):
    """Yield filters with random operators and literals, and random insertions of tokens."""
    rng = np.random.default_rng(seed)
    operators = ["=", "!=", "<", ">=", "in (", "not in [", "is null", "is not null"]
    literals = ["1", "-0.5", "1e999", "9" * 30, "nan", "true", "'a''b'", "''", "2012-09-01"]
    literals += ["9999-12-31 23:59", "2012-09-01T00:00+25:00", "0000-00-00", "\u0663"]
    noise = [*"'\"`()[],<>=! \n\0\\\ud800", " and ", " in ", "null"]
    for _ in range(count):
        operator = rng.choice(operators)
        operand = "" if "null" in operator else rng.choice(literals)
        if "in" in operator:
            operand += f", {rng.choice(literals)})"
        text = f"{rng.choice(list(ROWS))} {operator} {operand}"
        for index in rng.integers(len(text) + 1, size=rng.integers(3)):
            text = text[:index] + noise[rng.integers(len(noise))] + text[index:]
        yield text


def test_any_text_is_applied_or_refused(seed=0, count=3_000):
    table, applied_count = pa.table(ROWS), 0
    for text in generate_filter_texts(seed, count):
        try:
            condition = parse_filter(text)
            for name in ROWS.keys() & {condition.column}:
                column = FileColumn.from_arrow_type(name, table[name].type)
                mask = condition.bind_column(column).compute_mask(table[name])
                assert (len(mask), mask.null_count) == (len(table), 0), text
                applied_count += 1
        except SettingError as error:
            assert repr(text) in str(error)
    assert applied_count > count // 20


@pytest.mark.parametrize("unit", ["a , ", " ", "''", " in (", "a ", " not", ", "])
@pytest.mark.parametrize("prefix", ["x", "x in (", "x = "])
def test_long_invalid_filter_does_not_backtrack(prefix, unit):
    with pytest.raises(SettingError):
        parse_filter(f"{prefix}{unit * 20_000}'(=<)" + "=")
    with pytest.raises(SettingError):
        parse_filter(f"x in ({unit * 20_000}()")
