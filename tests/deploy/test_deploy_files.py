"""Validate each file in deploy/, and check that each validator rejects an invalid copy."""

import json
import subprocess
import tomllib
from importlib import resources

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

from tests.deploy.deploy_files import (
    DEPLOY_DIRECTORY,
    build_operator_objects,
    find_executable,
    load_manifests,
    load_yaml_documents,
    parse_dockerfile_instructions,
    skip_missing_dependency,
)

PROJECT = tomllib.loads((DEPLOY_DIRECTORY.parent / "pyproject.toml").read_text())["project"]


def run_tool(name, *arguments):
    process = subprocess.run([find_executable(name), *arguments], capture_output=True, text=True)
    return process.returncode, process.stdout + process.stderr


def write_modified_copy(name, old, new, directory):
    text = (DEPLOY_DIRECTORY / name).read_text()
    assert old in text
    (directory / name).write_text(text.replace(old, new))
    return directory / name


def lint_dockerfile(dockerfile):
    # The slow checks would query a registry for the base image.
    options = ["--slow-checks=off", "--no-config", "--fail-level=warning"]
    return run_tool("tally", "lint", *options, dockerfile)


def test_dockerfile_passes_the_linter():
    exit_code, output = lint_dockerfile(DEPLOY_DIRECTORY / "Dockerfile")
    assert exit_code == 0, output


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("USER 10001", "USER root", "DL3002"),
        ("3.13-slim-trixie", "latest", "DL3007"),
        ("WORKDIR /source", "WORKDRI /source", "WORKDRI"),
    ],
)
def test_linter_rejects_invalid_dockerfile(old, new, expected_message, tmp_path):
    exit_code, output = lint_dockerfile(write_modified_copy("Dockerfile", old, new, tmp_path))
    assert exit_code != 0 and expected_message in output


def test_copied_files_exist_and_are_in_the_build_context():
    copies = [
        paths
        for paths in parse_dockerfile_instructions("COPY")
        if not paths[0].startswith("--from")
    ]
    sources = {source for paths in copies for source in paths[:-1]}
    assert sources >= {"pyproject.toml", PROJECT["readme"], *PROJECT.get("license-files", ())}
    assert all((DEPLOY_DIRECTORY.parent / source).exists() for source in sources)
    rules = (DEPLOY_DIRECTORY / "Dockerfile.dockerignore").read_text().split()
    assert {rule[1:] for rule in rules if rule.startswith("!")} == sources


def test_lock_file_pins_every_dependency_and_has_no_index_url():
    lines = (DEPLOY_DIRECTORY / "requirements.txt").read_text().splitlines()
    locked = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert not any("://" in line for line in lines)
    for text in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["s3"]:
        requirement = Requirement(text)
        assert locked[requirement.name] in requirement.specifier


def test_compose_schema_accepts_the_file_and_rejects_an_invalid_copy(tmp_path):
    check = ["check-jsonschema", "--builtin-schema=vendor.compose-spec"]
    exit_code, output = run_tool(*check, DEPLOY_DIRECTORY / "compose.yaml")
    assert exit_code == 0, output
    exit_code, output = run_tool(
        *check, write_modified_copy("compose.yaml", "healthcheck", "health", tmp_path)
    )
    assert exit_code != 0 and "'health'" in output


def forbid_unknown_fields(schema):
    """Make a misspelled field an error: the API server would silently drop it."""
    for child in [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]:
        forbid_unknown_fields(child)
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    return schema


def validate_manifest(manifest):
    try:
        import kubernetes_validate

        charts = resources.files("dask_kubernetes") / "operator/deployment/helm"
    except ImportError:
        skip_missing_dependency("kubernetes-validate and dask-kubernetes")
    group, _, version = manifest["apiVersion"].rpartition("/")
    if group == "kubernetes.dask.org":
        file = charts / f"dask-kubernetes-operator/crds/{manifest['kind'].lower()}.yaml"
        versions = yaml.load(file.read_text(), yaml.CSafeLoader)["spec"]["versions"]
        [schema] = [
            item["schema"]["openAPIV3Schema"] for item in versions if item["name"] == version
        ]
        validator = jsonschema.Draft4Validator(forbid_unknown_fields(schema["properties"]["spec"]))
        return [error.message for error in validator.iter_errors(manifest["spec"])]
    try:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    except kubernetes_validate.ValidationError as error:
        return [error.message]
    return []


@pytest.mark.parametrize("kind", load_manifests())
def test_manifest_matches_schema(kind):
    assert validate_manifest(load_manifests()[kind]) == []


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("DaskCluster", "readinessProbe", "readyProbe"),
        ("DaskJob", "restartPolicy", "restart"),
        ("CronJob", "backoffLimit", "retries"),
        ("NetworkPolicy", "policyTypes", "types"),
    ],
)
def test_schema_rejects_invalid_manifest(kind, old, new):
    invalid = json.loads(json.dumps(load_manifests()[kind]).replace(old, new))
    assert new in " ".join(validate_manifest(invalid))


def test_operator_builds_valid_objects_and_service_selects_scheduler():
    objects = build_operator_objects(load_manifests()["DaskJob"])
    assert [validate_manifest(manifest) for manifest in objects.values()] == [[]] * 4
    labels = objects["scheduler"]["spec"]["template"]["metadata"]["labels"]
    assert objects["service"]["spec"]["selector"].items() <= labels.items()


def test_dask_cluster_and_dask_job_have_the_same_cluster_spec():
    cluster, job_cluster = (
        load_manifests()["DaskCluster"],
        load_manifests()["DaskJob"]["spec"]["cluster"],
    )
    selector = job_cluster["spec"]["scheduler"]["service"]["selector"]
    selector["dask.org/cluster-name"] = cluster["metadata"]["name"]
    assert cluster["spec"] == job_cluster["spec"]


def test_no_port_is_exposed_externally():
    services = load_yaml_documents("compose.yaml")[0]["services"].values()
    assert [port for service in services for port in service.get("ports", [])] == [
        "127.0.0.1:8787:8787"
    ]
    manifests = load_manifests()
    assert manifests["DaskCluster"]["spec"]["scheduler"]["service"]["type"] == "ClusterIP"
    assert not any(word in json.dumps(manifests) for word in ("hostPort", "hostNetwork", "ipBlock"))
    namespace = manifests.pop("Namespace")["metadata"]["name"]
    assert {manifest["metadata"]["namespace"] for manifest in manifests.values()} == {namespace}
    policy = manifests["NetworkPolicy"]["spec"]
    assert policy["podSelector"] == {} and all(rule["from"] for rule in policy["ingress"])
