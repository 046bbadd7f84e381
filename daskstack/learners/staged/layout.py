"""Deciding, from a sample of a fold's training rows, how a block is converted to shard rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, softmax

from daskstack.data.block import Block, BlockStream, RowFilter
from daskstack.data.hashing import hash_to_bucket
from daskstack.features import selection, text
from daskstack.features.base import DatePart, FeatureCache, FeatureTransform, RawColumn
from daskstack.features.crosses import Discretizer
from daskstack.folds.inner import assign_inner_folds
from daskstack.learners.base import FitOptions, TaskSpec
from daskstack.learners.builtin import feature_discovery
from daskstack.learners.builtin.link import Link, normalize_weights
from daskstack.learners.lightgbm.model import BoosterModel
from daskstack.learners.lightgbm.training import train_booster
from daskstack.learners.staged.shards import (
    INNER_FOLD_COUNT,
    MAX_BINNED_FEATURES,
    MAX_FIELDS,
    TRAINING,
    InnerSplit,
    Shard,
)
from daskstack.trees import Scorer

_MAX_SAMPLE_ROWS = 160_000
_MAX_SAMPLE_VALUES = 8_000_000
_PILOT_VALUES = 1_500_000
_PILOT_PARAMETERS = {"learning_rate": 0.25, "num_leaves": 24, "min_data_in_leaf": 40}
_PILOT_ROUNDS = 40
_PAIR_SEARCH_ROWS = 40_000
_MAX_PAIRS = 8
# The fraction of the pilot model's gain that a derived feature needs, to be worth its scoring time.
_MIN_GAIN_FRACTION = 0.01
_BYTE_LEVELS = 254
_FIELD_LEVELS = 2**14
_IDENTIFIER_LEVELS = 2**16 - 2
_MAX_NUMERIC_FIELDS = 8
# With this many rows, even a slight skew is better modelled on a log scale.
_MIN_MEAN_TO_MEDIAN = 1.04
_BATCH_VALUES = 2**21


@dataclass(frozen=True)
class TableLayout:
    link: Link
    split: InnerSplit
    mean_weight: float
    pilot: BoosterModel  # in the units of `link`
    residual_outputs: np.ndarray  # the pilot's outputs whose residuals are encoded
    binned: tuple[Discretizer, ...]  # with at most 256 codes
    fields: tuple[Discretizer, ...]  # what crosses consist of; the most promising are first
    word_models: tuple[text.FoldWordModels, ...]
    trends: frozenset[FeatureTransform]  # the features that follow the time of time folds

    @property
    def event_rate(self) -> float:
        """The fraction of rows outside the largest class, at most 0.5, which regression gets."""
        if not self.link.loss.n_classes:
            return 0.5
        offset = self.link.offset
        priors = expit(np.abs(offset)) if len(offset) == 1 else softmax(offset)
        return float(np.clip(1 - priors.max(), 1e-3, 0.5))

    @property
    def row_information(self) -> float:
        """The information in one row, relative to a row of two balanced classes."""
        return 4 * self.event_rate * (1 - self.event_rate)

    @property
    def bare_fields(self) -> list[Discretizer]:
        """Without their levels, the fields are small enough to be part of every task."""
        return [replace(field, levels=None) for field in self.fields]

    def encode_block(self, block: Block, row_filter: RowFilter, shard_count: int) -> Shard:
        """Convert the rows that pass `row_filter`, and assign each to a shard by its position."""
        block = row_filter.filter_block(block)
        batch_size = max(1_024, _BATCH_VALUES // (len(self.binned) + len(self.fields)))
        batches = block.iter_batches(batch_size) if len(block) else [block]
        return Shard.concat([self._encode_batch(batch, shard_count) for batch in batches])

    def _encode_batch(self, block: Block, shard_count: int) -> Shard:
        labels, cache = block.labels, FeatureCache(block.features)
        roles, (folds, sources) = self.split.assign_roles(labels), self.split.assign_folds(labels)
        for models in self.word_models:
            fold_ids = np.where(roles == TRAINING, folds, INNER_FOLD_COUNT)
            cache.update(text.predict_fold_scores(models, block.features, fold_ids))
        y = self.link.transform_target(labels.y)
        weight = None if labels.weight is None else (labels.weight / self.mean_weight).astype("f4")
        predictions = self._scorer.predict(cache, len(block))[0]
        residuals = _compute_residuals(self.link, y, weight, predictions, self.residual_outputs)
        shard_ids = hash_to_bucket(labels.position, shard_count, "staged", self.split.seed)
        code_count = max((field.code_count for field in self.fields), default=1)
        return Shard(
            y.astype(np.int16 if self.link.loss.n_classes else np.float32),
            weight,
            shard_ids.astype(np.uint16),
            roles,
            folds,
            sources,
            residuals,
            _stack_codes(self.binned, cache, np.dtype(np.uint8)),
            _stack_codes(self.fields, cache, np.min_scalar_type(code_count - 1)),
        )

    @cached_property
    def _scorer(self) -> Scorer:
        return _create_scorer(self.pilot)


def get_sample_size(task: TaskSpec) -> int:
    return max(2_000, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // task.n_features))


def fit_layout(
    task: TaskSpec, training_filter: RowFilter, row_count: int, blocks: Sequence[Block]
) -> TableLayout:
    """`blocks` are a sample of the `row_count` rows that pass `training_filter`."""
    sample = Block.concat(blocks).materialize_features()
    split = InnerSplit.from_sample(
        sample.labels, training_filter, row_count, task.seed, task.time_gap
    )
    sample = sample.take(np.flatnonzero(split.assign_roles(sample.labels) == TRAINING))
    labels = normalize_weights(sample.labels)
    link = Link.from_booster_target(task.loss, labels, True, _MIN_MEAN_TO_MEDIAN)
    mean_weight = 1.0 if sample.labels.weight is None else float(sample.labels.weight.mean())
    sample = Block(sample.features, link.transform_labels(labels))
    cache, texts = FeatureCache(sample.features), text.TextCandidates.from_sample(sample)

    dates = [column.name for column in task.schema.columns if column.kind == "date"]
    base = [*feature_discovery.get_base_features(task.schema)]
    base = [feature for feature in base if not _has_many_categories(feature, task)]
    base += [DatePart(name, "minute") for name in dates]
    pilot = _fit_pilot([*base, *texts.numeric_features], sample, link, task)
    residuals, outputs = _compute_sample_residuals(pilot, sample, cache, link)
    if pairs := _select_pairs(pilot, sample, residuals, task):
        pilot = _fit_pilot([*pilot.inputs, *pairs], sample, link, task)
        residuals, outputs = _compute_sample_residuals(pilot, sample, cache, link)

    ranked, strong = _rank_features(pilot), _rank_features(pilot, _MIN_GAIN_FRACTION)
    derived = [item for item in strong if item in pairs][:_MAX_PAIRS]
    derived += [item for item in strong if item in texts.numeric_features]
    best = {*ranked[:MAX_BINNED_FEATURES], *base[: max(0, MAX_BINNED_FEATURES - len(ranked))]}
    best |= set(map(RawColumn, task.monotone_constraints))
    inputs = [item for item in base if item in best] + derived
    sources = split.assign_folds(sample.labels)[1]
    masks = [split.source_mask[fold, sources] for fold in (-1, *range(INNER_FOLD_COUNT), -1)]
    word_models = list(texts.fit_word_models(sample, residuals, lambda: masks, lambda: False))
    inputs += [score for models in word_models for score in models]
    return TableLayout(
        link,
        split,
        mean_weight or 1.0,
        pilot,
        outputs,
        tuple(_create_discretizer(item, cache, _BYTE_LEVELS) for item in inputs),
        _select_fields([item for item in ranked if item in inputs], dates, cache, task),
        tuple(word_models),
        frozenset(selection.find_trend_features([*base, *derived], cache, sample.labels.time)),
    )


def _has_many_categories(feature: FeatureTransform, task: TaskSpec) -> bool:
    is_categorical = feature.is_categorical(task.schema)
    return is_categorical and len(task.schema.by_name[feature.columns[0]].vocabulary) > _BYTE_LEVELS


def _fit_pilot(
    features: Sequence[FeatureTransform], sample: Block, link: Link, task: TaskSpec
) -> BoosterModel:
    """A small model, whose gains rank the features and whose residuals are encoded."""
    features = tuple(features) or (RawColumn(task.schema.names[0]),)
    rows = selection.subsample_block(
        sample, max(10_000, min(80_000, _PILOT_VALUES // len(features)))
    )
    config = feature_discovery.build_pilot_config(features, replace(task, loss=link.loss))
    rounds = max(5, round(_PILOT_ROUNDS / task.n_outputs**0.5))
    config = replace(
        config, parameters=config.parameters | _PILOT_PARAMETERS, rounds=rounds, patience=None
    )
    return train_booster(config, BlockStream.from_block(rows), FitOptions(task), rows.labels)


def _create_scorer(model: BoosterModel) -> Scorer:
    assert model.kernel_trees is not None
    return Scorer([model.kernel_trees.forest], [model.inputs])


def _rank_features(pilot: BoosterModel, min_fraction: float = 0.0) -> list[FeatureTransform]:
    order, min_gain = np.argsort(-pilot.gains, kind="stable"), min_fraction * pilot.gains.sum()
    return [pilot.inputs[index] for index in order if pilot.gains[index] > min_gain]


def _compute_sample_residuals(
    pilot: BoosterModel, sample: Block, cache: FeatureCache, link: Link
) -> tuple[list[selection.Residuals], np.ndarray]:
    """Return the residuals of the most uncertain outputs, and the indices of those."""
    predictions, labels = _create_scorer(pilot).predict(cache, len(sample))[0], sample.labels
    outputs = feature_discovery.select_outputs(predictions)
    residuals = _compute_residuals(link, labels.y, labels.weight, predictions, outputs)
    return [
        selection.Residuals(*pair) for pair in residuals.transpose(1, 2, 0).astype(float)
    ], outputs


def _compute_residuals(
    link: Link,
    y: np.ndarray,
    weight: np.ndarray | None,
    predictions: np.ndarray,
    outputs: np.ndarray,
) -> np.ndarray:
    pairs = feature_discovery.compute_derivatives(link.loss, y, predictions, outputs)
    residuals = np.array(pairs, np.float32).transpose(2, 0, 1)
    return np.ascontiguousarray(residuals if weight is None else residuals * weight[:, None, None])


def _select_pairs(
    pilot: BoosterModel, sample: Block, residuals: list[selection.Residuals], task: TaskSpec
) -> list[FeatureTransform]:
    """Return sums, differences and ratios. Calendar parts and weak features are not combined."""
    rows = selection.subsample_indices(sample, _PAIR_SEARCH_ROWS)
    block, residuals = sample.take(rows), [residual.take(rows) for residual in residuals]
    ranked = _rank_features(pilot, _MIN_GAIN_FRACTION)
    ranked = [feature for feature in ranked if not isinstance(feature, DatePart)]
    halves, cache = assign_inner_folds(block.labels, 2, task.seed + 1), FeatureCache(block.features)
    pairs = selection.select_pairwise_features(ranked, cache, residuals, halves, lambda: False)
    # Arithmetic on a date is meaningful only with another date.
    kinds = ({task.schema.by_name[name].kind == "date" for name in p.columns} for p in pairs)
    return [pair for pair, kind in zip(pairs, kinds, strict=True) if len(kind) == 1][
        : 2 * _MAX_PAIRS
    ]


def _select_fields(
    ranked: list[FeatureTransform], dates: list, cache: FeatureCache, task: TaskSpec
) -> tuple[Discretizer, ...]:
    schema = task.schema
    columns = [RawColumn(column.name) for column in schema.columns]
    categorical = [item for item in columns if item.is_categorical(schema)]
    # The pilot model has not seen the columns with many categories, so they have no rank.
    many = [item for item in categorical if _has_many_categories(item, task) or item not in ranked]
    many.sort(key=lambda item: not _has_many_categories(item, task))
    numeric = [item for item in ranked if not item.is_categorical(schema)][:_MAX_NUMERIC_FIELDS]
    numeric += [DatePart(name, "day") for name in dates[:2]]
    identifiers = [item for item in columns if _is_repeated_integer(item, cache)]
    identifiers = identifiers[:_MAX_NUMERIC_FIELDS]
    categorical = [*(item for item in ranked if item in categorical), *many]
    ordered = dict.fromkeys([*categorical[:12], *numeric, *identifiers])
    ordered |= dict.fromkeys(categorical[:MAX_FIELDS])
    return tuple(
        _create_discretizer(
            item, cache, _IDENTIFIER_LEVELS if item in identifiers else _FIELD_LEVELS
        )
        for item in ordered
    )


def _is_repeated_integer(feature: RawColumn, cache: FeatureCache) -> bool:
    """Such a column may hold the IDs of stores or users, whatever its gain as a number."""
    if cache.features.schema.by_name[feature.name].kind != "number":
        return False
    values = cache(feature)[np.isfinite(cache(feature))]
    if (values != np.floor(values)).any():
        return False
    counts = np.unique(values, return_counts=True)[1]
    # A count is concentrated on a few small values.
    is_spread = np.sort(counts)[-_BYTE_LEVELS // 4 :].sum() < 0.8 * len(values)
    return bool(is_spread and _BYTE_LEVELS < len(counts) < len(values) / 2)


def _create_discretizer(
    feature: FeatureTransform, cache: FeatureCache, max_levels: int
) -> Discretizer:
    schema = cache.features.schema
    if feature.is_categorical(schema):
        return Discretizer(feature, max(1, len(schema.by_name[feature.columns[0]].vocabulary)) + 1)
    return Discretizer.from_values(feature, cache(feature), max_levels)


def _stack_codes(
    discretizers: Sequence[Discretizer], cache: FeatureCache, dtype: np.dtype
) -> np.ndarray:
    codes = np.empty((len(discretizers), len(cache.features)), dtype)
    for index, discretizer in enumerate(discretizers):
        codes[index] = discretizer.compute(cache)
    return np.ascontiguousarray(codes.T)
