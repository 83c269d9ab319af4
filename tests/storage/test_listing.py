import os
import pickle

import fsspec
import pytest

from latentpipes.errors import SampleError, StorageError
from latentpipes.storage import Storage, paths
from latentpipes.storage.remote.driver_http import parse_index

from .tools import content, run_all, write

NAMES = [
    "a b.pt",
    "[1]*.pt",
    "a",
    "a#1.pt",
    "a?b.pt",
    "50%.pt",
    "a%20b.pt",
    "a+b&c.pt",
    "видео 猫.pt",
    ".hidden",
]
TREE = [*NAMES, "c?x=1.pt", "s [0]/x%41 #?/deep.pt", "s [0]/y.pt", ".git/object"]


def walked(storage, root, depth=99):
    walk = storage.walk(root, lambda prefix, name: prefix.count("/") < depth and not name.startswith("."))
    return sorted(prefix + name for prefix, _, entries in walk for name in entries.files)


def test_a_tree_with_awkward_names_is_the_same_as_on_disk(data, publish):
    for name in TREE:
        write(data, name, 100)
    server, url, options = publish()
    storage = Storage(options)
    names = walked(storage, url)
    assert names == walked(Storage(), str(data)) == sorted(TREE[:-1])
    assert walked(storage, url, 1) == walked(Storage(), str(data), 1)
    assert len(server.requests) == 3
    for name in names:
        file = storage.open(f"{url}/{name}")
        assert (file.path, file.read()) == (f"{url}/{name}", content(name, 100))
    assert len(server.requests) == 3 + len(names)


def test_files_and_folders(data, publish):
    write(data, "sub/a")
    write(data, "empty", 0)
    _, url, options = publish()
    storage, names = Storage(options), ["sub", "sub/a", "su", "empty", "none/a"]
    assert [storage.is_file(f"{url}/{name}") for name in names] == [False, True, False, True, False]
    assert [storage.is_folder(f"{url}/{name}") for name in names] == [True, False, False, False, False]
    assert storage.list_folder(f"{url}/none") == ([], [])
    assert storage.open(f"{url}/empty").read() == b""


def test_existing_takes_one_listing_a_folder(data, publish):
    for name in ("a/1", "a/.2", "b/3", "b/sub/4"):
        write(data, name, 1)
    server, url, options = publish()
    names, expected = ["a/1", "b/1", "a/.2", "b/3", "b/sub", "a/1"], [True, False, True, True, False, True]
    assert Storage(options).existing([f"{url}/{name}" for name in names]) == expected
    assert len(server.requests) == 2
    assert Storage().existing([f"{data}/{name}" for name in [*names, "c/1"]]) == [*expected, False]


@pytest.mark.parametrize("status", [403, 404])
def test_a_server_without_index_pages(data, web, status):
    web.index = status
    for name in NAMES:
        write(data, name, 100)
    storage, urls = Storage(), [paths.join(web.url, name) for name in NAMES]
    assert storage.existing([*urls, f"{web.url}/a#2.pt", f"{web.url}/a?c"]) == [True] * len(urls) + [False] * 2
    assert [storage.open(url).read() for url in urls] == [content(name, 100) for name in NAMES]
    if status == 403:
        assert storage.is_folder(web.url)
        with pytest.raises(StorageError, match="denied"):
            storage.list_folder(web.url)


def test_listed_objects_open_without_a_request_in_workers(data, s3):
    write(data, "a", 123)
    url, options = s3.upload(data)
    storage = Storage(options)
    storage.list_folder(url)

    def worker():
        assert storage.open(f"{url}/a").size == 123

    assert run_all(worker) == [0]
    assert pickle.loads(pickle.dumps(storage)).open(f"{url}/a").size == 123
    assert len(s3.requests) == 1


def test_a_listing_of_several_pages(data, s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    for index in range(8):
        write(data, str(index), 1)
    url, options = s3.upload(data)
    s3.put(f"{url}/", b"")
    s3.requests.clear()
    assert Storage(options).list_folder(url) == (list("01234567"), [])
    assert len(s3.requests) == 3


def test_a_root_as_copied_from_a_browser(data, web):
    write(data, "my 100%25/a?b=c", 10)
    web.allow = lambda query, headers: query == "sig=a%2Fb&x=1"
    root = paths.normalize(f"{web.url}/my%20100%2525/?sig=a%2Fb&x=1")
    assert paths.normalize(root) == root
    storage = Storage()
    assert walked(storage, root) == ["a?b=c"]
    assert storage.open(paths.join(root, "a?b=c")).read() == content("my 100%25/a?b=c", 10)


def test_whole_urls_in_a_manifest(data, web):
    expected = write(data, "a b", 10)
    assert Storage().open(f"{web.url}/a%20b").read() == expected
    assert Storage().existing([f"{web.url}/a%20b", f"{web.url}/a%20b?sig=1"]) == [True, True]
    web.allow = lambda query, headers: query == "sig=a%2Fb"
    assert Storage().open(f"{web.url}/a%20b?sig=a%2Fb").read() == expected


def test_index_pages_of_other_styles():
    page = """<A HREF='/d/a%20b'>x</A> <a class=f href=./c&amp;d>x</a> <a href="http://h/d/sub/">x</a>
        <a href="http://other/d/e">x</a> <a href="/">up</a> <a href="#top">x</a> <a href="sub/deep">x</a>"""
    listing = parse_index(page, "http://h/d/")
    assert (list(listing.files), listing.folders) == (["a b", "c&d"], ["sub"])
    assert parse_index("<h1>Welcome</h1>", "http://h/d/") is None


def test_any_other_fsspec_file_system():
    system, root = fsspec.filesystem("memory"), f"memory://{os.urandom(4).hex()}"
    big = content("big", 2_000_000)
    system.pipe_file(f"{root}/[a]/big", big)
    system.pipe_file(f"{root}/small", b"abc")
    assert Storage().open(f"{root}/small").read() == b"abc"
    storage = Storage()
    assert walked(storage, root) == ["[a]/big", "small"]
    assert storage.existing([f"{root}/small", f"{root}/none/a"]) == [True, False]
    file = storage.open(f"{root}/[a]/big")
    assert file.read(1_500_000, 10) == big[1_500_000:1_500_010]
    system.pipe_file(f"{root}/[a]/big", bytes(len(big)))
    with pytest.raises(SampleError, match="changed"):
        file.read(1_500_000, 10)
    system.rm(root, recursive=True)


def test_a_walk_enters_the_folders_that_it_is_told_to(data, web):
    for name in ("a/.kept/x", "a/skipped/x", ".kept/x"):
        write(data, name)
    for root in (str(data), web.url):
        walk = Storage().walk(root, lambda prefix, name: prefix + name in ("a", "a/.kept"))
        assert [(prefix, entries.files) for prefix, _, entries in walk] == [("", []), ("a/", []), ("a/.kept/", ["x"])]
