"""Lists what each number of the rules of order changed. A resumed run keeps the rules that it began with."""

from collections.abc import Sequence

from ..core.table import ITEM, RECORD, Table
from ..order.order import Bucket, Order

RULES = 3  # for new runs

# The first rules that have each behaviour. docs/stored.md describes them.
FAIR_SHUFFLES = 2
CAPPED_MIXES = 2
APART_BUCKETS = 2
LEDGERS = 2
RECORD_KEYS = 3
FIXED_VALIDATION = 3
AUTOMATIC_PER_RANK = 3
ACCUMULATION = 3
CARRIED_LAGS = 3
PORTABLE_NOISE = 3
FRESH_CYCLES = 3


def order_under(rules: int, buckets: Sequence[Bucket], seed: int, shuffle: bool, window: int | None) -> Order:
    return Order(buckets, seed, shuffle, window, is_fair=rules >= FAIR_SHUFFLES)


def has_record_keys(table: Table) -> bool:
    """Return whether release 0.2 had other keys for these samples. It could not make those of `explode`."""
    return table.has(RECORD) and not table.has(ITEM)


def table_under(rules: int, table: Table) -> Table:
    """Return `table` with the keys that it had under `rules`."""
    return table.without(RECORD) if rules < RECORD_KEYS and has_record_keys(table) else table


def give_same_batches(rules: int, other: int, tables: Sequence[Table]) -> bool:
    """Return whether two rules give the same order and keys for `tables`, provided that the fixed epoch is equal."""
    return rules == other or ({rules, other} == {2, 3} and not any(map(has_record_keys, tables)))
