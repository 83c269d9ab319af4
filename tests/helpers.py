"""What many tests share."""

import torch

import latentpipes as lp


def assert_same(actual, expected, where="batch"):
    """The same structure, dtypes, shapes and bits."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), f"{where} is a {type(actual)}"
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        bits = [x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in (actual, expected)]
        assert torch.equal(*bits), f"{where} has other values"
    elif isinstance(expected, dict):
        assert isinstance(actual, dict) and set(actual) == set(expected), f"{where}: {list(actual)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, tuple if isinstance(expected, tuple) else list), f"{where} is a {type(actual)}"
        assert len(actual) == len(expected), f"{where} has {len(actual)} items, not {len(expected)}"
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            assert_same(got, wanted, f"{where}[{index}]")
    else:
        assert actual == expected, f"{where}: {actual!r} != {expected!r}"


def with_noise(sample, rng):
    return sample | {"noise": rng.normal([3])}


def numbers(count, first=0):
    """A pipe without files: `id` counts from `first`, and `noise` is the sample's own."""
    return lp.from_dataset(range(first, first + count), to="id").map(with_noise)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]
