"""What holds for all recipes: the common options, chaining, mixing, and bad input."""

import gc
import inspect
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

import latentpipes as lp
from latentpipes.core.rows import Rows
from latentpipes.execute.devices import accelerator
from tests.helpers import assert_same
from tests.recipes.tools import RECIPES, all_keys, every_recipe, root_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

SMALL = {
    "image_caption": {"resolution": 32, "bucket_step": 8},
    "video_caption": {"num_frames": 2, "resolution": 16},
    "audio_caption": {"seconds": 0.6, "random_start": False},
}
MAIN = {  # the first floating-point field, where it is not `latents`
    "audio_caption": "audio",
    "automodel_cache": "video_latents",
    "cogvideox_cache": "encoded_videos",
    "diffsynth_cache": "input_latents",
    "fastvideo_parquet": "vae_latent",
    "i2v_flow": "encoded_video",
    "image_caption": "pixel_values",
    "mochi_latents": "z_0",
    "video_caption": "video",
    "webdataset_latents": "npy",
}
PAIRED = [
    "audio_caption",
    "automodel_cache",
    "cogvideox_cache",
    "i2v_flow",
    "image_caption",
    "kohya_cache",
    "ltx_precomputed",
    "mochi_latents",
    "musubi_cache",
    "video_caption",
    "wan_tensors",
]


@pytest.fixture
def load(name, dataset):
    def load(data_dir=None, **options):
        options = {"shuffle": False, "batch_size": 2} | SMALL.get(name, {}) | options
        return lp.load_recipe(name, data_dir=data_dir or dataset(name), **options)

    return load


def main(name, batch):
    return batch[0] if isinstance(batch, tuple) else batch[MAIN.get(name, "latents")]


@every_recipe
def test_the_docstring_has_layout_batch_and_every_param(name):
    recipe = getattr(lp.recipes, name)
    text = inspect.getdoc(recipe)
    assert re.findall(r"^(\w+):$", text, re.M) == ["Layout", "Batch", "Params"]
    assert re.findall(r"^    (\w+): ", text.partition("Params:")[2], re.M) == list(inspect.signature(recipe).parameters)


@every_recipe
def test_split_and_limit(name, load):
    every = all_keys(load(batch_size=1))
    train, val = (all_keys(load(split=side, val_fraction=0.5, seed=len(side))) for side in ("train", "val"))
    assert train and val and sorted(train + val) == sorted(every) and len(set(every)) == 10
    in_buckets = name in ("automodel_cache", "image_caption", "kohya_cache", "ltx_precomputed", "musubi_cache")
    assert sorted(all_keys(load(limit=3))) == sorted(every if in_buckets else every[:3])[:3]
    assert len(all_keys(load(split="train", val_fraction=0.5, limit=1))) == 1


@every_recipe
def test_dtype_and_device(name, load):
    exact = load(dtype="float32").peek()

    def half(tensor):
        return tensor.half() if tensor.dtype == torch.float32 else tensor  # plain numbers, such as fps, stay float64

    assert_same(load(dtype="float16", device="cpu").peek(), tree_map_only(torch.Tensor, half, exact))
    stored, by_field = load(dtype=None).peek(), load(dtype={MAIN.get(name, "latents"): torch.float16}).peek()
    assert_same(main(name, by_field), main(name, exact).half())
    changed = [
        a
        for a, b in zip(tree_leaves(by_field), tree_leaves(stored), strict=True)
        if torch.is_tensor(a) and a.dtype != b.dtype
    ]
    assert len(changed) == 1
    with pytest.raises(lp.RecipeError, match="'nothing'"):
        load(dtype={"nothing": "float16"}).peek()
    if accelerator() is None:
        assert_same(load(dtype=None, device="auto").peek(), stored)
        with pytest.raises(lp.PipeError, match="cuda"):
            load(device="cuda").peek()


