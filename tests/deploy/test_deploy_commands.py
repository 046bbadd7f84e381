"""Run the exact commands of deploy/ as local processes, instead of containers or SLURM jobs."""

import datetime
import sys
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor

import daskstack
from tests.deploy.deploy_files import (
    DEPLOY_DIRECTORY,
    SEARCH_PATH,
    build_operator_objects,
    get_container_command,
    load_manifests,
    load_yaml_documents,
    parse_dockerfile_instructions,
)


def assert_model_is_accurate(model, table, **options):
    stack = daskstack.load(model, **options)
    assert np.corrcoef(stack.predict(table), table["price"])[0, 1] > 0.9
    return stack


def test_compose_services_fit_a_model(sandbox, table):
    services = load_yaml_documents("compose.yaml", TARGET="price")[0]["services"]
    scheduler, worker, job = (
        (services[name]["command"], services[name].get("environment", {}))
        for name in ("scheduler", "worker", "job")
    )
    (sandbox.directory / "train").mkdir()
    table.to_parquet(sandbox.directory / "train" / "rows.parquet")
    sandbox.add_hostname("scheduler")
    sandbox.start(*scheduler)
    sandbox.start(*worker)
    sandbox.wait_until(lambda: sandbox.fetch_page(8787, "/health"))
    sandbox.run(services["scheduler"]["healthcheck"]["test"][1:])

    assert "tcp://scheduler:8786" in sandbox.run(*job)

    stack = assert_model_is_accurate(sandbox.directory / "model", table)
    assert stack.verdict_.best_model in sandbox.fetch_page(8787, "/daskstack")


def test_dask_job_fits_a_model_from_s3_to_s3(sandbox, s3, table):
    objects, root = build_operator_objects(load_manifests()["DaskJob"]), f"{s3.url}/dask-job"
    scheduler, worker = (
        objects[name]["spec"]["template"]["spec"] for name in ("scheduler", "worker")
    )
    table.to_parquet(f"{root}/train/rows.parquet", storage_options=s3.storage_options)
    sandbox.forward_port(urlsplit(s3.storage_options["endpoint_url"]).port)
    service = objects["service"]["metadata"]["name"]
    sandbox.add_hostname(f"{service}.daskstack.svc.cluster.local")
    sandbox.start(*get_container_command(scheduler))
    sandbox.start(*get_container_command(worker))

    assert service in sandbox.run(
        *get_container_command(objects["job"]["spec"], ROOT=root, TARGET="price")
    )

    stack = assert_model_is_accurate(f"{root}/model", table, storage_options=s3.storage_options)
    [container] = scheduler["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probe = container["readinessProbe"]["httpGet"]
    assert sandbox.fetch_page(ports[probe["port"]], probe["path"]) == "ok"
    assert stack.verdict_.best_model in sandbox.fetch_page(ports["http-dashboard"], "/daskstack")


def test_nightly_job_scores_yesterday_from_s3_to_s3_with_the_kernel(sandbox, s3, table):
    root, io_options = f"{s3.url}/nightly", {"storage_options": s3.storage_options}
    yesterday = datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(days=1)
    stack = daskstack.StackingRegressor([("trees", LGBMRegressor())], cv=2).fit(table, "price")
    stack.save(f"{root}/model", **io_options)
    rows = table.sample(20_000, replace=True, random_state=0).assign(id=range(20_000))
    rows.to_parquet(f"{root}/incoming/{yesterday}/rows.parquet", index=False, **io_options)
    sandbox.forward_port(urlsplit(s3.storage_options["endpoint_url"]).port)
    [assignments] = parse_dockerfile_instructions("ENV")
    image_env = dict(pair.split("=") for pair in assignments if not pair.startswith("PATH="))
    env = {
        name: path.replace("/tmp", str(sandbox.directory), 1) for name, path in image_env.items()
    }
    pod = load_manifests()["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]

    sandbox.run(*get_container_command(pod, ROOT=root, **env))

    scores = pd.read_parquet(f"{root}/scores/{yesterday}", **io_options)
    assert scores["id"].tolist() == rows["id"].tolist()
    expected = pd.Series(stack.predict(table))[rows.index]
    np.testing.assert_allclose(scores["prediction"], expected, atol=1e-9)
    assert list((sandbox.directory / "numba").rglob("*.nbc"))


def test_slurm_launcher_fits_on_a_worker_started_by_the_job_script(sandbox, table):
    table.to_parquet(sandbox.directory / "rows.parquet")
    # Stub SLURM: sbatch saves the job script, which the test then runs.
    for name, body in {"sbatch": 'cp "$1" job && mv job job.sh; echo 7', "scancel": ""}.items():
        (sandbox.directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (sandbox.directory / name).chmod(0o755)
    resource_options = ["--jobs=1", "--cores=1", "--memory=2GB", "--hours=1"]
    fit_arguments = ["fit", "rows.parquet", "--target=price", "--model=lightgbm", "--out=model"]
    launcher = sandbox.start(
        [sys.executable, DEPLOY_DIRECTORY / "slurm" / "run.py", *resource_options, *fit_arguments],
        {"PATH": f"{sandbox.directory}:{SEARCH_PATH}"},
    )
    script = sandbox.directory / "job.sh"
    sandbox.wait_until(lambda: script.exists() or launcher.poll() is not None)
    assert sandbox.fetch_page(8787, "/daskstack"), sandbox.read_logs()
    text = script.read_text()
    assert "#SBATCH -t 1:00:00" in text and "--lifetime=50m" in text and " tls://" in text
    [key] = sandbox.directory.glob(".daskstack-keys-*/*.key.*")
    assert key.stat().st_mode & 0o077 == 0
    sandbox.start(["bash", script])
    sandbox.wait_until(lambda: launcher.poll() is not None)

    assert launcher.returncode == 0, sandbox.read_logs()
    assert_model_is_accurate(sandbox.directory / "model", table)
    assert not key.parent.exists()
