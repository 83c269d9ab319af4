"""Layouts that no recipe covers, as users have them.

A writer fills a folder with `COUNT` samples, and returns the fields that a batch must have. Every value of a sample's
tensors and pixels is the sample's number, and its texts end with it, so a batch shows whether the right files met.
Clips, which are lossy, have 20 times the number.
"""

import base64
import csv
import gzip
import hashlib
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from latentpipes.formats.video.writer import write_clip

COUNT = 12
NUMBERS = range(COUNT)
WORDS = "ant bee cat dog eel fox gnu hen ibis jay kiwi lynx".split()  # noqa: SIM905
LAYOUTS = {}


def layout(writer):
    LAYOUTS[writer.__name__] = writer
    return writer


def full(number, *shape):
    return torch.full(shape, float(number))


def put(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".pt", ".pth", ".bin"):
        torch.save(value, path)
    elif path.suffix == ".safetensors":
        save_file(value, path)
    elif path.suffix == ".npy":
        np.save(path, value.numpy())
    elif path.suffix == ".npz":
        np.savez(path, **{key: x.numpy() for key, x in value.items()})
    elif path.suffix.lower() in (".png", ".jpg", ".webp"):
        Image.fromarray(value.byte().numpy()).convert("RGB").save(path, "PNG")
    elif path.suffix == ".mp4":
        write_clip(path, (20 * value).byte().numpy(), options={"qp": "0"})
    elif path.suffix == ".json":
        path.write_text(json.dumps(value))
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(record)}\n" for record in value))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([value[0], *(record.values() for record in value)])
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(value), path)
    else:
        path.write_text(value)


def png(number, height, width):
    data = io.BytesIO()
    Image.new("RGB", (width, height), (number,) * 3).save(data, "PNG")
    return data.getvalue()


@layout
def latents_of_three_shapes_with_captions(root):
    for n in NUMBERS:
        put(root / f"{WORDS[n]}.pt", full(n, 4, 8 + n % 3, 8 - n % 3))
        put(root / f"{WORDS[n]}.txt", f"take {n}")
    put(root / "README.txt", "My data")
    return {"tensors", "text"}


@layout
def moments_and_text_in_two_trees(root):
    for n in NUMBERS:
        shape = 4, 3, 4 + n % 2, 6
        put(root / f"vae/part{n % 2}/{n:03}.safetensors", {"mean": full(n, *shape), "logvar": full(n, *shape)})
        put(root / f"t5/part{n % 2}/{n:03}.safetensors", {"embeds": full(n, 3 + n, 8), "pooled": full(n, 8)})
    return {"mean", "logvar", "embeds", "embeds_mask", "pooled"}


@layout
def one_key_in_both_files(root):
    for n in NUMBERS:
        put(root / f"{n}_source.npz", {"x": full(n, 4, 4, 4)})
        put(root / f"{n}_target.npz", {"x": full(n, 4, 4, 4)})
    return {"x", "target_x"}


@layout
def roles_in_front(root):
    for n in NUMBERS:
        put(root / f"latent_{n}.pt", full(n, 4, 4, 4))
        put(root / f"prompt_{n}.pt", full(n, 5, 8))
    put(root / "stats.pt", {"mean": full(99, 4)})
    return {"latent", "prompt"}


@layout
def statistics_among_the_samples(root):
    for n in NUMBERS:
        put(root / f"{n}.pt", {"z": full(n, 4, 4, 4), "label": n, "caption": f"take {n}"})
    put(root / "stats.pt", {"mean": full(99, 4)})
    return {"z", "label", "caption"}


@layout
def a_folder_for_each_sample(root):
    for n in NUMBERS:
        put(root / f"{n:04}/latent.pt", full(n, 4, 4, 4))
        put(root / f"{n:04}/embedding.pt", full(n, 5, 8))
        put(root / f"{n:04}/meta.json", {"id": n, "tags": [f"take {n}"] * n})
    return {"latent", "embedding", "meta"}


@layout
def roles_below_splits(root):
    for n in NUMBERS:
        side, place = ("train", n) if n < 8 else ("val", n - 8)
        put(root / f"{side}/latents/{place}.npy", full(n, 4, 4, 4))
        put(root / f"{side}/text/{place}.npy", full(n, 5, 8))
    return {"latents", "text"}


@layout
def embeddings_with_masks_of_their_own(root):
    for n in NUMBERS:
        put(root / f"{n}.bin", {"text": full(n, 2 + n, 8), "text_mask": full(n, 2 + n), "more": [full(n, 1 + n)]})
    return {"text", "text_mask", "more"}


