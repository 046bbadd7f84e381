import socket
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import pytest

from daskstack.cluster import local_cluster
from daskstack.errors import SettingError

GB = 10**9


@pytest.fixture
def configure_cluster(monkeypatch):
    def configure_machine(cpu_count, total_memory, workers=None, memory_limit=None):
        monkeypatch.setattr(local_cluster, "CPU_COUNT", cpu_count)
        monkeypatch.setattr(local_cluster, "get_memory_limit", lambda: total_memory)
        cluster = local_cluster.configure_cluster(None, workers, memory_limit)
        return cluster.workers, cluster.memory_limit

    return configure_machine


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((2, 24 * GB), (2, 12 * GB)),
        ((16, 8 * GB), (5, 1.6 * GB)),
        ((16, GB), (1, GB)),
        ((16, 8 * GB, 8), (8, GB)),
        ((16, 9 * GB, None, "4GB"), (2, 4 * GB)),
        ((2, 24 * GB, 2, "2GB"), (2, 2 * GB)),
    ],
)
def test_the_local_cluster_fits_the_machine(configure_cluster, arguments, expected):
    assert configure_cluster(*arguments) == expected


def test_a_memory_limit_that_the_machine_lacks_is_lowered(configure_cluster, caplog):
    assert configure_cluster(4, 8 * GB, 4, "8GB") == (4, 2 * GB)
    assert "Lowering --memory-limit 8GB" in caplog.text


def test_more_workers_than_can_start_are_refused(configure_cluster):
    with pytest.raises(SettingError, match=r"--workers 64.*125\.0 MB per worker"):
        configure_cluster(64, 8 * GB, 64)


@pytest.mark.parametrize(("text", "expected"), [(None, "8787"), ("0", "0"), (":0", "0")])
def test_the_dashboard_stays_on_loopback_without_a_host(text, expected):
    cluster = local_cluster.configure_cluster(None, 1, None, text)
    assert cluster.dashboard_address == f"127.0.0.1:{expected}"


def test_the_page_is_served_at_the_dashboard_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(SettingError, match=f"Cannot listen on --dashboard-address {address}"):
            local_cluster.configure_cluster(None, 1, None, address)
    cluster = replace(local_cluster.configure_cluster(None, 1, None, address), workers=0)
    opener = build_opener(ProxyHandler({}))
    with cluster.open_client(), opener.open(f"http://{address}/daskstack") as response:
        assert b"No jobs yet" in response.read()


@pytest.mark.parametrize("text", ["localhost", "127.0.0.1:70000", "http://127.0.0.1:8787", "-1"])
def test_a_malformed_dashboard_address_is_refused(text):
    with pytest.raises(SettingError, match="takes PORT or HOST:PORT"):
        local_cluster.configure_cluster(None, 1, None, text)


def test_dashboard_address_is_refused_with_a_scheduler():
    with pytest.raises(SettingError, match="applies to a local cluster"):
        local_cluster.configure_cluster("tcp://127.0.0.1:8786", None, None, "8790")
