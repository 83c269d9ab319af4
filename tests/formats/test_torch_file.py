"""Files of torch.save against torch.load."""

import argparse
import collections
import functools
import io
import pickle
import random
import re
import zipfile

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.formats.torch_file import read_torch
from latentpipes.storage import MemoryFile
from latentpipes.storage.file import ArchiveMember
from latentpipes.tensors.tree import materialize
from tests.helpers import assert_same
from tests.stages.tools import loaded, metered, randn, whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
OLD = {"_use_new_zipfile_serialization": False}


def dumps(content, **options):
    torch.save(content, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def read(folder, data, **options):
    (folder / "x.pt").unlink(missing_ok=True)
    (folder / "x.pt").write_bytes(data)
    return lp.list_files(folder).load_torch("path", to="all", **options)[0]["all"]


def rezipped(data, compression=zipfile.ZIP_STORED, change=lambda name, record: record, order=list):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as new:
        for name in order(old.namelist()):
            new.writestr(name, change(name, old.read(name)))
    return buffer.getvalue()


def views(seed=0):
    moments = randn(1, 6, 4, 5, 3, seed=seed, dtype=torch.bfloat16).to(memory_format=torch.channels_last_3d)
    mean, logvar = moments.chunk(2, 1)
    many = [randn(4, seed=seed + number) for number in range(12)]  # data/10 sorts before data/2
    return {
        "mean": mean,
        "logvar": logvar,
        "nested": {"many": many, "pair": (many[0].expand(3, 4), randn(7, 9, seed=seed).t()[2::3, 1:])},
        "odd": [torch.tensor(True), torch.zeros(0, 3), torch.arange(5)[5:]],
        "plain": ["text", 7, 0.5, None, torch.Size([2, 3]), torch.float16],
        "more": [b"", b"\0\xff", bytearray(b"ab"), {1, 2}, 1j, torch.device("cuda", 1), 1 << 70],
    }


def as_cuda(name, record):
    return record.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3") if name.endswith("data.pkl") else record


@pytest.mark.parametrize(
    "write",
    [
        dumps,
        lambda content: dumps(content, pickle_protocol=3),
        lambda content: dumps(content, pickle_protocol=5),
        lambda content: dumps(content, **OLD),
        lambda content: dumps(content, pickle_protocol=1, **OLD),
        lambda content: dumps(content, pickle_protocol=4, **OLD),
        lambda content: dumps(content) + bytes(100),
        lambda content: as_cuda("data.pkl", dumps(content, _use_new_zipfile_serialization=False)),
        lambda content: rezipped(dumps(content)),
        lambda content: rezipped(dumps(content), order=sorted),
        lambda content: rezipped(dumps(content), zipfile.ZIP_DEFLATED),
        lambda content: rezipped(dumps(content), change=as_cuda),
    ],
    ids=["zip", "3", "5", "old", "old-1", "old-4", "padded", "old-cuda", "rezipped", "reordered", "deflated", "cuda"],
)
def test_every_container_gives_the_same_content(tmp_path, write):
    for seed in (0, 100):  # the same pickle, with other bytes
        assert_same(read(tmp_path, write(views(seed))), views(seed))


def bytes_for_one_key(folder, data):
    (folder / "x.pt").unlink(missing_ok=True)
    (folder / "x.pt").write_bytes(data)
    with metered() as reading:
        assert_same(lp.list_files(folder).load_torch("path", "small")[0]["small"], randn(3))
    return reading.bytes


@pytest.mark.parametrize("options", [{}, OLD, {"pickle_protocol": 4}], ids=str)
def test_tensors_are_read_in_place_and_without_torch_s_loader(tmp_path, monkeypatch, options):
    monkeypatch.delattr(torch, "load")
    data = dumps({"big": torch.zeros(1 << 20), "small": randn(3), "text": "x" * 20_000}, **options)
    assert bytes_for_one_key(tmp_path, data) < len(data) / 10


def test_cuda_saved_files_are_read_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    data = dumps({"big": torch.zeros(1 << 20), "small": randn(3)})
    assert b"cuda:1" in data
    assert bytes_for_one_key(tmp_path, data) < len(data) / 10


def test_a_rezipped_twin_does_not_slow_the_others(tmp_path):
    data = dumps({"twin": torch.zeros(1 << 20), "small": randn(3)})
    bytes_for_one_key(tmp_path, rezipped(data))
    assert bytes_for_one_key(tmp_path, data) < len(data) / 10


def test_records_that_changed_places(tmp_path):
    content = [randn(4, seed=seed) for seed in range(3)]
    data = re.sub(rb"data/([12])", lambda match: b"data/%d" % (3 - int(match[1])), dumps(content))
    assert_same(read(tmp_path, data), [content[0], content[2], content[1]])
    assert_same(read(tmp_path, dumps(content)), content)


def test_without_checksums(tmp_path):
    config = pytest.importorskip("torch.utils.serialization.config", reason="this torch always writes them")
    with config.patch({"save.compute_crc32": False}):
        data = dumps({"big": torch.zeros(1 << 20), "small": randn(3)})
    assert bytes_for_one_key(tmp_path, data) < len(data) / 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_big_endian(tmp_path, dtype):
    def swap(name, record):
        if name.endswith("data/0"):
            return np.frombuffer(record, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else record

    assert_same(read(tmp_path, rezipped(dumps(randn(6).view(dtype)), change=swap)), randn(6).view(dtype))


def with_attribute(tensor):
    tensor.note = "text"
    return tensor


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: (torch.nn.Parameter(x), x),
        lambda x: (x.clone().requires_grad_(), x),
        lambda x: (with_attribute(x.clone()), x),
        lambda x: (with_attribute(torch.nn.Parameter(x)), x),
        lambda x: (x.to_sparse(), x),
        lambda x: (x.to_sparse_bsc((1, 2)), x),
        lambda x: (x.to_sparse_csr(), x),
        lambda x: (q := torch.quantize_per_tensor(x, 0.1, 3, torch.qint8), q.dequantize()),
        lambda x: (q := torch.quantize_per_channel(x, x[0].abs(), torch.arange(4), 1, torch.quint8), q.dequantize()),
        lambda x: (torch.complex(x, x).conj().imag, -x),
        lambda x: (torch.complex(x, x).conj(), torch.complex(x, -x)),
        lambda x: (x.to(torch.float8_e4m3fn),) * 2,
    ],
)
def test_special_tensors_reach_the_batch_as_plain_ones(tmp_path, make):
    stored, expected = make(randn(3, 4))
    batch = whole(loaded(tmp_path, [collections.OrderedDict(x=stored, size=stored.shape)] * 2, "pt"))
    assert_same(batch, {"x": torch.stack([expected] * 2), "size": (torch.tensor([3, 3]), torch.tensor([4, 4]))})
    assert type(batch["x"]) is torch.Tensor and not batch["x"].requires_grad


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        (np.arange(3), {}),
        (argparse.Namespace(a=1), {}),
        (argparse.Namespace(a=1), OLD),
        (argparse.Namespace(a=1), {"pickle_protocol": 4}),
        (torch.Tensor, {}),
    ],
)
def test_pickle_needs_an_opt_in(tmp_path, extra, options):
    data = dumps({"x": randn(2), "extra": extra}, **options)
    with pytest.raises(lp.SampleError, match=r"x\.pt: .*allow_pickle=True"):
        read(tmp_path, data)
    content = read(tmp_path, data, allow_pickle=True)
    assert_same(content["x"], randn(2))
    assert_same(content["extra"], torch.from_numpy(extra) if isinstance(extra, np.ndarray) else extra)


