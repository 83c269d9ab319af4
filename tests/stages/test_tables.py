"""Sources of files and manifests, and the table stages."""

import hashlib
import json
import os

import pytest

import latentpipes as lp
from tests.helpers import numbers
from tests.stages.tools import column, manifest, touch

ODD = [
    "a b.latent.pt",
    "a.v2.latent.pt",
    "b[1].latent.pt",
    "x.latent.pt/y.latent.pt",
    "z*?\\%20#.latent.pt",
    "猫.latent.pt",
]


def below(root, pipe, name="path"):
    return [path.removeprefix(f"{root}/") for path in column(pipe, name)]


def test_odd_names_are_samples_and_hidden_files_are_not(tmp_path):
    root = tmp_path / "my data [v1]"
    captions = [name.removesuffix(".latent.pt") + ".embed.pt" for name in ODD]
    touch(root, *reversed(ODD), *captions, "._a.latent.pt", ".ipynb_checkpoints/a.latent.pt")
    for spelling in (root, f"{root}/", lp.Location(root), f"file://{root}"):
        pipe = lp.list_files(spelling, "*.latent.pt").pair("path", suffix=".embed.pt", to="caption")
        assert (below(root, pipe), below(root, pipe, "caption")) == (ODD, captions)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"pattern": "*.pt"}, "a.pt s/b.pt s/t/c.pt"),
        ({"pattern": "*.pt", "recursive": False}, "a.pt"),
        ({"pattern": ["a*", "*.npy", "a.pt"]}, "a.pt s/d.npy"),
        ({"pattern": "*/*.pt"}, "s/b.pt"),
        ({"pattern": "./s/*.pt"}, "s/b.pt"),
        ({"pattern": "s/**/*.pt"}, "s/b.pt s/t/c.pt"),
        ({"pattern": "s/**"}, "s/b.pt s/d.npy s/t/c.pt"),
    ],
)
def test_patterns(tmp_path, arguments, expected):
    touch(tmp_path, "a.pt", "s/b.pt", "s/t/c.pt", "s/d.npy")
    assert below(tmp_path, lp.list_files(tmp_path, **arguments)) == expected.split()


def test_links_are_followed_without_looping(tmp_path):
    touch(tmp_path, "data/a.pt", "other/b.pt")
    links = {"data/more": "other", "data/c.pt": "other/b.pt", "other/back": "data", "data/self": "data/self"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    root = tmp_path / "data"
    assert below(root, lp.list_files(root, "*.pt")) == ["a.pt", "more/b.pt"]
    assert below(root, lp.list_files(root, "*.pt", unique=False)) == ["a.pt", "c.pt", "more/b.pt"]


def test_a_file_that_links_lead_to_is_listed_once_by_its_own_path(tmp_path):
    root, names = tmp_path / "data", [f"{n}/deep/{n}.pt" for n in range(12)]
    touch(root, *names, "../blob")
    for n in range(12):
        for other in range(12):
            (root / f"{n}/a_link_to_{other}").symlink_to(f"../{other}/deep")
    assert below(root, lp.list_files(root, "*.pt")) == sorted(names)
    assert below(root, lp.list_files(root, "3/a_link_to_4/*")) == ["3/a_link_to_4/4.pt"]
    assert below(root, lp.list_files(root, ["3/a_link_to_4/*", "4/deep/*.pt"])) == ["4/deep/4.pt"]
    for name in ("a.pt", "b.pt"):  # the Hub's cache stores equal files once
        (root / name).symlink_to("../blob")
    assert below(root, lp.list_files(root, "*.pt")) == [*sorted(names), "a.pt", "b.pt"]


def test_finding_nothing_says_what_is_there(tmp_path):
    for root, message in [(tmp_path, "is empty"), (tmp_path / "none", "no such folder")]:
        with pytest.raises(lp.RecipeError, match=f"{root}: .*{message}"):
            len(lp.list_files(root))
    touch(tmp_path, "a.npy")
    with pytest.raises(lp.RecipeError, match=r"no file matches \*\.pt.*a\.npy"):
        len(lp.list_files(tmp_path, "*.pt"))
    touch(tmp_path, os.fsdecode(b"caf\xe9.pt"))
    with pytest.raises(lp.RecipeError, match=r"caf.* is not UTF-8"):
        len(lp.list_files(tmp_path, "*.pt"))


@pytest.mark.parametrize(
    ("pattern", "arguments", "partner"),
    [
        ("*.pt", {"suffix": ".txt"}, "a_v10.txt"),
        ("a*", {"suffix": ".txt"}, "a_v10.txt"),
        ("*0.pt", {"suffix": ".txt"}, "a_v10.txt"),
        ("*.[p]t", {"suffix": ".txt"}, "a_v10.txt"),
        ("*_v10.pt", {"suffix": ".txt"}, "a.txt"),
        ("*.pt", {"suffix": ".txt", "strip": "0.pt"}, "a_v1.txt"),
        ("*.pt", {"suffix": ".pt.txt"}, "a_v10.pt.txt"),
        ("*.pt", {}, "a_v10.pt"),
    ],
)
def test_which_ending_pair_replaces(tmp_path, pattern, arguments, partner):
    touch(tmp_path, "x/a_v10.pt", *(f"y/a{end}" for end in ["_v10.txt", "_v1.txt", ".txt", "_v10.pt.txt", "_v10.pt"]))
    pipe = lp.list_files(tmp_path / "x", pattern).pair("path", root=tmp_path / "y", to="other", **arguments)
    assert below(tmp_path / "y", pipe, "other") == [partner]


def test_pair_takes_the_first_root_that_has_the_file(tmp_path):
    touch(tmp_path, "new/a.txt", "old/a.txt", "old/s/b.txt")
    pipe = manifest(tmp_path, "id,n\na,1\ns\\b,2\n")
    pipe = pipe.pair("id", root=[tmp_path / "new", tmp_path / "old"], suffix=".txt", to="path")
    assert below(tmp_path, pipe) == ["new/a.txt", "old/s/b.txt"]


def test_missing_partners_are_listed_together_or_dropped_and_counted(tmp_path):
    touch(tmp_path, "a.pt", "b.pt", "c.pt", "b.txt")
    files = lp.list_files(tmp_path, "*.pt")
    with pytest.raises(lp.SampleError, match=r"(?s)2 of 3 samples have no caption.*a\.txt.*c\.txt.*missing='drop'"):
        lp.Loader(files.pair("path", suffix=".txt", to="caption"))
    with pytest.raises(lp.SampleError, match=r"a\.text: .*missing.*root"):
        lp.Loader(files.pair("path", suffix=".text", to="file"))
    with pytest.warns(lp.PipeWarning, match="Dropped 2 of 3"):
        loader = lp.Loader(files.pair("path", suffix=".txt", to="caption", missing="drop").take(1))
    assert loader.stats.missing == 2 and below(tmp_path, loader.pipe) == ["b.pt"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"template": "{id:05}_{id}/{score:.2f}"}, "00007_7/0.50"),
        ({"template": "{{{id:>3}}}"}, "{  7}"),
        ({"field": "file", "stem": True}, "clip.v2"),
        ({"field": "file", "pattern": r"v(\d)"}, "2"),
        ({"field": "file", "stem": True, "pattern": "^[a-z]+", "hash": "md5"}, hashlib.md5(b"clip").hexdigest()),
        ({"field": "text", "hash": "sha256"}, hashlib.sha256("猫".encode()).hexdigest()),
        ({"field": "__key__"}, "a/clip.v2.mp4"),
    ],
)
def test_derive(tmp_path, arguments, expected):
    pipe = manifest(tmp_path, "id,file,text,score\n7,a\\clip.v2.mp4,猫,0.5\n")
    assert column(pipe.derive("x", **arguments), "x") == [expected]
    assert len(pipe.take(0).derive("x", **arguments)) == 0


