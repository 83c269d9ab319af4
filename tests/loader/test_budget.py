"""Batch sizes that follow from a budget and each bucket's cost."""

import pytest

import latentpipes as lp
from tests.helpers import ids

SHAPES = [[2, 5], [4, 5], [5, 4], [7, 9], [30, 10]]


def clips():
    rows = [{"id": n, "shape": SHAPES[n % 5], "tokens": SHAPES[n % 5][0] * SHAPES[n % 5][1]} for n in range(200)]
    return lp.from_table(rows, key="id").shuffle()


def largest_batches(loader):
    sizes = {}
    for batch in loader:
        tokens = int(batch["tokens"][0])
        sizes[tokens] = max(sizes.get(tokens, 0), len(batch["id"]))
    return sizes


@pytest.mark.parametrize("cost", ["tokens", "shape"])
@pytest.mark.parametrize("per_rank", [False, True])
def test_a_buckets_size_is_the_budget_over_its_cost(cost, per_rank):
    pipe = clips().batch(by="shape", per_rank=per_rank)
    by_hand = pipe.batch(sizes=lambda shape: max(130 // (shape[0] * shape[1]), 1))
    for rank in range(2):
        loaders = [lp.Loader(x, rank=rank, world_size=2) for x in (pipe.batch(budget=130, cost=cost), by_hand)]
        found, expected = ([batch["id"].tolist() for batch in loader] for loader in loaders)
        assert found == expected


def test_decimal_costs_are_exact():
    pipe = lp.from_table({"id": range(20), "seconds": [0.1] * 20}).batch(budget=1, cost="seconds")
    assert [len(batch["id"]) for batch in lp.Loader(pipe)] == [10, 10]


def test_options_replace_the_pipes_way_of_sizing_batches():
    expected = {10: 13, 20: 6, 63: 2, 300: 1}
    fixed, budgeted = clips().batch(4, by="shape"), clips().batch(by="shape", budget=130, cost="tokens")
    assert largest_batches(lp.load_recipe(lambda: fixed, budget=130, cost="tokens")) == expected
    assert largest_batches(lp.load_recipe(lambda: budgeted)) == expected
    assert largest_batches(lp.load_recipe(lambda: budgeted, budget=40)) == {10: 4, 20: 2, 63: 1, 300: 1}
    assert set(largest_batches(lp.load_recipe(lambda: budgeted, batch_size=3)).values()) == {3}


def test_another_budget_resumes_with_the_samples_that_are_left():
    first, second = (lp.Loader(clips().batch(by="shape", budget=budget, cost="tokens")) for budget in (130, 70))
    seen = ids(batch for _, batch in zip(range(9), first, strict=False))
    second.load_state_dict(first.state_dict())
    assert sorted(seen + ids(second)) == list(range(200))


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ([4, None], r"b of .* has no 'tokens'"),
        ([4, 0], r"b of .* has the 'tokens' 0.*positive"),
        ([4, -2], "positive"),
        ([4.0, float("nan")], "positive"),
        ([4.0, float("inf")], "positive"),
        (["4", "many"], "many.*positive"),
        ([4, 5], r"a of .* costs 4 and b of .* costs 5\. Add 'tokens' to `by`"),
    ],
)
def test_a_bad_cost_names_its_sample(costs, message):
    pipe = lp.from_table({"id": ["a", "b"], "tokens": costs}, key="id")
    with pytest.raises(lp.RecipeError, match=message):
        lp.Loader(pipe.batch(budget=10, cost="tokens"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda pipe: pipe.batch(budget=9), "only together"),
        (lambda pipe: pipe.batch(cost="tokens"), "only together"),
        (lambda pipe: pipe.batch(budget=0, cost="tokens"), "positive"),
        (lambda pipe: pipe.batch(budget=9, cost="token"), "no column 'token'.*tokens"),
        (lambda pipe: pipe.batch(2, budget=9, cost="tokens"), "Leave the batch size out"),
        (lambda pipe: pipe.batch(budget=9, cost="tokens").pack(400), "Leave the budget out"),
        (lambda pipe: lp.mix([pipe, lp.from_table({"shape": [[1]]})]).batch(budget=9, cost="tokens"), "no column"),
    ],
)
def test_arguments_that_do_not_fit_together_raise(make, message):
    with pytest.raises(lp.RecipeError, match=message):
        lp.Loader(make(clips().batch(by="shape")))
