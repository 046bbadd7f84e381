"""A scheduler, two workers and a client, each in a separate network namespace."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import traceback
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import cloudpickle
import distributed
import pytest

from tests.environment import IDLE_SETTINGS

ADDRESSES = {"scheduler": "10.9.0.1", "one": "10.9.0.2", "two": "10.9.0.3", "client": "10.9.0.4"}
SCHEDULER = f"tcp://{ADDRESSES['scheduler']}:8786"


class Hosts(ExitStack):
    """The namespaces are connected only to each other, so no port is exposed on this machine."""

    def __init__(self, directory, dask_settings=None):
        """`dask_settings` are environment variables that configure TLS."""
        super().__init__()
        if os.geteuid() or not shutil.which("ip"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root and iproute2")
        self._dask_settings = dask_settings or {}
        self._address = SCHEDULER.replace("tcp", "tls") if dask_settings else SCHEDULER
        self._directory = directory
        self._names = {host: f"daskstack-{host}-{uuid.uuid4().hex[:8]}" for host in ADDRESSES}

    def start(self):
        self._create_network()
        dask = [sys.executable, "-m", "dask"]
        self._start_process(
            "scheduler", *dask, "scheduler", "--host", self._address, "--no-dashboard"
        )
        for host in ("one", "two"):
            options = ["--nthreads", "1", "--memory-limit", "1.5GB", "--no-dashboard"]
            self._start_process(
                host, *dask, "worker", self._address, "--host", ADDRESSES[host], *options
            )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._client = self._start_process(
            "client", sys.executable, "-m", "tests.network_namespaces", self._address, **pipes
        )
        return self

    def run_on_client(self, function):
        """Return ``function(client)``, called in the client's namespace."""
        cloudpickle.dump(function, self._client.stdin)
        self._client.stdin.flush()
        result, failure = pickle.load(self._client.stdout)
        assert failure is None, failure
        return result

    def run_ip_command(self, host, command):
        subprocess.run(["ip", "-netns", self._names[host], *command.split()], check=True)

    def _create_network(self):
        for host, name in self._names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", name])
            self.run_ip_command(host, "link set lo up")
        self.run_ip_command("scheduler", "link add eth0 type bridge")
        for host, address in ADDRESSES.items():
            if host != "scheduler":
                peer = f"peer name eth0 netns {self._names[host]}"
                self.run_ip_command("scheduler", f"link add to-{host} type veth {peer}")
                self.run_ip_command("scheduler", f"link set to-{host} master eth0 up")
            self.run_ip_command(host, f"address add {address}/24 dev eth0")
            self.run_ip_command(host, "link set eth0 up")

    def _start_process(self, host, *command, **pipes):
        (home := self._directory / host).mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("DASK_")}
        overrides = {"TMPDIR": str(home), "PYTHONPATH": str(Path(__file__).parents[1])}
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self._names[host], *command],
                cwd=home,
                env=inherited | IDLE_SETTINGS | self._dask_settings | overrides,
                stderr=log,
                start_new_session=True,
                **pipes,
            )
        self.enter_context(process)
        self.callback(_kill_process_group, process)
        return process


def _kill_process_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with distributed.Client(sys.argv[1], timeout=120) as client:
        while True:
            function = pickle.load(sys.stdin.buffer)
            try:
                client.wait_for_workers(2, timeout=120)
                reply = function(client), None
            except BaseException:
                reply = None, traceback.format_exc()
            cloudpickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    main()
