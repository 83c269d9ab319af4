"""Computes what identifies a sample: its key, the group that a split keeps together, and the content of its shard.

All three end up in stored data, so the hashes here may never change.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import RecipeError
from ..order.hashing import Ints, Words, key_of, words
from ..storage import File, Storage
from ..storage.paths import join, parent
from ..storage.signatures import unsigned_column
from .cells import printed
from .spelling import looks_like_file
from .table import CHUNK, GROUP, ITEM, KEY, MANIFEST, NAME, POSITION, RECORD, TEXT, Table, forward_slashes

_SAMPLE_BYTES = 256  # read at each of three places of a shard


def with_groups(table: Table, paths: Sequence[str], root: str | None) -> Table:
    """Group records by their first path, counted from `root` or else from the manifest of each record.

    So adding a manifest in another folder, which changes the table's origin, changes no group.
    """
    if not paths:
        return table
    names = _first_path(table, paths)
    if root is not None or not table.has(MANIFEST):
        return table.with_column(GROUP, below(names, root or table.origin))
    codes, manifests = table.codes(MANIFEST)
    counts = np.bincount(codes, minlength=len(manifests))
    runs = zip(manifests, np.cumsum(counts) - counts, counts, strict=True)
    parts = [below(names.slice(start, count), parent(join(table.origin, name))) for name, start, count in runs]
    return table.with_column(GROUP, pa.concat_arrays(parts))


def with_keys(table: Table, paths: Sequence[str], content: Sequence[str]) -> Table:
    """Give keys that do not depend on a record's line, or on the signature of a URL.

    A record without a key is known by its first path, or else by its first column of file names. Where several records
    have that file, or there is none, a hash of the `content` columns is appended, and equal records are numbered.
    """
    if not table.identifying:
        names = table.text(NAME)
        keys = unsigned_column(names)
        table = table if keys is names else table.with_column(RECORD, keys)
    else:
        files = paths or [name for name in content if _names_files(table, name)][:1]
        keys = pa.nulls(len(table), TEXT)
        if files:
            keys = below(_first_path(table, files), table.roots.get(files[0], table.origin))
        table = table if paths else with_groups(table, files, None)
        codes = _codes(keys)
        is_ambiguous = (np.bincount(codes)[codes] > 1) | np.asarray(keys.is_null())
        if is_ambiguous.any():
            hashed = _joined(keys.filter(is_ambiguous), _content_hashes(table.keep(is_ambiguous), content))
            keys = pc.replace_with_mask(keys, pa.array(is_ambiguous), hashed)
        groups = pc.coalesce(table.text(GROUP), keys) if table.has(GROUP) else keys
        numbered = _numbered(keys, keys, "#") if is_ambiguous.any() else keys
        table = table.with_column(GROUP, groups).with_column(RECORD, numbered)
    return without_plain_groups(table)


def with_items(table: Table, parents: Ints, items: Mapping[str, pa.Array], labels: pa.Array | None = None) -> Table:
    """Return the rows `parents` with the new columns `items`. Each new row keeps its parent's group.

    Its key is its parent's, then "@" and its label. The default label is a whole number itself, or else a hash.
    """
    if labels is None:
        values = Table(pa.table(list(items.values()), [str(number) for number in range(len(items))]), table.origin)
        is_number = len(items) == 1 and pa.types.is_integer(values.stored("0").type)
        labels = values.text("0") if is_number else _content_hashes(values, values.names)
    labels = _numbered(labels, _joined(pa.array(parents).cast(TEXT), labels), "~")
    identifying = [RECORD] if table.identifying else []  # the former ones may be gone or replaced
    is_complete = table.complete and len(np.unique(parents)) == len(table)
    table = replace(table, data=table.data.take(parents), identifying=identifying, complete=is_complete)
    for name, column in items.items():
        table = table.with_column(name, column)
    earlier = table.stored(ITEM) if table.has(ITEM) else pa.scalar("", TEXT)
    return table.with_column(ITEM, _joined(earlier, labels, "@"))


def without_plain_groups(table: Table) -> Table:
    """Drop the column of groups if each sample's group is just its key."""
    is_plain = table.has(GROUP) and table.text(GROUP).equals(table.column(KEY))
    return table.without(GROUP) if is_plain else table


