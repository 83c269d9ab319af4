"""Each recipe's faults are found exactly, and `exclude` then lets it train."""

import json
import os
from pathlib import Path

import pytest
import torch

import latentpipes as lp
from latentpipes.tensors.tree import tensors

from . import faults

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

GOOD = {  # of 16 samples, or of the shards that the faults are planted in
    "cogvideox_cache": 10,
    "diffsynth_cache": 10,
    "fastvideo_parquet": 8,
    "i2v_flow": 9,
    "image_caption": 14,
    "kohya_cache": 10,
    "latent_shards": 11,
    "ltx_precomputed": 8,
    "mds_latents": 7,
    "mochi_latents": 8,
    "musubi_cache": 9,
    "precomputed": 10,
    "repa_moments": 10,
    "video_caption": 14,
    "wan_tensors": 10,
    "webdataset_latents": 3,
}
PARAMS = {
    "image_caption": {"resolution": 64},
    "mochi_latents": {"caption_dropout": 1.0},
    "video_caption": {"resolution": 16},
}


def found(report):
    return sorted(((x.kind, x.key, os.path.basename(x.file).partition(",")[0]) for x in report.problems), key=str)


def files_by_key(loader):
    samples = [sample for step in range(len(loader)) for sample in loader.keys_at(0, step)]
    return {sample.key: {Path(file.partition("::")[0]) for file in sample.files.values()} for sample in samples}


@pytest.mark.parametrize("damage", [faults.cut, faults.overwrite])
@pytest.mark.parametrize("recipe", lp.recipes.__all__)
def test_a_damaged_file_costs_exactly_its_samples(recipe, damage, tmp_path):
    """This needs no knowledge of the layout, so a new recipe joins by itself."""
    params = {"data_dir": lp.synthesize(recipe, tmp_path / "data", 16), **PARAMS.get(recipe, {})}
    assert lp.check(recipe, num_workers=0, **params).ok
    files = files_by_key(lp.load_recipe(recipe, **params))
    damaged = max(files[min(files)], key=os.path.getsize)
    damage(damaged)

    report = lp.check(recipe, num_workers=0, **params)
    assert {Path(problem.file).name for problem in report.problems} == {damaged.name}
    assert {problem.kind for problem in report.problems} <= {"unreadable", "index"}
    report.write(path := tmp_path / "bad.jsonl")
    if intact := {key for key in files if damaged not in files[key]}:  # one file may hold the whole dataset
        loader = lp.load_recipe(recipe, exclude=path, **params)
        assert files_by_key(loader).keys() == intact
        assert len(list(loader)) == len(intact)


@pytest.mark.parametrize("recipe", GOOD)
def test_exactly_the_planted_faults_then_training(recipe, tmp_path):
    root = lp.synthesize(recipe, tmp_path / "data", 16)
    params = {"data_dir": root, **PARAMS.get(recipe, {})}
    clean = lp.check(recipe, num_workers=0, **params)
    assert (clean.ok, clean.samples) == (True, 16)

    planted = getattr(faults, recipe)(root)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}
    report = lp.check(recipe, num_workers=2, batch_size=5, drop_last=True, **params)
    assert found(report) == sorted(planted, key=str)
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}

    quick = set(found(lp.check(recipe, quick=True, num_workers=0, **params)))
    in_headers = {fault for fault in planted if fault[0] != "not_finite" and not fault[2].endswith(".png")}
    assert in_headers <= quick <= {fault for fault in planted if fault[0] != "not_finite"}

    report.write(path := tmp_path / "bad.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert {tuple(line)[:7] for line in lines} == {("version", "kind", "key", "source", "file", "stage", "message")}
    with pytest.warns(lp.PipeWarning, match=r"bad\.jsonl"):
        loader = lp.load_recipe(recipe, exclude=path, batch_size=16, **params)
    assert all(tensor.isfinite().all() for batch in loader for _, tensor in tensors(batch))
    assert loader.stats.samples == GOOD[recipe]

    again = lp.check(recipe, exclude=path, num_workers=0, **params)
    assert (again.problems, again.samples, again.excluded) == ([], GOOD[recipe], report.problems)
    for first, second in zip(report.stats, again.stats, strict=True):  # the first check left the bad ones out too
        assert first.samples == second.samples == GOOD[recipe]
        assert torch.allclose(torch.tensor(first.mean), torch.tensor(second.mean), atol=0.05)
