import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.naive_bayes import GaussianNB

import daskstack
from daskstack import DaskStackError, StackingClassifier, StackingRegressor

LOGISTIC = [("logistic", LogisticRegression())]


def make_features(rng, rows):
    return pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("abc"))


def make_payments(seed, rows, intercept=-7.4):
    """Return rows and their fraud probabilities; the default intercept gives 0.2% fraud."""
    rng = np.random.default_rng(seed)
    frame = make_features(rng, rows)
    probability = expit(intercept + 1.3 * frame["a"] + 0.9 * frame["b"])
    return frame.assign(fraud=rng.random(rows) < probability), probability


def make_claims(seed, rows):
    rng = np.random.default_rng(seed)
    frame = make_features(rng, rows).assign(years=rng.uniform(0.2, 1, rows))
    count = rng.poisson(frame["years"] * np.exp(-2.3 + 0.9 * frame["a"] - 0.5 * frame["b"]))
    region = rng.choice(["north", "south", None], rows)
    return frame.assign(region=region, cost=rng.gamma(2 * count, 500) / frame["years"])


class ClassCounter(ClassifierMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        self.classes_, self.rows_ = np.unique(y), np.bincount(y)
        self.weight_ = np.bincount(y, sample_weight)
        return self

    def predict_proba(self, X):
        return np.tile(self.weight_ / self.weight_.sum(), (len(X), 1))


def test_subsampling_keeps_rare_class_probabilities_calibrated():
    (train, _), (new, probability) = make_payments(0, 200_000), make_payments(1, 50_000)
    assert probability.mean() == pytest.approx(0.002, rel=0.05)
    stack = StackingClassifier(["lightgbm", *LOGISTIC], max_train_rows=20_000).fit(train, "fraud")
    ratio = stack.predict_proba(new)[:, 1].mean() / probability.mean()
    print(f"predicted over true rate {ratio:.3f}", stack.leaderboard_)
    assert ratio == pytest.approx(1, abs=0.1)
    assert stack.leaderboard_.at["lightgbm", "loss"] < stack.leaderboard_.at["constant", "loss"]


def test_sample_keeps_rare_class_rows_and_predicts_all_rows():
    train, _ = make_payments(0, 20_000, intercept=-6)
    stack = StackingClassifier(
        [("counting", ClassCounter())], "average", cv=2, max_train_rows=2_000
    )
    member, positives = stack.fit(train, "fraud").estimators_[0], train["fraud"].sum()
    assert member.rows_[1] == member.weight_[1] == positives
    assert member.rows_.sum() == pytest.approx(2_000, rel=0.06)
    assert member.weight_.sum() == pytest.approx(20_000, rel=0.06)
    assert np.isfinite(stack.oof_predictions_.compute()).all()
    partitioned_member = clone(stack).fit(dd.from_pandas(train, 7), "fraud").estimators_[0]
    np.testing.assert_array_equal(partitioned_member.rows_, member.rows_)


def test_threshold_is_fixed_or_tuned_out_of_fold_and_saved(tmp_path):
    train, _ = make_payments(0, 4_000, intercept=-4)
    for threshold in (0.05, "f1"):
        stack = StackingClassifier(["lightgbm"], "average", cv=2, threshold=threshold)
        stack.fit(train, "fraud").save(tmp_path / str(threshold))
        loaded = daskstack.load(tmp_path / str(threshold))
        assert loaded.threshold_ == stack.threshold_
        flagged = stack.predict_proba(train)[:, 1] >= stack.threshold_
        np.testing.assert_array_equal(loaded.predict(train), flagged)
        recall = loaded.evaluate(train).measures.at["stack", "recall"]
        assert recall == pytest.approx(metrics.recall_score(train["fraud"], flagged))
    held_out = stack.oof_predictions_.compute()[:, 0]
    precision, recall, _ = metrics.precision_recall_curve(train["fraud"], held_out)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    actual_f1 = metrics.f1_score(train["fraud"], held_out >= stack.threshold_)
    assert actual_f1 == pytest.approx(best, rel=2e-3)
    assert stack.summary_.measures["f1"] == pytest.approx(actual_f1)


@pytest.mark.parametrize(("threshold", "classes"), [(1.5, 2), ("recall", 2), (0.5, 3)])
def test_invalid_threshold_is_refused(threshold, classes):
    with pytest.raises(DaskStackError, match="threshold"):
        StackingClassifier(LOGISTIC, threshold=threshold).fit(np.eye(30), np.arange(30) % classes)


def test_tweedie_stack_has_lower_deviance_on_zero_inflated_target():
    train, new, deviance = make_claims(0, 8_000), make_claims(1, 20_000), {}
    assert (train["cost"] == 0).mean() > 0.9
    for loss in ("tweedie", "squared_error"):
        stack = StackingRegressor(["lightgbm", "linear"], loss=loss, cv=3)
        predicted = stack.fit(train, "cost", sample_weight="years").predict(new)
        assert loss != "tweedie" or predicted.min() > 0
        # Deviance needs positive predictions; this floor is generous to squared error.
        floored = predicted if loss == "tweedie" else predicted.clip(min=0.1 * train["cost"].mean())
        deviance[loss] = metrics.mean_tweedie_deviance(
            new["cost"], floored, sample_weight=new["years"], power=1.5
        )
    print(deviance)
    assert deviance["tweedie"] < deviance["squared_error"]


@pytest.mark.parametrize("combiner", [None, "average", "greedy", Ridge()], ids=str)
@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_poisson_and_tweedie_stacks_never_predict_below_zero(loss, combiner):
    train = make_claims(0, 500)[["a", "b", "cost"]]
    stack = StackingRegressor([("ridge", Ridge())], combiner, loss=loss).fit(train, "cost")
    extrapolated = 10 * train.drop(columns="cost")
    assert stack.estimators_[0].predict(extrapolated).min() < 0 <= stack.predict(extrapolated).min()


def test_quantile_stack_has_nominal_coverage():
    def make_sales(seed, rows):
        rng = np.random.default_rng(seed)
        frame = make_features(rng, rows)
        return frame, np.exp(0.5 * frame["a"]) * rng.gamma(2, 1, rows) + frame["b"]

    stack = StackingRegressor(["lightgbm", ("mean", Ridge())], loss="quantile", quantile=0.9, cv=3)
    new, actual = make_sales(1, 20_000)
    # Coverage has a standard deviation of about 0.007 across training samples, so average three.
    covered = np.array([actual <= stack.fit(*make_sales(s, 6_000)).predict(new) for s in (0, 2, 3)])
    print(f"coverage {covered.mean():.4f}")
    assert covered.mean() == pytest.approx(0.9, abs=0.02)
    assert covered[:, new["a"] > 1].mean() > 0.85


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_target_outside_loss_domain_is_refused(loss):
    X, y = np.eye(20), np.arange(20.0)
    stack = StackingRegressor([("mean", DummyRegressor())], loss=loss)
    for call, target in ((stack.fit, y - 1), (stack.fit, 0 * y)):
        with pytest.raises(DaskStackError, match="zero or more"):
            call(X, target)
    stack.fit(X, y)
    for call in (stack.evaluate, stack.refit):
        with pytest.raises(DaskStackError, match="holds -1"):
            call(X, y - 1)


def compute_regression_metrics(rows, predicted):
    y, weight = rows["cost"], {"sample_weight": rows["years"]}
    return {
        "tweedie_deviance": metrics.mean_tweedie_deviance(y, predicted, power=1.5, **weight),
        "rmse": metrics.root_mean_squared_error(y, predicted, **weight),
        "mae": metrics.mean_absolute_error(y, predicted, **weight),
        "r2": metrics.r2_score(y, predicted, **weight),
        "actual_total": y @ rows["years"],
        "predicted_total": predicted @ rows["years"],
        "rows": len(rows),
    }


@pytest.mark.parametrize("partitions", [1, 9])
def test_evaluate_uses_saved_weights_and_reports_each_segment(partitions):
    train, new = make_claims(0, 1_000).drop(columns="region"), make_claims(1, 1_000)
    stack = StackingRegressor([("poisson", PoissonRegressor())], loss="tweedie", cv=2)
    stack.fit(train, "cost", sample_weight="years")
    with_missing_targets = pd.concat([new, new[:7].assign(cost=np.nan)], ignore_index=True)
    result = stack.evaluate(dd.from_pandas(with_missing_targets, partitions), by="region")
    assert (result.rows, result.unlabelled_rows) == (1_000, 7)
    expected = compute_regression_metrics(new, stack.predict(new))
    assert result.measures.loc["stack"].to_dict() == pytest.approx(expected)
    member_metrics = compute_regression_metrics(new, stack.estimators_[0].predict(new[list("abc")]))
    assert result.measures.loc["poisson"].to_dict() == pytest.approx(member_metrics)
    assert len(result.segments) == 3
    for region, rows in new.groupby(new["region"].fillna("(missing)")):
        expected = compute_regression_metrics(rows, stack.predict(rows))
        assert result.segments.loc[region].to_dict() == pytest.approx(expected)
    with pytest.raises(DaskStackError, match="'years'"):
        stack.evaluate(new.drop(columns="years"))


@pytest.mark.parametrize("partitions", [1, 9])
def test_classification_metrics_match_sklearn_and_start_with_log_loss(partitions):
    (train, _), (new, _) = (
        make_payments(0, 3_000, intercept=-4),
        make_payments(1, 5_000, intercept=-4),
    )
    stack = StackingClassifier([*LOGISTIC, ("bayes", GaussianNB())], cv=2).fit(train, "fraud")
    y, p, weight = new["fraud"], stack.predict_proba(new)[:, 1], np.exp(new["c"])
    frame = dd.from_pandas(new.assign(w=weight), partitions)
    measures = stack.evaluate(frame, sample_weight="w").measures.loc["stack"]
    assert measures.index[0] == stack.verdict_.measure == "log_loss"
    for name, compute_metric, values in [
        ("log_loss", metrics.log_loss, p),
        ("auc", metrics.roc_auc_score, p),
        ("average_precision", metrics.average_precision_score, p),
        ("accuracy", metrics.accuracy_score, p > 0.5),
        ("f1", metrics.f1_score, p > 0.5),
    ]:
        assert measures[name] == pytest.approx(
            compute_metric(y, values, sample_weight=weight), rel=1e-4
        )
    assert stack.score(frame, "fraud", "w") == pytest.approx(measures["accuracy"])
    top, unweighted = y[np.argsort(-p)[:50]], stack.evaluate(frame).measures.loc["stack"]
    assert unweighted["precision_top_1%"] == pytest.approx(top.mean())
    assert unweighted["recall_top_1%"] == pytest.approx(top.sum() / y.sum())


def test_refit_keeps_weights_and_retrains_on_new_rows():
    old, fresh = (make_claims(seed, 500).drop(columns="region") for seed in (0, 1))
    models = [("ridge", Ridge()), ("poisson", PoissonRegressor()), ("mean", DummyRegressor())]
    stack = StackingRegressor(models).fit(old, "cost", sample_weight="years")
    weights, intercept, X = stack.weights_, stack.intercept_, fresh[list("abc")]
    expected = intercept + sum(
        weights[name] * clone(model).fit(X, fresh["cost"], fresh["years"]).predict(X)
        for name, model in models
    )
    np.testing.assert_allclose(stack.refit(fresh).predict(fresh), expected)
    pd.testing.assert_series_equal(stack.weights_, weights)


def test_refit_learns_new_categories_unless_passthrough():
    def make_shops(names):
        shop = np.resize(names, 600)
        return pd.DataFrame({"shop": shop, "y": [ord(name) for name in shop]})

    stack = StackingRegressor(["lightgbm"], cv=2).fit(make_shops(["b", "d"]), "y")
    fresh = make_shops(["a", "b", "d"])
    np.testing.assert_allclose(stack.refit(fresh).predict(fresh), fresh["y"], atol=0.1)
    stack.set_params(passthrough=True).fit(make_shops(["b", "d"]), "y")
    with pytest.raises(DaskStackError, match="categories of 'shop' have changed"):
        stack.refit(fresh)


def test_refit_refuses_other_classes():
    X = np.arange(60.0)[:, None]
    stack = StackingClassifier([("bayes", GaussianNB())]).fit(X, np.arange(60) % 3)
    with pytest.raises(DaskStackError, match="class '2'"):
        stack.refit(X, np.arange(60) % 2)
