"""Parsing a CSV file: its header, and byte ranges of records that workers read independently."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, InvalidRow, ParseOptions, ReadOptions, read_csv

from daskstack.data.value_formats import VALUE_FORMATS, replace_with_null
from daskstack.errors import DataError
from daskstack.io import stream_cache
from daskstack.io.column_types import FileColumn
from daskstack.io.storage import InputFile

# A tie goes to the earlier one, because a decimal comma also splits every line alike.
_DELIMITERS = "\t;|,"
_MAX_TITLE_ROWS = 30
_SAMPLE_ROWS = 100
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
NumberedRow = tuple[int, list[str]]  # the number of a row's last line, and its cells
SAMPLE_BYTES = 1 << 20
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
DAMAGED_FILE_HINT = "If it is truncated or damaged, write it again or move it away."


@dataclass(frozen=True)
class CsvHeader:
    delimiter: str
    names: tuple[str, ...]  # "" for a column without a name
    byte_count: int  # up to the first record
    line_count: int
    # The writer puts spaces around its delimiters, so they are not part of the values.
    is_padded: bool


def read_header(file: InputFile) -> CsvHeader | None:
    """Return the header of `file`, or None if the file is blank."""
    sample = file.run_read(lambda: _read_first_lines(file), DAMAGED_FILE_HINT)
    _check_encoding(sample, file.url, 0)
    lines = sample.splitlines(keepends=True)
    rows_by_delimiter = {d: list(islice(iter_rows(lines, d), _SAMPLE_ROWS)) for d in _DELIMITERS}
    shapes = {delimiter: _find_table_shape(rows) for delimiter, rows in rows_by_delimiter.items()}
    # If no delimiter yields a table, the file has one column and the comma is the default.
    delimiter = max(shapes, key=lambda candidate: shapes[candidate][0] or (candidate == ",") / 2)
    rows, width = rows_by_delimiter[delimiter], shapes[delimiter][1]
    if not rows:
        return None
    rows = _align_trailing_delimiters(rows, width)
    max_filled = max(sum(map(bool, cells)) for _, cells in rows if len(cells) == width)
    line, names = next(row for row in rows if not _is_title(row[1], width, max_filled))
    if _is_record(names, follows_title=line > rows[0][0]) or line > _MAX_TITLE_ROWS:
        raise DataError(
            f"Line {line} of {file.url} is the first with as many cells as the lines below it, but "
            f"it holds values, not column names: {', '.join(names[:5])}. "
            "Start the file with a line that has one name for each column."
        )
    unquoted = re.sub(rb'"[^"]*"', b"_", lines[line - 1])
    is_padded = any(pad.encode() in unquoted for pad in (delimiter + " ", " " + delimiter))
    return CsvHeader(delimiter, tuple(names), sum(map(len, lines[:line])), line, is_padded)


def _read_first_lines(file: InputFile) -> bytes:
    with open_decompressed(file) as stream:
        sample = stream.read(SAMPLE_BYTES)
        # The last line is completed, since a wide header can exceed the sample.
        while len(more := stream.read(SAMPLE_BYTES)) == SAMPLE_BYTES and count_lines(sample) < 2:
            sample += more
        return sample[: find_line_end(sample, len(sample)) + 1] if more else sample


def _check_encoding(data: bytes, url: str, line_offset: int) -> None:
    try:
        data.decode()
        offset = data.find(b"\0")
    except UnicodeDecodeError as error:
        offset = error.start
    if offset >= 0:
        raise DataError(
            f"Line {line_offset + count_lines(data[:offset]) + 1} of {url} is not UTF-8 text. "
            "Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
        )


def has_standard_quotes(data: bytes, delimiter: str) -> bool:
    """Return whether every quote in `data` follows RFC 4180, or is inside an unquoted value."""
    ends = re.escape(delimiter) + r"\r\n"
    # Spark's "5\", black" would otherwise pass as two cells, the second with a literal quote.
    stops = ends + '"' if b'\\"' in data else ends
    field = f'(?:"(?:[^"]|"")*"| *(?:[^ "{ends}][^{stops}]*)?)'
    pattern = f"^(?:{field}[{ends}])*{field}$"
    return pc.match_substring_regex(pa.array([data], pa.large_binary()), pattern)[0].as_py()


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def iter_rows(lines: Iterable[bytes], delimiter: str) -> Iterator[NumberedRow]:
    """Yield the non-blank rows with their line numbers, which Arrow's reader does not report."""
    text = (line.decode("utf-8-sig") for line in lines)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells


