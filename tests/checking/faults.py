"""Plants one fault of each kind that applies to a layout. Each function returns (kind, key, file's name) for them."""

import hashlib
import io
import json
import shutil
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file, save_file

NAN = float("nan")


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def overwrite(path):
    path.write_bytes(b"\xff" * path.stat().st_size)


def poisoned(tensor, value=NAN):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    tensor.view(-1)[tensor.numel() // 2] = value
    return tensor


def edit(path, change):
    """Replace a tensor file's content by `change` of it."""
    if path.suffix == ".safetensors":
        content = change({key: tensor.clone() for key, tensor in load_file(path).items()})
        save_file({key: tensor.contiguous() for key, tensor in content.items()}, path)
    elif path.suffix == ".npy":
        np.save(path, change(torch.from_numpy(np.load(path))).numpy())
    else:
        torch.save(change(torch.load(path)), path)


def each(change):
    return lambda content: {key: change(tensor) for key, tensor in content.items()}


def append(path, text):
    path.write_text(path.read_text() + text)


def usual(files, keys, stray):
    """The faults of a folder with one file of tensors a sample."""
    files[0].unlink()
    cut(files[1])
    edit(files[2], lambda content: {"other": next(iter(content.values()))})
    edit(files[3], each(poisoned))
    edit(files[4], each(lambda tensor: tensor[..., 1:]))
    edit(files[5], each(torch.Tensor.double))
    shutil.copy(files[6], files[6].with_name(stray))
    kinds = "missing", "unreadable", "missing_key", "not_finite", "shape", "dtype"
    return {(kind, key, file.name) for kind, key, file in zip(kinds, keys, files, strict=False)} | {
        ("orphan", None, stray)
    }


def mochi_latents(root):
    latents = sorted(root.rglob("*.pt"))
    captions = sorted((root.parent / "captions").rglob("*.pt"))
    captions[0].unlink()
    cut(latents[1])
    edit(captions[1], lambda c: c | {"y_feat": [poisoned(c["y_feat"][0])]})
    edit(latents[2], lambda c: {"mean": c["mean"]})
    edit(latents[3], lambda c: c | {"mean": poisoned(c["mean"])})
    edit(latents[4], lambda c: c | {"logvar": poisoned(c["logvar"], -float("inf"))})
    edit(latents[5], lambda c: c | {"logvar": poisoned(c["logvar"], 500)})  # finite until it is sampled
    edit(captions[6], lambda c: c | {"y_feat": [c["y_feat"][0][:, 1:]]})
    edit(latents[7], each(torch.Tensor.float))
    shutil.copy(captions[8], captions[8].with_name("stray.embed.pt"))
    found = [("missing", 0, captions), ("unreadable", 1, latents), ("not_finite", 1, captions)]
    found += [("missing_key", 2, latents), *(("not_finite", n, latents) for n in (3, 4, 5))]
    found += [("shape", 6, captions), ("dtype", 7, latents)]
    keyed = {(kind, str(latents[n].relative_to(root)), files[n].name) for kind, n, files in found}
    return keyed | {("orphan", None, "stray.embed.pt"), ("missing", "part1/stray.latent.pt", "stray.latent.pt")}


def cogvideox_cache(root):
    keys = (root / "videos.txt").read_text().split()
    prompts = (root / "prompts.txt").read_text().splitlines()
    append(root / "videos.txt", keys[7] + "\n")
    append(root / "prompts.txt", prompts[7] + "\n")
    embedding = root / f"cache/prompt_embeddings/{hashlib.sha256(prompts[1].encode()).hexdigest()}.safetensors"
    embedding.write_bytes(b"")
    found = usual(sorted((root / "cache/video_latent").rglob("*.safetensors")), keys, "stray.safetensors")
    return found | {("duplicate", keys[7], "videos.txt"), ("unreadable", keys[1], embedding.name)}


def i2v_flow(root):
    lines = (root / "metadata.jsonl").read_text().splitlines()
    keys = [json.loads(line)["hash_code"] for line in lines]
    append(root / "metadata.jsonl", lines[7] + "\n")
    cut(root / f"first_frames/{keys[8]}.png")
    found = usual([root / f"flow_direct_f_latent/{key}.safetensors" for key in keys], keys, "stray.safetensors")
    return found | {("duplicate", keys[7], "metadata.jsonl"), ("unreadable", keys[8], f"{keys[8]}.png")}


def ltx_precomputed(root):
    latents, texts = (sorted((root / ".precomputed" / name).rglob("*.pt")) for name in ("latents", "conditions"))
    texts[0].unlink()
    cut(latents[1])
    edit(latents[2], lambda c: {key: value for key, value in c.items() if key != "height"})
    edit(latents[3], lambda c: c | {"latents": poisoned(c["latents"])})
    edit(latents[4], lambda c: c | {"latents": c["latents"][1:]})
    edit(texts[5], lambda c: c | {"prompt_embeds": c["prompt_embeds"].float()})
    edit(texts[6], lambda c: {"prompt_embeds": c["prompt_embeds"]})
    edit(latents[7], lambda c: c | {"fps": NAN})
    shutil.copy(texts[8], texts[8].with_name("stray.pt"))
    kinds = "missing", "unreadable", "missing_key", "not_finite", "shape", "dtype", "missing_key", "not_finite"
    found = {(kind, f"videos/{file.name}", file.name) for kind, file in zip(kinds, latents, strict=False)}
    return found | {("orphan", None, "stray.pt")}


def diffsynth_cache(root):
    files = sorted(root.glob("0/*.pth"))
    cut(files[0])
    edit(files[1], lambda c: ({}, *c[1:]))
    edit(files[2], lambda c: (c[0] | {"input_latents": poisoned(c[0]["input_latents"])}, *c[1:]))
    edit(files[3], lambda c: (c[0], c[1] | {"context": c[1]["context"][:, 1:]}, c[2]))
    edit(files[4], lambda c: (c[0], c[1] | {"context": c[1]["context"].float()}, c[2]))
    edit(files[5], lambda c: (c[0], {"prompt": c[1]["prompt"]}, c[2]))
    kinds = "unreadable", "missing_key", "not_finite", "shape", "dtype", "missing_key"
    return {(kind, f"0/{file.name}", file.name) for kind, file in zip(kinds, files, strict=False)}


def image_caption(root):
    files, lines = sorted((root / "images").iterdir()), (root / "metadata.jsonl").read_text().splitlines()
    files[0].unlink()
    files[1].write_bytes(b"")
    append(root / "metadata.jsonl", lines[2] + "\n")
    shutil.copy(files[3], root / "images/stray.jpg")
    found = [("missing", 0, files[0].name), ("unreadable", 1, files[1].name), ("duplicate", 2, "metadata.jsonl")]
    return {(kind, f"images/{files[n].name}", name) for kind, n, name in found} | {("passed_over", None, "stray.jpg")}


def kohya_cache(root):
    def change(path, function):
        with np.load(path) as arrays:
            changed = function(dict(arrays))
        np.savez(path, **changed)

    latents, texts = sorted(root.rglob("*_flux.npz")), sorted(root.rglob("*_te.npz"))
    texts[0].unlink()
    cut(latents[1])
    change(latents[2], lambda arrays: {key: x for key, x in arrays.items() if "crop" not in key})
    change(latents[3], lambda arrays: arrays | {"latents_8x12": arrays["latents_8x12"] * np.float32(NAN)})
    change(texts[5], lambda arrays: arrays | {"t5_out": arrays["t5_out"][1:]})
    change(texts[6], lambda arrays: arrays | {"t5_out": arrays["t5_out"].astype(np.float16)})
    shutil.copy(texts[7], texts[7].with_name("stray_flux_te.npz"))
    found = [("missing", 0, texts), ("unreadable", 1, latents), ("missing_key", 2, latents)]
    found += [("not_finite", 3, latents), ("shape", 5, texts), ("dtype", 6, texts)]
    keyed = {(kind, f"1_scenery/{n:05}", files[n].name) for kind, n, files in found}
    return keyed | {("orphan", None, "stray_flux_te.npz")}


def wan_tensors(root):
    files = sorted((root / "train").iterdir())
    keys = [file.name.removesuffix(".tensors.pth") for file in files]
    files[0].unlink()
    cut(files[1])
    edit(files[2], lambda c: c | {"image_emb": {}})
    edit(files[3], lambda c: c | {"prompt_emb": each(poisoned)(c["prompt_emb"])})
    edit(files[4], lambda c: c | {"latents": c["latents"][:, 1:]})
    edit(files[5], lambda c: c | {"latents": c["latents"].half()})
    shutil.copy(files[6], root / "train/stray.tensors.pth")
    append(root / "metadata.csv", f"{keys[7]},again\r\n")
    kinds = "missing", "unreadable", "missing_key", "not_finite", "shape", "dtype"
    found = {(kind, keys[n], files[n].name) for n, kind in enumerate(kinds)}
    return found | {("orphan", None, "stray.tensors.pth"), ("duplicate", keys[7], "metadata.csv")}


def precomputed(root):
    shards = sorted(root.glob("shards/*.safetensors"))
    keys = [pq.read_table(shard.with_suffix(".parquet"))["__key__"].to_pylist() for shard in shards]
    cut(shards[0])
    edit(shards[1], lambda c: c | {"0/latents": torch.cat([c["0/latents"][:1] * NAN, c["0/latents"][1:]])})
    return {("unreadable", key, shards[0].name) for key in keys[0]} | {("not_finite", keys[1][0], shards[1].name)}


def fastvideo_parquet(root):
    files = sorted(root.rglob("*.parquet"))
    keys = [str(file.relative_to(root)) for file in files]
    cut(files[0])
    rows = pq.read_table(files[1]).to_pylist()
    latent = np.frombuffer(rows[0]["vae_latent_bytes"], np.float32)
    rows[0]["vae_latent_bytes"] = poisoned(torch.tensor(latent)).numpy().tobytes()
    rows[1]["vae_latent_bytes"] = latent[1:].tobytes()
    rows[2] |= {"vae_latent_bytes": latent.astype(np.float16).tobytes(), "vae_latent_dtype": "float16"}
    rows[3]["text_embedding_bytes"] = None
    pq.write_table(pa.Table.from_pylist(rows), files[1])
    kinds = "not_finite", "shape", "dtype", "missing"
    found = {(kind, f"{keys[1]}#{row}", files[1].name) for row, kind in enumerate(kinds)}
    return found | {("unreadable", keys[0], files[0].name)}


def repa_moments(root):
    files = sorted(root.rglob("*.npy"))
    keys = [f"00000/{file.name}" for file in files]
    labels = json.loads((root / "vae-sd/dataset.json").read_text())["labels"]
    (root / "vae-sd/dataset.json").write_text(json.dumps({"labels": [*labels[1:], labels[6]]}))
    cut(files[1])
    edit(files[2], poisoned)
    edit(files[3], lambda x: x[:, 1:])
    edit(files[4], torch.Tensor.half)
    files[5].unlink()
    found = {
        (kind, keys[n], files[n].name)
        for n, kind in enumerate(["missing", "unreadable", "not_finite", "shape", "dtype"])
    }
    found.add(("missing", keys[5], files[5].name))
    return found | {("orphan", None, "dataset.json"), ("duplicate", keys[6], "dataset.json")}


def musubi_cache(root):
    latents, texts = sorted(root.glob("*_wan.safetensors")), sorted(root.glob("*_te.safetensors"))
    texts[0].unlink()
    cut(latents[2])
    edit(latents[3], each(poisoned))
    edit(latents[4], lambda c: {"other": next(iter(c.values()))})
    edit(latents[6], lambda c: {key.replace("bfloat16", "float32"): x.float() for key, x in c.items()})
    edit(latents[7], lambda c: c | {"clip_bfloat16": torch.zeros(3)})
    shutil.copy(texts[1], root / "stray_wan_te.safetensors")
    kinds = {2: "unreadable", 3: "not_finite", 4: "missing_key", 6: "dtype", 7: "missing_key"}
    found = {(kind, latents[n].name, latents[n].name) for n, kind in kinds.items()}
    found |= {("missing", latents[n].name, texts[0].name) for n in (0, 1)}
    return found | {("orphan", None, "stray_wan_te.safetensors")}


def video_caption(root):
    clips = sorted((root / "video").iterdir())
    clips[0].unlink()
    cut(clips[1])
    shutil.copy(clips[2], root / "video/stray.mp4")
    append(root / "captions.csv", f"{clips[3].name},again\r\n")
    found = {("missing", clips[0].name, clips[0].name), ("unreadable", clips[1].name, clips[1].name)}
    return found | {("passed_over", None, "stray.mp4"), ("duplicate", clips[3].name, "captions.csv")}


def latent_shards(root):
    content = {key: x.clone() for key, x in load_file(next(root.glob("*.safetensors"))).items()}
    for old in root.glob("*.safetensors"):
        old.unlink()
    files = [root / f"latents_shard{n:02}_of_09.safetensors" for n in range(9)]
    for file in files[1:]:
        save_file(content, file)
    rows = len(content["labels"])
    (root / "dataset_index.json").write_text(json.dumps({"num_shards": 9, "total_samples": 9 * rows}))
    cut(files[1])
    edit(files[2], lambda c: {"latents": c["latents"]})
    save_file(content, files[3], {"total_size": "999"})
    edit(files[4], lambda c: c | {"latents": c["latents"][..., 1:]})
    edit(files[5], lambda c: c | {"latents": c["latents"].half()})
    edit(files[6], lambda c: c | {"latents": poisoned(c["latents"])})
    kinds = "missing", "unreadable", "missing_key", "index", "shape", "dtype"
    found = {(kind, file.name, file.name) for kind, file in zip(kinds, files, strict=False)}
    return found | {("not_finite", f"{files[6].name}#{rows // 2}", files[6].name)}


def mds_latents(root):
    from streaming import MDSWriter

    shutil.rmtree(root)
    names = "latents", "latents_cond", "prompt_embeds", "pooled_prompt_embeds", "prompt_attention_mask"
    good = dict.fromkeys(names, np.ones((2, 3, 4, 4), np.float32))
    odd = {
        9: np.full((2, 3, 4, 4), np.inf, np.float32),
        10: np.ones((2, 3, 4, 5), np.float32),
        13: np.ones((2, 3, 4, 4)),
    }
    with MDSWriter(out=str(root), columns=dict.fromkeys(names, "ndarray"), size_limit=5500) as writer:
        for number in range(18):
            writer.write(good | {"latents": odd.get(number, good["latents"])})
    index = json.loads((root / "index.json").read_text())
    assert [shard["samples"] for shard in index["shards"]] == [2] * 9
    files = sorted(root.glob("*.mds"))
    files[0].unlink()
    cut(files[1])
    files[2].write_bytes(struct.pack("<I", 3) + files[2].read_bytes()[4:])
    index["shards"][3]["column_names"][0] = "other"
    (root / "index.json").write_text(json.dumps(index))
    found = {
        (kind, file.name, file.name)
        for kind, file in zip(["missing", "index", "index", "missing_key"], files, strict=False)
    }
    rows = {9: "not_finite", 10: "shape", 13: "dtype"}
    return found | {(kind, f"{files[n // 2].name}#{n % 2}", files[n // 2].name) for n, kind in rows.items()}


def webdataset_latents(root):
    def array(change):
        def changed(data):
            np.save(out := io.BytesIO(), change(torch.from_numpy(np.load(io.BytesIO(data)))).numpy())
            return out.getvalue()

        return changed

    changes = {
        "00000000.txt": ("missing", lambda data: None),
        "00000001.npy": ("unreadable", lambda data: data[:200]),
        "00000001.pth": ("unreadable", lambda data: b"junk"),
        "00000002.npy": ("not_finite", array(poisoned)),
        "00000004.npy": ("shape", array(lambda x: x[1:])),
        "00000005.npy": ("dtype", array(torch.Tensor.double)),
    }
    tars, found = sorted(root.iterdir()), set()
    for path in tars[:3]:
        with tarfile.open(path) as archive:
            members = [(info, archive.extractfile(info).read()) for info in archive]
        with tarfile.open(path, "w") as archive:
            for info, data in members + members[:1] * (path == tars[2]):
                if info.name in changes:
                    kind, change = changes[info.name]
                    found.add((kind, f"{path.name}::{info.name[:8]}", f"{path.name}::{info.name}"))
                    data = change(data)
                if data is not None:
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    cut(tars[3])
    return found | {("duplicate", tars[2].name, tars[2].name), ("unreadable", tars[3].name, tars[3].name)}
