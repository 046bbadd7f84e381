"""A cache of open streams, each at the position where a partition ended.

A row group or a compressed file can only be decoded from its start. Without this cache, reading
its n partitions would decode it n / 2 times instead of about once per process.
"""

import os
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

# An open stream buffers one or two pages of each column, so columns are limited too.
_MAX_COLUMNS = 256
_MAX_STREAMS = 4


class _Entry(NamedTuple):
    key: Hashable
    position: int
    stream: Any
    column_count: int


_lock = threading.Lock()
_entries: list[_Entry] = []


def take_stream(key: Hashable, position: int) -> tuple[int, Any] | None:
    """Remove the stream that is closest before ``position``; return its position and itself."""
    with _lock:
        candidates = [
            (entry.position, index)
            for index, entry in enumerate(_entries)
            if entry.key == (os.getpid(), key) and entry.position <= position
        ]
        return _entries.pop(max(candidates)[1])[1:3] if candidates else None


def store_stream(key: Hashable, position: int, stream: Any, column_count: int = 1) -> None:
    """Cache ``stream`` for a later partition. An evicted stream is closed by its destructor."""
    with _lock:
        _entries.append(_Entry((os.getpid(), key), position, stream, column_count))
        while len(_entries) > _MAX_STREAMS or sum(e.column_count for e in _entries) > _MAX_COLUMNS:
            del _entries[0]
