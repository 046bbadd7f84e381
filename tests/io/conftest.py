import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskstack.io import open_dataset


@pytest.fixture
def read_dataset():
    """Open a table and read all of it, through pickled partitions that must agree on the schema."""

    def read_dataset(path, select=None, verbatim=(), **options):
        partitions = pickle.loads(pickle.dumps(open_dataset(path, **options).partitions))
        tables = [partition.read(select, verbatim=verbatim) for partition in partitions]
        for partition, table in zip(partitions, tables, strict=True):
            table.validate(full=True)
            assert partition.row_count in (None, table.num_rows)
        return pa.concat_tables(tables)

    return read_dataset


@pytest.fixture
def write_file(tmp_path):
    """Write a Parquet file from columns, or any other file from text or bytes."""

    def write_file(name, content, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            pq.write_table(pa.table(content), path, **options)
        return path

    return write_file
