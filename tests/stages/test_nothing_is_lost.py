"""A stage neither overwrites another's field, nor draws an absent option, nor ignores an argument."""

import pickle
from collections import Counter

import pytest
import torch
from PIL import Image

import latentpipes as lp
from tests.helpers import assert_same
from tests.stages.tools import column, saved, whole


def test_a_second_file_does_not_replace_the_first(tmp_path):
    for name, value in (("target", 1.0), ("control", 0.0)):
        torch.save({"latents": torch.full([2], value), "fps": torch.tensor([16, 1])}, tmp_path / f"a.{name}.pt")
    files = lp.list_files(tmp_path, "*.target.pt", to="target").pair("target", suffix=".control.pt", to="control")
    pipe = files.load_torch("target")
    for run in (
        lambda x: x[0],
        lambda x: lp.Loader(x, on_error="replace").peek(),
        lambda x: lp.check(x, num_workers=0),
    ):
        with pytest.raises(lp.RecipeError, match=r"load_torch\(control\).*'latents'.*load_torch\(target\).*`keys`"):
            run(pipe.load_torch("control"))
    sample = pipe.load_torch("control", {"hint": "latents", "fps": "fps"})[0]
    assert (sample["latents"].tolist(), sample["hint"].tolist()) == ([1, 1], [0, 0])
    assert pipe.drop("latents").load_torch("control")[0]["latents"].tolist() == [0, 0]


def test_images_and_dataset_items_do_not_replace_columns(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    images = lp.from_table([{"file": "a.png", "image": "a kite"}], paths="file", root=tmp_path)
    items = lp.from_dataset([{"label": 5}]).derive("label", field="index")
    for pipe, name in ((images.load_image("file", to="image"), "image"), (items, "label")):
        with pytest.raises(lp.RecipeError, match=f"'{name}', which the table"):
            pipe[0]


@pytest.mark.parametrize(
    ("cell", "stored", "other"),
    [
        ("0.1", torch.tensor(0.1), torch.tensor(0.2)),
        (3, torch.tensor([3]), torch.tensor([3, 3])),
        ("3", 3, 3.5),
        (2**53, torch.tensor(2**53), torch.tensor(2**53 + 1)),
        ([4, 8], torch.tensor([4, 8]), torch.tensor([4, 9])),
        ([4, 8], (4, 8), (4,)),
        ("a kite", "a kite", torch.zeros(2)),
    ],
    ids=str,
)
def test_the_same_value_may_come_twice(cell, stored, other, tmp_path):
    saved(tmp_path, [{"x": value, "z": torch.ones(1)} for value in (stored, other)], "pt")
    pipe = lp.from_table({"file": ["000.pt", "001.pt"], "x": [cell] * 2}, paths="file", root=tmp_path).load_torch(
        "file"
    )
    assert_same(pipe[0]["x"], stored)
    with pytest.raises(lp.RecipeError, match="overwrite the field 'x'"):
        pipe[1]


def test_a_load_fills_empty_cells_and_keeps_those_that_its_file_lacks(tmp_path):
    saved(tmp_path, [{"z": torch.ones(1), "text": "stored"}, {"z": torch.ones(1)}], "pt")
    pipe = lp.from_table({"file": ["000.pt", "001.pt"], "text": [None, "listed"]}, paths="file", root=tmp_path)
    assert whole(pipe.load_torch("file"))["text"] == column(pipe.load_torch("file"), "text") == ["stored", "listed"]


def test_an_empty_option_leaves_its_share_to_the_others():
    pipe = lp.from_table({"a": ["a"] * 1000, "b": [None] * 1000, "c": ["c"] * 1000})
    batch = whole(pipe.choose(["a", "b", "c"], "text", [1, 10, 3], report="place"))
    counts = Counter(zip(batch["text"], batch["place"].tolist(), strict=True))
    assert set(counts) == {("a", 0), ("c", 2)} and 200 < counts["a", 0] < 300
    with pytest.raises(lp.SampleError, match="to choose from"):
        pipe.choose(["a", "b"], "text", [0, 1])[0]


@pytest.mark.parametrize("label", [7, torch.tensor(7), torch.tensor([7], dtype=torch.uint8)], ids=repr)
def test_dropping_a_label_needs_a_value(label):
    pipe = lp.from_dataset([{"label": label}])
    rare = pickle.loads(pickle.dumps(pipe.dropout("label", 1e-9)))
    for run in (lambda: rare[0], lambda: lp.check(rare, num_workers=0)):
        with pytest.raises(lp.RecipeError, match=r"'label'.*value="):
            run()
    assert [int(pipe.dropout("label", 1, value)[0]["label"]) for value in (0, 10)] == [0, 10]
    assert int(pipe.dropout("label", 0)[0]["label"]) == 7


def test_masks_need_no_value_and_a_label_in_text_takes_one():
    sample = {"valid": torch.ones(3, dtype=torch.int64), "mask": torch.ones(1, dtype=torch.int64), "year": "1984"}
    pipe = lp.from_dataset([sample])
    assert_same(pipe.dropout("*", 1)[0], {"valid": sample["valid"] * 0, "mask": sample["mask"] * 0, "year": ""})
    assert pipe.dropout("year", 1, 1000).cast({"year": "int64"})[0]["year"] == 1000


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda pipe: pipe.dropout("txt*", 0.1), "txt"),
        (lambda pipe: pipe.dropout("text", 1, 5), "text"),
        (lambda pipe: pipe.dropout("text", 0.1, {"text": "", "label": 10}), "label"),
        (lambda pipe: pipe.fill_missing("x", 1, dtype="float16"), "dtype"),
        (lambda pipe: pipe.fill_missing("x", "none", like="z"), "like"),
        (lambda pipe: pipe.fill_missing("x", torch.ones(2), shape=[4]), "shape"),
        (lambda pipe: pipe.select("txt*"), "txt"),
        (lambda pipe: pipe.load_file("file*"), "file"),
        (lambda pipe: pipe.load_file("text", raw="txet"), "txet"),
        (lambda pipe: pipe.load_file("text", keys="a", raw="text"), "raw"),
    ],
)
def test_an_argument_that_would_do_nothing_raises(build, named):
    with pytest.raises(lp.RecipeError, match=named):
        build(lp.from_dataset([{"z": torch.ones(2), "text": "a kite"}]))[0]
