"""What sd-scripts does with its folders and caches."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.recipes.kohya_cache import kohya_cache
from tests.helpers import assert_same
from tests.plain import KohyaCache
from tests.recipes.tools import all_keys


def cache(path, value=0, sizes=((4, 6),), image=True, **more):
    """`path` ends with the model, or for the older name with nothing. The latents are full of `value`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {}
    for height, width in sizes:
        latents = np.full((4, height, width), value, np.float32)
        stored = {"latents": latents, "original_size": [70, 80], "crop_ltrb": [9.0, 1.0, 37.5, 32.0], **more}
        ending = f"_{height}x{width}" * path.name.endswith(("flux", "hi"))
        arrays |= {key + ending: array for key, array in stored.items()}
    np.savez(f"{path}.npz", **arrays)
    if image:
        path.with_name(path.name.partition("_0070x")[0] + ".png").touch()


def column(root, name="latents", **params):
    pipe = kohya_cache(root, **params)
    values = [pipe[row][name] for row in range(len(pipe))]
    return [int(value.mean()) for value in values] if name == "latents" else values


def test_folders_give_repeats_and_captions(tmp_path):
    for stem in ("3_red_kite/a", "3_red_kite/b", "1/c", "0_off/d", "spare/e"):
        cache(tmp_path / f"{stem}_0070x0080_sdxl")
    (tmp_path / "3_red_kite/a.txt").write_text("first line \nsecond line\n")
    with pytest.raises(lp.RecipeError, match=r"leaves out spare\..*ignore="):
        kohya_cache(tmp_path)
    loader = lp.load_recipe("kohya_cache", data_dir=tmp_path, batch_size=2, ignore=["spare"])
    assert len(kohya_cache(tmp_path, repeats=False, ignore="sp*/")) == 3
    assert Counter(all_keys(loader)) == {"3_red_kite/a": 3, "3_red_kite/b": 3, "1/c": 1}
    assert Counter(x for batch in loader for x in batch["captions"]) == {"first line": 3, "red_kite": 3, "": 1}
    (tmp_path / "spare/e.caption").write_text("older ending")
    assert column(tmp_path / "spare", "captions") == ["older ending"]


def test_which_cache_counts(tmp_path):
    folder = tmp_path / "1_x"
    cache(folder / "a_0070x0080_sdxl", 1)
    cache(folder / "a", 2)
    cache(folder / "a_0001_0070x0080_sdxl", 3)
    assert column(tmp_path) == [2, 3]
    cache(folder / "a_0070x0080_flux", 4)
    with pytest.raises(lp.RecipeError, match="flux and sdxl"):
        column(tmp_path)
    with pytest.raises(lp.SampleError, match=r"a_0001_<width>x<height>_flux\.npz"):
        column(tmp_path, model="flux")
    (folder / "a_0001.png").unlink()
    assert column(tmp_path, model="flux") == [4]
    assert lp.check("kohya_cache", data_dir=tmp_path, model="flux", num_workers=0).problems == []
    with pytest.warns(lp.PipeWarning, match="a_0001_0070x0080_sdxl.npz, have no image"):
        assert column(tmp_path, model="sdxl") == [2]
    (folder / "a.png").unlink()
    assert column(tmp_path, model="sdxl") == [2, 3]
    cache(folder / "a_0070x0090_flux", image=False)
    with pytest.raises(lp.RecipeError, match="are for one image"):
        column(tmp_path, model="flux")


def test_several_resolutions_in_a_file(tmp_path):
    cache(tmp_path / "1_x/a_0070x0080_flux", sizes=[(4, 4), (8, 6), (16, 16)])
    assert kohya_cache(tmp_path, resolution=64).buckets == {(4, 8, 6): 1}
    assert kohya_cache(tmp_path, resolution=128)[0]["latents"].shape == (4, 16, 16)
    for resolution in (None, 16):
        with pytest.raises(lp.SampleError, match=r"_flux\.npz.*32 x 32 and 64 x 48 and 128 x 128"):
            column(tmp_path, resolution=resolution)


