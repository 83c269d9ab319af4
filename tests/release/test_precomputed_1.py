"""Outputs of `precompute` in layout 1. The files in precomputed_1/ never change.

If a test here fails, users' results no longer open, or their next run would encode everything again.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import latentpipes as lp
from tests.helpers import assert_same
from tests.release.golden import OLD_PIXELS

STORED = Path(__file__).with_name("precomputed_1")
CAPTIONS = {"a": "an otter", "b": "a red kite", "c": "an otter", "d": "a bad one", "é": "rye"}

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def pipes(folder, first_value=0):
    """The inputs, written anew. The outputs were made with the value 50 for `a`, and then brought up to date."""
    for number, name in enumerate(CAPTIONS):
        value = {"a": first_value, "d": np.nan}.get(name, number)
        np.save(folder / f"{name}.npy", np.full((2, 1 + number % 2), value, np.float32))
        Image.new("RGB", (8, 6), (number, 0, 0)).save(folder / f"{name}.bmp")
        for ending in ("npy", "bmp"):
            os.utime(folder / f"{name}.{ending}", (1_700_000_000 + (name == "a") * first_value,) * 2)
    rows = [{"id": name, "clip": f"{name}.npy", "caption": text, "score": 0.5} for name, text in CAPTIONS.items()]
    table = lp.from_table(rows, key="id", paths="clip", root=folder).pair("clip", suffix=".bmp", to="image")
    clips = table.load_numpy("clip").load_image("image", size=(2, 2), **OLD_PIXELS | {"mode": "cover"})
    clips = clips.variants(1).dropout("image", 0.5)
    return {
        "video": (clips.select("clip", "image").cast("float16"), lambda x: {"mean": x["clip"], "image": x["image"]}),
        "text": (table.select("caption", "score").batch(2).collate({"score": "list"}), embed),
    }


def embed(batch):
    return {"text": [torch.tensor([[len(word)] for word in text.split()]) for text in batch["caption"]]}


def test_they_open_whole():
    pipe = lp.recipes.precomputed([STORED / "video", STORED / "text"], keys=["mean", "text"], columns="caption")
    batches = list(lp.Loader(pipe.select("*", "__key__").batch(4)))
    expected = [
        {
            "__key__": ["a", "c", "é"],
            "caption": ["an otter", "an otter", "rye"],
            "mean": torch.tensor([0, 2, 4]).half().view(3, 1, 1).expand(3, 2, 1),
            "text": torch.tensor([[2, 5], [2, 5], [3, 0]])[..., None],
            "text_mask": torch.tensor([[True, True], [True, True], [True, False]]),
        },
        {
            "__key__": ["b"],
            "caption": ["a red kite"],
            "mean": torch.ones(1, 2, 2).half(),
            "text": torch.tensor([[[1], [3], [4]]]),
            "text_mask": torch.ones(1, 3, dtype=torch.bool),
        },
    ]
    assert_same(sorted(batches, key=lambda batch: batch["__key__"]), expected)
    assert len(lp.precomputed_rows(STORED / "text").exclude(STORED / "video/bad.jsonl")) == 4


def test_the_same_inputs_have_the_same_fingerprints_and_noise(tmp_path):
    found = pipes(tmp_path)
    for name, todo, superseded in (("video", {"failed before": 1}, 1), ("text", {}, 0)):
        output = shutil.copytree(STORED / name, tmp_path / name)
        report = lp.precompute(*found[name], output, version="1", num_workers=0, prune=True)
        assert (report.todo, report.computed, report.pruned) == (todo, 0, superseded)
    lp.precompute(*found["video"], tmp_path / "anew", version="1", num_workers=0)
    for folder in (tmp_path / "anew", tmp_path / "video"):
        assert_same(list(lp.precomputed_rows(folder)), list(lp.precomputed_rows(STORED / "video")))
