"""Credentials reach only the server that they were given for, and signatures reach no file of ours."""

import pickle

import numpy as np
import pytest

import latentpipes as lp
from latentpipes.plan import table_cache
from tests.servers import http_server

SECRET = "dummy-secret"
FORMS = [
    {"headers": {"Authorization": SECRET}},
    {"https": {"headers": {"X-Api-Key": SECRET}}},
    {"cookies": {"session": SECRET}},
    {"params": {"key": SECRET}},
    {"client_kwargs": {"headers": {"X-Api-Key": SECRET}, "cookies": {"session": SECRET}}},
]


@pytest.fixture
def other(data):
    np.save(data / "a.npy", np.ones(2))
    with http_server(data) as server:
        yield server


def write_manifest(path, *urls):
    path.write_text("file,page\n" + "".join(f"{url},http://127.0.0.1/page\n" for url in urls))
    return path


def values(manifest, options=None):
    pipe = lp.read_manifest(manifest, paths="file", storage_options=options).load_numpy("file")
    return [sample["file"].tolist() for sample in pipe]


def got_secret(server):
    """Whether every request had the secret, or none. Anything in between fails."""
    [answer] = {SECRET in str(request) for request in server.requests}
    return answer


@pytest.mark.parametrize("options", FORMS)
def test_a_server_that_a_manifest_names_gets_no_credentials(data, web, other, options):
    write_manifest(data / "m.csv", f"{other.url}/a.npy", "a.npy")
    assert values(f"{web.url}/m.csv", options) == [[1, 1]] * 2
    assert got_secret(web) and not got_secret(other)


@pytest.mark.parametrize("options", FORMS)
def test_a_redirect_to_another_server_drops_credentials(web, other, options):
    web.answer = lambda request: (302, {"Location": f"{other.url}/a.npy"}, b"")
    assert lp.Storage(options).open(f"{web.url}/a.npy").size > 0
    assert got_secret(web) and not got_secret(other)


def test_a_login_follows_a_redirect_only_on_its_server(web, other):
    places = {"/first": "/second", "/second": f"{other.url}/a.npy"}
    web.answer = lambda request: (307, {"Location": places[request.path]}, b"")
    lp.Storage({"headers": {"User-Agent": "trainer"}}).open(web.url.replace("//", "//me:word@") + "/first")
    assert ["authorization" in request.headers for request in web.requests + other.requests] == [True, True, False]
    assert other.requests[0].headers["user-agent"] == "trainer" and other.requests[0].range


def test_endless_redirects_are_an_error(web):
    web.answer = lambda request: (302, {"Location": "/again"}, b"")
    with pytest.raises(lp.StorageError, match="redirects"):
        lp.Storage().open(f"{web.url}/a")


def test_a_second_server_has_options_under_its_name(data, web, other):
    write_manifest(data / "m.csv", f"{other.url}/a.npy", "moved.npy")
    web.answer = lambda x: (302, {"Location": f"{other.url}/a.npy"}, b"") if "moved" in x.path else web.serve(x)
    other.allow = lambda query, headers: headers.get("authorization") == "second"
    with pytest.raises(lp.StorageError, match=f"storage_options={{'{other.url}'"):
        values(f"{web.url}/m.csv", FORMS[0])
    assert values(f"{web.url}/m.csv", FORMS[0] | {other.url: {"headers": {"Authorization": "second"}}}) == [[1, 1]] * 2
    assert got_secret(web) and not got_secret(other)


def test_a_file_is_not_taken_for_absent_because_credentials_were_withheld(data, web, other):
    write_manifest(data / "m.csv", f"{other.url}/a.png")
    other.allow = lambda query, headers: False
    pipe = lp.read_manifest(f"{web.url}/m.csv", paths="file", storage_options=FORMS[0])
    with pytest.raises(lp.StorageError, match=f"storage_options=.*{other.url}"):
        len(pipe.pair("file", suffix=".npy", to="latent", missing="drop"))


def test_a_local_manifest_on_one_server_uses_the_credentials(tmp_path, web, other):
    assert values(write_manifest(tmp_path / "m.csv", f"{web.url}/a.npy"), FORMS[0]) == [[1, 1]]
    assert got_secret(web)


def test_a_local_manifest_on_two_servers_must_say_whose_they_are(tmp_path, web, other):
    manifest = write_manifest(tmp_path / "m.csv", f"{other.url}/a.npy", f"{web.url}/a.npy")
    with pytest.raises(lp.RecipeError, match=f"storage_options.*{web.url}"):
        values(manifest, FORMS[0])
    assert not web.requests and not other.requests
    assert values(manifest, {web.url: FORMS[0]}) == values(manifest, {"headers": {"User-Agent": "trainer"}})
    assert SECRET in str(web.requests) and not got_secret(other)


def test_a_spawned_worker_knows_whose_credentials_they_are(data, web, other):
    write_manifest(data / "m.csv", f"{other.url}/a.npy")
    pipe = lp.read_manifest(f"{web.url}/m.csv", paths="file", storage_options=FORMS[0])
    pickle.loads(pickle.dumps(pipe.stages[0].storage)).open(f"{other.url}/a.npy")
    assert not got_secret(other)


def test_keys_of_an_object_store_serve_all_its_buckets_and_no_web_server(data, tmp_path, s3, other):
    second, options = s3.upload(data)
    write_manifest(data / "m.csv", f"{second}/a.npy", f"{other.url}/a.npy")
    assert values(f"{s3.upload(data)[0]}/m.csv", options) == [[1, 1]] * 2
    assert not got_secret(other)


def test_an_endpoint_is_not_dropped_in_silence(web):
    storage = lp.Storage({"endpoint_url": web.url, "anon": True})
    with storage:
        lp.Location("memory://data")
    with pytest.raises(lp.RecipeError, match=r"storage_options=\{'s3'"):
        storage.options_for("s3://bucket/a")


def test_a_server_in_the_options_has_no_path():
    with pytest.raises(lp.RecipeError, match="https://host'"):
        lp.Storage({"https://host/folder": {"headers": {}}})


@pytest.mark.parametrize("place", ["local", "remote", "root"])
def test_signatures_stay_out_of_the_cache(data, tmp_path, web, other, monkeypatch, place):
    monkeypatch.setattr(table_cache, "LARGE", 1)
    query = f"?sig={SECRET}"
    write_manifest(data / "m.csv", "a.npy" if place == "root" else f"{web.url}/a.npy{query}")
    manifest = {"local": data / "m.csv", "remote": f"{web.url}/m.csv", "root": f"{web.url}/m.csv{query}"}[place]
    pipe = lp.read_manifest(manifest, paths="file", cache_dir=tmp_path / "cache").probe("file").load_numpy("file")
    assert pipe[0]["file"].tolist() == [1, 1]
    written = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert written and not [path for path in written if SECRET.encode() in path.read_bytes()]
