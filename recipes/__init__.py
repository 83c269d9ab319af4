"""One function a dataset layout. Each returns a Pipe of samples, which you can mix, chain on, or give a Loader."""

from .cogvideox_cache import cogvideox_cache
from .diffsynth_cache import diffsynth_cache
from .fastvideo_parquet import fastvideo_parquet
from .i2v_flow import i2v_flow
from .image_caption import image_caption
from .kohya_cache import kohya_cache
from .latent_shards import latent_shards
from .ltx_precomputed import ltx_precomputed
from .mds_latents import mds_latents
from .mochi_latents import mochi_latents
from .musubi_cache import musubi_cache
from .precomputed import precomputed
from .repa_moments import repa_moments
from .video_caption import video_caption
from .wan_tensors import wan_tensors
from .webdataset_latents import webdataset_latents

__all__ = [
    "cogvideox_cache",
    "diffsynth_cache",
    "fastvideo_parquet",
    "i2v_flow",
    "image_caption",
    "kohya_cache",
    "latent_shards",
    "ltx_precomputed",
    "mds_latents",
    "mochi_latents",
    "musubi_cache",
    "precomputed",
    "repa_moments",
    "video_caption",
    "wan_tensors",
    "webdataset_latents",
]
