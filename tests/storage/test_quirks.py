"""What web servers, CDNs, proxies and S3 do besides serving bytes."""

import gzip
import itertools
import os
import re

import pytest

import latentpipes as lp
from latentpipes.errors import PipeWarning, RecipeError, SampleError, StorageError
from latentpipes.storage import Storage
from tests.servers import http_server

from .clouds import s3_error
from .tools import read_rows, rows_of, write

OFFSETS = range(100_000, 2_000_000, 100_000)


def s3_options(web):
    return {"key": "dummy", "secret": "dummy", "endpoint_url": web.url}


def s3_listing(etag='"one"'):
    item = f"<Contents><Key>a</Key><Size>2000000</Size><ETag>{etag}</ETag></Contents>"
    return 200, {}, f"<ListBucketResult>{item}</ListBucketResult>".encode()


def with_headers(web, more):
    """`more(request)` gives headers to put over each reply's own."""

    def answer(request):
        status, fields, body = web.serve(request)
        return status, fields | more(request), body

    web.answer = answer


def test_the_forms_of_one_etag_are_one_version(data, web):
    expected, forms = write(data, "b/a", 2_000_000), itertools.cycle(['"one"', 'W/"one"', "one"])
    with_headers(web, lambda request: {"ETag": next(forms)})
    storage = Storage({"s3": s3_options(web)})
    web.fail(s3_listing())
    storage.list_folder("s3://b")
    for url in ("s3://b/a", f"{web.url}/b/a"):
        assert read_rows(storage, storage.open(url), OFFSETS, 9) == rows_of(expected, OFFSETS, 9)


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_replicas_can_be_compared_by_size_alone(data, web, scheme):
    expected, count = write(data, "b/a", 2_000_000), itertools.count()
    with_headers(web, lambda request: {"ETag": f'"{next(count)}"'})
    url, options = (f"{web.url}/b/a", {}) if scheme == "http" else ("s3://b/a", s3_options(web))
    with pytest.raises(SampleError, match="compare='size'"):
        Storage(options).open(url).read(100_000, 9)
    storage = Storage({scheme: options | {"compare": "size"}})
    if scheme == "s3":
        web.fail(s3_listing())
        storage.list_folder("s3://b")
    file = storage.open(url)
    assert read_rows(storage, file, OFFSETS, 9) == rows_of(expected, OFFSETS, 9)
    write(data, "b/a", 2_000_001)
    with pytest.raises(SampleError, match="changed"):
        file.read(150_000, 9)
    with pytest.raises(RecipeError, match="'version' or 'size'"):
        Storage(options | {"compare": "etag"}).open(url)


def test_passing_s3_errors_are_retried_and_others_are_not(data, web):
    expected, storage = write(data, "b/a", 2_000_000), Storage(s3_options(web))
    web.fail(s3_error(400, "Throttling"), (200, {}, s3_listing()[2][:30]), s3_listing(""))
    assert storage.list_folder("s3://b") == (["a"], [])
    web.fail(s3_error(400, "XAmzContentSHA256Mismatch"), s3_error(400, "RequestTimeout"))
    assert storage.open("s3://b/a").read(100_000, 9) == expected[100_000:100_009]
    for status, code in ((400, "InvalidArgument"), (400, "ExpiredToken"), (403, "InvalidAccessKeyId")):
        web.reset()
        web.fail(s3_error(status, code))
        with pytest.raises(StorageError, match=code):
            storage.is_file("s3://b/other")
        assert len(web.requests) == 1


@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "AccessDenied")], ids=str)
def test_renewed_s3_credentials_are_picked_up(data, web, tmp_path, monkeypatch, refusal):
    def issue(key):
        (tmp_path / "login").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")

    def answer(request):
        key = re.search(r"Credential=(\w+)", request.headers["authorization"])[1]
        if late:
            issue(late.pop())
        return web.serve(request) if key == valid else s3_error(*refusal)

    issue("first")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "login"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    expected, storage = write(data, "b/a", 2_000_000), Storage({"endpoint_url": web.url})
    web.answer, valid, late = answer, "first", []
    file = storage.open("s3://b/a")
    issue(valid := "second")
    assert read_rows(storage, file, OFFSETS, 9) == rows_of(expected, OFFSETS, 9)
    valid = "third"
    with pytest.raises(StorageError, match=f"denied.*{refusal[1]}"):
        file.read(150_000, 9)
    late += ["third", "second", "second"] if refusal[1] == "ExpiredToken" else ["third"]
    assert Storage({"endpoint_url": web.url}).open("s3://b/a").read(150_000, 9) == expected[150_000:150_009]


@pytest.fixture
def secretive(data, web):
    """It answers 403 for what is absent, and for the file `locked`."""
    write(data, "d/here")
    write(data, "d/locked")
    absent = lambda request: "locked" in request.path or not (data / request.path[1:]).exists()  # noqa: E731
    web.answer = lambda request: (403, {}, b"") if absent(request) or request.query else web.serve(request)
    return web


