import glob
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, Literal

import torch

from .. import (
    LayoutPattern,
    Location,
    Pipe,
    PipeWarning,
    RecipeError,
    SampleError,
    SampleWriter,
    extend,
    from_table,
    register_recipe,
)
from ._common import Path, Patterns
from ._image_folder import IMAGES
from ._kohya import (
    ANY_CAPTIONS,
    CAPTION_EXTENSIONS,
    OUTPUT_FOLDERS,
    REG_FOLDER,
    PickCaption,
    Subset,
    as_resolutions,
    at_each_resolution,
    balanced,
    caption_files,
    folder_of,
    require_configs_agree,
    with_caption_options,
)
from ._kohya_metadata import find_metadata, read_captions

Model = Literal["sd", "sdxl", "flux", "sd3", "lumina", "hi", "anima"]

_CACHE = re.compile(r"(.+)_\d{4,}x\d{4,}_(sd|sdxl|flux|sd3|lumina|hi|anima)\.(?i:npz)")
_TEXT_OUTPUTS = re.compile(r".+_(te_outputs|(flux|sd3|lumina|hi|anima)_te)\.(?i:npz)")
_BARE_KEYS = "sd", "sdxl"  # their older caches have no size after each key


def kohya_cache(
    data_dir: Path,
    model: Model | None = None,
    resolution: int | Sequence[int] | None = None,
    flip: bool = False,
    alpha_mask: bool = False,
    text_outputs: bool | None = None,
    caption_extension: str | None = None,
    repeats: bool = True,
    ignore: Patterns = (),
    encoding: str | None = None,
    metadata: Path | None = None,
    caption_lines: Literal["first", "random"] = "first",
    shuffle_tags: bool = False,
    keep_tags: int = 0,
    tag_dropout: float = 0.0,
    caption_dropout: float = 0.0,
) -> Pipe:
    """The latents and text-encoder outputs that kohya's sd-scripts cache beside the images, in buckets by shape.

    Compared with kohya-ss/sd-scripts at 48d368f, and at 58f7b4c for the sized keys of sd and sdxl.

    Layout:
        <repeats>_<name>/<stem>.png                        not read; where there are images, only theirs count
        <repeats>_<name>/<stem>.txt                        or .caption; without one, the caption is <name>
        <repeats>_<name>/<stem>_<WWWW>x<HHHH>_<model>.npz  or the older <stem>.npz, which is preferred for sd and sdxl
        <repeats>_<name>/<stem>_<model>_te.npz             optional; for sdxl, <stem>_te_outputs.npz
        reg/<repeats>_<name>/                              optional regularisation images, which fill half of an epoch
        *.json or *.jsonl                                  or the captions and tags of images in any folder

    Batch:
        latents [B, C, H, W] as stored, unscaled; captions (a list of B); original_sizes_hw, crop_top_lefts and
        target_sizes_hw [B, 2]; flippeds [B]; with reg/, is_reg [B]; each array of the text-encoder outputs, such as
        t5_out

    Params:
        data_dir: the folder that holds the numbered folders, or img/ with those, or one folder of images
        model: sd, sdxl, flux, sd3, lumina, hi or anima; by default the one that is cached
        resolution: where a file holds several, take the largest with at most this many pixels squared. With a list,
            an epoch has each image once in each different size that this gives, all on one side of a split.
        flip: take the flipped latents for half of the samples; they are there if flip_aug was on
        alpha_mask: add alpha_masks [B, height, width], which are ones where none is stored
        text_outputs: load the text-encoder outputs; by default if there are any
        caption_extension: by default .txt, or else .caption
        repeats: an epoch has each sample as often as its folder's number says
        ignore: names or globs of the files and folders in data_dir to leave out, such as a folder without a number
        encoding: of the captions, if they are not UTF-8
        metadata: the fine-tuning method's file of captions, in data_dir or absolute; by default the one that is there
        caption_lines: take a caption's first line, or a random one
        shuffle_tags: shuffle the comma-separated tags of a caption at each visit
        keep_tags: the number of tags at the start that are neither shuffled nor dropped
        tag_dropout: the probability of leaving out each other tag
        caption_dropout: the probability of an empty caption
    """
    root = Location(data_dir, ignore)
    if metadata is not None and caption_extension is not None:
        raise RecipeError("kohya_cache: give either metadata or caption_extension.")
    if repeats:
        require_configs_agree(root, is_numbered=True)
    extensions = [caption_extension] if caption_extension else CAPTION_EXTENSIONS
    texts = root.find(*(f"*{glob.escape(x)}" for x in extensions), recursive=True)
    candidates = find_metadata(root, encoding)
    names, unneeded = _files(root, any_folder=bool(metadata or (candidates and not caption_extension)))
    found = sorted({match[2] for name in names if (match := _CACHE.fullmatch(name))})
    if model is None and len(found) > 1:
        raise RecipeError(f"{root} has caches for {' and '.join(found)}. Choose one with `model`.")
    sdxl = any(name.lower().endswith("_te_outputs.npz") for name in names)
    kind = model or (found[0] if found else "sdxl" if sdxl else "sd")
    text_suffix = "_te_outputs.npz" if kind == "sdxl" else f"_{kind}_te.npz"
    if text_outputs is None:
        text_outputs = any(name.lower().endswith(text_suffix) for name in names)
    if text_outputs and (shuffle_tags or tag_dropout or caption_dropout or caption_lines == "random"):
        raise RecipeError(
            f"{root}: the caption options cannot change the cached text-encoder outputs, *{text_suffix}. Give "
            "text_outputs=False and encode the captions, or leave those options out."
        )

    rows = _samples(root, names, kind, text_suffix)
    rows["caption"] = caption_files(rows["stem"], texts, extensions)
    if metadata is None and candidates and not caption_extension:
        if len(sources := [*candidates, *filter(None, rows["caption"])]) > 1:
            raise RecipeError(
                f"{root}: both {sources[0]} and {sources[1]} hold captions. Name the file to use as `metadata`, or "
                "give caption_extension for the files beside the images."
            )
        metadata = candidates[0]
    has_texts, has_reg = metadata is None and any(rows["caption"]), any(rows["is_reg"])
    if metadata is not None or all(rows["caption"]):  # other captions are then left from deleted images
        unneeded += [f"*{glob.escape(x)}" for x in (*ANY_CAPTIONS, *extensions)]
    rows["repeats"] = balanced(rows["repeats"] if repeats else [1] * len(rows["stem"]), rows["is_reg"])
    rows["__train_only__"] = rows["is_reg"]  # this also takes the repeats off the val side
    if metadata is not None:
        del rows["caption"]
    pipe = from_table(rows, key="stem", root=None if metadata is None else root).derive("__group__", field="group")
    if metadata is not None:
        pipe = pipe.join(read_captions(root / metadata, rows["stem"], encoding), on="stem")
    elif has_texts:
        pipe = pipe.pair("caption", root=root, to="caption", optional=True)
    if text_outputs:
        pipe = pipe.pair("stem", root=root, suffix=text_suffix, to="text_file")
    # With the suffix given, `check` does not report other models' caches as orphans.
    suffix = f"_{kind}.npz" if all(name.endswith(f"_{kind}.npz") for name in rows["cache"]) else None
    pipe = pipe.pair("cache", root=root, strip=suffix, suffix=suffix, to="latent_file")
    pipe = pipe.account_for(root, ignore, unneeded=[*unneeded, *map(glob.escape, [*candidates, str(metadata)])])

    stride = 32 if kind == "hi" else 8
    pipe = pipe.probe("latent_file", "latents_[0-9]*", to="shapes", every=True)
    pipe = pipe.probe("latent_file", "latents", to="bare_shape", every=True) if kind in _BARE_KEYS else pipe
    resolutions = [] if resolution is None else as_resolutions(resolution)
    columns = [f"shape_{side}" for side in resolutions] if len(resolutions) > 1 else ["shape"]
    for side, column in zip_longest(resolutions, columns):  # without a resolution, `side` is None
        pipe = pipe.derive(column, fn=partial(_shape, side, stride))
    pipe = (at_each_resolution(pipe, resolutions, "shape") if len(columns) > 1 else pipe).batch(by="shape")
    pipe = pipe.weight("repeats") if repeats or has_reg else pipe
    pipe = pipe.load_file("caption", format="text", encoding=encoding) if has_texts else pipe
    pipe = pipe.then(PickCaption("caption", "random")) if caption_lines == "random" else pipe
    pipe = (
        pipe.load_numpy("latent_file", to="arrays")
        .then(FromKohyaCache(kind not in _BARE_KEYS, stride, flip, alpha_mask))
        .check_finite("latents", automatic=True)
        .select(*FromKohyaCache.fields(alpha_mask), *["is_reg"] * has_reg, *["text_file"] * text_outputs)
    )
    if text_outputs:
        pipe = pipe.load_numpy("text_file").drop("text_file")
    pipe = with_caption_options(pipe, shuffle_tags, keep_tags, tag_dropout, caption_dropout)
    return pipe.collate_as({"captions": "list", "vlm_*": "pad"})  # only those outputs differ in length