@every_recipe
def test_extra_stages_run_on_samples_before_the_cast(name, load):
    field = MAIN.get(name, "latents")
    stages = [{"normalize": {"fields": field, "scale": 0.3}}, "check_finite", lambda sample: sample]
    expected = (main(name, load(dtype="float32").peek()) * 0.3).bfloat16()
    assert_same(main(name, load(extra_stages=stages, dtype="bfloat16").peek()), expected)


@every_recipe
def test_a_recipe_chains_on_and_runs_under_a_stock_loader(name, dataset):
    pipe = getattr(lp.recipes, name)(dataset(name), **SMALL.get(name, {})).take(3)
    ours = lp.Loader(pipe.map(lambda sample: sample).batch(3).collate().map(lambda batch: [batch])).peek()
    assert_same(ours, [lp.Loader(pipe.batch(3)).peek()])

    def stock(pipe, **options):
        torch.manual_seed(0)
        return list(DataLoader(pipe.samples(), **options))

    samples = stock(pipe, batch_size=None, collate_fn=lambda sample: sample)
    in_worker = stock(pipe, batch_size=None, num_workers=1, collate_fn=lambda sample: sample)
    if name in ("mochi_latents", "repa_moments"):  # they draw their latents, from each process's own seed
        assert [main(name, x).shape for x in in_worker] == [main(name, pipe[row]).shape for row in range(3)]
    else:
        assert_same(in_worker, [pipe[row] for row in range(3)])
    pipe = pipe.select("vae_latent") if name == "fastvideo_parquet" else pipe  # only our collate pads its text
    (batch,) = stock(pipe.take(2), batch_size=2)
    assert_same(main(name, tuple(batch) if isinstance(batch, list) else batch)[1], main(name, samples[1]))


def test_all_recipes_mix(dataset):
    pipes = [getattr(lp.recipes, name)(dataset(name), **SMALL.get(name, {})).take(2) for name in RECIPES]
    loader = lp.Loader(lp.mix(pipes).batch(2, by="stream").shuffle(), num_workers=1)
    sources = [loader.keys_at(0, step)[0].source for step in range(len(loader))]
    assert sorted(sources) == list(range(len(RECIPES)))

    def outline(batch):
        return [(leaf.shape, leaf.dtype) for leaf in tree_leaves(batch) if torch.is_tensor(leaf)]

    for source, batch in zip(sources, loader, strict=True):
        assert outline(batch) == outline(lp.Loader(pipes[source].batch(2)).peek())


def test_recipes_mix_in_yaml_and_each_keeps_its_buckets(dataset, tmp_path):
    (tmp_path / "mix.yaml").write_text(f"""
        stages:
          - mix:
              repeat: [1, 2]
              sources:
                - {{recipe: musubi_cache, data_dir: {dataset("musubi_cache")}}}
                - {{recipe: mds_latents, data_dir: {dataset("mds_latents")}, limit: 3, dtype: float16}}
        batch_size: 10
    """)
    batches = [(batch["latents"].shape, batch["latents"].dtype) for batch in lp.load_recipe(tmp_path / "mix.yaml")]
    assert sorted(batches) == [
        ((2, 16, 3, 12, 8), torch.bfloat16),
        ((6, 16, 3, 8, 12), torch.float16),
        ((8, 16, 3, 8, 12), torch.bfloat16),
    ]


@every_recipe
def test_nothing_is_written_into_the_dataset(name, load, copy_of):
    before = snapshot(root := root_of(name, data_dir := copy_of(name)))
    assert list(load(data_dir, shuffle=True, limit=4))
    assert snapshot(root) == before


def files_of(loader, step):
    return [Path(file.partition("::")[0]) for file in loader.keys_at(0, step)[0].files.values()]


