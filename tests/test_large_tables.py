"""Tables that are too large to hold, or to build on every rank."""

import gc
import json
import multiprocessing
import os
import shutil
import struct
import tracemalloc
import weakref

import pyarrow as pa
import pytest

import latentpipes as lp
from latentpipes.plan import table_cache
from latentpipes.stages.sources import manifest
from latentpipes.storage import local
from latentpipes.storage.threads import parallel_map
from tests.helpers import assert_same
from tests.recipes.tools import write_shard
from tests.stages.tools import column, touch


def test_ten_billion_rows_take_no_memory(tmp_path):
    header = json.dumps({"x": {"dtype": "U8", "shape": [10**9, 1], "data_offsets": [0, 10**9]}}).encode()
    for number in range(10):
        with open(tmp_path / f"{number}.safetensors", "wb") as file:
            file.truncate(file.write(struct.pack("<Q", len(header)) + header) + 10**9)  # a sparse file
    tracemalloc.start()
    pipe = lp.safetensors_rows(tmp_path).expect("index", 10**10, shards=10).take(10**10 - 1).load_safetensors("shard")
    loader = lp.Loader(pipe.shuffle(window=2).batch(4))
    loader.seek(len(loader) - 1)
    batch, keys, page = loader.peek(), loader.keys_at(0, len(loader) - 1), pipe._repr_html_()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["row"].tolist() == [key.row for key in keys] and len(keys) == 3 and "0.safetensors#4" in page
    assert peak < 50_000_000


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("count", [5, 6, 100])
def test_counted_rows_give_what_listed_rows_give(window, count, tmp_path):
    for number, rows in enumerate([3, 0, 2, 4]):
        write_shard(tmp_path / f"{number}.safetensors", range(10 * number, 10 * number + rows))
    start = lp.safetensors_rows(tmp_path)
    pipes = [start, start.derive("x", field="row")]  # which makes a column, and so lists the rows
    lazy, listed = (
        lp.Loader(x.take(count).load_safetensors("shard").select("labels", "__key__").shuffle(window)) for x in pipes
    )
    assert_same(list(lazy), list(listed))
    assert lazy.state_dict() == listed.state_dict()


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A folder whose tables count as large, with a file `builds` beside it that gets a byte for each."""
    monkeypatch.setattr(table_cache, "LARGE", 3)
    monkeypatch.setattr(local, "SETTLE_SECONDS", 0)
    monkeypatch.setenv("LATENTPIPES_CACHE_DIR", str(tmp_path / "cache"))
    usual = manifest.read_manifest

    def counted(*arguments, **options):
        with open(tmp_path / "builds", "a") as file:
            file.write(".")
        return usual(*arguments, **options)

    monkeypatch.setattr(manifest, "read_manifest", counted)
    touch(
        tmp_path / "data", "m.jsonl", text="".join(f'{{"id": "{x}", "more": [{n}]}}\n' for n, x in enumerate("abcde"))
    )
    touch(tmp_path / "data", *(f"texts/{x}.txt" for x in "abcd"), text="words")
    return tmp_path / "data"


def paired(data):
    start = lp.read_manifest(data / "m.jsonl", key="id")
    return start.pair("id", root=data / "texts", suffix=".txt", to="text", missing="drop")


def builds(data):
    return len((data.parent / "builds").read_text())


def test_the_builder_keeps_no_copy_of_its_own_until_a_collection(data):
    touch(data, "m.jsonl", text="".join(f'{{"id": "{number:0100}"}}\n' for number in range(1000)))
    gc.collect()
    gc.disable()
    try:
        before = pa.total_allocated_bytes()
        pipe = lp.read_manifest(data / "m.jsonl", key="id")
        assert len(pipe) == 1000 and pa.total_allocated_bytes() - before < 2000
        result = weakref.ref(parallel_map(set, ["ab"])[0])
        assert result() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_a_table_is_built_once_and_again_after_any_change(data):
    first = lp.Loader(paired(data))
    before = pa.total_allocated_bytes()
    with pytest.warns(lp.PipeWarning, match="Dropped 1 of 5"):
        second = lp.Loader(paired(data))
    assert_same(list(second), list(first))
    assert (second.state_dict(), second.stats.missing, builds(data)) == (first.state_dict(), 1, 1)
    assert pa.total_allocated_bytes() - before < 2000
    touch(data, "texts/e.txt")
    assert (len(paired(data)), len(paired(data)), builds(data)) == (5, 5, 2)
    (data / "m.jsonl").write_text((data / "m.jsonl").read_text().replace("[1]", "[11]"))
    assert column(paired(data), "more")[1] == [11] and builds(data) == 3
    assert column(paired(data).filter(lambda row: row["id"] > "c"), "id") == ["d", "e"] and builds(data) == 3
    assert column(paired(data).take(4), "id") == list("abcd") and builds(data) == 4


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_a_folder_that_has_just_changed_is_listed_again(data, monkeypatch):
    monkeypatch.setattr(local, "SETTLE_SECONDS", 1000)
    assert len(paired(data)) == len(paired(data)) == 4 and builds(data) == 2


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_ranks_that_start_together_build_it_once(data):
    ranks = [multiprocessing.get_context("fork").Process(target=lambda: os._exit(len(paired(data)))) for _ in range(4)]
    for rank in ranks:
        rank.start()
    assert [rank.join() or rank.exitcode for rank in ranks] == [4] * 4 and builds(data) == 1


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_losing_the_cached_table_does_no_harm(data):
    pipe = lp.read_manifest(data / "m.jsonl", key="id")
    loader, expected = lp.Loader(pipe, num_workers=1, multiprocessing_context="spawn"), list(lp.Loader(pipe))
    (table,) = (data.parent / "cache").rglob("*.table")
    lp.Storage(cache_limit=100).save_note("note", b"which evicts the rest")
    assert not table.exists()
    assert_same(list(loader), expected)
    loader.close()
    table.write_bytes(b"ARROW1\0\0 cut off")
    assert len(lp.read_manifest(data / "m.jsonl", key="id")) == 5
    shutil.rmtree(data.parent / "cache")
    assert (
        len(
            lp.read_manifest(data / "m.jsonl", key="id", cache_dir=data / "texts/cache").pair(
                "id", root=data / "texts", suffix=".txt", to="x", missing="drop"
            )
        )
        == 4
    )
    assert not (data / "texts/cache").exists()