def _files(root: Location, any_folder: bool) -> tuple[list[str], list[str]]:
    """Return the images and caches that sd-scripts reads, and patterns for the files that need no other accounting."""
    root.find("*.npz", recursive=True, required=True)
    patterns = [*IMAGES, "*.jxl", "*.npz"]
    names = root.find(*patterns, recursive=True)
    folders = {folder: Subset.of(folder) for folder in map(folder_of, names)}
    numbered = {folder: x for folder, x in folders.items() if x.number and x.path == folder}
    parents = {x.parent for x in numbered.values() if not REG_FOLDER.fullmatch(x.parent)}
    parent = min(parents, key=lambda name: (name != "", name != "img/", name), default="")
    ours = {folder: x for folder, x in numbered.items() if x.parent == parent or REG_FOLDER.fullmatch(x.parent)}
    skipped = [folder for folder, x in ours.items() if not x.repeats]
    skipped += [f"{name}/" for name in OUTPUT_FOLDERS if parent not in ("", f"{name}/")]
    wanted = [folder for folder in folders if not folder.startswith(tuple(skipped))]
    taken = set(wanted) if any_folder else set(wanted).intersection(ours) or {""}
    others = set(wanted) - taken
    if left := [name for name in names if folder_of(name) in others]:
        places = list(dict.fromkeys(folder_of(name).rstrip("/") or name for name in left))
        raise RecipeError(
            f"{root}: only folders with their repeats in the name, such as 10_cat, are read, which leaves out "
            f"{', '.join(places[:8])}{', ...' * (len(places) > 8)}. Rename or move those that hold files such as "
            f"{left[0]}, give one as data_dir, or list them in ignore=[...]."
        )
    unneeded = [*patterns, *map(glob.escape, skipped), "*metadata_cache.json", "*sample_prompt*.txt"]
    return [name for name in names if folder_of(name) in taken], unneeded