def group_hashes(table: Table, by: str | None = None) -> Words:
    """Hash each sample's group, or its value in the column `by`, for a split."""
    table = table if by == KEY else table.without(ITEM)
    if by is None and table.has(GROUP) and table.stored(GROUP).type == pa.uint64():
        return np.asarray(table.stored(GROUP))  # `precompute` stores the hashes
    name = by or next(filter(table.has, (GROUP, RECORD)), POSITION)
    if name == GROUP:  # `derive` may have copied a signed URL or an absolute path, or left a cell empty
        groups = _first_path(table, [GROUP, KEY] if table.stored(GROUP).null_count else [GROUP])
        table = table.with_column(GROUP, below(groups, table.origin))
    codes, texts = table.codes(NAME if name == POSITION else name)
    digests = b"".join(hashlib.blake2b((text or "").encode(), digest_size=8).digest() for text in texts)
    rows = table.row_numbers() if name == POSITION else None
    counters = np.zeros(len(table), np.int64) if rows is None else rows.astype(np.int64)
    return words(np.frombuffer(digests, "<u8")[codes] ^ np.uint64(key_of("split")), counters)


def content_digest(storage: Storage, file: File) -> int:
    """Hash a shard's size and a few of its bytes, which differ when its rows are written in another order."""
    length = min(_SAMPLE_BYTES, file.size)
    ranges = [(file, (file.size - length) * percent // 100, length) for percent in (38, 71, 100)]
    with storage.prefetch(ranges):
        return key_of(file.size, [file.read(offset, length).hex() for _, offset, _ in ranges])


def portable_text(table: Table, name: str) -> pa.Array:
    """Return a column as text that stays the same when a manifest moves with its data."""
    try:
        return pc.replace_substring(table.text(name), f"{table.origin}/", "", max_replacements=1)
    except RecipeError:
        return pa.array(printed(table.column(name)), TEXT)


def hash_texts(column: pa.Array) -> Words:
    """Hash each text to 64 bits, starting from its length and mixing in eight bytes at a time."""
    found = [np.empty(0, np.uint64)]
    for first in range(0, len(column), CHUNK):
        part = column[first : first + CHUNK].cast(TEXT).fill_null("")
        _, offsets, data = part.buffers()
        edges = np.frombuffer(offsets, np.int64, len(part) + 1, 8 * part.offset)
        text = bytes(memoryview(data or b"")[edges[0] : edges[-1]]) + bytes(8)
        windows: Words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))  # 8 bytes from each offset
        lengths = np.diff(edges)
        hashes, rows, done = words(0, lengths), np.arange(len(part)), 0
        while len(rows := rows[lengths[rows] > done]):
            excess_bits = (8 * np.maximum(done + 8 - lengths[rows], 0)).view(np.uint64)
            hashes[rows] = words(hashes[rows], windows[edges[rows] - edges[0] + done] << excess_bits >> excess_bits)
            done += 8
        found.append(hashes)
    return np.concatenate(found)


def _first_path(table: Table, paths: Sequence[str]) -> pa.Array:
    return unsigned_column(forward_slashes(pc.coalesce(*map(table.text, paths))))


def below(names: pa.Array, root: str) -> pa.Array:
    """Make the absolute paths under `root` relative to it."""
    prefix = f"{root.rstrip('/')}/".encode(errors="backslashreplace").decode()  # a folder's name need not be UTF-8
    is_below = pc.starts_with(names, prefix)
    return pc.if_else(is_below, pc.utf8_slice_codeunits(names, len(prefix)), names) if is_below.true_count else names


def _names_files(table: Table, name: str) -> bool:
    if not table.is_text(name) or table.stored(name).type.num_fields:
        return False
    values = printed(table.stored(name).drop_null()[:100])
    return 2 * sum(looks_like_file(x.partition("?")[0]) for x in values) > len(values)


def _content_hashes(table: Table, names: Sequence[str]) -> pa.Array:
    """Hash each record to 16 hexadecimal digits. The order of the columns and empty cells play no part."""
    total = np.zeros(len(table), np.uint64)
    for name in names:
        hashes = words(key_of(name.lower()), hash_texts(unsigned_column(portable_text(table, name))))
        total += hashes * np.asarray(table.column(name).is_valid())
    return pa.array(np.frombuffer(total.astype(">u8").tobytes().hex().encode(), "S16")).cast(TEXT)


def _joined(first: pa.Array, second: pa.Array, separator: str = "#") -> pa.Array:
    return pc.binary_join_element_wise(first, second, pa.scalar(separator, TEXT), null_handling="skip")


def _codes(texts: pa.Array) -> Ints:
    return np.asarray(texts.dictionary_encode(null_encoding="encode").indices, np.int64)


def _numbered(texts: pa.Array, identities: pa.Array, separator: str) -> pa.Array:
    """Append 2, 3 and so on to the texts whose identity has been seen in an earlier row."""
    codes = _codes(identities)
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
    numbers = np.empty_like(codes)
    numbers[order] = np.arange(1, len(codes) + 1) - np.repeat(np.cumsum(counts) - counts, counts)
    return _joined(texts, pa.array(numbers, mask=numbers == 1).cast(TEXT), separator)