def test_derive_names_the_lines_that_give_nothing(tmp_path):
    pipe = manifest(tmp_path, "id,n\na1,1\nb,2\n,3\n")
    with pytest.raises(lp.SampleError, match=r"(?s)line 3: 'b' does not match.*line 4: 'id' is empty"):
        len(pipe.derive("x", field="id", pattern=r"\d"))
    with pytest.raises(lp.RecipeError, match="does not fit"):
        len(pipe.derive("x", template="{id:05}"))


RECORDS = [
    {"id": "a", "n": 10, "s": 0.1, "ok": True, "big": 2**60},
    {"id": "ab", "n": 2, "s": 2.5, "ok": False, "big": 2**60 + 1},
    {"id": "b", "n": None, "s": 10.0, "ok": None, "big": 1},
]


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"id": "a"}, "a"),
        ({"id": ["a", "b"], "s": {"gt": 1}}, "b"),
        ({"id": {"gt": "a"}}, "ab b"),
        ({"id": {"glob": "a*"}}, "a ab"),
        ({"id": {"matches": "b$", "not_in": ["b"]}}, "ab"),
        ({"id": []}, ""),
        ({"n": {"ge": 2, "lt": 10}}, "ab"),
        ({"n": {"ne": 2}}, "a b"),
        ({"n": {"present": False}}, "b"),
        ({"n": None}, "b"),
        ({"s": 0.1}, "a"),
        ({"s": {"le": "2.50"}}, "a ab"),
        ({"ok": True}, "a"),
        ({"big": 2**60}, "a"),
        (lambda row: row["id"] != "ab", "a b"),
    ],
)
def test_filter(tmp_path, ending, where, kept):
    rows = [RECORDS[0], *(record.values() for record in RECORDS)]
    lines = [",".join("" if cell is None else str(cell) for cell in row) for row in rows]
    text = "\n".join(lines if ending == "csv" else map(json.dumps, RECORDS))
    assert column(manifest(tmp_path, text, f"t.{ending}").filter(where), "id") == kept.split()


def test_filter_s_errors(tmp_path):
    pipe = manifest(tmp_path, "label,n\ncat,1\n")
    for where, message in [
        ({"lable": 1}, "Did you mean 'label'"),
        ({"label": {"gt": 1}}, "cannot be tested"),
        ({"label": {"matches": "("}}, "cannot be tested"),
        (lambda row: row.label, "no attribute 'label'"),
    ]:
        with pytest.raises(lp.RecipeError, match=message):
            len(pipe.filter(where))


