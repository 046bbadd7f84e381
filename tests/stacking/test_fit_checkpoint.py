"""Checkpoint reuse, verified by counting fits: three folds and the refit make four per model."""

import inspect
import runpy
from dataclasses import fields

import dask.dataframe as dd
import numpy as np
import pytest
import sklearn

from daskstack import StackingRegressor
from daskstack.errors import ModelFailedWarning
from daskstack.stacking.fit_checkpoint import FitCheckpoint
from daskstack.stacking.fit_task import FitSpec
from tests.fault_injection import FaultInjector, make_linear_table, write_files

ALL_FITS = {"a": 4, "b": 4}


@pytest.fixture
def injector(tmp_path):
    return FaultInjector(tmp_path / "injector")


@pytest.fixture
def checkpoint_directory(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def fit(injector, checkpoint_directory):
    def fit_and_predict(rows=None, models=None, **settings):
        models = models or [injector.make_member("a"), injector.make_member("b")]
        stack = StackingRegressor(
            models, **{"cv": 3, "checkpoint": checkpoint_directory} | settings
        )
        return stack.fit(make_linear_table() if rows is None else rows, "y").predict(
            make_linear_table(20, seed=1)
        )

    return fit_and_predict


def test_adding_a_model_or_changing_the_combiner_runs_only_new_fits(fit, injector):
    first = fit(models=[injector.make_member("a")])
    assert injector.pop_fit_counts() == {"a": 4}
    np.testing.assert_array_equal(fit(models=[injector.make_member("a")]), first)
    assert injector.pop_fit_counts() == {}
    resumed = fit()
    assert injector.pop_fit_counts() == {"b": 4}
    fit(final_estimator="average")
    assert injector.pop_fit_counts() == {}
    np.testing.assert_array_equal(resumed, fit(checkpoint=None))


@pytest.mark.parametrize("column", ["a", "y"])
def test_one_changed_value_reuses_nothing(fit, injector, column):
    fit(), injector.pop_fit_counts()
    rows = make_linear_table()
    rows.loc[317, column] += 1e-9
    fit(rows)
    assert injector.pop_fit_counts() == ALL_FITS


def test_changed_parameters_order_or_folds_reuse_nothing_stale(fit, injector):
    fit(), injector.pop_fit_counts()
    fit(models=[injector.make_member("a", shrink=0.5), injector.make_member("b")])
    assert injector.pop_fit_counts() == {"a": 4}
    for change in ({"rows": make_linear_table().iloc[::-1]}, {"random_state": 1}, {"cv": 4}):
        np.testing.assert_array_equal(fit(**change), fit(**change, checkpoint=None))


def test_changed_user_code_is_trained_again(fit, injector, tmp_path):
    def build_models(factor):
        script = tmp_path / "model.py"
        script.write_text(
            "from tests.fault_injection import FaultyRegressor\n"
            f"def scaled(y): return y * {factor}\n"
            "class Scaled(FaultyRegressor):\n"
            "    def fit(self, X, y): return super().fit(X, scaled(y))\n"
        )
        return [("a", runpy.run_path(str(script))["Scaled"]("a", str(injector.directory)))]

    for factor, expected in [(1, {"a": 4}), (1, {}), (2, {"a": 4})]:
        fit(models=build_models(factor))
        assert injector.pop_fit_counts() == expected


def test_another_partitioning_or_cluster_still_reuses(fit, injector, tmp_path, request):
    rows = make_linear_table().assign(word=lambda rows: np.where(rows["id"] % 7, "x", None))
    models = [injector.make_member("a"), injector.make_member("b")]
    StackingRegressor(models, cv=3, checkpoint=tmp_path / "c").fit(rows, "y")
    assert injector.pop_fit_counts() == ALL_FITS
    request.getfixturevalue("client")
    for data in (dd.from_pandas(rows, npartitions=5), write_files(rows, tmp_path / "rows", 3)):
        StackingRegressor(models, cv=3, checkpoint=tmp_path / "c").fit(data, "y")
        assert injector.pop_fit_counts() == {}


def test_truncated_entry_is_trained_again(fit, injector, checkpoint_directory):
    expected, _ = fit(), injector.pop_fit_counts()
    entry = min(checkpoint_directory.iterdir())
    entry.write_bytes(entry.read_bytes()[:-5])
    np.testing.assert_array_equal(fit(), expected)
    assert sum(injector.pop_fit_counts().values()) == 1
    fit()
    assert injector.pop_fit_counts() == {}


@pytest.mark.parametrize(
    ("step", "failure"), [("fold", "raise"), ("folds", "nan"), ("refit", "raise")]
)
def test_failed_fits_are_not_checkpointed(fit, injector, step, failure):
    injector.inject_fault("a", step, failure)
    with pytest.warns(ModelFailedWarning):
        fit()
    injector.clear_faults(), injector.pop_fit_counts()
    recovered = fit()
    assert injector.pop_fit_counts().keys() == {"a"}
    np.testing.assert_array_equal(recovered, fit(checkpoint=None))


def test_unpicklable_model_is_only_omitted_from_the_checkpoint(fit, injector):
    injector.inject_fault("a", "folds", "lock")
    fit(), injector.pop_fit_counts()
    fit()
    assert injector.pop_fit_counts() == {"a": 3}


def test_changed_sklearn_configuration_is_trained_again(fit, injector):
    fit(), injector.pop_fit_counts()
    for config, expected in [({"display": "text"}, {}), ({"transform_output": "pandas"}, ALL_FITS)]:
        with sklearn.config_context(**config):
            fit()
        assert injector.pop_fit_counts() == expected


def test_entry_key_reads_every_training_field_of_the_fit_spec():
    source = inspect.getsource(FitCheckpoint._compute_entry_key)
    unused = {field.name for field in fields(FitSpec) if f"spec.{field.name}" not in source}
    # These affect only the checks and the summary that follow training, or name a cache.
    assert unused == {"validation_filter", "validate_all_rows", "refit_row_count", "table_id"}
