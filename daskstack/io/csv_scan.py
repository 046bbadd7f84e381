"""Scanning CSV files on the workers, to split them into records and infer each column's type."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from daskstack.data.type_inference import Example, TextProfile
from daskstack.data.value_formats import (
    LABEL,
    TEXT,
    VALUE_FORMATS,
    get_value_formats,
    match_pattern,
)
from daskstack.errors import DataError
from daskstack.io import csv_reader
from daskstack.io.column_types import KINDS, FileColumn
from daskstack.io.csv_reader import CsvFragment, CsvHeader, count_lines, find_line_end, iter_rows
from daskstack.io.partition import ScanOptions, ScanPlan, pack_fragments
from daskstack.io.storage import InputFile, map_concurrently

# A smaller partition costs more to schedule than to read.
_MIN_PARTITION_BYTES = 256 << 10
# Every partition has a fixed cost per column, which fewer bytes do not amortize.
_MIN_BYTES_PER_COLUMN = 4 << 10
# Text that its parsed value does not preserve: a phone number's sign, a code such as 1E3,
# more digits than a float holds, a fraction of a microsecond, or a month without a day.
_LOSSY_TEXT = r"\+\d+|\d+[eE]\d+|-?\d{16,}|-?[0.]*[1-9][\d.]{18,}|.*:\d\d\.\d{7,}.*|\d{4}-\d\d"
_TOTAL_LABEL = re.compile(rb'"?(grand )?totals?:?', re.IGNORECASE)


@dataclass
class _ColumnScan:
    profile: TextProfile
    two_letter_codes: frozenset[str]  # of the target, where NA can be Namibia
    is_lossy: bool = False
    # 1.10 beside 1.1 is a version number, whereas 1.10 beside 1.25 is a price.
    has_trailing_zero: bool = False
    fraction_lengths: frozenset[int] = frozenset()

    def __add__(self, other: _ColumnScan) -> _ColumnScan:
        return _ColumnScan(
            self.profile + other.profile,
            self.two_letter_codes | other.two_letter_codes,
            self.is_lossy or other.is_lossy,
            self.has_trailing_zero or other.has_trailing_zero,
            self.fraction_lengths | other.fraction_lengths,
        )


def read_column_names(file: InputFile) -> Sequence[str]:
    header = csv_reader.read_header(file)
    return [name for name in header.names if name] if header else []


def plan_scan(files: Sequence[InputFile], options: ScanOptions) -> ScanPlan:
    first_names = next(filter(None, map(read_column_names, files)), [])
    if options.columns == set():
        return ScanPlan(first_names, {}, [])
    options.check_header(first_names)
    max_bytes = options.partition_bytes
    if options.min_partitions > 1:
        total_bytes = 2 * sum(file.size for file in files)
        max_bytes = min(max_bytes, total_bytes // (options.min_partitions + 1))
    min_bytes = max(_MIN_PARTITION_BYTES, _MIN_BYTES_PER_COLUMN * len(first_names))
    fragment_bytes = min(options.partition_bytes, max(max_bytes, min_bytes)) // 2 or 1
    splits = options.map_tasks("split_csv", partial(_split_file, fragment_bytes), files)
    fragments = [fragment for _, file_fragments in splits for fragment in file_fragments]
    headers = {fragment.header: fragment.file for fragment in fragments} or {
        header: file for (header, _), file in zip(splits, files, strict=True) if header
    }
    if not headers:
        raise DataError(f"{files[0].url} holds only blank lines. Write or copy it again.")
    names = list({name: None for header in headers for name in header.names if name})
    kinds = {name: options.types.get(name) for name in names if options.includes_column(name)}
    groups = list(pack_fragments(fragments, max_bytes))
    results = options.map_tasks(
        "scan_csv", partial(_scan_fragments, kinds, options.targets), groups
    )
    scans = {
        name: reduce(operator.add, parts)
        for name in kinds
        if (parts := [column_scans[name] for _, column_scans in results if name in column_scans])
    }
    conventions = {scan.profile.proven_convention or "" for scan in scans.values()} - {""}
    conventions |= {
        n for n in options.csv_formats if VALUE_FORMATS[n].conflicts_with not in conventions
    }
    has_semicolons = any(header.delimiter == ";" for header in headers)
    columns = {}
    for header, file in headers.items():
        for name, count in Counter(header.names).items():
            if count > 1 and name in kinds:
                columns[name] = FileColumn.as_duplicated(name, file)
        for name in kinds.keys() - header.names:
            columns[name] = FileColumn.as_missing(name, file)
    for name in [name for name in kinds if name not in columns]:
        columns[name] = _resolve_column(name, scans.get(name), conventions, has_semicolons, options)
    partitions = [(group, rows) for group, (rows, _) in zip(groups, results, strict=True) if rows]
    return ScanPlan(names, columns, partitions, tuple(sorted(conventions)))


def _split_file(fragment_bytes: int, file: InputFile) -> tuple[CsvHeader | None, list[CsvFragment]]:
    """Read the file once, counting quotes and line ends but parsing no cells."""
    if (header := csv_reader.read_header(file)) is None:
        return None, []

    def find_fragments() -> list[CsvFragment]:
        fragments, start, line_offset = [], header.byte_count, header.line_count
        with csv_reader.open_decompressed(file) as stream:
            stream.read(start)
            for data, is_last in _iter_record_chunks(stream, fragment_bytes, header.delimiter):
                if is_last:
                    _check_no_totals_row(data, header.delimiter, file.url)
                fragments.append(CsvFragment(file, header, start, len(data), line_offset, is_last))
                start, line_offset = start + len(data), line_offset + count_lines(data)
        return fragments

    return header, file.run_read(find_fragments, csv_reader.DAMAGED_FILE_HINT)


def _iter_record_chunks(stream: Any, size: int, delimiter: str) -> Iterator[tuple[bytes, bool]]:
    """Yield whole records, and whether they are the last. Trailing empty rows are omitted."""
    blank_bytes, data = b" \t\r\n" + delimiter.encode(), stream.read(size)
    while more := stream.read(size):
        # Empty rows are held back until a record follows them.
        content = data.rstrip(blank_bytes)
        end = _find_record_end(content, delimiter)
        if not end and len(content) > 2 * csv_reader.SAMPLE_BYTES:
            # No record is this long, so a quote is not closed. The parser reports its line.
            end = find_line_end(content, len(content)) + 1
        if end:
            yield data[:end], False
        data = data[end:] + more
    if content := data.rstrip(blank_bytes):
        yield content + b"".join(data[len(content) :].splitlines()[:1]), True


def _find_record_end(data: bytes, delimiter: str) -> int:
    """Return the offset after the last line end that is outside quotes, or 0."""
    end = _find_even_quote_line_end(data)
    if b'"' not in data or (end and csv_reader.has_standard_quotes(data[:end], delimiter)):
        return end
    # Literal or backslash-escaped quotes make the count unreliable, so match cell by cell.
    ends = re.escape(delimiter.encode()) + rb"\r\n"
    cell = rb'(?> *"(?:[^"\\]|\\.)*+" *(?=[%s])| *"(?:[^"]|"")*+" *|(?! *")[^%s]*)' % (ends, ends)
    record = rb"%s(?:%s%s)*+(?:\r\n|\n|\r(?!\Z))" % (cell, re.escape(delimiter.encode()), cell)
    match = re.match(rb"(?s)(?:%s)*+" % record, data)
    return match.end() if match else 0


def _find_even_quote_line_end(data: bytes) -> int:
    stop, quote_count = len(data), data.count(b'"')
    while (offset := find_line_end(data, stop)) >= 0:
        quote_count -= data.count(b'"', offset, stop)
        if quote_count % 2 == 0:
            return offset + 1
        stop = offset
    return 0


def _check_no_totals_row(data: bytes, delimiter: str, url: str) -> None:
    """A spreadsheet's totals row has a label that no other row has, and blank cells."""
    earlier_lines, _, last_line = data.rpartition(b"\n")
    label = _TOTAL_LABEL.match(last_line)
    if label and b"\n" + label[0] not in b"\n" + earlier_lines:
        for _, cells in iter_rows([last_line], delimiter):
            if not all(cells) and _TOTAL_LABEL.fullmatch(cells[0].encode()):
                raise DataError(
                    f"The last line of {url} seems to hold totals, not a record: "
                    f"{last_line.decode()[:60]!r}. Remove it."
                )


