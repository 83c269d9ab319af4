"""The models that Automodel's sample data does not cover."""

import json

import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.recipes.tools import all_keys, in_order, whole

NAME = "automodel_cache"


def write(root, contents, source="video_path"):
    """Samples 2n and 2n + 1 come from one file."""
    (root / "64x64").mkdir()
    records = [{"cache_file": f"out/64x64/{n}.pt", source: f"/raw/{n // 2}"} for n in range(len(contents))]
    for n, content in enumerate(contents):
        torch.save(content | {"prompt": f"take {n}", "deterministic_latents": True}, root / f"64x64/{n}.pt")
    (root / "metadata_shard_0000.json").write_text(json.dumps(records, indent=2))
    (root / "metadata.json").write_text(
        json.dumps({"shards": ["metadata_shard_0000.json"], "total_items": len(records)})
    )


def test_sound_and_second_texts_are_read_and_split_by_source(tmp_path):
    shapes = {"video_latents": (4, 2, 2, 2), "text_embeddings": (3, 4), "text_mask": (3,), "text_embeddings_2": (5, 4)}
    shapes |= {"text_mask_2": (5,), "audio_text_embeddings": (3, 2)}
    contents = [{key: torch.rand(1, *shape) for key, shape in shapes.items()} for _ in range(16)]
    for n, content in enumerate(contents):
        content["audio_latents"] = torch.rand(1, 8, 5 + (n > 1), 16)
    write(tmp_path, [content | {"image_embeds": None} for content in contents])
    batch = min(in_order(NAME, tmp_path, batch_size=16, trainer_keys=True), key=lambda x: len(x["prompt"]))
    expected = {key: torch.cat([contents[0][key], contents[1][key]]) for key in contents[0]}
    assert_same(batch, expected | {"prompt": ["take 0", "take 1"], "data_type": "video"})
    held_out = all_keys(lp.load_recipe(NAME, data_dir=tmp_path, split="val", val_fraction=0.5))
    assert held_out and len(held_out) == 2 * len({int(key.rpartition("/")[2][:-3]) // 2 for key in held_out})


def test_the_text_of_images_is_padded_on_the_right(tmp_path):
    contents = [
        {"latent": torch.rand(4, 2, 2), "prompt_embeds": torch.rand(1, n, 4), "pooled_prompt_embeds": torch.rand(1, 6)}
        for n in (3, 9)
    ]
    write(tmp_path, [content | {"crop_offset": (n, 7)} for n, content in enumerate(contents)], "image_path")
    text = [torch.nn.functional.pad(x["prompt_embeds"], (0, 0, 0, 16 - x["prompt_embeds"].shape[1])) for x in contents]
    expected = {
        "image_latents": torch.stack([x["latent"] for x in contents]),
        "text_embeddings": torch.cat(text),
        "text_embeddings_mask": torch.arange(16) < torch.tensor([[3], [9]]),
        "pooled_prompt_embeds": torch.cat([x["pooled_prompt_embeds"] for x in contents]),
        "crop_offset": torch.tensor([[0, 7], [1, 7]]),
        "prompt": ["take 0", "take 1"],
    }
    assert_same(whole(NAME, tmp_path, num_workers=1), expected)


def test_caches_that_a_later_run_left_out_of_the_metadata_are_named(copy_of):
    root = copy_of(NAME)
    index = root / "metadata.json"
    stated = json.loads(index.read_text())
    index.write_text(json.dumps(stated | {"shards": stated["shards"][1:]}))
    with pytest.raises(lp.SampleError, match=r"metadata\.json.*10 samples.* 8"):
        len(lp.recipes.automodel_cache(root))
    index.write_text(json.dumps({"shards": stated["shards"][1:], "total_items": 8}))
    with pytest.raises(lp.RecipeError, match=r"2 data files.*\.meta"):
        len(lp.recipes.automodel_cache(root))
