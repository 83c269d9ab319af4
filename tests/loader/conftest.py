import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp


@pytest.fixture
def files(tmp_path):
    """files(count) is a pipe over files whose tensor `x` is full of the sample's `id`."""

    def make(count, width=lambda number: 4):
        for number in range(count):
            tensors = {"x": torch.full([width(number)], float(number)), "id": torch.tensor(number)}
            save_file(tensors, tmp_path / f"{number:03}.safetensors")
        return lp.list_files(tmp_path).load_safetensors("path")

    return make
