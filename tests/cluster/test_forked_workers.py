import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import json
from daskstack.cluster.fork_server import use_fork_server
from daskstack.cluster.local_cluster import configure_cluster

def get_state():
    import sys, numpy, threadpoolctl
    threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return "lightgbm" in sys.modules, sorted(threads), numpy.random.rand()

if __name__ == '__main__':
    with use_fork_server(), configure_cluster(None, 2, None).open_client() as client:
        print(json.dumps(list(client.run(get_state).values())))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are spawned elsewhere")
def test_forked_workers_start_loaded_with_one_thread_and_their_own_random_numbers(tmp_path):
    (tmp_path / "lightgbm.py").write_text("raise SystemExit('a file of the user was imported')")
    (script := tmp_path / "bin" / "script.py").parent.mkdir()
    script.write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, env=environment)
    first, second = json.loads(output)
    assert first[:2] == second[:2] == [True, [1]]
    assert first[2] != second[2]
