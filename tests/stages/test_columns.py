"""Rows of Parquet and Arrow files, against what was written and against `datasets`."""

import io
import random
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import latentpipes as lp
from latentpipes.formats.columnar.file import ColumnFile
from latentpipes.formats.columnar.parquet import ParquetFile
from latentpipes.formats.columnar.rows import ColumnOutline
from latentpipes.formats.registry import call_with_format
from tests.helpers import assert_same
from tests.servers import http_server
from tests.stages.tools import column, metered, randn, whole
from tests.test_docs import ROOT

COUNT = 12
SEEDS = 40


def ipc(new, **options):
    def write(table, path, rows):
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, rows)

    return write


WRITERS = {
    "zstd.parquet": lambda table, path, rows: pq.write_table(table, path, rows, compression="zstd"),
    "stream.arrow": ipc(pa.ipc.new_stream),
    "file.arrow": ipc(pa.ipc.new_file),
    "lz4.feather": ipc(pa.ipc.new_file, compression="lz4"),
    "zstd_stream.arrow": ipc(pa.ipc.new_stream, compression="zstd"),
}
every_kind = pytest.mark.parametrize("kind", WRITERS)
both_formats = pytest.mark.parametrize("kind", ["zstd.parquet", "stream.arrow"])


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def source_of(kind):
    return lp.parquet_rows if kind.endswith("parquet") else lp.arrow_rows


