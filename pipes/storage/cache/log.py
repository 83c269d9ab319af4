"""Defines the format of a cache entry: a header, then (start, length, checksum) records, each before its bytes.

Checksumming every read would cost more than the read. Instead, a finished write *seals* the file: it sets
the modification time to a date in the past that is computed from the inode and the size. Any other write
or truncation, or a kill half-way, leaves another time, which one `fstat` shows. Checksums are verified only
for a file whose seal is broken, or that was last checked before the machine rebooted.
"""

import functools
import hashlib
import os
import struct
import subprocess
import zlib
from collections.abc import Iterator

HEADER = struct.Struct("<8s8s")  # a random id that distinguishes it from an evicted file, and `boot()`
RECORD = struct.Struct("<QQI")

_BLOCK = 1 << 20
_YEAR_1981 = 347_155_200


@functools.cache
def boot() -> bytes:
    """Return an id that changes with each reboot, after which writes that never reached the disk may be missing."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            text = file.read()
    except OSError:
        text = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.boottime"], capture_output=True).stdout
    return hashlib.blake2b(text, digest_size=8).digest()


def _seal_time(status: os.stat_result) -> int:
    # Even seconds, which every file system can store.
    return _YEAR_1981 + 2 * ((status.st_ino * 2_654_435_761 + status.st_size) % 268_435_399)


def is_sealed(status: os.stat_result) -> bool:
    return status.st_mtime == _seal_time(status)


def seal(descriptor: int) -> None:
    """Seal the entry. This also marks it as used: the kernel sets `st_ctime`, which eviction sorts by."""
    status = os.fstat(descriptor)
    os.utime(descriptor, (status.st_atime, _seal_time(status)))


def first_checksum(name: str, start: int) -> int:
    """Return a checksum's initial value. It depends on the entry and offset, so misplaced bytes fail too."""
    return zlib.crc32(f"{name}@{start}".encode())


def write_at(descriptor: int, data: bytes | memoryview, position: int) -> None:
    view = memoryview(data)
    while view:
        done = os.pwrite(descriptor, view, position)
        view, position = view[done:], position + done


def records(descriptor: int, position: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield (start, length, position of the bytes, checksum) for each record from `position` on."""
    while position < size:
        start, length, checksum = RECORD.unpack(os.pread(descriptor, RECORD.size, position))
        yield start, length, position + RECORD.size, checksum
        position += RECORD.size + length


def is_intact(descriptor: int, name: str, size: int) -> bool:
    try:
        for start, length, position, expected in records(descriptor, HEADER.size, size):
            if position + length > size:
                return False
            checksum = first_checksum(name, start)
            for done in range(0, length, _BLOCK):
                data = os.pread(descriptor, min(_BLOCK, length - done), position + done)
                checksum = zlib.crc32(data, checksum)
            if checksum != expected:
                return False
    except (struct.error, OSError):
        return False
    return size > HEADER.size
