"""What users stored with format 1: recipe YAML, a check report, and states with the samples that must follow them.

The files in format_1/ never change. If a test here fails, saved runs would break.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp

STORED = Path(__file__).with_name("format_1")
CASES = sorted(path.stem for path in STORED.glob("*.yaml"))

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def write_data(folder):
    for kind in ("files", "shards"):
        (folder / kind).mkdir()
    for number in range(23):
        tensors = {"id": torch.tensor(number), "x": torch.zeros(1 + number % 3, 2)}
        save_file(tensors, folder / f"files/clip é{number}.safetensors")
    for shard, rows in enumerate(torch.arange(1000, 2500).split([700, 1, 300, 200, 299])):
        save_file({"id": rows.clone()}, folder / f"shards/{shard}.safetensors")


def draw(sample, rng):
    return {"id": sample["id"], "draw": rng.integers(1000)}


def steps(loader, count):
    """Each of the next steps as "id:draw ...", over the end of the epoch."""
    batches = []
    while len(batches) < count:
        batches += [batch for _, batch in zip(range(count - len(batches)), loader, strict=False)]
    return [" ".join(map("{}:{}".format, batch["id"].tolist(), batch["draw"].tolist())) for batch in batches]


def test_the_fixtures_are_there():
    assert {"plain", "bucketed", "mixed"} <= set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_a_state_goes_on_with_the_same_samples(case, tmp_path):
    write_data(tmp_path)
    stored = json.loads((STORED / f"{case}.json").read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATA", str(tmp_path))
        patch.setenv("STORED", str(STORED))
        loader = lp.load_recipe(STORED / f"{case}.yaml")
    loader.load_state_dict(stored["state"])
    assert steps(loader, len(stored["steps"])) == stored["steps"]
