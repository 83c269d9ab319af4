"""One version of a remote object, straight from the network, and many ranges of many at once."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import BinaryIO

from ...errors import SampleError
from ..cache.range_index import Span
from ..file import WHOLE, File
from . import loop
from .byte_ranges import ByteRanges, merge
from .client import Changed, Client
from .driver import Info


class NetworkFile(File):
    """Keeps nothing: every read is a request."""

    def __init__(self, client: Client, url: str, shown: str, info: Info, stamp: str) -> None:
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

    def pour(self, out: BinaryIO) -> None:
        """All of it in one request, without holding it in memory."""
        self.connect()
        loop.current().run(self.transfer(0, self.size, out.write))

    def connect(self) -> None:
        self._client.connect(self._url)

    async def transfer(self, start: int, end: int, write: Callable[[memoryview], object]) -> None:
        try:
            await self._client.transfer(self._url, self.path, self.info, start, end, write)
        except Changed as error:
            self.outdated = True
            raise self.bad(error.cause) from None


def download(wanted: Mapping[NetworkFile, Iterable[Span]]) -> dict[NetworkFile, ByteRanges | SampleError]:
    """All of it at once. A bad file fails alone; an outage ends everything."""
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
