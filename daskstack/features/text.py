"""Selecting, fitting and computing text features: length, embedded numbers, bag-of-words scores.

Saved models depend on the parsing and tokenization rules, so they must never change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from scipy import sparse
from scipy.sparse.linalg import lsqr

from daskstack.class_registry import register_dataclass
from daskstack.data.block import Block
from daskstack.data.features import Features
from daskstack.data.hashing import hash_integers, hash_to_bucket
from daskstack.data.schema import ColumnName
from daskstack.data.value_formats import replace_with_null
from daskstack.data.values import factorize_as_text
from daskstack.features.base import FeatureCache, FeatureTransform, SingleColumnTransform
from daskstack.features.selection import Residuals, get_min_gain, subsample_block, subsample_indices
from daskstack.features.target_encoding import InnerFolds

_MAX_CHARACTERS = 1_000
_PREFIX_LENGTHS = (1, 2, 3, 4)
_NUMBER = r"\d+(?:,\d{3}\b)*(?:\.\d+)?"
# A dash is a minus sign only at the start. Elsewhere it separates a range, a date or a code.
_NUMBERS = rf"^(?P<minus>-)?\D*(?P<n0>{_NUMBER})(?:\D+(?P<n1>{_NUMBER}))?(?:\D+(?P<n2>{_NUMBER}))?"
_WORD_SEPARATOR = r"[^\pL\pN\pM]+"
# These scripts have no spaces between words, so each character is a token.
_UNSPACED_CHARACTER = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])"
_BATCH_SIZE = 2_048
MAX_WORD_SCORES = 8
MAX_NUMERIC_TEXT_FEATURES = 60
MAX_TOKENS = 2_000_000
_MAX_TEXT_COLUMNS = 30
_MAX_VOCABULARY = 30_000
_PROFILE_ROWS = 2_000
# A column with at most this many distinct texts is treated as categorical only.
_MAX_CATEGORICAL_TEXTS = 50
_MAX_CATEGORICAL_NUMBERS = 3
_MAX_TEMPLATES = 50
_MIN_SENTENCE_SPACES = 1.5
# Ridge penalties in descending order, relative to the mean hessian.
_PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3)
_LSQR_OPTIONS = {"atol": 1e-3, "btol": 1e-3, "iter_lim": 25}


def factorize_texts(values: pd.Series) -> tuple[np.ndarray, TextColumn]:
    """Return a code per row and the distinct texts, so that each text is tokenized once."""
    codes, categories = factorize_as_text(values)
    # A categorical dtype can have categories that do not occur in these rows.
    codes, used = pd.factorize(codes)
    texts = pa.table({"text": categories.array.take(used, allow_fill=True)})["text"]
    return codes, TextColumn(texts.cast(pa.large_string()))


class TextColumn:
    """Tokenizing needs many times the memory of the text: use `iter_batches` on long columns."""

    def __init__(self, texts: pa.ChunkedArray) -> None:
        self._raw = texts

    def __len__(self) -> int:
        return len(self._raw)

    def iter_batches(self) -> Iterator[TextColumn]:
        starts = range(0, max(1, len(self)), _BATCH_SIZE)
        return (TextColumn(self._raw.slice(start, _BATCH_SIZE)) for start in starts)

    @cached_property
    def lengths(self) -> np.ndarray:
        return pc.utf8_length(self._texts).to_numpy(zero_copy_only=False).astype(float)

    @property
    def space_count(self) -> int:
        return pc.sum(pc.count_substring(self._texts, " "), min_count=0).as_py()

    @property
    def template_count(self) -> int:
        """The number of distinct texts after removing their numbers."""
        return pc.count_distinct(pc.replace_substring_regex(self._texts, _NUMBER, "")).as_py()

    @property
    def is_all_digits(self) -> bool:
        return pc.all(pc.ascii_is_decimal(self._texts), min_count=0).as_py()

    @cached_property
    def numbers(self) -> np.ndarray:
        """The first three numbers, shape (3, texts), rounded to float32 as a file may hold them."""
        minus, *groups = pc.extract_regex(self._texts, _NUMBERS).flatten()
        digits = (pc.replace_substring(group, ",", "") for group in groups)
        parsed = (replace_with_null(text, pc.equal(text, "")).cast(pa.float32()) for text in digits)
        numbers = np.array([array.to_numpy(zero_copy_only=False) for array in parsed], float)
        numbers[0, pc.equal(minus, "-").fill_null(False).to_numpy(zero_copy_only=False)] *= -1
        return np.where(np.isinf(numbers), np.nan, numbers)

    @cached_property
    def tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """The text index and the hash of every word, word bigram and prefix."""
        lowercase = pc.utf8_lower(self._texts)
        word_rows, words = _hash_words(lowercase)
        starts = np.flatnonzero(word_rows[:-1] == word_rows[1:])
        rows = [word_rows, word_rows[starts]]
        hashes = [words, hash_integers(words[starts], "pair") ^ words[starts + 1]]
        for length in _PREFIX_LENGTHS:
            rows.append(np.flatnonzero(self.lengths > length))
            prefixes = pc.utf8_slice_codeunits(lowercase.take(rows[-1]), 0, length)
            hashes.append(hash_integers(_hash_strings(prefixes), "prefix"))
        return np.concatenate(rows), np.concatenate(hashes)

    def to_matrix(self, keys: np.ndarray) -> sparse.coo_array:
        """Return token counts of shape (texts, keys), divided by sqrt(tokens in the text)."""
        rows, hashes = self.tokens
        weights = np.bincount(rows)[rows] ** -0.5
        columns = pc.index_in(hashes, value_set=pa.array(keys)).fill_null(-1).to_numpy()
        known = np.flatnonzero(columns >= 0)
        indices = rows[known], columns[known]
        return sparse.coo_array((weights[known], indices), shape=(len(self), len(keys)))

    @cached_property
    def _texts(self) -> pa.Array:
        truncated = pc.utf8_slice_codeunits(self._raw, 0, _MAX_CHARACTERS)
        return pc.utf8_trim_whitespace(pc.utf8_normalize(truncated, "NFKD")).combine_chunks()


def _hash_words(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the text index and the hash of each word, in order."""
    # Regular expressions are slow, so apply them to distinct whitespace-separated chunks only.
    chunks = pc.utf8_split_whitespace(texts)
    encoded = chunks.flatten().dictionary_encode()
    spaced = pc.replace_substring_regex(encoded.dictionary, _UNSPACED_CHARACTER, r" \1 ")
    words = pc.split_pattern_regex(spaced, _WORD_SEPARATOR)
    lists = pa.ListArray.from_arrays(words.offsets, _hash_strings(words.values))
    lists = lists.take(encoded.indices)
    rows = pc.list_parent_indices(chunks).take(pc.list_parent_indices(lists)).to_numpy()
    hashes = lists.flatten().to_numpy()
    is_word = hashes != xxhash.xxh64_intdigest(b"")
    return rows[is_word], hashes[is_word]


