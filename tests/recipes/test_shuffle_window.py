"""With a cache much smaller than the data, a window fetches each shard about once an epoch."""

from pathlib import Path

import pytest

import latentpipes as lp
from tests.recipes.tools import numbers_in, write_mds, write_shard
from tests.servers import http_server

SHARDS, ROWS = 16, 8


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture(scope="module", params=["latent_shards", "mds_latents"])
def served(request, tmp_path_factory):
    """The recipe, its server, and the unpacked bytes of a shard."""
    root = tmp_path_factory.mktemp("shards")
    if request.param == "mds_latents":
        write_mds(root, SHARDS * ROWS, width=1024, size_limit=ROWS * 13_000, compression="zstd")
        shard = ROWS * 13_000
    else:
        for number in range(SHARDS):
            rows = range(number * ROWS, (number + 1) * ROWS)
            write_shard(root / f"latents_rank00_shard{number:03}.safetensors", rows, features=1, width=20_000)
        shard = size_of(root) // SHARDS
    assert len(list(root.glob("*shard*"))) == SHARDS
    with http_server(root) as server:
        yield request.param, server, shard


def fetched(loader, server):
    """An epoch's bytes, as a multiple of the data's."""
    server.reset()
    order = [n for batch in loader for n in (numbers_in(batch) if isinstance(batch, dict) else batch[1].tolist())]
    assert sorted(order) == list(range(SHARDS * ROWS)) != order
    return server.sent / size_of(server.folder)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_shard_is_fetched_about_once(served, workers, tmp_path):
    name, server, shard = served
    options = {"cache_dir": tmp_path, "cache_limit": int(4.5 * shard), "batch_size": 4, "num_workers": workers}
    loader = lp.load_recipe(name, data_dir=server.url, shuffle_window=2, **options)
    for _ in range(2):
        assert 0.6 < fetched(loader, server) < 1.2
        assert size_of(tmp_path) <= options["cache_limit"] + workers * shard
    loader.close()
    if name == "mds_latents" and not workers:  # rows of safetensors come by range in any order
        assert fetched(lp.load_recipe(name, data_dir=server.url, **options), server) > 3


def test_a_cache_too_small_for_the_window_is_refused_at_start(served, tmp_path):
    name, server, shard = served
    with pytest.raises(lp.RecipeError, match=r"window of 4 shards"):
        lp.load_recipe(name, data_dir=server.url, shuffle_window=4, cache_dir=tmp_path, cache_limit=3 * shard)
    if name == "mds_latents":
        with pytest.raises(lp.RecipeError, match="one shard"):
            lp.load_recipe(name, data_dir=server.url, cache_dir=tmp_path, cache_limit=shard // 2)


def test_buckets_across_shards_and_data_without_shards_are_refused_at_start(dataset):
    by_row = lp.recipes.latent_shards(dataset("latent_shards")).batch(2, by="row").shuffle(window=2)
    with pytest.raises(lp.RecipeError, match="each shard in one bucket"):
        lp.Loader(by_row)
    with pytest.raises(lp.RecipeError, match="needs shards"):
        lp.load_recipe("mochi_latents", data_dir=dataset("mochi_latents"), shuffle_window=2)
