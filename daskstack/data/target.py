"""The target: numbers, or class labels that become codes."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.schema import ColumnName
from daskstack.data.values import (
    BOOLEAN_STRINGS,
    decode_categorical,
    factorize_as_text,
    format_category,
    get_numpy_dtype,
    infer_kind,
    to_floats,
)
from daskstack.errors import DataError
from daskstack.limits import MAX_CLASSES

# Up to this many distinct integers could be classes or a regression target.
_MAX_AMBIGUOUS_INTEGERS = 20
_to_nfc = partial(unicodedata.normalize, "NFC")


@dataclass(frozen=True)
class TargetProfile:
    """A summary of one partition's target. `label_counts` is None above `MAX_CLASSES`."""

    kind: str
    dtype: str
    labelled_count: int
    missing_count: int
    label_counts: dict[Any, int] | None

    @classmethod
    def from_values(cls, values: pd.Series, classify: bool | None) -> TargetProfile:
        present = decode_categorical(values.dropna())
        kind = infer_kind(present) if len(present) else "empty"
        label_counts = None
        if classify is not False and len(counts := present.value_counts(sort=False)) <= MAX_CLASSES:
            labels = counts.index.tolist()
            labels = labels if kind in ("number", "boolean") else list(map(format_category, labels))
            label_counts = dict(zip(labels, counts.tolist(), strict=True))
        dtype = str(get_numpy_dtype(present))
        return cls(kind, dtype, len(present), len(values) - len(present), label_counts)


@register_dataclass("target")
@dataclass(frozen=True)
class Target:
    name: ColumnName
    classes: np.ndarray | None = None

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    def encode_values(self, values: pd.Series) -> np.ndarray:
        """Return non-missing `values` as floats, or as class codes with -1 for unknown classes."""
        if self.classes is None:
            numbers = to_floats(values).astype(np.float64, copy=False)
            if not np.isfinite(numbers).all():
                raise DataError(
                    f"The target {self.name!r} contains infinity. Correct those rows, or leave "
                    "their target empty to skip them."
                )
            return numbers
        codes, text = factorize_as_text(values)
        return self.get_class_codes(text)[codes]

    def require_same_classes(self, fitted: Target) -> None:
        if self.classes is None or fitted.classes is None:
            return
        labels = set(map(format_category, self.classes.tolist()))
        if difference := labels ^ set(map(format_category, fitted.classes.tolist())):
            raise DataError(
                f"The class {min(difference)!r} is in only one of the model and the new rows, "
                "so the weights no longer apply. Fit the stack again."
            )

    def get_class_codes(self, labels: Any) -> np.ndarray:
        assert self.classes is not None
        codes = {format_category(label): code for code, label in enumerate(self.classes.tolist())}
        if codes.keys() in ({"False", "True"}, {"0", "1"}):
            codes |= {"0": 0, "1": 1} | BOOLEAN_STRINGS
        codes = {_to_nfc(label): code for label, code in codes.items()} | codes
        strings = map(format_category, labels)
        return np.array([codes.get(s, codes.get(_to_nfc(s), -1)) for s in strings], dtype=np.int16)


def infer_target(name: ColumnName, parts: Sequence[TargetProfile], classify: bool | None) -> Target:
    """Return the whole table's target. With ``classify=None``, its values decide the task."""
    has_missing = any(part.missing_count for part in parts)
    parts = [part for part in parts if part.labelled_count]
    if not parts:
        raise DataError(f"The target {name!r} is empty in every row, so there is nothing to learn.")
    kinds = {part.kind for part in parts}
    if len(kinds) > 1 and not kinds <= {"number", "boolean"}:
        mixed = " in some partitions and ".join(sorted(kinds))
        raise DataError(f"The target {name!r} is {mixed} in others. Give it one type.")
    labels = sorted({label for part in parts for label in part.label_counts or {}})
    if not kinds & {"number", "boolean"}:
        # The Unicode forms of a label are one class.
        labels = sorted({_to_nfc(label): label for label in labels}.values())
    exceeds_limit = len(labels) > MAX_CLASSES or any(part.label_counts is None for part in parts)
    is_integer = "number" not in kinds or all(float(label).is_integer() for label in labels)
    if classify is None:
        label_count = None if exceeds_limit else len(labels)
        classify = _is_classification(name, kinds, label_count, is_integer)
    if not classify:
        return Target(name)
    if exceeds_limit:
        raise DataError(
            f"The target {name!r} has more than {MAX_CLASSES:,} distinct values, the limit for "
            "classes. Is it an identifier? For a continuous target, use regression."
        )
    if not is_integer:
        raise DataError(
            f"Unknown label type: continuous. The target {name!r} holds fractions or infinity, "
            "not classes. Use regression."
        )
    if len(labels) < 2:
        raise DataError(
            f"The target {name!r} has only one class, {labels[0]!r}. "
            "A classifier needs rows of at least two."
        )
    return Target(name, np.array(labels, dtype=_get_class_dtype(parts, kinds, has_missing)))


def _is_classification(
    name: ColumnName, kinds: set[str], label_count: int | None, is_integer: bool
) -> bool:
    if "number" not in kinds:
        return True
    if label_count is None or not is_integer or label_count > _MAX_AMBIGUOUS_INTEGERS:
        return False
    if label_count <= 2:
        return True
    raise DataError(
        f"The target {name!r} holds {label_count} distinct integers, which could be classes or "
        "a regression target. Pass --task classification or --task regression."
    )


def _get_class_dtype(parts: Sequence[TargetProfile], kinds: set[str], has_missing: bool) -> str:
    if "number" not in kinds:
        return "bool" if kinds == {"boolean"} else "object"
    dtypes = {part.dtype for part in parts}
    # Missing values turn an integer column into floats, but the classes remain integers.
    return "int64" if has_missing or len(dtypes) > 1 or "object" in dtypes else dtypes.pop()
