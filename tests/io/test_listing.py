import datetime as dt

import pytest

from daskstack.errors import DataError
from daskstack.io import open_dataset


def test_files_are_listed_in_natural_order_without_side_files(tmp_path, write_file, read_dataset):
    for i in (10, 2, 1):
        write_file(f"part-{i}.parquet", {"x": [i]})
    for name in ("_SUCCESS", ".part-1.parquet.crc", "part-1.crc", "README.md", "notes.txt"):
        write_file(name, "not data")
    write_file("done", b"")
    write_file("part-4.parquet", {"other": []})
    write_file("_temporary/part-5.parquet", {"x": [5]})
    assert read_dataset(tmp_path).to_pydict() == {"x": [1, 2, 10]}
    assert open_dataset(tmp_path).row_count == 3


def test_globs_match_files_and_directories(tmp_path, write_file, read_dataset):
    write_file("a1/p.parquet", {"x": [1]})
    write_file("a2/deep/p.parquet", {"x": [2]})
    write_file("b/p.parquet", {"x": [3]})
    assert read_dataset(tmp_path / "a*")["x"].to_pylist() == [1, 2]
    assert read_dataset(tmp_path / "**/*.parquet")["x"].to_pylist() == [1, 2, 3]
    assert read_dataset(tmp_path / "**")["x"].to_pylist() == [1, 2, 3]


def test_real_names_with_glob_characters_are_literal(tmp_path, write_file, read_dataset):
    write_file("run[1]/p.parquet", {"x": [1]})
    write_file("run1/p.parquet", {"x": [2]})
    for path in ("run[1]", "run[1]/p.parquet", "run[1]/*.parquet"):
        assert read_dataset(tmp_path / path)["x"].to_pylist() == [1]


def test_relative_path_is_resolved_before_chdir(tmp_path, write_file, monkeypatch):
    write_file("_in/000000_0", {"x": [1]})
    monkeypatch.chdir(tmp_path)
    table = open_dataset("_in")
    monkeypatch.chdir(tmp_path.parent)
    assert table.partitions[0].read().to_pydict() == {"x": [1]}


def test_hive_keys(tmp_path, write_file, read_dataset):
    write_file("store=007/year=2020/day=2020-01-31/city=a%2Fb%20c/p.parquet", {"x": [1]})
    write_file(
        "store=12/year=__HIVE_DEFAULT_PARTITION__/day=2021-02-01/city=NA/p.parquet", {"x": [2]}
    )
    assert read_dataset(tmp_path).to_pydict() == {
        "x": [1, 2],
        "store": ["007", "12"],
        "year": [2020, None],
        "day": [dt.date(2020, 1, 31), dt.date(2021, 2, 1)],
        "city": ["a/b c", "NA"],
    }
    typed = read_dataset(tmp_path, ["store", "year"], types={"store": "number", "year": "text"})
    assert typed.to_pydict() == {"store": [7, 12], "year": ["2020", None]}
    with pytest.raises(DataError, match=r"'city' must contain numbers.*a/b c"):
        read_dataset(tmp_path, types={"city": "number"})


def test_a_key_that_some_files_lack_is_refused(tmp_path, write_file, read_dataset):
    write_file("k=1/p.parquet", {"x": [1]})
    write_file("stray.parquet", {"x": [2]})
    assert read_dataset(tmp_path, ["x"]).num_rows == 2
    with pytest.raises(DataError, match=r"'k' is missing from .*stray\.parquet"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({}, "absent.parquet", "absent.parquet does not exist"),
        ({}, "*.parquet", "No file matches"),
        ({"_SUCCESS": ""}, "", "contains no data files"),
        ({"a.parquet": {"x": [1]}, "b.parquet": ""}, "", "b.parquet is empty"),
        ({"000000_0": {"x": [1]}, "000001_0": ""}, "", "000001_0 is empty"),
        ({"a.csv": "x\n1\n", "b.csv.gz": ""}, "", "b.csv.gz is empty"),
        ({"p-0.csv": "x\n1\n", "p-1.txt": "2\n"}, "", "p-1.txt may contain data"),
        ({"a.csv": "x\n1\n", "b.TXT": "x\n2\n"}, "", "b.TXT may contain data"),
        ({"a.parquet": {"x": [1]}, "b.txt": "x;y\n2;3\n"}, "", "b.txt may contain data"),
        ({"a.parquet": {"x": [1]}, "b.txt": {"x": [2]}}, "", "b.txt may contain data"),
        ({"k=%E9/a.parquet": {"x": [1]}}, "", "directory name is invalid.*%E9"),
        ({"a.csv": ""}, "a.csv", "a.csv is empty"),
        ({"a.parquet": "x,y\n1,2\n3,4\n"}, "", "a.parquet cannot be read"),
        ({"a.csv": "x\n1\n", "b.parquet": {"x": [1]}}, "", "mixes Parquet"),
        ({"a.xlsx": b"PK\x03\x04rest"}, "a.xlsx", "Excel workbook"),
        ({"a.csv.gz": "x\n1\n"}, "", "a.csv.gz cannot be read"),
    ],
)
def test_invalid_path_error_names_the_path(tmp_path, write_file, files, path, message):
    for name, content in files.items():
        write_file(name, content)
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path / path)


