"""Collects the YAML stages of a suggested pipe, with a load stage for each kind of file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, NamedTuple

from ...core.names import is_glob
from ...formats.registry import FORMATS, has_value
from ...storage import paths
from .kinds import SHARE, FileKind

MAX_KEYS = 12  # a file with more keys is loaded into a single field
FRAMES = 8
SIDES = {"image": 512, "video": 256}
LOADABLE = "tensors", "video", "audio", "image", "value"


class DraftStage(NamedTuple):
    """One entry under `stages:`."""

    stage: str
    arguments: Any
    comment: str = ""  # fixed text; a name from the data has to go through `yaml_file.dump`


@dataclass
class Draft:
    """A suggested pipe without its batching."""

    table: list[DraftStage] = field(default_factory=list)
    loads: list[DraftStage] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)  # to select; an empty list keeps all
    probes: dict[str, dict[str, Any]] = field(default_factory=dict)  # the arguments of `probe` for each field
    kinds: list[FileKind] = field(default_factory=list)

    def add(self, stage: str, comment: str = "", /, **arguments: Any) -> None:
        self.table.append(DraftStage(stage, {key: x for key, x in arguments.items() if x is not None}, comment))

    def load(self, name: str, kind: FileKind) -> None:
        """Load the files of `kind`, whose paths are in the column `name`."""
        self.kinds.append(kind)
        pickled = kind.survey.pickle_options
        if kind.form in SIDES:
            self.load_pixels(name, kind.form, [content.items[""].shape or () for content in kind.contents])
        elif kind.form == "audio":
            self.load_sound(name)
        elif kind.form == "tensors" and 0 < len(kind.keys) <= MAX_KEYS and not any(map(is_glob, kind.keys)):
            keys = {f"{name}_{key}" if self._is_taken(key, name) else key: key for key in kind.keys}
            given = list(keys) if list(keys) == kind.keys else keys
            self.loads.append(DraftStage("load_file", {"fields": name, "keys": given, **pickled}))
            self.fields += keys
            self.probes |= {alias: {"field": name, "key": key, **pickled} for alias, key in keys.items()}
        else:
            options = pickled | (kind.survey.text_options if kind.form == "value" else {})
            self.loads.append(DraftStage("load_file", {"fields": name, **options} if options else name))
            self.fields.append(name)
            self.probes[name] = {"field": name, **pickled}

    def load_pixels(self, name: str, form: str, shapes: Sequence[Sequence[int]]) -> None:
        side = min([SIDES[form], *(size for shape in shapes for size in shape[-2:])])
        frames = {"num_frames": FRAMES} if form == "video" else {}
        arguments = {"field": name, **frames, "size": side}
        self.loads.append(DraftStage("decode_frames" if frames else "load_image", arguments, "choose the size"))
        self.fields.append(name)

    def load_sound(self, name: str) -> None:
        arguments = {"field": name, "rate": 16000, "start": "random", "duration": 10, "short": "pad"}
        self.loads.append(DraftStage("decode_audio", arguments, "choose the rate and the duration"))
        self.fields += [name, f"{name}_mask"]

    def _is_taken(self, key: str, name: str) -> bool:
        columns = [step.arguments.get("to", step.arguments.get("field")) for step in self.table]
        return key in self.fields or (key != name and key in columns)


def shown(path: str) -> str:
    """Return `path` as a user would type it, but without a URL's secrets."""
    return paths.shown(path, listed=True) if paths.is_url(path) else path


def folder_of(kind: FileKind, folder: str | None = None) -> str:
    return shown(kind.survey.listing.path(kind.folder if folder is None else folder))


def one_or_all(items: Sequence[str]) -> str | list[str]:
    return items[0] if len(items) == 1 else list(items)


def field_names(kinds: Sequence[FileKind], taken: Sequence[str] = ()) -> list[str]:
    """Name each kind after the first word of its paths that the others lack, or else after its content."""
    options = [_words(kind) for kind in kinds]
    names = list(taken)
    for choices in options:
        others = {word for words in options if words is not choices for word in words}
        name = next((word for word in choices if word not in others and word not in names), choices[-1])
        numbered = (f"{name}_{number}" for number in count(2))
        names.append(next(x for x in chain([name], numbered) if x not in names))
    return names[len(taken) :]


def _words(kind: FileKind) -> list[str]:
    naming = kind.namings[-1]
    end = naming.suffixes[0].removesuffix(kind.extensions[0]).rpartition(".")[2]
    end = "" if has_value(f".{end}") or f".{end}" in (*FORMATS["video"].endings, *FORMATS["audio"].endings) else end
    words = [end, naming.inner, kind.folder.rstrip("/").rpartition("/")[2]]
    plain = kind.contents[0].format if kind.form == "value" else kind.form
    words += [naming.start, plain or ""] if kind.form == "tensors" else [plain or "", naming.start]
    cleaned = [re.sub(r"\W+", "_", word).strip("_").lower() for word in words if not SHARE.fullmatch(word)]
    return [word for word in cleaned if word.isidentifier() and word.isascii()] or ["file"]
