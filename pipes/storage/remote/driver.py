"""Defines what each kind of remote storage provides: one attempt to read a range, and one to list a folder.

We maintain these drivers instead of using obstore, because obstore 0.12 hangs in a child process that is forked after
the parent has used it. A loader does exactly that: it lists files, and then forks its workers.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple


class FileInfo(NamedTuple):
    size: int  # -1 if the reply does not include it
    version: str  # empty if the server gives none
    ranged: bool = True


class Reply(NamedTuple):
    info: FileInfo
    start: int  # the offset of the first byte in `chunks`: 0 if the server ignored the range
    chunks: AsyncIterator[bytes]


class Page(NamedTuple):
    files: dict[str, FileInfo | None]
    folders: list[str]
    next: str | None = None


class HttpStatusError(Exception):
    """A request failed with this HTTP status, or with an error that is equivalent to it."""

    def __init__(self, status: int, detail: str = "", retry_after: str = "", retryable: bool = False) -> None:
        super().__init__(f"status {status} {detail}".strip())
        self.status = status
        self.retry_after = int(retry_after) if retry_after.isdecimal() else 0
        self.retryable = retryable or status in (408, 429) or status >= 500


class Driver(ABC):
    """The interface to one kind of storage. Any thread may create it; its coroutines run on the event loop."""

    transient: tuple[type[BaseException], ...] = (OSError,)  # the errors to retry
    permanent: tuple[type[BaseException], ...] = ()  # subclasses of those that are not retried
    immutable = False  # whether a URL always gives the same bytes, whatever version its replies name

    @abstractmethod
    def get(self, url: str, start: int, end: int) -> AbstractAsyncContextManager[Reply]:
        """Request a range. `end` may be past the object's end; if `start` is, this raises status 416."""

    @abstractmethod
    async def list(self, url: str, token: str | None) -> Page | None:
        """Return one page of a folder's listing, or None if the server does not list it."""

    async def close(self) -> None:  # noqa: B027
        pass


async def one_chunk(data: bytes) -> AsyncIterator[bytes]:
    yield data


def bucket_page(prefix: str, objects: dict[str, FileInfo | None], prefixes: list[str], token: str | None) -> Page:
    """Convert an object store's listing to names below `prefix`, without the empty marker of a console's folder."""
    files = {key[len(prefix) :]: info for key, info in objects.items() if key != prefix}
    folders = [key[len(prefix) : -1] for key in prefixes]
    return Page(files, [name for name in folders if name], token)


def plain_etag(etag: str) -> str:
    """Strip the quotes and the weak marker from an ETag, because listings, replies and CDNs differ in these."""
    return etag.removeprefix("W/").strip('"')


def parse_range(header: str) -> tuple[int, int]:
    """Return the first offset and the object's size from a header such as `bytes 10-19/500`."""
    first, size = header.removeprefix("bytes").strip().partition("-")[0], header.rpartition("/")[2]
    if not (first.isdecimal() and size.isdecimal()):
        raise ValueError(f"the server's Content-Range, {header!r}, does not give a start and a size")
    return int(first), int(size)
