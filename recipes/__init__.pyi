# Written by docs/make_reference.py.
from .cogvideox_cache import cogvideox_cache as cogvideox_cache
from .diffsynth_cache import diffsynth_cache as diffsynth_cache
from .fastvideo_parquet import fastvideo_parquet as fastvideo_parquet
from .i2v_flow import i2v_flow as i2v_flow
from .image_caption import image_caption as image_caption
from .kohya_cache import kohya_cache as kohya_cache
from .latent_shards import latent_shards as latent_shards
from .ltx_precomputed import ltx_precomputed as ltx_precomputed
from .mds_latents import mds_latents as mds_latents
from .mochi_latents import mochi_latents as mochi_latents
from .musubi_cache import musubi_cache as musubi_cache
from .precomputed import precomputed as precomputed
from .repa_moments import repa_moments as repa_moments
from .video_caption import video_caption as video_caption
from .wan_tensors import wan_tensors as wan_tensors
from .webdataset_latents import webdataset_latents as webdataset_latents
