"""The six jobs: their data, and what each side does for one sample.

`record(i)` is what the peers store of a sample, in the stored dtypes, and `finish` is the rest of the job.
"""

import io
import json
import math
import struct
from functools import cache, cached_property
from pathlib import Path

import decord
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import Dataset, default_collate

from latentpipes.synth import synthesize
from tests import plain

from .measure import made


class Careful(Dataset):
    def __init__(self, length, item):
        self.length, self.item = length, item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


class Work:
    name = recipe = ""
    batch = samples = 0
    params: dict = {}  # noqa: RUF012
    collate = staticmethod(default_collate)
    tolerance = 0.0  # of the mean absolute difference between two sides
    careful_name = "careful"

    def __init__(self, data):
        self.folder = Path(data) / self.name

    def make(self):
        made(self.folder / "own", lambda folder: synthesize(self.recipe, folder, self.samples, full_size=True))

    @property
    def data_dir(self):
        return self.folder / "own"

    @cached_property
    def source(self):
        return plain.PLAIN[self.recipe](self.data_dir, **self.params)

    def plain(self):
        return self.source

    def careful(self):
        return Careful(self.samples, lambda index: self.finish(self.record(index)))

    def finish(self, record):
        return record

    def ranges(self, index):
        """The (path, offset, length) that a sample needs."""
        return [(path, 0, path.stat().st_size) for path in self.files(index)]


class MochiInBfloat16(plain.MochiLatents):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"y_feat": sample["y_feat"].bfloat16()}


class Mochi(Work):
    name = recipe = "mochi_latents"
    batch, samples = 4, 96
    collate = staticmethod(plain.concatenate)
    tolerance = 0.15  # the noise differs; its mean absolute difference is 0.105

    @property
    def data_dir(self):
        return self.folder / "own/videos"

    def plain(self):
        return MochiInBfloat16(self.data_dir)

    def files(self, index):
        return self.source.items[index]

    def record(self, index):
        latent, caption = (torch.load(path, weights_only=True, mmap=True) for path in self.source.items[index])
        return latent | {"y_feat": caption["y_feat"][0], "y_mask": caption["y_mask"][0]}

    def finish(self, record):
        noise = torch.randn(record["mean"].shape)  # float32 is drawn twice as fast
        z_0 = noise.mul_(record["logvar"].float().mul_(0.5).exp_()).add_(record["mean"]).bfloat16()
        return {"z_0": z_0, "y_feat": record["y_feat"].bfloat16(), "y_mask": record["y_mask"]}


