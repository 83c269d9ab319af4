import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentpipes.errors import SampleError
from latentpipes.storage import MemoryFile, Storage, member_path
from latentpipes.storage import lru as recent
from latentpipes.storage.file_versions import FileVersions

from .tools import run_all, write

CHANGED = "changed after the run started"


def refuses(storage, path):
    with pytest.raises(SampleError, match=CHANGED):
        storage.open(str(path))


@pytest.mark.parametrize("size", [10_000, 10_001], ids=["time", "size"])
def test_files_opened_in_the_block_are_held_and_no_others(data, size):
    storage, time = Storage(), 10**18
    for name in ("archive", "threaded", "later", "same"):
        write(data, name)
        os.utime(data / name, ns=(time, time))
    member = member_path(str(data / "archive"), "x", 5, 5)
    with storage.pinning() as pinned, ThreadPoolExecutor(1) as pool:
        pinned.open(member)
        assert pinned.open(str(data / "same")) is storage.open(str(data / "same"))
        pool.submit(pinned.open, str(data / "threaded")).result()
    pinned.open(str(data / "later"))
    for name in ("archive", "threaded", "later"):
        write(data, name, size)
        os.utime(data / name, ns=(time, time + (size == 10_000)))
    os.replace(shutil.copy2(data / "same", data / "copy"), data / "same")
    for path in (member, data / "archive", data / "threaded"):
        refuses(pinned, path)
    assert pinned.open(str(data / "later")).size == storage.open(str(data / "archive")).size == size
    assert pinned.open(str(data / "same")).read() == (data / "same").read_bytes()
    with storage.pinning() as anew, pinned.pinning() as nested:
        assert anew.open(member).size == 5
        refuses(nested, member)


def test_the_hold_starts_in_the_block_and_reaches_workers(data):
    write(data, "a")
    with Storage().pinning() as pinned:
        pinned.open(str(data / "a"))
        write(data, "a", 5)
        refuses(pinned, data / "a")
    assert run_all(lambda: refuses(pinned, data / "a")) == [0]
    script = "import pickle, sys; pickle.load(sys.stdin.buffer).open(sys.argv[1])"
    spawned = subprocess.run(
        [sys.executable, "-c", script, data / "a"], input=pickle.dumps(pinned), capture_output=True
    )
    assert CHANGED in spawned.stderr.decode()


@pytest.mark.parametrize("lost", ["outdated", "dropped", "pickled"])
def test_a_remote_file_stays_held_when_its_handle_is_lost(data, web, monkeypatch, lost):
    monkeypatch.setattr(recent, "MAX_HANDLES", 1)
    storage, url = Storage(), f"{web.url}/a"
    write(data, "a", 2_000_000)
    write(data, "b")
    with storage.pinning() as pinned:
        file = pinned.open(url)
    expected = write(data, "a", 2_000_001)
    if lost == "outdated":
        with pytest.raises(SampleError, match="changed"):
            file.read(1_000_000, 9)
    elif lost == "dropped":
        pinned.open(f"{web.url}/b")
    else:
        pinned = pickle.loads(pickle.dumps(pinned))
    refuses(pinned, member_path(url, "x", 5, 5))
    with pytest.raises(SampleError, match=CHANGED):
        pinned.open_whole(url)
    assert lost == "pickled" or storage.open(url).read() == expected  # its own handle was lost too


def test_a_held_file_costs_16_bytes():
    pins, old, new = FileVersions(), MemoryFile("a", b""), MemoryFile("a", b"")
    new.stamp = "new"
    for index in range(20_000):
        pins.check(f"/data/{index}", old)
    pins.stop_recording()
    assert len(pickle.dumps(pins)) < 16 * 20_000 + 1000
    for index in range(0, 20_000, 97):
        pins.check(f"/data/{index}", old)
        pins.check(f"/other/{index}", new)
        with pytest.raises(SampleError, match=CHANGED):
            pins.check(f"/data/{index}", new)
