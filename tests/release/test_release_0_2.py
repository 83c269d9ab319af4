"""What release 0.2 stored for pipes whose keys, splits or defaults have changed since.

The files in release_0_2/ never change. If a test here fails, users' runs or caches would break.
"""

import json
import shutil
from pathlib import Path

import pytest

import latentpipes as lp
from tests.helpers import assert_same
from tests.release import cases_0_2 as cases
from tests.release.golden import OLD_PIXELS

STORED = Path(__file__).with_name("release_0_2")
RUNS = json.loads((STORED / "runs.json").read_text())
OLD_SPLIT = {"by": "__position__", "of": "all"}

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    cases.write_data(folder)
    shutil.copytree(STORED / "ledger", folder / "ledger")
    return folder


def ids(steps):
    return [int(item.partition(":")[0]) for step in steps for item in step.split()]


@pytest.mark.parametrize("name", [name for name in RUNS if name != "precomputed"])
def test_a_state_resumes_with_the_same_samples_and_noise_however_often_it_is_saved(name, data):
    state, found = RUNS[name]["state"], []
    for _ in range(2):
        loader = cases.loaders(data, **OLD_SPLIT)[name]()
        loader.load_state_dict(state)
        found += cases.steps(loader, 7)
        state = loader.state_dict()
    assert found == RUNS[name]["steps"]


@pytest.mark.parametrize("on_change", ["raise", "continue", "next_epoch"])
def test_a_state_does_not_resume_on_the_corrected_split(on_change, data):
    pipe = cases.manifest(data).split("train", 0.3).map(cases.draw).shuffle().batch(3)
    loader = lp.Loader(pipe, seed=5, ledger=data / "ledger", on_change=on_change)
    with pytest.raises(lp.StateError, match=r"split.*CHANGELOG\.md"):
        loader.load_state_dict(RUNS["split of a keyless manifest"]["state"])


def test_a_ledger_carries_a_keyless_run_through_a_change(data):
    run = RUNS["keyless with a ledger"]
    cases.write_manifest(data, [99, *range(30)])
    loader = cases.loaders(data)["keyless with a ledger"]()
    loader.load_state_dict(run["state"])
    assert sorted(n for batch in loader for n in batch["id"].tolist()) == sorted([99, *ids(run["steps"][:8])])


@pytest.mark.parametrize("numbers", [[*range(30), cases.ABSENT], range(2, 30), [*range(29, -1, -1)], range(5, 30)])
def test_a_report_with_line_numbers_leaves_out_the_bad_samples_and_no_others(numbers, data):
    cases.write_manifest(data, numbers)
    pipe = cases.manifest(data).pair("file", to="found").exclude(STORED / "report.jsonl")
    assert list(map(int, pipe.table["id"].to_pylist())) == [n for n in numbers if n not in (cases.BAD, cases.ABSENT)]


def test_precompute_stops_for_changed_defaults_and_names_what_keeps_the_results(data, tmp_path):
    output = shutil.copytree(STORED / "pixels", tmp_path / "out")
    before = sorted(output.rglob("*"))

    def run(version="1", **arguments):
        return lp.precompute(
            cases.caches(data, **arguments)["pixels"], cases.encode, output, version=version, num_workers=0
        )

    with pytest.raises(lp.RecipeError) as raised:
        run()
    assert all(f"{name}={value!r}" in str(raised.value) for name, value in OLD_PIXELS.items())
    with pytest.raises(lp.RecipeError, match="icc=False") as raised:
        run(mode="stretch")
    assert "mode=" not in str(raised.value)
    assert sorted(output.rglob("*")) == before
    assert run(**OLD_PIXELS).computed == 0
    assert run(version="2").computed == 3


def test_a_folder_adopts_the_signature_of_its_next_run(data, tmp_path):
    output, pipe = shutil.copytree(STORED / "pixels", tmp_path / "out"), cases.caches(data, **OLD_PIXELS)["pixels"]
    assert lp.precompute(pipe, cases.encode, output, version="1").computed == 0
    assert [path.name for path in output.glob("precomputed.*")] == ["precomputed.v2"]  # which 0.2 does not misread
    with pytest.raises(lp.RecipeError, match="accept_changes"):
        lp.precompute(pipe, lambda batch: {"z": -batch["x"]}, output, version="1")


@pytest.mark.parametrize("name", ["keyless", "pixels"])
def test_a_folder_that_gains_groups_has_a_changed_split(name, data, tmp_path):
    def loader():
        pipe = lp.precomputed_rows(output).split("train", 0.3)
        return lp.Loader(pipe, ledger=tmp_path / "ledger", on_change="continue")

    output = shutil.copytree(STORED / name, tmp_path / "out")
    next(iter(first := loader()))
    lp.precompute(cases.caches(data, **OLD_PIXELS)[name].variants(1), cases.encode, output, version="1")
    if name == "pixels":  # each file is a group by itself, as before
        loader().load_state_dict(first.state_dict())
    else:
        with pytest.raises(lp.StateError, match="split in another way"):
            loader().load_state_dict(first.state_dict())


def test_the_old_arguments_give_the_stored_pixels(data, tmp_path):
    lp.precompute(
        cases.caches(data, **OLD_PIXELS)["pixels"], cases.encode, tmp_path / "out", version="1", num_workers=0
    )
    assert_same(list(lp.precomputed_rows(tmp_path / "out")), list(lp.precomputed_rows(STORED / "pixels")))


def test_results_that_were_drawn_by_old_keys_are_kept_and_their_run_resumes(data, tmp_path):
    output = shutil.copytree(STORED / "keyless", tmp_path / "out")
    for _ in range(2):
        loader = lp.Loader(lp.precomputed_rows(output, columns="id").map(cases.draw).shuffle(), noise_by="key")
        loader.load_state_dict(RUNS["precomputed"]["state"])
        assert cases.steps(loader) == RUNS["precomputed"]["steps"]
        report = lp.precompute(cases.caches(data)["keyless"].variants(1), cases.encode, output, version="1", prune=True)
        assert report.removed == 0
        assert (report.computed, report.pruned) == (0, 0)
    assert lp.precomputed_rows(output).table["__key__"].to_pylist() == [f"files/{n}.npy" for n in range(3)]
