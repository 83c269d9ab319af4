"""Manifests and file names as people save them give the clean file's result, or an error that names an argument."""

import json
import math
import os

import pytest
import torch

import latentpipes as lp
from tests.stages.tools import touch

pytestmark = pytest.mark.filterwarnings("error::latentpipes.PipeWarning")

RECORDS = [{"file": "a.png", "caption": "a kite"}, {"file": "b.png", "caption": "a boat"}]


@pytest.fixture
def write(tmp_path):
    def write(text, name="m.csv"):
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
        return tmp_path / name

    return write


def values(pipe, name):
    return [sample[name] for sample in pipe]


def base_names(pipe, name):
    return [path and os.path.basename(path) for path in pipe.table[name].to_pylist()]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["My clips\n", "My clips\n\n", "Clips, run 2\n\n", "Clips\nExported 2024\n\n"])
def test_a_title_above_the_header(write, title, delimiter):
    sheet = "file,caption\na.png,a kite\nb.png,a boat\n".replace(",", delimiter)
    assert list(lp.read_manifest(write(title + sheet))) == RECORDS


def test_a_title_above_one_column_of_files(write):
    assert values(lp.read_manifest(write("My clips\n\nfile\na.png\nb.png\n")), "file") == ["a.png", "b.png"]


def test_group_names_above_and_totals_below_a_sheet(write):
    path = write("Clip,,Size\nfile,caption,n\na.png,a kite,1\nb.png,a boat,2\nTotal,,3\n")
    assert list(lp.read_manifest(path).select("file", "caption")) == RECORDS
    assert values(lp.read_manifest(write("word,n\nkite,1\ntotal,1\n")), "word") == ["kite", "total"]


def test_decimal_commas_in_one_column_make_points_in_another_unclear(write):
    path = write("id\twidth\tseconds\na\t1.920\t2,5\nb\t854\t3\n", "m.tsv")
    with pytest.raises(lp.SampleError, match=r"m\.tsv, line 2: .*`decimal="):
        len(lp.read_manifest(path).filter({"width": {"ge": 720}}))
    assert len(lp.read_manifest(path, decimal=",").filter({"width": {"ge": 720}})) == 2


@pytest.mark.parametrize("gap", ["", "\n"])
def test_prompts_with_bare_commas_are_not_taken_for_a_sheet(write, gap):
    prompts = ["a cat, 4k", "a dog, film", "a fox, noir"]
    path = write(f"prompt\n{gap}" + "\n".join(prompts))
    with pytest.raises(lp.SampleError, match=r"m\.csv: .*`skip_rows=.*format='lines', skip_rows=1"):
        len(lp.read_manifest(path))
    assert values(lp.read_manifest(path, format="lines", skip_rows=1), "text") == prompts


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("id;n\na;2,5\nb;1,250\n", None, [2.5, 1.25]),
        ("id|n\na|2,5\nb|1,250\n", None, [2.5, 1.25]),
        ("id;n\na;2,5\nb;1.250\n", ",", [2.5, 1250]),
        ("id;n\na;2.5\nb;1.250\n", None, [2.5, 1.25]),
        ('id,n\na,2.5\nb,"1,250"\n', ".", [2.5, 1250]),
    ],
)
def test_filter_and_weight_read_numbers_alike(write, text, decimal, expected):
    pipe = lp.read_manifest(write(text), key="id", decimal=decimal)
    assert [values(pipe.filter({"n": number}), "id") for number in expected] == [["a"], ["b"]]
    plain = lp.from_table({"id": ["a", "b"], "n": expected}, key="id")
    assert len(lp.Loader(pipe.weight("n"))) == len(lp.Loader(plain.weight("n")))


def test_the_decimal_mark_holds_for_cast_and_derive(write):
    pipe = lp.read_manifest(write("id;n\na;23,976\nb;1.920\n"), decimal=",")
    assert values(pipe.cast({"n": torch.float64}), "n") == [23.976, 1920]
    assert values(pipe.derive("name", template="{n:.1f}"), "name") == ["24.0", "1920.0"]


def test_nan_is_an_empty_cell(write):
    rows = [{"text": "a kite", "n": 1, "mixed": 1.5}, dict.fromkeys(["text", "n", "mixed"], math.nan), {"mixed": "x"}]
    found = lp.read_manifest(write(rows, "m.json")).table
    assert found["text"].to_pylist() == ["a kite", None, None]
    assert found["n"].to_pylist() == [1, None, None]
    assert found["mixed"].to_pylist() == ["1.5", None, "x"]


@pytest.mark.parametrize("name", ["m.jsonl", "m.json"])
@pytest.mark.parametrize(("indent", "between"), [(2, "\n"), (2, ""), (None, ""), (None, ",\n")])
def test_json_lines_with_any_line_breaks(write, name, indent, between):
    assert list(lp.read_manifest(write(between.join(json.dumps(x, indent=indent) for x in RECORDS), name))) == RECORDS


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ({"a.png": {"caption": "a kite"}, "b.png": {"caption": "a boat"}}, {"names": ["file"]}),
        ({"a.png": "a kite", "b.png": "a boat"}, {"names": ["file", "caption"]}),
        ({"data": {"a.png": "a kite", "b.png": "a boat"}}, {"names": ["file", "caption"], "records": "data"}),
        ({"file": {"0": "a.png", "1": "b.png"}, "caption": {"0": "a kite", "1": "a boat"}}, {}),
    ],
)
def test_a_json_object_of_records(write, content, options):
    assert list(lp.read_manifest(write(content, "m.json"), **options)) == RECORDS


