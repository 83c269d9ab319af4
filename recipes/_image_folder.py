"""Sorts the files of an image folder into samples, captions, metadata, masks and control images."""

import glob
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from .. import Location, RecipeError, Sample, read_manifest
from ._common import HELD_OUT, Path, Patterns
from ._kohya import (
    ANY_CAPTIONS,
    CAPTION_EXTENSIONS,
    OUTPUT_FOLDERS,
    REG_FOLDER,
    Subset,
    balanced,
    caption_files,
    folder_of,
)

IMAGES = ["*.png", "*.jpg", "*.jpeg", "*.webp", "*.bmp", "*.avif", "*.tif", "*.tiff", "*.gif"]
IMAGES += ["*.heic", "*.heif", "*.jfif"]

_MANIFESTS = "metadata.jsonl", "metadata.csv", "metadata.parquet"
_MAY_BE_HELD_OUT = re.compile(r"(?i)(?<![a-z])(e?val|valid(ation)?|test(ing)?|dev|hold_?out)(?![a-z])")
_DATE = re.compile(r"(19|20)\d\d(\d{2,4})?|\d{6,}")
# The pictures that sd-scripts generates during a run, named by step, prompt, time and seed.
_GENERATED = re.compile(r"(.*/)?sample/([^/]*_)?(e?\d{6}_\d\d_\d{14}|\d{14}_e?\d{6}(_\d\d)?)(_\d+)?\.png")
# OneTrainer's end of the stem, another usual one, and a pattern for the usual names of their folders.
_COMPANIONS = {
    "masks": ("-masklabel", "_mask", "masks?"),
    "controls": ("-condlabel", "_control", "(?:controls?|conditioning)(?:_images)?"),
}


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0])


class Companions:
    """The masks or the control images, as `names` in `root`. It is called with a row of the table."""

    def __init__(self, top: Location, root: Location, names: Sequence[str], ending: str = "", folder: str = "") -> None:
        """`ending` is what their stems add to an image's, or else `folder` is a pattern for the folder they are in."""
        self.prefix, self.root, self.ending = f"{os.fspath(top)}/", root, ending
        shared = re.search(folder, names[0]) if folder else None
        self.expected = f"{shared[0] if shared else ''}{{}}{ending}.png"
        # Each is found by the folder that it shares with its image, and by the rest of its path.
        parts = (re.split(folder, _stem(x), maxsplit=1) if folder else ["", _stem(x)] for x in names)
        self.names = {(above, rest.removesuffix(ending)): x for (above, rest), x in zip(parts, names, strict=True)}

    def find(self, path: str) -> str | None:
        """Return the best match. In a folder of their own, the files may leave out outer folders of the images."""
        stem = _stem(path.removeprefix(self.prefix))
        cuts = [0] if self.ending else [0, *(match.end() for match in re.finditer("/", stem))]
        keys = ((stem[:above], stem[rest:]) for above in reversed(cuts) for rest in cuts if rest >= above)
        return next(filter(None, map(self.names.get, keys)), None)

    def __call__(self, row: Sample) -> str | None:
        """Return the file's name, or the name that is expected. Regularisation images have no part in such a folder."""
        path = row.get("picture") or row.get("file")
        if not path or (row.get("is_reg") and not self.ending):
            return None
        return self.find(path) or self.expected.format(_stem(path.removeprefix(self.prefix)))

    def require_unshared(self, images: Sequence[str]) -> None:
        owners: dict[str, str] = {}
        for image in images:
            if (name := self.find(image)) and owners.setdefault(name, image) != image:
                raise RecipeError(
                    f"{self.root / name} fits both {owners[name]} and {image}. Give each image a file of its own, in "
                    "subfolders that are named like those of the images."
                )


