"""Finds what file names have in common, and whether two sets of files pair by name."""

import glob
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import methodcaller
from typing import NamedTuple

from ...core.named_splits import splits_of_files
from .listing import spread

TRIED = 16  # names that are tried to see whether two sets pair
VARIANT = r"_\d+"  # several files of one sample
TAILS = r"_[\w-]{22}", r"_[0-9a-f]{8,}", r"_\d+x\d+", VARIANT  # hashes and sizes, as caches have them


class Naming(NamedTuple):
    """A path is `folder`, any folders, `inner`, `start`, a stem, `tail`, and one of `suffixes`.

    The folders and the stem name its sample.
    """

    folder: str  # empty or with a closing slash, as is `inner`
    inner: str
    start: str
    suffixes: tuple[str, ...]
    tail: str = ""  # a regular expression

    def sample_of(self, path: str) -> str:
        suffix = next(suffix for suffix in self.suffixes if path.endswith(suffix))
        folders, slash, stem = path[len(self.folder) : len(path) - len(suffix)].rpartition("/")
        stem = re.sub(f"{self.tail}$", "", stem) if self.tail else stem
        return (folders + slash).removesuffix(self.inner) + stem[len(self.start) :]

    def samples_of(self, paths: Sequence[str]) -> list[str]:
        if self.inner or self.start or self.tail or len(self.suffixes) > 1:
            return list(map(self.sample_of, paths))
        part = slice(len(self.folder), -len(self.suffixes[0]) or None)
        return [path[part] for path in paths]

    def start_of(self, sample: str) -> str:
        """Return the sample's path up to the tail."""
        folders, slash, stem = sample.rpartition("/")
        return f"{self.folder}{folders}{slash}{self.inner}{self.start}{stem}"


def extension_of(path: str) -> str:
    match = re.search(r"\.(?=\d*[A-Za-z])[A-Za-z0-9]{1,12}\Z", path[-13:])
    return match[0] if match else ""


@dataclass(eq=False)
class Names:
    """A set of file names, and the namings that describe all of them."""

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
    def split(self) -> str | None:
        """Return the split that the first and the last file are in, such as train."""
        first, last = splits_of_files([self.files[0], self.files[-1]])
        return first if first == last else None

    @cached_property
    def is_flat(self) -> bool:
        start = len(self.folder)
        return not any(path.find("/", start) >= 0 for path in self.files)

    @cached_property
    def namings(self) -> list[Naming]:
        """Return every naming that fits, simplest first. The last includes all that the names share."""
        folders = [self.folder[: match.end()] for match in re.finditer("^|/", self.folder)][-3:]
        folder, _, name = self.files[0][len(self.folder) :].rpartition("/")
        stem = name.removesuffix(extension_of(name))
        inner = f"{folder.rpartition('/')[2]}/"
        in_inner = folder and all(path[: path.rfind("/") + 1].endswith(f"/{inner}") for path in self.files)
        inners = [inner] if in_inner else []
        starts = [stem[: match.end()] for match in re.finditer(r"[._-]|(?<=[A-Za-z])(?=\d)", stem)]
        starts = self._shared(starts, lambda x: lambda path: path.startswith(x, path.rfind("/") + 1))[-1:]
        ends = [stem[match.start() :] for match in re.finditer(r"^|(?=[._-])", stem)][::-1][:4]
        ends = self._shared(ends, lambda x: methodcaller("endswith", self._suffixes(x)))
        if ends and ends[-1] == stem:
            starts = []
        found = [
            Naming(folder, inner, start, self._suffixes(end))
            for inner, start, end, folder in product(["", *inners], ["", *starts], ["", *ends], folders)
            if len(start) + len(end) <= len(stem)
        ]
        return [Naming(self.folder, "", "", self.extensions), Naming(self.folder, "", "", ("",)), *found]

    @cached_property
    def tailed(self) -> list[Naming]:
        """Return the namings for names with a hash, a size or a number between stem and suffix."""
        close, files = self.namings[-1], spread(self.files, TRIED)
        plain = [self.namings[0], close._replace(start="")]
        return [
            naming._replace(tail=tail)
            for naming, tail in product(dict.fromkeys(plain), TAILS)
            if all(re.search(f"[^/]{tail}$", naming.sample_of(path)) for path in files)
        ]

    def has_sample(self, naming: Naming, sample: str, has: Callable[[str], bool]) -> bool:
        start = naming.start_of(sample)
        if not naming.tail:
            return any(has(start + suffix) for suffix in naming.suffixes)
        place = bisect_left(self.files, f"{start}_")
        return sample in naming.samples_of(self.files[place : place + TRIED])

    def _suffixes(self, end: str) -> tuple[str, ...]:
        return tuple(end + extension for extension in self.extensions)

    def _shared(self, parts: list[str], test: Callable[[str], Callable[[str], bool]]) -> list[str]:
        """Return the `parts` that all files have. Each part must extend the one before it."""
        while parts and not all(all(map(test(parts[-1]), some)) for some in (spread(self.files, TRIED), self.files)):
            parts = parts[:-1]
        return parts

    def globs(self, naming: Naming) -> list[str]:
        """Return the globs that match the files, relative to `folder`."""
        if len(self.files) == 1:
            return [glob.escape(self.files[0][len(self.folder) :])]
        start = "**/" * (not self.is_flat) + glob.escape(naming.inner + naming.start)
        is_whole = not naming.start and naming.sample_of(self.files[0]).endswith("/")
        return [f"{start}{'' if is_whole else '*'}{glob.escape(suffix)}" for suffix in naming.suffixes]


def pairing(first: Names, second: Names, has: Callable[[str], bool] | None = None) -> tuple[Naming, Naming] | None:
    """Return the namings by which at least half of `first` have a match in `second`.

    If `second` is only a sample of its files, `has` tests membership among all of them.
    """
    if len({first.split, second.split} - {None}) > 1:
        return None
    files = spread(first.files, TRIED)
    best, most = None, (len(files) - 1) // 2
    for naming in first.namings + first.tailed * (has is None):
        samples = [sample for sample in naming.samples_of(files) if sample]
        if 4 * len(set(samples)) <= len(files):
            continue
        for other in second.namings + [x for x in second.tailed if x.tail != VARIANT and has is None]:
            found = sum(second.has_sample(other, sample, has or second.__contains__) for sample in samples)
            if found == len(files):
                return naming, other
            if found > most:
                best, most = (naming, other), found
    return best
