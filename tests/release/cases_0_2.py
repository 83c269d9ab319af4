"""The data and pipes of the fixtures in release_0_2/. Release 0.2 wrote those, by `python cases_0_2.py FOLDER`."""

import json
import os
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import latentpipes as lp

BAD = 4  # the sample whose values are NaN
ABSENT = 40  # one whose file does not exist


def write_manifest(data, numbers=range(30)):
    (data / "m.csv").write_text("file,id\n" + "".join(f"files/{n}.npy,{n}\n" for n in numbers))


def write_data(data):
    for name in ("files", "images", "shards", "musubi"):
        (data / name).mkdir()
    write_manifest(data)
    for n in range(30):
        np.save(data / f"files/{n}.npy", np.full(2, np.nan if n == BAD else n, np.float32))
    for n in range(3):
        pixels = np.arange(6 * 12 * 3, dtype=np.uint8).reshape(6, 12, 3) + n
        Image.fromarray(pixels).save(data / f"images/{n}.bmp")
    for number, name in enumerate(("train-0", "train-1", "test-0")):
        save_file({"id": torch.arange(20) + 20 * number}, data / f"shards/{name}.safetensors")
    for n in range(24):
        save_file({"varlen_t5_float32": torch.zeros(1, 2)}, data / f"musubi/v{n // 3}_wan_te.safetensors")
        latents = {"latents_1x2x2_float32": torch.zeros(1, 1, 2, 2), "id": torch.tensor(n)}
        save_file(latents, data / f"musubi/v{n // 3}_{n % 3:05}-081_0512x0512_wan.safetensors")
    for file in data.rglob("*.*"):
        os.utime(file, (1_700_000_000,) * 2)


def draw(sample, rng):
    return {"id": int(sample["id"]), "draw": rng.integers(1000)}


def manifest(data):
    return lp.read_manifest(data / "m.csv", paths="file")


def loaders(data, **old_split):
    """Return a function for each run. `old_split` has the arguments that select the split of release 0.2."""
    shards = lp.safetensors_rows(data / "shards").load_safetensors("shard")
    signed = [{"id": n, "url": f"https://example.org/{n}.npy?sig=dummy{n}"} for n in range(12)]

    def run(pipe, **options):
        return lambda: lp.Loader(pipe().map(draw).shuffle().batch(3), seed=5, **options)

    return {
        "keyless": run(lambda: manifest(data)),
        "keyless with noise by key": run(lambda: manifest(data), noise_by="key"),
        "keyless without paths": run(lambda: lp.read_manifest(data / "m.csv"), noise_by="key"),
        "keyless with a ledger": run(lambda: manifest(data), ledger=data / "ledger", on_change="continue"),
        "signed keys": run(lambda: lp.from_table(signed, key="url"), noise_by="key"),
        "split of a keyless manifest": run(lambda: manifest(data).split("train", 0.3, **old_split)),
        "split of named shards": run(lambda: shards.split("train", 0.3, **old_split)),
        "split of chunks": run(lambda: lp.recipes.musubi_cache(data / "musubi").split("train", 0.3, **old_split)),
        "val side": run(lambda: lp.list_files(data / "files").derive("id", field="path", stem=True).split("val", 0.4)),
        # An epoch has five steps, so every other optimizer step of two batches spans an epoch's end.
        "accumulating on rank 0": run(lambda: manifest(data), rank=0, world_size=2),
        "accumulating on rank 1": run(lambda: manifest(data), rank=1, world_size=2),
    }


def steps(loader, count=14):
    batches = islice(loader.forever(), count)
    return [" ".join(map("{}:{}".format, batch["id"].tolist(), batch["draw"].tolist())) for batch in batches]


def caches(data, **old_pixels):
    images = lp.list_files(data / "images").load_image("path", to="x", size=4, **old_pixels)
    return {
        "pixels": images.select("x"),
        "keyless": manifest(data).take(3).load_numpy("file", to="x").dropout("x", 0.5).select("x"),
    }


def encode(batch):
    return {"z": batch["x"]}


def write_fixtures(data, out):
    runs = {}
    for name, make in loaders(data).items():
        steps(loader := make(), 2)
        runs[name] = {"state": loader.state_dict(), "steps": steps(loader)}
    for name, pipe in caches(data).items():
        lp.precompute(pipe, encode, out / name, version="1", num_workers=0)
    loader = lp.Loader(lp.precomputed_rows(out / "keyless", columns="id").map(draw).shuffle(), noise_by="key")
    steps(loader, 1)
    runs["precomputed"] = {"state": loader.state_dict(), "steps": steps(loader)}
    (out / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    shutil.copytree(data / "ledger", out / "ledger")
    write_manifest(data, [*range(30), ABSENT])
    lp.check(manifest(data).pair("file", to="found").load_numpy("found"), num_workers=0).write(data / "report")
    (out / "report.jsonl").write_text((data / "report").read_text().replace(str(data), "/data"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        write_fixtures(Path(folder), Path(sys.argv[1]))
