"""Reads NumPy's .npy and .npz files."""

import io
import math
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from ..errors import SampleError
from ..storage import File, Storage
from ..tensors.ref import MAX_EMPTY_ROWS, Ref, Unreadable, check_empty_shape, row_major
from .zip_file import ZIP_ERRORS, Archive, MultipleArchivesError

npy: Any = np.lib.format  # typed only in some releases

MAX_HEADER = 4096  # bytes; NumPy writes 128 for any usual array

NumpyValue = Ref | torch.Tensor | str | list[Any]

_DTYPE_NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128"
_DTYPES = {np.dtype(name): getattr(torch, name) for name in _DTYPE_NAMES.split()}


class _Header(NamedTuple):
    length: int
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


def read_numpy(
    file: File, keys: Callable[[str], bool] | None = None, *, inflate: bool = True
) -> NumpyValue | dict[str, NumpyValue]:
    """Return the array of a .npy file, or the arrays of a .npz file that `keys` accepts, as `Ref`s where possible.

    With `inflate=False`, a compressed array of several dimensions is not decompressed, and only has a shape.
    """
    head = file.read(0, min(file.size, MAX_HEADER))
    if head.startswith(npy.MAGIC_PREFIX):
        return _read_uncompressed(file, "the array", head, 0, file.size)
    if not head.startswith(b"PK"):
        file.check_content("a NumPy file")
        raise file.bad("this is not a .npy or .npz file. Write it with numpy.save or numpy.savez.")
    try:
        archive = Archive(file)
        arrays = {info.filename[:-4]: info for info in archive.members if info.filename.endswith(".npy")}
        for info in archive.members:
            if not info.filename.endswith(".npy"):
                archive.locate(info)  # it may be an array whose name is damaged
        if archive.members and not arrays:
            raise file.bad("this archive holds no NumPy arrays. If torch.save wrote it, use `load_torch`.")
        wanted = [name for name in arrays if keys is None or keys(name)]
        return {name: _read_member(file, archive, arrays[name], f"the array {name!r}", inflate) for name in wanted}
    except MultipleArchivesError:
        raise file.bad(
            "it holds several concatenated .npz files, or extra data around one, and only one would be read. "
            "Save each as a separate file."
        ) from None
    except ZIP_ERRORS as error:
        raise file.bad(f"the .npz file is cut off or damaged ({error}). Copy or write it again.") from None


def inflated(storage: Storage, file: File) -> File:
    """Return a cached, uncompressed copy of a compressed .npz, whose rows can be read in place, or else `file`."""
    size = file.parsed(inflated_size)
    return storage.derived(file, "npz", partial(_inflate, file), size) if size else file


def inflated_size(file: File) -> int:
    """Return the uncompressed size of a .npz, or 0 if it is not compressed or is damaged (`read_numpy` says how)."""
    with suppress(MultipleArchivesError, *ZIP_ERRORS):
        members = Archive(file).members if file.read(0, min(file.size, 2)) == b"PK" else []
        if any(info.compress_type != zipfile.ZIP_STORED for info in members):
            return sum(info.file_size for info in members)
    return 0


def _inflate(file: File, out: BinaryIO) -> None:
    try:
        archive = Archive(file)
        with zipfile.ZipFile(out, "w") as copy:
            for info in archive.members:
                with copy.open(zipfile.ZipInfo(info.filename), "w", force_zip64=True) as member:
                    member.writelines(archive.blocks(info))
    except ZIP_ERRORS as error:
        raise file.bad(f"the .npz file is cut off or damaged ({error}). Copy or write it again.") from None


def _read_member(file: File, archive: Archive, info: zipfile.ZipInfo, label: str, inflate: bool) -> NumpyValue:
    if location := archive.locate(info, MAX_HEADER):
        start, head = location
        return _read_uncompressed(file, label, head, start, info.file_size)
    blocks = archive.blocks(info, MAX_HEADER)
    head = next(blocks, b"")
    header = _checked_header(file, label, head, info.file_size)
    if not inflate and len(header.shape) > 1:
        return Unreadable(file, header.shape, f"{label} is compressed.")
    data = bytearray(head[header.length :])
    for block in blocks:
        data += block
    return _decode_array(file, label, header, data)


