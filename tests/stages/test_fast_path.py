"""Deferred reads and block arithmetic change no bit, and read only what is wanted."""

import contextlib

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from latentpipes.tensors.scratch import BLOCK
from tests.helpers import assert_same
from tests.stages.tools import column, loaded, metered, randn, saved, whole


def identity(sample):
    return sample


def moments(shape, layout, seed):
    both = randn(shape[0], 2 * shape[1], *shape[2:], seed=seed, dtype=torch.bfloat16)
    mean, logvar = (both.to(memory_format=torch.channels_last) if layout == "interleaved" else both).chunk(2, 1)
    if layout == "apart":
        mean, logvar = mean.clone(), logvar.float()
    elif layout == "expanded":
        logvar = logvar[:, :, :1, :1].expand(shape)
    return {"logvar": logvar, "mean": mean, "text": randn(shape[2], shape[3], 2, seed=seed)}


STEPS = [
    lambda pipe: pipe.sample_latent(clamp=(-2, 1), dtype="float16"),
    lambda pipe: pipe.normalize("latents", [0.1, 0.2, 0.3], 0.7, scale=1.3, dim=1),
    lambda pipe: pipe.narrow("text", dim=1, length=3, step=2, start="random"),
    lambda pipe: pipe.dropout("text", 0.5, 0.1),
    lambda pipe: pipe.cast({"text": "float16"}),
    lambda pipe: pipe.cast("bfloat16"),
]


def chained(pipe, between=lambda pipe: pipe):
    for step in STEPS:
        pipe = step(between(pipe))
    return pipe


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


