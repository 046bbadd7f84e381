import datetime as dt
import uuid
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskstack.errors import DataError
from daskstack.execution.file_input import convert_to_frame
from daskstack.io import open_dataset

CORPUS = Path(__file__).parents[3] / "shared/data/parquet-testing"
TEXT = pa.dictionary(pa.int32(), pa.string())
NOON = dt.datetime(2024, 1, 31, 12)
FAR = dt.datetime(9999, 12, 31)


def test_files_of_four_writers_form_one_table(tmp_path, write_file, read_dataset):
    polars = pytest.importorskip("polars")
    rows = {"n": [1, None], "s": ["a", None], "t": [NOON, None], "b": [True, None]}
    arrow = pa.table(rows)
    write_file("1.parquet", rows)
    pd.DataFrame(rows, index=[5, 3]).to_parquet(tmp_path / "2.parquet")
    polars.DataFrame(rows).write_parquet(tmp_path / "3.parquet")
    duckdb.connect().from_arrow(arrow).write_parquet(str(tmp_path / "4.parquet"))
    table = read_dataset(tmp_path, min_partitions=4)
    assert table.to_pydict() == {name: values * 4 for name, values in rows.items()}
    columns = open_dataset(tmp_path).file_columns.values()
    assert table.schema == pa.schema({column.name: column.type for column in columns})
    assert table["s"].type == TEXT
    assert not any(column.categorical for column in columns)


def test_a_key_repeated_inside_the_files_keeps_its_type(tmp_path, read_dataset):
    polars = pytest.importorskip("polars")
    polars.DataFrame({"k": ["1", "2"], "x": [1, 2]}).write_parquet(tmp_path, partition_by="k")
    assert read_dataset(tmp_path, filters=["k = 2"]).to_pydict() == {"k": ["2"], "x": [2]}


@pytest.mark.parametrize(
    ("first", "second", "type_"),
    [
        (pa.array([1], pa.int8()), pa.array([2**40]), pa.int64()),
        (pa.array([-1], pa.int8()), pa.array([255], pa.uint8()), pa.int16()),
        (pa.array([2**24 + 1], pa.int32()), pa.array([0.5], pa.float32()), pa.float64()),
        (pa.array([1]), pa.array([Decimal("0.5")]), pa.float64()),
        (pa.array([Decimal("0.5")]), pa.array([0.1]), pa.float64()),
        (pa.nulls(1), pa.array(["a"]), TEXT),
        (pa.nulls(1, pa.float64()), pa.array(["a"]), TEXT),
        (pa.nulls(1, pa.string()), pa.array([1]), pa.int64()),
        (pa.array(["a"], pa.large_string()), pa.array(["b"]).dictionary_encode(), TEXT),
        (pa.array(["a"], pa.string_view()), pa.array(["b"]), TEXT),
        (
            pa.array([NOON], pa.timestamp("ns")),
            pa.array([FAR], pa.timestamp("ms")),
            pa.timestamp("us"),
        ),
        (
            pa.array([0], pa.timestamp("ms", "Asia/Tokyo")),
            pa.array([0], pa.timestamp("us", "UTC")),
            pa.timestamp("us", "UTC"),
        ),
    ],
)
@pytest.mark.parametrize("min_partitions", [1, 2])
def test_types_that_differ_are_unified(
    tmp_path, write_file, read_dataset, first, second, type_, min_partitions
):
    write_file("1.parquet", {"x": first})
    write_file("2.parquet", {"x": second})
    values = read_dataset(tmp_path, min_partitions=min_partitions)["x"]
    assert values.type == type_
    assert values.to_pylist() == first.to_pylist() + second.to_pylist()


def test_invalid_columns_matter_only_when_read(tmp_path, write_file, read_dataset):
    write_file("1.parquet", {"ok": [1], "conflict": [1], "partial": [1], "nested": [[1]]})
    write_file("2.parquet", {"ok": [2], "conflict": ["a"], "nested": [[2]]})
    dataset = open_dataset(tmp_path)
    columns = dataset.file_columns.values()
    assert {c.name for c in columns if c.error and not c.is_unsupported} == {"conflict", "partial"}
    unsupported_types = {c.name: str(c.storage_type) for c in columns if c.is_unsupported}
    assert unsupported_types == {"nested": "list<element: int64>"}
    assert read_dataset(tmp_path, columns=["ok", "unknown"]).to_pydict() == {"ok": [1, 2]}
    assert open_dataset(tmp_path, columns=["ok"]).columns == dataset.columns
    assert read_dataset(tmp_path, ["nested"], verbatim=["nested"])["nested"].to_pylist() == [
        [1],
        [2],
    ]
    for name, message in {
        "conflict": r"'conflict' contains int64 in .*1\.parquet, but string in .*2\.parquet",
        "partial": r"'partial' is missing from .*2\.parquet",
        "nested": r"'nested' contains list.*--drop",
        "okay": "Did you mean 'ok'",
    }.items():
        with pytest.raises(DataError, match=message):
            dataset.partitions[0].read([name])


