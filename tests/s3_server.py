"""A mock S3 server on the loopback interface."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest


@dataclass(frozen=True)
class Bucket:
    """An empty bucket, shared by all tests; each test writes under its own prefix."""

    url: str
    storage_options: dict[str, Any]


@pytest.fixture(scope="session")
def s3() -> Iterator[Bucket]:
    s3fs = pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "testing", "secret": "testing", "endpoint_url": endpoint}
    with pytest.MonkeyPatch.context() as patch:
        # A call without storage_options must also reach this server, with dummy credentials.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.delenv("AWS_PROFILE", raising=False)
        try:
            s3fs.S3FileSystem(**options).mkdir("bucket")
            yield Bucket("s3://bucket", options)
        finally:
            server.stop()
