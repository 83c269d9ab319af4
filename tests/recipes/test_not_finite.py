"""No recipe delivers a latent that holds NaN."""

from pathlib import Path

import pytest
import torch

import latentpipes as lp

FIELDS = {
    "automodel_cache": "video_latents",
    "cogvideox_cache": "encoded_videos",
    "diffsynth_cache": "input_latents",
    "i2v_flow": "encoded_flow",
    "kohya_cache": "latents",
    "ltx_precomputed": "latents",
    "mds_latents": "latents_cond",
    "musubi_cache": "latents",
    "precomputed": "latents",
    "wan_tensors": "latents",
    "webdataset_latents": "npy",
}


@pytest.mark.parametrize(("name", "field"), FIELDS.items())
def test_nan_in_a_stored_latent_is_a_bad_sample(copy_of, name, field):
    data_dir, recipe = copy_of(name), getattr(lp.recipes, name)
    options = {"dtype": None} if name == "mds_latents" else {}
    stored = recipe(data_dir, **options)[0][field].contiguous().flatten().view(torch.uint8).numpy().tobytes()[:16]
    for path in (path for path in Path(data_dir).rglob("*") if path.is_file() and stored in path.read_bytes()):
        path.write_bytes(path.read_bytes().replace(stored, b"\xff" * 16))  # NaN in every floating-point dtype
    with pytest.raises(lp.SampleError, match=f"{field}.* holds .* NaN") as caught:
        recipe(data_dir)[0]
    assert caught.value.kind == "not_finite" and str(data_dir) in caught.value.file
    assert recipe(data_dir).check_finite(False)[0][field].isnan().any()