@layout
def gzipped_tensors(root):
    for n in NUMBERS:
        put(plain := root / f"{n}.pt", full(n, 4, 4, 4))
        (root / f"{n}.pt.gz").write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()
    return {"tensors"}


@layout
def awkward_names(root):
    for n in NUMBERS:
        put(root / f"my [set] ${{x}}: é/a #{n} {{b}}.pt", full(n, 4, 4, 4))
        put(root / f"my [set] ${{x}}: é/a #{n} {{b}}.pt.txt", f"take {n}")
    return {"tensors", "text"}


@layout
def caches_with_hashes(root):
    for n in NUMBERS:
        hashes = [base64.urlsafe_b64encode(hashlib.md5(bytes([n, x])).digest()).decode()[:22] for x in range(2)]
        put(root / f"img_{n}.txt", f"take {n}")
        put(root / f"_latent_cache/img_{n}_{hashes[0]}.safetensors", {"latent": full(n, 4, 2, 2)})
        put(root / f"_t_e_cache/img_{n}_{hashes[1]}.safetensors", {"embed": full(n, 5, 8)})
    return {"latent", "embed", "text"}


@layout
def crops_that_share_a_caption(root):
    for n in NUMBERS:
        put(root / f"{WORDS[n]}_{n % 3}.pt", full(n, 4, 2, 2))
        put(root / f"{WORDS[n]}.txt", f"take {n}")
    return {"tensors", "text"}


@layout
def latents_beside_their_images(root):
    for n in NUMBERS:
        put(root / f"{n}.png", full(n, 16, 16))
        put(root / f"{n}.txt", f"take {n}")
        put(root / f"{n}.npz", {"latents": full(n, 4, 2, 2)})
    return {"latents", "image", "text"}


@layout
def frames_in_numbered_folders(root):
    for n in NUMBERS:
        put(root / f"clip{n // 4}/{n % 4:05}.png", full(n, 16, 16))
    return {"image"}


@layout
def lists_that_go_by_line(root):
    for n in NUMBERS:
        put(root / f"clips/{WORDS[n]}.mp4", full(n, 2, 16, 16, 3))
    put(root / "videos.txt", "".join(f"clips/{word}.mp4\n" for word in WORDS))
    put(root / "prompts.txt", "".join(f"take {n}\n" for n in NUMBERS))
    return {"clips", "prompts"}


@layout
def a_manifest_with_a_column_for_each_folder(root):
    for n in NUMBERS:
        put(root / f"latent/{n}.pt", full(n, 4, 3, 2, 2))
        put(root / f"prompt_embed/{(n + 1) % COUNT}.pt", full(n, 5, 8))
    records = [{"latent_path": f"{n}.pt", "prompt_embed_path": f"{(n + 1) % COUNT}.pt", "length": n} for n in NUMBERS]
    put(root / "videos2caption.json", records)
    return {"latent_path", "prompt_embed_path", "length"}


@layout
def classes_of_images(root):
    for n in NUMBERS:
        put(root / f"{WORDS[n % 6]}/{n // 6}.{('png', 'JPG', 'webp')[n % 3]}", full(n, 16 + n, 32 - n))
    return {"image"}


@layout
def images_with_masks(root):
    for n in NUMBERS:
        put(root / f"{WORDS[n]}.png", full(n, 16, 24))
        put(root / f"{WORDS[n]}_mask.png", full(n, 16, 24))
    return {"image", "mask"}


@layout
def latents_with_images_of_two_types(root):
    for n in NUMBERS:
        put(root / f"images/{n}.{('png', 'jpg')[n % 2]}", full(n, 16, 24))
        put(root / f"latents/{n}.npy", full(n, 4, 2, 3))
    return {"images", "latents"}


@layout
def clips_with_captions(root):
    for n in NUMBERS:
        put(root / f"clips/{n}.mp4", full(n, 2 + n, 16, 32, 3))
        put(root / f"prompts/{n}.txt", f"take {n}")
    return {"clips", "prompts"}


@layout
def a_manifest_of_paths(root):
    for n in NUMBERS:
        put(root / f"z/{WORDS[n]}.pt", full(n, 4, 4 + n % 2, 4))
        put(root / f"e/{n}.npy", full(n, 5, 8))
    records = [{"latent": f"z/{WORDS[n]}.pt", "embed": f"e/{n}.npy", "prompt": f"take {n}"} for n in NUMBERS]
    put(root / "train.jsonl", records)
    return {"latent", "embed", "prompt"}


@layout
def a_manifest_of_ids(root):
    for n in NUMBERS:
        put(root / f"latents/{100 + n}.safetensors", {"z": full(n, 4, 4, 4)})
    put(root / "meta/list.parquet", [{"id": 100 + n, "caption": f"take {n}", "score": n * 1.0} for n in NUMBERS])
    return {"z", "caption", "score"}


