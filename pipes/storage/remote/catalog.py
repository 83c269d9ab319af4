"""Implements the remote half of a `Storage`. Each file's metadata and each listing is requested only once."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress

from ...errors import SampleError, warn
from ...messages import format_list
from .. import paths
from ..cache.derived import read_note, write_note
from ..cache.folder import Cache
from ..file import missing_file_error
from ..lru import LruCache
from ..threads import keyed_lock, parallel_map
from .client import AccessDeniedError, Client
from .credentials import Credentials
from .driver import FileInfo
from .driver_hub import HubPath, is_hub
from .file import HEAD, RemoteContext, RemoteFile
from .listing import Listing


class RemoteCatalog(RemoteContext):
    def __init__(self, credentials: Credentials, cache: Cache, caches_ranges: bool) -> None:
        super().__init__(Client(credentials), cache, caches_ranges)
        self.listings: dict[str, Listing] = {}
        self._handles: LruCache[str, RemoteFile] = LruCache()

    def open(self, path: str, max_bytes: int = HEAD) -> RemoteFile:
        """Return a handle on `path`. If that takes a request, it also fetches the first `max_bytes` bytes."""
        if (file := self._handles.get(path)) and not file.network.outdated:
            return file
        with keyed_lock((self, path)):
            if not (file := self._handles.get(path)) or file.network.outdated:
                file = self._open(path, max_bytes, reuse_info=file is None)
                self._handles[path] = file
            return file

    def _open(self, path: str, max_bytes: int, reuse_info: bool) -> RemoteFile:
        listed = self._listed(path)
        shown = paths.shown(path, listed is not None)
        *first, last = paths.wire_urls(path, listed is not None)
        if reuse_info and listed and listed.size >= 0:
            return RemoteFile(self, last, shown, listed)
        for url in first:
            with suppress(SampleError, AccessDeniedError):
                return self._probe(url, shown, max_bytes, reuse_info)
        try:
            return self._probe(last, shown, max_bytes, reuse_info)
        except AccessDeniedError:
            if not (paths.is_web(path) and self._listed_as_missing(path)):
                raise
        raise missing_file_error(shown)

    def _listed_as_missing(self, path: str) -> bool:
        """Return whether the listing of its folder proves that `path` does not exist."""
        if paths.is_web(path) and paths.may_be_unlisted(paths.basename(path)):
            return False
        with suppress(AccessDeniedError):
            return self.listing(paths.parent(path)).available and self._listed(path) is None
        return False

    def _probe(self, url: str, shown: str, max_bytes: int, reuse_info: bool) -> RemoteFile:
        # Workers share metadata through the cache. Otherwise each would query every file that another has cached.
        name = f"object\0{self.client.endpoint(url)}\0{url}"
        if self.caches_ranges and reuse_info and (note := read_note(self.cache, name)):
            when, *known = json.loads(note)
            if self.started <= when <= time.time_ns():
                return RemoteFile(self, url, shown, FileInfo(*known))
            max_bytes = 1  # from an earlier run, so the bytes are probably cached
        when = time.time_ns()
        info, data = self.client.probe(url, shown, max_bytes)
        file = RemoteFile(self, url, shown, info)
        if data:
            file.keep(0, memoryview(data))
        if self.caches_ranges:
            write_note(self.cache, name, json.dumps([when, *info]).encode())
        return file

    def _listed(self, path: str) -> FileInfo | None:
        listing = self.listings.get(paths.parent(path))
        return listing.find(paths.basename(path)) if listing else None

    def listing(self, path: str) -> Listing:
        path = path.rstrip("/")
        with keyed_lock((self, path, Listing)):
            if path not in self.listings:
                above = self.listings.get(paths.parent(path))
                listed = above is not None and paths.basename(path) in above.folders
                for url in paths.wire_urls(path, listed):
                    listing = Listing(self.client.pages(url, paths.shown(path, listed)))
                    if listing.available:
                        break
                self.listings[path] = listing
            return self.listings[path]

    def is_folder(self, path: str) -> bool:
        try:
            listing = self.listing(path)
        except AccessDeniedError:
            if paths.is_web(path):  # the folder exists without an index page; its files may still be readable
                return True
            raise
        return bool(listing.folders or listing.files)

    def is_file(self, path: str) -> bool:
        if is_hub(path):  # one listing serves the whole run, and requests are limited
            folder = self.listing(paths.parent(path)) if HubPath.parse(path).path else Listing(())
            return folder.find(paths.basename(path)) is not None
        try:
            return self._listed(path) is not None or self.open(path) is not None
        except SampleError:
            return False
        except AccessDeniedError:
            if not self._listed_as_missing(path) and self._listed(path) is None:
                self._warn_denied([path])
            return self._listed(path) is not None

    def existing(self, folder: str, names: Sequence[str]) -> list[bool]:
        try:
            listing = self.listing(folder)
        except AccessDeniedError:
            listing = Listing(())
        files, web = set(listing.files), paths.is_web(folder)
        found = [name in files for name in names]
        # Index pages often leave hidden files out, and no page lists a name together with its query.
        unsure = [
            index
            for index, name in enumerate(names)
            if not found[index] and (not listing.available or (web and paths.may_be_unlisted(name)))
        ]
        answers = parallel_map(lambda index: self._exists(f"{folder}/{names[index]}"), unsure)
        for index, answer in zip(unsure, answers, strict=True):
            found[index] = bool(answer)
        if denied := [f"{folder}/{names[i]}" for i, answer in zip(unsure, answers, strict=True) if answer is None]:
            self._warn_denied(denied)
        return found

    def _exists(self, path: str) -> bool | None:
        """Return whether `path` exists, or None if the server denies access."""
        answer: bool | None = False
        for url in paths.wire_urls(path, False):
            try:
                self.client.probe(url, paths.shown(path), 1)
                return True
            except SampleError:
                pass
            except AccessDeniedError:
                answer = None
        return answer

    def _warn_denied(self, files: Sequence[str]) -> None:
        credentials = self.client.credentials
        if credentials.withheld_for(files[0]):
            advice = credentials.advice(files[0])
            raise AccessDeniedError(f"{paths.shown(files[0])}: access is denied (status 403). {advice}")
        examples = format_list([paths.shown(path) for path in files[:3]]) + (", ..." if len(files) > 3 else "")
        warn(
            f"treated as missing: {examples} ({len(files):,} in all). "
            "The server denies access (403) and gives no listing, and such servers give the same answer "
            "for missing files. If they exist, check the credentials in storage_options and their permissions."
        )
