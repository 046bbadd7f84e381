"""Estimate a job's wall time with one core per thread, on a machine that has fewer cores.

    with WallTimeEstimator() as estimator:
        stack.fit(path, "y")
    print(estimator.estimated_seconds, estimator.cpu_seconds)

It samples the CPU time of every thread of this process and its descendants. The operating system
shares the cores evenly among runnable threads, so with a core for each, an interval would have
lasted as long as the CPU time of its busiest thread. An interval in which the cores were not
saturated counts at its real length. Network latency between real hosts is not modelled.
Run nothing else on the machine meanwhile.
"""

import os
import threading
import time
from pathlib import Path

import psutil

SATURATION_FRACTION = 0.85


def read_thread_cpu_seconds():
    root = psutil.Process()
    cpu_seconds = {}
    for process in (root, *root.children(recursive=True)):
        try:
            for path in Path(f"/proc/{process.pid}/task").iterdir():
                cpu_seconds[path.name] = int((path / "schedstat").read_text().split()[0]) / 1e9
        except OSError:  # The process or thread exited during the scan.
            continue
    return cpu_seconds


class WallTimeEstimator:
    def __init__(self, interval_seconds=1.0):
        self.interval_seconds = interval_seconds
        self.estimated_seconds = self.cpu_seconds = self.wall_seconds = 0.0
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop_event.set()
        self._thread.join()

    def _sample_until_stopped(self):
        core_count = len(os.sched_getaffinity(0))
        previous, previous_time = read_thread_cpu_seconds(), time.perf_counter()
        is_stopped = False
        while not is_stopped:
            is_stopped = self._stop_event.wait(self.interval_seconds)
            current, current_time = read_thread_cpu_seconds(), time.perf_counter()
            deltas = [
                seconds - previous.get(thread_id, 0.0) for thread_id, seconds in current.items()
            ]
            elapsed = current_time - previous_time
            is_saturated = sum(deltas) > SATURATION_FRACTION * core_count * elapsed
            self.estimated_seconds += max(deltas) if is_saturated else elapsed
            self.cpu_seconds += sum(deltas)
            self.wall_seconds += elapsed
            previous, previous_time = previous | current, current_time
