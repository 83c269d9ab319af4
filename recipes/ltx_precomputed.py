from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .. import (
    LayoutPattern,
    Location,
    Pipe,
    RecipeError,
    Sample,
    SampleError,
    SampleWriter,
    from_table,
    list_files,
    register_recipe,
)
from ._common import SOURCE_VIDEO, Path, Patterns

_SIZES = ["num_frames", "height", "width"]
_FIELDS = {  # the folders that are read if they exist, each with its field in the batch
    "audio_latents": "audio_latents",
    "audio_masks": "audio_mask",
    "reference_audio_latents": "ref_audio_latents",
    "video_masks": "video_mask",
}


def ltx_precomputed(
    data_dir: Path,
    references: Path | None = None,
    trainer_keys: bool | Mapping[str, str] = False,
    audio: bool | None = None,
    mix_fps: bool = False,
    ignore: Patterns = (),
    allow_shared: bool = False,
) -> Pipe:
    """The caches of LTX-2's trainer and of LTX-Video-Trainer, in buckets by their sizes, rate and length of sound.

    Compared with Lightricks/LTX-2 at 400fd31 and Lightricks/LTX-Video-Trainer at 31b1273.

    Layout:
        .precomputed/latents/<path>.pt     latents [128, F, H, W] or [tokens, 128], num_frames, height, width, fps
        .precomputed/conditions/<path>.pt  video_prompt_embeds and audio_prompt_embeds, or prompt_embeds [L, D];
                                           prompt_attention_mask [L]. LTX-2 pads them on the left.
        audio_latents/<path>.pt            optional: latents [8, T, 16]; a clip without sound has no file
        video_masks/, audio_masks/         optional: mask [F, H, W] and [T]
        reference_latents/, reference_audio_latents/  optional: as latents/ and audio_latents/
        or, in older caches, latents/latent_<n>.pt and conditions/condition_<n>.pt

    Batch:
        the keys of latents/ and conditions/; fps is 24 where a file has none, as in the trainer; where their folders
        exist, audio_latents, audio_mask, ref_audio_latents and video_mask; if asked, ref_latents. With sound there is
        has_audio [B]. Clips without any are in batches of their own, whose audio fields have the length T = 0.

    Params:
        data_dir: the folder .precomputed, or the one that holds it
        references: the folder beside latents/ that has the reference videos of an IC-LoRA, such as reference_latents
        trainer_keys: give a dict for each folder, as the trainers read them: latents, conditions, ref_latents,
            audio_latents and so on. Every clip then needs a file in each. With a mapping from folders to keys, such as
            LTX-2's get_data_sources() returns, exactly those are read, tokens become [128, F, H, W], and the pipe
            ends with batches.
        audio: true if every clip must have sound, so that missing=drop leaves out the others; false to read none
        mix_fps: let clips of different rates share a batch
        ignore: names or globs of the files and folders in .precomputed to leave out
        allow_shared: let files latent_<n>.pt in different subfolders share one condition_<n>.pt
    """
    root = Location(data_dir)
    root = Location(root / ".precomputed" if (root / ".precomputed").is_dir() else root, ignore)
    if isinstance(trainer_keys, Mapping):
        return _by_folder(root, trainer_keys, mix_fps, ignore, allow_shared)
    fields = {
        x: field for x, field in _FIELDS.items() if (root / x).is_dir() and (audio is not False or "audio" not in x)
    }
    fields |= {"audio_latents": "audio_latents"} if audio else {}
    extra = {} if references is None else {str(references): "ref"}
    optional = ["audio_latents", "audio_masks"] if "audio_latents" in fields and not (audio or trainer_keys) else []
    pipe = _paired(root, "latents", "conditions", extra | fields, optional, allow_shared)
    unneeded = ["conditions", "reference_latents", *_FIELDS, *extra]
    pipe = _with_sizes(pipe.account_for(root, ignore, unneeded=unneeded, raw=False), mix_fps)
    pipe = pipe.batch(by=[*_SIZES, *(f"{field}_shape" for field in (extra | fields).values())])
    pipe = pipe.load_torch("ref_file", {"ref_latents": "latents"}) if extra else pipe
    video, text, refs = ["latents", *_SIZES, "fps"], _text_keys(root), ["ref_latents"] * len(extra)
    pipe = pipe.load_torch("latent_file", ["latents", "fps*"]).load_torch("text_file", text).fill_missing("fps", 24.0)
    if trainer_keys:
        for field in fields.values():
            pipe = pipe.load_torch(f"{field}_file", to=field)
        return pipe.check_finite("*latents", automatic=True).select(
            latents={key: key for key in video},
            conditions={key: key for key in text},
            **{name: {"latents": name} for name in refs},
            **fields,
        )
    for field in fields.values():
        pipe = pipe.load_torch(f"{field}_file", {field: "mask" if field.endswith("mask") else "latents"})
    pipe = pipe.check_finite("*latents", automatic=True)
    if "audio_latents" in fields:
        pipe = pipe.derive("has_audio", field="audio_latents_file", fn=bool)
    for folder in (folder for folder in optional if folder in fields):
        pipe = pipe.fill_missing(fields[folder], 0, like="latents", shape=[8, 0, 16] if "latents" in folder else [0])
    return pipe.select(*video, *text, *refs, *fields.values(), *["has_audio"] * ("audio_latents" in fields))


