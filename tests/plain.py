"""The loaders that users of each layout run today: the tests' oracle and the benchmarks' baseline.

They share no code with latentpipes, and are neither slowed nor tuned. Each takes the recipe's `data_dir`, and runs
as `DataLoader(dataset, batch_size, collate_fn=dataset.collate)`. `PLAIN` has them by the recipe's name.
"""

import bisect
import csv
import hashlib
import io
import itertools
import json
import re
import tarfile
import wave
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.torch import load, load_file
from streaming import Stream, StreamingDataset
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate


class Plain(Dataset):
    collate = None

    def __len__(self):
        return len(self.items)


def concatenate(samples):
    return {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]}


def stack_tensors(samples, listed=()):
    """Tensors stacked; the `listed` fields, and all that are not tensors, as lists."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {
        key: default_collate(values) if key not in listed and torch.is_tensor(values[0]) else values
        for key, values in columns.items()
    }


def to_signed(image):
    """A Pillow image as [3, H, W] in [-1, 1]."""
    return (torch.from_numpy(np.array(image)).permute(2, 0, 1).float() - 127.5) / 127.5


def read_image(path, height, width):
    return to_signed(Image.open(path).convert("RGB").resize((width, height), Image.Resampling.BICUBIC))


def read_lines(path):
    return [line.strip() for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class MochiLatents(Plain):
    collate = staticmethod(concatenate)

    def __init__(self, data_dir):
        videos = Path(data_dir)
        captions = videos.parent / "captions" if (videos.parent / "captions").is_dir() else videos
        names = sorted(path.relative_to(videos).as_posix() for path in videos.rglob("*.latent.pt"))
        self.items = [(videos / name, captions / (name.removesuffix(".latent.pt") + ".embed.pt")) for name in names]

    def __getitem__(self, index):
        latent, caption = (torch.load(path, map_location="cpu", weights_only=True) for path in self.items[index])
        z_0 = latent["mean"] + torch.exp(0.5 * latent["logvar"]) * torch.randn_like(latent["mean"])
        return {"z_0": z_0, "y_feat": caption["y_feat"][0], "y_mask": caption["y_mask"][0]}


class LatentShards(Plain):
    def __init__(self, data_dir, use_encoder_features=True):
        paths = sorted(path for path in Path(data_dir).glob("*latents*.safetensors") if "latents_flip" not in path.name)
        self.paths = [p for p in paths if "latents_shard" in p.name] or [p for p in paths if "_rank" in p.name] or paths
        lengths = []
        for path in self.paths:
            with safe_open(path, framework="pt") as file:
                lengths.append(int((file.metadata() or {}).get("total_size", file.get_slice("labels").get_shape()[0])))
                count = sum(key.startswith("encoder_") for key in file.keys())  # noqa: SIM118
        self.features = [f"encoder_{number}_features" for number in range(count * use_encoder_features)]
        self.starts = [0, *itertools.accumulate(lengths)]

    def __len__(self):
        return self.starts[-1]

    def locate(self, index):
        shard = bisect.bisect_right(self.starts, index) - 1
        return self.paths[shard], index - self.starts[shard]

    def __getitem__(self, index):
        path, row = self.locate(index)
        with safe_open(path, framework="pt") as file:
            features = [file.get_tensor(key)[row] for key in self.features]
            return file.get_tensor("latents")[row], file.get_tensor("labels")[row], features


class CarefulLatentShards(LatentShards):
    """Opens each file once a process, and indexes the mapped tensors."""

    def __init__(self, data_dir, use_encoder_features=True):
        super().__init__(data_dir, use_encoder_features)
        self.mapped = {}

    def __getitem__(self, index):
        path, row = self.locate(index)
        if path not in self.mapped:
            with safe_open(path, framework="pt") as file:
                self.mapped[path] = [file.get_tensor(key) for key in ("latents", "labels", *self.features)]
        latents, labels, *features = (tensor[row] for tensor in self.mapped[path])
        return latents, labels, features


class I2vFlow(Plain):
    def __init__(self, data_dir, max_num_frames=49, height=480, width=720):
        self.root, self.size = Path(data_dir), (height, width)
        revised, prompts = self.root / "metadata_revised.jsonl", self.root / "prompt_embeddings_revised"
        lines = read_lines(revised if revised.exists() else self.root / "metadata.jsonl")
        self.items = [json.loads(line)["hash_code"] for line in lines]
        self.prompts = prompts if prompts.exists() else self.root / "prompt_embeddings"
        self.videos = self.root / "video_latent" / f"{max_num_frames}x{height}x{width}"

    def __getitem__(self, index):
        name = f"{self.items[index]}.safetensors"
        video = load_file(self.videos / name)["encoded_video"]
        return {
            "image": read_image(self.root / "first_frames" / f"{self.items[index]}.png", *self.size),
            "prompt_embedding": load_file(self.prompts / name)["prompt_embedding"],
            "encoded_video": video,
            "encoded_flow": load_file(self.root / "flow_direct_f_latent" / name)["encoded_flow_f"],
            "video_metadata": {"num_frames": video.shape[1], "height": video.shape[2], "width": video.shape[3]},
        }


class MdsLatents(StreamingDataset):
    """Its users iterate it with StreamingDataLoader; `options` are StreamingDataset's, such as `shuffle`."""

    collate = None
    floats = ("latents", "latents_cond", "prompt_embeds", "pooled_prompt_embeds")

    def __init__(self, data_dir, batch_size=1, dtype=torch.bfloat16, **options):
        folders = data_dir if isinstance(data_dir, list) else [data_dir]
        streams = [Stream(local=str(folder)) for folder in folders]
        super().__init__(streams=streams, batch_size=batch_size, **options)
        self.dtypes = dict.fromkeys(self.floats, dtype) | {"prompt_attention_mask": torch.bool}

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return {key: torch.from_numpy(row[key].copy()).to(dtype) for key, dtype in self.dtypes.items()}


