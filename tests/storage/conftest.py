import pytest

from latentpipes.storage.remote import client
from tests.servers import http_server, s3_server


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.001,) * len(client.PAUSES))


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