def _hash_strings(texts: pa.Array) -> np.ndarray:
    encoded = texts.cast(pa.large_binary()).dictionary_encode()
    hashes = np.fromiter(map(xxhash.xxh64_intdigest, encoded.dictionary.to_pylist()), np.uint64)
    return hashes[encoded.indices.to_numpy()]


@register_dataclass("length")
@dataclass(frozen=True)
class TextLength(SingleColumnTransform):
    cost = 300.0

    def compute(self, cache: FeatureCache) -> np.ndarray:
        codes, texts = _get_texts(self.name, cache)
        return np.concatenate([batch.lengths for batch in texts.iter_batches()])[codes]


@register_dataclass("figure")
@dataclass(frozen=True)
class TextNumber(SingleColumnTransform):
    """The n-th number in a text, such as the price in "$1,200" or the month in "9/30/2024"."""

    index: int

    cost = 300.0

    def compute(self, cache: FeatureCache) -> np.ndarray:
        codes, texts = _get_texts(self.name, cache)
        batches = (batch.numbers for batch in texts.iter_batches())
        numbers = cache.get_or_compute(("numbers", self.name), lambda: np.hstack(list(batches)))
        return numbers[self.index][codes]


@register_dataclass("words")
@dataclass(frozen=True, eq=False)
class BagOfWordsScore(SingleColumnTransform):
    """A linear model of a text's tokens. Tokens not seen in training contribute zero."""

    keys: np.ndarray  # token hashes
    coefficients: np.ndarray

    cost = 3_000.0

    def compute(self, cache: FeatureCache) -> np.ndarray:
        return compute_word_scores([self], cache)[self]


# The scores of one column, each with its coefficients by inner fold.
FoldWordModels = dict[BagOfWordsScore, np.ndarray]


