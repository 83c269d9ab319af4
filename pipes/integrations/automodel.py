"""Gives NeMo Automodel's diffusion trainer a latentpipes loader. See docs/video-trainers.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nemo_automodel.components.datasets.diffusion.loader import DiffusionDataloaderBuild

from ..config.load import Config
from .configured import configured_loader, require_fields


@dataclass
class DataloaderConfig:
    """The `_target_` of `data.dataloader`. `recipe` is a name or a YAML file, and `options` are `load_recipe`'s."""

    recipe: Config = "automodel_cache"
    options: Mapping[str, Any] | None = None

    def build(self, *, dp_rank: int, dp_world_size: int, batch_size: int) -> Any:
        loader = configured_loader(
            self.recipe,
            self.options,
            # Automodel does not tell a loader how many batches it accumulates. It groups them by itself.
            required={"batch_size": batch_size, "accumulate": 1, "rank": dp_rank, "world_size": dp_world_size},
            defaults={"num_workers": 2, "pin_memory": True, "trainer_keys": True},
            adapt=_for_automodel,
        )
        return DiffusionDataloaderBuild(dataloader=loader, sampler=loader.sampler)


def _for_automodel(batch: Any) -> Any:
    kind = "image" if isinstance(batch, Mapping) and "image_latents" in batch else "video"
    require_fields(batch, [f"{kind}_latents", "text_embeddings"], "Automodel")
    mask = {"text_attention_mask": batch["text_embeddings_mask"]} if "text_embeddings_mask" in batch else {}
    return {**mask, **batch, "data_type": kind}
