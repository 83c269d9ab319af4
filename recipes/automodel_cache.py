import hashlib

import torch

from .. import LayoutPattern, Location, Pipe, RecipeError, Sample, SampleWriter, read_manifest, register_recipe
from ._common import SOURCE_VIDEO, Path, Patterns, first_file

# Each model has some of these. They are globs, which may match nothing.
_VIDEO_EXTRAS = ["text_embeddings_2*", "text_mask*", "image_embeds*", "audio_latents*", "audio_text_embeddings*"]
_IMAGE_EXTRAS = ["pooled_prompt_embeds*", "clip_hidden*"]


def automodel_cache(data_dir: Path, trainer_keys: bool = False, ignore: Patterns = ()) -> Pipe:
    """The video and image caches of NeMo Automodel, in buckets by the shapes of their latents.

    Compared with NVIDIA-NeMo/Automodel at 36044ad.

    Layout:
        metadata.json             shards, total_items
        metadata_shard_0000.json  records with cache_file, and video_path or image_path
        <W>x<H>/<md5>.meta, .pt   video_latents [1, C, F, H, W] and text_embeddings [1, L, D], or latent [C, H, W] and
                                  prompt_embeds [1, L, D]; prompt; and what the model needs besides

    Batch:
        video_latents, text_embeddings, prompt; where stored, text_mask, text_embeddings_2, text_mask_2, image_embeds,
        audio_latents and audio_text_embeddings. Automodel stores encoded silence for a clip without sound.
        For images: image_latents, text_embeddings padded to a multiple of 8, text_embeddings_mask, crop_offset [B, 2],
        prompt; where stored, pooled_prompt_embeds and clip_hidden.

    Params:
        data_dir: the folder with metadata.json. It may have moved since it was written.
        trainer_keys: add data_type and leave out what is stored as None, as Automodel's step expects; the pipe then
            ends with batches
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    root = Location(data_dir)
    index = first_file(root, "metadata.json")
    stated = index.read_json()
    if not isinstance(stated, dict) or not isinstance(stated.get("shards"), list) or not stated["shards"]:
        raise RecipeError(f"{index}: it lists no shards. Give as data_dir the output of Automodel's preprocessing.")
    shards = [root / str(name) for name in stated["shards"]]
    is_video = b'"video_path"' in shards[0].read_bytes()
    source, latents = ("video_path", "video_latents") if is_video else ("image_path", "image_latents")
    pipe = (
        read_manifest(shards, columns=["cache_file", source], key="cache_file")
        .expect(index, stated.get("total_items"))
        .derive("__group__", field=source, pattern=SOURCE_VIDEO)
        .derive("name", field="cache_file", pattern=r"((?:[^/\\]+[/\\])?[^/\\]+)$")  # the rest is the writer's folder
        .pair("name", root=root, to="file")
        .account_for(root, ignore, raw=False)
        .probe("file", "[av][ui]d??_latents" if is_video else "latent", every=True, format="torch")
        .batch(by="shape")
        .select("file")
    )
    if is_video:
        pipe = pipe.load_torch("file", [latents, "text_embeddings", "prompt", *_VIDEO_EXTRAS]).collate_as("cat")
    else:
        pipe = (
            pipe.load_torch("file", {latents: "latent", "text_embeddings": "prompt_embeds"})
            .load_torch("file", ["prompt", "crop_offset", *_IMAGE_EXTRAS])
            .map(torch.as_tensor, "crop_offset")
            .collate_as({"*": "cat", latents: "stack", "crop_offset": "stack"})
            .collate_as({"text_embeddings": "pad"}, pad_dim=1, pad_multiple=8, pad_cat=True)
        )
    pipe = pipe.check_finite("*_latents", automatic=True).drop("file")
    return pipe.collate().map(_for_trainer, in_workers=True) if trainer_keys else pipe


def _for_trainer(batch: Sample) -> Sample:
    stored = {key: value for key, value in batch.items() if not isinstance(value, list) or any(value)}
    return stored | {"data_type": "video" if "video_latents" in batch else "image"}


def _write_sample_data(writer: SampleWriter) -> None:
    """Write Wan's cache. Every fifth clip is shorter, in the same folder as the others."""
    (frames, height, width), text = writer.size((3, 8, 12), (21, 60, 104)), writer.size((12, 32), (226, 4096))
    records = []
    for number in range(writer.samples):
        about = {"video_path": f"/data/clip_{number:05}.mp4", "prompt": writer.caption(number), "model_type": "wan"}
        name = f"{8 * width}x{8 * height}/{hashlib.md5(about['video_path'].encode()).hexdigest()}.meta"
        latents = writer.latent(1, 16, frames - (number % 5 == 4), height, width)
        tensors = {"video_latents": latents, "text_embeddings": writer.noise(1, *text).bfloat16(), "first_frame": None}
        torch.save(tensors | about, writer.path(name))
        records.append({"cache_file": f"/data/cache/{name}", "bucket_resolution": [8 * width, 8 * height], **about})
    records.sort(key=lambda record: str(record["cache_file"]))
    shards = {f"metadata_shard_{n:04}.json": [records[row] for row in rows] for n, rows in enumerate(writer.shards())}
    for name, content in shards.items():
        writer.save(name, content)
    writer.save("metadata.json", {"processor": "wan", "total_items": len(records), "shards": list(shards)})


_LAYOUTS = [LayoutPattern(r"\d+x\d+/[0-9a-f]{32}\.(meta|pt)|metadata_shard_\d+\.json")]
register_recipe(automodel_cache, layouts=_LAYOUTS, sample_data=_write_sample_data)
