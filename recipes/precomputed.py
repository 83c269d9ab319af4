from collections.abc import Sequence

from .. import Pipe, precomputed_rows
from ._common import Dtypes, Path


def precomputed(
    data_dir: Path | Sequence[Path],
    keys: str | Sequence[str] = "*",
    columns: str | Sequence[str] = (),
    pad: str | Sequence[str] | None = None,
    buckets: bool = True,
    dtype: Dtypes = None,
) -> Pipe:
    """What `lp.precompute` has written: for each current sample, its newest results from one folder or several.

    Layout:
        precomputed.v1                  marks the folder
        samples/<number>-<digest>.parquet   the last one lists the samples, with fingerprints and the input's columns
        shards/<name>.safetensors       the results
        shards/<name>.parquet           their fingerprints, places and shapes

    Batch:
        each result [B, ...] under the encoder's name for it; <name>_mask [B, L] for a padded one; the columns

    Params:
        data_dir: a folder, or a list of folders that were made from the same samples
        keys: the results to read, as names or globs
        columns: columns of the input to add to the batch, such as caption
        pad: results to pad along their first dimension; null is those given as lists of [L] or [L, D] tensors
        buckets: batch only samples whose shapes agree, apart from what is padded
        dtype: of latents and embeddings; null keeps the stored ones
    """
    pipe = precomputed_rows(data_dir, keys=keys, columns=columns, pad=pad).check_finite(automatic=True).cast(dtype)
    return pipe.batch(apart="shapes") if buckets else pipe
