"""Today's code against each release, run on this machine, because noise depends on the CPU.

code/ has the source of each release, from `git archive COMMIT pipes recipes | xz`, so that no test needs the history.
"""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.release import runs

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
every_run = pytest.mark.parametrize("name", [*runs.RECIPES, *runs.PIPES])


@pytest.fixture(scope="module")
def data(dataset):
    return {name: str(dataset(name, 7)) for name in [*runs.RECIPES, *dict(runs.SINCE_0_2.values())]}


@pytest.fixture(scope="module", params=["0.1", "0.2"])
def release(request):
    if request.param == "0.1" and sys.version_info < (3, 11):
        pytest.skip("release 0.1 needs Python 3.11")
    return request.param


@pytest.fixture(scope="module")
def released(release, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xf", Path(__file__).with_name("code") / f"{release}.tar.xz"], cwd=folder, check=True)
    (folder / "recipes").rename((folder / "pipes").rename(folder / "latentpipes") / "recipes")
    (folder / "data.json").write_text(json.dumps(data))
    environment = os.environ | {"PYTHONPATH": str(folder), "LATENTPIPES_CACHE_DIR": str(folder / "cache")}
    subprocess.run([sys.executable, runs.__file__, "data.json", "out.pt"], cwd=folder, env=environment, check=True)
    found = torch.load(folder / "out.pt", weights_only=True)
    assert found["code"].startswith(str(folder))
    return found


@every_run
def test_a_new_run_differs_only_in_normal_noise_and_two_faults_of_the_order(name, data, release, released, monkeypatch):
    from_torch = property(lambda self: False, lambda self, value: None)
    monkeypatch.setattr("latentpipes.core.rows.SampleIndices.portable_noise", from_torch)
    now, then = runs.record(name, data), released[name]
    assert_same(now["sample"], then["sample"])
    assert then["fingerprints"] == (now["fingerprints"] if release != "0.1" else None)
    assert then["val"] == now["val"] or release == "0.1"
    for (_, new), (_, old) in zip(now["steps"], then["steps"], strict=True):
        new, old = json.loads(new["latentpipes"]), json.loads(old["latentpipes"])
        assert all(new[key] == old[key] for key in ("epoch", "step", "done", "batch", "since"))
        assert new["data"].items() >= old["data"].items()
    with pytest.raises(AssertionError) if name in runs.CORRECTED and release == "0.1" else nullcontext():
        assert_same([batch for batch, _ in now["steps"]], [batch for batch, _ in then["steps"]])


@every_run
def test_a_released_state_goes_on_with_the_released_batches(name, data, released):
    steps, loader = released[name]["steps"], runs.loader_for(name, data)
    for done in (1, len(steps) // 2):
        loader.load_state_dict(steps[done - 1][1])
        assert_same([batch for batch, _ in runs.run(loader)], [batch for batch, _ in steps[done:]])


@pytest.mark.parametrize("name", runs.SINCE_0_2)
def test_the_recipes_of_0_2_keep_their_fingerprints_and_resume(name, data, release, released):
    if release == "0.1":
        pytest.skip("release 0.1 lacks the recipe")
    ((_, state), *steps), loader = released[name]["steps"], runs.loader_for(name, data)
    assert runs.fingerprints(name, loader.pipe, data) == released[name]["fingerprints"]
    loader.load_state_dict(state)
    assert_same([batch for batch, _ in runs.run(loader)], [batch for batch, _ in steps])


@pytest.mark.parametrize("name", ["mochi_latents", "own_stages"])
def test_a_new_loader_replays_a_released_state_with_its_noise(name, data, released):
    (_, state), (batch, _), *_ = released[name]["steps"]
    loader = runs.loader_for(name, data)
    with pytest.raises(AssertionError):
        assert_same(loader.batch_at(0, 1), batch)
    with pytest.raises(lp.StateError) if json.loads(state["latentpipes"]).get("rules", 1) == 1 else nullcontext():
        assert_same(loader.batch_at(0, 1, state=state), batch)


@pytest.mark.parametrize("name", [*runs.CORRECTED, "mochi_latents", "own_stages"])
def test_it_does_so_however_often_it_is_saved_again(name, data, released):
    (_, state), *steps = released[name]["steps"]
    for number, (batch, _) in enumerate(steps, 1):
        loader = runs.loader_for(name, data)
        loader.load_state_dict(state)
        assert loader.global_step == number
        assert_same(next(iter(loader)), batch)
        state = loader.state_dict()
