"""The sample stages against plain torch."""

import collections
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from tests.helpers import assert_same, numbers
from tests.stages.tools import column, loaded, manifest, randn, saved, whole

MEAN, SPREAD = randn(1, 4, 5, 6, dtype=torch.bfloat16), randn(1, 4, 5, 6, seed=1, dtype=torch.bfloat16)


def one(**fields):
    return lp.from_dataset([fields])


def noise(shape):
    """What the first sample draws for `latents`."""
    return one(mean=torch.zeros(shape), std=torch.ones(shape)).sample_latent(std=True)[0]["latents"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("a.b", {"a.b": 0}),
        (["e10", "e2"], {"e10": 2, "e2": 1}),
        ("e*", {"e2": 1, "e10": 2}),
        ({"x": "list.1", "y": "a.c", "z": "e1?", "w": "by_number.7"}, {"x": 4, "y": 3, "z": 2, "w": 5}),
    ],
)
def test_keys(tmp_path, keys, expected):
    t = torch.arange(6)
    content = {"a.b": t[0], "e10": t[2], "e2": t[1], "a": {"b": t[5], "c": t[3]}, "list": [None, t[4]]}
    sample = saved(tmp_path, [content | {"by_number": {7: t[5]}}], "pt").load_torch("path", keys).drop("path")[0]
    assert [(name, value.item()) for name, value in sample.items()] == list(expected.items())


@pytest.mark.parametrize(
    ("keys", "cause"),
    [("maen", "no key 'maen'. Did you mean 'mean'"), ("mean.0", "tensor.* no keys"), ({"x": "*"}, "give one")],
)
def test_a_missing_key_names_file_sample_and_stage(tmp_path, keys, cause):
    with pytest.raises(lp.SampleError, match=cause) as caught:
        whole(saved(tmp_path, [{"mean": MEAN, "logvar": SPREAD}]).load_safetensors("path", keys))
    error, name = caught.value, "000.safetensors"
    assert (error.file, error.key, error.stage) == (str(tmp_path / name), name, "load_safetensors(path)")
    assert error.kind == "missing_key"


def test_a_glob_may_match_nothing_unless_all_do(tmp_path):
    files = saved(tmp_path, [{"mean": MEAN}])
    assert set(files.load_safetensors("path", ["mean", "extra*"])[0]) == {"path", "mean"}
    with pytest.raises(lp.SampleError, match=r"000\.safetensors: it has no key 'extra\*'"):
        files.load_safetensors("path", "extra*")[0]


def test_a_file_that_lacks_a_later_stage_s_field_is_named(tmp_path):
    pipe = loaded(tmp_path, [{"mean": MEAN, "logvar": SPREAD}, {"mean": MEAN}]).sample_latent()
    for read in (whole, list):
        with pytest.raises(lp.PipeError, match=r"'logvar'.*001\.safetensors"):
            read(pipe)


def test_a_bare_tensor_replaces_its_path_and_slices_apply(tmp_path):
    pipe = saved(tmp_path, [MEAN], "pt")
    assert_same(pipe.load_torch("path")[0], {"path": MEAN})
    assert_same(pipe.load_torch("path", to="x", slice={"dim": 2, "start": 1, "length": 2})[0]["x"], MEAN[:, :, 1:3])
    with pytest.raises(lp.RecipeError, match="loaded twice"):
        pipe.load_torch("path").load_torch("path")[0]


def test_numpy_files(tmp_path):
    array = np.asfortranarray(np.arange(12, dtype=">i2").reshape(3, 4))
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", x=array, y=array.T)
    expected = torch.arange(12, dtype=torch.int16).view(3, 4)
    assert_same(lp.list_files(tmp_path, "*.npy").load_numpy("path")[0], {"path": expected})
    archive = lp.list_files(tmp_path, "*.npz")
    assert_same(archive.load_numpy("path", {"z": "y"}).drop("path")[0], {"z": expected.T})
    with pytest.raises(lp.SampleError, match="There are: x, y"):
        archive.load_numpy("path", "other")[0]


def test_rows_by_a_manifest_s_column(tmp_path):
    save_file({"x": randn(4, 3)}, tmp_path / "s.safetensors")
    text = "file,at\ns.safetensors,3\ns.safetensors,0\ns.safetensors,4\n"
    pipe = manifest(tmp_path, text, paths="file").load_safetensors("file", "x", row="at")
    assert_same(whole(pipe.take(2))["x"], randn(4, 3)[[3, 0]])
    with pytest.raises(lp.SampleError, match=r"s\.safetensors: row 4 is out of range"):
        whole(pipe)


