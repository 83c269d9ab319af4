"""Web servers, through aiohttp. Folders are listed from their index pages."""

import base64
import html
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from ...errors import RecipeError
from ...extras import import_extra
from ...messages import suggest
from .driver import CONNECT_SECONDS, MAX_REQUESTS, SILENCE_SECONDS, Driver, Info, Page, Refusal, Reply, parse_range

# As in fsspec's HTTP file system: `client_kwargs` go to the session, and the rest with each request.
OPTIONS = ("client_kwargs", "headers", "cookies", "auth", "params", "proxy", "proxy_auth", "ssl", "timeout")

_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)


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
        self.transient = (OSError, self._aiohttp.ClientError)
        self.permanent = (
            self._aiohttp.ClientSSLError,
            self._aiohttp.InvalidURL,
            self._aiohttp.TooManyRedirects,
        )

    @asynccontextmanager
    async def _request(self, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        if self._session is None:
            timeout = self._aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
            self._session = self._aiohttp.ClientSession(
                connector=self._aiohttp.TCPConnector(limit=MAX_REQUESTS),
                **{"timeout": timeout, "auto_decompress": False, **self._client_options},
            )
        if match := re.match(r"(\w+://)([^/]*)@(.*)", url):
            url, login = match[1] + match[3], unquote(match[2] if ":" in match[2] else match[2] + ":")
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        address = self._url(url, encoded=True)
        async with self._session.get(address, headers=self._headers | headers, **self._options) as response:
            if response.status not in (200, 206):
                if response.content.is_eof():  # a short page: reading it keeps the connection
                    await response.read()
                raise Refusal(response.status, response.reason or "", response.headers.get("Retry-After", ""))
            yield response

    @asynccontextmanager
    async def get(self, url: str, start: int, end: int) -> AsyncIterator[Reply]:
        async with self._request(url, {"Range": f"bytes={start}-{end - 1}"}) as response:
            headers, ranged = response.headers, response.status == 206
            if response.history and response.url.path.endswith("/"):
                raise Refusal(404)  # a folder, sent on to its index page
            first, size = 0, int(headers.get("Content-Length", -1))
            if ranged:
                first, size = parse_range(headers.get("Content-Range", ""))
            version = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")
            yield Reply(Info(size, version, ranged), first, response.content.iter_any())

    async def list(self, url: str, token: str | None) -> Page | None:
        path, mark, query = url.partition("?")
        try:
            async with self._request(f"{path}/{mark}{query}", {}) as response:
                if response.content_type not in ("text/html", "application/xhtml+xml"):
                    return None
                text = (await response.read()).decode(errors="replace")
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