def _samples(root: Location, names: list[str], model: str, text_suffix: str) -> dict[str, list[Any]]:
    """Return the columns of a row for each image, or for each cache in a folder without images."""
    caches, old, images = defaultdict[str, list[str]](list), dict[str, list[str]](), dict[str, str]()
    for name in names:
        stem, _, extension = name.rpartition(".")
        if match := _CACHE.fullmatch(name):
            caches[match[1]] += [name] * (match[2] == model)
        elif extension.lower() == "npz":
            old |= {stem: [name]} if model in _BARE_KEYS and not _TEXT_OUTPUTS.fullmatch(name) else {}
        elif images.setdefault(stem, name) != name:
            raise RecipeError(f"{root}: {images[stem]} and {name} would share their caches. Rename or `ignore` one.")
    caches |= old
    if not any(caches.values()):
        raise RecipeError(
            f"{root}: no latents are cached for {model}, here or in folders such as 10_cat. Correct `model` or "
            "data_dir, or run the caching."
        )
    with_images = set(map(folder_of, images))
    stale = {stem: files[0] for stem, files in caches.items() if files and stem not in images}
    if gone := sorted(name for name in stale.values() if folder_of(name) in with_images):
        message = f"{root}: {len(gone):,} caches, such as {gone[0]}, have no image any more, and are left out."
        warnings.warn(message, PipeWarning, stacklevel=3)
    cached = {*stale, *(name[: -len(text_suffix)] for name in names if name.lower().endswith(text_suffix))}
    rows = defaultdict[str, list[Any]](list)
    for stem in sorted([*images, *(stem for stem in cached if folder_of(stem) not in with_images)]):
        cache, *others = caches[stem] or [f"{stem}_<width>x<height>_{model}.npz"]
        if others:
            raise RecipeError(f"{root}: {cache} and {others[0]} are for one image. Remove that of its former size.")
        subset, is_reg = Subset.of(folder_of(stem) or f"{root.name}/"), bool(REG_FOLDER.match(stem))
        row = {"stem": stem, "cache": cache, "is_reg": is_reg, "name": subset.name or ""}
        row |= {
            "repeats": max(subset.repeats, 1),
            "group": "reg/" * is_reg + subset.group(stem) if "/" in stem else stem,
        }
        for column, value in row.items():
            rows[column].append(value)
    return dict(rows)


def _shape(resolution: int | None, stride: int, row: dict[str, Any]) -> list[int]:
    """Return the largest of a file's probed shapes that fits `resolution`."""
    sized, bare = (
        [list(map(int, shape.split("x"))) for shape in (row.get(name) or "").split(",") if shape]
        for name in ("shapes", "bare_shape")
    )
    if not sized and not bare:
        raise SampleError("it has no key 'latents'. Cache it again.", file=row["latent_file"], kind="missing_key")

    def area(shape: list[int]) -> int:
        return shape[-2] * shape[-1] * stride**2

    if resolution is None:
        fitting = (sized or bare) if len(sized) < 2 else []
    else:
        fitting = [shape for shape in (*sized, *bare) if area(shape) <= resolution**2]
    if not fitting:
        sizes = " and ".join(f"{shape[-2] * stride} x {shape[-1] * stride}" for shape in (*sized, *bare))
        cause = f"it is cached at {sizes}. Give a `resolution` that picks one, or a list of them."
        raise SampleError(cause, file=row["latent_file"], kind="shape")
    # The bare key stays in a file that is cached again, so it must be of a clearly higher resolution to count.
    return max(fitting, key=lambda shape: area(shape) * (1 if shape in sized else 0.8))


