import json
import multiprocessing
import random

import pytest

import latentpipes as lp
from tests.helpers import assert_same, ids, numbers


def saved_after(pipe, steps, **options):
    loader = lp.Loader(pipe, **options)
    for _ in zip(range(steps), loader, strict=False):
        pass
    return loader.state_dict()


def test_the_state_is_small_text_and_starts_no_worker():
    pipe = numbers(300).derive("group", template="{index}", pattern=r"(\d?\d)$").shuffle().batch(2, by="group")
    before = set(multiprocessing.active_children())
    state = lp.Loader(pipe, num_workers=2).state_dict()
    assert set(multiprocessing.active_children()) <= before
    assert list(state) == ["latentpipes"]
    assert len(state["latentpipes"]) < 450 + 2 * 110


@pytest.mark.parametrize(
    ("pipe", "options", "message"),
    [
        (numbers(11).shuffle(), {}, "number of samples was 10 and is now 11"),
        (numbers(10).shuffle(), {"seed": 1}, "seed was 0 and is now 1"),
        (numbers(10), {}, "shuffle was True and is now False"),
        (numbers(11).filter({"index": {"ne": 3}}).shuffle(), {}, "other keys"),
        (numbers(10).shuffle().batch(by="index"), {}, "other buckets"),
        (lp.mix([numbers(10)], repeat=[2]).shuffle(), {}, "other weights"),
    ],
)
def test_a_change_of_order_is_named(pipe, options, message):
    state, loader = saved_after(numbers(10).shuffle(), 3), lp.Loader(pipe, **options)
    with pytest.raises(lp.StateError, match=message):
        loader.load_state_dict(state)
    assert (loader.epoch, loader.step) == (0, 0)
    loader.load_state_dict(state, strict=False)
    fresh = lp.Loader(pipe, **options)
    fresh.set_epoch(1)
    assert_same(list(loader), list(fresh))


def test_not_strict_skips_no_epoch_that_had_not_begun_and_resumes_unchanged_data():
    loader = lp.Loader(numbers(5))
    loader.load_state_dict(saved_after(numbers(4), 4), strict=False)
    assert (loader.epoch, loader.step) == (1, 0)
    loader.load_state_dict(saved_after(numbers(5), 2), strict=False)
    assert ids(loader) == [2, 3, 4]


def test_what_does_not_decide_the_order_may_change():
    loader = lp.Loader(numbers(10).select("id").batch(4), on_error="replace")
    loader.load_state_dict(saved_after(numbers(10), 3))
    assert ids(loader) == list(range(3, 10))


def test_the_global_step_is_what_seek_takes():
    pipe = numbers(7).shuffle().batch(2)
    loader, other = lp.Loader(pipe), lp.Loader(pipe)
    for count, _ in zip(range(1, 11), loader.forever(), strict=False):
        assert loader.global_step == count
        other.seek(loader.global_step)
        assert other.state_dict() == loader.state_dict()
    smaller = lp.Loader(numbers(7).shuffle().batch(1))
    smaller.load_state_dict(loader.state_dict())
    assert smaller.global_step + len(list(smaller)) == smaller.global_step == 13
    other.set_epoch(5)
    assert other.global_step == 20


def test_other_states_are_refused():
    loader = lp.Loader(numbers(4))
    newer = json.dumps(json.loads(loader.state_dict()["latentpipes"]) | {"version": 4})
    with pytest.raises(lp.StateError, match=r"version 4.*Upgrade"):
        loader.load_state_dict({"latentpipes": newer}, strict=False)
    with pytest.raises(lp.StateError, match="seek"):
        loader.load_state_dict({"_num_yielded": 3})


def test_a_damaged_state_is_refused_or_means_the_same():
    pipe = lp.mix([numbers(9), numbers(5, 100)]).shuffle().batch(2, by="stream")
    state, loader, pick = saved_after(pipe, 3), lp.Loader(pipe), random.Random(0)
    text, refused = state["latentpipes"], 0
    content = json.loads(text)
    odd = [None, -1, 10**30, 1.5, "x", [], {}, [[]], True, [10**9] * 2]
    damaged = [None, 7, b"\xff", "[" * 100_000, "null", "[]"]
    damaged += [json.dumps(content | {name: value}) for name in content for value in odd]
    for _ in range(1500):
        place = pick.randrange(len(text))
        damaged.append(text[:place] + pick.choice(["", *'0159-e.,:"[]{} ']) + text[place + pick.choice([0, 1, 1, 9]) :])
    for each in damaged:
        try:
            loader.load_state_dict({"latentpipes": each})
        except lp.StateError:
            refused += 1
        else:
            assert loader.state_dict() == state, each
    assert refused > 1400
