from collections.abc import Sequence
from typing import Literal

import pyarrow as pa

from .. import LayoutPattern, Pipe, Sample, SampleWriter, parquet_rows, register_recipe
from ._common import Path, Patterns


def fastvideo_parquet(
    data_dir: Path,
    tensors: Sequence[str] | None = None,
    text_padding_length: int | Literal["auto"] | None = "auto",
    cfg_rate: float = 0.0,
    bucket_by: str | Sequence[str] | None = "vae_latent_shape",
    trainer_keys: bool = False,
    ignore: Patterns = (),
) -> Pipe:
    """The Parquet files that FastVideo's preprocessing writes, in buckets by the latent's shape.

    Compared with hao-ai-lab/FastVideo at 2f3d407.

    Layout:
        **/worker_<n>/data_chunk_<n>.parquet  for each tensor <name>_bytes, <name>_shape and <name>_dtype: vae_latent
                                              [C, F, H, W], text_embedding [L, D], ...; and id, caption, fps, ...

    Batch:
        each tensor as <name>, text_embedding padded, text_embedding_mask as bool, and the other columns

    Params:
        data_dir: any folder above the files
        tensors: the names of the tensors to load; by default all
        text_padding_length: the model's length, to which text_embedding is padded or cut, such as 256 for Llama; auto
            pads to a multiple of 512 and cuts nothing; null is for data without text
        cfg_rate: the chance that a sample's text_embedding is zeros, drawn anew each epoch
        bucket_by: the columns that are equal within a batch; null for no buckets
        trainer_keys: add text_attention_mask, info_list and caption_text, which FastVideo's trainers read; the pipe
            then ends with batches
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    unneeded = ["_*", "*/_*", "*map_style_cache", "*sharding_info_*"]  # what pyarrow skips, and FastVideo's indexes
    pipe = parquet_rows(data_dir).account_for(data_dir, ignore, unneeded=unneeded, raw=False)
    pipe = pipe.load_columns(columns=tensors).drop(["shard", "row", "*_shape", "*_dtype"])
    pipe = pipe.check_finite("*latent*", automatic=True)
    if cfg_rate:
        pipe = pipe.dropout("text_embedding", cfg_rate)
    if text_padding_length == "auto":
        pipe = pipe.collate_as({"text_embedding": "pad"}, pad_multiple=512)
    elif text_padding_length is not None:
        pipe = pipe.collate_as({"text_embedding": "pad"}, pad_to=text_padding_length, truncate=True)
    if bucket_by is not None:
        pipe = pipe.batch(by=bucket_by)
    return pipe.collate().map(with_trainer_keys, in_workers=True) if trainer_keys else pipe


def with_trainer_keys(batch: Sample) -> Sample:
    """Add the fields that FastVideo's trainers read. Its integration also does this for other pipes."""
    metadata = {
        name: values if isinstance(values, list) else values.tolist()
        for name, values in batch.items()
        if isinstance(values, list) or getattr(values, "ndim", None) == 1
    }
    infos = [dict(zip(metadata, values, strict=True)) for values in zip(*metadata.values(), strict=True)]
    more: Sample = {"info_list": [info | {"prompt": info.get("caption", "")} for info in infos]}
    if "caption" in metadata:
        more["caption_text"] = metadata["caption"]
    if "text_embedding_mask" in batch:
        more["text_attention_mask"] = batch["text_embedding_mask"].float()
    return batch | more


def _write_sample_data(writer: SampleWriter) -> None:
    import pyarrow.parquet as pq

    shape, (length, width) = writer.size((16, 3, 8, 12), (16, 20, 60, 104)), writer.size((12, 16), (160, 4096))
    per_file = writer.size(4, 8)
    for chunk, start in enumerate(range(0, writer.samples, per_file)):
        records = []
        for number in range(start, min(start + per_file, writer.samples)):
            text = writer.noise(length // 2 + int(writer.integers(length // 2)), width)
            record: Sample = {"id": f"clip_{number:05}"}
            for name, tensor in {"vae_latent": writer.latent(*shape), "text_embedding": text}.items():
                record[f"{name}_bytes"] = tensor.numpy().tobytes()
                record |= {f"{name}_shape": list(tensor.shape), f"{name}_dtype": "float32"}
            record |= {"file_name": f"clip_{number:05}.mp4", "caption": writer.caption(number), "media_type": "video"}
            record |= {"width": 8 * shape[3], "height": 8 * shape[2], "num_frames": shape[1]}
            records.append(record | {"duration_sec": (4 * shape[1] - 3) / 16, "fps": 16.0})
        path = writer.path(f"combined_parquet_dataset/worker_{chunk % 2}/data_chunk_{chunk}.parquet")
        pq.write_table(pa.Table.from_pylist(records), path, compression="zstd")


_LAYOUTS = [LayoutPattern(r"[^/]*\.parquet", keys=["vae_latent", "text_embedding"], takes_file=True)]
register_recipe(fastvideo_parquet, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=-1)
