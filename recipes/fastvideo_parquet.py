from collections.abc import Sequence

from .. import Pipe, Sample, parquet_rows
from ._common import Path


def fastvideo_parquet(
    data_dir: Path,
    tensors: Sequence[str] | None = None,
    text_padding_length: int | None = 512,
    cfg_rate: float = 0.0,
    bucket_by: str | Sequence[str] | None = "vae_latent_shape",
    trainer_keys: bool = False,
) -> Pipe:
    """The Parquet files that FastVideo's preprocessing writes, in buckets by the latent's shape.

    Layout:
        **/worker_<n>/data_chunk_<n>.parquet  for each tensor <name>_bytes, <name>_shape and <name>_dtype: vae_latent
                                              [C, F, H, W], text_embedding [L, D], ...; and id, caption, fps, ...

    Batch:
        each tensor as <name>, text_embedding padded, text_embedding_mask as bool, and the other columns

    Params:
        data_dir: any folder above the files
        tensors: the names of those to load; by default all
        text_padding_length: text_embedding is padded or cut to this; null for data without text
        cfg_rate: the chance that a sample's text_embedding is zeros, drawn anew each epoch
        bucket_by: the columns that a batch agrees in; null for no buckets
        trainer_keys: add text_attention_mask, info_list and caption_text, which FastVideo's trainers read; the pipe
            then ends with batches
    """
    pipe = parquet_rows(data_dir).load_columns(columns=tensors).drop(["shard", "row", "*_shape", "*_dtype"])
    pipe = pipe.check_finite("*latent*", automatic=True)
    if cfg_rate:
        pipe = pipe.dropout("text_embedding", cfg_rate)
    if text_padding_length is not None:
        pipe = pipe.collate_as({"text_embedding": "pad"}, pad_to=text_padding_length, truncate=True)
    if bucket_by is not None:
        pipe = pipe.batch(by=bucket_by)
    return pipe.collate().map(_for_trainer) if trainer_keys else pipe


def _for_trainer(batch: Sample) -> Sample:
    about = {
        name: values if isinstance(values, list) else values.tolist()
        for name, values in batch.items()
        if isinstance(values, list) or values.dim() == 1
    }
    infos = [dict(zip(about, values, strict=True)) for values in zip(*about.values(), strict=True)]
    more: Sample = {"info_list": [info | {"prompt": info.get("caption", "")} for info in infos]}
    if "caption" in about:
        more["caption_text"] = about["caption"]
    if "text_embedding_mask" in batch:
        more["text_attention_mask"] = batch["text_embedding_mask"].float()
    return batch | more
