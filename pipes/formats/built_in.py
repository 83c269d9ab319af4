"""Registers the built-in formats, in the same way as a user's format."""

import gzip
import io
import json
import math
import pickle
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np

from ..errors import SampleError
from ..storage import File, MemoryFile, Storage
from ..tensors.tree import from_numpy, materialize
from . import mds
from .columnar.arrow import ArrowFile
from .columnar.file import ColumnFile
from .columnar.parquet import ParquetFile
from .columnar.rows import ColumnOutline, outline, read_column
from .image import HEIC_BRANDS, image_size, read_image
from .numpy import read_numpy
from .registry import Format, read_any, register_format
from .rows import LazyColumns
from .safetensors import read_header
from .text import decode_text, read_json
from .torch_file import read_torch
from .video import video_info

MAX_TEXT = 1 << 26  # bytes of one caption file
MAX_UNPACKED = 1 << 31


@register_format
class Safetensors(Format):
    endings = ".safetensors", ".sft"

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        return head[4:9] == b"\0\0\0\0{"

    def read(self, file: File) -> Any:
        return dict(read_header(file).tensors)

    def declared_size(self, file: File) -> int | None:
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            length = int.from_bytes(file.read(0, 8), "little")
            entries = json.loads(file.read(8, length))
            ends = [entry["data_offsets"][1] for name, entry in entries.items() if name != "__metadata__"]
            return 8 + length + int(max(ends))
        return None


@register_format
class Numpy(Format):
    endings, first_bytes = (".npy", ".npz"), (b"\x93NUMPY", b"PK")

    def read(self, file: File) -> Any:
        return read_numpy(file)

    def declared_size(self, file: File) -> int | None:
        head, npy = io.BytesIO(file.read(0, min(file.size, 4096))), cast(Any, np.lib.format)
        with suppress(Exception):  # the header is Python source, and its parser can raise almost anything
            read_array_header = npy.read_array_header_1_0 if npy.read_magic(head)[0] == 1 else npy.read_array_header_2_0
            shape, _, dtype = read_array_header(head)
            if dtype.isnative and dtype.kind in "biufc":
                return int(head.tell() + math.prod(shape) * dtype.itemsize)
        return None


@register_format
class Torch(Format):
    endings, first_bytes = (".pt", ".pth", ".ckpt", ".bin"), (b"PK", b"\x80")

    def read(self, file: File) -> Any:
        return read_torch(file, self.allow_pickle)


@register_format
class Json(Format):
    endings = (".json",)

    def read(self, file: File) -> Any:
        return read_json(file, self.encoding)


@register_format
class Text(Format):
    endings = ".txt", ".text", ".caption"

    def read(self, file: File) -> Any:
        return decode_text(file, MAX_TEXT, self.encoding).strip()


@register_format
class Number(Format):
    endings = ".cls", ".id"

    def read(self, file: File) -> Any:
        if not (text := Text(encoding=self.encoding).read(file)).removeprefix("-").isdecimal():
            raise file.bad(f"it must hold a class number, not {text!r:.40}. Write it again.")
        return int(text)


@register_format
class Bytes(Format):
    def read(self, file: File) -> Any:
        return file.read()


@register_format
class Pickle(Format):
    endings = ".pyd", ".pickle", ".pkl"

    def read(self, file: File) -> Any:
        if not self.allow_pickle:
            raise file.bad("it is pickled, and unpickling can run code. If you trust the file, pass allow_pickle=True.")
        data = file.read()
        try:
            return from_numpy(pickle.loads(data))
        except ImportError:
            raise
        except Exception as error:  # the objects inside may raise anything
            raise file.bad(f"it cannot be unpickled ({error!r:.200}). Copy or write it again.") from None


@register_format
class Gzip(Format):
    endings, first_bytes = (".gz",), (b"\x1f\x8b",)

    def read(self, file: File) -> Any:
        try:
            data = gzip.GzipFile(fileobj=file.stream()).read(min(MAX_UNPACKED, file.size * 1100) + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise file.bad(f"it cannot be unpacked as gzip ({error}). Copy or write it again.") from None
        if len(data) > MAX_UNPACKED or self.recognizes(data):
            raise file.bad(f"it is compressed twice, or unpacks to more than {MAX_UNPACKED:,} bytes. Unpack it first.")
        inner = MemoryFile(re.sub(r"(?i)\.gz$", "", file.path), data)
        try:
            return materialize(read_any(inner, None, self.allow_pickle, self.encoding))
        except SampleError as error:
            error.file = file.path
            raise


@register_format
class Image(Format):
    endings = ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif", ".ppm"
    first_bytes, detects_itself = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\0", b"MM\0*"), True

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        return super().recognizes(head) or head[8:12] in (b"WEBP", b"avif", *HEIC_BRANDS)

    def read(self, file: File) -> Any:
        return read_image(file)

    def shape(self, file: File) -> Sequence[int]:
        return image_size(file)


@register_format
class Video(Format):
    endings = ".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".mpg", ".mpeg", ".ts", ".flv", ".wmv"
    first_bytes, detects_itself = (b"\x1a\x45\xdf\xa3", b"FLV"), True

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        is_mp4 = head[4:8] == b"ftyp" and not Image.recognizes(head)
        return super().recognizes(head) or head[8:12] == b"AVI " or is_mp4

    def shape(self, file: File) -> Sequence[int]:
        return video_info(file)


@register_format
class Audio(Format):
    endings = ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".mka", ".wma"
    first_bytes = b"fLaC", b"OggS", b"ID3"

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        return super().recognizes(head) or head[8:12] in (b"WAVE", b"AIFF", b"M4A ")

    def shape(self, file: File) -> Sequence[int]:
        from .audio import audio_info  # loads FFmpeg

        if (info := audio_info(file)) is None:
            raise SampleError("it has no sound. Copy or encode it again.", file=file.path, kind="audio")
        return info.channels, round(info.seconds * info.sample_rate)


class Columnar(Format):
    """Serves as the base of the table formats that `load_columns` reads."""

    reader: ClassVar[type[ColumnFile]]

    def open(self, file: File) -> ColumnFile:
        return file.parsed(self.reader)

    def shape(self, file: File) -> Sequence[int]:
        return [self.open(file).edges[-1]]

    def outline(self, storage: Storage, file: File) -> dict[str, ColumnOutline]:
        return outline(storage, self.open(file))

    def rows(self, storage: Storage, root: str, name: str) -> Any:
        file = self.open(self.open_shard(storage, root, name))
        return LazyColumns([*file.large, *file.small], partial(read_column, storage, file))


@register_format
class Parquet(Columnar):
    endings, first_bytes, reader = (".parquet", ".pq"), (b"PAR1",), ParquetFile


@register_format
class Arrow(Columnar):
    endings, first_bytes, reader = (".arrow", ".arrows", ".feather"), (b"ARROW1",), ArrowFile


@register_format
class Mds(Format):
    """Opens MDS shards, which can be read only through their folder's index."""

    def open_shard(self, storage: Storage, root: str, name: str) -> File:
        return mds.open_shard(storage, root, mds.find_shard(storage, root, name))

    def rows(self, storage: Storage, root: str, name: str) -> Any:
        file, shard = self.open_shard(storage, root, name), mds.find_shard(storage, root, name)

        def read(column: str) -> list[Any]:
            every_row = range(shard.samples)
            return mds.read_rows(storage, file, shard, every_row, [column], allow_pickle=self.allow_pickle)[column]

        return LazyColumns(list(shard.columns), read)
