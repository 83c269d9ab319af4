import csv
import io
import random
import re

import pytest

from latentpipes.errors import SampleError
from tests.formats.test_manifest import read, rows_of

pytestmark = pytest.mark.filterwarnings("error::latentpipes.PipeWarning")

PLAIN = "video,caption,id\na.mp4,a dog,007\nb.mp4,a cat,\nc.mp4,NA,3\n"
ROWS = [
    {"video": "a.mp4", "caption": "a dog", "id": "007"},
    {"video": "b.mp4", "caption": "a cat", "id": None},
    {"video": "c.mp4", "caption": "NA", "id": "3"},
]
SAVED = {
    "semicolons": PLAIN.replace(",", ";"),
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "declared delimiter": "sep=:\n" + PLAIN.replace(",", ":"),
    "title": "Training clips\n" + PLAIN,
    "title that is a column's name": "Video\n" + PLAIN,
    "padded title": "Training clips,,\n,,\n" + PLAIN,
    "padded title, semicolons": ("Training clips,,\n" + PLAIN).replace(",", ";"),
    "title with a comma": "Clips, second run\n\n" + PLAIN,
    "title with a comma, semicolons": "Clips, second run\n" + PLAIN.replace(",", ";"),
    "comment": "# exported, by a script\n" + PLAIN,
    "double-spaced": "\n" + PLAIN.replace("\n", "\n\n"),
    "empty rows": PLAIN.replace("007\n", "007\n,,\n , ,\n"),
    "spaces": PLAIN.replace(",", " , "),
    "spaces around quotes": PLAIN.replace("a dog", ' "a dog" ').replace("007", '"007" '),
    "trailing delimiter": PLAIN.replace("\n", ",\n"),
    "trailing delimiter on rows": PLAIN.replace("007\n", "007,\n"),
    "joined files": PLAIN.replace("007\n", "007\nvideo,caption,id\n"),
}


@pytest.mark.parametrize("options", [{}, {"columns": ["video", "caption", "id"]}, {"expected": ["id"]}])
@pytest.mark.parametrize("how", SAVED)
def test_as_people_save_it(how, options):
    table = read("m.csv", SAVED[how], **options)
    assert rows_of(table) == ROWS
    lines = SAVED[how].split("\n")
    assert [lines[line - 1][:5] for line in table["__line__"].to_pylist()] == ["a.mp4", "b.mp4", "c.mp4"]


def test_columns_find_a_header_that_nothing_else_marks():
    text = "Source,,Text\n" + PLAIN.replace(".mp4", "")
    assert rows_of(read("m.csv", text, columns=["caption"])) == [{"caption": row["caption"]} for row in ROWS]
    with pytest.raises(SampleError, match=r"column 2 has values but no name in line 1.*`columns`"):
        read("m.csv", text)


def test_one_column():
    assert rows_of(read("m.csv", 'caption\n"a, b"\nc; d\ne\n')) == [{"caption": x} for x in ("a, b", "c; d", "e")]
    assert rows_of(read("m.csv", ",caption\n0,a\n1,b\n"))[1] == {"column_1": "1", "caption": "b"}


@pytest.mark.parametrize(
    ("name", "mark"), [("m.csv", ";"), ("m.csv", "|"), ("m.csv", "\t"), ("m.tsv", ","), ("m.tsv", ";")]
)
def test_a_valid_column_is_not_taken_apart(name, mark):
    prompts = [f"a cat{mark} 4k", f"a dog{mark} film", f"a fox{mark} noir"]
    text = "\n".join(["prompt", *prompts])
    for options in ({}, {"columns": ["prompt"]}, {"expected": ["prompt"]}, {"skip_rows": 0}):
        assert read(name, text, **options)["prompt"].to_pylist() == prompts


@pytest.mark.parametrize(
    ("text", "plain", "other"),
    [
        ("Clips\nvideo;id\na;x\nb;y\n", ["clips"], ["video", "id"]),
        ("video;width, px\na;1,5\nb;2,5\n", ["video;width", "px"], ["video", "width, px"]),
    ],
)
def test_the_error_gives_the_arguments_for_each_reading(text, plain, other):
    with pytest.raises(SampleError, match=r"m\.csv: .*delimiter=.*delimiter=") as caught:
        read("m.csv", text)
    offered = [eval(f"dict({code})") for code in re.findall("`(.*?)`", str(caught.value))]
    assert [read("m.csv", text, **options).column_names[:-1] for options in offered] == [plain, other]
    assert read("m.csv", text, columns=other).num_rows == 2


