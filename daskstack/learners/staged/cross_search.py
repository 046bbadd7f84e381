"""Finding the crosses of fields whose mean residuals reduce the loss, on a bounded sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from daskstack.features import kernels
from daskstack.features.crosses import Cross, Discretizer
from daskstack.learners.staged.layout import TableLayout
from daskstack.learners.staged.shards import (
    INNER_FOLD_COUNT,
    TRAINING,
    Handle,
    Shard,
    StageRunner,
)

# Pairs of a field's index and the shift that coarsens its codes, in ascending order of index.
CrossKey = tuple[tuple[int, int], ...]
MAX_CROSSES = 24
_MAX_SAMPLE_ROWS = 1_500_000
_MAX_SAMPLE_VALUES = 24_000_000
_MAX_COMBINABLE_FIELDS = 16
_MAX_ORDER = 3
_ROUND_COUNT = 4
_CROSSES_PER_ROUND = 7
_SCORING_TASK_COUNT = 8
# Pseudo-counts: the mean of a slot with this many rows is shrunk by half.
_SHRINKAGES = np.array([2.0, 5.0, 12.0, 30.0, 80.0, 200.0, 600.0])
# Minimum loss reductions, in units of the residual variance. Noise rarely reaches them.
_MIN_GAIN, _MIN_GAIN_PER_ROW = 15.0, 1e-4


class ScoredCross(NamedTuple):
    gain: float  # as a fraction of the residual variance
    key: CrossKey
    output: int
    shrinkage: float


@dataclass(frozen=True)
class _SearchSample:
    """A candidate is scored by predicting each half of the rows from the other."""

    codes: list[np.ndarray]  # by field, each in its smallest dtype
    half_ids: np.ndarray
    direction_count: int  # 1 if the second half is later, so that it must not predict the first

    @property
    def predicted_row_count(self) -> float:
        return max(1.0, len(self.half_ids) * self.direction_count / 2)

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in (*self.codes, self.half_ids))


@dataclass(frozen=True)
class _SearchState:
    residuals: np.ndarray  # (outputs, rows, 2), less what the selected crosses explain
    mean_hessians: np.ndarray
    variance: float

    def __sizeof__(self) -> int:
        return self.residuals.nbytes


def build_cross(fields: Sequence[Discretizer], key: CrossKey) -> Cross:
    return Cross(tuple(fields[index] for index, _ in key), tuple(shift for _, shift in key))


def search_crosses(
    stages: StageRunner, layout: TableLayout, shards: list[Handle], row_count: int
) -> list[ScoredCross]:
    """Each round scores the candidates in parallel, selects greedily, and extends the selection."""
    if not layout.fields:
        return []
    fields, space = layout.bare_fields, _CandidateSpace(layout.fields)
    max_rows = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // len(fields))
    shard_count = int(np.clip(len(shards) * max_rows / row_count, 1, len(shards)))
    parts = stages.map_shards(
        "sample", partial(_take_training_rows, fields, max_rows), shards[:shard_count]
    )
    is_time_ordered = layout.split.period_starts is not None
    sample = stages.tasks.submit("search_sample", partial(_join_sample, is_time_ordered), parts)
    state = stages.tasks.submit("search_sample", _create_state, parts)
    del parts
    selected: list[ScoredCross] = []
    seen: set[CrossKey] = set()
    keys = sorted(set(space.list_single_keys()))
    for round_index in range(_ROUND_COUNT):
        limit = min(_CROSSES_PER_ROUND, MAX_CROSSES - len(selected))
        if not (keys and limit) or stages.should_stop():
            break
        seen.update(keys)
        batches = [keys[start::_SCORING_TASK_COUNT] for start in range(_SCORING_TASK_COUNT)]
        scores = stages.map_shards(
            "search", partial(_score_keys, fields), batches, sample, state, is_even=True
        )
        pool = [score for batch in stages.tasks.gather(scores) for score in batch]
        select = partial(_select_greedily, fields, pool, limit)
        outcome = stages.tasks.submit("search_select", select, sample, state)
        state = stages.tasks.submit("search_select", lambda result: result[2], outcome)
        added, pool = stages.tasks.result(
            stages.tasks.submit("search_select", lambda result: result[:2], outcome)
        )
        selected += added
        # Pairs follow the single fields, whose effects they would otherwise all share.
        extensions = (key for cross in added for key in space.extend_key(cross.key))
        candidates = set(extensions if round_index else space.list_pair_keys()) - seen
        keys = sorted(candidates | {cross.key for cross in pool})
    return selected


@dataclass(frozen=True)
class _CandidateSpace:
    fields: Sequence[Discretizer]

    @property
    def combinable(self) -> range:
        return range(min(len(self.fields), _MAX_COMBINABLE_FIELDS))

    def get_part(self, index: int, bit_count: int) -> tuple[int, int]:
        return index, self.fields[index].get_shift(bit_count)

    def list_single_keys(self) -> Iterator[CrossKey]:
        for index in range(len(self.fields)):
            yield from ((self.get_part(index, bit_count),) for bit_count in (8, 11, 16))

    def list_pair_keys(self) -> Iterator[CrossKey]:
        for first, second in combinations(self.combinable, 2):
            yield self.get_part(first, 5), self.get_part(second, 5)
            if (self.fields[first].levels is None) != (self.fields[second].levels is None):
                yield self.get_part(first, 9), self.get_part(second, 9)

    def extend_key(self, key: CrossKey) -> Iterator[CrossKey]:
        """Yield the key at finer resolutions, and with one more field."""
        for position, (index, shift) in enumerate(key):
            for finer in (max(0, shift - 2), max(0, shift - 4)):
                yield (*key[:position], (index, finer), *key[position + 1 :])
        for index in self.combinable if len(key) < _MAX_ORDER else ():
            if index not in dict(key):
                yield from (tuple(sorted((*key, self.get_part(index, bits)))) for bits in (4, 8))


def _take_training_rows(
    fields: Sequence[Discretizer], max_rows: int, shard: Shard
) -> tuple[np.ndarray, ...]:
    """Return the residuals, the half IDs, and then the codes of each field."""
    rows = np.flatnonzero(shard.role == TRAINING)
    rows = rows[:: max(1, -(-len(rows) // max_rows))]
    half_ids = (shard.inner_fold[rows] >= INNER_FOLD_COUNT // 2).astype(np.uint8)
    dtypes = (np.min_scalar_type(field.code_count - 1) for field in fields)
    codes = map(np.ndarray.astype, shard.codes.take(rows, axis=0).T, dtypes)
    return shard.residuals.take(rows, axis=0), half_ids, *codes


def _join_sample(is_time_ordered: bool, parts: list[tuple[np.ndarray, ...]]) -> _SearchSample:
    half_ids, *codes = map(np.concatenate, zip(*(part[1:] for part in parts), strict=True))
    return _SearchSample(codes, half_ids, 1 if is_time_ordered else 2)


def _create_state(parts: list[tuple[np.ndarray, ...]]) -> _SearchState:
    residuals = np.ascontiguousarray(np.concatenate([part[0] for part in parts]).swapaxes(0, 1))
    gradients, hessians = residuals[..., 0], residuals[..., 1]
    hessian_sums = hessians.sum(axis=1, dtype=float) + 1e-30
    gradients -= hessians * (gradients.sum(axis=1, dtype=float) / hessian_sums)[:, None]
    variance = float(np.square(gradients).sum(dtype=float) / hessian_sums.sum())
    return _SearchState(residuals, hessian_sums / max(1, residuals.shape[1]), variance or 1.0)


def _score_key(
    fields: Sequence[Discretizer],
    key: CrossKey,
    outputs: Sequence[int],
    sample: _SearchSample,
    state: _SearchState,
) -> Iterator[tuple[ScoredCross, np.ndarray, np.ndarray]]:
    """For each output, yield the score, each row's slot, and the sums by slot and half."""
    cross = build_cross(fields, key)
    slots = cross.find_slots([sample.codes[index] for index, _ in key])
    for output in outputs:
        sums = np.zeros((cross.slot_count, 2, 2), np.float32)
        kernels.add_residuals(sums, slots, sample.half_ids, state.residuals[output])
        shrinkages = _SHRINKAGES * state.mean_hessians[output]
        gains = kernels.compute_gains(sums, shrinkages, sample.direction_count)
        gains /= state.variance * sample.predicted_row_count
        best = int(gains.argmax())
        yield ScoredCross(float(gains[best]), key, output, float(shrinkages[best])), slots, sums


