"""LitData, mosaicml-streaming and Zephon on converted copies; Grain and SPDL on the files as they are."""

import functools
import itertools
import random

import grain
import litdata
import numpy as np
import streaming
import torch
import zephon
from litdata.streaming import Cache
from spdl.pipeline import PipelineBuilder
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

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
        return _from_mds(self.finish, self.dtypes, super().__getitem__(index))


def _from_mds(finish, dtypes, row):
    row = {key: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for key, x in row.items()}
    return finish(row | {key: row[key].view(dtype) for key, dtype in dtypes.items()})


def with_zephon(work, folder, threads, shuffle):
    dtypes = torch.load(folder / "dtypes.pt") if (folder / "dtypes.pt").exists() else {}
    order = {"shuffle_shards": shuffle, "shuffle_within_shard": shuffle, "exhausted_policy": "repeat"}
    source = StaticMixtureWorkSource([Dataset.from_path("data", str(folder))], {"data": 1.0}, work.samples, **order)
    pipeline = zephon.Pipeline(source).fetch(threads, max_batch=work.batch)
    pipeline = pipeline.map_transform(lambda row: {"x": _from_mds(work.finish, dtypes, row)}, parallelism=threads)
    # With its default queues, it holds over 10 GB of the larger samples.
    queues = {"op_queue_capacity": 1, "default_stage_prefetch": 1} if work.batch <= 4 else {}
    pipeline = pipeline.batch(work.batch).options(runner="threads", max_workers=threads, prefetch_batches=4, **queues)
    return (work.collate([record.payload["x"] for record in batch.records]) for batch in pipeline)


def with_grain(work, count, are_processes, shuffle):
    samples = grain.MapDataset.range(work.samples)
    samples = (samples.shuffle(seed=0) if shuffle else samples).repeat().map(functools.partial(_sample, work))
    threads = 0 if are_processes else count
    reading = grain.ReadOptions(threads, prefetch_buffer_size=max(2 * work.batch, 2 * threads) * bool(threads))
    batches = samples.to_iter_dataset(reading).batch(work.batch, batch_fn=work.collate)
    return batches.mp_prefetch(grain.MultiprocessingOptions(count, 2), _one_thread) if are_processes else batches


def _sample(work, index):
    return work.finish(work.record(index))


def _one_thread(*_):
    torch.set_num_threads(1)


def with_spdl(work, threads, shuffle):
    """Small samples go through it in groups, as its guide advises where a task is short."""
    indices, group = range(work.samples), max(work.batch // 16, 1)
    epochs = (random.sample(indices, work.samples) if shuffle else indices for _ in itertools.count())
    builder = PipelineBuilder().add_source(x[i : i + group] for x in epochs for i in indices[::group])
    builder.pipe(lambda own: [_sample(work, index) for index in own], concurrency=threads, output_order="input")
    builder.aggregate(work.batch // group).pipe(lambda groups: work.collate([x for own in groups for x in own]))
    pipeline = builder.add_sink(3).build(num_threads=threads + 1)
    with pipeline.auto_stop():
        yield from pipeline
