"""Every Arrow type, in every kind of file, gives what pyarrow gives, or at least does not stop the other columns."""

import datetime
import decimal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import latentpipes as lp
from tests.stages.test_columns import WRITERS, ipc, picture, source_of

KINDS = WRITERS | {
    "legacy.arrow": ipc(pa.ipc.new_stream, use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4)
}

DAY, WORDS = 86_400_000, ["cat", None, "a caption that is too long to lie inside a view"]
Z = pa.array([[0.0], [1.0], [2.0]])


def leaves():
    """Return three cells of each type that has no children."""
    whole = [pa.int8(), pa.uint16(), pa.int32(), pa.uint64(), pa.date32(), pa.time32("ms"), pa.time64("us")]
    whole += [pa.timestamp("ms"), pa.timestamp("us", "UTC"), pa.duration("s")]
    money = [decimal.Decimal("1.25"), None, decimal.Decimal("-3.50")]
    found = [pa.array([1, None, 3], kind) for kind in whole]
    found += [pa.array([0.5, None, 2.0]).cast(kind) for kind in (pa.float16(), pa.float32(), pa.float64())]
    found += [pa.array(money, kind(9, 2)) for kind in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)]
    found += [pa.array(WORDS, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())]
    found += [pa.array([b"abc"] * 3, kind) for kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3))]
    found += [
        pa.nulls(3),
        pa.array([True, None, False]),
        pa.array([(1, 2, 3), None, (0, 0, 1)], pa.month_day_nano_interval()),
    ]
    return [*found, pa.array([0, None, DAY], pa.date64()), pa.array([1, 2, DAY + 1], pa.date64())]


def containers(leaf):
    """Yield three cells of each nested or encoded type, around the cells of `leaf`."""
    offsets, places = pa.array([0, 1, 2, 3], pa.int32()), pa.array([2, 0, 1], pa.int32())
    yield pa.StructArray.from_arrays([leaf], ["a"], mask=pa.array([False, False, True]))
    yield pa.StructArray.from_arrays([leaf, pa.array([b"x"] * 3)], ["a", "blob"])
    yield pa.MapArray.from_arrays(offsets, pa.array(["x", "y", "z"]), leaf)
    yield pa.DictionaryArray.from_arrays(pa.array([2, 0, 0], pa.uint32()), leaf)
    yield pa.RunEndEncodedArray.from_arrays([1, 3], leaf[::2] if leaf.type != pa.string_view() else leaf[:2])
    yield pa.UnionArray.from_sparse(pa.array([0, 1, 0], pa.int8()), [leaf, pa.array([7, 8, 9])])
    yield pa.UnionArray.from_dense(pa.array([0, 1, 0], pa.int8()), places, [leaf, pa.array([7])])
    yield pa.ListArray.from_arrays(offsets, leaf)
    yield pa.LargeListArray.from_arrays(offsets, leaf)
    yield pa.FixedSizeListArray.from_arrays(leaf, 1)
    yield pa.ListViewArray.from_arrays(places, [1, 2, 1], leaf)
    yield pa.LargeListViewArray.from_arrays(places, [1, 2, 1], leaf)


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return list(map(comparable, value)) if isinstance(value, list | tuple) else value


def write(root, kind, columns):
    """Write the columns that pyarrow can store in this kind of file, and return what it reads back."""
    kept = {}
    for name, array in columns.items():
        try:
            KINDS[kind](pa.table({name: array}), path := root / f"trial.{kind}", 2)
            opened = pa.ipc.open_stream if "stream" in kind or "legacy" in kind else pa.ipc.open_file
            kept[name] = (pq.read_table(path) if "parquet" in kind else opened(path.read_bytes()).read_all())[name]
        except (pa.ArrowException, OSError):
            continue
    (root / "data").mkdir()
    KINDS[kind](pa.table({name: columns[name] for name in kept} | {"z": Z}), root / "data" / kind, 2)
    return kept


@pytest.mark.parametrize("kind", ["zstd.parquet", "stream.arrow", "lz4.feather", "legacy.arrow"])
def test_every_type_gives_what_pyarrow_gives(tmp_path, kind):
    coded = pa.DictionaryArray.from_arrays([0, 2, 2], pa.array(WORDS, pa.string_view()))
    inner = [
        pa.array(WORDS),
        pa.array(WORDS, pa.string_view()),
        coded,
        pa.array([1, 2, 3]),
        pa.array([b"a", b"b", b"c"]),
    ]
    inner += [pa.array([1, 2, 3], pa.timestamp("ms")), pa.array([decimal.Decimal(1)] * 3)]
    arrays = [*leaves(), *(array for leaf in inner for array in containers(leaf))]
    expected = write(tmp_path, kind, {f"c{n}": array for n, array in enumerate(arrays)})
    assert len(expected) > 50
    pipe = source_of(kind)(tmp_path / "data")
    assert [sample["z"].item() for sample in pipe.load_columns().select("z")] == [0, 1, 2]
    assert not lp.check(pipe.load_columns().select("z"), num_workers=0).problems
    wrong, small = [], pipe.table.column_names
    for name, column in expected.items():
        one = (pipe if name in small else pipe.load_columns(columns=name)).select(name)
        for row, cell in enumerate(comparable(column.to_pylist())):
            try:
                if comparable(one[row][name]) != cell:
                    wrong.append((column.type, row))
            except lp.SampleError as error:  # only a null tensor and a union of bytes cannot be loaded
                if not (
                    (cell is None and "is null" in error.cause) or ("union" in error.cause and "binary" in error.cause)
                ):
                    wrong.append((column.type, row, error.cause))
    assert not wrong
    if "parquet" in kind:
        assert [row["z"] for row in lp.read_manifest(tmp_path / "data" / kind)] == Z.to_pylist()


