"""Collects an encoder's results and writes them as shards, on a background thread."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import pyarrow as pa
import safetensors.torch
import torch

from ..core.table import TEXT
from ..errors import RecipeError
from ..output import write_atomically
from ..tensors.dtypes import name_of
from . import precomputed as layout
from .precomputed import PrecomputedFolder
from .result_fields import Forms, encode_forms, merged_forms

WRITE_SIZE = 8 << 20  # bytes per write, because an upload copies them
_ROW_BYTES = 1024  # the approximate memory of one result's Python objects, however small its tensors are


class ResultGroup(NamedTuple):
    """A group holds results that have the same shape and dtype in each field."""

    entries: Sequence[Mapping[str, str | None]]  # for the index: each one's key, fingerprint, values and files
    tensors: Mapping[str, torch.Tensor]  # [len(entries), ...], contiguous, on the CPU; a field that is None is absent
    forms: Forms

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class ShardWriter:
    """Holds one shard that is filling, and one that is being written. Leaving its block commits both."""

    def __init__(self, folder: PrecomputedFolder, size: int, seconds: float = float("inf")) -> None:
        self._folder, self._size, self._seconds = folder, size, seconds
        self._parts: list[ResultGroup] = []
        self._bytes, self._opened_at = 0, 0.0
        self._thread = ThreadPoolExecutor(1, "latentpipes-write")
        self._writing: Future[None] | None = None
        self.committed = 0  # the number of results written

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._close_shard()
            self._wait()

    def add(self, part: ResultGroup) -> None:
        for tensor in part.tensors.values():
            _dtype_code(tensor.dtype)  # raises now for a dtype that cannot be stored
        if not self._parts:
            self._bytes, self._opened_at = 0, time.monotonic()
        self._parts.append(part)
        self._bytes += max(part.nbytes, _ROW_BYTES * len(part.entries))
        if self._bytes >= self._size:
            self._close_shard()

    def poll(self) -> None:
        """Raise the error of a failed write, and close the shard if it is old enough."""
        if self._writing is not None and self._writing.done():
            self._wait()  # so that a full disk wastes no more work
        if time.monotonic() - self._opened_at >= self._seconds:
            self._close_shard()

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _close_shard(self) -> None:
        if self._parts:
            self._wait()
            self._writing, self._parts = self._thread.submit(self._write, self._parts), []

    def _write(self, parts: Sequence[ResultGroup]) -> None:
        """Write the tensors and then the index, which commits the shard."""
        by_shape: dict[object, list[ResultGroup]] = {}
        for part in parts:
            kind = sorted((name, tensor.shape[1:], tensor.dtype) for name, tensor in part.tensors.items())
            by_shape.setdefault(tuple(kind), []).append(part)
        groups, folder = list(by_shape.values()), self._folder
        path = folder.path(layout.SHARDS, f"{time.time_ns():020}-{os.urandom(6).hex()}")
        write_atomically(folder.storage, f"{path}.safetensors", _safetensors(groups))
        index, forms = _index(groups), merged_forms(part.forms for part in parts)
        write_atomically(folder.storage, f"{path}.parquet", [layout.as_parquet(index, encode_forms(forms))])
        self.committed += len(index)


def _index(groups: Sequence[Sequence[ResultGroup]]) -> pa.Table:
    counts = [sum(len(part.entries) for part in group) for group in groups]
    entries = [entry for group in groups for part in group for entry in part.entries]
    numbers = pa.array([number for number, count in enumerate(counts) for _ in range(count)], pa.int32())
    names = dict.fromkeys(name for entry in entries for name, text in entry.items() if text is not None)
    columns = {
        **{name: pa.array([entry.get(name) for entry in entries], TEXT) for name in names},
        layout.GROUP: numbers,
        layout.ROW: pa.array([row for count in counts for row in range(count)], pa.int32()),
    }
    firsts = [group[0].tensors for group in groups]
    for name in dict.fromkeys(name for tensors in firsts for name in tensors):
        shapes = [list(tensors[name].shape[1:]) if name in tensors else None for tensors in firsts]
        columns[name + layout.SHAPE] = pa.array(shapes, pa.list_(pa.int64())).take(numbers)
    return pa.table(columns)


def _safetensors(groups: Sequence[Sequence[ResultGroup]]) -> Iterator[bytes | memoryview]:
    """Yield a safetensors file in chunks. The library's writer would copy the whole shard, and hold the GIL."""
    pieces = {
        layout.tensor_name(number, name): [part.tensors[name] for part in group]
        for number, group in enumerate(groups)
        for name in group[0].tensors
    }
    header: dict[str, Any] = {}
    end = 0
    for name, tensors in sorted(pieces.items(), key=lambda item: -item[1][0].itemsize):  # this keeps them aligned
        start, end = end, end + sum(tensor.nbytes for tensor in tensors)
        shape = [sum(map(len, tensors)), *tensors[0].shape[1:]]
        header[name] = {"dtype": _dtype_code(tensors[0].dtype), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for tensor in (tensor for name in header for tensor in pieces[name] if tensor.numel()):
        data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
        yield from (data[start : start + WRITE_SIZE] for start in range(0, len(data), WRITE_SIZE))


@cache
def _dtype_code(dtype: torch.dtype) -> str:
    try:
        sample = safetensors.torch.save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    except Exception:
        raise RecipeError(f"safetensors cannot hold {name_of(dtype)}. Make the encoder return another dtype.") from None
    return str(json.loads(sample[8 : -dtype.itemsize])["x"]["dtype"])
