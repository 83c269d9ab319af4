"""Downloads byte ranges of remote objects concurrently, without any caching."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import BinaryIO

from ...errors import SampleError
from ..cache.range_index import Span
from ..file import WHOLE, File, FileChangedError
from . import loop
from .byte_ranges import ByteRanges, merge
from .client import Client
from .driver import FileInfo


class NetworkFile(File):
    """One version of a remote object, for which every read is a request."""

    def __init__(self, client: Client, url: str, shown: str, info: FileInfo, stamp: str) -> None:
        super().__init__(shown, info.size, stamp)
        self._client, self._url, self.info = client, url, info
        self.outdated = False

    @property
    def identity(self) -> str:
        return hashlib.sha256(ascii((self._client.endpoint(self._url), self._url, self.stamp)).encode()).hexdigest()

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check_range(offset, len(target))
        target[:] = self.download([(offset, offset + len(target))]).data[0]

    def download(self, spans: Iterable[Span]) -> ByteRanges:
        result = download({self: spans})[self]
        if isinstance(result, SampleError):
            raise result
        return result

    def download_to(self, out: BinaryIO) -> None:
        """Stream the whole object to `out` in one request, without holding it in memory."""
        self.connect()
        loop.current().run(self.transfer(0, self.size, out.write))

    def connect(self) -> None:
        self._client.connect(self._url)

    async def transfer(self, start: int, end: int, write: Callable[[memoryview], object]) -> None:
        try:
            await self._client.transfer(self._url, self.path, self.info, start, end, write)
        except FileChangedError as error:
            self.outdated = True
            raise self.bad(error.cause) from None


def download(wanted: Mapping[NetworkFile, Iterable[Span]]) -> dict[NetworkFile, ByteRanges | SampleError]:
    """Download all ranges concurrently. A bad file gets its error as its result, and an outage raises."""
    results: dict[NetworkFile, ByteRanges | SampleError] = {}
    requests = []
    for file, spans in merge(wanted).items():
        file.connect()
        results[file] = pieces = ByteRanges()
        for start, end in spans:
            data = memoryview(bytearray(end - start))
            pieces.add(start, data)
            step = WHOLE if file.info.ranged else len(data)
            requests += [(file, start + at, data[at : at + step]) for at in range(0, len(data), step)]

    async def request(file: NetworkFile, start: int, target: memoryview) -> None:
        def write(chunk: memoryview) -> None:
            nonlocal target
            target[: len(chunk)], target = chunk, target[len(chunk) :]

        try:
            await file.transfer(start, start + len(target), write)
        except SampleError as error:
            results[file] = error

    async def all_requests() -> None:
        tasks = [asyncio.ensure_future(request(*arguments)) for arguments in requests]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    if requests:
        loop.current().run(all_requests())
    return results
