"""Delta and Iceberg tables written by their libraries, and commits that only Spark would make."""

import json
import struct
import zlib
from pathlib import Path
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

deltalake = pytest.importorskip("deltalake")


def create_catalog(directory, warehouse=None, **properties):
    iceberg_sql = pytest.importorskip("pyiceberg.catalog.sql")
    uri, warehouse = f"sqlite:///{directory}/catalog.db", warehouse or f"file://{directory}"
    catalog = iceberg_sql.SqlCatalog("lake", uri=uri, warehouse=warehouse, **properties)
    catalog.create_namespace_if_not_exists("shop")
    return catalog


class DeltaWriter:
    def __init__(self, directory, rows, partition_by=(), **options):
        self.url, self._partition_by = str(directory / "orders"), list(partition_by) or None
        deltalake.write_deltalake(self.url, rows, partition_by=self._partition_by, **options)

    @property
    def table(self):
        return deltalake.DeltaTable(self.url)

    @property
    def snapshot_id(self):
        return str(self.table.version())

    def append(self, rows):
        deltalake.write_deltalake(self.url, rows, mode="append", schema_mode="merge")

    def overwrite(self, rows):
        deltalake.write_deltalake(self.url, rows, mode="overwrite")

    def delete(self, predicate):
        self.table.delete(predicate)

    def compact(self):
        assert self.table.optimize.compact()["numFilesRemoved"] > 1

    def read_actions(self, kind):
        paths = sorted(Path(self.url, "_delta_log").glob("*.json"))
        actions = (json.loads(line) for path in paths for line in path.read_text().splitlines())
        return [action[kind] for action in actions if kind in action]

    def commit_actions(self, *actions):
        path = Path(self.url, "_delta_log", f"{self.table.version() + 1:020}.json")
        path.write_text("\n".join(map(json.dumps, actions)))

    def mark_deleted(self, positions):
        """Give the only data file a deletion vector, which deltalake reads but does not write."""
        from pyroaring import BitMap

        data = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(positions).serialize()
        path = Path(self.url, f"deletion_vector_{uuid4()}.bin")
        path.write_bytes(struct.pack(f">bi{len(data)}sI", 1, len(data), data, zlib.crc32(data)))
        vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1}
        vector |= {"sizeInBytes": len(data), "cardinality": len(positions)}
        added = self.read_actions("add")[-1]
        removed = {key: added.get(key) for key in ("path", "dataChange", "deletionVector")}
        self.commit_actions({"remove": removed}, {"add": added | {"deletionVector": vector}})


class IcebergWriter:
    def __init__(self, directory, rows, partition_by=(), **options):
        self.catalog = create_catalog(directory)
        self.table = self.catalog.create_table("shop.orders", rows.schema, **options)
        self.url = self.table.location().removeprefix("file://")
        with self.table.update_spec() as update:
            for name in partition_by:
                update.add_identity(name)
        self.table.append(rows)

    @property
    def snapshot_id(self):
        return str(self.table.current_snapshot().snapshot_id)

    def append(self, rows):
        with self.table.update_schema() as update:
            update.union_by_name(rows.schema)
        self.table.append(rows)

    def overwrite(self, rows):
        self.table.overwrite(rows)

    def delete(self, predicate):
        self.table.delete(predicate)

    def compact(self):
        """pyiceberg has no compaction call; this replaces the files in the same way."""
        self.table.overwrite(self.table.scan().to_arrow())

    def mark_deleted(self, positions, content="POSITION_DELETES"):
        """Give the only data file a delete file, which pyiceberg reads but does not write."""
        from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
        from pyiceberg.typedef import Record

        (task,) = self.table.scan().plan_files()
        path = Path(self.url, "data", f"deletes-{uuid4()}.parquet")
        deletes = {"file_path": [task.file.file_path] * len(positions), "pos": sorted(positions)}
        pq.write_table(pa.table(deletes), path)
        file = DataFile.from_args(
            content=DataFileContent[content],
            file_path=str(path),
            file_format=FileFormat.PARQUET,
            partition=Record(),
            record_count=len(positions),
            file_size_in_bytes=path.stat().st_size,
        )
        file.spec_id = task.file.spec_id
        with self.table.transaction() as change, change.update_snapshot().fast_append() as append:
            append.append_data_file(file)