def compute_word_scores(
    features: Iterable[FeatureTransform], cache: FeatureCache
) -> dict[FeatureTransform, np.ndarray]:
    """Compute every `BagOfWordsScore` in ``features``, tokenizing each column only once."""
    scores: dict[FeatureTransform, np.ndarray] = {}
    models = dict.fromkeys(feature for feature in features if isinstance(feature, BagOfWordsScore))
    for name in {model.name for model in models}:
        codes, texts = _get_texts(name, cache)
        chunks: dict[BagOfWordsScore, list[np.ndarray]] = {m: [] for m in models if m.name == name}
        for batch in texts.iter_batches():
            # The models of a stack usually have the same vocabulary.
            matrices = {}
            for model, model_chunks in chunks.items():
                if (vocabulary := model.keys.tobytes()) not in matrices:
                    matrices[vocabulary] = batch.to_matrix(model.keys)
                model_chunks.append(np.ravel(matrices[vocabulary] @ model.coefficients))
        scores |= {model: np.concatenate(chunks[model])[codes] for model in chunks}
    return scores


def _get_texts(name: ColumnName, cache: FeatureCache) -> tuple[np.ndarray, TextColumn]:
    get_column = cache.features.get_raw_column
    return cache.get_or_compute(("texts", name), lambda: factorize_texts(get_column(name)))


@dataclass(frozen=True)
class TextCandidates:
    numeric_features: tuple[FeatureTransform, ...]  # embedded numbers and lengths
    tokens_per_row: dict[ColumnName, float]  # for the columns that may get a bag-of-words score

    @classmethod
    def from_sample(cls, sample: Block) -> Self:
        features = subsample_block(sample, _PROFILE_ROWS).features
        numeric: list[FeatureTransform] = []
        token_counts = {}
        for name in [column.name for column in features.schema.columns if column.is_categorical]:
            codes, texts = factorize_texts(features.get_raw_column(name))
            if len(texts) <= _MAX_CATEGORICAL_NUMBERS:
                continue
            codes = codes[np.isfinite(texts.lengths)[codes]]
            numbers = [values[np.isfinite(values)] for values in texts.numbers[:, codes]]
            has_sentences = texts.space_count >= _MIN_SENTENCE_SPACES * len(texts)
            is_id = [len(pd.unique(values[values % 1 == 0])) == len(codes) for values in numbers]
            # The number in an identifier would only leak the row order.
            if any(is_id) and not has_sentences:
                continue
            # In prose or hashes the n-th number has no fixed meaning. All-digit text is a code.
            if texts.template_count <= _MAX_TEMPLATES and not texts.is_all_digits:
                for index, values in enumerate(numbers):
                    is_usable = 2 * len(values) > len(codes) and not is_id[index]
                    if is_usable and len(np.unique(values)) > _MAX_CATEGORICAL_NUMBERS:
                        numeric.append(TextNumber(name, index))
            if len(texts) > _MAX_CATEGORICAL_TEXTS:
                numeric += [TextLength(name)] if has_sentences else []
                token_counts[name] = len(texts.tokens[0]) / len(features)
        longest = sorted(token_counts.items(), key=lambda item: -item[1])[:_MAX_TEXT_COLUMNS]
        return cls(tuple(numeric[:MAX_NUMERIC_TEXT_FEATURES]), dict(longest))

    def fit_word_scores(
        self,
        blocks: Iterable[Block],
        sample: Block,
        residuals: Sequence[Residuals],
        folds: InnerFolds,
        should_stop: Callable[[], bool],
    ) -> dict[FeatureTransform, np.ndarray]:
        """Fit on ``sample``; return each score with its out-of-fold values by row position."""
        scores: dict[FeatureTransform, np.ndarray] = {}
        for models in self.fit_word_models(
            sample, residuals, lambda: folds.train_masks, should_stop
        ):
            scores |= _predict_out_of_fold(models, blocks, folds.fold_ids, should_stop)
        return scores

    def fit_word_models(
        self,
        sample: Block,
        residuals: Sequence[Residuals],
        get_train_masks: Callable[[], Sequence[np.ndarray]],
        should_stop: Callable[[], bool],
    ) -> Iterator[FoldWordModels]:
        """Yield the models of each column. The first mask fits the model, the others its folds."""
        model_count = 0
        for name, token_count in self.tokens_per_row.items():
            if should_stop() or model_count + len(residuals) > MAX_WORD_SCORES:
                break
            rows = subsample_indices(sample, MAX_TOKENS / max(token_count, 1.0))
            ridge = _BagOfWordsRidge(sample.features.take(rows).get_raw_column(name))
            models = {}
            for residual in (residual.take(rows) for residual in residuals if not should_stop()):
                if (penalty := ridge.select_penalty(residual)) is not None:
                    fits = [ridge.fit(residual, mask[rows], penalty) for mask in get_train_masks()]
                    models[BagOfWordsScore(name, ridge.keys, fits[0])] = np.array(fits[1:])
            model_count += len(models)
            if models:
                yield models


