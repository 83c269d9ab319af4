import glob
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import pyarrow as pa
import torch

from .. import (
    LayoutPattern,
    Location,
    Pipe,
    RecipeError,
    Sample,
    SampleError,
    SampleWriter,
    aspect_buckets,
    from_table,
    read_manifest,
    register_recipe,
)
from ._common import Path, Patterns
from ._image_folder import IMAGES, Companions, ImageFolder
from ._kohya import (
    ANY_CAPTIONS,
    PickCaption,
    as_resolutions,
    at_each_resolution,
    require_configs_agree,
    with_caption_options,
)

_IMAGE_NAME = r"[^/]*\.(?i:png|jpe?g|webp|bmp|avif|tiff?|hei[cf]|jfif)"
_REPORT = {"original_sizes": "original_size", "crop_top_lefts": "offset"}
_PROMPT_HINT = "To give one caption to the images that have none, pass prompt='...'"


def image_caption(
    data_dir: Path,
    resolution: int | Sequence[int] = 512,
    buckets: bool | Sequence[tuple[int, int]] = True,
    bucket_step: int = 64,
    random_crop: bool = False,
    flip: bool = False,
    prompt: str | None = None,
    caption_extension: str | None = None,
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
    upscale: bool = True,
    repeats: bool | None = None,
    reg_dir: Path | None = None,
    masks: Path | bool | None = None,
    controls: Path | bool | None = None,
    caption_lines: Literal["all", "first", "random"] | None = None,
    shuffle_tags: bool = False,
    keep_tags: int = 0,
    tag_dropout: float = 0.0,
    caption_dropout: float = 0.0,
    variants: int | None = None,
    ignore: Patterns = (),
) -> Pipe:
    """Images with captions, in aspect buckets, for fine-tuning and DreamBooth.

    Compared with kohya-ss/sd-scripts at 48d368f, huggingface/datasets at b7cb10b and huggingface/diffusers at 58eb52c.

    Layout:
        <stem>.jpg and <stem>.txt            at any depth; or
        metadata.jsonl, .csv or .parquet     in any folder above its images, with file_name and text, which may be a
                                             list of captions to draw from
        [img/]<repeats>_<name>/, and reg/    kohya's folders; an image without a caption gets <name>
        masks/<stem>.png                     optional masks; or <stem>-masklabel.png, or <stem>_mask.png
        conditioning_images/<stem>.png       optional control images; or control/, or <stem>-condlabel.png
        train/                               is all that is read, if it is alone or beside val/ or test/

    Batch:
        pixel_values [B, 3, H, W] float32 in [-1, 1], captions (a list of B), original_sizes [B, 2] as (height,
        width), crop_top_lefts [B, 2]; with class_dir also each of these with class_ in front. Where there are such
        files: masks [B, 1, H, W] in [0, 1], control_pixel_values like pixel_values, and is_reg [B].

    Params:
        data_dir: the folder with the images
        resolution: a bucket has at most this many pixels squared. With a list, an epoch has each image at every
            resolution, except where two give the same size. A split keeps an image's copies together.
        buckets: true for aspect ratios up to 4:1, false for one square, or a list of (height, width)
        bucket_step: the sides of the buckets are multiples of it
        random_crop: crop at a random place instead of the centre
        flip: mirror half of the images
        prompt: the caption of an image that has none, such as DreamBooth's instance prompt
        caption_extension: of the files beside the images; by default .txt, or else .caption
        manifest: a file or glob, in data_dir or absolute, that selects the samples; by default the metadata
        image_column: holds the image's path, from the manifest's folder
        caption_column: holds its caption
        background: the colour to lay transparent images over; null drops the alpha channel
        class_dir: DreamBooth's class images, in data_dir or absolute. Each sample gets one, cropped to its bucket.
            The smaller set is repeated, so that an epoch has all of the larger. A split keeps the
            pairs of one instance image together.
        class_prompt: their caption, and that of a regularisation image that has none
        trainer_batch: give what the DreamBooth scripts of diffusers take: prompts in place of captions, and the
            class images after the others, [2B, ...]; the pipe then ends with batches
        icc: convert colour profiles to sRGB
        tone_map: convert HDR images to SDR
        encoding: of the manifest or the caption files, if they are not UTF-8
        upscale: false puts small images into smaller buckets instead of enlarging them
        repeats: draw each image as often as its folder's number says; by default if all images are in folders such as
            10_dog, unless the numbers are dates or start with 0
        reg_dir: regularisation images, in data_dir or absolute; by default reg/ beside numbered folders. They are
            separate samples that fill half of each epoch. If there are too many, each epoch uses other ones.
        masks: their folder, the manifest's column with their paths, "alpha" for the images' own alpha channels, or
            false for none. Regularisation images, and those that lack one beside them, get masks of ones.
        controls: the folder or column of the control images, or false for none
        caption_lines: all, first or random; by default first in kohya's folders, and all elsewhere
        shuffle_tags: shuffle the comma-separated tags of a caption at each visit
        keep_tags: the number of tags at the start that are neither shuffled nor dropped
        tag_dropout: the probability of leaving out each other tag
        caption_dropout: the probability of an empty caption
        variants: limit each image to this many draws of its crop and caption, all of which `precompute` encodes. With
            flip, it encodes each draw in both orientations.
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    if class_dir is not None and class_prompt is None:
        raise RecipeError("image_caption: give class_dir and class_prompt together.")
    folder = ImageFolder(data_dir, ignore, caption_extension)
    classes = None if class_dir is None else folder.set_aside(class_dir)
    folder.reg = None if reg_dir is None else folder.set_aside(reg_dir, is_needed=True)
    has_manifest, is_alpha = bool(manifest or folder.manifests), masks == "alpha"
    extras: dict[str, Companions | str] = {}  # by param: the files, or the manifest's column
    for kind, given in {"masks": False if is_alpha else masks, "controls": controls}.items():
        if has_manifest and isinstance(given, str) and not (folder.top / given).is_dir():
            extras[kind] = given
        elif found := folder.companions(kind, given):
            extras[kind] = found
    if manifest is None:
        folder.choose_split()
        folder.find_repeats(repeats)
        if repeats is not False:
            require_configs_agree(folder.top, folder.is_numbered, reg_dir is not None)
    if class_prompt is not None and classes is None and folder.reg is None:
        raise RecipeError("image_caption: class_prompt needs class_dir or reg_dir.")
    if "controls" in extras and folder.reg is not None:
        raise RecipeError(f"the images in {folder.reg} have no control images. `ignore` them, or give controls=False.")

    rows: dict[str, list[Any]] = {}
    if manifest or folder.manifests:
        if repeats or reg_dir:
            raise RecipeError("image_caption: repeats and reg_dir are for folders without metadata. `ignore` it.")
        paths = [image_column, *(x for x in extras.values() if isinstance(x, str))]
        pipe, has_lists = _from_manifests(folder, manifest, paths, caption_column, prompt, encoding)
    else:
        rows, has_lists, caption_column = folder.rows(prompt, class_prompt), False, "caption"
        pipe = from_table(rows, key="key" if "key" in rows else "file", paths="file", root=folder.root)
        pipe = pipe.derive("__group__", field="group") if "group" in rows else pipe
    pipe = pipe if classes is None else _with_classes(pipe, classes)
    picture, has_texts = "file" if rows else "picture", "caption" in rows
    if not rows:
        pipe = pipe.pair(image_column, to="picture")
    elif has_texts:
        hint = f"{_PROMPT_HINT}{', or class_prompt for regularisation images' * (folder.reg is not None)}."
        pipe = pipe.pair("caption", root=folder.root, to="caption", optional="has_default", hint=hint)
    for kind, source in extras.items():
        pipe = _with_companions(pipe, kind, source, folder)
    pipe = pipe.account_for(folder.top, ignore, unneeded=["*"] if manifest else folder.unneeded)

    pipe = _in_buckets(pipe, picture, as_resolutions(resolution), buckets, bucket_step, upscale)
    pipe = pipe.weight("repeats") if "repeats" in rows else pipe
    pipe = pipe.variants(caption_column) if has_lists else pipe
    pipe = pipe.variants(variants) if variants else pipe
    # A few random flips would leave some images with only one orientation.
    pipe = pipe.variants({"is_mirrored": [False, True]}) if variants and flip else pipe
    pipe = pipe.load_file("caption", format="text", encoding=encoding) if has_texts else pipe

    colours: dict[str, Any] = {"background": background, "icc": icc, "tone_map": tone_map}
    framing: dict[str, Any] = {"size": "bucket", "crop": "random" if random_crop else "center", "to_range": (-1, 1)}
    framing["flip"] = "is_mirrored" if variants and flip else 0.5 * flip
    if not (extras or is_alpha):
        pipe, fields = pipe.load_image(picture, to="pixel_values", report=_REPORT, **framing, **colours), list[str]()
    else:
        pipe, fields = _load_together(pipe, picture, list(extras), is_alpha, colours)
        pipe = pipe.resize(["pixel_values", *fields], report=_REPORT, **framing)
    fields = ["pixel_values", "captions", *_REPORT, *fields]
    if classes is not None:
        report = {f"class_{field}": item for field, item in _REPORT.items()}
        pipe = pipe.load_image("class_file", to="class_pixel_values", report=report, **framing, **colours)
        pipe = pipe.fill_missing("class_captions", class_prompt or "")
        pipe = pipe.fill_missing("class_masks", 1, like="masks") if "masks" in fields else pipe
        fields += [f"class_{field}" for field in fields if field != "control_pixel_values"]
    fields += ["is_reg"] * (folder.reg is not None)
    pipe = pipe.fill_missing(caption_column, "")
    lines = caption_lines or ("first" if folder.is_numbered else "all")
    if lines != "all" or "default" in rows:
        pipe = pipe.then(PickCaption(caption_column, lines, "default" if "default" in rows else None))
    pipe = pipe.select(**{field: caption_column if field == "captions" else field for field in fields})
    pipe = pipe if "default" in rows else pipe.map(partial(_or_prompt, prompt or ""), field="captions")
    pipe = with_caption_options(pipe, shuffle_tags, keep_tags, tag_dropout, caption_dropout)
    pipe = pipe.collate_as({"*captions": "list"})
    return pipe.collate().map(_for_trainer, in_workers=True) if trainer_batch else pipe


def _from_manifests(
    folder: ImageFolder, given: Path | None, paths: list[str], caption: str, prompt: str | None, encoding: str | None
) -> tuple[Pipe, bool]:
    """Return the records, and whether their captions are lists. The first of `paths` is the image's column."""
    files = [folder.top / name for name in ([given] if given else folder.manifests)]
    needed, optional = ([caption], []) if prompt is None else ([], [caption])
    pipe = read_manifest(
        files, columns=[*paths, *needed], optional=optional, paths=paths, key=paths[0], encoding=encoding
    )
    folder.unneeded += [*(f"*{x}" for x in ANY_CAPTIONS), *map(glob.escape, folder.manifests)]
    has_lists = False
    try:
        if given is None:
            folder.require_one_record(paths[0], encoding)
        kind = pipe.table.schema.field(caption).type
        has_lists = pa.types.is_nested(kind) or isinstance(
            kind, pa.BaseExtensionType
        )  # the latter mixes text and lists
    except SampleError as error:  # any other fault is raised again, or reported, when the table is built
        if error.kind == "missing_key" and f"no column {caption!r}" in error.cause:
            raise SampleError(f"{error.cause} {_PROMPT_HINT}.", file=error.file, kind=error.kind) from None
    if given is None and folder.root is not folder.top and any("/" not in name for name in folder.manifests):
        pipe = pipe.filter(partial(_is_in, paths[0], f"{os.fspath(folder.root)}/"))
    return (pipe.derive(caption, field=caption, fn=_as_captions) if has_lists else pipe), has_lists


