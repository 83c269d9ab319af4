"""Safetensors against the library that defines it."""

import json
import random

import pytest
import safetensors
import torch
from safetensors.torch import load, save

import latentpipes as lp
from tests.helpers import assert_same
from tests.stages.tools import metered, randn

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float64"


def read(folder, data):
    path = folder / "x.safetensors"
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return lp.list_files(folder).load_safetensors("path", to="all")[0]["all"]


def forged(header, data=b"\0" * 8):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes


def test_every_dtype_and_odd_shapes(tmp_path):
    tensors = {name: (randn(3, 5).abs() * 9).to(getattr(torch, name)) for name in DTYPES.split()}
    if safetensors.__version__.startswith("0.4"):  # which cannot write these
        tensors = {name: tensor for name, tensor in tensors.items() if name not in ("uint16", "uint32", "uint64")}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(2, 0, 3), "名前 [0].x": randn(1), "": randn(2)}
    assert_same(read(tmp_path, save(tensors, {"note": "x" * 5000})), tensors)


def test_empty_rows_count_where_the_file_is_large_enough(tmp_path):
    read(tmp_path, save({"x": torch.zeros(100_000, 0), "y": torch.zeros(100_000, dtype=torch.uint8)}))
    assert len(lp.safetensors_rows(tmp_path)) == 100_000


@pytest.mark.parametrize("by_row", [False, True])
def test_an_unknown_dtype_raises_only_where_it_is_asked_for(tmp_path, by_row):
    header = {"x": entry(), "odd": entry(dtype="F6_E2M3", shape=[2, 4], data_offsets=[8, 14])}
    (tmp_path / "x.safetensors").write_bytes(forged(header, randn(2).numpy().tobytes() + bytes(6)))
    source = lp.safetensors_rows(tmp_path) if by_row else lp.list_files(tmp_path, to="shard")
    everything = source.load_safetensors("shard")
    for pipe in (source.load_safetensors("shard", "x"), everything.select("x"), everything.drop("odd")):
        assert_same(lp.Loader(pipe.batch(len(pipe))).peek()["x"].flatten(), randn(2))
        assert lp.check(pipe, num_workers=0).ok
    for ask in (lambda: everything[0], lambda: lp.Loader(everything.batch(1)).peek()):
        with pytest.raises(lp.SampleError, match=r"x\.safetensors: the tensor 'odd' has the dtype F6_E2M3.*`keys`"):
            ask()
    assert {problem.kind for problem in lp.check(everything, num_workers=0).problems} == {"dtype"}


def test_a_tensor_without_a_name_is_one_field_among_others(tmp_path):
    read(tmp_path, save({"": randn(2), "x": randn(3)}))
    assert set(lp.list_files(tmp_path).load_safetensors("path")[0]) == {"path", "", "x"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"PK\3\4" + bytes(60), "not a safetensors file"),
        (save({}), "no tensor"),
        (save({"x": randn(9)})[:-1], "cut off"),
        (save({"x": randn(9)})[:20], "cut off"),
        (save({"x": randn(9)}) + b"\0", "1 bytes follow"),
        ((10**7).to_bytes(8, "little") + b"{}", "cut off"),
        ((2**63).to_bytes(8, "little") + b"{}", "damaged"),
        (forged({"x": entry(shape=[2**40], data_offsets=[0, 2**42])}), "cut off"),
        (forged({"x": entry(shape=[3])}), "does not fit"),
        (forged({"x": entry(shape=[-1, -2])}), "impossible"),
        (forged({"x": entry(shape=[2.0])}), "impossible"),
        (forged({"x": entry(shape=[0, 2**70], data_offsets=[0, 0])}, b""), "impossible"),
        (forged({"x": entry(shape=[10**8, 0], data_offsets=[0, 0])}, b""), "impossible"),
        (forged({"x": entry(dtype="F4", shape=[10**8])}), "does not fit"),
        (forged({"x": entry(dtype="F33")}), "dtype F33"),
        (forged({"x": entry(), "y": entry()}), "overlap"),
        (forged(f'{{"x": {json.dumps(entry())}, "x": {json.dumps(entry())}}}'), "duplicated name"),
        (forged({"x": entry(), "__metadata__": {"n": 1}}), "metadata"),
        (forged({"x": None}), "damaged"),
        (forged('{"x":' + "[" * 100_000), "damaged"),
    ],
)
def test_bad_files_are_named_with_their_cause(tmp_path, data, cause):
    with metered() as reading, pytest.raises(lp.SampleError, match=rf"x\.safetensors: .*{cause}"):
        read(tmp_path, data)
    assert reading.bytes <= 2 * len(data) + 1024


def test_a_damaged_header_raises_or_read_as_the_library_reads_it(tmp_path):
    good = save({"a": randn(2, 3), "b": torch.arange(4), "c": randn(1, 0)}, {"n": "2"})
    end, rng, outcomes = 8 + int.from_bytes(good[:8], "little"), random.Random(0), set()
    for _ in range(500):
        data = bytearray(good)
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(end)] = rng.choice([rng.randrange(256), *b'0123456789 ,"[]{}ab'])
        try:
            expected = load(bytes(data))
        except (safetensors.SafetensorError, KeyError):
            expected = None
        try:
            got = read(tmp_path, data)
        except lp.SampleError:
            got = None
        assert_same(got, expected, repr(data[:end]))
        outcomes.add(got is None)
    assert outcomes == {True, False}
