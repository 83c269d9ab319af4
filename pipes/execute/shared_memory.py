"""Recycles the memory of batches.

All workers share one sparse `memfd` that the trainer creates. The size of /dev/shm does not limit it, and it is freed
when the last process exits. It starts with a busy flag for each slot. After that, each worker has a region, mapped in
segments that double in size, so that few descriptors are needed however many batches are kept. A worker sets a
slot's flag, and the trainer clears it once the last view of the slot's tensor has been freed.
"""

import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np
import torch

from ..order.hashing import Ints
from ..tensors.lazy import Shape

SMALL = 1 << 15  # tensors with fewer bytes get no slot
_SLOTS = 1 << 20  # per worker; further tensors are allocated normally
_REGION = 1 << 40
_SEGMENT = 1 << 28  # the size of the first segment
_IDLE = 256  # allocations after which an unused slot's pages go back to the system


Allocate = Callable[[Shape, torch.dtype], torch.Tensor]


def allocate_unshared(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class Slot(NamedTuple):
    flag: int
    offset: int


class BatchMemory:
    """This memory is shared between the trainer and `workers` processes, or private to this process if that is 0."""

    def __init__(self, workers: int, descriptor: Any = None) -> None:
        self.workers = workers
        self._segments: dict[int, mmap.mmap] = {}
        self._descriptor = -1
        self._leased: dict[int, int] = {}  # the size of each live tensor of this process, by offset
        self._retired = False
        self._pid = os.getpid()
        if workers:
            self._descriptor = os.memfd_create("latentpipes") if descriptor is None else descriptor.detach()
            self._close = weakref.finalize(self, os.close, self._descriptor)
            self._close.atexit = False
            os.ftruncate(self._descriptor, (workers + 1) * _REGION)
        self.flags = self._map(0, max(workers, 1) * _SLOTS)

    @classmethod
    def if_possible(cls, workers: int) -> "BatchMemory | None":
        try:
            return cls(workers) if sys.platform == "linux" else None
        except (OSError, AttributeError):  # no memfd, or a limit on file sizes
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchMemory, (self.workers, DupFd(self._descriptor))

    def adopted(self) -> "BatchMemory":
        """Make this process the owner, and forget the leases that a fork copied from its parent."""
        self._pid, self._leased = os.getpid(), {}
        return self

    def _map(self, offset: int, size: int) -> mmap.mmap:
        if self.workers:
            return mmap.mmap(self._descriptor, size, offset=offset)
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def _locate(self, offset: int) -> tuple[mmap.mmap, int]:
        """Return the segment of `offset`, and the offset in it. Within a region, a segment of size n starts at n."""
        size = 1 << (offset % _REGION).bit_length() - 1
        start = offset - offset % size
        if start not in self._segments:
            self._segments[start] = self._map(start, size)
        return self._segments[start], offset - start

    def lease(self, slot: Slot, shape: Shape, dtype: torch.dtype) -> tuple[torch.Tensor, Any]:
        """Return a tensor in the slot, and the finalizer that frees the slot along with the tensor's storage."""
        (segment, start), size = self._locate(slot.offset), math.prod(shape) * dtype.itemsize
        view = memoryview(segment)[start : start + size]
        self._leased[slot.offset] = size
        finalizer = weakref.finalize(view, self._free, slot)
        finalizer.atexit = False
        return tensor_over(view, shape, dtype), finalizer

    def _free(self, slot: Slot) -> None:
        if os.getpid() == self._pid:  # the trainer may still hold a batch that a forked child has dropped
            size = self._leased.pop(slot.offset)
            self.flags[slot.flag] = 0
            if self._retired:
                self.discard(slot.offset, size)

    def hand_over(self, slot: Slot) -> None:
        """The slot stays busy until the trainer, which leases it next, is done with it."""
        del self._leased[slot.offset]

    def discard(self, offset: int, size: int) -> None:
        segment, start = self._locate(offset)
        segment.madvise(mmap.MADV_REMOVE if self.workers else mmap.MADV_DONTNEED, start, size)

    def retire(self) -> None:
        """Release all pages except those of live tensors. Call this once nothing is written any more."""
        if os.getpid() != self._pid:
            return
        self._retired, offset = True, _REGION
        with suppress(OSError):  # after the last page in use, or if this is private memory
            while offset := os.lseek(self._descriptor, offset, os.SEEK_DATA):
                segment, start = self._locate(offset)
                offset += len(segment) - start
        held = sorted(self._leased.copy().items())
        for offset, segment in list(self._segments.items()):
            end, free = offset + len(segment), offset
            inside = [lease for lease in held if offset <= lease[0] < end]
            for start, size in [*inside, (end, 0)]:
                if free < start:
                    self.discard(free, start - free)
                free = start + size + -size % mmap.PAGESIZE
            if not inside:
                del self._segments[offset]  # this closes a descriptor
        if self.workers:
            self._close()


def tensor_over(buffer: Any, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor that views `buffer`, and keep `buffer` alive as long as the tensor's storage.

    torch would release it when `share_memory_` moves the storage, although NumPy views still point into it.
    """
    tensor = torch.frombuffer(buffer, dtype=dtype).view(shape)
    weakref.finalize(tensor.untyped_storage(), id, buffer).atexit = False  # a finalizer holds its arguments
    return tensor


class SlotPool:
    """Allocates the slots of one process. Their sizes are powers of two; only the pages in use cost memory."""

    def __init__(self, memory: BatchMemory, worker: int) -> None:
        self.memory = memory.adopted()
        self._first_flag = worker * _SLOTS
        self._region = (worker + 1) * _REGION
        self._end = _SEGMENT  # where the slots end, within the region
        self._busy = np.frombuffer(memory.flags, np.uint8, _SLOTS, self._first_flag)
        self._offsets: list[int] = []
        self._by_size: dict[int, Ints] = {}
        self._used: dict[int, tuple[int, int]] = {}  # slots that hold pages: when last taken, and their size
        self._clock = 0
        self.leases: dict[int, tuple[torch.Tensor, Slot, Any]] = {}  # the current batch's tensors, by id

    def allocate(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        needed = math.prod(shape) * dtype.itemsize
        if needed < SMALL or (index := self._take(max(1 << (needed - 1).bit_length(), mmap.PAGESIZE))) is None:
            return allocate_unshared(shape, dtype)
        slot = Slot(self._first_flag + index, self._offsets[index])
        tensor, finalizer = self.memory.lease(slot, shape, dtype)
        self.leases[id(tensor)] = tensor, slot, finalizer
        return tensor

    def end_batch(self) -> None:
        """Forget which tensors belong to the current batch. Each slot stays busy for as long as its tensor lives."""
        self.leases.clear()

    def _take(self, size: int) -> int | None:
        slots = self._by_size.get(size, np.empty(0, np.int64))
        if len(free := slots[self._busy[slots] == 0]):
            index = int(free[0])
        else:
            start = self._end
            while start + size > (limit := 1 << start.bit_length()):
                start = limit
            if len(self._offsets) == _SLOTS or start + size > _REGION:
                return None
            index, self._end = len(self._offsets), start + size
            self._offsets.append(self._region + start)
            self._by_size[size] = np.append(slots, index)
        self._busy[index] = 1
        self._clock += 1
        self._used[index] = self._clock, size
        if self._clock % _IDLE == 0:
            self._trim()
        return index

    def _trim(self) -> None:
        for index, (when, size) in list(self._used.items()):
            if self._clock - when >= _IDLE and not self._busy[index]:
                self.memory.discard(self._offsets[index], size)
                del self._used[index]
