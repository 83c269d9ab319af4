"""LitData and mosaicml-streaming, on the same tensors converted to their formats."""

import litdata
import numpy as np
import streaming
import torch
from litdata.streaming import Cache

from .measure import made

SHARD = 256 << 20


def convert(work):
    made(work.folder / "litdata", lambda folder: _write_litdata(work, folder))
    if work.recipe != "mds_latents":  # whose plain loader is mosaicml-streaming
        made(work.folder / "mosaic", lambda folder: _write_mds(work, folder))


def _records(work, folder):
    """Neither writes bfloat16, and MDS no bool, so those are stored as their bits."""
    bits = {torch.bfloat16: torch.int16, torch.bool: torch.uint8}
    for index in range(work.samples):
        record = work.record(index)
        tensors = {key: value for key, value in record.items() if torch.is_tensor(value)}
        yield record | {key: x.contiguous().view(bits.get(x.dtype, x.dtype)) for key, x in tensors.items()}
    torch.save({key: x.dtype for key, x in tensors.items() if x.dtype in bits}, folder / "dtypes.pt")


def _write_litdata(work, folder):
    folder.mkdir()
    cache = Cache(str(folder), chunk_bytes=SHARD)
    for index, record in enumerate(_records(work, folder)):
        cache[index] = record
    cache.done()
    cache.merge()


def _write_mds(work, folder):
    columns = {key: "ndarray" if torch.is_tensor(x) else type(x).__name__ for key, x in work.record(0).items()}
    with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=SHARD) as writer:
        for record in _records(work, folder):
            writer.write({key: x.numpy() if torch.is_tensor(x) else x for key, x in record.items()})


class Lit(litdata.StreamingDataset):
    def __init__(self, work, shuffle):
        super().__init__(str(work.folder / "litdata"), shuffle=shuffle)
        self.finish, self.dtypes = work.finish, torch.load(work.folder / "litdata/dtypes.pt")

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return self.finish(row | {key: row[key].view(dtype) for key, dtype in self.dtypes.items()})


class Mosaic(streaming.StreamingDataset):
    def __init__(self, work, shuffle):
        super().__init__(local=str(work.folder / "mosaic"), shuffle=shuffle, batch_size=work.batch)
        self.finish, self.dtypes = work.finish, torch.load(work.folder / "mosaic/dtypes.pt")

    def __getitem__(self, index):
        row = {
            k: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for k, x in super().__getitem__(index).items()
        }
        return self.finish(row | {key: row[key].view(dtype) for key, dtype in self.dtypes.items()})
