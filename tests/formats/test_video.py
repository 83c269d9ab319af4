"""The right frames come back, from every kind of clip and with both backends."""

import importlib
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image

from latentpipes.errors import SampleError
from latentpipes.formats.pixels import ResizeSpec
from latentpipes.formats.video import container as video_container
from latentpipes.formats.video import pyav as video_av
from latentpipes.formats.video import read_frames, video_info
from latentpipes.formats.video.writer import write_clip
from latentpipes.storage import ArchiveMember, MemoryFile

from .clips import (
    HEIGHT,
    WIDTH,
    X264,
    X265,
    both_backends,
    encode,
    needs_decord,
    numbered,
    numbers,
    opened,
    remux,
    set_rotation,
)

UNEVEN = np.cumsum([0, *[1, 1, 5, 2, 9] * 8])[:40].tolist()
OPEN_GOP = {"x264-params": X264 + ":open-gop=1"}
CLIPS = {
    "b_frames.mp4": {},
    "b_frames.mkv": {},
    "b_frames.ts": {},
    "b_frames.avi": {},
    "b_frames.flv": {},
    "raw.h264": {},
    "no_b_frames.mp4": {"options": {"g": "12", "bf": "0"}},
    "open_gop.mp4": {"options": OPEN_GOP},
    "open_gop.mkv": {"options": OPEN_GOP},
    "intra_refresh.mp4": {"options": {"x264-params": "keyint=12:intra-refresh=1:bframes=0"}},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe"}},
    "dash.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov+default_base_moof+global_sidx"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265}},
    "hevc_layers.mp4": {"codec": "libx265", "options": {"x265-params": X265 + ":temporal-layers=3"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "5"}},
    "vp8.webm": {"codec": "libvpx"},
    "av1.mkv": {"codec": "libsvtav1", "options": {"g": "12", "preset": "12", "svtav1-params": "lp=1"}},
    "program_stream.mpg": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "interlaced.ts": {"options": {"x264-params": X264 + ":tff=1"}},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "uneven.mp4": {"times": UNEVEN},
    "uneven.mkv": {"times": UNEVEN},
    "late.mp4": {"times": range(100, 140)},
    "late.mkv": {"times": range(100, 140)},
}
if "libsvtav1" not in av.codecs_available:  # older PyAV has only libaom to write AV1 with, and that crashes in 14.0
    del CLIPS["av1.mkv"]
BEYOND_DECORD = {"av1.mkv", "b_frames.ts", "raw.h264", "interlaced.ts"}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return lambda name: folder / name if (folder / name).exists() else encode(folder / name, **CLIPS[name])


@both_backends
@pytest.mark.parametrize("name", CLIPS)
def test_the_right_frames_come_back(clip, name, backend):
    file = opened(clip(name))
    if backend == "decord" and name in BEYOND_DECORD:
        with pytest.raises(SampleError, match=rf"{name}.*backend='av'"):
            read_frames(file, range, backend=backend)
        return
    every = read_frames(file, range, backend=backend)
    assert (every.dtype, every.shape) == (torch.uint8, (40, 3, HEIGHT, WIDTH))
    assert numbers(every) == list(range(40))
    rng = np.random.default_rng(0)
    picks = [[0], [-1], [11], [23, 12], [35, 2, 35, -40], *rng.integers(0, 40, (4, 5)).tolist()]
    for indices in picks + [[index] for index in range(40) if backend == "av"]:
        # Equal bits: what is skipped has no effect on what is kept.
        assert torch.equal(read_frames(file, lambda n, i=indices: i, backend=backend), every[indices]), indices


@pytest.mark.parametrize("name", CLIPS)
def test_info(clip, name):
    assert video_info(opened(clip(name))) == (40, HEIGHT, WIDTH)


@both_backends
@pytest.mark.parametrize(
    "name, seconds, count",
    [
        ("b_frames.mp4", 0.25, 6),
        ("b_frames.mp4", 1e-9, 1),
        ("b_frames.mp4", 99, 40),
        ("b_frames.avi", 0.5, 12),
        ("late.mkv", 1, 24),
        ("open_gop.mp4", 0.5, 12),
        ("uneven.mp4", 1, sum(time < 24 for time in UNEVEN)),
    ],
)
def test_max_seconds(clip, name, seconds, count, backend):
    frames = read_frames(opened(clip(name)), range, max_seconds=seconds, backend=backend)
    assert numbers(frames) == list(range(count))