def test_a_flip_moves_the_crop_and_the_mask(tmp_path):
    mask = np.linspace(0, 1, 32 * 48, dtype=np.float32).reshape(32, 48)
    cache(tmp_path / "20_x/a_0070x0080_sdxl", latents_flipped=np.ones((4, 4, 6), np.float32), alpha_mask=mask)
    batch = lp.load_recipe("kohya_cache", data_dir=tmp_path, flip=True, alpha_mask=True, batch_size=20).peek()
    assert 3 < batch["flippeds"].sum() < 17
    for row, flipped in enumerate(batch["flippeds"].tolist()):
        assert batch["latents"][row].unique().tolist() == [flipped]
        assert batch["crop_top_lefts"][row].tolist() == [1, 10 if flipped else 9]
        assert np.array_equal(batch["alpha_masks"][row], mask[:, ::-1] if flipped else mask)
    assert (batch["original_sizes_hw"][0].tolist(), batch["target_sizes_hw"][0].tolist()) == ([80, 70], [32, 48])
    cache(tmp_path / "20_x/a_0070x0080_sdxl")
    assert_same(kohya_cache(tmp_path, alpha_mask=True)[0]["alpha_masks"], torch.ones(32, 48))
    with pytest.raises(lp.SampleError, match=r"latents_flipped.*flip_aug"):
        column(tmp_path, flip=True)


def test_flipped_samples_equal_the_plain_loaders(dataset):
    pipe = kohya_cache(root := dataset("kohya_cache"), flip=True)
    samples = [pipe[row] for row in range(10)]
    assert {sample["flippeds"] for sample in samples} == {False, True}
    for sample in samples:
        sample["flippeds"] = torch.tensor(sample["flippeds"])
        plain = KohyaCache(root, bool(sample["flippeds"]))
        assert_same(sample, next(x for x in plain if x["captions"] == sample["captions"]))


def test_text_outputs_of_any_length_are_padded(tmp_path):
    for stem, length in {"a": 2, "b": 3}.items():
        cache(tmp_path / f"1_x/{stem}_0070x0080_hi")
        np.savez(tmp_path / f"1_x/{stem}_hi_te.npz", vlm_embed=np.ones((length, 5)), vlm_mask=np.ones(length, int))
    batch = lp.Loader(kohya_cache(tmp_path).batch(2)).peek()
    assert (batch["vlm_mask"].tolist(), batch["vlm_embed"].shape) == ([[1, 1, 0], [1, 1, 1]], (2, 3, 5))
    assert "vlm_embed" not in kohya_cache(tmp_path, text_outputs=False)[0]


def add_sized_keys(path, value, *sizes):
    """Cache an SD or SDXL image again, as sd-scripts does now: the keys that were there stay."""
    arrays = dict(np.load(path)) if path.exists() else {}
    for height, width in sizes:
        stored = {"latents": np.full((4, height, width), value, "f4"), "original_size": [70, 80], "crop_ltrb": [0] * 4}
        arrays |= {f"{key}_{height}x{width}": array for key, array in stored.items()}
    np.savez(path, **arrays)


def test_sized_keys_win_over_the_bare_ones_that_stay(tmp_path):
    for stem, size in {"bare": (8, 8), "again": (8, 8), "other_bucket": (8, 8), "smaller": (8, 8)}.items():
        cache(tmp_path / f"{stem}_0070x0080_sdxl", 1, [size])
    (tmp_path / "new.png").touch()
    for stem, size in {"again": (8, 8), "new": (8, 8), "other_bucket": (6, 10), "smaller": (4, 4)}.items():
        add_sized_keys(tmp_path / f"{stem}_0070x0080_sdxl.npz", 2, size)
    assert column(tmp_path) == [2, 1, 2, 2, 2]
    assert column(tmp_path, resolution=64) == [2, 1, 2, 2, 1]


def test_an_epoch_has_each_resolution_and_a_split_keeps_them_together(tmp_path):
    for number in range(12):
        cache(tmp_path / f"2_x/{number}_0070x0080_flux", number, [(4, 4), (8, 8), (16, 16)][: 3 if number else 1])
    pipe = kohya_cache(tmp_path, resolution=[32, 128])
    assert pipe.buckets == {(4, 4, 4): 24, (4, 16, 16): 22}
    train, val = (set(pipe.split(side, 0.5).table["stem"].to_pylist()) for side in ("train", "val"))
    assert train and val and not train & val


