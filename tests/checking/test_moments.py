import numpy as np
import pytest
import torch

from latentpipes.tools.check.moments import BLOCK, Moments


@pytest.mark.parametrize("dim", [0, 1])
def test_every_block_of_a_large_tensor_counts(dim):
    values = np.random.default_rng(0).normal([[-1], [0], [2]], [[0.5], [1], [3]], (3, BLOCK // 2 + 5))
    moments = Moments.of(torch.from_numpy(values).movedim(0, dim), dim)
    assert moments.count == values.shape[1]
    assert np.allclose(moments.mean, values.mean(1), rtol=0, atol=1e-12)
    assert np.allclose(moments.std, values.std(1), rtol=0, atol=1e-12)
