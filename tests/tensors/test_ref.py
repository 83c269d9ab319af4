"""References against torch's own views of the same bytes."""

import math
import random

import pytest
import torch

from latentpipes.storage import MemoryFile, Storage
from latentpipes.tensors.lazy import fill
from latentpipes.tensors.ref import Ref
from latentpipes.tensors.scratch import BLOCK, scratch
from tests.helpers import assert_same
from tests.stages.tools import metered, randn

DTYPES = [torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]


def file_of(flat, offset):
    return MemoryFile("memory", b"\xff" * offset + flat.view(torch.uint8).numpy().tobytes())


def random_view(rng):
    """A tensor with any strides, and a reference to it at any alignment."""
    shape = tuple(rng.choice([0, 1, 1, 2, 2, 3, 3, 5, 7]) for _ in range(rng.randrange(5)))
    strides = tuple(rng.choice([0, 1, 1, 2, 3, 7, 21, 150, 700]) for _ in shape)
    skip, offset = rng.randrange(9), rng.randrange(9)
    count = skip + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    flat = (randn(count, seed=rng.randrange(99)) * 20).abs().to(rng.choice(DTYPES))
    ref = Ref(file_of(flat, offset), offset, flat.dtype, ()).restrided(skip, shape, strides)
    return flat.as_strided(shape, strides, skip), ref


@pytest.mark.parametrize("seed", range(4))
def test_any_view_slice_row_and_cast(seed):
    rng = random.Random(seed)
    for _ in range(300):
        tensor, ref = random_view(rng)
        for dim in rng.choices(range(tensor.dim()), k=rng.randrange(3)) if tensor.dim() else ():
            start, step = rng.randrange(tensor.shape[dim] or 1), rng.randint(1, 3)
            tensor = tensor[(slice(None),) * dim + (slice(start, rng.randint(start, 8), step),)]
            ref = ref.narrow(dim, start, tensor.shape[dim], step)
        assert_same(ref.tensor(), tensor)
        out = torch.empty((2, *tensor.shape), dtype=rng.choice(DTYPES))
        fill([ref, ref], out)
        assert_same(out, torch.stack([tensor, tensor]).to(out.dtype))
        if tensor.dim() and len(tensor):
            row = rng.randrange(len(tensor))
            assert_same(ref.row_getter()(row).tensor(), tensor[row])


def test_ranges_are_exactly_what_is_read(tmp_path):
    """Remote storage fetches `ranges` ahead, so a read outside them would wait."""
    rng = random.Random(0)
    for number in range(100):
        tensor, ref = random_view(rng)
        data = bytearray(ref.file.size)
        for _, offset, length in ref.ranges():
            data[offset : offset + length] = ref.file.read(offset, length)
        (tmp_path / str(number)).write_bytes(data)
        ref.file = Storage().open(str(tmp_path / str(number)))
        with metered() as read:
            assert_same(ref.tensor(), tensor)
        assert read.bytes == sum(length for _, _, length in ref.ranges())


@pytest.mark.parametrize("count", [1, BLOCK // 3, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 5])
def test_casts_on_both_sides_of_the_block(count):
    flat = randn(4 * count)
    refs = [Ref(file_of(flat, 3), 3 + 4 * count * row, flat.dtype, (count,)) for row in (2, 0, 3, 3, 1)]
    out = torch.empty(5, count, dtype=torch.bfloat16)
    fill(refs, out)
    assert_same(out, flat.view(4, count)[[2, 0, 3, 3, 1]].bfloat16())


def test_references_and_tensors_of_any_dtype_fill_one_batch():
    a, b = randn(6), randn(6, seed=1, dtype=torch.float16)
    values = [Ref(file_of(a, 0), 0, a.dtype, (6,)), b, Ref(file_of(b, 1), 1, b.dtype, (6,)), a.clone().requires_grad_()]
    out = torch.empty(4, 6, dtype=torch.float64)
    fill(values, out)
    assert_same(out, torch.stack([x.double() for x in (a, b, b, a)]))
    assert not out.requires_grad


def test_nested_scratch_blocks_do_not_overlap():
    for shape in [(3,), (1000, 3), (5,)]:
        with scratch(shape, torch.float32) as outer, scratch(shape, torch.float32) as inner:
            outer.fill_(1), inner.fill_(2)
            assert outer.sum() == math.prod(shape)
