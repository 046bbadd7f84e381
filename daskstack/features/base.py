"""Feature transforms: the numeric inputs of the built-in models, computed from input columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.features import Features
from daskstack.data.schema import ColumnName, Schema

MonotoneConstraints = Mapping[ColumnName, int]  # 1 for increasing, -1 for decreasing
_DAY = 86_400
# Part -> (period, phase, unit) in seconds. The Unix epoch is a Thursday.
_CYCLES = {
    "minute": (_DAY, 0, 60),
    "hour": (_DAY, 0, 3_600),
    "weekday": (7 * _DAY, 3 * _DAY, _DAY),
    "season": (365.2425 * _DAY, 0, _DAY),
}


class FeatureCache:
    """Features with the memoized results of transforms, some of which may be `precomputed`."""

    def __init__(
        self, features: Features, precomputed: Mapping[Any, np.ndarray] | None = None
    ) -> None:
        self.features = features
        self._values: dict[Hashable, Any] = dict(precomputed or {})

    def __call__(self, transform: Any) -> np.ndarray:
        if (values := self._values.get(transform)) is None:
            values = self._values[transform] = transform.compute(self)
        return values

    def compute_uncached(self, transform: FeatureTransform) -> np.ndarray:
        """Return the values without memoizing them."""
        values = self._values.get(transform)
        return transform.compute(self) if values is None else values

    def get_or_compute(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]

    def update(self, values: Mapping[FeatureTransform, np.ndarray]) -> None:
        self._values.update(values.items())

    def take(self, rows: slice) -> FeatureCache:
        """Return these rows, with the transform results that are cached so far."""
        transforms = [key for key in self._values if isinstance(key, FeatureTransform)]
        cached = {transform: self._values[transform][rows] for transform in transforms}
        return FeatureCache(self.features.take(rows), cached)

    def to_matrix(self, inputs: Sequence[FeatureTransform]) -> np.ndarray:
        matrix = np.empty((len(self.features), len(inputs)), order="F")
        for index, transform in enumerate(inputs):
            matrix[:, index] = self.compute_uncached(transform)
        return matrix


class FeatureTransform(ABC):
    """Hashable. Equal inputs are computed and binned once for all the models of a stack."""

    @property
    @abstractmethod
    def columns(self) -> tuple[ColumnName, ...]: ...

    @abstractmethod
    def compute(self, cache: FeatureCache) -> np.ndarray:
        """Return one float per row, NaN for missing."""

    @property
    def cost(self) -> float:
        """The estimated nanoseconds per row, excluding the reading of columns."""
        return 0.0

    def is_categorical(self, schema: Schema) -> bool:
        """Return whether the values are unordered category codes."""
        return False

    def get_direction(self, constraints: MonotoneConstraints) -> int | None:
        """Return the sign of a model's dependence on this feature that satisfies `constraints`.

        It is 0 if the feature reads no constrained column, and None if neither sign does.
        """
        return 0 if constraints.keys().isdisjoint(self.columns) else None


@dataclass(frozen=True, eq=False)
class SingleColumnTransform(FeatureTransform):
    name: ColumnName

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return (self.name,)


@register_dataclass("value")
@dataclass(frozen=True)
class RawColumn(SingleColumnTransform):
    def compute(self, cache: FeatureCache) -> np.ndarray:
        return cache.features.get_column(self.name)

    def is_categorical(self, schema: Schema) -> bool:
        return schema.by_name[self.name].is_categorical

    def get_direction(self, constraints: MonotoneConstraints) -> int | None:
        return constraints.get(self.name, 0)


def get_raw_columns(schema: Schema) -> tuple[FeatureTransform, ...]:
    return tuple(RawColumn(name) for name in schema.names)


def aggregate_importances(
    inputs: Sequence[FeatureTransform], importances: np.ndarray
) -> dict[ColumnName, float]:
    """Divide the importance of each transform equally among its source columns."""
    fractions: dict[ColumnName, float] = {}
    total = float(np.sum(importances)) or 1.0
    for transform, importance in zip(inputs, importances, strict=True):
        for name in (columns := transform.columns):
            fractions[name] = fractions.get(name, 0.0) + float(importance) / total / len(columns)
    return fractions


@dataclass(frozen=True, eq=False)
class UnaryTransform(FeatureTransform):
    input: FeatureTransform

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return self.input.columns


@register_dataclass("date_part")
@dataclass(frozen=True)
class DatePart(SingleColumnTransform):
    """A calendar component of a date column, in the column's time zone."""

    # minute (of the day), hour, weekday, season (day of year), day_of_month or day (since 1970)
    part: str

    cost = 25.0

    def compute(self, cache: FeatureCache) -> np.ndarray:
        seconds = cache.get_or_compute(("local", self.name), lambda: self._to_local_seconds(cache))
        if self.part in _CYCLES:
            period, phase, unit = _CYCLES[self.part]
            return np.floor((seconds + phase) % period / unit)
        days = np.floor(seconds / _DAY)
        if self.part == "day":
            return days
        dates = np.nan_to_num(days).astype("datetime64[D]")
        return np.where(np.isnan(days), np.nan, (dates - dates.astype("datetime64[M]")).astype(int))

    def _to_local_seconds(self, cache: FeatureCache) -> np.ndarray:
        seconds = cache(RawColumn(self.name)).astype(float)
        zone = cache.features.schema.by_name[self.name].zone
        if zone is None:
            return seconds
        utc = pd.DatetimeIndex(np.nan_to_num(seconds).astype("datetime64[s]"), tz="UTC")
        return seconds + (utc.tz_convert(zone).tz_localize(None).asi8 - utc.asi8)


