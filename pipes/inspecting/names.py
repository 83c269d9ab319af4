"""What the names of some files have in common, and whether two sets of files pair by name."""

import glob
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import methodcaller
from typing import NamedTuple

from .listing import spread

TRIED = 16  # names, to see whether two sets pair


class Naming(NamedTuple):
    """A path is `folder`, any folders, `inner`, `start`, a stem, and one of `endings`. What varies is its sample."""

    folder: str  # empty or with a closing slash, as is `inner`
    inner: str
    start: str
    endings: tuple[str, ...]

    def sample_of(self, path: str) -> str:
        ending = next(ending for ending in self.endings if path.endswith(ending))
        folders, slash, stem = path[len(self.folder) : len(path) - len(ending)].rpartition("/")
        return (folders + slash).removesuffix(self.inner) + stem[len(self.start) :]

    def samples_of(self, paths: Sequence[str]) -> list[str]:
        if self.inner or self.start or len(self.endings) > 1:
            return list(map(self.sample_of, paths))
        part = slice(len(self.folder), -len(self.endings[0]) or None)
        return [path[part] for path in paths]

    def paths_of(self, sample: str) -> Iterator[str]:
        folders, slash, stem = sample.rpartition("/")
        return (f"{self.folder}{folders}{slash}{self.inner}{self.start}{stem}{ending}" for ending in self.endings)


def extension_of(path: str) -> str:
    match = re.search(r"\.(?=\d*[A-Za-z])[A-Za-z0-9]{1,12}\Z", path[-13:])
    return match[0] if match else ""


@dataclass(eq=False)
class Names:
    files: list[str]  # sorted
    extensions: tuple[str, ...]

    def __contains__(self, path: str) -> bool:
        place = bisect_left(self.files, path)
        return self.files[place : place + 1] == [path]

    @cached_property
    def folder(self) -> str:
        shared = os.path.commonprefix([self.files[0], self.files[-1]])  # noqa: RUF071  # cut at a slash below
        return shared[: shared.rfind("/") + 1]

    @cached_property
    def is_flat(self) -> bool:
        start = len(self.folder)
        return not any(path.find("/", start) >= 0 for path in self.files)

    @cached_property
    def namings(self) -> list[Naming]:
        """Every way to divide the names, with the plainest first. The last takes all that they share."""
        folders = [self.folder[: match.end()] for match in re.finditer("^|/", self.folder)][-3:]
        folder, _, name = self.files[0][len(self.folder) :].rpartition("/")
        stem = name.removesuffix(extension_of(name))
        inner = f"{folder.rpartition('/')[2]}/"
        inners = [inner] * bool(
            folder and all(path[: path.rfind("/") + 1].endswith(f"/{inner}") for path in self.files)
        )
        starts = [stem[: match.end()] for match in re.finditer(r"[._-]|(?<=[A-Za-z])(?=\d)", stem)]
        starts = self._shared(starts, lambda x: lambda path: path.startswith(x, path.rfind("/") + 1))[-1:]
        ends = [stem[match.start() :] for match in re.finditer(r"^|(?=[._-])", stem)][::-1][:4]
        ends = self._shared(ends, lambda x: methodcaller("endswith", self._endings(x)))
        if ends and ends[-1] == stem:
            starts = []
        found = [
            Naming(folder, inner, start, self._endings(end))
            for inner, start, end, folder in product(["", *inners], ["", *starts], ["", *ends], folders)
            if len(start) + len(end) <= len(stem)
        ]
        return [Naming(self.folder, "", "", self.extensions), Naming(self.folder, "", "", ("",)), *found]

    def _endings(self, end: str) -> tuple[str, ...]:
        return tuple(end + extension for extension in self.extensions)

    def _shared(self, parts: list[str], test: Callable[[str], Callable[[str], bool]]) -> list[str]:
        """Those of `parts`, each longer than the last, that all files have."""
        while parts and not all(all(map(test(parts[-1]), some)) for some in (spread(self.files, TRIED), self.files)):
            parts = parts[:-1]
        return parts

    def globs(self, naming: Naming) -> list[str]:
        """For the paths below `folder`."""
        if len(self.files) == 1:
            return [glob.escape(self.files[0][len(self.folder) :])]
        start = "**/" * (not self.is_flat) + glob.escape(naming.inner + naming.start)
        is_whole = not naming.start and naming.sample_of(self.files[0]).endswith("/")
        return [f"{start}{'' if is_whole else '*'}{glob.escape(ending)}" for ending in naming.endings]


def pairing(first: Names, second: Names, has: Callable[[str], bool] | None = None) -> tuple[Naming, Naming] | None:
    """The namings by which at least half of `first` have a partner in `second`, which `has` tells the files of."""
    has, files = has or second.__contains__, spread(first.files, TRIED)
    best, most = None, (len(files) - 1) // 2
    for own in first.namings:
        samples = [sample for sample in own.samples_of(files) if sample]
        for other in second.namings:
            found = sum(any(map(has, other.paths_of(sample))) for sample in samples)
            if found == len(files):
                return own, other
            if found > most:
                best, most = (own, other), found
    return best
