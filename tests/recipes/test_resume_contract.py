"""The resume contract.

Every recipe joins by itself the tests that depend on the layout, which take `case`. PARAMS turns its randomness on.
The tests of the loader alone take `typical_case`, and run on a few layouts.
"""

import functools
import io
import json
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import latentpipes as lp
from examples.diffusion_pipe_source import diffusion_pipe_cache
from examples.hdf5_format import hdf5_latents
from latentpipes.storage.remote import client
from tests.extensions import write_diffusion_pipe, write_hdf5
from tests.helpers import assert_same
from tests.recipes.tools import RECIPES, root_of, write_mds, write_shard
from tests.servers import http_server, s3_server

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

PARAMS = {
    "audio_caption": {"seconds": 0.55},
    "cogvideox_cache": {"images": True},
    "fastvideo_parquet": {"cfg_rate": 0.3, "text_padding_length": 9},
    "image_caption": {"resolution": 32, "bucket_step": 8, "random_crop": True, "flip": True},
    "kohya_cache": {"flip": True},
    "latent_shards": {"flip": True, "use_encoder_features": False, "label_dropout": 0.3, "num_classes": 1000},
    "mochi_latents": {"caption_dropout": 0.3, "conditioning": True},
    "video_caption": {"sample_method": "random", "num_frames": 2, "resolution": 16},
}
SAMPLES = 7


def mixed(root):
    """Two recipes in turns. One is repeated, and the other is in buckets."""
    sources = [lp.recipes.repa_moments(f"{root}/repa_moments"), lp.recipes.musubi_cache(f"{root}/musubi_cache")]
    return lp.mix(sources, repeat=[1.3, 0.6]).batch(by="stream")


def packed(root):
    """Compressed MDS folders of two shapes."""
    return lp.recipes.mds_latents([f"{root}/a", f"{root}/b"], proportion=[2, 1], epoch_size=9)


