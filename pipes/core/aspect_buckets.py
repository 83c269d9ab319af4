"""Lists the sizes of aspect-ratio buckets."""

from ..errors import RecipeError


def aspect_buckets(
    resolution: int, step: int = 64, *, min_side: int | None = None, max_side: int | None = None, sparse: bool = False
) -> list[tuple[int, int]]:
    """Return the (height, width) of buckets with at most `resolution` squared pixels, as kohya's sd-scripts make them.

        pipe.probe("path", size=lp.aspect_buckets(1024)).batch(by="shape")

    Args:
        step: all sides are multiples of it
        min_side, max_side: the limits of a side; by default half and twice the resolution, which allows 4:1
        sparse: of the sizes that share a short side, keep only the longest and the square. Fewer buckets fill sooner.
    """
    low = -(-resolution // 2) if min_side is None else min_side
    high = 2 * resolution if max_side is None else max_side
    square = resolution // step * step if step > 0 else 0
    if not (square > 0 and 0 < low <= resolution <= high):
        raise RecipeError(
            f"aspect_buckets: step ({step}) and min_side ({low}) must be from 1 to the resolution, {resolution}, and "
            f"max_side ({high}) no less than it."
        )
    sides = [side for side in range(step, high + 1, step) if side >= low]
    pairs = [(side, min(resolution**2 // side, high) // step * step) for side in sides]
    wide = sorted((min(pair), max(pair)) for pair in pairs if min(pair) >= low)
    wide = list(dict(wide).items()) if sparse else wide
    return sorted({(square, square), *wide, *((width, height) for height, width in wide)})
