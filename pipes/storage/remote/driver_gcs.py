"""Reads from Google Cloud Storage. gcsfs finds the endpoint and credentials; direct requests report generations."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, urlencode

from ...extras import import_extra
from .driver import FileInfo, HttpStatusError, Page, Reply, bucket_page
from .driver_http import DriverForUrl, HttpDriver


class GcsDriver(HttpDriver):
    def __init__(self, options: dict[str, Any], driver_for: DriverForUrl) -> None:
        purpose = "Reading from Google Cloud Storage"
        # Use the core class, because the default one opens a gRPC channel, which crashes a forked worker.
        gcsfs, errors = import_extra("gcsfs", "gcs", purpose), import_extra("google.auth.exceptions", "gcs", purpose)
        self._system = system = gcsfs.core.GCSFileSystem(
            **options | {"asynchronous": True, "skip_instance_cache": True}
        )
        timeout = {"timeout": options["requests_timeout"]} if options.get("requests_timeout") else {}
        super().__init__({"client_kwargs": system.session_kwargs, **timeout}, driver_for)
        self.transient += (errors.TransportError,)
        self._refresh_errors = errors.RefreshError, gcsfs.retry.HttpError  # later releases of gcsfs raise the second
        payer = system.project if system.requester_pays is True else system.requester_pays
        self._billing = f"&{urlencode({'userProject': payer})}" if payer else ""

    async def _auth_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        try:
            await asyncio.to_thread(self._system.credentials.apply, headers)  # this renews an expiring token
        except self._refresh_errors:
            raise HttpStatusError(401, "the token could not be renewed", retryable=True) from None
        return headers

    def _version(self, response: Any) -> str:
        return str(response.headers.get("x-goog-generation", ""))

    @asynccontextmanager
    async def get(self, url: str, start: int, end: int) -> AsyncIterator[Reply]:
        if not self._system.split_path(url)[1]:
            raise HttpStatusError(404)
        address = self._system.url(url) + self._billing
        async with self._range(address, await self._auth_headers(), start, end, url) as reply:
            yield reply

    async def list(self, url: str, token: str | None) -> Page:
        bucket, _, key = url.partition("://")[2].partition("/")
        prefix = key and f"{key}/"
        query = {
            "delimiter": "/",
            "prefix": prefix,
            "fields": "nextPageToken,prefixes,items(name,size,generation,contentEncoding)",
            **({"pageToken": token} if token else {}),
        }
        address = f"{self._system.base}b/{quote(bucket)}/o?{urlencode(query, quote_via=quote)}{self._billing}"
        async with self._request(address, await self._auth_headers()) as response:
            page = json.loads(await self._body(response))
        files: dict[str, FileInfo | None] = {}
        for item in page.get("items", ()):
            is_gzipped = item.get("contentEncoding") == "gzip"  # served decompressed, at a size that the listing lacks
            files[item["name"]] = None if is_gzipped else FileInfo(int(item["size"]), str(item["generation"]))
        return bucket_page(prefix, files, page.get("prefixes", []), page.get("nextPageToken"))
