import os
import random
import resource
import signal
import time

import pytest

from latentpipes.errors import RecipeError, SampleError, StorageError
from latentpipes.storage import MemoryFile, Storage
from latentpipes.storage.cache import log
from latentpipes.storage.cache.folder import parse_limit

from .tools import content, entries, flip, run_all, used


class Shards:
    """Derives `content(name)`, and records each making in a file, where other processes count too."""

    def __init__(self, tmp_path, limit=None):
        self.cache, self.record, self.limit = tmp_path / "cache", tmp_path / "made", limit
        self.record.touch()

    def get(self, name, size=10_000):
        def make(out):
            with self.record.open("a") as record:
                record.write(name)
            out.write(content(name))

        storage = Storage(cache_dir=self.cache, cache_limit=self.limit)
        return storage.derived(MemoryFile(name, name.encode()), "raw", make, size)

    @property
    def made(self):
        return self.record.read_text()


@pytest.mark.parametrize(
    ("text", "size"),
    [("50GB", 50 * 10**9), ("1.5 mib", 3 << 19), ("2k", 2000), (7, 7), ("7", 7), (1e9, 10**9)],
)
def test_limits(text, size):
    assert parse_limit(text) == size


@pytest.mark.parametrize("limit", ["lots", "", "-1GB", 0, -5, True, [1], float("nan"), "5 GB free"])
def test_bad_limits(limit):
    with pytest.raises(RecipeError, match="cache_limit"):
        Storage(cache_limit=limit)


@pytest.mark.parametrize("size", [0, 5, 10_000, 20_000])
def test_made_once_whatever_size_is_announced(tmp_path, size):
    shards = Shards(tmp_path)
    for _ in range(2):
        file = shards.get("a", size)
        assert (file.path, file.read(), file.read(77, 5)) == ("a", content("a"), content("a")[77:82])
    assert shards.made == "a"
    with pytest.raises(SampleError, match="cut off"):
        file.read_into(9_999, memoryview(bytearray(2)))


def test_empty_result(tmp_path):
    file = Storage(cache_dir=tmp_path).derived(MemoryFile("a", b"a"), "raw", lambda out: None)
    assert file.read() == b""


def test_a_changed_source_is_derived_again(tmp_path):
    storage, path = Storage(cache_dir=tmp_path / "cache"), tmp_path / "source"
    for text in (b"old", b"newer"):
        path.write_bytes(text)
        source = storage.open(str(path))
        assert storage.derived(source, "up", lambda out, s=source: out.write(s.read().upper())).read() == text.upper()


def test_least_recently_used_goes_and_is_made_again(tmp_path):
    shards = Shards(tmp_path, limit=35_000)
    handles = {}
    for name in "abcad":
        handles[name] = shards.get(name)
        time.sleep(0.02)  # file times tick coarsely
    assert [handles[name].read() for name in "acd"] == [content(name) for name in "acd"]
    assert shards.made == "abcd"
    assert handles["b"].read() == content("b")
    assert shards.made == "abcdb"
    assert used(shards.cache) <= 35_000


def test_only_its_own_files_are_evicted(tmp_path):
    shards = Shards(tmp_path, limit=15_000)
    shards.get("a")
    foreign = [shards.cache / ("0" * 32 + ".entry"), entries(shards.cache)[0].with_name("mine.bin")]
    for path in foreign:
        path.write_bytes(bytes(50_000))
    shards.get("b")
    assert [path.stat().st_size for path in foreign] == [50_000, 50_000]


def test_concurrent_askers_make_it_once(tmp_path):
    shards = Shards(tmp_path)

    def ask():
        assert [shards.get(name).read() for name in "abc"] == [content(name) for name in "abc"]

    assert run_all(*[ask] * 4) == [0] * 4
    assert shards.made == "abc"


