"""The resources of the machine or container that runs this process."""

from contextlib import suppress
from pathlib import Path

import psutil


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the lowest cgroup limit that applies to us."""
    cgroups = {Path("/")}
    with suppress(OSError):
        # systemd and SLURM set the limit on the process's cgroup or on one of its ancestors.
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                cgroups |= {Path(path), *Path(path).parents}
    limit = psutil.virtual_memory().total
    for cgroup in cgroups:
        for path in f"{cgroup}/memory.max", f"/memory{cgroup}/memory.limit_in_bytes":  # v2, v1
            with suppress(OSError, ValueError):  # an unlimited cgroup holds "max"
                limit = min(limit, int(Path(f"/sys/fs/cgroup{path}").read_text()))
    return limit