def _scan_fragments(
    kinds: dict[str, str | None], targets: Sequence[str], fragments: list[CsvFragment]
) -> tuple[int, dict[str, _ColumnScan]]:
    read = partial(csv_reader.read_cells, {name for name, kind in kinds.items() if kind != "text"})
    tables = map_concurrently(read, fragments, remote=fragments[0].file.is_remote)
    table = pa.concat_tables(tables, promote_options="default")
    scans = {
        name: _scan_column(cells, kinds[name], name in targets, fragments)
        for name, cells in zip(table.column_names, table.columns, strict=True)
    }
    return sum(table.num_rows for table in tables), scans


def _scan_column(
    raw_cells: pa.ChunkedArray, kind: str | None, is_target: bool, fragments: list[CsvFragment]
) -> _ColumnScan:
    cells = csv_reader.clean_cells(raw_cells)
    values = cells.drop_null()
    codes = values.filter(match_pattern(values, "[A-Z]{2}")).unique().tolist() if is_target else []
    scan = _ColumnScan(TextProfile.from_cells(cells, kind, fragments), frozenset(codes))
    if not (formats := scan.profile.matching_formats):
        return scan
    is_padded = any(fragment.header.is_padded for fragment in fragments)
    scan.is_lossy = not is_padded and bool(pc.any(pc.not_equal(raw_cells, cells)).as_py())
    if formats[0].name != "integer":
        scan.is_lossy = scan.is_lossy or bool(match_pattern(values, _LOSSY_TEXT).any())
        offsets = pc.find_substring(values, ".")
        lengths = pc.subtract(pc.binary_length(values), offsets).filter(pc.greater(offsets, -1))
        scan.fraction_lengths = frozenset(lengths.unique().tolist())
    if formats[0].name == "float":
        scan.has_trailing_zero = bool(match_pattern(values, r"[-+]?\d*\.\d+0").any())
    return scan


