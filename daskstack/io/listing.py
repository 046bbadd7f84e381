"""Expansion of a path, directory, glob or URL into a sorted list of data files of one format."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, takewhile
from pathlib import PurePosixPath
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.utils import glob_translate

from daskstack.errors import DataError
from daskstack.io.hive import parse_hive_keys
from daskstack.io.storage import InputFile, map_concurrently, run_storage_operation, stat_file
from daskstack.redaction import redact_credentials
from daskstack.retry import is_transient_error

# A directory such as _region=eu is a Hive partition, not a hidden directory.
_HIDDEN = re.compile(r"(^|/)(\.|_(?![^/]*=[^/]*/))")
_SIDE_FILE = re.compile(
    r"\.(crc|md|json|ya?ml|toml|html|pdf|log|daskstack)$|(^|/)(readme|license)(\.txt)?$|/$", re.I
)
# Maps a path to its fsspec entry, which is None for a local file.
_Listing = Mapping[str, Mapping[str, Any] | None]
_PARQUET_SUFFIX = re.compile(r"\.(parquet|parq|pq)$", re.I)
_CSV_SUFFIX = re.compile(r"\.(csv|tsv)(\.\w+)?$", re.I)
_BINARY_SUFFIX = re.compile(r"\.(parquet|parq|pq|gz|bz2|zst|lz4)$", re.I)
_PARQUET_MAGIC = b"PAR1"
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"ARROW1": "an Arrow (Feather) file",
    b"Obj\x01": "an Avro file",
    b"SQLite format": "an SQLite database",
}
# Each group is named after its table format.
_TABLE_METADATA = re.compile(
    r"/((?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)"
    r"|(?P<Iceberg>metadata/v?\d[^/]*\.metadata\.json(\.gz)?$))"
)


def resolve_location(
    url: str, storage_options: dict[str, Any] | None
) -> tuple[AbstractFileSystem | None, str]:
    """Return the file system of ``url``, which is None for the local disk, and the path in it."""
    if not url:
        raise DataError("The data path is empty. Give a file, a directory, a glob or a URL.")
    if "://" not in (location := url.removeprefix("file://")):
        return None, os.path.abspath(os.path.expanduser(location)).replace(os.sep, "/")
    hint = "Check the URL and storage_options, and install the protocol's fsspec driver."
    # Some drivers connect in their constructor.
    connect = partial(fsspec.url_to_fs, location, **(storage_options or {}))
    return run_storage_operation(connect, location, None, hint, storage_options)


def list_files(
    urls: str | Sequence[str], storage_options: dict[str, Any] | None
) -> list[InputFile]:
    """Return the files at each URL in natural order, except hidden files and side files.

    Hive keys come from the path below a single URL, and from the whole path in a list of URLs.
    """
    is_single = isinstance(urls, str)
    url_list = [urls] if isinstance(urls, str) else urls
    if not url_list:
        raise DataError("The list of data paths is empty. Give at least one file.")
    file_systems, roots = zip(
        *(resolve_location(u, storage_options) for u in url_list), strict=True
    )
    fs = file_systems[0]
    if any(other != fs for other in file_systems):
        raise DataError("The data paths are on several file systems. Copy them to one.")

    def list_root(index: int) -> tuple[str, _Listing, list[tuple[str, str]]]:
        return _list_data_paths(url_list[index], fs, roots[index])

    listings = map_concurrently(list_root, range(len(roots)), remote=fs is not None)
    names: dict[str, str] = {}
    for path, name in chain.from_iterable(paths for _, _, paths in listings):
        if path in names:
            raise DataError(f"The data paths include {redact_credentials(path)} twice. Remove one.")
        names[path] = name if is_single else _strip_query(path)
    listing = {path: info for _, entries, _ in listings for path, info in entries.items()}
    listed_directory = roots[0] if listings[0][0] == roots[0] else None
    _check_not_in_table(list(names), fs, listed_directory, listing)
    hive_keys = parse_hive_keys(list(names.values()))

    def describe_file(path: str) -> InputFile:
        file_url = path if fs is None else fs.unstrip_protocol(path)
        size, version = run_storage_operation(
            lambda: stat_file(path, fs, listing[path]), file_url, fs
        )
        return InputFile(path, names[path], size, version, fs, hive_keys[names[path]])

    return map_concurrently(describe_file, list(names), remote=fs is not None)


def _list_data_paths(
    url: str, fs: AbstractFileSystem | None, root: str
) -> tuple[str, _Listing, list[tuple[str, str]]]:
    """Return the base directory, all entries, and the data files' paths and relative names."""
    list_root = partial(_list_local, root) if fs is None else partial(_list_remote, fs, root)
    base, listing = run_storage_operation(list_root, url, fs)
    names = {path: _strip_query(path)[len(base) :].lstrip("/") for path in listing}
    paths = [
        (path, name)
        for path, name in names.items()
        if path == root or (name and not _HIDDEN.search(name) and not _SIDE_FILE.search(name))
    ]
    if not paths:
        raise DataError(
            f"{redact_credentials(url)} contains no data files; names that start with '_' or '.' "
            "are ignored. Check the path, and that the job that writes there has finished."
        )
    return base, listing, sorted(paths, key=lambda pair: _get_sort_key(pair[1]))


