"""Limits and caches the reads of an inspection."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import RecipeError
from ...formats.built_in import Json, Numpy, Safetensors, Torch
from ...formats.tar import Member
from ...storage import File, Storage, paths
from ...storage.file_versions import FileVersions
from ...storage.local import Entries
from .contents import MANIFESTS
from .heads import HEAD, MAX_WHOLE, first_records, first_samples, is_list_of_objects
from .names import extension_of

MAX_OPENED = 256  # files that one stage may open
MAX_OPENED_BYTES = 1 << 28
MAX_OUTSIDE = 2_000  # folders that may be listed outside the inspected path

_MAY_BE_READ_WHOLE = *Torch.endings, *Numpy.endings, *Safetensors.endings, *Json.endings
_ORIGIN = re.compile(r"^([^:/]+)://(?:[^/?]*@)?([^/?]*)")  # a URL's scheme and host


class OpenLimitError(Exception):
    """A stage opens more files than an inspection has time for."""


class _LimitedFile(File):
    """Wraps a large file, and raises instead of reading more than `MAX_OPENED_BYTES` of it."""

    def __init__(self, file: File) -> None:
        super().__init__(file.path, file.size, file.stamp)
        self._file, self._bytes_left, self.remote = file, MAX_OPENED_BYTES, file.remote

    def read_into(self, offset: int, target: memoryview) -> None:
        self._bytes_left -= len(target)
        if self._bytes_left < 0:
            raise RecipeError(f"{self.path} is too large for inspect. Try it with `latentpipes run`.")
        self._file.read_into(offset, target)


class Access(Storage):
    """A storage that lists each folder once, limits what a trial opens, and contacts only the server of `path`."""

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None) -> None:
        super().__init__(storage_options)
        self.path = path
        self.reached = False  # a file at or below `path` was opened or found
        self._listings: dict[str, Entries] = {}
        self.cut_manifests: set[str] = set()  # the manifests and tars of which the running trial got only the start
        self.is_in_trial = False
        self._outside = 0
        self._tars: dict[str, tuple[list[Member], bool]] = {}
        self._opened: dict[str, int] | None = None

    @contextmanager
    def pinning(self) -> Iterator[Storage]:
        outer, self._pins = self._pins, (FileVersions(),)
        try:
            yield self
        finally:
            self._pins = outer

    @contextmanager
    def trial(self) -> Iterator[None]:
        self.cut_manifests, self.is_in_trial = set(), True
        try:
            with self:
                yield
        finally:
            self.is_in_trial = False

    @contextmanager
    def limited(self) -> Iterator[None]:
        self._opened = {}
        try:
            yield
        finally:
            self._opened = None

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith((f"{self.path.rstrip('/')}/", f"{self.path}::"))

    def with_secrets(self, value: Any) -> Any:
        """Return the config `value` with the credentials of `path`, which are never printed, restored in its URLs."""
        if isinstance(value, dict):
            return {key: self.with_secrets(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.with_secrets, value))
        if isinstance(value, str) and paths.is_url(value) and (start := _ORIGIN.match(self.path)):
            return start[0] + _ORIGIN.sub("", value, count=1)
        return value

    def open(self, path: str) -> File:
        self._check_server(path)
        file = super().open(path)
        self.reached |= self.holds(path)
        if (opened := self._opened) is not None:
            opened[path] = file.size
            if len(opened) > MAX_OPENED or (len(opened) > 2 and sum(opened.copy().values()) > MAX_OPENED_BYTES):
                raise OpenLimitError
        format = self.is_in_trial and file.size > MAX_WHOLE and MANIFESTS.get(extension_of(path).lower())
        if format and (format != "json" or is_list_of_objects(file.read(0, HEAD))):
            self.cut_manifests.add(path)
            return first_records(file)
        is_limited = file.size > MAX_OPENED_BYTES and extension_of(file.path).lower() in _MAY_BE_READ_WHOLE
        return _LimitedFile(file) if is_limited else file

    def first_members(self, file: File) -> list[Member]:
        if file.identity not in self._tars:
            self._tars[file.identity] = first_samples(file)
        members, is_whole = self._tars[file.identity]
        if not is_whole:
            self.cut_manifests.add(file.path)
        return members

    def open_whole(self, path: str) -> File:
        file = self.open(path)
        return file if path in self.cut_manifests or isinstance(file, _LimitedFile) else super().open_whole(path)

    def was_opened(self, path: str) -> bool:
        return bool(self.cut_manifests) or super().was_opened(path)

    def is_file(self, path: str) -> bool:
        self._check_server(path)
        return super().is_file(path)

    def existing(self, paths: Sequence[str], others: dict[str, list[str]] | None = None) -> list[bool]:
        for folder in {path.rpartition("/")[0] for path in paths if "://" in path}:
            self._check_server(folder)
        found = super().existing(paths, others)
        self.reached |= any(exists and self.holds(path) for path, exists in zip(paths, found, strict=True))
        return found

    def entries(self, path: str) -> Entries:
        if path not in self._listings:
            self._outside += not self.holds(path)
            if self._outside > MAX_OUTSIDE:
                raise RecipeError(f"there are too many folders around {paths.redact(self.path)} to search.")
            self._listings[path] = super().entries(path)
        return self._listings[path]

    def _check_server(self, path: str) -> None:
        """Raise for a URL on another server, since a manifest may name millions of sites."""
        if paths.is_url(path) and _server(path) != _server(self.path):
            raise RecipeError(f"{paths.redact(path)} is on another server, which inspect does not contact.")


def _server(path: str) -> tuple[str, ...] | None:
    match = _ORIGIN.match(path)
    return match.groups() if match else None
