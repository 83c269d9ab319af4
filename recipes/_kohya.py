"""Holds the conventions of kohya's sd-scripts that raw and cached folders share: repeats, regularisation, captions."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple

from .. import Location, Pipe, RecipeError, extend

CAPTION_EXTENSIONS = ".txt", ".caption"
ANY_CAPTIONS = *CAPTION_EXTENSIONS, ".tags", ".cap", ".captions", ".wd14"  # the others are read only on request
OUTPUT_FOLDERS = "log", "logs", "model", "output", "outputs"  # what the GUI kohya_ss writes beside img/
REG_FOLDER = re.compile(r"(?i)reg(_?im(g|ages)|ulari[sz]ation(_images)?)?/")

_NUMBERED = re.compile(r"((?:[^/]+/)*?)([0-9]+)(?:_([^/]*))?/")
_TOML_TOKEN = re.compile(r"""#.*|(\w+)["']?[ \t]*=[ \t]*("[^"\n]*"|'[^'\n]*'|\w+)|([][{}])""")


class Subset(NamedTuple):
    """A folder such as img/10_dog/. Without a number, it has one repeat and no name."""

    parent: str  # "img/"
    number: str  # "10"
    name: str | None  # "dog"
    path: str  # "img/10_dog/"

    @classmethod
    def of(cls, folder: str) -> "Subset":
        """Return the outermost numbered folder in `folder`, which is empty or ends with a slash."""
        match = _NUMBERED.match(folder)
        return cls(match[1], match[2], match[3], match[0]) if match else cls("", "", None, "")

    @property
    def repeats(self) -> int:
        return int(self.number or 1)

    def group(self, stem: str) -> str:
        """Return the split group of a file in the folder, which a change of repeats or of data_dir does not affect."""
        return stem.removeprefix(f"{self.parent}{self.number}").removeprefix("_") if self.number else stem


def folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def require_configs_agree(root: Location, is_numbered: bool, has_reg_dir: bool = False) -> None:
    """Raise if a dataset config of sd-scripts in `root` has repeats or is_reg that the folders' names do not give."""
    for name in root.find("*.toml", recursive=True):
        tokens = _TOML_TOKEN.findall((root / name).read_bytes().decode(errors="replace"))
        for _, pairs in groupby(tokens, key=lambda token: token[2]):  # a bracket or a brace starts another table
            settings = {key: value for key, value, _ in pairs}
            *_, parent, folder = "", *re.split(r"[/\\]+", settings.get("image_dir", "").strip("'\"").rstrip("/\\"))
            repeats = str(Subset.of(f"{folder}/").repeats if is_numbered else 1)
            if settings.get("num_repeats", repeats) != repeats:
                key, fix = "num_repeats", "Put each folder's images in one named <repeats>_<name>, such as 10_dog"
            elif settings.get("is_reg") == "true" and not (
                has_reg_dir or REG_FOLDER.match(f"{parent}/") or REG_FOLDER.match(f"{folder}/")
            ):
                key, fix = "is_reg", "Move those images to reg/<repeats>_<name>/"
            else:
                continue
            raise RecipeError(
                f"{root / name} sets {key} = {settings[key]}, but only the folders' names are read, and they say "
                f"otherwise. {fix}, and pass ignore={[name]}. That alone uses the folders as they are."
            )


def balanced(repeats: Sequence[int], is_reg: Sequence[bool]) -> list[float]:
    """Return `repeats`, with those of the regularisation images scaled to fill half of an epoch."""
    regularisation = sum(count for count, flag in zip(repeats, is_reg, strict=True) if flag)
    # The margin keeps the total, which is rounded down, from falling just short of a whole number.
    scale = (sum(repeats) - regularisation) / (regularisation or 1) * (1 + 1e-12)
    return [count * scale if flag else count for count, flag in zip(repeats, is_reg, strict=True)]


def caption_files(stems: Iterable[str], names: Sequence[str], extensions: Sequence[str]) -> list[str | None]:
    """Return for each stem the one of `names` with the first of `extensions` that it has, or None."""
    found = {
        unicodedata.normalize("NFC", name[: -len(extension)]): name
        for extension in reversed(extensions)
        for name in names
        if name.lower().endswith(extension.lower())
    }
    return [found.get(unicodedata.normalize("NFC", stem)) for stem in stems]


@dataclass(frozen=True)
class PickCaption(extend.RowsStage):
    """Keeps the wanted lines of a caption. An empty one is replaced by the field `default`, if that is given."""

    field: str
    lines: Literal["all", "first", "random"]
    default: str | None = None

    def declare(self) -> extend.Declaration:
        return extend.Declaration([name for name in (self.field, self.default) if name], [self.field])

    def is_random(self) -> bool:
        return self.lines == "random"

    def run(self, rows: Any) -> None:
        captions = []
        for place, (caption, rng) in enumerate(zip(rows[self.field], rows.rngs(), strict=True)):
            if caption and self.lines != "all":
                lines = [line.strip() for line in str(caption).split("\n") if line.strip()] or [""]
                caption = lines[rng.integers(len(lines)) if self.is_random() else 0]
            captions.append((caption or rows[self.default][place] or "") if self.default else caption)
        rows[self.field] = captions


def with_caption_options(pipe: Pipe, shuffle_tags: bool, keep_tags: int, tag_dropout: float, dropout: float) -> Pipe:
    """Apply a recipe's caption options to the field `captions`."""
    if shuffle_tags or tag_dropout:
        pipe = pipe.tags("captions", shuffle=shuffle_tags, keep=keep_tags, dropout=tag_dropout)
    return pipe.dropout("captions", dropout) if dropout else pipe


def as_resolutions(resolution: int | Sequence[int]) -> list[int]:
    resolutions = [resolution] if isinstance(resolution, int) else list(resolution)
    if min(resolutions, default=0) < 1 or len(set(resolutions)) < len(resolutions):
        raise RecipeError(f"resolution must be a positive number, or a list of different ones, not {resolution}.")
    return resolutions


def at_each_resolution(pipe: Pipe, resolutions: Sequence[int], name: str) -> Pipe:
    """Make a sample for each different shape in the columns `<name>_<resolution>`, with that shape in `name`."""
    pipe = pipe.derive("resolution", fn=partial(_distinct, sorted(resolutions), name)).explode("resolution")
    return pipe.derive(name, fn=partial(_shape_at_resolution, name))


def _distinct(resolutions: Sequence[int], name: str, row: dict[str, Any]) -> list[int]:
    shapes = [row[f"{name}_{side}"] for side in resolutions]
    return [side for place, side in enumerate(resolutions) if shapes[place] not in shapes[:place]]


def _shape_at_resolution(name: str, row: dict[str, Any]) -> Any:
    return row[f"{name}_{row['resolution']}"]
