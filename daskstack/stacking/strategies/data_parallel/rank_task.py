"""The worker side of a rank: connecting to its peers, and feeding LightGBM's subprocess."""

import random
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
from distributed import get_worker, secede
from distributed.comm import get_address_host
from distributed.utils import sync

from daskstack.data.block import Block, Labels, RowFilter
from daskstack.data.hashing import hash_to_uniform
from daskstack.errors import SettingError
from daskstack.execution.dataset import BlockReadError, LazyBlock, iter_blocks
from daskstack.execution.long_task import TaskContext
from daskstack.features.base import FeatureCache
from daskstack.folds.block_builder import BlockBuilder
from daskstack.folds.inner import VALIDATION_FRACTION
from daskstack.learners.builtin.link import Link
from daskstack.learners.lightgbm.binning import get_batch_size
from daskstack.learners.lightgbm.model import BoosterConfig, BoosterModel
from daskstack.learners.lightgbm.rank import (
    STOP,
    Batch,
    RankConfig,
    RankLostError,
    RankNetworkError,
    RankProcess,
)
from daskstack.stacking.fit_task import make_serializable

# When rank 0 stops early it disconnects, which its peers cannot tell from a network failure.
# They delay that error, so that the client receives the model and cancels them first.
_ERROR_DELAY_SECONDS = 30
PORTS_SETTING, DEFAULT_PORTS = "daskstack.lightgbm-ports", "12400:12499"
_POLL_SECONDS = 0.05
_CONNECT_TIMEOUT_SECONDS = 15


def get_allowed_ports() -> range:
    setting = str(dask.config.get(PORTS_SETTING, DEFAULT_PORTS))
    first, _, last = setting.partition(":")
    last = last or first
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last) < 2**16):
        raise SettingError(f"{PORTS_SETTING} is {setting!r}. Set a range such as {DEFAULT_PORTS}.")
    return range(int(first), int(last) + 1)


@dataclass(frozen=True)
class Rendezvous:
    """The state of one attempt at a fit. Every method but `get_keys` runs on a worker."""

    token: str
    rank_count: int
    ports: range

    def get_keys(self, *path: str) -> list[str]:
        return ["daskstack-ranks", self.token, *path]

    def read(self, *path: str) -> Any:
        worker = get_worker()
        keys = self.get_keys(*path)
        return sync(worker.loop, worker.scheduler.get_metadata, keys=keys, default=None)

    def register_rank(self, rank: int) -> None:
        if self.read("started", str(rank)):  # Dask has restarted the task
            raise RankLostError(f"The worker of rank {rank} died.")
        self._write_value("started", rank, True)

    def connect_ranks(self, rank: int, check_cancelled: Callable[[], None]) -> dict[str, Any]:
        """Return LightGBM's network parameters, once all ranks can reach each other."""
        if self.rank_count == 1:
            return {}
        host = socket.gethostbyname(get_address_host(str(get_worker().contact_address)))
        with self._open_listener() as listener:
            port = listener.getsockname()[1]
            addresses = self._all_gather("listening", rank, [host, port], check_cancelled)
            # LightGBM would wait two hours on a port that a firewall blocks.
            for peer_host, peer_port in addresses[rank + 1 :]:
                _check_reachable(peer_host, peer_port)
            self._all_gather("reached", rank, True, check_cancelled)
        self._all_gather("closed", rank, True, check_cancelled)
        return {
            "tree_learner": "data",
            "num_machines": self.rank_count,
            "local_listen_port": port,
            # The rank is explicit, since a worker behind NAT cannot find its address in the list.
            "machines": ",".join([*(f"{ip}:{port}" for ip, port in addresses), f"rank={rank}"]),
        }

    def _write_value(self, step: str, rank: int, value: Any) -> None:
        worker = get_worker()
        keys = self.get_keys(step, str(rank))
        sync(worker.loop, worker.scheduler.set_metadata, keys=keys, value=value)

    def _all_gather(
        self, step: str, rank: int, value: Any, check_cancelled: Callable[[], None]
    ) -> list[Any]:
        """Return every rank's value. If a peer fails or stalls, the client cancels this task."""
        self._write_value(step, rank, value)
        while len(values := self.read(step) or {}) < self.rank_count:
            check_cancelled()
            time.sleep(_POLL_SECONDS * self.rank_count**0.5)
        return [values[str(peer)] for peer in range(self.rank_count)]

    def _open_listener(self) -> socket.socket:
        for port in random.SystemRandom().sample(self.ports, len(self.ports)):
            with suppress(OSError):
                return socket.create_server(("", port), backlog=self.rank_count)
        raise RankLostError(
            f"No port from {self.ports[0]} to {self.ports[-1]} is free on {get_worker().ip}. "
            f"Widen Dask's setting {PORTS_SETTING}."
        )


