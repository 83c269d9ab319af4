import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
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
from ._common import Path, not_ignored
from .image_caption import IMAGES

Model = Literal["sd", "sdxl", "flux", "sd3", "lumina", "hi", "anima"]

_CACHE = re.compile(r"(.+)_\d{4,}x\d{4,}_(sd|sdxl|flux|sd3|lumina|hi|anima)\.(?i:npz)")
_TEXT_OUTPUTS = re.compile(r".+_(te_outputs|(flux|sd3|lumina|hi|anima)_te)\.(?i:npz)")
_FOLDER = re.compile(r"(\d+)(?:_(.*))?")
_ONE_SIZE = "sd", "sdxl"  # the others keep several resolutions in a file


def kohya_cache(
    data_dir: Path,
    model: Model | None = None,
    resolution: int | None = None,
    flip: bool = False,
    alpha_mask: bool = False,
    text_outputs: bool | None = None,
    caption_extension: str | None = None,
    repeats: bool = True,
    ignore: str | Sequence[str] = (),
    encoding: str | None = None,
) -> Pipe:
    """The latents and text-encoder outputs that kohya's sd-scripts cache beside the images, in buckets by shape.

    Layout:
        <repeats>_<name>/<stem>.png                        not read; where there are images, only theirs count
        <repeats>_<name>/<stem>.txt                        its first line; without it, the caption is <name>
        <repeats>_<name>/<stem>_<WWWW>x<HHHH>_<model>.npz  or the older <stem>.npz, which is preferred for sd and sdxl
        <repeats>_<name>/<stem>_<model>_te.npz             optional; for sdxl, <stem>_te_outputs.npz

    Batch:
        latents [B, C, H, W] as stored, unscaled; captions (a list of B); original_sizes_hw, crop_top_lefts and
        target_sizes_hw [B, 2]; flippeds [B]; each array of the text-encoder outputs, such as t5_out

    Params:
        data_dir: the folder that holds the numbered folders, or one folder of images
        model: sd, sdxl, flux, sd3, lumina, hi or anima; by default the one that is cached
        resolution: where a file holds several, take the largest with at most this many pixels squared
        flip: take the flipped latents for half of the samples; they are there if flip_aug was on
        alpha_mask: add alpha_masks [B, height, width], which are ones where none is stored
        text_outputs: load the text-encoder outputs; by default if there are any
        caption_extension: by default .txt, or .caption if only those are there
        repeats: an epoch has each sample as often as its folder's number says
        ignore: names or globs of folders and files to leave out, such as a folder without a number
        encoding: of the captions, if they are not UTF-8
    """
    root = Location(data_dir)
    names = _files(root, caption_extension, ignore)
    lowered = {name.lower() for name in names}
    found = sorted({match[2] for name in names if (match := _CACHE.fullmatch(name))})
    if model is None and len(found) > 1:
        raise RecipeError(f"{root} has caches for {' and '.join(found)}. Choose one with `model`.")
    sdxl = any(name.endswith("_te_outputs.npz") for name in lowered)
    kind = model or (found[0] if found else "sdxl" if sdxl else "sd")
    text_suffix = "_te_outputs.npz" if kind == "sdxl" else f"_{kind}_te.npz"
    if text_outputs is None:
        text_outputs = any(name.endswith(text_suffix) for name in lowered)
    rows, cache_suffix = _samples(root, names, kind), f"_{kind}.npz"
    extensions = (x for x in (".txt", ".caption") if any(f"{row['stem']}{x}".lower() in lowered for row in rows))
    caption_extension = caption_extension or next(extensions, None)
    # The group leaves out the folder's number, so that a change of repeats does not change a split.
    pipe = from_table(rows, key="stem").derive("__group__", field="stem", pattern=r"^(?:\d+_?(?=[^/]*/))?(.*)$")
    if caption_extension:
        pipe = pipe.pair("stem", root=root, suffix=caption_extension, to="caption", optional=True)
    if text_outputs:
        pipe = pipe.pair("stem", root=root, suffix=text_suffix, to="text_file")
    # With the suffix given, `check` does not report other models' caches as orphans.
    suffix = cache_suffix if all(row["cache"].endswith(cache_suffix) for row in rows) else None
    pipe = pipe.pair("cache", root=root, strip=suffix, suffix=suffix, to="latent_file")
    stride = 32 if kind == "hi" else 8
    pipe = (
        pipe.probe("latent_file", "latents" if kind in _ONE_SIZE else "latents_[0-9]*", to="shapes", every=True)
        .derive("shape", field="shapes", fn=partial(_shape, resolution, stride))
        .batch(by="shape")
    )
    pipe = pipe.weight("repeats") if repeats else pipe
    pipe = pipe.load_file("caption", format="text", encoding=encoding) if caption_extension else pipe
    pipe = (
        pipe.load_numpy("latent_file", to="arrays")
        .then(FromKohyaCache(kind not in _ONE_SIZE, stride, flip, alpha_mask))
        .check_finite("latents", automatic=True)
        .select(*FromKohyaCache.fields(alpha_mask), *["text_file"] * text_outputs)
    )
    if text_outputs:
        pipe = pipe.load_numpy("text_file").drop("text_file")
    return pipe.collate_as({"captions": "list", "vlm_*": "pad"})  # only those outputs differ in length


