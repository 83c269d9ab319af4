"""What users stored with format 3: recipe YAML, a ledger, a check report, and states with the steps that must follow.

The files in format_3/ never change. If a test here fails, saved runs would break.
"""

import hashlib
import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from tests.release.test_format_1 import write_data
from tests.release.test_format_2 import LOST

STORED = Path(__file__).with_name("format_3")
CASES = sorted(path.stem for path in STORED.glob("*.json"))
LOST_FILES = {"changed": LOST[:2], "changed_again": LOST, "scheduled_changed": LOST[:1]}

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    write_data(tmp_path)
    shutil.copytree(tmp_path / "files", tmp_path / "copy")
    shutil.copytree(STORED / "ledger", tmp_path / "ledger")
    monkeypatch.setenv("DATA", str(tmp_path))
    monkeypatch.setenv("STORED", str(STORED))


def unit_moments(sample):
    """Add moments whose latent is exactly the noise, since every machine has exp(0) = 1. The largest has tails."""
    shape = [(1, 3, 150, 150), (300, 5), (7,)][int(sample["id"]) % 3]
    return sample | {"mean": torch.zeros(shape), "logvar": torch.zeros(shape)}


def steps(loader, count):
    """Return each of the next steps as its ids and a digest of all the batch's values, which include the noise."""
    found = []
    for batch in islice(loader.forever(), count):
        text = json.dumps(batch, default=torch.Tensor.tolist, sort_keys=True)
        found.append(f"{batch['id'].tolist()} {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    return found


def test_the_fixtures_are_there():
    assert len(CASES) == 13


@pytest.mark.parametrize("saves", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_state_resumes_with_the_same_samples_and_noise_however_often_it_is_saved(case, saves, tmp_path):
    """The state of "changed_again" is that of "changed", and it resumes through one more change."""
    for file in LOST_FILES.get(case, ()):
        (tmp_path / file).unlink()
    stored, found = json.loads((STORED / f"{case}.json").read_text()), []
    state = stored["state"]
    assert json.loads(state["latentpipes"]).items() >= {"version": 3, "rules": 3}.items()
    for _ in range(saves):
        loader = lp.load_recipe(STORED / stored["config"])
        loader.load_state_dict(state)
        found += steps(loader, len(stored["steps"]) // saves)
        state = loader.state_dict()
    assert (found, loader.global_step) == (stored["steps"], stored["global_step"])


def test_a_report_leaves_out_a_row_until_its_shard_is_written_again(tmp_path):
    def left_out():
        pipe = lp.safetensors_rows(tmp_path / "shards").exclude(STORED / "report.jsonl").load_safetensors("shard")
        return set(range(1000, 2500)) - set(lp.Loader(pipe.batch(1500)).peek()["id"].tolist())

    assert left_out() == {1005, 1710}
    save_file({"id": torch.arange(1000, 1700).flip(0)}, tmp_path / "shards/0.safetensors")
    assert left_out() == {1710}