@pytest.mark.parametrize(
    ("arguments", "std"),
    [
        ({}, (SPREAD.float() * 0.5).exp()),
        ({"clamp": (-1, 0.5)}, (SPREAD.float().clamp(-1, 0.5) * 0.5).exp()),
        ({"std": "logvar"}, SPREAD.float()),
        ({"moments": "both"}, (SPREAD.float() * 0.5).exp()),
        ({"moments": "last", "dim": -1, "std": True}, SPREAD.float()),
        ({"mode": True}, 0),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", None])
def test_sample_latent(tmp_path, arguments, std, dtype):
    both = {"both": torch.cat([MEAN, SPREAD], 1), "last": torch.cat([MEAN, SPREAD], -1)}
    sample = loaded(tmp_path, [{"mean": MEAN, "logvar": SPREAD} | both]).sample_latent(**arguments, dtype=dtype)[0]
    expected = MEAN.float() + std * noise(MEAN.shape)
    assert_same(sample["latents"], expected if dtype else expected.bfloat16())
    assert len(sample) == (4 if "moments" in arguments else 3)


def test_noise_is_standard_normal_and_fresh():
    pipe = lp.from_dataset([{"mean": torch.zeros(20_000), "logvar": torch.zeros(20_000)}] * 2).sample_latent().batch(2)
    loaders = [lp.Loader(pipe, seed=seed) for seed in (0, 1)]
    draws = torch.cat([loader.batch_at(epoch, 0)["latents"] for loader in loaders for epoch in (0, 1)])
    assert draws.mean().abs() < 0.01 and (draws.cov() - torch.eye(8)).abs().max() < 0.04


def test_noise_does_not_depend_on_other_stages():
    start = lp.from_dataset([{name: torch.ones(3) for name in ("mean", "logvar", "a", "b", "c")}] * 20)
    plain = whole(start.sample_latent().dropout("a", 0.5))
    busy = start.dropout("b", 0.5).dropout("a", 0).map(lambda x, rng: x | {"u": rng.uniform()}).dropout("a", 0.5)
    busy = whole(busy.choose(["c", "c"], "c").sample_latent("c", "u2", to="z", mode=True).sample_latent())
    assert_same([busy["latents"], busy["a"]], [plain["latents"], plain["a"]])
    assert not torch.equal(busy["a"], busy["b"])
    assert whole(start.dropout("a", 0.5).dropout("a", 0.5))["a"].sum() < plain["a"].sum()


def test_normalize(tmp_path):
    mean, std = randn(1, 4, 1, 1), randn(1, 4, 1, 1, seed=1).abs()
    pipe, expected = loaded(tmp_path / "data", [{"x": MEAN}]), (MEAN.float() - mean) / std * 0.18215
    torch.save({"mean": mean, "std": std}, tmp_path / "s.pt")
    save_file({"mean": mean, "std": std}, tmp_path / "s.safetensors")
    np.savez(tmp_path / "s.npz", mean=mean.numpy(), std=std.numpy())
    (tmp_path / "s.json").write_text(json.dumps({"mean": mean.tolist(), "std": std.flatten().tolist()}))
    given = [{"mean": mean, "std": std.flatten().numpy()}, *({"stats_file": path} for path in tmp_path.glob("s.*"))]
    for arguments in given:
        assert_same(pipe.normalize("x", **arguments, scale=0.18215)[0]["x"], expected)
    assert_same(pipe.normalize("x", range(6), dim=-1, dtype=None)[0]["x"], (MEAN - torch.arange(6.0)).bfloat16())
    pixels = np.array([0, 255], np.uint8)
    assert_same(one(x=pixels).normalize("x", 127.5, 127.5, dtype=None)[0]["x"], torch.tensor([-1.0, 1.0]))
    torch.save({"mean": mean}, tmp_path / "s.pt")
    with pytest.raises(lp.RecipeError, match=r"s\.pt: .*'std'"):
        pipe.normalize("x", stats_file=tmp_path / "s.pt")[0]


@pytest.mark.parametrize(
    ("arguments", "part"),
    [({"start": 2}, slice(2, 5)), ({"start": -3}, slice(6, 9)), ({"start": "center", "step": 2}, slice(2, 7, 2))],
)
def test_narrow(tmp_path, arguments, part):
    for pipe in (loaded(tmp_path, [{"x": randn(2, 9)}]), one(x=randn(2, 9))):
        assert_same(pipe.narrow("x", dim=-1, length=3, **arguments)[0]["x"], randn(2, 9)[:, part])


def test_a_random_window_is_shared_and_reaches_both_ends():
    pipe = lp.from_dataset([{"a": torch.arange(6), "b": torch.arange(7)}] * 60)
    batch = whole(pipe.narrow(["a", "b"], dim=0, length=2, step=2, start="random"))
    assert_same(batch["a"], batch["b"])
    assert set(map(tuple, batch["a"].tolist())) == {(0, 2), (1, 3), (2, 4), (3, 5)}


@pytest.mark.parametrize(
    ("chain", "cause"),
    [
        (lambda pipe: pipe.narrow("x", dim=1, length=6, start="random"), "out of range"),
        (lambda pipe: pipe.narrow("x", dim=1, length=2, start=4), "out of range"),
        (lambda pipe: pipe.narrow("x", dim=1, length=2, start=-6), "out of range"),
        (lambda pipe: pipe.narrow("x", dim=2, length=1), "no dimension 2"),
        (lambda pipe: pipe.sample_latent(moments="x"), "cannot be halved"),
        (lambda pipe: pipe.sample_latent("x", "y"), "must match"),
        (lambda pipe: pipe.normalize("x", [1, 2]), "for 2 channels"),
        (lambda pipe: pipe.check_finite(), "y holds 1 NaN and 1 Inf"),
    ],
)
def test_values_that_do_not_fit_name_the_file(tmp_path, chain, cause):
    pipe = loaded(tmp_path, [{"x": randn(3, 5), "y": torch.tensor([torch.nan, -torch.inf, 0])}])
    with pytest.raises(lp.SampleError, match=rf"000\.safetensors: .*{cause}"):
        whole(chain(pipe))


def test_check_finite():
    assert whole(one(x=torch.full((9,), 6e4).half(), n=1, text="a").check_finite())["x"].shape == (1, 9)
    for bad in (np.float32("nan"), {"a": float("inf")}, [torch.tensor(torch.nan).to(torch.float8_e4m3fn)]):
        assert one(x=bad, y=0.5).check_finite("y")[0]["y"] == 0.5
        with pytest.raises(lp.SampleError, match="NaN"):
            one(x=bad).check_finite()[0]


def test_dropout_takes_fields_together_at_its_rate():
    sample = {"x": [torch.ones(2)], "mask": torch.ones(2, dtype=bool), "text": "cat", "n": 3}
    batch = whole(lp.from_dataset([sample] * 1000).dropout(["x", "m*", "text", "n"], 0.3, value=0))
    kept = batch["mask"][:, 0]
    assert 650 < kept.sum() < 750
    assert_same([batch["x"][0][:, 1], batch["n"]], [kept.float(), kept * 3])
    assert batch["text"] == ["cat" if keep else "" for keep in kept]


def test_dropout_to_a_value():
    for label in (3, np.int64(3), np.array(3), torch.tensor(3)):
        assert_same(whole(one(x=label).dropout("x", 1, 1000))["x"], torch.tensor([1000]))
        with pytest.raises(lp.RecipeError, match="dropout"):
            one(x=label).dropout("x", 1, 0.5)[0]
    with pytest.raises(lp.RecipeError, match="use file="):
        one(x=torch.ones(1)).dropout("x", 1, "empty.pt")[0]
    assert one(x="cat").dropout("x", 1, "<none>")[0] == {"x": "<none>"}
    with pytest.raises(lp.RecipeError, match=r"does not fit torch\.uint8"):
        one(x=torch.ones(1, dtype=torch.uint8)).dropout("x", 1, 1000)[0]


def test_choose():
    batch = whole(lp.from_dataset([{"a": 0, "b": 1, "c": 2}] * 1000).choose(["a", "b", "c"], "x", [3, 0, 1]))
    counts = batch.pop("x").bincount().tolist()
    assert not batch and 700 < counts[0] < 800 and counts[1] == 0


def test_cast():
    pipe = one(x=randn(9), n=torch.arange(2), nested={"y": [randn(9)]}, text="a")
    half = randn(9).half()
    assert_same(pipe.cast("torch.float16")[0], {"x": half, "n": torch.arange(2), "nested": {"y": [half]}, "text": "a"})
    assert_same(pipe.cast({"n": torch.bool, "x": None}).select(("x", "n"))[0], (randn(9), torch.tensor([False, True])))


@pytest.mark.parametrize(
    "cast", [lambda pipe, dtype: pipe.cast(dtype), lambda pipe, dtype: pipe.to_device(None, dtype)]
)
def test_a_named_dtype_makes_tensors_of_numerals_and_lists(cast):
    pipe = lp.from_dataset([{"label": "007", "score": "1e-1", "tokens": [1, 2], "text": "cat"}] * 2)
    batch = whole(cast(pipe.drop("text"), {"label": "int64", "score": "float32", "tokens": "int32"}))
    tokens = torch.tensor([[1, 2]] * 2, dtype=torch.int32)
    assert_same(batch, {"label": torch.tensor([7, 7]), "score": torch.tensor([0.1, 0.1]), "tokens": tokens})
    with pytest.raises(lp.SampleError, match="'cat' is no number"):
        whole(cast(pipe, {"text": "int64"}))
    for wrong in (cast(pipe, {"lable": "int64"}), cast(pipe.select(("label",)), {"label": "int64"})):
        with pytest.raises(lp.RecipeError, match="no field 'la"):
            whole(wrong)


def test_nested_arrays_are_tensors_to_every_stage():
    pipe, ones = lp.from_dataset([({"y": np.ones(9)}, [np.ones(9)])]), torch.ones(1, 9, dtype=torch.float64)
    assert_same(whole(pipe), ({"y": ones}, [ones]))
    assert_same(whole(pipe.cast("float16")), ({"y": ones.half()}, [ones.half()]))


def test_arranging_fields():
    pipe = one(a=1, e10=2, e2=3)
    assert pipe.select("e*", b="a")[0] == pipe.select("e*", {"b": "a"})[0] == {"e2": 3, "e10": 2, "b": 1}
    assert pipe.select(("a", ["e*"], {"k": ("e2",)}, ["none*"]))[0] == (1, [3, 2], {"k": (3,)}, [])
    assert pipe.select({"tuple": ["a", "e2"]})[0] == (1, 3)
    assert pipe.drop(["e*", "none*"])[0] == {"a": 1}
    assert pipe.rename(r"^e(\d+)", r"f\1")[0] == {"a": 1, "f10": 2, "f2": 3}
    assert one(x=MEAN).shape_of("x", "size", {"c": 1, "w": -1})[0]["size"] == {"c": 4, "w": 6}
    for wrong, message in [
        (pipe.select("e3"), "no field 'e3'"),
        (pipe.drop("e11"), "Did you mean 'e10'"),
        (pipe.select(x="e*"), "must match one field"),
        (pipe.rename(r"\d"), "two fields would be 'e'"),
        (pipe.select(("a",)).select("a"), "no longer a dict"),
        (pipe.select(("a",)).rename("^", "x"), "no longer a dict"),
        (pipe.map(lambda sample: {1: 2}).select("*"), "must be text"),
        (pipe.map(lambda sample: None), "returned None"),
    ]:
        with pytest.raises(lp.RecipeError, match=message):
            wrong[0]


@dataclass(frozen=True)
class Jitter(lp.SampleStage):
    width: float

    def __call__(self, sample, rng):
        draws = [rng.uniform(-self.width, self.width), rng.integers(10**9), rng.numpy.random(), rng.normal([]).item()]
        return sample | {"draws": torch.tensor([*draws, torch.rand((), generator=rng.generator)], dtype=torch.float64)}


class Total(lp.BatchStage):
    def __call__(self, batch):
        return batch["id"].sum()


def test_users_stages_and_functions():
    pipe = numbers(5).then(Jitter(0.1))
    draws = whole(pipe)["draws"]
    assert_same(draws, torch.stack(column(pipe, "draws")))
    assert draws.unique().numel() == 25 and draws[:, 0].abs().max() < 0.1
    assert whole(pipe.map("math:factorial", "id").then(Total())) == 1 + 1 + 2 + 6 + 24
    assert_same(whole(pipe.map(lambda sample: collections.UserDict(n=sample["id"]))), {"n": torch.arange(5)})
    with pytest.raises(lp.RecipeError, match="some samples are dicts"):
        whole(pipe.map(lambda sample: sample if sample["id"] else (1, 2)))


def test_a_user_s_error_keeps_its_type_and_names_stage_and_sample():
    with pytest.raises(ZeroDivisionError) as caught:
        whole(numbers(5).map(lambda n: 1 / (n - 3), "id"))
    assert "map(<lambda>)" in caught.value.__notes__[0] and "#3" in caught.value.__notes__[1]
