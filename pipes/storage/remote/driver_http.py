"""Web servers, through aiohttp. Folders are listed from their index pages."""

import asyncio
import base64
import gzip
import html
import json
import re
import zlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from ...errors import RecipeError, SampleError
from ...extras import import_extra
from ...messages import suggest
from .driver import (
    CONNECT_SECONDS,
    MAX_REQUESTS,
    SILENCE_SECONDS,
    Driver,
    Info,
    Page,
    Refusal,
    Reply,
    one_chunk,
    parse_range,
    plain_etag,
)

# As in fsspec's HTTP file system: `client_kwargs` go to the session, and the rest with each request.
OPTIONS = ("client_kwargs", "headers", "cookies", "auth", "params", "proxy", "proxy_auth", "ssl", "timeout")

_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)
_RATE_LIMIT = re.compile(r"\br=0\s*;\s*t=(\d+)")  # none remain, for this many seconds


class HttpDriver(Driver):
    """Takes URLs as they go on the wire: see `paths.wire_urls`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._aiohttp = import_extra("aiohttp", "http", "Reading from a web server")
        self._url = import_extra("yarl", "http", "Reading from a web server").URL
        for name in options.keys() - OPTIONS:
            raise RecipeError(
                f"storage_options has {name!r}, which web servers do not take. {suggest(name, OPTIONS)} "
                "Options for another storage go under its name: {'s3': {...}}."
            )
        self._client_options = options.pop("client_kwargs", {})
        self._headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        self._options = options
        self._session: Any = None
        self._proxies: dict[tuple[str, str], dict[str, str]] = {}
        self.transient = (OSError, self._aiohttp.ClientError, json.JSONDecodeError)
        self.permanent = (
            self._aiohttp.ClientSSLError,
            self._aiohttp.InvalidURL,
            self._aiohttp.TooManyRedirects,
        )

    def _proxy(self, url: str) -> dict[str, str]:
        """From the environment. aiohttp's `trust_env` would also send logins from .netrc, and slows each request."""
        scheme, host = key = urlsplit(url)[:2]
        if key not in self._proxies:
            proxy = getproxies().get(scheme)
            if not proxy or proxy_bypass(host) or self._client_options.keys() & {"trust_env", "proxy"}:
                self._proxies[key] = {}
            else:
                self._proxies[key] = {"proxy": proxy if "://" in proxy else f"http://{proxy}"}
        return self._proxies[key]

    @asynccontextmanager
    async def _request(self, url: str, headers: dict[str, str], method: str = "GET") -> AsyncIterator[Any]:
        """A GET follows redirects, and a HEAD gives them."""
        if self._session is None:
            timeout = self._aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
            self._session = self._aiohttp.ClientSession(
                connector=self._aiohttp.TCPConnector(limit=MAX_REQUESTS),
                **{"timeout": timeout, "auto_decompress": False, **self._client_options},
            )
        if match := re.match(r"(\w+://)([^/]*)@(.*)", url):
            url, login = match[1] + match[3], unquote(match[2] if ":" in match[2] else match[2] + ":")
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        options = {**self._proxy(url), **self._options, "allow_redirects": method == "GET"}
        address = self._url(url, encoded=True)
        async with self._session.request(method, address, headers=self._headers | headers, **options) as response:
            if response.status not in (200, 206) and not (method == "HEAD" and response.status < 400):
                if response.content.is_eof():  # a short page: reading it keeps the connection
                    await response.read()
                limit = _RATE_LIMIT.search(response.headers.get("RateLimit", ""))
                wait = str(int(limit[1]) + 1) if limit else response.headers.get("Retry-After", "")  # t is rounded
                raise Refusal(response.status, response.reason or "", wait)
            yield response

    def _is_packed(self, response: Any) -> bool:
        """Some servers store a file packed, and send it so whatever was asked for."""
        encoding = response.headers.get("Content-Encoding", "").lower()
        return encoding in ("gzip", "x-gzip") and not self._session.auto_decompress

    async def _body(self, response: Any) -> bytes:
        data: bytes = await response.read()
        try:
            return await asyncio.to_thread(gzip.decompress, data) if self._is_packed(response) else data
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise SampleError(f"it is served as gzip, and does not unpack ({error}). Upload it again.") from None

    def _version(self, response: Any) -> str:
        return plain_etag(response.headers.get("ETag", "")) or response.headers.get("Last-Modified", "")

    def get(self, url: str, start: int, end: int) -> AbstractAsyncContextManager[Reply]:
        return self._range(url, {}, start, end, urlsplit(url).path)

    @asynccontextmanager
    async def _range(self, url: str, login: dict[str, str], start: int, end: int, name: str) -> AsyncIterator[Reply]:
        async with self._request(url, login | {"Range": f"bytes={start}-{end - 1}"}) as response:
            headers, ranged = response.headers, response.status == 206
            if response.history and response.url.path.endswith("/"):
                raise Refusal(404)  # a folder, sent on to its index page
            # For a .gz file the header only describes the file, whose reader unpacks it.
            if not self._is_packed(response) or name.lower().endswith((".gz", ".tgz")):
                first, size = (start, -1) if ranged else (0, int(headers.get("Content-Length", -1)))
                if ranged and "Content-Range" in headers:
                    first, size = parse_range(headers["Content-Range"])
                yield Reply(Info(size, self._version(response), ranged), first, response.content.iter_any())
                return
            if not ranged:
                yield await self._unpacked(response)
                return
        async with self._request(url, dict(login)) as response:  # a range of packed bytes is of no use
            yield await self._unpacked(response)

    async def _unpacked(self, response: Any) -> Reply:
        data = await self._body(response)
        return Reply(Info(len(data), self._version(response), ranged=False), 0, one_chunk(data))

    async def list(self, url: str, token: str | None) -> Page | None:
        path, mark, query = url.partition("?")
        try:
            async with self._request(f"{path}/{mark}{query}", {}) as response:
                if response.content_type not in ("text/html", "application/xhtml+xml"):
                    return None
                text = (await self._body(response)).decode(errors="replace")
                return parse_index(text, str(response.url))
        except Refusal as refusal:
            if refusal.status in (400, 404, 405, 410, 501):
                return None
            raise

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()


def parse_index(text: str, url: str) -> Page | None:
    """The links that lead one level down. A page without any may well be no index at all."""
    here = urlsplit(url)
    prefix = unquote(here.path, errors="surrogateescape").rstrip("/") + "/"
    files: dict[str, Info | None] = {}
    folders = set()
    for match in _LINK.finditer(text):
        try:
            link = urlsplit(urljoin(url, html.unescape(match[1] or match[2] or match[3] or "")))
        except ValueError:
            continue
        path = unquote(link.path, errors="surrogateescape")
        name, slash, deeper = path.removeprefix(prefix).partition("/")
        if link.netloc == here.netloc and path.startswith(prefix) and name and not deeper:
            if slash:
                folders.add(name)
            else:
                files[name] = None
    for name in folders:
        files.pop(name, None)
    return Page(files, list(folders)) if files or folders else None
