"""Servers on loopback, for the tests and the benchmarks."""

import asyncio
import html
import logging
import os
import socket
import struct
import threading
import uuid
from contextlib import contextmanager, suppress
from email.utils import formatdate
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

os.environ["no_proxy"] = "127.0.0.1"  # on a machine that has a proxy


class Request(NamedTuple):
    method: str
    path: str  # decoded, without the query
    query: str
    range: str | None
    headers: dict | None = None  # with names in lower case


class HttpServer:
    """Serves a folder from one thread. Every setting may be changed while it runs.

    `requests` lists what was asked, `sent` counts the bytes of files, and `peak` is the most requests that
    were waiting at once. `index` is True, or the status that a folder gets instead of a page. Replace
    `answer` to pass for another service; `serve` gives the plain reply to build on.
    """

    def __init__(self, folder, delay=0.0, ranges=True, index=True, keep_alive=True, versions=True, allow=None):
        self.folder, self.delay, self.ranges, self.index = Path(folder), delay, ranges, index
        self.keep_alive, self.versions = keep_alive, versions
        self.allow = allow  # a function of (query, headers); the answer is 403 unless it is true
        self.url, self.answer = "", self.serve
        self._waiting = 0
        self.reset()

    def reset(self):
        self.requests, self.sent, self.peak, self.connections, self._faults = [], 0, 0, 0, []

    def fail(self, *faults, path=""):
        """Meet the next requests whose path contains `path` with these faults, one each.

        A fault is a status, (status, headers, body), "reset" (no reply), "short" (half the body), "hang", or None
        for a good reply.
        """
        self._faults += [(path, fault) for fault in faults]

    async def _connection(self, reader, writer):
        self.connections += 1
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await self._answer(await reader.readuntil(b"\r\n\r\n"), reader, writer):
                await writer.drain()
        writer.close()

    async def _answer(self, head, reader, writer):
        """Returns whether the connection stays open."""
        first, *lines = head.decode("latin-1").strip().split("\r\n")
        method, target, _ = first.split(" ")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        path, _, query = target.partition("?")
        if "://" in path:  # asked as a proxy, it answers from its own folder
            path = "/" + path.split("/", 3)[3]
        await reader.readexactly(int(headers.get("content-length", 0)))
        request = Request(method, unquote(path, errors="surrogateescape"), query, headers.get("range"), headers)
        self.requests.append(request)
        due = next((item for item in self._faults if item[0] in request.path), None)
        fault = self._faults.pop(self._faults.index(due))[1] if due else None
        if self.delay:
            self._waiting += 1
            self.peak = max(self.peak, self._waiting)
            await asyncio.sleep(self.delay)
            self._waiting -= 1
        if fault == "hang":
            await reader.read()
            return False
        if fault == "reset":
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.transport.abort()
            return False
        if self.allow and not self.allow(query, headers):
            fault = 403
        if isinstance(fault, int):
            fault = fault, {}, b""
        status, fields, body = fault if isinstance(fault, tuple) else self.answer(request)
        start, length = (0, len(body)) if isinstance(body, bytes) else body[1:]
        fields = fields | {"Content-Length": length, "Connection": "keep-alive" if self.keep_alive else "close"}
        text = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        writer.write(f"HTTP/1.1 {status} Status\r\n{text}\r\n".encode())
        end = start + (0 if method == "HEAD" else length // 2 if fault == "short" else length)
        if isinstance(body, bytes):
            writer.write(body[:end])
        else:
            with open(body[0], "rb", buffering=0) as file:
                for offset in range(start, end, 1 << 18):
                    data = os.pread(file.fileno(), min(1 << 18, end - offset), offset)
                    self.sent += len(data)
                    writer.write(data)
                    await writer.drain()
        return self.keep_alive and fault != "short"

    def serve(self, request):
        """The status, the headers, and either bytes or (file, start, length)."""
        path = f"{self.folder}/{request.path}"
        if ".." in request.path.split("/") or not os.path.exists(path):
            return 404, {}, b""
        if os.path.isdir(path):
            if self.index is not True:
                return self.index or 404, {}, b""
            if not request.path.endswith("/"):
                return 301, {"Location": quote(request.path) + "/"}, b""
            names = [os.fsencode(item.name) + b"/" * item.is_dir() for item in os.scandir(path)]
            links = [f'<a href="{quote(name)}">{html.escape(name.decode(errors="replace"))}</a>' for name in names]
            page = '<html><a href="?C=N;O=D">Name</a> <a href="../">Parent</a>\n' + "\n".join(links) + "</html>"
            return 200, {"Content-Type": "text/html; charset=utf-8"}, page.encode()
        status = os.stat(path)
        size, fields = status.st_size, {"Content-Type": "application/octet-stream"}
        if self.versions:
            fields["ETag"] = f'"{status.st_mtime_ns:x}-{size:x}"'
            fields["Last-Modified"] = formatdate(status.st_mtime, usegmt=True)
        if self.ranges:
            fields["Accept-Ranges"] = "bytes"
        if not (self.ranges and request.range):
            return 200, fields, (path, 0, size)
        first, _, last = request.range.removeprefix("bytes=").partition("-")
        start = int(first) if first else max(size - int(last), 0)
        end = min(int(last) + 1, size) if first and last else size
        if start >= size:
            return 416, {"Content-Range": f"bytes */{size}"}, b""
        return 206, fields | {"Content-Range": f"bytes {start}-{end - 1}/{size}"}, (path, start, end - start)


@contextmanager
def http_server(folder, delay=0.0, **settings):
    server, loop = HttpServer(folder, delay, **settings), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    start = asyncio.start_server(server._connection, "127.0.0.1", 0, backlog=1024)
    listener = asyncio.run_coroutine_threadsafe(start, loop).result()
    server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"

    async def stop():
        listener.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class S3Server:
    """`options` are the storage_options that reach it, and `client` is a boto3 client for it."""

    def __init__(self, endpoint):
        import boto3

        key, secret = "dummy-key", "dummy-secret"
        self.options = {"key": key, "secret": secret, "endpoint_url": endpoint}
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=key, aws_secret_access_key=secret
        )
        self.requests = []

    def upload(self, folder, prefix="data"):
        """Copy a folder into a new bucket. Returns its URL and the storage_options."""
        bucket = uuid.uuid4().hex
        self.client.create_bucket(Bucket=bucket)
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.put(f"s3://{bucket}/{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        self.requests.clear()
        return f"s3://{bucket}/{prefix}", dict(self.options)

    def put(self, url, data):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        self.client.put_object(Bucket=bucket, Key=key, Body=data)


@contextmanager
def s3_server():
    """moto, in threads of this process."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = create_backend_app("s3")

    def application(environ, start_response):
        fields = (environ.get(name) for name in ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE"))
        server.requests.append(Request(*fields))
        return moto(environ, start_response)

    listener = make_server("127.0.0.1", 0, application, threaded=True)
    listener.socket.listen(1024)
    server = S3Server(f"http://127.0.0.1:{listener.server_port}")
    thread = threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        listener.shutdown()
        thread.join()
        listener.server_close()
