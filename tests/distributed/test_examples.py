"""The training examples, stopped and resumed as a cluster does it."""

import hashlib
import json
import os
import random
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.distributed.processes import ROOT, free_port, until
from tests.helpers import assert_same

STEPS = 18  # three epochs of 44 samples, eight a step


def digests(batch):
    samples = zip(batch["latents"], batch["t"], batch["noise"], strict=True)
    return [[hashlib.sha1(x.numpy().tobytes()).hexdigest() for x in sample] for sample in samples]


def run_example(name, arguments, record="seen", fate=None, at=None, victim=0):
    """Runs it unchanged, noting each step's samples. In its step `at`, rank `victim` meets its `fate`."""
    import toy

    rank, steps, forward, save = int(os.environ.get("RANK", 0)), [], toy.Denoiser.forward, torch.save

    def due(kind):
        return (fate, rank) == (kind, victim) and len(steps) >= at

    def noting(self, batch):
        steps.append(digests(batch))
        size = Path(f"{record}.{rank}").write_text(json.dumps(steps))
        if due("kill") or due("terminate"):
            until(lambda: all(path.stat().st_size >= size for path in Path().glob(f"{record}.*")), "the other rank")
            os.killpg(0, signal.SIGTERM) if fate == "terminate" else os.kill(os.getpid(), signal.SIGKILL)
        return forward(self, batch)

    def half_saving(content, file, **options):
        save(content, file, **options)
        if due("kill while saving"):
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    toy.Denoiser.forward, torch.save = noting, half_saving
    sys.argv = [name, *arguments]
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


def torchrun(arguments):
    from torch.distributed.run import main

    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    main(["--nproc-per-node=2", *address, "-m", __name__, json.dumps(arguments)])


def seen(launch, record, ranks=1):
    """For each step, the latent, timestep and noise of each sample of the global batch."""
    parts = [json.loads((launch.folder / f"{record}.{rank}").read_text()) for rank in range(ranks)]
    return [[sample for part in step for sample in part] for step in zip(*parts, strict=True)]


@pytest.fixture
def data(dataset):
    return str(dataset("repa_moments", 44))


@pytest.fixture
def expected(data, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["", data, "--workers=0"])
    import toy

    loader = toy.make_loader(toy.arguments("", ""), 1)
    steps = [digests(batch) for _ in range(3) for batch in loader]
    assert len(steps) == STEPS
    assert [len({sample[field] for step in steps for sample in step}) for field in range(3)] == [3 * 44] * 3
    return steps


def test_sigkill_at_random_steps_ends_in_the_same_weights(launch, data):
    def arguments(out, workers):
        return [data, f"--out={out}", f"--workers={workers}", "--save-every=2"]

    def step():
        state = json.loads(torch.load(launch.folder / "killed/checkpoint.pt")["data"]["latentpipes"])
        return 6 * state["epoch"] + state["step"]

    launch.ranks(2, run_example, name="train_ddp", arguments=arguments("whole", 0))
    chance, reached = random.Random(0), [0]
    for fate, workers, victim in [("kill", 2, 1), ("kill while saving", 0, 0), ("kill", 1, 0)]:
        plan = {"fate": fate, "at": chance.randint(4, 6), "victim": victim}
        ranks = launch.start_ranks(2, run_example, name="train_ddp", arguments=arguments("killed", workers), **plan)
        assert ranks[victim].wait() == -signal.SIGKILL, ranks[victim].output
        assert ranks[1 - victim].wait() != 0
        reached.append(step())
    assert reached == sorted(set(reached)) and reached[-1] < STEPS
    launch.ranks(2, run_example, name="train_ddp", arguments=arguments("killed", 2))
    assert len(seen(launch, "seen", 2)) == STEPS - reached[-1]
    killed, whole = (torch.load(launch.folder / f"{out}/checkpoint.pt") for out in ("killed", "whole"))
    assert_same(killed, whole)


def test_a_preempted_torchrun_job_goes_on_in_one_process_with_the_same_samples_and_noise(launch, data, expected):
    plan = {"name": "train_ddp", "arguments": [data], "record": "two", "fate": "terminate", "at": 9, "victim": 1}
    launch.start(torchrun, arguments=plan).result()
    launch.ranks(1, run_example, name="train_ddp", arguments=[data, "--workers=2"], record="one")
    assert seen(launch, "two", 2) == expected[:9]
    assert seen(launch, "one") == expected[9:]


@pytest.mark.parametrize("name", ["with_dcp", "with_accelerate"])
def test_saved_on_two_ranks_and_loaded_on_one(launch, data, expected, name):
    plan = {"fate": "kill", "at": 11, "record": "two", "environment": {"ACCELERATE_USE_CPU": "true"}}
    ranks = launch.start_ranks(2, run_example, name=name, arguments=[data], **plan)
    assert [rank.wait() != 0 for rank in ranks] == [True, True] and ranks[0].code == -signal.SIGKILL, ranks[0].output
    launch.ranks(1, run_example, name=name, arguments=[data], record="one")
    assert seen(launch, "two", 2) == expected[:11]
    assert seen(launch, "one") == expected[10:]  # saved after step 4 of the second epoch


def test_the_lightning_example_resumes(launch, data, expected):
    assert launch.start(run_example, name="with_lightning", arguments=[data], fate="kill", at=10).wait() < 0
    launch.ranks(1, run_example, name="with_lightning", arguments=[data])
    assert seen(launch, "seen") == expected[8:]


@pytest.mark.parametrize("name", ["train_ddp", "with_dcp", "with_accelerate", "with_lightning"])
def test_it_runs_without_arguments(launch, name):
    launch.ranks(1, run_example, name=name, arguments=[])
    assert len(seen(launch, "seen")) == STEPS and any((launch.folder / "runs" / name).iterdir())


if __name__ == "__main__":
    run_example(**json.loads(sys.argv[1]))
