"""Reads from S3 and compatible stores. s3fs sets up the client; calling that directly gives each range's ETag."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from ...errors import RecipeError
from ...extras import import_extra
from .driver import Driver, FileInfo, HttpStatusError, Page, Reply, bucket_page, parse_range, plain_etag
from .loop import CONNECT_SECONDS, MAX_REQUESTS, READ_SECONDS

# These error codes come with status 400 or 409, but are transient.
_TRANSIENT = {
    "BadDigest",
    "IncompleteBody",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "XAmzContentSHA256Mismatch",
}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_BAD_CREDENTIALS = {*_EXPIRED, "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}


class S3Driver(Driver):
    def __init__(self, bucket: str, options: dict[str, Any]) -> None:
        require = partial(import_extra, extra="s3", purpose="Reading from S3")
        s3fs, self._errors = require("s3fs"), require("botocore.exceptions")
        if "@" in bucket:
            raise RecipeError("an S3 URL cannot hold credentials. Give `key` and `secret` in storage_options.")
        options["config_kwargs"] = {
            "max_pool_connections": MAX_REQUESTS,
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": READ_SECONDS,
            "retries": {"total_max_attempts": 1},  # the client retries, and two layers of retries would multiply
            "parameter_validation": False,
            **options.get("config_kwargs", {}),
        }
        self._new_system = partial(s3fs.S3FileSystem, **options | {"asynchronous": True, "skip_instance_cache": True})
        self._new_session = require("aiobotocore.session").AioSession
        self._system = system = self._new_system()
        # Explicit credentials cannot change, but those from a file, the environment or a program can.
        self._renewable = not (
            system.anon or system.key or system.session or "aws_access_key_id" in system.client_kwargs
        )
        self._last_renewal = 0.0  # when new credentials were last searched for
        self._lacks_credentials = False  # a client that found none never searches again
        self._retired: Any = None  # the previous client, which requests in flight still use
        self._bucket = bucket
        self._client: Any = None
        self._connecting = asyncio.Lock()
        extra = self._system.s3_additional_kwargs
        self._encryption = {name: extra[name] for name in extra if name.startswith("SSECustomer")}
        self.transient = (
            OSError,
            self._errors.ConnectionError,
            self._errors.CredentialRetrievalError,
            self._errors.HTTPClientError,
            self._errors.IncompleteReadError,
            require("botocore.parsers").ResponseParserError,  # a truncated listing
            require("aiohttp").ClientError,
        )
        self.permanent = (self._errors.SSLError,)

    async def _call(self, method: str, **arguments: Any) -> Any:
        system, sent = self._system, time.monotonic()
        try:
            return await self._send(method, arguments)
        except HttpStatusError as error:
            if error.status not in (401, 403) or not self._renewable:
                raise
            await self._renew(sent)
            if self._system is system:
                raise
        return await self._send(method, arguments)

    async def _renew(self, sent: float) -> None:
        """Switch to a new client if the credentials have changed. Requests that failed together check only once."""
        async with self._connecting:
            if self._last_renewal > sent or (self._client is None and not self._lacks_credentials):
                return
            self._last_renewal = time.monotonic()
            used = None if self._lacks_credentials else await _credentials(self._system.session)
            if await _credentials(self._new_session(**self._system.kwargs)) != used:
                self._lacks_credentials = False
                if self._retired is not None:
                    await self._retired.close()
                self._system, self._client, self._retired = self._new_system(), None, self._client

    async def _send(self, method: str, arguments: dict[str, Any]) -> Any:
        try:
            async with self._connecting:
                system = self._system
                if self._client is None:
                    await system.set_session()
                    self._client = await system.get_s3(self._bucket)
            return await getattr(self._client, method)(Bucket=self._bucket, **self._system.req_kw, **arguments)
        except self._errors.NoCredentialsError:
            self._lacks_credentials |= system is self._system
            raise HttpStatusError(401, "no credentials were found; a public bucket needs anon=True") from None
        except self._errors.ClientError as error:
            # Report only the code, because the message can quote the access key.
            code, meta = error.response.get("Error", {}).get("Code", ""), error.response["ResponseMetadata"]
            status = 401 if code in _BAD_CREDENTIALS else meta["HTTPStatusCode"]
            retryable = code in _TRANSIENT or (code in _EXPIRED and self._renewable)  # a renewal may be late
            raise HttpStatusError(status, code, meta.get("HTTPHeaders", {}).get("retry-after", ""), retryable) from None

    @asynccontextmanager
    async def get(self, url: str, start: int, end: int) -> AsyncIterator[Reply]:
        if not _key(url):
            raise HttpStatusError(404)
        span = f"bytes={start}-{end - 1}"
        response = await self._call("get_object", Key=_key(url), Range=span, **self._encryption)
        try:
            ranged = "ContentRange" in response
            first, size = parse_range(response["ContentRange"]) if ranged else (0, response["ContentLength"])
            info = FileInfo(size, plain_etag(response.get("ETag", "")), ranged)
            yield Reply(info, first, response["Body"].iter_chunks(1 << 20))
        finally:
            response["Body"].close()

    async def list(self, url: str, token: str | None) -> Page:
        prefix = _key(url) and f"{_key(url)}/"
        resume = {"ContinuationToken": token} if token else {}
        page = await self._call("list_objects_v2", Prefix=prefix, Delimiter="/", **resume)
        files: dict[str, FileInfo | None] = {
            item["Key"]: FileInfo(item["Size"], plain_etag(item.get("ETag", ""))) for item in page.get("Contents", ())
        }
        folders = [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return bucket_page(prefix, files, folders, page.get("NextContinuationToken"))

    async def close(self) -> None:
        for client in filter(None, (self._retired, self._client)):
            await client.close()


async def _credentials(session: Any) -> Any:
    found = await session.get_credentials()
    return found and await found.get_frozen_credentials()


def _key(url: str) -> str:
    return url.partition("://")[2].partition("/")[2]
