"""Checks that an output directory overlaps neither the input nor other programs' files."""

import os
import re
from collections.abc import Sequence
from glob import has_magic
from pathlib import PurePosixPath

from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from daskstack.errors import StorageError
from daskstack.persistence.directory import Directory, is_local
from daskstack.redaction import redact_credentials

OVERWRITE_HINT = "Pass --overwrite (overwrite=True in Python), or choose another directory."
_PROTOCOL_ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs"}


def is_hidden(name: str) -> bool:
    """Return whether dataset readers skip this entry. They read `_key=value` as a partition."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def check_output_outside_inputs(output: Directory, inputs: Sequence[str], file_name: str) -> None:
    """Raise StorageError if `file_name` in `output` would be read as part of an input."""
    output_file = _normalize_path(output.url) / file_name
    for url in inputs:
        input_path = _normalize_path(url)
        if input_path == output_file.parent or _is_part_of_input(output_file, input_path):
            raise StorageError(
                f"{output} is inside the input {redact_credentials(url)}, so the next job would "
                "read the output as input. Choose an output directory outside it."
            )


def check_inputs_outside_output(output: Directory, inputs: Sequence[str]) -> None:
    output_path = _normalize_path(output.url)
    for url in inputs:
        if _normalize_path(url).is_relative_to(output_path):
            raise StorageError(
                f"{output} contains the input {redact_credentials(url)}, which would be read "
                "together with the output. Choose another output directory."
            )


def check_no_unrecognized_files(output: Directory, names: Sequence[str]) -> None:
    if names:
        remainder = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise StorageError(
            f"{output} contains other files ({', '.join(sorted(names)[:3])}{remainder}), which "
            f"daskstack never removes. {OVERWRITE_HINT}"
        )


def _is_part_of_input(file: PurePosixPath, input_path: PurePosixPath) -> bool:
    pattern = re.compile(glob_translate(str(input_path))) if has_magic(str(input_path)) else None
    for path in (file, *file.parents):
        if path == input_path or (pattern and pattern.match(str(path))):
            return True
        if is_hidden(path.name):
            break
    return False


def _normalize_path(url: str) -> PurePosixPath:
    """Resolve symbolic links, dot segments, repeated slashes and protocol aliases."""
    if is_local(url):
        real_path = os.path.realpath(LocalFileSystem._strip_protocol(url))
        return PurePosixPath("file", real_path.replace(os.sep, "/").lstrip("/"))
    protocol, path = split_protocol(url)
    return PurePosixPath(_PROTOCOL_ALIASES.get(protocol, protocol), path.lstrip("/"))