def _get_min_gain(sample: _SearchSample) -> float:
    return max(_MIN_GAIN / sample.predicted_row_count, _MIN_GAIN_PER_ROW)


def _score_keys(
    fields: Sequence[Discretizer], keys: list[CrossKey], sample: _SearchSample, state: _SearchState
) -> list[ScoredCross]:
    outputs = range(len(state.residuals))
    scores = (item[0] for key in keys for item in _score_key(fields, key, outputs, sample, state))
    return [score for score in scores if score.gain > _get_min_gain(sample)]


def _select_greedily(
    fields: Sequence[Discretizer],
    pool: list[ScoredCross],
    limit: int,
    sample: _SearchSample,
    state: _SearchState,
) -> tuple[list[ScoredCross], list[ScoredCross], _SearchState]:
    """Gains only decrease as crosses are selected, so only the best candidate is rescored."""
    state, pool = replace(state, residuals=state.residuals.copy()), sorted(pool)
    selected: list[ScoredCross] = []
    for _ in range(2 * limit):
        if not pool or len(selected) == limit:
            break
        stale = pool.pop()
        [(score, slots, sums)] = _score_key(fields, stale.key, [stale.output], sample, state)
        if score.gain <= _get_min_gain(sample):
            continue
        if pool and score.gain < 0.8 * pool[-1].gain:
            pool = sorted([*pool, score])
            continue
        # Subtracting the other half's means would make the halves' noise anticorrelated, which
        # hides the gain of every finer cross.
        means = sums[:, :, 0] / (sums[:, :, 1] + np.float32(score.shrinkage))
        kernels.subtract_means(state.residuals[score.output], slots, sample.half_ids, means)
        selected.append(score)
    return selected, pool, state