def _find_table_shape(rows: list[NumberedRow]) -> tuple[int, int]:
    """Return the row count and width of the table that `rows` form. The count is 0 if none."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    for width, row_count in widths.most_common(1):
        # In a tiny file, title lines can outnumber the rows of the table.
        is_tiny_table = row_count > 1 and len(rows) < 10 and len(rows[-1][1]) == width
        if 2 * row_count > len(rows) or is_tiny_table:
            return row_count, width
    return 0, len(rows[0][1]) if rows else 1


def _align_trailing_delimiters(rows: list[NumberedRow], width: int) -> list[NumberedRow]:
    """Resize a header to `width` if only it, or only the records, end with a delimiter."""
    has_empty_column = not any(cells[-1] for _, cells in rows if len(cells) == width)
    return [
        (line, [*cells, ""][:width] if len(cells) >= width - has_empty_column else cells)
        for line, cells in rows
        if not any(cells[width:])
    ]


def _is_title(cells: list[str], width: int, max_filled: int) -> bool:
    """Spreadsheets pad a title with delimiters to the width of the table."""
    return len(cells) != width or (not cells[-1] and 2 * sum(map(bool, cells)) <= max_filled)


def _is_record(cells: list[str], *, follows_title: bool) -> bool:
    cells = [cell for cell in cells if cell]
    if cells == [str(index) for index in range(len(cells))] and not follows_title:
        return False  # pandas' default column names
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    are_years = all(len(number) == 4 and number.isdigit() for number in numbers)
    return len(numbers) == len(cells) or (follows_title and not are_years)


@dataclass(frozen=True)
class CsvFragment:
    """A range of a file's decompressed bytes, preceded by `line_offset` lines."""

    file: InputFile
    header: CsvHeader
    start: int
    length: int
    line_offset: int
    is_last: bool

    @property
    def nbytes(self) -> int:
        return 2 * (self.length + self.header.byte_count)

    @property
    def extent(self) -> object:
        return self.start, self.length

    def read(self, columns: Sequence[FileColumn], verbatim: Collection[str]) -> pa.Table:
        """Return typed columns. Text columns that are named in `verbatim` keep their whitespace."""
        table, arrays = read_cells({column.name for column in columns}, self), {}
        for column in columns:
            is_verbatim = column.name in verbatim and column.storage_type == pa.string()
            cells = clean_cells(table[column.name], not is_verbatim or self.header.is_padded)
            value_format = VALUE_FORMATS["text" if is_verbatim else column.value_format]
            arrays[column.name] = value_format.parse_text(cells)
        return pa.table(arrays) if arrays else table

    def read_bytes(self) -> bytes:
        return self.file.run_read(self._read_range, DAMAGED_FILE_HINT)

    def _read_range(self) -> bytes:
        if not _get_codec(self.file):
            with self.file.open() as stream:
                stream.seek(self.start)
                return stream.read(self.length)
        cached = stream_cache.take_stream(self.file, self.start)
        position, stream = cached or (0, open_decompressed(self.file))
        for offset in range(position, self.start, SAMPLE_BYTES):
            stream.read(min(SAMPLE_BYTES, self.start - offset))
        data = stream.read(self.length)
        if not self.is_last:
            stream_cache.store_stream(self.file, self.start + self.length, stream)
        return data


def find_line_end(data: bytes, stop: int) -> int:
    offset = data.rfind(b"\n", 0, stop)
    return offset if offset >= 0 or b"\n" in data else data.rfind(b"\r", 0, stop)


