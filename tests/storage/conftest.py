import os

import pytest

from latentpipes.storage import local
from latentpipes.storage.remote import client
from tests.servers import http_server, s3_server

# Else these clients ask their default hosts, or a cloud's metadata server, about the machine.
os.environ.update(GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.001,) * len(client.PAUSES))
    monkeypatch.setattr(local, "PAUSES", (0,) * len(local.PAUSES))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def web(data):
    with http_server(data) as server:
        yield server


@pytest.fixture(scope="package")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture(params=["http", "s3"])
def publish(request, data):
    """Call it once `data` is written, for (server, url, storage_options)."""
    server = request.getfixturevalue("web" if request.param == "http" else "s3")
    return lambda: (server, server.url, None) if request.param == "http" else (server, *server.upload(data))
