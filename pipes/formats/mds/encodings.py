"""Decodes the values in MDS columns."""

import io
import json
import math
import pickle
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from PIL import Image

from ...extras import import_extra
from ...storage import File
from ...tensors.ref import Ref
from ...tensors.tree import Group
from ..image import from_pillow
from ..pillow import open_image

MAX_ARRAY_HEADER = 2 + 63 * 8

ToPixels = Callable[[Image.Image], torch.Tensor]

_NUMBERS = {  # the byte that marks the dtype in an array, and the code for `struct`
    "uint8": (8, "B"),
    "int8": (9, "b"),
    "uint16": (16, "H"),
    "int16": (17, "h"),
    "float16": (18, "e"),
    "uint32": (32, "I"),
    "int32": (33, "i"),
    "float32": (34, "f"),
    "uint64": (64, "Q"),
    "int64": (65, "q"),
    "float64": (66, "d"),
}
_DTYPES = {mark: getattr(torch, name) for name, (mark, _) in _NUMBERS.items()}


def _image(convert: ToPixels, data: bytes) -> torch.Tensor:
    with open_image(io.BytesIO(data)) as image:
        return convert(image)


def _raw_image(convert: ToPixels, data: bytes) -> torch.Tensor:
    width, height, length = struct.unpack_from("<III", data)
    if max(width, 1) * max(height, 1) > 8 * len(data):  # Pillow allocates before it reads the data
        raise ValueError(f"an image of {width} x {height} pixels does not fit in {len(data):,} bytes")
    return convert(Image.frombytes(data[12 : 12 + length].decode(), (width, height), data[12 + length :]))


def _images(
    decode: Callable[[ToPixels, bytes], torch.Tensor], start: int, convert: ToPixels, data: bytes
) -> list[torch.Tensor]:
    """Decode a list of images. From byte `start`, the data holds their count, their sizes, and then the images."""
    (count,) = struct.unpack_from("<I", data, start)
    edges = accumulate(struct.unpack_from(f"<{count}I", data, start + 4), initial=start + 4 + 4 * count)
    return Group(decode(convert, data[low:high]) for low, high in pairwise(edges)) if count else []


_PLAIN: dict[str, Callable[[bytes], Any]] = {
    "str": bytes.decode,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    "json": lambda data: json.loads(data.decode()),
    "pkl": pickle.loads,
}
_IMAGES: dict[str, Callable[[ToPixels, bytes], Any]] = {
    "pil": _raw_image,
    "list[pil]": partial(_images, _raw_image, 4),
    **dict.fromkeys(["jpeg", "png"], _image),
    **dict.fromkeys(["list[jpeg]", "list[png]"], partial(_images, _image, 4)),
    **dict.fromkeys(["jpeg_array", "jpegarray"], partial(_images, _image, 0)),
}


class RawBytes(Ref):
    """Refers to an unread `bytes` value as uint8. The class distinguishes it from a uint8 array."""

    __slots__ = ()


class Decoder(NamedTuple):
    head: int | None  # bytes to read from the start of a value, at most; None for all of it
    decode: Callable[[bytes, File, int, int], Any]  # takes those bytes, and the value's file, offset and size


@lru_cache(maxsize=256)
def decoder(encoding: str, convert: ToPixels = from_pillow) -> Decoder:
    name, *options = encoding.split(":")
    if encoding == "bytes":
        return Decoder(0, lambda _, file, offset, size: RawBytes(file, offset, torch.uint8, (size,)))
    if name == "ndarray":
        if len(options) > 2 or (options and options[0] not in _NUMBERS):
            raise ValueError("there is no such array encoding")
        dtype = getattr(torch, options[0]) if options else None
        shape = tuple(map(int, options[1].split(","))) if len(options) == 2 else None
        return Decoder(0 if shape else MAX_ARRAY_HEADER, partial(_array, dtype, shape))
    if encoding == "int" or encoding in _NUMBERS:
        unpack = struct.Struct("<" + _NUMBERS["int64" if encoding == "int" else encoding][1]).unpack
        return Decoder(None, lambda data, *_: unpack(data)[0])
    if encoding in _IMAGES:
        return Decoder(None, lambda data, *_: _IMAGES[encoding](convert, data))
    decode = _PLAIN.get(encoding) or partial(_through_streaming, encoding)
    return Decoder(None, lambda data, *_: decode(data))


def _array(
    dtype: torch.dtype | None, shape: tuple[int, ...] | None, head: bytes, file: File, offset: int, size: int
) -> Ref:
    used = 0
    if dtype is None:
        if head[0] not in _DTYPES:
            raise ValueError(f"{head[0]} is not a dtype code")
        dtype, used = _DTYPES[head[0]], 1
    if shape is None:
        rank, width = divmod(head[used], 4)
        shape = struct.unpack_from(f"<{rank}{'BHIQ'[width]}", head, used + 1)
        used += 1 + (rank << width)
    if min(shape, default=1) < 1 or math.prod(shape) * dtype.itemsize != size - used:
        raise ValueError(f"an array of shape {list(shape)} and {dtype} does not have {size - used:,} bytes")
    return Ref(file, offset + used, dtype, shape)


def _through_streaming(encoding: str, data: bytes) -> Any:
    """Decode an encoding that a program has added to mosaicml-streaming, or that is newer than this module."""
    module = import_extra("streaming.base.format.mds.encodings", "mds", f"Reading an MDS column of {encoding!r}")
    return module.mds_decode(encoding, data)
