"""Does for animated images what FFmpeg does not: it decodes WebP, and finds where a GIF or APNG should end."""

from itertools import accumulate

import torch

from ...storage import File
from ..image import from_pillow, opened_image
from ..pixels import ResizeSpec, Rgb
from .sampling import FrameSelector, selected_indices
from .timing import Timing


def is_animated_webp(file: File) -> bool:
    head = file.read(0, min(file.size, 21))
    return len(head) == 21 and head[:4] == b"RIFF" and head[8:16] == b"WEBPVP8X" and bool(head[20] & 2)


def webp_timing(file: File) -> Timing:
    with opened_image(file, whole=True) as image:
        count = getattr(image, "n_frames", 1)
    data, offset, durations = file.read(), 12, list[int]()
    while offset < len(data):  # Pillow reports a frame's duration only after decoding it.
        if data[offset : offset + 4] == b"ANMF":
            duration = int.from_bytes(data[offset + 20 : offset + 23], "little")
            durations.append(duration if duration > 10 else 100)  # as browsers play it
        length = int.from_bytes(data[offset + 4 : offset + 8], "little")
        offset += 8 + length + length % 2  # Chunks are padded to an even length.
    durations = (durations + [100] * count)[:count]
    starts = [time / 1000 for time in accumulate(durations[:-1], initial=0)]
    return Timing.of(starts, count, 1000 / durations[0])


def read_webp(
    file: File, pick: FrameSelector, count: int, fit: ResizeSpec | None, icc: bool, background: Rgb | None
) -> torch.Tensor:
    with opened_image(file, whole=True) as image:
        indices, frames = selected_indices(pick, count), {}
        for index in sorted(set(indices)):
            image.seek(index)
            frames[index] = from_pillow(image, fit, icc=icc, background=background)
    return torch.stack([frames[index] for index in indices])


def gif_end(data: bytes) -> int:
    """Return the offset at which a GIF's last block should end. Writers often omit the trailer byte after it."""

    def palette_size(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags >= b"\x80" else 0

    offset = 13 + palette_size(data[10:11])
    while (kind := data[offset : offset + 1]) in (b"!", b","):  # an extension, or a picture
        offset += 2 if kind == b"!" else 11 + palette_size(data[offset + 9 : offset + 10])
        while offset < len(data) and data[offset]:  # length-prefixed sub-blocks, up to an empty one
            offset += 1 + data[offset]
        offset += 1
    return offset


def png_end(data: bytes) -> int:
    """Return the offset at which a PNG's IEND chunk should end."""
    offset = 8
    while offset < len(data) and data[offset + 4 : offset + 8] != b"IEND":
        offset += 12 + int.from_bytes(data[offset : offset + 4], "big")
    return offset + 12
