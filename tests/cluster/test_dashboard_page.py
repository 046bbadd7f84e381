import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import distributed
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import daskstack
from daskstack.cluster import dashboard
from daskstack.progress import Progress
from tests.browser import tab  # noqa: F401
from tests.conftest import start_local_cluster

NAME = "<img src=x onerror=f()>"
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["a", "b"]).eval(
    "y = a + 3 * (b > 0)"
)


class BlockingRegressor(DecisionTreeRegressor):
    """Its refit waits for a file, so that a test can inspect a running fit."""

    def __init__(self, gate=""):
        super().__init__(max_depth=3)
        self.gate = gate

    def fit(self, X, y):
        while len(X) == len(FRAME) and not Path(self.gate).exists():
            time.sleep(0.02)
        return super().fit(X, y)


@pytest.fixture
def dashboard_client():
    options = {"preload": "daskstack.cluster.dashboard"}
    with (
        start_local_cluster(processes=False, protocol="tcp", scheduler_kwargs=options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def get_page_url(client):
    return client.dashboard_link.removesuffix("status") + "daskstack"


def fetch_page(client):
    with build_opener(ProxyHandler({})).open(get_page_url(client)) as response:
        return response.read().decode()


def test_page_follows_fit_and_scoring(dashboard_client, tab, tmp_path):  # noqa: F811
    page, gate, test_start_time = tab.page, tmp_path / "gate", pd.Timestamp.now("UTC")
    page.goto(get_page_url(dashboard_client))
    assert "No jobs yet" in page.inner_text("main")
    stack = daskstack.StackingRegressor(
        [(NAME, BlockingRegressor(str(gate))), ("ridge", Ridge())], cv=3
    )
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(stack.fit, FRAME, "y")
        try:
            page.get_by_text("Refitting on all rows").wait_for()
            row = page.locator("tbody tr").first
            row.locator(".running").wait_for()
            first_response = fetch_page(dashboard_client)
            name, _, *symbols, loss, weight, _ = row.locator("th, td").all_inner_texts()
        finally:
            gate.touch()
        fitting.result()

    assert (name, symbols) == (NAME, ["✓", "✓", "✓", "▸"])
    assert float(loss) == pytest.approx(stack.leaderboard_.loc[NAME, "loss"], rel=1e-4)
    assert float(weight) == pytest.approx(stack.weights_[NAME], abs=1e-3)
    assert first_response.count('class="cell done"') >= 6 and loss in first_response

    stack.predict_to_parquet(FRAME, tmp_path / "scores")
    page.locator("section", has_text="Predict").get_by_text(
        "1 of 1 partition · 300 rows"
    ).wait_for()
    for title, job in zip(page.locator("h2").all_inner_texts(), ["Predict", "Fit"], strict=True):
        start_time = pd.Timestamp(re.fullmatch(f"{job}: y started (.*)", title)[1])
        assert test_start_time.floor("s") <= start_time <= pd.Timestamp.now("UTC")
    assert page.locator("img").count() == 0
    assert tab.errors == []
    assert set(tab.requests) == {get_page_url(dashboard_client)}


def test_job_with_stale_client_is_flagged(dashboard_client, monkeypatch):
    progress = Progress("fit", "folds")
    dashboard_client.log_event(dashboard.TOPIC, [progress.id, progress.to_json()])
    assert "may have been killed" not in fetch_page(dashboard_client)
    monkeypatch.setattr(dashboard, "time", lambda: time.time() + 60)
    assert "may have been killed" in fetch_page(dashboard_client)


@pytest.mark.filterwarnings("error")
def test_fit_without_route_is_silent_and_names_its_tasks(client, cluster, capfd):
    models = [("small-tree", DecisionTreeRegressor(max_depth=2)), ("ridge", Ridge())]
    daskstack.StackingRegressor(models, cv=2).fit(FRAME, "y")

    assert capfd.readouterr() == ("", "")
    assert "fit_small_tree" in cluster.scheduler.task_prefixes
    spans = {name[-1] for name in cluster.scheduler.extensions["spans"].spans_search_by_name}
    assert {f"daskstack {stage}" for stage in ("read", "folds", "combine")} <= spans


def test_dashboard_module_imports_no_ml_library():
    code = (
        "import sys, distributed; before = set(sys.modules); import daskstack.cluster.dashboard; "
        "print(*set(sys.modules) - before)"
    )
    added = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "daskstack.cluster.dashboard" in added
    assert not {"pandas", "sklearn", "scipy", "lightgbm", "numba", "matplotlib"} & set(added)
