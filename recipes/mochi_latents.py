import glob
import pathlib

import torch

from .. import LayoutPattern, Location, Pipe, SampleWriter, list_files, register_recipe
from ._common import SOURCE_VIDEO, Dtypes, Path, Patterns, working_dtype
from ._missing_files import RequireLatentOfEachText


def mochi_latents(
    data_dir: Path,
    caption_dir: Path | None = None,
    file_extension: str = ".latent.pt",
    caption_extension: str = ".embed.pt",
    caption_dropout: float = 0.0,
    conditioning: bool = False,
    dtype: Dtypes = "bfloat16",
    ignore: Patterns = (),
) -> Pipe:
    """VAE moments and T5 features of Mochi and Pusa.

    Compared with genmoai/mochi at 0c86aeb.

    Layout:
        data_dir/**/X.latent.pt    mean, logvar [1, C, F, H, W]
        caption_dir/**/X.embed.pt  y_feat [[1, L, D]], y_mask [[1, L]]

    Batch:
        z_0 [B, C, F, H, W], y_feat [B, L, D], y_mask [B, L] bool

    Params:
        data_dir: the folder of latents
        caption_dir: by default `captions` beside data_dir, else data_dir itself
        file_extension: the extension of the latent files
        caption_extension: the extension of the caption files
        caption_dropout: the chance that a sample's features and mask are zeroed
        conditioning: also give {"cond": {"y_feat": [t], "y_mask": [t]}}, without a copy
        dtype: of latents and embeddings; null keeps the stored ones
        ignore: names or globs of the files and folders in data_dir and caption_dir to leave out
    """
    videos = Location(data_dir)
    if caption_dir is None:
        beside = videos.parent / "captions"
        caption_dir = beside if beside.is_dir() else videos
    pipe = (
        list_files(videos, f"*{glob.escape(file_extension)}", to="latent")
        .derive("__group__", field="latent", pattern=SOURCE_VIDEO)
        .pair("latent", root=caption_dir, strip=file_extension, suffix=caption_extension, to="caption")
        .account_for(videos, ignore, unneeded=f"*{glob.escape(caption_extension)}", raw=False)
        .then(RequireLatentOfEachText(Location(caption_dir, ignore), caption_extension, file_extension))
        .load_torch("latent", keys=["mean", "logvar"])
        .load_torch("caption", keys={"y_feat": "y_feat.0", "y_mask": "y_mask.0"})
        .sample_latent(to="z_0", dtype=working_dtype(dtype, "z_0"))
        .dropout(["y_feat", "y_mask"], caption_dropout)
        .select("z_0", "y_feat", "y_mask")
        .collate_as("cat")
        .cast(dtype)
    )
    if conditioning:
        pipe = pipe.select("*", conditioning={"cond": {"y_feat": ["y_feat"], "y_mask": ["y_mask"]}})
    return pipe


def _write_sample_data(writer: SampleWriter) -> pathlib.Path:
    shape, (length, width) = writer.size((3, 12, 20), (28, 60, 106)), writer.size((16, 64), (256, 4096))
    for number in range(writer.samples):
        name = f"part{number % 2}/clip_{number:05}"
        moments = torch.cat([writer.latent(1, 12, *shape), writer.noise(1, 12, *shape) - 5], 1)
        mean, logvar = moments.to(torch.bfloat16, memory_format=torch.channels_last_3d).chunk(2, 1)
        writer.save(f"videos/{name}.latent.pt", {"mean": mean, "logvar": logvar})
        caption = {"y_feat": [writer.noise(1, length, width)], "y_mask": [writer.mask(length)[None]]}
        writer.save(f"captions/{name}.embed.pt", caption)
    return writer.root / "videos"


_LAYOUTS = [
    LayoutPattern(r"[^/]*\.latent\.pt", parent_globs=["../captions"]),
    LayoutPattern(r"captions/.*\.embed\.pt", subfolder="videos", weak=True),
]
register_recipe(mochi_latents, layouts=_LAYOUTS, sample_data=_write_sample_data)
