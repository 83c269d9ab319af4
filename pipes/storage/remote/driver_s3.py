"""S3 and its look-alikes. s3fs sets up the client; calling that directly gives each range's ETag."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ...errors import RecipeError
from ...extras import import_extra
from .driver import CONNECT_SECONDS, MAX_REQUESTS, SILENCE_SECONDS, Driver, Info, Page, Refusal, Reply, parse_range


class S3Driver(Driver):
    def __init__(self, bucket: str, options: dict[str, Any]) -> None:
        s3fs = import_extra("s3fs", "s3", "Reading from S3")
        self._errors = import_extra("botocore.exceptions", "s3", "Reading from S3")
        if "@" in bucket:
            raise RecipeError("an S3 URL cannot hold credentials. Give `key` and `secret` in storage_options.")
        options["config_kwargs"] = {
            "max_pool_connections": MAX_REQUESTS,
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": SILENCE_SECONDS,
            "retries": {"total_max_attempts": 1},  # ours are bounded; two layers of them would multiply
            "parameter_validation": False,
            **options.get("config_kwargs", {}),
        }
        self._system = s3fs.S3FileSystem(**options | {"asynchronous": True, "skip_instance_cache": True})
        self._bucket = bucket
        self._client: Any = None
        self._connecting = asyncio.Lock()
        extra = self._system.s3_additional_kwargs
        self._encryption = {name: extra[name] for name in extra if name.startswith("SSECustomer")}
        self.transient = (
            OSError,
            self._errors.ConnectionError,
            self._errors.HTTPClientError,
            self._errors.IncompleteReadError,
            import_extra("aiohttp", "s3", "Reading from S3").ClientError,
        )
        self.permanent = (self._errors.SSLError,)

    async def _call(self, method: str, **arguments: Any) -> Any:
        try:
            async with self._connecting:
                if self._client is None:
                    await self._system.set_session()
                    self._client = await self._system.get_s3(self._bucket)
            return await getattr(self._client, method)(Bucket=self._bucket, **self._system.req_kw, **arguments)
        except self._errors.NoCredentialsError:
            raise Refusal(401, "no credentials were found; a public bucket needs anon=True") from None
        except self._errors.ClientError as error:
            # The code only: the message can quote the access key.
            code, meta = error.response.get("Error", {}).get("Code", ""), error.response["ResponseMetadata"]
            status = 408 if code == "RequestTimeout" else meta["HTTPStatusCode"]
            raise Refusal(status, code, meta.get("HTTPHeaders", {}).get("retry-after", "")) from None

    @asynccontextmanager
    async def get(self, url: str, start: int, end: int) -> AsyncIterator[Reply]:
        if not _key(url):
            raise Refusal(404)
        span = f"bytes={start}-{end - 1}"
        response = await self._call("get_object", Key=_key(url), Range=span, **self._encryption)
        try:
            ranged = "ContentRange" in response
            first, size = parse_range(response["ContentRange"]) if ranged else (0, response["ContentLength"])
            info = Info(size, response.get("ETag", "").strip('"'), ranged)
            yield Reply(info, first, response["Body"].iter_chunks(1 << 20))
        finally:
            response["Body"].close()

    async def list(self, url: str, token: str | None) -> Page:
        prefix = _key(url) and f"{_key(url)}/"
        resume = {"ContinuationToken": token} if token else {}
        page = await self._call("list_objects_v2", Prefix=prefix, Delimiter="/", **resume)
        files: dict[str, Info | None] = {
            item["Key"][len(prefix) :]: Info(item["Size"], item.get("ETag", "").strip('"'))
            for item in page.get("Contents", ())
        }
        files.pop("", None)  # the marker that consoles write for a folder
        folders = [item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ())]
        return Page(files, [name for name in folders if name], page.get("NextContinuationToken"))

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()


def _key(url: str) -> str:
    return url.partition("://")[2].partition("/")[2]