ODD = {
    "latin_1": pa.array([b"a", b"caf\xe9", b"c"]).view(pa.string()),
    "nested_latin_1": pa.array([[b"a"], [b"caf\xe9"], []]).view(pa.list_(pa.string())),
    "after_9999": pa.array([0, 2**31 - 1, 0], pa.date32()),
    "null_tensor": pa.array([[1.0], None, [1.0]]),
    "polygons": pa.array([[[1.0]], [[1.0], [1.0, 2.0]], [[1.0]]]),
    "image": pa.array([{"bytes": data, "path": "gone.png"} for data in (picture(0)[1], None, picture(1)[1])]),
}


@pytest.mark.parametrize("kind", ["zstd.parquet", "stream.arrow"])
@pytest.mark.parametrize("name", ODD)
def test_a_bad_cell_matters_only_where_its_column_is_used(tmp_path, kind, name):
    assert write(tmp_path, kind, {name: ODD[name]})
    pipe = source_of(kind)(tmp_path / "data").load_columns()
    for unused in pipe.select("z"), pipe.drop(name), pipe.normalize("z", 0, 1).select(z="z"):
        assert lp.Loader(unused.batch(3)).peek()["z"].tolist() == Z.to_pylist()
        assert not lp.check(unused, num_workers=0).problems
    used = pipe.select(name).batch(3).collate("list")
    assert [problem.key for problem in lp.check(used, num_workers=0).problems] == [f"{kind}#1"]
    with pytest.raises(lp.SampleError, match="gone.png" if name == "image" else name) as caught:
        lp.Loader(used).peek()
    assert caught.value.key == f"{kind}#1" and "damaged" not in str(caught.value)
    if "parquet" in kind:
        assert [row["z"] for row in lp.read_manifest(tmp_path / "data" / kind).select("z")] == Z.to_pylist()


def test_keys_and_buckets_must_be_text(tmp_path):
    pq.write_table(pa.table({"id": ODD["latin_1"]}), path := tmp_path / "a.parquet")
    for pipe in (
        lp.parquet_rows(path, key="id"),
        lp.read_manifest(path, paths="id"),
        lp.parquet_rows(path).batch(by="id"),
    ):
        with pytest.raises(lp.SampleError, match=r"(?i)'id'.*utf-8"):
            lp.Loader(pipe)


def test_nanoseconds_need_no_pandas(tmp_path):
    made = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))
    columns = {
        "made": made,
        "log": pa.ListArray.from_arrays([0, 1], made),
        "took": pa.array([1_001], pa.duration("ns")),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    script = """
import sys
class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ImportError(name)
sys.meta_path.insert(0, NoPandas())
import latentpipes as lp
for pipe in lp.parquet_rows("a.parquet"), lp.read_manifest("a.parquet"):
    loader = lp.Loader(pipe.filter(lambda row: True).select("made", "log", "took"))
    print(loader.peek(), bool(loader.state_dict()))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    time = datetime.datetime(2023, 11, 14, 22, 13, 20, 123456)
    expected = {"made": [time], "log": [[time]], "took": [datetime.timedelta(microseconds=1)]}
    assert done.stdout.splitlines() == [f"{expected} True"] * 2, done.stderr


@pytest.mark.parametrize("deltas", [False, True])
def test_a_dictionary_for_each_record_batch(tmp_path, deltas):
    words = [f"word{n}" for n in range(30)]
    schema = pa.schema(
        {"label": pa.dictionary(pa.int64(), pa.string()), "blob": pa.dictionary(pa.int64(), pa.binary())}
    )
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(tmp_path / "a.arrow", schema, options=options) as writer:
        for n in range(30):
            labels = pa.DictionaryArray.from_arrays([n], words[: n + 1])
            writer.write_batch(pa.record_batch([labels, labels.cast(schema.field("blob").type)], schema))
    pipe = lp.arrow_rows(tmp_path).load_columns()
    assert [(row["label"], row["blob"].decode()) for row in pipe] == list(zip(words, words, strict=True))


def test_a_negative_list_size_is_damage(tmp_path):
    KINDS["stream.arrow"](
        pa.table({"z": pa.array([[1.0] * 777], pa.list_(pa.float32(), 777))}), path := tmp_path / "a.arrow", 1
    )
    path.write_bytes(path.read_bytes().replace((777).to_bytes(4, "little"), b"\xff" * 4, 1))
    with pytest.raises(lp.SampleError, match="damaged"):
        lp.arrow_rows(path).load_columns()[0]


def test_what_is_sound_and_unsupported_is_not_called_damaged(tmp_path):
    KINDS["stream.arrow"](pa.table({"z": Z}), path := tmp_path / "a.arrow", 3)
    data = path.read_bytes()
    for content, fact in (
        (data[:-8], "end marker"),
        (data * 2, "one stream"),
        (b"FEA1" + bytes(64) + b"FEA1", "Feather 1"),
    ):
        path.write_bytes(content)
        with pytest.raises(lp.SampleError, match=fact) as caught:
            len(lp.arrow_rows(path))
        assert "damaged" not in caught.value.cause