def _is_in(column: str, prefix: str, row: Sample) -> bool:
    return str(row[column]).startswith(prefix)


def _with_companions(pipe: Pipe, kind: str, source: Companions | str, folder: ImageFolder) -> Pipe:
    """Add the column `<kind>_file`. Only masks may be absent: OneTrainer's, and those of regularisation images."""
    to = f"{kind}_file"
    if isinstance(source, str):
        return pipe.pair(source, to=to).drop(source)  # the column may be named like a field of the batch
    source.require_unshared([f"{os.fspath(folder.root)}/{image}" for image in folder.images])
    optional = kind == "masks" and (bool(source.ending) or (folder.reg is not None and "is_reg"))
    hint = f"To train without {kind}, pass {kind}=False."
    return pipe.derive(to, fn=source).pair(to, root=source.root, to=to, optional=optional, hint=hint)


def _in_buckets(
    pipe: Pipe,
    picture: str,
    resolutions: list[int],
    buckets: bool | Sequence[tuple[int, int]],
    step: int,
    upscale: bool,
) -> Pipe:
    if len(resolutions) > 1 and not isinstance(buckets, bool):
        raise RecipeError("image_caption: give either several resolutions or a list of buckets.")
    if buckets is True and not 0 < step <= min(resolutions):
        raise RecipeError(
            f"image_caption: bucket_step must be from 1 to the resolution, {min(resolutions)}, not {step}."
        )
    columns = [f"bucket_{side}" for side in resolutions] if len(resolutions) > 1 else ["bucket"]
    for side, column in zip(resolutions, columns, strict=True):
        sizes = aspect_buckets(side, step, sparse=True) if buckets is True else buckets or [(side, side)]
        pipe = pipe.probe(picture, to=column, size=sizes, upscale=upscale)
    return (at_each_resolution(pipe, resolutions, "bucket") if len(columns) > 1 else pipe).batch(by="bucket")


