"""Recipes whose datasets have a folder for each split."""

import pytest

import latentpipes as lp


@pytest.mark.parametrize("recipe", ["image_caption", "mds_latents"])
def test_split_picks_the_folder(recipe, tmp_path):
    sizes = {}
    for name, samples in (("train", 12), ("validation", 4)):
        made = lp.synthesize(recipe, tmp_path / f"made_{name}", samples)
        sizes[name] = len(lp.load_pipe(recipe, data_dir=made))
        (tmp_path / "data").mkdir(exist_ok=True)
        made.rename(tmp_path / "data" / name)

    def count(split, **options):
        return len(lp.load_pipe(recipe, data_dir=tmp_path / "data", split=split, **options))

    assert (count("train"), count("val")) == (sizes["train"], sizes["validation"])
    assert sum(count(side, val_fraction=0.5, split_of="train") for side in ("train", "val")) == sizes["train"]
    for options in ({"split": "test"}, {"split": "val", "val_fraction": 0.5}):
        with pytest.raises(lp.RecipeError, match="train, validation"):
            count(**options)
