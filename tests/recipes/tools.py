"""What the recipes' tests share."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import latentpipes as lp

RECIPES = lp.recipes.__all__
every_recipe = pytest.mark.parametrize("name", RECIPES)


def root_of(name, data_dir):
    """The folder that holds all of a dataset."""
    return data_dir.parent if name == "mochi_latents" else data_dir


def in_order(name, data_dir, **options):
    """The batches of one unshuffled epoch."""
    return list(lp.load_recipe(name, data_dir=data_dir, shuffle=False, **options))


def whole(name, data_dir, **options):
    """All samples as one batch."""
    (batch,) = in_order(name, data_dir, batch_size=10_000, **options)
    return batch


def plain_batch(dataset, rows=None):
    batch = (dataset.collate or default_collate)([dataset[row] for row in rows or range(len(dataset))])
    return tuple(batch) if isinstance(batch, list) else batch


def keys(loader, epoch=0):
    """For each step, its samples' keys."""
    return [[sample.key for sample in loader.keys_at(epoch, step)] for step in range(len(loader))]


def all_keys(loader):
    return [key for step in keys(loader) for key in step]


def snapshot(folder):
    """Differs after any write below `folder`, even of a file that is gone again."""
    return {
        path: (status.st_size, status.st_mtime_ns)
        for path in (Path(folder), *Path(folder).rglob("*"))
        for status in [os.stat(path)]
    }


def write_mds(folder, samples, first=0, frames=2, width=4, extra=None, **options):
    """Every value of a sample's `latents` is its number. `extra` is {column: (encoding, value)}."""
    from streaming import MDSWriter

    shapes = {"latents_cond": (4, frames, 2, 2), "prompt_embeds": (3, width), "pooled_prompt_embeds": (5,)}
    columns = dict.fromkeys(["latents", "prompt_attention_mask", *shapes], "ndarray")
    columns |= {name: encoding for name, (encoding, _) in (extra or {}).items()}
    with MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for number in range(first, first + samples):
            random = np.random.default_rng(number)
            row = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
            row["latents"] = np.full((4, frames, 2, 2), number, np.float32)
            row["prompt_attention_mask"] = (np.arange(3) <= number % 3).astype(np.float32)
            writer.write(row | {name: value for name, (_, value) in (extra or {}).items()})
    return folder


def numbers_in(batch):
    """Of the samples that `write_mds` wrote."""
    return batch["latents"].flatten(1)[:, 0].int().tolist()


def write_shard(path, labels, features=0, width=3, flip=False, **metadata):
    """Every value of a row of `latents` is its label, and of `latents_flip` minus that."""
    from safetensors.torch import save_file

    labels = torch.tensor(list(labels))
    tensors = {"labels": labels, "latents": labels.float().view(-1, 1, 1, 1).repeat(1, 4, 2, 2)}
    tensors |= {f"encoder_{n}_features": torch.full((len(labels), 2, width), float(n)) for n in range(features)}
    tensors |= {"latents_flip": -tensors["latents"]} if flip else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, {key: str(value) for key, value in metadata.items()})
