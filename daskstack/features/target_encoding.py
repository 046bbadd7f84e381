"""Target and frequency encodings, cross-fitted so that no row's value depends on its own label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.block import Block, Labels
from daskstack.data.hashing import hash_integers
from daskstack.data.schema import ColumnName, Schema
from daskstack.features.base import (
    DatePart,
    FeatureCache,
    FeatureTransform,
    QuantileBin,
    RawColumn,
    WeightedSum,
    get_source_columns,
)
from daskstack.features.selection import InteractionSearch, Residuals, SearchSpace
from daskstack.folds.inner import make_inner_splits

INNER_FOLD_COUNT = 8
# Total over all encodings, which keeps the saved model within a few megabytes.
MAX_ENCODING_KEYS = 300_000
MAX_SEARCHED_FEATURES = 30
_MAX_FREQUENCY_ENCODINGS = 8
_MAX_COMBINABLE = 14
_BIN_COUNTS = (24, 60, 150)
# A numeric feature with fewer rows per distinct value is only encoded in bins.
_MIN_ROWS_PER_VALUE = 8
_BACKFIT_SWEEPS = 2
_MAX_SHARED_HASH_ROWS = 10_000


@register_dataclass("lookup")
@dataclass(frozen=True, eq=False)
class TargetEncoding(FeatureTransform):
    """A target or frequency encoding. Keys not seen in training are encoded as zero."""

    parts: tuple[FeatureTransform, ...]
    keys: np.ndarray  # sorted hashes
    table: np.ndarray  # one value per key, then the zero for unseen keys

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return get_source_columns(self.parts)

    @property
    def cost(self) -> float:
        return 50.0 + sum(10 + part.cost for part in self.parts)

    def compute(self, cache: FeatureCache) -> np.ndarray:
        return self.table[self.find_indices(cache)]

    def find_indices(self, cache: FeatureCache) -> np.ndarray:
        """Return each row's index into `table`."""
        compute_hashes = partial(hash_features, self.parts, cache)
        # Models often encode the same parts. For many rows, sharing would cost too much memory.
        is_shared = len(cache.features) <= _MAX_SHARED_HASH_ROWS
        hashes = cache.get_or_compute(self.parts, compute_hashes) if is_shared else compute_hashes()
        indices = self.keys.searchsorted(hashes)
        indices[self.keys.take(indices, mode="clip") != hashes] = len(self.keys)
        return indices


def hash_features(parts: tuple[FeatureTransform, ...], cache: FeatureCache) -> np.ndarray:
    """Hash each row's values. Saved models store these hashes, so they must never change."""
    hashes = np.zeros(len(cache.features), np.uint64)
    for part in parts:
        # Canonicalize the bit patterns of NaN and of -0.0.
        values = cache(part).astype(float) + 0.0
        values[np.isnan(values)] = np.inf
        bits = values.view(np.uint64)
        hashes = hash_integers(hashes ^ bits ^ (bits >> np.uint64(32)), "lookup")
    return hashes


@dataclass(frozen=True)
class InnerFolds:
    """Inner folds of the training rows, computed on first use."""

    labels: Labels  # of all training rows
    sample_positions: np.ndarray  # of the rows that the features are fitted on
    seed: int = 0
    time_gap: float = 0.0

    @property
    def fold_ids(self) -> np.ndarray:
        """Fold id by row position; -1 for rows without training data, such as the earliest."""
        return self._splits[0]

    @property
    def train_masks(self) -> list[np.ndarray]:
        """Masks over the sample: all rows, each fold's training rows, and no rows (fold -1)."""
        all_rows = np.ones(len(self.sample_positions), bool)
        return [all_rows, *self._splits[1], ~all_rows]

    @cached_property
    def _splits(self) -> tuple[np.ndarray, list[np.ndarray]]:
        positions = self.labels.position
        fold_ids, train_masks = np.full(int(positions.max()) + 1, -1, np.int8), []
        splits = make_inner_splits(self.labels, INNER_FOLD_COUNT, self.seed, self.time_gap)
        for fold, (train_rows, test_rows) in enumerate(splits):
            fold_ids[positions[test_rows]] = fold
            is_train = np.zeros(len(fold_ids), bool)
            is_train[positions[train_rows]] = True
            train_masks.append(is_train[self.sample_positions])
        return fold_ids, train_masks