class VideoCaption(Plain):
    collate = staticmethod(stack_tensors)

    def __init__(self, data_dir, num_frames=8, resolution=224):
        root, self.num_frames, self.resolution = Path(data_dir), num_frames, resolution
        self.items = [
            (root / "video" / row["video"], row["caption"]) for path in root.glob("*.csv") for row in read_csv(path)
        ]
        for manifest in sorted(root.glob("*/*_processed.json")):
            for row in json.loads(manifest.read_text(encoding="utf-8")):
                nearby = manifest.parent / row["video"]
                self.items.append((nearby if nearby.exists() else root / row["video"], row["conversations"]))

    def __getitem__(self, index):
        import decord  # it has no wheels for Arm

        path, caption = self.items[index]
        reader = decord.VideoReader(str(path))
        frames = reader.get_batch(np.linspace(0, len(reader) - 1, self.num_frames).astype(int)).asnumpy()
        return {"video": torch.stack([self.square(Image.fromarray(frame)) for frame in frames]), "captions": caption}

    def square(self, image):
        side = self.resolution
        width, height = (side * length // min(image.size) for length in image.size)
        left, top = round((width - side) / 2), round((height - side) / 2)
        return to_signed(
            image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))
        )


class AudioCaption(Plain):
    def __init__(self, data_dir):
        self.items = sorted(Path(data_dir).glob("*.wav"))

    def __getitem__(self, index):
        with wave.open(str(path := self.items[index])) as file:
            audio = torch.tensor(np.frombuffer(file.readframes(-1), "<i2") / 32768, dtype=torch.float32)
        return {"audio": audio, "captions": path.with_suffix(".txt").read_text().strip()}

    @staticmethod
    def collate(samples):
        sounds = [sample["audio"] for sample in samples]
        audio, mask = (pad_sequence(x, batch_first=True) for x in (sounds, [torch.ones(len(x)).bool() for x in sounds]))
        return {"audio": audio[:, None], "audio_mask": mask, "captions": [sample["captions"] for sample in samples]}


class CogvideoxCache(Plain):
    def __init__(self, data_dir, images=False):
        self.root, self.images = Path(data_dir), images
        (self.videos,) = self.root.glob("cache/video_latent/*/*")
        self.items = list(zip(read_lines(self.root / "videos.txt"), read_lines(self.root / "prompts.txt"), strict=True))

    def __getitem__(self, index):
        video, prompt = self.items[index]
        stem, digest = Path(video).stem, hashlib.sha256(prompt.encode()).hexdigest()
        embedding = load_file(self.root / "cache" / "prompt_embeddings" / f"{digest}.safetensors")
        sample = {
            "encoded_videos": load_file(self.videos / f"{stem}.safetensors")["encoded_video"],
            "prompt_embedding": embedding["prompt_embedding"],
        }
        if self.images:
            _, height, width = map(int, self.videos.name.split("x"))
            sample["images"] = read_image(self.root / "first_frames" / f"{stem}.png", height, width)
        return sample


