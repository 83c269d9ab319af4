"""gs://, hf:// and az:// through their real client packages."""

import datetime
import os
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from latentpipes.errors import PipeWarning, RecipeError, SampleError, StorageError
from latentpipes.storage import Storage
from latentpipes.storage.remote import client
from latentpipes.storage.remote.driver_hub import HubPath
from tests.servers import http_server

from . import clouds
from .tools import read_rows, rows_of, write

OFFSETS = range(100_000, 2_000_000, 100_000)


@pytest.fixture
def gcs(web):
    pytest.importorskip("gcsfs")
    cloud = clouds.Gcs(web)
    cloud.folder = web.folder
    return cloud


@pytest.fixture
def azure(web):
    pytest.importorskip("adlfs")
    cloud = clouds.Azure(web)
    cloud.folder = web.folder
    return cloud


@pytest.fixture
def hub(web, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "ENDPOINT", web.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with http_server(web.folder) as cdn:
        cloud = clouds.Hub(web, cdn)
        cloud.folder = web.folder / cloud.revisions["main"]
        yield cloud


@pytest.fixture(params=["gcs", "hub", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


def shard(folder):
    """Writes one of 400 rows, and returns its latents."""
    latents = torch.randn(400, 4, 32, 32, generator=torch.Generator().manual_seed(0))
    (folder / "set").mkdir(parents=True)
    save_file({"latents": latents, "labels": torch.arange(400)}, folder / "set/latents_rank00_shard000.safetensors")
    return latents


def test_listings_and_reads(cloud):
    sizes = {"d/a b.pt": 10, "d/é+1": 70_000, "d/empty": 0, "d/large": 2_000_000, "d/e/f": 5, "d/g/h/i": 1}
    expected = {name: write(cloud.folder, name, size) for name, size in sizes.items()}
    unlisted, listed = Storage(cloud.options), Storage(cloud.options)
    walk = listed.walk(f"{cloud.url}/d", lambda prefix, name: True)
    assert {f"d/{prefix}{name}" for prefix, _, entries in walk for name in entries.files} == set(sizes)
    for storage in (unlisted, listed):
        assert {name: storage.open(f"{cloud.url}/{name}").read() for name in sizes} == expected
        assert [storage.is_file(f"{cloud.url}/d/{name}") for name in ("large", "absent", "e")] == [True, False, False]
        assert [storage.is_folder(f"{cloud.url}/d/{name}") for name in ("e", "absent", "large")] == [True, False, False]
        with pytest.raises(SampleError, match="no such file"):
            storage.open(f"{cloud.url}/d/absent")
    assert unlisted.open(f"{cloud.url}/d/large").stamp == listed.open(f"{cloud.url}/d/large").stamp


def test_forked_workers_read_what_was_written(cloud):
    latents = shard(cloud.folder)
    options = {"storage_options": cloud.options, "batch_size": 4, "num_workers": 2}
    loader = lp.load_recipe("latent_shards", data_dir=f"{cloud.url}/set", **options)
    for _, (values, labels, *_) in zip(range(3), loader, strict=False):
        assert torch.equal(values, latents[labels])


@pytest.mark.parametrize("cloud", ["gcs", "azure"], indirect=True)
def test_an_object_replaced_by_one_of_its_size_is_noticed(cloud):
    write(cloud.folder, "d/a", 2_000_000)
    storage = Storage(cloud.options)
    storage.list_folder(f"{cloud.url}/d")
    os.utime(cloud.folder / "d/a", (5, 5))
    with pytest.raises(SampleError, match="changed"):
        storage.open(f"{cloud.url}/d/a").read(100_000, 9)


def test_azure_replicas_are_compared_by_size(azure):
    expected = write(azure.folder, "d/a", 2_000_000)

    def another_replica(request):
        os.utime(azure.folder / "d/a", (0, len(azure.server.requests)))
        return azure.answer(request)

    azure.server.answer = another_replica
    assert Storage(azure.options | {"compare": "size"}).open(f"{azure.url}/d/a").read() == expected


def test_a_gcs_range_is_one_request_and_opens_no_grpc_channel(gcs, monkeypatch):
    monkeypatch.setattr("gcsfs.GCSFileSystem", None)  # the default class, which would
    expected, storage = write(gcs.folder, "a", 2_000_000), Storage(gcs.options | {"requester_pays": "my-project"})
    storage.list_folder(gcs.url)
    assert read_rows(storage, storage.open(f"{gcs.url}/a"), OFFSETS, 9) == rows_of(expected, OFFSETS, 9)
    assert len(gcs.server.requests) == 1 + len(OFFSETS)
    assert all("userProject=my-project" in request.query for request in gcs.server.requests)
    gcs.server.fail(429, 503, "reset", "short")
    assert storage.open(f"{gcs.url}/a").read(150_000, 900_000) == expected[150_000:1_050_000]


def test_a_gcs_token_is_renewed_when_it_is_due(gcs):
    from google.oauth2.credentials import Credentials

    login = {"refresh_token": "dummy", "client_id": "dummy", "client_secret": "dummy"}
    token = Credentials(None, token_uri=f"{gcs.server.url}/token", **login)
    write(gcs.folder, "a", 2_000_000)
    file = Storage(gcs.options | {"token": token}).open(f"{gcs.url}/a")
    file.read(100_000, 9)
    token.expiry = datetime.datetime(2000, 1, 1)
    file.read(200_000, 9)
    sent = [request.headers["authorization"] for request in gcs.server.requests if request.range]
    assert sent == ["Bearer dummy-1", "Bearer dummy-1", "Bearer dummy-2"]

    token.expiry = datetime.datetime(2000, 1, 1)
    gcs.server.fail(400, 400, path="/token")  # which google-auth does not retry by itself
    file.read(300_000, 9)
    assert gcs.server.requests[-1].headers["authorization"] == "Bearer dummy-3"
    token.expiry = datetime.datetime(2000, 1, 1)
    gcs.server.fail(*[400] * 8, path="/token")
    with pytest.raises(StorageError, match=r"denied.*token could not be renewed"):
        file.read(400_000, 9)


@pytest.mark.parametrize("fault", ["reset", "short"])
def test_azure_is_retried_when_its_own_client_gives_up(azure, fault):
    expected, storage = write(azure.folder, "a", 2_000_000), Storage(azure.options)
    file = storage.open(f"{azure.url}/a")
    with mock.patch("azure.storage.blob._shared.policies.StorageRetryPolicy.increment", return_value=False):
        azure.server.fail(*[fault] * 3, path="/a")
        assert file.read(150_000, 900_000) == expected[150_000:1_050_000]


def test_a_hub_batch_costs_its_bytes_and_no_call_to_the_hub(hub):
    shard(hub.folder)
    batches = iter(
        lp.load_recipe("latent_shards", data_dir=f"{hub.url}/set", storage_options=hub.options, batch_size=32)
    )
    next(batches)
    assert (hub.count("/revision/"), hub.count("/tree/"), hub.count("/resolve/")) == (1, 1, 2)
    hub.server.reset()
    hub.cdn.reset()
    needed = sum(next(batches)[0].nbytes for _ in range(4))
    assert hub.server.requests == []
    assert 0.9 * needed < hub.cdn.sent <= 1.1 * needed


def test_a_hub_run_stays_at_its_commit_and_keeps_its_cache_over_the_next(hub, data, tmp_path):
    old, new = write(hub.folder, "changed", 5), write(data / ("b" * 40), "changed", 6)
    same = write(hub.folder, "same") and write(data / ("b" * 40), "same")
    storage = Storage(hub.options, tmp_path / "cache")
    storage.list_folder(hub.url)
    storage.open(f"{hub.url}/same").read()
    hub.revisions["main"] = hub.revisions["refs/pr/1"] = "b" * 40
    hub.server.reset()
    assert pickle.loads(pickle.dumps(storage)).open(f"{hub.url}/changed").read() == old
    assert Storage(hub.options).open(f"{hub.url}@{'a' * 40}/changed").read() == old
    assert hub.count("/api/") == 0
    assert Storage(hub.options).open(f"{hub.url}@refs/pr/1/changed").read() == new
    later = Storage(hub.options, tmp_path / "cache")
    later.list_folder(hub.url)
    hub.cdn.reset()
    assert (later.open(f"{hub.url}/same").read(), hub.cdn.requests) == (same, [])
    assert later.open(f"{hub.url}/changed").read() == new


def test_an_expired_hub_link_is_asked_for_again_and_never_gets_the_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "dummy-token")
    hub.server.allow = lambda query, headers: headers.get("authorization") == "Bearer dummy-token"
    expected, storage = write(hub.folder, "a", 2_000_000), Storage({"endpoint": hub.server.url})
    file = storage.open(f"{hub.url}/a")
    for hub.signature in ("one", "two"):
        assert read_rows(storage, file, OFFSETS, 9) == rows_of(expected, OFFSETS, 9)
    assert hub.count("/resolve/") == 3
    assert not any("authorization" in request.headers for request in hub.cdn.requests)
    with pytest.raises(StorageError, match="denied"):
        Storage(hub.options).open(f"{hub.url}/a")


@pytest.mark.parametrize("path", ["/revision/", "/tree/", "/resolve/"])
def test_the_wait_that_a_rate_limit_names_is_kept(hub, monkeypatch, path):
    waits, sleep = [], client.asyncio.sleep
    monkeypatch.setattr(client.asyncio, "sleep", lambda seconds: waits.append(int(seconds)) or sleep(0))
    expected, storage = write(hub.folder, "a"), Storage(hub.options)
    limit, outage = (429, {"RateLimit": '"api";r=0;t=240'}, b""), (503, {"RateLimit": '"api";r=70;t=240'}, b"")
    hub.server.fail(limit, outage, (429, {"Retry-After": "9999"}, b""), path=path)
    with pytest.warns(PipeWarning, match="limits the rate"):
        assert storage.is_file(f"{hub.url}/a") and storage.open(f"{hub.url}/a").read() == expected
    assert waits == [241, 0, client.LONGEST_WAIT]


def test_hub_urls(hub, monkeypatch):
    assert HubPath.parse("hf://o/n") == ("models", "o/n", "main", "")
    assert HubPath.parse("hf://spaces/o/n@a%2Fb/c@d/e") == ("spaces", "o/n", "a/b", "c@d/e")
    assert HubPath.parse("hf://datasets/o/n@refs/convert/parquet/x")[2:] == ("refs/convert/parquet", "x")
    with pytest.raises(RecipeError, match="names no repository"):
        Storage(hub.options).list_folder("hf://datasets/o")
    for url, cause in ((f"{hub.url}@v9", "no dataset o/n with a revision 'v9'"), ("hf://o/n", "no model o/n")):
        with pytest.raises(StorageError, match=cause):
            Storage(hub.options).list_folder(url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(StorageError, match="HF_HUB_OFFLINE"):
        Storage(hub.options | {"token": "dummy"}).list_folder(hub.url)
