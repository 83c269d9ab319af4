import inspect
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import latentpipes as lp
from latentpipes.cli.source import split_words
from latentpipes.synth import synthesize
from tests.checking import faults

RECIPES = [name for name in lp.recipes.__all__ if name != "mds_latents"]  # its writer takes long to import


@pytest.mark.parametrize("recipe", lp.recipes.__all__)
def test_recipes_shows_every_param(cli, recipe):
    assert recipe in cli("recipes").out
    shown, facts = cli("recipes", recipe).out, cli("recipes", recipe, "--json").json
    names = list(inspect.signature(getattr(lp.recipes, recipe)).parameters)
    assert [param["name"] for param in facts["params"] if param["help"]] == names
    assert all(word in shown for word in [*names, "Layout", "Batch"])
    assert {*names, "exclude", "num_workers"} <= yaml.safe_load(cli("recipes", recipe, "--yaml").out).keys()


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_synth_and_recipes_print_runs(cli, recipe):
    command = shlex.split(cli("synth", recipe, "my [data] #1", "--samples", 5).out.splitlines()[-1])
    assert "steps 2, samples 5, failures 0" in cli(*command[1:]).out
    Path("mine.yaml").write_text(cli("recipes", recipe, "--yaml").out)
    assert "data_dir" in cli("run", "mine.yaml").err
    assert cli("run", "mine.yaml", command[3], "--json").json["runs"][0]["samples"] == 5
    Path("mine.yaml").write_text(cli("recipes", recipe, "--yaml", command[3]).out)
    assert cli("check", "config=mine.yaml", "--quick", "--num-workers", 0, "--json").json["samples"] == 5
    assert "batch(" in cli("recipes", "mine.yaml").out


def test_overrides_are_typed_and_paths_stay_as_typed():
    words = [
        "a=1",
        "b=0.5",
        "c=null",
        "d=[x, 2]",
        "e=007",
        "f=a #b: c",
        "g='1'",
        "h=https://h/?x=1",
        "./a=b.yaml",
        "i=~",
    ]
    expected = {"a": 1, "b": 0.5, "c": None, "d": ["x", 2], "e": "007", "f": "a #b: c", "g": "1"}
    assert split_words(words) == ("./a=b.yaml", expected | {"h": "https://h/?x=1", "i": "~"})


def test_run_reports_the_batch_and_the_profile(cli, dataset):
    words = "run", "mochi_latents", "--max-batches", 2, f"data_dir={dataset('mochi_latents')}", "batch_size=3"
    [run] = cli(*words, "dtype.z_0=float32", "--num-workers", 2, "--no-persistent-workers", "--profile", "--json").json[
        "runs"
    ]
    assert run["batch"][0] == {"key": "z_0", "shape": [3, 12, 3, 12, 20], "dtype": "float32", "device": "cpu"}
    assert (run["steps"], run["samples"], run["bytes"]) == (2, 6, 6 * (12 * 3 * 12 * 20 * 4 + 16 * 64 * 4 + 16))
    costs = {cost["stage"]: cost for cost in run["profile"]}
    assert costs["load_torch(latent)"]["bytes"] >= 6 * 24 * 3 * 12 * 20 * 2
    assert run["bottleneck"] == max(costs, key=lambda stage: costs[stage]["seconds"])
    text = cli(*words, "--max-batches", 0, "--profile").out
    assert "steps 4, samples 10" in text and "MB/s" in text and "The bottleneck is" in text


