import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import daskstack
from tests.deploy.deploy_files import SEARCH_PATH

# MLflow reads these on import.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
if os.environ.get("CI") != "true":
    pytest.importorskip("mlflow")

import mlflow

import daskstack.mlflow

X = np.random.default_rng(0).normal(size=(60, 3))
OPENER = build_opener(ProxyHandler({}))


@contextmanager
def serve_model(path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", path, "--port", str(port)]
    command += ["--host", "127.0.0.1", "--env-manager", "local"]
    environment = os.environ | {"PATH": SEARCH_PATH}
    with subprocess.Popen(command, env=environment, cwd=path, start_new_session=True) as server:
        try:
            while not is_ready(f"http://127.0.0.1:{port}/ping"):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/invocations"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def is_ready(url):
    try:
        with OPENER.open(url):
            return True
    except URLError:
        return False


def post_request(url, **body):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with OPENER.open(request) as response:
        return json.load(response)["predictions"]


def test_the_server_predicts_like_the_stack(orders, classifier, tmp_path):
    daskstack.mlflow.save_model(classifier, path := tmp_path / "model")
    frame = orders[:50].drop(columns="y")
    records = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))
    untidy = records[0] | {"quantity": 1.5, "is_gift": None, "city": None, "price": 3}
    with serve_model(path) as url:
        assert post_request(url, dataframe_records=records) == classifier.predict(frame).tolist()
        for rows, X in [(records, frame), ([untidy], untidy)]:
            for key in ("dataframe_records", "inputs", "instances"):
                served = post_request(url, **{key: rows}, params={"method": "predict_proba"})
                np.testing.assert_allclose(served, classifier.predict_proba(X), rtol=1e-9)
        with pytest.raises(HTTPError, match="400"):
            post_request(url, dataframe_records=records, params={"method": "save"})


def test_a_logged_stack_has_its_parameters_metrics_and_report(
    orders, regressor, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # a database takes seconds to create
    monkeypatch.setattr(regressor, "storage_options", {"secret": "hunter2"})
    other = daskstack.StackingRegressor([("a/b?", Ridge())], cv=3).fit(X, X[:, 0])
    with mlflow.start_run() as run:
        info = daskstack.mlflow.log_model(regressor)
        daskstack.mlflow.log_model(other, "other")

    data = mlflow.get_run(run.info.run_id).data
    assert (data.params["cv"], data.params["other.cv"]) == ("2", "3")
    assert "hunter2" not in str(data.params)
    assert data.metrics["stack.loss"] == regressor.leaderboard_.loc["stack", "loss"]
    assert data.metrics["other.a_b_.weight"] == other.weights_["a/b?"]
    assert "lightgbm" in mlflow.artifacts.load_text(f"{run.info.artifact_uri}/model_report.html")
    assert info.signature.inputs.input_names() == list(regressor.feature_names_in_)
    assert not list(tmp_path.rglob("pickle*")) + list(tmp_path.rglob("*.pkl"))
    expected = regressor.predict(orders)
    np.testing.assert_allclose(
        daskstack.mlflow.load_model(info.model_uri).predict(orders), expected
    )
    np.testing.assert_allclose(mlflow.pyfunc.load_model(info.model_uri).predict(orders), expected)


@pytest.mark.parametrize("table", [X, pd.DataFrame(X, columns=[5, 3, 7])], ids=type)
def test_a_pickled_estimator_loads_only_where_allowed(table, tmp_path, monkeypatch):
    stack = daskstack.StackingRegressor([("knn", KNeighborsRegressor())], cv=2).fit(table, X[:, 0])
    daskstack.mlflow.save_model(stack, tmp_path, extra_pip_requirements=["mine==1"])

    assert {"mine==1", f"numpy=={np.__version__}"} <= {
        *(tmp_path / "requirements.txt").read_text().split()
    }
    with pytest.raises(daskstack.StorageError, match="allow_pickle"):
        daskstack.mlflow.load_model(tmp_path)
    for model in (
        daskstack.mlflow.load_model(tmp_path, allow_pickle=True),
        mlflow.pyfunc.load_model(tmp_path),
    ):
        np.testing.assert_array_equal(model.predict(table), stack.predict(table))
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    with pytest.raises(daskstack.StorageError, match="pickled KNeighborsRegressor"):
        mlflow.pyfunc.load_model(tmp_path)


def test_an_unavailable_method_is_refused_before_saving(regressor, tmp_path):
    with pytest.raises(daskstack.SettingError, match="not 'predict_proba'"):
        daskstack.mlflow.save_model(regressor, tmp_path, pyfunc_predict_fn="predict_proba")
    assert not list(tmp_path.iterdir())
