from pathlib import Path

import psutil
import pytest

from daskstack import system

V2, V1 = "0::/job/step", "4:memory:/job/step\n3:cpu:/other"


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        (None, {}, None),
        (V2, {"memory.max": "max"}, None),
        (V2, {"memory.max": 300}, 300),
        (V2, {"job/memory.max": 200, "job/step/memory.max": "max"}, 200),
        (V1, {"memory/memory.limit_in_bytes": 2**63}, None),
        (V1, {"memory/job/step/memory.limit_in_bytes": 400, "other/memory.max": 100}, 400),
    ],
)
def test_the_memory_limit_is_the_lowest_that_applies(
    membership, limits, expected, tmp_path, monkeypatch
):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")

    def redirect_path(path):
        return tmp_path / path[1:] if path.startswith(("/sys/", "/proc/")) else Path(path)

    monkeypatch.setattr(system, "Path", redirect_path)
    assert system.get_memory_limit() == (expected or psutil.virtual_memory().total)
