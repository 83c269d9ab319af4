"""Files of `torch.save`: a pickle, and the bytes of each storage that it names.

They are members of a zip, or in the old format follow one another. `torch.load` is used only for files that hold
objects, and only if the user allows those.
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
from .torch_pickle import NO_SHAPE, NO_VALUES, Outline, Places, UnsafeGlobalError, build, pickle_end, read_outline
from .zip_file import Archive, Joined

_MAX_CACHED_PICKLE = 1 << 16
_MAX_DEFLATE = 1032  # the most that deflate can shrink anything by
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_START = re.compile(rb"\x80[\2-\5]|L1")  # L1: pickle protocols 0 and 1


def read_torch(file: File, allow_pickle: bool = False) -> Any:
    """The saved object, on the CPU, with a `Ref` for each tensor that can be read in place."""
    try:
        try:
            outline, places = _zipped(file) if file.read(0, min(file.size, 2)) == b"PK" else _old(file)
        except UnsafeGlobalError as foreign:
            return _with_objects(file, str(foreign), allow_pickle)
        return build(outline.content, places)
    except SampleError as error:
        error.file = error.file or file.path
        raise
    except (PipeError, MemoryError, ImportError):
        raise
    except Exception as error:  # a pickle has many ways to fail
        raise _explain(file, error) from None


def _zipped(file: File) -> tuple[Outline, Places]:
    archive = Archive(file)
    records = {info.filename.partition("/")[2]: info for info in archive.members}
    if "data.pkl" not in records:
        raise file.bad("this zip is damaged, or not a file of torch.save. If it is a .npz, use `load_numpy`.")

    def read(name: str) -> bytes:
        place = archive.locate(records[name], records[name].file_size)
        return place[1] if place else b"".join(archive.blocks(records[name]))

    pickled = read("data.pkl")
    if records["data.pkl"].CRC not in (0, zlib.crc32(pickled)):  # torch may write none, and never checks
        raise file.bad("the file is damaged (the checksum of its shapes is wrong). Copy or write it again.")
    order = read("byteorder") if "byteorder" in records else b"little"
    if order not in (b"little", b"big"):
        raise ValueError("its byte order is unknown")
    try:
        outline = (_cached_outline if len(pickled) <= _MAX_CACHED_PICKLE else _outline)(pickled)
    except UnsafeGlobalError:
        for name, info in records.items():  # `torch.load` checks no header
            if not archive.locate(info):
                read(name)  # for its checksum
        raise
    places: Places = {}
    for key, dtype, size in outline.storages.values():
        if (name := f"data/{key}") not in records or records[name].file_size != size:
            raise ValueError(f"{name} does not have the {size:,} bytes of its tensor")
        if (place := archive.locate(records[name])) and order == b"little":
            places[key] = file, place[0]
            continue
        data = file.read(place[0], size) if place else read(name)
        if order == b"big":
            data = np.frombuffer(data, f"u{dtype.itemsize // (1 + dtype.is_complex)}").byteswap().tobytes()
        places[key] = MemoryFile(file.path, data), 0
    return outline, places


def _outline(pickled: bytes) -> Outline:
    return read_outline(pickled[: pickle_end(pickled)])


_cached_outline = lru_cache(maxsize=256)(_outline)  # the files of a dataset mostly hold the very same pickle


def _old(file: File) -> tuple[Outline, Places]:
    """Five pickles: a magic number, a version, facts of the machine, the content and the order of its storages."""
    data = file.read(0, min(file.size, 1 << 14))
    if not _OLD_START.match(data):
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
            data = file.read(0, min(file.size, 16 * len(data)))  # nothing says how long they are
            continue
        pickles.append(data[offset:end])
        offset = end
        if len(pickles) == 1 and (end > 32 or read_outline(pickles[0]).content != _OLD_MAGIC):
            raise file.bad("this is a plain pickle, not a file of torch.save. Write it with torch.save.")
    outline = read_outline(pickles[3])
    keys = read_outline(pickles[4]).content
    if sorted(keys) != sorted(outline.storages):
        raise ValueError("its storages are not those of its tensors")
    places: Places = {}
    for key, dtype, size in map(outline.storages.__getitem__, keys):
        if int.from_bytes(file.read(offset, 8), "little") * dtype.itemsize != size:
            raise ValueError(f"a storage does not have the {size:,} bytes of its tensor")
        file.check_range(offset + 8, size)
        places[key] = file, offset + 8
        offset += 8 + size
    _check_last(file, offset)
    return outline, places


def _check_last(file: File, end: int) -> None:
    if any(file.read(end, min(file.size - end, 8))):
        raise Joined


def _with_objects(file: File, name: str, allow_pickle: bool) -> Any:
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
        _check_last(file, stream.tell())
    return map_tensors(_plain, loaded)


def _is_declared_safe(name: str) -> bool:
    """By `torch.serialization.add_safe_globals`. Before torch 2.6, a file can run code despite `weights_only`."""
    return torch.__version__ >= "2.6" and any(
        name == (item[1] if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}")
        for item in torch.serialization.get_safe_globals()
    )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a tensor that can be copied into a batch."""
    if tensor.is_meta or tensor.is_nested:
        raise SampleError(NO_VALUES if tensor.is_meta else NO_SHAPE)
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return tensor.resolve_conj().resolve_neg()


def _explain(file: File, error: Exception) -> Exception:
    if isinstance(error, Joined):
        return file.bad(
            "it holds several torch.saves end to end, or other data beside one, and only one would be read. "
            "Give each its own file, or put them in a tar and use `tar_rows`."
        )
    text = str(error)
    asked = re.search(r"tried to allocate (\d+) bytes", text)
    if asked and int(asked[1]) <= file.size * _MAX_DEFLATE:  # more cannot be in the file
        return MemoryError(f"{file.path}: {text}")
    if "weights_only" in text.lower():
        return file.bad("torch does not load its objects safely. If you trust the file, pass allow_pickle=True.")
    if isinstance(error, AttributeError) and "get attribute" in text:
        return file.bad(f"it holds an object of a class that is not defined here ({text}). Import that class.")
    detail = text.strip().partition("\n")[0][:160] or type(error).__name__
    return file.bad(f"the file is cut off or damaged ({detail}). Copy or write it again.")
