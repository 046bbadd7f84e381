"""Run deployment commands as subprocesses, on the host or in a loopback-only network namespace."""

import ctypes
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from tests.deploy.deploy_files import SEARCH_PATH, find_executable, skip_missing_dependency

_CLONE_NEWNET = 0x40000000
_TIMEOUT_SECONDS = 240


class ProcessRunner(ExitStack):
    """Runs commands in a directory, and kills their process groups on exit."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.command_prefix, self.log_paths = directory, [], []

    def start(self, command, env=()):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("DASK_")
        }
        overrides = {
            "PATH": SEARCH_PATH,
            "HOME": str(self.directory),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.log_paths.append(self.directory / f"{len(self.log_paths)}.log")
        with self.log_paths[-1].open("w") as log:
            process = subprocess.Popen(
                [*self.command_prefix, *command],
                cwd=self.directory,
                env=inherited | overrides | dict(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_kill_process_group, process)
        return process

    def run(self, command, env=()):
        """Run a command, assert that it succeeds, and return its output."""
        process = self.start(command, env)
        self.wait_until(lambda: process.poll() is not None)
        assert process.returncode == 0, self.read_logs()
        return self.log_paths[-1].read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not (result := condition()):
            assert time.monotonic() < deadline, self.read_logs()
            time.sleep(0.1)
        return result

    def read_logs(self):
        return "\n-----\n".join(log.read_text() for log in self.log_paths)


class Sandbox(ProcessRunner):
    """Runs commands in private network and mount namespaces, for fixed ports and hostnames."""

    def __enter__(self):
        unshare = [find_executable("unshare"), "--net", "--mount"]
        if subprocess.run([*unshare, "true"], capture_output=True).returncode:
            skip_missing_dependency("permission to create namespaces")
        self._hosts_path = self.directory / "hosts"
        self._hosts_path.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        script = (
            f"{find_executable('ip')} link set lo up && mount --bind hosts /etc/hosts && echo ready"
        )
        init_process = self.start([*unshare, "sh", "-c", f"{script} && exec sleep 600"])
        self.wait_until(lambda: "ready" in self.read_logs() or init_process.poll() is not None)
        assert init_process.poll() is None, self.read_logs()
        self.command_prefix = [
            find_executable("nsenter"),
            f"--target={init_process.pid}",
            "--net",
            "--mount",
            "--wd",
        ]
        # setns applies to one thread, and sockets belong to the namespace that created them.
        self._namespace_thread = self.enter_context(ThreadPoolExecutor(1))
        with open(f"/proc/{init_process.pid}/ns/net") as namespace:
            join = self._namespace_thread.submit(
                ctypes.CDLL(None).setns, namespace.fileno(), _CLONE_NEWNET
            )
            assert join.result() == 0
        return self

    def add_hostname(self, host):
        with self._hosts_path.open("a") as hosts:
            hosts.write(f"127.0.0.1 {host}\n")

    def fetch_page(self, port, path):
        """Return the response body, or None if the request fails."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = self._namespace_thread.submit(
            opener.open, f"http://127.0.0.1:{port}{path}", timeout=60
        )
        with suppress(OSError), request.result() as response:
            return response.read().decode()

    def forward_port(self, port):
        """Forward a port of the sandbox's loopback to the same port of the host's loopback."""
        listener = self._namespace_thread.submit(socket.create_server, ("127.0.0.1", port)).result()
        self.enter_context(listener)
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=_forward_connections, args=(listener, port), daemon=True).start()


def _kill_process_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _forward_connections(listener, port):
    with suppress(OSError):
        while True:
            client = listener.accept()[0]
            server = socket.create_connection(("127.0.0.1", port))
            for sockets in ((client, server), (server, client)):
                threading.Thread(target=_copy_stream, args=sockets, daemon=True).start()


def _copy_stream(source, sink):
    with suppress(OSError), source:
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
