"""The one door to files, local or remote."""

import hashlib
import math
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, BinaryIO, TypeVar

from typing_extensions import Self

from ..errors import RecipeError, SampleError, StorageError
from . import local, paths
from .cache.derived import DerivedFile, read_note, write_note
from .cache.folder import Cache, usual_folder
from .file import WHOLE, ArchiveMember, File, split_member
from .file_versions import FileVersions
from .lru import LruCache
from .prefetch import PrefetchScope
from .remote.catalog import Remote
from .remote.credentials import Credentials
from .secrets import holds_secret
from .threads import parallel_map

T = TypeVar("T")
R = TypeVar("R")

_ambient: ContextVar[tuple["Storage", ...]] = ContextVar("latentpipes_storage", default=())


def _is_visible(prefix: str, name: str) -> bool:
    return not name.startswith(".")


class Storage:
    """How to reach remote files and where to cache them.

    Pipes and recipes started inside `with Storage(...):` use these settings.
    """

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: paths.PathLike | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        self._cache = Cache(cache_dir, cache_limit)
        self._settings: tuple[Any, ...] = (
            storage_options,
            None if cache_dir is None else self._cache.root,
            cache_limit,
        )
        self._remote = Remote(Credentials(storage_options), self._cache, caches_ranges=cache_dir is not None)
        self._derived: LruCache[tuple[str, str], File] = LruCache()
        self._handles: LruCache[str, File] = LruCache()
        self._pins: tuple[FileVersions, ...] = ()
        self.looks: dict[tuple[str, str], object] | None = None  # if set, it collects each `look` that is relied on

    @classmethod
    def current(cls, *settings: Any) -> "Storage":
        """The storage of the innermost `with`, with those of `settings` that are not None put over it."""
        outer = _ambient.get()[-1] if _ambient.get() else cls()
        return outer if all(setting is None for setting in settings) else outer.changed(*settings)

    def changed(self, *settings: Any) -> "Storage":
        storage = Storage(*(old if new is None else new for old, new in zip(self._settings, settings, strict=True)))
        if settings[0] is None:  # the same credentials stay with the same servers
            storage._remote.client.credentials = self.credentials
        return storage

    @contextmanager
    def pinning(self) -> Iterator["Storage"]:
        """A storage like this one that holds every file opened inside the block to the version it had then.

        The hold outlasts the block, and goes with the new storage to workers. This one is not affected.
        """
        pinned, pins = Storage(*self._settings), FileVersions()
        pinned._cache, pinned._remote = self._cache, self._remote
        pinned._derived, pinned._handles = self._derived, self._handles
        pinned._pins = (*self._pins, pins)
        try:
            yield pinned
        finally:
            pins.stop_recording()

    def __enter__(self) -> Self:
        _ambient.set((*_ambient.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _ambient.set(_ambient.get()[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        # With the listings, spawned workers read the versions that their parent saw, and ask nothing again.
        remote = self._remote
        state = remote.started, remote.listings, remote.client.commits, self.credentials, self._pins
        return type(self), self._settings, state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        remote = self._remote
        remote.started, remote.listings, remote.client.commits, remote.client.credentials, self._pins = state

    def open(self, path: str) -> File:
        """A handle on the file as it is now; for a remote one, as this storage first saw it.

        It needs no closing. A missing file is a `SampleError`, and so is a change to one that `pinning` holds.
        """
        if member := split_member(path):
            return ArchiveMember(self.open(member[0]), *member[1:])
        try:
            return self._open(path)
        except SampleError as error:
            self._note("version", path)
            for form in ("NFC", "NFD") if error.kind == "missing" else ():  # macOS spells accents its own way
                if (other := unicodedata.normalize(form, path)) != path and self.is_file(other):
                    return self._open(other)
            raise

    def _open(self, path: str) -> File:
        if "://" in path and paths.is_url(path):
            return self._held(path, self._remote.open(path))
        status = local.status_of(path)
        file = self._handles.get(path)
        if file is None or file.stamp != local.stamp_of(status):
            file = self._handles[path] = local.LocalFile(path, status)
        return self._held(path, file)

    def _held(self, path: str, file: File) -> File:
        if self.looks is not None:
            self.looks["version", path] = file.version
        if file.held_by != (path, self._pins):  # a handle stands for one version, so once is enough
            for pins in self._pins:
                pins.hold(path, file)
            file.held_by = path, self._pins
        return file

    def open_whole(self, path: str) -> File:
        """`open` for a file that is needed whole. A remote one takes a single request, listed or not."""
        if not paths.is_url(path):
            return self.open(path)
        file = self.open(path) if split_member(path) else self._held(path, self._remote.open(path, WHOLE))
        file.fetch_whole()
        return file

    def look(self, kind: str, path: str) -> object:
        """A value that is equal while a file's "version", a folder's "names", or what "is" at a path is unchanged."""
        if kind == "is":
            return "file" if self.is_file(path) else "folder" if self.is_folder(path) else None
        if kind == "version":
            with suppress(SampleError):
                return self._open(path).version
            return None
        if not paths.is_url(path):
            return local.names_version(path)
        listing = self._remote.listing(path)
        return (
            hashlib.sha256(ascii((listing.files, listing.folders)).encode()).hexdigest() if listing.given else math.nan
        )

    def _note(self, kind: str, path: str) -> None:
        if self.looks is not None and (kind, path) not in self.looks:
            self.looks[kind, path] = math.nan  # which equals nothing
            with suppress(StorageError):
                self.looks[kind, path] = self.look(kind, path)

    def list_folder(self, path: str) -> tuple[list[str], list[str]]:
        """The names of the files and of the folders in `path`, in any order; none if it is no folder."""
        self._note("names", path)
        if paths.is_url(path):
            listing = self._remote.listing(path)
            return listing.files, list(listing.folders)
        return local.list_folder(path)

    def is_folder(self, path: str) -> bool:
        self._note("is", path)
        return self._remote.is_folder(path) if paths.is_url(path) else local.is_folder(path)

    def is_file(self, path: str) -> bool:
        self._note("is", path)
        return self._remote.is_file(path) if paths.is_url(path) else local.is_file(path)

    def existing(self, paths: Sequence[str]) -> list[bool]:
        """Whether each is a file, from one listing a folder; file by file only where there is no listing."""
        folders: dict[str, tuple[list[int], list[str]]] = {}
        for index, path in enumerate(paths):
            folder, slash, name = path.rpartition("/")
            folder = folder or slash or "."
            indices, names = folders.get(folder) or folders.setdefault(folder, ([], []))
            indices.append(index)
            names.append(name)
        found = [False] * len(paths)
        answers = parallel_map(lambda folder: self._existing_in(folder, folders[folder][1]), list(folders))
        for (indices, _), answer in zip(folders.values(), answers, strict=True):
            for index, exists in zip(indices, answer, strict=True):
                found[index] = exists
        return found

    def _existing_in(self, folder: str, names: list[str]) -> list[bool]:
        self._note("names", folder)
        if paths.is_url(folder):
            return self._remote.existing(folder, names)
        try:
            files = set(local.list_folder(folder)[0])
        except StorageError:  # a folder may allow opening its files without allowing a listing
            return [local.is_file(f"{folder}/{name}") for name in names]
        return [name in files for name in names]

    def walk(
        self, root: str, depth: int | None = None, enter: Callable[[str, str], bool] | None = None
    ) -> Iterator[tuple[str, list[str]]]:
        """(prefix, file names) for each folder down to `depth` levels below `root`.

        `enter(prefix, name)` says which sub-folders to enter; by default, all but hidden ones.
        A prefix is empty or ends in a slash. Links are followed, except to a folder that is being walked.
        """

        def listed(folder: str) -> tuple[str, list[str], list[str]]:
            return folder if paths.is_url(folder) else os.path.realpath(folder), *self.list_folder(folder)

        level: list[tuple[str, tuple[str, ...]]] = [("", ())]  # each with the real paths of the folders above it
        while level:
            listings = self.each(listed, [paths.join(root, prefix).rstrip("/") or "/" for prefix, _ in level])
            deeper = []
            for (prefix, above), (real, files, folders) in zip(level, listings, strict=True):
                if real not in above:
                    yield prefix, files
                    names = sorted(folders) if depth is None or len(above) < depth else ()
                    deeper += [(f"{prefix}{x}/", (*above, real)) for x in names if (enter or _is_visible)(prefix, x)]
            level = deeper

    def each(self, function: Callable[[T], R], items: Sequence[T], like: str = "") -> list[R]:
        """`function` of each item, in order; on threads once they wait for storage. `like` plays no part."""
        return parallel_map(function, items) if len(items) > 1 else [function(item) for item in items]

    def prefetch(self, ranges: Iterable[tuple[File, int, int]]) -> AbstractContextManager[None]:
        """Fetch these (file, offset, length) ranges together, so that reads inside the block do not wait.

        `ranges` is iterated inside the block, by the first read that has to wait, or else never.
        """
        return PrefetchScope(ranges)

    def derived(self, source: File, tag: str, make: Callable[[BinaryIO], None], size: int = 0) -> File:
        """What `make` writes for this version of `source`, made once a machine and kept in the cache.

        `size` is the room to free first, if known. The result's `path` is the source's.
        """
        key = source.identity, tag
        if (file := self._derived.get(key)) is None:
            file = self._derived[key] = DerivedFile(self._cache, source, tag, make, size)
        return file

    def remembered(self, name: str) -> bytes | None:
        """The note last stored under `name` in the cache, unless it was evicted or damaged."""
        return read_note(self._cache, name)

    def remember(self, name: str, data: bytes) -> None:
        """Store a note that is costly to work out again, unless it holds a secret or the cache cannot take it."""
        if not holds_secret(data):
            write_note(self._cache, name, data)

    def options_for(self, url: str) -> dict[str, Any]:
        """Those of the `storage_options` that are meant for the fsspec file system of `url`."""
        options = self.credentials.options_for(url)
        return {name: value for name, value in options.items() if name != "compare"}

    @property
    def credentials(self) -> Credentials:
        return self._remote.client.credentials

    @property
    def cache(self) -> Cache:
        return self._cache

    @property
    def cache_dir(self) -> str:
        return self._cache.root

    def room_for(self, file: File) -> int:
        """The bytes that all of `file` takes in the cache."""
        return file.size if file.remote and self._settings[1] is not None else 0

    def require_room(self, size: int, what: str) -> None:
        """Refuse, at start, a `cache_limit` below the `size` bytes that `what` needs at once."""
        self._cache.require_room(size, what)

    def check_outside(self, root: str) -> None:
        """Refuse a cache that lies inside the dataset folder `root`. The home folder may hold the usual one."""
        if paths.is_url(root):
            return
        dataset, cache = os.path.realpath(root), os.path.realpath(self._cache.folder)
        home = os.path.realpath(os.path.expanduser("~"))
        if self._cache.root == paths.normalize(usual_folder()) and os.path.commonpath((dataset, home)) == dataset:
            return
        if os.path.commonpath((dataset, cache)) == dataset:
            raise RecipeError(
                f"the cache, {self._cache.root}, lies inside the dataset's folder {root}, which is never "
                "written to. Set cache_dir (or LATENTPIPES_CACHE_DIR) to a folder outside it."
            )
