"""Groups weighted rows into strata of one weight and class. An epoch draws a fixed count from each stratum."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ..core.table import CLASS, WEIGHT, Table
from ..errors import RecipeError
from ..order.hashing import Ints

MAX_STRATA = 50_000


@dataclass(frozen=True)
class Strata:
    codes: Ints  # each row's stratum, from 1 up
    weights: dict[int, Fraction]  # how often an epoch draws a row of each
    total: int  # the samples of one pass

    def split(self, rows: Ints | None) -> Iterator[tuple[int, Ints]]:
        """Yield each stratum among `rows` that has a positive weight, with its rows."""
        rows = np.arange(len(self.codes)) if rows is None else rows
        rows = rows[np.argsort(self.codes[rows], kind="stable")]
        for members in np.split(rows, np.flatnonzero(np.diff(self.codes[rows])) + 1):
            if self.weights[stratum := int(self.codes[members[0]])]:
                yield stratum, members


def strata_of(table: Table) -> Strata | None:
    given = table.data.column_names
    if not len(table) or not {WEIGHT, CLASS} & set(given):
        return None
    plain = np.zeros(len(table), np.int32), ["1"]
    (weights, texts), (classes, _) = (table.codes(name) if name in given else plain for name in (WEIGHT, CLASS))
    pairs, codes, sizes = np.unique(classes.astype(np.int64) << 32 | weights, return_inverse=True, return_counts=True)
    if len(pairs) > MAX_STRATA:
        raise RecipeError(
            f"the samples of {table.origin_name()} have {len(pairs):,} different weights and classes, and "
            f"the limit is {MAX_STRATA:,}. Round them with derive."
        )
    strata = [(pair >> 32, Fraction(texts[pair & 0xFFFFFFFF])) for pair in pairs.tolist()]
    totals: dict[int, Fraction] = defaultdict(Fraction)
    for (name, weight), size in zip(strata, sizes.tolist(), strict=True):
        totals[name] += weight * size
    total = sum(totals.values())
    each = Fraction(total, sum(map(bool, totals.values())) or 1)
    balanced = {code: weight and weight * each / totals[name] for code, (name, weight) in enumerate(strata, 1)}
    return Strata(codes + 1, balanced, int(total))