@pytest.mark.parametrize("name", ["meta_lat.json", "metadata.jsonl"])
@pytest.mark.parametrize("key", ["{}", "{}.png", "/other/machine/{}.png", "D:\\set\\{}.PNG"])
def test_captions_in_a_metadata_file(tmp_path, name, key):
    records = {"a.1": {"caption": "a kite", "tags": "red, sky"}, "sea/a.1": {"tags": "boat"}, "gone": {"caption": "x"}}
    cache(tmp_path / "a.1_0070x0080_sdxl"), cache(tmp_path / "sea/a.1_0070x0080_sdxl")
    lines = "".join(json.dumps({"image_path": key.format(stem)} | x) + "\n" for stem, x in records.items())
    whole = json.dumps({key.format(stem): x for stem, x in records.items()})
    (tmp_path / name).write_text(lines if name.endswith("l") else whole)
    assert column(tmp_path, "captions") == ["a kite,red, sky", "boat"]
    cache(tmp_path / "new_0070x0080_sdxl")
    with pytest.raises(lp.SampleError, match=rf"{name} is missing.*sample new"):
        column(tmp_path)


def test_two_sources_of_captions_need_a_choice(tmp_path):
    cache(tmp_path / "a_0070x0080_sdxl")
    for name in ("meta_cap.json", "meta_lat.json"):
        (tmp_path / name).write_text(json.dumps({"a": {"caption": name}}))
    with pytest.raises(lp.RecipeError, match=r"meta_cap\.json and meta_lat\.json.*`metadata`"):
        column(tmp_path)
    (tmp_path / "a.txt").write_text("beside")
    assert column(tmp_path, "captions", metadata="meta_lat.json") == ["meta_lat.json"]
    assert column(tmp_path, "captions", caption_extension=".txt") == ["beside"]
    (tmp_path / "meta_cap.json").write_text('{"a": {"caption": ')
    with pytest.raises(lp.RecipeError, match=r"meta_cap\.json is not metadata"):
        column(tmp_path, metadata="meta_cap.json")


def test_caption_options_and_regularisation(tmp_path):
    for stem in ("img/60_dog/a", "img/1_cat/a", "reg/1_animal/a", "reg/1_animal/b"):
        cache(tmp_path / f"{stem}_0070x0080_sdxl")
    (tmp_path / "img/60_dog/a.txt").write_text("sks, a, b\nsecond line")
    (tmp_path / "img/1_cat/a.caption").write_text("a cat")

    def epoch(**params):
        batch = lp.load_recipe("kohya_cache", data_dir=tmp_path, batch_size=200, **params).peek()
        assert batch["is_reg"].sum() == 61 == len(batch["is_reg"]) / 2
        return set(batch["captions"]) - {"a cat", "animal"}

    assert epoch() == {"sks, a, b"}
    assert epoch(caption_lines="random", caption_dropout=0.2) == {"sks, a, b", "second line", ""}
    assert epoch(shuffle_tags=True, keep_tags=1, tag_dropout=0.4) == {
        "sks",
        "sks, a",
        "sks, b",
        "sks, a, b",
        "sks, b, a",
    }
    np.savez(tmp_path / "img/60_dog/a_te_outputs.npz", pool2=np.ones(2))
    with pytest.raises(lp.RecipeError, match="text_outputs=False"):
        epoch(shuffle_tags=True)


def test_two_images_cannot_share_a_cache(tmp_path):
    cache(tmp_path / "a_0070x0080_sdxl")
    (tmp_path / "a.jpg").touch()
    with pytest.raises(lp.RecipeError, match=r"a\.jpg and a\.png"):
        column(tmp_path)
    assert column(tmp_path, ignore="a.jpg") == [0]


def test_validation_has_no_repeats(tmp_path):
    for number in range(12):
        cache(tmp_path / f"3_dog/{number}_0070x0080_sdxl")
    train, val = (kohya_cache(tmp_path).split(side, 0.5) for side in ("train", "val"))
    assert len(train) == 3 * len(train.table) and len(val) == len(val.table) == 12 - len(train.table)
    assert len(val.weight("repeats")) == 3 * len(val)
    cache(tmp_path / "2_val/a_0070x0080_sdxl")
    assert len(kohya_cache(tmp_path).split("val")) == 1
