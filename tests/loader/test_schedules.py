"""Proportions that change over the epoch, and proportions of a column's total."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

import latentpipes as lp

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

RAMP = {0: [3, 7], 0.5: [8, 2]}
SCHEDULES = {
    "ramp": RAMP,
    "handover": {0: [1, 0], 1: [0, 5]},
    "pause": {0.2: [1, 1], 0.21: [0, 1], 0.63: [0, 1], 0.7: [3, 1]},
}
BATCHINGS = {
    "plain": lambda pipe: pipe.batch(100),
    "buckets": lambda pipe: pipe.batch(20, by="tokens"),
    "per_rank": lambda pipe: pipe.batch(20, by="tokens", per_rank=True),
    "pack": lambda pipe: pipe.pack(40),
}


def source(name, lengths, size=3000):
    tokens = [lengths[number % len(lengths)] for number in range(size)]
    return lp.from_table({"id": range(name * 10**6, name * 10**6 + size), "tokens": tokens}, key="id")


def sources():
    return [source(0, [4, 8, 12]), source(1, [2, 4])]


def ids(batches):
    return np.array([int(number) for batch in batches for number in batch["id"]])


def first_share(schedule, size, costs=(1, 1)):
    """Return the chance that each sample of the epoch is from the first source."""
    times = (np.arange(size) + 0.5) / size
    weights = [np.interp(times, list(schedule), [row[x] for row in schedule.values()]) / costs[x] for x in (0, 1)]
    return weights[0] / sum(weights)


def assert_follows(found, expected):
    """Check every run of a tenth of the epoch, wherever it starts."""
    tenth, errors = len(found) // 10, np.cumsum((found < 10**6) - expected)
    assert np.abs(errors[tenth:] - errors[:-tenth]).max() / tenth < 0.02


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize(
    ("name", "shuffle"),
    [
        pytest.param("ramp", True, marks=pytest.mark.release),
        pytest.param("handover", False, marks=pytest.mark.release),
        ("pause", True),
    ],
)
def test_any_tenth_follows_the_curve(name, shuffle, batching):
    pipe = lp.mix(sources(), proportion=SCHEDULES[name], epoch_size=24000)
    found = ids(lp.Loader(BATCHINGS[batching](pipe.shuffle() if shuffle else pipe)))
    expected = first_share(SCHEDULES[name], 24000)
    assert_follows(found, expected)
    assert (found < 10**6).sum() == pytest.approx(expected.sum(), abs=1)
    for counts in (np.bincount(found[found < 10**6]), np.bincount(found[found >= 10**6] - 10**6)):
        assert len(counts) == 3000 and np.ptp(counts) <= 1


@pytest.mark.release
def test_so_it_does_with_packs_that_all_differ():
    rng = np.random.default_rng(0)
    both = [source(0, rng.integers(200, 400, 3000).tolist()), source(1, rng.integers(400, 800, 3000).tolist())]
    pipe = lp.mix(both, proportion=RAMP, epoch_size=12000).shuffle()
    assert_follows(ids(lp.Loader(pipe.pack(1600))), first_share(RAMP, 12000))


def test_so_it_does_with_many_buckets_of_few_steps_each():
    lengths = [length for length in range(10, 110) for _ in range(1 + length % 7)]
    pipe = lp.mix([source(0, lengths), sources()[1]], proportion=RAMP, epoch_size=24000).shuffle()
    assert_follows(ids(lp.Loader(pipe.batch(20, by="tokens"))), first_share(RAMP, 24000))


def test_a_bad_sample_is_not_replaced_from_a_source_without_weight():
    def check(sample):
        if sample["id"] % 5 == 0:
            raise lp.SampleError("it is bad.")
        return sample

    pipe = lp.mix(sources(), proportion={0.5: [1, 0], 0.6: [0, 1]}, epoch_size=200).map(check).shuffle().batch(10)
    found = ids(lp.Loader(pipe, on_error="replace", max_errors=200))
    assert (found % 5).all() and (found[:100] < 10**6).all() and (found[120:] >= 10**6).all()


@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_state_resumes_without_a_ledger(batching):
    pipe = BATCHINGS[batching](lp.mix(sources(), proportion=RAMP, epoch_size=1500).shuffle())
    whole, first, second = ids(lp.Loader(pipe)), lp.Loader(pipe), lp.Loader(pipe)
    seen = ids(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert [*seen, *ids(second)] == whole.tolist()


def test_another_curve_with_the_same_quotas_does_not_fit_the_state():
    first, second = (lp.Loader(lp.mix(sources(), proportion=x)) for x in ([1, 1], {0: [1, 0], 1: [0, 1]}))
    with pytest.raises(lp.StateError, match="other weights"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("batching", ["plain", "buckets", pytest.param("pack", marks=pytest.mark.release)])
def test_the_curve_continues_from_the_delivered_fraction(batching, tmp_path):
    state, found = {}, []
    for size, samples in ((3000, 5000), (4000, 9000), (3500, 24000)):
        pipe = lp.mix([source(0, [4, 8, 12], size), sources()[1]], proportion=RAMP, epoch_size=24000).shuffle()
        loader = lp.Loader(BATCHINGS[batching](pipe), ledger=tmp_path, on_change="continue")
        loader.load_state_dict(state)
        for batch in loader:
            found += ids([batch]).tolist()
            if len(found) > samples:
                break
        state = loader.state_dict()
    assert_follows(np.array(found), first_share(RAMP, 24000))
    assert max(Counter(found[:5000]).values()) == 1


@pytest.mark.parametrize("proportion", [[7, 3], RAMP])
def test_a_unit_makes_proportions_shares_of_its_total(proportion):
    pipe = lp.mix(sources(), proportion=proportion, epoch_size=6000, unit="tokens").shuffle().batch(100)
    batches = list(lp.Loader(pipe))
    found, tokens = ids(batches), np.concatenate([batch["tokens"] for batch in batches])
    assert_follows(found, first_share(proportion if proportion is RAMP else {0: proportion}, 6000, (8, 3)))
    share = tokens[3000:][found[3000:] < 10**6].sum() / tokens[3000:].sum()
    assert share == pytest.approx(0.8 if proportion is RAMP else 0.7, abs=0.01)


def test_a_unit_counts_weighted_samples_and_inner_mixes_as_they_are_drawn():
    weighted = lp.from_table({"id": [0, 1], "tokens": [1, 9], "repeats": [3, 1]}).weight("repeats")
    inner = lp.mix([source(1, [2], 10), source(2, [10], 10)], proportion=[1, 3])
    pipe = lp.mix([weighted, inner], proportion=[1, 1], epoch_size=880, unit="tokens")
    (batch,) = lp.Loader(pipe.select("id", "tokens").batch(880))
    assert batch["tokens"][batch["id"] < 10**6].sum() == batch["tokens"][batch["id"] >= 10**6].sum()


def test_a_schedule_inside_or_around_a_constant_mix():
    first, second = sources()
    around = lp.mix([first, lp.mix([second, source(2, [1])], proportion=[1, 2])], proportion=RAMP)
    assert_follows(ids(lp.Loader(around.shuffle().batch(100))), first_share(RAMP, 9000))
    inside = lp.mix([lp.mix([first, second], proportion=RAMP), source(2, [1])], proportion=[2, 1])
    assert_follows(ids(lp.Loader(inside.shuffle().batch(100))), first_share(RAMP, 9000) * 2 / 3)
    with pytest.raises(lp.RecipeError, match="List all the sources in one mix"):
        lp.Loader(lp.mix([around, source(3, [1])], proportion=RAMP))


@pytest.mark.parametrize("keys", [("0", "0.5"), ("'0'", "'.5'")])
def test_a_schedule_in_yaml(keys, tmp_path):
    for name, tokens in enumerate([8, 3]):
        (tmp_path / f"{name}.csv").write_text("id,tokens\n" + "".join(f"{name}00000{n},{tokens}\n" for n in range(9)))
    (tmp_path / "mix.yaml").write_text(f"""
