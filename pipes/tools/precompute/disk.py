"""Estimates the size of a run's results from the first ones, and stops if a local disk cannot hold them."""

import math
import shutil
from collections.abc import Sequence

import numpy as np

from ...errors import StorageError
from ...storage import paths
from ...stored.precomputed import PrecomputedFolder
from ...stored.shard_writer import ResultGroup

_ENOUGH = 8  # the results of a bucket from which their spread is known, if their sizes may differ


class SizeEstimate:
    """`counts` has this rank's results in each bucket, and all ranks together write `scale` times as much."""

    def __init__(self, folder: PrecomputedFolder, counts: Sequence[int], scale: float) -> None:
        self._folder, self._counts = folder, np.array(counts) * scale
        self._sums = np.zeros((3, len(counts)))  # for each bucket: its results so far, their bytes, and the squares
        self._needed = 1  # results of a bucket before they count
        usage = None if paths.is_url(folder.root) else shutil.disk_usage(folder.root)
        self._free = usage.free if usage and usage.total else math.inf  # some mounts report no size

    def add(self, bucket: int, groups: Sequence[ResultGroup]) -> None:
        for group in groups:
            self._sums[:, bucket] += len(group.entries), group.nbytes, group.nbytes**2 / len(group.entries)
            self._needed = _ENOUGH if "list" in group.forms.values() else self._needed

    def require_room(self) -> None:
        """Raise once it is all but certain that the results do not fit."""
        seen = np.maximum(self._sums[0], 1)
        means, squares = self._sums[1:] / seen
        lowest = (means - 3 * np.sqrt((squares - means**2).clip(0) / seen)).clip(0)
        if lowest * (self._sums[0] >= self._needed) @ self._counts > self._free:
            raise StorageError(
                f"{self._folder}: the results need about {_size(self._expected())}, and its disk has "
                f"{_size(self._free)} free. Make room, as prune='only' may, give another output, or return a smaller "
                "dtype. What was encoded is kept."
            )

    def note(self) -> str:
        return f", about {_size(self._expected())} on disk in all"

    def _expected(self) -> float:
        """Return the bytes of all results. A bucket that has none yet is taken to be like the others."""
        seen, sizes, _ = self._sums
        means = np.where(seen > 0, sizes / np.maximum(seen, 1), sizes.sum() / max(seen.sum(), 1))
        return float(means @ self._counts)


def _size(count: float) -> str:
    power = min(int(math.log10(max(count, 1)) // 3), 5)
    return f"{count / 1000**power:.{1 if power else 0}f} {('bytes', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
