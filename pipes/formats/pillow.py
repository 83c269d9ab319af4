"""Opens and decodes images with Pillow so that damaged pixels raise and damaged metadata does not.

Training scripts often set `ImageFile.LOAD_TRUNCATED_IMAGES`, which makes Pillow return half a JPEG as if it were
whole. Switching it off during our calls would also switch it off for the script's other threads. So this module leaves
Pillow's settings alone, and uses its plugin interface: subclasses for PNG and JPEG, and a decoder that reports failure.
"""

import io
import zlib
from contextlib import suppress
from typing import IO, Any

from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_PNG_METADATA = (*_PNG_TEXT, b"eXIf", b"iCCP", b"cICP", b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"tIME", b"bKGD", b"sBIT")
_PNG_ORIENTATION_KEYS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_MAX_METADATA = 32 << 20  # bytes of one decompressed PNG chunk
_SELF_LOADING = ("libtiff", "eps", "iptc")  # Their plugins decode these tiles themselves. libtiff raises on damage.


def open_image(stream: IO[bytes]) -> Image.Image:
    """Read an image's header, like `Image.open`, but skip damaged PNG and JPEG metadata as viewers do."""
    signature = stream.read(8)
    stream.seek(0)
    try:
        if signature == b"\x89PNG\r\n\x1a\n":
            return _PngImage(stream)
        if signature.startswith(b"\xff\xd8\xff"):
            with suppress(SyntaxError):
                return _JpegImage(stream)
            stream.seek(0)
            return _JpegImage(io.BytesIO(_without_fragile_segments(stream.read())))
    except SyntaxError as error:  # Pillow's plugins raise this for a bad header.
        raise OSError(str(error)) from error
    return Image.open(stream)


def load_pixels(image: Any) -> None:
    """Decode an opened image. Raise OSError if it is truncated or damaged, whatever `LOAD_TRUNCATED_IMAGES` is."""
    decoders: list[_CheckedDecoder] = []
    for index, tile in enumerate(getattr(image, "tile", None) or ()):
        name, box, offset, args = tile
        if name not in _SELF_LOADING:
            checked = __name__, box, offset, (decoders, name, args)
            image.tile[index] = getattr(tile, "_make", tuple)(checked)  # Newer Pillow needs its named tuple.
    image.load()
    for decoder in decoders:
        if decoder.failure:
            raise OSError(decoder.failure)


class _CheckedDecoder:
    """Wraps one of Pillow's decoders, and records whether it finished without an error."""

    def __init__(self, mode: str, decoders: list["_CheckedDecoder"], name: str, args: Any, *config: Any) -> None:
        self._decoder: Any = Image._getdecoder(mode, name, args, config)  # noqa: SLF001  # it has no public name
        self.failure: str | None = "image file is truncated"
        decoders.append(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def decode(self, data: bytes) -> tuple[int, int]:
        consumed, code = self._decoder.decode(data)
        if consumed < 0 or self._decoder.pulls_fd:
            self.failure = ImageFile.ERRORS.get(code, f"decoder error {code}") if code < 0 else None
        return consumed, code


Image.register_decoder(__name__, _CheckedDecoder)  # type: ignore[arg-type]  # Only `load_pixels` selects it.


class _JpegImage(JpegImagePlugin.JpegImageFile):
    def load_read(self, read_bytes: int) -> bytes:
        """Read pixel data. Pillow's version may append an end marker to a truncated file."""
        assert self.fp is not None
        return self.fp.read(read_bytes)

    def getexif(self) -> Image.Exif:
        """Return no tags, because Pillow calls this for the DPI while opening, and damaged EXIF would fail there."""
        return Image.Exif()


def _without_fragile_segments(data: bytes) -> bytes:
    """Remove the JPEG metadata that Pillow may fail to parse: Photoshop's segment, and any that is too short to use."""
    kept, start = [data[:2]], 2
    while start + 4 <= len(data) and data[start] == 0xFF and (marker := data[start + 1]) != 0xDA:  # DA: the pixels
        length = int.from_bytes(data[start + 2 : start + 4], "big")
        if marker != 0xED and not (0xE0 <= marker <= 0xEF and length < 9):
            kept.append(data[start : start + 2 + length])
        start += 2 + length
    return b"".join([*kept, data[start:]])


class _PngChunks(PngImagePlugin.PngStream):
    """Parses the metadata that affects the pixels, and skips all other or damaged metadata."""

    fp: IO[bytes]

    def read(self) -> tuple[bytes, int, int]:
        name, start, length = super().read()
        if not PngImagePlugin.is_cid(name):
            raise SyntaxError(f"broken PNG chunk {name!r}")
        return name, start, length

    def call(self, name: bytes, start: int, length: int) -> bytes:
        if name not in _PNG_METADATA:
            return super().call(name, start, length)
        # Read in blocks, because a damaged length may be far larger than the file.
        data = b"".join(self.fp.read(min(length - done, 1 << 20)) for done in range(0, length, 1 << 20))
        with suppress(ValueError, IndexError, zlib.error):
            if self._checksum_matches(name, data):
                self.im_info.update(_png_metadata(name, data))
        self.fp.seek(start + length)
        return data

    def crc(self, name: bytes, data: bytes) -> None:
        if name in _PNG_METADATA:
            self.crc_skip(name, data)
        elif not self._checksum_matches(name, data):
            raise SyntaxError(f"bad checksum in the PNG chunk {name!r}")

    def _checksum_matches(self, name: bytes, data: bytes) -> bool:
        return self.fp.read(4) == zlib.crc32(data, zlib.crc32(name)).to_bytes(4, "big")


class _PngImage(PngImagePlugin.PngImageFile):
    """A PNG that replaces the chunk parser that Pillow assigns to it with `_PngChunks`."""

    @property
    def png(self) -> Any:
        return self._chunks

    @png.setter
    def png(self, parser: Any) -> None:
        self._chunks = parser and _PngChunks(parser.fp)


def _png_metadata(name: bytes, data: bytes) -> dict[Any, Any]:
    """Return the entries of `Image.info` for a chunk that holds an orientation or a colour space."""
    if name == b"eXIf":
        return {"exif": b"Exif\0\0" + data}
    if name == b"cICP":
        primaries, transfer, _, _ = data
        return {"code_points": (primaries, transfer)}
    key, _, value = data.partition(b"\0")
    if name == b"iCCP":
        return {"icc_profile": _decompress(value[1:])}
    if name not in _PNG_TEXT or key not in _PNG_ORIENTATION_KEYS:
        return {}
    if name == b"zTXt":
        value = _decompress(value[1:])
    elif name == b"iTXt":  # a compression flag and method, a language, a translated key, then the text
        text = value[2:].split(b"\0", 2)[2]
        value = _decompress(text) if value[0] else text
    return {key.decode(): value if key == b"exif" else value.decode("latin-1")}


def _decompress(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MAX_METADATA)
