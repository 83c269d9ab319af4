"""Sends requests through the drivers, with retries, version checks, and errors that contain no credentials."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from ...errors import PipeError, RecipeError, SampleError, StorageError, warn
from .. import paths
from ..counters import IO_COUNTERS
from ..file import FileChangedError, changed_file_error, missing_file_error
from ..threads import keyed_lock
from . import loop
from .credentials import Credentials
from .driver import Driver, FileInfo, HttpStatusError, Page, Reply
from .driver_fsspec import FsspecDriver
from .driver_gcs import GcsDriver
from .driver_http import HttpDriver
from .driver_hub import HubDriver, HubPath, is_hub
from .driver_s3 import S3Driver

T = TypeVar("T")

PAUSES = (0.1, 0.5, 1, 2, 4, 8, 16)  # seconds before each retry, at most
LONGEST_WAIT = 310  # seconds that a server may ask us to wait; rate limits often use five-minute windows
WARN_WAIT = 30  # a longer wait gets a warning


class AccessDeniedError(StorageError):
    """The server returned status 403, which some also do for a missing file or a folder without an index page."""


class Client:
    """The sender of all requests of one storage. In its methods, `url` goes to the driver and `shown` into errors."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self._key = repr(credentials.given)
        self.commits: dict[HubPath, str] = {}  # the commit that each Hub revision resolved to at first use

    def connect(self, url: str) -> tuple[Driver, str]:
        """Return the driver and the URL to give it. The first call blocks, so make it outside the event loop."""
        driver = self._driver(url)
        if not isinstance(driver, HubDriver):
            return driver, url
        at = HubPath.parse(url)
        if (root := at._replace(path="")) not in self.commits:
            with keyed_lock((self, root)):
                if root not in self.commits:
                    ask = self._retry(driver, lambda: driver.commit(root), url, paths.shown(url))
                    self.commits[root] = loop.current().run(ask)
        return driver, str(at._replace(revision=self.commits[root]))

    def _driver(self, url: str, redirected: bool = False) -> Driver:
        scheme, _, rest = url.partition("://")
        host, drivers = rest.partition("/")[0], loop.current().drivers
        options = self.credentials.options_for(url, redirected)
        key = "web" if paths.is_web(url) else f"{scheme}://{host}", f"{self._key} {options}"
        if key in drivers:
            return drivers[key]
        with keyed_lock(key):
            try:
                if key not in drivers:
                    drivers[key] = self._new_driver(url, scheme, host, options)
                return drivers[key]
            except (PipeError, MemoryError):
                raise
            except Exception as error:
                cause = self._describe(error, url)
        raise StorageError(f"cannot connect to {paths.shown(url)}: {cause}. Check the URL and storage_options.")

    def _new_driver(self, url: str, scheme: str, host: str, options: dict[str, Any]) -> Driver:
        driver_for = partial(self._driver, redirected=True)
        options.pop("compare", None)
        if paths.is_web(url):
            return HttpDriver(options, driver_for)
        if scheme in ("s3", "s3a"):
            return S3Driver(host, options)
        if scheme in ("gs", "gcs"):
            return GcsDriver(options, driver_for)
        return HubDriver(options, driver_for) if is_hub(url) else FsspecDriver(url, options, self._by_size(url))

    def _by_size(self, url: str) -> bool:
        """Return whether to ignore versions, as is needed when each replica of a server reports a different one."""
        compare = self.credentials.options_for(url).get("compare", "version")
        if compare not in ("version", "size"):
            raise RecipeError(f"storage_options has compare={compare!r}. Give 'version' or 'size'.")
        return bool(compare == "size")

    def endpoint(self, url: str) -> str:
        """Return the endpoint of `url`, which distinguishes servers that have a bucket of the same name."""
        options = self.credentials.options_for(url)
        endpoint = options.get("endpoint_url") or options.get("endpoint") or options.get("account_name")
        return str(endpoint or options.get("client_kwargs", {}).get("endpoint_url", ""))

    def probe(self, url: str, shown: str, max_bytes: int) -> tuple[FileInfo, bytes]:
        """Fetch the object's size and version, and up to `max_bytes` bytes from its start, in one request."""
        driver, url = self.connect(url)

        async def attempt() -> tuple[FileInfo, bytes]:
            try:
                async with driver.get(url, 0, max_bytes) as reply:
                    info, data, size = reply.info, bytearray(), 0
                    if not info.ranged and info.size > max_bytes:
                        return info, b""
                    async for chunk in reply.chunks:
                        IO_COUNTERS.fetched += len(chunk)
                        size += len(chunk)
                        data += chunk[: max_bytes - len(data)]
            except HttpStatusError as error:
                if error.status == 416:  # the object is empty
                    return FileInfo(0, ""), b""
                raise
            if reply.start or size < min(info.size, max_bytes):
                raise ConnectionError("the reply was cut short")
            if info.size < 0 and info.ranged and size >= max_bytes:
                raise ValueError("the server sent a range without a Content-Range, so the size is unknown")
            return info if info.size >= 0 else info._replace(size=size), bytes(data)

        info, data = loop.current().run(self._retry(driver, attempt, url, shown))
        return info._replace(version="") if self._by_size(url) else info, data

    async def transfer(
        self, url: str, shown: str, info: FileInfo, start: int, end: int, write: Callable[[memoryview], object]
    ) -> None:
        """Pass this range of this version to `write`, in order. A retry resumes where the last attempt stopped."""
        driver, url = self.connect(url)

        async def attempt() -> None:
            nonlocal start
            while start < end:  # some servers send less than was asked for, and say so
                before = start
                async with driver.get(url, start if info.ranged else 0, end) as reply:
                    _check_version(reply, info._replace(version="") if driver.immutable else info, shown)
                    position = reply.start
                    if position > start:
                        raise ConnectionError("the server sent another range")
                    async for chunk in reply.chunks:
                        IO_COUNTERS.fetched += len(chunk)
                        if wanted := memoryview(chunk)[start - position : end - position]:
                            write(wanted)
                            start += len(wanted)
                        position += len(chunk)
                        if position > end:
                            break
                if start == before:
                    raise ConnectionError("the reply was cut short")

        await self._retry(driver, attempt, url, shown)

    def pages(self, url: str, shown: str) -> Iterator[Page]:
        """Yield the pages of a folder's listing, or nothing if the server does not list it."""
        (driver, url), token = self.connect(url), None

        async def attempt() -> Page | None:
            try:
                return await driver.list(url, token)
            except HttpStatusError as error:
                if error.status == 404:
                    return Page({}, [])
                raise

        while page := loop.current().run(self._retry(driver, attempt, url, shown)):
            if self._by_size(url):
                page.files.update({name: FileInfo(info.size, "") for name, info in page.files.items() if info})
            yield page
            if not (token := page.next):
                return

    async def _retry(self, driver: Driver, attempt: Callable[[], Awaitable[T]], url: str, shown: str) -> T:
        # Our errors are raised outside `except`, so that they do not chain the driver's error, which quotes URLs.
        for pause in (*PAUSES, None):
            try:
                async with loop.current().requests:
                    return await attempt()
            except SampleError as error:
                error.file = shown
                raise
            except (PipeError, MemoryError, ImportError):
                raise
            except HttpStatusError as error:
                status, retry_after, cause = error.status, error.retry_after, self._describe(error, url)
                retryable = error.retryable
            except Exception as error:
                status, retry_after, cause = 0, 0, self._describe(error, url)
                retryable = isinstance(error, driver.transient) and not isinstance(error, driver.permanent)
            if not retryable or (pause is None and status in (401, 403)):
                raise _final_error(status, cause, shown, self.credentials.advice(url))
            if pause is not None:
                if retry_after > WARN_WAIT:
                    server = "/".join(shown.split("/")[:3])
                    warn(f"{server} limits the rate of requests, so reading pauses for as long as it asks.")
                await asyncio.sleep(min(retry_after, LONGEST_WAIT) + pause * random.SystemRandom().uniform(0.5, 1))
        raise StorageError(
            f"{shown}: the storage still fails after {len(PAUSES) + 1} tries ({cause}). "
            "Check the server and the network, then resume."
        )

    def _describe(self, error: Exception, url: str) -> str:
        text = str(error) if isinstance(error, HttpStatusError) else f"{type(error).__name__}: {error}".rstrip(": ")
        for secret in sorted({*_strings_in(self.credentials.given), *paths.secrets(url)}, key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return paths.redact(text)


def _check_version(reply: Reply, info: FileInfo, shown: str) -> None:
    if reply.info.size not in (info.size, -1):
        raise changed_file_error(shown)
    if info.version and reply.info.version != info.version:
        raise FileChangedError(
            "the file changed while it was being read: its size is the same, but its ETag or time is not. Do not write "
            "to a dataset in use. If replicas of the server differ in these, put compare='size' in storage_options.",
            file=shown,
        )


def _final_error(status: int, cause: str, shown: str, advice: str) -> PipeError:
    if status in (404, 410):
        return missing_file_error(shown)
    if status in (412, 416):
        return changed_file_error(shown)
    if status in (401, 403):
        text = f"{shown}: access is denied ({cause}). {advice}"
        return AccessDeniedError(text) if status == 403 else StorageError(text)
    return StorageError(f"{shown}: the request failed ({cause}). Check the URL and storage_options.")


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        yield repr(value)[1:-1]
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)
