"""Cold and slow local files: waits overlap, and data in the page cache pays nothing."""

import errno
import os
import resource
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import latentpipes as lp
from latentpipes.storage import local
from latentpipes.storage import lru as recent
from latentpipes.storage.latency import watch_for_waits
from tests.helpers import assert_same
from tests.recipes.tools import RECIPES, write_mds, write_shard
from tests.stages.tools import saved


class Mount:
    """Stands between the library and the kernel. Bytes are cold until they have been read or advised."""

    def __init__(self, monkeypatch, tells):
        self.tells, self.warm, self.waits, self.advised = tells, set(), 0, 0
        self.preadv, self.sleeps = os.preadv, 0
        monkeypatch.setattr(local, "_lacks_nowait", set())
        monkeypatch.setattr(os, "preadv", self.read)
        monkeypatch.setattr(os, "pread", lambda number, length, offset: self.read(number, [bytearray(length)], offset))
        monkeypatch.setattr(os, "posix_fadvise", self.advise)
        # The real count also has the waits for the GIL, which any other thread of this process can cause.
        monkeypatch.setattr(resource, "getrusage", lambda _: SimpleNamespace(ru_nvcsw=self.sleeps))

    def pages(self, number, offset, length):
        return {(os.fstat(number).st_ino, page) for page in range(offset // 4096, -(-(offset + length) // 4096))}

    def advise(self, number, offset, length, _):
        self.advised += 1
        self.warm |= self.pages(number, offset, min(length, 128 << 10))

    def read(self, number, buffers, offset, flags=0):
        if flags and not self.tells:
            raise OSError(errno.EOPNOTSUPP, "no such flag")
        if cold := self.pages(number, offset, len(buffers[0])) - self.warm:
            if flags:
                raise BlockingIOError(errno.EAGAIN, "not cached")
            self.waits += 1
            self.sleeps += 1
            self.warm |= cold
            time.sleep(0.001)
        return self.preadv(number, buffers, offset)


def test_the_real_kernel_tells_that_a_thread_has_slept():
    has_waited = watch_for_waits()
    time.sleep(0.05)
    assert has_waited()


@pytest.mark.parametrize("tells", [True, False])
def test_the_rows_of_a_cold_batch_are_asked_for_together_and_those_of_a_warm_one_not_at_all(
    tells, tmp_path, monkeypatch
):
    write_shard(tmp_path / "latents.safetensors", range(200), features=1, width=20_000)
    loader = lp.load_recipe("latent_shards", data_dir=tmp_path, batch_size=50)
    expected, mount = loader.peek(), Mount(monkeypatch, tells)
    assert_same(loader.peek(), expected)
    assert mount.waits <= 1 and mount.advised >= 150
    mount.waits = mount.advised = 0
    assert_same(loader.peek(), expected)
    assert mount.waits == mount.advised == 0


@pytest.mark.parametrize("tells", [True, False])
@pytest.mark.parametrize("width", [4_000, 60_000])
def test_so_are_they_when_earlier_batches_have_brought_some_of_their_pages(tells, width, tmp_path, monkeypatch):
    write_shard(tmp_path / "latents.safetensors", range(120), features=1, width=width)
    loader, mount = lp.load_recipe("latent_shards", data_dir=tmp_path, batch_size=12), Mount(monkeypatch, tells)
    for _ in loader:
        assert mount.waits <= 3
        mount.waits = 0


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_gives_the_same_from_a_really_cold_disk(name, dataset):
    loader = lp.load_recipe(name, data_dir=dataset(name), batch_size=5)
    expected = loader.peek()
    for path in {x.partition("::")[0] for key in loader.keys_at(0, 0) for x in key.files.values()}:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_same(loader.peek(), expected)


WORK = {
    "open": lambda pipe: lp.Loader(pipe.load_safetensors("path").batch(24)).peek(),
    "stat": lambda pipe: len(pipe.probe("path")),
    "scandir": len,
}


@pytest.mark.parametrize(
    ("call", "work"), [*WORK.items(), ("open", lambda x: lp.check(x.load_file("path"), num_workers=0))]
)
def test_slow_calls_overlap(call, work, tmp_path, monkeypatch):
    for number in range(24):
        saved(tmp_path / str(number), [{"x": torch.ones(1)}] * 30)
    usual, inside, most = getattr(os, call), set(), [0]

    def slow(path, *arguments, **options):
        if str(path).startswith(str(tmp_path)):
            inside.add(threading.get_ident())
            time.sleep(0.005)
            most.append(len(inside))
            inside.discard(threading.get_ident())
        return usual(path, *arguments, **options)

    monkeypatch.setattr(os, call, slow)
    work(lp.list_files(tmp_path))
    assert max(most) > 1


def test_an_index_is_parsed_once_however_many_shards_it_has(tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "MAX_HANDLES", 3)
    pipe = lp.mds_rows(write_mds(tmp_path, 12, size_limit=1000)).load_mds()
    assert len(set(pipe.table["shard"].to_pylist())) > 6
    index = pipe.stages[0].storage.open(f"{tmp_path}/index.json")
    list(lp.Loader(pipe))
    assert pipe.stages[0].storage.open(f"{tmp_path}/index.json") is index
