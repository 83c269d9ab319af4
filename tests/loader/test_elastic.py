"""Seeded properties of the split between ranks, and of resuming on another number of them."""

import itertools
import random
from collections import Counter

import pytest

import latentpipes as lp
from tests.helpers import numbers

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def random_pipe(pick):
    sizes = [pick.choice([1, 2, 3, 7, 16, 33]) for _ in range(pick.randint(1, 3))]
    sources = [numbers(size, 100 * place) for place, size in enumerate(sizes)]
    weights = pick.choice([{}, {"repeat": [pick.choice([1, 1.5, 3]) for _ in sizes]}, {"choose": [5] * len(sizes)}])
    pipe = lp.mix(sources, **weights).derive("group", template="{index}", pattern="([05]?)$")
    pipe = pipe.batch(by=pick.choice([None, "stream", "group", ["stream", "group"]]))
    return pipe.shuffle() if pick.random() < 0.8 else pipe


def run(pipe, world_size, size, state=None, steps=None, **options):
    """For each step the (id, noise) of all ranks without their padding, and the state afterwards."""
    loaders = [lp.Loader(pipe.batch(size, **options), rank=rank, world_size=world_size) for rank in range(world_size)]
    by_rank = []
    for loader in loaders:
        loader.load_state_dict(state or {})
        own, padded = [], 0
        for batch in itertools.islice(loader, steps):
            assert 1 <= len(batch["id"]) <= size
            samples = list(zip(batch["id"].tolist(), batch["noise"][:, 0].tolist(), strict=True))
            own.append(samples if loader.stats.padded == padded else [])
            padded = loader.stats.padded
        by_rank.append(own)
    assert len({len(own) for own in by_rank}) == 1
    assert len({loader.state_dict()["latentpipes"] for loader in loaders}) == 1
    return [[sample for share in step for sample in share] for step in zip(*by_rank, strict=True)], loaders[-1]


def counted(steps):
    return Counter(sample for step in steps for sample in step)


@pytest.mark.parametrize("case", range(40))
def test_ranks_are_disjoint_and_cover_the_epoch(case):
    pick = random.Random(case)
    pipe = random_pipe(pick)
    alone = counted(run(pipe, 1, 1)[0])
    assert len(alone) == alone.total() == len(pipe)
    steps, loader = run(pipe, pick.choice([2, 3, 8]), pick.randint(1, 4))
    assert counted(steps) == alone
    assert len(steps) == len(loader)


@pytest.mark.parametrize("case", range(30))
def test_the_same_global_batch_gives_the_same_steps(case):
    pick = random.Random(case)
    pipe = random_pipe(pick).batch(per_rank=False)
    whole, _ = run(pipe, 1, 8)
    steps, state = [], None
    for world_size, count in ((4, len(whole) // 3), (2, len(whole) // 3), (1, None)):
        part, loader = run(pipe, world_size, 8 // world_size, state, count)
        steps, state = steps + part, loader.state_dict()
    assert steps == whole


@pytest.mark.parametrize("case", range(40))
def test_another_global_batch_gives_each_remaining_sample_once(case):
    pick = random.Random(case)
    pipe = random_pipe(pick)
    steps, state = [], None
    while True:
        part, loader = run(pipe, pick.randint(1, 5), pick.randint(1, 3), state, pick.randint(1, 4))
        steps, state = steps + part, loader.state_dict()
        if loader.epoch:
            break
    assert counted(steps) == counted(run(pipe, 1, 1)[0])


def test_a_larger_batch_may_leave_no_whole_step_of_the_epoch():
    _, loader = run(numbers(10), 1, 3, steps=2, drop_last=True)
    steps, loader = run(numbers(10), 1, 5, loader.state_dict(), drop_last=True)
    assert [[number for number, _ in step] for step in steps] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert (loader.epoch, loader.stats.dropped) == (2, 4)


def test_padding_is_announced_and_counted():
    with pytest.warns(lp.PipeWarning, match="repeats 3 samples"):
        loader = lp.Loader(numbers(5), rank=3, world_size=4)
    assert [batch["id"].item() for batch in loader] == [3, 4]
    assert (loader.stats.padded, loader.stats.samples) == (1, 2)
