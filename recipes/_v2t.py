"""Maps a config of the OMaDA trainer to the params of video_caption, for the built-in flow `v2t`."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import RecipeError

SECTION = "dataset.params.video_speech_dataset"
# The config keys of each param. The first that is set wins.
KEYS = {
    "data_dir": [f"{SECTION}.llavavid_path"],
    "batch_size": ["training.batch_size_v2t"],
    "resolution": ["dataset.preprocessing.resolution"],
    "num_workers": ["dataset.params.num_workers"],
    "pin_memory": ["dataset.params.pin_memory"],
    "persistent_workers": ["dataset.params.persistent_workers"],
    "num_frames": [f"{SECTION}.num_frames"],
    "max_seconds": [f"{SECTION}.llavavid_max_video_seconds"],
    "limit": [f"{SECTION}.llavavid_max_samples"],
    "skip_configs": [f"{SECTION}.llavavid_skip_configs"],
    "sample_method": [f"{SECTION}.sample_method", f"{SECTION}.v2t_sample_method"],
}
# These match how that trainer's loader treats colours and short clips.
LOADER_CHOICES = {"short": "repeat", "background": None, "icc": False, "tone_map": False, "square_pixels": False}
WITHOUT_EFFECT = "llavavid_local_files_only", "llavavid_dataset_name"  # nothing is ever downloaded by name


def read_flow(value_at: Callable[[str], Any], section: object) -> dict[str, Any]:
    """Return the flow's config. `value_at` resolves a dotted key, and `section` is the unresolved `SECTION`."""
    flow: dict[str, Any] = {"recipe": "video_caption", **LOADER_CHOICES}
    for param, keys in KEYS.items():
        for key in keys:
            if param not in flow and (value := value_at(key)) is not None:
                flow[param] = value
    if isinstance(flow.get("skip_configs"), str):
        flow["skip_configs"] = [name.strip() for name in flow["skip_configs"].split(",")]
    known = {key.rpartition(".")[2] for keys in KEYS.values() for key in keys} | set(WITHOUT_EFFECT)
    for key, value in section.items() if isinstance(section, Mapping) else ():
        if str(key).startswith("llavavid_") and key not in known and value not in (None, [], ""):
            raise RecipeError(
                f"the flow v2t cannot apply {key}, so its samples would differ from the trainer's. "
                f"To run without it, add the override {SECTION}.{key}=null."
            )
    return flow
