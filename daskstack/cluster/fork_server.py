"""A fork server that imports the libraries once for all local workers.

It imports concurrently with the command, so with two or more cores it adds no startup time.
"""

import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker

import dask
import distributed  # noqa: F401  # registers its configuration defaults
import psutil


@contextmanager
def use_fork_server() -> Iterator[None]:
    """On Linux, local clusters that start in this context fork their workers."""
    servers = _start_server() if sys.platform == "linux" else []
    settings = {"distributed.worker.multiprocessing-method": "forkserver"} if servers else {}
    try:
        with dask.config.set(settings):
            yield
    finally:
        # After an early error it would still be importing, and keep the command's pipes open.
        for server in servers:
            with suppress(psutil.Error):
                server.kill()


def _start_server() -> list[psutil.Process]:
    # The variables that a nanny sets for its worker must be set before the libraries load.
    environ = dask.config.get("distributed.nanny.pre-spawn-environ") | {"PYTHONHASHSEED": 6640}
    variables = {name: str(value) for name, value in environ.items() if value is not None}
    # Import from this process's path, and never from the working directory.
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    forkserver.set_forkserver_preload(["daskstack.cluster.worker_template"])
    # Workers inherit this, and leave Ctrl-C to the command, which closes them in order.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        # Starting fails if the temporary directory's path is too long for a Unix socket.
        with _set_environment(variables | dict(os.environ) | paths), suppress(OSError):
            resource_tracker.ensure_running()
            previous = psutil.Process().children()
            forkserver.ensure_running()
            return [child for child in psutil.Process().children() if child not in previous]
        return []
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)
