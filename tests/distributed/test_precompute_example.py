"""From long clips with sound and two captions each to a trained model, through kills and growing data."""

import itertools
import os
import re
import shutil
import signal
from pathlib import Path

import torch

import latentpipes as lp
from tests.distributed.processes import needs
from tests.helpers import assert_same
from tests.precomputing.tools import stored

NAMES = ["video", "audio", "text"]


def example(command, folder, *, dies_at=None, **arguments):
    import precompute_and_train as script

    calls, encode = itertools.count(1), script.AutoencoderKLWan.encode

    def doomed(*args):
        if next(calls) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return encode(*args)

    script.AutoencoderKLWan.encode = doomed
    getattr(script, command)(Path(folder), **arguments)


def uninterrupted(folder):
    example("add", folder, count=6)
    example("encode", folder, num_workers=1)


def grow(folder):
    example("train", folder, steps=3)
    print("more data")
    example("add", folder, count=2)
    example("encode", folder, num_workers=0)
    example("train", folder, steps=60)


def visits(folder, dropout=0.0):
    pipe = lp.precomputed_rows([folder / name for name in NAMES], columns=["caption", "length"])
    loader = lp.Loader(pipe.dropout("text", dropout, constant="empty").select("*", "__key__"))
    return [batch for _ in range(8) for batch in loader]


@needs("diffusers")
def test_two_ranks_are_killed_three_finish_and_training_takes_in_more(launch, tmp_path):
    launch.start(uninterrupted, folder="whole").result()
    shutil.copytree(tmp_path / "whole/data", tmp_path / "run/data")
    for path in (tmp_path / "run/data").iterdir():
        os.utime(path, (0, 0))  # so that the ranks' shares are always the same
    options = {"command": "encode", "folder": "run", "num_workers": 0, "shard_seconds": 0}
    assert [rank.wait() for rank in launch.start_ranks(2, example, dies_at=2, **options)] == [-signal.SIGKILL] * 2
    assert len(stored(tmp_path / "run/video")) < 18
    launch.ranks(3, example, **options)

    # Clips of 16, 24 and 32 frames have the windows 9 + 5, 9 + 9 + 5 and 9 + 9 + 9 + 5.
    assert [len(stored(tmp_path / "run" / name)) for name in NAMES] == [18, 18, 6 * 2 + 1]
    assert_same(ours := visits(tmp_path / "run"), visits(tmp_path / "whole"))
    assert len({batch["mean"].sum().item() for batch in ours}) == 18
    assert len({batch["caption"][0] for batch in ours}) == 12
    for batch in ours:
        assert batch["mean"].shape[2] == (batch["length"] + 3) // 4
        assert batch["text"].shape[1] == len(batch["caption"][0]) + 1  # a token for each byte, and one for the end
        assert batch["has_audio"].item() == bool(int(batch["__key__"][0][:3]) % 3)
    assert len({batch["sound"].sum().item() for batch in ours if batch["has_audio"]}) == 14
    assert torch.cat([batch["text"] for batch in visits(tmp_path / "run", 1.0)]).unique(dim=0).shape == (1, 1, 16)

    (process := launch.start(grow, folder="run")).result()
    before, after = (re.findall(r"epoch (\d+), loss (.*): (.*)", part) for part in process.output.split("more data"))
    assert "video: 18 of 23 were stored; rank 0 added 5" in process.output and len(before) == 3
    first_epoch = [key for epoch, _, keys in before + after if epoch == "0" for key in keys.split()]
    assert sorted(first_epoch) == lp.precomputed_rows(tmp_path / "run/video").table["__key__"].to_pylist()
    losses = [float(loss) for _, loss, _ in before + after]
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
