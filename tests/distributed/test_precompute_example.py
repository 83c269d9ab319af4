"""From clips and images to a trained model, through kills and growing data."""

import itertools
import os
import re
import shutil
import signal
from pathlib import Path

import latentpipes as lp
from tests.distributed.processes import needs
from tests.helpers import assert_same
from tests.precomputing.tools import read, stored


def example(command, folder, *, dies_at=None, **arguments):
    import precompute_and_train as script

    calls, forward = itertools.count(1), script.VideoEncoder.forward

    def doomed(self, batch):
        if next(calls) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(self, batch)

    script.VideoEncoder.forward = doomed
    getattr(script, command)(Path(folder), **arguments)


def uninterrupted(folder):
    example("add", folder, count=18)
    example("encode", folder, num_workers=1)


def grow(folder):
    example("train", folder, steps=3)
    print("more data")
    example("add", folder, count=6)
    example("encode", folder, num_workers=0)
    example("train", folder, steps=60)


@needs("diffusers")
def test_two_ranks_are_killed_three_finish_and_training_takes_in_more(launch, tmp_path):
    launch.start(uninterrupted, folder="whole").result()
    shutil.copytree(tmp_path / "whole/data", tmp_path / "run/data")
    assert {path.suffix for path in (tmp_path / "run/data").iterdir()} == {".mp4", ".png", ".txt"}
    for path in (tmp_path / "run/data").iterdir():
        os.utime(path, (0, 0))  # so that the ranks' shares are always the same
    options = {"command": "encode", "folder": "run", "num_workers": 0, "shard_seconds": 0}
    assert [rank.wait() for rank in launch.start_ranks(2, example, dies_at=3, **options)] == [-signal.SIGKILL] * 2
    assert 2 <= len(stored(tmp_path / "run/video")) < 18
    launch.ranks(3, example, **options)

    ours, whole = (read([tmp_path / name / "video", tmp_path / name / "text"]) for name in ("run", "whole"))
    assert len(stored(tmp_path / "run/video")) == len(whole) == 18 and list(ours) == list(whole)
    assert_same(ours, whole)
    assert len({sample["mean"].sum().item() for sample in ours.values()}) > 12
    assert {tuple(sample["mean"].shape) for sample in ours.values()} >= {(4, 1, 4, 6), (4, 2, 6, 4), (4, 3, 4, 6)}

    (process := launch.start(grow, folder="run")).result()
    before, after = (re.findall(r"epoch (\d+), loss (.*): (.*)", part) for part in process.output.split("more data"))
    assert "video: 18 of 24 were stored; rank 0 added 6" in process.output and len(before) == 3
    first_epoch = [key for epoch, _, keys in before + after if epoch == "0" for key in keys.split()]
    assert sorted(first_epoch) == lp.precomputed_rows(tmp_path / "run/video").table["__key__"].to_pylist()
    losses = [float(loss) for _, loss, _ in before + after]
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
