"""The sizes of the workers and of the dataset, and the plan of a fit."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from daskstack.formatting import escape_text, format_bytes, format_count, format_duration

# A worker process with its libraries and the scoring kernel loaded.
IDLE_WORKER_BYTES = 420_000_000
# Dask pauses a worker at this fraction of its memory limit.
_USABLE_FRACTION = 0.8
# A dataset is resident only if a full copy takes at most this fraction of every worker's memory.
_RESIDENT_FRACTION = 0.25
# A model gets a larger block in slices, so that it never holds one while the next is read.
LARGE_BLOCK_BYTES = 96 << 20


@dataclass(frozen=True)
class WorkerSpec:
    address: str
    thread_count: int
    memory_limit: int

    @property
    def usable_memory(self) -> int:
        return int(self.memory_limit * _USABLE_FRACTION)

    @property
    def available_memory(self) -> int:
        return self.usable_memory - IDLE_WORKER_BYTES

    @property
    def can_spill(self) -> bool:
        return not self.address.startswith("inproc:")

    @property
    def is_loopback(self) -> bool:
        return any(host in self.address for host in ("//127.", "//localhost", "[::1]", "inproc:"))

    @property
    def is_encrypted(self) -> bool:
        return self.address.startswith(("tls://", "wss://"))


def get_resident_budget(workers: Sequence[WorkerSpec]) -> float:
    """Return the size in bytes up to which a dataset stays in memory between passes."""
    return min(worker.available_memory for worker in workers) * _RESIDENT_FRACTION


@dataclass(frozen=True)
class DatasetSize:
    block_count: int
    byte_count: int
    max_block_bytes: int
    is_resident: bool
    # The float copies of other dtypes' columns, which a block caches on first use.
    converted_bytes: int = 0
    # Too large to be resident, but held in memory once, spread over the workers.
    is_spread: bool = False

    @property
    def resident_memory(self) -> int:
        """The bytes that a worker keeps of the dataset, including its transfer buffers."""
        return int(1.25 * self.byte_count + self.converted_bytes) if self.is_resident else 0

    @property
    def read_memory(self) -> int:
        """The bytes that a task needs to iterate over the blocks."""
        block = self.max_block_bytes
        if self.is_resident:
            return 3 * block
        # The file's bytes, the Arrow table and the DataFrame, plus the previous block.
        expansion = 1.4 + 2 * self.converted_bytes / max(1, self.byte_count)
        return int(3.5 * block + min(block, LARGE_BLOCK_BYTES) * expansion)


@dataclass(frozen=True)
class ModelPlan:
    strategy: str  # a key of `STRATEGIES`
    reason: str
    memory: int  # of one task, beside the worker's resident data
    seconds: float  # of the refit, on one thread
    shard_count: int  # of the training rows; LightGBM's ranks, if data-parallel
    model_count: int  # the shards that are trained and averaged
    model_memory: int  # of all those models, once fitted


@dataclass(frozen=True)
class Plan:
    """What ``fit`` will do. Print it, or read ``models`` and ``folds`` as DataFrames.

    Attributes
    ----------
    rows, features : int
    peak_memory : int
        An upper bound on the bytes that any one worker process uses.
    tasks : int
        The approximate task count, if every fold runs and every model is refitted.
    seconds : float
        A rough duration, under the same assumption.
    """

    rows: int
    features: int
    dataset_size: DatasetSize
    fold_rule: str
    fold_rows: list[tuple[int, int]]  # training and validation
    by_model: dict[str, ModelPlan]
    workers: tuple[WorkerSpec, ...]
    resident_memory: int  # bytes that each worker holds during the whole fit
    peak_memory: int
    tasks: int
    seconds: float

    @property
    def models(self) -> pd.DataFrame:
        rows = {n: (m.strategy, m.reason, m.memory, m.seconds) for n, m in self.by_model.items()}
        columns = ["strategy", "reason", "task_memory", "seconds_per_fit"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("model")

    @property
    def folds(self) -> pd.DataFrame:
        columns = ["training_rows", "held_out_rows"]
        return pd.DataFrame(self.fold_rows, columns=columns).rename_axis("fold")

    def format_summary(self) -> list[str]:
        validation_rows = [rows for _, rows in self.fold_rows]
        extremes = sorted({min(validation_rows), max(validation_rows)})
        sizes, dataset = " to ".join(f"{rows:,}" for rows in extremes), self.dataset_size
        is_cached = dataset.is_resident or dataset.is_spread
        residency = "kept in memory" if is_cached else "read again for each pass"
        threads = sum(worker.thread_count for worker in self.workers)
        return [
            f"{format_count(self.rows, 'row')} and {format_count(self.features, 'feature')}: "
            f"{format_bytes(dataset.byte_count)} in "
            f"{format_count(dataset.block_count, 'block')}, {residency}.",
            f"{self.fold_rule}, each holding out {sizes} rows.",
            f"Peak memory per worker: {format_bytes(self.peak_memory)} of "
            f"{format_bytes(max(worker.memory_limit for worker in self.workers))}.",
            f"About {self.tasks:,} tasks and {format_duration(self.seconds)} on "
            f"{format_count(threads, 'thread')}, if every fold runs.",
        ]

    def __repr__(self) -> str:
        models = [f"  {n}: {m.strategy}, as {m.reason}." for n, m in self.by_model.items()]
        return "\n".join(map(escape_text, [*self.format_summary(), *models]))

    def _repr_html_(self) -> str:
        models = self.models.assign(task_memory=self.models["task_memory"].map(format_bytes))
        lines = "<br>".join(map(html.escape, self.format_summary()))
        return f"<p>{lines}</p>{models.round(1).to_html(border=0)}"
