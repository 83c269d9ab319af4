"""Lists all files below a path."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ...core.listing import is_clutter, is_listed
from ...errors import RecipeError, StorageError, warn
from ...messages import format_list
from ...storage import Storage, paths

T = TypeVar("T")

AT_ONCE = 64  # folders that are listed concurrently
_STORES = {"data.mdb": "LMDB", ".zgroup": "Zarr", ".zarray": "Zarr", "zarr.json": "Zarr"}  # by a file in its folder


@dataclass
class FolderScan:
    """The files that were found below a folder."""

    root: str  # the folder, or that of a single file
    files: list[str] = field(default_factory=list)  # sorted, and relative to `root`
    stores: dict[str, str] = field(default_factory=dict)  # the type of each database, by its folder
    unlisted: int = 0  # folders that were still waiting when the limit was reached

    def path(self, name: str) -> str:
        return paths.join(self.root, name).rstrip("/") or "/"


def spread(items: Sequence[T], count: int) -> list[T]:
    """Return the first, the last and items between, at uneven steps so that alternating kinds are all sampled."""
    if len(items) <= count:
        return list(items)
    places = {0, len(items) - 1} | {int(step * 0.618033988749895 % 1 * len(items)) for step in range(1, count - 1)}
    return [items[place] for place in sorted(places)]


def list_all(storage: Storage, path: str, max_files: int) -> FolderScan:
    """List up to about `max_files` files (0 is all), in hidden folders too, where some trainers keep latents."""
    if not (paths.is_web(path) and storage.list_folder(path)[0]) and not storage.is_folder(path):
        if not storage.is_file(path):
            raise RecipeError(f"{paths.redact(path)}: there is no such file or folder. Correct the path.")
        stores = {path: "LMDB"} if path.endswith((".mdb", ".lmdb")) else {}
        return FolderScan(paths.parent(path), [paths.basename(path)], stores)
    listing, seen, failures = FolderScan(path), set[str](), list[str]()

    def listed(prefix: str) -> tuple[str, list[str], list[str]]:
        folder = listing.path(prefix)
        try:
            return folder if paths.is_url(folder) else os.path.realpath(folder), *storage.list_folder(folder)
        except StorageError as error:
            if not prefix:
                raise
            failures.append(str(error))
            return folder, [], []

    level = [""]
    while level:
        deeper: list[str] = []
        level.sort(key=lambda prefix: prefix.split("/")[::-1])  # at the limit, videos/part7 has its captions/part7
        for start in range(0, len(level), AT_ONCE):
            if 0 < max_files <= len(listing.files):
                listing.unlisted += len(level) - start
                break
            prefixes = level[start : start + AT_ONCE]
            for prefix, (real, files, folders) in zip(prefixes, storage.each(listed, prefixes), strict=True):
                if real not in seen:
                    seen.add(real)
                    if markers := _STORES.keys() & files:  # a Zarr store has a file for each chunk
                        listing.stores[listing.path(prefix)] = _STORES[min(markers)]
                        if "data.mdb" not in markers:
                            continue
                    listing.files += [prefix + name for name in sorted(files) if name[0] != "."]
                    deeper += [
                        f"{prefix}{name}/" for name in folders if not is_clutter(name) and is_listed(name.lstrip("."))
                    ]
        level = deeper
    if failures:
        warn(format_list(sorted(failures), 5, "\n"))
    listing.files.sort()
    return listing