def test_processes_that_evict_each_other_read_right_bytes(tmp_path):
    shards = Shards(tmp_path, limit=25_000)

    def churn():
        handles, rng = {name: shards.get(name) for name in "abcde"}, random.Random(os.getpid())
        for name in rng.choices("abcde", k=60):
            assert handles[name].read() == content(name)

    assert run_all(*[churn] * 3) == [0] * 3
    assert used(shards.cache) <= 25_000


def test_a_kill_half_way_leaves_nothing_that_is_read(tmp_path):
    shards = Shards(tmp_path)

    def die(out):
        out.write(b"wrong" * 1000)
        out.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    storage = Storage(cache_dir=shards.cache)
    assert run_all(lambda: storage.derived(MemoryFile("a", b"a"), "raw", die, 10_000)) == [-signal.SIGKILL]
    assert shards.get("a").read() == content("a")


def test_a_failed_make_keeps_its_error_and_leaves_nothing(tmp_path):
    def fail(out):
        out.write(b"half")
        raise SampleError("bad shard")

    with pytest.raises(SampleError, match="bad shard"):
        Storage(cache_dir=tmp_path).derived(MemoryFile("a", b"a"), "raw", fail)
    assert not entries(tmp_path)


def test_a_disk_that_takes_no_more(tmp_path):
    shards = Shards(tmp_path)

    def full():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        with pytest.raises(StorageError, match="cache_dir"):
            shards.get("a", size=0)
        Storage(cache_dir=shards.cache).save_note("note", bytes(9000))

    assert run_all(full) == [0]
    assert not entries(shards.cache)
    assert shards.get("a").read() == content("a")


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda path: flip(path, 24),
        lambda path: os.truncate(path, 4000),
        lambda path: os.truncate(path, 0),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.unlink(),
    ],
)
def test_damage_is_mended_under_old_and_new_handles(tmp_path, damage):
    shards = Shards(tmp_path)
    file = shards.get("a")
    damage(*entries(shards.cache))
    assert file.read() == content("a")
    shards.get("a")
    damage(*entries(shards.cache))
    assert shards.get("a").read() == content("a")


def test_checksums_decide_after_a_restart(tmp_path, monkeypatch):
    shards = Shards(tmp_path)
    shards.get("a")
    (path,) = entries(shards.cache)
    shards.get("b")
    before = path.stat()
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as when a write never reached the disk
    monkeypatch.setattr(log, "boot", lambda: b"restart!")
    assert [shards.get(name).read() for name in "ab"] == [content("a"), content("b")]
    assert shards.made == "aba"


@pytest.mark.parametrize("size", [0, 10_000])
def test_a_limit_below_one_shard(tmp_path, size):
    with pytest.raises(RecipeError, match="Raise cache_limit"):
        Shards(tmp_path, limit=9000).get("a", size)
    with pytest.raises(RecipeError, match="one shard needs 9,001"):
        Storage(cache_limit=9000).require_room(9001, "one shard")


def test_notes(tmp_path):
    storage = Storage(cache_dir=tmp_path, cache_limit="1MB")
    assert storage.load_note("n") is None
    for data in (b"first", b"", content("n")):
        storage.save_note("n", data)
        assert Storage(cache_dir=tmp_path).load_note("n") == data
    flip(*entries(tmp_path))
    assert storage.load_note("n") is None
    storage.save_note("large", bytes(2_000_000))
    assert storage.load_note("large") is None


def test_a_cache_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    storage = Storage(cache_dir=tmp_path / "file" / "cache")
    storage.save_note("n", b"x")
    assert storage.load_note("n") is None
    with pytest.raises(StorageError, match="cache_dir"):
        storage.derived(MemoryFile("a", b"a"), "raw", lambda out: None)


def test_a_cache_inside_the_dataset_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "data")
    for inside in ("data", "data/cache", "link/cache"):
        with pytest.raises(RecipeError, match="inside the dataset"):
            Storage(cache_dir=tmp_path / inside).check_cache_outside(str(tmp_path / "data"))
    for outside in (".", "data2"):
        Storage(cache_dir=tmp_path / outside).check_cache_outside(str(tmp_path / "data"))