@layout
def a_manifest_of_clips_that_are_gone(root):
    for n in NUMBERS:
        put(root / f"cache/{WORDS[n]}.pt", full(n, 4, 4, 4))
    put(root / "all.csv", [{"Path": f"/raw/{WORDS[n]}.mp4", "Text": f'"so",\ntake {n}'} for n in NUMBERS])
    return {"cache", "text"}


@layout
def a_json_list_with_absolute_paths(root):
    for n in NUMBERS:
        put(root / f"z/{n}.pt", full(n, 4, 4, 4))
    put(root / "data.json", [{"file": f"{root}/z/{n}.pt", "cap": [f"take {n}"] * (1 + n)} for n in NUMBERS])
    return {"file", "cap"}


@layout
def shards_of_tensors(root):
    for shard in range(3):
        rows = torch.arange(4) + 4 * shard
        put(root / f"{shard}.pt", {"z": rows.float().view(4, 1, 1, 1).repeat(1, 4, 2, 2), "y": rows, "size": 4})
    return {"z", "y"}


@layout
def one_array_and_its_labels(root):
    put(root / "latents.npy", torch.stack([full(n, 4, 2, 2) for n in NUMBERS]))
    put(root / "labels.npy", torch.arange(COUNT))
    return {"latents", "labels"}


@layout
def arrays_in_shards_with_labels_and_text(root):
    for shard in range(3):
        rows = NUMBERS[4 * shard : 4 * shard + 4]
        put(root / f"latents_{shard}.npy", torch.stack([full(n, 4, 2, 2 + shard) for n in rows]))
        put(root / f"text_{shard}.npy", torch.stack([full(n, 5, 8) for n in rows]))
        put(root / f"labels_{shard}.npy", torch.tensor(rows))
    return {"latents", "text", "labels"}


@layout
def parquet_with_nested_lists(root):
    for part in range(2):
        rows = [
            {"Z": full(n, 4, 3, 3).tolist(), "ids": [n] * (1 + n), "caption": f"take {n}"} for n in NUMBERS[part::2]
        ]
        put(root / f"data/train-{part}-of-2.parquet", rows)
    return {"Z", "ids", "ids_mask", "caption"}


@layout
def parquet_with_bytes_and_shapes(root):
    tensors = [full(n, 4, 2 + n % 2, 3) for n in NUMBERS]
    rows = [{"z_bytes": x.numpy().tobytes(), "z_shape": list(x.shape), "z_dtype": "float32"} for x in tensors]
    put(root / "all.parquet", [row | {"label": n} for n, row in enumerate(rows)])
    return {"z", "label"}


def _dataset():
    datasets = pytest.importorskip("datasets")
    columns = {
        "image": [{"bytes": png(n, 16 + n, 20), "path": None} for n in NUMBERS],
        "z": [full(n, 4, 3, 3).numpy() for n in NUMBERS],
        "text": [f"take {n}" for n in NUMBERS],
    }
    features = {
        "image": datasets.Image(),
        "z": datasets.Array3D((4, 3, 3), "float32"),
        "text": datasets.Value("string"),
    }
    return datasets, datasets.Dataset.from_dict(columns, datasets.Features(features))


@layout
def parquet_of_datasets(root):
    _dataset()[1].to_parquet(root / "train.parquet")
    return {"image", "z", "text"}


@layout
def splits_that_datasets_saved(root):
    datasets, rows = _dataset()
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(root)
    datasets.load_from_disk(root / "train").map(lambda row: {"more": 1})  # which leaves a cache file there
    return {"image", "z", "text"}


@layout
def tars_of_images(root):
    for shard in range(2):
        with tarfile.open(root / f"{shard}.tar", "w") as archive:
            for n in NUMBERS[shard::2]:
                members = {"png": png(n, 16 + n, 20), "txt": f"take {n}".encode()} | ({"cls": b"1"} if n > 5 else {})
                for ending, data in members.items():
                    info = tarfile.TarInfo(f"{n}.{ending}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    return {"png", "txt"}


@layout
def mds_folders(root):
    streaming = pytest.importorskip("streaming")
    columns = {"z": "ndarray", "picture": "png", "caption": "str", "extra": "pkl"}
    for part in range(2):
        with streaming.MDSWriter(out=str(root / f"{part}"), columns=columns, compression="zstd") as writer:
            for n in NUMBERS[part::2]:
                picture = Image.open(io.BytesIO(png(n, 16 + n, 20)))
                writer.write({"z": full(n, 2 + n, 4).numpy(), "picture": picture, "caption": f"take {n}", "extra": n})
    return {"z", "z_mask", "picture", "caption"}