class WanTensors(Plain):
    def __init__(self, data_dir):
        root = Path(data_dir)
        self.items = [root / "train" / f"{row['file_name']}.tensors.pth" for row in read_csv(root / "metadata.csv")]

    def __getitem__(self, index):
        return torch.load(self.items[index], map_location="cpu", weights_only=True)


class LtxPrecomputed(Plain):
    """Samples differ in their sizes: pass `batch_sampler=dataset.batches(size)`."""

    def __init__(self, data_dir):
        self.root = Path(data_dir) / ".precomputed"
        self.items = sorted(path.relative_to(self.root / "latents") for path in self.root.glob("latents/**/*.pt"))

    def batches(self, size):
        buckets = {}
        for row, sample in enumerate(self):
            buckets.setdefault((sample["num_frames"], sample["height"], sample["width"]), []).append(row)
        return [rows[start : start + size] for rows in buckets.values() for start in range(0, len(rows), size)]

    def __getitem__(self, index):
        paths = (self.root / folder / self.items[index] for folder in ("latents", "conditions"))
        video, text = (torch.load(path, map_location="cpu", weights_only=True) for path in paths)
        return video | text


class AutomodelCache(Plain):
    """Samples differ in their frames: pass `batch_sampler=dataset.batches(size)`."""

    def __init__(self, data_dir):
        root = Path(data_dir)
        shards = json.loads((root / "metadata.json").read_text())["shards"]
        records = [record for shard in shards for record in json.loads((root / shard).read_text())]
        self.items = [root.joinpath(*Path(record["cache_file"]).parts[-2:]) for record in records]

    def batches(self, size):
        buckets = {}
        for row, sample in enumerate(self):
            buckets.setdefault(sample["video_latents"].shape, []).append(row)
        return [rows[start : start + size] for rows in buckets.values() for start in range(0, len(rows), size)]

    def __getitem__(self, index):
        content = torch.load(self.items[index], weights_only=True)
        return {key: content[key] for key in ("video_latents", "text_embeddings", "prompt")}

    @staticmethod
    def collate(samples):
        return {key: (list if key == "prompt" else torch.cat)([x[key] for x in samples]) for key in samples[0]}


class DiffsynthCache(Plain):
    def __init__(self, data_dir):
        self.items = sorted(Path(data_dir).rglob("*.pth"))

    def __getitem__(self, index):
        shared, positive, _ = torch.load(self.items[index], map_location="cpu", weights_only=False)
        return {key: value for key, value in (shared | positive).items() if key != "rand_device"}

    @staticmethod
    def collate(samples):
        joins = {torch.Tensor: torch.cat, int: default_collate, float: default_collate, bool: default_collate}
        return {key: joins.get(type(first), list)([x[key] for x in samples]) for key, first in samples[0].items()}


class RepaMoments(Plain):
    def __init__(self, data_dir):
        self.root = Path(data_dir) / "vae-sd"
        self.items = sorted(path.relative_to(self.root).as_posix() for path in self.root.rglob("*.npy"))
        self.labels = dict(json.loads((self.root / "dataset.json").read_text())["labels"] or [])

    def __getitem__(self, index):
        mean, std = torch.from_numpy(np.load(self.root / self.items[index])).chunk(2)
        sample = {"latents": mean + std * torch.randn_like(mean)}
        return sample | {"labels": self.labels[self.items[index]]} if self.labels else sample


