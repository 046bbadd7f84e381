"""The commit protocol of batch scoring.

A part's name contains its index and a hash of the job and of its input partition, so a file with
that name is correct whichever run wrote it. Parts are staged in a hidden directory until all
exist. `_SUCCESS` is present only while the visible parts are exactly one complete batch.
"""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from daskstack.errors import StorageError
from daskstack.formatting import format_snapshot
from daskstack.persistence import path_checks, score_parts
from daskstack.persistence.directory import TEMPORARY_FILE_PATTERN, Directory
from daskstack.persistence.json_codec import decode_json, encode_json
from daskstack.persistence.score_parts import ScorePart
from daskstack.redaction import redact_credentials

_MANIFEST = "_daskstack.json"
_SUCCESS_MARKER = "_SUCCESS"
_STAGING_DIRECTORY = "_daskstack_staging"
_PART_PATTERN = re.compile(r"part-\d{5,}-daskstack-[0-9a-f]{20}\.parquet")
# The suffix hides staged parts from Dask and globs, which search hidden directories too.
_STAGED_PATTERN = re.compile(rf"_{_PART_PATTERN.pattern}\.staged|{TEMPORARY_FILE_PATTERN.pattern}")
_FORMAT_VERSION = 2


@dataclass(frozen=True)
class DirectorySnapshot:
    """The top level of a score directory at one point in time."""

    sizes: dict[str, int | None]
    manifest: dict[str, Any]

    @property
    def part_sizes(self) -> dict[str, int | None]:
        return {name: size for name, size in self.sizes.items() if _PART_PATTERN.fullmatch(name)}

    @property
    def unrecognized_entries(self) -> dict[str, int | None]:
        known_names = {_MANIFEST, _SUCCESS_MARKER, _STAGING_DIRECTORY, *self.part_sizes}
        known_names.update(filter(TEMPORARY_FILE_PATTERN.fullmatch, self.sizes))
        return {name: size for name, size in self.sizes.items() if name not in known_names}

    @property
    def is_complete(self) -> bool:
        return self.part_sizes == self.manifest.get("files")


def _format_part_name(index: int, part_count: int, key: str) -> str:
    width = max(5, len(str(part_count - 1)))
    return f"part-{index:0{width}}-daskstack-{key}.parquet"


def _get_staging_path(name: str) -> str:
    return f"{_STAGING_DIRECTORY}/_{name}.staged"


def _list_staged_files(directory: Directory) -> dict[str, int | None]:
    """Return the sizes of the staged parts of any job, and of killed writers' temporary files."""
    sizes = directory.list_entries(_STAGING_DIRECTORY).items()
    return {f"{_STAGING_DIRECTORY}/{n}": size for n, size in sizes if _STAGED_PATTERN.fullmatch(n)}


def _iter_visible_files(directory: Directory, sizes: dict, prefix: str = "") -> Iterator[str]:
    for name in sorted(name for name in sizes if not path_checks.is_hidden(name)):
        path = prefix + name
        if sizes[name] is None:
            yield from _iter_visible_files(directory, directory.list_entries(path), f"{path}/")
        elif sizes[name]:
            yield path


