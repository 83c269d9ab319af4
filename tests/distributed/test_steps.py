"""Optimizer steps and positions on real ranks."""

import hashlib
import json
import os
import runpy
import signal
import sys
from collections import defaultdict
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import latentpipes as lp
from tests.distributed import test_transformers
from tests.distributed.processes import ROOT, needs_trainer_resume, until
from tests.distributed.test_ranks import in_turn, pipe
from tests.helpers import numbers


def run_example(out, record, kill_in=None):
    """Record each batch. Rank 0 is killed in the second batch of the optimizer step `kill_in`."""
    import toy

    rank, forward, steps = int(os.environ.get("RANK", 0)), toy.Denoiser.forward, []

    def recording(self, batch):
        steps.append(int(batch["step"][0]))
        if rank == 0 and steps.count(kill_in) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        samples = zip(batch["latents"], batch["t"], batch["noise"], strict=True)
        digests = [[hashlib.sha1(x.numpy().tobytes()).hexdigest() for x in sample] for sample in samples]
        with Path(f"{record}.{rank}").open("a") as file:
            print(json.dumps([steps[-1], digests]), file=file)
        return forward(self, batch)

    toy.Denoiser.forward = recording
    sys.argv = ["train_steps.py", f"--out={out}", "--steps=16"]
    runpy.run_path(str(ROOT / "examples/train_steps.py"), run_name="__main__")


def test_the_example_killed_on_two_ranks_resumes_on_one_across_an_epochs_end(launch):
    def steps(record):
        found = defaultdict(list)
        for path in launch.folder.glob(f"{record}.*"):
            for step, batch in map(json.loads, path.read_text().splitlines()):
                found[step].append(batch)
        return {step: sorted(batches) for step, batches in found.items()}

    def checkpoint(out):
        return torch.load(launch.folder / out / "checkpoint.pt")

    def epoch(out):
        return json.loads(checkpoint(out)["data"]["latentpipes"])["epoch"]

    launch.ranks(1, run_example, out="whole", record="expected")
    ranks = launch.start_ranks(2, run_example, out="killed", record="before", kill_in=6)
    until(lambda: all([rank.ended() for rank in ranks]), "the ranks")  # noqa: C419
    assert (ranks[0].code, epoch("killed")) == (-signal.SIGKILL, 0), ranks[0].output
    launch.ranks(1, run_example, out="killed", record="after")
    assert epoch("killed") == 1

    expected, before = steps("expected"), steps("before")
    assert {len(batch) for step in expected.values() for batch in step} >= {1, 4}
    assert [before[step] for step in range(6)] == [expected[step] for step in range(6)]
    assert steps("after") == {step: expected[step] for step in range(4, 16)}
    torch.testing.assert_close(checkpoint("killed")["model"], checkpoint("whole")["model"], atol=1e-4, rtol=0)


def at_different_positions():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    moves = [
        lambda loader: loader.seek(3),
        lambda loader: loader.seek(len(loader) - 1),
        lambda loader: loader.set_epoch(1),
        lambda loader: next(iter(loader)),
    ]
    for number, move in enumerate(moves * 2):
        accumulate = 1 if move is moves[-1] else 2  # with 2, that move makes its own rank raise
        loader, first = lp.Loader(pipe(), seed=number, accumulate=accumulate), number // len(moves)
        if rank == 0:
            move(loader)
        if rank == first:
            in_turn(rank, first, lambda: list(loader))  # noqa: B023
        else:
            with pytest.raises(lp.StateError, match=f"different positions: rank {rank} .* rank {first} .*every rank"):
                in_turn(rank, first, lambda: list(loader))  # noqa: B023
    dist.destroy_process_group()


def test_ranks_at_different_positions_raise(launch):
    launch.ranks(2, at_different_positions)


def at_the_same_position():
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def work(seed):
        train, in_order = lp.Loader(pipe(), seed=seed), lp.Loader(numbers(24).batch(2), seed=seed)
        validation = lp.Loader(pipe(), seed=seed, fixed_epoch=0)
        if rank == 0:
            train.peek(), next(iter(train)), list(islice(in_order, 3)), list(validation)
        train.seek(2)
        if rank == 0:
            list(islice(train, 2))  # a pass that is interrupted on one rank, as by a worker's death
        for _ in range(2):
            list(train), list(in_order), list(validation)
        return train.epoch

    assert [in_turn(rank, first, lambda: work(first)) for first in (0, 1)] == [2, 2]  # noqa: B023
    dist.destroy_process_group()


def test_one_rank_may_inspect_a_batch_validate_or_iterate_again_by_itself(launch):
    launch.ranks(2, at_the_same_position)


def with_trainer(accumulate, resume=None):
    loader = test_transformers.train_loader(2, samples=22, accumulate=accumulate)
    options = {"gradient_accumulation_steps": accumulate, "out": "resumed" if resume else "out"}
    with pytest.raises(lp.RecipeError, match=f"accumulate={accumulate}.*gradient_accumulation_steps=3"):
        test_transformers.train(loader)
    return [batches for batches, *_ in test_transformers.train(loader, resume, **options)]


@pytest.mark.release
@needs_trainer_resume
def test_the_trainer_trades_ranks_for_accumulation(launch):
    first, second = launch.ranks(2, with_trainer, accumulate=2, environment={"ACCELERATE_TORCH_DEVICE": "cpu"})
    (alone,) = launch.ranks(1, with_trainer, accumulate=4, resume="out/checkpoint-2")
    assert list(map(sorted, alone)) == [sorted(a + b) for a, b in zip(first[2:], second[2:], strict=True)]
