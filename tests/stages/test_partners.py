"""Partners by wildcard, and partners and members that only some samples have."""

import io
import json
import tarfile
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

import latentpipes as lp
from latentpipes.plan import table_cache
from tests.helpers import assert_same
from tests.servers import http_server
from tests.stages.tools import column, manifest, metered, randn, saved, touch, whole


def names(pipe, field):
    return [path and path.rpartition("/")[2] for path in pipe.table[field].to_pylist()]


def test_a_wildcard_gives_a_file_to_the_longest_name(tmp_path):
    touch(tmp_path, "a.png", "a_1.png", "x/[b].png", "a_zz.npz", "a_1_yy.npz", "x/[b]_q.npz", "x/b_q.npz", "a_zz.txt")
    pipe = lp.list_files(tmp_path, "*.png").pair("path", pattern="_*.npz", to="z")
    assert column(pipe, "z") == [str(tmp_path / name) for name in ("a_zz.npz", "a_1_yy.npz", "x/[b]_q.npz")]
    assert [(x.kind, x.file) for x in lp.check(pipe, num_workers=0).problems] == [("orphan", f"{tmp_path}/x/b_q.npz")]


def test_a_wildcard_looks_in_each_root_and_under_either_spelling(tmp_path):
    touch(tmp_path, "é.png", "b.png", "c.png", unicodedata.normalize("NFD", "one/é_1.pt"), "one/c_1.pt")
    touch(tmp_path, "two/b_2.pt", "two/c_2.pt")
    pipe = lp.list_files(tmp_path, "*.png").pair(
        "path", root=[tmp_path / "one", tmp_path / "two"], pattern="_?.pt", to="z"
    )
    assert names(pipe, "z") == ["b_2.pt", "c_1.pt", unicodedata.normalize("NFD", "é_1.pt")]


def test_no_match_and_several_are_refused_at_start(tmp_path):
    touch(tmp_path, "a.png", "b.png", "a_1.pt")
    files = lp.list_files(tmp_path, "*.png")
    with pytest.raises(lp.SampleError, match=r"b_\*\.pt: .*z file.*missing"):
        len(files.pair("path", pattern="_*.pt", to="z"))
    with pytest.warns(lp.PipeWarning, match="Dropped 1 of 2"):
        assert names(files.pair("path", pattern="_*.pt", to="z", missing="drop"), "z") == ["a_1.pt"]
    touch(tmp_path, "b_1.pt", "b_2.pt")
    with pytest.raises(lp.SampleError, match=r"b\.png: it has 2 z files: b_1\.pt, b_2\.pt.*every=True"):
        len(files.pair("path", pattern="_*.pt", to="z"))
    for wrong in ({"pattern": "*", "suffix": ".pt"}, {"pattern": "*/a.pt"}):
        with pytest.raises(lp.RecipeError, match="pattern"):
            files.pair("path", to="z", **wrong)


@pytest.mark.parametrize("form", ["beside", "folder", "list"])
def test_one_of_every_partner_is_drawn_and_only_that_is_read(tmp_path, form):
    counts, mark = {"a": 1, "b": 11}, "/" if form == "folder" else "_"
    files = {stem: [f"{stem}{mark}{n}.npy" for n in range(count)] for stem, count in counts.items()}
    for stem, own in files.items():
        touch(tmp_path, f"{stem}.png", *own)
        for number, name in enumerate(own):
            np.save(tmp_path / name, np.full(50_000, ord(stem) * 100 + number, np.int32))
    if form == "list":
        text = "".join(json.dumps({"texts": own}) + "\n" for own in files.values())
        paired = manifest(tmp_path, text, "all.jsonl").pair("texts", to="text", every=True)
    else:
        paired = lp.list_files(tmp_path, "*.png").pair("path", pattern=f"{mark}*.npy", to="text", every=True)
    assert paired.table["text_10"].to_pylist() == [None, str(tmp_path / files["b"][10])]
    pipe = paired.choose("text_*", to="text", report="which").load_numpy("text").select("text", "which")
    loader, seen = lp.Loader(pipe.batch(2)), set()
    for epoch in range(60):
        with metered() as read:
            batch = loader.batch_at(epoch, 0)
        assert read.bytes < 450_000 and batch["which"] == [f"text_{n % 100}" for n in batch["text"][:, 0].tolist()]
        seen.update(batch["text"][:, 0].tolist())
    assert seen == {9700, *range(9800, 9811)}
    (tmp_path / files["b"][1]).write_bytes(b"bad")
    assert [x.file for x in lp.check(pipe, num_workers=0).problems] == [str(tmp_path / files["b"][1])]


