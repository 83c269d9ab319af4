"""Reusable working memory. A new tensor costs a page fault every 4 KiB, which is most of a read's time."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray


def _block_size() -> int:
    """Return the number of float32 values that fit the L2 cache, but enough to keep Python's overhead small."""
    with suppress(OSError, ValueError):
        size = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) << 10
        return 1 << min(max((size // 4).bit_length() - 1, 17), 19)
    return 1 << 19


BLOCK = _block_size()  # the number of elements that are processed at once. No result depends on it.


class _BufferPool(threading.local):
    def __init__(self) -> None:
        self.buffers: list[NDArray[np.uint8]] = []


_pool = _BufferPool()


@contextmanager
def scratch(shape: Sequence[int], dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Yield an uninitialised contiguous tensor with at least one element, which is valid only inside the block."""
    count = math.prod(shape)
    needed = count * dtype.itemsize + 64
    buffer = _pool.buffers.pop() if _pool.buffers else None
    if buffer is None or len(buffer) < needed:
        buffer = np.empty(needed, np.uint8)
    try:
        aligned = -buffer.__array_interface__["data"][0] % 64
        yield torch.frombuffer(buffer, dtype=dtype, count=count, offset=aligned).view(shape)
    finally:
        _pool.buffers.append(buffer)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor as bytes."""
    return tensor.view(-1).view(torch.uint8).numpy().data
