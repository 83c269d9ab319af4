"""Made-up datasets in each recipe's layout, written with the writers that the real ones come from."""

from collections.abc import Callable
from pathlib import Path

from ..errors import RecipeError
from ..messages import suggest
from ..storage import paths
from . import columns, pixels, precomputed, shards, tensor_files
from .maker import SampleWriter

WRITERS: dict[str, Callable[[Path, SampleWriter], Path]] = {
    writer.__name__: writer
    for writer in (
        tensor_files.cogvideox_cache,
        tensor_files.diffsynth_cache,
        columns.fastvideo_parquet,
        pixels.i2v_flow,
        pixels.image_caption,
        pixels.kohya_cache,
        shards.latent_shards,
        tensor_files.ltx_precomputed,
        shards.mds_latents,
        tensor_files.mochi_latents,
        tensor_files.musubi_cache,
        precomputed.precomputed,
        tensor_files.repa_moments,
        pixels.video_caption,
        tensor_files.wan_tensors,
        shards.webdataset_latents,
    )
}


def synthesize(recipe: str, folder: paths.PathLike, samples: int = 16, seed: int = 0, full_size: bool = False) -> Path:
    """Write a dataset into `folder`, which must be new or empty, and return the recipe's `data_dir`.

    Tensors are small unless `full_size` asks for the shapes of real data.
    """
    if recipe not in WRITERS:
        raise RecipeError(f"there is no sample data for {recipe!r}. {suggest(recipe, WRITERS)}")
    if samples < 1:
        raise RecipeError(f"a dataset needs at least one sample, not {samples}.")
    root = Path(folder).expanduser()
    if paths.is_url(str(folder)) or (root.exists() and (not root.is_dir() or any(root.iterdir()))):
        raise RecipeError(f"{paths.redact(str(folder))} is not an empty local folder. Give a new one.")
    return WRITERS[recipe](root, SampleWriter(samples, seed, full_size))
