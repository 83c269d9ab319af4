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
from torch.optim.optimizer import register_optimizer_step_post_hook

import latentpipes as lp
from tests.distributed.processes import ROOT, free_port, needs, needs_trainer_resume, until
from tests.helpers import assert_same, numbers

STEPS = 18  # three epochs of 44 samples, eight a step


def digests(batch):
    samples = zip(batch["latents"], batch["t"], batch["noise"], strict=True)
    return [[hashlib.sha1(x.numpy().tobytes()).hexdigest() for x in sample] for sample in samples]


def weights_of(optimizer):
    return torch.cat([weight.flatten() for group in optimizer.param_groups for weight in group["params"]]).tolist()


def run_example(name, arguments, **plan):
    watch(**plan)
    sys.argv = [name, *arguments]
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


def watch(record="seen", fate=None, at=None, victim=0):
    """Notes each step's samples and each update's weights. In its step `at`, rank `victim` meets its `fate`."""
    import toy

    rank, steps, forward, save = int(os.environ.get("RANK", 0)), [], toy.Denoiser.forward, torch.save

    def due(kind):
        return fate == kind and victim in (rank, "all") and len(steps) >= at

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

    def noting_update(optimizer, *_):
        with Path(f"{record}-updates.{rank}").open("a") as file:
            print(json.dumps([len(steps), weights_of(optimizer)]), file=file)

    toy.Denoiser.forward, torch.save = noting, half_saving
    register_optimizer_step_post_hook(noting_update)


def torchrun(arguments):
    from torch.distributed.run import main

    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    main(["--nproc-per-node=2", *address, "-m", __name__, json.dumps(arguments)])


def seen(launch, record, ranks=1):
    """For each step, the latent, timestep and noise of each sample of the global batch."""
    parts = [json.loads((launch.folder / f"{record}.{rank}").read_text()) for rank in range(ranks)]
    return [[sample for part in step for sample in part] for step in zip(*parts, strict=True)]


def updated(launch, record):
    """The weights after each optimizer step, by the number of batches taken until then."""
    return dict(map(json.loads, (launch.folder / f"{record}-updates.0").read_text().splitlines()))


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


BY_EPOCHS = [4, 8, 12, 16, 20, 24]  # the batches taken at each optimizer step; an epoch is two whole steps


@pytest.mark.parametrize(
    ("name", "ranks", "updates", "resumes"),
    [
        pytest.param("with_transformers", 1, BY_EPOCHS, [4, 8, 12], marks=needs_trainer_resume),
        ("with_diffusers_loop", 2, BY_EPOCHS, [4, 8, 12]),
        ("with_lightning", 1, BY_EPOCHS, [4, 8, 12]),
        ("with_forever", 1, [4, 8, 12, 16, 20], [4, 8, 12]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_killed_while_accumulating_it_makes_the_same_updates(launch, data, expected, name, ranks, updates, resumes):
    def plan(record, out):
        arguments = [data, f"--out={out}", "--save-every=1", "--workers=0"]
        return {"name": name, "record": record, "arguments": arguments, "environment": {"ACCELERATE_USE_CPU": "true"}}

    launch.ranks(ranks, run_example, **plan("whole", "whole"))
    batches, weights = seen(launch, "whole", ranks), updated(launch, "whole")
    samples = [sorted({tuple(sample) for step in run for sample in step}) for run in (batches, expected)]
    assert (batches[:STEPS] == expected if name == "with_forever" else samples[0] == samples[1]) and list(
        weights
    ) == updates
    for start, end in zip([0, *resumes], [*resumes, None], strict=True):
        fate = {} if end is None else {"fate": "kill", "victim": "all", "at": end - start + 2}  # a batch into a step
        processes = launch.start_ranks(ranks, run_example, **plan(f"from{start}", "killed"), **fate)
        assert [process.wait() == 0 for process in processes] == [end is None] * ranks, processes[0].output
        assert seen(launch, f"from{start}", ranks) == batches[start : end and end + 2]
        due = {count - start: value for count, value in weights.items() if start < count <= (end or updates[-1])}
        assert updated(launch, f"from{start}") == due


def train_on_ray(data, runs):
    import toy
    import with_ray

    def watched(config):  # Ray takes it to its workers
        import ray.train.torch

        from tests.distributed.test_examples import watch

        with pytest.raises(lp.RecipeError, match="prepare_data_loader fetches a batch ahead"):
            ray.train.torch.prepare_data_loader(lp.Loader(numbers(8).batch(2)))

        def report(*arguments, report=ray.train.report, **options):
            report(*arguments, **options)
            ray.train.get_all_reported_checkpoints()  # waits until Ray has noted it, which a kill could forestall

        ray.train.report = report
        os.chdir(folder)
        watch(**plan)
        with_ray.train(config)

    folder, failed = os.getcwd(), []
    with with_ray.local_cluster(cpus=2):
        from ray.train import TrainingFailedError

        print("started")
        for ranks, plan in runs:
            sys.argv = ["", data, "--save-every=1", f"--workers={ranks - 1}"]
            try:
                with_ray.fit(watched, toy.arguments("with_ray", "", ranks=ranks, accumulate=4))
            except TrainingFailedError:
                failed.append(plan["record"])
            print(f"ended {plan['record']}")
    return failed


@needs("ray")
@pytest.mark.release
def test_ray_train_goes_on_with_another_number_of_workers(launch, data, expected):
    import toy

    torch.manual_seed(0)
    model, loader, weights = toy.Denoiser(), toy.make_loader(toy.arguments("", ""), 1), {}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for count, batch in enumerate((batch for _ in range(3) for batch in loader), 1):
        (model(batch) / 4).backward()
        if count in (4, 6, 10, 12, 16, 18):  # four batches a step at most, and none from two epochs
            optimizer.step()
            optimizer.zero_grad()
            weights[count] = weights_of(optimizer)

    # It resumes at the first epoch's end, then within the second.
    runs = [(1, {"record": "from0", "fate": "kill", "at": 8}), (2, {"record": "from6", "fate": "kill", "at": 6})]
    # Ray's workers yield to every other process by default, and each helper that it starts imports torch.
    quick = {"RAY_worker_niceness": "0", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
    quick |= {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}
    driver = launch.start(train_on_ray, quick, data=data, runs=[*runs, (1, {"record": "from10"})])
    for stage in ("started", "ended from0", "ended from6"):
        driver.wait_for(stage)
    assert driver.result() == ["from0", "from6"]
    for ranks, start, end in [(1, 0, 6), (2, 6, 10), (1, 10, STEPS)]:
        assert seen(launch, f"from{start}", ranks) == expected[start : end + 2]
        due = {count - start: value for count, value in weights.items() if start < count <= end}
        torch.testing.assert_close(updated(launch, f"from{start}"), due, rtol=0, atol=1e-5)  # ranks sum in their order


@pytest.mark.parametrize(
    "name",
    [
        *("train_ddp", "with_dcp", "with_accelerate", "with_diffusers_loop", "with_lightning", "with_forever"),
        pytest.param("with_transformers", marks=needs("transformers")),
    ],
)
def test_it_runs_without_arguments(launch, name):
    launch.ranks(1, run_example, name=name, arguments=[])
    assert len(seen(launch, "seen")) == {
        "with_forever": 20,
        "with_diffusers_loop": 24,
        "with_lightning": 24,
        "with_transformers": 24,
    }.get(name, STEPS)
    assert any((launch.folder / "runs" / name).iterdir())


if __name__ == "__main__":
    run_example(**json.loads(sys.argv[1]))
