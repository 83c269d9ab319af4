"""MDS indexes, compression and hashes."""

import copy
import json
import random
import shutil

import numpy as np
import pytest
from streaming.base.compression import compress, decompress
from streaming.base.util import merge_index

from latentpipes.errors import PipeError, RecipeError, SampleError, StorageError
from latentpipes.formats.mds import check_shard, open_shard, read_index, read_rows
from latentpipes.formats.mds import shard as mds_shard
from latentpipes.storage import MemoryFile, Storage
from tests.formats.test_mds import write

COMPRESSIONS = ["br:3", "bz2", "gz", "snappy", "zstd:7"]


def dataset(folder, numbers=range(6), **options):
    samples = [{"n": ("int", n), "x": ("ndarray", np.full(100, n, np.float32))} for n in numbers]
    return write(folder, samples, **options)


def numbers(folder, **options):
    storage, found = Storage(), []
    for shard in read_index(storage, str(folder)):
        check_shard(storage, str(folder), shard)
        file = open_shard(storage, str(folder), shard, **options)
        values = read_rows(storage, file, shard, range(shard.samples), ["n", "x"])
        assert [x.tensor().tolist() for x in values["x"]] == [[n] * 100 for n in values["n"]]
        found += values["n"]
    return found


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"][0])
    (folder / "index.json").write_text(json.dumps(index))


def only_shard(folder):
    (path,) = folder.glob("shard.*")
    return path


def refused(folder, message, kind, **options):
    with pytest.raises(SampleError, match=message) as caught:
        numbers(folder, **options)
    assert caught.value.kind == kind


@pytest.mark.parametrize("compression", [None, *COMPRESSIONS])
def test_compressions_are_unpacked_once_and_outside_the_dataset(tmp_path, compression, monkeypatch):
    dataset(tmp_path, compression=compression, size_limit=1500, hashes=["sha1"])
    before = sorted(tmp_path.iterdir())
    shards = read_index(Storage(), str(tmp_path))
    assert [(s.name, s.samples, s.compression) for s in shards] == [
        (f"shard.0000{number}.mds", 3, compression) for number in range(2)
    ]
    assert numbers(tmp_path, verify="sha1") == list(range(6))
    monkeypatch.setattr(mds_shard, "_unpack", lambda *_: pytest.fail("unpacked twice"))
    assert numbers(tmp_path) == list(range(6))
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("keep_zip", [False, True])
def test_a_raw_file_in_the_folder_is_used(tmp_path, keep_zip):
    dataset(tmp_path, compression="zstd")
    packed, raw = only_shard(tmp_path), tmp_path / "shard.00000.mds"
    raw.write_bytes(decompress("zstd", packed.read_bytes()))
    if not keep_zip:
        packed.unlink()
    storage = Storage()
    assert open_shard(storage, str(tmp_path), read_index(storage, str(tmp_path))[0]).path == str(raw)
    if keep_zip:  # half a raw file does not hide the good compressed one
        raw.write_bytes(raw.read_bytes()[:100])
    assert numbers(tmp_path) == list(range(6))


def test_merged_index(tmp_path):
    dataset(tmp_path / "a", range(3))
    dataset(tmp_path / "b", range(3, 5), compression="gz")
    merge_index([str(tmp_path / name / "index.json") for name in "ab"], str(tmp_path), keep_local=True)
    assert [s.name for s in read_index(Storage(), str(tmp_path))] == [
        "a/shard.00000.mds",
        "b/shard.00000.mds",
    ]
    assert numbers(tmp_path) == list(range(5))


def test_the_index_is_parsed_once_for_each_version(tmp_path):
    storage, folder = Storage(), dataset(tmp_path / "a")
    assert read_index(storage, folder)[0] is read_index(storage, folder)[0]
    shutil.rmtree(folder)
    dataset(folder, range(10))
    assert read_index(storage, folder)[0].samples == 10


@pytest.mark.parametrize("key", ["raw_data", "zip_data"])
@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "..\\x", "C:\\x", "memory://x", "%2e%2e/x", ""])
def test_a_basename_that_leaves_the_folder_is_refused(tmp_path, key, name):
    dataset(tmp_path, compression="gz")
    edit_index(tmp_path, lambda shard: shard[key].update(basename=name))
    refused(tmp_path, "leaves the dataset's folder", "index")


def test_indexes_that_cannot_be_used(tmp_path):
    dataset(tmp_path)
    index = json.loads((tmp_path / "index.json").read_text())
    (shard,) = index["shards"]
    for changed, message in [
        ({"shards": [shard, shard]}, "listed twice"),
        ({"shards": [shard | {"format": "json"}]}, "format is 'json'"),
        ({"shards": [shard | {"samples": 10**12}]}, "no shard has"),
        ({"shards": None}, "not an MDS index"),
        ({"version": 3}, "version 3"),
    ]:
        (tmp_path / "index.json").write_text(json.dumps(index | changed))
        with pytest.raises(SampleError, match=message):
            numbers(tmp_path)


