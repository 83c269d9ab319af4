"""Animated images as clips. FFmpeg decodes GIF and APNG, but reads a cut-off one as shorter, and has no WebP."""

from itertools import accumulate

import torch

from ...storage import File
from ..image import from_pillow, opened_image
from ..pixels import ResizeSpec, Rgb
from .sampling import Pick, picked
from .timing import Timing


def is_animated_webp(file: File) -> bool:
    head = file.read(0, min(file.size, 21))
    return len(head) == 21 and head[:4] == b"RIFF" and head[8:16] == b"WEBPVP8X" and bool(head[20] & 2)


def webp_timing(file: File) -> Timing:
    with opened_image(file, whole=True) as image:
        count = getattr(image, "n_frames", 1)
    data, place, durations = file.read(), 12, list[int]()
    while place < len(data):  # Pillow tells a frame's duration only with its pixels
        if data[place : place + 4] == b"ANMF":
            duration = int.from_bytes(data[place + 20 : place + 23], "little")
            durations.append(duration if duration > 10 else 100)  # as browsers play it
        place += 8 + (int.from_bytes(data[place + 4 : place + 8], "little") + 1 & ~1)
    durations = (durations + [100] * count)[:count]
    starts = [time / 1000 for time in accumulate(durations[:-1], initial=0)]
    return Timing.of(starts, count, 1000 / durations[0])


def read_webp(
    file: File, pick: Pick, count: int, fit: ResizeSpec | None, icc: bool, background: Rgb | None
) -> torch.Tensor:
    with opened_image(file, whole=True) as image:
        indices, found = picked(pick, count), {}
        for index in sorted(set(indices)):
            image.seek(index)
            found[index] = from_pillow(image, fit, icc=icc, background=background)
    return torch.stack([found[index] for index in indices])


def gif_end(data: bytes) -> int:
    """Where the last block that a GIF begins would end. Writers often leave out the closing byte."""

    def palette(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags >= b"\x80" else 0

    place = 13 + palette(data[10:11])
    while (kind := data[place : place + 1]) in (b"!", b","):  # an extension, or a picture
        place += 2 if kind == b"!" else 11 + palette(data[place + 9 : place + 10])
        while place < len(data) and data[place]:  # parts that start with their length, up to an empty one
            place += 1 + data[place]
        place += 1
    return place


def png_end(data: bytes) -> int:
    """Where the closing chunk would end."""
    place = 8
    while place < len(data) and data[place + 4 : place + 8] != b"IEND":
        place += 12 + int.from_bytes(data[place : place + 4], "big")
    return place + 12