stages:
  - mix:
      sources:
        - stages: [{{read_manifest: {tmp_path}/0.csv}}]
        - stages: [{{read_manifest: {tmp_path}/1.csv}}]
      proportion: {{{keys[0]}: [3, 7], {keys[1]}: [8, 2]}}
      epoch_size: 3000
      unit: tokens
  - select: [id]
  - batch: 100
""")
    assert_follows(ids(lp.load_recipe(tmp_path / "mix.yaml")), first_share(RAMP, 3000, (8, 3)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"proportion": {0.5: [1, 1], 0: [1, 2]}}, "out of order. Put 0 before 0.5"),
        ({"proportion": {0: [1, 1], 0.5: [0, 0]}}, "proportion at 0.5 must be above 0"),
        ({"proportion": {0: [1, 1], 1000: [1, 2]}}, "from 0 to 1, and 1000 is not"),
        ({"proportion": {0: [1, 1], 1: [1]}}, "needs 2 values"),
        ({"proportion": {0: [1, 1], 1: [1, -1]}}, "from 0 up"),
        ({"proportion": {}}, "at least one fraction"),
        ({"unit": "tokens"}, "give both"),
        ({"proportion": [1, 1], "unit": "token"}, "'token' must be a column of every source.*tokens"),
        ({"proportion": [1, 1], "unit": "name"}, "name cannot be tested or used as numbers"),
        ({"proportion": [1, 1], "unit": "zero"}, "above 0, and is 0 for b"),
        ({"proportion": [1, 1], "unit": "null"}, "above 0, and is None for b"),
    ],
)
def test_bad_arguments_raise_before_the_first_batch(arguments, message):
    rows = lp.from_table({"name": ["a", "b"], "tokens": [1, 2], "zero": [1, 0], "null": [1, None]}, key="name")
    with pytest.raises(lp.RecipeError, match=message):
        lp.Loader(lp.mix([rows, rows], **arguments))