def _check_reachable(host: str, port: int) -> None:
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise RankLostError(
            f"The worker on {get_worker().ip} cannot reach {host}:{port} ({error}). "
            f"Open the ports of Dask's setting {PORTS_SETTING} between the workers."
        ) from error


@dataclass(frozen=True)
class BatchBuilder:
    """Splits each block into training and validation rows, respecting groups and time order."""

    config: BoosterConfig
    row_filter: RowFilter
    cutoff: float = np.inf  # the lowest split key of a validation row
    gap: float = 0.0
    # A built-in model trains on a standardized target, and on weights with a mean of 1.
    link: Link | None = None
    mean_weight: float = 1.0

    def get_split_keys(self, labels: Labels) -> np.ndarray:
        if labels.time is not None:
            return np.nan_to_num(labels.time, nan=np.finfo(float).min)
        key = labels.position if labels.inner_group_id is None else labels.inner_group_id
        return hash_to_uniform(key, "inner", self.row_filter.seed)

    def choose_cutoff(self, sample: Labels, gap: float) -> "BatchBuilder":
        keys = self.get_split_keys(sample)
        cutoff = float(np.quantile(keys, 1 - VALIDATION_FRACTION, method="higher"))
        return replace(self, cutoff=cutoff, gap=gap) if keys.min() < cutoff - gap else self

    def split_rows(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training rows and of the validation rows."""
        keys = self.get_split_keys(labels)
        return np.flatnonzero(keys < self.cutoff - self.gap), np.flatnonzero(keys >= self.cutoff)

    def build_batch(self, block: Block) -> Batch:
        y, weight = block.labels.y, block.labels.weight
        return Batch(
            y if self.link is None else self.link.transform_target(y),
            FeatureCache(block.features).to_matrix(self.config.inputs),
            None if weight is None else weight / self.mean_weight,
        )


@dataclass(frozen=True)
class RankTask:
    rank: int
    rendezvous: Rendezvous
    builder: BatchBuilder
    config: RankConfig
    stall_timeout: float

    def __call__(
        self,
        context: TaskContext,
        labeler: BlockBuilder,
        blocks: list[Block | LazyBlock],
        bin_edges: bytes,
        validation_batch: Batch | None,
    ) -> BoosterModel | BaseException | None:
        """Rank 0 returns the model. Errors are returned, since the client retries all ranks."""
        secede()  # a peer may need this thread in order to start
        config = replace(self.config, bin_edges=bin_edges, validation_batch=validation_batch)
        try:
            self.rendezvous.register_rank(self.rank)
            with closing(RankProcess(self.stall_timeout)) as process:
                process.send_message(config)
                for block in iter_blocks(blocks, labeler):
                    context.check_cancelled()
                    self._send_block(process, block)
                    del block
                process.receive_reply(context.check_cancelled)
                network = self.rendezvous.connect_ranks(self.rank, context.check_cancelled)
                process.send_message(network)
                return self._wait_for_model(process, context)
        except BlockReadError as error:
            raise error.args[0] from None
        except Exception as error:
            return make_serializable(error)

    def _send_block(self, process: RankProcess, block: Block) -> None:
        block = self.builder.row_filter.filter_block(block)
        block = block.take(self.builder.split_rows(block.labels)[0])
        for batch in block.iter_batches(get_batch_size(len(self.builder.config.inputs))):
            process.send_message(self.builder.build_batch(batch))

    def _wait_for_model(self, process: RankProcess, context: TaskContext) -> BoosterModel | None:
        def forward_stop_request() -> None:
            context.check_cancelled()
            # Only rank 0 decides when to stop, so the ranks cannot disagree.
            if self.rank == 0 and self.rendezvous.read("stop"):
                process.send_message(STOP)

        try:
            model = process.receive_reply(forward_stop_request)
        except RankNetworkError:
            for _ in range(10 * _ERROR_DELAY_SECONDS if self.rank else 0):
                context.check_cancelled()
                time.sleep(0.1)
            raise
        return model if self.rank == 0 else None