def test_each_listed_partner_must_exist(tmp_path):
    touch(tmp_path, "a.pt")
    with pytest.raises(lp.SampleError, match=r"b\.pt: .*text file.*missing"):
        len(manifest(tmp_path, '{"texts": ["a", "b"]}\n', "m.jsonl").pair("texts", suffix=".pt", to="text", every=True))


@pytest.fixture
def some_masks(tmp_path):
    """Samples 1 and 2 of 5 have a mask."""
    files = saved(tmp_path / "latents", [{"z": randn(4, 2, 3, seed=n)} for n in range(5)], "pt")
    (tmp_path / "masks").mkdir()
    for n in (1, 2):
        torch.save({"m": randn(1, 2, 3, seed=n)}, tmp_path / f"masks/{n:03}.pt")
    return files.pair("path", root=tmp_path / "masks", to="mask", optional=True).load_torch("path", "z")


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize(
    "load",
    [
        lambda pipe: pipe.load_torch("mask"),
        lambda pipe: pipe.load_torch("mask", "m"),
        lambda pipe: pipe.load_torch("mask", "m*"),
        lambda pipe: pipe.load_file("mask", keys={"m": "m"}),
        lambda pipe: pipe.load_torch("mask", "m", slice={"dim": 0, "length": 1, "start": "random"}),
    ],
)
def test_an_absent_partner_gets_its_default_in_any_batch(some_masks, load, size):
    pipe = load(some_masks).fill_missing("m", 1, like="z", shape=[1, -1, -1], report="filled").select("m", "filled")
    batches = list(lp.Loader(pipe.batch(size)))
    expected = torch.stack([randn(1, 2, 3, seed=n) if n in (1, 2) else torch.ones(1, 2, 3) for n in range(5)])
    assert_same(torch.cat([batch["m"] for batch in batches]), expected)
    assert torch.cat([batch["filled"] for batch in batches]).tolist() == [True, False, False, True, True]
    assert not lp.check(pipe, num_workers=0).problems


def test_without_a_default_an_absent_partner_is_none(some_masks):
    pipe = some_masks.load_torch("mask", "m")
    assert [x is None for x in whole(pipe.collate({"m": "list"}))["m"]] == [True, False, False, True, True]
    assert [x is None for x in column(some_masks.load_file("mask"), "mask")] == [True, False, False, True, True]
    with pytest.raises(lp.SampleError, match="fill_missing"):
        whole(pipe)


def test_absent_partners_change_no_other_sample_s_noise(some_masks):
    pipe = some_masks.load_torch("mask", "m", slice={"dim": 2, "length": 1, "start": "random"}).collate({"m": "list"})
    for epoch in range(4):
        together = lp.Loader(pipe.batch(5)).batch_at(epoch, 0)["m"]
        assert_same(together, [lp.Loader(pipe.batch(1)).batch_at(epoch, step)["m"][0] for step in range(5)])


def test_an_optional_partner_is_kept_by_the_option_missing_and_by_join(some_masks, tmp_path):
    assert len(lp.load_recipe(f"{__name__}:as_recipe", pipe=some_masks, missing="drop")) == 5
    joined = lp.list_files(tmp_path / "latents", "*.pt").join(some_masks, on="path").load_torch("mask", "m")
    assert joined[0]["m"] is None


def as_recipe(pipe):
    return pipe