def _load_together(
    pipe: Pipe, picture: str, kinds: list[str], is_alpha: bool, colours: dict[str, Any]
) -> tuple[Pipe, list[str]]:
    """Load the image, its mask and its control at their stored sizes. Return also the fields of the last two."""
    fields = ["masks"] * (is_alpha or "masks" in kinds) + ["control_pixel_values"] * ("controls" in kinds)
    # Where alpha is a mask, the colours under it are part of the picture.
    own_colours: dict[str, Any] = colours | {"background": None} if is_alpha else colours
    pipe = pipe.load_image(picture, to="pixel_values", **own_colours)
    if is_alpha:
        pipe = pipe.load_image(picture, to="masks", channels="A")
    elif "masks" in kinds:
        pipe = pipe.load_image("masks_file", to="masks", channels="L")
        pipe = pipe.fill_missing("masks", 255, like="pixel_values", shape=[1, -1, -1])
    if "controls" in kinds:
        pipe = pipe.load_image("controls_file", to="control_pixel_values", **colours)
    return pipe, fields


def _with_classes(instances: Pipe, classes: Location) -> Pipe:
    keys, files = instances.table["__key__"].to_pylist(), classes.find(*IMAGES, recursive=True, required=True)
    pairs = [(keys[n % len(keys)], files[n % len(files)]) for n in range(max(len(keys), len(files)))]
    rows = [{"pair": f"{key} + {file}", "instance": key, "class_file": file} for key, file in pairs]
    table = from_table(rows, key="pair", paths="class_file", root=classes).derive("__group__", field="instance")
    return table.join(instances, on="instance", other_on="__key__")


def _as_captions(value: Any) -> list[str]:
    items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    if any(isinstance(item, dict | list) for item in items):
        raise SampleError(f"its caption is {value!r:.60}, not text or a list. Correct `caption_column`.", kind="dtype")
    return list(map(str, items)) or [""]


def _or_prompt(prompt: str, caption: object) -> object:
    return prompt if caption == "" else caption


def _for_trainer(batch: Sample) -> Sample:
    joined = {}
    for field in ("pixel_values", "captions", *_REPORT, *["masks"] * ("masks" in batch)):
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
