"""Which rank a loader takes itself for, and what ranks learn of each other."""

import copy
import json
import os
import pickle
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh

import latentpipes as lp
from tests.distributed.processes import gone, until
from tests.helpers import assert_same, ids, numbers


def pipe(count=24, size=2, first=0):
    return numbers(count, first).shuffle().batch(size)


def share(rank, world_size):
    """Cut from the batches of a single process."""
    return [n for batch in lp.Loader(pipe(size=2 * world_size), world_size=1) for n in ids([batch])[2 * rank :][:2]]


def split_four_ways():
    rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    early = lp.Loader(pipe(), num_workers=1)
    assert (early.world_size, len(early)) == (1, 12)
    batches = iter(early)
    dist.init_process_group("gloo", rank=rank, world_size=size)
    os.environ.update(RANK="0", WORLD_SIZE="3")  # the process group counts for more
    assert (early.rank, early.world_size, len(early)) == (rank, 4, 3)
    assert ids(batches) == share(rank, 4)

    group = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")).get_group("dp")
    loader = lp.Loader(pipe(), process_group=group)
    assert ids(copy.deepcopy(loader)) == ids(loader) == share(rank // 2, 2)
    assert ids(lp.Loader(pipe(), rank=rank % 2, world_size=2)) == share(rank % 2, 2)
    with pytest.raises(lp.RecipeError, match="state_dict"):
        pickle.dumps(loader)
    assert len(ids(lp.Loader(pipe(8 + 4 * (rank % 2)), process_group=group))) == 4 + 2 * (rank % 2)  # a dataset each
    if (pair := dist.new_group([0, 1])) == dist.GroupMember.NON_GROUP_MEMBER:
        with pytest.raises(lp.RecipeError, match="belongs to"):
            lp.Loader(pipe(), process_group=pair)
    else:
        assert ids(lp.Loader(pipe(), process_group=pair)) == share(rank, 2)
    dist.barrier()
    dist.destroy_process_group()
    assert (loader.rank, loader.world_size) == (rank // 2, 2)
    return early.state_dict()


def test_groups_subgroups_and_a_loader_that_is_older_than_its_group(launch):
    states = launch.ranks(4, split_four_ways)
    assert states == states[:1] * 4


def in_turn(rank, first, action):
    """One rank is done before the other starts, so neither can have waited for the other."""
    if rank != first:
        dist.barrier()
    try:
        return action()
    finally:
        if rank == first:
            dist.barrier()
        dist.barrier()


def disagree():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    cases = [
        (pipe(24 + 4 * rank), 0, "number of samples was 2[48] on rank"),
        (pipe(32), rank, "seed was [01] on rank"),
        (pipe(36, size=2 + rank), 0, "batch size"),
        (lp.list_files(f"node{rank}", "*.pt").shuffle().batch(2), 0, "other keys"),
    ]
    for number, (source, seed, words) in enumerate(cases):
        loader, first = lp.Loader(source, seed=seed), number % 2
        for _ in range(2):
            if rank == first:
                in_turn(rank, first, lambda: next(iter(loader)))  # noqa: B023
            else:
                with pytest.raises(lp.StateError, match=f"rank {rank} and rank {first} see different data.*{words}"):
                    in_turn(rank, first, lambda: next(iter(loader)))  # noqa: B023
    dist.destroy_process_group()


def test_ranks_that_see_different_data_are_told(launch):
    for node, names in enumerate(["abcd", "abce"]):
        (launch.folder / f"node{node}").mkdir()
        for name in names:
            (launch.folder / f"node{node}/{name}.pt").write_text("unread")
    launch.ranks(2, disagree)


def agree():
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def work(seed):
        train, val = (lp.Loader(pipe(count), seed=seed) for count in (24, 8))
        if rank == 0:
            val.peek(), train.peek(), train.batch_at(3, 1), train.keys_at(0, 0, rank=1)
            assert len(ids(lp.Loader(pipe(12), world_size=1))) == 12
            assert len(ids(lp.Loader(pipe(16)))) == 8
        return ids(train) + ids(val)

    assert [len(in_turn(rank, first, lambda: work(first))) for first in (0, 1)] == [16, 16]  # noqa: B023
    Path(f"pid{rank}").write_text(str(os.getpid()))
    dist.barrier()
    if rank == 1:
        until(lambda: gone(int(Path("pid0").read_text())), "rank 0, which keeps the store, to finish")
        assert ids(lp.Loader(pipe())) == share(1, 2)


def test_a_rank_may_peek_have_extra_loaders_or_be_gone(launch):
    launch.ranks(2, agree)


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({"RANK": 1, "WORLD_SIZE": 3, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2}, {}, (1, 3)),
        ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 3}, {}, (2, 3)),
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, {}, (1, 2)),
        ({"SLURM_PROCID": 3, "SLURM_STEP_NUM_TASKS": 4}, {}, (3, 4)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}, {}, (0, 1)),  # an sbatch script, without srun
        ({"RANK": -1, "WORLD_SIZE": ""}, {}, (0, 1)),
        ({"RANK": 1, "WORLD_SIZE": 4}, {"world_size": 1}, (0, 1)),
        ({"RANK": 1, "WORLD_SIZE": 4}, {"rank": 0, "world_size": 2}, (0, 2)),
        ({"RANK": 1, "WORLD_SIZE": 4}, {"world_size": 2}, "give rank as well"),
        ({"RANK": 4, "WORLD_SIZE": 4}, {}, "rank 4 is not one of 4"),
    ],
)
def test_launcher_variables(monkeypatch, variables, options, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    if isinstance(expected, str):
        with pytest.raises(lp.RecipeError, match=expected):
            list(lp.Loader(pipe(), **options))
    else:
        assert ids(lp.Loader(pipe(), **options)) == share(*expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_copy_goes_on_from_the_same_place_by_itself(clone, workers):
    loader = lp.Loader(pipe(), num_workers=workers)
    next(batches := iter(loader))
    other = clone(loader)
    rest = list(other)
    other.sampler.set_epoch(5)
    other.close()
    assert (other.epoch, loader.epoch, len(rest)) == (5, 0, 11)
    assert_same(list(batches), rest)


def as_spawned_rank(_, loader):
    os.environ.update(RANK="1", WORLD_SIZE="2")
    Path("ids").write_text(json.dumps(ids(loader)))


def spawn_a_rank():
    loader = lp.Loader(pipe(), num_workers=1, multiprocessing_context="fork")
    next(iter(loader))  # with live workers
    loader.seek(0)
    torch.multiprocessing.spawn(as_spawned_rank, (loader,))
    return json.loads(Path("ids").read_text())


def test_a_loader_can_be_sent_to_a_spawned_rank(launch):
    assert launch.start(spawn_a_rank).result() == share(1, 2)


def test_what_frameworks_read():
    loader = lp.Loader(numbers(24).batch(3, drop_last=True), rank=0, world_size=2)
    assert (loader.batch_size, loader.batch_sampler.batch_size, loader.drop_last) == (3, 3, True)
    assert (len(loader.dataset), len(loader), len(loader.sampler)) == (24, 4, 4)
    with pytest.raises(lp.RecipeError, match=r"loader\.pipe\[i\]"):
        loader.dataset[0]
