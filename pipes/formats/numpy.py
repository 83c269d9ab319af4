"""NumPy's .npy and .npz files."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import SampleError
from ..storage import File
from ..tensors.ref import Ref, row_major

npy: Any = np.lib.format  # typed only in some releases

MAX_HEADER = 4096  # bytes; NumPy writes 128 for any usual array
ZIP_HEADER = 512  # bytes that hold a member's own header, unless its name is very long
BLOCK = 8 << 20

Value = Ref | torch.Tensor | str | list[Any]

_NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128"
_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}


class _Header(NamedTuple):
    length: int
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


def read_numpy(file: File, keys: Callable[[str], bool] | None = None) -> Value | dict[str, Value]:
    """The array of a .npy file, or those of a .npz file that `keys` accepts. Unread where that can be."""
    head = file.read(0, min(file.size, MAX_HEADER))
    if head.startswith(npy.MAGIC_PREFIX):
        return _stored(file, "the array", head, 0, file.size)
    if not head.startswith(b"PK"):
        file.check_content("a NumPy file")
        raise file.bad("this is not a .npy or .npz file. Write it with numpy.save or numpy.savez.")
    try:
        with zipfile.ZipFile(file.stream()) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            if archive.infolist() and not members:
                raise file.bad("this archive holds no NumPy arrays. If torch.save wrote it, use `load_torch`.")
            by_name = {info.filename.removesuffix(".npy"): info for info in members}
            if len(by_name) < len(members):
                raise ValueError("two arrays have the same name")
            wanted = [name for name in by_name if keys is None or keys(name)]
            return {name: _member(file, archive, by_name[name], f"the array {name!r}") for name in wanted}
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        OSError,
        ValueError,
        RuntimeError,
    ) as error:
        raise file.bad(f"the .npz file is cut off or damaged ({error}). Copy or write it again.") from None


def _member(file: File, archive: zipfile.ZipFile, info: zipfile.ZipInfo, what: str) -> Value:
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise file.bad(f"{what} is encrypted, or compressed in an unusual way. Write it with numpy.savez.")
    file.check_range(info.header_offset, info.compress_size)
    if info.compress_type == zipfile.ZIP_DEFLATED:
        with archive.open(info) as stream:
            head = stream.read(MAX_HEADER)
            header = _header(file, what, head, info.file_size)
            data = bytearray(head[header.length :])
            while block := stream.read(BLOCK):  # memory follows the data, and stops at the declared size
                data += block
        if len(data) != info.file_size - header.length:
            raise ValueError(f"{what} is shorter than it claims")
        return _decoded(file, what, header, data)
    block = file.read(info.header_offset, min(ZIP_HEADER + MAX_HEADER, file.size - info.header_offset))
    signature, name_size, extra_size = struct.unpack_from("<4s22xHH", block)
    if signature != b"PK\x03\x04" or info.compress_size != info.file_size:
        raise ValueError(f"{what} is not where the archive says")
    skip = 30 + name_size + extra_size
    start = info.header_offset + skip
    file.check_range(start, info.file_size)
    head = block[skip:] if skip <= ZIP_HEADER else file.read(start, min(MAX_HEADER, info.file_size))
    return _stored(file, what, head, start, info.file_size)


def _stored(file: File, what: str, head: bytes, start: int, size: int) -> Value:
    header = _header(file, what, head, size)
    offset, shape = start + header.length, header.shape
    if header.dtype not in _DTYPES:
        return _decoded(file, what, header, bytearray(file.read(offset, size - header.length)))
    ref = Ref(file, offset, _DTYPES[header.dtype], shape)
    return ref.restrided(0, shape, row_major(shape[::-1])[::-1]) if header.fortran and all(shape) else ref


def _decoded(file: File, what: str, header: _Header, data: bytearray) -> Value:
    array: Any = np.ndarray(header.shape, header.dtype, data, order="F" if header.fortran else "C")
    if header.dtype.kind not in "SU":
        return torch.from_numpy(array.astype(header.dtype.newbyteorder("="), order="C", copy=False))
    try:
        if header.dtype.kind == "U":  # NumPy does not check its characters
            data.decode("utf-32-be" if header.dtype.str.startswith(">") else "utf-32-le")
        text: str | list[Any] = (array if header.dtype.kind == "U" else np.char.decode(array, "utf-8")).tolist()
    except UnicodeError:
        raise file.bad(f"{what} holds bytes that are not text. Save them as uint8.") from None
    return text


def _header(file: File, what: str, head: bytes, size: int) -> _Header:
    """The header at the start of `head`, checked against the `size` of it and the data together."""
    width = 2 if head[6:7] == b"\x01" else 4
    try:
        header = _parse(head[: 8 + width + int.from_bytes(head[8 : 8 + width], "little")])
    except Exception as error:  # the header is Python source, and the parser has many ways to fail
        raise file.bad(f"{what} has a damaged header ({error}). Copy or write the file again.") from None
    _, shape, _, dtype = header
    if dtype.hasobject:
        cause = f"{what} holds pickled Python objects, which can run any code. Save plain arrays instead."
        raise SampleError(cause, file=file.path, kind="dtype")
    is_text = dtype.kind in "SU"
    if not is_text and (dtype.kind not in "biufc" or dtype.newbyteorder("=") not in _DTYPES):
        fix = "Save bfloat16 as uint16." if dtype.str[1:] == "V2" else "Save it as plain numbers."
        raise SampleError(f"{what} has the dtype {dtype}, which no tensor has. {fix}", file=file.path, kind="dtype")
    extent = math.prod(max(count, 1) for count in shape)  # what even an empty array can cost
    if len(shape) > 32 or min(shape, default=0) < 0 or extent > max(size, 1 << (16 if is_text else 48)):
        raise file.bad(f"{what} has the impossible shape {list(shape)}. Copy or write the file again.")
    needed = math.prod(shape) * dtype.itemsize
    if needed != size - header.length:
        cause = "is cut off" if needed > size - header.length else "holds more than one array"
        raise file.bad(
            f"{what} of shape {list(shape)} needs {needed:,} bytes and has {size - header.length:,}: "
            f"the file {cause}, or is damaged. Copy or write it again."
        )
    return header


@lru_cache(maxsize=256)  # the files of a dataset share a few headers, and parsing one outlasts reading it
def _parse(data: bytes) -> _Header:
    stream = io.BytesIO(data)
    major, _ = npy.read_magic(stream)
    if major not in (1, 2, 3):
        raise ValueError(f"version {major} is unknown")
    # Version 3 differs from 2 only in how it encodes the field names of record arrays, which are refused.
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    return _Header(len(data), tuple(map(int, shape)), fortran, dtype)
