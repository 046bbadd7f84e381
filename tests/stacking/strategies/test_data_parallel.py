"""Data-parallel LightGBM listens on every interface, so all its tests run inside namespaces."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.metrics import mean_pinball_loss

from daskstack import StackingClassifier, StackingRegressor
from daskstack.errors import ClusterError
from tests.fault_injection import wait_until
from tests.network_namespaces import SCHEDULER, Hosts
from tests.peak_memory import get_worker_pids, measure_fit_memory
from tests.samples import make_mixed_table, make_numeric_table, partition_at
from tests.tall_table import write_tall_files


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as namespaces:
        yield namespaces.start()


def make_sorted_frame(table):
    """Return a Dask frame sorted by the target, with some empty partitions."""
    quarter = len(table) // 4
    return partition_at(table.sort_values("y"), [0, quarter, quarter, 2 * quarter, 3 * quarter])


def make_stack(models, strategy="data-parallel", stack_class=StackingRegressor, **options):
    return stack_class(
        list(models.items()), cv=0.2, strategies=dict.fromkeys(models, strategy), **options
    )


def make_models(rounds=30):
    return {"m": LGBMRegressor(n_estimators=rounds, subsample=0.8, subsample_freq=1)}


def list_rank_processes(client):
    return [child for pid in get_worker_pids(client) for child in psutil.Process(pid).children()]


def has_socket(pid):
    return any(
        os.readlink(path).startswith("socket:") for path in Path(f"/proc/{pid}/fd").iterdir()
    )


def wait_for_training(client):
    """Return the rank processes once LightGBM has opened their sockets."""
    pids = get_worker_pids(client)

    def list_connected_ranks():
        children = [child for pid in pids for child in psutil.Process(pid).children()]
        with suppress(OSError):
            return [rank for rank in children if has_socket(rank.pid)]
        return []

    ready = []
    wait_until(lambda: ready.append(list_connected_ranks()) or len(ready[-1]) == 2)
    return ready[-1]


def list_open_ports(client):
    def list_local_ports():
        import psutil

        return [c.laddr.port for c in psutil.net_connections("tcp") if c.status == "LISTEN"]

    return {address: sorted(ports) for address, ports in client.run(list_local_ports).items()}


def test_data_parallel_matches_single_worker_accuracy(hosts, tmp_path):
    def run_scenario(client):
        table, new = make_mixed_table(60_000), make_mixed_table(20_000, seed=1)
        stopping = LGBMRegressor(n_estimators=5_000, learning_rate=0.3, early_stopping_round=5)
        models, ports = make_models(60) | {"stops": stopping}, list_open_ports(client)
        options = {"final_estimator": "average"}
        parallel = make_stack(models, **options).fit(make_sorted_frame(table), "y")
        whole = make_stack(models, "binned", **options).fit(make_sorted_frame(table), "y")
        wait_until(lambda: not list_rank_processes(client))
        assert list_open_ports(client) == ports
        assert set(parallel.leaderboard_.strategy[list(models)]) == {"data-parallel"}
        for name in models:
            actual, expected = (
                np.std(stack.named_estimators_[name].predict(new) - new.y)
                for stack in (parallel, whole)
            )
            assert actual == pytest.approx(expected, rel=0.01)
        assert parallel._stack.members["stops"].rounds < 200
        assert "10.9.0." not in parallel._stack.members["m"].text
        np.testing.assert_allclose(
            parallel.predict(partition_at(new, [9_000])).compute(), parallel.predict(new)
        )

    hosts.run_on_client(run_scenario)


def test_concurrent_clients_do_not_deadlock(hosts):
    def run_scenario(client):
        table = make_mixed_table(6_000)
        classes = table.assign(y=pd.qcut(table.y, 3, labels=False), w=1 + table.flag)
        with distributed.Client(SCHEDULER, set_as_default=False) as other:
            regressor = make_stack(make_models(), client=client)
            model = {"m": LGBMClassifier(n_estimators=30)}
            classifier = make_stack(model, stack_class=StackingClassifier, client=other)
            with ThreadPoolExecutor(2) as pool:
                first = pool.submit(regressor.fit, make_sorted_frame(table), "y")
                second = pool.submit(
                    classifier.fit, make_sorted_frame(classes), "y", sample_weight="w"
                )
                assert first.result().score(table, "y") > 0.9
                assert second.result().score(classes, "y") > 0.85

    hosts.run_on_client(run_scenario)


def test_interrupt_terminates_all_ranks(hosts):
    def run_scenario(client):
        def send_interrupt():
            try:
                running.extend(wait_for_training(client))
            finally:
                os.kill(os.getpid(), signal.SIGINT)

        running = []
        threading.Thread(target=send_interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            make_stack(make_models(10**6)).fit(make_sorted_frame(make_mixed_table(6_000)), "y")
        assert len(running) == 2
        wait_until(lambda: not list_rank_processes(client))

    hosts.run_on_client(run_scenario)


def test_peak_memory_is_within_plan(hosts, tmp_path):
    def run_scenario(client):
        directory = write_tall_files(tmp_path, 500_000, 30, 10)
        plan, peak = measure_fit_memory(client, make_stack(make_models(3)), directory, "y")
        assert plan.peak_memory / 2 <= peak <= plan.peak_memory

    hosts.run_on_client(run_scenario)


def test_firewall_error_names_port_and_setting(hosts):
    def run_scenario(client):
        with (
            patch("daskstack.stacking.strategies.data_parallel.driver._MAX_ATTEMPTS", 2),
            pytest.raises(ClusterError, match=r"cannot reach 10\.9\.0\.\d:124\d\d.*-ports"),
        ):
            make_stack(make_models()).fit(make_sorted_frame(make_mixed_table(2_000)), "y")

    rule = "ipproto tcp dport 12400-12499 prohibit"
    for host in ("one", "two"):
        hosts.run_ip_command(host, f"rule add {rule}")
    try:
        hosts.run_on_client(run_scenario)
    finally:
        for host in ("one", "two"):
            hosts.run_ip_command(host, f"rule delete {rule}")


def test_builtin_model_is_invariant_to_weight_scale(hosts):
    def run_scenario(client):
        table = make_mixed_table(4_000)
        stack = StackingRegressor(["lightgbm"], cv=0.2, strategies={"lightgbm": "data-parallel"})
        one, tiny = (
            stack.fit(partition_at(table.assign(w=scale), [2_000]), "y", sample_weight="w").predict(
                table
            )
            for scale in (1.0, 2.0**-12)
        )
        np.testing.assert_allclose(tiny, one, atol=1e-6)

    hosts.run_on_client(run_scenario)


def test_worker_death_does_not_change_model(hosts):
    def run_scenario(client):
        table = make_mixed_table(6_000)
        baseline = make_stack(make_models(100)).fit(make_sorted_frame(table), "y")
        with ThreadPoolExecutor(1) as pool:
            fitting = pool.submit(
                make_stack(make_models(100), client=client).fit, make_sorted_frame(table), "y"
            )
            ranks = wait_for_training(client)
            ranks[0].parent().kill()
            np.testing.assert_array_equal(fitting.result().predict(table), baseline.predict(table))
        wait_until(lambda: not any(r.is_running() and r.status() != "zombie" for r in ranks))

    hosts.run_on_client(run_scenario)


@pytest.mark.parametrize("model", ["lightgbm", LGBMRegressor(objective="quantile", alpha=0.95)])
def test_quantile_loss_on_sorted_files_matches_single_worker(hosts, model):
    def run_scenario(client):
        table, test_table = make_numeric_table(30_000), make_numeric_table(30_000, seed=1)
        frame, losses = partition_at(table.sort_values("y"), [7_500, 15_000, 22_500]), {}
        for strategy in ("binned", "data-parallel"):
            options = {"final_estimator": "average", "loss": "quantile", "quantile": 0.95}
            stack = make_stack({"m": model}, strategy, **options).fit(frame, "y")
            assert stack.leaderboard_.strategy["m"] == strategy
            losses[strategy] = mean_pinball_loss(
                test_table.y, stack.predict(test_table), alpha=0.95
            )
        assert losses["data-parallel"] < 1.01 * losses["binned"], losses

    hosts.run_on_client(run_scenario)


def test_poisson_loss_trains_when_a_file_has_only_zeros(hosts):
    def run_scenario(client):
        table = make_numeric_table(2_000).eval("y = (a > 0) * 5.0").sort_values("y")
        model = LGBMRegressor(objective="poisson", n_estimators=60)
        assert (
            make_stack({"m": model}).fit(partition_at(table, [900]), "y").score(table, "y") > 0.95
        )

    hosts.run_on_client(run_scenario)


def test_builtin_model_is_invariant_to_target_offset(hosts):
    def run_scenario(client):
        table = make_numeric_table(2_000).eval("y = y + 1.7e9")
        assert (
            make_stack({"m": "lightgbm"}).fit(partition_at(table, [900]), "y").score(table, "y")
            > 0.9
        )

    hosts.run_on_client(run_scenario)
