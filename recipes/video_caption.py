import os
from collections.abc import Sequence
from typing import Any, Literal

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, read_manifest, register_recipe
from ._common import SOURCE_VIDEO, Path, Patterns
from ._media import CLIPS, RequireNoScenes, Scenes, find_manifest, scene_arguments, time_columns, with_caption_files


def video_caption(
    data_dir: Path,
    manifest: Path | Sequence[Path] | None = None,
    video_column: str = "video",
    caption_column: str | None = None,
    num_frames: int | Sequence[int] = 8,
    resolution: int | tuple[int, int] = 224,
    sample_method: str = "uniform",
    max_seconds: float | None = None,
    backend: Literal["av", "decord"] = "av",
    skip_configs: Sequence[str] = (),
    conversations: Literal["all", "captions", "questions"] = "all",
    short: Literal["repeat", "error", "drop"] | None = None,
    background: str | None = "white",
    icc: bool = True,
    tone_map: bool = True,
    square_pixels: bool = True,
    encoding: str | None = None,
    fps: float | None = None,
    windows: bool = False,
    hop: int | None = None,
    max_windows: int | None = None,
    scenes: Scenes = None,
    audio_rate: int | None = None,
    audio_channels: int = 1,
    missing_audio: Literal["error", "silence", "drop"] = "error",
    ignore: Patterns = (),
) -> Pipe:
    """Frames of video files with their captions, and optionally their sound.

    Compared with NJU-PCALab/OpenVid-1M at 215fa7d and LLaVA-VL/LLaVA-NeXT at df17966.

    Layout:
        <stem>.mp4 and <stem>.txt at any depth, in a folder without a manifest
        OpenVid:      a CSV with video and caption, and the clips under video/
        LLaVA-Video:  <config>/*_processed.json with video and conversations, and the clips under the
                      manifest's folder or data_dir

    Batch:
        video [B, F, 3, R, R] float32 in [-1, 1], captions (a list of B); with audio_rate also audio [B, C, N] float32,
        audio_mask [B, N] which is false where the clip has no sound, and has_audio [B]

    Params:
        data_dir: the dataset's folder
        manifest: files or globs, in data_dir or absolute; by default the one that is found there
        video_column: holds the clip's path
        caption_column: by default conversations for LLaVA-Video, else caption
        num_frames: frames a sample. With windows, a list gives each the longest that fits, and a batch one length.
        resolution: a side or (height, width), which the frames are scaled to cover; the centre is cropped
        sample_method: uniform, random, stride or clip
        max_seconds: sample only from the first so many seconds
        backend: av, or decord
        skip_configs: folders of LLaVA-Video to leave out
        conversations: which of LLaVA-Video's to take: all, captions, or the questions of *_qa_processed.json
        short: for a clip with fewer than num_frames, repeat to fill up with repeats, error to make it a bad
            sample, or with windows drop; by default error for consecutive frames, and repeat otherwise
        background: the colour to lay transparent clips over; null drops the alpha channel
        icc: convert wide-gamut clips to sRGB
        tone_map: convert HDR clips to SDR
        square_pixels: as for `decode_frames`; the centre crop is in proportion either way
        encoding: of the manifests or the caption files, if they are not UTF-8
        fps: take consecutive frames at this rate, from the clip's start or, with the method clip, from a random one
        windows: make a sample of every num_frames consecutive frames of a clip, all with its caption
        hop: the frames from one window's start to the next; by default the window's length
        max_windows: the most windows of one clip or scene, spread evenly over it
        scenes: the manifest's two columns with the start and end (or duration) of each record's part of its clip,
            true for start and end, or false to ignore such columns
        audio_rate: also give the sound of the frames, with this many samples a second. It needs fps.
        audio_channels: 1 or 2
        missing_audio: for a clip without sound, error, silence or drop
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    if not windows and (hop or max_windows or short == "drop" or not isinstance(num_frames, int)):
        raise RecipeError("video_caption: hop, max_windows, short='drop' and a list of num_frames need windows=True.")
    if windows and (sample_method != "uniform" or max_seconds or short == "repeat"):
        raise RecipeError("video_caption: windows take every frame. Leave out sample_method, max_seconds and short.")
    if audio_rate and not fps:
        raise RecipeError("video_caption: give fps with audio_rate, so that frames and sound have a fixed duration.")
    root = Location(data_dir, ignore)
    if not root.is_dir() and manifest is None:
        raise RecipeError(
            f"{root}: there is no such folder. For a dataset on the Hub, download it and give its folder."
        )
    given = [manifest] if isinstance(manifest, str | os.PathLike) else manifest
    names = _find_manifests(root, skip_configs, conversations) if given is None else given
    is_llava = bool(names) and all(str(name).endswith("_processed.json") for name in names)
    if given is not None and (skip_configs or conversations != "all"):
        raise RecipeError("video_caption: give either manifest, or skip_configs and conversations to choose manifests.")
    if conversations != "all" and not is_llava:
        raise RecipeError(f"{root}: conversations is for LLaVA-Video, and there is no *_processed.json. Remove it.")
    times, possible_times = time_columns(False if is_llava and scenes is None else scenes)
    if names:
        caption = caption_column or ("conversations" if is_llava else "caption")
        # LLaVA-Video has several conversations for one clip, and scenes share theirs, so it cannot be the key.
        key = None if is_llava or times else video_column
        columns = [video_column, caption, *times]
        files = [root / name for name in names]
        pipe = read_manifest(
            files, columns=columns, optional=possible_times, key=key, folder_to="folder", encoding=encoding
        )
        pipe = _with_clips(pipe.then(RequireNoScenes()) if possible_times else pipe, root, video_column, is_llava)
        is_part = given is not None or skip_configs or conversations != "all"
        unneeded = ["*"] if is_part else ["*OpenVidHD.*", "*.zip", "*.tar.gz"]  # both datasets come in such archives
    elif times:
        raise RecipeError(f"{root}: scenes names columns of a manifest, and there is none. Give `manifest`.")
    else:
        pipe, caption = with_caption_files(root, CLIPS, "clip", encoding), "caption"
        pipe, unneeded = pipe.derive("__group__", field="clip", pattern=SOURCE_VIDEO), ["*.txt", "*.caption", "*.json"]
    pipe = pipe.account_for(root, ignore, unneeded=unneeded)
    if audio_rate and missing_audio == "drop":
        pipe = pipe.probe("clip", columns="has_audio", format="video").filter({"has_audio": True})

    part = scene_arguments(times)
    if windows:
        cut: dict[str, Any] = {"hop": hop, "max_per_file": max_windows, "short": short or "error", **part}
        pipe = pipe.windows("clip", num_frames, fps=fps, **cut).batch(by="length")
        frames: dict[str, Any] = {"num_frames": "length", "start": "start", "fps": fps or "fps"}
        sound: dict[str, Any] = {"start": "start", "duration": "duration"}
    else:
        frames = {"num_frames": num_frames, "method": sample_method, "max_seconds": max_seconds, "short": short}
        frames |= {"fps": fps, "report": {"began": "start"} if audio_rate else None, **part}
        sound = {"start": "began", "duration": fps and frames["num_frames"] / fps}
    colours: dict[str, Any] = {"background": background, "icc": icc, "tone_map": tone_map}
    pipe = pipe.decode_frames(
        "clip", to="frames", size=resolution, backend=backend, square_pixels=square_pixels, **frames, **colours
    ).normalize("frames", mean=127.5, std=127.5)
    if audio_rate:
        sound |= {"missing": "error" if missing_audio == "error" else "silence", "short": "pad", "report": "has_audio"}
        pipe = pipe.decode_audio("clip", audio_rate, to="audio", channels=audio_channels, **sound)
    pipe = pipe.select(*["audio", "audio_mask", "has_audio"] * bool(audio_rate), video="frames", captions=caption)
    return pipe.map(_or_empty, field="captions").collate_as({"captions": "list"})


def _with_clips(records: Pipe, root: Location, column: str, is_llava: bool) -> Pipe:
    """Search for each clip below its manifest's folder ("nearby"), below video/ and below the root."""
    return (
        records.derive("__group__", field=column, pattern=SOURCE_VIDEO)
        .derive("listed", field=column)  # a template cannot spell every column's name
        .derive("nearby", template="{folder}/{listed}")
        .pair(
            ["nearby", column] if is_llava else [column, "nearby"],
            root=[root / "video", root] if (root / "video").is_dir() else [root],
            to="clip",
        )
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
    return find_manifest(root, CLIPS, ("", "data/train/"))  # the second is where OpenVid has it


def _write_sample_data(writer: SampleWriter) -> None:
    rows = [(f"clip_{number:05}.mp4", writer.caption(number)) for number in range(writer.samples)]
    writer.save("captions.csv", [("video", "caption"), *rows])
    for number, (name, _) in enumerate(rows):
        frames = writer.frames(*writer.size((24, 64, 96), (120, 720, 1280)))
        # With mbtree, x264 can read uninitialized memory, and one seed gives different clips.
        options = writer.size({"mbtree": "0"}, {})
        writer.save(f"video/{name}", frames, options=options, sound=writer.sound(len(frames) / 24, 16000, number))


_ROOT_FILES = "*.csv", "*.tsv", "*.json*", "*.parquet", "data/train/*", "*/*_processed.json"
_LAYOUTS = [
    LayoutPattern(r"(data/train/)?[^/]*\.(csv|tsv|jsonl?|parquet)", keys=["video"], weak=True, pixels=True),
    LayoutPattern(r"[^/]*\.(?i:mp4|mov|mkv|webm|avi|m4v|gif)", parent_globs=_ROOT_FILES, weak=True, pixels=True),
]
register_recipe(video_caption, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=-2)