class ImageFolder:
    """The listing of `data_dir`. Each method takes the files that it explains out of `images`."""

    def __init__(self, data_dir: Path, ignore: Patterns, caption_extension: str | None) -> None:
        self.top = self.root = Location(data_dir, ignore)  # `root` may become its train folder
        self.extensions = [caption_extension] if caption_extension else CAPTION_EXTENSIONS
        self.images, self.texts = self.top.find(*IMAGES, recursive=True), self._texts(self.top)
        self.manifests = self.top.find(*_MANIFESTS, recursive=True)
        # sd-scripts leaves its caches beside the images.
        self.unneeded = [
            "*metadata_cache.json",
            "*_[0-9]*x[0-9]*_*.npz",
            "*_te.npz",
            "*_te_outputs.npz",
            "*sample_prompt*",
        ]
        self.unneeded.append("*sample_prompt*.txt")
        if set(map(folder_of, self.top.find("*.npz", recursive=True))) <= set(map(folder_of, self.images)):
            self.unneeded.append("*.npz")  # its older caches, which have the names of their images
        self.reg: Location | None = None
        self.is_numbered = False

    def _texts(self, folder: Location) -> list[str]:
        return folder.find(*(f"*{glob.escape(x)}" for x in self.extensions), recursive=True)

    def set_aside(self, folder: Path, is_needed: bool = False) -> Location:
        """Take a folder's files out of the samples. If it `is_needed`, its files must still be accounted for."""
        location = self.top / folder
        prefix = f"{os.fspath(location)}/".removeprefix(f"{os.fspath(self.top)}/")
        self.images, self.texts, self.manifests = (
            [name for name in names if not name.startswith(prefix)]
            for names in (self.images, self.texts, self.manifests)
        )
        self.unneeded += [] if is_needed else [glob.escape(prefix)]
        return location

    def companions(self, kind: str, given: Path | bool | None) -> Companions | None:
        """Set aside the masks or the controls, and return them if they are wanted. `given` is the recipe's param."""
        label, ending, folders = _COMPANIONS[kind]
        found = [self._beside(label, is_certain=True), self._beside(ending, is_certain=False)]
        is_folder = isinstance(given, str | os.PathLike)
        if is_folder or given is False:
            self.unneeded += [f"*{x.ending}.*" for x in found if x]
        if isinstance(given, str | os.PathLike):
            folder = self.set_aside(given, is_needed=True)
            return Companions(self.top, folder, folder.find(*IMAGES, recursive=True, required=True))
        found.append(self._in_folders(kind, re.compile(rf"(?i)(?<![^/])(?:{folders})/"), is_needed=given is not False))
        if given and not any(found):
            raise RecipeError(f"{self.top} has no <stem>{label}.png. Give as `{kind}` the folder that holds them.")
        return None if given is False else next(filter(None, found), None)

    def _beside(self, ending: str, is_certain: bool) -> Companions | None:
        """Take the files whose stems have `ending`. Unless it `is_certain`, they must have an image and no caption."""
        names = [name for name in self.images if ending in name and _stem(name).endswith(ending)]
        if names and not is_certain:
            stems, captioned = set(map(_stem, self.images)), set(map(_stem, self.texts))
            names = [x for x in names if _stem(x).removesuffix(ending) in stems and _stem(x) not in captioned]
        if not names:
            return None
        self.images = sorted(set(self.images).difference(names))
        return Companions(self.top, self.top, names, ending)

    def _in_folders(self, kind: str, folders: re.Pattern[str], is_needed: bool) -> Companions | None:
        """Take the files of `folders`, unless those hold a subject, with captions and file names of its own."""
        inside = list(filter(folders.search, self.images))
        if len(inside) in (0, len(self.images)):
            return None
        found = Companions(self.top, self.top, inside, folder=folders.pattern)
        matched = set(map(found.find, set(self.images).difference(inside))) - {None}
        has_captions = any(map(folders.search, self.texts))
        if matched and not has_captions:
            for name in {name[: match.end()] for name in inside if (match := folders.search(name))}:
                self.set_aside(name, is_needed)
            return found
        if is_needed and (len(matched) == len(inside) or not (has_captions or self.manifests)):
            doubt = "it has a caption" if has_captions else "no image has its name"
            raise RecipeError(
                f"{self.top / inside[0]} seems to be one of the {kind}, but {doubt}. If it is, give its folder as "
                f"`{kind}`, and name its files like the images. To train on them as images, give {kind}=False."
            )
        return None

    def choose_split(self) -> None:
        """Keep only the train folder if it is a split. Beside other subjects, such as bus/ and tram/, it is none."""
        folders = {name[: name.find("/") + 1] for name in self.images}
        train = next((name for name in sorted(folders) if name.lower() in ("train/", "training/")), None)
        if train and (folders == {"train/"} or any(map(_MAY_BE_HELD_OUT.search, folders))):
            self.root = self.top / train
            self.images, self.texts = (
                [name.removeprefix(train) for name in names if name.startswith(train)]
                for names in (self.images, self.texts)
            )
            self.manifests = [name for name in self.manifests if name.startswith(train) or "/" not in name]
            self.unneeded += HELD_OUT

    def find_repeats(self, repeats: bool | None) -> None:
        """Decide whether the folders are kohya's, and if so set aside reg/ and the folders of the trainer's output."""
        if self.manifests or repeats is False:
            return
        for folder in set(map(folder_of, filter(_GENERATED.fullmatch, self.images))):
            if not self._has_captions(folder):
                self.set_aside(os.fspath(self.root / folder))
        folders = {folder: Subset.of(folder) for folder in map(folder_of, self.images)}
        regs = sorted({match[0] for folder in folders if (match := REG_FOLDER.match(folder))})
        parents = {x.parent for folder, x in folders.items() if x.number and not REG_FOLDER.match(folder)}
        outputs = [f"{name}/" for name in OUTPUT_FOLDERS if "" not in parents and f"{name}/" not in parents]
        outputs = [x for x in outputs if not self._has_captions(x)]
        images = {name: folders[folder_of(name)] for name in self.images if not name.startswith((*regs, *outputs))}
        subsets = {x.path: x for x in images.values()}
        nested = [folder for folder, x in folders.items() if x.path != folder and x.name and x.path in folders]
        self.is_numbered = repeats or _are_repeats(self.top, list(subsets.values()), images)
        if nested and self.is_numbered and not repeats:
            raise RecipeError(
                f"{self.root / nested[0]} is inside a numbered folder, where sd-scripts would not read it. List it in "
                "`ignore`, or give repeats=True to train on its images too."
            )
        for folder in outputs * self.is_numbered:
            self.set_aside(folder)
        is_kohya = self.is_numbered or "img/" in folders or any(x.parent in regs for x in folders.values())
        if regs and subsets and self.reg is None:
            if not is_kohya:
                raise RecipeError(
                    f"{self.root / regs[0]} may hold regularisation images. If so, give it as reg_dir. To train on "
                    "them like the others, give repeats=False."
                )
            if len(regs) > 1:
                raise RecipeError(f"{self.top} has {' and '.join(regs)}. Give one as reg_dir, and `ignore` the others.")
            self.reg = self.set_aside(regs[0], is_needed=True)

    def _has_captions(self, folder: str) -> bool:
        images, texts = ([x for x in names if x.startswith(folder)] for names in (self.images, self.texts))
        return any(caption_files(map(_stem, images), texts, self.extensions))

    def rows(self, prompt: str | None, class_prompt: str | None) -> dict[str, list[Any]]:
        """Return the columns of a folder without metadata. `default` is the caption of an image that has none."""
        if not self.images:
            self.root.find(*IMAGES, recursive=True, required=True)
            raise RecipeError(f"all images in {self.top} are masks, controls or class images. Correct data_dir.")
        files, reg_images, defaults = self.images, list[str](), [prompt] * len(self.images)
        captions = caption_files(map(_stem, files), self.texts, self.extensions)
        if self.reg is not None:
            prefix = f"{os.fspath(self.reg)}/".removeprefix(f"{os.fspath(self.root)}/")
            reg_images = self.reg.find(*IMAGES, recursive=True, required=True)
            texts = caption_files(map(_stem, reg_images), self._texts(self.reg), self.extensions)
            files = [*files, *(prefix + name for name in reg_images)]
            captions += [name and prefix + name for name in texts]
            defaults += [class_prompt] * len(reg_images)
        columns: dict[str, list[Any]] = {"file": files}
        if self.is_numbered or reg_images:
            is_reg = [False] * len(self.images) + [True] * len(reg_images)
            subsets = [Subset.of(folder_of(name) if self.is_numbered else "") for name in self.images]
            subsets += [Subset.of(folder_of(name)) for name in reg_images]
            defaults = [x.name if given is None else given for x, given in zip(subsets, defaults, strict=True)]
            named = zip([*self.images, *reg_images], subsets, is_reg, strict=True)
            columns |= {
                "key": [*self.images, *(f"reg/{name}" for name in reg_images)],
                "group": ["reg/" * flag + subset.group(_stem(name)) for name, subset, flag in named],
                "repeats": balanced([subset.repeats for subset in subsets], is_reg),
                "is_reg": is_reg,
                "__train_only__": is_reg,
                "default": defaults,
            }
        if any(captions) or None in defaults:
            expected = (name.rpartition(".")[0] + self.extensions[0] for name in files)
            columns["caption"] = [name or other for name, other in zip(captions, expected, strict=True)]
            columns["has_default"] = [default is not None for default in defaults]
        if all(captions):  # the others are then left from deleted images, and not misnamed
            self.unneeded += [f"*{glob.escape(x)}" for x in (*ANY_CAPTIONS, *self.extensions)]
        return columns

    def require_one_record(self, image_column: str, encoding: str | None) -> None:
        """Raise if two metadata files describe one image."""
        listed: dict[str, set[str]] = {}
        by_depth = sorted(self.manifests, key=lambda name: name.count("/"))
        for pair in ((a, b) for a, b in combinations(by_depth, 2) if b.startswith(folder_of(a))):
            for name in set(pair) - set(listed):
                pipe = read_manifest(self.top / name, columns=[image_column], paths=image_column, encoding=encoding)
                listed[name] = set(pipe.table[image_column].drop_null().to_pylist())
            if shared := listed[pair[0]] & listed[pair[1]]:
                raise RecipeError(
                    f"{self.top}: both {pair[0]} and {pair[1]} describe {min(shared)}. Remove one of them, or list "
                    "it in `ignore`."
                )


def _are_repeats(root: Location, subsets: Sequence[Subset], images: Mapping[str, Subset]) -> bool:
    """Return whether the numbers of folders are repeats, and raise if they may as well be labels."""
    numbers = [x.number for x in subsets if x.name is not None]
    if all(map(_DATE.fullmatch, numbers)) or any(len(x) > 1 and x[0] == "0" for x in numbers):
        return False
    counts = sorted(map(int, numbers))
    are_distinct = len(set(counts)) == len(counts)
    example = next(x for x in subsets if x.name is not None)
    if stray := next((name for name, x in images.items() if x.name is None or x.parent != example.parent), None):
        doubt = f"{stray} is not in such a folder beside it"
    elif not counts[0] or any(map(_DATE.fullmatch, numbers)):
        doubt = "not all folders have a likely number"
    elif are_distinct and (len(counts) >= 20 or 4 <= len(counts) == counts[-1] - counts[0] + 1):
        doubt = "the numbers look like labels"
    else:
        return True
    raise RecipeError(
        f"{root}: the number of {example.path} may be its repeats, but {doubt}. Give repeats=True to draw each "
        "image as often as its folder's number says, or repeats=False to draw each once. `ignore` leaves folders out."
    )
