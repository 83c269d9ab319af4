"""Divides a total into whole numbers with given proportions."""

from collections.abc import Sequence
from fractions import Fraction


def apportion(total: int, weights: Sequence[float | Fraction]) -> list[int]:
    """Return counts that add up to `total`, by the largest remainder method.

    Where `total` allows it, every positive weight gets at least 1, because its samples would otherwise never be seen.
    """
    exact = [Fraction(str(weight)) for weight in weights]  # 0.1 means a tenth, not the float nearest to it
    whole = sum(exact)
    if not whole:
        return [0] * len(exact)
    shares = [total * weight / whole for weight in exact]
    counts = [int(share) for share in shares]
    for index in sorted(range(len(counts)), key=lambda i: counts[i] - shares[i])[: total - sum(counts)]:
        counts[index] += 1
    for index, weight in enumerate(exact):
        if weight and not counts[index] and max(counts) > 1:
            counts[counts.index(max(counts))] -= 1
            counts[index] = 1
    return counts