@dataclass(frozen=True)
class CrossFittedFeatures:
    """Supervised features, with their out-of-fold values for the training rows."""

    # Per output, the sum of its target encodings.
    totals: tuple[FeatureTransform, ...] = ()
    # Per encoding, an array of shape (inner folds + 1, keys + 1), indexed by fold id.
    fold_tables: dict[TargetEncoding, np.ndarray] = field(default_factory=dict)
    fold_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int8))
    # Maps each bag-of-words transform to its out-of-fold scores, indexed by row.
    word_scores: dict[FeatureTransform, np.ndarray] = field(default_factory=dict)

    def select_for_trees(self, include_binned: bool) -> tuple[FeatureTransform, ...]:
        """Return the encodings, their totals and the word scores.

        Encodings of binned numeric features capture local effects, but can mask a sharp boundary
        that the model would have learned, so only some models set ``include_binned``.
        """
        features = dict.fromkeys([*self.fold_tables, *self.totals, *self.word_scores])
        return tuple(feature for feature in features if include_binned or not _is_binned(feature))

    def select_for_dense(self, include_binned: bool) -> tuple[FeatureTransform, ...]:
        """Prefer the totals, because dense models overfit on the individual encodings."""
        features = self.select_for_trees(include_binned)
        totals = tuple(feature for feature in features if feature in self.totals)
        return (*totals, *self.word_scores) if totals else features

    def create_cache(self, block: Block) -> FeatureCache:
        """Return a cache of training rows that is preloaded with their out-of-fold values."""
        raw_cache, positions = FeatureCache(block.features), block.labels.position
        values = {feature: scores[positions] for feature, scores in self.word_scores.items()}
        for encoding, tables in self.fold_tables.items():
            values[encoding] = tables[self.fold_ids[positions], encoding.find_indices(raw_cache)]
        return FeatureCache(block.features, values)


def _is_binned(feature: FeatureTransform) -> bool:
    if isinstance(feature, WeightedSum | TargetEncoding):
        return any(map(_is_binned, feature.parts))
    return isinstance(feature, QuantileBin)


def fit_encodings(
    high_cardinality: Sequence[FeatureTransform],
    ranked: Sequence[FeatureTransform],
    cache: FeatureCache,
    residuals: Sequence[Residuals],
    half_ids: np.ndarray,
    folds: InnerFolds,
    should_stop: Callable[[], bool],
) -> CrossFittedFeatures:
    """Fit encodings on the sample in ``cache``. ``ranked`` is in descending order of gain."""
    parts, space = _build_search_space([*high_cardinality, *ranked], cache)
    codes = [pd.factorize(cache(part), use_na_sentinel=False)[0].astype(np.int32) for part in parts]
    interactions = InteractionSearch(codes, residuals, half_ids).run(space, should_stop)
    del codes
    if not interactions and not high_cardinality:
        return CrossFittedFeatures()
    counted = high_cardinality[:_MAX_FREQUENCY_ENCODINGS]
    fold_tables = dict(_fit_frequency_encoding(feature, cache, folds) for feature in counted)
    totals: list[FeatureTransform] = []
    for output, residual in enumerate(residuals):
        shrinkages = {
            tuple(parts[index] for index in interaction.key): interaction.shrinkage
            for interaction in interactions
            if interaction.output == output
        }
        if should_stop():
            break
        max_keys = MAX_ENCODING_KEYS // len(residuals)
        encodings = _fit_target_encodings(shrinkages, cache, residual, folds, max_keys)
        fold_tables |= encodings
        total = WeightedSum(tuple(encodings), (1.0,) * len(encodings))
        totals += [total] if len(encodings) > 1 else encodings
    return CrossFittedFeatures(tuple(totals), fold_tables, folds.fold_ids)


