import gzip
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from daskstack.errors import DataError
from daskstack.io import open_dataset, parquet_reader

ROWS = 20_000


@pytest.fixture(params=["parquet", "csv", "csv.gz"])
def large_file(request, write_file):
    if request.param == "parquet":
        return write_file(
            "a.parquet", {"x": np.arange(ROWS), "s": [f'a\n"{i % 7}' for i in range(ROWS)]}
        )
    text = ("x,s\n" + "".join(f'{i},"a\n""{i % 7}"\n' for i in range(ROWS))).encode()
    return write_file(f"a.{request.param}", gzip.compress(text) if "gz" in request.param else text)


def test_one_large_file_is_split_and_reads_in_any_order(large_file):
    partitions = open_dataset(large_file, partition_bytes=40_000).partitions
    assert len(partitions) > 5
    in_order = [partition.read() for partition in partitions]
    assert max(table.nbytes for table in in_order) < 60_000
    complete = pa.concat_tables(in_order)
    assert complete["x"].to_pylist() == list(range(ROWS))
    assert complete["s"].to_pylist() == [f'a\n"{i % 7}' for i in range(ROWS)]
    order = np.random.default_rng(0).permutation(2 * len(partitions)) // 2
    with ThreadPoolExecutor(2) as pool:
        for i, table in zip(order, pool.map(lambda i: partitions[i].read(), order), strict=True):
            assert table.to_pydict() == in_order[i].to_pydict()


def test_consecutive_slices_decode_a_row_group_once(write_file, monkeypatch):
    partitions = open_dataset(
        write_file("a.parquet", {"x": np.arange(ROWS)}), partition_bytes=9_000
    ).partitions
    open_calls, original = [], parquet_reader.open_reader
    monkeypatch.setattr(
        parquet_reader, "open_reader", lambda *a, **k: open_calls.append(1) or original(*a, **k)
    )
    assert sum(partition.read().num_rows for partition in partitions) == ROWS
    assert len(open_calls) == 1


def test_no_columns_still_counts_rows(large_file):
    assert (
        sum(
            p.read([]).num_rows for p in open_dataset(large_file, partition_bytes=99_000).partitions
        )
        == ROWS
    )


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_small_files_are_coalesced(tmp_path, write_file, read_dataset, suffix):
    for i in range(60):
        content = {"x": [i], "s": [f"v{i}"]} if suffix == "parquet" else f"x,s\n{i},v{i}"
        write_file(f"k={i // 20}/part-{i}.{suffix}", content)
    assert len(open_dataset(tmp_path).partitions) == 1
    assert len(open_dataset(tmp_path, min_partitions=6).partitions) >= 6
    assert read_dataset(tmp_path).to_pylist() == [
        {"x": i, "s": f"v{i}", "k": i // 20} for i in range(60)
    ]


def test_min_partitions_uses_row_groups(write_file):
    path = write_file("a.parquet", {"x": np.arange(800)}, row_group_size=100)
    assert [
        partition.row_count for partition in open_dataset(path, min_partitions=4).partitions
    ] == [200] * 4


def test_fingerprint_changes_with_the_input(tmp_path, write_file):
    path = write_file("1.parquet", {"x": [1, 2]})

    def get_fingerprint(**options):
        return open_dataset(tmp_path, partition_bytes=16, **options).partitions[0].fingerprint

    first = get_fingerprint()
    write_file("2.parquet", {"x": [3, 4]})
    assert get_fingerprint() == first
    assert get_fingerprint(filters=["x > 1"]) != first
    os.utime(path, ns=(1, 1))
    assert get_fingerprint() != first


def test_a_file_that_is_modified_or_deleted_is_refused(large_file):
    partition = open_dataset(large_file).partitions[0]
    os.utime(large_file, ns=(1, 1))
    with pytest.raises(DataError, match="changed while it was being read"):
        partition.read()
    large_file.unlink()
    with pytest.raises(DataError, match="does not exist"):
        partition.read()


def test_another_process_reads_a_partition(write_file):
    partition = open_dataset(write_file("a.csv", "x\n1\n2\n"), filters=["x > 1"]).partitions[0]
    program = (
        "import pickle, sys; partition = pickle.load(sys.stdin.buffer); "
        "print(partition.fingerprint, partition.read().to_pydict())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(partition))
    assert output.decode().strip() == f"{partition.fingerprint} {{'x': [2]}}"
