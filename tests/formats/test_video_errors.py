"""Bad clips and bad arguments."""

import struct
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from latentpipes.errors import MissingPackageError, SampleError, StorageError
from latentpipes.formats.image import image_size
from latentpipes.formats.video import read_frames, video_info
from latentpipes.storage import MemoryFile

from .clips import X265, both_backends, encode, numbered, numbers, opened, remux

FASTSTART = {"movflags": "faststart"}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("good") / "good.mp4", muxer=FASTSTART)


class Failing(MemoryFile):
    """Storage that goes away after some reads."""

    def __init__(self, data, reads):
        super().__init__("remote.mp4", data)
        self.reads = reads

    def read_into(self, offset, target):
        self.reads -= 1
        if self.reads < 0:
            raise StorageError("the server is down")
        super().read_into(offset, target)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    noise = np.random.default_rng(0).integers(0, 256, (120, 48, 64, 3), np.uint8)
    path = tmp_path_factory.mktemp("large") / "a.mp4"
    return encode(path, noise, options={"qp": "0", "preset": "ultrafast"}, muxer=FASTSTART).read_bytes()


@both_backends
def test_a_storage_failure_at_any_read_stays_one(large, backend, capfd):
    counted = Failing(large, 1000)
    read_frames(counted, lambda n: [-1], backend=backend)
    assert 1000 - counted.reads > 5
    for reads in range(1000 - counted.reads):
        with pytest.raises(StorageError, match="server is down"):
            read_frames(Failing(large, reads), lambda n: [-1], backend=backend)
    assert "Traceback" not in capfd.readouterr().err


def test_info_and_max_seconds_leave_most_of_an_mp4_unread(large):
    whole = Failing(large, 1000)
    read_frames(whole, lambda n: [0])
    half = (1000 - whole.reads) * 2 // 3
    assert video_info(Failing(large, half)) == (120, 48, 64)
    assert len(read_frames(Failing(large, half), range, max_seconds=0.1)) == 3


@both_backends
@pytest.mark.parametrize("name", ["a.mp4", "faststart.mp4", "a.mkv", "a.avi", "a.ts", "a.flv"])
def test_a_cut_off_file_raises(tmp_path, name, backend):
    data = encode(tmp_path / name, muxer=FASTSTART if "fast" in name else None).read_bytes()
    for share in (0.02, 0.31, 0.61, 0.9):
        file = MemoryFile(name, data[: int(len(data) * share)])
        with pytest.raises(SampleError, match=f"{name}.*cut off"):
            read_frames(file, lambda n: [0], backend=backend)
        with pytest.raises(SampleError, match=name):
            video_info(file)


@pytest.mark.parametrize("flags", ["faststart", "frag_keyframe+empty_moov"])
def test_an_mp4_cut_between_two_packets_raises(tmp_path, flags):
    data = encode(tmp_path / "a.mp4", muxer={"movflags": flags}).read_bytes()
    with av.open(str(tmp_path / "a.mp4")) as container:
        starts = [packet.pos for packet in container.demux(video=0) if packet.size]
    for size in [*starts[1:], data.rindex(b"mdat") - 4]:
        with pytest.raises(SampleError, match="cut off"):
            video_info(MemoryFile("a.mp4", data[:size]))
    assert video_info(MemoryFile("a.mp4", data + b"a camera's own trailer"))[0] == 40


def test_an_absurd_table_is_damage_and_no_lack_of_memory(good):
    data = bytearray(good.read_bytes())
    struct.pack_into(">I", data, data.index(b"stts") + 8, 0xFFFFFFFF)
    with pytest.raises(SampleError, match="damaged"):
        video_info(MemoryFile("a.mp4", bytes(data)))


def test_a_cover_is_no_video(tmp_path):
    with av.open(str(tmp_path / "a.mp3"), "w", container_options={"id3v2_version": "0"}) as container:
        stream = container.add_stream("mp3", 44100)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 44100), np.float32), "fltp", "mono")
        frame.sample_rate = 44100
        container.mux(stream.encode(frame) + stream.encode(None))
    Image.new("RGB", (16, 16)).save(tmp_path / "cover.png")
    cover = b"\0image/png\0\3\0" + (tmp_path / "cover.png").read_bytes()
    assert len(cover) + 10 < 128  # so that its length needs no ID3 encoding
    tag = b"ID3\3\0\0" + struct.pack(">I4sIH", len(cover) + 10, b"APIC", len(cover), 0) + cover
    (tmp_path / "a.mp3").write_bytes(tag + (tmp_path / "a.mp3").read_bytes())
    with av.open(str(tmp_path / "a.mp3")) as container:
        assert container.streams.video
    with pytest.raises(SampleError, match="no video stream"):
        video_info(opened(tmp_path / "a.mp3"))