def _build_search_space(
    ranked: Sequence[FeatureTransform], cache: FeatureCache
) -> tuple[list[FeatureTransform], SearchSpace]:
    """Return the discrete features that keys consist of, and their allowed combinations."""
    schema, row_count = cache.features.schema, len(cache.features)
    parts: list[FeatureTransform] = []
    space = SearchSpace([], [], {})
    for feature in ranked[:MAX_SEARCHED_FEATURES]:
        values = cache(feature)
        cardinality = len(pd.unique(values))
        is_continuous = cardinality > 3 * _BIN_COUNTS[0] and not feature.is_categorical(schema)
        if is_continuous and cardinality * _MIN_ROWS_PER_VALUE <= row_count:
            space.singles.append(len(parts))
            parts.append(feature)
        if cardinality < 2 or (len(space.combinable) == _MAX_COMBINABLE and is_continuous):
            continue
        resolutions = _discretize_feature(feature, values, schema) if is_continuous else [feature]
        space.singles.append(len(parts))
        if len(space.combinable) < _MAX_COMBINABLE:
            space.combinable.append(len(parts))
        space.next_resolution.update(pairwise(range(len(parts), len(parts) + len(resolutions))))
        parts += resolutions
    return parts, space


def _discretize_feature(
    feature: FeatureTransform, values: np.ndarray, schema: Schema
) -> list[FeatureTransform]:
    """Return discretizations of a numeric feature, coarsest first."""
    if isinstance(feature, RawColumn) and schema.by_name[feature.name].kind == "date":
        return [DatePart(feature.name, "day"), feature]
    finite = np.sort(values[np.isfinite(values)])
    quantiles = (finite[len(finite) * np.arange(1, count) // count] for count in _BIN_COUNTS)
    return [QuantileBin(feature, tuple(np.unique(edges).tolist())) for edges in quantiles]


def _fit_frequency_encoding(
    feature: FeatureTransform, cache: FeatureCache, folds: InnerFolds
) -> tuple[TargetEncoding, np.ndarray]:
    """Cross-fitted too: otherwise no training row would resemble an unseen category."""
    codes, keys = pd.factorize(hash_features((feature,), cache), sort=True)
    counts = [np.bincount(codes[mask], minlength=len(keys) + 1) for mask in folds.train_masks]
    table, *fold_tables = [(count / max(1, count.sum())).astype(np.float32) for count in counts]
    return TargetEncoding((feature,), keys, table), np.array(fold_tables)


def _fit_target_encodings(
    shrinkages: dict[tuple[FeatureTransform, ...], float],
    cache: FeatureCache,
    residual: Residuals,
    folds: InnerFolds,
    max_keys: int,
) -> dict[TargetEncoding, np.ndarray]:
    """Jointly fit an encoding per feature combination; return each with its per-fold tables."""
    keys_by_parts, factors = {}, []
    for parts, shrinkage in shrinkages.items():
        codes, keys = pd.factorize(hash_features(parts, cache), sort=True)
        if len(keys) <= max_keys:
            max_keys -= len(keys)
            keys_by_parts[parts] = keys
            factors.append((codes.astype(np.int32), shrinkage))
    fits = [_backfit_tables(factors, residual, mask) for mask in folds.train_masks]
    return {
        TargetEncoding(parts, keys, table): np.array(fold_tables)
        for (parts, keys), table, *fold_tables in zip(keys_by_parts.items(), *fits, strict=True)
    }


def _backfit_tables(
    factors: Sequence[tuple[np.ndarray, float]], residual: Residuals, train_mask: np.ndarray
) -> list[np.ndarray]:
    """Fit an additive model of the residuals, with one table per (codes, shrinkage) factor."""
    negative_gradient, hessian = residual.take(train_mask)
    tables = [np.zeros(codes.max() + 2) for codes, _ in factors]
    terms = []
    for table, (all_codes, shrinkage) in zip(tables, factors, strict=True):
        codes = all_codes[train_mask]
        terms.append((table, codes, shrinkage, np.bincount(codes, hessian, len(table))))
    for table, codes, shrinkage, hessian_sums in terms * _BACKFIT_SWEEPS:
        gradient_sums = np.bincount(codes, negative_gradient, len(table))
        step = (gradient_sums - shrinkage * table) / (hessian_sums + shrinkage)
        table += step
        negative_gradient -= step[codes] * hessian
    return [table.astype(np.float32) for table in tables]
