"""A report knows which version of a shard its rows belong to."""

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_a_report_does_not_apply_to_a_shard_that_was_written_again(tmp_path):
    def pipe(values):
        save_file({"x": torch.tensor(values)[:, None]}, tmp_path / "0.safetensors")
        return lp.safetensors_rows(tmp_path).load_safetensors("shard")

    lp.check(pipe([0, torch.nan, 2]), num_workers=0).write(report := tmp_path / "bad.jsonl")
    assert [sample["x"].item() for sample in pipe([0, torch.nan, 2]).exclude(report)] == [0, 2]
    assert [sample["x"].item() for sample in pipe([0.0, 2.0]).exclude(report)] == [0, 2]