def _resolve_column(
    name: str,
    scan: _ColumnScan | None,
    conventions: Collection[str],
    has_semicolons: bool,
    options: ScanOptions,
) -> FileColumn:
    kind, value_format = options.types.get(name), TEXT
    if kind != "text" and (scan is None or not scan.profile.value_count):
        kind = kind or "number"
        value_format = next(f for f in get_value_formats(kind) if f.type == KINDS[kind])
    elif scan is not None:
        try:
            value_format = scan.profile.resolve_format(
                name,
                conventions,
                allow_text=kind is None,
                expects_decimal_comma=has_semicolons,
                describe_example=partial(_locate_example, name),
            )
        except DataError as error:
            return FileColumn(name, storage_type=pa.string(), error=str(error))
    if value_format is TEXT and name in options.targets:
        value_format = LABEL
        if scan is not None and scan.two_letter_codes > {"NA"}:
            message = (
                f"In the target {name!r}, 'NA' could be a class or a missing value. To keep it as "
                "a class, name the column with --categorical; otherwise leave those cells blank."
            )
            return FileColumn(name, storage_type=pa.string(), error=message)
    column = FileColumn.from_arrow_type(name, value_format.type, value_format=value_format.name)
    if scan and (scan.is_lossy or (scan.has_trailing_zero and len(scan.fraction_lengths) > 1)):
        return replace(column, storage_type=pa.string())
    return column


def _locate_example(name: str, example: Example) -> str:
    for fragment in example.origin:
        header, lines = fragment.header, fragment.read_bytes().splitlines(keepends=True)
        index = header.names.index(name)
        for line, cells in iter_rows(lines, header.delimiter):
            if cells[index : index + 1] == [example.value]:
                line += fragment.line_offset
                return f"line {line} of {fragment.file.url} has {example.value[:60]!r}"
    return f"{example.origin[0].file.url} has {example.value[:60]!r}"