def test_decimals_and_exact_columns(write_file, read_dataset):
    stored = {
        "price": pa.array([Decimal("0.30")], pa.decimal128(10, 2)),
        "id": pa.array([2**62 + 1], pa.decimal128(38)),
        "huge": pa.array([10**30], pa.decimal128(38)),
        "half": pa.array(np.float16([1.5])),
        "name": pa.array(["a"]),
        "uuid": pa.array([uuid.UUID(int=1).bytes], pa.uuid()),
    }
    path = write_file("a.parquet", stored)
    expected = {"price": 0.3, "id": 2**62 + 1, "huge": 1e30, "half": 1.5, "name": "a"}
    assert read_dataset(path).to_pylist() == [expected]
    assert read_dataset(path, verbatim=list(stored)).equals(pa.table(stored))


def test_int96_does_not_wrap_and_mixes_with_utc(tmp_path, write_file, read_dataset):
    path = write_file(
        "1.parquet", {"t": [FAR]}, use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read_dataset(path)["t"].to_pylist() == [FAR]
    write_file("2.parquet", {"t": [NOON.replace(tzinfo=dt.UTC)]})
    assert read_dataset(tmp_path)["t"].to_pylist() == [
        t.replace(tzinfo=dt.UTC) for t in (FAR, NOON)
    ]


@pytest.mark.parametrize("partition_bytes", [8, 1 << 20])
def test_categoricals_keep_their_order(tmp_path, read_dataset, partition_bytes):
    size = pd.Categorical(["L", "S", None] * 4, ["S", "M", "L"], ordered=True)
    frame = pd.DataFrame({"size": size, "store": pd.Categorical([3, 1, 2] * 4), "note": "x"})
    for name in "ab":
        frame.to_parquet(tmp_path / f"{name}.parquet", row_group_size=6)
    columns = open_dataset(tmp_path).file_columns.values()
    assert {column.name for column in columns if column.categorical} == {"size", "store"}
    actual = read_dataset(tmp_path, partition_bytes=partition_bytes).to_pandas()
    assert actual["size"].dtype.ordered
    assert list(actual["size"].cat.categories) == ["S", "M", "L"]
    assert actual["store"].dtype == "category"
    assert actual["store"].tolist() == [3, 1, 2] * 8


def test_only_a_named_index_is_a_column(tmp_path):
    index = pd.MultiIndex.from_tuples([(1, 2)], names=["id", None])
    pd.DataFrame({"x": [1]}, index).to_parquet(tmp_path / "a.parquet")
    assert open_dataset(tmp_path).columns == ("x", "id")


def test_any_name_works_but_not_twice(write_file, read_dataset):
    rows = {"a.b": ["x"], "a": [{"b": 1}], " é 名": [2], "": [3]}
    assert read_dataset(write_file("a.parquet", rows), verbatim=["a"]).to_pydict() == rows
    path = write_file("b.parquet", pa.table([[1], [2], [3]], names=["x", "x", "y"]))
    assert read_dataset(path, ["y"]).to_pydict() == {"y": [3]}
    with pytest.raises(DataError, match="'x' occurs twice"):
        read_dataset(path)


def test_a_table_without_rows_keeps_its_columns(write_file, read_dataset):
    path = write_file("a.parquet", {"x": pa.array([], pa.int64())})
    assert open_dataset(path).row_count == 0
    assert read_dataset(path).to_pydict() == {"x": []}


def test_text_that_is_not_utf8_is_refused(write_file, read_dataset):
    with pytest.raises(DataError, match=r"Column 'x'.*not UTF-8"):
        read_dataset(write_file("a.parquet", {"x": pa.array([b"\xff"]).view(pa.string())}))


def test_a_truncated_file_is_refused(tmp_path, write_file):
    complete = write_file("1.parquet", {"x": [1]})
    write_file("2.parquet", complete.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"2\.parquet cannot be read.*write it again"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("path", sorted(CORPUS.glob("*.parquet")), ids=lambda path: path.name)
def test_files_of_other_writers(path, read_dataset):
    if path.name == "int96_from_spark.parquet":
        with pytest.raises(DataError, match=r"Column 'a'.*INT96"):
            read_dataset(path)
        return
    expected = pq.read_table(path, coerce_int96_timestamp_unit="us")
    dataset = open_dataset(path)
    actual = read_dataset(
        path, verbatim=[c.name for c in dataset.file_columns.values() if c.is_unsupported]
    )
    assert actual.column_names == expected.column_names
    for name in dataset.columns:
        values = expected[name]
        if pa.types.is_decimal(values.type) or pa.types.is_floating(values.type):
            floats = np.array(values.to_pylist(), float)
            np.testing.assert_array_equal(np.array(actual[name].to_pylist(), float), floats)
        else:
            assert actual[name].cast(values.type).equals(values)


def test_exact_timestamps_keep_nanoseconds_among_coarser_files(tmp_path, write_file, read_dataset):
    write_file("1.parquet", {"t": pa.array([1_001], pa.timestamp("ns"))})
    write_file("2.parquet", {"t": pa.array([2], pa.timestamp("ms"))})
    assert read_dataset(tmp_path, verbatim=["t"])["t"].cast(pa.int64()).to_pylist() == [
        1_001,
        2_000_000,
    ]
    write_file("3.parquet", {"t": pa.array([FAR], pa.timestamp("ms"))})
    with pytest.raises(DataError, match=r"'t' of .*1\.parquet cannot be cast"):
        read_dataset(tmp_path, verbatim=["t"])
    write_file("1.parquet", {"t": pa.array([NOON], pa.timestamp("ns"))})
    assert read_dataset(tmp_path, verbatim=["t"])["t"].to_pylist()[::2] == [NOON, FAR]


def test_exact_columns_are_never_rounded(tmp_path, write_file, read_dataset):
    write_file("mixed/1.parquet", {"key": [2**60 + 1]})
    write_file("mixed/2.parquet", {"key": [0.5]})
    with pytest.raises(DataError, match=r"'key' of .*1\.parquet cannot be cast"):
        read_dataset(tmp_path / "mixed", verbatim=["key"])
    int96 = {"use_deprecated_int96_timestamps": True}
    path = write_file("a.parquet", {"t": [FAR, None]}, **int96)
    assert read_dataset(path, verbatim=["t"])["t"].to_pylist() == [FAR, None]
    path = write_file("b.parquet", {"t": pa.array([1_001], pa.timestamp("ns"))}, **int96)
    with pytest.raises(DataError, match=r"'t' .*INT96 timestamps with nanoseconds"):
        read_dataset(path, verbatim=["t"])


@pytest.mark.parametrize(
    ("type_", "key"),
    [(pa.int64(), -(2**53) - 1), (pa.uint64(), 2**64 - 1), (pa.decimal128(38), 2**60 + 1)],
)
def test_large_integers_with_nulls_stay_exact(write_file, read_dataset, type_, key):
    table = read_dataset(
        write_file("a.parquet", {"key": pa.array([key, None], type_), "small": [1, None]})
    )
    frame = convert_to_frame(table)
    assert frame["key"].tolist() == [key, pd.NA]
    assert frame["small"].dtype == np.float64


def test_pandas_extension_types_are_restored(tmp_path, write_file, read_dataset):
    frame = pd.DataFrame(
        {
            "month": pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M"),
            "range": pd.interval_range(0.0, 3.0),
        }
    )
    frame.to_parquet(tmp_path / "1.parquet", row_group_size=1)
    pd.testing.assert_frame_equal(convert_to_frame(read_dataset(tmp_path)), frame)
    assert read_dataset(tmp_path, filters=["month > 2024-01"]).num_rows == 1
    assert read_dataset(tmp_path, types={"month": "number"})["month"].to_pylist() == [
        648,
        None,
        650,
    ]
    write_file("2.parquet", {"month": pa.nulls(1)})
    assert convert_to_frame(read_dataset(tmp_path, ["month"]))["month"].dtype == "period[M]"
    frame.assign(month=frame["month"].dt.asfreq("D")).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(DataError, match=r"'month' contains .*period.*2\.parquet"):
        read_dataset(tmp_path)
