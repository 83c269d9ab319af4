import base64
import logging
import pickle
import subprocess
import sys
import traceback

import pytest

from latentpipes.errors import MissingPackageError, PipeError, RecipeError, SampleError, StorageError
from latentpipes.storage import Storage, paths
from latentpipes.storage.remote import client

from .tools import entries, write


@pytest.fixture(params=["http", "s3"])
def target(request, data, web):
    """(url, storage_options, bytes). For single objects, the faulty web server passes for S3."""
    expected = write(data, "bucket/a", 2_000_000)
    if request.param == "http":
        return f"{web.url}/bucket/a", None, expected
    return "s3://bucket/a", {"key": "hush-key", "secret": "hush-secret", "endpoint_url": web.url}, expected


@pytest.mark.parametrize("fault", [500, 503, 429, "reset", "short"])
def test_passing_faults_are_retried(web, target, fault):
    url, options, expected = target
    web.fail(fault, fault, None, fault, fault)
    assert Storage(options).open(url).read(100_000, 500_000) == expected[100_000:600_000]
    assert len(web.requests) == 6


def test_a_silent_server_times_out_and_is_retried(data, web):
    import aiohttp

    expected = write(data, "a")
    web.fail("hang")
    options = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=0.3)}}
    assert Storage(options).open(f"{web.url}/a").read() == expected
    assert len(web.requests) >= 2


def test_a_download_without_ranges_survives_being_cut_off(data, web, tmp_path):
    web.ranges, expected = False, write(data, "a", 2_000_000)
    web.fail(None, "short", 503, "short")
    assert Storage(cache_dir=tmp_path / "cache").open(f"{web.url}/a").read() == expected


def test_a_listing_is_retried_and_never_cut_short(data, web):
    for index in range(20):
        write(data, str(index), 1)
    web.fail("short", 502)
    assert len(Storage().list_folder(web.url)[0]) == 20


def test_an_outage_is_no_bad_sample_and_leaves_nothing_behind(web, target, tmp_path):
    url, options, expected = target
    storage = Storage(options, cache_dir=tmp_path / "cache")
    file, tries = storage.open(url), len(client.PAUSES) + 1
    before = entries(tmp_path / "cache")
    web.reset()
    web.fail(*[503] * tries)
    with (
        pytest.raises(StorageError, match=f"after {tries} tries.*503"),
        storage.prefetch([(file, 100_000, 9)]),
    ):
        file.read(100_000, 9)
    assert len(web.requests) == tries
    assert entries(tmp_path / "cache") == before
    assert file.read(100_000, 9) == expected[100_000:100_009]


def test_refusals_are_not_retried(web, target):
    url, options, _ = target
    with pytest.raises(SampleError) as caught:
        Storage(options).open(f"{url}-missing")
    assert (caught.value.kind, caught.value.file) == ("missing", f"{url}-missing")
    web.fail(403)
    with pytest.raises(StorageError, match="denied"):
        Storage(options).open(url)
    assert len([request for request in web.requests if request.range]) == 2


def test_a_file_that_vanishes_fails_alone(data, web):
    expected, storage = [write(data, name, 2_000_000) for name in "ab"], Storage()
    kept, gone = (storage.open(f"{web.url}/{name}") for name in "ab")
    (data / "b").unlink()
    web.reset()
    with storage.prefetch([(kept, 100_000, 9), (gone, 100_000, 9)]):
        assert kept.read(100_000, 9) == expected[0][100_000:100_009]
        with pytest.raises(SampleError) as caught:
            gone.read(100_000, 9)
    assert (caught.value.kind, caught.value.file, len(web.requests)) == ("missing", f"{web.url}/b", 2)


def test_credentials_are_sent(data, web):
    expected, login = write(data, "a"), "Basic " + base64.b64encode(b"me:p@ss").decode()
    web.allow = lambda query, headers: headers.get("authorization") == login
    assert Storage().open(web.url.replace("//", "//me:p%40ss@") + "/a").read() == expected
    options = {"https": {"headers": {"Authorization": login}}, "s3": {"anon": True}}
    assert Storage(options).open(f"{web.url}/a").read() == expected


@pytest.mark.parametrize("fault", [403, 404, 400, 503, "reset", "short"])
@pytest.mark.parametrize("prepare", [str, paths.normalize])
def test_credentials_are_never_shown(web, target, tmp_path, caplog, fault, prepare):
    url, options, _ = target
    if not options:
        url, options = url.replace("//", "//me:hush-word@") + "?sig=hush-sig", {"headers": {"Token": "hush"}}
    caplog.set_level(logging.INFO)
    storage = Storage(options, cache_dir=tmp_path / "cache")
    file = storage.open(prepare(url))
    web.fail(*[fault] * 50)
    with pytest.raises(PipeError) as caught:
        file.read(100_000, 9)
    error = caught.value
    assert error.__cause__ is None
    assert error.__context__ is None
    shown = [
        file.path,
        file.stamp,
        repr(file),
        repr(storage),
        caplog.text,
        *traceback.format_exception(error),
    ]
    assert "hush" not in "".join(shown)
    assert b"hush" not in pickle.dumps(error) + b"".join(path.read_bytes() for path in entries(tmp_path))


def test_a_fresh_process_reads_and_exits_quietly(web, target):
    url, options, expected = target
    script = "import pickle, sys; s, url = pickle.load(sys.stdin.buffer); print(s.open(url).read(70000, 9))"
    result = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps((Storage(options), url)), capture_output=True
    )
    assert (result.stdout.decode().strip(), result.stderr) == (str(expected[70_000:70_009]), b"")


@pytest.mark.parametrize(
    ("scheme", "module", "extra"), [("gs", "gcsfs", "gcs"), ("s3", "s3fs", "s3"), ("hf", "huggingface_hub", "hf")]
)
def test_a_missing_driver_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"{module}.constants", raising=False)
    with pytest.raises(MissingPackageError, match=f"'{module}'.*'{extra}' extra"):
        Storage().open(f"{scheme}://no-driver/a")


def test_a_missing_web_driver_names_its_extra(web, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(MissingPackageError, match="'http' extra"):
        Storage({"headers": {"Not": "seen before"}}).open(f"{web.url}/a")


def test_settings_that_cannot_work(web):
    with pytest.raises(RecipeError, match="Did you mean 'headers'"):
        Storage({"header": {}}).open(f"{web.url}/a")
    with pytest.raises(RecipeError, match="s4://"):
        Storage().open("s4://bucket/a")
    with pytest.raises(RecipeError, match="cannot hold credentials"):
        Storage({"endpoint_url": web.url}).open("s3://key:secret@bucket/a")
    with pytest.raises(RecipeError, match="mapping"):
        Storage("anon")
    with pytest.raises(RecipeError, match="local disk"):
        Storage(cache_dir="s3://bucket/cache")
    with pytest.raises(RecipeError, match="%2F"):
        paths.normalize(web.url.replace("//", "//me:pass/word@"))