def _list_local(root: str) -> tuple[str, _Listing]:
    """List with the standard library, since fsspec skips symbolic links to directories."""
    base, matches = root, [root]
    while not os.path.isdir(base):
        base = os.path.dirname(base)
    if glob.has_magic(root) and not os.path.exists(root):
        pattern = glob.escape(base) + root[len(base) :]
        matches = glob.glob(pattern, recursive=True)
        if not matches:
            raise DataError(f"No file matches {root}. Check the pattern.")
    return base, {path: None for match in matches for path in _walk_local(match.rstrip("/"))}


def _walk_local(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path.replace(os.sep, "/")
        return
    for name in os.listdir(path):
        if not _HIDDEN.match(f"{name}/"):
            yield from _walk_local(os.path.join(path, name))


def _list_remote(fs: AbstractFileSystem, root: str) -> tuple[str, _Listing]:
    # fsspec shares file system instances within a process, including their cached listings.
    fs.invalidate_cache()
    try:
        info = fs.info(root)
    except FileNotFoundError as error:
        if is_transient_error(error) or not glob.has_magic(_strip_query(root)):
            raise
        base = re.split(r"[*?\[]", root)[0].rpartition("/")[0]
        segments = list(takewhile("**".__ne__, root[len(base) :].lstrip("/").split("/")))
        pattern = re.compile(f"{glob_translate(root)}|{glob_translate(f'{root}/**')}")
        return base, {p: info for p, info in _walk_remote(fs, base, segments) if pattern.match(p)}
    if info["type"] == "directory":
        return root, dict(_walk_remote(fs, root, []))
    return _strip_query(root).rpartition("/")[0], {root: info}


def _walk_remote(
    fs: AbstractFileSystem, directory: str, segments: list[str]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the files below ``directory`` whose leading path segments match ``segments``.

    fsspec's generic find and glob silently omit a subdirectory whose listing fails.
    """
    if fs.async_impl and "http" not in fs.protocol and not segments:
        # Object stores list a whole prefix without recursion.
        yield from fs.find(directory, detail=True).items()
        return
    url = fs.unstrip_protocol(directory)
    for info in run_storage_operation(partial(fs.ls, directory, detail=True), url, fs):
        path = info["name"].rstrip("/")
        name = path.rpartition("/")[2]
        if path == directory.rstrip("/") or (segments and not fnmatchcase(name, segments[0])):
            continue
        if info["type"] != "directory":
            yield path, info
        elif _HIDDEN.match(f"{name}/"):
            yield f"{path}/", info
        else:
            yield from _walk_remote(fs, path, segments[1:])


def _strip_query(path: str) -> str:
    return re.sub(r"^(https?://.*?)\?[\w.-]+=.*", r"\1", path)


def _get_sort_key(name: str) -> tuple[list[list[int | str]], str]:
    """Order runs of digits by their value, so that part-2 precedes part-10."""
    segments = [re.split(r"([0-9]+)", segment) for segment in name.split("/")]
    key = [[int(run) if i % 2 else run for i, run in enumerate(runs)] for runs in segments]
    return key, name


def select_data_files(files: Sequence[InputFile]) -> tuple[list[InputFile], bool]:
    """Return those of ``files`` that contain data, and whether they are Parquet instead of CSV."""
    parquet = next((file for file in files if _PARQUET_SUFFIX.search(file.name)), None)
    csv = next((file for file in files if _CSV_SUFFIX.search(file.name)), None)
    if parquet and csv:
        raise DataError(
            f"The input mixes Parquet ({parquet.url}) and CSV ({csv.url}). "
            "Select one format with a glob, such as '*.parquet'."
        )
    if example := parquet or csv:
        text_files = {file for file in files if file.name.lower().endswith(".txt")}
        for file in text_files:
            _check_not_data(file, example)
        files = [file for file in files if file not in text_files]
    first = next((file for file in files if file.size), None)
    if first is None:
        raise DataError(f"{files[0].url} is empty (0 bytes). Write or copy it again.")
    is_parquet = parquet is not None or _has_parquet_content(first)
    # Spark writes an empty partition as a CSV file of 0 bytes, and marker files have 0 bytes.
    # A Parquet or compressed file of that size is an incomplete write.
    for file in (file for file in files if not file.size):
        is_sibling = is_parquet and _get_name_pattern(file) == _get_name_pattern(first)
        if is_sibling or _BINARY_SUFFIX.search(file.name):
            raise DataError(f"{file.url} is empty (0 bytes). Write it again, or delete it.")
    return [file for file in files if file.size], is_parquet


def _has_parquet_content(file: InputFile) -> bool:
    prefix = _read_prefix(file)
    for magic, description in _UNSUPPORTED_FORMATS.items():
        if prefix.startswith(magic):
            raise DataError(f"{file.url} is {description}. Save the table as Parquet or CSV.")
    return prefix.startswith(_PARQUET_MAGIC)


def _check_not_data(file: InputFile, data_file: InputFile) -> None:
    """Raise if a .txt file is named like ``data_file``, has its header or looks like a table."""
    prefix = _read_prefix(file)
    lines = prefix.splitlines()[:2]
    counts = [[line.count(delimiter) for delimiter in b",;\t|"] for line in lines]
    is_delimited = len(lines) == 2 and any(a == b > 0 for a, b in zip(*counts, strict=True))
    if prefix and (
        is_delimited
        or prefix.startswith(_PARQUET_MAGIC)
        or _get_name_pattern(file) == _get_name_pattern(data_file)
        or lines[:1] == _read_prefix(data_file).splitlines()[:1]
    ):
        raise DataError(
            f"{file.url} may contain data, but its suffix differs from that of {data_file.url}. "
            "Give it the suffix of the data files, or start its name with '_' to exclude it."
        )


def _get_name_pattern(file: InputFile) -> str:
    """Return the base name without numbers and suffixes: 'part-' for part-07.csv."""
    return re.sub(r"\d+|\..*", "", file.name.rpartition("/")[2])


def _read_prefix(file: InputFile) -> bytes:
    return file.read_with(lambda stream: stream.read(1 << 16))


def _check_not_in_table(
    paths: list[str], fs: AbstractFileSystem | None, listed_directory: str | None, listing: _Listing
) -> None:
    """Refuse ``paths`` in a Delta, Iceberg or Hudi table, which keeps removed files on disk.

    A remote ``listing`` is complete below ``listed_directory``, which saves requests.
    """
    parents = {path.rpartition("/")[0] for path in paths}
    if fs is None:
        parents |= {os.path.realpath(parent) for parent in parents}
    directories = {str(d) for p in parents for d in PurePosixPath(p, "file").parents} - {"."}
    unlisted = sorted(directories)
    if fs and listed_directory:
        unlisted = [d for d in unlisted if not f"{d}/".startswith(f"{listed_directory}/")]
    probed = map_concurrently(partial(_probe_directory, fs=fs), unlisted, remote=fs is not None)
    for path in [*listing, *(path for paths in probed for path in paths)]:
        match = _TABLE_METADATA.search(path)
        if match and (root := path[: match.start()]) in directories:
            name = _get_format_name(match)
            advice = "Give only the table's root directory, and select rows with --filter."
            if name == "Hudi":
                advice = "Export the current rows to Parquet with a Hudi reader."
            raise DataError(
                f"The input includes files of the {name} table {root}, and only the table's log "
                f"tells which rows are current. {advice}"
            )


def find_table_formats(directory: str, fs: AbstractFileSystem | None) -> set[str]:
    """Return the names of the table formats whose metadata is directly in ``directory``."""
    if fs:
        fs.invalidate_cache()  # a cached listing would hide the newest commit
    start = len(directory.rstrip("/"))
    matches = (_TABLE_METADATA.match(path, start) for path in _probe_directory(directory, fs))
    return set(map(_get_format_name, filter(None, matches)))


def _get_format_name(match: re.Match[str]) -> str:
    return next(name for name, text in match.groupdict().items() if text)


def _probe_directory(directory: str, fs: AbstractFileSystem | None) -> list[str]:
    # A web server can answer any URL, so probing it proves nothing.
    if fs and "http" in fs.protocol:
        return []
    url = directory if fs is None else fs.unstrip_protocol(directory)
    return run_storage_operation(partial(_list_metadata, directory, fs), url, fs)


def _list_metadata(directory: str, fs: AbstractFileSystem | None) -> list[str]:
    fs = fs or fsspec.filesystem("file")
    paths: list[str] = []
    for name in ("_delta_log", ".hoodie", "metadata"):
        path = f"{directory.rstrip('/')}/{name}"
        # Credentials are often limited to a prefix, which excludes its ancestors.
        with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
            if fs.info(path)["type"] == "directory":
                paths += fs.ls(path, detail=False) if name == "metadata" else [f"{path}/"]
    return paths
