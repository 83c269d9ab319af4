"""Defines `Storage`, through which all local and remote files are listed and opened."""

import hashlib
import math
import os
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, BinaryIO, NamedTuple, TypeVar

from typing_extensions import Self

from ..errors import RecipeError, SampleError, StorageError
from . import local, paths
from .cache.derived import DerivedFile, read_note, write_note
from .cache.folder import Cache, default_folder
from .file import WHOLE, ArchiveMember, File, split_member
from .file_versions import FileVersions
from .lru import LruCache
from .prefetch import PrefetchScope
from .remote.catalog import RemoteCatalog
from .remote.credentials import Credentials
from .secrets import holds_secret
from .threads import parallel_map

T = TypeVar("T")
R = TypeVar("R")

_active_storages: ContextVar[tuple["Storage", ...]] = ContextVar("latentpipes_storage", default=())
# While this holds a dict, every storage records there the version of each file that it opens.
opened_files: ContextVar[dict[str, str] | None] = ContextVar("latentpipes_opened_files", default=None)


class _Visit(NamedTuple):
    """A folder that `walk` has yet to list."""

    prefix: str
    way: tuple[str, ...]  # the real paths of the folders from the root to it
    value: Hashable  # what `enter` gave for it


class Storage:
    """The settings for accessing remote files and for caching them.

    Pipes and recipes started inside `with Storage(...):` use these settings.
    """

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: paths.PathLike | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        self.cache = Cache(cache_dir, cache_limit)
        given_cache_dir = None if cache_dir is None else self.cache.root
        self._settings: tuple[Any, ...] = storage_options, given_cache_dir, cache_limit
        self._remote = RemoteCatalog(Credentials(storage_options), self.cache, caches_ranges=cache_dir is not None)
        self._derived: LruCache[tuple[str, str], File] = LruCache()
        self._handles: LruCache[str, File] = LruCache()
        self._pins: tuple[FileVersions, ...] = ()
        self._listings: dict[str, local.Entries] | None = None  # if set, each local folder is listed only once
        self.freshness_tokens: dict[tuple[str, str], object] | None = None  # if set, records everything accessed

    @classmethod
    def current(cls, *settings: Any) -> "Storage":
        """Return the storage of the innermost `with` block, overridden by the `settings` that are not None."""
        outer = _active_storages.get()[-1] if _active_storages.get() else cls()
        return outer if all(setting is None for setting in settings) else outer.changed(*settings)

    def changed(self, *settings: Any) -> "Storage":
        """Return a new storage. `settings` are the constructor's arguments, where None keeps the current value."""
        merged = [old if new is None else new for old, new in zip(self._settings, settings, strict=True)]
        storage = Storage(*merged)
        if settings[0] is None:  # unchanged credentials stay bound to the same servers
            storage._remote.client.credentials = self.credentials
        return storage

    @contextmanager
    def pinning(self) -> Iterator["Storage"]:
        """Yield a copy of this storage that pins each file opened inside the block to its current version.

        The pins outlast the block, and are sent to workers with the copy. This storage is not affected. Inside the
        block, the copy lists each folder only once.
        """
        pinned, pins = Storage(*self._settings), FileVersions()
        pinned.cache, pinned._remote = self.cache, self._remote
        pinned._derived, pinned._handles = self._derived, self._handles
        pinned._pins, pinned._listings = (*self._pins, pins), {}
        try:
            yield pinned
        finally:
            pins.stop_recording()
            pinned._listings = None

    def was_opened(self, path: str) -> bool:
        """Return whether a file has been opened inside the current `pinning` block."""
        return any(pins.is_recording(path) for pins in self._pins)

    def __enter__(self) -> Self:
        _active_storages.set((*_active_storages.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _active_storages.set(_active_storages.get()[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        # With the listings, spawned workers read the versions that their parent saw, and repeat no request.
        remote = self._remote
        state = remote.started, remote.listings, remote.client.commits, self.credentials, self._pins
        return type(self), self._settings, state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        remote = self._remote
        remote.started, remote.listings, remote.client.commits, remote.client.credentials, self._pins = state

    def open(self, path: str) -> File:
        """Return a handle on the current version of a local file, or the first seen version of a remote one.

        The handle needs no closing. A missing file raises `SampleError`, and so does a pinned file that has changed.
        """
        if member := split_member(path):
            return ArchiveMember(self.open(member[0]), *member[1:])
        try:
            return self._open(path)
        except SampleError as error:
            self._record_token("version", path)
            for form in ("NFC", "NFD") if error.kind == "missing" else ():  # macOS separates accents
                if (other := unicodedata.normalize(form, path)) != path and self.is_file(other):
                    return self._open(other)
            raise

    def _open(self, path: str) -> File:
        if "://" in path and paths.is_url(path):
            return self._check_pins(path, self._remote.open(path))
        status = local.status_of(path)
        file = self._handles.get(path)
        if file is None or file.stamp != local.stamp_of(status):
            file = self._handles[path] = local.LocalFile(path, status)
        return self._check_pins(path, file)

    def _check_pins(self, path: str, file: File) -> File:
        if (opened := opened_files.get()) is not None:
            opened.setdefault(path, file.version)
        if self.freshness_tokens is not None:
            self.freshness_tokens["version", path] = file.version
        if file.checked_against != (path, self._pins):  # a handle is for one version, so one check is enough
            for pins in self._pins:
                pins.check(path, file)
            file.checked_against = path, self._pins
        return file

    def open_whole(self, path: str) -> File:
        """Open a file that will be read completely. A remote file takes one request, even if it was not listed."""
        if not paths.is_url(path):
            return self.open(path)
        file = self.open(path) if split_member(path) else self._check_pins(path, self._remote.open(path, WHOLE))
        file.fetch_whole()
        return file

    def freshness_token(self, kind: str, path: str) -> object:
        """Return a value that stays equal while a file's "version", a folder's "names" or what a path "is" does."""
        if kind == "is":
            if self.is_file(path):
                return "file"
            return "folder" if self.is_folder(path) else None
        if kind == "version":
            with suppress(SampleError):
                return self._open(path).version
            return None
        if not paths.is_url(path):
            return local.names_version(path)
        listing = self._remote.listing(path)
        if not listing.available:
            return math.nan
        return hashlib.sha256(ascii((listing.files, listing.folders)).encode()).hexdigest()

    def _record_token(self, kind: str, path: str) -> None:
        if self.freshness_tokens is not None and (kind, path) not in self.freshness_tokens:
            self.freshness_tokens[kind, path] = math.nan  # NaN equals nothing, so it counts as changed
            with suppress(StorageError):
                self.freshness_tokens[kind, path] = self.freshness_token(kind, path)

    def list_folder(self, path: str) -> tuple[list[str], list[str]]:
        """Return the names of the files and of the folders in `path`, unsorted. Both are empty if it is no folder."""
        return self.entries(path)[:2]

    def entries(self, path: str) -> local.Entries:
        """Return the names in a folder. The caller must not change the lists."""
        self._record_token("names", path)
        if paths.is_url(path):
            listing = self._remote.listing(path)
            return local.Entries(listing.files, list(listing.folders))
        listings = {} if self._listings is None else self._listings
        if path not in listings:
            listings[path] = local.list_folder(path)
        return listings[path]

    def is_folder(self, path: str) -> bool:
        self._record_token("is", path)
        return self._remote.is_folder(path) if paths.is_url(path) else local.is_folder(path)

    def is_file(self, path: str) -> bool:
        self._record_token("is", path)
        return self._remote.is_file(path) if paths.is_url(path) else local.is_file(path)

    def existing(self, paths: Sequence[str], others: dict[str, list[str]] | None = None) -> list[bool]:
        """Return whether each path is a file. This lists each folder once, or checks file by file if it cannot.

        `others` has the files of local folders that nothing has asked for, and these paths are removed from it.
        """
        folders: dict[str, tuple[list[int], list[str]]] = {}
        for index, path in enumerate(paths):
            folder, slash, name = path.rpartition("/")
            folder = folder or slash or "."
            indices, names = folders.get(folder) or folders.setdefault(folder, ([], []))
            indices.append(index)
            names.append(name)
        found = [False] * len(paths)
        answers = parallel_map(lambda folder: self._existing_in(folder, folders[folder][1], others), list(folders))
        for (indices, _), answer in zip(folders.values(), answers, strict=True):
            for index, exists in zip(indices, answer, strict=True):
                found[index] = exists
        return found

    def _existing_in(self, folder: str, names: list[str], others: dict[str, list[str]] | None) -> list[bool]:
        self._record_token("names", folder)
        if paths.is_url(folder):
            return self._remote.existing(folder, names)
        try:
            files = set(self.entries(folder).files)
        except StorageError:  # a folder may allow opening its files without allowing a listing
            return [local.is_file(f"{folder}/{name}") for name in names]
        if others is not None:
            unasked = files.difference(names)
            others[f"{folder}/"] = list(unasked.intersection(others.get(f"{folder}/", unasked)))
        return [name in files for name in names]

    def walk(
        self, root: str, enter: Callable[[str, str], Hashable], strict: bool = True
    ) -> Iterator[tuple[str, str, local.Entries]]:
        """Yield the prefix, the real path and the entries of `root` and of each folder below it.

        A prefix is empty or ends in a slash. `enter(prefix, name)` is false for a subfolder to skip. Links are followed
        last, and a real folder is visited once for each value that `enter` gives for it, never below itself. Unless
        `strict`, a folder that cannot be listed counts as empty.
        """

        def listed(prefix: str) -> local.Entries:
            with suppress(*[] if strict else [StorageError]):
                return self.entries(paths.join(root, prefix).rstrip("/") or "/")
            return local.Entries([], [])

        def unseen(visits: list[_Visit]) -> list[_Visit]:
            return [x for x in visits if x.way[-1] not in x.way[:-1] and seen.setdefault((x.way[-1], x.value), x) is x]

        seen: dict[tuple[str, Hashable], _Visit] = {}
        level, linked = [_Visit("", (root if paths.is_url(root) else os.path.realpath(root),), None)], list[_Visit]()
        while level:
            deeper: list[_Visit] = []
            for (prefix, way, _), entries in zip(level, self.each(listed, [x.prefix for x in level]), strict=True):
                yield prefix, way[-1], entries
                for name in sorted(entries.folders):
                    if value := enter(prefix, name):
                        path, is_link = paths.join(way[-1], name), name in entries.links
                        visit = _Visit(f"{prefix}{name}/", (*way, os.path.realpath(path) if is_link else path), value)
                        (linked if is_link else deeper).append(visit)
            if not (level := unseen(deeper)):
                level, linked = unseen(linked), []

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `function` to each item and return the results in order. Threads start once a call waits for I/O."""
        return parallel_map(function, items) if len(items) > 1 else [function(item) for item in items]

    def prefetch(self, ranges: Iterable[tuple[File, int, int]]) -> AbstractContextManager[None]:
        """Fetch these (file, offset, length) ranges together, so that reads inside the block do not wait.

        `ranges` is iterated lazily, by the first read inside the block that has to wait.
        """
        return PrefetchScope(ranges)

    def derived(self, source: File, tag: str, make: Callable[[BinaryIO], None], size: int = 0) -> File:
        """Return a cached file with what `make` writes for this version of `source`. It is made once per machine.

        `size` is the number of bytes to reserve, if known. The result has the same `path` as `source`.
        """
        key = source.identity, tag
        if (file := self._derived.get(key)) is None:
            file = self._derived[key] = DerivedFile(self.cache, source, tag, make, size)
        return file

    def load_note(self, name: str) -> bytes | None:
        """Return the note last saved under `name` in the cache, or None if it was evicted or damaged."""
        return read_note(self.cache, name)

    def save_note(self, name: str, data: bytes) -> None:
        """Cache a small result that is costly to compute, unless it contains a secret or does not fit."""
        if not holds_secret(data):
            write_note(self.cache, name, data)

    def options_for(self, url: str) -> dict[str, Any]:
        """Return the `storage_options` to pass to the fsspec file system of `url`."""
        options = self.credentials.options_for(url)
        return {name: value for name, value in options.items() if name != "compare"}

    @property
    def credentials(self) -> Credentials:
        return self._remote.client.credentials

    @property
    def cache_dir(self) -> str:
        return self.cache.root

    def cache_bytes_for(self, file: File) -> int:
        """Return the number of bytes that all of `file` would take in the cache."""
        return file.size if file.remote and self._settings[1] is not None else 0

    def require_room(self, size: int, what: str) -> None:
        """Raise at start-up if `cache_limit` is below the `size` bytes that `what` needs at once."""
        self.cache.require_room(size, what)

    def check_cache_outside(self, root: str) -> None:
        """Raise if the cache is inside the dataset folder `root`. The default cache may be inside the home folder."""
        if paths.is_url(root):
            return
        dataset, cache = os.path.realpath(root), os.path.realpath(self.cache.folder)
        home = os.path.realpath(os.path.expanduser("~"))
        if self.cache.root == paths.normalize(default_folder()) and os.path.commonpath((dataset, home)) == dataset:
            return
        if os.path.commonpath((dataset, cache)) == dataset:
            raise RecipeError(
                f"the cache, {self.cache.root}, is inside the dataset's folder {root}, which is never "
                "written to. Set cache_dir (or LATENTPIPES_CACHE_DIR) to a folder outside it."
            )
