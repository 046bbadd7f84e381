import gzip

import fsspec
import numpy as np
import pytest

from daskstack.errors import DataError
from daskstack.io import open_dataset


@pytest.fixture
def upload_file(s3, write_file):
    fs = fsspec.filesystem("s3", **s3.storage_options)

    def upload_file(name, content, **options):
        url = f"{s3.url}/files/{name}"
        fs.pipe_file(url, write_file(name, content, **options).read_bytes())
        return url

    return upload_file


def test_a_hive_directory_and_globs(s3, upload_file, read_dataset):
    for i in range(20):
        upload_file(f"hive/k=00{i % 2}/part-{i}.parquet", {"x": [i]})
    upload_file("hive/_SUCCESS", "")
    root, options = f"{s3.url}/files/hive", {"storage_options": s3.storage_options}
    expected = {"x": [*range(0, 20, 2), *range(1, 20, 2)], "k": ["000"] * 10 + ["001"] * 10}
    for url in (root, f"{root}/", f"{root}/*/*.parquet", f"{root}/k=*", f"{root}/**/*.parquet"):
        assert read_dataset(url, **options).to_pydict() == expected
    assert open_dataset(root, **options).files[0] == f"{root}/k=000/part-0.parquet"


@pytest.mark.parametrize("suffix", ["parquet", "csv", "csv.gz"])
def test_large_files_are_read_in_ranges(s3, upload_file, read_dataset, suffix):
    values = np.random.default_rng(0).random(150_000)
    text = "\n".join(["x", *map(str, values)]).encode()
    content = {"parquet": {"x": values}, "csv": text, "csv.gz": gzip.compress(text, 1)}[suffix]
    url = upload_file(f"large.{suffix}", content)
    for partition_bytes in (500_000, 64 << 20) if suffix == "parquet" else (2 << 20,):
        actual = read_dataset(
            url, storage_options=s3.storage_options, partition_bytes=partition_bytes
        )
        np.testing.assert_array_equal(actual["x"], values)


def test_a_rewritten_object_is_detected(s3, upload_file):
    url = upload_file("rewritten.csv", "x\n1\n")
    before = open_dataset(url, storage_options=s3.storage_options).partitions[0]
    upload_file("rewritten.csv", "x\n2\n")
    after = open_dataset(url, storage_options=s3.storage_options).partitions[0]
    assert before.fingerprint != after.fingerprint
    with pytest.raises(DataError, match="changed"):
        before.read()


def test_missing_prefix_is_refused(s3):
    with pytest.raises(DataError, match="s3://bucket/absent does not exist"):
        open_dataset(f"{s3.url}/absent", storage_options=s3.storage_options)


@pytest.mark.parametrize("path", ["", "/orders/k=1", "/orders/*/*.parquet"])
def test_part_of_a_delta_table_is_refused(s3, upload_file, path):
    upload_file("lake/orders/_delta_log/0.json", "{}")
    upload_file("lake/orders/k=1/p.parquet", {"x": [1]})
    with pytest.raises(DataError, match="Delta table"):
        open_dataset(f"{s3.url}/files/lake{path}", storage_options=s3.storage_options)
