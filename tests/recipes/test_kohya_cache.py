"""What sd-scripts does with its folders and caches."""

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
