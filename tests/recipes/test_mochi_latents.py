import os
import shutil

import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.plain import MochiLatents
from tests.recipes.tools import all_keys, in_order, plain_batch, whole

NAME = "mochi_latents"


def write(videos, captions, stem, value, logvar=-200.0, endings=(".latent.pt", ".embed.pt"), **options):
    """A sample whose mean and features are all `value`."""
    moments = {"mean": torch.full((1, 2, 1, 4, 4), float(value)), "logvar": torch.full((1, 2, 1, 4, 4), logvar)}
    caption = {"y_feat": [torch.full((1, 3, 4), float(value))], "y_mask": [torch.ones(1, 3, dtype=torch.bool)]}
    for folder, ending, content in zip((videos, captions), endings, (moments, caption), strict=True):
        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, folder / f"{stem}{ending}", **options)


def values(data_dir, **options):
    batch = whole(NAME, data_dir, **options)
    latents, captions = (batch[key].flatten(1)[:, 0].round().tolist() for key in ("z_0", "y_feat"))
    assert latents == captions
    return latents


def test_floats_are_bfloat16_by_default(dataset):
    batch, plain = whole(NAME, dataset(NAME)), plain_batch(MochiLatents(dataset(NAME)))
    assert batch.pop("z_0").dtype == torch.bfloat16
    assert_same(batch, {"y_feat": plain["y_feat"].bfloat16(), "y_mask": plain["y_mask"]})


def test_any_name_is_a_sample_in_sorted_order_and_only_its_ending_is_replaced(tmp_path):
    stems = ["Z", "a b", "a.latent.pt.v2", "b[1]", "c.latent.pt/videos/x", "videos", "видео/動画"]
    for value in (3, 0, 6, 2, 5, 1, 4):
        write(tmp_path / "videos", tmp_path / "captions", stems[value], value)
    assert values(tmp_path / "videos") == list(range(7))


def test_hidden_files_are_no_samples_and_links_are_followed(tmp_path):
    videos = tmp_path / "videos"
    for value, stem in enumerate(["a", "._a", ".ipynb_checkpoints/a", "../other/b", "../file"]):
        write(videos, videos, stem, value)
    os.symlink(tmp_path / "other", videos / "linked")
    os.symlink(videos, tmp_path / "other/loop")
    for ending in (".latent.pt", ".embed.pt"):
        os.symlink(tmp_path / f"file{ending}", videos / f"z{ending}")
    assert values(videos) == [0, 3, 4]


def test_the_spelling_of_the_folder_changes_nothing(dataset, monkeypatch):
    videos = dataset(NAME)
    monkeypatch.chdir(videos)
    for spelling in (f"{videos}/", f"{videos}//", ".", "./", "../videos", f"{videos}/part0/.."):
        assert_same(whole(NAME, spelling), whole(NAME, videos))


def test_captions_elsewhere_and_other_endings(tmp_path):
    write(tmp_path / "videos", tmp_path / "text", "x/a", 5, endings=("[v].pt", "_t5.pt"))
    write(tmp_path / "unused", tmp_path / "captions", "x/a", 6, endings=("[v].pt", "_t5.pt"))
    options = {"file_extension": "[v].pt", "caption_extension": "_t5.pt", "caption_dir": f"{tmp_path}/text/"}
    assert values(tmp_path / "videos", **options) == [5]


def test_the_log_variance_is_not_clamped(tmp_path):
    write(tmp_path, tmp_path, "a", 0, logvar=60.0)
    assert whole(NAME, tmp_path)["z_0"].float().std() > 1e12


def test_files_saved_from_cuda_and_in_the_old_format_load(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        write(tmp_path, tmp_path, "a", 1)
        write(tmp_path, tmp_path, "b", 2, _use_new_zipfile_serialization=False)
    assert all(b"cuda:3" in path.read_bytes() for path in tmp_path.iterdir())
    assert values(tmp_path) == [1, 2]


def test_caption_dropout_zeroes_features_and_mask_of_single_samples(dataset):
    kept = whole(NAME, dataset(NAME))
    loader = lp.load_recipe(NAME, data_dir=dataset(NAME), caption_dropout=0.3, batch_size=10, shuffle=False)
    batches = [batch for _ in range(30) for batch in loader]
    assert_same(batches[0]["z_0"], kept["z_0"])
    dropped = torch.stack([~batch["y_mask"].any(1) for batch in batches])
    for batch, gone in zip(batches, dropped, strict=True):
        assert not batch["y_feat"][gone].any()
        assert_same([batch[key][~gone] for key in ("y_feat", "y_mask")], [kept[k][~gone] for k in ("y_feat", "y_mask")])
    assert 0.2 < dropped.float().mean() < 0.4 and len(dropped.unique(dim=0)) > 20


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "caption_dropout": 0.5}, {"dtype": None, "device": "cpu"}])
def test_conditioning_holds_the_batchs_own_tensors(options, dataset):
    batch = whole(NAME, dataset(NAME), conditioning=True, **options)
    assert_same(batch["conditioning"], {"cond": {key: [batch[key]] for key in ("y_feat", "y_mask")}})
    assert all(alias.data_ptr() == batch[key].data_ptr() for key, (alias,) in batch["conditioning"]["cond"].items())


def test_missing_captions_are_listed_together_at_start_or_dropped(copy_of):
    videos = copy_of(NAME)
    shutil.rmtree(videos.parent / "captions/part1")
    with pytest.raises(lp.SampleError, match="5 of 10") as caught:
        lp.load_recipe(NAME, data_dir=videos)
    assert all(f"captions/part1/clip_0000{number}.embed.pt" in str(caught.value) for number in (1, 3, 5, 7, 9))
    with pytest.warns(lp.PipeWarning, match="5 of 10"):
        loader = lp.load_recipe(NAME, data_dir=videos, missing="drop", shuffle=False)
    assert loader.stats.missing == 5 and all_keys(loader) == [f"part0/clip_0000{n}.latent.pt" for n in (0, 2, 4, 6, 8)]


def test_unequal_shapes_name_both_samples(copy_of):
    videos = copy_of(NAME)
    write(videos, videos.parent / "captions", "part0/clip_00002", 0)
    with pytest.raises(lp.SampleError) as caught:
        in_order(NAME, videos, batch_size=2)
    assert all(text in str(caught.value) for text in ("clip_00000", "clip_00002", "[1, 2, 1, 4, 4]", "batch(by="))


def test_a_slice_out_of_range_names_the_file(dataset):
    too_long = {"narrow": {"fields": "z_0", "dim": 2, "length": 4}}
    with pytest.raises(lp.SampleError, match=r"clip_00000\.latent\.pt.*out of range"):
        in_order(NAME, dataset(NAME), extra_stages=[too_long])
