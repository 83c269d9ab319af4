"""Outputs of `precompute` in layout 2, and a state of a run that reads them. The files in precomputed_2/ never change.

If a test here fails, users' results no longer open, or their next run would stop or encode everything again. The
outputs hold the signatures of the functions below, so their code and names must stay as they are too.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.release.test_format_3 import steps

STORED = Path(__file__).with_name("precomputed_2")
CAPTIONS = {"a": ["an otter", "a wet otter"], "b": ["a red kite"], "c": ["an otter"], "d": ["bad"], "é": ["rye"]}
EMPTY = {"empty": {"caption": "-"}}

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def jitter(value, rng):
    return value + rng.normal(value.shape)


def encode_clip(batch, gain):
    clip, sign = batch["clip"], 1 - 2 * batch["flip"][:, None]
    sound = [torch.full((3,), float(n)) if n % 2 else None for n in batch["id"].tolist()]
    return {"z": clip * sign, "sound": sound, "info": {"scaled": batch["id"] * gain}, "rate": 24}


def encode_text(batch):
    return {"text": [torch.tensor([[len(word)] for word in text.split()]) for text in batch["caption"]]}


def precompute(data, output, **options):
    """Write the inputs anew, and bring both outputs up to date. The sample "d" is bad, and "é" is for validation."""
    rows = []
    for n, (name, captions) in enumerate(CAPTIONS.items()):
        np.save(data / f"{name}.npy", np.full(2, np.nan if name == "d" else n, np.float32))
        os.utime(data / f"{name}.npy", (1_700_000_000,) * 2)
        row = {"id": n, "clip": f"{name}.npy", "captions": captions, "fps": 8.0 + n, "repeats": 1 + n % 2}
        rows.append(row | {"scene": n // 2, "split": "val" if name == "é" else "train"})
    table = lp.from_table(rows, paths="clip", root=data).derive("__group__", field="scene").weight("repeats")
    clips = table.variants({"flip": [False, True]}).variants(2).load_numpy("clip").map(jitter, "clip")
    clips, texts = clips.select("id", "clip", "flip"), table.variants("captions", to="caption").select("caption")
    options |= {"version": "1", "num_workers": 0}
    return [
        lp.precompute(clips, encode_clip, output / "clip", encoder_args={"gain": 10}, keep="fps", **options),
        lp.precompute(texts, encode_text, output / "text", constants=EMPTY, **options),
    ]


def joined(output):
    return lp.recipes.precomputed([output / "clip", output / "text"], columns=["id", "flip", "caption"], version="1")


def training_loader(output):
    pipe = joined(output).split("train", 0.3, of="train").dropout("text", 0.3, constant="empty")
    return lp.Loader(pipe.shuffle().batch(2), seed=2)


def test_they_open_whole():
    pipe, lengths = joined(STORED), {text: list(map(len, text.split())) for x in CAPTIONS.values() for text in x}
    samples = [batch for epoch in range(40) for batch in lp.Loader(pipe, fixed_epoch=epoch)]
    for batch in samples:
        n = batch["id"].item()
        assert batch["text"].flatten().tolist() == lengths[batch["caption"][0]]
        assert (batch["fps"].item(), batch["rate"].item(), batch["info"]["scaled"].item()) == (8 + n, 24, 10 * n)
        assert_same(batch["sound"], torch.full((1, 3), float(n)) if n % 2 else [None])
    assert sorted(batch["id"].item() for batch in lp.Loader(pipe)) == [0, 1, 1, 2, 4]
    assert len({tuple(batch["z"].flatten().tolist()) for batch in samples}) == 4 * 2 * 2  # samples, flips and draws
    assert pipe.split("val").table["__key__"].to_pylist() == ["é.npy"]
    assert pipe.dropout("text", 1, constant="empty")[0]["text"].tolist() == [[1]]


@pytest.mark.parametrize("anew", [False, True])
def test_a_state_resumes_with_the_same_variants_also_on_results_that_are_encoded_anew(anew, tmp_path):
    if anew:
        precompute(tmp_path, tmp_path / "out")
    stored, loader = (
        json.loads((STORED / "run.json").read_text()),
        training_loader(tmp_path / "out" if anew else STORED),
    )
    loader.load_state_dict(stored["state"])
    assert steps(loader, len(stored["steps"])) == stored["steps"]


def test_the_same_inputs_have_the_same_fingerprints_and_signatures(tmp_path):
    reports = precompute(tmp_path, shutil.copytree(STORED, tmp_path / "out"), prune=True)
    assert [(x.todo, x.computed, x.pruned) for x in reports] == [({"failed before": 4}, 0, 0), ({}, 0, 0)]


def test_a_stored_signature_stops_another_encoder(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "encode_text", lambda batch: {})
    with pytest.raises(lp.RecipeError, match="accept_changes"):
        precompute(tmp_path, shutil.copytree(STORED, tmp_path / "out"))