def test_classes_that_the_user_declared_safe_load_where_torch_can_be_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(torch._weights_only_unpickler, "_marked_safe_globals_set", set(), raising=False)
    monkeypatch.setattr(torch._weights_only_unpickler, "_marked_safe_globals_list", [], raising=False)
    torch.serialization.add_safe_globals([argparse.Namespace])
    data = dumps({"x": randn(2), "extra": argparse.Namespace(a=1)})
    if torch.__version__ >= "2.6":
        assert read(tmp_path, data)["extra"].a == 1
    else:
        with pytest.raises(lp.SampleError, match=r"argparse\.Namespace.*allow_pickle=True"):
            read(tmp_path, data)


@pytest.mark.parametrize("options", [{}, OLD, {"pickle_protocol": 4}], ids=str)
def test_no_code_runs_without_the_opt_in(tmp_path, options):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    with pytest.raises(lp.SampleError, match="allow_pickle"):
        read(tmp_path, dumps({"x": randn(2), "marker": Marker()}, **options))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"a caption, by mistake", "not a file of torch.save"),
        (dumps(randn(999))[:-300], "cut off"),
        (dumps(randn(999), _use_new_zipfile_serialization=False)[:-300], "cut off"),
        (rezipped(dumps(randn(99)), change=lambda name, x: x[:-4] if name.endswith("data/0") else x), "damaged"),
        (dumps(randn(2, 3)).replace(b"K\2K\3\x86", b"K\2K\2\x86"), "checksum"),
        (dumps({"caption": "text"}), "no tensor"),
        (dumps(torch.empty(3, device="meta")), "no values"),
        (pickle.dumps({"x": randn(2)}), "plain pickle"),
        (dumps(torch.ones(1).expand(1 << 40)), "would take 4,398,046,511,104 bytes"),
        (dumps(torch.ones(1).to_sparse().sparse_resize_((1 << 40,), 1, 0)), "would take"),
        (dumps(torch.ones(10**8, 0)), "impossible"),
        (dumps(functools.reduce(lambda item, _: [item] * 9, range(12), randn(1))), "repeats its lists"),
        (dumps(randn(2).to(torch.float8_e5m2), **OLD).replace(b"float8_e5m2", b"float8_e9m9"), "Upgrade torch"),
    ],
)
def test_bad_files_are_named_with_their_cause(tmp_path, data, cause):
    with pytest.raises(lp.SampleError, match=rf"x\.pt: .*{cause}"):
        read(tmp_path, data)


