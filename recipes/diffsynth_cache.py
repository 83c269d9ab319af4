from collections.abc import Sequence
from typing import Any

import torch

from .. import LayoutPattern, Pipe, RecipeError, Sample, SampleWriter, list_files, register_recipe
from ._common import Path, Patterns
from ._missing_files import RequireNoGaps


def diffsynth_cache(
    data_dir: Path,
    allow_pickle: bool = False,
    keys: Sequence[str] | None = None,
    bucket_key: str | None = "input_latents",
    trainer_keys: bool = False,
    ignore: Patterns = (),
) -> Pipe:
    """The output of DiffSynth-Studio's task `sft:data_process`, in buckets by the latent's shape.

    Compared with modelscope/DiffSynth-Studio at fed7b18.

    Layout:
        <rank>/<n>.pth  a tuple of three dicts: the shared inputs (input_latents [1, C, F, H, W], ...), the
            positive ones (context [1, L, D], ...) and the negative ones

    Batch:
        the shared and positive inputs, without rand_device (the device of the run that cached them): tensors
        joined on their first dimension, numbers as tensors, and others as lists. Qwen-Image's prompt_emb is padded
        on the right, with prompt_emb_mask.

    Params:
        data_dir: the task's output_path
        allow_pickle: needed where the files hold Pillow images, as Wan's do; that can run code
        keys: the inputs to keep, as names or globs, such as [input_latents, context]; by default all
        bucket_key: the shared tensor whose shape makes the buckets; null for none, which opens no file at start
        trainer_keys: give each file's tuple as it is, for `model({}, inputs=batch)`; the batch size must be 1
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    pipe = list_files(data_dir, "*.pth", to="cache_file").account_for(data_dir, ignore, raw=False)
    pipe = pipe.then(RequireNoGaps([r"(?:^|/)\d+/(\d+)\.pth$", r"(?:^|/)(\d+)/0\.pth$"], first=0))
    if trainer_keys:
        if keys is not None:
            raise RecipeError("trainer_keys gives whole files, so it cannot be combined with keys.")
        pipe = pipe.load_torch("cache_file", to="inputs", allow_pickle=allow_pickle)
        return pipe.check_finite("input*", automatic=True).collate("list").map(_only_sample, in_workers=True)
    if bucket_key is not None:
        pipe = pipe.probe("cache_file", f"0.{bucket_key}", allow_pickle=allow_pickle).batch(by="shape")
    pipe = pipe.select("cache_file").load_torch("cache_file", ["0.*", "1.*"], allow_pickle=allow_pickle)
    pipe = pipe.check_finite(["*latent*", "[y]"], automatic=True)  # globs, as the inputs differ from model to model
    pipe = pipe.drop(["cache_file", "rand_device*"]).select(*keys or ["*"]).collate_as("cat")
    return pipe.collate_as({"prompt_em[b]": "pad"}, pad_dim=1, pad_cat=True, automatic=True)


def _only_sample(batch: Sample) -> Any:
    if len(batch["inputs"]) > 1:
        raise RecipeError("DiffSynth's trainer takes one sample a step. Set batch_size to 1, or unset trainer_keys.")
    return batch["inputs"][0]


def _write_sample_data(writer: SampleWriter) -> None:
    """Write Wan's inputs from two ranks, without the Pillow frames, so that they load without `allow_pickle`."""
    frames, height, width = writer.size((3, 8, 12), (21, 60, 104))
    for number in range(writer.samples):
        shared = {
            "height": 8 * height,
            "width": 8 * width,
            "num_frames": 4 * frames - 3,
            "cfg_scale": 1,
            "tiled": False,
            "rand_device": torch.device("cpu"),
            "max_timestep_boundary": 1.0,
            "min_timestep_boundary": 0.0,
            "input_latents": writer.latent(1, 16, frames, height, width).bfloat16(),
        }
        text = {"context": writer.noise(1, *writer.size((12, 32), (512, 4096))).bfloat16()}
        writer.save(f"{number % 2}/{number // 2}.pth", (shared, {"prompt": writer.caption(number)} | text, text))


_LAYOUTS = [LayoutPattern(r"\d+/\d+\.pth", keys=["0.input_latents"])]
register_recipe(diffsynth_cache, layouts=_LAYOUTS, sample_data=_write_sample_data)
