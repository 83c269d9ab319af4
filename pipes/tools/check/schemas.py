"""Describes the keys, shapes and dtypes that a sample brings to `collate`, and compares them with the majority."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.collation import Collation, Padding
from ...core.rows import ABSENT, Rows
from ...errors import ErrorKind
from ...execute.collator import resize_advice
from ...tensors.dtypes import name_of
from ...tensors.tree import TENSORS, from_numpy, is_structure
from .provenance import Provenance, path_of

_ANY = "none"  # the dtype of None in a list, which matches any other dtype


class FieldSpec(NamedTuple):
    path: str
    dtype: str  # or "number", or "object"
    shape: tuple[int, ...] | None = None
    fixed: tuple[int | None, ...] | None = None  # the shape, with None where it may vary within a batch
    stored: str = ""  # the dtype in the file
    column: str | None = None
    padding: Padding | None = None


class Deviation(NamedTuple):
    kind: ErrorKind
    column: str | None
    text: str


Schema = tuple[FieldSpec, ...]


def schema_of(rows: Rows, collation: Collation, provenance: Provenance) -> Schema:
    return tuple(
        entry
        for name, (value,) in rows.columns.items()
        for entry in _entries(rows, collation, provenance, value, path_of(name), None, rows.columns)
    )


def _entries(
    rows: Rows,
    collation: Collation,
    provenance: Provenance,
    value: Any,
    path: str,
    inherited: str | None,
    siblings: Collection[Any],
) -> Iterator[FieldSpec]:
    """Describe each leaf. As a recursive closure, this would keep the sample alive until a garbage collection."""
    value, mode = from_numpy(value), collation.mode(path, rows.modes, inherited)
    if isinstance(value, TENSORS):
        shape, origin = tuple(value.shape), provenance.of(value)
        own_mask = collation.mask_padding(path, siblings, rows.modes)
        padding = own_mask or (collation.padding(path, rows.modes) if mode == "pad" else None)
        joins = collation.named_mode(path, rows.modes) == "cat"  # a bare "cat" needs equal lengths
        joined_dim = 0 if joins else None
        free = padding.dim % max(len(shape), 1) if padding else joined_dim
        fixed = None if mode == "list" else tuple(None if dim == free else n for dim, n in enumerate(shape))
        yield FieldSpec(path, name_of(value.dtype), shape, fixed, origin.stored, origin.column, padding)
    elif mode != "list" and (isinstance(value, Mapping) or is_structure(value)):
        items = value if isinstance(value, Mapping) else dict(enumerate(value))
        for key, item in items.items():
            yield from _entries(rows, collation, provenance, item, f"{path}.{key}" if path else str(key), mode, items)
    elif value is None and mode == "list":
        yield FieldSpec(path, _ANY)
    elif value is not ABSENT:
        yield FieldSpec(path, "number" if mode != "list" and isinstance(value, int | float) else "object")


class Majority:
    """Finds the schema that most samples of one bucket have. In a tie, the earliest samples win."""

    def __init__(self, groups: Sequence[tuple[int, Schema, int]]) -> None:
        """Each of `groups` is (source, schema, number of samples)."""
        self._total = sum(count for _, _, count in groups)
        self._having: Counter[str] = Counter()
        self._columns: dict[str, str | None] = {}
        self._votes: dict[object, Counter[Any]] = defaultdict(Counter)
        for source, schema, count in groups:
            for entry in schema:
                self._having[entry.path] += count
                self._columns.setdefault(entry.path, entry.column)
                for subject, value in _traits(source, entry).items() if entry.dtype != _ANY else ():
                    self._votes[subject][value] += count

    def deviations(self, source: int, schema: Schema) -> list[Deviation]:
        """Return how `schema` differs from the majority, with at most one entry per kind and file."""
        texts: dict[tuple[ErrorKind, str | None], list[str]] = defaultdict(list)
        fixes = dict(_FIXES)
        usual = {path for path, count in self._having.items() if 2 * count >= self._total}
        for path in sorted(usual - {entry.path for entry in schema}):
            texts["missing_key", self._columns[path]].append(f"it has no {path}, unlike most samples")
        for entry in (entry for entry in schema if entry.dtype != _ANY):
            name = entry.path or "the sample"
            dtype, stored, fixed = (self._votes[subject].most_common(1)[0][0] for subject in _traits(source, entry))
            if entry.path not in usual:
                texts["missing_key", entry.column].append(f"it has {name}, which most samples lack")
                continue
            if entry.dtype != dtype and {entry.dtype, dtype} & {"number", "object"}:
                texts["dtype", entry.column].append(f"{name} is {entry.dtype} data, and {dtype} in most samples")
                continue
            if entry.stored != stored and entry.stored and stored:
                texts["dtype", entry.column].append(f"{name} is stored as {entry.stored}, and mostly as {stored}")
            elif entry.dtype != dtype:
                texts["dtype", entry.column].append(f"{name} is {entry.dtype}, and {dtype} in most samples")
            if entry.fixed != fixed:
                shown = ", ".join("*" if size is None else str(size) for size in fixed or ())
                shape = list(entry.shape or ())
                texts["shape", entry.column].append(f"{name} is {shape}, and [{shown}] in most samples")
                fixes["shape"] = _FIXES["shape"] + resize_advice(shape)
        return [Deviation(kind, column, f"{'; '.join(x)}. {fixes[kind]}") for (kind, column), x in texts.items()]


_FIXES = {
    "missing_key": "Write it again, or leave it out.",
    "dtype": "Write it again, or leave it out.",
    "shape": "Leave it out, group equal shapes with batch(by=...), or pad it with collate.",
}


def _traits(source: int, entry: FieldSpec) -> dict[object, Any]:
    """Return what samples vote on. Sources of a mix may store a field differently, if its final dtype is the same."""
    return {("dtype", entry.path): entry.dtype, (source, entry.path): entry.stored, ("shape", entry.path): entry.fixed}
