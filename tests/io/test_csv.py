import datetime as dt
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from daskstack.errors import DataError, SettingError
from daskstack.io import open_dataset

CLEAN = "code,price,day,ok\n007,1234.5,2024-01-31,true\n12,,2024-02-01,\n"
VALUES = {
    "code": ["007", "12"],
    "price": [1234.5, None],
    "day": [dt.date(2024, 1, 31), dt.date(2024, 2, 1)],
    "ok": [True, None],
}
VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", ", "),
    "spaces before quotes": CLEAN.replace(",", ", ").replace("1234.5", '"1,234.5"'),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "title": "Prices\n\n" + CLEAN,
    "padded title": "Prices,,,\n,,,\n" + CLEAN,
    "blank lines": CLEAN.replace("\n", "\n\n  \n"),
    "trailing empty rows": CLEAN + ",,,\n\n" * 9,
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in records": CLEAN.replace("\n", ",\n").replace("ok,", "ok"),
    "trailing delimiter in header": CLEAN.replace("ok", "ok,"),
    "german": "sep=;\ncode;price;day;ok\n007;1.234,5;31.01.2024;TRUE\n12;NA;01.02.2024;\n",
    "american": 'code,price,day,ok\n007,"1,234.5",1/31/2024,True\n12,N/A,2/1/2024,null\n',
}
SEPTEMBER_5 = dt.date(2024, 9, 5)


def make_datetime(*time):
    return dt.datetime(2024, 1, 31, *time)


@pytest.fixture
def write_csv(tmp_path):
    def write_file(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


def read_table(path, columns=None, verbatim=(), **options):
    partitions = open_dataset(path, **options).partitions
    tables = [partition.read(columns, verbatim=verbatim) for partition in partitions]
    assert [table.num_rows for table in tables] == [p.row_count for p in partitions]
    return pa.concat_tables(tables)


def format_column(cells, delimiter=","):
    return f"row{delimiter}x\n" + "".join(f'{i}{delimiter}"{c}"\n' for i, c in enumerate(cells))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("partition_bytes", [16, 1 << 20])
def test_variants_give_the_clean_values(write_csv, variant, partition_bytes):
    path = write_csv(VARIANTS[variant], "a.txt")
    assert read_table(path, partition_bytes=partition_bytes).to_pydict() == VALUES


def test_files_with_different_dialects_and_column_orders_form_one_table(tmp_path, write_csv):
    write_csv("x,y\n1,1\n", "1.csv")
    write_csv("y;x\n02;2.5\n", "2.csv")
    write_csv("x,y\n", "3.csv")
    assert read_table(tmp_path, min_partitions=2).to_pydict() == {"x": [1.0, 2.5], "y": ["1", "02"]}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9007199254740993", "NA"], [9007199254740993, None]),
        (["12345678901234567890123", "1"], ["12345678901234567890123", "1"]),
        (["1.234", "+1e3", "-inf"], [1.234, 1000.0, float("-inf")]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "1,000,000"], [1234, 1_000_000]),
        (["1\u00a0234", "\u22125"], [1234, -5]),
        (["NA", "DE", ""], ["NA", "DE", None]),
        (["yes", "no"], ["yes", "no"]),
        (["A1", "B2", "3"], ["A1", "B2", "3"]),
        (["2024/1/31 9:30", "2024-01-31"], [make_datetime(9, 30), make_datetime()]),
        (["5 Sep 2024", "05-SEP-2024", "Sept. 5, 2024", "September 5 2024"], [SEPTEMBER_5] * 4),
        (["1/31/2024 12:05 AM", "1/31/2024 12:05 PM"], [make_datetime(0, 5), make_datetime(12, 5)]),
        (
            ["31.01.2024 1:05:07pm", "31.01.2024 09:05 am"],
            [make_datetime(13, 5, 7), make_datetime(9, 5)],
        ),
        (["Jan 31, 2024, 11:59 PM", "31 January 2024 23:59"], [make_datetime(23, 59)] * 2),
        (["2024-01-05T09:00:00+01:00"], [dt.datetime(2024, 1, 5, 8, tzinfo=dt.UTC)]),
        (["2024-01", "2024-12"], [dt.date(2024, 1, 1), dt.date(2024, 12, 1)]),
        (['say \\"hi\\", twice', 'a \\"b\\"'], ['say "hi", twice', 'a "b"']),
        (["C:\\data\\", 'a ""b""'], ["C:\\data\\", 'a "b"']),
    ],
)
def test_cells_are_parsed(write_csv, cells, expected):
    assert read_table(write_csv(format_column(cells)))["x"].to_pylist() == expected


