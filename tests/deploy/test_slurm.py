"""The SLURM recipe on a real one-node SLURM. Run as root: pytest -m slurm tests/deploy"""

import json
import os
import socket
import sys

import pytest

from tests.deploy.deploy_files import DEPLOY_DIRECTORY, find_executable
from tests.deploy.test_deploy_commands import assert_model_is_accurate

pytestmark = pytest.mark.slurm

NODE_ADDRESS = "10.9.0.1"
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=2 RealMemory=8192
PartitionName=compute Nodes=ALL
"""
JOBQUEUE_CONFIG = {"jobqueue": {"slurm": {"queue": "compute", "interface": "eth0"}}}


@pytest.fixture
def slurm_environment(sandbox):
    """Start SLURM in the sandbox, and return the environment of its clients."""
    directory, host = sandbox.directory, socket.gethostname().partition(".")[0]
    config = SLURM_CONFIG.format(host=host, address=NODE_ADDRESS, directory=directory)
    (directory / "slurm.conf").write_text(config)
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / ".config/dask").mkdir(parents=True)
    (directory / ".config/dask/jobqueue.yaml").write_text(json.dumps(JOBQUEUE_CONFIG))
    environment = {"SLURM_CONF": str(directory / "slurm.conf")}
    munged, slurmctld, slurmd = map(find_executable, ["munged", "slurmctld", "slurmd"])
    # SLURM resolves no address on a host that has only a loopback interface.
    script = f"""
        ip link add eth0 type bridge && ip address add {NODE_ADDRESS}/24 dev eth0
        ip link set eth0 up
        {munged} --force --socket=$PWD/munge.socket --key-file=$PWD/munge.key \\
            --pid-file=$PWD/munge.pid --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
        {slurmctld} -D & {slurmd} -D
    """
    # Jobs leave the process group, but they end together with the PID namespace.
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    daemons = sandbox.start([*unshare, "sh", "-ec", script], environment)
    sandbox.wait_until(
        lambda: "slurmd started" in sandbox.read_logs() or daemons.poll() is not None
    )
    assert daemons.poll() is None, sandbox.read_logs()
    return environment


def test_launcher_fits_on_slurm_and_replaces_a_cancelled_job(sandbox, slurm_environment, table):
    def list_job_ids(states):
        command = ["squeue", "--noheader", "--format=%i", f"--states={states}"]
        return sorted(sandbox.run(command, slurm_environment).split())

    def get_worker_count():
        return json.loads(sandbox.fetch_page(8787, "/json/counts.json") or "{}").get("workers", 0)

    table.to_parquet(sandbox.directory / "rows.parquet")
    resource_options = ["--jobs=1", "--cores=1", "--memory=2GB", "--hours=1"]
    fit_arguments = ["fit", "rows.parquet", "--target=price", "--model=lightgbm", "--out=model"]
    launcher = sandbox.start(
        [sys.executable, DEPLOY_DIRECTORY / "slurm" / "run.py", *resource_options, *fit_arguments],
        slurm_environment,
    )
    sandbox.wait_until(lambda: get_worker_count() or launcher.poll() is not None)
    assert list_job_ids("RUNNING") == ["1"], sandbox.read_logs()
    sandbox.run(["scancel", "1"], slurm_environment)
    sandbox.wait_until(lambda: launcher.poll() is not None)

    assert launcher.returncode == 0, sandbox.read_logs()
    assert_model_is_accurate(sandbox.directory / "model", table)
    assert list_job_ids("all") == ["1", "2"]
    sandbox.wait_until(lambda: not list_job_ids("PENDING,RUNNING"))
    assert not list(sandbox.directory.glob(".daskstack-keys-*"))