@dataclass
class Case:
    recipe: object
    root: Path  # all of the data
    inner: str  # from there to the recipe's first argument
    options: dict = field(default_factory=dict)

    def loader(self, root=None, **options):
        first = {
            "data_dir" if isinstance(self.recipe, str) else "root": f"{root or self.root}/{self.inner}".rstrip("/")
        }
        return lp.load_recipe(self.recipe, **{"batch_size": 3, "seed": 5} | first | self.options | options)

    @functools.cached_property
    def run(self):
        """Of an uninterrupted run: three epochs of batches, and the state after each number of them."""
        loader = self.loader()
        batches, states = [], [loader.state_dict()]
        for _ in range(3):
            for batch in loader:
                batches.append(tree_map_only(torch.Tensor, torch.clone, batch))
                states.append(loader.state_dict())
            assert loader.state_dict() == states[-1]  # on the last batch, and just after the loop
        assert len(batches) == 3 * len(loader)
        return batches, [saved(state) for state in states], len(loader)

    def assert_resumes(self, loader, points=None, more_epochs=0):
        """From the state after each of `points` steps (default: all of two epochs), to the end of that epoch."""
        batches, states, steps = self.run
        for done in range(2 * steps + 1) if points is None else points:
            loader.load_state_dict(states[done])
            assert loader.state_dict() == states[done] and len(loader) == steps
            end = min(done // steps + 1 + more_epochs, 3)
            rest = [batch for _ in range(loader.epoch, end) for batch in loader]
            assert_same(rest, batches[done : end * steps], f"after {done} steps: batches")
            assert loader.state_dict() == states[end * steps]


def saved(state):
    """Through JSON, and through a checkpoint."""
    file = io.BytesIO()
    torch.save({"data": json.loads(json.dumps(state))}, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["data"]


@pytest.fixture(scope="module")
def cases(dataset, tmp_path_factory):
    found = {}
    for name in RECIPES:
        root = root_of(name, data_dir := dataset(name, SAMPLES))
        found[name] = Case(name, root, "" if root == data_dir else data_dir.name, PARAMS.get(name, {}))
    small = shutil.copytree(found["i2v_flow"].root, tmp_path_factory.mktemp("flow") / "data")
    (small / "video_latent/49x480x720").rename(small / "video_latent/49x8x12")
    found["i2v_flow"] = Case("i2v_flow", small, "", {"height": 8, "width": 12})
    windows = {"windows": True, "num_frames": [3, 9], "fps": 12, "resolution": 16, "audio_rate": 8000, "batch_size": 5}
    found["windows_with_sound"] = Case("video_caption", found["video_caption"].root, "", windows)
    root = tmp_path_factory.mktemp("mixed")
    for name in ("repa_moments", "musubi_cache"):
        shutil.copytree(found[name].root, root / name)
    found["mixed"] = Case(mixed, root, "", {"batch_size": 4})
    root = tmp_path_factory.mktemp("packed")
    write_mds(root / "a", 8, size_limit=1600, compression="zstd")
    write_mds(root / "b", 4, first=100, frames=3, size_limit=1600, compression="gz")
    found["packed"] = Case(packed, root, "")
    found["packed_in_windows"] = Case(packed, root, "", {"shuffle_window": 2})
    for recipe, write in ((diffusion_pipe_cache, write_diffusion_pipe), (hdf5_latents, write_hdf5)):
        write(root := tmp_path_factory.mktemp("extension"))
        found[recipe.__name__] = Case(recipe, root, "")
    return found


OTHER_CASES = "windows_with_sound", "mixed", "packed", "packed_in_windows", "diffusion_pipe_cache", "hdf5_latents"


@pytest.fixture(params=[*RECIPES, *OTHER_CASES])
def case(request, cases):
    return cases[request.param]


@pytest.fixture(params=["mochi_latents", "image_caption", "mixed", "packed_in_windows"])
def typical_case(request, cases):
    """Plain files with noise, buckets, a mix, and shards that are shuffled in windows."""
    return cases[request.param]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("workers", "torch_threads"), [(0, 2), (2, 1)])
def test_every_step_resumes_bit_for_bit(case, workers, torch_threads, threads):
    batches, _, steps = case.run
    with pytest.raises(AssertionError):  # or a loader stuck in one epoch would pass
        assert_same(batches[:steps], batches[steps : 2 * steps])
    threads(torch_threads)
    loader = case.loader(num_workers=workers, multiprocessing_context="fork")
    case.assert_resumes(loader, more_epochs=workers == 0)
    loader.close()


@pytest.mark.parametrize(("workers", "torch_threads"), [(0, 1), (1, 2)])
def test_every_step_resumes_with_other_workers_and_threads(typical_case, workers, torch_threads, threads):
    test_every_step_resumes_bit_for_bit(typical_case, workers, torch_threads, threads)


def test_every_step_resumes_under_spawn(cases, s3):
    """Spawning takes seconds, so one mix holds every recipe, every other one read from S3."""
    uploads = {name: s3.upload(cases[name].root) for name in RECIPES[::2]}

    def everything(root, remote):
        places = {name: uploads.get(name, (None, None)) if remote else (None, None) for name in RECIPES}
        pipes = [cases[name].loader(url, storage_options=keys, limit=2).pipe for name, (url, keys) in places.items()]
        return lp.mix([*(pipe.samples() for pipe in pipes), packed(cases["packed"].root)]).batch(by="stream")

    together = Case(everything, Path(), "", {"remote": False, "batch_size": 1})
    loader = together.loader(remote=True, num_workers=1, multiprocessing_context="spawn")
    batches, states, steps = together.run
    for done in range(2 * steps + 1):
        loader.load_state_dict(states[done])
        assert_same(next(iter(loader)), batches[done], f"after {done} steps: batch")
    together.assert_resumes(loader, [1], more_epochs=1)
    loader.close()


def test_a_new_loader_loses_and_repeats_no_epoch_with_set_epoch(typical_case):
    batches, states, steps = typical_case.run
    # A trainer notes the epoch that it is in. At its end, that may be the old one or the next.
    for done, noted in [(0, 0), (1, 0), (steps, 0), (steps, 1), (steps + 1, 1)]:
        first, loader = typical_case.loader(), typical_case.loader()
        first.load_state_dict(states[done])
        loader.load_state_dict(saved(first.state_dict()))  # straight after a restore
        rest = []
        for epoch in range(noted, 3):
            loader.set_epoch(epoch)
            rest += loader
        assert_same(rest, batches[done:])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_counts_only_received_batches_and_voids_an_old_iterator(typical_case, workers):
    batches, states, steps = typical_case.run
    loader = typical_case.loader(num_workers=workers)
    old = iter(loader)
    assert_same(next(old), batches[0])
    assert loader.state_dict() == states[1]
    loader.load_state_dict(states[steps + 1])
    with pytest.raises(lp.StateError):
        next(old)
    assert_same(list(loader), batches[steps + 1 : 2 * steps])
    loader.close()


def test_no_global_generator_is_used(case):
    def generators():
        return [torch.get_rng_state(), np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()]

    assert case.run
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(123)
    before = generators()
    for workers in (0, 1):
        case.assert_resumes(case.loader(num_workers=workers), [1])
    assert_same(generators(), before)


def test_moved_data_resumes_without_opening_a_skipped_sample(case, tmp_path):
    steps = case.run[2]
    loader = case.loader(shutil.copytree(case.root, tmp_path / "moved [1]"))
    files = [{x for key in loader.keys_at(1, step) for x in key.files.values()} for step in range(steps)]
    needed = {file.partition("::")[0] for file in files[-1]}
    skipped = {file.partition("::")[0] for file in set().union(*files[:-1])} - needed
    assert skipped
    for file in map(Path, skipped):
        (stored,) = (path for path in file.parent.iterdir() if file.name in (path.name, path.stem))  # or x.mds.zstd
        stored.unlink()
    case.assert_resumes(loader, [2 * steps - 1])


def test_a_state_that_does_not_fit_says_what_differs(typical_case):
    _, states, steps = typical_case.run
    with pytest.raises(lp.StateError, match=r"seed\b.*\b5\b.*\b6\b"):
        typical_case.loader(seed=6).load_state_dict(states[1])
    newer = json.loads(states[1]["latentpipes"]) | {"version": 99}
    with pytest.raises(lp.StateError, match="version 99"):
        typical_case.loader().load_state_dict({"latentpipes": json.dumps(newer)})
    fewer, every = typical_case.loader(limit=SAMPLES - 1), typical_case.loader()
    next(iter(fewer))
    for loader, state in ((every, fewer.state_dict()), (fewer, states[1])):
        with pytest.raises(lp.StateError, match=r"number of samples\D+\d+\D+\d+"):
            loader.load_state_dict(state)
    every.load_state_dict(fewer.state_dict(), strict=False)
    assert_same(list(every), typical_case.run[0][steps : 2 * steps])


def test_added_renamed_and_removed_files_are_noticed(cases, tmp_path):
    case = cases["mochi_latents"]
    root, state = shutil.copytree(case.root, tmp_path / "data"), case.run[1][1]
    for path in list(root.rglob("clip_00003.*")):
        shutil.copy(path, path.with_name(f"new_{path.name}"))
    for removed, change in ((None, r"\b7\D+8\b"), (3, "other keys"), (4, r"\b7\D+6\b")):
        for path in list(root.rglob(f"clip_0000{removed}.*")):
            path.unlink()
        loader = case.loader(root)
        with pytest.raises(lp.StateError, match=change):
            loader.load_state_dict(state)
        loader.load_state_dict(state, strict=False)
        assert (loader.epoch, sum(len(batch["z_0"]) for batch in loader)) == (1, len(loader.pipe))


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.mark.release
def test_every_step_resumes_from_s3(case, s3, tmp_path):
    url, options = s3.upload(case.root)
    loader = case.loader(url, storage_options=options, cache_dir=tmp_path, num_workers=2)
    case.assert_resumes(loader)
    loader.close()


@pytest.mark.release
def test_a_run_moves_between_s3_the_web_and_a_local_copy(case, s3, caplog):
    batches, states, steps = case.run
    url, options = s3.upload(case.root)
    caplog.set_level("DEBUG", "latentpipes")
    with http_server(case.root, allow=lambda query, headers: query == "token=dummy-token") as web:
        on_web = web.url.replace("://", "://user:dummy-password@") + f"/{case.inner}?token=dummy-token"
        if not isinstance(case.recipe, str):  # these build their paths as text
            web.allow, on_web = None, on_web.partition("?")[0].rstrip("/")
        first = {"data_dir" if isinstance(case.recipe, str) else "root": on_web}
        loaders = [case.loader(url, storage_options=options), case.loader(**first), case.loader()]
        state = states[0]
        for done in range(steps + 1):
            loader = loaders[done % 3]
            loader.load_state_dict(state)
            assert_same(next(iter(loader)), batches[done])
            state = saved(loader.state_dict())
            assert state == states[done + 1]
    shown = [state, caplog.text, *((loader.pipe, loader.stats, loader.keys_at(0, 0)) for loader in loaders)]
    assert "dummy" not in repr(shown)


READERS = (
    "cogvideox_cache",
    "kohya_cache",
    "mds_latents",
    "mochi_latents",
    "precomputed",
    "repa_moments",
    "video_caption",
)


@pytest.mark.parametrize("name", READERS)
def test_an_outage_raises_whatever_on_error_says_and_the_run_resumes_after_it(name, cases, monkeypatch, caplog):
    """One layout for each reader whose files are too large to arrive at start. The next test covers rows."""
    case = cases[name]
    batches, states, steps = case.run
    monkeypatch.setattr(client, "PAUSES", (0.001,))
    with http_server(case.root) as web:
        url = web.url.replace("://", "://user:dummy-password@")
        loader = case.loader(url, on_error="replace", storage_options={"cookies": {"session": "dummy-cookie"}})
        loader.load_state_dict(states[1])
        web.fail(*[503] * 500)
        received = []
        with pytest.raises(lp.StorageError, match="503") as caught:
            for batch in loader:  # the first batches may have come with the headers
                received.append(batch)
        web.reset()
        assert_same([*received, *loader], batches[1:steps])
    assert loader.stats.replaced == 0
    assert "dummy" not in f"{caught.getrepr(style='no', chain=True)} {caught.value} {caplog.text}"


def test_s3_going_down_reaches_the_trainer_from_a_worker_without_credentials(tmp_path, monkeypatch, caplog):
    write_shard(tmp_path / "latents.safetensors", range(8), features=1, width=40_000)
    monkeypatch.setattr(client, "PAUSES", (0.001,))
    with s3_server() as server:
        url, options = server.upload(tmp_path)
        loader = lp.load_recipe(
            "latent_shards", data_dir=url, storage_options=options, on_error="replace", num_workers=1
        )
    before = loader.state_dict()
    with pytest.raises(lp.StorageError, match=r"latents\.safetensors") as caught:
        list(loader)
    assert (loader.epoch, loader.step, loader.stats.replaced) == (0, 0, 0)
    assert "dummy" not in f"{before} {caught.getrepr(style='no', chain=True)} {caught.value} {caplog.text}"
