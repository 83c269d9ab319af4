"""Files that look like data are listed and paired, or an error says why not."""

import unicodedata

import numpy as np
import pytest

import latentpipes as lp
from tests.stages.test_shards import write_tar
from tests.stages.tools import column, touch

CLUTTER = ["._a.txt", ".ipynb_checkpoints/a.txt", ".git/x/a.txt", ".DS_Store", "notes.md", ".hidden/notes.md"]


def keys(pipe):
    return pipe.table["__key__"].to_pylist()


def passed_over(pipe, root):
    return [x.file.removeprefix(f"{root}/") for x in lp.check(pipe, num_workers=0).problems if x.kind == "passed_over"]


def test_a_match_that_is_only_there_compressed_raises(tmp_path, recwarn):
    touch(root := tmp_path / "data", "a.txt", "a.txt.gz", ".b.txt", "x/.cached/y/b.txt", *CLUTTER)
    assert keys(lp.list_files(root, "*.txt")) == ["a.txt"] and not recwarn
    touch(root, "b.txt.gz")
    with pytest.raises(lp.SampleError, match=r"b\.txt\.gz: .*compressed.*`pattern`"):
        len(lp.list_files(root, "*.txt"))
    assert keys(lp.list_files(root, "*[.]txt")) == ["a.txt"]
    assert passed_over(lp.list_files(root, "*.txt"), root) == ["b.txt.gz"]
    lp.check(lp.list_files(root, "*.txt"), num_workers=0).write(tmp_path / "report")
    excused = lp.list_files(root, "*.txt").exclude(tmp_path / "report")
    recwarn.clear()
    assert len(excused) == 1 and lp.check(excused, num_workers=0).ok and not recwarn


def test_a_pattern_that_spells_the_dot_lists_what_is_hidden(tmp_path):
    touch(tmp_path, ".pre/a.pt", ".pre/x/b.pt", ".pre/.deep/c.pt", "y/.pre/d.pt", ".e.pt", "f.pt")
    for pattern, expected in {
        ".pre/*.pt": [".pre/a.pt"],
        ".pre/**": [".pre/a.pt", ".pre/x/b.pt"],
        "**/.pre/*.pt": [".pre/a.pt", "y/.pre/d.pt"],
        ".*.pt": [".e.pt"],
        "*.pt": ["f.pt"],
    }.items():
        assert keys(lp.list_files(tmp_path, pattern)) == expected


def test_a_tar_says_which_members_it_leaves_out(tmp_path):
    write_tar(tmp_path / "0.tar", dict.fromkeys(["./a.txt", "._a.txt", "README", ".x/b.txt", "../c.txt"], b"text"))
    with pytest.raises(lp.SampleError, match=r"0\.tar: its members \.x/b\.txt, \.\./c\.txt have"):
        len(lp.tar_rows(tmp_path))
    assert passed_over(lp.tar_rows(tmp_path), tmp_path) == ["0.tar"]


@pytest.mark.parametrize(("listed", "stored"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_pair_in_either_spelling(listed, stored, tmp_path):
    ours, theirs = ([unicodedata.normalize(form, name) for name in ("é.npy", "e.npy")] for form in (listed, stored))
    for number, name in enumerate(theirs):
        np.save(tmp_path / name, number)
    table, other = lp.from_table({"f": ours}, "f", "f", tmp_path), lp.from_table({"f": theirs, "n": [0, 1]})
    for pipe in (table.pair("f", to="n").load_numpy("n"), table.load_numpy("f", to="n"), table.join(other, on="f")):
        assert list(map(int, column(pipe, "n"))) == [0, 1]
    for pipe in (table.pair("f", to="n", missing="drop"), table.join(other, on="f", missing="drop")):
        assert len(pipe) == 2


def test_a_strip_that_does_not_match_raises_where_it_loses_the_sidecar(tmp_path):
    touch(tmp_path, "a.png", "a.txt", "b.jpg", "b.txt")
    images = lp.list_files(tmp_path, ["*.png", "*.jpg"])
    for options in ({}, {"suffix": ".txt", "optional": True}, {"suffix": ".txt", "missing": "drop"}):
        with pytest.raises(lp.RecipeError, match=r"b\.jpg does not end in '\.png'.*`strip`"):
            len(images.pair("path", strip=".png", to="other", **options))
    names = lp.from_table({"name": ["a.png", "b"]}).pair("name", root=tmp_path, strip=".png", suffix=".txt", to="text")
    assert names.table["text"].to_pylist() == [f"{tmp_path}/a.txt", f"{tmp_path}/b.txt"]
