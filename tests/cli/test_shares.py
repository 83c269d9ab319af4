"""`run` tells what a mix's proportions come to in steps."""

import json
import re
from pathlib import Path

import pytest

MIX = """
stages:
  - mix:
      names: [videos, images]
      proportion: [7, 3]
      epoch_size: 100
      sources:
        - stages: [from_table: {rows: {tokens: [60, 60]}}]
        - stages: [from_table: {rows: {tokens: [2, 2]}}]
"""


def test_shares_of_samples_and_of_steps(cli):
    Path("mix.yaml").write_text(MIX + "  - batch: {by: tokens, budget: 60, cost: tokens}")
    (run,) = json.loads(cli("run", "mix.yaml", "--max-batches", 0, "--json").out)["runs"]
    assert run["steps"] == 71
    assert run["sources"] == [
        {"source": "videos", "samples": 70, "sample_share": 0.7, "step_share": pytest.approx(70 / 71)},
        {"source": "images", "samples": 30, "sample_share": 0.3, "step_share": pytest.approx(1 / 71)},
    ]
    assert re.search(r"images +30 +30.0% +1.4%", cli("run", "mix.yaml").out)
    assert re.search(r"images +30 +30.0% +17.6%", cli("run", "mix.yaml", "budget=4").out)


def test_a_pack_is_shared_by_tokens(cli):
    Path("mix.yaml").write_text(MIX + "  - pack: 120")
    assert re.search(rf"images +30 +30.0% +{60 / 4260:.1%}", cli("run", "mix.yaml").out)
