import base64
import os
import re
from dataclasses import replace
from xml.etree import ElementTree

import fsspec
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

import daskstack
from daskstack.model.summary import LeaderboardRow
from tests.browser import tab  # noqa: F401

MODEL = "<img src=x> $a^$"
COLUMN = "<script>f()</script>$\\q$"
TARGET = "</title><b>価格</b>"


class FailingRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        raise RuntimeError("<i>failure</i>")

    def predict(self, X):
        raise AssertionError


def make_frame(rows=600):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)), columns=[COLUMN, "bell\a", "z"])
    frame[TARGET] = frame[COLUMN] + frame["bell\a"] ** 2 + rng.normal(0, 0.3, rows)
    return frame


def extract_plot_texts(page):
    encoded_images = re.findall(r"data:image/svg\+xml;base64,([^\"]+)", page)
    images = [ElementTree.fromstring(base64.b64decode(item)) for item in encoded_images]
    return {text.text for item in images for text in item.iterfind(".//{*}text")}


@pytest.fixture(scope="module")
def regressor():
    models = [
        (MODEL, LGBMRegressor(n_estimators=30)),
        ("_ridge", Ridge()),
        ("flat", DummyRegressor()),
        ("broken", FailingRegressor()),
    ]
    stack = daskstack.StackingRegressor(models, cv=3)
    with pytest.warns(daskstack.ModelFailedWarning):
        return stack.fit(make_frame(), TARGET, groups=np.arange(600) // 6)


@pytest.mark.filterwarnings("error")
def test_saved_model_report_is_offline_and_escapes_names(regressor, tab, tmp_path):  # noqa: F811
    regressor.save(tmp_path / "model")
    daskstack.load(tmp_path / "model", allow_pickle=True).report(path := tmp_path / "report.html")
    page = tab.page
    page.context.set_offline(True)
    page.goto(path.as_uri())

    assert tab.errors == []
    assert [url for url in tab.requests if not url.startswith("data:")] == [path.as_uri()]
    sections = page.eval_on_selector_all("section", "all => all.map(node => node.id)")
    assert " ".join(sections) == (
        "verdict losses errors predictions intervals fold-losses audit importance members time"
    )
    widths = page.eval_on_selector_all("img", "all => all.map(node => node.naturalWidth)")
    assert len(widths) == 11 and all(widths)
    assert page.locator("script, b, i").count() == 0
    assert page.title() == f"Stack report: {TARGET}"
    assert str(regressor.verdict_) in page.inner_text("#verdict")
    assert "3 models" in page.inner_text("body")  # without the one that failed
    assert "LGBMRegressor(n_estimators=30)" in page.inner_text("#members")
    coverages = page.locator("#intervals tbody td:nth-child(2)").all_inner_texts()
    assert [float(text[:-1]) for text in coverages] == pytest.approx([50, 80, 90, 95], abs=12)
    assert "Groups shared: 0" in page.inner_text("#audit")
    assert "broken failed: RuntimeError: <i>failure</i>" in page.inner_text("#losses")
    cells = page.locator("#losses tbody tr").first.locator("th, td").all_inner_texts()
    row = regressor.leaderboard_.loc[MODEL]
    assert cells[0] == MODEL
    assert float(cells[1]) == pytest.approx(row["loss"], rel=1e-4)
    assert float(cells[3]) == pytest.approx(row["weight"], abs=1e-3)
    assert {MODEL, "_ridge", COLUMN, "bell\\x07"} <= extract_plot_texts(path.read_text())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("classes", "combiner"), [(2, LogisticRegression()), (14, None)])
def test_classifier_report_has_calibration_and_confusion(classes, combiner, tmp_path):
    frame = make_frame()
    frame[TARGET] = "$<" + pd.qcut(frame[TARGET], classes, labels=False).astype(str) + "^$"
    models = [
        (name, LGBMClassifier(n_estimators=3, num_leaves=n)) for name, n in [("a", 3), ("b", 6)]
    ]
    stack = daskstack.StackingClassifier(models, final_estimator=combiner, cv=2).fit(frame, TARGET)
    stack.report(path := tmp_path / "report.html")
    page = path.read_text()
    texts = extract_plot_texts(page)

    assert "Calibration and confusion" in page and "No groups were given" in page
    assert {"$<0^$", "observed frequency", "true positive rate", "precision"} <= texts
    assert ("(5 others)" in texts) == (classes == 14)
    assert ("fitted LogisticRegression" in page) == ("weight" not in texts) == (classes == 2)


@pytest.mark.filterwarnings("error")
def test_report_with_single_holdout_model_and_skipped_model(tmp_path):
    frame = make_frame()
    stack = daskstack.StackingRegressor([("near", KNeighborsRegressor())], cv=0.3)
    summary = stack.fit(frame.drop(columns=TARGET).to_numpy(), frame[TARGET].to_numpy()).summary_
    rows = {"late": LeaderboardRow(status="skipped")} | summary.leaderboard_rows
    stack._summary = replace(summary, leaderboard_rows=rows)
    stack.report(path := tmp_path / "report.html")
    page = re.sub(r"base64,[^\"]+", "", path.read_text())

    for expected in (
        "only one model",
        "A skipped model",
        "mean absolute contribution",
        "1 of 1 ran",
    ):
        assert expected in page
    assert not re.search(r"\bnan\b", page)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", ["prefit", "time", "constant target", "no time"])
def test_report_describes_unusual_fits(case, tmp_path):
    frame = make_frame().assign(day=np.arange(600), shop=np.arange(600) % 7)
    ridge = Ridge().fit(frame.drop(columns=[TARGET, "shop"]), frame[TARGET])
    parameters, expected = {
        "prefit": ({"cv": "prefit"}, "models are prefit"),
        "time": ({"cv": daskstack.TimeFolds("day", 2)}, "a group can be in both sets"),
        "constant target": ({}, "no clear gain"),
        "no time": ({"time_limit": 1e-6}, "A skipped model"),
    }[case]
    if case == "constant target":
        frame[TARGET] = 4.0
    stack = daskstack.StackingRegressor([("a", ridge), ("b", ridge)], **parameters)
    stack.fit(frame, TARGET, groups="shop").report(path := tmp_path / "report.html")
    assert expected in path.read_text()


def test_report_overwrites_only_earlier_reports(regressor, tmp_path):
    regressor.save(tmp_path)
    (tmp_path / "notes.html").write_text("<p>mine</p>")
    os.mkfifo(tmp_path / "pipe")
    files = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for path in [*files, tmp_path, tmp_path / "pipe"]:
        with pytest.raises(daskstack.DaskStackError, match=r"is not a (daskstack report|file)"):
            regressor.report(path)
    assert files == {path: path.read_bytes() for path in files}

    url, memory = f"memory://{tmp_path.name}/report.html", fsspec.filesystem("memory")
    regressor.report(url)
    first = memory.cat_file(url)
    memory.pipe_file(url, first + b"stale")
    regressor.report(url)
    assert memory.cat_file(url) == first


def test_notebook_repr_shows_leaderboard_after_fit(regressor, tmp_path):
    shown = regressor._repr_mimebundle_()["text/html"]
    assert shown == regressor._repr_html_()
    assert "&lt;img src=x&gt;" in shown and "<img" not in shown and "95% interval" in shown
    unfitted = clone(regressor)
    assert "sk-estimator" in unfitted._repr_html_()
    with pytest.raises(NotFittedError):
        unfitted.report(tmp_path / "report.html")
