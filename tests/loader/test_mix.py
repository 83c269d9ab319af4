from collections import Counter

import pytest
import torch

import latentpipes as lp
from tests.helpers import ids, numbers


def two(**weights):
    return lp.mix([numbers(60), numbers(20, 100)], **weights)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("weights", "counts"),
    [
        ({}, (60, 20)),
        ({"epoch_size": 40}, (30, 10)),
        ({"proportion": [1, 1]}, (40, 40)),
        ({"proportion": [0.3, 0.7], "epoch_size": 100}, (30, 70)),
        ({"proportion": [1, 0]}, (80, 0)),
        ({"repeat": [0.35, 2.5]}, (21, 50)),
        ({"choose": [7, 45]}, (7, 45)),
        ({"repeat": [2, None], "choose": [None, 5]}, (120, 5)),
    ],
)
def test_counts_are_exact_and_even(weights, counts, shuffle):
    pipe = two(**weights).batch(8)
    loader = lp.Loader(pipe.shuffle() if shuffle else pipe)
    assert len(pipe) == sum(counts)
    for _ in range(3):
        epoch = ids(loader)
        seen = Counter(epoch)
        for first, size, count in zip((0, 100), (60, 20), counts, strict=True):
            times = [seen[number] for number in range(first, first + size)]
            assert sum(times) == count
            assert max(times) - min(times) <= 1
        for end in range(0, len(epoch), 16):
            assert abs(sum(number >= 100 for number in epoch[:end]) - end * counts[1] / sum(counts)) <= 1


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("choose", [7, 20, 59])
def test_a_down_sampled_source_is_covered_over_successive_epochs(choose, shuffle):
    pipe = two(choose=[choose, 0]).batch(16)
    loader = lp.Loader(pipe.shuffle() if shuffle else pipe)
    loader.set_epoch(3)
    assert {number for _ in range(-(-60 // choose)) for number in ids(loader)} == set(range(60))


def test_a_rare_bucket_of_a_down_sampled_source_is_covered_too():
    source = numbers(100).derive("rare", template="{index}", pattern="^(7$|)")
    loader = lp.Loader(lp.mix([source], choose=[10]).shuffle().batch(4, by="rare"))
    assert {number for _ in range(11) for number in ids(loader)} == set(range(100))
    with pytest.raises(lp.RecipeError, match="never be seen"):
        lp.Loader(lp.mix([source], choose=[1]).batch(4, by="rare"))


def test_a_repeated_sample_gets_fresh_noise():
    [batch] = lp.Loader(lp.mix([numbers(2)], repeat=[5]).batch(10))
    assert len(batch["noise"].unique()) == 30


def test_no_rank_is_tied_to_one_source():
    epoch = ids(lp.Loader(two(choose=[100, 100]).shuffle(), rank=0, world_size=2))
    assert 20 < sum(number >= 100 for number in epoch) < 80


def test_each_source_keeps_its_stages_and_mixes_nest():
    negated = numbers(4, 1).map(lambda number: -number, "id")
    inner = lp.mix([negated, numbers(2, 10)], repeat=[1, 2])
    pipe = lp.mix([inner, numbers(3, 20)], choose=[16, 3]).map(lambda number: number * 2, "id")
    assert Counter(ids(lp.Loader(pipe.shuffle().batch(5)))) == {
        **dict.fromkeys([-2, -4, -6, -8], 2),
        **dict.fromkeys([20, 22], 4),
        **dict.fromkeys([40, 42, 44], 1),
    }
    assert [pipe[index]["id"] for index in range(len(pipe))] == ids(lp.Loader(pipe))


def test_take_is_shared_between_the_sources():
    assert sorted(ids(lp.Loader(two().take(8)))) == [0, 1, 2, 3, 4, 5, 100, 101]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"proportion": [1]}, "needs 2 values"),
        ({"proportion": [1, 1], "repeat": [1, 1]}, "cannot be combined"),
        ({"repeat": [1, 1], "choose": [1, None]}, "not both"),
        ({"choose": [1.5, 2]}, "whole number"),
        ({"repeat": [-1, 1]}, "from 0 up"),
        ({"proportion": [float("nan"), 1]}, "finite"),
        ({"proportion": [0, 0]}, "above 0"),
        ({"repeat": [1, 1], "epoch_size": 5}, "epoch_size"),
    ],
)
def test_wrong_weights(weights, message):
    with pytest.raises(lp.RecipeError, match=message):
        two(**weights)


def test_a_weight_on_an_empty_source_is_an_error():
    with pytest.raises(lp.RecipeError, match="source 1 of the mix has a weight but no samples"):
        len(lp.mix([numbers(3), numbers(0)], proportion=[1, 1]))


def test_a_weight_that_rounds_to_nothing_is_an_error():
    with pytest.raises(lp.RecipeError, match="source 1 of the mix would never be seen"):
        len(two(repeat=[1, 0.01]))


def by_shape(files, **options):
    files(13, lambda number: 1 if number < 1 else 2 if number < 4 else 3)
    return files(0).probe("path", "x").shuffle().batch(4, by="shape", **options)


def test_buckets_of_1_3_and_9_lose_nothing(files):
    loader = lp.Loader(by_shape(files))
    batches = list(loader)
    assert sorted(tuple(batch["x"].shape) for batch in batches) == [(1, 1), (1, 3), (3, 2), (4, 3), (4, 3)]
    assert sorted(ids(batches)) == list(range(13))
    assert (len(loader), loader.stats.dropped) == (5, 0)


def test_drop_last_reports_its_loss(files):
    with pytest.warns(lp.PipeWarning, match="leaves out 5 of 13"):
        loader = lp.Loader(by_shape(files, drop_last=True))
    assert [batch["x"].shape for batch in loader] == [torch.Size([4, 3])] * 2
    assert loader.stats.dropped == 5


@pytest.mark.parametrize("sizes", [{(3,): 9, "2": 1}, lambda shape: {3: 9, 2: 1, 1: 4}[shape[0]]])
def test_a_size_for_each_bucket(files, sizes):
    shapes = sorted(tuple(batch["x"].shape) for batch in lp.Loader(by_shape(files, sizes=sizes)))
    assert shapes == [(1, 1), (1, 2), (1, 2), (1, 2), (9, 3)]


def test_sizes_for_no_bucket_are_an_error(files):
    with pytest.raises(lp.RecipeError, match=r"7.*1, 2, 3"):
        lp.Loader(by_shape(files, sizes={"7": 2}))


def test_buckets_by_stream_and_column():
    pipe = two().derive("odd", template="{index}", pattern="([13579]?)$").derive("kind", field="odd", pattern="(.?)")
    for batch in lp.Loader(pipe.shuffle().batch(4, by=["stream", "kind"], sizes={(1, ""): 10})):
        kinds = {(number >= 100, number % 10 * (number % 2)) for number in batch["id"].tolist()}
        assert len(kinds) == 1
        assert (len(batch["id"]) == 10) == (kinds == {(True, 0)})


def test_sources_must_agree_on_each_mode_that_collate_leaves_open():
    mixed = lp.mix([numbers(2).collate_as({"noise": "cat"}), numbers(2, 100)]).batch(4)
    for mode in (None, {"id": "list"}):
        with pytest.raises(lp.RecipeError, match="collated differently"):
            lp.Loader(mixed.collate(mode)).peek()
    assert lp.Loader(mixed.collate({"noise": "stack"})).peek()["noise"].shape == (4, 3)
