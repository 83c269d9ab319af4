"""Groups files into kinds: by extension, and then by the parts of their names that mark content or sidecars."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import filterfalse, permutations
from typing import Any, NamedTuple

from ...core.path_patterns import as_text
from ...errors import SampleError
from ...formats.data_files import is_data
from ...formats.registry import FORMATS
from ...storage import Storage, paths
from .contents import MEDIA, Content, Form, read_content
from .listing import FolderScan, spread
from .names import Names, Naming, extension_of, pairing

MAX_KINDS = 40
MAX_PARTS = 12  # that one kind is divided into
MAX_ALIKE = 4  # parts with equal content that may be sidecars; more are class folders with the same file names
NAMES = 256  # the names that a division is tried on
HEADERS = 12  # read for each kind
SIZES = 64  # file sizes that are read for each kind

_WORD = r"[A-Za-z][A-Za-z0-9]*"
_DIVISIONS = [  # each finds a part of a path, without its extension, that may name the file's role
    re.compile(rf"([._-]{_WORD})$"),
    re.compile(r"([^/]*)/[^/]*$"),
    re.compile(r"(?:^|/)([A-Za-z_]+)[._\d-][^/]*$"),
    re.compile(r"(?:/|^(?=\D*$))([A-Za-z]\w*)$"),
    re.compile(r"^([^/]*)/"),
]
SHARE = re.compile(  # names a split or a shard; file names often repeat across those
    r"[\W_]*(train(ing)?|val(id(ation)?)?|test|dev|eval|(part|shard|chunk|rank|worker|split|batch|gpu|node)?[\W_\d]*)",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"\d.*\.")


@dataclass(eq=False)
class FileKind(Names):
    """The files that have one role in a dataset, such as its latents or its captions."""

    survey: "Survey"

    @cached_property
    def listed_by(self) -> Naming:
        """Return the widest naming that matches no other kind, so that files added later are found too."""
        close = self.namings[-1]
        words = re.findall(rf"(?:\.{_WORD})*$", close.suffixes[0].removesuffix(self.extensions[0]))[0]
        wide = Naming(self.folder, "", "", tuple(words + x for x in self.extensions))
        others = [x for kind in self.survey.kinds if kind is not self for x in spread(kind.files, NAMES)]
        others = [
            x for x in others if x.startswith(self.folder) and not (self.is_flat and "/" in x[len(self.folder) :])
        ]
        for naming in (wide, wide._replace(inner=close.inner), wide._replace(suffixes=close.suffixes)):
            if not any(
                x.endswith(naming.suffixes) and paths.parent(f"/{x}").endswith(naming.inner[:-1]) for x in others
            ):
                return naming
        return close

    @property
    def patterns(self) -> list[str]:
        return self.globs(self.listed_by)

    @property
    def avoids_folders(self) -> bool:
        """Return whether its folder has subfolders, and none of its files are in them."""
        return self.is_flat and bool(self.survey.storage.list_folder(self.survey.listing.path(self.folder))[1])

    @property
    def full_patterns(self) -> list[str]:
        """Return its patterns for `list_files` in the inspected folder, such as videos/**/*.latent.pt."""
        folder = glob.escape(self.folder) or "./" * self.avoids_folders
        return [folder + pattern for pattern in self.patterns]

    @property
    def name(self) -> str:
        return ", ".join(self.full_patterns) if len(self.files) > 1 else self.files[0]

    @cached_property
    def sampled(self) -> list[Content]:
        """Read a few of the files, or only one if they are shards, which are slow to index."""
        first = self.survey.content(self.files[0])
        names = spread(self.files, HEADERS) if first.form not in ("tar", "mds", "columns") else self.files[:1]
        return self.survey.storage.each(self.survey.content, names)

    @cached_property
    def form(self) -> Form:
        forms = Counter(content.form for content in self.sampled if not content.error)
        return max(forms, key=forms.__getitem__, default="other")

    @property
    def is_data(self) -> bool:
        """Return whether these are samples, and not notes or a format's index."""
        is_note = self.form == "value" and (len(self.files) == 1 or _is_metadata(self.files[0]))
        if self.form == "other":  # such as a format that no stage reads
            return self.bytes > 0 and bool(is_data(as_text(self.files[:1]), raw=len(self.files) > 1).true_count)
        return not is_note

    @cached_property
    def contents(self) -> list[Content]:
        return [content for content in self.sampled if content.form == self.form and not content.error]

    @property
    def keys(self) -> list[str]:
        """Return the keys that every sampled file has."""
        return [key for first in self.contents[:1] for key in first.keys if all(key in x.keys for x in self.contents)]

    @cached_property
    def bytes(self) -> int:
        """Return the total size, which is an estimate if there are more than `SIZES` files."""
        sizes = self.survey.storage.each(self.survey.size, spread(self.files, SIZES))
        return sum(sizes) * len(self.files) // len(sizes)