class OutputCommitter:
    """Publishes one batch: write each of `find_pending_parts`, then call `commit_job`.

    `job` is JSON data that identifies the model and the options. `fingerprints` has one entry per
    input partition, with None for a partition whose scores must never be reused. If the batch is
    already published, `finished_report` is its stored report.
    """

    def __init__(
        self,
        directory: Directory,
        job: dict,
        fingerprints: Sequence[str | None],
        overwrite: bool,
        inputs: Sequence[str] = (),
    ) -> None:
        first_name = _format_part_name(0, 1, "0")
        path_checks.check_output_outside_inputs(directory, inputs, first_name)
        path_checks.check_inputs_outside_output(directory, inputs)
        self._directory, self._overwrite = directory, overwrite
        job_key = _compute_key(job)
        keys = [_compute_key([job_key, value or uuid.uuid4().hex]) for value in fingerprints]
        self._names = [_format_part_name(i, len(keys), k) for i, k in enumerate(keys)]
        self._manifest = {
            "format": _FORMAT_VERSION,
            "batch": _compute_key([job_key, keys]),
            "job": job,
            "inputs": list(map(redact_credentials, inputs)),
        }
        with directory.hold_lock():
            snapshot = self._take_snapshot()
        self._check_no_conflict(snapshot)
        self.finished_report = snapshot.manifest["report"] if self._is_published(snapshot) else None
        self._directory_existed = self.finished_report is not None or directory.check_writable()

    def find_pending_parts(self) -> list[int]:
        with self._directory.hold_lock():
            return [index for index, part in enumerate(self._find_parts()) if part is None]

    def get_writer(self, index: int) -> Callable[[pa.Table, dict], None]:
        """Return a picklable function that stages a table and its statistics as part `index`."""
        path = _get_staging_path(self._names[index])
        return partial(score_parts.write_part, self._directory, path)

    def read_part_stats(self) -> list[dict]:
        with self._directory.hold_lock():
            return [part.stats for part in self._require_parts()]

    def commit_job(self, report: dict) -> None:
        """Replace the published parts with the staged ones. A rerun resumes a killed commit."""
        with self._directory.hold_lock():
            # Checked again, because another job may have written here since the start.
            self._check_no_conflict(snapshot := self._take_snapshot())
            if not self._is_published(snapshot):
                self._publish_parts(self._unify_schemas(), report)
            self._clear_staging()

    def abort_job(self) -> None:
        """Remove this batch's staged parts. Published scores are not affected."""
        with self._directory.hold_lock():
            staged_paths = _list_staged_files(self._directory).keys()
            self._clear_staging(keep=staged_paths - set(map(_get_staging_path, self._names)))
            if not self._directory_existed:
                self._directory.remove_if_empty()

    def _publish_parts(self, parts: list[ScorePart], report: dict) -> None:
        directory, parts_by_name = self._directory, dict(zip(self._names, parts, strict=True))
        sizes = {name: part.size for name, part in parts_by_name.items()}
        contents = {"rows": sum(part.row_count for part in parts), "files": sizes, "report": report}
        moves = {part.name: name for name, part in parts_by_name.items() if part.name != name}
        # Object stores have no locks. Without its staged parts, a concurrent job cannot publish.
        self._clear_staging(keep=map(_get_staging_path, self._names))
        directory.remove_files([_SUCCESS_MARKER])
        # The manifest comes first, so that a rerun recognizes the parts that were already moved.
        directory.write(_MANIFEST, encode_json(self._manifest | contents))
        try:
            snapshot = self._check_ownership()
            directory.remove_files(snapshot.part_sizes.keys() - sizes.keys())
            directory.remove_files(filter(TEMPORARY_FILE_PATTERN.fullmatch, snapshot.sizes))
            directory.map_requests(directory.move_file, moves.keys(), moves.values())
            self._clear_staging()
            self._check_ownership(require_complete=True)
            directory.write(_SUCCESS_MARKER, b"")
            self._check_ownership(require_complete=True)
        except StorageError:
            self._roll_back()
            raise

    def _check_ownership(self, *, require_complete: bool = False) -> DirectorySnapshot:
        snapshot = self._take_snapshot()
        if not self._is_same_batch(snapshot) or (require_complete and not snapshot.is_complete):
            raise StorageError(
                f"Another job is publishing to {self._directory} at the same time. Give each job "
                "its own output directory, or rerun this one when the other has finished."
            )
        return snapshot

    def _roll_back(self) -> None:
        """After a failed commit, remove the parts that would corrupt a concurrent job's batch."""
        snapshot = self._take_snapshot()
        if not self._is_same_batch(snapshot):
            moved_names = snapshot.part_sizes.keys() & self._names
            self._directory.remove_files(moved_names.difference(snapshot.manifest.get("files", ())))
        if not self._take_snapshot().is_complete:
            self._directory.remove_files([_SUCCESS_MARKER])

    def _unify_schemas(self) -> list[ScorePart]:
        parts = self._require_parts()
        schema, is_rewritten = score_parts.unify_part_schemas(parts), False
        for index, part in enumerate(parts):
            # Readers take the pandas metadata from the first part.
            if not part.schema.equals(schema) or (index == 0 and schema.metadata):
                data = score_parts.cast_part(self._directory, part, schema)
                self._directory.write(_get_staging_path(self._names[index]), data, sync=False)
                is_rewritten = True
        return self._require_parts() if is_rewritten else parts

    def _require_parts(self) -> list[ScorePart]:
        parts = self._find_parts()
        if missing := [index for index, part in enumerate(parts) if part is None]:
            raise StorageError(
                f"{len(missing)} of {len(parts)} parts are missing from {self._directory}, first "
                f"part {missing[0]}. Every worker must have access to that directory, and no other "
                "job may use it. Rerun the job to score the missing parts."
            )
        return list(filter(None, parts))

    def _find_parts(self) -> list[ScorePart | None]:
        """Find each part, either staged or already moved by an earlier run of this batch."""
        sizes = _list_staged_files(self._directory)
        if self._is_same_batch(snapshot := self._take_snapshot()):
            sizes |= snapshot.part_sizes

        def read_footer(path: str) -> ScorePart | None:
            return score_parts.read_part_footer(self._directory, path, sizes.get(path) or 0)

        return self._directory.map_requests(
            lambda name: read_footer(_get_staging_path(name)) or read_footer(name), self._names
        )

    def _clear_staging(self, keep: Iterable[str] = ()) -> None:
        self._directory.remove_files(_list_staged_files(self._directory).keys() - keep)
        self._directory.remove_if_empty(_STAGING_DIRECTORY)

    def _take_snapshot(self) -> DirectorySnapshot:
        sizes = self._directory.list_entries()
        manifest = decode_json(self._directory.read(_MANIFEST)) if _MANIFEST in sizes else None
        return DirectorySnapshot(sizes, manifest or {})

    def _is_same_batch(self, snapshot: DirectorySnapshot) -> bool:
        return snapshot.manifest.get("batch") == self._manifest["batch"]

    def _is_published(self, snapshot: DirectorySnapshot) -> bool:
        # Format-1 scores count as published, but `overwrite` renews them.
        if self._overwrite and snapshot.manifest.get("format") != _FORMAT_VERSION:
            return False
        is_finished = _SUCCESS_MARKER in snapshot.sizes and snapshot.is_complete
        return is_finished and self._is_same_batch(snapshot)

    def _check_no_conflict(self, snapshot: DirectorySnapshot) -> None:
        files = _iter_visible_files(self._directory, snapshot.unrecognized_entries)
        # Without `overwrite` any such file is an error, so the first only selects the message.
        for name in files if self._overwrite else islice(files, 1):
            # Hive and Impala write Parquet files without a suffix.
            has_suffix = name.endswith((".parquet", ".parq", ".pq"))
            if has_suffix or self._directory.read(name, 0, 4) == score_parts.PARQUET_MAGIC:
                raise StorageError(
                    f"{self._directory} contains a Parquet file that daskstack did not write "
                    f"({name}). It would be read together with the scores, and --overwrite removes "
                    "only daskstack's files. Move the file, or choose another directory."
                )
        if self._overwrite or self._is_published(snapshot):
            return
        path_checks.check_no_unrecognized_files(
            self._directory, list(snapshot.unrecognized_entries)
        )
        if _SUCCESS_MARKER in snapshot.sizes and not self._is_same_batch(snapshot):
            table_snapshot = snapshot.manifest.get("report", {}).get("snapshot")
            source = f" on {format_snapshot(table_snapshot)}" if table_snapshot else ""
            raise StorageError(
                f"{self._directory} already contains the scores of another job{source}, not known "
                f"to have the same model, input and options. {path_checks.OVERWRITE_HINT}"
            )


def _compute_key(value: object) -> str:
    return hashlib.sha256(encode_json(value, sort_keys=True)).hexdigest()[:20]
