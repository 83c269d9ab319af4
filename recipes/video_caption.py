import os
from collections.abc import Sequence
from typing import Literal

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, read_manifest, register_recipe
from ._common import SOURCE_VIDEO, Path

_MANIFESTS = ("*.csv", "*.tsv", "*.jsonl", "*.parquet", "*.json")


def video_caption(
    data_dir: Path,
    manifest: Path | Sequence[Path] | None = None,
    video_column: str = "video",
    caption_column: str | None = None,
    num_frames: int = 8,
    resolution: int = 224,
    sample_method: str = "uniform",
    max_seconds: float | None = None,
    backend: Literal["av", "decord"] = "av",
    skip_configs: Sequence[str] = (),
    conversations: Literal["all", "captions", "questions"] = "all",
    short: Literal["repeat", "error"] | None = None,
    background: str | None = "white",
    icc: bool = True,
    tone_map: bool = True,
    square_pixels: bool = True,
    encoding: str | None = None,
) -> Pipe:
    """Frames of video files with their captions, as in OpenVid and LLaVA-Video.

    Layout:
        OpenVid:      a CSV with video and caption, and the clips under video/
        LLaVA-Video:  <config>/*_processed.json with video and conversations, and the clips under the
                      manifest's folder or data_dir

    Batch:
        video [B, F, 3, R, R] float32 in [-1, 1], captions (a list of B)

    Params:
        data_dir: the dataset's folder
        manifest: files or globs, in data_dir or absolute; by default the one that is found there
        video_column: holds the clip's path
        caption_column: by default conversations for LLaVA-Video, else caption
        num_frames: frames a clip
        resolution: the short side is scaled to it, and the centre is cropped
        sample_method: uniform, random, stride or clip
        max_seconds: sample only from the first so many seconds
        backend: av, or decord
        skip_configs: folders of LLaVA-Video to leave out
        conversations: which of LLaVA-Video's to take: all, captions, or the questions of *_qa_processed.json
        short: for a clip with fewer than num_frames, repeat to fill up with repeats, or error to make it a bad
            sample; by default error for the methods stride and clip, and repeat for the others
        background: the colour to lay transparent clips over; null drops the alpha channel
        icc: convert wide-gamut clips to sRGB
        tone_map: convert HDR clips to SDR
        square_pixels: as for `decode_frames`; the centre crop is in proportion either way
        encoding: of the manifests, if they are not UTF-8
    """
    root = Location(data_dir)
    if not root.is_dir() and manifest is None:
        raise RecipeError(
            f"{root}: there is no such folder. For a dataset on the Hub, download it and give its folder."
        )
    given = [manifest] if isinstance(manifest, str | os.PathLike) else manifest
    names = _find_manifests(root, skip_configs, conversations) if given is None else given
    is_llava = all(str(name).endswith("_processed.json") for name in names)
    if given is not None and (skip_configs or conversations != "all"):
        raise RecipeError("video_caption: give either manifest, or skip_configs and conversations to choose manifests.")
    if conversations != "all" and not is_llava:
        raise RecipeError(f"{root}: conversations is for LLaVA-Video, and there is no *_processed.json. Remove it.")
    caption = caption_column or ("conversations" if is_llava else "caption")
    # LLaVA-Video has several conversations for one clip, so the clip cannot be the key.
    key = None if is_llava else video_column
    # A clip is searched for below the manifest's folder ("nearby"), below video/ and below the root.
    places = ["nearby", video_column] if is_llava else [video_column, "nearby"]
    roots = [root / "video", root] if (root / "video").is_dir() else [root]
    return (
        read_manifest(
            [root / name for name in names],
            columns=[video_column, caption],
            key=key,
            folder_to="folder",
            encoding=encoding,
        )
        .derive("__group__", field=video_column, pattern=SOURCE_VIDEO)
        .derive("listed", field=video_column)  # a template cannot spell every column's name
        .derive("nearby", template="{folder}/{listed}")
        .pair(places, root=roots, to="clip")
        .decode_frames(
            "clip",
            num_frames,
            to="frames",
            method=sample_method,
            max_seconds=max_seconds,
            size=resolution,
            backend=backend,
            short=short,
            background=background,
            icc=icc,
            tone_map=tone_map,
            square_pixels=square_pixels,
        )
        .normalize("frames", mean=127.5, std=127.5)
        .select(video="frames", captions=caption)
        .map(_or_empty, field="captions")
        .collate_as({"captions": "list"})
    )


def _or_empty(caption: object) -> object:
    """Replace an empty cell's None, which no tokenizer takes, with an empty string."""
    return "" if caption is None else caption


def _find_manifests(root: Location, skip_configs: Sequence[str], conversations: str) -> list[str]:
    """Return the manifests in `root`."""
    if llava := root.find("*_processed.json", "*/*_processed.json"):
        configs = sorted({name.rpartition("/")[0] for name in llava})
        if unknown := sorted(set(skip_configs) - set(configs)):
            raise RecipeError(
                f"{root}: skip_configs names {', '.join(unknown)}, but the configs are {', '.join(configs)}. "
                "Correct the name, or remove it if that config was not downloaded."
            )
        if set(configs) <= set(skip_configs):
            raise RecipeError(f"{root}: skip_configs leaves out every config. Keep at least one.")
        kinds = {x: "questions" if x.endswith("_qa_processed.json") else "captions" for x in llava}
        kept = [x for x in llava if x.rpartition("/")[0] not in skip_configs and conversations in ("all", kinds[x])]
        if not kept:
            raise RecipeError(f"{root}: it has no {conversations}. Correct `conversations` or `skip_configs`.")
        return kept
    for folders in ("", "data/train/"):  # the second is where OpenVid has it
        for pattern in _MANIFESTS:
            found = root.find(folders + pattern)
            if found == [f"{folders}OpenVid-1M.csv", f"{folders}OpenVidHD.csv"]:  # the second is a part of the first
                return found[:1]
            if len(found) > 1:
                raise RecipeError(f"{root} has several manifests: {', '.join(found)}. Choose one with `manifest`.")
            if found:
                return found
    raise RecipeError(f"{root}: there is no manifest ({', '.join(_MANIFESTS)}) in it. Give `manifest`.")


def _write_sample_data(writer: SampleWriter) -> None:
    rows = [(f"clip_{number:05}.mp4", writer.caption(number)) for number in range(writer.samples)]
    writer.save("captions.csv", [("video", "caption"), *rows])
    for name, _ in rows:
        frames = writer.frames(*writer.size((24, 64, 96), (120, 720, 1280)))
        # With mbtree, x264 can read uninitialized memory, and one seed gives different clips.
        writer.save(f"video/{name}", frames, options=writer.size({"mbtree": "0"}, {}))


_ROOT_FILES = "*.csv", "*.tsv", "*.json*", "*.parquet", "data/train/*", "*/*_processed.json"
_LAYOUTS = [
    LayoutPattern(r"(data/train/)?[^/]*\.(csv|tsv|jsonl?|parquet)", keys=["video"], weak=True, pixels=True),
    LayoutPattern(r"[^/]*\.(?i:mp4|mov|mkv|webm|avi|m4v|gif)", parent_globs=_ROOT_FILES, weak=True, pixels=True),
]
register_recipe(video_caption, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=-2)
