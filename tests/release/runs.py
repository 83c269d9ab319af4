"""Runs that any release can make, with every kind of chance turned on. `python runs.py DATA.json OUT` saves them."""

import functools
import importlib
import inspect
import json
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

import latentpipes as lp

RECIPES = {
    "cogvideox_cache": {"images": True},
    "i2v_flow": {},
    "latent_shards": {"flip": True, "use_encoder_features": False, "label_dropout": 0.4, "num_classes": 1000},
    "mds_latents": {"repeat": 1.5},
    "mochi_latents": {"caption_dropout": 0.4, "conditioning": True},
    "musubi_cache": {},
    "repa_moments": {"latent_scale": 0.18215},
    "video_caption": {"sample_method": "random", "num_frames": 2, "resolution": 16},
    "wan_tensors": {"extra_stages": [{"dropout": {"fields": "prompt_emb", "p": 0.4}}]},
    "webdataset_latents": {"shuffle_window": 2, "extra_stages": [{"dropout": {"fields": "txt", "p": 0.4}}]},
}
SINCE_0_2 = {  # by the name of the run: a recipe that release 0.1 lacks, and its params
    "diffsynth": ("diffsynth_cache", {}),
    "fastvideo": ("fastvideo_parquet", {"text_padding_length": 512, "cfg_rate": 0.4}),
    "ltx": ("ltx_precomputed", {}),
    "ltx_references": ("ltx_precomputed", {"references": "latents", "trainer_keys": True}),
}


def draws(rng):
    return torch.tensor([rng.uniform(), rng.integers(1000), rng.numpy.random(), *rng.normal([2])])


def jitter(value, rng):
    return value + draws(rng).sum()


def add_draws(sample, rng, to="drawn"):
    return sample | {to: draws(rng)}


@dataclass(frozen=True)
class AddDraws(lp.SampleStage):
    to: str

    def __call__(self, sample, rng):
        return add_draws(sample, rng, self.to)


@dataclass(frozen=True)
class Helped(AddDraws):
    """A stage that names its own noise, and has fields whose names a later release might want.

    Releases 0.1 and 0.2 run it with the methods that they had for that. Today's code runs it with `noise_key`, as the
    changelog advises, and must draw the same noise.
    """

    reads: int = 1
    writes: int = 2

    if hasattr(lp.SampleStage, "random_name"):

        def __post_init__(self):
            self.insist(self.reads < self.writes, self.describe())

        def fields_written(self):
            return [self.to]

        def random_name(self):
            return f"my {self.stage_label()}"

    else:

        def __post_init__(self):
            self.require(self.reads < self.writes, self.describe())

        def noise_key(self):
            return [f"my {self.stage_label()}", self.to]


class BatchDraws(lp.BatchStage):
    def __call__(self, batch, rng):
        return add_draws(batch, rng, "of_batch")


class Callable:
    def __call__(self, sample, rng):
        return add_draws(sample, rng, "of_object")


def own_stages(data):
    pipe = lp.from_dataset([{"x": torch.full((2,), float(number))} for number in range(11)])
    pipe = pipe.map(add_draws).map(jitter, "x").map(jitter, "x").map(lambda x, rng: x * rng.uniform(), "x")
    pipe = pipe.map(functools.partial(add_draws, to="of_partial")).map(Callable())
    pipe = pipe.then(AddDraws("a")).then(AddDraws("b")).then(Helped("c"))
    return (
        pipe.shuffle()
        .batch(3)
        .collate()
        .map(jitter, "a")
        .then(BatchDraws())
        .to_device(
            "cpu", dict.fromkeys(["x", "a", "b", "c", "drawn", "of_partial", "of_object", "of_batch"], "bfloat16")
        )
    )


def chance_stages(data):
    window = {"dim": 2, "length": 2, "start": "random"}
    pipe = lp.list_files(data["mochi_latents"], "*.latent.pt").load_torch("path", ["mean", "logvar"], slice=window)
    pipe = pipe.select("mean", "logvar", other="mean").narrow("*", dim=3, length=4, start="random")
    pipe = pipe.sample_latent(to="z", dtype=None).dropout("z", 0.0).dropout("z", 0.3).dropout("z", 0.3, 7)
    return pipe.choose(["z", "other"], to="z", weights=[3, 1]).shuffle().batch(4)


