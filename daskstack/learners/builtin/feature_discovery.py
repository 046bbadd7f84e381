"""Feature discovery: fit a small pilot model, then search its residuals for useful features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from daskstack.data.block import Block, BlockStream, Labels
from daskstack.data.schema import Column, Schema
from daskstack.features import selection, target_encoding, text
from daskstack.features.base import (
    FeatureCache,
    FeatureTransform,
    RangeImputer,
    RawColumn,
    get_date_parts,
)
from daskstack.features.selection import Residuals, subsample_block
from daskstack.features.spline_basis import SplineBasis
from daskstack.features.target_encoding import INNER_FOLD_COUNT, CrossFittedFeatures, InnerFolds
from daskstack.folds.inner import assign_inner_folds
from daskstack.learners.base import FitOptions, TaskSpec
from daskstack.learners.builtin.link import Link, get_unit_weights, normalize_weights
from daskstack.learners.lightgbm.model import BoosterConfig
from daskstack.learners.lightgbm.training import estimate_fit_bytes, train_booster
from daskstack.learners.multi_model_predictor import MultiModelPredictor
from daskstack.numerics.losses import Loss, Quantile, Tweedie

# Splits on more categories than this mostly fit noise, so encodings replace such a column.
_MAX_CARDINALITY = 200
_MAX_SAMPLE_ROWS = 400_000
_MAX_SAMPLE_BYTES = 300_000_000
_PILOT_ROWS = 60_000
_MAX_OUTPUTS = 4
_MIN_CLASS_VARIANCE = 1e-3
# The fraction of the pilot model's gain that an ID column can reach by chance.
_WEAK_GAIN_FRACTION = 0.01
_BATCH_ROWS = 8_192
BASIS_WIDTH = 500
_MAX_BASIS_FEATURES = 150
_BASIS_ROWS = 20_000


@dataclass(frozen=True)
class FeatureDiscovery:
    ranked: tuple[FeatureTransform, ...]  # base and numeric text features, by descending gain
    id_imputers: dict[FeatureTransform, FeatureTransform]  # ID column -> its replacement
    pairs: tuple[FeatureTransform, ...]
    max_indicators: tuple[FeatureTransform, ...]
    cross_fitted: CrossFittedFeatures


class _DiscoveryTruncatedError(Exception):
    """Carries a partial result past the cache, which stores nothing after an exception."""


def discover_features(rows: BlockStream, options: FitOptions) -> FeatureDiscovery:
    """Fits on the same rows in one process share the result, unless it was truncated."""
    if options.cache is None:
        return _run_discovery(rows, options)

    def run_to_completion() -> FeatureDiscovery:
        discovery = _run_discovery(rows, options)
        if options.should_stop():
            raise _DiscoveryTruncatedError(discovery)
        return discovery

    row_filter = rows.row_filter
    buckets = None if row_filter.bucket_mask is None else row_filter.bucket_mask.tobytes()
    key = "feature_discovery", buckets, row_filter.shard_index, row_filter.shard_count
    try:
        return options.cache.get_or_compute_fold_result(key, run_to_completion)
    except _DiscoveryTruncatedError as error:
        return error.args[0]


def get_base_features(schema: Schema) -> tuple[FeatureTransform, ...]:
    """Return the columns that need no encoding, and the date parts."""
    columns = [column for column in schema.columns if not _has_high_cardinality(column)]
    return (*(RawColumn(c.name) for c in columns or schema.columns), *get_date_parts(schema))


def get_max_sample_rows(task: TaskSpec) -> int:
    """Uses only the schema, because ``task.row_bytes`` depends on the storage format."""
    row_bytes = 16 * task.n_features + _estimate_search_row_bytes(task)
    return max(2_000, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_BYTES // row_bytes))


def estimate_feature_count(task: TaskSpec) -> int:
    """Estimate how many encodings and text features discovery adds."""
    encodings = min(selection.MAX_INTERACTIONS, 2 * task.n_features) + min(
        task.n_outputs, _MAX_OUTPUTS
    )
    text_features = 2 * sum(column.is_categorical for column in task.schema.columns)
    return encodings + min(text.MAX_NUMERIC_TEXT_FEATURES, text_features)


def estimate_peak_bytes(task: TaskSpec, row_count: int, fit_bytes: int) -> int:
    """Estimate the peak memory of feature discovery followed by a fit that needs ``fit_bytes``."""
    sample_rows = min(row_count, get_max_sample_rows(task))
    config = build_pilot_config(get_base_features(task.schema), task)
    pilot_bytes = estimate_fit_bytes(config, task, min(row_count, _PILOT_ROWS), "binned")
    search_bytes = sample_rows * _estimate_search_row_bytes(task) + 110.0 * row_count
    key_count = min(target_encoding.MAX_ENCODING_KEYS, 3 * sample_rows)
    result_bytes = 2 * (task.row_count + (4 * INNER_FOLD_COUNT + 16) * key_count)
    text_bytes = sample_rows * (task.row_bytes - 8 * task.n_features)
    if text_bytes > 0 and any(column.is_categorical for column in task.schema.columns):
        # Two copies of the text, and one token per three bytes of it.
        search_bytes += 2 * text_bytes + 130 * min(text_bytes / 3, text.MAX_TOKENS)
        result_bytes += 4 * text.MAX_WORD_SCORES * task.row_count
    sample_bytes = sample_rows * (task.row_bytes + 8 * task.n_features)
    return int(max(sample_bytes + max(pilot_bytes, search_bytes), fit_bytes) + result_bytes)


def _estimate_search_row_bytes(task: TaskSpec) -> int:
    return 200 + 24 * (min(task.n_features, target_encoding.MAX_SEARCHED_FEATURES) + task.n_outputs)


def _has_high_cardinality(column: Column) -> bool:
    return column.is_categorical and len(column.vocabulary) > _MAX_CARDINALITY


def _run_discovery(rows: BlockStream, options: FitOptions) -> FeatureDiscovery:
    task, should_stop = options.task_spec, options.should_stop
    sample = rows.sample_rows(get_max_sample_rows(task))
    candidates = text.TextCandidates.from_sample(sample)
    features = get_base_features(task.schema) + candidates.numeric_features
    pilot_sample = subsample_block(sample, _PILOT_ROWS)
    gains, residuals = _fit_pilot(features, pilot_sample, sample, options)

    ranked = tuple(features[index] for index in np.argsort(-gains, kind="stable"))
    weak = ranked[max(1, int(np.sum(gains > _WEAK_GAIN_FRACTION * gains.sum()))) :]
    id_imputers = dict(_find_id_columns(weak, sample))
    # Parsing text slows down prediction, so drop the weak text features.
    dropped = set(weak) & set(candidates.numeric_features)
    excluded = dropped | set(id_imputers)
    useful = [feature for feature in ranked[: np.count_nonzero(gains)] if feature not in excluded]

    half_ids = assign_inner_folds(sample.labels, 2, task.seed + 1)
    cache = FeatureCache(sample.features)
    pairs = selection.select_pairwise_features(useful, cache, residuals, half_ids, should_stop)
    searched = useful[: target_encoding.MAX_SEARCHED_FEATURES]
    indicators = tuple(selection.get_max_indicators(searched, FeatureCache(pilot_sample.features)))
    folds = InnerFolds(rows.gather_labels(), sample.labels.position, task.seed + 2, task.time_gap)
    high_cardinality = [RawColumn(c.name) for c in task.schema.columns if _has_high_cardinality(c)]
    encodings = target_encoding.fit_encodings(
        high_cardinality, useful, cache, residuals, half_ids, folds, should_stop
    )
    del cache
    word_scores = candidates.fit_word_scores(rows, sample, residuals, folds, should_stop)
    cross_fitted = replace(encodings, word_scores=word_scores)
    ranked = tuple(feature for feature in ranked if feature not in dropped)
    return FeatureDiscovery(ranked, id_imputers, pairs, indicators, cross_fitted)


def _fit_pilot(
    features: tuple[FeatureTransform, ...], train_block: Block, sample: Block, options: FitOptions
) -> tuple[np.ndarray, list[Residuals]]:
    """Return the pilot model's gain per feature, and its residuals on ``sample``."""
    task, labels = options.task_spec, normalize_weights(train_block.labels)
    link = Link.from_booster_target(task.loss, labels)
    config, rows = build_pilot_config(features, task), BlockStream.from_block(train_block)
    options = replace(options, rounds=None, cache=None)
    pilot = train_booster(config, rows, options, link.transform_labels(labels))
    predictor, batches = MultiModelPredictor({"pilot": pilot}), sample.iter_batches(_BATCH_ROWS)
    predictions = np.concatenate([predictor.predict(batch.features)["pilot"] for batch in batches])
    labels = link.transform_labels(sample.labels)
    return pilot.gains, _compute_residuals(task.loss, labels, predictions)


