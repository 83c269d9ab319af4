"""Ranks that share a check."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import latentpipes as lp


def pipe(folder):
    return lp.list_files(folder, "*.pt").load_torch("path").batch(2)


def write(folder, count):
    folder.mkdir()
    for number in range(count):
        torch.save({"z": torch.full((2, 4, 4), number / 10 if number % 5 else float("nan"))}, folder / f"{number}.pt")


def with_late_threads(*arguments, new_group=dist.new_group, **options):
    """A real group, whose threads give way to the caller at once, as they may on a busy machine."""
    before = set(os.listdir("/proc/self/task"))
    group = new_group(*arguments, **options)
    for thread in set(os.listdir("/proc/self/task")) - before:
        os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))
    return group


def check_with_late_threads():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    dist.init_process_group("gloo")
    with patch.object(dist, "new_group", with_late_threads):
        reports = [lp.check(pipe("data"), num_workers=0) for _ in range(3)]
    assert reports == [lp.check(pipe("data"), num_workers=0, distributed=False)] * 3
    dist.destroy_process_group()
    return reports[0].samples, sorted(problem.key for problem in reports[0].problems)


@pytest.mark.parametrize("ranks", [2, 5])
def test_every_rank_ends_with_the_whole_report(launch, ranks):
    write(launch.folder / "data", 12)
    assert launch.ranks(ranks, check_with_late_threads) == [[12, ["0.pt", "10.pt", "5.pt"]]] * ranks


def check_other_files_on_the_last_rank():
    dist.init_process_group("gloo")
    with pytest.raises(lp.StateError) as caught:
        lp.check(pipe("fewer" if dist.get_rank() == 3 else "data"), num_workers=0)
    dist.destroy_process_group()
    return str(caught.value)


def test_every_rank_learns_that_one_sees_other_files(launch):
    write(launch.folder / "data", 12)
    write(launch.folder / "fewer", 11)
    said = launch.ranks(4, check_other_files_on_the_last_rank)
    assert ["rank 3 and rank 0 see different samples" in words for words in said] == [True] * 4
