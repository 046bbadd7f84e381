"""Fit parameters that members request through scikit-learn's metadata routing."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import daskstack
from daskstack import SettingError, StackingRegressor

pytestmark = pytest.mark.filterwarnings("error::daskstack.ModelFailedWarning")
rng = np.random.default_rng(0)
X = pd.DataFrame({"row": np.arange(120.0), "x": rng.normal(size=120)})
y = X["x"] + rng.normal(size=120)
WEIGHT = rng.uniform(0.1, 5, 120)


@pytest.fixture(autouse=True)
def enable_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


class AlignmentChecker(RegressorMixin, BaseEstimator):
    """Fails unless `offset` is twice the column `row`."""

    def fit(self, X, y, offset=None, note=None, groups=None):
        np.testing.assert_array_equal(np.transpose(offset).reshape(-1, len(X))[0], 2 * X["row"])
        self.columns_, self.offset_, self.note_, self.groups_ = list(X), offset, note, groups
        return self

    def predict(self, X):
        return X["x"].to_numpy()


def create_stack(**parameters):
    checker = AlignmentChecker().set_fit_request(offset=True, note=True, groups=True)
    return StackingRegressor(
        [("checker", checker), ("ridge", Ridge())], "average", cv=2, **parameters
    )


@pytest.mark.parametrize("source", ["array", "matrix", "column", "dask", "files"])
def test_values_follow_their_rows(source, tmp_path):
    table = X.assign(y=y.mask(X["row"] % 7 == 0), double=2 * X["row"])
    data, offset = table, "double"
    if source in ("array", "matrix"):
        data, offset = table.drop(columns="double"), table["double"].to_numpy()
        offset = np.column_stack([offset, -offset]) if source == "matrix" else offset
    elif source == "dask":
        collection = dd.from_pandas(table, 3)
        data, offset = collection.drop(columns="double"), collection["double"]
    elif source == "files":
        table.to_parquet(data := tmp_path / "table.parquet")
    checker = create_stack().fit(data, "y", offset=offset, note=["a"]).estimators_[0]
    assert (checker.columns_, checker.note_) == (["row", "x"], ["a"])
    assert checker.offset_.shape == ((102, 2) if source == "matrix" else (102,))


def test_values_follow_shards_groups_and_outer_folds():
    stack, groups = create_stack(strategies={"checker": "sharded"}), X["row"] // 10
    losses = daskstack.cross_validate(stack, X, y, groups, cv=2, offset=2 * X["row"])
    assert losses["checker"].notna().all()
    checker = create_stack().fit(X, y, groups=groups, offset=2 * X["row"]).estimators_[0]
    np.testing.assert_array_equal(checker.groups_, groups)


def test_refit_reads_the_same_column_and_requires_other_values(tmp_path):
    table = X.assign(y=y, double=2 * X["row"])
    create_stack().fit(table, "y", offset="double", note="first").save(tmp_path)
    stack = daskstack.load(tmp_path, allow_pickle=True)
    with pytest.raises(SettingError, match="refit needs the argument note"):
        stack.refit(table[:50])
    checker = stack.refit(table[:50], note="second").estimators_[0]
    assert (len(checker.offset_), checker.note_) == (50, "second")


def test_aliases_and_declined_weights_match_scikit_learn():
    scaler = StandardScaler().set_fit_request(sample_weight=True)
    models = [
        ("aliased", Ridge().set_fit_request(sample_weight="other")),
        ("declined", Ridge(30).set_fit_request(sample_weight=False)),
        ("pipeline", make_pipeline(scaler, Ridge(99).set_fit_request(sample_weight=True))),
    ]
    stack = StackingRegressor(models, "average", cv=2)
    stack.fit(X, y, sample_weight=WEIGHT, other=WEIGHT[::-1])
    pairs = zip(models, [WEIGHT[::-1], None, WEIGHT], strict=True)
    expected = [model.fit(X, y, sample_weight=weight).predict(X) for (_, model), weight in pairs]
    np.testing.assert_allclose(stack.transform(X), np.column_stack(expected))


def test_loaded_member_still_declines_the_weights_in_a_refit(tmp_path):
    models = [("declined", Ridge(30).set_fit_request(sample_weight=False))]
    StackingRegressor(models, "average", cv=2).fit(X, y, sample_weight=WEIGHT).save(tmp_path)
    stack = daskstack.load(tmp_path, allow_pickle=True).refit(X, y, sample_weight=WEIGHT)
    np.testing.assert_allclose(stack.predict(X), Ridge(30).fit(X, y).predict(X))


def test_weights_alone_need_no_request():
    stack = StackingRegressor([("ridge", Ridge())], "average", cv=2).fit(X, y, sample_weight=WEIGHT)
    np.testing.assert_allclose(stack.predict(X), Ridge().fit(X, y, WEIGHT).predict(X))


def test_enclosing_estimator_passes_what_the_members_request():
    search = GridSearchCV(create_stack(), {}, cv=2, error_score="raise")
    assert len(search.fit(X, y, offset=2 * X["row"]).best_estimator_.estimators_[0].offset_) == 120
    stack = StackingRegressor([("ridge", Ridge())], "average", cv=2)
    pipeline = make_pipeline(stack.set_fit_request(sample_weight=True))
    expected = Ridge().fit(X, y, WEIGHT).predict(X)
    np.testing.assert_allclose(pipeline.fit(X, y, sample_weight=WEIGHT).predict(X), expected)


def test_grouped_search_and_early_stopping_pipeline_get_their_metadata():
    booster = LGBMRegressor(n_estimators=9, early_stopping_rounds=2, min_child_samples=2)
    booster.set_fit_request(sample_weight="other")
    models = [
        ("search", GridSearchCV(Ridge(), {}, cv=GroupKFold(2))),
        (
            "booster",
            make_pipeline(StandardScaler().set_fit_request(sample_weight="other"), booster),
        ),
    ]
    stack = StackingRegressor(models, "average", cv=2)
    stack.fit(X, y, groups=X["row"] // 10, other=WEIGHT)
    scaler = stack.named_estimators_["booster"][0]
    np.testing.assert_allclose(scaler.mean_, np.average(X, axis=0, weights=WEIGHT))


def test_unrouted_arguments_are_refused():
    with pytest.raises(TypeError, match="'ofset', which no member requests"):
        create_stack().fit(X, y, ofset=1)
    with pytest.raises(UnsetMetadataPassedError, match="note"):
        StackingRegressor([("checker", AlignmentChecker())]).fit(X, y, note=1)
    stack = create_stack()
    sklearn.set_config(enable_metadata_routing=False)
    with pytest.raises(SettingError, match="offset to fit is only supported if"):
        stack.fit(X, y, offset=1)
