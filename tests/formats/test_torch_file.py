"""Files of torch.save against torch.load."""

import argparse
import collections
import io
import random
import re
import zipfile

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.formats.torch_file import tells_offsets
from tests.helpers import assert_same
from tests.stages.tools import loaded, metered, randn, whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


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
    }


def as_cuda(name, record):
    return record.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3") if name.endswith("data.pkl") else record


@pytest.mark.parametrize(
    "write",
    [
        dumps,
        lambda content: dumps(content, pickle_protocol=3),
        lambda content: dumps(content, _use_new_zipfile_serialization=False),
        lambda content: as_cuda("data.pkl", dumps(content, _use_new_zipfile_serialization=False)),
        lambda content: rezipped(dumps(content)),
        lambda content: rezipped(dumps(content), order=sorted),
        lambda content: rezipped(dumps(content), zipfile.ZIP_DEFLATED),
        lambda content: rezipped(dumps(content), change=as_cuda),
    ],
    ids=["zip", "protocol3", "old", "old-cuda", "rezipped", "reordered", "deflated", "cuda"],
)
def test_every_container_gives_the_same_content(tmp_path, write):
    for seed in (0, 100):  # the same pickle, with other bytes
        assert_same(read(tmp_path, write(views(seed))), views(seed))


def bytes_for_one_key(folder, data):
    if not tells_offsets():
        pytest.skip("this release of torch loads files whole")
    (folder / "x.pt").unlink(missing_ok=True)
    (folder / "x.pt").write_bytes(data)
    with metered() as reading:
        assert_same(lp.list_files(folder).load_torch("path", "small")[0]["small"], randn(3))
    return reading.bytes


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it may load files whole")
def test_a_current_torch_tells_offsets():
    assert tells_offsets()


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


def test_without_checksums_and_big_endian(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        data = dumps({"big": torch.zeros(1 << 20), "small": randn(3)})
    assert bytes_for_one_key(tmp_path, data) < len(data) / 10

    def swap(name, record):
        if name.endswith("data/0"):
            return np.frombuffer(record, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else record

    assert_same(read(tmp_path, rezipped(dumps(randn(5)), change=swap)), randn(5))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: (torch.nn.Parameter(x), x),
        lambda x: (x.clone().requires_grad_(), x),
        lambda x: (x.to_sparse(), x),
        lambda x: (x.to_sparse_csr(), x),
        lambda x: (q := torch.quantize_per_tensor(x, 0.1, 3, torch.qint8), q.dequantize()),
        lambda x: (torch.complex(x, x).conj(), torch.complex(x, -x)),
        lambda x: (x.to(torch.float8_e4m3fn),) * 2,
    ],
    ids=["parameter", "grad", "sparse", "csr", "quantised", "conjugate", "float8"],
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
        (1, {"pickle_protocol": 4}),
        (1, {"pickle_protocol": 5, "_use_new_zipfile_serialization": False}),
        (1, {"pickle_protocol": 1, "_use_new_zipfile_serialization": False}),
    ],
)
def test_pickle_needs_an_opt_in(tmp_path, extra, options):
    data = dumps({"x": randn(2), "extra": extra}, **options)
    with pytest.raises(lp.SampleError, match=r"x\.pt: .*allow_pickle=True"):
        read(tmp_path, data)
    content = read(tmp_path, data, allow_pickle=True)
    assert_same(content["x"], randn(2))
    assert_same(content["extra"], torch.from_numpy(extra) if isinstance(extra, np.ndarray) else extra)


def test_no_code_runs_without_the_opt_in(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    with pytest.raises(lp.SampleError, match="allow_pickle"):
        read(tmp_path, dumps({"x": randn(2), "marker": Marker()}))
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
    ],
)
def test_bad_files_are_named_with_their_cause(tmp_path, data, cause):
    if cause == "damaged" and torch.__version__ < "2.13":
        pytest.skip("this release of torch does not compare a record's size with its tensor's")
    with pytest.raises(lp.SampleError, match=rf"x\.pt: .*{cause}"):
        read(tmp_path, data)


def test_an_impossible_size_is_the_file_s_fault(tmp_path):
    data = dumps(randn(77), _use_new_zipfile_serialization=False)
    with pytest.raises(lp.SampleError, match="damaged"):
        read(tmp_path, data.replace(b"KM", b"\x8a\7" + (1 << 50).to_bytes(7, "little"), 1))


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