def build_pilot_config(features: tuple[FeatureTransform, ...], task: TaskSpec) -> BoosterConfig:
    parameters = {
        "learning_rate": 0.2,
        "num_leaves": 16,
        "max_bin": 127,
        "lambda_l2": 5.0,
        "max_cat_to_onehot": _MAX_CARDINALITY + 1,
        "bin_construct_sample_cnt": max(2_000, min(10_000, 2_000_000 // len(features))),
        "seed": task.seed,
    } | task.loss.get_lightgbm_objective()
    rounds = max(10, round(100 / task.n_outputs**0.5))
    return BoosterConfig(features, parameters, rounds, patience=5)


def _find_id_columns(
    features: Sequence[FeatureTransform], sample: Block
) -> Iterator[tuple[FeatureTransform, FeatureTransform]]:
    """Find unique integers. New IDs fall outside the training range, where models overfit most."""
    for feature in features:
        values = feature.compute(FeatureCache(sample.features))
        if (np.floor(values) == values).all() and pd.Index(values).is_unique:
            yield feature, RangeImputer(feature, float(values.min()), float(values.max()))


def select_outputs(predictions: np.ndarray) -> np.ndarray:
    """Return the indices of the outputs with the most uncertain predictions."""
    variance = np.maximum(predictions * (1 - predictions), _MIN_CLASS_VARIANCE)
    return np.argsort(-variance.sum(axis=0), kind="stable")[:_MAX_OUTPUTS]


def compute_derivatives(
    loss: Loss, y: np.ndarray, predictions: np.ndarray, outputs: np.ndarray, error_scale: float = 1
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each output's negative gradient and Hessian. Large errors are clipped."""
    if loss.n_classes:
        variance = np.maximum(predictions * (1 - predictions), _MIN_CLASS_VARIANCE)
        first_class = loss.n_classes - predictions.shape[1]
        return [((y == first_class + k) - predictions[:, k], variance[:, k]) for k in outputs]
    if isinstance(loss, Quantile):
        return [(loss.quantile - (y < predictions[:, 0]), np.ones(len(y)))]
    if isinstance(loss, Tweedie):
        mean = np.maximum(predictions[:, 0], 1e-12)
        return [((y - mean) * mean ** (1 - loss.power), mean ** (2 - loss.power))]
    return [(np.clip((y - predictions[:, 0]) / error_scale, -4, 4), np.ones(len(y)))]


def _compute_residuals(loss: Loss, labels: Labels, predictions: np.ndarray) -> list[Residuals]:
    """Return weighted, centered residuals for the outputs with the most uncertain predictions."""
    weight, error_scale = get_unit_weights(labels), (labels.y - predictions[:, 0]).std() or 1.0
    outputs = select_outputs(predictions)
    derivatives = compute_derivatives(loss, labels.y, predictions, outputs, error_scale)
    weighted = ((gradient * weight, hessian * weight) for gradient, hessian in derivatives)
    return [Residuals(g - h * g.sum() / h.sum(), h) for g, h in weighted]


@dataclass(frozen=True)
class DesignSample:
    """A sample of the training rows, encoded in a spline basis of the discovered features."""

    basis: SplineBasis
    compact: np.ndarray
    labels: Labels  # with the target transformed by `link`
    link: Link
    weight: np.ndarray

    @classmethod
    def from_rows(
        cls,
        rows: BlockStream,
        options: FitOptions,
        max_rows: int,
        segment_count: int,
        pair_count: int = 0,
        use_binned_encodings: bool = False,
    ) -> Self:
        discovery = discover_features(rows, options)
        sample, create_cache = rows.sample_rows(max_rows), discovery.cross_fitted.create_cache
        features = (
            *(
                discovery.id_imputers.get(item, item)
                for item in discovery.ranked[:_MAX_BASIS_FEATURES]
            ),
            *discovery.pairs[:pair_count],
            *discovery.cross_fitted.select_for_dense(use_binned_encodings),
        )
        basis_rows = subsample_block(sample, _BASIS_ROWS)
        cache, time = create_cache(basis_rows), basis_rows.labels.time
        basis = SplineBasis.fit(features, cache, segment_count, BASIS_WIDTH, time)
        batches = map(create_cache, sample.iter_batches(_BASIS_ROWS))
        compact = np.concatenate([basis.encode_compact(batch) for batch in batches])
        weight = get_unit_weights(sample.labels)
        link = Link.from_target(options.task_spec.loss, sample.labels.y, weight)
        return cls(basis, compact, link.transform_labels(sample.labels), link, weight)

    @staticmethod
    def estimate_row_bytes(task: TaskSpec) -> float:
        return 2 * task.row_bytes + 24 * min(task.n_features, _MAX_BASIS_FEATURES) + 150
