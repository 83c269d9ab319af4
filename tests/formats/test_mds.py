"""MDS against mosaicml-streaming's own writer and reader."""

import io
import json
import random
import sys
from contextlib import contextmanager
from decimal import Decimal

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from streaming import MDSWriter
from streaming.base.format import reader_from_json
from streaming.base.format.mds.encodings import get_mds_encodings

from latentpipes.errors import PipeError, RecipeError, SampleError
from latentpipes.formats.mds import RawBytes, open_shard, read_index, read_rows
from latentpipes.storage import MemoryFile, Storage
from latentpipes.tensors.ref import Ref
from tests.formats.counted import CountedFile

NUMBERS = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64"]
IMAGES = ["pil", "jpeg", "png", "list[pil]", "list[jpeg]", "list[png]", "jpeg_array", "jpegarray"]
IMAGES = [name for name in IMAGES if name in get_mds_encodings()]  # mosaicml-streaming 0.11 has no lists


def every_encoding(index):
    """Column name to (encoding, value)."""
    rng = np.random.default_rng(index)
    image = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG")
    values = {
        "bytes": rng.bytes(index * 3),
        "str": "é" * index,
        "int": -(2**62) + index,
        "str_int": 10**30 + index,
        "str_float": index / 3,
        "str_decimal": Decimal(index) / 7,
        "json": {"a": [index, None]},
        "pkl": {index},
        "ndarray": rng.random((300 if index else 70_000, 1)).astype(np.float16),
    }
    for name in IMAGES:
        values[name] = [jpeg.getvalue()] * 2 if "array" in name else [image] * 2 if "list" in name else image
    columns = {name: (name, value) for name, value in values.items()}
    for name in NUMBERS:
        array = (rng.normal(size=(2, 3)) * 100).astype(np.int64).astype(name)
        columns[name] = (name, array[0, 0])
        columns[f"any_{name}"] = ("ndarray", array)
        columns[f"typed_{name}"] = (f"ndarray:{name}", array[:, : index % 3 + 1])
        columns[f"fixed_{name}"] = (f"ndarray:{name}:2,3", array)
    return columns


def write(folder, samples, **options):
    columns = {name: encoding for name, (encoding, _) in samples[0].items()}
    with MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for sample in samples:
            writer.write({name: value for name, (_, value) in sample.items()})
    return str(folder)


def comparable(value):
    if isinstance(value, RawBytes):
        return value.tensor().numpy().tobytes()
    if isinstance(value, Ref):
        value = value.tensor().numpy()
    if isinstance(value, Image.Image):
        value = np.asarray(value.convert("RGB")).transpose(2, 0, 1)
    if isinstance(value, torch.Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("mds"), [every_encoding(index) for index in range(4)])


def read(folder, columns, rows=(0,), **options):
    storage = Storage()
    (shard,) = read_index(storage, folder)
    return read_rows(storage, open_shard(storage, folder, shard), shard, rows, columns, **options)


def test_every_encoding_equals_the_real_reader(folder):
    with open(f"{folder}/index.json") as index:
        entry = json.load(index)["shards"][0]
    assert set(entry["column_encodings"]) >= get_mds_encodings()
    oracle, rows = reader_from_json(folder, None, entry), [3, 0, 1, 3, 2]
    found = read(folder, entry["column_names"], np.array(rows), allow_pickle=True)
    for name in entry["column_names"]:
        expected = comparable([oracle[row][name] for row in rows])
        assert comparable(found[name]) == expected, name
        assert list(map(type, comparable(found[name]))) == list(map(type, expected)), name
    assert {type(found[name][0]) for name in ("any_uint8", "typed_int16", "fixed_float32")} == {Ref}
    assert {type(found[name][0]) for name in NUMBERS} == {int, float}


def test_no_encoding_needs_mosaicml_streaming(folder, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "streaming"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert list(read(folder, list(every_encoding(0)), allow_pickle=True)) == list(every_encoding(0))


@pytest.mark.parametrize("encoding", ["jpeg", "png"])
def test_a_cut_off_image_is_refused_whatever_pillow_is_told(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(data, encoding)
    whole = data.getvalue()
    write(tmp_path, [{"x": ("bytes", value)} for value in (whole, whole[: len(whole) // 2])])
    index = tmp_path / "index.json"
    index.write_text(index.read_text().replace('["bytes"]', f'["{encoding}"]'))
    assert comparable(read(str(tmp_path), ["x"])["x"]) == comparable([Image.open(data)])
    with pytest.raises(SampleError, match=r"row 1 is damaged.*truncated"):
        read(str(tmp_path), ["x"], [1])


def test_pickles_need_the_opt_in(folder):
    with pytest.raises(RecipeError, match="allow_pickle"):
        read(folder, ["pkl"])


def test_a_missing_column_or_row(folder):
    with pytest.raises(SampleError, match="Did you mean 'json'") as caught:
        read(folder, ["jsn"])
    assert caught.value.kind == "missing_key"
    for row in (-1, 4):
        with pytest.raises(SampleError, match=f"no row {row}"):
            read(folder, ["json"], [row])


def test_a_remote_batch_takes_three_rounds_and_reads_only_what_is_asked(folder, tmp_path):
    class Rounds(Storage):
        count = covered = 0

        @contextmanager
        def prefetch(self, ranges):
            before = len(file.reads)
            yield
            assert file.reads[before:] == [(offset, length) for _, offset, length in ranges]
            self.count += 1
            self.covered += len(file.reads) - before

    storage = Rounds()
    (shard,) = read_index(storage, folder)
    file = CountedFile("shard", storage.open(f"{folder}/{shard.name}").read())
    found = read_rows(storage, file, shard, range(4), ["ndarray", "str", "bytes", "fixed_int8"])
    assert found["ndarray"][0].shape == (70_000, 1)
    assert (storage.count, storage.covered) == (3, len(file.reads))
    assert file.bytes_read < 4000 < 140_000 < file.size


def test_a_damaged_shard_gives_values_or_an_error(tmp_path):
    samples = [every_encoding(index) for index in (1, 2)]
    kept = [name for name in samples[0] if name != "pkl" and ("int" not in name or name.endswith("_int8"))]
    kept = [name for name in kept if name != "ndarray" and "jpeg" not in name]
    folder = write(tmp_path, [{name: sample[name] for name in kept} for sample in samples])
    storage, rng, refused = Storage(), random.Random(0), 0
    (shard,) = read_index(storage, folder)
    good = (tmp_path / shard.name).read_bytes()
    places = [*range(16), *range(int.from_bytes(good[4:8], "little"), len(good))]
    for _ in range(800):
        data, at = bytearray(good), rng.choice(places)
        junk = rng.choice([rng.randbytes(1), b"\xff\xff\xff\x7f", bytes(4)])
        data[at : at + len(junk)] = junk
        try:
            found = read_rows(storage, MemoryFile("shard", bytes(data)), shard, [0, 1], kept)
        except PipeError:
            refused += 1
        else:  # references must lie inside the file
            assert len(comparable(list(found.values()))) == len(kept)
    assert 100 < refused < 800
