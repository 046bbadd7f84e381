import numpy as np
import pytest

from daskstack.trees import Scorer
from daskstack.trees.forest import ZERO_THRESHOLD


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def table(rng):
    """Columns: smooth, skewed, with NaN, mostly zero, small integers, constant."""
    n = 3000
    X = np.column_stack(
        [
            rng.normal(size=n),
            rng.lognormal(sigma=4, size=n),
            rng.normal(size=n),
            rng.normal(size=n) * (rng.random(n) < 0.5),
            rng.integers(-3, 4, n),
            np.ones(n),
        ]
    )
    is_missing = rng.random(n) < 0.2
    y = (
        X[:, 0] * X[:, 4]
        + np.log(X[:, 1]) / 4
        + np.where(is_missing, 3, X[:, 2])
        + 2 * (X[:, 3] == 0)
    )
    X[is_missing, 2] = np.nan
    return X, y + rng.normal(size=n)


@pytest.fixture
def make_boundary_rows(rng):
    """Sample rows of ``X``, with some values at or adjacent to the forest's thresholds."""

    def make_rows(forest, X, n=2100):
        rows = X[rng.integers(len(X), size=n)]
        special = [
            0.0,
            -0.0,
            ZERO_THRESHOLD,
            -ZERO_THRESHOLD,
            1e-36,
            -1e-36,
            -0.5,
            -1,
            0.5,
            2.0**31,
            1e30,
        ]
        special += [np.nan] * 4 * forest.accepts_nan
        special += [np.inf, -np.inf, 1e300, -1e308] * forest.accepts_inf
        for feature in forest.used_features:
            edges = forest.threshold[forest.feature == feature]
            edges = edges[np.abs(edges) < 1e38]
            pool = [edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)]
            single = edges.astype(np.float32)
            pool += [single, np.nextafter(single, np.inf), np.nextafter(single, -np.inf)]
            for values, fraction in ((np.concatenate([*pool, [0]]), 0.3), (special, 0.1)):
                cells = rng.random(n) < fraction
                rows[cells, feature] = rng.choice(values, cells.sum())
        return rows

    return make_rows


@pytest.fixture
def assert_matches(make_boundary_rows):
    """Compare a forest with its library's ``predict``, for both precisions and batch sizes."""

    def check_forest(forest, predict, X):
        assert forest is not None
        scorer = Scorer([forest], [range(X.shape[1])])

        def score_rows(rows):
            return scorer.predict(lambda key: rows[:, key], len(rows))[0]

        doubles = make_boundary_rows(forest, X)
        with np.errstate(over="ignore"):
            singles = np.asfortranarray(doubles, np.float32)
        for rows in (doubles, singles):
            actual = score_rows(rows)
            assert actual.shape == (len(rows), forest.n_outputs)
            np.testing.assert_allclose(
                actual, predict(rows).reshape(len(rows), -1), rtol=1e-12, atol=1e-12
            )
            small_batches = np.concatenate([score_rows(rows[i : i + 3]) for i in range(0, 300, 3)])
            np.testing.assert_array_equal(small_batches, actual[:300])

    return check_forest
