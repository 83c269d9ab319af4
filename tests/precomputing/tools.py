"""Small inputs, encoders whose results are easy to foresee, and a reader that shares no code with the library."""

import multiprocessing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file

import latentpipes as lp
from tests.helpers import assert_same


def write_clip(folder, number, value=None, caption=None):
    folder.mkdir(exist_ok=True)
    np.save(folder / f"{number:03}.npy", np.full((2, 2 + number % 2), number if value is None else value, np.float32))
    (folder / f"{number:03}.txt").write_text(caption or "word " * (1 + number % 4))


def write_clips(folder, count):
    for number in range(count):
        write_clip(folder, number)
    return folder


def loaded(folder):
    pipe = lp.list_files(folder, "*.npy", to="clip").pair("clip", suffix=".txt", to="caption")
    return pipe.probe("clip").load_numpy("clip").load_file("caption")


def clips(folder):
    return loaded(folder).select("clip").batch(3, by="shape")


def captions(folder):
    return loaded(folder).select("caption").batch(4)


class Counting:
    """An encoder that remembers its inputs."""

    def __init__(self, function):
        self.function, self.seen = function, []

    def __call__(self, batch):
        (values,) = batch.values()
        self.seen += [value if isinstance(value, str) else int(value.flatten()[0]) for value in values]
        return self.function(batch)


def double(batch):
    return {"mean": batch["clip"] * 2}


def embed(batch):
    return {"text": [torch.full((len(text.split()), 3), float(len(text))) for text in batch["caption"]]}


def run(pipe, encoder, output, **options):
    """Tests wrap one encoder in several ways, to count or to fail, so a changed signature is accepted."""
    return strict(pipe, encoder, output, **{"accept_changes": True} | options)


def strict(pipe, encoder, output, **options):
    return lp.precompute(pipe, encoder, output, **{"version": "1", "num_workers": 0} | options)


def doubled(folder):
    return {path.name: {"mean": torch.from_numpy(np.load(path)) * 2} for path in sorted(folder.glob("*.npy"))}


def stored(folder):
    """(fingerprint, key, result) for all that is committed, the oldest first."""
    found = []
    for index in sorted(Path(folder).glob("shards/*.parquet")):
        tensors = load_file(index.with_suffix(".safetensors"))
        for row in pq.read_table(index).to_pylist():
            fields = [name.removesuffix("_shape") for name in row if name.endswith("_shape")]
            result = {name: tensors[f"{row['group']}/{name}"][row["row"]] for name in fields}
            assert all(list(result[name].shape) == row[f"{name}_shape"] for name in fields)
            found.append((row["__fingerprint__"], row["__key__"], result))
    return found


def read(root, **options):
    pipe = lp.precomputed_rows(root, **options)
    return dict(zip(pipe.table["__key__"].to_pylist(), pipe, strict=True))


def assert_holds(output, expected):
    """For our reader and for the plain one."""
    results = {fingerprint: result for fingerprint, _, result in stored(output)}
    samples = pq.read_table(max(Path(output).glob("samples/*.parquet"))).to_pylist()
    assert_same({row["__key__"]: results[row["__fingerprint__"]] for row in samples}, expected)
    assert_same(ours := read(output), expected)
    assert list(ours) == list(expected)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def forked(function):
    """Its exit code, in a process of its own."""

    def alone():
        torch.set_num_threads(1)
        function()

    process = multiprocessing.get_context("fork").Process(target=alone)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode
