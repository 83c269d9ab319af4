"""Reads and writes the files of a ledger. Each holds JSON data and arrays, and never changes."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import MissingPackageError, PipeError, RecipeError, StorageError
from ..messages import redact
from ..output import write_file
from ..storage import Storage, paths
from .state import StateMismatch

_MAGIC = b"latentpipes ledger 1\n"
_CHECKSUM = 16  # bytes
_HEADER = len(_MAGIC) + _CHECKSUM


class LedgerEntry(NamedTuple):
    facts: Any  # JSON data
    arrays: Mapping[str, NDArray[Any]]  # of non-negative integers

    def payload(self) -> bytes:
        """Serialize the entry. The bytes are the same on every machine."""
        arrays = {
            name: x.astype(np.min_scalar_type(int(x.max(initial=0))).newbyteorder("<"), copy=False)
            for name, x in self.arrays.items()
        }
        header = json.dumps([self.facts, [[name, x.dtype.str, len(x)] for name, x in arrays.items()]])
        return b"".join([header.encode(), b"\n", *(np.ascontiguousarray(x).data for x in arrays.values())])


class Ledger:
    """A folder or URL in which a loader records each version of its data."""

    def __init__(self, root: paths.PathLike, storage: Storage) -> None:
        self.root = paths.normalize(root)
        if paths.is_web(self.root):
            raise RecipeError(f"the ledger {redact(self.root)} cannot be written to. Give a folder or a bucket's URL.")
        self._options = storage.options_for(self.root) if paths.is_url(self.root) else {}

    def has(self, name: str) -> bool:
        """Return whether the file exists and is intact."""
        return _is_intact(name, self._fetch(name))

    def add(self, entry: LedgerEntry, kind: str) -> str:
        """Write `entry` under a name that is a digest of its content, and return the name."""
        payload = entry.payload()
        self._write(name := f"{kind}-{hashlib.blake2b(payload, digest_size=8).hexdigest()}", payload)
        return name

    def write(self, name: str, entry: LedgerEntry) -> None:
        if not self.has(name):  # another rank may have written it while the entry was computed
            self._write(name, entry.payload())

    def read(self, name: str, fix: str) -> LedgerEntry:
        """Read a file. If it is missing or damaged, the error includes `fix`, which says how to recreate it."""
        data = self._fetch(name)
        if data is None or not _is_intact(name, data):
            raise StateMismatch(
                f"the state needs {redact(self._path(name))}, which is {'missing' if data is None else 'damaged'}. "
                f"Give the ledger that the run had, restore that file from a copy, or {fix}. "
                "Or pass strict=False to start the next epoch on the current data."
            )
        size = int.from_bytes(data[_HEADER : _HEADER + 8], "little")
        payload = io.BytesIO(pa.decompress(data[_HEADER + 8 :], size, "zstd", asbytes=True))
        facts, listed = json.loads(payload.readline())
        arrays = {x: np.frombuffer(payload.read(count * np.dtype(kind).itemsize), kind) for x, kind, count in listed}
        return LedgerEntry(facts, arrays)

    def _fetch(self, name: str) -> memoryview | None:
        with self._file_system(name) as (system, path):
            return memoryview(system.cat_file(path)) if system.exists(path) else None

    def _write(self, name: str, payload: bytes) -> None:
        """Write a file atomically."""
        body = len(payload).to_bytes(8, "little") + pa.compress(payload, "zstd", asbytes=True)
        data = _MAGIC + _checksum(name, body) + body
        with self._file_system(name) as (system, path):
            if not paths.is_url(self.root):
                os.makedirs(self.root, exist_ok=True)
                write_file(path, data)
            elif system.async_impl:  # an object store, which has no folders and shows no part of an upload
                system.pipe_file(path, data)
            else:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
                system.pipe_file(partial := f"{path}.{os.urandom(6).hex()}.partial", data)
                system.mv(partial, path)

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}.ledger"

    @contextmanager
    def _file_system(self, name: str) -> Iterator[tuple[Any, str]]:
        import fsspec

        try:
            if paths.is_url(path := self._path(name)):
                system, path = fsspec.core.url_to_fs(path, **self._options)
            else:  # fsspec would read "::" in a folder's name as a chain of file systems
                system = fsspec.filesystem("file")
            system.invalidate_cache()
            yield system, path
        except PipeError:
            raise
        except ImportError as error:
            raise MissingPackageError(f"The ledger {redact(self.root)} needs another package: {error}") from None
        except Exception as error:  # each file system raises different errors
            raise StorageError(
                redact(
                    f"the ledger {self.root} cannot be used: {error!r}. Every rank must be able to read and write it."
                )
            ) from error


def _is_intact(name: str, data: memoryview | None) -> bool:
    return data is not None and data[:_HEADER] == _MAGIC + _checksum(name, data[_HEADER:])


def _checksum(name: str, body: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(body)
    return digest.digest()[:_CHECKSUM]