@pytest.mark.parametrize(
    ("cells", "delimiter", "message"),
    [
        (["1", "2.5", "3", "oops"], ",", "line 5 of .*a.csv has 'oops'"),
        (["$5", "$6"], ",", "seems to hold numbers"),
        (["1.5", "042"], ",", "line 3 .* looks like a code"),
        (["12", "1,234"], ",", "ambiguous: line 3 .* 1234.0 or 1.234"),
        (["12", "1.234"], ";", "ambiguous: line 3"),
        (["01/01/2024", "01/02/2024"], ",", "line 3 .* 2024-02-01 or 2024-01-02"),
        (["2024-02-28", "2024-02-30"], ",", "line 3 .* '2024-02-30'"),
        (["30 Feb 2024"], ",", "line 2 .* '30 Feb 2024'"),
        (["1/31/2024 13:05 PM"], ",", "seems to hold dates"),
        (["31/01/24"], ",", "seems to hold dates"),
    ],
)
def test_ambiguous_or_invalid_cells_are_refused(write_csv, cells, delimiter, message):
    path = write_csv(format_column(cells, delimiter))
    with pytest.raises(DataError, match=message):
        read_table(path, partition_bytes=16)
    assert read_table(path, ["row"]).num_rows == len(cells)
    assert read_table(path, verbatim=["x"])["x"].to_pylist() == cells
    assert read_table(path, types={"x": "text"})["x"].to_pylist() == cells


def test_one_column_resolves_the_format_of_another(write_csv):
    path = write_csv("a;b;c;d\n1.234;0,5;01/02/2024;13/02/2024\n")
    assert read_table(path, ["a", "c"]).to_pylist() == [{"a": 1234, "c": dt.date(2024, 2, 1)}]


def test_declared_types_override_inference(write_csv):
    path = write_csv("a,b,c,d,e,f\n7,007,,1,,\n")
    types = {"a": "text", "b": "number", "c": "number", "d": "boolean", "e": "text", "f": "date"}
    table = read_table(path, types=types)
    assert table.to_pylist() == [{"a": "7", "b": 7, "c": None, "d": True, "e": None, "f": None}]
    assert table.select(["c", "f"]).schema.types == [pa.float64(), pa.timestamp("us")]
    with pytest.raises(DataError, match="'a' should hold dates, but line 2"):
        read_table(path, types={"a": "date"})
    with pytest.raises(SettingError, match="Did you mean 'number'"):
        open_dataset(path, types={"a": "numbr"})


def test_type_and_quote_detection_use_all_rows(write_csv):
    path = write_csv("x,s\n" + f"1,{'a' * 40}\n" * 30_000 + '0.5,"b,\nc"\n')
    table = read_table(path, partition_bytes=1 << 20)
    assert table.slice(30_000).to_pylist() == [{"x": 0.5, "s": "b,\nc"}]


def test_quote_inside_an_unquoted_cell_is_text(write_csv):
    path = write_csv('x,s\n1,5" nail\n' + "2,screw\n" * 20)
    assert read_table(path, partition_bytes=32)["s"].to_pylist() == ['5" nail'] + ["screw"] * 20


def test_unnamed_pandas_index_is_not_a_column(tmp_path):
    pd.DataFrame({"x": [1.5, None]}).to_csv(tmp_path / "a.csv")
    assert read_table(tmp_path).to_pydict() == {"x": [1.5, None]}


