"""Reads files written by `torch.save`, which hold a pickle and the bytes of each storage that it names.

These are members of a zip, or follow one another in the legacy format. `torch.load` is used only for files that hold
arbitrary objects, and only if the user allows them.
"""

import re
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..errors import PipeError, SampleError
from ..storage import File, MemoryFile
from ..tensors.tree import map_tensors
from .torch_pickle import Outline, StorageLocations, UnsafeGlobalError, build, pickle_end, read_outline, unsupported
from .zip_file import Archive, MultipleArchivesError

_MAX_CACHED_PICKLE = 1 << 16
_MAX_DEFLATE = 1032  # deflate's highest compression ratio
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_START = re.compile(rb"\x80[\2-\5]|L1")  # L1: pickle protocols 0 and 1


def read_torch(file: File, allow_pickle: bool = False) -> Any:
    """Return the saved object, on the CPU, with a `Ref` for each tensor that can be read in place."""
    try:
        try:
            outline, locations = _read_zip(file) if file.read(0, min(file.size, 2)) == b"PK" else _read_legacy(file)
        except UnsafeGlobalError as unsafe:
            return _load_objects(file, str(unsafe), allow_pickle)
        return build(outline.content, locations)
    except SampleError as error:
        error.file = error.file or file.path
        raise
    except (PipeError, MemoryError, ImportError):
        raise
    except Exception as error:  # A damaged pickle can raise almost any type.
        raise _translate_error(file, error) from None


def _read_zip(file: File) -> tuple[Outline, StorageLocations]:
    archive = Archive(file)
    records = {info.filename.partition("/")[2]: info for info in archive.members}
    if "data.pkl" not in records:
        raise file.bad("this zip is damaged, or not a file of torch.save. If it is a .npz, use `load_numpy`.")

    def read(name: str) -> bytes:
        location = archive.locate(records[name], records[name].file_size)
        return location[1] if location else b"".join(archive.blocks(records[name]))

    pickled = read("data.pkl")
    if records["data.pkl"].CRC not in (0, zlib.crc32(pickled)):  # torch may write 0, and never checks it
        raise file.bad("the file is damaged (the checksum of its shapes is wrong). Copy or write it again.")
    order = read("byteorder") if "byteorder" in records else b"little"
    if order not in (b"little", b"big"):
        raise ValueError("its byte order is unknown")
    parse = _cached_outline if len(pickled) <= _MAX_CACHED_PICKLE else _outline
    try:
        outline = parse(pickled)
    except UnsafeGlobalError:
        for name, info in records.items():  # `torch.load` checks no header
            if not archive.locate(info):
                read(name)  # for its checksum
        raise
    locations: StorageLocations = {}
    for key, dtype, size in outline.storages.values():
        if (name := f"data/{key}") not in records or records[name].file_size != size:
            raise ValueError(f"{name} does not have the {size:,} bytes of its tensor")
        if (location := archive.locate(records[name])) and order == b"little":
            locations[key] = file, location[0]
            continue
        data = file.read(location[0], size) if location else read(name)
        if order == b"big":
            data = np.frombuffer(data, f"u{dtype.itemsize // (1 + dtype.is_complex)}").byteswap().tobytes()
        locations[key] = MemoryFile(file.path, data), 0
    return outline, locations


def _outline(pickled: bytes) -> Outline:
    return read_outline(pickled[: pickle_end(pickled)])


_cached_outline = lru_cache(maxsize=256)(_outline)  # Most files of a dataset hold an identical pickle.


def _read_legacy(file: File) -> tuple[Outline, StorageLocations]:
    """Read the legacy format's five pickles: magic number, version, system info, content and order of storages."""
    data = file.read(0, min(file.size, 1 << 14))
    if not _LEGACY_START.match(data):
        file.check_content("a torch file")
        raise file.bad("this is not a file of torch.save. Use the stage for its format, or write it again.")
    pickles: list[bytes] = []
    offset = 0
    while len(pickles) < 5:
        try:
            end = pickle_end(data, offset)
        except ValueError:
            if len(data) == file.size:
                raise
            data = file.read(0, min(file.size, 16 * len(data)))  # The format does not store their length.
            continue
        pickles.append(data[offset:end])
        offset = end
        if len(pickles) == 1 and (end > 32 or read_outline(pickles[0]).content != _LEGACY_MAGIC):
            raise file.bad("this is a plain pickle, not a file of torch.save. Write it with torch.save.")
    outline = read_outline(pickles[3])
    keys = read_outline(pickles[4]).content
    if sorted(keys) != sorted(outline.storages):
        raise ValueError("its storages are not those of its tensors")
    locations: StorageLocations = {}
    for key, dtype, size in map(outline.storages.__getitem__, keys):
        if int.from_bytes(file.read(offset, 8), "little") * dtype.itemsize != size:
            raise ValueError(f"a storage does not have the {size:,} bytes of its tensor")
        file.check_range(offset + 8, size)
        locations[key] = file, offset + 8
        offset += 8 + size
    _check_no_trailing_data(file, offset)
    return outline, locations


def _check_no_trailing_data(file: File, end: int) -> None:
    if any(file.read(end, min(file.size - end, 8))):
        raise MultipleArchivesError


def _load_objects(file: File, name: str, allow_pickle: bool) -> Any:
    """Load a file whose pickle needs the class or function `name` with `torch.load`, if the user allows it."""
    if not allow_pickle and not _is_declared_safe(name):
        if re.fullmatch(r"torch\.(float|u?int|bits)\d\w*", name):
            raise file.bad(f"it needs {name}, which torch {torch.__version__} lacks. Upgrade torch.")
        raise file.bad(
            f"it holds a pickled {name:.200}, and unpickling can run code. "
            "If you trust the file, pass allow_pickle=True."
        )
    stream = file.stream()
    loaded = torch.load(stream, map_location="cpu", weights_only=not allow_pickle)
    if file.read(0, 2) != b"PK":
        _check_no_trailing_data(file, stream.tell())
    return map_tensors(_to_dense, loaded)


def _is_declared_safe(name: str) -> bool:
    """Return whether `add_safe_globals` listed `name`. Before torch 2.6, `weights_only` could still run code."""
    return torch.__version__ >= "2.6" and any(
        name == (item[1] if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}")
        for item in torch.serialization.get_safe_globals()
    )


def _to_dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same values as a dense tensor that can be copied into a batch."""
    if tensor.is_meta or tensor.is_nested:
        unsupported("meta" if tensor.is_meta else "nested")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return tensor.resolve_conj().resolve_neg()


def _translate_error(file: File, error: Exception) -> Exception:
    if isinstance(error, MultipleArchivesError):
        return file.bad(
            "it holds several concatenated torch.saves, or extra data around one, and only one would be read. "
            "Save each as a separate file, or put them in a tar and use `tar_rows`."
        )
    text = str(error)
    requested = re.search(r"tried to allocate (\d+) bytes", text)
    if requested and int(requested[1]) <= file.size * _MAX_DEFLATE:  # A larger request means damage.
        return MemoryError(f"{file.path}: {text}")
    if "weights_only" in text.lower():
        return file.bad("torch does not load its objects safely. If you trust the file, pass allow_pickle=True.")
    if isinstance(error, AttributeError) and "get attribute" in text:
        return file.bad(f"it holds an object of a class that is not defined here ({text}). Import that class.")
    detail = text.strip().partition("\n")[0][:160] or type(error).__name__
    return file.bad(f"the file is cut off or damaged ({detail}). Copy or write it again.")