def _text_keys(root: Location) -> list[str]:
    """Return the keys of the first text file that can be read. If none can, loading them says why."""
    for name in (root / "conditions").find("*.pt", recursive=True)[:16]:
        with suppress(SampleError):
            file = from_table({"file": [name]}, paths="file", root=root / "conditions")
            return [*sorted(file.load_torch("file", "*prompt_embeds").drop("file")[0]), "prompt_attention_mask"]
    return ["prompt_embeds", "prompt_attention_mask"]


def _paired(
    root: Location, main: str, text: str | None, fields: Mapping[str, str], optional: list[str], allow_shared: bool
) -> Pipe:
    """List the folder `main`, and add each sample's file in the other folders, with the shape of its tensor."""
    pipe = list_files(root / main, "*.pt", to="latent_file")
    pipe = pipe.derive("__group__", field="latent_file", pattern=SOURCE_VIDEO)
    if text is not None:
        pipe = pipe.derive("number", field="latent_file", pattern=r"(?:^|/)latent_([^/]*)$|$")
        pipe = pipe.derive("old_name", template="condition_{number}")
        owner = None if allow_shared else "latent_file"
        pipe = pipe.pair(["latent_file", "old_name"], root=root / text, to="text_file", owner=owner)
    for folder, field in fields.items():
        pipe = pipe.pair("latent_file", root=root / folder, to=f"{field}_file", optional=folder in optional)
        pipe = pipe.probe(f"{field}_file", to=f"{field}_shape")
    return pipe


def _with_sizes(pipe: Pipe, mix_fps: bool) -> Pipe:
    """Add the sizes, since portrait and landscape have equally many tokens, and keep the rates apart."""
    pipe = pipe.probe("latent_file", columns={size: size for size in _SIZES} | {"stored_fps": "fps*"})
    return pipe if mix_fps else pipe.derive("rate", fn=_rate).batch(apart="rate")


def _rate(row: Sample) -> str:
    return f"{row.get('stored_fps') or 24:g}"


def _by_folder(root: Location, keys: Mapping[str, str], mix_fps: bool, ignore: Patterns, allow_shared: bool) -> Pipe:
    """Return the batches that LTX-2's `PrecomputedDataset` gives for the data sources `keys`."""
    text = next((folder for folder, key in keys.items() if key == "conditions"), None)
    others = {folder: key for folder, key in keys.items() if folder != text}
    if not others:
        raise RecipeError(f"ltx_precomputed: trainer_keys names no folder of latents, only {list(keys)}.")
    video = next((folder for folder, key in others.items() if key in ("latents", "video_latents")), None)
    main = video or next(iter(others))
    key = others.pop(main)
    pipe = _paired(root, main, text, others, [], allow_shared).account_for(root, ignore, unneeded="*")
    pipe = _with_sizes(pipe, mix_fps) if video else pipe
    pipe = pipe.probe("latent_file").batch(
        by=[*_SIZES * bool(video), "shape", *(f"{x}_shape" for x in others.values())]
    )
    files = {key: "latent_file", **{x: f"{x}_file" for x in others.values()}} | (
        {"conditions": "text_file"} if text else {}
    )
    for name, file in files.items():
        pipe = pipe.load_torch(file, to=name)
    pipe = pipe.check_finite([name for name in files if name != "conditions"], automatic=True)
    return pipe.select(*files).collate().map(_as_grids, in_workers=True)


def _as_grids(batch: dict[str, dict[str, Any]]) -> Sample:
    """Turn latents that are stored as tokens, [B, F * H * W, C], into [B, C, F, H, W]."""
    for part in batch.values():
        if "height" in part and part["latents"].dim() == 3:
            grid = [int(part[size][0]) for size in _SIZES]
            part["latents"] = part["latents"].transpose(1, 2).unflatten(2, grid).contiguous()
    return batch


def _write_sample_data(writer: SampleWriter) -> None:
    """Write landscape and portrait clips, which have equally many tokens."""
    (frames, short, long), text = writer.size((3, 8, 12), (7, 16, 24)), writer.size((16, 32), (256, 4096))
    for number in range(writer.samples):
        name, (height, width) = f"videos/clip_{number:05}.pt", (long, short) if number % 8 > 5 else (short, long)
        tokens = writer.latent(128, frames, height, width).bfloat16().flatten(1).T.contiguous()
        video = {"latents": tokens, "num_frames": frames, "height": height, "width": width, "fps": 24000 / 1001}
        writer.save(f".precomputed/latents/{name}", video)
        prompt = {"prompt_embeds": writer.noise(*text).bfloat16(), "prompt_attention_mask": writer.mask(text[0])}
        writer.save(f".precomputed/conditions/{name}", prompt)


_LAYOUTS = [
    LayoutPattern(r"\.precomputed/(latents|conditions|audio_latents)/.*\.pt"),
    LayoutPattern(r"latents/.*\.pt", keys=["latents", *_SIZES]),
]
register_recipe(ltx_precomputed, layouts=_LAYOUTS, sample_data=_write_sample_data)
