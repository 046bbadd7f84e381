"""Peak resident memory of worker processes, read from Linux's /proc."""

import os
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def read_peak_rss(pid):
    """Return the process's peak resident set size in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def _read_rss_with_children(pid):
    process = psutil.Process(pid)
    child_lists = Path(f"/proc/{pid}/task").glob("*/children")
    child_pids = [int(child) for path in child_lists for child in path.read_text().split()]
    # Between fork and exec, a child reports its parent's memory, which would be counted twice.
    executed = [
        child for child in child_pids if psutil.Process(child).cmdline() != process.cmdline()
    ]
    return process.memory_info().rss + sum(map(read_peak_rss, executed))


@contextmanager
def track_peak_memory(pids, include_children=True):
    """Yield a dict that maps each pid to its peak memory in bytes once the block has exited."""
    peaks, finished = dict.fromkeys(pids, 0), threading.Event()

    def poll_memory():
        while include_children and not finished.wait(0.1):
            for pid in pids:
                with suppress(OSError, IndexError, psutil.Error):
                    peaks[pid] = max(peaks[pid], _read_rss_with_children(pid))

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets VmHWM
    poller = threading.Thread(target=poll_memory)
    poller.start()
    try:
        yield peaks
    finally:
        finished.set()
        poller.join()
    for pid in pids:
        with suppress(FileNotFoundError):  # the process has exited
            peaks[pid] = max(peaks[pid], read_peak_rss(pid))


def get_worker_pids(client):
    return sorted(client.run(os.getpid).values())


def get_unmanaged_memory(client):
    """Return each worker's resident bytes, less the results that Dask holds in memory."""

    def measure_worker(dask_worker):
        in_memory = getattr(dask_worker.data, "fast", None)
        return psutil.Process().memory_info().rss - getattr(in_memory, "total_weight", 0)

    return client.run(measure_worker)


def measure_fit_memory(client, stack, data, target):
    """Fit on local workers. Return the plan and the highest peak memory of any worker."""
    pids = get_worker_pids(client)
    with track_peak_memory(pids) as peaks:
        plan = stack.plan(data, target)
        stack.fit(data, target)
    assert get_worker_pids(client) == pids, "a worker was restarted"
    return plan, max(peaks.values())
