"""NaN, Inf and overflow make a bad sample."""

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp

from .tools import loaded, metered, randn, whole

LARGE = (3, 600_000)  # several blocks


def with_value(value, shape=(4, 3, 3), dtype=torch.float32):
    tensor = torch.zeros(shape, dtype=dtype)
    tensor.view(-1)[-2] = value
    return tensor


def bad_sample(pipe):
    with pytest.raises(lp.SampleError) as caught:
        whole(pipe)
    assert caught.value.kind == "not_finite"
    return caught.value


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2])
def test_check_finite_finds_each_value_in_each_dtype(tmp_path, value, dtype):
    info = torch.finfo(dtype)
    good = torch.tensor([info.min, info.max, -0.0], dtype=torch.float64).to(dtype)
    pipe = loaded(tmp_path, [{"z": good}, {"z": with_value(value, (3,)).to(dtype)}]).check_finite("z")
    assert torch.equal(pipe[0]["z"].double(), good.double())
    assert bad_sample(pipe).file.endswith("001.safetensors")


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_tensor_is_checked_to_its_end_and_read_once(tmp_path, dtype, transposed):
    values = [x.T if transposed else x for x in (randn(*LARGE), with_value(torch.nan, LARGE))]
    pipe = loaded(tmp_path, [{"z": x} for x in values], "pt").check_finite("z").cast(dtype)
    with metered() as reading:
        batch = whole(pipe.take(1))
    assert torch.equal(batch["z"][0], values[0].to(batch["z"].dtype)) and reading.bytes < 1.1 * values[0].nbytes
    assert "001.pt: z holds 1 NaN and 0 Inf among 1,800,000" in str(bad_sample(pipe))


def test_check_finite_reads_only_what_reaches_the_batch(tmp_path):
    pipe = loaded(tmp_path, [{"z": with_value(torch.nan, LARGE)}]).check_finite("z")
    with metered() as reading:
        whole(pipe.narrow("z", dim=0, start=0, length=1))
    assert reading.bytes < 4 * 700_000
    bad_sample(pipe.narrow("z", dim=0, start=2, length=1))


def test_rows_of_shards_are_checked_block_by_block(tmp_path):
    latents = randn(12, 100_000)
    latents[7, -1] = torch.inf
    for number, part in enumerate(latents.chunk(2)):
        save_file({"latents": part, "labels": torch.arange(6) + 6 * number}, tmp_path / f"latents_{number}.safetensors")
    loader = lp.load_recipe("latent_shards", data_dir=tmp_path, batch_size=12, on_error="replace")
    [(found, labels, _)] = loader
    assert torch.equal(found, latents[labels]) and 7 not in labels and loader.stats.replaced == 1
    error = bad_sample(lp.recipes.latent_shards(tmp_path))
    assert error.key == "latents_1.safetensors#1"
    assert whole(lp.recipes.latent_shards(tmp_path).check_finite(False))[0].isinf().sum() == 1
    assert lp.load_recipe("latent_shards", data_dir=tmp_path, batch_size=12, check_finite=False).peek()[0].isinf().any()
    assert [(x.kind, x.key) for x in lp.check("latent_shards", data_dir=tmp_path, num_workers=0).problems] == [
        ("not_finite", error.key)
    ]


@pytest.mark.parametrize(
    "chain",
    [
        lambda pipe: pipe.sample_latent(to="z"),
        lambda pipe: pipe.normalize("logvar", scale=1e35).select(z="logvar"),
        lambda pipe: pipe.normalize("logvar", scale=2, dtype="float16").select(z="logvar"),
        lambda pipe: pipe.select(z="logvar").cast("float16"),
        lambda pipe: pipe.select(z="logvar").to_device("cpu", "float16"),
        lambda pipe: pipe.select(z="logvar").collate("pad", pad_dim=1, pad_to=4).to_device("cpu", "float16"),
    ],
)
def test_a_result_that_is_not_finite_is_a_bad_sample_until_the_pipe_opts_out(tmp_path, chain):
    pipe = chain(loaded(tmp_path, [{"mean": with_value(0), "logvar": with_value(x)} for x in (1, 1e5)]))
    assert bad_sample(pipe).file.endswith("001.safetensors")
    assert lp.Loader(pipe.batch(2), on_error="replace").peek()["z"].isfinite().all()
    assert [(x.kind, x.key) for x in lp.check(pipe, num_workers=0).problems] == [("not_finite", "001.safetensors")]
    assert whole(pipe.check_finite(False))["z"].isinf().any()


def test_the_opt_out_reaches_single_samples_and_leaves_a_check_that_the_user_wrote(tmp_path):
    pipe = loaded(tmp_path, [{"z": with_value(torch.nan)}]).check_finite(False).normalize("z", scale=2)
    assert pipe[0]["z"].isnan().any()
    bad_sample(pipe.check_finite("z"))


@pytest.mark.parametrize(
    ("value", "fits", "dtype"),
    [(65520.0, 65519.0, "float16"), (-1e39, -1e38, "bfloat16"), (500.0, 448.0, "float8_e4m3fn"), (256, 255, "uint8")],
)
def test_any_narrower_range_is_checked(value, fits, dtype):
    stored = torch.float64 if isinstance(value, float) else torch.int64
    for collate in (lambda pipe: pipe, lambda pipe: pipe.collate().map(lambda batch: batch)):
        good, bad = (collate(lp.from_dataset([{"x": with_value(x, dtype=stored)}])) for x in (fits, value))
        assert whole(good.cast({"x": dtype}))["x"].double().abs().max().item() == pytest.approx(abs(fits), rel=0.01)
        assert f"overflows {dtype}" in str(bad_sample(bad.cast({"x": dtype})))
        whole(bad.cast({"x": dtype}).check_finite(False))


def test_a_stored_inf_is_no_overflow(tmp_path):
    bias = with_value(-torch.inf)
    pipe = loaded(tmp_path, [{"bias": bias}, {"bias": bias + with_value(1e5).flip(0)}]).cast("float16")
    assert torch.equal(whole(pipe.take(1))["bias"][0], bias.half())
    assert "001.safetensors: bias holds 100000" in str(bad_sample(pipe))


def test_a_recipe_s_glob_skips_fields_where_inf_has_a_meaning(tmp_path):
    sample = {"attention_bias": with_value(-torch.inf), "score": torch.tensor(torch.nan), "z": with_value(0)}
    pipe = loaded(tmp_path, [sample, sample | {"z": with_value(torch.nan)}]).check_finite(automatic=True)
    assert "001.safetensors: z holds" in str(bad_sample(pipe))
