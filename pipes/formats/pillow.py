"""A second instance of Pillow's Python modules, whose settings are ours alone.

Pillow keeps its settings in module globals, and training scripts change them: with `LOAD_TRUNCATED_IMAGES`, half a
JPEG is a picture. Setting them for the length of a call would change them under the program's other threads. So the
installed package is imported once more under another name, and shares only its compiled code.
"""

import importlib
import importlib.util
import pkgutil
import struct
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

import PIL.Image

__all__ = ["Image", "open_image"]

_PACKAGE = f"{__name__}_instance"
_JUNK = (ValueError, SyntaxError, IndexError, TypeError, struct.error)  # what Pillow raises on bad metadata
_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_PNG_METADATA = (*_PNG_TEXT, b"eXIf", b"iCCP", b"cICP", b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"tIME", b"bKGD", b"sBIT")
_PNG_ORIENTATION_KEYS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


def _module(name: str) -> Any:
    if _PACKAGE not in sys.modules:
        spec = importlib.util.spec_from_file_location(_PACKAGE, PIL.__file__)
        assert spec is not None and spec.loader is not None
        sys.modules[_PACKAGE] = package = importlib.util.module_from_spec(spec)
        sys.modules[f"{_PACKAGE}._imaging"] = importlib.import_module("PIL._imaging")
        spec.loader.exec_module(package)
    return importlib.import_module(f"{_PACKAGE}.{name}")


if TYPE_CHECKING:
    from PIL import Image
else:
    Image = _module("Image")
_png, _jpeg, _tiff = (_module(f"{name}ImagePlugin") for name in ("Png", "Jpeg", "Tiff"))


class _PngChunks(_png.PngStream):  # type: ignore[name-defined,misc]
    """Passes over metadata that is damaged, as viewers do, and over text that cannot hold an orientation."""

    def call(self, name: bytes, start: int, length: int) -> Any:
        if name not in _PNG_METADATA:
            return super().call(name, start, length)
        data = b"".join(self.fp.read(min(length - done, 1 << 20)) for done in range(0, length, 1 << 20))
        wanted = name not in _PNG_TEXT or data.startswith(_PNG_ORIENTATION_KEYS)
        if wanted and self.fp.read(4) == struct.pack(">I", zlib.crc32(name + data)):
            self.fp.seek(start)
            with suppress(AttributeError, *_JUNK):  # the first: Pillow has no use for this chunk
                super().call(name, start, length)
        self.fp.seek(start + length)
        return data

    def chunk_cICP(self, start: int, length: int) -> None:
        primaries, transfer, _, _ = self.fp.read(length)
        self.im_info["code_points"] = primaries, transfer

    def crc(self, name: bytes, data: bytes) -> None:
        (self.crc_skip if name in _PNG_METADATA else super().crc)(name, data)


def _tolerant(handler: Callable[[Any, int], None]) -> Callable[[Any, int], None]:
    def handle(image: Any, marker: int) -> None:
        with suppress(*_JUNK):  # the segment has been read by then
            handler(image, marker)

    return handle


_png.PngStream, _png.MAX_TEXT_CHUNK = _PngChunks, 32 << 20
for _marker in range(0xFFE0, 0xFFF0):  # the segments for metadata
    _jpeg.MARKER[_marker] = (*_jpeg.MARKER[_marker][:2], _tolerant(_jpeg.APP))
# These warn of odd metadata and of large pictures, and a program may have turned warnings into errors.
for _noisy in (Image, _png, _jpeg, _tiff):
    _noisy.warnings = SimpleNamespace(warn=lambda *arguments, **options: None)  # type: ignore[union-attr]


def open_image(stream: IO[bytes]) -> Image.Image:
    """Like `Image.open`. A format that the program has added, such as HEIF, is read by the program's Pillow."""
    with suppress(sys.modules[_PACKAGE].UnidentifiedImageError):
        return Image.open(stream)
    for module in pkgutil.iter_modules(PIL.__path__):  # old releases load the rarer plugins for the name PIL only
        if module.name.endswith("ImagePlugin"):
            with suppress(ImportError):
                _module(module.name)
    with suppress(sys.modules[_PACKAGE].UnidentifiedImageError):
        return Image.open(stream)
    return PIL.Image.open(stream, formats=[name for name in PIL.Image.ID if name not in Image.ID])