@pytest.mark.filterwarnings("error::latentpipes.errors.PipeWarning")
def test_a_listing_tells_an_absent_file_from_a_denied_one(secretive):
    folder = f"{secretive.url}/d"
    assert [Storage().is_file(f"{folder}/{name}") for name in ("here", "absent", "locked")] == [True, False, True]
    with pytest.raises(SampleError, match="no such file"):
        Storage().open(f"{folder}/absent")
    with pytest.raises(StorageError, match="denied"):
        Storage().open(f"{folder}/locked")


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_without_a_listing_a_denied_optional_file_is_absent_with_a_warning(secretive, scheme):
    secretive.index = 403
    folder, options = (f"{secretive.url}/d", None) if scheme == "http" else ("s3://d", s3_options(secretive))
    with pytest.warns(PipeWarning, match=r"missing: \S+/absent \(1 in all"):
        assert not Storage(options).is_file(f"{folder}/absent")
    with pytest.warns(PipeWarning, match="2 in all"):
        assert Storage(options).existing([f"{folder}/{name}" for name in ("x", "here", "y")]) == [False, True, False]
    with pytest.raises(StorageError, match="denied"):
        Storage(options).open(f"{folder}/absent")


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("exempt", ["", "127.0.0.1"])
def test_the_proxy_of_the_environment_is_used(data, web, monkeypatch, scheme, exempt):
    expected = write(data, "b/a")
    # Options that no other test has, so that no connection made before is used.
    url, options = (
        (f"{web.url}/b/a", {"headers": {"For": web.url}}) if scheme == "http" else ("s3://b/a", s3_options(web))
    )
    with http_server(data) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:dummy@"))
        monkeypatch.setenv("no_proxy", exempt)
        assert Storage(options).open(url).read() == expected
    assert (len(proxy.requests), len(web.requests)) == ((0, 1) if exempt else (1, 0))
    assert all("proxy-authorization" in request.headers for request in proxy.requests)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_served_as_gzip_is_unpacked(data, web, tmp_path, ranges):
    web.ranges, large = ranges, write(data, "large", 300_000) + bytes(2_000_000)
    packed = gzip.compress(b'{"a": 1}\n' * 30) + gzip.compress(b'{"a": 2}\n' * 20)
    stored = {"m.jsonl": packed, "m.jsonl.gz": packed, "large": gzip.compress(large, 1), "cut": packed[:-12]}
    for name, content in stored.items():
        (data / name).write_bytes(content)
    with_headers(web, lambda request: {"Content-Encoding": "gzip"})
    assert [sample["a"] for sample in lp.read_manifest(f"{web.url}/m.jsonl")] == [1] * 30 + [2] * 20
    storage = Storage(cache_dir=tmp_path / "cache")
    file = storage.open(f"{web.url}/large")
    with file.read_once():
        assert file.read(2_200_000) == large[2_200_000:]
    assert (file.size, file.read(299_990, 20)) == (len(large), large[299_990:300_010])
    assert storage.open(f"{web.url}/m.jsonl.gz").read() == packed
    with pytest.raises(SampleError, match=r"/cut: .*gzip.*decompress"):
        storage.open(f"{web.url}/cut")


def test_a_range_that_does_not_say_the_size_never_passes_for_the_file(data, web):
    web.fail((206, {}, bytes(64 << 10)))
    with pytest.raises(StorageError, match="Content-Range"):
        Storage().open(f"{web.url}/a")


@pytest.mark.parametrize(
    ("link", "query"),
    [
        ("/cdn/a?name*%3DUTF-8%27%27a%3B&Signature=ab~c%2F%7e+d", "name*%3DUTF-8%27%27a%3B&Signature=ab~c%2F%7e+d"),
        ("a?x=1", "x=1"),
        ("../cdn/a?name=é b#part", "name=%C3%A9%20b"),
    ],
)
def test_a_redirect_is_followed_as_it_was_written(data, web, link, query):
    expected = write(data, "cdn/a" if "cdn" in link else "my 100%/a", 100)
    web.answer = lambda request: web.serve(request) if request.query == query else (302, {"Location": link}, b"")
    assert lp.Location(f"{web.url}/my%20100%25/a").read_bytes() == expected


@pytest.mark.parametrize("options", [{}, {"cache_regions": True}])
def test_s3_credentials_are_searched_for_again_when_none_were_found(data, web, tmp_path, monkeypatch, options):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "login"))
    expected, storage = write(data, "late/a", 100), Storage(options)
    for _ in range(2):
        with pytest.raises(StorageError, match="no credentials were found"):
            storage.open("s3://late/a")
    (tmp_path / "login").write_text("[default]\naws_access_key_id=dummy\naws_secret_access_key=dummy\n")
    web.answer = lambda request: (
        (200, {"x-amz-bucket-region": "us-east-1"}, b"") if request.method == "HEAD" else web.serve(request)
    )
    assert storage.open("s3://late/a").read(0, 100) == expected