@pytest.mark.parametrize("measure", [video_info, image_size])
def test_other_formats_raise(tmp_path, measure):
    values = torch.randn(4, 64, 64, generator=torch.Generator().manual_seed(0))
    torch.save(values, tmp_path / "a.pt")
    torch.save(values, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    save_file({"latent": values}, tmp_path / "a.safetensors")
    np.save(tmp_path / "a.npy", values.numpy())
    np.savez(tmp_path / "a.npz", values.numpy())
    (tmp_path / "a.txt").write_text("a kite over a beach\n" * 50)
    (tmp_path / "a.json").write_text('{"caption": "a kite"}')
    if measure is image_size:
        encode(tmp_path / "a.mp4")
        encode(tmp_path / "a.m2v", codec="mpeg2video")  # Pillow knows its header
    for path in tmp_path.iterdir():
        with pytest.raises(SampleError, match=path.name):
            measure(opened(path))


@both_backends
@pytest.mark.parametrize("name, mark, offset, form", [("a.avi", b"strh", 40, "<I"), ("a.mp4", b"stts", 12, ">I")])
def test_a_header_that_overstates_the_count_does_no_harm(tmp_path, name, mark, offset, form, backend):
    data = bytearray(encode(tmp_path / name).read_bytes())
    struct.pack_into(form, data, data.index(mark) + offset, 500)
    (tmp_path / name).write_bytes(data)
    with av.open(str(tmp_path / name)) as container:
        assert container.streams.video[0].frames == 500
    file = opened(tmp_path / name)
    assert video_info(file)[0] == 40
    assert numbers(read_frames(file, lambda n: [0, n // 2, n - 1], backend=backend)) == [0, 20, 39]


@both_backends
def test_audio_only(tmp_path, backend):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode(None))
    with pytest.raises(SampleError, match=r"a\.mp4.*no video stream"):
        read_frames(opened(tmp_path / "a.mp4"), range, backend=backend)


@both_backends
@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"hello" * 99, "not a video"),
    ],
)
def test_impostors(data, cause, backend):
    with pytest.raises(SampleError, match=rf"a\.mp4.*{cause}"):
        read_frames(MemoryFile("a.mp4", data), range, backend=backend)


def test_a_playlist_opens_no_other_file(good, monkeypatch):
    monkeypatch.chdir(good.parent)
    with pytest.raises(SampleError, match=r"a\.mp4"):
        read_frames(MemoryFile("a.mp4", b"ffconcat version 1.0\nfile good.mp4\n"), range)


def test_a_frame_with_errors_is_not_patched_up(good, tmp_path):
    def spoil(packets):
        data = bytes(packets[12])
        packets[12].update(data[: len(data) // 2].ljust(len(data), b"\0"))
        return packets

    file = opened(remux(good, tmp_path / "a.mp4", spoil))
    with pytest.raises(SampleError, match="damaged"):
        read_frames(file, lambda n: [16])


@both_backends
@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.mkv", "libx265"), ("a.webm", "libvpx-vp9")])
def test_random_damage_gives_an_error_or_frames(tmp_path, name, codec, backend):
    options = {"x265-params": X265} if codec == "libx265" else None
    data = np.frombuffer(encode(tmp_path / name, numbered(14), codec, options).read_bytes(), np.uint8)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(40):
        spoilt = data.copy()
        spoilt[rng.integers(0, len(data), 4)] = rng.integers(0, 256, 4)
        try:
            frames = read_frames(MemoryFile(name, spoilt.tobytes()), lambda n: [0, -1], backend=backend)
        except SampleError as error:
            assert error.file == name
            refused += 1
        else:
            assert frames.shape[:2] == (2, 3)
    assert refused


@both_backends
@pytest.mark.parametrize("index", [40, -41])
def test_an_index_out_of_range(good, index, backend):
    with pytest.raises(SampleError, match=rf"good\.mp4: frame {index} .* 40") as caught:
        read_frames(opened(good), lambda n: [0, index], backend=backend)
    assert caught.value.kind == "index"


def test_a_missing_decord_names_the_package(good, monkeypatch):
    file = opened(good)
    monkeypatch.setitem(sys.modules, "decord", None)
    with pytest.raises(MissingPackageError, match=r"pip install.*decord"):
        read_frames(file, range, backend="decord")


def test_tags_that_are_not_utf_8_do_no_harm(good):
    data = good.read_bytes()
    assert b"VideoHandler" in data and b"Lavf" in data
    odd = data.replace(b"VideoHandler", b"Vid\xe9oHandler").replace(b"Lavf", b"L\xe0vf")
    assert video_info(MemoryFile("odd.mp4", odd)) == video_info(MemoryFile("good.mp4", data))
