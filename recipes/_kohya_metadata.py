"""Reads the captions of sd-scripts' fine-tuning method, which keeps them all in one JSON or JSON Lines file."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .. import Location, Pipe, RecipeError, from_table

_CAPTION_KEY = re.compile(r'"(caption|tags)"\s*:')
_IMAGE_EXTENSION = re.compile(r"(?i)\.(png|jpe?g|webp|bmp|avif|jxl|tiff?|gif|hei[cf]|jfif|npz)$")


def find_metadata(root: Location, encoding: str | None) -> list[str]:
    """Return the files in `root` that hold the captions of many images."""
    # A JSON file that is named after a cache or an image describes only that one.
    names = [x for x in root.find("*.json", "*.jsonl") if x != "metadata_cache.json"]
    stems = {re.sub(r"(_\d{4,}x\d{4,}_\w+)?\.\w+$", "", x) for x in root.find("*.npz")} if names else set()
    names = [x for x in names if x.rpartition(".")[0] not in stems]
    return [x for x in names if _CAPTION_KEY.search((root / x).read_text(encoding))]


def read_captions(file: Location, stems: Sequence[str], encoding: str | None) -> Pipe:
    """Return a table of `stem` and `caption`, for those of `stems` that the file describes."""
    by_name = defaultdict(list)  # the records by the last part of their paths, which may be from another machine
    for key, record in _records(file, encoding):
        path = _IMAGE_EXTENSION.sub("", unicodedata.normalize("NFC", key).replace("\\", "/").removeprefix("./"))
        by_name[path.rpartition("/")[2]].append((path, key, record))
    captions, owners = {}, dict[str, str]()
    normalized = {unicodedata.normalize("NFC", stem): stem for stem in stems}
    for ours, stem in normalized.items():
        found = by_name[ours.rpartition("/")[2]]
        found = [x for x in found if x[0] == ours] or [x for x in found if _names(x[0], ours, normalized)]
        if len(found) > 1:
            raise RecipeError(f"{file}: both {found[0][1]!r} and {found[1][1]!r} describe {stem}. Keep one of them.")
        for _, key, record in found:
            if owners.setdefault(key, stem) != stem:
                raise RecipeError(f"{file}: {key!r} fits both {owners[key]} and {stem}. Give it the folder too.")
            parts = [record.get("caption"), record.get("tags")]
            captions[stem] = ",".join(", ".join(map(str, x)) if isinstance(x, list) else str(x) for x in parts if x)
    if not captions:
        raise RecipeError(f"{file} describes none of the cached images, such as {stems[0]}. Correct `metadata`.")
    return from_table({"stem": list(captions), "caption": list(captions.values())}, key="stem", root=file)


def _names(path: str, stem: str, stems: dict[str, str]) -> bool:
    """Return whether a record's `path` is `stem` with outer folders added or left out, and fits no longer stem."""
    parts = path.split("/")
    longest = next((x for n in range(len(parts)) if (x := "/".join(parts[n:])) in stems), None)
    return stem == longest if longest else stem.endswith(f"/{path}")


def _records(file: Location, encoding: str | None) -> list[tuple[str, dict[str, Any]]]:
    text = file.read_text(encoding)
    try:
        if file.name.lower().endswith(".jsonl"):
            lines = [json.loads(line) for line in text.split("\n") if line.strip()]
            return [(str(line["image_path"]), line) for line in lines]
        return [(key, {**record}) for key, record in json.loads(text).items()]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise RecipeError(
            f"{file} is not metadata of sd-scripts ({type(error).__name__}: {error}). That is a JSON object with an "
            "object for each image, or JSON Lines with image_path. Correct it, or list it in `ignore`."
        ) from None
