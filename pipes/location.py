"""Defines `Location`, the path object with which recipes list and read files."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from .core.arguments import as_list
from .core.listing import find, require_found
from .core.names import matching
from .core.path_patterns import PathPatterns
from .core.trust import grant_credentials
from .formats.safetensors import read_header
from .formats.text import decode_text, read_json
from .storage import Storage, paths


class Location(os.PathLike[str]):
    """A local path or a URL. Every stage takes one wherever it takes a path.

    Neither it nor the paths made from it find what `ignore` matches, which is as for `account_for`.
    """

    def __init__(self, path: paths.PathLike, ignore: str | Sequence[str] = ()) -> None:
        self._path = paths.normalize(path)
        self._ignored = PathPatterns(self._path, as_list(ignore))
        self.storage: Storage = path.storage if isinstance(path, Location) else Storage.current()
        if not isinstance(path, Location):
            grant_credentials(self.storage, self._path)

    def __fspath__(self) -> str:
        return self._path

    def __str__(self) -> str:
        return paths.redact(self._path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: paths.PathLike) -> "Location":
        child = copy.copy(self)  # `name` may come from the data, so a server that it names gets no credentials
        child._path = paths.normalize(paths.join(self._path, os.path.expanduser(name)))
        return child

    @property
    def name(self) -> str:
        return paths.basename(self._path)

    @property
    def parent(self) -> "Location":
        """Return the folder above. The parent of a bucket or a host is itself, as for /."""
        above = paths.parent(self._path)
        return self if above.endswith(":/") else self / above

    def is_ignored(self) -> bool:
        return not self._ignored.others("/", [self._path])

    def is_file(self) -> bool:
        return not self.is_ignored() and self.storage.is_file(self._path)

    def is_dir(self) -> bool:
        return not self.is_ignored() and self.storage.is_folder(self._path)

    def find(self, *patterns: str, recursive: bool = False, required: bool = False) -> list[str]:
        """Return the sorted relative paths that match, as in `list_files`. If `required`, raise if there are none."""
        found = find(self.storage, self._path, patterns, recursive, ignored=[self._ignored])
        return require_found(found, self.storage, self._path, patterns) if required else found

    def read_bytes(self) -> bytes:
        return self.storage.open(self._path).read()

    def read_text(self, encoding: str | None = None) -> str:
        """Return the text with LF line ends. `encoding` is needed for text that is not Unicode."""
        return decode_text(self.storage.open(self._path), encoding=encoding)

    def read_json(self) -> Any:
        return read_json(self.storage.open(self._path))

    def tensor_names(self, pattern: str = "*") -> list[str]:
        """Return the keys of a safetensors file that match. Only its header is read."""
        return list(matching(pattern, read_header(self.storage.open(self._path)).tensors))
