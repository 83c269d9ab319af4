import io
import os
import pickle
import random
import threading
import zipfile
from functools import partial

import pytest

from latentpipes.errors import RecipeError, SampleError
from latentpipes.storage import ArchiveMember, Storage, member_path, threads
from latentpipes.storage.counters import IO_COUNTERS
from latentpipes.storage.remote import byte_ranges as pieces

from .tools import content, entries, flip, read_rows, rows_of, run_all, used, write

ROW, ROWS = 16_384, 256


def shuffled_batches(seed, size=32):
    offsets = random.Random(seed).sample(range(0, ROW * ROWS, ROW), ROWS)
    return [offsets[start : start + size] for start in range(0, ROWS, size)]


def epoch(storage, url, shard, batches):
    for offsets in batches:
        assert read_rows(storage, storage.open(url), offsets, ROW) == rows_of(shard, offsets, ROW)


def test_rows_cost_their_own_bytes_and_neighbours_one_request(data, publish):
    shard = write(data, "shard", ROW * ROWS)
    server, url, options = publish()
    storage = Storage(options)
    file = storage.open(f"{url}/shard")
    offsets, before = [offset for offset in shuffled_batches(0)[0] if offset > 100_000], IO_COUNTERS.fetched
    assert read_rows(storage, file, offsets, ROW) == rows_of(shard, offsets, ROW)
    assert 1 <= (IO_COUNTERS.fetched - before) / (len(offsets) * ROW) <= 1.05
    server.requests.clear()
    offsets = list(range(200_000, 900_000, ROW + 100))
    assert read_rows(storage, file, offsets, ROW) == rows_of(shard, offsets, ROW)
    assert len(server.requests) == 1


def test_merging_covers_everything_within_its_budget():
    rng = random.Random(0)
    for _ in range(200):
        wanted = {key: [(at := rng.randrange(900), at + rng.randint(1, 60)) for _ in range(20)] for key in "ab"}
        needed, got = (
            [(key, byte) for key in spans for span in spans[key] for byte in range(*span)]
            for spans in (wanted, pieces.merge(wanted))
        )
        assert set(needed) <= set(got)
        assert len(set(got)) == len(got) <= 1.05 * len(set(needed))


def test_a_batch_is_in_flight_together(data, web):
    shard, storage = write(data, "shard", ROW * ROWS), Storage()
    file, local = storage.open(f"{web.url}/shard"), storage.open(f"{data}/shard")
    member, offsets = ArchiveMember(file, "m", 100_000, 4_000_000), range(0, 4_000_000, 40_000)
    web.delay = 0.3
    web.reset()
    with storage.prefetch([(local, 0, 5), *((member, offset, 100) for offset in offsets)]):
        for offset in offsets:
            assert member.read(offset + 7, 50) == shard[100_007 + offset :][:50]
    assert len(web.requests) == len(offsets)
    assert web.peak > 50


def test_ranges_are_not_worked_out_for_local_reads(data):
    expected, storage = write(data, "a"), Storage()
    ranges = iter([(storage.open(f"{data}/a"), 0, 5)])
    with storage.prefetch(ranges):
        assert storage.open(f"{data}/a").read() == expected
    assert len(list(ranges)) == 1


@pytest.mark.parametrize("limit", [None, "1MB", "1GB"])
@pytest.mark.parametrize("ranges", [True, False])
def test_any_mix_of_reads_gives_the_file_s_bytes(data, web, tmp_path, limit, ranges):
    web.ranges, rng = ranges, random.Random(1)
    sizes = [5, 70_000, 900_000] + [3_000_000] * (ranges or limit != "1MB")
    truth = {size: write(data, str(size), size) for size in sizes}
    storage = Storage(cache_dir=limit and tmp_path / "cache", cache_limit=limit)

    def pick():
        offset = rng.randrange(size := rng.choice(sizes))
        return storage.open(f"{web.url}/{size}"), offset, rng.randint(0, min(size - offset, 200_000))

    for _ in range(25):
        planned = [pick() for _ in range(5)]
        with storage.prefetch(planned):
            for file, offset, length in [*planned, pick()]:
                skip = rng.randint(0, length)
                assert file.read(offset + skip, length - skip) == truth[file.size][offset + skip : offset + length]
        file, offset, length = pick()
        stream = file.stream()
        stream.seek(offset)
        assert stream.read(length) == truth[file.size][offset : offset + length]
    assert limit != "1MB" or used(tmp_path / "cache") <= 1_000_000


