"""Manifests as people save them, through the stages that read and test them."""

import pytest
import torch

import latentpipes as lp

pytestmark = pytest.mark.filterwarnings("error::latentpipes.PipeWarning")


@pytest.fixture
def write(tmp_path):
    def write(text, name="m.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def values(pipe, name="id"):
    return [sample[name] for sample in pipe]


def test_another_code_page_must_be_named(write, tmp_path):
    for name in "abc":
        write(f"id,caption\n{name},кошка спит\n", f"{name}.csv", "cp1251")
    with pytest.raises(lp.SampleError, match=r"[abc]\.csv: line 2 .*`encoding=`"):
        len(lp.read_manifest(tmp_path / "*.csv"))
    assert values(lp.read_manifest(tmp_path / "*.csv", encoding="cp1251"), "caption") == ["кошка спит"] * 3


def test_join_takes_the_same_options(write):
    other = write("Подписи\nid:caption\nb:пёс\na:кошка\n", "other.csv", "koi8-r")
    pipe = lp.read_manifest(write("id\na\nb\n")).join(other, on="id", encoding="koi8-r", delimiter=":", skip_rows=1)
    assert values(pipe, "caption") == ["кошка", "пёс"]


@pytest.mark.parametrize("options", [{"encoding": "cp9999"}, {"delimiter": "::"}, {"skip_rows": -1}])
def test_a_wrong_option_is_refused_when_the_chain_is_built(options):
    with pytest.raises(lp.RecipeError, match=next(iter(options))):
        lp.read_manifest("m.csv", **options)
    with pytest.raises(lp.RecipeError, match=next(iter(options))):
        lp.read_manifest("m.csv").join("other.csv", **options)


def test_key_paths_and_on_show_which_line_is_the_header(write):
    path = write("Clips\nid;n\na;1\nb;2\n")
    assert values(lp.read_manifest(path, key="id"), "n") == ["1", "2"]
    assert values(lp.read_manifest(path, paths="id"), "n") == ["1", "2"]
    assert values(lp.read_manifest(write("id\nb\na\n", "ids.csv")).join(path, on="id"), "n") == ["2", "1"]
    assert values(lp.read_manifest(write("id\na; 4k\nb; film\n"), key="id")) == ["a; 4k", "b; film"]


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize(
    ("test", "kept"),
    [({"ge": 23.9, "lt": 24}, "a"), ({"eq": 2.5}, "b"), ({"gt": 1000}, "d"), ({"ne": 25}, "abde"), ({"le": "3"}, "b")],
)
def test_decimal_commas(write, test, kept, is_joined):
    path = write("id;fps\na;23,976\nb;2,5\nc;25\nd;1.234,5\ne;\n")
    pipe = lp.read_manifest(path)
    if is_joined:
        pipe = lp.read_manifest(write("id\na\nb\nc\nd\ne\n", "ids.csv")).join(path, on="id")
    assert values(pipe.filter({"id": {"ne": "z"}}).filter({"fps": test})) == list(kept)


def test_cells_stay_as_they_are_written(write):
    assert values(lp.read_manifest(write("id;n\na;3,7\n")).filter({"n": {"gt": 3}}), "n") == ["3,7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,n\na,1\n\nb,n/a\n", "line 4: in 'n', 'n/a' is no number"),
        ('id,n\na,1\nb,"1,200"\n', r"line 3: .*may be 1200 or 1\.200"),
        ("id;n\na;1.200\nb;2,5\n", r"line 2: .*may be 1200 or 1\.200.*`decimal="),
    ],
)
def test_a_cell_that_is_no_number_is_named(write, text, message):
    with pytest.raises(lp.SampleError, match=f"m.csv, {message}"):
        len(lp.read_manifest(write(text)).filter({"n": {"ge": 1}}))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"on": "id"}, r"scores\.csv has no column 'id', only name, n\..*other_on"),
        ({"on": "name"}, r"this pipe has no column 'name', only id\..*other_on"),
        ({"on": "id", "other_on": "name"}, "spelled as 'name'"),
    ],
)
def test_a_join_that_cannot_match_says_which_side_to_change(write, columns, message):
    with pytest.raises(lp.PipeError, match=message):
        len(lp.read_manifest(write("id\na\nb\n")).join(write("name,n\na.png,1\nb.png,2\n", "scores.csv"), **columns))


def test_a_joined_cell_is_named_with_its_own_file(write):
    pipe = lp.read_manifest(write("id\nb\na\n")).join(write("id,n\na,?\nb,2\n", "scores.csv"), on="id")
    with pytest.raises(lp.SampleError, match=r"scores\.csv, line 2: .*'\?' is no number"):
        len(pipe.filter({"n": 2}))


def test_a_check_lists_each_such_cell_once(write):
    pipe = lp.read_manifest(write("id,n\na,x\nb,2\nc,y\n"), key="id").filter({"n": {"ne": 1, "not_in": [3]}})
    assert [problem.key for problem in lp.check(pipe, num_workers=0).problems] == ["a", "c"]


@pytest.mark.parametrize("semicolons", ["a.csv", "z.csv"])
def test_one_file_s_decimal_comma_is_not_taken_for_another_s(write, tmp_path, semicolons):
    write("id;n\na;1\n", semicolons)
    write('id,n\nb,"1,200"\n')
    with pytest.raises(lp.SampleError, match="may be 1200"):
        len(lp.read_manifest(tmp_path / "*.csv").filter({"n": {"ge": 1}}))


def test_points_that_may_group_thousands_need_the_decimal_mark(write):
    path = write("id;n\na;48\nb;1.200\n")
    with pytest.raises(lp.SampleError, match=r"m\.csv, line 3: .*1\.200.*`decimal="):
        len(lp.read_manifest(path).filter({"n": {"lt": 2}}))
    assert values(lp.read_manifest(path, decimal=".").filter({"n": {"lt": 2}})) == ["b"]
    assert values(lp.read_manifest(path, decimal=",").filter({"n": 1200})) == ["b"]
    assert values(lp.read_manifest(write("id;n\na;2.5\nb;1.200\n")).filter({"n": {"lt": 2}})) == ["b"]


def test_files_that_disagree_on_a_nested_column(write, tmp_path):
    write('{"id": "a", "tags": ["x"]}\n', "a.jsonl")
    write('{"id": "b", "tags": "y"}\n', "b.jsonl")
    assert values(lp.read_manifest(tmp_path / "*.jsonl"), "tags") == [["x"], "y"]


def test_cast_and_derive_read_decimal_commas(write):
    pipe = lp.read_manifest(write("id;n\na;2,5\nb;1.234,5\n"))
    assert values(pipe.cast({"n": torch.float32}), "n") == [2.5, 1234.5]
    assert values(pipe.derive("name", template="{n:.2f}"), "name") == ["2.50", "1234.50"]
    with pytest.raises(lp.SampleError, match="may be 1200"):
        lp.read_manifest(write('id,n\na,"1,200"\n')).cast({"n": torch.float32})[0]