def clips(data):
    pipe = lp.list_files(data["video_caption"], "*.mp4")
    pipe = pipe.decode_frames("path", 2, to="video", method="clip", size=8, mode="stretch")
    return pipe.select("video").batch(4)


def mixed(data):
    sources = [lp.recipes.repa_moments(data["repa_moments"]), lp.recipes.musubi_cache(data["musubi_cache"])]
    return lp.mix(sources, repeat=[1.3, 0.6]).map(add_draws).shuffle().batch(2, by="stream")


def interleaved(data):
    sources = [lp.from_dataset(range(size), to="x").map(jitter, "x") for size in (5, 30)]
    return lp.mix(sources, proportion=[1, 1], epoch_size=20).map(jitter, "x").shuffle().batch(3)


def rare_source(data):
    sources = [lp.from_dataset(range(size), to="x").map(jitter, "x") for size in (50, 5)]
    return lp.mix(sources, proportion=[19, 1], epoch_size=80).shuffle().batch(8)


def windowed_part(data):
    return lp.mix([lp.recipes.webdataset_latents(data["webdataset_latents"])], repeat=[0.8]).shuffle(2).batch(1)


CORRECTED = {make.__name__: make for make in (rare_source, windowed_part)}  # a new run has another order
PIPES = {make.__name__: make for make in (own_stages, chance_stages, clips, mixed, interleaved)} | CORRECTED


def loader_for(name, data):
    if name in SINCE_0_2:
        recipe, params = SINCE_0_2[name]
        return lp.load_recipe(recipe, data_dir=data[recipe], batch_size=3, seed=7, **params)
    if name in RECIPES:
        return lp.load_recipe(name, data_dir=data[name], batch_size=3, seed=7, **RECIPES[name])
    return lp.Loader(PIPES[name](data), seed=7, rank=1, world_size=2)


def run(loader):
    """To the end of the second epoch: each batch with the state after it."""
    return [(batch, loader.state_dict()) for _ in range(loader.epoch, 2) for batch in loader]


def plain(value):
    """Without subclasses, which the other release could not unpickle."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (list if isinstance(value, list) else tuple)(map(plain, value)) if isinstance(value, list | tuple) else value


def fingerprints(name, pipe, data):
    """Return those that `precompute` gives a recipe's samples. Release 0.1 has none."""
    if name in PIPES or lp.__version__.startswith("0.1"):
        return None
    package = "tools.precompute" if Path(lp.__file__).with_name("tools").is_dir() else "precomputing"
    read_inputs = importlib.import_module(f"latentpipes.{package}.inputs").read_inputs

    if name == "video_caption":  # its defaults have changed
        old = {"background": None, "icc": False, "tone_map": False, "square_pixels": False, "short": "repeat"}
        old = {
            key: value for key, value in old.items() if key in inspect.signature(lp.recipes.video_caption).parameters
        }
        pipe = lp.load_pipe(name, data_dir=data[name], **RECIPES[name], **old)
    return read_inputs(pipe, "1", 0).samples["__fingerprint__"].to_pylist()


def val_rows(name, data):
    """Return the rows of a recipe's val side, by the options that the changelog gives for the split of 0.2."""
    old = {} if lp.__version__.startswith(("0.1", "0.2")) else {"split_by": "__position__", "split_of": "all"}
    pipes = [lp.load_pipe(name, data_dir=data[name], **x) for x in ({}, {"split": "val", "val_fraction": 0.5} | old)]
    keys, val = (pipe.table["__key__"].to_pylist() for pipe in pipes)
    return list(map(keys.index, val))


def record(name, data):
    loader = loader_for(name, data)
    found = {"steps": run(loader), "sample": loader.pipe[-1], "fingerprints": fingerprints(name, loader.pipe, data)}
    return plain(found | {"val": name in RECIPES and not lp.__version__.startswith("0.1") and val_rows(name, data)})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folders = json.loads(Path(sys.argv[1]).read_text())
    names = [*RECIPES, *PIPES, *(() if lp.__version__.startswith("0.1") else SINCE_0_2)]
    torch.save({name: record(name, folders) for name in names} | {"code": lp.__file__}, sys.argv[2])