@dataclass(frozen=True)
class FromKohyaCache(extend.RowsStage):
    """Selects the arrays for the sample's bucket and flip. The other latents stay unread."""

    sized_keys: bool  # false if the keys may also be bare
    stride: int
    flip: bool
    alpha_mask: bool

    @staticmethod
    def fields(alpha_mask: bool) -> list[str]:
        sizes = "original_sizes_hw", "crop_top_lefts", "target_sizes_hw"
        return ["latents", "captions", *sizes, "flippeds", *["alpha_masks"] * alpha_mask]

    def declare(self) -> extend.Declaration:
        return extend.Declaration(["arrays", "shape", "caption", "name", "latent_file"], self.fields(self.alpha_mask))

    def is_random(self) -> bool:
        return self.flip

    def run(self, rows: Any) -> None:
        samples = []
        for place, rng in enumerate(rows.rngs()):
            height, width = rows["shape"][place][-2:]
            stored, suffix = rows["arrays"][place], f"_{height}x{width}"
            suffix *= self.sized_keys or f"latents{suffix}" in stored
            for key in ("latents", "original_size", "crop_ltrb", *["latents_flipped"] * self.flip):
                if key + suffix not in stored:
                    cause = f"it has no key {key + suffix!r}. Cache the image again{', with flip_aug' * self.flip}."
                    raise SampleError(cause, file=rows["latent_file"][place], kind="missing_key")
            flipped, target = self.flip and rng.uniform() < 0.5, [height * self.stride, width * self.stride]
            size, crop = rows.loaded([stored[f"original_size{suffix}"], stored[f"crop_ltrb{suffix}"]])
            left, top, right, _ = crop.tolist()
            caption = rows["caption"][place]
            sample = [
                stored[("latents_flipped" if flipped else "latents") + suffix],
                rows["name"][place] if caption is None else caption.partition("\n")[0].strip(),
                size.flip(0).long(),
                torch.tensor([int(top), int(target[1] - right if flipped else left)], device="cpu"),
                torch.tensor(target, device="cpu"),
                flipped,
            ]
            if self.alpha_mask:
                (mask,) = rows.loaded([stored.get(f"alpha_mask{suffix}", torch.ones(target, device="cpu"))])
                sample.append(mask.flip(-1) if flipped else mask)
            samples.append(sample)
        for field, values in zip(self.fields(self.alpha_mask), zip(*samples, strict=True), strict=True):
            rows[field] = list(values)


def _write_sample_data(writer: SampleWriter) -> None:
    """Write a Flux cache with flip_aug. Every fifth image is in portrait, and the last of several has no caption."""
    tokens, channels = writer.size((8, 32), (512, 4096))
    for number in range(writer.samples):
        stem, size = f"1_scenery/{number:05}", writer.size((8, 12), (104, 152))
        height, width = size[::-1] if number % 5 == 4 else size
        image_height, image_width = 8 * height, 8 * width + 4  # so that the image is cropped a little
        writer.save(f"{stem}.jpg", writer.frames(1, image_height, image_width)[0])
        if number < max(writer.samples - 1, 1):
            writer.save(f"{stem}.txt", [writer.caption(number)])
        latents, fitted = writer.latent(16, height, width), image_height * 8 * width / image_width
        top = (image_height - fitted) // 2
        arrays = {
            f"latents_{height}x{width}": latents.numpy(),
            f"original_size_{height}x{width}": [image_width, image_height],
            f"crop_ltrb_{height}x{width}": [0, top, 8 * width, top + fitted],
            f"latents_flipped_{height}x{width}": latents.flip(-1).numpy(),
        }
        writer.save(f"{stem}_{image_width:04}x{image_height:04}_flux.npz", arrays)
        text_outputs = {
            "l_pooled": writer.noise(writer.size(16, 768)).numpy(),
            "t5_out": writer.noise(tokens, channels).numpy(),
            "txt_ids": torch.zeros(tokens, 3, dtype=torch.float32).numpy(),
            "t5_attn_mask": writer.mask(tokens).long().numpy(),
            "apply_t5_attn_mask": False,
        }
        writer.save(f"{stem}_flux_te.npz", text_outputs)


_LAYOUTS = [
    LayoutPattern(r"[^/]*_\d{4,}x\d{4,}_(?P<model>[a-z0-9]+)\.npz"),
    LayoutPattern(r"[^/]*\.npz", keys=["latents", "crop_ltrb"]),
]
register_recipe(kohya_cache, layouts=_LAYOUTS, sample_data=_write_sample_data)
