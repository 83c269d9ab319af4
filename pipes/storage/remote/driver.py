"""What a kind of remote storage has to provide: one try at a range, and one at a listing."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

MAX_REQUESTS = 128  # in flight from one process, and the size of each connection pool
CONNECT_SECONDS = 15
SILENCE_SECONDS = 30  # without a byte; a long download is no timeout


class Info(NamedTuple):
    size: int  # -1 in a reply that does not say
    version: str  # empty if the server gives none
    ranged: bool = True


class Reply(NamedTuple):
    info: Info
    start: int  # of the first byte in `chunks`: 0 if the server ignored the range
    chunks: AsyncIterator[bytes]


class Page(NamedTuple):
    files: dict[str, Info | None]
    folders: list[str]
    next: str | None = None


class HttpStatusError(Exception):
    """An HTTP status, or the nearest to what happened. `again` says whether another try may succeed."""

    def __init__(self, status: int, detail: str = "", retry_after: str = "", again: bool = False) -> None:
        super().__init__(f"status {status} {detail}".strip())
        self.status = status
        self.retry_after = int(retry_after) if retry_after.isdecimal() else 0
        self.again = again or status in (408, 429) or status >= 500


class Driver(ABC):
    """Made in any thread; its coroutines run on the process's event loop."""

    transient: tuple[type[BaseException], ...] = (OSError,)  # worth another try
    permanent: tuple[type[BaseException], ...] = ()  # exceptions to those
    immutable = False  # whether a URL always gives the same bytes, whatever version its replies name

    @abstractmethod
    def get(self, url: str, start: int, end: int) -> AbstractAsyncContextManager[Reply]:
        """`end` may lie beyond the object's. A `start` that does is a `HttpStatusError` with status 416."""

    @abstractmethod
    async def list(self, url: str, token: str | None) -> Page | None:
        """None if the server does not say what is in this folder."""

    async def close(self) -> None:  # noqa: B027
        pass


async def one_chunk(data: bytes) -> AsyncIterator[bytes]:
    yield data


def plain_etag(etag: str) -> str:
    """Listings, replies and CDNs differ in whether they quote an ETag and mark it as weak."""
    return etag.removeprefix("W/").strip('"')


def parse_range(header: str) -> tuple[int, int]:
    """The first byte and the object's size, from `bytes 10-19/500`."""
    first, size = header.removeprefix("bytes").strip().partition("-")[0], header.rpartition("/")[2]
    if not (first.isdecimal() and size.isdecimal()):
        raise ValueError(f"the server's Content-Range, {header!r}, does not give a start and a size")
    return int(first), int(size)