class MusubiCache(Plain):
    """Samples differ in shape: pass `batch_sampler=dataset.batches(size)`."""

    def __init__(self, data_dir):
        self.items, self.buckets, self.varlen = [], {}, set()
        for path in sorted(Path(data_dir).glob("*.safetensors"), key=str):
            if path.stem.endswith("_te"):
                continue
            *words, _, architecture = path.stem.split("_")
            if re.fullmatch(r"\d{5}-\d{3}(-\d+)?", words[-1]):
                words.pop()
            with safe_open(path, framework="pt") as file:
                key = next(key for key in file.keys() if re.match(r"latents_\d", key))  # noqa: SIM118
                bucket = architecture, *file.get_slice(key).get_shape()
            self.buckets.setdefault(bucket, []).append(len(self.items))
            self.items.append((path, path.with_name("_".join([*words, architecture, "te.safetensors"]))))

    def batches(self, size):
        return [rows[start : start + size] for rows in self.buckets.values() for start in range(0, len(rows), size)]

    def __getitem__(self, index):
        latent, text = self.items[index]
        return load_file(latent) | load_file(text)

    @staticmethod
    def collate(samples):
        batch = {}
        for key, values in stack_tensors(samples, [key for key in samples[0] if key.startswith("varlen_")]).items():
            name = key.removeprefix("varlen_")
            name = name.removesuffix(str(values[0].dtype).replace("torch.", "_"))
            batch[name.rsplit("_", 1)[0] if name.startswith("latents_") else name] = values
        return batch


class FastvideoParquet(Plain):
    """Each sample opens its file, and turns all of its row group into Python values."""

    def __init__(self, data_dir, text_length=512):
        self.items, self.text_length = [], text_length
        for path in sorted(Path(data_dir).rglob("*.parquet"), key=str):
            about = pq.read_metadata(path)
            groups = range(about.num_row_groups)
            self.items += [(path, group, row) for group in groups for row in range(about.row_group(group).num_rows)]

    def __getitem__(self, index):
        path, group, row = self.items[index]
        sample = {name: values[row] for name, values in pq.ParquetFile(path).read_row_group(group).to_pydict().items()}
        for name in [name.removesuffix("_bytes") for name in sample if name.endswith("_bytes")]:
            data, shape, _ = (sample.pop(f"{name}_{part}") for part in ("bytes", "shape", "dtype"))
            sample[name] = torch.from_numpy(np.frombuffer(data, np.float32).reshape(shape or [0]).copy())
        text = sample["text_embedding"][: self.text_length]
        sample["text_embedding"] = torch.cat([text, text.new_zeros(self.text_length - len(text), text.shape[1])])
        return sample | {"text_embedding_mask": torch.arange(self.text_length) < len(text)}


