import gc
import os
from pathlib import Path

from tests.environment import IDLE_SETTINGS

os.environ.update(IDLE_SETTINGS)  # before NumPy and Dask read them

# Imported for every test: it replaces Dask's tokenizer, which the product must not depend on.
import dask_ml  # noqa: F401
import distributed
import pytest

from tests.killable_cluster import fork_workers
from tests.s3_server import s3  # noqa: F401

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# Few tests that take long. They start first, so that no process runs one alone at the end.
SLOW_FILES = [
    "test_dead_workers.py",
    "test_data_parallel.py",
    "test_command_processes.py",
    "test_deploy_commands.py",
    "test_notebooks.py",
    "test_worker_memory.py",
    "test_real_tables.py",
    "test_sklearn_test_suite.py",
    "test_interruptions.py",
    "test_stalled_clusters.py",
    "test_jit.py",
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # pytest-xdist would sort files by their test count


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)
    gc.freeze()  # later collections skip the imported modules


def start_local_cluster(**options):
    """Real worker processes on loopback: by default two, with one thread each."""
    defaults = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    return distributed.LocalCluster(**defaults | options)


@pytest.fixture(scope="session")
def cluster():
    """Shared by all tests, so none may kill or reconfigure its workers."""
    with fork_workers():
        cluster = start_local_cluster(preload=["dask_ml"], scheduler_kwargs={"dashboard": False})
    with cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        yield client


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"The public tables are not in {SHARED_DATA}.")
    return SHARED_DATA


@pytest.fixture
def cli(capsys, monkeypatch, cluster):
    """Runs a command in this process, on the shared cluster. Returns (status, stdout, stderr)."""
    from daskstack.cli import main

    def run_command(*arguments):
        argv = [str(argument) for argument in arguments]
        if argv[0] != "report":
            argv += ["--scheduler", cluster.scheduler_address]
        monkeypatch.setattr("sys.argv", ["daskstack", *argv])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command
