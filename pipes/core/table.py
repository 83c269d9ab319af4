"""The table of samples, one Arrow row each. It holds no Python object per row, so forked workers share all of it."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import RecipeError, SampleError
from ..messages import suggest
from ..order.hashing import Ints, key_of
from ..storage import paths
from ..storage.cache.mapped import MappedTable
from ..storage.signatures import unsigned_column
from ..tensors.columns import FailedColumn
from .cells import printed, python_values
from .json_type import is_json
from .shards import TEXT as TEXT
from .shards import ShardRows

# A sample's position is its NAME, relative to the data's root, and "#" and its ROW if it shares a file.
NAME, ROW = "__name__", "__row__"
POSITION = "__position__"  # NAME and ROW as one string, which was the sample's key up to release 0.2
RECORD = "__record__"  # the key, where the position would be a line number or a signed URL
ITEM = "__item__"  # what tells apart the samples that `explode` made of one row, such as "@7"
KEY = "__key__"  # the RECORD if there is one, or else the POSITION, and then the ITEM
GROUP = "__group__"  # what a split keeps on one side, where that is not the key
SPLIT = "__split__"  # the split that the dataset names, where no visible column says so
SOURCE = "__source__"  # the index of its source in a mix
MANIFEST, LINE = "__manifest__", "__line__"  # where the row was read
GONE = "__gone__"  # true for a row that is about to be dropped
SHARD = "__shard__"  # its archive, where no other column says so
JOINED = "__joined__"  # the prefix of the MANIFEST and LINE columns of a joined manifest
WEIGHT, CLASS = "__weight__", "__class__"  # how often an epoch draws the row, and what it is balanced by
TRAIN_ONLY = "__train_only__"  # true for a row that `val_fraction` never sets aside; users may write it
HIDDEN = (NAME, ROW, POSITION, RECORD, ITEM, GROUP, SPLIT, MANIFEST, LINE, GONE, SHARD, WEIGHT, CLASS)

_LOCATION = r"^(?:/|\w+://)(?:[^?]*/)?([^/?]*)(?:\?.*)?$"  # an absolute path or a URL, capturing its base name
_QUERY = r"^\w+://.*[?@]"  # a URL with a query or a login
CHUNK = 1 << 16  # rows turned into Python objects at a time

Mask = NDArray[np.bool_]


class AppliedSplit(NamedTuple):
    """A record of one `split` stage that has run on a table."""

    side: str
    val_fraction: float | None
    by: str | None
    of: str | None
    same_as_0_2: bool  # release 0.2 made the same split from these arguments

    @property
    def arguments(self) -> list[Any]:
        """Return the values whose digest is part of the state format."""
        return [self.side, self.val_fraction, self.by, self.of]


@dataclass(frozen=True, eq=False)
class Table:
    """An immutable Arrow table of one source's samples, with what is known about its columns and shards."""

    data: pa.Table  # or `ShardRows`, which has the same interface
    origin: str  # the data's folder
    roots: Mapping[str, str] = field(default_factory=dict)  # path columns are stored relative to these
    endings: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the extensions that listed a path column
    row_columns: Mapping[str, str] = field(default_factory=dict)  # maps a shard column to its row-number column
    shards: str | None = None  # the column that says which shard a sample is in
    cached_bytes: Sequence[int] = ()  # the bytes that each shard takes in the cache
    complete: bool = True  # no row has been left out yet
    formats: Mapping[str, str] = field(default_factory=dict)  # a shard column's format, whatever the extension
    identifying: Sequence[str] = ()  # the columns that tell records apart, if positions are only row numbers
    unfetched: Sequence[str] = ()  # columns that table stages and buckets can use, and that samples do not get
    contents: Mapping[str, int | None] = field(default_factory=dict)  # each shard's content digest, if it is known
    splits: Sequence[AppliedSplit] = ()
    matched_reports: Sequence[str] = ()  # the reports of `exclude` stages that have named one of its rows
    encoders: Sequence[str] = ()  # the `version` of each precomputed folder that it reads
    constants: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # where those folders have each constant
    lacks_groups: bool = False  # release 0.2 precomputed it, and the next run may add its inputs' groups
    file: MappedTable | None = None  # the memory-mapped file that holds some or all of `data`

    def __len__(self) -> int:
        return int(self.data.num_rows)

    def __getstate__(self) -> dict[str, Any]:
        shared = self.file is not None and self.file.data is self.data and self.file.can_be_sent()
        overrides = {"data": self.file if shared else self.data, "file": None}  # a file unpickles as its data
        return {name: value for name, value in vars(self).items() if name != "_getters"} | overrides

    @property
    def names(self) -> list[str]:
        return [name for name in self.data.column_names if name not in HIDDEN and not name.startswith(JOINED)]

    def has(self, name: str) -> bool:
        return name in self.data.column_names

    def is_text(self, name: str) -> bool:
        return "string" in str(self.stored(name).type)

    def stored(self, name: str) -> pa.Array:
        """Return a column as one array, possibly of dictionary type."""
        if not self.has(name):
            raise RecipeError(f"the table has no column {name!r}. {suggest(name, self.names)}")
        column = self.data[name]
        if not column.num_chunks:  # older releases of Arrow cannot combine these
            return pa.nulls(0, column.type)
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def column(self, name: str) -> pa.Array:
        """Return a column's decoded values. Paths are relative to their root, so the data can move."""
        if name == KEY and self.has(ITEM):
            parents = self.without(ITEM).text(KEY)
            return pc.binary_join_element_wise(parents, self.stored(ITEM), pa.scalar("", TEXT))
        if name == KEY and self.has(RECORD):
            return self.stored(RECORD)
        if name in (KEY, POSITION):
            parts = [self.text(part) for part in (NAME, ROW) if self.has(part)]
            return pc.binary_join_element_wise(*parts, pa.scalar("#", TEXT))
        column = self.stored(name)
        if isinstance(column, pa.ExtensionArray):
            return column.storage
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    def text(self, name: str) -> pa.Array:
        """Return a column as text. A shape is spelled 16x60x90."""
        column = self.column(name)
        try:
            if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
                return pc.binary_join(column.cast(pa.list_(pa.string())), "x").cast(TEXT)
            return column.cast(TEXT)
        except pa.ArrowException:
            raise RecipeError(f"the column {name!r} ({column.type}) cannot be used as text.") from None

    def codes(self, name: str) -> tuple[NDArray[np.int32], list[Any]]:
        """Return each row's index into the column's distinct strings, and those strings."""
        column = self.stored(name) if name not in (KEY, POSITION) else None
        if column is None or not pa.types.is_dictionary(column.type) or column.null_count:
            column = self.text(name).dictionary_encode(null_encoding="encode")
        return column.indices.to_numpy(), python_values(name, column.dictionary.cast(TEXT))

    def row_numbers(self) -> NDArray[np.integer[Any]] | None:
        return self.stored(ROW).to_numpy() if self.has(ROW) else None

    def with_column(self, name: str, values: Any, root: str | None = None) -> "Table":
        data = self.without(name).data
        roots = {key: value for key, value in self.roots.items() if key != name}
        roots |= {} if root is None else {name: root}
        endings = {key: value for key, value in self.endings.items() if key != name}
        unfetched = [key for key in self.unfetched if key != name]
        return replace(self, data=data.append_column(name, values), roots=roots, endings=endings, unfetched=unfetched)

    def with_metadata(self, name: str, metadata: Mapping[bytes, str]) -> "Table":
        index = self.data.column_names.index(name)
        column = self.data.field(name).with_metadata(metadata)
        return replace(self, data=self.data.set_column(index, column, self.data[name]))

    def without(self, name: str) -> "Table":
        return replace(self, data=self.data.drop_columns([name])) if self.has(name) else self

    def with_column_of(self, other: "Table", name: str, values: Any) -> "Table":
        """Add `values`, taken from the column `name` of `other`, together with its root, extensions and format."""
        table = self.with_column(name, values, other.roots.get(name))
        facts = {fact: getattr(other, fact) for fact in ("endings", "row_columns", "formats")}
        known = {fact: {**getattr(table, fact), name: theirs[name]} for fact, theirs in facts.items() if name in theirs}
        return replace(table, **known)  # type: ignore[arg-type]

    def keep(self, mask: Mask) -> "Table":
        return self if mask.all() else replace(self, data=self.data.filter(mask), complete=False)

    def head(self, count: int) -> "Table":
        if count >= len(self):
            return self
        is_lazy = isinstance(self.data, ShardRows)  # a slice of an Arrow table would keep all of its memory
        return replace(
            self, data=self.data.slice(0, count) if is_lazy else self.data.take(np.arange(count)), complete=False
        )

    def shard_runs(self, rows: Ints | None = None) -> tuple[Ints, Ints, Sequence[str]]:
        """Split `rows` (default: all) into runs of one shard. Return their starts, shard indices and the names."""
        if isinstance(self.data, ShardRows) and rows is None:
            filled = np.flatnonzero(np.diff(self.data.edges))
            return self.data.edges[filled], filled, self.data.shards
        codes, names = self.codes(str(self.shards))
        codes = codes if rows is None else codes[rows]
        starts = np.append(0, np.flatnonzero(codes[1:] != codes[:-1]) + 1)[: len(codes)]
        return starts, codes[starts].astype(np.int64), names

    def row_number(self, row: int) -> int | None:
        return self._cell(ROW, row) if ROW in self._getters else None

    def drop_mask(self) -> Mask:
        """Return which rows are marked to be dropped."""
        return np.asarray(self.stored(GONE)) if self.has(GONE) else np.zeros(len(self), bool)

    def mark_dropped(self, rows: Mask | list[int] | Ints) -> "Table":
        """Mark rows to be dropped. They stay for now, so that their sidecar files are not mistaken for orphans."""
        mask = np.zeros(len(self), bool)
        mask[rows] = True
        return self.with_column(GONE, pa.array(mask | self.drop_mask())) if mask.any() else self

    def settled(self) -> "Table":
        """Remove the rows that are marked to be dropped."""
        return self.without(GONE).keep(~self.drop_mask()) if self.has(GONE) else self

    def shown(self, count: int | None = None) -> pa.Table:
        """Return the keys and visible columns of the first rows, with full paths and without secrets."""
        part = replace(self, data=self.data.slice(0, count))
        columns = {name: part.stored(name) for name in self.names}
        for name, root in self.roots.items():
            codes, names = part.codes(name)
            whole = [name and paths.redact(paths.join(root, name)).encode(errors="backslashreplace") for name in names]
            columns[name] = pa.array(whole, TEXT).take(codes)
        return pa.table({KEY: part.column(KEY)} | columns)

    def fetch(self, rows: Ints) -> dict[str, Sequence[Any]]:
        """Return Python values of the columns that samples get, with full paths."""
        columns: dict[str, Sequence[Any]] = {}
        for name in (name for name in self.names if name not in self.unfetched):
            try:
                columns[name] = self._getters[name](rows)
            except SampleError as error:
                columns[name] = FailedColumn(error, len(rows))
        return columns

    def values(self, name: str, rows: Ints) -> list[Any]:
        """Return Python values of one column, with full paths."""
        return self._getters[name](rows)

    def records(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), CHUNK):
            rows = np.arange(start, min(start + CHUNK, len(self)))
            columns = {KEY: self.keys(rows)} | {name: self._getters[name](rows) for name in self.names}
            yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

    def keys(self, rows: Ints) -> list[str]:
        keys = self._parent_keys(rows)
        return list(map(str.__add__, keys, self._getters[ITEM](rows))) if ITEM in self._getters else keys

    def _parent_keys(self, rows: Ints) -> list[str]:
        if RECORD in self._getters:
            return self._getters[RECORD](rows)
        names = self._getters[NAME](rows)
        if ROW not in self._getters:
            return names
        return [f"{name}#{row}" for name, row in zip(names, self._getters[ROW](rows), strict=True)]

    def key(self, row: int) -> str:
        return self.keys(np.array([row]))[0]

    def files(self, row: int) -> dict[str, str]:
        found = {name: self._cell(name, row) for name in self.roots}
        return {name: paths.redact(path) for name, path in found.items() if path is not None}

    def where(self, row: int) -> str:
        """Return the manifest and line of a row, or else its first file."""
        if LINE in self._getters:
            return f"{self.origin_name(row)}, line {self._cell(LINE, row)}"
        return next(iter(self.files(row).values()), self.origin_name())

    def origin_name(self, row: int = 0) -> str:
        """Return the manifest of a row, or else the data's folder."""
        if MANIFEST not in self._getters or not len(self):
            return paths.redact(self.origin)
        return paths.redact(paths.join(self.origin, self._cell(MANIFEST, row)))

    def digest(self) -> str:
        """Hash the keys in their order. It is part of the state format."""
        digest = hashlib.blake2b(digest_size=8)
        if isinstance(self.data, ShardRows):
            starts, codes, shards = self.shard_runs()
            digest.update(np.stack([starts, 0 * starts]).astype("<i8").tobytes())
            digest.update("".join(f"{shards[code]}\0" for code in codes.tolist()).encode())
            return digest.hexdigest()
        if (rows := self.row_numbers()) is not None and len(rows) and not self.has(ITEM):
            starts = _run_starts(self.codes(NAME)[0], rows)
            names, firsts = self.stored(NAME).take(starts), rows[starts].astype(np.int64)
        else:
            names, starts, firsts = self.column(KEY), np.empty(0, np.int64), np.empty(0, np.int64)
        digest.update(np.stack([starts, firsts]).astype("<i8").tobytes())  # consecutive rows of a file are one entry
        for start in range(0, len(names), CHUNK):
            digest.update("\0".join([*names[start : start + CHUNK].cast(TEXT).to_pylist(), ""]).encode())
        return digest.hexdigest()

    def records_digest(self) -> str:
        """Hash the `identifying` columns, without what changes when data moves. It is part of the state format."""
        digest = hashlib.blake2b(digest_size=8)
        for column in map(self.column, self.identifying):
            is_text = column.type in (pa.string(), TEXT)
            for start in range(0, len(column), CHUNK):
                part = column[start : start + CHUNK]
                if is_text and self.has(RECORD) and pc.match_substring_regex(part, _QUERY).true_count:
                    queries = [(url or "").partition("?")[2] for url in unsigned_column(part).to_pylist()]
                    digest.update(repr(queries).encode())
                part = pc.replace_substring_regex(part, _LOCATION, r"\1").fill_null("") if is_text else part
                digest.update("\0".join([*printed(part), ""]).encode())
        return digest.hexdigest()

    def contents_digest(self) -> str | None:
        """Return a digest of the shards that it has rows of: "" if there are none, and None if one is unknown."""
        if not self.contents or not len(self):
            return ""
        _, codes, names = replace(self, shards=NAME).shard_runs()
        digests = [self.contents.get(names[code]) for code in np.unique(codes).tolist()]
        return None if None in digests else f"{key_of(digests):016x}"

    def _cell(self, name: str, row: int) -> Any:
        return self._getters[name](np.array([row]))[0]

    @cached_property
    def _getters(self) -> dict[str, Callable[[Ints], list[Any]]]:
        if isinstance(self.data, ShardRows):
            return {name: _shard_getter(self.data, name, self.roots.get(name)) for name in self.data.column_names}
        return {name: _getter(name, self.stored(name), self.roots.get(name)) for name in self.data.column_names}


