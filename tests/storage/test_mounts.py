"""File systems that fail for a while, lack locks, or lose the cache's folder."""

import errno
import fcntl
import os
import shutil
import threading

import pytest

from latentpipes.errors import PipeWarning, RecipeError, SampleError, StorageError
from latentpipes.storage import MemoryFile, Storage, local
from latentpipes.storage.cache.entry import CacheEntry
from latentpipes.storage.cache.folder import Cache

from .tools import entries, write


def fail(monkeypatch, name, number, times, about):
    """`os.<name>` fails `times` times for the file or folder `about`. Returns the list of those failures."""
    real, stat, failures, inode = getattr(os, name), os.stat, [], os.stat(about).st_ino

    def failing(target, *arguments, **options):
        if len(failures) < times and (stat(target).st_ino == inode if name == "preadv" else target == str(about)):
            failures.append(target)
            raise OSError(number, os.strerror(number))
        return real(target, *arguments, **options)

    monkeypatch.setattr(os, name, failing)
    return failures


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("call", ["stat", "open", "preadv"])
def test_a_failing_mount_is_retried_within_a_bound(data, monkeypatch, call, number):
    expected, storage, tries = write(data, "a"), Storage(), len(local.PAUSES) + 1
    failures = fail(monkeypatch, call, number, 2 * tries - 1, data / "a")
    with pytest.raises(StorageError, match=os.strerror(number)):
        storage.open(str(data / "a")).read()
    assert len(failures) == tries
    assert storage.open(str(data / "a")).read() == expected


@pytest.mark.parametrize("changed", [False, True])
def test_a_stale_descriptor_gives_way_to_the_same_version_only(data, monkeypatch, changed):
    expected, file = write(data, "a"), Storage().open(str(data / "a"))
    file.read()
    fail(monkeypatch, "preadv", errno.ESTALE, 1000, data / "a")  # for as long as the old inode is read
    os.replace((shutil.copy if changed else shutil.copy2)(data / "a", data / "b"), data / "a")
    if changed:
        os.utime(data / "a", (5, 5))
        with pytest.raises(SampleError, match="changed"):
            file.read()
    else:
        assert file.read() == expected


def test_a_failing_mount_does_not_pass_for_an_absent_file(data, monkeypatch):
    write(data, "a")
    fail(monkeypatch, "scandir", errno.ESTALE, 2, data)
    assert Storage().list_folder(str(data)) == (["a"], [])
    fail(monkeypatch, "stat", errno.EIO, len(local.PAUSES) + 3, data / "a")
    with pytest.raises(StorageError, match="Input/output"):
        Storage().is_file(str(data / "a"))
    assert Storage().is_file(str(data / "a"))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_cache_without_locks_says_so(data, web, tmp_path, monkeypatch, number):
    def flock(descriptor, operation):
        raise OSError(number, os.strerror(number))

    expected, storage = write(data, "a"), Storage(cache_dir=tmp_path / "cache")
    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(PipeWarning, match="nothing is cached.*no file locks"):
        assert storage.open(f"{web.url}/a").read() == expected
    with pytest.raises(StorageError, match=r"no file locks.*local disk"):
        storage.derived(MemoryFile("a", b"a"), "raw", lambda out: None)
    assert entries(tmp_path / "cache") == []


@pytest.mark.parametrize("call", ["mkdir", "open", "pread", "scandir", "ftruncate", "utime"])
def test_the_cache_may_be_deleted_at_any_step(tmp_path, monkeypatch, call):
    real, root, countdown = getattr(os, call), tmp_path / "cache", [-1]

    def deleting(*arguments, **options):
        countdown[0] -= 1
        if countdown[0] == -1 and call != "mkdir":
            shutil.rmtree(root, ignore_errors=True)
        result = real(*arguments, **options)
        if countdown[0] == -1 and call == "mkdir":
            shutil.rmtree(root, ignore_errors=True)
        return result

    monkeypatch.setattr(os, call, deleting)
    for step in range(100):
        shutil.rmtree(root, ignore_errors=True)
        countdown[0] = step
        file = Storage(cache_dir=root).derived(MemoryFile("a", b"a"), "raw", lambda out: out.write(b"unpacked"))
        assert file.read() == b"unpacked"
        left, countdown[0] = countdown[0], -1
        if left >= 0:
            break
    assert 0 < step < 99


def test_deleting_the_cache_lets_no_second_thread_into_an_entry(tmp_path):
    entry, target = CacheEntry(Cache(tmp_path / "cache", None), "ranges", "a"), memoryview(bytearray(3))
    entry.add([(0, memoryview(b"abc")), (3, memoryview(b"def"))])
    other = threading.Thread(target=entry.add, args=([(3, memoryview(b"def"))],))
    with entry.locked() as descriptor:
        shutil.rmtree(tmp_path / "cache")
        other.start()
        other.join(0.2)
        assert entry.read_locked(descriptor, (3,), 3, target, (0,)) and target == b"def"
    other.join()


def test_the_home_folder_may_hold_the_usual_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    for name in ("LATENTPIPES_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for root in (tmp_path / "me", tmp_path):
        Storage().check_cache_outside(str(root))
    with pytest.raises(RecipeError, match="inside the dataset"):
        Storage(cache_dir=tmp_path / "me/cache").check_cache_outside(str(tmp_path / "me"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "me/data/cache"))
    with pytest.raises(RecipeError, match="inside the dataset"):
        Storage().check_cache_outside(str(tmp_path / "me/data"))