def _get_codec(file: InputFile) -> str | None:
    return _CODECS.get(file.name.rpartition(".")[2].lower())


def open_decompressed(file: InputFile) -> Any:
    stream, codec = file.open(sequential=True), _get_codec(file)
    return pa.CompressedInputStream(stream, codec) if codec else stream


def clean_cells(cells: pa.ChunkedArray, should_trim: bool = True) -> pa.Array:
    """Return the cells with null for the empty ones."""
    text = cells.combine_chunks()
    text = pc.utf8_trim_whitespace(text) if should_trim else text
    return replace_with_null(text, pc.equal(text, ""))


def read_cells(names: set[str], fragment: CsvFragment) -> pa.Table:
    """Return the raw text of those of `names` that the fragment has."""
    header, url, data = fragment.header, fragment.file.url, fragment.read_bytes()
    _check_encoding(data, url, fragment.line_offset)
    data = _standardize_quotes(data, fragment) + b"\n"
    positions = {name: str(index) for index, name in enumerate(header.names) if name in names}
    # Arrow reads every column if none is named.
    types = dict.fromkeys(positions.values() or ["0"], pa.string())
    invalid_rows: list[InvalidRow] = []

    def handle_invalid_row(row: InvalidRow) -> str:
        if row.text.strip(" \t" + header.delimiter):
            invalid_rows.append(row)
        return "error" if invalid_rows else "skip"

    all_positions = [str(index) for index in range(len(header.names))]
    try:
        table = read_csv(
            pa.BufferReader(data),
            ReadOptions(column_names=all_positions, use_threads=False, block_size=len(data)),
            ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                invalid_row_handler=handle_invalid_row,
            ),
            ConvertOptions(check_utf8=False, column_types=types, include_columns=list(types)),
        )
    except pa.ArrowInvalid as error:
        if not invalid_rows:
            raise DataError(f"{url} cannot be parsed as CSV: {error}") from error
        row = invalid_rows[0]
        match = re.search(rb"(?<![^\r\n])%s[\r\n]" % re.escape(row.text.encode()), data)
        line = fragment.line_offset + count_lines(data[: match.start() if match else 0]) + 1
        comparison = "fewer" if row.actual_columns < row.expected_columns else "more"
        raise DataError(
            f"Line {line} of {url} has {comparison} cells than the {row.expected_columns} of the "
            f"header. Remove notes and broken rows, and quote values with {header.delimiter!r}."
        ) from None
    return table.rename_columns(list(positions)) if positions else table.select([])


def _standardize_quotes(data: bytes, fragment: CsvFragment) -> bytes:
    """Return `data` with RFC 4180 quoting. Arrow would merge rows at a stray quote, silently."""
    if b'"' not in data or has_standard_quotes(data, fragment.header.delimiter):
        return data
    ends = re.escape(fragment.header.delimiter.encode()) + rb"\r\n"

    def rewrite_field(match: re.Match[bytes]) -> bytes:
        if match["doubled"] is not None:
            return b'"%s"' % match["doubled"]
        if match["escaped"] is not None:
            return b'"%s"' % re.sub(rb'\\(["\\])', rb"\1", match["escaped"]).replace(b'"', b'""')
        line = fragment.line_offset + count_lines(data[: match.start()]) + 1
        raise DataError(
            f"Line {line} of {fragment.file.url} has a quote that is not closed at the end of its "
            'cell. Close it, or write a quote inside a quoted value as "".'
        )

    # Also accepted: spaces around a quoted value, and Spark's backslash escapes.
    doubled = rb'(?P<doubled>(?:[^"]|"")*+)" *(?![^%s])' % ends
    escaped = rb'(?P<escaped>(?:[^"\\]|\\.)*+)" *(?![^%s])' % ends
    return re.sub(rb'(?s)(?<![^%s]) *"(?:%s|%s)?' % (ends, escaped, doubled), rewrite_field, data)
