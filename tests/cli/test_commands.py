import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_poisson_deviance

import daskstack


@pytest.fixture
def run_cli(cli):
    def run_successfully(*arguments):
        status, output, errors = cli(*arguments)
        assert status == 0, errors
        return output

    return run_successfully


@pytest.fixture
def fit_model(run_cli, tmp_path):
    def fit_and_load(data, target, *options, models=("lightgbm",)):
        model_options = [argument for model in models for argument in ("--model", model)]
        out = "--out", tmp_path / "model", "--overwrite"
        run_cli("fit", data, "--target", target, *model_options, *out, *options)
        return daskstack.load(tmp_path / "model")

    return fit_and_load


@pytest.mark.parametrize(
    ("table", "target", "rule", "question"),
    [
        ("bike_sharing", "count", "--time date", "later times"),
        (
            "california_housing",
            "median_house_value",
            "--space longitude --space latitude --cell-size 0.5",
            "unseen locations",
        ),
    ],
)
def test_time_and_spatial_folds_report_higher_loss_than_shuffled(
    fit_model, shared_data, tmp_path, table, target, rule, question
):
    config = tmp_path / "quick.toml"
    config.write_text('[models.boosted]\nclass = "lightgbm.LGBMRegressor"')
    data, options = shared_data / f"{table}.parquet", ("--config", config, "--cv", 3)
    shuffled = fit_model(data, target, *options, models=()).verdict_
    blocked = fit_model(data, target, *options, *rule.split(), models=()).verdict_
    print(shuffled, blocked, sep="\n")
    assert blocked.question == question
    assert blocked.stack_loss > 1.2 * shuffled.stack_loss
    assert ("--time date" in shuffled.advice) == (table == "bike_sharing")


def test_poisson_stack_beats_lightgbm_on_future_rows(fit_model, run_cli, shared_data, tmp_path):
    data, cutoff = shared_data / "bike_sharing.parquet", "2012-10-01"
    options = "--time", "date", "--loss", "poisson", "--filter", f"date < {cutoff}"
    fit_model(data, "count", *options, "--cv", 3, models=("lightgbm", "linear"))
    output = run_cli(
        "evaluate", tmp_path / "model", data, "--filter", f"date >= {cutoff}", "--json"
    )
    stack_deviance = json.loads(output)["measures"]["stack"]["poisson_deviance"]
    rides = pd.read_parquet(data)
    past, y = rides["date"] < cutoff, rides.pop("count")
    rides["date"] = rides["date"].astype("int64")
    single = lightgbm.LGBMRegressor(objective="poisson", n_estimators=500, n_jobs=1, verbose=-1)
    lightgbm_deviance = mean_poisson_deviance(
        y[~past], single.fit(rides[past], y[past]).predict(rides[~past])
    )
    print(f"deviance {stack_deviance:.2f} against {lightgbm_deviance:.2f}")
    assert stack_deviance < lightgbm_deviance


@pytest.fixture
def sales(tmp_path):
    """Store IDs are unordered categories, and the rows of 2023 have corrupt targets."""
    rng = np.random.default_rng(0)
    store, year = rng.integers(0, 12, 1_500), rng.integers(2023, 2026, 1_500)
    units = np.where(year == 2023, 1e4, (store * 7 % 12 + 1) * (year - 2023))
    frame = pd.DataFrame({"store": store, "year": year, "units": units, "leak": units})
    frame.assign(days=rng.integers(1, 8, 1_500)).to_parquet(tmp_path / "sales.parquet")
    return tmp_path / "sales.parquet"


def test_filter_and_feature_selection_then_refit_and_evaluate_by_segment(
    fit_model, run_cli, sales, tmp_path
):
    selection = "--filter", "year == 2024", "--feature", "store", "--categorical", "store"
    stack = fit_model(
        sales, "units", *selection, "--weight", "days", "--loss", "poisson", "--cv", 2
    )
    frame, model = pd.read_parquet(sales), tmp_path / "model"
    old, fresh = (frame[frame["year"] == year] for year in (2024, 2025))
    assert (stack.summary_.rows, list(stack.feature_names_in_)) == (len(old), ["store"])
    assert np.corrcoef(stack.predict(old), old["units"])[0, 1] > 0.9
    unseen, missing = stack.predict(pd.DataFrame({"store": [99, None]}))
    assert unseen == missing

    run_cli("refit", model, sales, "--filter", "year == 2025", "--out", tmp_path / "nightly")
    nightly = daskstack.load(tmp_path / "nightly")
    pd.testing.assert_series_equal(nightly.weights_, stack.weights_)
    assert nightly.predict(fresh).mean() == pytest.approx(fresh["units"].mean(), rel=0.1)

    segments = json.loads(run_cli("evaluate", model, sales, "--by", "year", "--json"))["segments"]
    assert list(segments) == ["2023", "2024", "2025"]
    assert segments["2025"]["actual_total"] == pytest.approx(fresh["units"] @ fresh["days"])
    assert segments["2025"]["predicted_total"] == pytest.approx(
        stack.predict(fresh) @ fresh["days"]
    )


def test_imbalanced_classification_with_sampling_and_threshold(fit_model, run_cli, tmp_path):
    rng = np.random.default_rng(0)
    feature = rng.normal(size=6_000)
    frame = pd.DataFrame({"feature": feature, "fraud": feature + rng.normal(size=6_000) > 3})
    frame.to_parquet(data := tmp_path / "payments.parquet")
    stack = fit_model(data, "fraud", "--max-train-rows", 1_000, "--threshold", "f1", "--cv", 2)
    assert 0 < stack.threshold_ < 0.5
    run_cli("predict", tmp_path / "model", data, "--out", tmp_path / "scores")
    scores = pd.read_parquet(tmp_path / "scores")
    assert scores["prediction"].any()
    assert scores["prediction"].equals(scores["probability_True"] >= stack.threshold_)
    output = run_cli("evaluate", tmp_path / "model", data).replace("_", " ")
    assert output.index("log loss") < output.index("average precision") < output.index("accuracy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gap 3", "--gap needs --time"),
        ("--space store", "must be used together"),
        ("--time year --fold-column store", "Choose one of"),
        ("--fold-column store --cv 3", "omit --cv"),
        ("--time year --cv 0.2", "must be an integer"),
        ("--loss poisson --quantile 0.9", "requires --loss quantile"),
        ("--loss poisson --threshold 0.2", "threshold"),
        ("--loss poisson --task classification", "log_loss"),
        ("--loss poison", "Did you mean 'poisson'"),
        ("--categorical stor", "Did you mean 'store'"),
    ],
)
def test_incompatible_options_are_refused(cli, sales, options, message):
    status, _, errors = cli("plan", sales, "--target", "units", *options.split())
    assert status == 2
    assert message in errors
