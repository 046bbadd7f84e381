"""Reference rows, DeepSHAP, derived features, and models that the first release saved."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from daskstack import StackingRegressor
from daskstack.data.background import Background
from daskstack.data.features import StoredFeatures
from daskstack.data.schema import Column, Schema
from daskstack.errors import DataError
from daskstack.execution import ingest
from daskstack.explanations import members
from daskstack.explanations.deep_shap import DeepShap, Network
from daskstack.explanations.source_columns import SourceMapper
from daskstack.explanations.stack_explainer import explain_rows
from daskstack.features.base import FeatureCache, Ratio, RawColumn, WeightedSum, get_raw_columns
from daskstack.features.spline_basis import SplineBasis
from daskstack.learners.builtin.dense_model import DenseModel, RbfFeatures
from daskstack.learners.builtin.link import Link
from daskstack.numerics.losses import SquaredError
from tests.explanations.test_explain import assert_additive
from tests.persistence.test_format_1 import load_fixture
from tests.samples import make_mixed_table, make_numeric_table, partition_at

SCHEMA = Schema(tuple(Column(name, "number", "float64") for name in "abcd"))
FEATURES = StoredFeatures(SCHEMA, make_numeric_table(200))
REFERENCES = Background.from_sample(FEATURES).create_references(SCHEMA, 16)


@pytest.mark.parametrize(("seed", "hidden_sizes"), [(0, ()), (1, (5,)), (2, (5, 7))])
def test_deep_shap_sums_to_the_scores_of_a_random_network(seed, hidden_sizes):
    rng, cache = np.random.default_rng(seed), FeatureCache(FEATURES)
    basis = SplineBasis.fit(get_raw_columns(SCHEMA), cache, 3, 100)
    sizes, is_read = [basis.width, *hidden_sizes, 3], basis.input_indices != 3
    weights = [rng.normal(size=(2, sizes[i + 1], sizes[i])) for i in range(len(sizes) - 1)]
    biases = [rng.normal(size=weight.shape[:2]) for weight in weights]
    rbf = RbfFeatures(*(rng.normal(size=s) / 3 for s in [(2, basis.width), 2, (6, 2), (6, 3)]))
    weights[0], rbf = weights[0] * is_read, replace(rbf, projection=rbf.projection * is_read)
    link = Link(SquaredError(), np.zeros(3), 1.0)
    model = DenseModel(basis, tuple(weights), tuple(biases), link, is_read, rbf_features=(rbf,))
    # A row that equals a reference has secants of length zero.
    rows = FEATURES.concat([FEATURES, REFERENCES])
    deep_shap = DeepShap(Network.from_dense_model(model), REFERENCES)
    result = deep_shap.compute_attribution(FeatureCache(rows))
    sums = result.base + result.values.sum(axis=2).T
    np.testing.assert_allclose(sums, model.predict(rows), atol=1e-9)
    assert not result.values[:, :, 3].any()
    np.testing.assert_allclose(result.values[:, 200:].mean(axis=1).sum(axis=1), 0, atol=1e-9)


def test_stack_of_large_tables_agrees_with_the_general_path(monkeypatch):
    table, names = make_mixed_table(2000), ["lightgbm", "network"]
    table["y"] += 3 * (table["size"] == "S") * (table.city == "Oslo")
    stack = StackingRegressor(names, "average", cv=0.2, strategies=dict.fromkeys(names, "staged"))
    result = assert_additive(stack.fit(table, "y"), table[:100]).drop(columns="base_value")
    monkeypatch.setattr(members, "_create_structured_explainer", lambda *arguments: None)
    general = explain_rows(
        replace(stack._fitted), StoredFeatures(stack._fitted.schema, table[:100]), None
    )
    assert np.abs(result - general[:, :-1]).to_numpy().mean() < 0.2 * np.abs(general[:, :-1]).mean()


def test_derived_feature_goes_to_the_columns_that_move_it():
    a, b, c, _ = map(RawColumn, "abcd")
    rows = pd.DataFrame({"a": [3.0, 3.0, 3.0], "b": [1.0, -1.0, 0.0], "c": 0.0, "d": 0.0})
    features, means = StoredFeatures(SCHEMA, rows), REFERENCES.to_matrix().mean(axis=0)
    inputs, values = [WeightedSum((a, b), (1.0, 1.0)), c], np.tile([4.0, 7.0], (1, 3, 1))
    result = SourceMapper(features, REFERENCES).map_to_columns(values, inputs)[0]
    effects = rows.to_numpy()[0, :2] - means[:2]
    np.testing.assert_allclose(result[0], [*(4 * effects / effects.sum()), 7, 0])
    np.testing.assert_allclose(result[1], [4, 0, 7, 0])
    ratio = SourceMapper(features, REFERENCES).map_to_columns(values, [Ratio(a, b), c])[0]
    np.testing.assert_allclose(ratio.sum(axis=1), 11)  # also where the ratio is NaN
    without_references = SourceMapper(features, None).map_to_columns(values, inputs)[0]
    np.testing.assert_array_equal(without_references, [[2, 2, 7, 0]] * 3)


def test_references_keep_means_and_use_only_codes_that_occur():
    table = make_numeric_table(640).assign(c=np.arange(640) % 4 * 10, d=[np.nan, 0.5] * 320)
    references = Background.from_sample(StoredFeatures(SCHEMA, table)).create_references(SCHEMA, 8)
    result = references.to_table()
    np.testing.assert_allclose(result.mean(), table[list("abcd")].mean())
    assert sorted(result.c) == [0, 0, 10, 10, 20, 20, 30, 30]
    assert result.d.isna().sum() == 4


@pytest.mark.parametrize("is_resident", [True, False])
def test_sample_is_uniform_over_unequal_partitions(is_resident, monkeypatch):
    if not is_resident:
        monkeypatch.setattr(ingest, "get_resident_budget", lambda workers: 0)
    table = make_numeric_table(9000).assign(a=np.linspace(0, 1, 9000))
    table.loc[8000:, "y"] = np.nan
    stack = StackingRegressor([("ridge", Ridge())], cv=2)
    background = stack.fit(partition_at(table, [200, 200, 3000, 6000]), "y")._fitted.background
    expected = np.quantile(table.a[:8000], (np.arange(64) + 0.5) / 64)
    np.testing.assert_allclose(background.quantiles[:, 0], expected, atol=0.04)
    if is_resident:
        np.testing.assert_array_equal(
            stack.fit(table, "y")._fitted.background.means, background.means
        )


@pytest.mark.filterwarnings("ignore:The pickled")
@pytest.mark.parametrize("name", ["serial", "poisson", "sharded"])
def test_first_release_model_of_trees_is_explained(name, tmp_path):
    stack, rows = load_fixture(name, tmp_path)
    assert_additive(stack, rows)


def test_first_release_model_that_needs_references_says_to_fit_again(tmp_path):
    stack, rows = load_fixture("ridge", tmp_path)
    with pytest.raises(DataError, match="Fit it again"):
        stack.explain(partition_at(rows, [2]))
    with pytest.raises(DataError, match="Fit it again"):
        stack.predict_to_parquet(rows, tmp_path / "out", reasons=1)
    with pytest.raises(AttributeError, match="Fit it again"):
        _ = stack.feature_importances_