class ImageCaption(Plain):
    """Samples differ in shape: pass `batch_sampler=dataset.batches(size)`."""

    collate, batches = staticmethod(stack_tensors), MusubiCache.batches

    def __init__(self, data_dir, resolution=512, step=64):
        sizes = [(side, resolution**2 // side // step * step) for side in range(resolution // 2, resolution + 1, step)]
        sizes += [size[::-1] for size in sizes]
        self.items, self.buckets = [], {}
        for row in map(json.loads, read_lines(Path(data_dir) / "metadata.jsonl")):
            path = Path(data_dir) / row["file_name"]
            with Image.open(path) as image:
                bucket = min(sizes, key=lambda size: abs(np.log(size[1] / size[0] * image.height / image.width)))
            self.buckets.setdefault(bucket, []).append(len(self.items))
            self.items.append((path, row["text"], bucket))

    def __getitem__(self, index):
        path, caption, (height, width) = self.items[index]
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        wide, tall = max(width, height * image.width // image.height), max(height, width * image.height // image.width)
        left, top = round((wide - width) / 2), round((tall - height) / 2)
        cropped = image.resize((wide, tall), Image.Resampling.BICUBIC).crop((left, top, left + width, top + height))
        return {
            "pixel_values": to_signed(cropped),
            "captions": caption,
            "original_sizes": torch.tensor([image.height, image.width]),
            "crop_top_lefts": torch.tensor([top, left]),
        }


class KohyaCache(Plain):
    """For Flux. Samples differ in shape: pass `batch_sampler=dataset.batches(size)`."""

    collate, batches = staticmethod(stack_tensors), MusubiCache.batches

    def __init__(self, data_dir, flipped=False):
        self.items, self.buckets, self.flipped = [], {}, flipped
        for path in sorted(Path(data_dir).glob("[0-9]*/*.jpg")):
            repeats, _, name = path.parent.name.partition("_")
            text = path.with_suffix(".txt")
            with Image.open(path) as image:
                cache = path.with_name(f"{path.stem}_{image.width:04}x{image.height:04}_flux.npz")
            with np.load(cache) as arrays:
                size = arrays.files[0].removeprefix("latents")
            for _ in range(int(repeats)):
                self.buckets.setdefault(size, []).append(len(self.items))
                self.items.append((path, cache, size, read_lines(text)[0] if text.exists() else name))

    def __getitem__(self, index):
        path, cache, size, caption = self.items[index]
        with np.load(cache) as arrays, np.load(path.with_name(f"{path.stem}_flux_te.npz")) as text:
            latents = torch.from_numpy(arrays[("latents_flipped" if self.flipped else "latents") + size])
            left, top, right, _ = arrays["crop_ltrb" + size].tolist()
            height, width = (8 * side for side in latents.shape[1:])
            return {
                "latents": latents,
                "captions": caption,
                "original_sizes_hw": torch.tensor(arrays["original_size" + size].tolist()[::-1]),
                "crop_top_lefts": torch.tensor([int(top), int(width - right if self.flipped else left)]),
                "target_sizes_hw": torch.tensor([height, width]),
                "flippeds": torch.tensor(self.flipped),
                **{key: torch.from_numpy(text[key]) for key in text.files},
            }


class WebdatasetLatents(Plain):
    def __init__(self, data_dir):
        self.items = []
        for path in sorted(Path(data_dir).glob("*.tar")):
            groups = {}
            with tarfile.open(path) as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    folder, _, name = member.name.rpartition("/")
                    stem, _, ending = name.partition(".")
                    groups.setdefault((folder, stem), {})[ending] = member
            self.items += [(path, members) for members in groups.values()]

    def __getitem__(self, index):
        path, members = self.items[index]
        with tarfile.open(path) as archive:
            return {ending: self.decode(ending, archive.extractfile(info).read()) for ending, info in members.items()}

    @staticmethod
    def decode(ending, data):
        return {
            "npy": lambda: torch.from_numpy(np.load(io.BytesIO(data))),
            "pth": lambda: torch.load(io.BytesIO(data), map_location="cpu", weights_only=True),
            "safetensors": lambda: load(data),
            "txt": data.decode,
            "json": lambda: json.loads(data),
        }[ending.rpartition(".")[2]]()

    @staticmethod
    def collate(samples):
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        return {
            key: values if key.endswith(("txt", "json")) else default_collate(values) for key, values in columns.items()
        }


class Precomputed(Plain):
    def __init__(self, data_dir):
        root, places = Path(data_dir), {}
        for index in sorted(root.glob("shards/*.parquet")):
            for row in pq.read_table(index).to_pylist():
                places[row["__fingerprint__"]] = index.with_suffix(".safetensors"), row["group"], row["row"]
        samples = pq.read_table(max(root.glob("samples/*.parquet")))
        self.items = [places[fingerprint] for fingerprint in samples["__fingerprint__"].to_pylist()]

    def __getitem__(self, index):
        path, group, row = self.items[index]
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(f"{group}/{name}")[row : row + 1][0] for name in ("latents", "text")}

    @staticmethod
    def collate(samples):
        texts = [sample["text"] for sample in samples]
        return {
            "latents": torch.stack([sample["latents"] for sample in samples]),
            "text": torch.nn.utils.rnn.pad_sequence(texts, True),
            "text_mask": torch.nn.utils.rnn.pad_sequence([torch.ones(len(x), dtype=torch.bool) for x in texts], True),
        }


PLAIN = {
    "automodel_cache": AutomodelCache,
    "cogvideox_cache": CogvideoxCache,
    "diffsynth_cache": DiffsynthCache,
    "fastvideo_parquet": FastvideoParquet,
    "i2v_flow": I2vFlow,
    "image_caption": ImageCaption,
    "kohya_cache": KohyaCache,
    "latent_shards": LatentShards,
    "ltx_precomputed": LtxPrecomputed,
    "mds_latents": MdsLatents,
    "mochi_latents": MochiLatents,
    "musubi_cache": MusubiCache,
    "precomputed": Precomputed,
    "repa_moments": RepaMoments,
    "video_caption": VideoCaption,
    "audio_caption": AudioCaption,
    "wan_tensors": WanTensors,
    "webdataset_latents": WebdatasetLatents,
}
