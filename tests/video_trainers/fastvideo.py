"""Runs FastVideo's entry point with a tiny Wan. Only its calls that need a GPU or a text encoder are replaced."""

import json
import sys

import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from fastvideo.dataset.dataloader.schema import pyarrow_schema_t2v
from fastvideo.dataset.utils import collate_rows_from_parquet_schema
from fastvideo.distributed.device_communicators.cpu_communicator import CpuCommunicator
from fastvideo.models.loader import fsdp_load
from fastvideo.platforms.cpu import CpuPlatform
from fastvideo.train.entrypoint.train import run_training_from_config
from fastvideo.train.methods.fine_tuning.finetune import FineTuneMethod
from fastvideo.train.models.wan import WanModel

import latentpipes as lp

from .settings import ACCUMULATE, BATCH, RANKS, SAMPLES, STEPS, Scenario, watch, write_config

SCENARIOS = {
    "recipe": Scenario(3, 4),
    "yaml with sequence parallelism": Scenario(6, 4, ranks_share_batches=True, from_yaml=True),
}


def prepare(scenario, folder):
    lp.synthesize("fastvideo_parquet", folder / "data", SAMPLES)
    (folder / "data.yaml").write_text(f"recipe: fastvideo_parquet\ndata_dir: {folder / 'data'}\nnum_workers: 0\n")
    model = folder / "Wan2.1-T2V-1.3B-Diffusers"  # FastVideo selects its pipeline's settings by this name
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 16, "ffn_dim": 32, "num_layers": 1}
    WanTransformer3DModel(**sizes).save_pretrained(model / "transformer")
    AutoencoderKLWan(base_dim=4, num_res_blocks=1).save_pretrained(model / "vae")
    parts = {"transformer": ["diffusers", "WanTransformer3DModel"], "vae": ["diffusers", "AutoencoderKLWan"]}
    (model / "model_index.json").write_text(
        json.dumps({"_class_name": "WanPipeline", "_diffusers_version": "0"} | parts)
    )


def own_batches(scenario, folder):
    for path in (folder / "data").rglob("*.parquet"):
        for row in pq.read_table(path).to_pylist():
            yield collate_rows_from_parquet_schema([row], pyarrow_schema_t2v, 512)


def identify(batch, row):
    return batch["info_list"][row]["id"]


def size(batch):
    return len(batch["vae_latent"])


def use_the_cpu():
    for name, module in list(sys.modules.items()):
        if name.startswith("fastvideo") and "get_local_torch_device" in vars(module):
            module.get_local_torch_device = lambda: torch.device("cpu")
    mesh = fsdp_load.init_device_mesh
    fsdp_load.init_device_mesh = lambda _, **arguments: mesh("cpu", **arguments)
    CpuPlatform.get_attn_backend_cls = lambda *_: "fastvideo.attention.backends.sdpa.SDPABackend"
    del CpuCommunicator.all_gather  # it has no gradient, unlike that of its base class
    scatter = dist.reduce_scatter_tensor  # unlike NCCL, Gloo takes no stacked input
    dist.reduce_scatter_tensor = lambda out, parts, **options: scatter(out, parts.view(-1, *out.shape[1:]), **options)
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = torch.get_rng_state, torch.set_rng_state
    WanModel.ensure_negative_conditioning = lambda _: None


def train(scenario, folder, output, record):
    use_the_cpu()
    watch(FineTuneMethod, "single_train_step", record, lambda _, batch, iteration: batch)
    student = {
        "_target_": "latentpipes.integrations.fastvideo.student",
        "model": "fastvideo.train.models.wan.WanModel",
        "init_from": str(folder / "Wan2.1-T2V-1.3B-Diffusers"),
    }
    data = {"train_batch_size": BATCH, "dataloader_num_workers": 1, "seed": 7, "num_latent_t": 3}
    if scenario.from_yaml:
        student["recipe"] = str(folder / "data.yaml")
    else:
        data["data_path"] = str(folder / "data")
    training = {
        "distributed": {"num_gpus": RANKS, "sp_size": RANKS if scenario.ranks_share_batches else 1},
        "data": data,
        "optimizer": {"learning_rate": 1e-4},
        "loop": {"max_train_steps": STEPS, "gradient_accumulation_steps": ACCUMULATE},
        "checkpoint": {
            "output_dir": str(output),
            "training_state_checkpointing_steps": scenario.save_every,
            "resume_from_checkpoint": "latest",
        },
        "tracker": {"trackers": ["none"]},
    }
    method = {"_target_": "fastvideo.train.methods.fine_tuning.finetune.FineTuneMethod"}
    config = {"models": {"student": student}, "method": method, "training": training, "pipeline": {"flow_shift": 3}}
    run_training_from_config(write_config(folder, config))