def test_run_sums_up_a_failure_at_the_first_batch(cli):
    root = synthesize("mochi_latents", "data", 4)
    faults.cut(root / "part0/clip_00000.latent.pt")
    ran = cli("run", "mochi_latents", f"data_dir={root}", "shuffle=false")
    assert ran.status == 1 and "steps 0, samples 0, failures 1" in ran.out
    assert "clip_00000.latent.pt" in ran.err and "Traceback" not in ran.err
    ran = cli("run", "mochi_latents", f"data_dir={root}", "on_error=replace")
    assert ran.status == 0 and "samples 4, failures 1" in ran.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "name a recipe"),
        ("run mochi_latent", "Did you mean 'mochi_latents'"),
        ("run mochi_latents data", "key=value"),
        ("run mochi_latents --batch-size 2", "key=value"),
        ("run mochi_latents --max-batches -1", "--max-batches: '-1'"),
        ("run mochi_latents --flows v2t", "config=FILE"),
        ("check mochi_latents data_dir=nowhere", "no such folder"),
        ("check wan_tensors data_dir=.", "metadata.csv"),
        ("check nowhere.yaml", "no such file"),
        ("check mochi_latents --report no/where.jsonl", "not a writable folder"),
        ("check mochi_latents --write-stats s.txt", "must end in"),
        ("check mochi_latents --write-stats s.pt --quick", "--quick"),
        ("recipes wan_tensors manifests=x", "Did you mean 'manifest'"),
        ("synth wan new", "no sample data"),
    ],
)
def test_expected_failures_are_messages(cli, words, message):
    ran = cli(*words.split())
    assert ran.status == 2 and message in ran.err and "Traceback" not in ran.err


def test_check_from_problems_to_training(cli):
    root = synthesize("mochi_latents", "data", 16)
    data = "mochi_latents", f"data_dir={root}", "--num-workers", 0
    assert cli("check", *data).status == 0
    planted = faults.mochi_latents(root)
    ran = cli("check", *data, "--report", "bad.jsonl", "--write-stats", "stats.pt")
    assert ran.status == 1 and all(name in ran.out for _, _, name in planted)
    assert all(text in ran.out for text in ["not_finite: 4", "[1, 15, 64]", "8 good samples", "exclude=bad.jsonl"])
    assert len(Path("bad.jsonl").read_text().splitlines()) == len(cli("check", *data, "--json").json["problems"]) == 11
    ran = cli("run", *data, "exclude=bad.jsonl", "extra_stages=[{normalize: {fields: z_0, stats_file: stats.pt}}]")
    assert ran.status == 0 and "samples 8, failures 0" in ran.out and "warning: Left out" in ran.err
    ran = cli("check", *data, "exclude=bad.jsonl")
    assert ran.status == 0 and "no problems beyond the 11 that exclude names" in ran.out
    assert "no such folder" in cli("check", "mochi_latents", "data_dir=nowhere", "--json").json["error"]


def test_check_shows_twenty_of_a_kind_and_names_as_text(cli):
    root = synthesize("mochi_latents", "data", 1)
    for number in range(25):
        (root / f"[red]:smile:\x1b[2J{number:02}.latent.pt").touch()
    ran = cli("check", "mochi_latents", f"data_dir={root}")
    assert "missing: 25" in ran.out and "and 5 more" in ran.out
    assert "[red]:smile:\\x1b[2J19" in ran.out and "2J20" not in ran.out and "\x1b" not in ran.out


def test_commands_import_a_format_of_the_user(tmp_path):
    (tmp_path / "my_formats.py").write_text(
        "import torch, latentpipes as lp\n"
        "@lp.extend.register_format\n"
        "class Floats(lp.extend.Format):\n"
        "    endings = ['.f32']\n"
        "    def read(self, file):\n"
        "        return {'x': lp.extend.Ref(file, 0, torch.float32, (file.size // 4,))}\n"
    )
    (tmp_path / "data").mkdir()
    for n in range(5):
        (tmp_path / f"data/{n}.f32").write_bytes(bytes(12))

    def command(*words):  # in a process of its own, so that the format stays out of the other tests
        line = [sys.executable, "-m", "latentpipes", *words, "--import", "my_formats"]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    (tmp_path / "mine.yaml").write_text(command("inspect", "data", "--yaml"))
    assert json.loads(command("run", "mine.yaml", "--json"))["runs"][0]["samples"] == 5


def test_a_module_that_cannot_be_imported_is_named(cli):
    for name in ("absent_module", "folder/formats.py"):
        ran = cli("recipes", "--import", name)
        assert ran.status == 2 and name.removesuffix(".py") in ran.err and "PYTHONPATH" in ran.err
