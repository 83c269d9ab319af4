from collections import Counter

import numpy as np
import pytest
import torch
from streaming import Stream, StreamingDataset
from streaming.base.util import merge_index

import latentpipes as lp
from tests.helpers import assert_same
from tests.plain import MdsLatents
from tests.recipes.tools import in_order, numbers_in, plain_batch, snapshot, whole, write_mds
from tests.servers import http_server

NAME = "mds_latents"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Samples 0 to 11, and 100 to 105 of another shape."""
    root = tmp_path_factory.mktemp("streams")
    return [write_mds(root / "a", 12, size_limit=2048), write_mds(root / "b", 6, first=100, frames=3)]


@pytest.mark.parametrize(
    "weights",
    [
        {},
        {"proportion": [1, 2]},
        {"proportion": [0.25, 0.75], "epoch_size": 40},
        {"repeat": [0.5, 2.5]},
        {"repeat": 2},
        {"choose": [5, 13]},
        {"repeat": [2, None], "choose": [None, 4]},
        {"epoch_size": 9},
    ],
    ids=str,
)
def test_an_epoch_draws_from_each_folder_what_streaming_draws(weights, folders):
    each = {key: np.broadcast_to(value, 2).tolist() for key, value in weights.items() if key != "epoch_size"}
    streams = [Stream(local=str(path), **{key: each[key][n] for key in each}) for n, path in enumerate(folders)]
    theirs = StreamingDataset(streams=streams, epoch_size=weights.get("epoch_size"), batch_size=1)
    steps = [numbers_in(batch) for batch in lp.load_recipe(NAME, data_dir=folders, batch_size=4, **weights)]
    assert all(len({number // 100 for number in step}) == 1 for step in steps)
    counts = Counter(number for step in steps for number in step)
    for stream, numbers in zip(theirs.streams, (range(12), range(100, 106)), strict=True):
        drawn = [counts[number] for number in numbers]
        assert sum(drawn) == stream.choose and max(drawn) - min(drawn) <= 1


def test_without_per_stream_a_batch_mixes_folders(folders, tmp_path):
    alike = write_mds(tmp_path / "alike", 6, first=200)
    batch = whole(NAME, [folders[0], alike], per_stream=False)
    assert sorted(numbers_in(batch)) == [*range(12), *range(200, 206)]
    with pytest.raises(lp.SampleError, match=r"\[4, 3, 2, 2\]"):
        whole(NAME, folders, per_stream=False)


def test_dtype_null_keeps_float32_and_the_mask_is_still_bool(dataset):
    assert_same(whole(NAME, dataset(NAME), dtype=None), plain_batch(MdsLatents(dataset(NAME), dtype=torch.float32)))


def test_columns_of_other_names_and_further_columns(tmp_path):
    array = np.array([0, 2] * 5, np.float32)
    renamed = ["latents", "latents_cond", "prompt_embeds", "pooled_prompt_embeds", "prompt_attention_mask"]
    extra = {f"my_{name}": ("ndarray", array) for name in renamed} | {"text": ("str", "ü"), "mp4": ("bytes", b"\0a")}
    params = {f"{name}_key": f"my_{name}" for name in renamed} | {"caption_key": "text", "video_key": "mp4"}
    expected = {f"my_{name}": torch.tensor([[0, 2] * 5] * 2, dtype=torch.bfloat16) for name in renamed}
    expected["my_prompt_attention_mask"] = expected["my_prompt_attention_mask"].bool()
    batch = whole(NAME, write_mds(tmp_path / "a", 2, extra=extra), **params)
    assert_same(batch, expected | {"text": ["ü"] * 2, "mp4": [b"\0a"] * 2})
    with pytest.raises(lp.PipeError, match="Did you mean 'my_latents'"):
        whole(NAME, tmp_path / "a", latents_key="my_latent")


def test_other_columns_are_not_read(tmp_path):
    write_mds(tmp_path / "a", 4, extra={"original": ("bytes", bytes(2_000_000))})
    with http_server(tmp_path) as server:
        assert numbers_in(whole(NAME, f"{server.url}/a")) == [0, 1, 2, 3]
    assert server.sent < 400_000


@pytest.mark.parametrize("compression", ["zstd", "gz", "br", "bz2", "snappy"])
def test_compressed_shards_are_unpacked_outside_the_dataset(compression, folders, tmp_path):
    packed = write_mds(tmp_path / "packed", 12, size_limit=2048, compression=compression)
    before = snapshot(packed)
    assert_same(in_order(NAME, packed, batch_size=5), in_order(NAME, folders[0], batch_size=5))
    assert snapshot(packed) == before


def test_a_merged_index(tmp_path):
    for first in (0, 3):
        write_mds(tmp_path / f"part{first}", 3, first=first)
    with pytest.raises(lp.PipeError, match="part0"):
        whole(NAME, tmp_path)
    merge_index(str(tmp_path), keep_local=True)
    assert sorted(numbers_in(whole(NAME, tmp_path))) == list(range(6))
