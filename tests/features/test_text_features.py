"""Text features of the built-in models, and label leakage through them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from daskstack import StackingClassifier, StackingRegressor, load
from daskstack.data.block import Block, Labels
from daskstack.data.features import Features, StoredFeatures
from daskstack.data.schema import Column, Schema
from daskstack.features.base import FeatureCache
from daskstack.features.selection import Residuals
from daskstack.features.target_encoding import InnerFolds
from daskstack.features.text import TextCandidates, TextLength, TextNumber, factorize_texts
from tests.samples import partition_at

ROWS = 3_000
SCHEMA = Schema((Column("note", "text", "str"),))
MODELS = ["lightgbm", "shallow", "smooth", "network"]


def make_reviews(rows, seed, words=None, separator=" "):
    """Return distinct notes whose target is a sum of per-word effects."""
    words = np.array(
        words or [f"{a}{b}" for a in "bcdfghjk" for b in ("an", "el", "it", "op", "ux")]
    )
    rng = np.random.default_rng(seed)
    indices = rng.integers(len(words), size=(rows, 6))
    y = np.random.default_rng(0).normal(size=len(words))[indices].sum(axis=1)
    notes = [separator.join(row) for row in words[indices]]
    other = rng.random(rows)
    return pd.DataFrame({"note": notes, "other": other, "y": y + rng.normal(0, 0.5, rows)})


def make_cache(notes, dtype="str"):
    return FeatureCache(
        StoredFeatures(SCHEMA, pd.DataFrame({"note": pd.Series(notes, dtype=dtype)}))
    )


def make_block(notes, **labels):
    zeros = np.zeros(len(notes), int)
    block_labels = Labels(zeros * 1.0, None, np.arange(len(notes)), zeros, zeros, **labels)
    return Block(make_cache(notes).features, block_labels)


def compute_training_scores(block, y):
    """Return the out-of-fold word scores of the training rows, for residuals ``y``."""
    block = replace(block, labels=replace(block.labels, y=y))
    residuals, folds = (
        [Residuals(y, np.ones(len(y)))],
        InnerFolds(block.labels, block.labels.position),
    )
    candidates = TextCandidates.from_sample(block)
    return list(
        candidates.fit_word_scores([block], block, residuals, folds, lambda: False).values()
    )


@pytest.fixture(scope="module")
def table():
    return make_reviews(ROWS, seed=1)


@pytest.fixture(scope="module")
def stack(table):
    return StackingRegressor(MODELS, "average", cv=0.2, n_jobs=1).fit(table, "y")


def test_word_scores_generalize_to_unseen_texts(stack):
    new = make_reviews(1_000, seed=2)
    baseline_error, *text_model_errors = (stack.transform(new) - new[["y"]].to_numpy()).std(axis=0)
    assert baseline_error > 0.95 * new.y.std()
    assert max(text_model_errors) < 0.4 * new.y.std()


def test_unspaced_script_with_three_classes():
    characters = [chr(0x4E00 + 7 * index) for index in range(40)]
    train, new = (make_reviews(ROWS, seed, characters, separator="") for seed in (1, 2))
    stack = StackingClassifier(["shallow"], cv=0.2).fit(
        train[["note"]], np.digitize(train.y, [-1, 1])
    )
    assert stack.score(new[["note"]], np.digitize(new.y, [-1, 1])) > 0.7


def test_prefixes_generalize_to_unseen_codes():
    def make_codes(seed):
        rng = np.random.default_rng(seed)
        letters = rng.choice(list("ABCDEFGH"), size=(ROWS, 7))
        y = (letters[:, 0] > "D") + rng.normal(0, 0.2, ROWS)
        return pd.DataFrame({"code": list(map("".join, letters))}), y

    assert StackingRegressor(["shallow"], cv=0.2).fit(*make_codes(0)).score(*make_codes(1)) > 0.75


def test_number_formatted_as_text():
    def make_bills(seed):
        prices = np.random.default_rng(seed).uniform(0, 5_000, ROWS)
        return pd.DataFrame({"bill": [f"${price:,.2f}" for price in prices]}), np.sin(prices / 300)

    assert StackingRegressor(["shallow"], cv=0.2).fit(*make_bills(0)).score(*make_bills(1)) > 0.98


def test_saved_word_scores_match_in_batch_scoring(stack, tmp_path):
    new = make_reviews(300, seed=3)
    new.loc[:3, "note"] = [None, "", "…!?", "words that nobody wrote"]
    expected = stack.predict(new)
    assert np.isfinite(expected).all()
    stack.save(tmp_path / "model")
    new.to_parquet(tmp_path / "new.parquet")
    load(tmp_path / "model").predict_to_parquet(tmp_path / "new.parquet", tmp_path / "out")
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out").prediction, expected, rtol=1e-9)


@pytest.mark.parametrize("dtype", ["object", "category", "string"])
def test_prediction_ignores_dtype_case_and_batch(stack, dtype):
    new = make_reviews(50, seed=3)
    new.loc[0, "note"] = None
    other = new.assign(note=(" " + new.note.str.upper()).astype(dtype))
    expected = stack.predict(new)
    np.testing.assert_allclose(stack.predict(other), expected, rtol=1e-9)
    single_rows = [stack.predict(other[index : index + 1])[0] for index in (0, 1)]
    np.testing.assert_allclose(single_rows, expected[:2], rtol=1e-9)


def test_text_models_do_not_depend_on_partitions_or_workers(stack, table, client):
    other = StackingRegressor(MODELS, "average", cv=0.2).fit(partition_at(table, [3, 800]), "y")
    np.testing.assert_array_equal(other.transform(table), stack.transform(table))


@pytest.mark.parametrize(
    ("rule", "changed", "unaffected"),
    [
        ({}, np.arange(ROWS) == 5, np.arange(ROWS) == 5),
        ({"inner_group_id": np.arange(ROWS) // 20}, np.arange(ROWS) == 5, np.arange(ROWS) < 20),
        ({"time": np.arange(ROWS) * 1.0}, np.arange(ROWS) == 1_500, np.arange(ROWS) <= 1_500),
    ],
    ids=["same_row", "same_group", "earlier_rows"],
)
def test_word_score_does_not_leak_labels(table, rule, changed, unaffected):
    block, y = make_block(table.note, **rule), table.y.to_numpy()
    (before,), (after,) = (
        compute_training_scores(block, y),
        compute_training_scores(block, y + changed),
    )
    np.testing.assert_array_equal(after[unaffected], before[unaffected])
    assert (after != before).any()


def test_uninformative_words_get_no_score(table):
    assert not compute_training_scores(
        make_block(table.note), np.random.default_rng(5).normal(size=ROWS)
    )


@pytest.mark.parametrize("template", ["{}", "row {}", "ORD-2024-{:06}", "{}@shop.example.org"])
def test_identifier_does_not_leak_row_order(template):
    block = make_block([template.format(number) for number in range(ROWS)])
    assert TextCandidates.from_sample(block) == TextCandidates((), {})


def test_all_digit_codes_are_not_numeric_features():
    assert not TextCandidates.from_sample(
        make_block([str(number % 90) for number in range(ROWS)])
    ).numeric_features


def test_hash_digits_are_not_numeric_features():
    rng = np.random.default_rng(0)
    assert not TextCandidates.from_sample(
        make_block([rng.bytes(16).hex() for _ in range(ROWS)])
    ).numeric_features


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("$1,200.50", [1200.5]),
        ("-3.5 °C", [-3.5]),
        ("18-29", [18, 29]),
        ("9/30/2024 0:00", [9, 30, 2024]),
        ("1,2,3", [1, 2, 3]),
        ("\uff11\uff12 months", [12]),
        ("9" * 400, []),
        ("none", []),
        ("", []),
        (None, []),
    ],
)
def test_number_extraction(text, numbers):
    actual = [make_cache(["7", text])(TextNumber("note", index))[1] for index in range(3)]
    np.testing.assert_array_equal(actual, numbers + [np.nan] * (3 - len(numbers)))


def test_length_is_normalized_and_truncated():
    actual = make_cache(["na\u00efve", "nai\u0308ve", None, "x" * 50_000])(TextLength("note"))
    np.testing.assert_array_equal(actual, [6, 6, np.nan, 1_000])


def test_token_hashes_are_stable():
    texts = factorize_texts(pd.Series(["Go on"]))[1]
    hashes = texts.tokens[1]
    assert hashes[[0, 2, 6]].tolist() == [
        15457165994373477539,
        2206490906573593122,
        17908823547184226393,
    ]
    np.testing.assert_allclose(texts.to_matrix(hashes).toarray(), 7**-0.5)


@pytest.mark.parametrize("seed", range(5))
def test_take_from_concatenated_features_matches_the_original(seed):
    rng, notes = np.random.default_rng(seed), pd.Series([f"n{number}" for number in range(40)])
    parts = np.split(notes.to_numpy(), np.sort(rng.integers(41, size=4)))
    joined = Features.concat([make_cache(part).features for part in parts])
    indices = rng.integers(40, size=15)
    for rows in (
        indices,
        np.sort(indices),
        indices[:0],
        slice(*np.sort(indices[:2])),
        slice(30, 99),
    ):
        assert joined.take(rows).get_raw_column("note").tolist() == notes.iloc[rows].tolist()