def test_files_that_are_needed_whole_take_one_request(data, publish):
    with zipfile.ZipFile(data / "a.pt", "w") as archive:
        for name in "abc":
            archive.writestr(name, content(name, 700_000))
    server, url, options = publish()
    with zipfile.ZipFile(Storage(options).open_whole(f"{url}/a.pt").stream()) as archive:
        assert [archive.read(name) for name in "cab"] == [content(name, 700_000) for name in "cab"]
    assert len(server.requests) == 1


def test_a_member_of_an_archive_takes_one_request(data, web):
    shard, storage = write(data, "tar", 3_000_000), Storage()
    member = storage.open(member_path(f"{web.url}/tar", "a.npy", 2_000_000, 50_000))
    web.reset()
    assert member.read(0, 8) + member.read(8, 100) + member.read(108) == shard[2_000_000:2_050_000]
    assert (len(web.requests), web.sent) == (1, 50_000)


def test_a_stream_allocates_no_more_than_its_file_holds(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    assert Storage().open(str(tmp_path / "a")).stream().read(1 << 60) == b"abc"


def test_a_long_stream_reads_ahead(data, web):
    shard = write(data, "long", 34_000_000)
    stream = Storage().open(f"{web.url}/long").stream()
    stream.seek(-10, io.SEEK_END)
    assert stream.read() == shard[-10:]
    stream.seek(0)
    assert b"".join(stream.read(1000) for _ in range(2000)) == shard[:2_000_000]
    assert len(web.requests) < 10
    assert web.sent < 5_000_000


def test_a_second_epoch_makes_no_request_in_any_worker(data, web, tmp_path):
    shard, small = write(data, "shard", ROW * ROWS), write(data, "small", 200_000)
    storage = Storage(cache_dir=tmp_path / "cache")

    def worker(storage, batches):
        epoch(storage, f"{web.url}/shard", shard, batches)
        assert storage.open(f"{web.url}/small").read() == small

    assert run_all(*(partial(worker, storage, shuffled_batches(0)[rank::2]) for rank in (0, 1))) == [0, 0]
    assert web.sent <= 1.1 * (len(shard) + len(small))
    web.reset()
    worker(pickle.loads(pickle.dumps(storage)), shuffled_batches(1))
    assert web.requests == []
    worker(Storage(cache_dir=tmp_path / "cache"), shuffled_batches(2))
    assert (len(web.requests), web.sent) == (2, 2)  # a new run checks the versions


def test_ranges_are_not_cached_without_cache_dir(data, web, tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTPIPES_CACHE_DIR", str(tmp_path / "default"))
    epoch(Storage(), f"{web.url}/shard", write(data, "shard", ROW * ROWS), shuffled_batches(0))
    assert not (tmp_path / "default").exists()


@pytest.mark.parametrize("damage", [lambda path: flip(path, 2_000_000), lambda path: os.truncate(path, 0), os.unlink])
def test_damaged_ranges_are_fetched_again(data, web, tmp_path, damage):
    shard, storage = write(data, "shard", ROW * ROWS), Storage(cache_dir=tmp_path / "cache")
    for seed in range(2):
        epoch(storage, f"{web.url}/shard", shard, shuffled_batches(seed))
        if not seed:
            damage(max(entries(tmp_path / "cache"), key=os.path.getsize))


def test_workers_share_a_cache_that_is_too_small(data, web, tmp_path):
    shards = {name: write(data, name, ROW * ROWS) for name in "ab"}
    storage = Storage(cache_dir=tmp_path / "cache", cache_limit="3MB")

    def worker(seed):
        for name in "abab":
            epoch(storage, f"{web.url}/{name}", shards[name], shuffled_batches(seed))

    assert run_all(*(partial(worker, seed) for seed in range(3))) == [0] * 3
    assert 0 < used(tmp_path / "cache") <= 3_000_000


@pytest.mark.parametrize("cached", [False, True])
def test_a_changed_object_is_never_mixed_in(data, publish, tmp_path, cached):
    old, new = write(data, "shard", 2_000_000), content("new", 2_000_000)
    server, url, options = publish()
    storage = Storage(options, cache_dir=tmp_path / "cache" if cached else None)
    storage.list_folder(url)
    file = storage.open(f"{url}/shard")
    assert file.read(100_000, 10) == old[100_000:100_010]
    server.put(f"{url}/shard", new) if options else (data / "shard").write_bytes(new)
    with pytest.raises(SampleError, match="changed"):
        file.read(500_000, 10)
    for again in (Storage(*storage._settings), storage):
        assert again.open(f"{url}/shard").read(100_000, 10) == new[100_000:100_010]


def test_without_versions_the_cache_serves_one_run(data, web, tmp_path):
    web.versions = False
    for text in (b"old", b"new"):
        (data / "a").write_bytes(text)
        assert Storage(cache_dir=tmp_path / "cache").open(f"{web.url}/a").read() == text


def test_a_server_without_ranges_is_downloaded_from_once(data, web, tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTPIPES_CACHE_DIR", str(tmp_path / "default"))
    web.ranges, shard, storage = False, write(data, "shard", ROW * ROWS), Storage()
    storage.open(f"{web.url}/shard")
    web.reset()
    workers = (partial(epoch, storage, f"{web.url}/shard", shard, shuffled_batches(seed)) for seed in range(3))
    assert run_all(*workers) == [0] * 3
    assert len(web.requests) == len(entries(tmp_path / "default")) == 1
    with pytest.raises(RecipeError, match="cache_limit"):
        Storage(cache_dir=tmp_path / "small", cache_limit="1MB").open(f"{web.url}/shard").read(0, 1)


def test_concurrent_askers_share_one_download(data, web, tmp_path):
    expected, storage = write(data, "a", 2_000_000), Storage(cache_dir=tmp_path / "cache")
    file = storage.open(f"{web.url}/a")
    web.delay = 0.1
    web.reset()

    def worker():
        assert file.stream().read() == expected

    assert run_all(*[worker] * 3) == [0] * 3
    assert len(web.requests) == 1


@pytest.mark.parametrize("ranges", [True, False])
def test_the_source_of_a_derived_file_is_not_cached(data, web, tmp_path, ranges):
    web.ranges, packed, storage = (
        ranges,
        write(data, "packed", 3_000_000),
        Storage(cache_dir=tmp_path / "cache"),
    )
    source = storage.open(f"{web.url}/packed")
    web.reset()

    def make(out):
        for block in iter(partial(source.stream().read, 10_000), b""):
            out.write(block[:1])

    assert storage.derived(source, "firsts", make).read() == packed[::10_000]
    assert len(web.requests) == 1
    assert used(tmp_path / "cache") < 70_000


def test_the_parent_and_forked_workers_read_side_by_side(data, publish):
    shard = write(data, "shard", ROW * ROWS)
    _, url, options = publish()
    read = partial(epoch, Storage(options), f"{url}/shard", shard, shuffled_batches(0, 4)[:2])
    read()
    assert run_all(read, read) == [0, 0]
    read()


def test_each_overlaps_waits_keeps_order_and_nests(data, web, monkeypatch):
    names = [f"{outer}-{inner}" for outer in range(10) for inner in range(10)]
    expected, storage = [write(data, name, 10) for name in names], Storage()
    web.delay = 0.1

    def read_ten(start):
        return storage.each(lambda name: storage.open(f"{web.url}/{name}").read(), names[start:][:10])

    assert [item for ten in storage.each(read_ten, range(0, 100, 10)) for item in ten] == expected
    assert 10 < web.peak <= threads.MAX_THREADS + 1
    here = threading.get_ident()
    assert set(storage.each(lambda start: read_ten(start) and threading.get_ident(), [0, 10])) == {here}
    with pytest.raises(SampleError, match="/first"):
        storage.each(lambda name: storage.open(f"{web.url}/{name}"), ["0-0", "first", "second"])


def test_the_rows_of_a_batch_parse_their_shard_once(data, web):
    shard, storage = write(data, "shard", ROW * ROWS), Storage()
    web.delay = 0.02

    def footer(file):
        return file.read(file.size - 8)

    results = storage.each(lambda url: storage.open(url).parsed(footer), [f"{web.url}/shard"] * 50)
    assert results == [shard[-8:]] * 50
    assert len(web.requests) == 2


def test_blocks_and_each_nest_either_way(data, web):
    shard, storage = write(data, "shard", ROW * ROWS), Storage()
    file, offsets = storage.open(f"{web.url}/shard"), range(100_000, 4_000_000, 200_000)
    expected = [shard[offset : offset + 9] for offset in offsets]
    web.delay = 0.1
    web.reset()
    with storage.prefetch((file, offset, 9) for offset in offsets):
        assert storage.each(lambda offset: file.read(offset, 9), offsets) == expected
    assert len(web.requests) == len(offsets)
    web.reset()
    assert storage.each(lambda offset: read_rows(storage, file, [offset], 9), offsets) == expected
    assert len(web.requests) == len(offsets)
    assert web.peak > 3
