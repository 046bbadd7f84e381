"""The directory of a saved model: a manifest and content-addressed payload files.

New payloads never overwrite those of the previous model, so the atomic replacement of the
manifest switches from one complete model to the other.
"""

import os
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from daskstack.errors import StorageError
from daskstack.persistence import path_checks
from daskstack.persistence.directory import TEMPORARY_FILE_PATTERN, Directory
from daskstack.persistence.json_codec import decode_json, encode_json
from daskstack.persistence.path_checks import OVERWRITE_HINT

FORMAT_VERSION = 2
_MANIFEST = "model.json"
_MANIFEST_KIND = "daskstack model"
_PAYLOAD_PATTERN = re.compile(r"[A-Za-z0-9_-]*\.[0-9a-f]{32}\.daskstack")


def check_destination(
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    inputs: Sequence[str] = (),
    storage_options: dict | None = None,
) -> None:
    """Raise StorageError before training if the model cannot be saved to `path`."""
    directory = Directory.from_path(path, storage_options)
    path_checks.check_output_outside_inputs(directory, inputs, _MANIFEST)
    _check_no_unrecognized_manifest(directory)
    if not overwrite:
        names = [name for name in directory.list_entries() if not _is_payload(name)]
        if _MANIFEST in names:
            raise StorageError(f"{directory} already contains a model. {OVERWRITE_HINT}")
        path_checks.check_no_unrecognized_files(directory, names)
    directory.check_writable()


def write_bundle(directory: Directory, header: dict, files: Mapping[str, bytes]) -> None:
    """Save `header` (JSON data) and `files`, replacing any model in `directory`."""
    digests = {name: sha256(data).hexdigest() for name, data in files.items()}
    checksum = _compute_checksum(header, digests)
    preamble = {"kind": _MANIFEST_KIND, "format": FORMAT_VERSION, "sha256": checksum}
    manifest = encode_json(preamble | {"files": digests, "header": header})
    payloads = {_format_payload_name(name, digests[name]): data for name, data in files.items()}
    directory.check_writable(create=True)
    with directory.hold_lock():
        _check_no_unrecognized_manifest(directory)
        for name, data in payloads.items():
            directory.write(name, data)
        directory.write(_MANIFEST, manifest)
        stale_names = set(filter(_is_payload, directory.list_entries())).difference(payloads)
        # Without locks a concurrent save may have replaced the manifest. It then cleans up.
        if directory.read(_MANIFEST) == manifest:
            directory.remove_files(stale_names)


def read_bundle(directory: Directory) -> tuple[dict, dict[str, bytes], int]:
    """Return the header, the files and the format version, after verifying every checksum."""
    manifest = _read_manifest(directory)
    while True:
        try:
            files = {n: _read_payload(directory, n, sha) for n, sha in manifest["files"].items()}
            return manifest["header"], files, manifest["format"]
        except StorageError:
            # A concurrent save may have replaced the model.
            previous_manifest, manifest = manifest, _read_manifest(directory)
            if manifest["sha256"] == previous_manifest["sha256"]:
                raise


def _read_manifest(directory: Directory) -> dict[str, Any]:
    data = directory.read(_MANIFEST)
    if data is None or not _is_model_manifest(directory, data):
        cause = f"it has no {_MANIFEST} that daskstack wrote"
        cause = cause if directory.list_entries() else "the directory is empty or does not exist"
        raise StorageError(
            f"{directory} is not a daskstack model: {cause}. "
            "Pass the directory that `daskstack fit --out` or save() wrote."
        )
    manifest = decode_json(data) or {}
    match manifest:
        case {"format": int(version)} if version > FORMAT_VERSION:
            raise StorageError(
                f"The model in {directory} has format {version}, which is newer than the "
                f"supported format {FORMAT_VERSION}. Upgrade daskstack."
            )
        case {"format": int(), "header": dict(header), "files": dict(digests), "sha256": checksum}:
            has_digests = all(re.fullmatch("[0-9a-f]{64}", str(sha)) for sha in digests.values())
            if has_digests and checksum == _compute_checksum(header, digests):
                return manifest
    raise _build_corruption_error(directory, f"{_MANIFEST} was truncated or modified")


def _read_payload(directory: Directory, name: str, digest: str) -> bytes:
    file_name = _format_payload_name(name, digest)
    data = directory.read(file_name)
    if data is None or sha256(data).hexdigest() != digest:
        cause = "is missing" if data is None else "does not match its checksum"
        raise _build_corruption_error(directory, f"the file {file_name} {cause}")
    return data


def _build_corruption_error(directory: Directory, cause: str) -> StorageError:
    return StorageError(
        f"The model in {directory} is damaged: {cause}. Copy the whole directory again, or refit."
    )


def _check_no_unrecognized_manifest(directory: Directory) -> None:
    has_manifest = _MANIFEST in directory.list_entries()
    if has_manifest and not _is_model_manifest(directory, directory.read(_MANIFEST) or b""):
        raise StorageError(
            f"{directory} contains a {_MANIFEST} that daskstack did not write and will not "
            "replace. Move the file, or choose another directory."
        )


def _is_model_manifest(directory: Directory, data: bytes) -> bool:
    if (manifest := decode_json(data)) is not None:
        return manifest.get("kind") == _MANIFEST_KIND
    # A corrupt manifest is recognized by its first line, or by the payload files next to it.
    has_payloads = any(map(_PAYLOAD_PATTERN.fullmatch, directory.list_entries()))
    return has_payloads or _MANIFEST_KIND.encode() in data[:64]


def _is_payload(name: str) -> bool:
    return bool(_PAYLOAD_PATTERN.fullmatch(name) or TEMPORARY_FILE_PATTERN.fullmatch(name))


def _format_payload_name(name: str, digest: str) -> str:
    # Separators and dots are replaced, so a manifest cannot refer to a path outside its directory.
    stem = re.sub(r"[^A-Za-z0-9-]", "_", name)[:64].strip("_") or "file"
    return f"{stem}.{digest[:32]}.daskstack"


def _compute_checksum(header: dict, digests: dict[str, str]) -> str:
    return sha256(encode_json([header, digests])).hexdigest()