def written(root, kind, columns, rows=5, files=1, **arguments):
    table = pa.table(columns)
    for number in range(files):
        WRITERS[kind](table.slice(number * len(table) // files, len(table) // files), root / f"{number}_{kind}", rows)
    return source_of(kind)(root, **arguments)


def nested(tensors, lists=pa.list_):
    kind = pa.from_numpy_dtype(tensors[0].numpy().dtype)
    for _ in tensors[0].shape:
        kind = lists(kind)
    return pa.array([tensor.tolist() for tensor in tensors], kind)


def as_bytes(name, tensors):
    return {
        f"{name}_bytes": [tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors],
        f"{name}_shape": [list(tensor.shape) for tensor in tensors],
        f"{name}_dtype": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
    }


def picture(seed, height=6, width=8):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return torch.from_numpy(pixels).permute(2, 0, 1), file.getvalue()


@pytest.fixture
def decoded(monkeypatch):
    """The (file, part, columns) that this process decodes into the cache."""
    calls, unpack = [], ColumnFile.unpack

    def counted(self, part, names, out):
        calls.append((self.file.path, part, names))
        unpack(self, part, names, out)

    monkeypatch.setattr(ColumnFile, "unpack", counted)
    return calls


@every_kind
def test_every_way_to_store_a_tensor(kind, root):
    rows = range(COUNT)
    alike, unlike = [randn(2, 3, 4, seed=n) for n in rows], [randn(n % 3 + 1, 4 - n % 3, seed=n) for n in rows]
    masks, ids = [own > 0 for own in unlike], [torch.arange(n, dtype=torch.int16) for n in rows]
    flat = pa.FixedSizeListArray.from_arrays(torch.stack(alike).flatten().numpy(), 24)
    turned = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=[2, 0, 1])
    pixels, pngs = zip(*(picture(n, 4 + n) for n in rows), strict=True)
    halves = pa.FixedSizeListArray.from_arrays(torch.stack(alike).half().flatten().numpy(), 24)
    stored = {
        "before": (pa.array([f"text {n % 2}" for n in rows]).dictionary_encode(), None),
        "lists": (nested(alike), alike),
        "large": (nested([own.double() for own in unlike], pa.large_list), [own.double() for own in unlike]),
        "fixed": (halves, [own.half().flatten() for own in alike]),
        "extension": (pa.FixedShapeTensorArray.from_numpy_ndarray(torch.stack(alike).numpy()), alike),
        "turned": (pa.ExtensionArray.from_storage(turned, flat), [own.permute(2, 0, 1) for own in alike]),
        "varying": (
            pa.StructArray.from_arrays(
                [nested([own.flatten() for own in unlike]), pa.array([own.shape for own in unlike])], ["data", "shape"]
            ),
            unlike,
        ),
        "nothing": (pa.nulls(COUNT), None),
        "mask": (nested(masks), masks),
        "ids": (nested(ids), ids),
        "blob": (pa.array(pngs), pngs),
        "image": (pa.array([{"bytes": png, "path": None} for png in pngs]), pixels),
        "images": (pa.array([[{"bytes": png, "path": "a.png"}] * 2 for png in pngs]), [[own] * 2 for own in pixels]),
        "record": (
            pa.StructArray.from_arrays([nested(alike), pa.array(rows), pa.array(map(str, rows))], ["x", "n", "s"]),
            [{"x": alike[n], "n": n, "s": str(n)} for n in rows],
        ),
    }
    brain = [own.bfloat16() for own in unlike]
    columns = {name: array for name, (array, _) in stored.items()} | as_bytes("brain", brain)
    expected = {name: values for name, (_, values) in stored.items() if values} | {"brain": brain}
    pipe = written(root, kind, columns, files=2)
    assert pipe.table.column_names == ["__key__", "shard", "row", "before", "nothing", "brain_shape", "brain_dtype"]
    assert column(pipe, "before") == ["text 0", "text 1"] * 6
    pipe = pipe.load_columns().select(*expected)
    for _ in range(2):  # the second time, alike rows are known to be so
        for row in rows:
            assert_same(pipe[row], {name: values[row] for name, values in expected.items()})
        batch = whole(pipe.select("lists", "extension", "turned"))
        assert_same(batch, {name: torch.stack(expected[name]) for name in batch})


@pytest.mark.parametrize("kind", ["stream.arrow", "lz4.feather"])
def test_views_and_dictionaries_as_polars_writes_them(kind, root):
    blobs = [bytes([n % 3]) * 40 for n in range(COUNT)]
    columns = {
        "text": pa.array([f"a rather long caption, number {n}" for n in range(COUNT)], pa.string_view()),
        "view": pa.array(blobs, pa.binary_view()),
        "coded": pa.array(blobs).dictionary_encode(),
        "x": nested([randn(3, seed=n) for n in range(COUNT)]),
    }
    sample = written(root, kind, columns).load_columns()[7]
    assert (sample["text"], sample["view"], sample["coded"]) == (columns["text"][7].as_py(), blobs[7], blobs[7])
    assert_same(sample["x"], randn(3, seed=7))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A dataset, and the folder with it as `datasets` writes it in both ways."""
    datasets = pytest.importorskip("datasets")
    folder, rows = tmp_path_factory.mktemp("datasets"), range(COUNT)
    (folder / "a.png").write_bytes(picture(0)[1])
    features = {
        "latent": datasets.Array3D((2, 3, 4), "float32"),
        "tokens": datasets.Array2D((None, 3), "float32"),
        "lists": datasets.Sequence(datasets.Sequence(datasets.Value("float32"))),
        "image": datasets.Image(),
        "blob": datasets.Value("binary"),
        "label": datasets.ClassLabel(num_classes=3),
        "captions": datasets.Sequence(datasets.Value("string")),
    }
    columns = {
        "latent": [randn(2, 3, 4, seed=n).numpy() for n in rows],
        "tokens": [randn(n + 1, 3, seed=n).numpy() for n in rows],
        "lists": [randn(2, 5, seed=n).tolist() for n in rows],
        "image": [str(folder / "a.png"), *(Image.open(io.BytesIO(picture(n, 4 + n % 2)[1])) for n in rows[1:])],
        "blob": [randn(2, 2, seed=n).half().numpy().tobytes() for n in rows],
        "label": [n % 3 for n in rows],
        "captions": [[f"one {n}", f"two {n}"] for n in rows],
    }
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.to_parquet(folder / "parquet/train.parquet", batch_size=5)
    dataset.save_to_disk(folder / "arrow", num_shards=3)
    return dataset, folder


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_files_of_datasets_give_what_it_gives(format, saved):
    dataset, folder = saved
    source = getattr(lp, f"{format}_rows")(folder / format)
    pipe = source.load_columns(view={"blob": "float16"}, shape={"blob": [2, 2]}).drop(["shard", "row"])
    for row, theirs in enumerate(dataset):
        expected = theirs | {name: torch.tensor(theirs[name]) for name in ("latent", "tokens", "lists")}
        expected["image"] = torch.from_numpy(np.array(theirs["image"])).permute(2, 0, 1)
        assert_same(pipe[row], expected | {"blob": randn(2, 2, seed=row).half()})
    assert len(source.filter({"label": 1})) == 4
    assert column(source.probe("shard", "tokens"), "shape") == [[n + 1, 3] for n in range(COUNT)]
    assert source.probe("shard", "image").batch(by="shape").buckets == {(3, 6, 8): 1, (3, 5, 8): 6, (3, 4, 8): 5}
    small = source.load_columns(columns="image", raw="image").load_image("image", size=2)
    assert whole(small)["image"].shape == (COUNT, 3, 2, 2)
    assert not lp.check(pipe.select("latent", "lists", "label"), num_workers=0).problems


def test_only_the_files_of_a_saved_dataset_count(saved, tmp_path):
    import datasets

    folder = shutil.copytree(saved[1] / "arrow", tmp_path / "both/train")
    datasets.load_from_disk(str(folder)).select_columns("label").map(lambda row: {"twice": 2 * row["label"]})
    assert list(folder.glob("cache-*.arrow")) and len(lp.arrow_rows(folder)) == COUNT
    datasets.DatasetDict(train=saved[0], test=saved[0]).save_to_disk(tmp_path / "splits")
    with pytest.raises(lp.RecipeError, match=r"several splits.*test.*train"):
        len(lp.arrow_rows(tmp_path / "splits"))
    next(folder.glob("data-00001*")).unlink()
    with pytest.raises(lp.SampleError, match=r"data-00001.*no such file"):
        len(lp.arrow_rows(folder))


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_the_registry_says_what_the_columns_hold(format, saved, decoded):
    storage = lp.Storage()
    file = storage.open(str(min((saved[1] / format).glob(f"*.{format}"))))
    found = call_with_format(file, lambda own: own().outline(storage, file))
    assert found["latent"] == ColumnOutline(True, "float32", (2, 3, 4)) and found["tokens"].shape == (1, 3)
    assert (found["image"], found["blob"]) == (ColumnOutline(True, "image", (3, 6, 8)), ColumnOutline(True, "bytes"))
    assert found["label"] == ColumnOutline(False, "int64") and not decoded


def large(count=64):
    latents = randn(count, 4, 32, 32)
    return latents, {"latent": nested(latents), "other": nested(latents + 1), "n": range(count)}


@every_kind
def test_the_start_reads_no_tensor(kind, root):
    pipe = written(root, kind, large(32)[1], rows=16)
    with metered() as reading:
        assert column(pipe, "n") == list(range(32))
    assert reading.bytes < 0.1 * (root / f"0_{kind}").stat().st_size


def test_arrow_is_read_in_place(root, decoded):
    latents, columns = large()
    pipe = written(root, "stream.arrow", columns, rows=32).load_columns(columns="latent")
    len(pipe)
    with metered() as reading:
        assert_same(pipe.narrow("latent", dim=0, length=1, start=2)[40]["latent"], latents[40, 2:3])
    assert reading.bytes < 1.1 * latents[40, 2].nbytes + 33_000 and not decoded


@pytest.mark.parametrize("kind", ["zstd.parquet", "lz4.feather"])
def test_a_row_group_is_decoded_once_also_in_a_small_cache(kind, root, tmp_path, decoded):
    latents, columns = large()
    limit = latents.nbytes * 5 // 8
    pipe = written(root, kind, {"latent": columns["latent"], "n": columns["n"]}, 4, 2, cache_dir=tmp_path / "cache")
    pipe = source_of(kind)(root, cache_dir=tmp_path / "cache", cache_limit=limit).load_columns().batch(4)
    seen = []
    for batch in lp.Loader(pipe.shuffle(window=3)):
        assert_same(batch["latent"], latents[batch["n"]])
        assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.entry")) <= limit
        seen += batch["n"].tolist()
    assert sorted(seen) == list(range(64)) != seen and len({n // 4 for n in seen[:12]}) == 3
    assert len(decoded) == len(set(decoded)) == 16
    with pytest.raises(lp.RecipeError, match=r"cache_limit.*window of 12"):
        len(lp.Loader(pipe.shuffle(window=12)))


def test_workers_share_what_is_decoded_and_other_columns_stay_packed(root, tmp_path, decoded):
    latents, columns = large(16)
    pipe = written(root, "zstd.parquet", columns, 4, cache_dir=tmp_path / "cache").load_columns(columns="latent")
    for workers in (2, 0):
        for batch in lp.Loader(pipe.shuffle().batch(4), num_workers=workers):
            assert_same(batch["latent"], latents[batch["n"]])
    assert not decoded
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.entry")) < 1.2 * latents.nbytes


def test_a_large_row_group_is_decoded_in_pieces(root, monkeypatch):
    monkeypatch.setattr("latentpipes.formats.columnar.parquet.BLOCK", 50_000)
    latents, columns = large(16)
    pipe = written(root, "zstd.parquet", columns, 16).load_columns(columns="latent")
    assert_same(whole(pipe)["latent"], latents)
    assert [len(own) for own in lp.Storage().open(pipe[0]["shard"]).parsed(ParquetFile).checked(0, ["latent"])][:2] == [
        3,
        3,
    ]


@every_kind
@pytest.mark.parametrize("cached", [False, True])
def test_remote_files_are_read_by_range(kind, cached, root, tmp_path):
    latents, columns = large(128)
    written(root, kind, columns, rows=16)
    with http_server(root) as server:
        pipe = source_of(kind)(server.url, cache_dir=tmp_path / "cache" if cached else None)
        pipe, size = pipe.load_columns(columns="latent"), (root / f"0_{kind}").stat().st_size
        assert len(pipe) == 128 and server.sent < size / 4
        server.reset()
        assert_same(lp.Loader(pipe.batch(8)).peek()["latent"], latents[:8])
        assert server.sent < size / 8 and len(server.requests) <= 8
        batch = lp.Loader(pipe.shuffle().batch(8)).peek()
        assert_same(batch["latent"], latents[batch["n"]])


@both_formats
def test_a_failing_server_is_not_taken_for_damage(kind, root, monkeypatch):
    monkeypatch.setattr("latentpipes.storage.remote.client.PAUSES", (0.001,))
    written(root, kind, large(128)[1], rows=16)
    with http_server(root) as server:
        pipe = source_of(kind)(server.url).load_columns()
        len(pipe)
        server.fail(*[503] * 100)
        with pytest.raises(lp.StorageError):
            pipe[100]


@both_formats
def test_columns_keys_and_one_file(kind, root):
    texts = [randn(n % 2 + 1, 3, seed=n) for n in range(6)]
    columns = {"id": [f"clip {n}" for n in range(6)], "row": range(6), "box": [[n, 1.5] for n in range(6)]}
    written(root, kind, columns | as_bytes("text", texts) | {"flat": nested([x.flatten() for x in texts])})
    with pytest.raises(lp.RecipeError, match="needs the name 'shard'"):
        len(source_of(kind)(root, columns={"shard": "id"}))
    pipe = source_of(kind)(root / f"0_{kind}", columns={"n": "row", "box": "box", "size": "text_shape"}, key="id")
    assert pipe.table.drop_columns(["shard"]).to_pylist()[3] == {
        "__key__": "clip 3", "id": "clip 3", "row": 3, "n": 3, "box": [3, 1.5], "size": [2, 3]
    }  # fmt: skip
    sample = pipe.filter({"n": 3}).load_columns(columns={"a": "text", "b": "flat", "c": "id"}, shape={"b": "size"})[0]
    assert_same([sample["a"], sample["b"], sample["c"]], [texts[3], texts[3], "clip 3"])
    assert pipe.probe("shard", "text").batch(by="shape").buckets == {(1, 3): 3, (2, 3): 3}
    assert column(pipe.probe("shard", columns={"again": "row"}), "again") == list(range(6))
    with pytest.raises(lp.SampleError, match=r"no column 'txet'.*text"):
        pipe.load_columns(columns="txet")[0]
    with pytest.raises(lp.RecipeError, match="'text' is a tensor"):
        len(source_of(kind)(root, columns="text"))
    with pytest.raises(lp.RecipeError, match="shard column of parquet_rows"):
        lp.list_files(root).load_columns("path")[0]


@both_formats
def test_files_that_differ(kind, root):
    x = nested([randn(2), randn(2)])
    WRITERS[kind](pa.table({"x": x, "n": pa.array([1, 2], pa.int8()), "only": ["a", "b"]}), root / f"a_{kind}", 5)
    WRITERS[kind](pa.table({"x": x[:0], "n": pa.array([], pa.int8())}), root / f"b_{kind}", 5)
    WRITERS[kind](pa.table({"n": [1000, 4], "y": x}), root / f"c_{kind}", 5)
    pipe = source_of(kind)(root)
    assert (column(pipe, "n"), column(pipe, "only")) == ([1, 2, 1000, 4], ["a", "b", None, None])
    with pytest.raises(lp.SampleError, match=f"c_{kind}.*no column 'x'"):
        whole(pipe.load_columns(columns="x"))
    with pytest.raises(lp.SampleError, match="x is missing"):
        whole(pipe.load_columns())
    WRITERS[kind](pa.table({"n": ["text"]}), root / f"c_{kind}", 5)
    assert column(source_of(kind)(root), "n") == ["1", "2", "text"]
    WRITERS[kind](pa.table({"n": [["text"]]}), root / f"c_{kind}", 5)
    assert [sample["n"] for sample in source_of(kind)(root)] == [1, 2, ["text"]]


@both_formats
def test_check_finds_each_bad_row_and_the_others_load(kind, root, tmp_path):
    good = [[1.0, 2.0], [3.0, 4.0]]
    lists = [good, [[1.0], [2.0, 3.0, 4.0]], None, [[1.0, None], [3.0, 4.0]], [[np.nan, 1.0]] * 2, good, good, good]
    packed = as_bytes("z", [randn(3)] * 8)
    packed["z_shape"][5], packed["z_dtype"][6] = [4], "float33"
    pipe = written(root, kind, {"x": lists} | packed, rows=8).load_columns().select("x", "z")
    report = lp.check(pipe, num_workers=0)
    found = {int(problem.key.rpartition("#")[2]): problem.kind for problem in report.problems}
    assert found == {1: "shape", 2: "missing", 3: "dtype", 4: "not_finite", 5: "shape", 6: "dtype"}
    report.write(tmp_path / "bad.jsonl")
    assert whole(pipe.exclude(tmp_path / "bad.jsonl"))["x"].tolist() == [good] * 2


@both_formats
def test_rows_of_one_size_and_other_shapes_are_not_taken_for_alike(kind, root):

    tensors = [randn(*shape) for shape in [(2, 3), (2, 2), (2, 4), (2, 3), (2, 3), (1, 6), (3, 2), (2, 3)]]
    pipe = written(root, kind, {"x": nested(tensors)}, rows=4).load_columns()
    assert_same([sample["x"] for _ in range(2) for sample in pipe], tensors * 2)


@every_kind
def test_a_damaged_file_is_refused_or_its_rows_replaced(kind, root):
    pipe = written(root, kind, {"x": nested(randn(COUNT, 3)), "n": range(COUNT)}, files=2)
    order = [key.key for key in lp.Loader(pipe.shuffle().batch(COUNT)).keys_at(0, 0)]
    good = (path := root / f"1_{kind}").read_bytes()
    for data in (b"", good[: len(good) // 2], good[:-8], good + good[:100]):
        path.write_bytes(data)
        with pytest.raises(lp.SampleError, match=f"1_{kind}.*(empty|cut off|after its end)"):
            len(source_of(kind)(root))
    with pytest.warns(lp.PipeWarning, match=f"(?s)1 bad file.*1_{kind}"):
        loader = lp.Loader(source_of(kind)(root).load_columns().shuffle().batch(COUNT), on_error="replace")
        numbers = next(iter(loader))["n"].tolist()
    kept = [(n, int(key.rpartition("#")[2])) for n, key in zip(numbers, order, strict=True) if key.startswith("0")]
    assert max(numbers) < 6 and len(kept) == 6 and all(a == b for a, b in kept)


def test_a_schema_that_its_statistics_contradict_is_refused(tmp_path):
    pq.write_table(pa.table({"n": range(4)}), path := tmp_path / "a.parquet")
    optional, required = b"%\x02\x18\x01n", b"%\x00\x18\x01n"  # the column in the footer's Thrift
    assert path.read_bytes().count(optional) == 1
    path.write_bytes(path.read_bytes().replace(optional, required))
    if pa.cpp_version_info.major < 20:
        pytest.skip("this pyarrow writes no such statistics")
    with pytest.raises(lp.SampleError, match=r"a\.parquet.*damaged"):
        len(lp.parquet_rows(path))


@every_kind
def test_seeded_damage_gives_only_our_own_errors(kind, root):
    tensors = [randn(2, n % 2 + 1) for n in range(4)]
    columns = {
        "x": nested(tensors),
        "mask": nested([x > 0 for x in tensors]),
        "text": pa.array("abab").dictionary_encode(),
    }
    written(root, kind, columns | as_bytes("z", tensors), rows=2)
    good, refused = (root / f"0_{kind}").read_bytes(), 0
    for seed in range(SEEDS):
        data, chance = bytearray(good), random.Random(seed)
        data[chance.randrange(len(data))] = chance.choice([0, 1, 127, 255, chance.randrange(256)])
        (path := root / f"{seed}.{kind}").write_bytes(data)
        try:
            list(source_of(kind)(path).load_columns())
        except lp.PipeError:
            refused += 1
    assert 0 < refused < SEEDS


def test_the_manuals_example_for_datasets(tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    shown = re.findall(r"-->\n```python\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.DOTALL)
    assert len(shown) == 2
    exec("\n".join(shown), {"lp": lp})


@both_formats
def test_rays_tensors_and_sound_of_datasets(kind, root):
    """By the metadata that they write, so that neither Ray nor a sound library is needed."""
    about = {"ARROW:extension:name": "ray.data.arrow_tensor_unknown", "ARROW:extension:metadata": "[2, 3]"}
    sound = pa.array([{"bytes": b"RIFF", "path": "a.wav"}])
    features = {"huggingface": '{"info": {"features": {"sound": {"_type": "Audio"}}}}'}
    schema = pa.schema([pa.field("x", pa.large_list(pa.float32()), metadata=about), ("sound", sound.type)], features)
    WRITERS[kind](pa.table([[randn(6).tolist()], sound], schema=schema), root / kind, 5)
    sample = source_of(kind)(root).load_columns()[0]
    assert_same([sample["x"], sample["sound"]], [randn(6).view(2, 3), b"RIFF"])
