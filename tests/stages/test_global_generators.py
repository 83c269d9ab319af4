"""Code that draws from the global generators of torch, NumPy or Python."""

import random
from dataclasses import dataclass

import numpy as np
import torch

import latentpipes as lp
from tests.helpers import assert_same, numbers, with_noise
from tests.stages.tools import column


def draw():
    return [torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()]


@dataclass(frozen=True)
class DrawForSample(lp.SampleStage):
    def __call__(self, sample, rng):
        return sample | {"drawn": sample["drawn"] + draw()}


@dataclass(frozen=True)
class DrawForBatch(lp.BatchStage):
    def __call__(self, batch):
        return batch | {"shared": batch.get("shared", []) + draw()}


def drawing():
    pipe = lp.from_dataset([{"drawn": []}] * 8)
    for seeded in (False, False, True, False):
        pipe = pipe.map(lambda drawn: drawn + draw(), "drawn", seeded=seeded)
    return pipe.then(DrawForSample()).then(DrawForSample()).shuffle()


def test_no_two_stages_samples_ranks_or_epochs_draw_the_same_numbers():
    pipe = drawing().batch(2).then(DrawForBatch()).then(DrawForBatch())
    loaders = [lp.Loader(pipe, rank=rank, world_size=2) for rank in range(2)]
    batches = [batch for loader in loaders for _ in range(2) for batch in loader]
    values = [value for batch in batches for drawn in [*batch["drawn"], batch["shared"]] for value in drawn]
    assert len(set(values)) == len(values) == 16 * 18 + 8 * 6


def test_a_run_resumes_with_other_workers_whatever_the_trainer_draws():
    pipe = drawing().batch(2).then(DrawForBatch())
    first, second = lp.Loader(pipe), lp.Loader(pipe, num_workers=1, multiprocessing_context="fork")
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert_same([batch for batch in batches if draw()], list(second))


def test_ranks_share_out_the_draws_of_one_process():
    [expected] = lp.Loader(drawing().batch(8))
    shares = [lp.Loader(drawing().batch(4), rank=rank, world_size=2).peek()["drawn"] for rank in range(2)]
    assert shares[0] + shares[1] == expected["drawn"]


def test_a_function_runs_once_a_sample_and_shifts_no_other_noise():
    calls = []

    def count(sample):
        calls.append(draw())
        return sample

    pipe = lp.from_dataset(range(4), to="id").map(count, name="with_noise").map(with_noise)
    assert_same(column(pipe, "noise"), column(numbers(4), "noise"))
    assert len(calls) == 4


def test_samples_draws_anew_inside_any_dataset():
    pipe = numbers(2).samples().map(lambda sample: sample | {"drawn": draw()})
    first, second = pipe[0], pipe[0]
    assert first["drawn"] != second["drawn"] and not torch.equal(first["noise"], second["noise"])
    assert_same(*(list(lp.Loader(lp.from_dataset(pipe))) for _ in range(2)))
