"""Integrates the weights of a scheduled mix, which gives each source its quota and its curve."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from .curve import ONE, Curve

_POINTS = 32  # at which the weights are evaluated in each phase


def integrate(
    schedule: Mapping[float, Sequence[float]], costs: Sequence[float], phases: int
) -> tuple[Curve, list[int]]:
    """Return the curve of `schedule`, and each source's fraction of the epoch's samples in units of 1 / `ONE`.

    The weights are shares of the total cost, and a source's samples have a mean cost of one of `costs`. The floats here
    meet only in single operations and running sums, whose results are the same on every machine.
    """
    rows = [np.array(weights, np.float64) / costs for weights in schedule.values()]
    knots = zip([0, *(round(key * ONE) for key in schedule), ONE], [rows[0], *rows, rows[-1]], strict=True)
    times, areas = [0], [np.zeros(len(costs))]
    for (start, first), (end, last) in pairwise(knots):
        # The error of a phase grows with its length times the change within it, hence the root.
        count = 1 if (first == last).all() else math.ceil(phases * math.sqrt((end - start) / ONE))
        for phase in range(count):
            if (time := start + (end - start) * (phase + 1) // count) > times[-1]:
                along = (phase + (np.arange(_POINTS)[:, None] + 0.5) / _POINTS) / count
                weights = first * (1 - along) + last * along  # [points, sources]
                shares = weights / weights.cumsum(axis=1)[:, -1:]
                areas.append(areas[-1] + shares.cumsum(axis=0)[-1] / _POINTS * (time - times[-1]))
                times.append(time)
    given = [(area / area[-1] * ONE).astype(np.int64).tolist() if area[-1] else times for area in np.array(areas).T]
    return Curve(times, given), [math.ceil(area) for area in areas[-1]]