@pytest.mark.parametrize("name", ["b_frames.mp4", "open_gop.mp4", "hevc.mp4"])
def test_only_what_is_needed_is_decoded(clip, name, monkeypatch):
    decoded, check = [], video_av.checked
    monkeypatch.setattr(video_av, "checked", lambda frame: decoded.append(frame.pts) or check(frame))
    assert numbers(read_frames(opened(clip(name)), lambda n: [0, 32])) == [0, 32]
    assert len(decoded) <= 6  # frame 0, and the reference frames among the nine from keyframe 24


def shifted(packets):
    for packet in packets:
        packet.pts, packet.dts = (time - 5 * packet.duration for time in (packet.pts, packet.dts))
    return packets


def stamped_in_decoding_order(packets):
    for index, packet in enumerate(packets):
        packet.pts = packet.dts = index * packet.duration
    return packets


def from_second_keyframe(packets):
    return packets[[index for index, packet in enumerate(packets) if packet.is_keyframe][1] :]


@both_backends
@pytest.mark.parametrize(
    "source, ending, change, first",
    [
        ("b_frames.mp4", "mp4", shifted, 5),  # makes an edit list
        ("b_frames.mp4", "mp4", stamped_in_decoding_order, 0),
        ("b_frames.mp4", "mkv", lambda packets: packets[3:], 12),
        ("open_gop.mp4", "mkv", from_second_keyframe, 12),
    ],
)
def test_clips_cut_without_encoding(clip, tmp_path, source, ending, change, first, backend):
    file = opened(remux(clip(source), tmp_path / f"cut.{ending}", change))
    assert video_info(file)[0] == 40 - first
    for seconds in (None, 99):
        if backend == "decord" and first:
            with pytest.raises(SampleError, match="backend='av'"):
                read_frames(file, range, max_seconds=seconds, backend=backend)
        else:
            frames = read_frames(file, lambda n: [0, 1, 14, n - 1], max_seconds=seconds, backend=backend)
            assert numbers(frames) == [first, first + 1, first + 14, 39]


@pytest.mark.parametrize("first, last", [(0, 80), (0, 79), (0, 50), (1, 80), (24, 80), (12, 60)])
def test_an_edit_list_decides_the_count(tmp_path, first, last):
    data = bytearray(encode(tmp_path / "a.mp4", numbered(80)).read_bytes())
    place = data.index(b"elst") + 12
    (start,) = struct.unpack_from(">i", data, place + 4)
    struct.pack_into(">Ii", data, place, (last - first) * 1000 // 24, start + first * 512)  # ms, and 1/12288 s
    file = MemoryFile("a.mp4", bytes(data))
    assert video_info(file)[0] == last - first
    assert numbers(read_frames(file, lambda n: [0, n - 1])) == [first, last - 1]


def test_rotation_beside_side_data_that_pyav_does_not_know(tmp_path):
    """Phones note the light that a clip was shot in."""
    note = b"\x06\x94\x08" + struct.pack(">IHH", 3_140_000, 15635, 16450) + b"\x80"

    def with_note(packets):
        for old in packets:
            new = av.Packet(struct.pack(">I", len(note)) + note + bytes(old))
            new.pts, new.dts, new.time_base, new.is_keyframe = old.pts, old.dts, old.time_base, old.is_keyframe
            yield new

    plain = encode(tmp_path / "a.mp4", np.rot90(numbered(3), -1, (1, 2)).copy(), options={"bf": "0"})
    file = opened(set_rotation(remux(plain, tmp_path / "b.mp4", with_note), 1))
    assert video_info(file)[1:] == (HEIGHT, WIDTH)
    assert numbers(read_frames(file, lambda n: [0, 1])) == [0, 1]


@both_backends
@pytest.mark.parametrize("name", ["open_gop.mp4", "b_frames.avi"])
def test_a_large_clip_inside_an_archive(clip, name, backend, monkeypatch):
    monkeypatch.setattr(video_container, "KEEP_BYTES", 2000)
    data = clip(name).read_bytes()
    file = ArchiveMember(MemoryFile("a.tar", bytes(512) + data + bytes(512)), name, 512, len(data))
    assert numbers(read_frames(file, lambda n: [39, 3, 23], backend=backend)) == [39, 3, 23]
    assert video_info(file) == (40, HEIGHT, WIDTH)


@both_backends
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotated_clips_come_out_upright(tmp_path, turns, mirrored, backend):
    upright = numbered(3)
    stored = np.rot90(upright[:, :, ::-1] if mirrored else upright, -turns, (1, 2)).copy()
    path = set_rotation(encode(tmp_path / "a.mp4", stored), turns, mirrored)
    file = opened(path)
    assert video_info(file) == (3, HEIGHT, WIDTH)
    if mirrored and backend == "decord":
        with pytest.raises(SampleError, match="backend='av'"):
            read_frames(file, range, backend=backend)
        return
    frames = read_frames(file, range, backend=backend).permute(0, 2, 3, 1).numpy()
    assert np.abs(frames - upright.astype(int)).mean() < 8
    small = read_frames(file, range, fit=ResizeSpec(((32, 64), (64, 32)), True), backend=backend)
    assert small.shape == (3, 3, 32, 64)
    assert numbers(small) == [0, 1, 2]


@both_backends
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("tag, red, blue", [(6, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)])
def test_colours(tmp_path, tag, red, blue, full, bits, backend):
    colours = np.array([[200, 40, 40], [30, 180, 60], [50, 60, 220], [10, 10, 10], [245, 245, 245]])
    r, g, b = colours.T / 255
    y = red * r + (1 - red - blue) * g + blue * b
    chroma = np.array([(b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)])
    unit, top = 2 ** (bits - 8), 2**bits - 1
    y, chroma = (y * top, chroma * top) if full else ((16 + 219 * y) * unit, 224 * chroma * unit)
    layout, frames = "yuv420p" if bits == 8 else "yuv420p10le", []
    for values in np.rint([y, *(chroma + 128 * unit)]).T:
        frames.append(av.VideoFrame(64, 64, layout))
        for plane, value in zip(frames[-1].planes, values, strict=True):
            np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)[:] = value

    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, 1 + full

    file = opened(encode(tmp_path / "a.mp4", frames, options={"qp": "0"}, layout=layout, prepare=prepare))
    for fit in (None, ResizeSpec(((32, 32),), True)):
        got = read_frames(file, range, fit=fit, backend=backend)[:, :, 16, 16].numpy()
        assert np.abs(got - colours).max() <= (1 if backend == "av" else 3)


