"""What the two layouts have beyond their sample data, against what each project's own loader does."""

import shutil

import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

import latentpipes as lp
from latentpipes.tools.preview.cards import cards_of
from tests.helpers import assert_same
from tests.recipes.tools import in_order, whole


def test_ltx_keeps_portrait_and_landscape_apart(dataset):
    root = dataset("ltx_precomputed")
    assert lp.recipes.ltx_precomputed(root / ".precomputed").buckets == {(3, 8, 12): 8, (3, 12, 8): 2}
    assert sorted(batch["height"].tolist() for batch in in_order("ltx_precomputed", root, batch_size=10)) == [
        [8] * 8,
        [12] * 2,
    ]


def test_ltx_as_its_trainer_reads_it(copy_of):
    root = copy_of("ltx_precomputed") / ".precomputed"
    folders = {"latents": "latents", "conditions": "conditions", "ref_latents": "reference_latents"}
    shutil.copytree(root / "latents", root / "reference_latents")
    for path in (root / "reference_latents").rglob("*.pt"):
        torch.save({"latents": -torch.load(path)["latents"][:7]}, path)
    samples = [
        {key: torch.load(root / folder / f"videos/clip_{n:05}.pt") for key, folder in folders.items()} for n in range(3)
    ]
    batch = whole("ltx_precomputed", root, limit=3, references="reference_latents", trainer_keys=True)
    assert_same(batch, default_collate(samples))


def test_ltx_s_older_names_and_files_without_fps(tmp_path):
    for folder in ("latents", "conditions"):
        (tmp_path / folder).mkdir()
    for n in (1, 11):
        video = {"latents": torch.full((6, 128), n), "num_frames": 1, "height": 2, "width": 3}
        torch.save(video | ({"fps": 30.0} if n > 1 else {}), tmp_path / f"latents/latent_{n}.pt")
        text = {"prompt_embeds": torch.full((2, 4), n), "prompt_attention_mask": torch.ones(2, dtype=bool)}
        torch.save(text, tmp_path / f"conditions/condition_{n}.pt")
    batch = whole("ltx_precomputed", tmp_path)
    assert batch["latents"][:, 0, 0].tolist() == batch["prompt_embeds"][:, 0, 0].tolist() == [1, 11]
    assert batch["fps"].tolist() == [24, 30]


def test_ltx_s_tokens_are_measured_and_shown_by_channel(dataset):
    pipe = lp.recipes.ltx_precomputed(dataset("ltx_precomputed"))
    report = lp.check(pipe, num_workers=0)
    assert not report.problems and [(len(stats.mean), stats.samples) for stats in report.stats] == [(128, 10)]
    (card,), _ = cards_of(pipe.take(1), {}, 0, 0, 1)
    assert [strip.shape for strip in card.strips.values()] == [(3, 8, 12, 3)]


@pytest.fixture
def with_frames(copy_of):
    root = copy_of("diffsynth_cache")
    for number, path in enumerate(sorted(root.rglob("*.pth"))):
        shared, positive, negative = torch.load(path, weights_only=False)
        shared["input_video"] = [Image.new("RGB", (4, 4), (number, 0, 0))] * 2
        shared["input_latents"] = shared["input_latents"][:, :, : 1 + number // 7].clone()
        torch.save((shared, positive, negative), path)
    return root


def test_diffsynth_s_images_need_the_opt_in_and_its_shapes_make_buckets(with_frames):
    with pytest.raises(lp.SampleError, match="allow_pickle=True"):
        in_order("diffsynth_cache", with_frames)
    batches = in_order("diffsynth_cache", with_frames, allow_pickle=True, batch_size=10, keys=["input_*", "context"])
    assert {tuple(batch) for batch in batches} == {("input_latents", "input_video", "context")}
    reds = [[frames[0].getpixel((0, 0))[0] for frames in batch["input_video"]] for batch in batches]
    assert sorted(reds) == [list(range(7)), [7, 8, 9]]
    assert not lp.check(lp.recipes.diffsynth_cache(with_frames, allow_pickle=True), num_workers=0).problems


def test_diffsynth_as_its_trainer_reads_it(with_frames):
    expected = [torch.load(path, weights_only=False) for path in sorted(with_frames.rglob("*.pth"))]
    options = {"allow_pickle": True, "trainer_keys": True}
    assert_same(in_order("diffsynth_cache", with_frames, **options, num_workers=1), expected)
    with pytest.raises(lp.RecipeError, match="batch_size to 1"):
        in_order("diffsynth_cache", with_frames, **options, batch_size=2)
