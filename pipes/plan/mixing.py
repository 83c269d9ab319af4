"""Works out how many samples an epoch draws from each source of a mix, and when."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..core.stage import Combiner
from ..errors import RecipeError
from ..formats.manifest.numbers import numerals
from ..order.curve import ONE, Curve
from ..order.integral import integrate
from ..order.quotas import apportion
from .chain import Chain
from .strata import Strata
from .tables import BuiltTable

# A ramp over the whole epoch has this many phases. Each phase is packed on its own, so packs get fewer.
_PHASES, _PACK_PHASES = 200, 20

Budget = tuple[int, ...] | None


@dataclass(frozen=True)
class SourceShare:
    """What an epoch draws from one source."""

    built: BuiltTable
    strata: Strata | None
    quota: int
    budget: Budget = None  # the path of the mix whose sample count it shares, or None if its weight counts passes
    curve: Curve | None = None  # of this source alone, if its rate changes over the epoch


def shares_of(
    chain: Chain, tables: Sequence[BuiltTable], strata: Sequence[Strata | None], capped: bool
) -> list[SourceShare]:
    """Return the share of each source. Unless `capped`, `take` does not shorten the epoch of a mix."""
    passes = (
        SourceShare(built, x, x.total if x else len(built.table)) for built, x in zip(tables, strata, strict=True)
    )
    return _shares(chain, (), passes, capped, _PACK_PHASES if chain.order.packing else _PHASES)


def curve_of(shares: Sequence[SourceShare]) -> Curve | None:
    """Return the curve of all sources together, or None if no mix is scheduled."""
    times = sorted({time for share in shares if share.curve for time in share.curve.times})
    if not times:
        return None
    return Curve(times, [[share.curve.at(0, time) for time in times] if share.curve else times for share in shares])


def weights_text(chain: Chain) -> str:
    """Return the arguments of the chain's mixes as text. Snapshots hold its digest, so an unset `unit` is left out."""
    arguments = repr(chain.source).replace(", unit=None", "")
    return f"{arguments}{[weights_text(inner) for inner in chain.inner]}" if chain.inner else ""


def _shares(
    chain: Chain, path: tuple[int, ...], passes: Iterator[SourceShare], capped: bool, phases: int
) -> list[SourceShare]:
    mix = chain.source
    if not isinstance(mix, Combiner):
        return [next(passes)]
    inner = [_shares(source, (*path, number), passes, capped, phases) for number, source in enumerate(chain.inner)]
    sizes = [sum(share.quota for share in shares) for shares in inner]
    totals, curves = _divide(mix, inner, sizes, phases)
    caps = [most for stage in chain.table if capped and (most := stage.declare().at_most) is not None]
    is_cut = min(caps, default=math.inf) < sum(totals)
    if is_cut:  # `take` may have left a source without samples
        totals = apportion(min(caps), [total * bool(size) for total, size in zip(totals, sizes, strict=True)])
    found = []
    for number, (total, curve, shares) in enumerate(zip(totals, curves, inner, strict=True)):
        counts = [share.quota for share in shares]
        if total and not sum(counts):
            raise RecipeError(f"source {number} of the mix has a weight but no samples. Set its weight to 0.")
        if not is_cut and mix.wants(number) and total < sum(map(bool, counts)):
            raise RecipeError(
                f"{'part of ' * bool(total)}source {number} of the mix would never be seen: an epoch draws "
                f"{total} samples from it. Raise its weight or epoch_size, or set its weight to 0."
            )
        kind = "share" if is_cut else mix.weight_kind(number)
        for share, quota in zip(shares, apportion(total, counts), strict=True):
            budget = {"share": path, "count": (*path, number), "passes": share.budget}[kind]
            found.append(replace(share, quota=quota, budget=budget, curve=curve or share.curve))
    return found


def _divide(
    mix: Combiner, inner: Sequence[Sequence[SourceShare]], sizes: Sequence[int], phases: int
) -> tuple[list[int], Sequence[Curve | None]]:
    """Return the samples that `mix` draws from each of its sources, and the curve of each."""
    totals, schedule = mix.quotas(sizes), mix.schedule()
    if len(schedule) < 2 and mix.unit is None:
        return totals, [None] * len(inner)
    mix.require(
        not any(share.curve for shares in inner for share in shares),
        "a mix with a schedule or a unit cannot contain a mix with a schedule. List all the sources in one mix",
    )
    costs = [
        _mean_unit(mix.unit, shares) if mix.unit is not None and size and mix.wants(number) else 1.0
        for number, (shares, size) in enumerate(zip(inner, sizes, strict=True))
    ]
    curve, weights = integrate(schedule, costs, phases)
    totals = apportion(sum(totals), [Fraction(weight, ONE) for weight in weights])
    return totals, [Curve(curve.times, [given]) if len(schedule) > 1 else None for given in curve.given]


def _mean_unit(unit: str, shares: Sequence[SourceShare]) -> float:
    """Return the mean of the column `unit` over the samples that an epoch draws from `shares`."""
    totals = []
    for share in (share for share in shares if share.quota):
        values = _unit_values(unit, share.built)
        if share.strata is None:
            mean = float(values.cumsum()[-1]) / len(values)  # unlike `sum`, this adds in the same order on every CPU
        else:
            sums, sizes = np.bincount(share.strata.codes, values), np.bincount(share.strata.codes)
            weights = {code: float(weight) for code, weight in share.strata.weights.items()}
            drawn = math.fsum(weight * sizes[code] for code, weight in weights.items())
            mean = math.fsum(weight * sums[code] for code, weight in weights.items()) / drawn
        totals.append(mean * share.quota)
    return math.fsum(totals) / sum(share.quota for share in shares)


def _unit_values(unit: str, built: BuiltTable) -> NDArray[np.float64]:
    table, where = built.table, f"mix: unit={unit!r}"
    if not table.has(unit):
        raise RecipeError(
            f"{where} must be a column of every source, and {table.origin_name()} has only "
            f"{', '.join(table.names) or 'keys'}. Add it with derive or probe."
        )
    column = table.column(unit)
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):  # as in a CSV file
        column = numerals(table, unit, replace(built.context, stage="mix"))[1]
    values: NDArray[np.float64]
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)  # a null becomes NaN
    if len(bad := np.flatnonzero(~(np.isfinite(values) & (values > 0)))):
        raise RecipeError(
            f"{where} must be a number above 0, and is {table.column(unit)[bad[0]].as_py()} for "
            f"{table.key(int(bad[0]))} of {table.origin_name()}. Correct it, or filter such samples out."
        )
    return values