def test_unknown_protocol_error_names_the_protocol():
    with pytest.raises(DataError, match="nowhere://data"):
        open_dataset("nowhere://data")


def test_partition_directory_can_start_with_an_underscore(tmp_path, write_file, read_dataset):
    write_file("_region=eu/p.parquet", {"x": [1]})
    write_file("_region=us/p.parquet", {"x": [2]})
    write_file("_region=us/_temporary/p.parquet", {"x": [3]})
    for path in (tmp_path, tmp_path / "*/*.parquet"):
        assert read_dataset(path).to_pydict() == {"x": [1, 2], "_region": ["eu", "us"]}


def test_notes_and_empty_spark_parts_beside_csv_are_ignored(tmp_path, write_file, read_dataset):
    write_file("part-0.csv", "")
    write_file("part-1.csv", "x,y\n1,2\n")
    write_file("notes.txt", "Exported on Monday, by the nightly job.\nAsk the data team.\n")
    assert read_dataset(tmp_path).to_pydict() == {"x": [1], "y": [2]}


def test_symbolic_links_to_directories_are_followed(tmp_path, write_file, read_dataset):
    write_file("data/a/p.parquet", {"x": [1]})
    (tmp_path / "data/b").symlink_to(write_file("other/p.parquet", {"x": [2]}).parent)
    for path in ("data", "data/*/*.parquet"):
        assert read_dataset(tmp_path / path)["x"].to_pylist() == [1, 2]


@pytest.mark.parametrize(
    ("format_name", "marker"),
    [
        ("Delta", "_delta_log/0.json"),
        ("Iceberg", "metadata/00001-9c12.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
@pytest.mark.parametrize("protocol", ["", "local://"], ids=["local_disk", "fsspec"])
def test_every_path_into_a_lakehouse_table_is_refused(
    tmp_path, write_file, read_dataset, format_name, marker, protocol
):
    write_file(f"lake/orders/{marker}", "{}")
    write_file("lake/orders/k=1/p.parquet", {"x": [1]})
    write_file("lake/plain/p.parquet", {"x": [2]})
    write_file("lake/plain/metadata/notes.json", "{}")
    root = f"{protocol}{tmp_path}/lake"
    for path in ("", "/orders/k=1", "/orders/k=1/p.parquet", "/*/*/*.parquet"):
        with pytest.raises(DataError, match=f"{format_name} table .*/orders,") as raised:
            open_dataset(root + path)
        assert "glob" not in str(raised.value)
    assert read_dataset(f"{root}/plain")["x"].to_pylist() == [2]


def test_symbolic_link_into_a_lakehouse_table_is_refused(tmp_path, write_file):
    write_file("orders/_delta_log/0.json", "{}")
    (tmp_path / "link").symlink_to(write_file("orders/k=1/p.parquet", {"x": [1]}).parent)
    with pytest.raises(DataError, match="Delta table"):
        open_dataset(tmp_path / "link")


@pytest.mark.parametrize("protocol", ["", "local://"], ids=["local_disk", "fsspec"])
def test_list_of_paths_is_read_in_its_order(tmp_path, write_file, read_dataset, protocol):
    for year, part in [(2023, 1), (2024, 2), (2024, 3), (2025, 4)]:
        write_file(f"year={year}/{part}.parquet", {"x": [part]})
    paths = [f"{protocol}{tmp_path}/{name}" for name in ("year=2024", "year=2023/1.parquet")]
    assert read_dataset(paths).to_pydict() == {"x": [2, 3, 1], "year": [2024, 2024, 2023]}
    assert read_dataset(paths[1:]).to_pydict() == {"x": [1], "year": [2023]}
    write_file("orders/_delta_log/0.json", "{}")
    table_file = write_file("orders/p.parquet", {"x": [1]})
    for invalid_paths, message in [
        ([], "is empty"),
        ([*paths, f"{paths[0]}/2.parquet"], r"2\.parquet twice"),
        ([*paths, f"{paths[0]}/absent.parquet"], "does not exist"),
        ([*paths, "memory://p.parquet"], "several file systems"),
        ([*paths, f"{protocol}{table_file}"], "Delta table"),
    ]:
        with pytest.raises(DataError, match=message):
            open_dataset(invalid_paths)
