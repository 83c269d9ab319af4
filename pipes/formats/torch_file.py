"""Files of `torch.save`.

torch itself unpickles them, onto the meta device, which reads no tensor. The zip directory then says where
each storage lies. Whatever cannot be read in place that way is loaded whole.
"""

import pickle
import re
import struct
import zipfile
from typing import Any

import torch

from ..errors import PipeError
from ..storage import File
from ..tensors.ref import Ref
from ..tensors.tree import map_tensors

_MAX_CACHED_PICKLE = 1 << 16
_MAX_OUTLINES = 256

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
            return map_tensors(lambda tensor: tensor.detach(), loaded)
    except (PipeError, MemoryError, ImportError):
        raise
    except Exception as error:
        if "can't allocate memory" in str(error):
            raise MemoryError(f"{file.path}: {error}") from None
        raise _explain(file, error) from None


def _in_place(file: File) -> Any:
    with zipfile.ZipFile(file.stream()) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise _NotInPlace
        pickled = archive.read(entries["data.pkl"])
    storages = {name: entry for name, entry in entries.items() if name.startswith("data/")}
    starts = {name: _start(file, entry) for name, entry in storages.items()}
    key = pickled, tuple((name, entry.file_size) for name, entry in storages.items())
    if (found := _outlines.get(key)) is None:
        outline = torch.load(file.stream(), map_location="meta", weights_only=True)
        found = outline, {start: name for name, start in starts.items()}
        if len(pickled) <= _MAX_CACHED_PICKLE:
            if len(_outlines) >= _MAX_OUTLINES:
                _outlines.clear()
            _outlines[key] = found
    outline, records = found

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

    return _rebuilt(outline, reference)


def _rebuilt(outline: Any, reference: Any) -> Any:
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
    if head[:1] != b"\x80" and head != b"PK":
        return file.bad("this is not a file of torch.save. Use the stage for its format, or write it again.")
    if isinstance(error, pickle.UnpicklingError) and (name := re.search(r"GLOBAL (\S+)", str(error))):
        return file.bad(
            f"it holds a pickled {name[1]}, and unpickling can run code. If you trust the file, pass allow_pickle=True."
        )
    detail = str(error).strip().partition("\n")[0][:160] or type(error).__name__
    return file.bad(f"the file is cut off or damaged ({detail}). Copy or write it again.")