def _read_uncompressed(file: File, label: str, head: bytes, start: int, size: int) -> NumpyValue:
    header = _checked_header(file, label, head, size)
    offset, shape = start + header.length, header.shape
    if header.dtype not in _DTYPES:
        return _decode_array(file, label, header, bytearray(file.read(offset, size - header.length)))
    ref = Ref(file, offset, _DTYPES[header.dtype], shape)
    if header.fortran and all(shape):
        return ref.restrided(0, shape, row_major(shape[::-1])[::-1])
    return ref


def _decode_array(file: File, label: str, header: _Header, data: bytearray) -> NumpyValue:
    array: Any = np.ndarray(header.shape, header.dtype, data, order="F" if header.fortran else "C")
    if header.dtype.kind not in "SU":
        return torch.from_numpy(array.astype(header.dtype.newbyteorder("="), order="C", copy=False))
    try:
        if header.dtype.kind == "U":  # NumPy does not check its characters
            data.decode("utf-32-be" if header.dtype.str.startswith(">") else "utf-32-le")
        text: str | list[Any] = (array if header.dtype.kind == "U" else np.char.decode(array, "utf-8")).tolist()
    except UnicodeError:
        raise file.bad(f"{label} holds bytes that are not text. Save them as uint8.") from None
    return text


def _checked_header(file: File, label: str, head: bytes, size: int) -> _Header:
    """Parse the header at the start of `head`, and check it against `size`, the bytes of header and data together."""
    width = 2 if head[6:7] == b"\x01" else 4
    try:
        header = _parse_header(head[: 8 + width + int.from_bytes(head[8 : 8 + width], "little")])
        check_empty_shape(header.shape, file.size)
    except Exception as error:  # the header is Python source, and its parser raises many types
        raise file.bad(f"{label} has a damaged header ({error}). Copy or write the file again.") from None
    _, shape, _, dtype = header
    if dtype.hasobject:
        cause = f"{label} holds pickled Python objects, which can run any code. Save plain arrays instead."
        raise SampleError(cause, file=file.path, kind="dtype")
    is_text = dtype.kind in "SU"
    if not is_text and (dtype.kind not in "biufc" or dtype.newbyteorder("=") not in _DTYPES):
        fix = "Save bfloat16 as uint16." if dtype.str[1:] == "V2" else "Save it as plain numbers."
        raise SampleError(f"{label} has the dtype {dtype}, which no tensor has. {fix}", file=file.path, kind="dtype")
    # Empty strings take no bytes, so the file's size does not limit their number.
    if len(shape) > 32 or min(shape, default=0) < 0 or (is_text and math.prod(shape) > max(size, MAX_EMPTY_ROWS)):
        raise file.bad(f"{label} has the impossible shape {list(shape)}. Copy or write the file again.")
    needed = math.prod(shape) * dtype.itemsize
    if needed != size - header.length:
        cause = "is cut off" if needed > size - header.length else "holds more than one array"
        raise file.bad(
            f"{label} of shape {list(shape)} needs {needed:,} bytes and has {size - header.length:,}: "
            f"the file {cause}, or is damaged. Copy or write it again."
        )
    return header


@lru_cache(maxsize=256)  # A dataset's files share a few headers, and parsing one is slower than reading it.
def _parse_header(data: bytes) -> _Header:
    stream = io.BytesIO(data)
    major, _ = npy.read_magic(stream)
    if major not in (1, 2, 3):
        raise ValueError(f"version {major} is unknown")
    # Version 3 differs from 2 only in how it encodes the field names of record arrays, which are unsupported.
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    return _Header(len(data), tuple(map(int, shape)), fortran, dtype)
