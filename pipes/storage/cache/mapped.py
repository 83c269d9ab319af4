"""Stores Arrow tables in the cache, so that a machine's processes memory-map one copy.

They are written whole and renamed, and only ever unlinked: a mapped file that shrinks would kill its readers.
"""

import fcntl
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import pyarrow as pa

from .folder import MAPPED, Cache


class MappedTable:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.data = pa.ipc.open_file(pa.py_buffer(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ))).read_all()
        self.data.validate()

    def can_be_sent(self) -> bool:
        """Return whether the descriptor can be pickled now, which is only while a worker is being spawned."""
        return get_spawning_popen() is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self._descriptor),)


def _received(descriptor: Any) -> pa.Table:
    return MappedTable(descriptor.detach()).data


def open_table(cache: Cache, name: str) -> MappedTable | None:
    """Map the table called `name`, or return None if it is absent or damaged."""
    with suppress(OSError, ValueError, pa.ArrowException):
        table = MappedTable(descriptor := os.open(f"{cache.folder}/{name}{MAPPED}", os.O_RDONLY | os.O_NOFOLLOW))
        os.fchmod(descriptor, 0o600)  # which marks it as used
        return table
    return None


def write_table(cache: Cache, name: str, data: pa.Table) -> None:
    """Store a table under `name`, if the limit and the disk allow."""
    partial = f"{cache.folder}/{os.urandom(16).hex()}{MAPPED}"  # evictable, in case this process is killed
    with suppress(OSError), ExitStack() as stack:
        file = stack.enter_context(open(cache.create(partial), "wb"))
        stack.callback(Path(partial).unlink, missing_ok=True)
        if cache.grow(file.fileno(), data.nbytes):
            with pa.ipc.new_file(file, data.schema) as writer:
                writer.write_table(data)
            file.truncate()
            os.fsync(file.fileno())
            os.replace(partial, f"{cache.folder}/{name}{MAPPED}")


@contextmanager
def first_on_machine(name: str) -> Iterator[None]:
    """Let the first process run the block at once. Those that arrive meanwhile wait for it, and then run together."""
    path, byte = f"{tempfile.gettempdir()}/latentpipes-{os.getuid()}.lock", int(name[:8], 16)
    with ExitStack() as stack:
        with suppress(OSError):  # without the lock, each does the work
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.getuid():
                try:
                    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                except (BlockingIOError, PermissionError):
                    fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, byte)
                    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)
        yield
