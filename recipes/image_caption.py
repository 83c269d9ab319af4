import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .. import (
    LayoutPattern,
    Location,
    Pipe,
    RecipeError,
    Sample,
    SampleWriter,
    from_table,
    list_files,
    read_manifest,
    register_recipe,
)
from ._common import Path

IMAGES = ["*.png", "*.jpg", "*.jpeg", "*.webp", "*.bmp", "*.avif", "*.tif", "*.tiff", "*.gif"]
IMAGES += ["*.heic", "*.heif", "*.jfif"]
_IMAGE_NAME = r"[^/]*\.(?i:png|jpe?g|webp|bmp|avif|tiff?|hei[cf]|jfif)"
_MANIFESTS = "metadata.jsonl", "metadata.csv", "metadata.parquet"
_REPORT = {"original_sizes": "original_size", "crop_top_lefts": "offset"}


def image_caption(
    data_dir: Path,
    resolution: int = 512,
    buckets: bool | Sequence[tuple[int, int]] = True,
    bucket_step: int = 64,
    random_crop: bool = False,
    flip: bool = False,
    prompt: str | None = None,
    caption_extension: str = ".txt",
    manifest: Path | None = None,
    image_column: str = "file_name",
    caption_column: str = "text",
    background: str | None = "white",
    class_dir: Path | None = None,
    class_prompt: str | None = None,
    trainer_batch: bool = False,
    icc: bool = True,
    tone_map: bool = True,
    encoding: str | None = None,
) -> Pipe:
    """Images with captions, in aspect buckets, for fine-tuning and DreamBooth.

    Layout:
        metadata.jsonl, .csv or .parquet with file_name and text, as in a Hugging Face image folder; or
        images at any depth, each with <stem>.txt beside it. Where there is a train/, only that is read.

    Batch:
        pixel_values [B, 3, H, W] float32 in [-1, 1], captions (a list of B), original_sizes [B, 2] as (height,
        width), crop_top_lefts [B, 2]; with class_dir also each of these with class_ in front

    Params:
        data_dir: the folder with the images
        resolution: a bucket has at most this many pixels squared
        buckets: true for aspect ratios up to 4:1, false for one square, or a list of (height, width)
        bucket_step: the sides of the buckets are multiples of it
        random_crop: crop at a random place instead of the centre
        flip: mirror half of the images
        prompt: the caption of an image that has none, such as DreamBooth's instance prompt
        caption_extension: of the files beside the images
        manifest: a file or glob, in data_dir or absolute; by default the metadata that is found there
        image_column: holds the image's path, from the manifest's folder
        caption_column: holds its caption
        background: the colour to lay transparent images over; null drops the alpha channel
        class_dir: DreamBooth's class images, in data_dir or absolute. Each sample gets one, cropped to its bucket.
            The smaller set is repeated, so that an epoch has all of the larger. A split keeps the
            pairs of one instance image together.
        class_prompt: their caption
        trainer_batch: give what the DreamBooth scripts of diffusers take: prompts in place of captions, and the
            class images after the others, [2B, ...]; the pipe then ends with batches
        icc: convert colour profiles to sRGB
        tone_map: convert HDR images to SDR
        encoding: of the manifest or the caption files, if they are not UTF-8
    """
    if (class_dir is None) != (class_prompt is None):
        raise RecipeError("image_caption: give class_dir and class_prompt together.")
    root = Location(data_dir)
    classes = None if class_dir is None else root / class_dir
    root = root / "train" if manifest is None and (root / "train").is_dir() else root
    manifests = [manifest] if manifest else root.find(*_MANIFESTS) if root.is_dir() else []
    if manifests:
        needed, optional = ([caption_column], []) if prompt is None else ([], [caption_column])
        files = [root / name for name in manifests]
        pipe = read_manifest(
            files,
            columns=[image_column, *needed],
            optional=optional,
            paths=image_column,
            key=image_column,
            encoding=encoding,
        )
    else:
        pipe, image_column, caption_column = list_files(root, IMAGES, to="file"), "file", "caption"
        if classes is not None and str(classes).startswith(f"{root}/"):
            pipe = pipe.filter({"file": {"matches": f"^(?!{re.escape(str(classes).removeprefix(f'{root}/'))}/)"}})
    has_texts = not manifests and (prompt is None or _has_caption_files(root, caption_extension))
    pipe = pipe if classes is None else _with_classes(pipe, classes)
    if manifests:
        pipe = pipe.pair(image_column, to="picture")
    elif has_texts:
        pipe = pipe.pair("file", suffix=caption_extension, to="caption", optional=prompt is not None)
    picture, fields = "picture" if manifests else "file", ["pixel_values", "captions", *_REPORT]
    framing: dict[str, Any] = {
        "size": "bucket",
        "crop": "random" if random_crop else "center",
        "flip": 0.5 * flip,
        "to_range": (-1, 1),
        "background": background,
        "icc": icc,
        "tone_map": tone_map,
    }
    pipe = pipe.probe(picture, to="bucket", size=_sizes(buckets, resolution, bucket_step)).batch(by="bucket")
    pipe = pipe.load_file("caption", format="text", encoding=encoding) if has_texts else pipe
    pipe = pipe.load_image(picture, to="pixel_values", report=_REPORT, **framing)
    if classes is not None:
        report = {f"class_{field}": item for field, item in _REPORT.items()}
        pipe = pipe.load_image("class_file", to="class_pixel_values", report=report, **framing)
        pipe = pipe.fill_missing("class_captions", class_prompt or "")
        fields += [f"class_{field}" for field in fields]
    pipe = (
        pipe.fill_missing(caption_column, "")
        .select(**{field: caption_column if field == "captions" else field for field in fields})
        .map(partial(_or_prompt, prompt or ""), field="captions")
        .collate_as({"*captions": "list"})
    )
    return pipe.collate().map(_for_trainer, in_workers=True) if trainer_batch else pipe


