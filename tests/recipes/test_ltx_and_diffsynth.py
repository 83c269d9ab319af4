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
    assert [x["fps"].tolist() for x in in_order("ltx_precomputed", tmp_path, batch_size=2)] == [[24], [30]]
    batch = whole("ltx_precomputed", tmp_path, mix_fps=True)
    assert batch["latents"][:, 0, 0].tolist() == batch["prompt_embeds"][:, 0, 0].tolist() == [1, 11]
    assert batch["fps"].tolist() == [24, 30]


@pytest.fixture
def ltx2(tmp_path):
    """Clip n has the value n everywhere. Clips 2 and 5 are silent, and clip 4 has a longer sound."""
    for n in range(6):
        steps, full = 6 if n == 4 else 5, lambda *shape, n=n: torch.full(shape, float(n))
        video = {"latents": full(8, 2, 2, 3), "num_frames": 2, "height": 2, "width": 3, "fps": 25.0}
        text = {"video_prompt_embeds": full(3, 4), "audio_prompt_embeds": full(3, 2)}
        files = {
            "latents": video,
            "conditions": text | {"prompt_attention_mask": torch.tensor([0, 1, 1])},
            "reference_latents": video | {"latents": torch.arange(16.0).view(2, 8) + n, "height": 1, "width": 1},
            "video_masks": {"mask": full(2, 2, 3)},
        }
        if n % 3 != 2:
            files["audio_latents"] = {"latents": full(8, steps, 16), "num_time_steps": steps, "duration": steps / 25}
            files["audio_masks"] = {"mask": full(steps)}
        for folder, content in files.items():
            (tmp_path / folder).mkdir(exist_ok=True)
            torch.save(content, tmp_path / folder / f"{n}.pt")
    return tmp_path


def clips_in(batches, field="latents"):
    return sorted(batch[field].flatten(1)[:, 0].tolist() for batch in batches)


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_ltx2_keeps_silent_clips_apart_and_makes_up_no_sound(ltx2):
    batches = in_order("ltx_precomputed", ltx2, batch_size=6, num_workers=1)
    assert clips_in(batches) == clips_in(batches, "video_mask") == [[0, 1, 3], [2, 5], [4]]
    assert clips_in(batches, "audio_prompt_embeds") == clips_in(batches)
    for batch in batches:
        count, steps = len(batch["latents"]), {0: 5, 2: 0, 4: 6}[int(batch["latents"].min())]
        assert (batch["audio_latents"].shape, batch["audio_mask"].shape) == ((count, 8, steps, 16), (count, steps))
        assert batch["has_audio"].tolist() == [steps > 0] * count
    assert clips_in([x for x in batches if x["has_audio"].all()], "audio_latents") == [[0, 1, 3], [4]]
    assert lp.check("ltx_precomputed", data_dir=ltx2, num_workers=0).ok
    assert not {"audio_latents", "has_audio"} & set(whole("ltx_precomputed", ltx2, audio=False))
    for options in ({"audio": True}, {"trainer_keys": True}):
        with pytest.raises(lp.SampleError, match=r"audio_latents/2\.pt"):
            in_order("ltx_precomputed", ltx2, **options)
        assert len(in_order("ltx_precomputed", ltx2, missing="drop", **options)) == 4


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
@pytest.mark.parametrize(
    "keys",
    [
        {"conditions": "conditions", "latents": "video_latents", "audio_latents": "audio_latents"},
        {"reference_latents": "ref_latents", "latents": "latents", "conditions": "conditions", "audio_masks": "m"},
        {"conditions": "conditions", "audio_latents": "audio_latents"},
    ],
)
def test_ltx2_gives_the_data_sources_of_a_strategy(ltx2, keys):
    samples = [{key: torch.load(ltx2 / folder / f"{n}.pt") for folder, key in keys.items()} for n in (0, 1, 3)]
    for reference in (sample["ref_latents"] for sample in samples if "ref_latents" in sample):
        reference["latents"] = reference["latents"].view(2, 1, 1, 8).permute(3, 0, 1, 2)
    batches = in_order("ltx_precomputed", ltx2, batch_size=6, trainer_keys=keys, missing="drop")
    assert len(batches) == 2
    assert_same(max(batches, key=lambda x: len(x["conditions"]["video_prompt_embeds"])), default_collate(samples))


def test_ltx_s_tokens_are_measured_and_shown_by_channel(dataset):
    pipe = lp.recipes.ltx_precomputed(dataset("ltx_precomputed"))
    report = lp.check(pipe, num_workers=0)
    assert not report.problems and [(len(stats.mean), stats.samples) for stats in report.stats] == [(128, 10)]
    (card,), _ = cards_of(pipe.take(1), {}, 0, 0, 1)
    assert [strip.shape for strip in card.strips.values()] == [(3, 8, 12, 3)]


def test_diffsynth_pads_the_text_of_qwen_image(tmp_path):
    for n in (2, 3):
        text = {"prompt_emb": torch.ones(1, n, 1), "prompt_emb_mask": torch.ones(1, n, dtype=torch.int64)}
        torch.save(({"input_latents": torch.zeros(1, 4, 2, 2)}, text, {}), tmp_path / f"{n}.pth")
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]])
    expected = {
        "input_latents": torch.zeros(2, 4, 2, 2),
        "prompt_emb": mask[..., None].float(),
        "prompt_emb_mask": mask,
    }
    assert_same(whole("diffsynth_cache", tmp_path, num_workers=1), expected)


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
