"""Computes the digest of everything that decides a sample's result. Changing it makes every user encode again."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..core.collation import Collation
from ..core.stage import RowsStage
from ..core.table import CHUNK, SOURCE, TEXT, Table
from ..errors import RecipeError, SampleError
from ..formats.mds.index import CODECS
from ..order.hashing import key_of
from ..storage import Storage, paths
from ..storage.file import split_member
from ..storage.remote.file import RemoteFile
from .settings import settings_of

_FILES_PER_TASK = 64  # the most local files that one thread stats in a row


def source_settings(stages: Sequence[tuple[RowsStage, Any]], collation: Collation, seed: int) -> list[Any]:
    """Return one source's stages, each with its noise key, and the collation, as they enter fingerprints."""
    collation = replace(collation, pads={name: value for name, value in collation.pads.items() if value})
    listed = [[settings_of(stage), [noise_key, seed] if stage.is_random() else None] for stage, noise_key in stages]
    return [listed, settings_of(collation)]


def settings_digest(settings: Sequence[Any]) -> str:
    return f"{key_of(settings):016x}"


@dataclass(frozen=True)
class Fingerprinter:
    """Computes 32 hexadecimal digits for each row of one source."""

    storage: Storage
    version: str  # of the encoder
    settings: Any  # from `source_settings`
    source_number: int
    source_name: str
    columns: Sequence[str]  # the columns that the result depends on, sorted
    files: Sequence[str]  # the ones among them that hold paths

    def versions(self, table: Table) -> list[pa.Array]:
        """Return the version of each row's file in each of `files`. A missing file has an empty one."""
        return [_versions(self.storage, table, name) for name in self.files]

    def __call__(self, table: Table, versions: Sequence[pa.Array]) -> pa.ChunkedArray:
        settings = [self.version, self.settings, self.source_number if SOURCE in self.columns else 0]
        # The source's name counts, because two sources may have files with the same name, size and time.
        shared = [settings, self.columns, self.source_name if self.files else None]
        start = hashlib.blake2b(json.dumps(shared, sort_keys=True).encode(), digest_size=16)
        columns = [redacted(table, x) if x in self.files else table.column(x) for x in self.columns if x != SOURCE]
        columns += versions
        parts = []
        for first in range(0, len(table), CHUNK):
            cells, found = [_as_list(column[first : first + CHUNK]) for column in columns], []
            for row in zip(*cells, strict=True) if cells else [()] * min(CHUNK, len(table) - first):
                digest = start.copy()
                digest.update(ascii(row).encode())
                found.append(digest.hexdigest())
            parts.append(pa.array(found, TEXT))
        return pa.chunked_array(parts, TEXT)


def extended(fingerprint: str, *details: Any) -> str:
    """Return the fingerprint of one variant or constant, which the JSON data `details` tell from the others."""
    return hashlib.blake2b(json.dumps([fingerprint, *details], sort_keys=True).encode(), digest_size=16).hexdigest()


def _as_list(column: pa.Array) -> list[Any]:
    """Convert a column to a list. For text, going through NumPy is faster."""
    found: list[Any] = column.to_numpy(zero_copy_only=False).tolist() if column.type == TEXT else column.to_pylist()
    return found


def _has(column: pa.Array, text: str) -> bool:
    return bool(pc.any(pc.match_substring(column, text)).as_py())


def redacted(table: Table, name: str) -> pa.Array:
    """Return a column of paths without their root and URL signatures, so that both may change."""
    column = table.text(name)
    return pa.array([x and paths.redact(x) for x in _as_list(column)], TEXT) if _has(column, "://") else column


def _versions(storage: Storage, table: Table, name: str) -> pa.Array:
    """Return the version of each row's file, or of the archive that contains it."""
    root, column = table.roots.get(name, ""), table.text(name)
    if _has(column, "::"):
        column = pa.array([x and (split_member(x) or [x])[0] for x in _as_list(column)], TEXT)
    coded = column.dictionary_encode()
    files = [x if x[:1] == "/" or not root or "://" in x else f"{root}/{x}" for x in _as_list(coded.dictionary)]
    is_remote = paths.is_url(root) or _has(coded.dictionary, "://")
    if paths.is_url(root):  # one listing fetches the versions of many files
        storage.existing(files)
    suffixes = compressed_suffixes(table, name)

    def versions_of(part: Sequence[str]) -> list[str]:
        """Open the first file through the storage, so that it learns the latency, and stat the rest directly."""
        first = version_of(storage, part[0], suffixes)
        try:
            return [first, *(f"{status.st_size}-{status.st_mtime_ns}" for status in map(os.stat, part[1:]))]
        except (OSError, ValueError):
            return [version_of(storage, path, suffixes) for path in part]

    per_task = 1 if is_remote else min(len(files) // 256 + 1, _FILES_PER_TASK)
    parts = [files[start : start + per_task] for start in range(0, len(files), per_task)]
    versions = pa.array(list(chain.from_iterable(storage.each(versions_of, parts))), TEXT)
    for place in pc.indices_nonzero(pc.ends_with(versions, "-")).to_pylist() if is_remote else ():
        if storage.credentials.options_for(files[place]).get("compare") != "size":
            raise RecipeError(
                f"{files[place]}: the server gives no ETag or time, so a file that is replaced by one of the same size "
                "would keep its old result. To accept that, give the source storage_options={'compare': 'size'}."
            )
    return versions.take(coded.indices)


def compressed_suffixes(table: Table, name: str) -> list[str]:
    """Return what may follow the paths of a column on disk, because a shard may be compressed."""
    return [f".{codec}" for codec in CODECS] if name in table.formats else []


def version_of(storage: Storage, path: str, suffixes: Sequence[str] = ()) -> str:
    """Return the version of a file, or "" if it is missing. Its sample then fails later, with the cause."""
    for candidate in (path + suffix for suffix in ("", *suffixes)):
        with suppress(SampleError, ValueError):
            if isinstance(file := storage.open(candidate), RemoteFile):
                return f"{file.size}-{file.network.info.version}"
            return file.version
        with suppress(OSError, ValueError):  # such as a folder of frames
            return f"{(status := os.stat(candidate)).st_size}-{status.st_mtime_ns}"
    return ""
