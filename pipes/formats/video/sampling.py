"""Which frames of a clip to take."""

from collections.abc import Callable, Sequence

import numpy as np

from ...errors import RecipeError, SampleError
from ...messages import suggest

Pick = Callable[[int], Sequence[int]]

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
    """`count` of `n` frames, in rising order. `integers(k)` draws from [0, k)."""
    if method not in METHODS:
        raise RecipeError(f"{method!r} is not a way to sample frames. {suggest(method, METHODS)}")
    if count < 1:
        raise RecipeError(f"the number of frames to take must be at least 1, not {count}.")
    if n < 1:
        raise SampleError("the clip has no frames. Encode it again, or leave the sample out.")
    match METHODS[method]:
        case "uniform":
            # In floats, as training scripts do it: exact arithmetic now and then lands one frame later.
            return [int(position) for position in np.linspace(0, n - 1, count)]
        case "stride":
            return [min(i * max(n // count, 1), n - 1) for i in range(count)]
        case "clip":
            return run_of_frames(n, count, 1, integers)
    # A short clip gives every frame equally often, and only the remainder is drawn.
    rounds, rest = divmod(count, n)
    chosen: set[int] = set()
    for top in range(n - rest, n):  # Floyd's sampling: one draw a frame, every subset equally likely
        drawn = int(integers(top + 1))
        chosen.add(top if drawn in chosen else drawn)
    return sorted([*chosen, *(list(range(n)) * rounds if rounds else ())])


def run_of_frames(n: int, count: int, stride: int, integers: Callable[[int], int] | None) -> list[int]:
    """`count` of `n` frames, `stride` apart, from the first or from a drawn start. A short clip repeats the last."""
    room = n - (count - 1) * stride
    start = int(integers(room)) if integers and room > 1 else 0
    return [start + min(i, (n - 1) // stride) * stride for i in range(count)]


def picked(pick: Pick, n: int) -> list[int]:
    """What `pick` wants of `n` frames, checked, and counted from the start."""
    indices = [int(index) for index in pick(n)]
    if not indices:
        raise RecipeError("no frames are asked for. Give at least one index.")
    for index in indices:
        if not -n <= index < n:
            raise SampleError(
                f"frame {index} is asked for, and there are {n}. Ask for others, or leave the clip out.",
                kind="index",
            )
    return [index % n for index in indices]