@pytest.mark.parametrize(
    "cells",
    [
        [" A1", "A1 ", "A1"],
        [" 1", "1", "1 "],
        ["2024-01-31 12:00:00.000000001", "2024-01-31 12:00:00.000000002"],
        ["9007199254740993", "0.5"],
    ],
)
def test_exact_column_keeps_distinct_values_distinct(write_csv, cells):
    assert read_table(write_csv(format_column(cells)), verbatim=["x"])["x"].to_pylist() == cells


@pytest.mark.parametrize("seed", range(40))
def test_text_written_by_pandas_is_read_back_exactly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    tokens = ["a", "é", "'", '"', ",", ";", "\t", "|", "\n", "\r\n", " ", "\\"]
    names = ["first", "second", "third"][: rng.integers(1, 4)]
    frame = pd.DataFrame(
        {
            name: ["x".join(rng.choice(tokens, rng.integers(2, 5))) for _ in range(60)]
            for name in names
        }
    )
    frame.iloc[rng.integers(0, 59, 5)] = None
    options = {"sep": rng.choice([",", ";", "\t"]), "lineterminator": rng.choice(["\n", "\r\n"])}
    frame.to_csv(tmp_path / "a.csv", index=False, **options if len(names) > 1 else {})

    table = read_table(
        tmp_path, verbatim=names, partition_bytes=int(rng.choice([64, 500, 1 << 20]))
    )

    assert table.to_pydict() == pa.table(frame).to_pydict()


def test_cells_are_parsed_on_the_workers(client, tmp_path, monkeypatch):
    from daskstack import StackingRegressor
    from daskstack.io import csv_reader

    def fail_in_client(*arguments, **options):
        raise AssertionError(f"Process {os.getpid()} parsed CSV.")

    pd.DataFrame({"x": range(50), "y": range(50)}).to_csv(tmp_path / "a.csv", index=False)
    monkeypatch.setattr(csv_reader, "read_csv", fail_in_client)
    stack = StackingRegressor(["linear"], cv=2).fit(tmp_path / "a.csv", "y")
    assert stack.predict_to_parquet(tmp_path / "a.csv", tmp_path / "scores")["rows"] == 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 of .* more cells"),
        ("a,b,c\n1,2,3\n4,5", "Line 3 of .* fewer cells"),
        ("a,b\n1,2\n3,4,5\n6,7,8\n", "Line 3 of "),
        ("```\na,b\n1,2\n3,4\n```\n", "Line 5 of .* fewer cells"),
        ("1,2.5\n3,4\n", "not column names"),
        ("a,a\n1,2\n", "'a' occurs twice"),
        ('a,b\n1,"x\n2,y\n', "Line 2 of .* quote"),
        ('a,b\n1,"x\n2,"y"\n', "Line 2 of .* quote"),
        ("a,b\n1,é\n".encode("latin-1"), "Line 2 of .* not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        ("\n\n", "only blank lines"),
    ],
)
def test_malformed_file_error_names_the_cause(write_csv, content, message):
    with pytest.raises(DataError, match=message):
        read_table(write_csv(content))


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        ('id,"city, state"', [" A1", "A1 "]),
        ("id,x", ["2024-01", "2024-02"]),
        ("id,x", ["0.12345678901234567891", "0.12345678901234567892"]),
    ],
)
def test_kept_keys_are_not_trimmed_or_rounded(header, keys, write_csv):
    path = write_csv(f"{header}\n" + "".join(f"{key},1\n" for key in keys))
    assert read_table(path, ["id"], verbatim=["id"])["id"].to_pylist() == keys


@pytest.mark.parametrize(
    ("cell", "value"),
    [('5" nail', '5" nail'), (r'"a \"", b"', r"a \", b"), (r'"a \", b"', 'a ", b')],
    ids=["literal quote", "backslash before a doubled quote", "escaped quote"],
)
@pytest.mark.parametrize("partition_bytes", range(40, 100, 12))
def test_odd_quote_does_not_split_later_multiline_values(cell, value, partition_bytes, write_csv):
    path = write_csv(f"text,x\n{cell},1\n" + '"two\nlines",2\n' * 20)
    table = read_table(path, partition_bytes=partition_bytes)
    assert table["text"].to_pylist() == [value] + ["two\nlines"] * 20
