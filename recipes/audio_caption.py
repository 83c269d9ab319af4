import os
from collections.abc import Sequence

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, read_manifest, register_recipe
from ._common import Path, Patterns
from ._media import SOUNDS, RequireNoScenes, Scenes, find_manifest, scene_arguments, time_columns, with_caption_files


def audio_caption(
    data_dir: Path,
    rate: int = 16000,
    channels: int = 1,
    seconds: float | None = None,
    random_start: bool = True,
    manifest: Path | Sequence[Path] | None = None,
    audio_column: str = "file_name",
    caption_column: str = "text",
    scenes: Scenes = None,
    encoding: str | None = None,
    ignore: Patterns = (),
) -> Pipe:
    """Sound files with their captions, at one rate.

    Compared with huggingface/datasets at b7cb10b.

    Layout:
        <stem>.wav and <stem>.txt    at any depth, also FLAC, MP3, Ogg, Opus and M4A; or
        metadata.csv or .jsonl       or another table in data_dir, with file_name and text

    Batch:
        audio [B, C, N] float32, audio_mask [B, N] which is false for padding, captions (a list of B)

    Params:
        data_dir: the dataset's folder
        rate: the samples in a second
        channels: 1 or 2
        seconds: take this much of each file, and pad a shorter one; by default all of it, padded to a batch's longest
        random_start: take those seconds from a random place instead of the start
        manifest: files or globs, in data_dir or absolute; by default the one that is found there
        audio_column: holds the file's path, from the manifest's folder
        caption_column: holds its caption
        scenes: the manifest's two columns with the start and end (or duration) of each record's part of its file,
            true for start and end, or false to ignore such columns
        encoding: of the manifests or the caption files, if they are not UTF-8
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    root = Location(data_dir, ignore)
    given = [manifest] if isinstance(manifest, str | os.PathLike) else manifest
    names = find_manifest(root, SOUNDS) if given is None else given
    times, possible_times = time_columns(scenes)
    if times and (seconds is not None or not names):
        raise RecipeError("audio_caption: scenes needs a manifest, and takes whole scenes, so leave seconds out.")
    if names:
        pipe = read_manifest(
            [root / name for name in names],
            columns=[audio_column, caption_column, *times],
            optional=possible_times,
            paths=audio_column,
            key=None if times else audio_column,
            encoding=encoding,
        )
        pipe = (pipe.then(RequireNoScenes()) if possible_times else pipe).pair(audio_column, to="sound")
    else:
        pipe, caption_column = with_caption_files(root, SOUNDS, "sound", encoding), "caption"
    pipe = pipe.account_for(
        root, ignore, unneeded=["*"] if given else ["*.txt", "*.caption", *["*.json"] * (not names)]
    )
    part = scene_arguments(times)
    if seconds is not None:
        part = {"start": "random" if random_start else 0, "duration": seconds, "short": "pad"}
    pipe = pipe.decode_audio("sound", rate, to="audio", channels=channels, **part)
    pipe = pipe.select("audio", *["audio_mask"] * (seconds is not None), captions=caption_column)
    pipe = pipe.fill_missing("captions", "").collate_as({"captions": "list"})
    return pipe.collate_as({"audio": "pad"}, pad_dim=1) if seconds is None else pipe


def _write_sample_data(writer: SampleWriter) -> None:
    for number in range(writer.samples):
        sound = writer.sound(writer.size(0.5, 10) + number % 3 / 10, 16000, int(writer.integers(50)))
        writer.save(f"{number:05}.wav", sound, rate=16000)
        writer.save(f"{number:05}.txt", [writer.caption(number)])


_NAME = rf"[^/]*\.(?i:{'|'.join(pattern[2:] for pattern in SOUNDS)})"
_LAYOUTS = [
    LayoutPattern(r"[^/]*\.(csv|tsv|jsonl?|parquet)", keys=["file_name", "text"], weak=True, pixels=True),
    LayoutPattern(_NAME, parent_globs=["metadata.*"], weak=True, pixels=True),
]
register_recipe(audio_caption, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=-4)
