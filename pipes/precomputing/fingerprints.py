"""A digest of all that decides a sample's result. It is a stored format: a change makes every user encode again."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..core.stage import Stage
from ..core.table import CHUNK, SOURCE, TEXT, Table
from ..errors import SampleError, warn
from ..formats.mds.index import CODECS
from ..storage import Storage, local, paths
from ..storage.file import split_member
from ..storage.remote.file import RemoteFile
from .causes import Causes

_TOGETHER = 64  # files that one thread looks at in turn


def settings_of(value: Any) -> Any:
    """For JSON, and the same in every process. Defaults are left out, so that a later release may add arguments."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = {
            item.name: own
            for item in dataclasses.fields(value)
            if item.init and (own := settings_of(getattr(value, item.name))) != settings_of(_default(item))
        }
        return [value.stage_name() if isinstance(value, Stage) else type(value).__name__, given]
    if isinstance(value, Mapping):
        return {str(key): settings_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(settings_of, value))
    if isinstance(value, set | frozenset):
        return sorted(map(settings_of, value), key=repr)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return settings_of(value.tolist())
    if isinstance(value, partial):
        return settings_of([value.func, value.args, value.keywords])
    return getattr(value, "__name__", None) or re.sub(r"<(?:\w+\.)*| at 0x[0-9a-f]+", "", repr(value))


def _default(item: "dataclasses.Field[Any]") -> Any:
    return item.default if item.default_factory is dataclasses.MISSING else item.default_factory()


def fingerprints(table: Table, storage: Storage, source: str, causes: Causes, settings: Any) -> pa.ChunkedArray:
    """32 hexadecimal digits for each row. `settings` is what all rows share."""
    # Two sources may have files of one name, size and time.
    shared = [settings, causes.columns, source if causes.files else None]
    start = hashlib.blake2b(json.dumps(shared, sort_keys=True).encode(), digest_size=16)
    columns = {name: table.column(name) for name in causes.columns if name != SOURCE}
    parts = []
    for first in range(0, len(table), CHUNK):
        cells = {name: column[first : first + CHUNK].to_pylist() for name, column in columns.items()}
        for name in causes.files:
            cells[name] = _described(storage, table, name, cells[name])
        found = []
        for row in zip(*cells.values(), strict=True) if cells else [()] * min(CHUNK, len(table) - first):
            digest = start.copy()
            digest.update(ascii(row).encode())
            found.append(digest.hexdigest())
        parts.append(pa.array(found, TEXT))
    return pa.chunked_array(parts, TEXT)


def _described(storage: Storage, table: Table, column: str, cells: Sequence[Any]) -> list[Any]:
    """Each path with the version of its file. Paths count from their root, so that the data can move."""
    root, names = table.roots.get(column, ""), [name for name in dict.fromkeys(cells) if isinstance(name, str)]
    files = [member[0] if "::" in name and (member := split_member(name)) else name for name in names]
    distinct = list(dict.fromkeys(files))
    if paths.is_url(root):  # a listing has the versions of many
        storage.existing([paths.join(root, name) for name in distinct])
    endings = [f".{codec}" for codec in CODECS] if column in table.formats else []  # a shard may lie compressed

    def versions(part: Sequence[str]) -> list[str]:
        return [_version(storage, root, name, endings) for name in part]

    together = 1 if paths.is_url(root) or len(distinct) < CHUNK // 16 else _TOGETHER
    parts = storage.each(versions, [distinct[start : start + together] for start in range(0, len(distinct), together)])
    known = dict(zip(distinct, (version for part in parts for version in part), strict=True))
    if any(version.endswith("-") for version in known.values()):
        warn(f"The server gives no ETag or time for files of {column!r}, so only a change of size will be noticed.")
    described = {
        name: f"{paths.redact(name) if '://' in name else name} {known[file]}"
        for name, file in zip(names, files, strict=True)
    }
    return [described.get(cell, cell) for cell in cells]


def _version(storage: Storage, root: str, name: str, endings: Sequence[str]) -> str:
    """Empty for a file that cannot be opened: its sample will fail, and say why."""
    path = f"{root}/{name}" if root and name[:1] != "/" and "://" not in name else name
    try:
        if "://" not in path:
            status = local.status_of(path)
            return f"{status.st_size}-{status.st_mtime_ns}"
    except SampleError:
        pass
    for ending in ("", *endings):
        with suppress(SampleError):
            file = storage.open(path + ending)
            return f"{file.size}-{file.network.info.version}" if isinstance(file, RemoteFile) else file.version
    return ""
