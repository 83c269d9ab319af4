from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import latentpipes as lp
from latentpipes.synth import synthesize
from latentpipes.tools.preview.pictures import frames_of, projected


@pytest.mark.parametrize(
    ("recipe", "caption", "pictures"),
    [
        ("video_caption", "take", ["video"]),
        ("audio_caption", "take", ["audio"]),
        ("i2v_flow", "take", ["image", "encoded_video", "encoded_flow"]),
        ("wan_tensors", "take", ["latents", "image_emb.y"]),
        ("webdataset_latents", "take", ["npy"]),
        ("latent_shards", "class", ["0"]),
        ("repa_moments", "class", ["latents"]),
        ("mochi_latents", "", ["z_0"]),
    ],
)
def test_the_sheet_shows_the_step_that_is_asked_for(cli, dataset, recipe, caption, pictures):
    root = dataset(recipe)
    ran = cli("preview", recipe, f"data_dir={root}", "batch_size=3", "--epoch", 2, "--step", 1, "--seed", 5, "--json")
    keys = lp.load_recipe(recipe, data_dir=root, batch_size=3, seed=5).keys_at(2, 1)
    assert [sample["key"] for sample in ran.json["samples"]] == [key.key for key in keys]
    for sample in ran.json["samples"]:
        assert caption in sample["caption"] and [label.split()[0] for label in sample["pictures"]] == pictures
    assert Image.open("preview.png").format == "PNG"


def test_pixels_keep_their_colours(cli):
    root = synthesize("i2v_flow", "data", 1)
    Image.new("RGB", (30, 20), (200, 30, 90)).save(next(root.rglob("*.png")))
    assert cli("preview", "i2v_flow", f"data_dir={root}", "-o", "sheet.png").status == 0
    assert (np.array(Image.open("sheet.png")) == (200, 30, 90)).all(2).sum() == 96 * 144


def test_the_waveform_is_drawn_under_the_frames(cli, dataset):
    params = f"data_dir={dataset('video_caption')}", "fps=8", "audio_rate=8000"
    assert cli("preview", "video_caption", *params, "-o", "sheet.png").status == 0
    sheet = np.array(Image.open("sheet.png"))
    heights = (sheet == (0x5E, 0xC8, 0xA8)).all(2)
    assert np.flatnonzero(heights.any(1)).min() > 96 + 36
    levels = heights.sum(0)[heights.any(0)]
    assert (np.diff(levels) > 15).sum() == 3  # a note begins every quarter of a second


def test_the_projection_puts_the_strongest_component_in_red_and_marks_nan():
    latent = 0.01 * torch.randn(8, 1, 4, 16, generator=torch.Generator().manual_seed(0))
    latent[5] += torch.arange(16)
    latent[0, 0, 0, 0] = torch.nan
    [picture] = projected([frames_of(latent).values])
    assert picture[0, 0, 0].tolist() == [255, 0, 255]
    assert (picture[0, 1, :, 0] - torch.linspace(0, 255, 16)).abs().max() < 3
    assert frames_of(torch.ones(1, 16, 64)) is None


def test_it_writes_into_a_dataset_only_when_told(cli, monkeypatch):
    monkeypatch.chdir(synthesize("wan_tensors", "data", 2))
    ran = cli("preview", "wan_tensors", "data_dir=.")
    assert ran.status == 2 and "--output" in ran.err and not Path("preview.png").exists()
    assert cli("preview", "wan_tensors", "data_dir=.", "-o", "preview.png").status == 0
    ran = cli("preview", "wan_tensors", "data_dir=.", "-o", "preview.png", "--step", 9)
    assert ran.status == 2 and "Traceback" not in ran.err
