"""Reads from any other fsspec file system. Its reads report no version, so each is followed by an `info` call."""

import asyncio
import importlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, TypeVar

from ...errors import MissingPackageError, RecipeError
from .driver import Driver, FileInfo, HttpStatusError, Page, Reply, one_chunk, plain_etag
from .loop import MAX_REQUESTS

T = TypeVar("T")

# The fields in which file systems report a version, the most reliable first.
_VERSIONS = (
    "generation",
    "etag",
    "ETag",
    "blob_id",
    "mtime",
    "last_modified",
    "modify",
    "updated",
    "created",
)


class FsspecDriver(Driver):
    def __init__(self, url: str, options: dict[str, Any], by_size: bool) -> None:
        import fsspec.asyn

        if fsspec.asyn.iothread[0] and not fsspec.asyn.iothread[0].is_alive():
            fsspec.asyn.reset_lock()  # after a fork, an older fsspec would wait for its parent's thread for ever
        self._by_size = by_size
        scheme = url.partition("://")[0]
        try:
            kind = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise MissingPackageError(f"Reading {scheme}:// URLs needs another package: {error}") from None
        except ValueError:
            raise RecipeError(f"fsspec knows no storage called {scheme}://. Correct the URL.") from None
        from_url = kind._get_kwargs_from_urls(url)  # noqa: SLF001  # part of the interface of every file system
        self._system = kind(**from_url | options | {"skip_instance_cache": True})
        self._dropped: tuple[type[Exception], ...] = ()  # a client's own errors for a lost connection
        if kind.__module__.startswith("adlfs"):
            azure = importlib.import_module("azure.core.exceptions")
            self._dropped = azure.ServiceRequestError, azure.ServiceResponseError, azure.IncompleteReadError
        # Blocking file systems, such as FTP, tend to have one connection and no lock.
        self._threads = ThreadPoolExecutor(MAX_REQUESTS // 2 if kind.async_impl else 1)

    async def _call(self, function: Callable[..., T], url: str, *arguments: int) -> T:
        path = self._system._strip_protocol(url)  # noqa: SLF001  # likewise
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, path, *arguments)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise HttpStatusError(404) from None
        except PermissionError:
            raise HttpStatusError(403) from None
        except Exception as error:
            if isinstance(error, self._dropped) or isinstance(error.__cause__, self._dropped):
                raise ConnectionError(error) from None
            for name in ("status", "status_code", "code"):
                if isinstance(status := getattr(error, name, None), int) and 400 <= status < 600:
                    raise HttpStatusError(status) from None
            raise

    def _stat(self, path: str) -> FileInfo:
        self._system.invalidate_cache()
        details = self._system.info(path)
        if details["type"] == "directory":
            raise IsADirectoryError
        return FileInfo(int(details["size"]), "") if self._by_size else _info(details)

    def _read(self, path: str, start: int, end: int) -> tuple[FileInfo, bytes]:
        # A read from the start may be the first, with no earlier version to compare with.
        before = None if start else self._stat(path)
        end = min(end, before.size) if before else end
        data = self._system.cat_file(path, start=start, end=end) if end else b""
        after = self._stat(path)
        if before not in (None, after):
            raise OSError("the file changed during the request")
        return after, data

    @asynccontextmanager
    async def get(self, url: str, start: int, end: int) -> AsyncIterator[Reply]:
        info, data = await self._call(self._read, url, start, end)
        yield Reply(info, start, one_chunk(data))

    def _list(self, path: str) -> Page:
        page = Page({}, [])
        for details in self._system.ls(path, detail=True):
            full = details["name"].strip("/")
            if full == path.strip("/"):  # a file lists itself
                continue
            if details["type"] == "directory":
                page.folders.append(full.rpartition("/")[2])
            else:
                page.files[full.rpartition("/")[2]] = _info(details) if details["type"] == "file" else None
        return page

    async def list(self, url: str, token: str | None) -> Page:
        return await self._call(self._list, url)


def _info(details: dict[str, Any]) -> FileInfo:
    version = next((details[name] for name in _VERSIONS if details.get(name)), "")
    text = str(version.timestamp() if isinstance(version, datetime) else version)
    return FileInfo(int(details["size"]), plain_etag(text))
