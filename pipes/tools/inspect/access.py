"""The storage that an inspection reads through."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import RecipeError
from ...storage import File, Storage, paths

MAX_OPENED = 256  # files, for one stage
MAX_OPENED_BYTES = 1 << 28
MAX_OUTSIDE = 2_000  # folders

_START = re.compile(r"^([^:/]+)://(?:[^/?]*@)?([^/?]*)")  # a URL's scheme and host


class TooMany(Exception):
    """A stage opens more files than an inspection has time for."""


class Access(Storage):
    """Lists a folder once, limits what a trial may open, and asks no server but that of `path`."""

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None) -> None:
        super().__init__(storage_options)
        self.path = path
        self.reached = False  # a file at or below `path` was opened or found
        self._listings: dict[str, tuple[list[str], list[str]]] = {}
        self._outside = 0
        self._opened: dict[str, int] | None = None

    @contextmanager
    def pinning(self) -> Iterator[Storage]:
        yield self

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
        """A config whose URLs have the password and the signature of `path` back, which are never printed."""
        if isinstance(value, dict):
            return {key: self.with_secrets(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.with_secrets, value))
        if isinstance(value, str) and paths.is_url(value) and (start := _START.match(self.path)):
            return start[0] + _START.sub("", value, count=1)
        return value

    def open(self, path: str) -> File:
        self._refuse_elsewhere(path)
        file = super().open(path)
        self.reached |= self.holds(path)
        if (opened := self._opened) is not None:
            opened[path] = file.size
            if len(opened) > MAX_OPENED or (len(opened) > 2 and sum(opened.copy().values()) > MAX_OPENED_BYTES):
                raise TooMany
        return file

    def open_whole(self, path: str) -> File:
        self.open(path)
        return super().open_whole(path)

    def is_file(self, path: str) -> bool:
        self._refuse_elsewhere(path)
        return super().is_file(path)

    def existing(self, paths: Sequence[str]) -> list[bool]:
        for folder in {path.rpartition("/")[0] for path in paths if "://" in path}:
            self._refuse_elsewhere(folder)
        found = super().existing(paths)
        self.reached |= any(exists and self.holds(path) for path, exists in zip(paths, found, strict=True))
        return found

    def list_folder(self, path: str) -> tuple[list[str], list[str]]:
        if path not in self._listings:
            self._outside += not self.holds(path)
            if self._outside > MAX_OUTSIDE:
                raise RecipeError(f"there are too many folders around {paths.redact(self.path)} to look through.")
            self._listings[path] = super().list_folder(path)
        return self._listings[path]

    def _refuse_elsewhere(self, path: str) -> None:
        """A manifest may hold the URLs of millions of sites."""
        if paths.is_url(path) and _server(path) != _server(self.path):
            raise RecipeError(f"{paths.redact(path)} is on another server, which inspect does not ask.")


def _server(path: str) -> tuple[str, ...] | None:
    match = _START.match(path)
    return match.groups() if match else None