@pytest.mark.parametrize("layout", ["interleaved", "halves", "apart", "expanded"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 3, 1, 5),
        (2, 3, 7, 11),
        (1, 3, 101, 211),
        (1, 3, BLOCK // 700, 101),  # two samples to a block
        (1, 3, BLOCK // 300 + 9, 101),  # two blocks to a sample
    ],
)
def test_every_route_gives_the_same_bits(tmp_path, shape, layout):
    start = loaded(tmp_path, [moments(shape, layout, seed) for seed in range(4)], "pt")
    pipe = chained(start)
    expected = torch.utils.data.default_collate(list(pipe))
    assert_same(whole(chained(start, lambda pipe: pipe.map(identity))), expected)
    for size, threads in [(3, 1), (4, 2)]:
        with setting(torch.set_num_threads, threads, torch.get_num_threads()):
            batches = list(lp.Loader(pipe.batch(size)))
        assert_same({name: torch.cat([batch[name] for batch in batches]) for name in expected}, expected)


def test_a_folded_cast_rounds_as_a_later_one_does(tmp_path):
    pipe = loaded(tmp_path, [{"x": randn(999, dtype=torch.float64), "n": torch.arange(3)}] * 2).cast("float16")
    expected = {"x": randn(999, dtype=torch.float64).half().bfloat16().expand(2, -1), "n": torch.arange(3).expand(2, 3)}
    assert_same(whole(pipe.to_device("cpu", "bf16")), expected)
    assert_same(whole(pipe.collate().map(identity).to_device("cpu", "bf16")), expected)


MODES = {
    "inference": torch.inference_mode,
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "bfloat16": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "meta": lambda: setting(torch.set_default_device, "meta", None),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_trainer_s_global_settings_change_nothing(tmp_path, mode):
    start = loaded(tmp_path, [moments((1, 3, 4, 5), "interleaved", seed) | {"n": 0.1} for seed in range(4)], "pt")
    torch.save(moments((1, 3, 4, 5), "apart", 9) | {"n": 1}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)

    def batches():
        pipe = chained(start).check_finite().batch(2).collate({"text": "pad"}).pin().to_device("cpu", "float16")
        return [lp.Loader(pipe).peek(), pipe[0]]

    with MODES[mode]():
        result = batches()
    assert_same(result, batches())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_a_pass_under_the_trainer_s_global_settings(tmp_path, mode, workers):
    pipe = chained(loaded(tmp_path, [moments((1, 3, 4, 5), "apart", seed) for seed in range(4)], "pt")).batch(2)
    loader = lp.Loader(pipe, num_workers=workers, fixed_epoch=0)
    with MODES[mode]():
        first = list(loader)
    assert_same([first, list(loader)], [list(lp.Loader(pipe))] * 2)
    loader.close()


@pytest.fixture
def shard(tmp_path):
    tensors = {name: randn(8, 4, 16, 256, seed=seed) for seed, name in enumerate("abc")}
    save_file(tensors, tmp_path / "shard.safetensors")
    return lp.safetensors_rows(tmp_path).load_safetensors("shard"), tensors["a"][0].nbytes


@pytest.mark.parametrize(
    ("chain", "rows"),
    [
        (lambda pipe: pipe, 3),
        (lambda pipe: pipe.select("a"), 1),
        (lambda pipe: pipe.select("a", again={"nested": ["a"]}), 1),
        (lambda pipe: pipe.drop("b"), 2),
        (lambda pipe: pipe.choose(["a", "b", "c"], "x"), 1),
        (lambda pipe: pipe.dropout(["a", "b"], 1), 1),
        (lambda pipe: pipe.narrow(["a", "b", "c"], dim=1, length=4, start="random"), 3 / 4),
        (lambda pipe: pipe.select("a").narrow("a", dim=1, length=2, step=8), 1 / 8),
        (lambda pipe: pipe.sample_latent("a", "b", mode=True).select("latents"), 1),
        (lambda pipe: pipe.sample_latent(moments="a", mode=True).select("latents"), 1 / 2),
        (lambda pipe: pipe.shape_of("a", "size", {"width": -1}).select("size"), 0),
        (lambda pipe: pipe.map(identity, "a").cast("bf16").select("a"), 1),
    ],
)
def test_only_the_wanted_bytes_are_read(shard, chain, rows):
    pipe, row_bytes = shard
    loader = lp.Loader(chain(pipe).take(5).batch(5))
    with metered() as read:
        loader.peek()
    assert read.bytes == 5 * rows * row_bytes


def test_interleaved_moments_are_read_once(tmp_path):
    sample = moments((1, 4, 512, 512), "interleaved", 0)
    pipe = saved(tmp_path, [sample], "pt").load_torch("path", ["mean", "logvar"]).sample_latent()
    with metered() as read:
        whole(pipe)
    assert 1 <= read.bytes / (2 * sample["mean"].nbytes) < 1.1


@pytest.mark.parametrize("old_format", [False, True])
def test_samples_of_one_file_can_be_changed_in_place(tmp_path, old_format):
    torch.save({"x": torch.ones(2), "tags": []}, tmp_path / "a.pt", _use_new_zipfile_serialization=not old_format)
    (tmp_path / "list.csv").write_text("file,n\na.pt,1\na.pt,2\n")

    def in_place(sample):
        sample["tags"].append(sample["n"])
        return {"x": sample["x"].mul_(2), "tags": sample["tags"]}

    pipe = lp.read_manifest(tmp_path / "list.csv", paths="file").load_torch("file").map(in_place)
    for _ in range(2):
        assert_same(whole(pipe), {"x": torch.full((2, 2), 2.0), "tags": [["1"], ["2"]]})
    assert column(pipe, "tags") == [["1"], ["2"]]


@pytest.mark.parametrize("shape", [(3, 5, 7), (5, 67, 41, 53)])
def test_no_bit_depends_on_the_machine_s_cache(tmp_path, monkeypatch, shape):
    for number in range(3):
        mean, logvar = torch.randn(2, *shape, generator=torch.Generator().manual_seed(number)).bfloat16()
        torch.save({"mean": mean.mT.contiguous().mT, "logvar": logvar, "x": logvar.float()}, tmp_path / f"{number}.pt")
    pipe = lp.list_files(tmp_path).load_torch("path").sample_latent(to="z").normalize("z", scale=0.7)
    batches = []
    for block in (1 << 19, 1 << 18, 1 << 17, 100):
        for module in ("ref", "computed"):
            monkeypatch.setattr(f"latentpipes.tensors.{module}.BLOCK", block)
        batches.append(lp.Loader(pipe.cast({"x": "float16"}).batch(3)).peek())
        assert_same(batches[-1], batches[0])