@pytest.mark.parametrize("name", PAIRED)
def test_a_missing_sidecar_raises_at_start_or_is_dropped_and_counted(name, load, copy_of):
    data_dir = copy_of(name)
    (sidecar := files_of(load(data_dir), 0)[-1]).unlink()
    named = re.sub(r"\d{4}x\d{4}_flux", "<width>x<height>_flux", sidecar.name)  # only the lost name had the size
    with pytest.raises(lp.SampleError, match=f"{re.escape(named)}.*missing='drop'"):
        load(data_dir)
    loader, lost = load(data_dir, missing="drop"), 2 if name == "musubi_cache" else 1  # two stretches share a text
    assert (loader.stats.missing, len(all_keys(loader))) == (lost, 10 - lost)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
DAMAGE = {
    "empty": (lambda data: b"", "empty|0 bytes"),
    "truncated": (lambda data: data[: len(data) // 3], "truncated|cut|damaged"),
    "text": (lambda data: b"<html>Access denied</html>" * 40, "not a|HTML|web page|truncated|bytes"),
    "lfs": (lambda data: LFS, "Git LFS"),
}


@every_recipe
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_with_the_cause(name, damage, load, copy_of):
    data_dir, (spoil, cause) = copy_of(name), DAMAGE[damage]
    for path in set(files_of(load(data_dir), 0)):
        if path.suffix == ".txt":  # any text is a caption
            continue
        good = path.read_bytes()
        path.write_bytes(spoil(good))
        with pytest.raises(lp.SampleError) as caught:
            load(data_dir).peek()
        assert path.name in str(caught.value) and re.search(cause, caught.value.cause), caught.value
        path.write_bytes(good)


@pytest.mark.parametrize(
    "name", ["mochi_latents", "wan_tensors", "i2v_flow", "cogvideox_cache", "latent_shards", "musubi_cache"]
)
def test_a_missing_key_is_named(name, load, copy_of):
    data_dir = copy_of(name)
    path = files_of(load(data_dir), 0)[0]
    (save_file if path.suffix == ".safetensors" else torch.save)({"other": torch.ones(1)}, path)
    with pytest.raises(lp.SampleError, match=f"{re.escape(path.name)}: it has no (key|tensor) '") as caught:
        load(data_dir).peek()
    assert caught.value.kind == "missing_key"


def test_a_header_is_checked_against_the_files_size(tmp_path):
    header = b'{"latents":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,4000000000000]}}'
    for data in (len(header).to_bytes(8, "little") + header, (1 << 50).to_bytes(8, "little") + header):
        (tmp_path / "latents.safetensors").write_bytes(data)
        with pytest.raises(lp.SampleError, match=r"latents\.safetensors"):
            lp.load_recipe("latent_shards", data_dir=tmp_path)


@every_recipe
@pytest.mark.parametrize("folder", ["empty", "absent"])
def test_a_folder_without_data_is_named(name, folder, load, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(lp.PipeError, match=re.escape(str(tmp_path / folder))) as caught:
        load(tmp_path / folder)
    assert "leave the sample out" not in str(caught.value)


@every_recipe
def test_sample_data_follows_its_seed_and_fills_only_a_new_folder(name, load, tmp_path):
    first, again, other = (lp.synthesize(name, tmp_path / str(n), 1, seed) for n, seed in enumerate([0, 0, 1]))
    assert_same(load(first).peek(), load(again).peek())
    assert not torch.equal(main(name, load(first).peek()), main(name, load(other).peek()))
    with pytest.raises(lp.RecipeError, match=re.escape(str(tmp_path))):
        lp.synthesize(name, tmp_path)


@every_recipe
def test_an_epoch_and_a_check_leave_no_tensor_to_the_cycle_collector(load):
    """Large trainers switch it off."""
    loader = load(num_workers=0)
    list(loader)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert sum(1 for _ in loader) == len(loader)
        assert lp.check(loader.pipe, num_workers=0).ok
        gc.collect()
        assert not {type(x) for x in gc.garbage} & {torch.Tensor, Rows}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