def _has_caption_files(root: Location, extension: str) -> bool:
    """Return whether any image has a caption file. A stray notes.txt does not count."""
    stems = {name[: -len(extension)].lower() for name in root.find(f"*{extension}", recursive=True)}
    images = [name.lower() for name in root.find(*IMAGES, recursive=True)] if stems else []
    return any(name in stems or name.rpartition(".")[0] in stems for name in images)


def _sizes(buckets: bool | Sequence[tuple[int, int]], resolution: int, step: int) -> Sequence[tuple[int, int]]:
    if not isinstance(buckets, bool):
        return buckets
    if not buckets:
        return [(resolution, resolution)]
    if not 0 < step <= resolution:
        raise RecipeError(f"image_caption: bucket_step must be from 1 to the resolution, {resolution}, not {step}.")
    shorts = [side for side in range(step, resolution + 1, step) if 2 * side >= resolution]
    wide = [(side, resolution**2 // side // step * step) for side in shorts]
    return sorted({(shorts[-1], shorts[-1]), *wide, *((width, height) for height, width in wide)})


def _with_classes(instances: Pipe, classes: Location) -> Pipe:
    keys, files = instances.table["__key__"].to_pylist(), classes.find(*IMAGES, recursive=True, required=True)
    if not keys:
        raise RecipeError(f"image_caption: all images are in class_dir, {classes}. Give the others as data_dir.")
    pairs = [(keys[n % len(keys)], files[n % len(files)]) for n in range(max(len(keys), len(files)))]
    rows = [{"pair": f"{key} + {file}", "instance": key, "class_file": file} for key, file in pairs]
    table = from_table(rows, key="pair", paths="class_file", root=classes).derive("__group__", field="instance")
    return table.join(instances, on="instance", other_on="__key__")


def _or_prompt(prompt: str, caption: object) -> object:
    return prompt if caption == "" else caption


def _for_trainer(batch: Sample) -> Sample:
    joined = {}
    for field in ("pixel_values", "captions", *_REPORT):
        parts = [batch[name] for name in (field, f"class_{field}") if name in batch]
        if field == "captions":
            joined["prompts"] = [caption for part in parts for caption in part]
        else:
            joined[field] = torch.cat(parts)  # type: ignore[assignment]
    return {
        name: value for name, value in batch.items() if name.removeprefix("class_") not in (*joined, "captions")
    } | joined


def _write_sample_data(writer: SampleWriter) -> None:
    """Write landscape images, with every fifth in portrait."""
    records = [{"file_name": f"images/{n:05}.jpg", "text": writer.caption(n)} for n in range(writer.samples)]
    writer.save("metadata.jsonl", records)
    for number, record in enumerate(records):
        size = writer.size((64 + number % 2 * 2, 100), (1024, 1600))
        height, width = size[::-1] if number % 5 == 4 else size
        writer.save(record["file_name"], writer.frames(1, height, width)[0], quality=92)


_LAYOUTS = [
    LayoutPattern(r"metadata\.(jsonl|csv|parquet)", keys=["file_name", "text"], weak=True, pixels=True),
    LayoutPattern(_IMAGE_NAME, parent_globs=["metadata.*"], weak=True, pixels=True),
]
register_recipe(image_caption, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=-3, splits_are_folders=True)