def test_take():
    assert [column(numbers(3).take(count), "id") for count in (0, 2, 9)] == [[], [0, 1], [0, 1, 2]]
    assert sorted(column(lp.mix([numbers(20), numbers(10, 100)]).take(3), "id")) == [0, 1, 100]


def test_a_split_is_a_partition_that_stays_as_data_grows_and_moves(tmp_path):
    def sides(root, count):
        touch(root, *(f"{number}.pt" for number in range(count)))
        return [set(below(root, lp.list_files(root).split(side, 0.2))) for side in ("train", "val")]

    (train, val), (more_train, more_val) = sides(tmp_path / "a", 200), sides(tmp_path / "b", 400)
    assert len(train | val) == len(train) + len(val) == 200 and 25 < len(val) < 55
    assert train < more_train and val < more_val
    assert 900 < len(numbers(20_000).split("validation", 0.05)) < 1100


def test_a_split_by_a_column_keeps_groups_together(tmp_path):
    pipe = manifest(tmp_path, "video,clip\n" + "".join(f"v{n // 3},{n}\n" for n in range(90)))
    train, val = (set(column(pipe.split(side, 0.5, by="video"), "video")) for side in ("train", "val"))
    assert train and val and not train & val


def test_several_manifests_each_with_its_own_folder(tmp_path):
    touch(tmp_path, "a/m.jsonl", text='{"file": "./x.pt", "id": 1, "extra": [1]}\n{"file": "/abs.pt", "id": 2}')
    touch(tmp_path, "b/m.csv", text="File,ID\nsub\\x.pt,007\n")
    touch(tmp_path, "c/m.csv", text="file,id\n")
    for where in (tmp_path / "*/m.*", [tmp_path / "a/m.jsonl", tmp_path / "?/*.csv", tmp_path / "a/m.jsonl"]):
        pipe = lp.read_manifest(where, paths="file", folder_to="folder")
        assert below(tmp_path, pipe, "file") == ["a/x.pt", "/abs.pt", "b/sub/x.pt"]
        assert below(tmp_path, pipe, "folder") == ["a", "a", "b"]
        assert (column(pipe, "id"), column(pipe, "extra")) == (["1", "2", "007"], [[1], None, None])
    assert column(lp.read_manifest(where, paths="file", root="/r"), "file") == ["/r/x.pt", "/abs.pt", "/r/sub/x.pt"]


def test_a_manifest_s_arguments(tmp_path):
    text = '{"data": [{"id": "a", "n": 1, "other": 0}]}'
    pipe = manifest(tmp_path, text, "m.dat", format="json", records="data", columns=["id"], optional=["n"], key="id")
    assert pipe[0] == {"id": "a", "n": 1} and lp.Loader(pipe).keys_at(0, 0)[0].key == "a"
    with pytest.raises(lp.SampleError, match=r"line 3: .*no 'id'"):
        len(manifest(tmp_path, "id,n\na,1\n,2\n", key="id"))
    with pytest.raises(lp.PipeError, match="no records"):
        len(manifest(tmp_path, "id,n\n", "empty.csv"))


def test_join_by_line(tmp_path):
    pipe = manifest(tmp_path, "a.mp4\nb.mp4\n", "videos.txt", names=["video"])
    touch(tmp_path, "p1.txt", "p2.txt", text="a cat\n")
    assert pipe.join(tmp_path / "p?.txt", names=["prompt"])[1] == {"video": "b.mp4", "prompt": "a cat"}
    with pytest.raises(lp.SampleError, match=r"p1\.txt: it has 1 records, and .*videos\.txt has 2"):
        len(pipe.join(tmp_path / "p1.txt", names=["prompt"]))
    with pytest.raises(lp.RecipeError, match="Join first"):
        len(pipe.take(1).join(tmp_path / "p1.txt", names=["prompt"]))
    with pytest.raises(lp.RecipeError, match=r"both .* 'video'"):
        len(pipe.join(tmp_path / "p?.txt", names=["video"]))


def test_join_by_key(tmp_path):
    pipe = manifest(tmp_path, "id,n\n1,a\n2,b\n3,c\n1,d\n")
    touch(tmp_path, "l1.jsonl", text='{"k": 3, "label": "x"}\n{"k": 9, "label": "y"}')
    touch(tmp_path, "l2.csv", text="k,label\n1,z\n")
    with pytest.raises(lp.SampleError, match=r"table\.csv, line 3: .*missing"):
        len(pipe.join(tmp_path / "l?.*", "id", "k"))
    with pytest.warns(lp.PipeWarning, match="Dropped 1 of 4"):
        assert column(pipe.join(tmp_path / "l?.*", "id", "k", missing="drop"), "label") == ["z", "x", "z"]
    touch(tmp_path, "l3.csv", text="k,label\n3,w\n")
    with pytest.raises(lp.SampleError, match=r"l3\.csv, line 2: .*'3'.*l1\.jsonl, line 1"):
        len(pipe.join(tmp_path / "l?.*", "id", "k"))
