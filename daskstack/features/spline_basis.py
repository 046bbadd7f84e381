"""A bounded design matrix: linear splines of numeric features, one-hot codes of categoricals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.schema import Schema
from daskstack.features.base import (
    DatePart,
    FeatureCache,
    FeatureTransform,
    MonotoneConstraints,
    RawColumn,
)
from daskstack.features.selection import find_trend_features

# The linear term extrapolates for this fraction of the training range, and is constant beyond.
_EXTRAPOLATION_FRACTION = 0.25
# The scale is at least the training range divided by this, which bounds the z-score of outliers.
_MAX_STANDARDIZED_RANGE = 8
_MIN_CATEGORY_ROWS = 3
_MIN_SEASONAL_SECONDS = 1.25 * 365 * 86_400
_ENCODE_BATCH_VALUES = 2**17


@register_dataclass("spline")
@dataclass(frozen=True, eq=False)
class Spline:
    """A linear term, a term that rises from 0 to 1 on each segment, and a missing indicator."""

    input: FeatureTransform
    knots: np.ndarray
    center: float
    scale: float
    has_missing_indicator: bool

    @classmethod
    def fit(cls, feature: FeatureTransform, values: np.ndarray, max_segments: int) -> Self | None:
        """Return None for a constant feature."""
        finite, has_missing = values[np.isfinite(values)].astype(float), np.isnan(values).any()
        knots = np.unique(finite)
        if len(knots) == 0 or (len(knots) == 1 and not has_missing):
            return None
        if len(knots) > max_segments + 1:
            # A frequent value collapses row quantiles, so add quantiles of the distinct values.
            row_knots = np.quantile(finite, np.linspace(0, 1, max_segments + 1), method="nearest")
            levels = np.linspace(0, 1, max_segments + 3 - len(np.unique(row_knots)))
            knots = np.union1d(row_knots, np.quantile(knots, levels, method="nearest"))
        magnitude = float(np.abs(knots).max()) or 1.0
        finite /= magnitude  # avoids overflow in the moments
        scale = float(magnitude * max(finite.std(), np.ptp(finite) / _MAX_STANDARDIZED_RANGE))
        center = float(magnitude * finite.mean())
        return cls(feature, knots, center, scale or 1.0, bool(has_missing))

    @property
    def segment_count(self) -> int:
        return len(self.knots) - 1 if len(self.knots) > 2 else 0

    def get_standardization(self) -> tuple[float, float, float, float]:
        """Return half the center, half the scale, and the bounds of the z-score."""
        # Halving is exact, and keeps the difference of any two floats finite.
        center, scale = self.center / 2, self.scale / 2 or self.scale
        low, high = (self.knots[[0, -1]] / 2 - center) / scale
        margin = _EXTRAPOLATION_FRACTION * (high - low)
        return center, scale, low - margin, high + margin


@register_dataclass("levels")
@dataclass(frozen=True, eq=False)
class OneHot:
    """Indicators of the most frequent codes of a categorical feature."""

    input: FeatureTransform
    codes: np.ndarray

    @classmethod
    def fit(cls, feature: FeatureTransform, values: np.ndarray, max_codes: int) -> Self | None:
        codes, counts = np.unique(_fill_missing_codes(values), return_counts=True)
        top = np.argsort(-counts, kind="stable")[:max_codes]
        frequent = np.sort(codes[top[counts[top] >= _MIN_CATEGORY_ROWS]])
        return cls(feature, frequent) if len(frequent) and len(codes) > 1 else None


@register_dataclass("basis")
@dataclass(frozen=True, eq=False)
class SplineBasis:
    """Rows are stored in a compact form and expanded to the design matrix one batch at a time.

    Both forms have four sections: linear terms, missing indicators, segments and categories.
    """

    splines: tuple[Spline, ...]
    one_hots: tuple[OneHot, ...]

    @classmethod
    def fit(
        cls,
        features: Sequence[FeatureTransform],
        cache: FeatureCache,
        segments: int,
        width: int,
        time: np.ndarray | None = None,
    ) -> Self:
        """Use up to ``segments`` per spline, or fewer to stay within about ``width`` terms.

        A feature that follows ``time`` stays linear. Its segments would cancel against those of
        the day of the year within the training period, and no longer cancel after it.
        """
        schema, compute = cache.features.schema, cache.compute_uncached
        terms_per_feature = max(1, width // max(1, len(features)))
        segments = max(1, min(segments, terms_per_feature - 2))
        numeric = [feature for feature in features if not feature.is_categorical(schema)]
        categorical = [feature for feature in features if feature.is_categorical(schema)]
        if time is not None:
            numeric = [item for item in numeric if not _is_unrepeated_season(item, cache)]
        trends = find_trend_features(numeric, cache, time)
        fitted = (Spline.fit(f, compute(f), 1 if f in trends else segments) for f in numeric)
        splines = tuple(filter(None, fitted))
        spare_terms = (width - cls(splines, ()).width) // max(1, len(categorical))
        max_codes = min(max(terms_per_feature, spare_terms), width // 6)
        one_hots = (OneHot.fit(feature, compute(feature), max_codes) for feature in categorical)
        return cls(splines, tuple(filter(None, one_hots)))

    @property
    def inputs(self) -> list[FeatureTransform]:
        return [item.input for item in self.splines] + [item.input for item in self.one_hots]

    @property
    def width(self) -> int:
        return len(self.compact_indices)

    @cached_property
    def compact_indices(self) -> np.ndarray:
        """For each term, the column of the compact form that it is computed from."""
        sizes = [1] * self._linear_count + [spline.segment_count for spline in self._nonlinear]
        sizes += [len(one_hot.codes) for one_hot in self.one_hots]
        return np.repeat(np.arange(len(sizes)), np.array(sizes, int))

    @property
    def input_indices(self) -> np.ndarray:
        """For each term, the index of its feature in `inputs`."""
        indices = {feature: index for index, feature in enumerate(self.inputs)}
        sections: list[Spline | OneHot] = [*self.splines, *self._nullable, *self._nonlinear]
        sections += self.one_hots
        return np.array([indices[item.input] for item in sections], int)[self.compact_indices]

    @property
    def is_segment_term(self) -> np.ndarray:
        offsets = self.compact_indices - self._linear_count
        return (offsets >= 0) & (offsets < len(self._nonlinear))

    def get_term_signs(self, constraints: MonotoneConstraints) -> np.ndarray:
        """Return the sign that each coefficient needs for a monotone sum, or 0 for any sign."""
        directions = np.array([item.get_direction(constraints) for item in self.inputs], int)
        signs = directions[self.input_indices]
        signs[len(self.splines) : self._linear_count] = 0  # the missing indicators
        return signs

    def get_coordinates(self) -> np.ndarray:
        """Return a (terms, coordinates) matrix that sums the segments of a spline to a rank."""
        rank_ids = self.width + self.compact_indices
        coordinate_ids = np.where(self.is_segment_term, rank_ids, np.arange(self.width))
        # For a spline with segments, drop the linear term and keep the rank coordinate.
        replaced = [index for index, spline in enumerate(self.splines) if spline.segment_count]
        return coordinate_ids[:, None] == np.setdiff1d(coordinate_ids, replaced)

    def encode_compact(self, cache: FeatureCache) -> np.ndarray:
        """Return z-scores, missing indicators, fractional knot indices and codes, by row."""
        row_count, spline_count = len(cache.features), len(self.splines)
        columns = [cache.compute_uncached(feature) for feature in self.inputs]
        compact = np.empty((row_count, self._compact_width), np.float32)
        step = max(1, _ENCODE_BATCH_VALUES // max(1, len(columns)))
        for start in range(0, row_count if columns else 0, step):
            batch = columns if row_count <= step else [c[start : start + step] for c in columns]
            values = np.array(batch, float)
            sections = self._encode_numbers(values[:spline_count])
            sections.append(_fill_missing_codes(values[spline_count:]))
            compact[start : start + step] = np.concatenate(sections).T
        return compact

    def to_design_matrix(self, compact: np.ndarray) -> np.ndarray:
        """Expand compact rows to shape (terms, rows)."""
        design = np.ascontiguousarray(compact.T).take(self.compact_indices, axis=0)
        segment_starts, codes = self._term_constants
        end = self._linear_count + len(segment_starts)
        segments, indicators = design[self._linear_count : end], design[end:]
        segments -= segment_starts
        segments.clip(0, 1, out=segments)
        indicators[:] = indicators == codes
        return design

    def _encode_numbers(self, values: np.ndarray) -> list[np.ndarray]:
        """Encode all splines at once: for few rows, the time is that of the NumPy calls."""
        (center, half_center, half_scale, low, high), nullable, knots = self._spline_constants
        is_missing = np.isnan(values)
        with np.errstate(over="ignore"):
            z_scores = ((values / 2 - half_center) / half_scale).clip(low, high)
        z_scores[is_missing] = 0
        imputed = np.where(is_missing, center, values)
        locations = [np.interp(imputed[i : i + 1], xs, ys) for i, xs, ys in knots]
        return [z_scores, is_missing[nullable], *locations]

    @cached_property
    def _spline_constants(self) -> tuple[np.ndarray, np.ndarray, list[tuple[int, Any, Any]]]:
        rows = [(spline.center, *spline.get_standardization()) for spline in self.splines]
        is_nullable = np.array([spline.has_missing_indicator for spline in self.splines], bool)
        knots = [
            (index, spline.knots, np.arange(len(spline.knots), dtype=float))
            for index, spline in enumerate(self.splines)
            if spline.segment_count
        ]
        return np.reshape(rows, (-1, 5)).T[:, :, None], is_nullable, knots

    @cached_property
    def _compact_width(self) -> int:
        return self._linear_count + len(self._nonlinear) + len(self.one_hots)

    @property
    def _nullable(self) -> list[Spline]:
        return [spline for spline in self.splines if spline.has_missing_indicator]

    @property
    def _nonlinear(self) -> list[Spline]:
        return [spline for spline in self.splines if spline.segment_count]

    @cached_property
    def _linear_count(self) -> int:
        return len(self.splines) + len(self._nullable)

    @cached_property
    def _term_constants(self) -> tuple[np.ndarray, np.ndarray]:
        starts = [start for spline in self._nonlinear for start in range(spline.segment_count)]
        codes = [code for one_hot in self.one_hots for code in one_hot.codes]
        return np.array(starts, np.float32)[:, None], np.array(codes, np.float32)[:, None]


def _is_unrepeated_season(feature: FeatureTransform, cache: FeatureCache) -> bool:
    """Until the year repeats, the day of the year cannot be told apart from a trend."""
    if not (isinstance(feature, DatePart) and feature.part == "season"):
        return False
    seconds = pd.Series(cache(RawColumn(feature.name)))
    return bool(seconds.max() - seconds.min() < _MIN_SEASONAL_SECONDS)


def estimate_max_width(schema: Schema, segments: int, width: int) -> int:
    """Estimate the largest number of terms that `SplineBasis.fit` produces for ``schema``."""
    sizes = (len(c.vocabulary) + 1 if c.is_categorical else segments + 4 for c in schema.columns)
    date_terms = sum(4 * segments for column in schema.columns if column.kind == "date")
    return max(1, min(width * 5 // 4, date_terms + sum(min(size, width // 6) for size in sizes)))


def _fill_missing_codes(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), -1.0, values)
