"""Partition readers: picklable functions without arguments that each return one partition."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from daskstack.execution.executor import Executor, LostWorkError

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class GraphReader:
    """Reads from a Dask collection. Dependencies that `graph` lacks are persisted on the cluster.

    `submit_reads` passes `graph` to the scheduler. A fit that streams its partitions cannot wait
    for other tasks, because fits can occupy every thread, so it calls them as one fused task.
    """

    node: Any  # a Dask `GraphNode` or `TaskRef`
    graph: dict[Any, Any] = field(default_factory=dict)

    def to_graph(self, key: Any) -> dict[Any, Any]:
        from dask.task_spec import Task

        return self.graph | {key: Task(key, read_partition, self.node)}

    def __call__(self) -> Any:
        from dask.task_spec import Task

        graph = self.to_graph(uuid.uuid4().hex)
        task = Task.fuse(*(node.substitute({}, key=key) for key, node in graph.items()))
        return task({key: _fetch_persisted(key) for key in task.dependencies})


def map_readers(function: Callable[..., T], *readers: Any) -> Callable[[], T]:
    """Return a reader of ``function(*partitions)``."""
    if not isinstance(readers[0], GraphReader):
        return lambda: function(*(read() for read in readers))
    from dask.task_spec import Task

    graph = {key: node for reader in readers for key, node in reader.graph.items()}
    return GraphReader(Task(None, function, *(reader.node for reader in readers)), graph)


def submit_reads(executor: Executor, readers: Sequence[Any]) -> Sequence[Any]:
    """Return futures or `readers`, as inputs for tasks that pass them to `read_partition`."""
    # A thread pool would read every partition before it ran the first task that consumes one.
    if not (isinstance(readers[0], GraphReader) and hasattr(executor, "client")):
        return readers
    from dask.delayed import Delayed

    name = f"read-{uuid.uuid4().hex}"
    keys = [(name, index) for index in range(len(readers))]
    return executor.compute(list(map(Delayed, keys, map(GraphReader.to_graph, readers, keys))))


def gather_reads(
    executor: Executor, function: Callable[[Any], T], readers: Sequence[Any]
) -> list[T]:
    """Return ``function(partition)`` for each reader."""
    readers = [map_readers(function, reader) for reader in readers]
    if (futures := submit_reads(executor, readers)) is readers:
        futures = executor.map("read", read_partition, readers)
    return executor.gather(futures)


def read_partition(partition_or_reader: T | Callable[[], T]) -> T:
    return partition_or_reader() if callable(partition_or_reader) else partition_or_reader


def _fetch_persisted(key: Any) -> Any:
    from distributed import get_worker
    from distributed.utils import sync
    from distributed.utils_comm import gather_from_workers

    worker = get_worker()
    if key in worker.data:
        return worker.data[key]
    who_has = sync(worker.loop, worker.scheduler.who_has, keys=[key])
    values = sync(worker.loop, gather_from_workers, who_has, worker.rpc)[0]
    if key not in values:
        raise LostWorkError(f"The input partition {key} was lost with its worker.")
    return values[key]
