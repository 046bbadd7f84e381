"""Row filters such as ``year >= 2020``, evaluated with Arrow's compute functions."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskstack.data.value_formats import VALUE_FORMATS
from daskstack.errors import DataError, SettingError
from daskstack.io.column_types import FileColumn, cast_column, get_value_type, is_text

# Possessive quantifiers and the look-behind keep the matching time linear in the text's length.
_QUOTED = r"""'(?:[^']|'')*+'|"(?:[^"]|"")*+"|`[^`]*+`"""
_FILTER = re.compile(
    rf"""(?P<column>{_QUOTED}|[^<>=!]+?)(?<!\s)
    (?: \s*+(?P<operator>[<>=!]=|<>|[<>=])\s*+(?P<value>{_QUOTED}|[^<>=!'"][^<>=]*+)
      | \s++(?P<membership>(?:not\s++)?in)\s*+[(\[](?P<items>.++)(?<=[)\]])
      | \s++(?P<null_test>is\s++(?:not\s++)?null)
    )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_ITEM = re.compile(rf"""\s*+({_QUOTED}|[^,'"()][^,()]*+)\s*+(?:,\s*+|\Z)""")
_SYNONYMS = {"=": "in", "==": "in", "!=": "not in", "<>": "not in"}
_COMPARISONS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_SYNTAX_HINT = (
    'Write one condition per filter, like "year >= 2020", "origin == \'JFK\'", '
    '"store in (1, 2)" or "x is not null"; rows must satisfy all filters.'
)


@dataclass(frozen=True)
class Filter:
    """One condition. As in SQL, a missing value satisfies only ``is null``."""

    text: str
    column: str
    operator: str
    literals: tuple[str, ...]
    is_numeric: bool = False
    values: tuple[pa.Scalar, ...] = ()

    def pad_literals(self, width: int) -> Filter:
        """Zero-pad integer literals to ``width`` digits, so that month 7 matches '07'."""
        if self.is_numeric and all(text.isdigit() and len(text) <= width for text in self.literals):
            literals = tuple(text.zfill(width) for text in self.literals)
            return replace(self, literals=literals, is_numeric=False)
        return self

    def bind_column(self, column: FileColumn) -> Filter:
        """Return this filter with its literals parsed as values of ``column``."""
        if column.type is None:
            raise DataError(f"The filter {self.text!r} cannot be applied. {column.error}")
        type_ = get_value_type(column.type)
        if is_text(type_) and self.is_numeric and self.operator in _COMPARISONS:
            raise SettingError(
                f"The filter {self.text!r} compares a number with column {self.column!r}, which "
                "contains text. Quote the value to compare in lexicographic order."
            )
        try:
            values = tuple(_parse_literal(literal, column.type) for literal in self.literals)
            return replace(self, values=values)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            example = "true or false" if pa.types.is_boolean(type_) else "12 or 0.5"
            if pa.types.is_temporal(type_):
                example = "2024-01-31 or '2024-01-31 12:00'"
            raise SettingError(
                f"The filter {self.text!r} does not match the type of column {self.column!r}, "
                f"which contains {type_}. Compare it with values like {example}."
            ) from error

    def compute_mask(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        column = column.cast(get_value_type(column.type))
        is_missing = pc.is_null(column, nan_is_null=True)
        if not self.values:
            return is_missing if self.operator == "is null" else pc.invert(is_missing)
        if self.operator in _COMPARISONS:
            mask = _compare_values(_COMPARISONS[self.operator], column, self.values[0])
        elif len(self.values) > 1 and all(value.type == column.type for value in self.values):
            mask = pc.is_in(column, pa.array(self.values, column.type))
        else:
            mask = reduce(pc.or_, (_compare_values("equal", column, v) for v in self.values))
        mask = pc.invert(mask) if self.operator == "not in" else mask
        return pc.and_not(pc.fill_null(mask, False), is_missing)

    def may_match(self, min_max: pa.Array | None, type_: pa.DataType) -> bool:
        """Return whether a row group with these statistics can contain a matching row.

        pyarrow.dataset's own pruning drops matching decimals and ignores categoricals.
        """
        if min_max is None or not self.values or self.operator == "not in":
            return True
        try:
            bounds = cast_column(pa.chunked_array([min_max]), get_value_type(type_))
        except pa.ArrowInvalid:
            return True
        if pc.any(pc.is_null(bounds, nan_is_null=True)).as_py():
            return True
        if self.operator in _COMPARISONS:
            return pc.any(self.compute_mask(bounds)).as_py()
        return any(
            _compare_values("less_equal", bounds, value)[0].as_py()
            and _compare_values("greater_equal", bounds, value)[1].as_py()
            for value in self.values
        )


def parse_filter(text: str) -> Filter:
    match = _FILTER.fullmatch(text.strip())
    items = match["items"][:-1] if match and match["items"] else ""
    if match is None or (match["membership"] and not re.fullmatch(f"(?:{_ITEM.pattern})++", items)):
        raise SettingError(f"The filter {text!r} has invalid syntax. {_SYNTAX_HINT}")
    operator = match["operator"] or match["membership"] or match["null_test"]
    operator = " ".join(operator.lower().split())
    literals = [match["value"]] if match["value"] else [i.rstrip() for i in _ITEM.findall(items)]
    unquoted = [token for token in (match["column"], *literals) if not re.fullmatch(_QUOTED, token)]
    if any(re.search(r"\s(and|or|&&?|\|\|?)\s", token, re.I) for token in unquoted):
        raise SettingError(f"The filter {text!r} joins conditions or lacks quotes. {_SYNTAX_HINT}")
    if any(literal.lower() == "null" for literal in literals):
        raise SettingError(f"The filter {text!r} compares with null. Write 'is null' instead.")
    is_numeric = all(re.fullmatch(r"[-+]?\d++(\.\d++)?", literal) for literal in literals)
    column, *literals = map(_strip_quotes, (match["column"], *literals))
    return Filter(text, column, _SYNONYMS.get(operator, operator), tuple(literals), is_numeric)


def _strip_quotes(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if re.fullmatch(_QUOTED, token) else token


def _parse_literal(literal: str, type_: pa.DataType) -> pa.Scalar:
    if frequency := getattr(type_, "freq", None):
        return pa.scalar(pd.Period(literal, frequency).ordinal)
    text, type_ = pa.array([literal]), get_value_type(type_)
    if pa.types.is_timestamp(type_) or pa.types.is_date(type_):
        zone, zoned_format = getattr(type_, "tz", None), VALUE_FORMATS["zoned time"]
        if zone and zoned_format.find_mismatch(text) is None:
            return zoned_format.parse_text(text).cast(pa.timestamp("us", zone))[0]
        local_time = text.cast(pa.timestamp("us"))
        return (pc.assume_timezone(local_time, zone) if zone else local_time)[0]
    with suppress(pa.ArrowInvalid):
        return text.cast(type_)[0]
    # An integer column can be compared with a fraction, or with a value outside its range.
    return text.cast(pa.float64() if pa.types.is_integer(type_) else type_)[0]


def _compare_values(function: str, column: pa.ChunkedArray, value: pa.Scalar) -> pa.ChunkedArray:
    return pc.call_function(function, [column.cast(value.type, safe=False), value])