@register_dataclass("sum")
@dataclass(frozen=True)
class WeightedSum(FeatureTransform):
    """A weighted sum of features, NaN where any of them is NaN."""

    parts: tuple[FeatureTransform, ...]
    weights: tuple[float, ...]

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return get_source_columns(self.parts)

    @property
    def cost(self) -> float:
        return 2.0 * len(self.parts)

    def compute(self, cache: FeatureCache) -> np.ndarray:
        total = np.zeros(len(cache.features))
        with np.errstate(all="ignore"):
            for part, weight in zip(self.parts, self.weights, strict=True):
                total += np.multiply(cache(part), weight, dtype=float)
        return total

    def get_direction(self, constraints: MonotoneConstraints) -> int | None:
        signs = set()
        for part, weight in zip(self.parts, self.weights, strict=True):
            if (direction := part.get_direction(constraints)) is None:
                return None
            signs.add(direction * int(np.sign(weight)))
        return None if signs >= {1, -1} else sum(signs)


@register_dataclass("ratio")
@dataclass(frozen=True)
class Ratio(FeatureTransform):
    numerator: FeatureTransform
    denominator: FeatureTransform

    cost = 4.0

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return get_source_columns((self.numerator, self.denominator))

    def compute(self, cache: FeatureCache) -> np.ndarray:
        with np.errstate(all="ignore"):
            ratio = np.divide(cache(self.numerator), cache(self.denominator), dtype=float)
        ratio[np.isinf(ratio)] = np.nan
        return ratio


@register_dataclass("band")
@dataclass(frozen=True)
class QuantileBin(UnaryTransform):
    """The bin index of a numeric feature."""

    edges: tuple[float, ...]

    cost = 20.0

    def compute(self, cache: FeatureCache) -> np.ndarray:
        values = cache(self.input)
        return np.where(np.isnan(values), np.nan, np.searchsorted(self.edges, values))

    def get_direction(self, constraints: MonotoneConstraints) -> int | None:
        return self.input.get_direction(constraints)


@register_dataclass("within")
@dataclass(frozen=True)
class RangeImputer(UnaryTransform):
    """Replaces values outside [low, high] with the midpoint of that range."""

    low: float
    high: float

    def compute(self, cache: FeatureCache) -> np.ndarray:
        values = cache(self.input)
        is_outside = (values < self.low) | (values > self.high)
        return np.where(is_outside, (self.low + self.high) / 2, values)


def get_date_parts(schema: Schema) -> tuple[FeatureTransform, ...]:
    dates = [column.name for column in schema.columns if column.kind == "date"]
    parts = "hour", "weekday", "season", "day_of_month"
    return tuple(DatePart(name, part) for name in dates for part in parts)


def get_source_columns(features: Iterable[FeatureTransform]) -> tuple[ColumnName, ...]:
    return tuple(dict.fromkeys(name for feature in features for name in feature.columns))
