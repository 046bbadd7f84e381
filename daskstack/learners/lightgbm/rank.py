"""One rank of LightGBM's data-parallel learner, as a subprocess.

A rank whose peer has died loops forever in native code, and only a process can be killed.
"""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lightgbm as lgb
import numpy as np

from daskstack.data.block import RowAlignedArrays
from daskstack.learners.base import FitOptions, TaskSpec
from daskstack.learners.lightgbm import binning
from daskstack.learners.lightgbm.model import BoosterConfig, BoosterModel
from daskstack.learners.lightgbm.training import run_boosting_rounds

STOP = "stop"
_HEARTBEAT = "heartbeat"
_POLL_SECONDS = 0.1
_NETWORK_ERROR_WORDS = ("socket", "binding port", "machine list")
# LightGBM would import scikit-learn for its wrappers, which doubles the startup time.
_CHILD_SCRIPT = f"""
import sys
sys.modules["sklearn"] = None
import lightgbm
del sys.modules["sklearn"]
from {__name__} import main
main()
"""


class RankLostError(Exception):
    """A rank's process or network failed. A new attempt may succeed."""


class RankNetworkError(RankLostError):
    """LightGBM could not communicate with a peer."""


@dataclass(frozen=True)
class Batch(RowAlignedArrays):
    y: np.ndarray
    matrix: np.ndarray
    weight: np.ndarray | None


@dataclass(frozen=True)
class RankConfig:
    """The first message to a rank. Its batches follow, and then LightGBM's network parameters."""

    booster: BoosterConfig
    task_spec: TaskSpec
    rounds: int | None
    row_count: int
    thread_count: int
    bin_edges: bytes = b""
    validation_batch: Batch | None = None


def serialize_bin_edges(sample: np.ndarray, config: BoosterConfig, task: TaskSpec) -> bytes:
    """Return a one-row dataset in LightGBM's binary format, since a dataset cannot be pickled."""
    parameters = binning.get_binning_parameters(config.parameters)
    reference = binning.build_reference_dataset(sample, config.inputs, task.schema, parameters)
    with tempfile.TemporaryDirectory(prefix="daskstack-") as directory:
        reference.subset([0]).save_binary(path := Path(directory, "edges"))
        return path.read_bytes()


class RankProcess:
    """The parent's handle on the subprocess, which exits when its parent does."""

    def __init__(self, stall_timeout: float) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # only the parent receives the terminal's Ctrl-C
        )
        self._stall_timeout = stall_timeout
        self._replies: queue.Queue[Any] = queue.Queue()
        exit_error = RankLostError("LightGBM's process exited, most likely for lack of memory.")
        on_reply = self._replies.put
        _start_reader(self._process.stdout, on_reply, lambda: on_reply(exit_error))

    def send_message(self, message: Any) -> None:
        # A write to a full pipe has no timeout, and fails only when the subprocess is killed.
        watchdog = threading.Timer(self._stall_timeout, self._kill_stalled_process)
        watchdog.start()
        try:
            _write_message(self._process.stdin, message)
        except OSError:
            if message is not STOP:  # a subprocess that has finished needs no STOP
                self.receive_reply()  # raises the cause
                raise
        finally:
            watchdog.cancel()

    def receive_reply(self, on_poll: Callable[[], None] = lambda: None) -> Any:
        """Wait for the next reply, as long as each boosting round ends within the timeout."""
        active_at = polled_at = time.monotonic()
        while True:
            with suppress(queue.Empty):
                reply, active_at = self._replies.get(timeout=_POLL_SECONDS), time.monotonic()
                if isinstance(reply, Exception):
                    raise reply
                if reply != _HEARTBEAT:
                    return reply
            if time.monotonic() - polled_at >= _POLL_SECONDS:
                on_poll()
                polled_at = time.monotonic()
            if time.monotonic() - active_at > self._stall_timeout:
                self._kill_stalled_process()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()

    def _kill_stalled_process(self) -> None:
        message = f"LightGBM made no progress for {self._stall_timeout:.0f} seconds"
        self._replies.put(RankLostError(f"{message} (daskstack.stall-timeout)."))
        self._process.kill()


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # LightGBM prints while it connects
    inbox: queue.Queue[Any] = queue.Queue(2)
    stop_requested = threading.Event()

    def handle_message(message: Any) -> None:
        stop_requested.set() if message == STOP else inbox.put(message)

    def should_stop() -> bool:
        _write_message(replies, _HEARTBEAT)
        return stop_requested.is_set()

    _start_reader(sys.stdin.buffer, handle_message, lambda: os._exit(1))
    try:
        config = inbox.get()
        datasets = _build_datasets(config, inbox.get)
        _write_message(replies, "binned")
        _write_message(replies, _train_rank(config, datasets, inbox.get(), should_stop))
    except Exception as error:
        if any(word in str(error).lower() for word in _NETWORK_ERROR_WORDS):
            error = RankNetworkError(f"LightGBM: {error}")
        _write_message(replies, error)
    os._exit(0)


def _build_datasets(config: RankConfig, receive_batch: Callable[[], Batch]) -> list[lgb.Dataset]:
    parameters = binning.get_binning_parameters(config.booster.parameters, config.thread_count)
    with tempfile.TemporaryDirectory(prefix="daskstack-") as directory:
        (path := Path(directory, "edges")).write_bytes(config.bin_edges)
        reference = lgb.Dataset(path, params=parameters).construct()
    datasets = [_bin_batches(receive_batch, config.row_count, reference)]
    if (batch := config.validation_batch) is not None:
        datasets.append(_bin_batches(lambda: batch, len(batch), reference))
    return datasets


def _bin_batches(receive: Callable[[], Batch], size: int, reference: lgb.Dataset) -> lgb.Dataset:
    y, weight = np.zeros(size, np.float32), np.ones(size, np.float32)

    def iter_matrices() -> Iterator[np.ndarray]:
        start = 0
        while start < size:
            batch = receive()
            rows = slice(start, start := start + len(batch))
            y[rows], weight[rows] = batch.y, 1 if batch.weight is None else batch.weight
            yield batch.matrix

    return binning.stream_into_bins(iter_matrices(), y, reference).set_label(y).set_weight(weight)


def _train_rank(
    config: RankConfig,
    datasets: list[lgb.Dataset],
    network: dict[str, Any],
    should_stop: Callable[[], bool],
) -> BoosterModel:
    booster_config = replace(config.booster, parameters=config.booster.parameters | network)
    options = FitOptions(config.task_spec, config.thread_count, config.rounds, should_stop)
    model = run_boosting_rounds(booster_config, options, *datasets)
    # LightGBM would connect to the addresses in the model text on a later refit.
    prefixes = tuple(f"[{name}: " for name in network)
    lines = model.text.splitlines(keepends=True)
    return replace(model, text="".join(line for line in lines if not line.startswith(prefixes)))


def _write_message(pipe: Any, message: Any) -> None:
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def _start_reader(pipe: Any, on_message: Callable[[Any], None], on_end: Callable[[], None]) -> None:
    def read_messages() -> None:
        try:
            with pipe, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    on_message(pickle.load(pipe))
        finally:
            on_end()

    threading.Thread(target=read_messages, name="daskstack-rank", daemon=True).start()
