"""A cache does not shrink silently where the files that are left show that a latent or a shard is gone."""

import shutil

import numpy as np
import pytest

import latentpipes as lp
from tests.recipes.test_accounting import keys_of, write_tar
from tests.recipes.test_kohya_cache import cache
from tests.recipes.test_neighbours import write_keys
from tests.recipes.tools import write_shard


def assert_noticed(name, data_dir, file, ignore):
    """Delete `file`, and test the error and each way to go on without it."""
    expected = keys_of(lp.load_pipe(name, data_dir=data_dir, ignore=ignore))
    file.unlink()
    with pytest.raises(lp.SampleError, match=rf"{file.name}.*missing='drop'"):
        len(lp.load_pipe(name, data_dir=data_dir))
    assert keys_of(lp.load_pipe(name, data_dir=data_dir, ignore=ignore)) == expected
    with pytest.warns(lp.PipeWarning, match=file.name):
        assert keys_of(lp.load_pipe(name, data_dir=data_dir, missing="drop")) == expected
    lp.check(name, data_dir=data_dir, num_workers=0).write(report := data_dir.parent / "bad.jsonl")
    with pytest.warns(lp.PipeWarning, match=r"bad\.jsonl"):
        assert keys_of(lp.load_pipe(name, data_dir=data_dir, exclude=report)) == expected


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mochi_latents", "part1/clip_00009.latent.pt"),
        ("repa_moments", "vae-sd/00000/img-mean-std-00000009.npy"),
        ("diffsynth_cache", "1/0.pth"),
        ("diffsynth_cache", "0/2.pth"),
        ("webdataset_latents", "00001.tar"),
    ],
)
def test_a_deleted_file_is_named(name, file, copy_of):
    data_dir = copy_of(name)
    assert_noticed(name, data_dir, data_dir / file, file.removeprefix("vae-sd/"))


def test_moments_without_labels_are_numbered(copy_of):
    root = copy_of("repa_moments") / "vae-sd"
    (root / "dataset.json").write_text('{"labels": null}')
    assert_noticed("repa_moments", root, root / "00000/img-mean-std-00000004.npy", "*04.npy")


@pytest.mark.parametrize("gone", ["rank00_shard001", "rank01_shard000", "rank02_shard000"])
def test_shards_by_rank(gone, tmp_path):
    for rank, count in enumerate([3, 1, 2]):
        for number in range(count):
            write_shard(tmp_path / f"data/latents_rank{rank:02}_shard{number:03}.safetensors", [rank])
    assert_noticed("latent_shards", tmp_path / "data", tmp_path / f"data/latents_{gone}.safetensors", f"*{gone}*")


@pytest.mark.parametrize(
    "names",
    ["00007 00008", "2019 2021", "000000 001000 002000", "a/000 a/002 b/001 b/003", "a-000 a-001 b-000"],
)
def test_tars_whose_numbers_show_no_gap(names, tmp_path):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_tar(tmp_path / f"{name}.tar")
    assert len(lp.recipes.webdataset_latents(tmp_path)) == len(names.split())


def test_tars_that_are_chosen_may_have_gaps(copy_of):
    root = copy_of("webdataset_latents")
    (root / "00001.tar").unlink()
    assert len(lp.recipes.webdataset_latents(root, "0000[02].tar")) == len(
        lp.recipes.webdataset_latents(root / "0000{0,2}.tar")
    )


def test_an_embedding_that_belongs_to_no_clip_can_be_ignored(copy_of):
    videos = copy_of("mochi_latents")
    shutil.copy(next(videos.parent.rglob("*.embed.pt")), videos.parent / "captions/empty.embed.pt")
    assert len(lp.recipes.mochi_latents(videos, ignore="empty.*")) == 10


def test_musubi_caches_the_text_of_short_videos_but_a_latent_of_every_image(copy_of, tmp_path):
    videos = copy_of("musubi_cache", "videos")
    write_keys(videos / "short_wan_te.safetensors", ["t5_float32"])
    assert len(lp.recipes.musubi_cache(videos)) == 10
    (root := tmp_path / "images").mkdir()
    for stem in "ab":
        write_keys(root / f"{stem}_0640x0480_qi.safetensors", ["latents_1x2x3_float32"])
        write_keys(root / f"{stem}_qi_te.safetensors", ["t5_float32"])
    assert len(lp.recipes.musubi_cache(root, ignore="b_0640x0480_qi.safetensors")) == 1
    (root / "b_0640x0480_qi.safetensors").unlink()
    with pytest.raises(lp.SampleError, match=r"b_<width>x<height>_qi\.safetensors.*text"):
        len(lp.recipes.musubi_cache(root))
    assert len(lp.recipes.musubi_cache(root, ignore="b_*")) == 1


def test_kohya_text_outputs_without_a_latent_or_images(tmp_path):
    for stem in "ab":
        cache(tmp_path / f"1_x/{stem}_0070x0080_flux", image=False)
        np.savez(tmp_path / f"1_x/{stem}_flux_te.npz", t5_out=np.ones(2))
    (tmp_path / "1_x/b_0070x0080_flux.npz").unlink()
    with pytest.raises(lp.SampleError, match=r"b_<width>x<height>_flux\.npz"):
        len(lp.recipes.kohya_cache(tmp_path))
    (tmp_path / "1_x/a.png").touch()  # so b.png was deleted too
    assert len(lp.recipes.kohya_cache(tmp_path)) == 1
