"""Gives FastVideo's YAML trainer, `fastvideo.train`, a latentpipes loader. See docs/video-trainers.md."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

from fastvideo.distributed import get_sp_world_size, get_world_rank, get_world_size
from fastvideo.train.utils.instantiate import instantiate

from ..config.load import Config
from ..errors import RecipeError
from ..loader import Loader
from ..pipe import STAGES
from ..recipes.fastvideo_parquet import with_trainer_keys
from .configured import configured_loader, require_fields


def student(
    *, model: str, recipe: Config = "fastvideo_parquet", options: Mapping[str, Any] | None = None, **arguments: Any
) -> Any:
    """Build the FastVideo class `model` from `arguments`, and make it train on `recipe`, a name or a YAML file."""
    built = instantiate({"_target_": model, **arguments})
    init_preprocessors = built.init_preprocessors

    def with_loader(config: Any) -> None:
        # Every model loads its VAE and calls this builder in one method, and only there is its text length known.
        with patch("fastvideo.dataset.build_parquet_map_style_dataloader", partial(_build, recipe, options, config)):
            init_preprocessors(config)
        if not isinstance(built.dataloader, Loader):
            raise RecipeError(f"{model} builds a loader of its own. Subclass it, and set self.dataloader to a Loader.")

    built.init_preprocessors = with_loader
    return built


def _build(
    recipe: Config, options: Mapping[str, Any] | None, config: Any, *_: Any, **arguments: Any
) -> tuple[None, Loader]:
    data, peers = config.data, get_sp_world_size()  # the ranks that share a sequence get the same batch
    length = arguments["text_padding_length"] if "text_embedding_bytes" in arguments["parquet_schema"].names else None
    rate = data.training_cfg_rate if length else 0
    return None, configured_loader(
        recipe,
        options,
        required={
            "batch_size": data.train_batch_size,
            "accumulate": config.loop.gradient_accumulation_steps,
            "rank": get_world_rank() // peers,
            "world_size": get_world_size() // peers,
        },
        defaults={
            "seed": data.seed,
            "num_workers": data.dataloader_num_workers,
            "pin_memory": True,
            "text_padding_length": length,
            **({"data_dir": data.data_path} if data.data_path else {}),
        },
        adapt=partial(_for_fastvideo, length),
        sample_stages=[STAGES["dropout"]("text_embedding", rate)] if rate else [],
    )


def _for_fastvideo(text_length: int | None, batch: Any) -> Any:
    require_fields(batch, ["text_embedding"] if text_length else [], "FastVideo")
    batch = batch if "info_list" in batch else with_trainer_keys(batch)
    if text_length and ("text_attention_mask" not in batch or batch["text_embedding"].shape[1] != text_length):
        raise RecipeError(
            f"this FastVideo model reads text_embedding padded to {text_length} tokens, with its mask. Give the recipe "
            f"text_padding_length={text_length}, or add collate_as({{'text_embedding': 'pad'}}, pad_to={text_length})."
        )
    return batch
