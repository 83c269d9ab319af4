"""Finds clips or sounds and their captions, for the recipes video_caption and audio_caption."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import Location, Pipe, RecipeError, extend, list_files
from ._common import HELD_OUT

CLIPS = [f"*.{x}" for x in "mp4 mov mkv webm avi m4v mpg mpeg ts flv wmv gif".split()]  # noqa: SIM905
SOUNDS = [f"*.{x}" for x in "wav flac mp3 ogg oga opus m4a aac aif aiff mka wma".split()]  # noqa: SIM905
Scenes = tuple[str, str] | bool | None

_MANIFESTS = "*.csv", "*.tsv", "*.jsonl", "*.parquet", "*.json"
_TIME_COLUMNS = [
    (f"start{unit}", f"end{unit}") for unit in ("", "_time", " time", "_s", "_sec", "_seconds", " timecode")
]
_TIME_COLUMNS += [(start, "duration") for start in ("start", "start_time", "offset")]


def find_manifest(root: Location, media: Sequence[str], folders: Sequence[str] = ("",)) -> list[str]:
    """Return the one manifest in the first of `folders` that has any, or nothing. A file's own JSON is no manifest."""
    for folder in folders:
        for pattern in _MANIFESTS:
            found = root.find(folder + pattern)
            if pattern == "*.json" and found:
                stems = {name.rpartition(".")[0] for name in root.find(*media)}
                found = [name for name in found if name.rpartition(".")[0] not in stems]
            if found == [f"{folder}OpenVid-1M.csv", f"{folder}OpenVidHD.csv"]:  # the second is a part of the first
                return found[:1]
            if len(found) > 1:
                raise RecipeError(f"{root} has several manifests: {', '.join(found)}. Choose one with `manifest`.")
            if found:
                return found
    return []


def with_caption_files(root: Location, media: Sequence[str], to: str, encoding: str | None) -> Pipe:
    """Return the files that match `media`, each with the text of the file beside it as `caption`."""
    suffix = ".caption" if root.find("*.caption", recursive=True) and not root.find("*.txt", recursive=True) else ".txt"
    hint = "If the captions are in a table, give it as `manifest`."
    pipe = list_files(root, media, to=to).pair(to, suffix=suffix, to="caption", hint=hint)
    if held_out := root.find(*(f"{folder}/**/{pattern}" for folder in HELD_OUT for pattern in media)):
        pipe = pipe.then(_RequireSplit(f"{root}/{held_out[0].partition('/')[0]}"))
    return pipe.load_file("caption", format="text", encoding=encoding)


def time_columns(scenes: Scenes) -> tuple[list[str], list[str]]:
    """Return the columns of a scene's start and end that a manifest must have, and those to look for."""
    needed = list(_TIME_COLUMNS[0] if scenes is True else scenes or ())
    return needed, list(dict.fromkeys(name for pair in _TIME_COLUMNS for name in pair if scenes is None))


def scene_arguments(columns: Sequence[str]) -> dict[str, Any]:
    """Return the arguments that make a stage read each record's scene."""
    has_duration = bool(columns) and columns[1].lower().startswith("duration")
    return dict(zip(("start", "duration" if has_duration else "end"), columns, strict=False))


@dataclass(frozen=True)
class RequireNoScenes(extend.TableStage):
    """Raise if the manifest has times, which may be those of scenes in the files or those that they were cut at."""

    adds_columns_only = True
    is_repeatable = True

    def declare(self) -> extend.Declaration:
        return extend.Declaration(())

    def apply(self, table: Any, context: Any) -> Any:
        for pair in _TIME_COLUMNS:
            if all(table.has(name) and table.column(name).null_count < len(table) for name in pair):
                raise RecipeError(
                    f"{table.origin_name()} has the columns {' and '.join(pair)}. If each record is that part of its "
                    f"file, pass scenes={list(pair)}. If the files are cut already, pass scenes=False."
                )
        for name in time_columns(None)[1]:
            table = table.without(name)
        return table


@dataclass(frozen=True)
class _RequireSplit(extend.TableStage):
    """Raise if the pipe would train on a held-out folder."""

    folder: str

    adds_columns_only = True

    def declare(self) -> extend.Declaration:
        return extend.Declaration(())

    def apply(self, table: Any, context: Any) -> Any:
        return table

    def check_result(self, sources: Sequence[Any]) -> None:
        if not any(table.splits for table, _ in sources):
            raise RecipeError(
                f"{self.folder} looks held out. Say which side to read, as with split='train'. If the folder's name "
                "means something else, pass split='train', val_fraction=0 and split_of='all'."
            )
