import datetime as dt
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskstack.errors import DataError
from daskstack.io import open_dataset
from tests.io.lakehouse_tables import DeltaWriter, IcebergWriter, create_catalog, deltalake

for_each_format = pytest.mark.parametrize("writer_class", [DeltaWriter, IcebergWriter])
REGIONS = ["007", "a/b %20", None]


def make_rows(start, stop):
    ids = range(start, stop)
    return pa.table(
        {
            "id": ids,
            "region": [REGIONS[i % 3] for i in ids],
            "day": [dt.date(2024, 1, 1 + i % 2) for i in ids],
            "time": [dt.datetime(2024, 1, 1, tzinfo=dt.UTC) + dt.timedelta(hours=i) for i in ids],
            "price": [i / 4 if i % 5 else np.nan for i in ids],
            "key": pa.array([Decimal(2**60 + i) for i in ids], pa.decimal128(38, 0)),
        }
    )


def create_marked_table(writer_class, directory, rows):
    """Return a table of one file with row groups of 100 rows, which accepts deletion marks."""
    if writer_class is IcebergWriter:
        return IcebergWriter(directory, rows, properties={"write.parquet.row-group-limit": "100"})
    properties = deltalake.WriterProperties(max_row_group_size=100)
    configuration = {"delta.enableDeletionVectors": "true"}
    return DeltaWriter(directory, rows, writer_properties=properties, configuration=configuration)


@for_each_format
def test_partition_values_and_filters_match_plain_parquet(writer_class, tmp_path, read_dataset):
    writer = writer_class(tmp_path, rows := make_rows(0, 60), ["region", "day"])
    pq.write_table(rows, plain_path := tmp_path / "plain.parquet")
    filters = ["id >= 0", "region = '007'", "region != '007'", "region is null", "id < 10.5"]
    filters += ["region in ('a/b %20', x)", "day > 2024-01-01", "day < '2024-01-01 12:00'"]
    filters += ["time >= 2024-01-02", "price is null", "price > 3", "id > 99", "id in (1, 2)"]
    for condition in filters:
        actual, expected = (
            read_dataset(path, filters=[condition]).sort_by("id").to_pylist()
            for path in (writer.url, plain_path)
        )
        assert str(actual) == str(expected), condition


@for_each_format
def test_pruned_partitions_are_not_opened(writer_class, tmp_path, read_dataset):
    writer = writer_class(tmp_path, make_rows(0, 10), ["day"])
    shutil.rmtree(next(Path(writer.url).rglob("day=2024-01-01")))
    assert read_dataset(writer.url, filters=["day = 2024-01-02"])["id"].to_pylist() == [
        1,
        3,
        5,
        7,
        9,
    ]
    with pytest.raises(DataError, match="does not exist"):
        open_dataset(writer.url)


@for_each_format
def test_open_dataset_keeps_its_snapshot(writer_class, tmp_path):
    writer = writer_class(tmp_path, make_rows(0, 5))
    dataset, snapshot_id = open_dataset(writer.url), writer.snapshot_id
    writer.overwrite(make_rows(5, 9))
    assert dataset.partitions[0].read()["id"].to_pylist() == list(range(5))
    assert dataset.snapshot["id"] == snapshot_id != open_dataset(writer.url).snapshot["id"]
    dataset.check_unchanged()
    writer.delete("id >= 0")
    assert open_dataset(writer.url).partitions[0].read().shape == (0, 6)