@pytest.mark.parametrize("compression", [None, "gz"])
def test_shards_that_disagree_with_the_index(tmp_path, compression):
    dataset(tmp_path, compression=compression)
    edit_index(tmp_path, lambda shard: shard.update(samples=5))
    refused(tmp_path, "holds 6 samples, and index.json says 5", "index")
    only_shard(tmp_path).write_bytes(b"cut")
    refused(tmp_path, "has 3 bytes", "index")
    only_shard(tmp_path).unlink()
    refused(tmp_path, "no such file", "missing")


@pytest.mark.parametrize("name", ["sha256", "xxh3_64"])
def test_hashes(tmp_path, name):
    dataset(tmp_path, hashes=[name])
    assert numbers(tmp_path, verify=name) == list(range(6))
    with pytest.raises(RecipeError, match=f"no 'md5' hash.*it has {name}"):
        numbers(tmp_path, verify="md5")
    only_shard(tmp_path).write_bytes(only_shard(tmp_path).read_bytes()[:-1] + b"\x01")
    refused(tmp_path, f"has the {name} hash", "index", verify=name)


def test_a_hash_is_worked_out_once(tmp_path, monkeypatch):
    storage, folder = Storage(), dataset(tmp_path, hashes=["md5"], compression="gz")
    (shard,) = read_index(storage, folder)
    open_shard(storage, folder, shard, verify="md5")
    monkeypatch.setattr(mds_shard, "_digest", lambda *_: pytest.fail("hashed twice"))
    assert open_shard(storage, folder, shard, verify="md5").size == shard.raw_bytes


class Sink:
    size = 0

    def write(self, block):
        self.size += len(block)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_unpacking_never_passes_the_declared_size(tmp_path, compression):
    (shard,) = read_index(Storage(), dataset(tmp_path, compression=compression))
    good, rng, errors = only_shard(tmp_path).read_bytes(), random.Random(0), 0
    for data in (bytes(1 << 20), bytes(shard.raw_bytes + 1), bytes(shard.raw_bytes - 1)):
        out = Sink()
        with pytest.raises(SampleError, match=r"index\.json says"):
            mds_shard._unpack(MemoryFile("shard", compress(compression, data)), shard, out)
        assert out.size <= shard.raw_bytes
    for _ in range(200):
        data, out = bytearray(good), Sink()
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            mds_shard._unpack(MemoryFile("shard", bytes(data[: rng.choice([None, -9])])), shard, out)
            assert out.size == shard.raw_bytes
        except SampleError:
            errors += 1
        assert out.size <= shard.raw_bytes
    assert errors > 50


def test_a_failing_store_or_disk_is_not_taken_for_damage(tmp_path):
    class Unreachable(MemoryFile):
        def read_into(self, offset, target):
            raise StorageError("the network is down")

    (shard,) = read_index(Storage(), dataset(tmp_path, compression="zstd"))
    data = only_shard(tmp_path).read_bytes()
    with pytest.raises(StorageError):
        mds_shard._unpack(Unreachable("shard", data), shard, Sink())
    with open(only_shard(tmp_path), "rb") as unwritable, pytest.raises(OSError, match="write"):
        mds_shard._unpack(MemoryFile("shard", data), shard, unwritable)


@pytest.mark.parametrize("compression", [None, "snappy"])
def test_a_damaged_index_gives_rows_or_an_error(tmp_path, compression):
    dataset(tmp_path, compression=compression, hashes=["md5"])
    good, rng = json.loads((tmp_path / "index.json").read_text()), random.Random(0)
    junk = [None, True, -1, 0, 7, 2**31, 10**30, 1.5, "", "x", "\0", "\ud800", "ndarray:x", "ndarray:int8:0"]
    junk += [[], [1], {}, {"a": 1}]
    outcomes = set()
    for _ in range(400):
        index = inner = copy.deepcopy(good)
        while True:
            key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            if not (inner[key] and isinstance(inner[key], dict | list)) or rng.random() < 0.1:
                break
            inner = inner[key]
        inner[key] = rng.choice(junk)
        (tmp_path / "index.json").write_text(json.dumps(index))
        try:
            outcomes.add(tuple(numbers(tmp_path, verify="md5")))
        except PipeError:
            outcomes.add("error")
    assert outcomes - {()} == {"error", tuple(range(6))}


@pytest.mark.parametrize(
    ("compression", "samples", "size"), [("zstd", 10**9, 2**32 - 1), ("zstd", 0, None), (None, 0, None)]
)
def test_a_wrong_count_of_rows_is_refused_before_a_table_is_made(tmp_path, compression, samples, size):
    def change(shard):
        shard["samples"] = samples
        shard["raw_data"]["bytes"] = size or shard["raw_data"]["bytes"]

    dataset(tmp_path, compression=compression)
    edit_index(tmp_path, change)
    with pytest.raises(SampleError, match=r"index\.json says"):
        check_shard(Storage(), str(tmp_path), read_index(Storage(), str(tmp_path))[0])
