"""Parsers for the files in deploy/, which expand variables as Compose and Kubernetes do."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

DEPLOY_DIRECTORY = Path(__file__).resolve().parents[2] / "deploy"
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def skip_missing_dependency(dependency):
    """Skip the test, or fail it in CI, where every dependency must be installed."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"requires {dependency}")


def find_executable(name):
    return shutil.which(name, path=SEARCH_PATH) or skip_missing_dependency(name)


def load_yaml_documents(name, **variables):
    """Load a YAML file, copying aliased nodes and expanding Compose's ${NAME:-default}."""
    text = (DEPLOY_DIRECTORY / name).read_text()
    if name == "compose.yaml":
        text = re.sub(r"\$\{(\w+):-(.*?)\}", lambda m: variables.get(m[1], m[2]), text)
    return json.loads(json.dumps(list(yaml.safe_load_all(text))))


def load_manifests():
    names = sorted(path.name for path in (DEPLOY_DIRECTORY / "kubernetes").iterdir())
    return {
        manifest["kind"]: manifest
        for name in names
        for manifest in load_yaml_documents(f"kubernetes/{name}")
    }


def parse_dockerfile_instructions(keyword):
    """Return the arguments of each Dockerfile instruction that starts with ``keyword``."""
    text = (DEPLOY_DIRECTORY / "Dockerfile").read_text().replace("\\\n", " ")
    return [line.split()[1:] for line in text.splitlines() if line.startswith(f"{keyword} ")]


def get_container_command(pod, **overrides):
    """Return a container's command and environment, with $(NAME) expanded as by the kubelet."""
    [container] = pod["containers"]
    env = {item["name"]: item["value"] for item in container.get("env", [])} | overrides
    arguments = [*container.get("command", []), *container["args"]]
    command = [re.sub(r"\$\((\w+)\)", lambda m: env.get(m[1], m[0]), text) for text in arguments]
    return command, env


def build_operator_objects(job):
    """Build a DaskJob's Kubernetes objects with the Dask operator's code."""
    try:
        from dask_kubernetes.operator.controller import controller
    except ImportError:
        skip_missing_dependency("dask-kubernetes")
    name, namespace = job["metadata"]["name"], job["metadata"]["namespace"]
    scheduler, worker = (job["spec"]["cluster"]["spec"][part] for part in ("scheduler", "worker"))
    return {
        "scheduler": controller.build_scheduler_deployment_spec(name, scheduler["spec"], {}, {}),
        "service": controller.build_scheduler_service_spec(name, scheduler["service"], {}, {}),
        "worker": controller.build_worker_deployment_spec(
            f"{name}-default", namespace, name, "0", worker["spec"], {}, {}
        ),
        "job": controller.build_job_pod_spec(
            name, name, namespace, job["spec"]["job"]["spec"], {}, {}
        ),
    }
