"""Today's code against the first release, taken from git and run on this machine, because noise depends on the CPU."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests.helpers import assert_same
from tests.release import runs

RELEASE = "fec3743674160b7c336182cc81d029a41a9de841"
ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning"),
    pytest.mark.skipif(sys.version_info < (3, 11), reason="the first release needs Python 3.11"),
]
every_run = pytest.mark.parametrize("name", [*runs.RECIPES, *runs.PIPES])


@pytest.fixture(scope="module")
def data(dataset):
    return {name: str(dataset(name, 7)) for name in runs.RECIPES}


@pytest.fixture(scope="module")
def released(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "pipes", "recipes"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the release's commit")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    (folder / "recipes").rename((folder / "pipes").rename(folder / "latentpipes") / "recipes")
    (folder / "data.json").write_text(json.dumps(data))
    environment = os.environ | {"PYTHONPATH": str(folder), "LATENTPIPES_CACHE_DIR": str(folder / "cache")}
    subprocess.run([sys.executable, runs.__file__, "data.json", "out.pt"], cwd=folder, env=environment, check=True)
    found = torch.load(folder / "out.pt", weights_only=True)
    assert found["code"].startswith(str(folder))
    return found


@every_run
def test_a_new_run_has_the_released_batches_but_for_two_faults_of_the_order(name, data, released):
    now, then = runs.record(name, data), released[name]
    assert_same(now["sample"], then["sample"])
    for (_, new), (_, old) in zip(now["steps"], then["steps"], strict=True):
        new, old = json.loads(new["latentpipes"]), json.loads(old["latentpipes"])
        assert all(new[key] == old[key] for key in ("epoch", "step", "done", "batch", "since"))
        assert new["data"].items() >= old["data"].items()
    with pytest.raises(AssertionError) if name in runs.CORRECTED else nullcontext():
        assert_same([batch for batch, _ in now["steps"]], [batch for batch, _ in then["steps"]])


@every_run
def test_a_released_state_goes_on_with_the_released_batches(name, data, released):
    steps, loader = released[name]["steps"], runs.loader_for(name, data)
    for done in (1, len(steps) // 2):
        loader.load_state_dict(steps[done - 1][1])
        assert_same([batch for batch, _ in runs.run(loader)], [batch for batch, _ in steps[done:]])


@pytest.mark.parametrize("name", runs.CORRECTED)
def test_it_does_so_however_often_it_is_saved_again(name, data, released):
    (_, state), *steps = released[name]["steps"]
    for number, (batch, _) in enumerate(steps, 1):
        loader = runs.loader_for(name, data)
        loader.load_state_dict(state)
        assert loader.global_step == number
        assert_same(next(iter(loader)), batch)
        state = loader.state_dict()
