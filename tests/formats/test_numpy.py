import io
import random
import zipfile

import numpy as np
import pytest
import torch

from latentpipes.errors import SampleError
from latentpipes.formats.numpy import read_numpy
from latentpipes.storage import MemoryFile
from latentpipes.tensors.ref import Ref
from tests.formats.counted import CountedFile

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]


def saved(save, *arrays, **named):
    out = io.BytesIO()
    save(out, *arrays, **named)
    return out.getvalue()


def read(data, **options):
    return read_numpy(MemoryFile("a.bin", data), **options)


def each_way(array):
    """The array, as it is read from a .npy file, a .npz file and a compressed one."""
    packed = [read(saved(save, other=np.arange(3), x=array))["x"] for save in (np.savez, np.savez_compressed)]
    return [read(saved(np.save, array)), *packed]


def values(value):
    return (value.tensor() if isinstance(value, Ref) else value).numpy()


def with_shape(shape, descr="<f4"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("byte_order", "<>")
def test_arrays_equal_what_was_saved(dtype, byte_order):
    rng = np.random.default_rng(0)
    for shape in [(), (0, 3), (5,), (2, 3, 4), (1, 700, 3)]:
        for order in "CF":
            array = np.asarray(rng.integers(0, 100, shape)).astype(byte_order + dtype, order=order)
            found = each_way(array)
            in_place = Ref if array.dtype.isnative else torch.Tensor
            assert list(map(type, found)) == [in_place, in_place, torch.Tensor]
            for value in found:
                np.testing.assert_array_equal(values(value), array.astype(dtype), strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_versions(version):
    assert values(read(saved(np.lib.format.write_array, np.arange(3), version=version))).tolist() == [0, 1, 2]


def test_text():
    assert each_way(np.array("a café")) == ["a café"] * 3
    assert each_way(np.array("é".encode())) == ["é"] * 3
    assert each_way(np.array([["a", ""], ["猫", "dd"]], ">U2", order="F")) == [[["a", ""], ["猫", "dd"]]] * 3
    assert each_way(np.array([b"a", b"bc"])) == [["a", "bc"]] * 3


def test_only_headers_and_wanted_members_are_read():
    big = np.random.default_rng(0).random(100_000)
    file = CountedFile("a.npy", saved(np.save, big))
    assert read_numpy(file).shape == big.shape
    assert len(file.reads) == 1
    for save in (np.savez, np.savez_compressed):
        file = CountedFile("a.npz", saved(save, big=big, small=np.arange(3), objects=np.array([{}])))
        assert list(read_numpy(file, keys=lambda name: name == "small")) == ["small"]
        assert file.bytes_read < 20_000


def test_a_member_with_a_long_name():
    assert values(read(saved(np.savez, **{"x" * 5000: np.arange(3)}))["x" * 5000]).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(np.save, np.array([{}])), "pickled"),
        (saved(np.savez_compressed, x=np.array([{}])), "'x' holds pickled"),
        (saved(np.save, np.zeros(2, [("a", "f4")])), "no tensor has"),
        (saved(np.save, np.zeros(2, "M8[s]")), "no tensor has"),
        (saved(np.save, np.zeros(2, "V2")), "bfloat16 as uint16"),
        (saved(np.save, np.array([b"\xff"])), "not text"),
        (saved(np.save, np.zeros(9))[:-1], "cut off"),
        (saved(np.save, np.zeros(9)) * 2, "more than one array"),
        (saved(np.savez, x=np.zeros(9))[:-30], "cut off"),
        (saved(lambda out: torch.save({}, out)), "load_torch"),
        (with_shape((2**40,)), "cut off"),
        (with_shape((-1, -1)) + bytes(4), "impossible shape"),
        (with_shape((2**70, 0)), "impossible shape"),
        (with_shape((2**33, 0), "<U1"), "impossible shape"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "damaged header"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (b"", "empty"),
        (b"text", "not a .npy"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(SampleError, match=message):
        read(data)


def test_a_member_larger_than_its_header_says_is_not_unpacked():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", with_shape((1,)) + random.Random(0).randbytes(1 << 20))
    file = CountedFile("a.npz", out.getvalue())
    with pytest.raises(SampleError, match="needs 4 bytes"):
        read_numpy(file)
    assert file.bytes_read < 75_000  # the first 4 KiB, the directory, and one window of 64 KiB read ahead


@pytest.mark.filterwarnings("ignore")  # NumPy's and Python's, about the damaged headers
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damage_gives_an_array_or_an_error(save):
    rng, refused = random.Random(0), 0
    goods = [saved(save, array) for array in (np.ones((2, 3), "f4", order="F"), np.array(["ab", "c"]))]
    for _ in range(1500):
        data = bytearray(rng.choice(goods))
        at = rng.randrange(len(data))
        junk = rng.choice([rng.randbytes(1), bytes([rng.choice(b"0129-(),'<>|OSUV")]), b"\xff\xff\xff\x7f"])
        data[at : at + len(junk)] = junk
        try:
            found = read(bytes(data))
        except SampleError:
            refused += 1
            continue
        for value in found.values() if isinstance(found, dict) else [found]:
            assert isinstance(value, list) or values(value).nbytes <= 24
    assert 500 < refused < 1500
