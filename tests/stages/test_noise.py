"""The normal noise of `sample_latent` and `Rng.normal`."""

import hashlib
import math
import os
import subprocess
import sys
from statistics import NormalDist

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.tensors.noise import quantiles, tail
from tests.helpers import assert_same

LATENT = (1, 6, 5, 61, 67)  # three blocks, of which the last ends within a run


def standard(shape, samples=1):
    return lp.from_dataset([{"mean": torch.zeros(shape), "std": torch.ones(shape)}] * samples)


def latent_noise(shape):
    return standard(shape).sample_latent(std=True)[0]["latents"]


def digest(tensor):
    return hashlib.sha256(np.asarray(tensor).tobytes()).hexdigest()[:16]


def digests():
    return [digest(x) for x in (quantiles(), lp.Rng(7).normal([300_001]), latent_noise(LATENT))]


def test_the_bits_are_pinned_and_do_not_depend_on_vector_instructions():
    pinned = ["565098e626b413c6", "af8d3e6335b64e11", "cd4cdfaf2a3a8246"]
    assert digests() == pinned
    assert lp.Rng(7).normal([3]).tolist() == [-1.043454885482788, 0.3785361349582672, 0.6631290316581726]
    code = "from tests.stages.test_noise import digests; print(*digests())"
    plain = {"ATEN_CPU_CAPABILITY": "default", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA"}
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | plain, cwd=root, text=True).split()
        == pinned
    )


def test_no_value_is_near_a_rounding_boundary():
    """So every library that computes a quantile to 13 digits gives the same float32."""
    lower = np.array([NormalDist().inv_cdf((number + 0.5) / 2**16) for number in range(2**15)])
    cells = [(top, shift) for shift in range(48) for top in range(256 * bool(shift), 512)]
    tails = np.array([tail(top << shift) for top, shift in cells])
    beyond = [math.erfc(x / math.sqrt(2)) / 2 for x in tails]
    np.testing.assert_allclose(beyond, [(top + 0.5) * 2.0 ** (shift - 72) for top, shift in cells], rtol=1e-12)
    assert tails.max() > 9
    for exact, used in [(lower, quantiles()[::2]), (-lower, quantiles()[1::2]), (tails, tails.astype(np.float32))]:
        for error in (-1e-13, 1e-13):
            np.testing.assert_array_equal((exact * (1 + error)).astype(np.float32), used)


@pytest.mark.parametrize("draw", [lp.Rng(1).normal, latent_noise])
def test_moments_and_tails_are_those_of_a_normal_distribution(draw):
    values = draw((16, 1000, 1000)).numpy().ravel()
    some = values[::4].astype(np.float64)
    power = np.ones_like(some)
    for expected, variance in [(0, 1), (1, 2), (0, 15), (3, 96)]:
        power *= some
        assert abs(power.mean() - expected) < 4 * math.sqrt(variance / len(some))
    for bound in (0.1, 1, 2, 3, 4, 4.2, 4.4, 4.6):  # the table ends at 4.32
        expected = len(values) * NormalDist().cdf(-bound)
        for count in (np.count_nonzero(values > bound), np.count_nonzero(values < -bound)):
            assert abs(count - expected) < 4 * math.sqrt(expected)
    outermost = values[np.abs(values) > 4.17]
    assert len(np.unique(outermost)) > 0.75 * len(outermost)


def test_blocks_channels_samples_stages_and_epochs_are_independent():
    def twice(sample, rng):
        return sample | {"c": rng.normal(LATENT), "d": rng.normal(LATENT)}

    pipe = standard(LATENT, 2).select("*", m="mean", s="std").sample_latent(to="a", std=True)
    loader = lp.Loader(pipe.sample_latent("m", std="s", to="b").map(twice).batch(2))
    values = torch.cat([batch[name].flatten() for _ in range(2) for batch in loader for name in "abcd"]).double()
    for series in (values, (values**2 - 1) / math.sqrt(2)):
        # The correlation at every lag. One repeated run of 1,024 values in each channel would exceed the bound.
        lagged = torch.fft.irfft(torch.fft.rfft(series).abs() ** 2)[1:] / math.sqrt(len(series))
        assert lagged[: len(series) // 2 - 1].abs().max() < 6.5


def test_all_64_bits_of_the_key_count_and_other_draws_are_not_moved():
    assert len({digest(lp.Rng(1 << bit).normal([8])) for bit in range(64)}) == 64
    rng = lp.Rng(3)
    assert [rng.normal(shape).shape for shape in ([], [0, 2])] == [(), (0, 2)]
    assert rng.uniform() == lp.Rng(3).uniform()


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.to(memory_format=torch.channels_last_3d),
    "frames first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "cropped": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_noise_depends_on_no_layout_dtype_block_size_or_later_narrow(tmp_path, monkeypatch, layout, dtype):
    mean, std = torch.rand(2, *LATENT, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = std.float() * latent_noise(LATENT) + mean.float()
    halves = LAYOUTS[layout](torch.cat([mean, std], 1)).chunk(2, 1)
    torch.save(dict(zip(["mean", "std"], halves, strict=True)), tmp_path / "a.pt")
    pipe = lp.list_files(tmp_path).load_torch("path")
    for positions in (1, 3000, 8192, 1 << 20):
        monkeypatch.setattr("latentpipes.tensors.computed.LATENT_POSITIONS", positions)
        assert_same(pipe.sample_latent(std=True)[0]["latents"], expected)
    assert_same(pipe.sample_latent(std=True, dtype=None)[0]["latents"], expected.to(dtype))
    narrowed = pipe.sample_latent(std=True).narrow("latents", dim=2, start=1, length=3)
    assert_same(narrowed[0]["latents"], expected[:, :, 1:4])


@pytest.mark.parametrize("frame", [0, 2, 4])
@pytest.mark.parametrize(("field", "value"), [(0, math.nan), (6, -math.inf), (6, 1e3)])
def test_a_bad_value_in_any_block_is_found(tmp_path, frame, field, value):
    both = torch.zeros(1, 12, *LATENT[2:])
    both[0, field, frame, -1, -1] = value
    mean, logvar = both.to(torch.bfloat16, memory_format=torch.channels_last_3d).chunk(2, 1)
    torch.save({"mean": mean, "logvar": logvar}, tmp_path / "a.pt")
    pipe = lp.list_files(tmp_path).load_torch("path").check_finite(["mean", "logvar"]).sample_latent()
    with pytest.raises(lp.SampleError) as caught:
        lp.Loader(pipe.cast("bfloat16")).peek()
    assert caught.value.kind == "not_finite"
    assert caught.value.file.endswith("a.pt")
