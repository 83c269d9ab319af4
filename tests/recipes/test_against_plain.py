"""Every recipe gives the batches of the loader that its users run today."""

import json

import numpy as np
import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.plain import PLAIN, CarefulLatentShards
from tests.recipes.tools import RECIPES, plain_batch, whole

SAMPLED = {"mochi_latents": "z_0", "repa_moments": "latents"}


def assert_close_frames(actual, expected):
    """In levels of 255: under 1.5 apart on average, and 99% within 5.

    decord's conversion to RGB is about one level dark, and repeats colour samples where the default interpolates.
    """
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    apart = (actual - expected).abs() * 127.5
    assert apart.mean() < 1.5 and (apart > 5.01).float().mean() < 0.01


def test_every_recipe_has_a_plain_loader():
    assert sorted(PLAIN) == sorted(RECIPES)


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("form", ["python", "yaml"])
def test_batches_equal_the_plain_loaders(name, form, dataset, tmp_path):
    data_dir = dataset(name)
    params = {"dtype": None} if name == "mochi_latents" else {}
    if form == "python":
        loader = lp.Loader(getattr(lp.recipes, name)(data_dir, **params).batch(3))
    else:
        settings = {"recipe": name, "data_dir": str(data_dir), "batch_size": 3, "shuffle": False, **params}
        (tmp_path / "data.yaml").write_text("".join(f"{k}: {json.dumps(v)}\n" for k, v in settings.items()))
        loader = lp.load_recipe(tmp_path / "data.yaml", num_workers=1)
    plain, batches = PLAIN[name](data_dir), list(loader)
    steps = [range(10)[start : start + 3] for start in range(0, 10, 3)]
    if hasattr(plain, "batches"):  # the buckets take turns in another order
        steps = plain.batches(3)
        main = {"image_caption": "pixel_values", "automodel_cache": "video_latents"}.get(name, "latents")
        rank = {float(plain_batch(plain, rows)[main].float().sum()): place for place, rows in enumerate(steps)}
        batches.sort(key=lambda batch: rank[float(batch[main].float().sum())])
    for batch, rows in zip(batches, steps, strict=True):
        expected = plain_batch(plain, rows)
        if name in SAMPLED:
            ours, theirs = batch.pop(SAMPLED[name]), expected.pop(SAMPLED[name])
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert torch.corrcoef(torch.stack([ours, theirs]).flatten(1).float())[0, 1] > 0.98
        if name == "video_caption":
            assert_close_frames(batch.pop("video"), expected.pop("video"))
        assert_same(batch, expected)


def test_video_through_decord_is_bit_equal(dataset):
    data_dir = dataset("video_caption")
    expected = plain_batch(PLAIN["video_caption"](data_dir, resolution=32))
    assert_same(whole("video_caption", data_dir, resolution=32, backend="decord"), expected)


def test_the_careful_loader_equals_the_plain_one(dataset):
    data_dir = dataset("latent_shards")
    assert_same(plain_batch(CarefulLatentShards(data_dir)), plain_batch(PLAIN["latent_shards"](data_dir)))


def assert_standard_normal(noise):
    """[samples, values], independent between samples and between neighbours."""
    count = noise.numel()
    assert abs(noise.mean()) < 4 / count**0.5 and abs(noise.var() - 1) < 4 * (2 / count) ** 0.5
    below = torch.special.ndtr(noise.flatten().double().sort().values)
    assert (below - torch.arange(count) / count).abs().max() < 2 / count**0.5  # Kolmogorov-Smirnov
    assert (torch.corrcoef(noise) - torch.eye(len(noise))).abs().max() < 5 / noise.shape[1] ** 0.5
    assert abs((noise[:, 1:] * noise[:, :-1]).mean()) < 4 / count**0.5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", None, {"z_0": "float16"}, {"y_feat": "float16"}])
def test_mochi_samples_in_float32_and_rounds_once(dtype, copy_of):
    videos, twin = copy_of("mochi_latents"), copy_of("mochi_latents", "twin")
    stored = [torch.load(path) for path in sorted(videos.rglob("*.pt"))]
    for path in twin.rglob("*.pt"):
        torch.save(dict.fromkeys(["mean", "logvar"], torch.zeros(stored[0]["mean"].shape)), path)
    noise = whole("mochi_latents", twin, dtype="float32")["z_0"]
    assert_standard_normal(noise.flatten(1))
    mean, logvar = (torch.cat([sample[key] for sample in stored]).float() for key in ("mean", "logvar"))
    wanted = (dtype.get("z_0") if isinstance(dtype, dict) else dtype) or "bfloat16"
    expected = (mean + torch.exp(logvar / 2) * noise).to(getattr(torch, wanted))
    assert_same(whole("mochi_latents", videos, dtype=dtype)["z_0"], expected)


@pytest.mark.parametrize(("scale", "dtype"), [(1.0, None), (0.18215, None), (0.18215, "bfloat16")])
def test_repa_takes_the_second_half_for_a_std(scale, dtype, copy_of):
    root, twin = copy_of("repa_moments"), copy_of("repa_moments", "twin")
    mean, std = torch.stack([torch.from_numpy(np.load(path)) for path in sorted(root.rglob("*.npy"))]).chunk(2, 1)
    for path in twin.rglob("*.npy"):
        np.save(path, torch.cat([torch.zeros_like(mean[0]), torch.ones_like(std[0])]).numpy())
    noise = whole("repa_moments", twin)["latents"]
    assert_standard_normal(noise.flatten(1))
    expected = ((mean + std * noise) * scale).to(getattr(torch, dtype or "float32"))
    assert_same(whole("repa_moments", root, latent_scale=scale, dtype=dtype)["latents"], expected)


@pytest.mark.parametrize("name", SAMPLED)
def test_noise_is_fresh_each_epoch_and_seed(name, dataset):
    loaders = [lp.load_recipe(name, data_dir=dataset(name), batch_size=10, shuffle=False, seed=seed) for seed in (0, 1)]
    draws = [batch[SAMPLED[name]] for loader in loaders for _ in range(2) for batch in loader]
    assert len(torch.stack(draws).unique(dim=0)) == 4
