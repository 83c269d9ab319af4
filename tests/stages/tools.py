"""Small datasets and measurements for the stages' tests."""

from contextlib import contextmanager
from types import SimpleNamespace

import safetensors.torch
import torch

import latentpipes as lp
from latentpipes.storage.counters import IO_COUNTERS


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def touch(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def saved(root, samples, ending="safetensors"):
    """A pipe that lists one file for each of `samples`, in `path`."""
    root.mkdir(exist_ok=True)
    save = safetensors.torch.save_file if ending == "safetensors" else torch.save
    for number, sample in enumerate(samples):
        save(sample, root / f"{number:03}.{ending}")
    return lp.list_files(root, f"*.{ending}")


def loaded(root, samples, ending="safetensors"):
    pipe = saved(root, samples, ending)
    return (pipe.load_safetensors if ending == "safetensors" else pipe.load_torch)("path").drop("path")


def manifest(root, text, name="table.csv", **arguments):
    touch(root, name, text=text)
    return lp.read_manifest(root / name, **arguments)


def column(pipe, name):
    return [pipe[index][name] for index in range(len(pipe))]


def whole(pipe):
    """All samples as one batch."""
    return lp.Loader(pipe.batch(len(pipe))).peek()


@contextmanager
def metered():
    reading, before = SimpleNamespace(), IO_COUNTERS.read
    yield reading
    reading.bytes = IO_COUNTERS.read - before
