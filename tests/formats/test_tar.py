import bz2
import gzip
import io
import lzma
import random
import tarfile

import pytest

from latentpipes.errors import SampleError
from latentpipes.formats import tar
from latentpipes.formats.tar import read_members
from latentpipes.storage import MemoryFile, Storage
from tests.formats.counted import CountedFile

FILES = {"a.txt": b"one", "empty": b"", "dir/é.npy": bytes(1024), "d" * 90 + "/" + "n" * 90: b"long" * 300}


def packed(files, format=tarfile.PAX_FORMAT):
    """A value is a file's bytes, or the (type, link target) of another kind of member."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for name, value in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(value, bytes):
                info.size = len(value)
                archive.addfile(info, io.BytesIO(value))
            else:
                info.type, info.linkname = value
                archive.addfile(info)
    return out.getvalue()


def contents(data):
    members = read_members(Storage(), MemoryFile("a.tar", data))
    assert all(0 <= start <= start + size <= len(data) for _, start, size in members)
    return {name: data[start : start + size] for name, start, size in members}


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members(format):
    assert list(contents(packed({"dir": (tarfile.DIRTYPE, "")} | FILES, format)).items()) == list(FILES.items())
    assert contents(packed({}, format)) == {}


def test_links_have_their_target_s_data():
    members = {
        "./d": (tarfile.DIRTYPE, ""),
        "./d/soft": (tarfile.SYMTYPE, "../hard"),
        "./a": b"data",
        "./hard": (tarfile.LNKTYPE, "./a"),
        "./latest": (tarfile.SYMTYPE, "d"),
    }
    assert contents(packed(members)) == dict.fromkeys(["./d/soft", "./a", "./hard"], b"data")


@pytest.mark.parametrize("link", [(tarfile.LNKTYPE, "b"), (tarfile.SYMTYPE, "../b"), (tarfile.SYMTYPE, "a")])
def test_a_link_to_nothing_is_an_error(link):
    with pytest.raises(SampleError, match="--dereference"):
        contents(packed({"a": link}))


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_compressed_tar_raises(module):
    with pytest.raises(SampleError, match="Decompress it"):
        contents(module.compress(packed(FILES)))


def test_every_cut_is_an_error():
    data = packed(FILES)
    end = -(-len(data.rstrip(b"\0")) // 512) * 512
    for cut in range(128, end + 512, 128):
        with pytest.raises(SampleError, match="cut off"):
            contents(data[:cut])
    with pytest.raises(SampleError, match="empty"):
        contents(b"")


def test_members_after_a_false_end_are_not_lost():
    data = packed(FILES)
    for bad in (data + data, data[:1024] + bytes(512) + data[1536:], data[:1024] + b"X" + data[1025:]):
        with pytest.raises(SampleError, match="more data follows"):
            contents(bad)


@pytest.mark.parametrize(
    ("kind", "size"),
    [(tarfile.XHDTYPE, 1 << 40), (tarfile.GNUTYPE_LONGNAME, 1 << 40), (tarfile.REGTYPE, -512)],
)
def test_impossible_sizes(kind, size):
    info = tarfile.TarInfo("a")
    info.type, info.size = kind, size
    with pytest.raises(SampleError, match="damaged"):
        contents(packed({"first": b""})[:512] + info.tobuf(tarfile.GNU_FORMAT) + bytes(2048))


def test_each_version_is_indexed_once(tmp_path, monkeypatch):
    path = tmp_path / "a.tar"
    scans, scan = [], tar.scan
    monkeypatch.setattr(tar, "scan", lambda file: scans.append(file) or scan(file))

    def members():
        storage = Storage()
        return read_members(storage, storage.open(str(path)))

    path.write_bytes(packed(FILES))
    assert members() == members()
    assert len(scans) == 1
    path.write_bytes(packed({"b": bytes(20_000)}))
    assert members() == [("b", 512, 20_000)]


def test_a_remote_tar_reads_through_small_members_and_steps_over_large_ones():
    small = CountedFile("a.tar", packed({f"{n}.txt": bytes(5000) for n in range(2000)}))
    assert len(read_members(Storage(), small)) == 2000
    assert len(small.reads) <= 3
    large = CountedFile("b.tar", packed({f"{n}.npy": bytes(2 << 20) for n in range(8)}))
    assert len(read_members(Storage(), large)) == 8
    assert large.bytes_read < large.size / 20


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_damage_never_loses_a_member_in_silence(format):
    rng, good, refused = random.Random(0), packed(FILES, format), 0
    for _ in range(600):
        data = bytearray(good)
        data[rng.randrange(7000)] = rng.randrange(256)
        try:
            assert len(contents(bytes(data))) == len(FILES)
        except SampleError:
            refused += 1
    assert 100 < refused < 600
