"""Reused working memory. A fresh tensor costs a page fault every 4 KiB, which is most of a read's time."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray


def _block() -> int:
    """As many float32 values as fit the second-level cache, but enough to keep Python's share small."""
    with suppress(OSError, ValueError):
        size = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) << 10
        return 1 << min(max((size // 4).bit_length() - 1, 17), 19)
    return 1 << 19


BLOCK = _block()  # elements worked on at once. No result depends on it.


class _Spare(threading.local):
    def __init__(self) -> None:
        self.buffers: list[NDArray[np.uint8]] = []


_spare = _Spare()


@contextmanager
def scratch(shape: Sequence[int], dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """An uninitialised contiguous tensor with at least one element, valid inside the block."""
    count = math.prod(shape)
    needed = count * dtype.itemsize + 64
    buffer = _spare.buffers.pop() if _spare.buffers else None
    if buffer is None or len(buffer) < needed:
        buffer = np.empty(needed, np.uint8)
    try:
        aligned = -buffer.__array_interface__["data"][0] % 64
        yield torch.frombuffer(buffer, dtype=dtype, count=count, offset=aligned).view(shape)
    finally:
        _spare.buffers.append(buffer)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data
