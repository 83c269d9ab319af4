"""A recipe that is one file works in every command, whether it is built in or a user's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import latentpipes as lp

RECIPE = r"""
from latentpipes import LayoutPattern, list_files, register_recipe

def scored(data_dir: str):
    return list_files(data_dir, "*.scored.pt", to="file").load_torch("file", ["latents"])

def write(writer):
    for number in range(writer.samples):
        writer.save(f"{number}.scored.pt", {"latents": writer.latent(4, 8, 8)})

register_recipe(scored, layouts=[LayoutPattern(r"[^/]*\.scored\.pt")], sample_data=write, splits_are_folders=True)
"""
COMMANDS = """
import sys
import latentpipes as lp
from latentpipes.cli import main

name = sys.argv[1]
for split, samples in ("train", "5"), ("val", "2"):
    assert main(["synth", name, f"data/{split}", "--samples", samples, "--json"]) == 0
assert len(lp.load_pipe(name, data_dir="data", split="val")) == 2
assert hasattr(lp.recipes, "scored") == (name == "scored")
main(["recipes", "--json"])
main(["inspect", "data/train", "--json"])
"""


def documents(text):
    while text := text.lstrip():
        document, end = json.JSONDecoder().raw_decode(text)
        yield document
        text = text[end:]


@pytest.mark.parametrize(("file", "name"), [("latentpipes/recipes/scored.py", "scored"), ("mine.py", "mine:scored")])
def test_one_file_is_listed_synthesized_and_detected(file, name, tmp_path):
    shutil.copytree(Path(lp.__file__).parent, tmp_path / "latentpipes")
    shutil.copytree(Path(lp.recipes.__file__).parent, tmp_path / "latentpipes/recipes", dirs_exist_ok=True)
    (tmp_path / file).write_text(RECIPE)
    ran = subprocess.run([sys.executable, "-c", COMMANDS, name], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    *_, listed, inspected = documents(ran.stdout)
    assert "scored" in [recipe["name"] for recipe in listed]
    assert (inspected["recipe"], inspected["samples"]) == ("scored", 5)


def test_a_writer_names_a_file_that_it_cannot_save(tmp_path):
    with pytest.raises(lp.RecipeError, match=r"a\.h5"):
        lp.SampleWriter(tmp_path, samples=1, seed=0, full_size=False).save("a.h5", {})
