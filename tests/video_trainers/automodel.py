"""Runs Automodel's diffusion recipe with a tiny Wan or Flux. Nothing of it is replaced."""

import json

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from nemo_automodel.components.config.loader import load_yaml_config
from nemo_automodel.components.datasets.diffusion import collate_fns
from nemo_automodel.components.datasets.diffusion.text_to_image_dataset import TextToImageDataset
from nemo_automodel.components.datasets.diffusion.text_to_video_dataset import TextToVideoDataset
from nemo_automodel.components.flow_matching.pipeline import FlowMatchingPipeline
from nemo_automodel.recipes.diffusion.train import TrainDiffusionRecipe

from .settings import ACCUMULATE, BATCH, RANKS, SAMPLES, STEPS, Scenario, watch, write_config

WAN = {"transformer": "WanTransformer3DModel", "adapter": "simple"}
FLUX = {"transformer": "FluxTransformer2DModel", "adapter": "flux"}
SCENARIOS = {
    "video": Scenario(3, 4, settings=WAN),
    "yaml with images": Scenario(3, 3, settings=FLUX, from_yaml=True),
}


def prepare(scenario, folder):
    """Write a cache as Automodel's preprocessing does, with samples of two shapes."""
    data, records = folder / "data", []
    for number in range(SAMPLES):
        width, height = (64, 32) if number % 3 else (32, 64)
        path = data / f"{width}x{height}/{number:032x}.{'meta' if scenario.settings == WAN else 'pt'}"
        record = {"prompt": f"sample {number}", "original_resolution": [width, height], "bucket_id": number % 3 > 0}
        if scenario.settings == WAN:
            record |= {"video_path": f"{number}.mp4", "bucket_resolution": [width, height], "num_frames": 5}
            content = {"video_latents": torch.randn(1, 16, 2, height // 8, width // 8)}
            content["text_embeddings"] = torch.randn(1, 6, 16)
        else:
            record |= {"image_path": f"{number}.png", "crop_resolution": [width, height]}
            content = {"latent": torch.randn(16, height // 8, width // 8), "crop_offset": (0, number)}
            content |= {"prompt_embeds": torch.randn(1, 8, 16), "pooled_prompt_embeds": torch.randn(1, 16)}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(record | content, path)
        records.append(record | {"cache_file": str(path), "aspect_ratio": width / height})
    (data / "metadata_shard_0000.json").write_text(json.dumps(records))
    (data / "metadata.json").write_text(json.dumps({"shards": ["metadata_shard_0000.json"], "total_items": SAMPLES}))
    (folder / "data.yaml").write_text(f"recipe: automodel_cache\ndata_dir: {data}\nnum_workers: 0\n")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1}
    if scenario.settings == WAN:
        model = WanTransformer3DModel(**sizes, text_dim=16, ffn_dim=32)
    else:
        text = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "guidance_embeds": True}
        model = FluxTransformer2DModel(**sizes, **text, num_single_layers=1, axes_dims_rope=(8, 12, 12))
    model.save_pretrained(folder / "model/transformer")


def own_batches(scenario, folder):
    if scenario.settings == WAN:
        dataset, collate = TextToVideoDataset(str(folder / "data")), collate_fns.collate_fn_video
    else:
        dataset, collate = TextToImageDataset(str(folder / "data")), collate_fns.collate_fn_text_to_image
    for index in range(len(dataset)):
        batch = collate([dataset[index]])
        batch.pop("metadata", None)  # no training step reads it
        yield batch


def identify(batch, row):
    return tuple(batch["text_embeddings"][row, 0].tolist())


def size(batch):
    return len(batch["text_embeddings"])


def train(scenario, folder, output, record):
    def record_training(batch):
        if torch.is_grad_enabled():  # validation takes the same step
            record(batch)

    watch(FlowMatchingPipeline, "step", record_training, lambda _, batch, **others: batch)
    loader = {"_target_": "latentpipes.integrations.automodel.DataloaderConfig"}
    if scenario.from_yaml:
        loader["recipe"] = str(folder / "data.yaml")
    else:
        loader["options"] = {"data_dir": str(folder / "data"), "num_workers": 1}
    validation = loader | {"options": {"data_dir": str(folder / "data"), "limit": 4, "shuffle": False}}
    config = {
        "dist_env": {"backend": "gloo", "timeout_minutes": 5},
        "model": {
            "pretrained_model_name_or_path": str(folder / "model"),
            "mode": "pretrain",
            "torch_dtype": "float32",
            "pipeline_spec": {"transformer_cls": scenario.settings["transformer"], "subfolder": "transformer"},
        },
        "step_scheduler": {
            "global_batch_size": RANKS * BATCH * ACCUMULATE,
            "local_batch_size": BATCH,
            "num_epochs": STEPS // scenario.epoch_steps,
            "ckpt_every_steps": scenario.save_every,
            "save_checkpoint_every_epoch": False,
        },
        "data": {"dataloader": loader, "validation_dataloader": validation},
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-4},
        "flow_matching": {"adapter_type": scenario.settings["adapter"]},
        "fsdp": {"dp_size": RANKS},
        "checkpoint": {
            "enabled": True,
            "checkpoint_dir": str(output),
            "model_save_format": "torch_save",
            "save_consolidated": False,
        },
    }
    recipe = TrainDiffusionRecipe(load_yaml_config(write_config(folder, config)))
    recipe.setup()
    recipe.run_train_validation_loop()
