"""With default arguments, pictures look as they do in a viewer."""

import io
import math
import struct
import zlib

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageCms, features

import latentpipes as lp

from ..formats.clips import encode, needs_decord, numbered, numbers
from ..formats.test_image import SRGB, SWAPPED

PQ, HLG, BT2020, P3 = 16, 18, 9, 12
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
COLOURS = np.array([[170, 40, 40], [50, 160, 60], [40, 60, 175], [150, 120, 100], [30, 30, 30], [0, 0, 0]])


def hdr_signal(nits, transfer):
    """Encode the light of a 1,000-nit screen by the formulas of BT.2100."""
    if transfer == PQ:
        y = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * y) / (1 + 18.6875 * y)) ** 78.84375
    luminance = np.maximum(nits @ [0.2627, 0.6780, 0.0593] / 1000, 1e-9)[:, None]
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def in_hdr(colours, transfer):
    """Place SDR colours in an HDR signal as BT.2408 does, with white at 203 nits."""
    return hdr_signal(203 * (colours / 255) ** 2.4 @ TO_BT2020.T, transfer)


def tagged_clip(path, signal, primaries, transfer):
    """Write a lossless 10-bit clip with one flat frame for each R'G'B' in `signal`."""
    frames = []
    for red, green, blue in signal:
        luma = 0.2627 * red + 0.6780 * green + 0.0593 * blue
        levels = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
        frames.append(av.VideoFrame(32, 32, "yuv420p10le"))
        for plane, level in zip(frames[-1].planes, levels, strict=True):
            plane.update(np.full(plane.buffer_size // 2, round(level), "<u2").tobytes())

    def tag(stream):
        context = stream.codec_context
        context.colorspace, context.color_range, context.color_primaries, context.color_trc = 9, 1, primaries, transfer

    encode(path, frames, "libx264", {"qp": "0"}, layout="yuv420p10le", prepare=tag)
    return lp.list_files(path.parent, path.name)


def colours_of(files, count, **arguments):
    return files.decode_frames("path", count, **arguments)[0]["path"][:, :, 4, 4].numpy().astype(int)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_gives_back_the_colours_below_the_highlights(tmp_path, transfer, name):
    signal = in_hdr(COLOURS, transfer)
    files = tagged_clip(tmp_path / name, signal, BT2020, transfer)
    assert np.abs(colours_of(files, 6) - COLOURS).max() <= 3
    assert np.abs(colours_of(files, 6, size=8) - COLOURS).max() <= 3
    assert np.abs(colours_of(files, 6, tone_map=False) - signal * 255).max() <= 2


@pytest.mark.parametrize(("transfer", "reference_white"), [(PQ, 0.58), (HLG, 0.75)])
def test_hdr_highlights_are_compressed_and_not_clipped(tmp_path, transfer, reference_white):
    greys = [reference_white, *hdr_signal(np.array([[400.0] * 3, [1000] * 3]), transfer)[:, 0], 1]
    files = tagged_clip(tmp_path / "a.mp4", [[grey] * 3 for grey in greys], BT2020, transfer)
    white, brighter, peak, highest = colours_of(files, 4)[:, 0]
    assert abs(white - 230) <= 2 and white + 10 < brighter < peak == highest == 255  # the EETF takes 203 nits to 159


@pytest.mark.parametrize(("primaries", "matrix"), [(BT2020, TO_BT2020), (P3, TO_P3)])
def test_a_wide_gamut_clip_is_converted(tmp_path, primaries, matrix):
    signal = ((COLOURS / 255) ** 2.4 @ matrix.T) ** (1 / 2.4)
    files = tagged_clip(tmp_path / "a.mp4", signal, primaries, 1)
    assert np.abs(colours_of(files, 6) - COLOURS).max() <= 3
    assert np.abs(colours_of(files, 6, icc=False) - signal * 255).max() <= 2


@needs_decord
def test_decord_raises_for_colours_that_it_cannot_convert(tmp_path):
    clear = [av.VideoFrame.from_ndarray(np.zeros((32, 32, 4), np.uint8), "rgba")]
    encode(tmp_path / "clear.mov", clear, "png", {}, layout="rgba")
    for files, argument, value in [
        (tagged_clip(tmp_path / "hdr.mp4", [[0.5] * 3], BT2020, HLG), "tone_map", False),
        (tagged_clip(tmp_path / "wide.mp4", [[0.5] * 3], P3, 1), "icc", False),
        (lp.list_files(tmp_path, "clear.mov"), "background", None),
    ]:
        with pytest.raises(lp.SampleError, match=f"backend='av'.*{argument}={value}"):
            colours_of(files, 1, backend="decord")
        assert colours_of(files, 1, backend="decord", **{argument: value}).shape == (1, 3)


def test_an_hdr_png_is_tone_mapped(tmp_path):
    signal = np.rint(in_hdr(COLOURS, PQ) * 255).astype(np.uint8)
    Image.fromarray(signal[None]).save(stream := io.BytesIO(), "PNG")
    data, chunk = stream.getvalue(), b"cICP" + bytes([BT2020, PQ, 0, 1])
    chunk = struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(data[:33] + chunk + data[33:])
    files = lp.list_files(tmp_path)
    assert np.abs(files.load_image("path")[0]["path"][:, 0].T.numpy() - COLOURS).max() <= 8  # 8 bits of PQ are coarse
    assert files.load_image("path", tone_map=False)[0]["path"][:, 0].T.tolist() == signal.tolist()


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="this Pillow has no AVIF")
def test_an_hdr_avif_is_tone_mapped(tmp_path):
    Image.new("RGB", (16, 16), (191, 191, 191)).save(stream := io.BytesIO(), "AVIF", quality=100)
    data = bytearray(stream.getvalue())
    struct.pack_into(">2H", data, data.index(b"colrnclx") + 8, BT2020, HLG)
    (tmp_path / "hlg.avif").write_bytes(data)
    (tmp_path / "sdr.avif").write_bytes(stream.getvalue())
    hlg, sdr = (int(sample["path"][0, 8, 8]) for sample in lp.list_files(tmp_path).load_image("path"))
    assert abs(hlg - 230) <= 2 and abs(sdr - 191) <= 1


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_an_srgb_profile_needs_no_conversion(tmp_path, monkeypatch, mode):
    image = Image.effect_noise((40, 30), 80).convert(mode)
    image.save(tmp_path / "a.png", icc_profile=SRGB)
    pipe = lp.list_files(tmp_path).load_image("path")
    pipe[0]  # the first image with a profile finds out what it does
    monkeypatch.delattr(ImageCms.ImageCmsTransform, "apply")
    assert np.array_equal(pipe[0]["path"].permute(1, 2, 0), image.convert("RGB"))


def test_every_way_to_load_a_picture_shows_the_same(tmp_path):
    image = Image.new("RGBA", (2, 1), (255, 0, 0, 255))
    image.putpixel((1, 0), (9, 9, 9, 0))
    image.save(tmp_path / "a.png", icc_profile=SWAPPED)
    for name in ("moving.png", "moving.webp"):
        image.save(
            tmp_path / name, save_all=True, append_images=[image.rotate(180)], icc_profile=SWAPPED, lossless=True
        )
    cell = {"bytes": (tmp_path / "a.png").read_bytes(), "path": "a.png"}
    pq.write_table(pa.table({"path": [cell]}), tmp_path / "a.parquet")
    pictures = [
        lp.list_files(tmp_path, "a.png").load_file("path")[0]["path"],
        lp.parquet_rows(tmp_path).load_columns()[0]["path"],
        *(sample["path"][0] for sample in lp.list_files(tmp_path, "moving.*").decode_frames("path", 1)),
    ]
    assert [picture[:, 0].T.tolist() for picture in pictures] == [[[0, 0, 255], [255, 255, 255]]] * 4


def test_a_size_alone_keeps_the_aspect_ratio(tmp_path):
    frames = numbered(1)  # 64 x 128
    Image.fromarray(frames[0]).save(tmp_path / "a.png")
    files, centre = lp.list_files(tmp_path), torch.from_numpy(frames[0][:, 32:96]).permute(2, 0, 1)
    for pipe in (
        files.load_image("path", size=64),
        files.load_image("path").resize("path", 64),
        files.decode_frames("path", 1, size=64),
    ):
        assert torch.equal(pipe[0]["path"].reshape(3, 64, 64), centre)


@pytest.mark.parametrize("arguments", [{"fps": 24}, {"stride": 1}, {"method": "clip"}, {"method": "stride"}], ids=str)
def test_a_clip_too_short_for_consecutive_frames_is_a_bad_sample(tmp_path, arguments):
    encode(tmp_path / "a.mp4", numbered(3))
    files = lp.list_files(tmp_path)
    with pytest.raises(lp.SampleError, match=r"a\.mp4.*3 frames.*short="):
        files.decode_frames("path", 5, **arguments)[0]
    assert not lp.check(files.decode_frames("path", 5, **arguments), quick=True, num_workers=0).ok
    assert numbers(files.decode_frames("path", 3, **arguments)[0]["path"]) == [0, 1, 2]
    assert numbers(files.decode_frames("path", 5, short="repeat", **arguments)[0]["path"]) == [0, 1, 2, 2, 2]
    assert numbers(files.decode_frames("path", 5)[0]["path"]) == [math.floor(n / 2) for n in range(5)]


@pytest.mark.parametrize("arguments", [{"method": "clip"}, {"num_frames": 3}], ids=str)
def test_indices_override_no_other_argument(tmp_path, arguments):
    with pytest.raises(lp.RecipeError, match=next(iter(arguments))):
        lp.list_files(tmp_path).decode_frames("path", indices=[0, 1], **arguments)
