import random
import warnings
from collections import Counter

import pytest

import latentpipes as lp
from tests.helpers import assert_same, ids, with_noise

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def clips(count=300):
    """In long-tailed buckets."""
    pick = random.Random(0)
    shapes = pick.choices(range(20), [0.7**n for n in range(20)], k=count)
    return lp.from_table({"id": range(count), "shape": shapes}, key="id").map(with_noise).shuffle()


@pytest.mark.parametrize("ranks", [2, 7])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_are_dealt_the_batches_of_one_rank_alone(ranks, drop_last):
    pipe = clips().batch(3, by="shape", sizes={0: 5}, drop_last=drop_last)
    alone = list(lp.Loader(pipe))
    loaders = [lp.Loader(pipe.batch(per_rank=True), rank=rank, world_size=ranks) for rank in range(ranks)]
    dealt = [batch for step in zip(*map(list, loaders), strict=True) for batch in step]
    whole = len(alone) - len(alone) % ranks if drop_last else len(alone)
    assert_same(dealt[:whole], alone[:whole])
    assert len(ids(dealt[whole:])) == sum(x.stats.padded for x in loaders) == (0 if drop_last else -whole % ranks)
    assert loaders[0].stats.dropped == 300 - len(ids(alone[:whole]))
    loaders[1].seek(5)
    assert_same(loaders[1].peek(), dealt[5 * ranks + 1])


def test_the_list_is_the_same_beyond_the_turns_that_are_worked_out_at_once():
    pipe = clips(2500).select("id").batch(by="shape", per_rank=True)
    assert ids(lp.Loader(pipe, rank=3, world_size=50)) == ids(lp.Loader(pipe))[3::50]


def test_the_warnings_name_the_option_and_the_buckets_that_vanish():
    small = sum(size < 16 for size in Counter(clips().table["shape"].to_pylist()).values())
    options = {"rank": 0, "world_size": 16}
    with pytest.warns(lp.PipeWarning, match=rf" {small} of the \d+ buckets never fill a step.*per_rank=True"):
        lp.Loader(clips().batch(by="shape", drop_last=True, per_rank=False), **options)
    with pytest.warns(lp.PipeWarning, match="repeats.*per_rank=True"):
        lp.Loader(clips().batch(by="shape", per_rank=False), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(lp.load_recipe(lambda: clips(320).batch(by="shape"), per_rank=True, **options)) == 20


def test_too_few_batches_for_drop_last_are_refused():
    with pytest.raises(lp.RecipeError, match="a batch for each of 8 ranks"):
        lp.Loader(clips(10).batch(2, per_rank=True, drop_last=True), rank=0, world_size=8)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("count", "expected"), [(300, True), (9000, False)])
def test_it_is_the_default_where_buckets_would_lose_over_a_twentieth(count, expected, drop_last):
    pipe = clips(count).select("id").batch(by="shape", drop_last=drop_last)
    sizes = Counter(clips(count).table["shape"].to_pylist()).values()
    assert (sum(size % 16 if drop_last else -size % 16 for size in sizes) > count / 20) == expected
    unset, given = (lp.Loader(pipe.batch(per_rank=x), rank=5, world_size=16) for x in (None, expected))
    assert ids(unset) == ids(given)
