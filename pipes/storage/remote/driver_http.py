"""Reads from web servers through aiohttp, and lists folders by parsing their index pages."""

import asyncio
import base64
import gzip
import html
import json
import re
import string
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from ...errors import RecipeError, SampleError
from ...extras import import_extra
from ...messages import suggest
from .credentials import is_same_server
from .driver import Driver, FileInfo, HttpStatusError, Page, Reply, one_chunk, parse_range, plain_etag
from .loop import CONNECT_SECONDS, MAX_REQUESTS, READ_SECONDS

# As in fsspec's HTTP file system: `client_kwargs` go to the session, and the rest with each request.
OPTIONS = ("client_kwargs", "headers", "cookies", "auth", "params", "proxy", "proxy_auth", "ssl", "timeout")
MAX_REDIRECTS = 10

DriverForUrl = Callable[[str], Any]  # returns the `HttpDriver` for the other server that a redirect leads to

_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)
_RATE_LIMIT = re.compile(r"\br=0\s*;\s*t=(\d+)")  # no requests remain for this many seconds


class HttpDriver(Driver):
    """The driver for web servers. It takes percent-encoded URLs, as `paths.wire_urls` returns them."""

    def __init__(self, options: dict[str, Any], driver_for: DriverForUrl) -> None:
        self._driver_for = driver_for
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
        self.permanent = (self._aiohttp.ClientSSLError, self._aiohttp.InvalidURL)

    def _proxy(self, url: str) -> dict[str, str]:
        """Return the environment's proxy. aiohttp's `trust_env` would also send .netrc logins, and is slower."""
        scheme, host = key = urlsplit(url)[:2]
        if key not in self._proxies:
            proxy = getproxies().get(scheme)
            if not proxy or proxy_bypass(host) or self._client_options.keys() & {"trust_env", "proxy"}:
                self._proxies[key] = {}
            else:
                self._proxies[key] = {"proxy": proxy if "://" in proxy else f"http://{proxy}"}
        return self._proxies[key]

    def send(self, method: str, url: str, headers: dict[str, str], is_first: bool) -> Any:
        """Start one request with this driver's options. It follows no redirect."""
        if self._session is None:
            timeout = self._aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS)
            self._session = self._aiohttp.ClientSession(
                connector=self._aiohttp.TCPConnector(limit=MAX_REQUESTS),
                **{"timeout": timeout, "auto_decompress": False, **self._client_options},
            )
        options = {**self._proxy(url), **self._options, "allow_redirects": False}
        if not is_first:  # a redirect's link is complete, and may be signed as it is
            options.pop("params", None)
        return self._session.request(method, self._url(url, encoded=True), headers=self._headers | headers, **options)

    @asynccontextmanager
    async def _request(self, url: str, headers: dict[str, str], method: str = "GET") -> AsyncIterator[Any]:
        """Yield the response, with the `redirects` that led to it. A GET follows redirects, and a HEAD returns them.

        aiohttp would follow them with our headers and cookies, whichever server they lead to.
        """
        first, redirects = url, list[Any]()
        while len(redirects) < MAX_REDIRECTS:
            is_same_host = is_same_server(first, url)
            sent = headers if is_same_host else {name: x for name, x in headers.items() if name == "Range"}
            if match := re.match(r"(\w+://)([^/?]*)@(.*)", url):
                url, login = match[1] + match[3], unquote(match[2] if ":" in match[2] else match[2] + ":")
                sent["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
            driver = self if is_same_host else self._driver_for(url)
            async with driver.send(method, url, sent, not redirects) as response:
                if response.status in (200, 206) or (method == "HEAD" and response.status < 400):
                    response.redirects = redirects
                    yield response
                    return
                if response.content.is_eof():  # a short page: reading it keeps the connection
                    await response.read()
            if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                limit = _RATE_LIMIT.search(response.headers.get("RateLimit", ""))
                wait = str(int(limit[1]) + 1) if limit else response.headers.get("Retry-After", "")  # t is rounded
                moved = "" if is_same_host else f" from {response.url.origin()}, to which it was redirected"
                raise HttpStatusError(response.status, f"{response.reason or ''}{moved}", wait)
            redirects.append(response)
            # The link may be signed, so only what a request cannot hold is quoted.
            link = quote(response.headers["Location"], safe=string.punctuation, errors="surrogateescape")
            url = urljoin(url, link.partition("#")[0])
            if not url.startswith(("http://", "https://")):
                raise HttpStatusError(response.status, "redirects to something other than a web server")
        raise HttpStatusError(redirects[-1].status, f"redirects more than {MAX_REDIRECTS} times")

    def _is_gzipped(self, response: Any) -> bool:
        """Return whether the body is gzipped. Some servers store a file that way, and ignore `Accept-Encoding`."""
        encoding = response.headers.get("Content-Encoding", "").lower()
        return encoding in ("gzip", "x-gzip") and not self._session.auto_decompress

    async def _body(self, response: Any) -> bytes:
        data: bytes = await response.read()
        try:
            return await asyncio.to_thread(gzip.decompress, data) if self._is_gzipped(response) else data
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise SampleError(f"it is served as gzip, but cannot be decompressed ({error}). Upload it again.") from None

    def _version(self, response: Any) -> str:
        return plain_etag(response.headers.get("ETag", "")) or response.headers.get("Last-Modified", "")

    def get(self, url: str, start: int, end: int) -> AbstractAsyncContextManager[Reply]:
        return self._range(url, {}, start, end, urlsplit(url).path)

    @asynccontextmanager
    async def _range(self, url: str, login: dict[str, str], start: int, end: int, name: str) -> AsyncIterator[Reply]:
        async with self._request(url, login | {"Range": f"bytes={start}-{end - 1}"}) as response:
            headers, ranged = response.headers, response.status == 206
            if response.redirects and response.url.path.endswith("/"):
                raise HttpStatusError(404)  # a folder, redirected to its index page
            # For a .gz file, the header only describes the file. Its format's reader decompresses it.
            if not self._is_gzipped(response) or name.lower().endswith((".gz", ".tgz")):
                first, size = (start, -1) if ranged else (0, int(headers.get("Content-Length", -1)))
                if ranged and "Content-Range" in headers:
                    first, size = parse_range(headers["Content-Range"])
                yield Reply(FileInfo(size, self._version(response), ranged), first, response.content.iter_any())
                return
            if not ranged:
                yield await self._decompressed(response)
                return
        async with self._request(url, dict(login)) as response:  # a range of gzipped bytes is useless
            yield await self._decompressed(response)

    async def _decompressed(self, response: Any) -> Reply:
        data = await self._body(response)
        return Reply(FileInfo(len(data), self._version(response), ranged=False), 0, one_chunk(data))

    async def list(self, url: str, token: str | None) -> Page | None:
        path, mark, query = url.partition("?")
        try:
            async with self._request(f"{path}/{mark}{query}", {}) as response:
                if response.content_type not in ("text/html", "application/xhtml+xml"):
                    return None
                text = (await self._body(response)).decode(errors="replace")
                return parse_index(text, str(response.url))
        except HttpStatusError as error:
            if error.status in (400, 404, 405, 410, 501):
                return None
            raise

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()


def parse_index(text: str, url: str) -> Page | None:
    """Return the links that lead one level down, or None if there are none, since the page may not be an index."""
    here = urlsplit(url)
    prefix = unquote(here.path, errors="surrogateescape").rstrip("/") + "/"
    files: dict[str, FileInfo | None] = {}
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
