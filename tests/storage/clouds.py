"""Make an `HttpServer` answer as a cloud's service does. Each takes the server and has the `options` that reach it."""

import base64
import hashlib
import json
import os
import re
from email.utils import formatdate
from urllib.parse import parse_qsl, quote

PAGE = 3  # entries in a page of a listing


def as_json(value, **fields):
    return 200, {"Content-Type": "application/json", **fields}, json.dumps(value).encode()


def s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def children(folder):
    return sorted(folder.iterdir()) if folder.is_dir() else []


class Gcs:
    """The JSON API. The server's folder is the bucket `b`, and a file's time is its generation."""

    url = "gs://b"

    def __init__(self, server):
        self.server, server.answer = server, self.answer
        self.options = {"endpoint_url": server.url, "token": "anon"}
        self.tokens = 0

    def answer(self, request):
        query, folder = dict(parse_qsl(request.query)), self.server.folder
        if request.path == "/token":
            self.tokens += 1
            return as_json({"access_token": f"dummy-{self.tokens}", "expires_in": 3600})
        if request.path == "/storage/v1/b/b/o":
            prefix, first = query.get("prefix", ""), int(query.get("pageToken", 0))
            found = children(folder / prefix)
            page = {"nextPageToken": str(first + PAGE)} if first + PAGE < len(found) else {}
            for path in found[first : first + PAGE]:
                if path.is_dir():
                    page.setdefault("prefixes", []).append(f"{prefix}{path.name}/")
                else:
                    item = {"name": prefix + path.name, "size": str(path.stat().st_size)}
                    page.setdefault("items", []).append(item | {"generation": str(path.stat().st_mtime_ns)})
            return as_json(page)
        path = request.path.removeprefix("/download/storage/v1/b/b/o/")
        if query.get("alt") != "media" or not (folder / path.lstrip("/")).is_file():
            return 404, {}, b"No such object"
        status, fields, body = self.server.serve(request._replace(path=path))
        return status, fields | {"x-goog-generation": (folder / path).stat().st_mtime_ns}, body


class Hub:
    """The dataset o/n. `revisions` names commits, each of which is a folder of the server's folder.

    Files are sent on to `cdn`, another server, by links that are good while `signature` stays the same and, if the
    request had a range, only for that range.
    """

    url = "hf://datasets/o/n"

    def __init__(self, server, cdn):
        self.server, server.answer = server, self.answer
        self.cdn, cdn.answer = cdn, self.download
        self.options = {"endpoint": server.url, "token": False}
        self.revisions, self.signature = {"main": "a" * 40}, "one"

    def count(self, part):
        return sum(part in request.path for request in self.server.requests)

    def answer(self, request):
        if match := re.fullmatch("/api/datasets/o/n/revision/(.+)", request.path):
            return as_json({"sha": self.revisions[match[1]]}) if match[1] in self.revisions else (404, {}, b"")
        if match := re.fullmatch("/api/datasets/o/n/tree/([0-9a-f]{40})/?(.*)", request.path):
            root, first = self.server.folder / match[1], int(dict(parse_qsl(request.query)).get("cursor", 0))
            if not (found := children(root / match[2])):
                return 404, {}, b""
            items = [{"type": "directory", "path": str(path.relative_to(root)), "oid": "0"} for path in found]
            for item, path in zip(items, found, strict=True):
                if path.is_file():
                    item |= {"type": "file", "size": path.stat().st_size, "lfs": {"oid": self.oid(path)}}
            more = f'<{self.server.url}{quote(request.path)}?cursor={first + PAGE}>; rel="next"'
            return as_json(items[first : first + PAGE], **({"Link": more} if first + PAGE < len(items) else {}))
        if match := re.fullmatch("/datasets/o/n/resolve/(.+)", request.path):
            if not (path := self.server.folder / match[1]).is_file():
                return 404, {}, b""
            link = f"{self.cdn.url}/{quote(match[1])}?signature={self.signature}&range={request.range or ''}"
            return 302, {"Location": link, "X-Linked-ETag": f'"{self.oid(path)}"'}, b""
        return 401, {}, b""

    def oid(self, path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def download(self, request):
        query = dict(parse_qsl(request.query))
        if query["signature"] != self.signature or query.get("range", request.range) != request.range:
            return 403, {}, b""
        return self.cdn.serve(request)


class Azure:
    """Blob storage, whose listings leave out the quotes of an ETag. The server's folder is the container `c`."""

    url = "az://c"

    def __init__(self, server):
        self.server, server.answer = server, self.answer
        key = base64.b64encode(b"dummy").decode()
        login = f"DefaultEndpointsProtocol=http;AccountName=me;AccountKey={key};BlobEndpoint={server.url}/me"
        self.options = {"connection_string": login}

    def answer(self, request):
        query, folder = dict(parse_qsl(request.query)), self.server.folder
        if query.get("comp") == "list":
            prefix, rows = query.get("prefix", ""), []
            for path in children(folder / os.path.dirname(prefix)):
                name, status = str(path.relative_to(folder)), path.stat()
                if name.startswith(prefix) and path.is_dir():
                    rows.append(f"<BlobPrefix><Name>{name}/</Name></BlobPrefix>")
                elif name.startswith(prefix):
                    rows.append(
                        f"<Blob><Name>{name}</Name><Properties><Etag>{status.st_mtime_ns:x}-{status.st_size:x}</Etag>"
                        f"<Last-Modified>{formatdate(status.st_mtime, usegmt=True)}</Last-Modified>"
                        f"<Content-Length>{status.st_size}</Content-Length><BlobType>BlockBlob</BlobType>"
                        "</Properties></Blob>"
                    )
            head = f'<EnumerationResults ServiceEndpoint="{self.server.url}/me" ContainerName="c">'
            text = f"{head}<Delimiter>/</Delimiter><Blobs>{''.join(rows)}</Blobs><NextMarker/></EnumerationResults>"
            return 200, {"Content-Type": "application/xml"}, text.encode()
        path = request.path.removeprefix("/me/c").lstrip("/")
        if not (folder / path).is_file():
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        status, fields, body = self.server.serve(request._replace(path=path, range=request.headers.get("x-ms-range")))
        return status, fields | {"x-ms-blob-type": "BlockBlob"}, body