class KindPair(NamedTuple):
    """Two kinds whose files pair by name."""

    first: FileKind
    second: FileKind
    namings: tuple[Naming, Naming]
    count: int  # type: ignore[assignment]  # the files of `first` that have a match

    def swapped(self) -> "KindPair":
        return KindPair(self.second, self.first, self.namings[::-1], self.count)


class Survey:
    """The files of a listing, grouped into kinds."""

    def __init__(self, storage: Storage, listing: FolderScan, allow_pickle: bool, encoding: str | None) -> None:
        self.encoding = encoding
        self.text_options: dict[str, Any] = {"encoding": encoding} if encoding else {}  # for stages that read text
        self.pickle_options: dict[str, Any] = {"allow_pickle": True} if allow_pickle else {}
        self.storage, self.listing, self.allow_pickle = storage, listing, allow_pickle
        self._contents: dict[str, Content] = {}
        groups = sorted(self._by_extension(), key=lambda kind: -len(kind.files))[:MAX_KINDS]
        kinds = [part for kind in groups for part in self._divided(kind)]
        self.kinds = sorted(kinds, key=lambda kind: (-len(kind.files), kind.files[0]))[:MAX_KINDS]

    def content(self, name: str) -> Content:
        if name not in self._contents:
            self._contents[name] = read_content(self.storage, self.listing.path(name), self.allow_pickle, self.encoding)
        return self._contents[name]

    def size(self, name: str) -> int:
        with suppress(SampleError):
            return self.storage.open(self.listing.path(name)).size
        return 0

    @cached_property
    def pairs(self) -> list[KindPair]:
        found: list[KindPair] = []
        for first, second in permutations(self.kinds, 2):
            if len(first.files) < len(second.files) or (second, first) in [pair[:2] for pair in found]:
                continue
            if (len(first.files) == 1 or len(second.files) > 1) and (namings := pairing(first, second)):
                ours, theirs = namings[0].samples_of(first.files), namings[1].samples_of(second.files)
                count = len(ours) if ours == theirs else sum(map(set(theirs).__contains__, ours))
                found.append(KindPair(first, second, namings, count))
        return found

    def _by_extension(self) -> Iterator[FileKind]:
        """Group the files by extension. All images form one group, and so do all videos and all sounds."""
        by_tail = defaultdict(list)
        for name in self.listing.files:
            by_tail[name[name.rfind(".") :]].append(name)
        families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for tail, names in by_tail.items():
            extension = extension_of(tail)
            family = next((x for x in MEDIA if extension.lower() in FORMATS[x].endings), extension)
            families[family][extension] += names
        for group in families.values():
            yield FileKind(sorted(name for names in group.values() for name in names), tuple(sorted(group)), self)

    def _kind(self, files: list[str], like: FileKind) -> FileKind:
        extensions = like.extensions if len(like.extensions) == 1 else sorted(set(map(extension_of, files)))
        return FileKind(files, tuple(extensions), self)

    def _divided(self, kind: FileKind) -> list[FileKind]:
        if len(kind.files) > 1 and self.content(kind.files[0]).form not in ("tar", "mds"):
            for parts in self._divisions(kind):
                if len(parts) > 1:
                    return [part for files in parts for part in self._divided(self._kind(files, kind))]
        return [kind]

    def _divisions(self, kind: FileKind) -> Iterator[list[list[str]]]:
        start, names = len(kind.folder), spread(kind.files, NAMES)
        if odd := self._unnumbered(kind, names):
            yield [list(filterfalse(set(odd).__contains__, kind.files)), *([name] for name in odd)]
        words: list[Callable[[str], str]] = [partial(_word, division, start) for division in _DIVISIONS]
        for uniform in (True, False):
            for word in [*words, extension_of]:
                yield self._by_word(kind, names, word, uniform)

    def _unnumbered(self, kind: FileKind, names: list[str]) -> list[str]:
        """Return odd files such as stats.pt among numbered ones. They are too rare to be in the sample `names`."""
        numbered = [name for name in names if _NUMBERED.search(paths.basename(name))]
        if 4 * len(numbered) < 3 * len(names):
            return []
        inner = self.storage.list_folder(self.listing.path(kind.folder))[1]
        odd = [
            folder + name
            for folder in [kind.folder, *(f"{kind.folder}{x}/" for x in inner if len(inner) <= MAX_PARTS)]
            for name in filterfalse(_NUMBERED.search, self.storage.list_folder(self.listing.path(folder))[0])
            if folder + name in kind
        ]
        usual = self._outlines(numbered)
        folder = self._kind(numbered, kind).folder
        return [
            x
            for x in odd
            if len(odd) <= MAX_PARTS
            and (self.content(x).outline not in usual or _is_metadata(x) or _is_above(x, folder))
        ]

    def _by_word(self, kind: FileKind, names: list[str], word: Callable[[str], str], uniform: bool) -> list[list[str]]:
        """Divide the files by `word` of their names. With `uniform`, each part must have one kind of content."""
        words = defaultdict(list)
        for name in names:
            words[word(name)].append(name)
        if not 1 < len(words) <= MAX_PARTS:
            return []
        parts = {key: self._kind(files, kind) for key, files in words.items()}
        outlines = {key: self._outlines(files) for key, files in words.items()}
        if uniform and max(map(len, outlines.values())) > 1:
            return []

        def has_sidecar(key: str) -> bool:
            alike = [x for x in parts if outlines[x] == outlines[key] and not (x and SHARE.fullmatch(x))]
            alike = [x for x in alike if x == key or re.sub(r"\d", "", x) != re.sub(r"\d", "", key)]
            return (key in alike and len(alike) <= MAX_ALIKE) and any(
                pairing(parts[key], parts[x], lambda name, x=x: name in kind and word(name) == x)  # type: ignore[misc]
                for x in alike
                if x != key
            )

        usual = outlines[max(words, key=lambda key: len(words[key]))]
        labels = {key: (outlines[key] or usual, key if has_sidecar(key) else None) for key in words}
        if len(set(labels.values())) == 1:
            return []
        divided = defaultdict(list)
        for name in kind.files:
            divided[labels.get(word(name), (usual, None))].append(name)
        return list(divided.values())

    def _outlines(self, files: list[str]) -> frozenset[object]:
        """Return the outlines of a few readable files, so that a damaged file does not become a kind."""
        return frozenset(x.outline for x in self.storage.each(self.content, spread(files, 4)) if not x.error)


def _word(division: re.Pattern[str], start: int, name: str) -> str:
    match = division.search(name[start : name.rfind(".")])
    return match[1] if match else ""


def _is_metadata(name: str) -> bool:
    return bool(re.search(r"(?i)(^|/)(readme|licen[cs]e|metadata|index|state|config|dataset|stats)[^/]*$", name))


def _is_above(name: str, folder: str) -> bool:
    """Return whether `name` is above `folder`, as empty_prompt.pt is above the embeddings that it resembles."""
    return folder.startswith(name[: name.rfind("/") + 1]) and not name.startswith(folder)
