"""What users stored with format 2: recipe YAML, a ledger, and states with the samples that must follow them.

The files in format_2/ never change. If a test here fails, saved runs would break.
"""

import json
import shutil
from pathlib import Path

import pytest

import latentpipes as lp
from tests.release import test_format_1
from tests.release.test_format_1 import steps, write_data

STORED = Path(__file__).with_name("format_2")
LOST = ["files/clip é3.safetensors", "shards/2.safetensors", "files/clip é20.safetensors"]

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    write_data(tmp_path)
    monkeypatch.setenv("DATA", str(tmp_path))
    monkeypatch.setenv("STORED", str(test_format_1.STORED))


def goes_on(config, name):
    stored, loader = json.loads((STORED / f"{name}.json").read_text()), lp.load_recipe(config)
    assert json.loads(stored["state"]["latentpipes"])["version"] == 2
    loader.load_state_dict(stored["state"])
    assert steps(loader, len(stored["steps"])) == stored["steps"]
    assert loader.global_step == stored["global_step"]


@pytest.mark.parametrize("case", ["rare_source", "window_in_part", "per_rank", "packed"])
def test_a_state_goes_on_with_the_same_samples(case):
    goes_on(STORED / f"{case}.yaml", case)


def test_so_does_one_of_a_run_that_began_with_format_1():
    goes_on(test_format_1.STORED / "mixed.yaml", "saved_again")


@pytest.mark.parametrize(("name", "lost"), [("changed", LOST[:2]), ("changed_again", LOST)])
def test_so_does_one_with_a_ledger_also_through_another_change(name, lost, tmp_path):
    """Before the state was saved, its epoch had gained a file, and then lost the first two of LOST."""
    shutil.copytree(STORED / "ledger", tmp_path / "ledger")
    for file in lost:
        (tmp_path / file).unlink()
    goes_on(STORED / "changed.yaml", name)


@pytest.mark.parametrize("case", test_format_1.CASES)
def test_a_state_of_format_1_goes_on_the_same_however_often_it_is_saved(case):
    stored = json.loads((test_format_1.STORED / f"{case}.json").read_text())
    state, found = stored["state"], []
    while len(found) < len(stored["steps"]):
        loader = lp.load_recipe(test_format_1.STORED / f"{case}.yaml")
        loader.load_state_dict(state)
        found += steps(loader, min(5, len(stored["steps"]) - len(found)))
        state = loader.state_dict()
    assert found == stored["steps"]
