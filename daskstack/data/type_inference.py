"""Inferring the type of a text column from all of its values, or reporting why that is unsafe.

CSV cells and the text columns of frames and Parquet files go through the same profile.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from daskstack.data.value_formats import (
    TEXT,
    VALUE_FORMATS,
    ValueFormat,
    drop_missing,
    get_value_formats,
    match_pattern,
)
from daskstack.errors import DataError

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[^\d\s,.-]{0,7}\.?"
_SPACE_OR_CURRENCY = " \u00a0\u2009\u202f$\u00a2-\u00a5\u20a0-\u20c0"
_CURRENCY_CODE = "(EUR|USD|GBP|CHF)?"
_DIGITS = "(\\d+([.,'\u2019]\\d+|[ \u00a0\u2009\u202f]\\d{3})*\\.?|[.,]\\d+)([eE][-+]?\\d+)?"
# Text that a reader would take for a number or a date, whether or not it parses safely.
_LOOSE_PATTERNS = {
    "date": r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?\.?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(,?[T ]\d.*)?",
    "number": f"'?[-+(\u2212{_SPACE_OR_CURRENCY}]{{0,4}}{_CURRENCY_CODE} ?{_DIGITS}"
    f"[-)%{_SPACE_OR_CURRENCY}]{{0,4}}{_CURRENCY_CODE}",
}
# A value that matches the key also matches these, so they need no test.
_IMPLIED_FORMATS = {
    "integer": ("float", "decimal point", "decimal comma"),
    "float": ("decimal point",),
}
_FIXES = {
    "number": "Write it as a plain number like 1234.5, or leave it blank",
    "boolean": "Write it as true or false, or leave it blank",
    "date": "Write dates like 2024-01-31 or 2024-01-31 12:00:00, all with or all without a UTC "
    "offset, or leave them blank",
}
_CATEGORICAL_HINT = "declare it categorical (categorical=, --categorical)"


class Example(NamedTuple):
    """A value to quote in an error message."""

    value: str
    rank: int  # orders the examples of one column by first occurrence
    origin: Any = None


@dataclass
class TextProfile:
    """The formats that some values of a column match. Profiles of consecutive rows add up."""

    kind: str | None  # the required kind, or None to infer it
    value_count: int = 0
    # The first example of each finding: a format's name where a value does not match it,
    # "conflict:<name>" where it parses differently from its counterpart, "padded" and "long".
    examples: dict[str, Example] = field(default_factory=dict)
    loose_match_counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_cells(cls, cells: pa.Array, kind: str | None, origin: Any = None) -> TextProfile:
        values, counts = drop_missing(cells).value_counts().flatten()
        counts = counts.to_numpy()
        profile = cls(kind, int(counts.sum()))
        for finding, index in _inspect_values(values, kind).items():
            profile.examples[finding] = Example(values[index].as_py(), index, origin)
        if matching := profile.matching_formats:
            profile.loose_match_counts[matching[0].kind] = profile.value_count
        else:
            for loose_kind in _LOOSE_PATTERNS.keys() & ({kind} if kind else _LOOSE_PATTERNS):
                is_match = match_pattern(values, _LOOSE_PATTERNS[loose_kind])
                profile.loose_match_counts[loose_kind] = int(counts[is_match].sum())
        return profile

    def __add__(self, other: TextProfile) -> TextProfile:
        later = {
            finding: example._replace(rank=example.rank + self.value_count)
            for finding, example in other.examples.items()
            if finding not in self.examples
        }
        counts = self.loose_match_counts + other.loose_match_counts
        value_count = self.value_count + other.value_count
        return TextProfile(self.kind, value_count, self.examples | later, counts)

    @property
    def matching_formats(self) -> list[ValueFormat]:
        return [f for f in get_value_formats(self.kind) if f.name not in self.examples]

    @property
    def proven_convention(self) -> str | None:
        """The decimal mark or date order, if these values rule out the alternative."""
        proven = (f for f in self.matching_formats if f.conflicts_with in self.examples)
        return next((value_format.convention for value_format in proven), None)

    def resolve_format(
        self,
        name: object,
        conventions: Collection[str] = (),
        *,
        allow_text: bool,
        expects_decimal_comma: bool = False,
        describe_example: Callable[[Example], str] = lambda example: f"it has {example.value!r}",
    ) -> ValueFormat:
        """Return the column's format. `conventions` decide between formats that both match."""
        matching, examples = self.matching_formats, self.examples
        if "padded" in examples and "long" not in examples and matching and "integer" in examples:
            raise DataError(
                f"Column {name!r} holds decimal numbers, but {describe_example(examples['padded'])}"
                f", which looks like a code. Remove leading zeros, or {_CATEGORICAL_HINT}."
            )
        if "padded" in examples or "long" in examples:
            return TEXT
        if not matching:
            kind = self.kind or max(_LOOSE_PATTERNS, key=self.loose_match_counts.__getitem__)
            if allow_text and 2 * self.loose_match_counts[kind] < self.value_count:
                return TEXT
            # The format that matches the longest prefix is the intended one.
            mismatches = [examples[value_format.name] for value_format in get_value_formats(kind)]
            detail = describe_example(max(mismatches, key=lambda example: example.rank))
            hint = f"; if the column holds codes, {_CATEGORICAL_HINT}" if allow_text else ""
            verb = "seems to" if allow_text else "should"
            raise DataError(
                f"Column {name!r} {verb} hold {kind}s, but {detail}. {_FIXES[kind]}{hint}."
            )
        first = matching[0]
        if first.name == "float" and (expects_decimal_comma or "decimal comma" in conventions):
            first = VALUE_FORMATS["decimal point"]  # 1.234 can then mean 1234
        conflict = examples.get(f"conflict:{first.name}")
        if conflict is None or first.conflicts_with in examples:
            return matching[0]
        candidates = first, VALUE_FORMATS[first.conflicts_with]
        if len(chosen := [f for f in candidates if f.convention in conventions]) == 1:
            return chosen[0]
        readings = [str(f.parse_text(pa.array([conflict.value]))[0].as_py()) for f in candidates]
        raise DataError(
            f"Column {name!r} is ambiguous: {describe_example(conflict)}, which could be "
            f"{' or '.join(readings)}. {_FIXES[first.kind]}."
        )


