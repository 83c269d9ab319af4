"""A digest of all that decides a sample's result. It is a stored format: a change makes every user encode again."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...core.table import CHUNK, SOURCE, TEXT, Table
from ...errors import RecipeError, SampleError
from ...formats.mds.index import CODECS
from ...storage import Storage, paths
from ...storage.file import split_member
from ...storage.remote.file import RemoteFile
from .causes import FingerprintInputs

_TOGETHER = 64  # files that one thread looks at in turn


def fingerprints(
    table: Table, storage: Storage, source: str, causes: FingerprintInputs, settings: Any
) -> pa.ChunkedArray:
    """32 hexadecimal digits for each row. `settings` is what all rows share."""
    # Two sources may have files of one name, size and time.
    shared = [settings, causes.columns, source if causes.files else None]
    start = hashlib.blake2b(json.dumps(shared, sort_keys=True).encode(), digest_size=16)
    columns = [redacted(table, x) if x in causes.files else table.column(x) for x in causes.columns if x != SOURCE]
    columns += [_versions(storage, table, name) for name in causes.files]
    parts = []
    for first in range(0, len(table), CHUNK):
        cells, found = [_as_list(column[first : first + CHUNK]) for column in columns], []
        for row in zip(*cells, strict=True) if cells else [()] * min(CHUNK, len(table) - first):
            digest = start.copy()
            digest.update(ascii(row).encode())
            found.append(digest.hexdigest())
        parts.append(pa.array(found, TEXT))
    return pa.chunked_array(parts, TEXT)


def _as_list(column: pa.Array) -> list[Any]:
    """The way through NumPy is quicker."""
    found: list[Any] = column.to_numpy(zero_copy_only=False).tolist() if column.type == TEXT else column.to_pylist()
    return found


def _has(column: pa.Array, text: str) -> bool:
    return bool(pc.any(pc.match_substring(column, text)).as_py())


def redacted(table: Table, name: str) -> pa.Array:
    """A column of paths. They count from their root and lack a URL's signature, so that neither need stay the same."""
    column = table.text(name)
    return pa.array([x and paths.redact(x) for x in _as_list(column)], TEXT) if _has(column, "://") else column


def _versions(storage: Storage, table: Table, name: str) -> pa.Array:
    """Of each row's file, or of the archive that it lies in."""
    root, column = table.roots.get(name, ""), table.text(name)
    if _has(column, "::"):
        column = pa.array([x and (split_member(x) or [x])[0] for x in _as_list(column)], TEXT)
    coded = column.dictionary_encode()
    files = [x if x[:1] == "/" or not root or "://" in x else f"{root}/{x}" for x in _as_list(coded.dictionary)]
    is_remote = paths.is_url(root) or _has(coded.dictionary, "://")
    if paths.is_url(root):  # a listing has the versions of many
        storage.existing(files)
    endings = [f".{codec}" for codec in CODECS] if name in table.formats else []  # a shard may lie compressed

    def of(part: Sequence[str]) -> list[str]:
        """The storage sees the first, and so learns whether to overlap the waits. The rest take the shortest way."""
        first = _version(storage, part[0], endings)
        try:
            return [first, *(f"{status.st_size}-{status.st_mtime_ns}" for status in map(os.stat, part[1:]))]
        except (OSError, ValueError):
            return [_version(storage, path, endings) for path in part]

    together = 1 if is_remote else min(len(files) // 256 + 1, _TOGETHER)
    parts = storage.each(of, [files[start : start + together] for start in range(0, len(files), together)])
    versions = pa.array(list(chain.from_iterable(parts)), TEXT)
    for place in pc.indices_nonzero(pc.ends_with(versions, "-")).to_pylist() if is_remote else ():
        if storage.credentials.options_for(files[place]).get("compare") != "size":
            raise RecipeError(
                f"{files[place]}: the server gives no ETag or time, so a file that is replaced by one of the same size "
                "would keep its old result. To accept that, give the source storage_options={'compare': 'size'}."
            )
    return versions.take(coded.indices)


def _version(storage: Storage, path: str, endings: Sequence[str]) -> str:
    """Empty for a file that is not there: its sample will fail, and say why."""
    for own in (path + ending for ending in ("", *endings)):
        with suppress(SampleError, ValueError):
            if isinstance(file := storage.open(own), RemoteFile):
                return f"{file.size}-{file.network.info.version}"
            return file.version
        with suppress(OSError, ValueError):  # such as a folder of frames
            return f"{(status := os.stat(own)).st_size}-{status.st_mtime_ns}"
    return ""