def test_a_comma_far_down_shows_that_a_file_is_not_one_column():
    text = "Clips\nvideo;seconds\n" + "a;1\n" * 200 + "b;1,5\n"
    assert rows_of(read("m.csv", text))[-1] == {"video": "b", "seconds": "1,5"}


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (",,caption\n0,0,a\n0,1,b\n", {"column_1": "0", "column_2": "0", "caption": "a"}),
        ("#,caption,\n1,a,\n2,b,\n3,c,\n", {"#": "1", "caption": "a"}),
    ],
)
def test_a_sparse_header_is_no_title(text, first):
    assert rows_of(read("m.csv", text, skip_rows=0))[0] == first
    assert rows_of(read("m.csv", text))[0] == first


def test_delimiter_and_skip_rows_end_all_guessing():
    table = read("m.csv", 'a "title\nx,y\n\na:b;c\n1:2;3\n', delimiter=":", skip_rows=2)
    assert table.to_pydict() == {"a": ["1"], "b;c": ["2;3"], "__line__": [5]}
    assert read("m.csv", "a;b\n1;2\n", delimiter=",").column_names[0] == "a;b"
    assert rows_of(read("m.csv", "title\n1;2\n", names=["a", "b"], skip_rows=1)) == [{"a": "1", "b": "2"}]
    with pytest.raises(SampleError, match="line 2 has 3 cell"):
        read("m.csv", "Clips\n" + PLAIN, skip_rows=0)


def test_a_header_alone():
    assert read("m.csv", "a;b\n").to_pydict() == {"a": [], "b": [], "__line__": []}


@pytest.mark.parametrize("text", [PLAIN, PLAIN.partition("\n")[2], PLAIN.partition("\n")[2].replace(",", ";")])
def test_names_for_a_file_without_a_header(text):
    assert rows_of(read("m.csv", text, names=list(ROWS[0]))) == ROWS


def test_a_row_may_stop_before_columns_that_are_not_required():
    text = PLAIN.replace("a cat,", "a cat")
    assert rows_of(read("m.csv", text, columns=["video", "caption"], optional=["id"])) == ROWS
    with pytest.raises(SampleError, match="line 3 has 2 cell"):
        read("m.csv", text)


def test_tsv_without_quoting_keeps_its_quotes():
    table = read("m.tsv", 'video\tcaption\na\t"Stop" on a sign\nb\ta 5" disk\n')
    assert table["caption"].to_pylist() == ['"Stop" on a sign', 'a 5" disk']


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("a cat", "a cat, asleep,x"), "line 3 has 5 cell.*quotes"),
        ("video,caption\na,b, c\nd,e, f\ng,h, i\n", "line 2 has 3 cell"),
        (PLAIN.replace("a cat", '"a cat'), "line 3 has a quote"),
        (PLAIN.replace("a dog", '"a\ndog"').replace("NA", '"N"A'), "line 5 has a quote"),
        ('video\tcaption\na\t"open\nb\tshut"\n', "lines 2 to 3 are ambiguous"),
    ],
)
def test_malformed_rows_name_their_line(text, message):
    with pytest.raises(SampleError, match=f"m.csv: .*{message}"):
        read("m.csv", text)


def test_a_cell_longer_than_the_csv_module_allows():
    assert read("m.csv", "a,b\n1," + "x" * 200_000)["b"][0].as_py() == "x" * 200_000


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_csv_module_writes_comes_back(seed):
    rng = random.Random(seed)
    header = [f"c{index}" for index in range(rng.randint(2, 4))]
    out, rows, lines = io.StringIO(), [], []
    writer = csv.writer(out, delimiter=rng.choice(",;"), quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer.writerow(header)
    line = 2
    for _ in range(9000 if seed == 0 else rng.randint(1, 30)):
        row = ["<" + "".join(rng.choices('ab ,;"\t\n\\é|', k=rng.randint(0, 20))) + ">" for _ in header]
        writer.writerow(row)
        rows.append(dict(zip(header, row, strict=True)))
        lines.append(line)
        line += 1 + "".join(row).count("\n")
    table = read("m.csv", out.getvalue())
    assert rows_of(table) == rows
    assert table["__line__"].to_pylist() == lines
