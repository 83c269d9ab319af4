"""Files of `torch.save`.

torch itself unpickles them, onto the meta device, which reads no tensor. The zip directory then says where
each storage lies. Whatever cannot be read in place that way is loaded whole.
"""

import io
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from ..errors import PipeError
from ..storage import File
from ..tensors.ref import Ref
from ..tensors.tree import map_tensors

_MAX_CACHED_PICKLE = 1 << 16
_MAX_OUTLINES = 256
_MAX_DEFLATE = 1032  # the most that deflate can shrink anything by

# The files of a dataset mostly hold the very same pickle, so its outcome is kept: the object with meta
# tensors in it, and the record that each storage stands for.
_outlines: dict[tuple[bytes, tuple[Any, ...]], tuple[Any, dict[int, str]]] = {}


class _NotInPlace(Exception):
    pass


def read_torch(file: File, allow_pickle: bool = False) -> Any:
    """The saved object, on the CPU, with a `Ref` for each tensor that can be read in place."""
    try:
        try:
            return _in_place(file)
        except (PipeError, MemoryError):
            raise
        except Exception:  # the whole load succeeds, or gives the real cause
            loaded = torch.load(file.stream(), map_location="cpu", weights_only=not allow_pickle)
            return map_tensors(lambda tensor: _plain(file, tensor), loaded)
    except (PipeError, MemoryError, ImportError):
        raise
    except Exception as error:
        asked = re.search(r"tried to allocate (\d+) bytes", str(error))
        if asked and int(asked[1]) <= file.size * _MAX_DEFLATE:  # more cannot be in the file
            raise MemoryError(f"{file.path}: {error}") from None
        raise _explain(file, error) from None


def _plain(file: File, tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a tensor that can be copied into a batch."""
    if tensor.is_meta or tensor.is_nested:
        kind = "meta tensor, which has no values" if tensor.is_meta else "nested tensor, which has no one shape"
        raise file.bad(f"it holds a {kind}. Save ordinary tensors.")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return tensor.resolve_conj().resolve_neg()


def _in_place(file: File) -> Any:
    with zipfile.ZipFile(file.stream()) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    pickled = _record(file, entries["data.pkl"])
    if entries["data.pkl"].CRC not in (0, zlib.crc32(pickled)):  # torch may write none, and never checks
        raise file.bad("the file is damaged (the checksum of its shapes is wrong). Copy or write it again.")
    if "byteorder" in entries and _record(file, entries["byteorder"]) != b"little":
        raise _NotInPlace
    storages = {name: entry for name, entry in entries.items() if name.startswith("data/")}
    starts = {name: _start(file, entry) for name, entry in storages.items()}
    key = pickled, tuple((name, entry.file_size) for name, entry in storages.items())
    outline, records = _outlines.get(key) or _outline(file, starts)

    def reference(tensor: torch.Tensor) -> Ref:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            raise _NotInPlace
        storage: Any = tensor.untyped_storage()
        name, shape, strides = records[storage._checkpoint_offset], tuple(tensor.shape), tensor.stride()
        skip = int(tensor.storage_offset())
        end = skip + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
        if storage.nbytes() != storages[name].file_size or end * tensor.itemsize > storage.nbytes():
            raise _NotInPlace
        return Ref(file, starts[name], tensor.dtype, ()).restrided(skip, shape, strides)

    content = _rebuilt(outline, reference)
    if key not in _outlines and len(pickled) <= _MAX_CACHED_PICKLE:  # only now is it known to be right
        if len(_outlines) >= _MAX_OUTLINES:
            _outlines.clear()
        _outlines[key] = outline, records
    return content


@cache
def tells_offsets() -> bool:
    """Older releases of torch read every storage even for the meta device, and do not say where it lies."""
    saved = io.BytesIO()
    torch.save(torch.zeros(1, device="cpu"), saved)
    saved.seek(0)
    storage = torch.load(saved, map_location="meta", weights_only=True).untyped_storage()
    return getattr(storage, "_checkpoint_offset", None) is not None


def _outline(file: File, starts: dict[str, int]) -> tuple[Any, dict[int, str]]:
    # torch works out each offset as if its own writer had laid the records out. In another order, an offset
    # could be another record's.
    if not tells_offsets() or any(starts[f"data/{a}"] > starts[f"data/{b}"] for a, b in pairwise(range(len(starts)))):
        raise _NotInPlace
    outline = torch.load(file.stream(), map_location="meta", weights_only=True)
    return outline, {start: name for name, start in starts.items()}


def _rebuilt(outline: Any, reference: Callable[[torch.Tensor], Ref]) -> Any:
    """A copy with references. Any other kind of object might hide a meta tensor."""
    if type(outline) in (torch.Tensor, torch.nn.Parameter):
        return reference(outline)
    if isinstance(outline, dict):
        return {key: _rebuilt(item, reference) for key, item in outline.items()}
    if type(outline) in (list, tuple):
        return type(outline)(_rebuilt(item, reference) for item in outline)
    if outline is None or isinstance(outline, str | bytes | int | float | torch.Size | torch.dtype):
        return outline
    raise _NotInPlace


def _record(file: File, entry: zipfile.ZipInfo) -> bytes:
    return file.read(_start(file, entry), entry.file_size)


def _start(file: File, entry: zipfile.ZipInfo) -> int:
    magic, name_length, extra_length = struct.unpack("<4s22xHH", file.read(entry.header_offset, 30))
    if magic != b"PK\x03\x04" or entry.compress_type != zipfile.ZIP_STORED:
        raise _NotInPlace
    start: int = entry.header_offset + 30 + name_length + extra_length
    file.check_range(start, entry.file_size)
    return start


def _explain(file: File, error: Exception) -> PipeError:
    file.check_content("a torch file")
    head = file.read(0, min(file.size, 2))
    if head[:1] != b"\x80" and head not in (b"PK", b"L1"):  # L1: the old format in pickle protocols 0 and 1
        return file.bad("this is not a file of torch.save. Use the stage for its format, or write it again.")
    if isinstance(error, pickle.UnpicklingError) and (name := re.search(r"GLOBAL (\S+)", str(error))):
        return file.bad(
            f"it holds a pickled {name[1]}, and unpickling can run code. If you trust the file, pass allow_pickle=True."
        )
    if isinstance(error, pickle.UnpicklingError) and "weights_only" in str(error).lower():
        return file.bad(
            "it is damaged, or saved with objects or a pickle_protocol that torch does not load safely. "
            "Write it again, or if you trust the file, pass allow_pickle=True."
        )
    if isinstance(error, AttributeError) and "get attribute" in str(error):
        return file.bad(f"it holds an object of a class that is not defined here ({error}). Import that class.")
    detail = str(error).strip().partition("\n")[0][:160] or type(error).__name__
    return file.bad(f"the file is cut off or damaged ({detail}). Copy or write it again.")
