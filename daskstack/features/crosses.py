"""Discrete features, their crosses, and lookup tables over those crosses, for large tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import xxhash

from daskstack.class_registry import register_dataclass
from daskstack.data.schema import ColumnName
from daskstack.features.base import (
    FeatureCache,
    FeatureTransform,
    UnaryTransform,
    get_source_columns,
)

# A cross with more possible keys is hashed into a table of this many bits.
SLOT_BITS = 20


class _ComparedByContent:
    """Equal copies, as in two members of a loaded stack, share one entry of a `FeatureCache`."""

    @cached_property
    def _content(self) -> tuple[Any, ...]:
        values = (getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
        return tuple(
            xxhash.xxh3_128_intdigest(value.tobytes()) if isinstance(value, np.ndarray) else value
            for value in values
        )

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)


@register_dataclass("discretizer")
@dataclass(frozen=True, eq=False)
class Discretizer(_ComparedByContent, UnaryTransform):
    """Integer codes: 0 for a missing value, and otherwise 1 plus the index of its level."""

    code_count: int
    levels: np.ndarray | None = None  # sorted; a value takes the nearest. None for category codes

    cost = 12.0

    @classmethod
    def from_values(cls, feature: FeatureTransform, values: np.ndarray, max_levels: int) -> Self:
        """Use the distinct `values` as levels or, if there are too many, their quantiles."""
        finite = np.sort(values[np.isfinite(values)]).astype(float)
        if len(levels := np.unique(finite)) > max_levels:
            # Half of the levels are spaced by distinct value, which resolves a long, sparse tail.
            quantiles = (np.arange(max_levels // 2) + 0.5) / (max_levels // 2)
            by_row = finite[(quantiles * len(finite)).astype(int)]
            spare_count = max_levels - len(np.unique(by_row))
            by_value = levels[np.linspace(0, len(levels) - 1, spare_count).astype(int)]
            levels = np.union1d(by_row, by_value)
        return cls(feature, max(1, len(levels)) + 1, levels if len(levels) else np.zeros(1))

    @property
    def byte_levels(self) -> np.ndarray:
        """The value that each code stands for, padded to 256 codes."""
        levels = np.arange(self.code_count - 1.0) if self.levels is None else self.levels
        return np.pad(levels, (1, 255 - len(levels)), constant_values=np.nan)

    def get_shift(self, bit_count: int) -> int:
        """Return the shift that leaves at most ``2**bit_count`` levels. Categories never merge."""
        return 0 if self.levels is None else max(0, (self.code_count - 2).bit_length() - bit_count)

    def compute(self, cache: FeatureCache) -> np.ndarray:
        return self.encode_values(cache(self.input))

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        from daskstack.features import kernels

        if self.levels is None:
            return np.fmax(values + 1, 0).astype(np.int32)
        codes = np.empty(len(values), np.int32)
        kernels.find_bins(np.require(values, float, ["C", "W"]), self._edges, codes)
        return codes

    @cached_property
    def _edges(self) -> np.ndarray:
        assert self.levels is not None
        edges = np.full(1 << (len(self.levels) - 1).bit_length(), np.inf)
        edges[: len(self.levels) - 1] = self.levels[:-1] / 2 + self.levels[1:] / 2
        return edges


@register_dataclass("cross")
@dataclass(frozen=True)
class Cross:
    """A combination of discrete features, each with ``2**shift`` adjacent codes merged."""

    parts: tuple[Discretizer, ...]
    shifts: tuple[int, ...]

    @property
    def radices(self) -> list[int]:
        pairs = zip(self.parts, self.shifts, strict=True)
        return [((part.code_count - 2) >> shift) + 2 for part, shift in pairs]

    @property
    def slot_count(self) -> int:
        return min(math.prod(self.radices), 1 << SLOT_BITS)

    def compute(self, cache: FeatureCache) -> np.ndarray:
        return self.find_slots([cache(part) for part in self.parts])

    def find_slots(self, codes: Sequence[np.ndarray]) -> np.ndarray:
        """Return each row's index in a table of `slot_count` entries, from its parts' codes."""
        from daskstack.features import kernels

        slots = np.zeros(len(codes[0]), np.int64)
        for part_codes, shift, radix in zip(codes, self.shifts, self.radices, strict=True):
            kernels.append_key_part(
                slots, np.require(part_codes, np.int32, ["C", "W"]), shift, radix
            )
        if math.prod(self.radices) > self.slot_count:
            kernels.hash_keys(slots, SLOT_BITS)
        return slots


@register_dataclass("cross_encoding")
@dataclass(frozen=True, eq=False)
class CrossEncoding(_ComparedByContent, FeatureTransform):
    """A target or frequency encoding of a cross, quantized to one byte per slot."""

    cross: Cross
    table: np.ndarray  # by slot: an index into `levels`
    levels: np.ndarray

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return get_source_columns(self.cross.parts)

    @property
    def cost(self) -> float:
        return 8.0 + 3.0 * len(self.cross.parts)

    def compute(self, cache: FeatureCache) -> np.ndarray:
        return self.levels[self.table[cache(self.cross)]]
