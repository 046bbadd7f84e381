"""A key-value store of finished fits, which lets a rerun skip them."""

import logging
import os
import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle
import xxhash

from daskstack.persistence.directory import Directory
from daskstack.persistence.versions import TRAINING_CODE_REVISION

log = logging.getLogger("daskstack")

_MAGIC = b"daskstack entry 1\n"
_HEADER_SIZE = len(_MAGIC) + xxhash.xxh3_128().digest_size


class Checkpoint:
    """One file per key and code revision. Entries are pickles, so the directory must be trusted."""

    def __init__(self, path: str | os.PathLike[str], storage_options: dict | None = None) -> None:
        self._directory = Directory.from_path(path, storage_options)

    def open(self) -> None:
        """Create the directory, check that it is writable, and log entries of other revisions."""
        self._directory.check_writable(create=True)
        names = [name for name in self._directory.list_entries() if name.endswith(".entry")]
        if stale_count := sum(not name.startswith(f"{TRAINING_CODE_REVISION}-") for name in names):
            log.warning(
                f"The checkpoint {self._directory} has {stale_count} entries from another revision "
                "of daskstack. They are not reused or removed: their models are trained again."
            )

    def write(self, key: str, value: object) -> None:
        try:
            body = cloudpickle.dumps(value)
        except (TypeError, pickle.PicklingError) as error:
            log.warning("A model is not checkpointed, because it cannot be pickled: %s.", error)
            return
        name = _format_entry_name(key)
        # No fsync: the checksum detects an entry that a power failure has truncated.
        self._directory.write(name, _compute_header(name, body) + body, sync=False)

    def remove_entries(self, keys: Iterable[str]) -> None:
        self._directory.remove_files(map(_format_entry_name, keys))

    def read(self, key: str) -> Any:
        """Return the value, or None if the entry is missing or unusable."""
        name = _format_entry_name(key)
        if (data := self._directory.read(name)) is None:
            return None
        body = memoryview(data)[_HEADER_SIZE:]
        try:
            if data[:_HEADER_SIZE] != _compute_header(name, body):
                raise pickle.UnpicklingError("checksum mismatch")
            return pickle.loads(body)
        except MemoryError:
            raise
        except Exception as error:
            log.warning("Checkpoint entry %s is unusable (%r) and is trained again.", name, error)
            return None


def _format_entry_name(key: str) -> str:
    return f"{TRAINING_CODE_REVISION}-{xxhash.xxh3_128_hexdigest(key.encode())}.entry"


def _compute_header(name: str, body: bytes | memoryview) -> bytes:
    """The checksum covers the file name too, so a renamed entry is invalid."""
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(body)
    return _MAGIC + checksum.digest()
