import os
from collections.abc import Mapping, Sequence

from .. import LayoutPattern, Pipe, SampleWriter, from_table, precomputed_rows, register_recipe
from ._common import Dtypes, Path, Patterns

_OUR_FILES = ["precomputed.v[12]", "samples", "shards", "signatures", "bad", "bad.jsonl"]


def precomputed(
    data_dir: Path | Sequence[Path],
    keys: str | Sequence[str] = "*",
    columns: str | Sequence[str] = (),
    pad: str | Sequence[str] | Mapping[str, int] | None = None,
    buckets: bool = True,
    dtype: Dtypes = None,
    version: str | Sequence[str | None] | None = None,
    may_differ: str | Sequence[str] = (),
    weights: bool = True,
    ignore: Patterns = (),
) -> Pipe:
    """The output of `lp.precompute`: for each current sample, its newest results from one folder or several.

    Layout:
        precomputed.v2                  marks the folder
        samples/<number>-<digest>.parquet   the last one lists the samples, with fingerprints and the input's columns
        shards/<name>.safetensors       the results
        shards/<name>.parquet           their fingerprints, places and shapes

    Batch:
        each result [B, ...] under the encoder's name for it; <name>_mask [B, L] for a padded one; the columns

    Params:
        data_dir: a folder, or a list of folders that were made from the same samples
        keys: the results to read, as names or globs
        columns: columns of the input to add to the batch, such as caption
        pad: results to pad, or a mapping to a dimension; null is lists of 1-D or 2-D tensors, along what varies
        buckets: batch only samples whose shapes agree, apart from what is padded
        dtype: of latents and embeddings; null keeps the stored ones
        version: the encoder's version, or one for each folder; null is that of each folder's last run
        may_differ: columns about which the folders may disagree
        weights: draw samples as often as the input's `weight` stage did
        ignore: names or globs of other files and folders in each folder
    """
    pipe = precomputed_rows(
        data_dir, keys=keys, columns=columns, pad=pad, version=version, may_differ=may_differ, weights=weights
    )
    for folder in [data_dir] if isinstance(data_dir, str | os.PathLike) else data_dir:
        pipe = pipe.account_for(folder, ignore, unneeded=_OUR_FILES, raw=False)
    pipe = pipe.check_finite(automatic=True).cast(dtype)
    return pipe.batch(apart="shapes") if buckets else pipe


def _write_sample_data(writer: SampleWriter) -> None:
    from .. import precompute  # slow to import

    shape, (length, width) = writer.size((16, 3, 8, 12), (16, 21, 60, 104)), writer.size((12, 32), (200, 4096))
    rows = [{"clip": f"clip_{number:05}.mp4", "caption": writer.caption(number)} for number in range(writer.samples)]

    def encode(batch: dict[str, list[str]]) -> dict[str, object]:
        count, tokens = len(batch["caption"]), int(writer.integers(length)) + 1
        latents = writer.latent(count, *shape).bfloat16()
        return {"latents": latents, "text": [writer.noise(tokens, width).bfloat16() for _ in range(count)]}

    pipe, size = from_table(rows, key="clip").select("caption").batch(2), writer.size("40kB", "512MB")
    precompute(pipe, encode, writer.root, version="made-up", device="cpu", num_workers=0, world_size=1, shard_size=size)


_LAYOUTS = [LayoutPattern(r"precomputed\.v[12]|(shards/\d{20}-|samples/\d{8}-|signatures/)[0-9a-f]+\.\w+")]
register_recipe(precomputed, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=1)