class Shards(Work):
    name, recipe = "latent_shards, features", "latent_shards"
    batch, samples = 64, 4096

    def __init__(self, data):
        self.folder = Path(data) / self.name.replace(", ", "-")

    @cached_property
    def mapped(self):
        return plain.CarefulLatentShards(self.data_dir, **self.params)

    def careful(self):
        return self.mapped

    @cached_property
    def spans(self):
        """For each shard: where each wanted tensor starts, and the length of a row."""
        found, wanted = {}, ["latents", "labels", *self.source.features]
        for path in self.source.paths:
            with path.open("rb") as file:
                header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
            count, offsets = header["labels"]["shape"][0], [header[key]["data_offsets"] for key in wanted]
            found[path] = [(8 + length + first, (last - first) // count) for first, last in offsets]
        return found

    def ranges(self, index):
        path, row = self.source.locate(index)
        return [(path, start + row * length, length) for start, length in self.spans[path]]

    def record(self, index):
        latents, label, features = self.mapped[index]
        return {"latents": latents, "label": label[None]} | ({"features": features[0]} if features else {})

    def finish(self, record):
        return record["latents"], record["label"][0], [record["features"]] if "features" in record else []


class SmallShards(Shards):
    name = "latent_shards, latents"
    batch, samples = 256, 65536
    params = {"use_encoder_features": False}  # noqa: RUF012

    def make(self):
        made(self.folder / "own", lambda folder: write_shards(folder, 8, self.samples // 8, (4, 32, 32)))


def write_shards(folder, shards, rows, shape):
    from safetensors.torch import save_file

    folder.mkdir()
    for shard in range(shards):
        tensors = {"latents": torch.randn(rows, *shape), "labels": torch.randint(1000, (rows,))}
        save_file(tensors, folder / f"latents_rank00_shard{shard:03}.safetensors")


class I2v(Work):
    name = recipe = "i2v_flow"
    batch, samples = 4, 128

    def files(self, index):
        source, code = self.source, self.source.items[index]
        folders = source.prompts, source.videos, source.root / "flow_direct_f_latent"
        return [*(folder / f"{code}.safetensors" for folder in folders), source.root / f"first_frames/{code}.png"]

    def record(self, index):
        *tensors, image = self.files(index)
        return {key: value for path in tensors for key, value in load_file(path).items()} | {"png": image.read_bytes()}

    def finish(self, record):
        image = Image.open(io.BytesIO(record["png"]))
        image = image if image.mode == "RGB" else image.convert("RGB")
        image = image if image.size == (720, 480) else image.resize((720, 480), Image.Resampling.BICUBIC)
        video = record["encoded_video"]
        return {
            "image": signed(np.array(image)),
            "prompt_embedding": record["prompt_embedding"],
            "encoded_video": video,
            "encoded_flow": record["encoded_flow_f"],
            "video_metadata": dict(zip(("num_frames", "height", "width"), video.shape[1:], strict=True)),
        }


def signed(pixels):
    return torch.from_numpy(pixels).movedim(-1, -3).contiguous().float().sub_(127.5).div_(127.5)


class Mds(Work):
    name = recipe = "mds_latents"
    batch, samples = 4, 128

    def plain(self, shuffle=True):
        return plain.MdsLatents(self.data_dir, self.batch, shuffle=shuffle)

    @cached_property
    def places(self):
        """For each sample its shard, and each array's offset and shape."""
        found = []
        for shard in json.loads((self.data_dir / "index.json").read_text())["shards"]:
            path, names = self.data_dir / shard["raw_data"]["basename"], shard["column_names"]
            data = mapped(path)
            for start in struct.unpack_from(f"<{shard['samples']}I", data, 4):
                offset, arrays = start + 4 * len(names), {}
                for name, size in zip(names, struct.unpack_from(f"<{len(names)}I", data, start), strict=True):
                    if name != "caption":
                        rank, code = divmod(int(data[offset + 1]), 4)
                        shape = struct.unpack_from(f"<{rank}{'BHIQ'[code]}", data, offset + 2)
                        arrays[name] = offset + 2 + (rank << code), shape
                    offset += size
                found.append((path, arrays))
        mapped.cache_clear()
        return found

    def ranges(self, index):
        path, arrays = self.places[index]
        return [(path, offset, 4 * math.prod(shape)) for offset, shape in arrays.values()]

    def record(self, index):
        path, arrays = self.places[index]
        return {
            name: torch.frombuffer(mapped(path), dtype=torch.float32, count=np.prod(shape), offset=offset).view(shape)
            for name, (offset, shape) in arrays.items()
        }

    def finish(self, record):
        arrays = {name: value for name, value in record.items() if name != "caption"}
        return {name: value.to(torch.bool if "mask" in name else torch.bfloat16) for name, value in arrays.items()}


@cache
def mapped(path):
    return np.memmap(path, np.uint8, mode="c")


class Video(Work):
    name = recipe = "video_caption"
    batch, samples = 2, 16
    collate = staticmethod(plain.stack_tensors)
    tolerance = 0.02  # of a range of 2: the scalers differ
    careful_name = "decord"

    def files(self, index):
        return self.source.items[index][:1]

    def record(self, index):
        path, caption = self.source.items[index]
        return {"mp4": path.read_bytes(), "caption": caption}

    def finish(self, record):
        """decord at its quickest: it scales while it converts."""
        reader = decord.VideoReader(io.BytesIO(record["mp4"]), width=398, height=224)
        frames = reader.get_batch(np.linspace(0, len(reader) - 1, 8).astype(int)).asnumpy()
        return {"video": signed(frames[:, :, 87:311]), "captions": record["caption"]}


def chosen(options):
    """The works that the command line asks for, with their data made."""
    for kind in (Mochi, Shards, SmallShards, I2v, Mds, Video):
        if any(text in kind.name for text in options.works or [""]):
            kind(options.data).make()
            yield kind(options.data)
