"""Parses the `index.json` of an MDS folder."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote

from ...errors import SampleError
from ...storage import File, Storage, paths
from ..text import read_json

T = TypeVar("T")

MAX_SHARD = 2**32 - 1  # bytes; the format's offsets have 32 bits

CODECS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}  # Arrow's names


@dataclass(frozen=True, slots=True)
class Shard:
    """Holds one entry of the index. Names are relative to its folder; `zip_` fields are for the compressed file."""

    name: str
    samples: int
    raw_bytes: int
    compression: str | None
    columns: Mapping[str, str] = field(hash=False)  # name to encoding, in stored order
    sizes: tuple[int | None, ...]  # bytes of each column; None if each sample stores its size
    hashes: Mapping[str, str] = field(hash=False)
    zip_name: str = ""
    zip_bytes: int = 0


def read_index(storage: Storage, folder: str) -> list[Shard]:
    """Return the shards in order."""
    return list(storage.open(paths.join(folder, "index.json")).parsed(_parse).values())


def find_shard(storage: Storage, folder: str, name: str) -> Shard:
    file = storage.open(paths.join(folder, "index.json"))
    if name not in (shards := file.parsed(_parse)):
        raise SampleError(f"it no longer lists {name}. Build the pipe again.", file=file.path, kind="index")
    return shards[name]


def _parse(file: File) -> dict[str, Shard]:
    index = read_json(file)
    if not isinstance(index, dict) or not isinstance(index.get("shards"), list):
        raise file.bad("this is not an MDS index: it has no list of `shards`. Name the folder MDSWriter wrote.")
    if index.get("version") != 2:
        raise file.bad(
            f"the index has version {index.get('version')!r}, and only MDS version 2 can be read. "
            "Write the dataset with a current mosaicml-streaming."
        )
    shards: dict[str, Shard] = {}
    for number, entry in enumerate(index["shards"]):
        try:
            shard = _shard(entry, next(reversed(shards.values()), None))
            if shard.name in shards:
                raise ValueError(f"{shard.name} is listed twice, which would repeat its samples")
        except ValueError as error:
            cause = f"shard {number} cannot be used: {error}. Write or merge the index again."
            raise SampleError(cause, file=file.path, kind="index") from None
        shards[shard.name] = shard
    return shards


def _shard(entry: Any, previous: Shard | None) -> Shard:
    if (format := _get(entry, "format", str)) != "mds":
        raise ValueError(f"its format is {format!r}, and only what MDSWriter writes can be read")
    names, encodings, sizes = (_get(entry, f"column_{key}", list) for key in ("names", "encodings", "sizes"))
    if not (
        all(type(text) is str for text in names + encodings)
        and all(size is None or (type(size) is int and size > 0) for size in sizes)
        and len(set(names)) == len(names) == len(encodings) == len(sizes)
    ):
        raise ValueError("the names, encodings and sizes of its columns do not fit together")
    columns: Mapping[str, str] = dict(zip(names, encodings, strict=True))
    if previous and list(previous.columns.items()) == list(columns.items()):
        columns = previous.columns  # one copy for thousands of shards
    raw = _get(entry, "raw_data", dict)
    samples, size = _get(entry, "samples", int), _get(raw, "bytes", int)
    if size > MAX_SHARD or not 0 <= 4 * samples <= size - 8:
        raise ValueError(f"no shard has {samples:,} samples in {size:,} bytes")
    hashes = _get(raw, "hashes", dict) if raw.get("hashes") else {}
    if entry.get("compression") is None:
        return Shard(_name(raw), samples, size, None, columns, tuple(sizes), hashes)
    compression, packed = _get(entry, "compression", str), _get(entry, "zip_data", dict)
    if compression.partition(":")[0] not in CODECS:
        raise ValueError(f"its compression {compression!r} is none of {', '.join(CODECS)}")
    stored = _name(packed), _get(packed, "bytes", int)
    return Shard(_name(raw), samples, size, compression, columns, tuple(sizes), hashes, *stored)


def _get(entry: Any, key: str, kind: type[T]) -> T:
    value = entry.get(key) if isinstance(entry, dict) else None
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ValueError(f"`{key}` is missing or not of type {kind.__name__}")
    return value


def _name(entry: dict[str, Any]) -> str:
    name = _get(entry, "basename", str).replace("\\", "/")  # an index that was merged on Windows
    parts = unquote(name).split("/")  # as a web server would read it
    if not parts[0] or parts[0].endswith(":") or ".." in parts or "::" in name or not name.isprintable():
        raise ValueError(f"its basename {paths.redact(name)!r} leaves the dataset's folder")
    return posixpath.normpath(name)
