"""Finds, decompresses and verifies the file of an MDS shard."""

import hashlib
import io
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from ...errors import RecipeError, SampleError
from ...extras import import_extra
from ...messages import format_list
from ...storage import File, Storage, paths
from .index import CODECS, Shard

BLOCK = 8 << 20  # bytes read at once: few requests, little memory


def check_shard(storage: Storage, folder: str, shard: Shard) -> int:
    """Return the shard's size in the cache, and raise if its file is missing or has the wrong size."""
    file, packed = _stored(storage, folder, shard)
    if packed and shard.samples > file.size:  # suspicious, so verify it before the table gets that many rows
        with open(os.devnull, "wb") as nowhere:
            _unpack(file, shard, nowhere)
    if not shard.samples:  # nothing else will ever open it
        head = next(_unpacked(file, shard), b"") if packed else file.read(0, 4)
        if count := int.from_bytes(head[:4], "little"):
            raise _mismatch(file, f"holds {count:,} samples", "0")
    return shard.raw_bytes if packed else storage.cache_bytes_for(file)


def open_shard(storage: Storage, folder: str, shard: Shard, *, verify: str | None = None) -> File:
    """Open the uncompressed shard. `verify` names the hash in the index that its bytes must have."""
    if verify is not None and verify not in shard.hashes:
        raise RecipeError(
            f"{paths.redact(folder)}: the index has no {verify!r} hash for {shard.name}; it has "
            f"{format_list(list(shard.hashes)) or 'none'}. Name one of those, or pass `hashes` to MDSWriter."
        )
    stored, packed = _stored(storage, folder, shard)
    file = stored
    if packed:
        tag = f"mds-{shard.raw_bytes}"
        file = storage.derived(stored, tag, partial(_unpack, stored, shard), shard.raw_bytes)
    known = stored.parsed(_memo)
    if "count" not in known:
        known["count"] = int.from_bytes(file.read(0, 4), "little")
    if known["count"] != shard.samples:
        raise _mismatch(file, f"holds {known['count']:,} samples", f"{shard.samples:,}")
    if verify is not None:
        if ("hash", verify) not in known:
            known["hash", verify] = _digest(file, verify)
        if known["hash", verify] != shard.hashes[verify]:
            raise _mismatch(file, f"has the {verify} hash {known['hash', verify]}", shard.hashes[verify])
    return file


def _memo(file: File) -> dict[object, Any]:
    """Return an empty dict, which `file.parsed` keeps for this version of the file."""
    return {}


def _stored(storage: Storage, folder: str, shard: Shard) -> tuple[File, bool]:
    """Return the file to read, and whether it is compressed."""
    raw = paths.join(folder, shard.name)
    if shard.compression is None:
        return _check_size(storage.open(raw), shard.raw_bytes), False
    try:
        packed = storage.open(paths.join(folder, shard.zip_name))
    except SampleError as error:
        if error.kind != "missing" or not storage.is_file(raw):
            raise
        return _check_size(storage.open(raw), shard.raw_bytes), False  # StreamingDataset unpacks and deletes
    known = packed.parsed(_memo)
    if "no_raw_file" not in known:  # checking again would cost a remote folder a request for every batch
        if storage.is_file(raw) and (file := storage.open(raw)).size == shard.raw_bytes:
            return file, False
        if packed.remote:
            known["no_raw_file"] = True
    return _check_size(packed, shard.zip_bytes), True


def _check_size(file: File, size: int) -> File:
    if file.size != size:
        try:
            file.check_content("an MDS shard")
        except SampleError as error:
            error.kind = "index"
            raise
        raise _mismatch(file, f"has {file.size:,} bytes", f"{size:,}")
    return file


def _mismatch(file: File, found: str, declared: str) -> SampleError:
    return SampleError(
        f"the shard {found}, and index.json says {declared}. It is damaged, or from another run: "
        "copy or write the folder again.",
        file=file.path,
        kind="index",
    )


def _unpack(file: File, shard: Shard, out: BinaryIO) -> None:
    size = 0
    for block in _unpacked(file, shard):
        size += len(block)
        if size > shard.raw_bytes:
            raise _mismatch(file, "unpacks to more bytes", f"{shard.raw_bytes:,}")
        out.write(block)
    if size < shard.raw_bytes:
        raise _mismatch(file, f"unpacks to {size:,} bytes", f"{shard.raw_bytes:,}")


def _unpacked(file: File, shard: Shard) -> Iterator[bytes]:
    """Yield decompressed blocks. As this is a generator, a failure to write them never counts as damage."""
    codec = CODECS[str(shard.compression).partition(":")[0]]
    try:
        if codec == "snappy":  # one block, which cannot be streamed
            data = file.read()
            size = _varint(data)
            if size != shard.raw_bytes or size > 22 * len(data):  # at best, 3 bytes encode 64
                raise _mismatch(file, f"claims to unpack to {size:,} bytes", f"{shard.raw_bytes:,}")
            yield pa.decompress(data, size, codec, asbytes=True)
            return
        source = io.BufferedReader(file.stream(), min(BLOCK, file.size + 1))  # type: ignore[type-var]
        with pa.CompressedInputStream(source, codec) as stream:
            while block := stream.read(min(BLOCK, shard.raw_bytes + 1)):
                yield block
    except (OSError, pa.ArrowInvalid) as error:
        raise file.bad(f"the shard cannot be unpacked as {codec} ({error}). Copy or write it again.") from None


def _varint(data: bytes) -> int:
    value = 0
    for place, byte in enumerate(data[:5]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return value


def _digest(file: File, name: str) -> str:
    module = import_extra("xxhash", "mds", f"Checking {name} hashes") if name.startswith("xxh") else hashlib
    if name not in module.algorithms_available or not hasattr(module, name) or name.startswith("shake"):
        raise RecipeError(f"{file.path}: the hash {name!r} is not one that MDS uses. Name another.")
    digest = getattr(module, name)()
    for start in range(0, file.size, BLOCK):
        digest.update(file.read(start, min(BLOCK, file.size - start)))
    return str(digest.hexdigest())
