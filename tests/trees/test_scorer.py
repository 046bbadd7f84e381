import pickle
from concurrent.futures import ThreadPoolExecutor

import lightgbm as lgb
import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier

from daskstack.errors import DataError, SettingError
from daskstack.trees import Forest, Scorer, from_lightgbm, from_sklearn
from daskstack.trees.kernels import descend

NAMES = np.array(["smooth", "skewed", "nullable", "zeros", "code", "constant"])


@pytest.fixture
def stack(table):
    """A scorer of different forests over overlapping columns, its input and expected output."""
    X, y = table
    X[:, 4] += 3
    labels = np.digitize(y, [0, 2])

    def fit_booster(rows, target, categorical="auto", **params):
        data = lgb.Dataset(rows, target, categorical_feature=categorical)
        booster = lgb.train({"verbose": -1, "num_threads": 1, **params}, data, 5)
        return from_lightgbm(booster.model_to_string()), booster.predict(rows, num_threads=1)

    def fit_bagging(model, rows, target, method):
        return from_sklearn(model.fit(rows, target)), getattr(model, method)(rows)

    all_columns, subset = slice(None), [4, 2, 0]
    shallow = RandomForestClassifier(3, max_depth=5, random_state=0)
    members = [
        (all_columns, *fit_booster(X, y, [4], zero_as_missing=True)),
        (subset, *fit_bagging(ExtraTreesRegressor(2, random_state=0), X[:, subset], y, "predict")),
        (all_columns, *fit_bagging(shallow, X, labels, "predict_proba")),
        (all_columns, *fit_booster(X, y, min_gain_to_split=1e12)),
        (subset, *fit_booster(X[:, subset], labels, objective="multiclass", num_class=3)),
        (
            all_columns,
            *fit_bagging(RandomForestClassifier(2, random_state=0), X, labels, "predict_proba"),
        ),
        (
            all_columns,
            *fit_bagging(RandomForestClassifier(2, random_state=0), X, X[:, 4], "predict_proba"),
        ),
        (all_columns, *fit_bagging(ExtraTreesRegressor(1, random_state=0), X, y, "predict")),
    ]
    scorer = Scorer([m[1] for m in members], [list(NAMES[m[0]]) for m in members])
    return scorer, dict(zip(NAMES, X.T, strict=True)), [m[2].reshape(len(X), -1) for m in members]


def assert_scores(scorer, columns, expected, rows=slice(None)):
    results = scorer.predict(lambda key: columns[key][rows], len(expected[0][rows]))
    for actual, reference in zip(results, expected, strict=True):
        assert actual.dtype == np.float64
        np.testing.assert_allclose(actual, reference[rows], rtol=0, atol=1e-12, strict=True)


def test_any_number_of_rows(stack):
    for n in (0, 1, 4, 5, 63, 64, 65, 255, 257, 1023, 1024, 1025, 3000):
        assert_scores(*stack, slice(n))


def test_deep_forests_in_several_batches(stack, monkeypatch):
    monkeypatch.setattr(descend, "_BATCH_BYTES", 14_000)
    assert_scores(*stack)


@pytest.mark.parametrize("method", ["scan", "walk"])
def test_scan_and_walk_support_any_forest(stack, monkeypatch, method):
    monkeypatch.setattr(Forest, "method", method)
    assert_scores(*stack)


def test_each_used_key_is_requested_once(stack):
    scorer, columns, _ = stack
    requested = []
    scorer.predict(lambda key: requested.append(key) or columns[key], 3000)
    assert sorted(requested) == sorted(NAMES[:5])


def test_any_column_layout(stack):
    scorer, columns, expected = stack
    unaligned = np.frombuffer(b"\0" + columns["smooth"].tobytes(), offset=1)
    columns.update(smooth=unaligned, code=columns["code"].astype(np.int8))
    columns.update(nullable=columns["nullable"].astype(">f8"))
    assert not unaligned.flags.writeable
    assert_scores(scorer, columns, expected)
    assert_scores(scorer, columns, expected, slice(None, None, -3))


def test_threads_share_a_scorer(stack):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: assert_scores(*stack, slice(i, None)), range(2999, 0, -100)))


def test_pickles_with_read_only_buffers(stack):
    scorer, columns, expected = stack
    assert_scores(*stack)
    buffers = []
    data = pickle.dumps(scorer, protocol=5, buffer_callback=buffers.append)
    copy = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert_scores(copy, columns, expected)
    assert_scores(copy, columns, expected, slice(1))


def test_no_forests():
    assert Scorer([], []).predict({}.get, 10) == []


def test_wrong_shapes_are_refused(stack, table):
    scorer, columns, _ = stack
    with pytest.raises(DataError, match="3001 rows"):
        scorer.predict(columns.get, 3001)
    with pytest.raises(SettingError, match="6 features"):
        Scorer([from_sklearn(ExtraTreesRegressor(1).fit(*table))], [["a"]])
