"""A chain does what it reads as, or says so."""

import random
from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same, ids, numbers
from tests.loader.tools import as_format_1
from tests.stages.tools import column, saved, whole


def labelled(root, stored):
    saved(root, [{"x": torch.ones(1), "label": torch.tensor(label)} for label in stored])
    return lp.from_table([{"f": f"{n:03}.safetensors", "label": str(n % 2)} for n in range(4)], "f", "f", root)


def test_a_filter_after_a_load_that_overwrites_its_column(tmp_path):
    other, same = labelled(tmp_path / "a", [1, 0, 1, 0]), labelled(tmp_path / "b", [0, 1, 0, 1])
    for pipe in (
        other.load_safetensors("f"),
        lp.mix([other.load_safetensors("f")]),
        other.rename("^f$", "g").load_safetensors("g"),
    ):
        with pytest.raises(lp.RecipeError, match="overwrite the field 'label'"):
            whole(pipe.filter({"label": 1}))
    assert whole(same.load_safetensors("f").filter({"label": 1}))["label"].tolist() == [1, 1]
    assert whole(other.filter({"label": 1}).drop("label").load_safetensors("f"))["label"].tolist() == [0, 0]
    with pytest.raises(lp.RecipeError, match="overwrites the column 'label', but derive"):
        whole(other.map(lambda sample: sample | {"label": 7}).derive("name", field="label"))


@pytest.mark.parametrize("weights", [{"epoch_size": 200}, {"choose": [50, 50]}, {"repeat": [2, 2]}, {}])
def test_take_caps_the_epoch_of_a_mix(weights):
    mixed = lp.mix([numbers(100), numbers(100, 1000)], **weights)
    assert sorted(ids(lp.Loader(mixed.take(4).shuffle()))) == [0, 1, 1000, 1001]
    assert len(mixed.take(1)) == 1 and len(mixed.take(10_000)) == len(mixed)


def test_a_run_from_before_that_cap_goes_on_without_it():
    def make(pipe):
        return lp.Loader(pipe.shuffle().batch(3))

    old = make(lp.mix([numbers(2), numbers(2, 1000)], epoch_size=20))  # what the first release made of the next one
    new = make(lp.mix([numbers(100), numbers(100, 1000)], epoch_size=20).take(4))
    old.load_state_dict(as_format_1(old.state_dict()))  # for that release's noise
    next(iter(old))
    new.load_state_dict(as_format_1(old.state_dict()))
    assert (len(new), len(new.dataset)) == (7, 20)
    assert_same([list(new), list(new)], [list(old), list(old)])
    assert as_format_1(new.state_dict()) == as_format_1(old.state_dict())


def test_a_loop_over_a_batched_pipe_raises():
    pipe = numbers(4)
    assert len(list(pipe.batch(by="index"))) == 4
    for batched in (pipe.batch(2), pipe.shuffle(), pipe.collate(), pipe.pack(8, "index"), lp.mix([pipe.shuffle()])):
        with pytest.raises(lp.RecipeError, match=r"lp\.Loader"):
            iter(batched)
        assert len(list(batched.samples())) == 4


@pytest.mark.parametrize("kind", [UserDict, MappingProxyType])
def test_any_mapping_is_collated_cast_and_moved(kind):
    pipe = numbers(2).map(lambda n: kind({"ids": torch.full([9], 1.0 * n), "array": np.ones(9)}), "id")
    expected = {"ids": torch.tensor([[0.0] * 9, [1.0] * 9]).half(), "array": torch.ones(2, 9).half()}
    assert_same(whole(pipe.cast("float16"))["id"], expected)
    late = numbers(2).collate().map(lambda noise: kind({"x": noise}), "noise").to_device("meta")
    assert whole(late)["noise"]["x"].is_meta


DRAWS = {"torch": lambda: torch.rand(1).item(), "numpy": np.random.rand, "python": random.random}


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.draw()


@pytest.mark.filterwarnings("error::latentpipes.PipeWarning")
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("seeded", [False, True])
def test_global_draws_are_the_sample_s_own_and_leave_no_trace(draw, seeded):
    pipe = lp.from_dataset(Drawing(draw), to="x", seeded=seeded).map(lambda x: x | {"y": draw()}, seeded=seeded)

    def run(size, workers=0):
        loader = lp.Loader(pipe.batch(size), num_workers=workers)
        return [
            value
            for _ in range(2)
            for batch in loader
            for pair in zip(*batch.values(), strict=True)
            for value in map(float, pair)
        ]

    def next_draw(between):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return between(), draw()

    values, after = next_draw(lambda: run(2))
    assert values == run(3, workers=2) and len(set(values)) == 24 and after == next_draw(list)[1]


def test_a_name_keeps_the_noise_of_a_renamed_function():
    def old(x, rng):
        return rng.uniform()

    def new(x, rng):
        return rng.uniform()

    start = numbers(3)
    assert (
        column(start.map(old, "id"), "id")
        == column(start.map(new, "id", name="old"), "id")
        != column(start.map(new, "id"), "id")
    )
