"""What holds for every manifest format."""

import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latentpipes.core.json_type import JSON
from latentpipes.errors import PipeError, RecipeError, SampleError
from latentpipes.formats.columnar.types import validate_layout
from latentpipes.formats.manifest import parquet as manifest_parquet
from latentpipes.formats.manifest import read_manifest
from latentpipes.formats.manifest.columns import MAX_LINE
from latentpipes.storage import MemoryFile

ROWS = [
    {"video": "clips\\a.mp4", "caption": 'A café, "at night";\nsecond line', "id": "007"},
    {"video": "clips/b.mp4", "caption": "NA", "id": "1e5"},
    {"video": "clips/c.mp4", "caption": "2024-01-02 03:04:05", "id": None},
]
TEXT_FORMATS = ["csv", "tsv", "jsonl", "json"]
FORMATS = [*TEXT_FORMATS, "parquet"]


def read(name, data, **options):
    table = read_manifest(MemoryFile(name, data.encode() if isinstance(data, str) else data), **options)
    for column in table.columns:
        for chunk in column.chunks:  # Arrow 14 cannot validate an extension type itself
            stored = getattr(chunk, "storage", chunk)
            if name.endswith(".parquet"):  # text that is not UTF-8 is the fault of its own sample only
                validate_layout(stored)
            else:
                stored.validate(full=True)
    return table


def rows_of(table):
    return table.drop_columns("__line__").to_pylist()


def written(format, rows):
    if format == "parquet":
        return parquet(pa.Table.from_pylist(rows))
    if format == "json":
        return json.dumps(rows, indent=1, ensure_ascii=False)
    if format == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter="," if format == "csv" else "\t", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def parquet(table, **options):
    out = io.BytesIO()
    pq.write_table(table, out, **options)
    return out.getvalue()


@pytest.mark.parametrize(
    ("format", "lines"),
    [("csv", [2, 4, 5]), ("tsv", [2, 4, 5]), *((name, [1, 2, 3]) for name in ["jsonl", "json", "parquet"])],
)
def test_every_format_gives_the_same_table(format, lines):
    table = read(f"m.{format.upper()}", written(format, ROWS))
    assert rows_of(table) == ROWS
    assert table.schema.types[:3] == [pa.string()] * 3
    assert table["__line__"].to_pylist() == lines


@pytest.mark.parametrize("format", TEXT_FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\n \n\n"])
def test_as_windows_saves_it(format, encoding, end):
    text = (written(format, ROWS).rstrip("\n") + end).replace("\n", "\r\n")
    assert rows_of(read(f"m.{format}", text.encode(encoding))) == ROWS


@pytest.mark.parametrize("format", FORMATS)
def test_columns_match_whatever_their_case_and_spaces(format):
    data = written(format, [{f" {name.upper()} ": value for name, value in row.items()} for row in ROWS])
    assert rows_of(read(f"m.{format}", data)) == ROWS
    table = read(f"m.{format}", data, columns=["Video"], optional=["iD", "fps"])
    assert rows_of(table) == [{"Video": row["video"], "iD": row["id"], "fps": None} for row in ROWS]
    assert read(f"m.{format}", data, columns=[]).num_rows == 3


@pytest.mark.parametrize("format", FORMATS)
def test_a_missing_column_gets_the_nearest_name(format):
    with pytest.raises(SampleError, match=r"no column 'captions'. Did you mean 'caption'") as caught:
        read(f"m.{format}", written(format, ROWS), columns=["video", "captions"])
    assert caught.value.kind == "missing_key"


@pytest.mark.parametrize("format", FORMATS)
def test_two_spellings_of_a_name_need_an_exact_choice(format):
    data = written(format, [{"ID": "a", "id": "b"}])
    assert rows_of(read(f"m.{format}", data, columns=["ID"])) == [{"ID": "a"}]
    with pytest.raises(SampleError, match="Rename"):
        read(f"m.{format}", data)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("<!DOCTYPE html>\n", "web page"),
    ],
)
def test_impostors(format, data, message):
    with pytest.raises(SampleError, match=message):
        read(f"m.{format}", data)


def test_format():
    assert rows_of(read("m.txt", "a,b\n1,2", format="csv")) == [{"a": "1", "b": "2"}]
    assert read("https://example.com/m.csv?***", "a,b\n1,2").num_rows == 1
    with pytest.raises(RecipeError, match="Set `format`"):
        read("m.dat", "a")
    with pytest.raises(RecipeError, match="Did you mean 'jsonl'"):
        read("m.dat", "a", format="jsonls")
    with pytest.raises(RecipeError, match="`records` is for JSON"):
        read("m.csv", "a", records="labels")


