import json

import distributed
import pytest
import trustme

import daskstack
from tests.deploy.deploy_files import DEPLOY_DIRECTORY

LOOPBACK_OPTIONS = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]


def issue_certificate(authority, role, directory):
    certificate = authority.issue_cert(f"{role}.example")
    certificate.cert_chain_pems[0].write_to_path(directory / f"{role}.pem")
    certificate.private_key_pem.write_to_path(directory / f"{role}.key")


def test_fit_runs_over_tls_and_untrusted_clients_are_rejected(runner, table):
    directory, authority = runner.directory, trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    for role in ("scheduler", "worker", "client"):
        issue_certificate(authority, role, directory)
    issue_certificate(trustme.CA(), "untrusted", directory)
    config = directory / ".config" / "dask" / "tls.yaml"
    config.parent.mkdir(parents=True)
    config.write_text(
        (DEPLOY_DIRECTORY / "tls.yaml").read_text().replace("/etc/dask-tls", str(directory))
    )
    table.to_parquet(directory / "rows.parquet")
    scheduler_file = directory / "scheduler.json"
    runner.start(
        ["dask", "scheduler", *LOOPBACK_OPTIONS, "--port=0", f"--scheduler-file={scheduler_file}"]
    )
    runner.start(
        ["dask", "worker", *LOOPBACK_OPTIONS, "--no-nanny", f"--scheduler-file={scheduler_file}"]
    )
    runner.wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
    address = json.loads(scheduler_file.read_text())["address"]
    assert address.startswith("tls://127.0.0.1:")

    fit_arguments = ["fit", "rows.parquet", "--target=price", "--model=lightgbm", "--out=model"]
    assert address in runner.run(["daskstack", *fit_arguments, f"--scheduler={address}"])
    assert daskstack.load(directory / "model").score(table, "price") > 0.8

    def connect_client(role):
        security = distributed.Security(
            tls_ca_file=str(directory / "ca.pem"),
            tls_client_cert=str(directory / f"{role}.pem"),
            tls_client_key=str(directory / f"{role}.key"),
        )
        return distributed.Client(address, security=security, set_as_default=False)

    with connect_client("client") as client:
        assert [worker[:6] for worker in client.nthreads()] == ["tls://"]
    with pytest.raises(OSError):
        connect_client("untrusted")
    with pytest.raises(OSError):
        distributed.Client(address.replace("tls", "tcp"), timeout=1, set_as_default=False)