@pytest.mark.parametrize("oracle", ["av", pytest.param("decord", marks=needs_decord)])
@both_backends
@pytest.mark.parametrize("crop", [True, False])
def test_fit_is_close_to_pillow(tmp_path, crop, backend, oracle):
    rng = np.random.default_rng(0)  # mostly brightness, as in footage: decoders differ at edges of colour
    coarse = rng.integers(20, 190, (3, 18, 32, 1), np.uint8) + rng.integers(0, 50, (3, 18, 32, 3), np.uint8)
    frames = np.stack([Image.fromarray(frame).resize((320, 180), Image.BICUBIC) for frame in coarse])
    write_clip(tmp_path / "a.mp4", frames)
    file = opened(tmp_path / "a.mp4")
    if oracle == "decord":
        plain = importlib.import_module("decord").VideoReader(file.path).get_batch([0, 1, 2]).asnumpy()
    else:
        with av.open(file.path) as container:
            plain = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    plain = [Image.fromarray(frame) for frame in plain]
    plain = [image.resize((113 if crop else 64, 64), Image.BICUBIC) for image in plain]
    plain = np.stack([image.crop((24, 0, 88, 64)) if crop else image for image in plain])
    got = read_frames(file, range, fit=ResizeSpec(((64, 64),), crop), backend=backend).permute(0, 2, 3, 1).numpy()
    apart = np.abs(got - plain.astype(int))
    assert apart.mean() < 2 and apart.max() <= 12


@pytest.mark.parametrize("height, width", [(64, 128), (63, 127)])
def test_write_clip(tmp_path, height, width):
    frames = numbered(6)[:, :height, :width]
    for name in ("a.mp4", "b.mp4"):
        write_clip(tmp_path / name, frames, fps=29.97, options={"crf": "10"})
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert float(container.streams.video[0].average_rate) == pytest.approx(29.97, abs=0.01)
        back = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert np.abs(back - frames.astype(int)).mean() < 6


FORK = """
import importlib.util, multiprocessing, sys, torch
from latentpipes.formats.pixels import ResizeSpec
from latentpipes.formats.video import read_frames
from latentpipes.storage import Storage

def read(job):
    file, fit = Storage().open(job[0]), ResizeSpec(((48, 48),), True)
    return read_frames(file, lambda n: [1, 30], fit=fit, backend=job[1]).numpy().tobytes()

jobs = [(path, "av") for path in sys.argv[1:]]
if importlib.util.find_spec("decord"):
    jobs.append((sys.argv[1], "decord"))
in_parent = [read(job) for job in jobs]
torch.set_num_threads(1)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(read, jobs * 2, 1).get(60) == in_parent * 2
"""


def test_forked_children_read_the_same_after_the_parent(clip):
    paths = [clip(name) for name in ("b_frames.mp4", "hevc.mp4", "vp9.webm", "av1.mkv") if name in CLIPS]
    subprocess.run([sys.executable, "-c", FORK, *paths], check=True, timeout=120)
