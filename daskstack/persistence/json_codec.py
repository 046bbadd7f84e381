"""JSON for manifests and Parquet footers. Checksums depend on its exact formatting."""

import json
from typing import Any


def encode_json(value: object, *, sort_keys: bool = False) -> bytes:
    text = json.dumps(value, indent=1, sort_keys=sort_keys, default=lambda array: array.tolist())
    return text.encode() + b"\n"


def decode_json(data: bytes | None) -> dict[str, Any] | None:
    """Return the JSON object in `data`, or None if it is absent or corrupt."""
    try:
        value = json.loads(data or b"")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