class _BagOfWordsRidge:
    """Ridge regression on IDF-weighted tokens, with the rows grouped by distinct text."""

    def __init__(self, values: pd.Series) -> None:
        self._codes, texts = factorize_texts(values)
        keys = pd.unique(texts.tokens[1])
        matrix = texts.to_matrix(keys).tocsc()
        frequencies = np.diff(matrix.indptr)
        vocabulary_size = min(_MAX_VOCABULARY, np.count_nonzero(frequencies > 1))
        top = np.lexsort((keys, -frequencies))[:vocabulary_size]
        self.keys = keys[top]
        idf = 1 + np.log(matrix.shape[0] / frequencies[top])
        self._idf = idf / np.average(idf, weights=frequencies[top]) if len(top) else idf
        self._matrix = (matrix[:, top] * self._idf).tocsr()

    def select_penalty(self, residual: Residuals) -> float | None:
        """Cross-validate on two halves of the texts. Return None if the gain is insignificant."""
        gradient, hessian = residual.sum_by_code(self._codes, self._matrix.shape[0])
        half = hash_to_bucket(np.arange(len(gradient)), 2, "texts").astype(bool)
        halves = [Residuals(gradient * mask, hessian * mask) for mask in (half, ~half)]
        best_penalty, best_gain = None, 0.0
        for penalty in np.multiply(_PENALTIES, residual.hessian.mean()) if len(self.keys) else ():
            first, second = (self._solve_ridge(sums, penalty) for sums in halves)
            score = np.where(half, self._matrix @ second, self._matrix @ first)
            if (gain := float(score @ (2 * gradient - score * hessian))) < best_gain:
                break
            best_penalty, best_gain = float(penalty), gain
        return best_penalty if best_gain > get_min_gain([residual]) else None

    def fit(self, residual: Residuals, train_mask: np.ndarray, penalty: float) -> np.ndarray:
        """Return one coefficient per key, with the IDF weight folded in."""
        sums = residual.take(train_mask).sum_by_code(self._codes[train_mask], self._matrix.shape[0])
        return (self._solve_ridge(sums, penalty) * self._idf).astype(np.float32)

    def _solve_ridge(self, sums: Residuals, penalty: float) -> np.ndarray:
        rows = np.flatnonzero(sums.hessian)
        matrix, weights = self._matrix[rows], np.sqrt(sums.hessian[rows])
        matrix.data *= np.repeat(weights, np.diff(matrix.indptr))
        target = sums.negative_gradient[rows] / weights
        return lsqr(matrix, target, damp=penalty**0.5, **_LSQR_OPTIONS)[0]


def predict_fold_scores(
    models: FoldWordModels, features: Features, fold_ids: np.ndarray
) -> dict[FeatureTransform, np.ndarray]:
    """Score each row with the coefficients of its fold."""
    first = next(iter(models))
    codes, texts = factorize_texts(features.get_raw_column(first.name))
    matrix = texts.to_matrix(first.keys).tocsr()
    return {model: (matrix @ folds.T)[codes, fold_ids] for model, folds in models.items()}


def _predict_out_of_fold(
    models: FoldWordModels,
    blocks: Iterable[Block],
    fold_ids: np.ndarray,
    should_stop: Callable[[], bool],
) -> dict[FeatureTransform, np.ndarray]:
    scores: dict[FeatureTransform, np.ndarray] = {
        model: np.zeros(len(fold_ids), np.float32) for model in models
    }
    for batch in (batch for block in blocks for batch in block.iter_batches(_BATCH_SIZE)):
        if should_stop():
            return {}
        positions = batch.labels.position
        for model, values in predict_fold_scores(
            models, batch.features, fold_ids[positions]
        ).items():
            scores[model][positions] = values
    return scores