def test_the_keys_of_a_json_object_are_a_column(write):
    assert list(lp.read_manifest(write({"a": {"n": 1}, "b": {"n": 2}}, "m.json"))) == [
        {"key": "a", "n": 1},
        {"key": "b", "n": 2},
    ]
    assert list(lp.read_manifest(write({"a.png": "a kite"}, "m.json"))) == [{"key": "a.png", "text": "a kite"}]
    with pytest.raises(lp.SampleError, match=r"m\.json: .*`records`.*'data'"):
        len(lp.read_manifest(write({"data": {"a.png": {"n": 1}}}, "m.json")))


def test_extensions_match_in_any_letter_case(tmp_path, write):
    touch(tmp_path, "a.JPG", "a.TXT", "b.jpg", "b.Txt", "c.Jpg", "c.txt", "A.txt", "a_1.NPZ", "b_1.npz", "c_1.npz")
    photos = lp.list_files(tmp_path, "*.jpg")
    assert base_names(photos, "path") == ["a.JPG", "b.jpg", "c.Jpg"]
    assert base_names(lp.list_files(tmp_path, "*[.]jpg"), "path") == ["b.jpg"]
    assert base_names(lp.list_files(tmp_path, "*[.]jpg").pair("path", suffix="_1.npz", to="z"), "z") == ["b_1.npz"]
    assert base_names(photos.pair("path", pattern="[.]txt", to="t", optional=True), "t") == [None, None, "c.txt"]
    for options in ({}, {"strip": ".jpg"}, {"optional": True}, {"missing": "drop"}):
        paired = photos.pair("path", suffix=".txt", to="text", **options)
        assert base_names(paired, "text") == ["a.TXT", "b.Txt", "c.txt"]
    assert base_names(photos.pair("path", pattern="_*.npz", to="z"), "z") == ["a_1.NPZ", "b_1.npz", "c_1.npz"]
    write("path,n\nc.jpg,3\nb.JPG,2\na.jpg,1\n", "m.CSV")
    assert values(photos.join(tmp_path / "*.csv", on="path"), "n") == ["1", "2", "3"]


@pytest.fixture
def numbered(tmp_path):
    touch(tmp_path, *(f"data/{n}.npy" for n in range(12)))
    return lp.list_files(tmp_path / "data")


@pytest.mark.parametrize("options", [{}, {"columns": ["caption"]}])
@pytest.mark.parametrize("name", ["{}.npy", "data/{}.npy", "C:\\clips\\{}.MP4"])
@pytest.mark.parametrize("count", [12, 15])
def test_a_join_without_on_matches_by_the_column_that_names_the_files(numbered, write, name, options, count):
    sheet = write("file_name,caption\n" + "".join(f"{name.format(n)},take {n}\n" for n in range(count)))
    expected = [f"take {path.removesuffix('.npy')}" for path in base_names(numbered, "path")]
    assert values(numbered.join(sheet, **options), "caption") == expected


@pytest.mark.parametrize(
    "names", [range(12), [f"{n}.npy" for n in range(1, 13)], [f"{n // 2}.npy" for n in range(12)]], ids=str
)
def test_a_join_raises_where_it_is_unclear_whether_a_column_names_the_files(numbered, write, names):
    sheet = write("id,caption\n" + "".join(f"{name},{n}\n" for n, name in enumerate(names)))
    with pytest.raises(lp.RecipeError, match=r"'id' of .*m\.csv.*`on`.*`by_line=True`"):
        len(numbered.join(sheet))
    assert values(numbered.join(sheet, by_line=True), "caption") == list(map(str, range(12)))


def test_labels_and_captions_join_by_line(numbered, write):
    sheet = write("label,caption\n" + "".join(f"{n % 10},take {n}\n" for n in range(12)))
    assert values(numbered.join(sheet), "caption") == [f"take {n}" for n in range(12)]


@pytest.mark.parametrize("order", [sorted, list])
def test_the_column_that_names_the_files_may_have_the_same_name_on_both_sides(numbered, write, order):
    sheet = write("path,caption\n" + "".join(order(f"{n}.npy,{n}.npy\n" for n in range(12))))
    assert values(numbered.join(sheet), "caption") == base_names(numbered, "path")


@pytest.mark.parametrize("use", [lambda x: x.cast({"n": "float32"}), lambda x: x.derive("m", template="{n:.0f}")])
def test_a_point_that_may_separate_thousands_is_refused_by_cast_and_derive_too(use, tmp_path):
    (tmp_path / "m.csv").write_text("id;n\na;1.920\nb;854\n")
    with pytest.raises(lp.SampleError, match="decimal="):
        use(lp.read_manifest(tmp_path / "m.csv"))[0]
