"""Chooses which frames of a clip to read."""

from collections.abc import Callable, Sequence

import numpy as np

from ...errors import SampleError

FrameSelector = Callable[[int], Sequence[int]]  # from the number of frames to the indices to read

METHODS = {
    "uniform": "uniform",
    "uniform_sequential": "uniform",
    "uniform-sequential": "uniform",
    "sequential": "uniform",
    "random": "random",
    "stride": "stride",
    "clip": "clip",
}


def frame_indices(method: str, n: int, count: int, integers: Callable[[int], int]) -> list[int]:
    """Return the sorted indices of `count` of `n` frames. `integers(k)` draws from [0, k)."""
    match METHODS[method]:
        case "uniform":
            # Use floats, as training scripts do. Exact arithmetic sometimes lands one frame later.
            return [int(position) for position in np.linspace(0, n - 1, count)]
        case "stride":
            return [min(i * max(n // count, 1), n - 1) for i in range(count)]
        case "clip":
            return run_of_frames(n, count, 1, integers)
    # A short clip gives every frame equally often, and only the remainder is drawn.
    rounds, rest = divmod(count, n)
    chosen: set[int] = set()
    for top in range(n - rest, n):  # Floyd's sampling: one draw per frame, every subset equally likely
        drawn = int(integers(top + 1))
        chosen.add(top if drawn in chosen else drawn)
    return sorted([*chosen, *(list(range(n)) * rounds if rounds else ())])


def run_of_frames(n: int, count: int, stride: int, integers: Callable[[int], int] | None) -> list[int]:
    """Return `count` indices `stride` apart, from 0 or a random start. A short clip repeats its last chosen frame."""
    num_starts = n - (count - 1) * stride
    start = int(integers(num_starts)) if integers and num_starts > 1 else 0
    return [start + min(i, (n - 1) // stride) * stride for i in range(count)]


def selected_indices(pick: FrameSelector, n: int) -> list[int]:
    """Return the indices that `pick` selects from `n` frames, checked and made non-negative."""
    indices = [int(index) for index in pick(n)]
    for index in indices:
        if not -n <= index < n:
            raise SampleError(
                f"frame {index} is asked for, and there are {n}. Ask for others, or leave the clip out.",
                kind="index",
            )
    return [index % n for index in indices]