def _run_starts(codes: NDArray[Any], rows: NDArray[Any]) -> Ints:
    """Return where each run of consecutive rows of one file starts. It works in chunks to save memory."""
    found = [np.zeros(1, np.int64)]
    for start in range(0, len(rows), 16 * CHUNK):
        files, numbers = codes[start : start + 16 * CHUNK + 1], rows[start : start + 16 * CHUNK + 1]
        found.append(np.flatnonzero((files[1:] != files[:-1]) | (numbers[1:] != numbers[:-1] + 1)) + start + 1)
    return np.concatenate(found)


def _shard_getter(data: ShardRows, name: str, root: str | None) -> Callable[[Ints], list[Any]]:
    if name in data.numbers:
        return lambda rows: data.locate(rows)[1].tolist()
    shards = np.array([paths.join(root or "", shard) for shard in data.shards], object)
    return lambda rows: shards[data.locate(rows)[0]].tolist()


def _getter(name: str, column: pa.Array, root: str | None) -> Callable[[Ints], list[Any]]:
    def plain(values: pa.Array) -> list[Any]:
        items = python_values(name, values)
        if is_json(column.type):
            return [item if item is None else json.loads(item) for item in items]
        return items if root is None else [item and paths.join(root, item) for item in items]

    if pa.types.is_integer(column.type) and not column.null_count:
        numbers = column.to_numpy()
        return lambda rows: numbers[rows].tolist()
    if pa.types.is_dictionary(column.type) and not column.null_count and len(column.dictionary) <= CHUNK:
        codes, values = column.indices.to_numpy(), np.array(plain(column.dictionary), object)
        return lambda rows: values[codes[rows]].tolist()
    return lambda rows: plain(column.take(rows))


def rows_where(mask: Mask | pa.Array) -> list[int]:
    return list(np.flatnonzero(mask).tolist())


def forward_slashes(column: pa.Array) -> pa.Array:
    """Replace the backslashes of Windows paths, and remove a leading "./"."""
    if pc.any(pc.or_(pc.match_substring(column, "\\"), pc.starts_with(column, "./"))).as_py():
        return pc.replace_substring_regex(pc.replace_substring(column, "\\", "/"), r"^\./", "")
    return column