def test_an_optional_partner_that_nobody_has_raises(tmp_path):
    touch(tmp_path, "a.png")
    with pytest.raises(lp.RecipeError, match=r"no sample.*a\.txt.*`suffix`"):
        len(lp.list_files(tmp_path).pair("path", suffix=".txt", to="t", optional=True))
    touch(tmp_path, "b.png", "b.txt")
    subset = lp.list_files(tmp_path, "*.png").filter({"path": "a.png"})
    assert names(subset.pair("path", suffix=".txt", to="t", optional=True), "t") == [None]


def test_optional_pictures_and_scores(tmp_path):
    touch(tmp_path, "a.pt", "b.pt", "b.json", text='{"score": 2}')
    Image.new("RGB", (6, 4), "white").save(tmp_path / "b.png")
    pipe = lp.list_files(tmp_path, "*.pt").pair("path", suffix=".png", to="mask", optional=True)
    pipe = pipe.pair("path", suffix=".json", to="json", optional=True).probe("json", columns="score")
    pipe = pipe.load_image("mask", size=2).fill_missing("mask", 0, shape=[3, 2, 2], dtype="uint8")
    pipe = pipe.fill_missing("score", -1).select("mask", "score")
    assert [(int(own["mask"].max()), own["score"]) for own in pipe] == [(0, -1), (255, 2)]
    assert not lp.check(pipe, num_workers=0, quick=True).problems


def test_wildcards_on_a_server_and_in_a_kept_table(tmp_path, monkeypatch):
    monkeypatch.setattr(table_cache, "LARGE", 0)
    touch(tmp_path, "a.png", "b.png", "a_1.txt", text="cat")

    def captions(root):
        pipe = lp.list_files(root, "*.png").pair("path", pattern="_*.txt", to="t", optional=True)
        return column(pipe.load_file("t"), "t")

    assert captions(tmp_path) == captions(tmp_path) == ["cat", None]
    touch(tmp_path, "b_2.txt", text="dog")
    with http_server(tmp_path) as server:
        assert captions(tmp_path) == captions(server.url) == ["cat", "dog"]


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, text in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))


def test_optional_members(tmp_path):
    write_tar(tmp_path / "0.tar", {"a.txt": "x", "a.cls": "3", "b.txt": "y"})
    write_tar(tmp_path / "1.tar", {"c.txt": "z"})
    pipe = lp.tar_rows(tmp_path, optional="cls").load_file("*").fill_missing("cls", 1000)
    assert_same(whole(pipe), {"txt": ["x", "y", "z"], "cls": torch.tensor([3, 1000, 1000])})
    assert whole(lp.recipes.webdataset_latents(tmp_path, optional=["cls"]))["cls"] == [3, None, None]
    with pytest.raises(lp.RecipeError, match="Did you mean 'cls'"):
        len(lp.tar_rows(tmp_path, optional="cl"))


@pytest.mark.parametrize(
    ("root", "expected"),
    [
        ("a/09.tar", ["a09"]),
        ("a/{09..10}.tar", ["a09", "a10"]),
        ("a/{9..10}.tar", ["a10", "a9"]),
        ("{b,a}/{09,10}.tar", ["a09", "a10", "b09", "b10"]),
        ("{x,y}", ["{x,y}09", "{x,y}10", "{x,y}9"]),
    ],
)
def test_the_root_is_a_tar_or_tars_in_braces(tmp_path, root, expected):
    for folder in ("a", "b", "{x,y}"):
        for name in ("09", "9", "10"):
            write_tar(tmp_path / folder / f"{name}.tar", {"s.txt": folder + name})
    assert column(lp.tar_rows(tmp_path / root).load_file("txt"), "txt") == expected


def test_braces_keep_the_folder_s_keys_and_name_a_missing_tar(tmp_path):
    for name in ("0", "1"):
        write_tar(tmp_path / f"{name}.tar", {"s.txt": name})
    assert lp.tar_rows(tmp_path / "{0..1}.tar").table == lp.tar_rows(tmp_path).table
    with pytest.raises(lp.SampleError, match=r"2\.tar"):
        len(lp.tar_rows(tmp_path / "{0..2}.tar"))
    with pytest.raises(lp.RecipeError, match="twice"):
        len(lp.tar_rows(tmp_path / "{0,0}.tar"))
