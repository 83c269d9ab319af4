"""What happens before the trainer asks, and on which thread."""

import threading
import time
from itertools import islice

import pytest
import torch

import latentpipes as lp
from latentpipes.execute import devices
from tests.distributed.processes import until
from tests.helpers import assert_same, ids, numbers


def test_pinning_runs_ahead_on_a_thread_and_users_stages_stay_on_the_trainer_s(monkeypatch):
    pinned, seen = [], []
    monkeypatch.setattr(devices, "pin", lambda batch: pinned.append(threading.current_thread()) or batch)
    pipe = numbers(8).pin().map(lambda x: seen.append((threading.current_thread(), torch.is_grad_enabled())) or x)
    loader = lp.Loader(pipe, num_workers=1)
    with torch.no_grad():
        next(iter(loader))
    until(lambda: len(pinned) == 3, "two batches to be ready")
    assert threading.current_thread() not in pinned and seen == [(threading.current_thread(), False)]
    assert (loader.step, loader.stats.steps) == (1, 1) and loader.stats.wait_seconds > 0
    assert ids(lp.Loader(numbers(4), num_workers=2)) == [0, 1, 2, 3]  # forked while that thread lives
    assert ids(loader) == list(range(8))
    loader.close()
    assert not any(thread.is_alive() for thread in pinned)


def test_workers_are_on_the_next_epoch_before_it_is_asked_for_and_make_nothing_twice(tmp_path):
    def note(sample):
        with open(tmp_path / "made", "a") as file:
            file.write(f"{sample['noise'][0].item()}\n")
        return sample

    def made():
        return (tmp_path / "made").read_text().split()

    loader, plain = lp.Loader(numbers(4).map(note).shuffle(), num_workers=1), lp.Loader(numbers(4).shuffle())
    assert_same(list(loader), list(plain))
    until(lambda: len(made()) == 8, "the second epoch")
    assert_same([list(islice(loader, 1)), list(loader)], [list(islice(plain, 1)), list(plain)])
    loader.close()
    assert len(set(made())) == len(made())


def test_a_jump_drops_what_was_ready_and_an_error_waits_for_its_batch(monkeypatch):
    def pin(batch):
        if batch["id"].item() == 3:
            raise OSError("no pinned memory")
        return batch

    monkeypatch.setattr(devices, "pin", pin)
    loader, got = lp.Loader(numbers(6).pin(), num_workers=2), []
    with pytest.raises(OSError, match="no pinned memory"):
        for batch in loader:
            got += ids([batch])
    assert (got, loader.step) == ([0, 1, 2], 3)
    loader.seek(4)
    assert ids(loader) == [4, 5]


def test_the_timeout_counts_only_while_the_trainer_waits(tmp_path):
    def slow(sample):
        if sample["id"] == 1:
            until((tmp_path / "go").exists, "the trainer")
        return sample

    loader = lp.Loader(numbers(2).map(slow), num_workers=1, timeout=60)
    next(batches := iter(loader))
    loader._driver._executor.options.timeout = 1
    time.sleep(1.2)
    (tmp_path / "go").touch()
    assert ids(batches) == [1]


def test_forever_runs_through_epochs_and_resumes():
    plain, loader, resumed = (lp.Loader(numbers(5).shuffle().batch(2), num_workers=count) for count in (0, 1, 0))
    expected = [batch for _ in range(3) for batch in plain]
    assert_same(list(islice(loader.forever(), 3)), expected[:3])
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)  # which makes one pass empty
    assert_same(list(islice(resumed.forever(), 6)), expected[3:])
    assert not hasattr(loader.forever(), "__len__")


@pytest.mark.parametrize(
    ("option", "stage"),
    {
        "batch_size": "batch",
        "shuffle": "shuffle",
        "sampler": "shuffle",
        "collate_fn": "collate",
        "pin_memory": "pin",
        "drop_last": "batch",
    }.items(),
)
def test_an_option_of_torch_s_loader_names_its_stage(option, stage):
    with pytest.raises(lp.RecipeError, match=rf"no {option}: use pipe\.{stage}\("):
        lp.Loader(numbers(2), **{option: 1})


@pytest.mark.parametrize(
    ("variable", "current", "contexts", "expected"),
    [
        ("LOCAL_RANK", None, [], 3),
        ("SLURM_LOCALID", None, [], 3),
        ("OMPI_COMM_WORLD_LOCAL_RANK", None, [], 3),
        ("NO_LAUNCHER", None, [], 0),
        ("LOCAL_RANK", 2, [2], 2),  # set_device(2)
        ("LOCAL_RANK", 0, [0], 0),  # set_device(0)
        ("LOCAL_RANK", 0, [], 3),  # it has only asked for a device's properties
        ("LOCAL_RANK", 0, [0, 3], 3),  # it moved its model without set_device
    ],
)
def test_the_choice_of_auto_given_what_torch_reports(variable, current, contexts, expected, monkeypatch):
    monkeypatch.setenv(variable, "7")
    monkeypatch.setattr(devices, "accelerator", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", contexts.__contains__, raising=False)
    assert devices.resolve("auto") == torch.device("cuda", expected)