def _inspect_values(values: pa.Array, kind: str | None) -> dict[str, int]:
    """Return the index of the first example of each finding of `TextProfile.examples`."""
    findings: dict[str, int] = {}
    implied: set[str] = set()
    formats = get_value_formats(kind)
    for value_format in formats:
        if value_format.name in implied:
            continue
        if (index := value_format.find_mismatch(values)) is None:
            implied.update(_IMPLIED_FORMATS.get(value_format.name, ()))
        else:
            findings[value_format.name] = index
    is_integer = formats[0].kind == "number" and "integer" not in findings
    for value_format in [] if is_integer else formats:
        name, other_name = value_format.name, value_format.conflicts_with
        if other_name and not findings.keys() & {name, other_name}:
            parsed = (VALUE_FORMATS[each].parse_text(values) for each in (name, other_name))
            is_different = pc.not_equal(*parsed).to_numpy(zero_copy_only=False)
            if is_different.any():
                findings[f"conflict:{name}"] = int(is_different.argmax())
    if kind is None:
        # Leading zeros, and more digits than an int64 holds, mark identifiers.
        if (is_padded := match_pattern(values, r"0\d+")).any():
            findings["padded"] = int(is_padded.argmax())
        long_values = values[:0] if is_integer else values.filter(match_pattern(values, r"\d{19,}"))
        if VALUE_FORMATS["integer"].find_mismatch(long_values) is not None:
            findings["long"] = 0
    return findings