@for_each_format
def test_rows_that_are_marked_as_deleted_are_never_read(writer_class, tmp_path, read_dataset):
    rng, ids = np.random.default_rng(0), np.arange(1_000)
    rows = pa.table({"id": ids, "parity": ids // 100 % 2, "text": ids.astype(str)})
    writer = create_marked_table(writer_class, tmp_path, rows)
    fingerprints, deleted = {open_dataset(writer.url).partitions[0].fingerprint}, {*range(300, 400)}
    for _ in range(2):
        deleted |= set(rng.choice(900, 150).tolist())
        writer.mark_deleted(deleted)
        expected = [i for i in range(1_000) if i not in deleted]
        # Whole files, single row groups, and slices of row groups.
        for size in (1 << 20, 4_000, 500):
            table = read_dataset(writer.url, partition_bytes=size)
            assert table["id"].to_pylist() == list(map(int, table["text"].to_pylist())) == expected
            table = read_dataset(writer.url, partition_bytes=size, filters=["parity = 1"])
            assert table["id"].to_pylist() == [i for i in expected if i // 100 % 2]
        dataset = open_dataset(writer.url)
        assert dataset.row_count == len(expected)
        fingerprints.add(dataset.partitions[0].fingerprint)
    assert len(fingerprints) == 3


@for_each_format
def test_added_column_is_null_in_older_files(writer_class, tmp_path, read_dataset):
    writer = writer_class(tmp_path, pa.table({"id": [1]}))
    writer.append(new_rows := pa.table({"id": [2], "note": ["new"], "point": [{"x": [1]}]}))
    expected = [{"id": 1, "note": None, "point": None}, *new_rows.to_pylist()]
    assert read_dataset(writer.url, verbatim=["point"]).sort_by("id").to_pylist() == expected


def test_iceberg_columns_are_matched_by_field_id(tmp_path, read_dataset):
    rows = {"a": pa.array([1], pa.int32()), "b": ["x"], "c": [5], "point": [{"x": 1}]}
    writer = IcebergWriter(tmp_path, pa.table(rows))
    for old_name, new_name in [("a", "tmp"), ("b", "a"), ("tmp", "b"), ("point.x", "y")]:
        writer.table.update_schema().rename_column(old_name, new_name).commit()
    writer.table.update_schema().delete_column("c").commit()
    writer.append(pa.table({"b": [2**40], "c": [7]}))
    expected = [{"b": 1, "a": "x", "c": None}, {"b": 2**40, "a": None, "c": 7}]
    assert read_dataset(writer.url, ["b", "a", "c"]).sort_by("b").to_pylist() == expected
    with pytest.raises(DataError, match="nested fields of column 'point'"):
        read_dataset(writer.url, ["point"], verbatim=["point"])


def test_iceberg_files_without_field_ids_use_the_name_mapping(tmp_path, read_dataset, write_file):
    writer = IcebergWriter(tmp_path, pa.table({"a": [1]}))
    writer.table.add_files([str(write_file("imported.parquet", {"a": [2]}))])
    writer.table.update_schema().rename_column("a", "b").commit()
    assert sorted(read_dataset(writer.url)["b"].to_pylist()) == [1, 2]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_column_mapping(mode, tmp_path, read_dataset):
    rows, configuration = make_rows(0, 6).select([0, 1]), {"delta.columnMapping.mode": mode}
    writer = DeltaWriter(tmp_path / "a b", rows, ["region"], configuration=configuration)
    if "id" in pq.read_schema(next(Path(writer.url).rglob("*.parquet"))).names:
        pytest.skip("This version of deltalake does not write physical column names.")
    assert read_dataset(writer.url).sort_by("id").to_pylist() == rows.to_pylist()


def test_unsupported_features_are_refused_by_name(tmp_path):
    delta, iceberg = (
        DeltaWriter(tmp_path, make_rows(0, 3)),
        IcebergWriter(tmp_path, make_rows(0, 3)),
    )
    features = {"readerFeatures": ["rowMasks"], "writerFeatures": ["rowMasks"]}
    delta.commit_actions({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(DataError, match="rowMasks"):
        open_dataset(delta.url)
    iceberg.mark_deleted([0], "EQUALITY_DELETES")
    with pytest.raises(DataError, match=r"Iceberg table .* uses equality deletes"):
        open_dataset(iceberg.url)


@pytest.mark.parametrize("cause", ["several tables", "concurrent commits"])
def test_ambiguous_iceberg_directory_needs_the_catalog(cause, tmp_path, read_dataset, monkeypatch):
    catalog = pytest.importorskip("pyiceberg.catalog")
    writer = IcebergWriter(tmp_path, make_rows(0, 3))
    writer.append(make_rows(3, 6))
    if cause == "several tables":
        writer.catalog.drop_table("shop.orders")
        writer = IcebergWriter(tmp_path, make_rows(0, 6))
    else:
        path = Path(writer.table.metadata_location.removeprefix("file://"))
        shutil.copy(path, path.with_name(f"{path.name[:5]}-failed.metadata.json"))
    with pytest.raises(DataError, match=f"{cause}.*iceberg://"):
        open_dataset(writer.url)
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", writer.catalog.properties["uri"])
    monkeypatch.setattr(catalog, "_ENV_CONFIG", catalog.Config())
    for url in ("iceberg://lake/shop.orders", writer.table.metadata_location):
        assert sorted(read_dataset(url)["id"].to_pylist()) == list(range(6))
    with pytest.raises(DataError, match=r"shop\.absent"):
        open_dataset("iceberg://lake/shop.absent")


@pytest.mark.parametrize(
    ("writer_class", "extra"), [(DeltaWriter, "delta"), (IcebergWriter, "iceberg")]
)
def test_missing_library_names_the_extra(writer_class, extra, tmp_path, monkeypatch):
    writer = writer_class(tmp_path, make_rows(0, 3))
    monkeypatch.delitem(sys.modules, f"daskstack.io.lakehouse.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, "deltalake" if extra == "delta" else "pyiceberg", None)
    with pytest.raises(DataError, match=rf"pip install \"\.\[{extra}\]\""):
        open_dataset(writer.url)


def test_tables_in_an_object_store_use_the_storage_options(s3, tmp_path, read_dataset, monkeypatch):
    rows, endpoint = make_rows(0, 6).select([0, 1]), s3.storage_options["endpoint_url"]
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    delta_options = {"endpoint_url": endpoint, "allow_http": "true"}
    delta_url, iceberg_url = f"{s3.url}/lakehouse/delta", f"{s3.url}/lakehouse/shop/orders"
    deltalake.write_deltalake(delta_url, rows, partition_by="region", storage_options=delta_options)
    properties = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO", "s3.endpoint": endpoint}
    catalog = create_catalog(tmp_path, f"{s3.url}/lakehouse", **properties)
    catalog.create_table("shop.orders", rows.schema, location=iceberg_url).append(rows)
    for url in (delta_url, iceberg_url):
        table = read_dataset(url, storage_options=s3.storage_options)
        assert table.sort_by("id").to_pylist() == rows.to_pylist()
