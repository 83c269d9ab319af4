"""Data for the two extensions in examples/, written as their own writers do."""

import io
import sqlite3
from contextlib import closing

import h5py
import torch

from tests.stages.tools import randn


def write_diffusion_pipe(folder, counts=(3, 2, 1, 1)):
    """Returns the items in order."""
    items = []
    with closing(sqlite3.connect(folder / "metadata.db")) as db, db:
        db.execute("CREATE TABLE items(shard, shard_index)")
        for shard, count in enumerate(counts):
            db.execute(f"CREATE TABLE shard_{shard}(offset, size)")
            with open(folder / f"shard_{shard}.bin", "wb") as file:
                for index in range(count):
                    items.append({"latents": randn(4, 8, 8, seed=len(items)), "caption": "word " * len(items)})
                    torch.save(items[-1], saved := io.BytesIO())
                    db.execute("INSERT INTO items VALUES (?, ?)", (shard, index))
                    db.execute(f"INSERT INTO shard_{shard} VALUES (?, ?)", (file.tell(), file.write(saved.getvalue())))
    return items


def write_hdf5(folder, counts=(3, 2, 1, 1), side=8):
    """Returns all latents. A row's label is its number."""
    latents = randn(sum(counts), 4, side, side)
    for shard, rows in enumerate(torch.arange(len(latents)).split(counts)):
        with h5py.File(folder / f"{shard}.h5", "w") as file:
            file["labels"], file["latents"] = rows.numpy(), latents[rows].numpy()
    return latents