@pytest.mark.parametrize("extra", [1, argparse.Namespace(a=1)], ids=["plain", "object"])
@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (b"KM", b"\x8a\7" + (1 << 50).to_bytes(7, "little")),
        (b"X\4\0\0\0mean", b"\x8e" + (1 << 50).to_bytes(8, "little")),
        (b"meanq\1", b"meanp%d\n" % (1 << 50)),
    ],
    ids=["storage", "text", "index"],
)
def test_an_impossible_size_is_the_file_s_fault(tmp_path, good, bad, extra):
    data = dumps({"mean": randn(77), "extra": extra}, **OLD)
    with pytest.raises(lp.SampleError, match="damaged"):
        read(tmp_path, data.replace(good, bad, 1), allow_pickle=True)


@pytest.mark.parametrize("extra", [1, argparse.Namespace(a=1)], ids=["plain", "object"])
@pytest.mark.parametrize(("first", "second"), [({}, {}), (OLD, OLD), ({}, OLD), (OLD, {})], ids=str)
def test_several_saves_in_one_file_raise_and_each_can_be_read_alone(tmp_path, first, second, extra):
    saves = [dumps([randn(4, seed=seed), extra], **options) for seed, options in enumerate([first, second])]
    for data in (saves[0] + saves[1][:99], saves[0] + saves[1]):
        with pytest.raises(lp.SampleError, match=r"x\.pt: .*several.*torch\.saves"):
            read(tmp_path, data, allow_pickle=True)
    assert not lp.check(lp.list_files(tmp_path).load_torch("path", allow_pickle=True), num_workers=0).ok
    for seed, save in enumerate(saves):
        part = ArchiveMember(MemoryFile("x.bin", data), "part", seed * len(saves[0]), len(save))
        assert_same(materialize(read_torch(part, True))[0], randn(4, seed=seed))


@pytest.mark.parametrize("zipped", [True, False])
def test_damage_gives_an_error_or_a_small_valid_read(tmp_path, zipped):
    content = {"a": randn(2, 3), "b": [torch.arange(4)[1:]]}
    good, rng, refused = dumps(content, _use_new_zipfile_serialization=zipped), random.Random(0), 0
    for _ in range(300):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            got = read(tmp_path, data[: rng.choice([None] * 5 + [rng.randrange(len(data))])])
        except lp.SampleError as error:
            assert error.file.endswith("x.pt")
            refused += 1
        else:
            assert len(dumps(got)) < 10 * len(good)
            assert not zipped or (got["a"].shape, got["b"][0].shape) == ((2, 3), (3,))
    assert 0 < refused < 300