@pytest.mark.parametrize("format", TEXT_FORMATS)
def test_encoding_and_skip_rows(format):
    rows = [{"id": "1", "caption": "кошка спит"}]
    data = ('"Подписи\n\n' + written(format, rows)).encode("cp1251")
    assert rows_of(read(f"m.{format}", data, encoding="cp1251", skip_rows=2)) == rows


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.csv", {"delimiter": "\\t"}, "one character"),
        ("m.csv", {"delimiter": '"'}, "no quote"),
        ("m.csv", {"skip_rows": -1}, "negative"),
        ("m.csv", {"skip_rows": 2}, "nothing is left"),
        ("m.csv", {"skip_rows": 10**30}, "nothing is left"),
        ("m.csv", {"encoding": "ansi-ish"}, "no text encoding"),
        ("m.txt", {"delimiter": ";"}, "is for CSV.*set `format`"),
        ("m.parquet", {"encoding": "utf-8"}, "is for text"),
        ("m.parquet", {"skip_rows": 1}, "is for text"),
    ],
)
def test_options_that_cannot_work(name, options, message):
    with pytest.raises(PipeError, match=message):
        read(name, "a\nb\n", **options)


def test_plain_list():
    text = ' a, "b" \n\n007\r\nx\u2028y'
    assert read("p.txt", text).to_pydict() == {"text": ['a, "b"', "007", "x\u2028y"], "__line__": [1, 3, 4]}
    assert read("p.txt", text, names=["Prompt"]).column_names == ["Prompt", "__line__"]
    with pytest.raises(RecipeError, match="one column"):
        read("p.txt", text, names=["a", "b"])


@pytest.mark.parametrize("small", [0, 1 << 20])
def test_parquet_types(small, monkeypatch):
    monkeypatch.setattr(manifest_parquet, "SMALL", small)
    source = {
        "n": [1, None],
        "word": pa.array(["a", "b"]).dictionary_encode(),
        "large": pa.array(["a", "b"], pa.large_string()),
        "turns": [[{"from": "human"}], None],
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64())),
        "deep": pa.array([[{"m": [("k", 1)]}], []], pa.list_(pa.struct({"m": pa.map_(pa.string(), pa.int8())}))),
        "image": [{"bytes": b"\xff"}, {"bytes": b""}],
    }
    table = read("m.parquet", parquet(pa.table(source), row_group_size=1))
    assert table.schema.types[:5] == [pa.int64(), pa.string(), pa.string(), JSON, JSON]
    assert table["turns"].to_pylist() == ['[{"from":"human"}]', None]
    assert table["map"].to_pylist() == ['{"k":1}', "{}"]
    assert table["deep"].to_pylist() == ['[{"m":{"k":1}}]', "[]"]
    assert table["image"].to_pylist() == source["image"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_long_manifest_is_whole_and_compact(format):
    rows = [{"video": f"clips/{index:07}.mp4", "caption": f"clip {index}"} for index in range(30_000)]
    table = read(f"m.{format}", written(format, rows))
    assert rows_of(table) == rows
    first = 2 if format in ("csv", "tsv") else 1
    assert table["__line__"].to_pylist() == list(range(first, first + len(rows)))
    text = sum(len(value) for row in rows for value in row.values())
    assert table.get_total_buffer_size() <= text + 13 * len(rows)
    assert all(column.num_chunks == 1 for column in table.columns)


@pytest.mark.parametrize("format", ["csv", "jsonl", "txt"])
def test_an_endless_line_raises(format):
    with pytest.raises(SampleError, match="line 3 has over"):
        read(f"m.{format}", '"a"\n"b"\n' + "x" * (MAX_LINE + 1))


@pytest.mark.parametrize("format", FORMATS)
def test_too_many_columns_raise(format):
    with pytest.raises(SampleError, match="over 4,096 columns"):
        read(f"m.{format}", written(format, [{f"c{index}": 1 for index in range(4097)}]))


@pytest.mark.parametrize("format", [*FORMATS, "txt"])
@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_damage_gives_a_table_or_an_error(format):
    rng, outcomes = random.Random(format), set()
    rows = [row | {"n": 1.5, "turns": [{"from": "human"}]} for row in ROWS]
    good = written("csv" if format == "txt" else format, rows)
    good = good.encode() if isinstance(good, str) else good
    for _ in range(600):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            junk = rng.choice([rng.randbytes(1), bytes([rng.choice(b'",;\t\n[]{}\\0')]), b"", good[at : at + 9]])
            data[at : at + (len(junk) if format == "parquet" else rng.randint(0, 4))] = junk
        options = rng.choice([{}, {"columns": ["video"], "optional": ["n"]}, {"names": ["a"]}])
        try:
            table = read(f"m.{format}", bytes(data[: rng.choice([None, None, at])]), **options)
            outcomes.add(table.column_names[-1])
        except PipeError as error:
            outcomes.add(error.file)
    assert outcomes == {"__line__", f"m.{format}"}
