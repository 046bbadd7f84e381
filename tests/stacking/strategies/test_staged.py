"""The strategy "staged" on real workers: determinism, recovery, and the cost of its graph."""

import logging
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import cloudpickle
import dask.dataframe as dd
import distributed
import numpy as np
import pytest
import trustme
from dask.utils import key_split
from sklearn.metrics import r2_score

from daskstack import StackingRegressor, clock
from daskstack.execution import ingest
from daskstack.learners.staged import boosting
from tests.conftest import start_local_cluster
from tests.fault_injection import write_files
from tests.killable_cluster import fork_workers, start_killable_cluster
from tests.network_namespaces import ADDRESSES, Hosts
from tests.staged_table import make_staged_stack, make_store_table


@pytest.fixture(scope="module")
def table():
    return make_store_table()


@pytest.fixture(scope="module")
def expected(table):
    """The predictions of a fit on one thread, with no cluster."""
    return make_staged_stack(n_jobs=1).fit(table, "y").predict(table)


def assert_same_predictions(stack, table, expected):
    # The combiner's sums depend on the partitioning in their last digits.
    np.testing.assert_allclose(stack.predict(table), expected, atol=1e-9)


@pytest.mark.parametrize("prefix", ["fit_network_round", "fit_lightgbm_stage"])
def test_killed_worker_costs_one_stage_and_changes_nothing(table, expected, prefix, tmp_path):
    table.to_parquet(tmp_path / "rows.parquet")
    with start_killable_cluster() as killable, distributed.Client(killable.address):
        task_count, stage_size = {"fit_network_round": (256, 32), "fit_lightgbm_stage": (24, 8)}[
            prefix
        ]
        killed = []
        action = lambda address: killed.append(killable.kill_worker(address))  # noqa: E731
        killable.trigger.set_trigger(prefix, task_count // 2 + stage_size // 2 + 1, action)
        stack = make_staged_stack().fit(str(tmp_path / "rows.parquet"), "y")
        assert killed == [True]
        assert killable.trigger.task_count <= task_count + 2 * stage_size
    assert_same_predictions(stack, table, expected)


def create_tls_settings(directory):
    authority, prefix = trustme.CA(), "DASK_DISTRIBUTED__COMM__"
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("dask.example").private_key_and_cert_chain_pem.write_to_path(
        directory / "host.pem"
    )
    roles = "SCHEDULER", "WORKER", "CLIENT"
    return {f"{prefix}TLS__{role}__CERT": str(directory / "host.pem") for role in roles} | {
        f"{prefix}TLS__CA_FILE": str(directory / "ca.pem"),
        f"{prefix}DEFAULT_SCHEME": "tls",
        f"{prefix}REQUIRE_ENCRYPTION": "True",
    }


def test_default_stack_trains_on_separate_hosts_under_tls(table, tmp_path):
    table.to_parquet(path := str(tmp_path / "rows.parquet"))

    def fit_default_stack(client):
        with (
            patch("daskstack.learners.builtin.MIN_STAGED_ROWS", 1),
            distributed.get_task_stream(client) as stream,
        ):
            stack = StackingRegressor(cv=0.2).fit(path, "y")
        tasks = [task for task in stream.data if key_split(task["key"]) == "fit_network_round"]
        return stack.predict(table), {task["worker"].rpartition(":")[0] for task in tasks}

    with Hosts(tmp_path, create_tls_settings(tmp_path)) as hosts:
        predictions, workers = hosts.start().run_on_client(fit_default_stack)
    assert workers == {f"tls://{ADDRESSES['one']}", f"tls://{ADDRESSES['two']}"}
    assert r2_score(table["y"], predictions) > 0.8


def record_read(frame, directory):
    with Path(directory, str(frame["y"].iloc[0])).open("a") as file:
        file.write("read\n")
    return frame


class GraphRecorder(distributed.SchedulerPlugin):
    """Counts the tasks that run, by name, and the serialized size of their definitions."""

    def __init__(self):
        self.task_counts, self.byte_count, self._keys = Counter(), 0, set()

    @property
    def training_task_count(self):
        return sum(count for name, count in self.task_counts.items() if "fit_" in name)

    async def start(self, scheduler):
        self._scheduler = scheduler

    def transition(self, key, start, finish, *arguments, **options):
        if finish == "processing" and key not in self._keys:
            self._keys.add(key)
            self.task_counts[key_split(key)] += 1
            self.byte_count += len(cloudpickle.dumps(self._scheduler.tasks[key].run_spec))


def record_fit(table, directory, partition_count, worker_count):
    """Return the predictions, the most reads of any partition, and the `GraphRecorder`."""
    directory, recorder = directory / f"{partition_count}-{worker_count}", GraphRecorder()
    frame = dd.read_parquet(write_files(table, directory / "rows", partition_count))
    (reads := directory / "reads").mkdir()
    frame = frame.map_partitions(record_read, str(reads), meta=table[:0])
    options = {"n_workers": worker_count, "scheduler_kwargs": {"plugins": [recorder]}}
    with fork_workers(), start_local_cluster(**options) as cluster, distributed.Client(cluster):
        stack = make_staged_stack().fit(frame, "y")
    read_counts = [len(path.read_text().split()) for path in reads.iterdir()]
    assert len(read_counts) == partition_count
    return stack.predict(table), max(read_counts), recorder


def test_reads_tasks_and_graph_bytes_as_partitions_and_workers_grow(table, tmp_path, monkeypatch):
    monkeypatch.setattr(ingest, "get_resident_budget", lambda workers: 0)
    numeric = table[["price", "sparse", "y"]]
    sizes = (4, 2), (32, 2), (32, 5)
    predictions, read_counts, recorders = zip(
        *(record_fit(numeric, tmp_path, *size) for size in sizes), strict=True
    )
    assert max(read_counts) <= 3
    # The combiner's sums depend on the partitioning in their last digits.
    np.testing.assert_allclose(predictions[1:], [predictions[0]] * 2, atol=1e-9)
    base, *others = recorders
    assert base.task_counts["fit_network_round"] > 0
    for other in others:
        assert other.training_task_count == base.training_task_count
        # Small partitions are merged, but less for more workers.
        assert other.task_counts.total() - base.task_counts.total() < 20 * (32 - 4)
        assert 0 < other.byte_count - base.byte_count < 60_000 * (32 - 4)


def test_table_that_fits_only_across_workers_is_read_once(client, table, tmp_path, monkeypatch):
    frame = dd.from_pandas(table, npartitions=4)
    size = make_staged_stack().plan(frame, "y").dataset_size
    budget = 0.7 * (size.byte_count + size.converted_bytes)
    monkeypatch.setattr(ingest, "get_resident_budget", lambda workers: budget)
    frame = frame.map_partitions(record_read, str(tmp_path), meta=frame._meta)
    make_staged_stack(names=["lightgbm"]).fit(frame, "y")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["read\n"] * 4
    # A model whose task iterates over every block needs that memory itself.
    assert "read again" in repr(StackingRegressor(["linear"]).plan(frame, "y"))


def test_checkpoint_keeps_the_finished_stages(table, expected, tmp_path, monkeypatch, caplog):
    train_stage, trained_stages = boosting._Trainer._train_stage, []

    def train_until_interrupted(trainer, step_size):
        if len(trained_stages) == 2:
            trained_stages.append("interrupted")
            raise KeyboardInterrupt
        trained_stages.append(len(trainer.history))
        return train_stage(trainer, step_size)

    monkeypatch.setattr(boosting._Trainer, "_train_stage", train_until_interrupted)
    stack = make_staged_stack(checkpoint=tmp_path / "checkpoint")
    with pytest.raises(KeyboardInterrupt):
        stack.fit(table, "y")
    with caplog.at_level(logging.INFO, "daskstack"):
        stack.fit(table, "y")
    assert trained_stages == [0, 1, "interrupted", 2]
    assert "Reusing fit_network, stage model" in caplog.text
    assert_same_predictions(stack, table, expected)


def test_time_limit_truncates_a_stage_loop(table, monkeypatch):
    train_stage, real_now, offset = boosting._Trainer._train_stage, clock.now, [0.0]

    def train_slowly(trainer, step_size):
        offset[0] += 400
        return train_stage(trainer, step_size)

    monkeypatch.setattr(clock, "now", lambda: real_now() + offset[0])
    monkeypatch.setattr(boosting._Trainer, "_train_stage", train_slowly)
    stack = make_staged_stack(names=["lightgbm"], time_limit=1_000).fit(table, "y")
    assert offset[0] == 800
    assert stack.leaderboard_["status"]["lightgbm"] == "truncated"
    assert stack.score(table, table["y"]) > 0.5
