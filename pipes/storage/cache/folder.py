"""Manages the cache's folder: its size limit, its running total of bytes, and eviction.

Processes coordinate through `flock`, which the kernel releases when its holder dies, so a kill leaves no stale lock.
"""

import errno
import fcntl
import math
import os
import re
import shutil
import time
from contextlib import suppress

from ...errors import RecipeError, StorageError
from .. import paths

DEFAULT_LIMIT = "50GB"
RECOUNT_SECONDS = 600  # after a crash the running total is only an estimate, so it is recounted periodically
CREATE_TRIES = 100  # in case another process keeps deleting the folder
NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}  # from `flock` where it is unsupported

MAPPED = ".table"

_ENTRY = re.compile(r"[0-9a-f]{32}\.(entry|table)")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def parse_limit(limit: object, name: str = "cache_limit") -> int:
    size = 0.0
    if isinstance(limit, int | float) and not isinstance(limit, bool):
        size = limit
    elif isinstance(limit, str) and (match := _SIZE.fullmatch(limit)):
        size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgtp".index((match[2] or " ").lower())
    if not 1 <= size < math.inf:
        raise RecipeError(f"{name} is {limit!r}. Give a number of bytes above 0, or a size like '50GB' or '512MiB'.")
    return round(size)


def default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "latentpipes")


def remove(path: str, descriptor: int) -> None:
    """Delete a locked entry. Truncating it frees its space even while other processes have it open."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    if not path.endswith(MAPPED):
        os.ftruncate(descriptor, 0)


def release(descriptor: int) -> None:
    with suppress(OSError):  # then it was never locked
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a forked child may hold a copy
    os.close(descriptor)


class Cache:
    """A cache folder with a size limit. Nothing is created on disk until the first entry is written."""

    def __init__(self, folder: paths.PathLike | None, limit: int | str | None) -> None:
        if not isinstance(folder, str | os.PathLike | None) or folder == "":
            raise RecipeError(f"cache_dir is {folder!r}. Give the path of a folder.")
        self.root = paths.normalize(folder or os.environ.get("LATENTPIPES_CACHE_DIR") or default_folder())
        if paths.is_url(self.root):
            raise RecipeError(f"cache_dir is {paths.redact(self.root)}. Give a folder on a local disk.")
        self.limit = parse_limit(DEFAULT_LIMIT if limit is None else limit)
        # Each user has a separate folder, because entries hold data that was read with that user's credentials.
        self.folder = f"{self.root}/latentpipes-v1-{os.getuid()}"

    def create(self, path: str) -> int:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        for _ in range(CREATE_TRIES):
            with suppress(FileNotFoundError):
                return os.open(path, flags, 0o600)
            with suppress(FileNotFoundError, FileExistsError):
                os.makedirs(self.folder, 0o700)
        return os.open(path, flags, 0o600)

    def require_room(self, size: int, what: str) -> None:
        if size > self.limit:
            raise RecipeError(
                f"cache_limit is {self.limit:,} bytes, and {what} needs {size:,} at once. "
                f"Raise cache_limit to '{math.ceil(size / 1e6)}MB' or more."
            )

    def failure(self, error: OSError) -> StorageError:
        if error.errno in NO_LOCKS:
            return StorageError(
                f"cannot use the cache in {self.root}: its file system has no file locks (flock), as on some Lustre, "
                "NFS and FUSE mounts. Set cache_dir (or LATENTPIPES_CACHE_DIR) to a folder on a local disk."
            )
        return StorageError(
            f"cannot use the cache in {self.root}: {error.strerror}. Free some space there, or set "
            "cache_dir (or LATENTPIPES_CACHE_DIR) to a folder that this user can write to."
        )

    def grow(self, descriptor: int, size: int, force: bool = False) -> bool:
        """Extend a locked entry to `size` bytes, evicting others first. Return False if it does not fit."""
        more = size - os.fstat(descriptor).st_size
        if size > self.limit and not force:
            return False
        account = self.create(f"{self.folder}/account")
        try:
            fcntl.flock(account, fcntl.LOCK_EX)
            match = re.fullmatch(rb" *(\d+) +(\d+)", os.pread(account, 40, 0))
            total, counted = (int(match[1]), int(match[2])) if match else (0, 0)
            free = shutil.disk_usage(account).free  # by descriptor: the folder may be gone
            if total + more > self.limit or more > free or time.time() - counted > RECOUNT_SECONDS:
                total, counted = self._evict(more, free), int(time.time())
            fits = force or total + more <= self.limit
            os.pwrite(account, b"%20d%20d" % (total + more * fits, counted), 0)
            if fits:
                os.ftruncate(descriptor, size)  # under the lock, so that the next count sees it
            return fits
        finally:
            release(account)

    def _evict(self, more: int, free: int) -> int:
        """Delete the least recently used entries until `more` bytes fit, and return the bytes that remain."""
        entries = []
        with suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            for item in listing:
                if _ENTRY.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = item.stat()
                        entries.append((status.st_ctime_ns, status.st_size, item.path))
        total = sum(size for _, size, _ in entries)
        goal = min(self.limit, total + free) - more
        if total <= goal:
            return total
        # Evict a few extra small entries, so that a folder of a million files is not scanned for every new one.
        floor = goal - self.limit // 50
        for _, size, path in sorted(entries):
            if total <= goal and (total - size < floor or size > self.limit // 1000):
                break
            with suppress(FileNotFoundError, BlockingIOError):  # gone, or in use
                descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.fstat(descriptor).st_nlink:
                        remove(path, descriptor)
                    total -= size
                finally:
                    release(descriptor)
        return total
