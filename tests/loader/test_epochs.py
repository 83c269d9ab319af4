import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import latentpipes as lp
from tests.helpers import assert_same, ids, numbers


def make(shuffle=True, **options):
    pipe = numbers(10).batch(3)
    return lp.Loader(pipe.shuffle() if shuffle else pipe, **options)


@pytest.fixture(scope="module")
def epochs():
    loader = make()
    return [list(loader) for _ in range(4)]


def test_each_epoch_is_whole_and_new(epochs):
    assert isinstance(make(), StatefulDataLoader)
    assert all(sorted(ids(epoch)) == list(range(10)) for epoch in epochs)
    assert len({tuple(ids(epoch)) for epoch in epochs}) == 4
    noise = torch.cat([batch["noise"] for epoch in epochs for batch in epoch])
    assert len(noise.unique()) == noise.numel()


def test_seeds_and_epochs_do_not_overlap(epochs):
    assert ids(make(seed=1)) not in [ids(epoch) for epoch in epochs]


def test_the_cursor_enters_the_next_epoch_with_the_last_batch():
    loader = make()
    batches = iter(loader)
    assert [(next(batches), loader.epoch, loader.step)[1:] for _ in range(4)] == [(0, 1), (0, 2), (0, 3), (1, 0)]
    assert list(batches) == list(batches) == []
    assert (loader.epoch, len(loader), len(loader.dataset)) == (1, 4, 10)


def test_set_epoch(epochs):
    loader = make()
    batches = iter(loader)
    loader.set_epoch(2)
    assert_same(next(batches), epochs[2][0])
    loader.set_epoch(2)
    assert_same(list(batches), epochs[2][1:])
    loader.sampler.set_epoch(2)
    batches = iter(loader)
    assert_same(next(batches), epochs[2][0])
    loader.set_epoch(1)
    with pytest.raises(lp.StateError, match="Iterate over the loader again"):
        next(batches)
    assert_same(list(loader), epochs[1])


def test_the_epoch_that_had_ended_gives_an_empty_pass_after_a_restore(epochs):
    first = make()
    list(first)
    loader = make()
    loader.load_state_dict(first.state_dict())
    loader.set_epoch(0)
    assert loader.state_dict() == first.state_dict()
    assert list(loader) == []
    assert_same(list(loader), epochs[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_capped_loop_goes_on_if_shuffled(epochs, workers):
    loader = make(num_workers=workers)
    assert_same([next(iter(loader)) for _ in range(8)], epochs[0] + epochs[1])


@pytest.mark.parametrize("options", [{"shuffle": False}, {"fixed_epoch": 0}])
def test_a_capped_validation_starts_again(options):
    whole, loader = list(make(**options)), make(**options)
    for _ in range(2):
        assert_same([batch for _, batch in zip(range(2), loader, strict=False)], whole[:2])
    assert_same(loader.peek(), whole[0])
    assert_same(list(loader), whole)


def test_an_abandoned_pass_starts_again_where_it_was_restored():
    loader = make(shuffle=False)
    loader.seek(2)
    next(iter(loader))
    assert ids(loader) == [6, 7, 8, 9]


def test_fixed_epoch(epochs):
    loader = make(fixed_epoch=2)
    assert_same([list(loader), list(loader)], [epochs[2]] * 2)
    assert loader.epoch == 2


def test_peek_moves_nothing(epochs):
    loader = make(num_workers=2)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    assert_same(loader.peek(), epochs[0][1])
    assert loader.state_dict() == state
    assert_same(list(batches), epochs[0][1:])


@pytest.mark.parametrize("step", range(9))
def test_seek(epochs, step):
    loader, run = make(), make()
    loader.seek(step)
    for _ in range(step):
        next(iter(run))
    assert (loader.epoch, loader.step) == (run.epoch, run.step) == divmod(step, 4)
    assert_same(next(iter(loader)), next(iter(run)))
    assert loader.state_dict() == run.state_dict()
    loader.seek(step)
    assert_same(list(loader), epochs[step // 4][step % 4 :])


def test_a_new_iterator_voids_the_old_one(epochs):
    loader = make(num_workers=1)
    old = iter(loader)
    next(old)
    new = iter(loader)
    with pytest.raises(lp.StateError, match="Iterate over the loader again"):
        next(old)
    assert_same(list(new), epochs[0][1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_error": "replaec"}, "Did you mean 'replace'"),
        ({"num_workers": -1}, "start at 0"),
        ({"rank": 2, "world_size": 2}, "rank 2 is not one of 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(lp.RecipeError, match=message):
        make(**options)


def test_no_samples_is_an_error():
    with pytest.raises(lp.RecipeError, match="no samples"):
        lp.Loader(numbers(0))
    with pytest.raises(lp.RecipeError, match="drop_last leaves no batch"):
        lp.Loader(numbers(3).batch(4, drop_last=True))


def test_building_and_running_warns_of_nothing(recwarn):
    list(make(num_workers=1))
    assert [str(warning.message) for warning in recwarn if "fork" not in str(warning.message)] == []


def test_profile_charges_reads_to_the_stage_that_asked(files):
    loader = lp.Loader(files(6, lambda _: 50_000).normalize("x", std=2.0).batch(3), profile=True, num_workers=2)
    list(loader)
    assert 1_200_000 <= loader.stats.stages["load_safetensors(path)"].bytes < 1_210_000
    assert loader.stats.stages["normalize"].bytes == loader.stats.stages["collate"].bytes == 0
    assert loader.stats.stages["normalize"].seconds > 0
