"""Reads safetensors files: an 8-byte length, a JSON header, then the tensors' bytes."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch

from ..storage import File
from ..tensors.ref import Ref, Unreadable, check_empty_shape

MAX_HEADER = 100_000_000  # bytes; the format's limit
MAX_DIMS = 64

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
if hasattr(torch, "float8_e8m0fnu"):  # from 2.7 on
    _DTYPES["F8_E8M0"] = torch.float8_e8m0fnu


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Ref]
    metadata: dict[str, str]


def read_header(file: File) -> Header:
    """Return the tensors and metadata. Every size is checked against the file's before anything is allocated."""
    return file.parsed(_parse)


def _parse(file: File) -> Header:
    head = file.read(0, min(file.size, 1024))  # Most headers fit in this first read.
    length = int.from_bytes(head[:8], "little")
    if head[8:].lstrip()[:1] != b"{" or length > MAX_HEADER:
        file.check_content("a safetensors file")
        raise file.bad(
            f"this is not a safetensors file, or its header is damaged or above {MAX_HEADER:,} bytes. "
            "Write it again with safetensors, or use the stage for its format."
        )
    start = 8 + length
    text = head[8:start] if start <= len(head) else file.read(8, length)
    try:
        entries = json.loads(text.decode(), object_pairs_hook=_unique)
        metadata = entries.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("metadata that is not text")
        tensors = {name: _tensor(file, start, name, entry) for name, entry in entries.items()}
        end = 0
        for first, last in sorted(entry["data_offsets"] for entry in entries.values()):
            if first != end:
                raise ValueError("tensors that overlap or leave a gap")
            end = last
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise file.bad(f"the safetensors header is damaged ({error!r:.200}). Write the file again.") from None
    file.check_range(start, end)
    if start + end != file.size:
        raise file.bad(f"{file.size - start - end:,} bytes follow the last tensor. Write the file again.")
    return Header(tensors, metadata)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a duplicated name")
    return entries


def _tensor(file: File, start: int, name: str, entry: dict[str, Any]) -> Ref:
    dtype, shape, (first, last) = _DTYPES.get(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if len(shape) > MAX_DIMS or not all(type(n) is int and n >= 0 for n in (*shape, first, last)):
        raise ValueError(f"{name} has an impossible shape or offset")
    check_empty_shape(shape, file.size)
    count, size = math.prod(shape), last - first
    fits = count * dtype.itemsize == size if dtype else count <= 8 * size  # An unknown dtype has at least one bit.
    if not fits:
        raise ValueError(f"the shape of {name} does not fit its bytes")
    if dtype is None:
        cause = (
            f"the tensor {name!r} has the dtype {entry['dtype']!s:.40}, which cannot be read with torch "
            f"{torch.__version__}. Leave it out of `keys`, or save it in another dtype."
        )
        return Unreadable(file, shape, cause)
    return Ref(file, start + first, dtype, shape)
