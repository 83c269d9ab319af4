"""Runs LTX-2's trainer with a tiny LoRA. Loading real weights and generating validation videos are replaced."""

from unittest.mock import MagicMock

import torch
from ltx_core.model.transformer.model import LTXModel
from ltx_core.text_encoders.gemma.embeddings_connector import Embeddings1DConnector
from ltx_core.text_encoders.gemma.embeddings_processor import EmbeddingsProcessor
from ltx_core.types import SpatioTemporalScaleFactors
from ltx_trainer import trainer as upstream
from ltx_trainer.config import LtxTrainerConfig
from ltx_trainer.datasets import PrecomputedDataset
from torch.utils.data import DataLoader

from latentpipes.integrations.ltx import Trainer

from .settings import ACCUMULATE, BATCH, SAMPLES, STEPS, Scenario, watch

WIDTH = 64
VIDEO = {"is_generated": True, "latents_dir": "latents"}
AUDIO = {"is_generated": True, "latents_dir": "audio_latents"}
CONDITIONS = [{"type": "reference", "latents_dir": "reference_latents"}, {"type": "mask", "mask_dir": "video_masks"}]
SCENARIOS = {
    "video and sound": Scenario(3, 4, settings={"name": "flexible", "video": VIDEO, "audio": AUDIO}),
    "yaml with references and masks": Scenario(
        3, 3, settings={"name": "flexible", "video": VIDEO | {"conditions": CONDITIONS}}, from_yaml=True
    ),
    "sound alone": Scenario(3, 5, settings={"name": "flexible", "audio": AUDIO}),
    "the older strategy without a loader state": Scenario(
        3,
        4,
        settings={"name": "text_to_video", "with_audio": True},
        lost_file="checkpoints/loader_state_step_00004.json",
    ),
}


def prepare(scenario, folder):
    """Write every folder that LTX-2's preprocessing can, with clips of two shapes."""
    for number in range(SAMPLES):
        frames, height, width = (2, 2, 4) if number % 3 else (2, 4, 2)
        sizes = {"num_frames": frames, "height": height, "width": width, "fps": 24.0}
        files = {
            "latents": {"latents": torch.randn(128, frames, height, width).bfloat16(), **sizes},
            "reference_latents": {"latents": torch.randn(128, frames, height, width).bfloat16(), **sizes},
            "video_masks": {"mask": torch.rand(frames, height, width).round()},
            "audio_latents": {
                "latents": torch.randn(8, 9, 16).bfloat16(),
                "num_time_steps": 9,
                "frequency_bins": 16,
                "duration": 0.375,
            },
            "conditions": {
                "video_prompt_embeds": torch.randn(8, WIDTH).bfloat16(),
                "audio_prompt_embeds": torch.randn(8, WIDTH).bfloat16(),
                "prompt_attention_mask": (torch.arange(8) >= number % 5).long(),
            },
        }
        for name, content in files.items():
            (path := folder / f"data/.precomputed/{name}/clips/{number:02}.pt").parent.mkdir(
                parents=True, exist_ok=True
            )
            torch.save(content, path)
    (folder / "data.yaml").write_text("recipe: ltx_precomputed\nseed: 3\n")
    (folder / "model.safetensors").touch()


def configuration(scenario, folder, output):
    return LtxTrainerConfig(
        model={
            "model_path": str(folder / "model.safetensors"),
            "text_encoder_path": str(folder),
            "training_mode": "lora",
            "load_checkpoint": str(output) if list(output.glob("checkpoints/*")) else None,
        },
        lora={"rank": 2, "alpha": 2},
        training_strategy=scenario.settings,
        optimization={"steps": STEPS, "batch_size": BATCH, "gradient_accumulation_steps": ACCUMULATE},
        data={"preprocessed_data_root": str(folder / "data/.precomputed"), "num_dataloader_workers": 1},
        validation={"interval": None},
        checkpoints={"interval": scenario.save_every, "keep_last_n": 1},
        wandb={"enabled": False},
        output_dir=str(output),
    )


def own_batches(scenario, folder):
    sources = configuration(scenario, folder, folder).training_strategy.get_data_sources()
    for batch in DataLoader(PrecomputedDataset(str(folder / "data"), sources)):
        del batch["idx"]  # no training step reads it
        yield batch


def identify(batch, row):
    return tuple(batch["conditions"]["video_prompt_embeds"][row, -1].tolist())


def size(batch):
    return len(batch["conditions"]["video_prompt_embeds"])


def tiny_transformer(**_):
    sizes = {"num_attention_heads": 2, "attention_head_dim": WIDTH // 2, "cross_attention_dim": WIDTH}
    return initialized(LTXModel(num_layers=1, **sizes, **{f"audio_{name}": size for name, size in sizes.items()}))


def tiny_connectors(**_):
    video, audio = (Embeddings1DConnector(WIDTH // 2, 2, num_layers=1, num_learnable_registers=4) for _ in range(2))
    return initialized(EmbeddingsProcessor(video_connector=video, audio_connector=audio))


def initialized(module):
    """LTX-2 leaves some parameters empty, since it always loads weights."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return module.bfloat16()


def train(scenario, folder, output, record):
    torch.manual_seed(0)
    upstream.load_transformer, upstream.load_embeddings_processor = tiny_transformer, tiny_connectors
    upstream.resolve_video_vae_path = upstream.embedding_weight_paths = upstream.ValidationRunner = MagicMock()
    upstream.read_video_scale_factors = lambda _: SpatioTemporalScaleFactors.default()
    upstream.get_gpu_memory_gb = lambda _: 0.0
    watch(upstream.LtxvTrainer, "_training_step", record, lambda _, batch: batch)
    config = configuration(scenario, folder, output)
    trainer = Trainer(config, folder / "data.yaml") if scenario.from_yaml else Trainer(config)
    trainer.train(disable_progress_bars=True)
    steps = [{path.stem[-5:] for path in output.glob(f"checkpoints/{kind}_state*")} for kind in ("loader", "training")]
    assert f"{STEPS:05}" in steps[0] <= steps[1], f"the loader's and the trainer's states are of the steps {steps}"
