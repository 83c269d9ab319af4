"""Reads repositories on the Hugging Face Hub. huggingface_hub finds the endpoint and the token.

The Hub limits API calls strictly, and file requests less so. It redirects the latter to a signed link. So only listings
use the API, and all ranges of a file share one link.
"""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit
from weakref import WeakValueDictionary

from ...errors import RecipeError, StorageError
from ...extras import import_extra
from ..lru import MAX_HANDLES
from .driver import FileInfo, HttpStatusError, Page, Reply, plain_etag
from .driver_http import DriverForUrl, HttpDriver

TOKEN_SECONDS = 60  # how long to use a token before searching for it again

_KIND = "datasets|spaces|models"
_REVISION = "refs/(?:convert|pr)/[^/]+|[^/]+"
_URL = re.compile(rf"hf://(?:({_KIND})/|(?!(?:{_KIND})/))([^/@]+/[^/@]+)(?:@({_REVISION}))?(?:/(.*))?", re.DOTALL)


class HubPath(NamedTuple):
    kind: str
    repository: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        if not (match := _URL.fullmatch(url)):
            raise RecipeError(f"{url} names no repository. Write hf://datasets/<owner>/<name>[@<revision>]/<path>.")
        return cls(match[1] or "models", match[2], unquote(match[3] or "main"), match[4] or "")

    def __str__(self) -> str:
        return f"hf://{self.kind}/{self.repository}@{quote(self.revision, safe='')}/{self.path}"


def is_hub(url: str) -> bool:
    return url.startswith("hf://") and not url.startswith("hf://buckets/")  # buckets have no commits


class HubDriver(HttpDriver):
    """The driver for the Hub. `get` and `list` take URLs whose revision is a commit."""

    immutable = True

    def __init__(self, options: dict[str, Any], driver_for: DriverForUrl) -> None:
        purpose = "Reading from the Hugging Face Hub"
        constants = import_extra("huggingface_hub.constants", "hf", purpose)
        if constants.HF_HUB_OFFLINE:
            raise StorageError("hf:// URLs cannot be read while HF_HUB_OFFLINE is set. Unset it, or read a local copy.")
        self._find_token = import_extra("huggingface_hub", "hf", purpose).get_token
        super().__init__({}, driver_for)
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        given = options.get("token")
        self._token = given if isinstance(given, str) else None
        self._finds_token = given is True or (given is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN)
        self._token_due = 0.0
        self._links: dict[str, str] = {}
        self._link_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def _auth_headers(self, address: str) -> dict[str, str]:
        """Return the authorization header for `address`. Only the Hub gets the token, not the hosts of its links."""
        if urlsplit(address)[:2] != urlsplit(self._endpoint)[:2]:
            return {}
        if self._finds_token and time.monotonic() > self._token_due:
            self._token = await asyncio.to_thread(self._find_token)
            self._token_due = time.monotonic() + TOKEN_SECONDS
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def _version(self, response: Any) -> str:
        linked = (step.headers.get("X-Linked-ETag") for step in (*response.redirects, response))
        return plain_etag(next(filter(None, linked), response.headers.get("ETag", "")))

    async def commit(self, at: HubPath) -> str:
        """Return the commit that the revision of `at` points to now."""
        self._token_due = 0.0  # the user may have logged in since the last run
        if re.fullmatch("[0-9a-f]{40}", at.revision):
            return at.revision
        address = f"{self._api(at)}/revision/{quote(at.revision, safe='')}?expand=sha"
        try:
            async with self._request(address, await self._auth_headers(address)) as response:
                return str(json.loads(await self._body(response))["sha"])
        except HttpStatusError as error:
            if error.status not in (401, 404):
                raise
        raise StorageError(
            f"the Hub shows no {at.kind[:-1]} {at.repository} with a revision {at.revision!r}. Check the URL, which "
            "starts with hf://datasets/ for a dataset. For a private one, set HF_TOKEN or `token` in storage_options."
        )

    def _api(self, at: HubPath) -> str:
        return f"{self._endpoint}/api/{at.kind}/{quote(at.repository)}"

    async def _link(self, address: str) -> str:
        """Return the link that the Hub redirects to. The request has no range, or the link may be signed for it."""
        async with self._link_locks.setdefault(address, asyncio.Lock()):
            if address not in self._links:
                try:
                    async with self._request(address, await self._auth_headers(address), "HEAD") as response:
                        link = urljoin(address, response.headers.get("Location", ""))
                except HttpStatusError as error:
                    if error.status not in (405, 501):  # a mirror may support only GET
                        raise
                    link = address
                if len(self._links) >= MAX_HANDLES:
                    del self._links[next(iter(self._links))]
                self._links[address] = link
            return self._links[address]

    @asynccontextmanager
    async def get(self, url: str, start: int, end: int) -> AsyncIterator[Reply]:
        at = HubPath.parse(url)
        if not at.path:
            raise HttpStatusError(404)
        kind = "" if at.kind == "models" else f"{at.kind}/"
        address = f"{self._endpoint}/{kind}{quote(at.repository)}/resolve/{at.revision}/{quote(at.path)}"
        link = await self._link(address) if start else address  # a read from the start is often the only one
        login = await self._auth_headers(link)
        async with AsyncExitStack() as stack:
            try:
                reply = await stack.enter_async_context(self._range(link, login, start, end, url))
            except HttpStatusError as error:
                if link != address and error.status in (400, 401, 403, 404, 410):  # the link has expired
                    error.retryable = True
                    if self._links.get(address) == link:
                        del self._links[address]
                raise
            yield reply

    async def list(self, url: str, token: str | None) -> Page:
        at = HubPath.parse(url)
        address = token or f"{self._api(at)}/tree/{at.revision}/{quote(at.path, safe='')}".rstrip("/")
        async with self._request(address, await self._auth_headers(address)) as response:
            items, following = json.loads(await self._body(response)), response.links.get("next")
        page = Page({}, [], str(following["url"]) if following else None)
        for item in items:
            folder, _, name = item["path"].rpartition("/")
            if folder != at.path:  # a file lists itself
                continue
            if item["type"] == "directory":
                page.folders.append(name)
            else:
                page.files[name] = FileInfo(item["size"], (item.get("lfs") or item)["oid"])
        return page
