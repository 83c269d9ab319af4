import json

import pyarrow as pa
import pytest

from latentpipes.core.json_type import JSON
from latentpipes.errors import SampleError
from tests.formats.test_manifest import read, rows_of


def column(format, values):
    records = [f'{{"x": {value}}}' for value in values]
    return read(f"m.{format}", "\n".join(records) if format == "jsonl" else f"[{','.join(records)}]")["x"]


@pytest.mark.parametrize("format", ["json", "jsonl"])
@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (["0", "null", "9223372036854775807"], pa.int64(), [0, None, 2**63 - 1]),
        (["1", "2.5"], pa.float64(), [1.0, 2.5]),
        (["true", "null"], pa.bool_(), [True, None]),
        (["null"], pa.string(), [None]),
        (
            ['"007"', "1e5", "1.50", "7", "true", "null"],
            pa.string(),
            ["007", "1e5", "1.50", "7", "true", None],
        ),
        (["1", "false"], pa.string(), ["1", "false"]),
        (["1", "18446744073709551616"], pa.string(), ["1", "18446744073709551616"]),
        (["0.5", "9007199254740993"], pa.string(), ["0.5", "9007199254740993"]),
        (['"2024-01-02"', '""'], pa.string(), ["2024-01-02", ""]),
    ],
)
def test_types(format, values, kind, expected):
    found = column(format, values)
    assert (found.type, found.to_pylist()) == (kind, expected)


@pytest.mark.parametrize("format", ["json", "jsonl"])
def test_nested_values_come_back_as_written(format):
    values = [[{"From": "é"}, {"value": 1, "b": 1.0}], {"z": None, "a": 2**70}, "text", 3, []]
    found = column(format, [*map(json.dumps, values), "null"])
    assert found.type == JSON
    assert repr([json.loads(text) for text in found.to_pylist()[:-1]]) == repr(values)
    assert found[-1].as_py() is None


@pytest.mark.parametrize("values", [[[1, "\0", 2], [3]], ["\0", "\0", ["\0"], "\0"]])
def test_nested_values_with_zero_characters(values):
    assert list(map(json.loads, column("json", map(json.dumps, values)).to_pylist())) == values


@pytest.mark.parametrize("format", ["json", "jsonl"])
@pytest.mark.parametrize(("last", "first"), [('"a"', "1.50"), ("[1]", "1.5"), ("2", 1.5)])
def test_the_last_record_of_a_long_file_decides_a_type(format, last, first):
    assert column(format, ["1.50"] * 30_000 + [last]).to_pylist()[:-1] == [first] * 30_000


def test_keys_may_be_missing_or_spelled_differently_in_some_records():
    table = read("m.jsonl", '{"a": 1}\n' * 40_000 + '\n{" A": 2, "b": true}\n{}', columns=["a", "b"])
    assert table.slice(39_999).to_pydict() == {
        "a": [1, 2, None],
        "b": [None, True, None],
        "__line__": [40_000, 40_002, 40_003],
    }


def test_json_and_json_lines_under_each_other_s_extension():
    rows = [{"a": 1}, {"a": 2}]
    assert rows_of(read("m.json", '{"a": 1}\n{"a": 2}\n')) == rows
    assert rows_of(read("m.jsonl", json.dumps(rows))) == rows
    assert rows_of(read("m.jsonl", json.dumps(rows, indent=2))) == rows


def test_records_and_names():
    names = ["name", "label"]
    text = '{"set": {"labels": [["a.npy", 3], ["b.npy", 4]], "none": null}}'
    table = read("m.json", text, records="set.labels", names=names)
    assert table.to_pydict() == {"name": ["a.npy", "b.npy"], "label": [3, 4], "__line__": [1, 2]}
    empty = read("m.json", text, records="set.none", names=names)
    assert empty.to_pydict() == {"name": [], "label": [], "__line__": []}
    assert rows_of(read("m.json", '["a", "b"]')) == [{"text": "a"}, {"text": "b"}]
    assert rows_of(read("m.jsonl", '["a", 1]\n', names=names)) == [{"name": "a", "label": 1}]
    assert read("m.json", "[]", columns=["a"]).column_names == ["a", "__line__"]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("m.jsonl", '{"a": 1}\n\n{"a": "clips\\a.mp4"}', {}, "line 3 has a backslash"),
        ("m.json", '[\n{"a": "clips\\a.mp4"}]', {}, "line 2 has a backslash"),
        ("m.jsonl", '{"a": 1}\n{"a": "b', {}, "line 2 .*cut off"),
        ("m.jsonl", '{"a": 1} and', {}, "line 1 is not valid JSON"),
        ("m.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', {}, "line 2 is not valid JSON"),
        ("m.jsonl", '{\n "a": 1\n}\n{\n "a": ?\n}', {}, "line 5 is not valid JSON"),
        ("m.jsonl", '{"a": 1}\n[1]', {}, "line 2 is not an object"),
        ("m.jsonl", '{"a": "x"}\n{"a": "\\ud83d"}\n{"a": "y"}', {}, "line 2 has half a character"),
        ("m.jsonl", '{"a": "x"}\n{"\\ud83d": 1}', {}, "line 2 has half a character"),
        pytest.param("m.jsonl", '{}\n{"a": ' + "[" * 200_000, {}, "line 2 is nested too deeply", id="deep"),
        ("m.json", '[{"a": 1}, null]', {}, "record 2 is null"),
        ("m.json", "[[1, 2]]", {}, "record 1 is an array.*`names`"),
        ("m.json", "[[1, 2], [1]]", {"names": ["a", "b"]}, "record 2 has 1 value"),
        ("m.json", '{"version": 1, "data": []}', {}, "Set `records` to .*'data'"),
        ("m.json", '{"labels": []}', {"records": "label"}, "Did you mean 'labels'"),
    ],
)
def test_errors_name_the_place(name, text, options, message):
    with pytest.raises(SampleError, match=message):
        read(name, text, **options)
