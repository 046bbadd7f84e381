"""A command's cluster: a remote scheduler, or a local cluster on the loopback interface."""

import logging
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import dask
import distributed
from dask.system import CPU_COUNT

from daskstack.errors import ClusterError, SettingError
from daskstack.formatting import format_bytes, format_count
from daskstack.system import get_memory_limit

log = logging.getLogger("daskstack")

_ROUTES, _PAGE = "distributed.scheduler.http.routes", "daskstack.cluster.dashboard"
_LOOPBACK = "127.0.0.1"
# Dask takes a free port if this one is in use.
_DEFAULT_DASHBOARD_ADDRESS = f"{_LOOPBACK}:8787"
_CONNECT = "distributed.comm.timeouts.connect"
# An unreachable --scheduler address is more often wrong than still starting.
_EXPLICIT_ADDRESS_TIMEOUT = "10s"
# Below this, a worker exceeds its limit by importing its libraries.
_MIN_WORKER_BYTES = 300_000_000
# By default there is one worker per CPU, or fewer so that each has this much memory.
_DEFAULT_WORKER_BYTES = 1_500_000_000


@dataclass(frozen=True)
class RemoteCluster:
    address: str
    timeout: str | float

    @contextmanager
    def open_client(self) -> Iterator[distributed.Client]:
        try:
            client = distributed.Client(self.address, timeout=self.timeout)
        except (OSError, ValueError, TypeError) as error:
            raise ClusterError(
                f"Cannot reach a Dask scheduler at {self.address}: {error}. "
                "Check the address, and that the scheduler is running."
            ) from error
        with client:
            log.info("Using the cluster at %s. Dashboard: %s", self.address, client.dashboard_link)
            yield client


@dataclass(frozen=True)
class ManagedLocalCluster:
    workers: int
    memory_limit: int
    dashboard_address: str

    @contextmanager
    def open_client(self) -> Iterator[distributed.Client]:
        # The scheduler logs a client that closes after Ctrl-C as critical.
        scheduler_log = logging.getLogger("distributed.scheduler")
        scheduler_log.addFilter(lambda record: not str(record.msg).startswith("Closed comm"))
        routes = list(dict.fromkeys([*dask.config.get(_ROUTES), _PAGE]))
        with dask.config.set({_ROUTES: routes}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Port \d+ is already in use")
            cluster = distributed.LocalCluster(
                n_workers=self.workers,
                threads_per_worker=1,
                memory_limit=self.memory_limit,
                host=_LOOPBACK,
                dashboard_address=self.dashboard_address,
                silence_logs=logging.CRITICAL,
            )
        with cluster, distributed.Client(cluster) as client:
            size = format_count(self.workers, "worker")
            page = client.dashboard_link.removesuffix("/status") + "/daskstack"
            log.info("Started a local cluster of %s. Dashboard: %s", size, page)
            yield client


def configure_cluster(
    scheduler: str | None,
    workers: int | None,
    memory_limit: str | None,
    dashboard_address: str | None = None,
) -> RemoteCluster | ManagedLocalCluster:
    """Validate the options, without starting or connecting to anything."""
    address = scheduler or dask.config.get("scheduler-address", None)
    if not address:
        size = _size_local_cluster(workers, memory_limit)
        return ManagedLocalCluster(*size, _resolve_dashboard_address(dashboard_address))
    if dashboard_address:
        raise SettingError(
            f"--dashboard-address applies to a local cluster, but the scheduler is {address}. "
            "Pass it to `dask scheduler` instead."
        )
    if workers or memory_limit:
        raise SettingError(
            f"--workers and --memory-limit size a local cluster, but the scheduler is {address}."
        )
    timeout = dask.config.get(_CONNECT)
    defaults = [dask.config.get(_CONNECT, None, dict(config)) for config in dask.config.defaults]
    is_shortened = scheduler and timeout in defaults
    return RemoteCluster(address, _EXPLICIT_ADDRESS_TIMEOUT if is_shortened else timeout)


def _resolve_dashboard_address(text: str | None) -> str:
    """Return HOST:PORT, with the loopback interface as the default host."""
    if text is None:
        return _DEFAULT_DASHBOARD_ADDRESS
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65_535 or ":" in host:
        raise SettingError(
            f"--dashboard-address takes PORT or HOST:PORT, such as 127.0.0.1:8790, not {text!r}."
        )
    host = host or _LOOPBACK
    try:
        socket.create_server((host, int(port))).close()
    except (OSError, TypeError, UnicodeError) as error:
        raise SettingError(
            f"Cannot listen on --dashboard-address {text}: {error}. Use an address of this "
            "machine, and another port or 0 for any free one."
        ) from None
    return f"{host}:{int(port)}"


def _size_local_cluster(workers: int | None, memory_limit: str | None) -> tuple[int, int]:
    """Return the worker count and the bytes per worker."""
    total, requested = get_memory_limit(), _parse_memory_limit(memory_limit) if memory_limit else 0
    workers = workers or max(1, min(CPU_COUNT, total // (requested or _DEFAULT_WORKER_BYTES)))
    per_worker = total // workers
    total_text, worker_text = format_bytes(total), format_bytes(per_worker)
    cause = f"this machine's {total_text} of memory allows {worker_text} per worker"
    if per_worker < _MIN_WORKER_BYTES:
        raise SettingError(f"With --workers {workers}, {cause}, which is too little.")
    if requested > per_worker:
        log.warning("Lowering --memory-limit %s, as %s.", memory_limit, cause)
    return workers, min(requested or per_worker, per_worker)


def _parse_memory_limit(text: str) -> int:
    try:
        size = dask.utils.parse_bytes(text)
    except ValueError:
        raise SettingError(f"--memory-limit takes a size such as 4GB, not {text!r}.") from None
    if size < _MIN_WORKER_BYTES:
        raise SettingError(f"--memory-limit {text} is too little for a worker. Try 4GB.")
    return size