def _files(root: Location, caption_extension: str | None, ignore: str | Sequence[str]) -> list[str]:
    """Return the files of the numbered folders, or else those of `root` itself."""
    root.find("*.npz", "*/*.npz", required=True)
    patterns = [*IMAGES, "*.[jJ][xX][lL]", "*.npz", *["*.txt", "*.caption"] * (caption_extension is None)]
    folders = defaultdict(list)
    for name in not_ignored(root.find(*patterns, *(f"*/{pattern}" for pattern in patterns)), ignore):
        folders[name.rpartition("/")[0]].append(name)
    numbered = {folder: int(match[1]) for folder in folders if (match := _FOLDER.fullmatch(folder))}
    taken = [folder for folder, count in numbered.items() if count] or [""]
    others = [name for folder in folders if folder not in (*numbered, *taken) for name in folders[folder]]
    if left := [name for name in others if not name.lower().endswith((".txt", ".caption"))]:
        places = list(dict.fromkeys(name.partition("/")[0] for name in left))
        raise RecipeError(
            f"{root}: only folders with their repeats in the name, such as 10_cat, are read, which leaves out "
            f"{', '.join(places[:8])}{', ...' * (len(places) > 8)}. Rename or move these, give one as data_dir, or "
            "list them in ignore=[...]."
        )
    return [name for folder in taken for name in folders[folder]]


def _samples(root: Location, names: list[str], model: str) -> list[dict[str, Any]]:
    """Return a row for each image, or for each cache in a folder without images."""
    caches, old, images = defaultdict[str, list[str]](list), dict[str, list[str]](), []
    for name in names:
        stem, _, extension = name.rpartition(".")
        if match := _CACHE.fullmatch(name):
            caches[match[1]] += [name] * (match[2] == model)
        elif extension.lower() == "npz":
            old |= {stem: [name]} if model in _ONE_SIZE and not _TEXT_OUTPUTS.fullmatch(name) else {}
        elif extension.lower() not in ("txt", "caption"):
            images.append(stem)
    caches |= old
    if not any(caches.values()):
        raise RecipeError(f"{root}: no latents are cached for {model}. Correct `model`, or run the caching.")
    with_images, stems = {stem.rpartition("/")[0] for stem in images}, set(images)
    stale = [files[0] for stem, files in caches.items() if files and stem not in stems]
    imageless = {name for name in stale if name.rpartition("/")[0] not in with_images}
    if gone := sorted(set(stale) - imageless):
        message = f"{root}: {len(gone):,} caches, such as {gone[0]}, have no image any more, and are left out."
        warnings.warn(message, PipeWarning, stacklevel=3)
    rows = []
    for stem in sorted([*images, *(stem for stem, files in caches.items() if files and files[0] in imageless)]):
        cache, *others = caches[stem] or [f"{stem}_<width>x<height>_{model}.npz"]
        if others:
            raise RecipeError(f"{root}: {cache} and {others[0]} are for one image. Remove that of its former size.")
        folder = _FOLDER.fullmatch(stem.rpartition("/")[0] or root.name)
        count, name = (max(int(folder[1]), 1), folder[2] or "") if folder else (1, "")
        rows.append({"stem": stem, "cache": cache, "repeats": count, "name": name, "caption": None})
    return rows


def _shape(resolution: int | None, stride: int, shapes: str) -> list[int]:
    """Return the largest of a file's probed `shapes` that fits `resolution`."""
    found = [list(map(int, shape.split("x"))) for shape in shapes.split(",") if shape]
    if not found:
        raise SampleError("it has no key 'latents'. Cache the image again.", kind="missing_key")
    areas = {shape[-2] * shape[-1] * stride**2: shape for shape in found}
    fitting = [area for area in areas if resolution is None or area <= resolution**2]
    if not fitting or (resolution is None and len(found) > 1):
        sizes = " and ".join(f"{shape[-2] * stride} x {shape[-1] * stride}" for shape in found)
        raise SampleError(f"it is cached at {sizes}. Give a `resolution` that picks one.", kind="shape")
    return areas[max(fitting)]


@dataclass(frozen=True)
class FromKohyaCache(extend.RowsStage):
    """Selects the arrays for the sample's bucket and flip. The other latents stay unread."""

    sized_keys: bool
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
            stored, suffix = rows["arrays"][place], f"_{height}x{width}" * self.sized_keys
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
