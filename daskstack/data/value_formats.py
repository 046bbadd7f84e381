"""The text formats of numbers, booleans and dates. Every input type is parsed with these."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# In a target, only these are missing values: "None" or "-" can be a class.
MISSING_LABELS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
_MISSING_VALUES = (*MISSING_LABELS, "", "na", "NAN", "NaT", "Null", "None", "none", "-", "?", ".")
# Arrow compiles a pattern on every call, which dominates below this size.
_MAX_BYTES_FOR_PYTHON_REGEX = 4096
_get_cached_array = cache(pa.array)

_GROUP_SEPARATOR = "[ '\u2019\u00a0\u202f\u2009]"
_MINUS_SIGN = "\u2212"
_EXPONENT = r"([eE][-+]?\d+)?"
_FLOAT = rf"[-+]?((\d+(\.\d*)?|\.\d+){_EXPONENT}|(?i:inf(inity)?))"
_YES_OR_NO = r"(?i:true|false|yes|no|[tfyn]|[01](\.0)?)"
_24_HOUR_TIME = r"\d\d?:\d\d(:\d\d(\.\d{1,9})?)?"
_12_HOUR_TIME = r"(0?[1-9]|1[0-2]):\d\d(:\d\d)? ?(?i:[ap]m)"
_OPTIONAL_TIME = f"(,?[T ]({_24_HOUR_TIME}|{_12_HOUR_TIME}))?"
_UTC_OFFSET = r" ?(Z|UTC|[-+]\d\d(:?\d\d)?)"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_ZONED_TIME = f"{_YEAR_FIRST}[T ]{_24_HOUR_TIME}{_UTC_OFFSET}"
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d{4}"
_MONTH_NAMES = (
    *("jan(uary)?", "feb(ruary)?", "mar(ch)?", "apr(il)?", "may", "june?", "july?", "aug(ust)?"),
    *("sep(t|tember)?", "oct(ober)?", "nov(ember)?", "dec(ember)?"),
)
_MONTH_NAME = rf"(?i:{'|'.join(_MONTH_NAMES)})\.?"
_NAMED_MONTH = rf"(\d\d?[- ]{_MONTH_NAME}|{_MONTH_NAME} \d\d?),?[- ]\d{{4}}"

Substitutions = tuple[tuple[str, str], ...]
_TO_ISO: Substitutions = (
    (r"^(\d+)[-/.](\d+)[-/.]", r"\1-\2-"),
    (r"^(\d+)-(\d)-", r"\1-0\2-"),
    (r"^(\d+-\d+)-(\d)($|[T ])", r"\1-0\2\3"),
    (r"[T ](\d):", r" 0\1:"),
    (r"(\.\d{6})\d+", r"\1"),
)
_TO_24_HOURS: Substitutions = (
    (r"(\d),([T ]\d\d?:)", r"\1\2"),
    (r"(?i)[T ]12(:[\d:]+) ?am$", r" 00\1"),
    *((rf"(?i)[T ]0?{hour}(:[\d:]+) ?pm$", rf" {hour + 12}\1") for hour in range(1, 12)),
    (r"(?i) ?[ap]m$", ""),
)
_FROM_YES_OR_NO = (("(?i)^[ty1].*", "1"), ("(?i)^[fn0].*", "0"))
_FROM_ZONED_TIME = (*_TO_ISO, (" ?UTC$", "Z"), (" ([-+Z])", r"\1"))
_FROM_DAY_FIRST = (*_TO_24_HOURS, (r"^(\d+)\D+(\d+)\D+(\d+)", r"\3-\2-\1"), *_TO_ISO)
_FROM_MONTH_FIRST = (*_TO_24_HOURS, (r"^(\d+)\D(\d+)\D(\d+)", r"\3-\1-\2"), *_TO_ISO)
_FROM_NAMED_MONTH = (
    (r"^(\pL+)\.? (\d+)", r"\2 \1"),
    *((f"(?i){month}", str(number)) for number, month in enumerate(_MONTH_NAMES, 1)),
    *_FROM_DAY_FIRST,
)


@dataclass(frozen=True)
class ValueFormat:
    """A pattern, and the substitutions that turn a match into text that Arrow can cast."""

    name: str  # stored in saved models
    kind: str
    type: pa.DataType
    pattern: str
    substitutions: Substitutions = ()
    # A format that matches some of the same text and parses it to other values.
    conflicts_with: str = ""

    @property
    def convention(self) -> str:
        """The decimal mark or field order, which all columns of a file share."""
        return self.name.removesuffix(" with time")

    def parse_text(self, cells: pa.Array) -> pa.Array:
        if self.kind == "text":
            return cells
        markers = MISSING_LABELS if self.kind == "label" else _MISSING_VALUES
        cells = replace_with_null(cells, _is_marker(cells, markers))
        if not self.substitutions:
            return cells.cast(self.type)
        if self.kind == "date":
            with suppress(pa.ArrowInvalid):  # ISO dates need no substitutions.
                return cells.cast(self.type)
        distinct = text = pc.unique(cells)
        for pattern, replacement in self.substitutions:
            text = pc.replace_substring_regex(text, pattern, replacement)
        return text.cast(self.type).take(pc.index_in(cells, distinct))

    def find_mismatch(self, values: pa.Array) -> int | None:
        """Return the index of the first of `values` that does not have this format."""
        if len(values) and not re.fullmatch(self.pattern, values[0].as_py()[:256], re.ASCII):
            return 0
        if not (matches := match_pattern(values, self.pattern)).all():
            return int(matches.argmin())
        if self.type == pa.float64() or self._can_parse(values):
            return None
        low, high = 0, len(values)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._can_parse(values[low:middle]) else (low, middle)
        return low

    def _can_parse(self, values: pa.Array) -> bool:
        try:
            self.parse_text(values)
        except pa.ArrowInvalid:
            return False
        return True


def _create_decimal_format(name: str, point: str, group: str, conflicts_with: str) -> ValueFormat:
    whole = rf"(\d+|[1-9]\d{{0,2}}(({group}|{_GROUP_SEPARATOR})\d{{3}})+)"
    pattern = rf"[-+{_MINUS_SIGN}]?(({whole}({point}\d*)?|{point}\d+){_EXPONENT}|(?i:inf(inity)?))"
    substitutions = (f"{group}|{_GROUP_SEPARATOR}", ""), (point, "."), (_MINUS_SIGN, "-")
    return ValueFormat(name, "number", pa.float64(), pattern, substitutions, conflicts_with)


def _create_date_formats(
    name: str, pattern: str, substitutions: Substitutions, conflicts_with: str = ""
) -> list[ValueFormat]:
    """Return the format of dates alone, and that of dates with an optional time of day."""
    date = ValueFormat(name, "date", pa.date32(), pattern, substitutions, conflicts_with)
    timestamp = replace(date, type=pa.timestamp("us"), pattern=pattern + _OPTIONAL_TIME)
    conflicts_with = conflicts_with and f"{conflicts_with} with time"
    return [date, replace(timestamp, name=f"{name} with time", conflicts_with=conflicts_with)]


TEXT = ValueFormat("text", "text", pa.string(), "(?s:.*)")
LABEL = ValueFormat("label", "label", pa.string(), "(?s:.*)")

# Within a kind, the first format that matches a whole column is used.
_FORMATS = (
    TEXT,
    LABEL,
    ValueFormat("plain integer", "key", pa.int64(), r"0|-?[1-9]\d*"),
    ValueFormat("integer", "number", pa.int64(), r"-?\d+"),
    ValueFormat("float", "number", pa.float64(), _FLOAT),
    _create_decimal_format("decimal point", r"\.", ",", "decimal comma"),
    _create_decimal_format("decimal comma", ",", r"\.", "decimal point"),
    ValueFormat("true or false", "boolean", pa.bool_(), "(?i:true|false)"),
    ValueFormat("yes or no", "boolean", pa.bool_(), _YES_OR_NO, _FROM_YES_OR_NO),
    *_create_date_formats("year-month-day", _YEAR_FIRST, (*_TO_24_HOURS, *_TO_ISO)),
    ValueFormat("zoned time", "date", pa.timestamp("us", "UTC"), _ZONED_TIME, _FROM_ZONED_TIME),
    *_create_date_formats("day-month-year", _YEAR_LAST, _FROM_DAY_FIRST, "month-day-year"),
    *_create_date_formats("month-day-year", _YEAR_LAST, _FROM_MONTH_FIRST, "day-month-year"),
    *_create_date_formats("named month", _NAMED_MONTH, _FROM_NAMED_MONTH),
    ValueFormat("year-month", "date", pa.date32(), r"(19|20)\d\d-\d\d", (("^(.+)$", r"\1-01"),)),
)
VALUE_FORMATS = {value_format.name: value_format for value_format in _FORMATS}


def get_value_formats(kind: str | None) -> list[ValueFormat]:
    """Return the formats of `kind`, or for None those that type inference considers."""
    if kind is None:
        return [f for f in _FORMATS if f.kind in ("number", "date") or f.name == "true or false"]
    return [value_format for value_format in _FORMATS if value_format.kind == kind]


def drop_missing(cells: pa.Array) -> pa.Array:
    """Return the cells that are neither null nor a marker of a missing value."""
    return cells.filter(pc.invert(_is_marker(cells, _MISSING_VALUES))).drop_null()


def replace_with_null(text: pa.Array, mask: pa.Array) -> pa.Array:
    """With a null scalar instead of an array, older pyarrow corrupts sliced text (GH-49410)."""
    return pc.if_else(mask, pa.nulls(len(text), text.type), text)


def match_pattern(values: pa.Array, pattern: str) -> np.ndarray:
    """Return whether each value matches in full. `pattern` must be valid for `re` and RE2."""
    if values.nbytes <= _MAX_BYTES_FOR_PYTHON_REGEX:
        fullmatch = re.compile(pattern, re.ASCII).fullmatch
        return np.array([fullmatch(value) is not None for value in values.to_pylist()], bool)
    return pc.match_substring_regex(values, f"^({pattern})$").to_numpy(zero_copy_only=False)


def _is_marker(cells: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    return pc.is_in(cells, _get_cached_array(markers, cells.type))
