from collections import Counter

import numpy as np
import pytest

import latentpipes as lp
from tests.helpers import ids


def table(first=0, **columns):
    count = len(next(iter(columns.values())))
    return lp.from_table({"id": range(first, first + count)} | columns, key="id")


def test_a_column_says_how_often_each_sample_comes():
    pipe = table(w=np.array([3, 0, 1, 2] * 2 + [0.1] * 10, np.float32), odd=[0, 1] * 4 + [0] * 10).weight("w")
    loader = lp.Loader(pipe.shuffle().batch(2, by="odd"))
    epochs = [Counter(ids(loader)) for _ in range(10)]
    assert all([epoch[n] for n in range(8)] == [3, 0, 1, 2] * 2 and epoch.total() == 13 for epoch in epochs)
    assert [sum(epochs, Counter())[n] for n in range(8, 18)] == [1] * 10
    assert len(pipe) == 13 and sorted(sample["id"] for sample in pipe) == sorted(ids(lp.Loader(pipe)))
    assert pipe.table.column_names == ["__key__", "id", "w", "odd"]


def test_classes_get_equal_shares_of_what_later_stages_leave():
    labels = ["cat"] * 50 + ["dog"] * 8 + [None] * 2 + ["fox"] * 5
    pipe = table(label=labels).weight(balance="label").filter({"id": {"lt": 60}})
    counts = Counter(ids(lp.Loader(pipe.shuffle().batch(4))))
    assert Counter(labels[number] for number in counts.elements()) == {"cat": 20, "dog": 20, None: 20}
    assert [{counts[n] for n in own} for own in (range(50), range(50, 58), (58, 59))] == [{0, 1}, {2, 3}, {10}]


def test_weights_hold_within_a_class_and_within_a_source():
    weighted = table(w=[1, 3, 4, 4], label=[0, 0, 1, 1]).weight("w", balance="label")
    counts = Counter(ids(lp.Loader(lp.mix([weighted, table(10, x=[0, 0])], repeat=[2, 1]))))
    assert counts == {0: 3, 1: 9, 2: 6, 3: 6, 10: 1, 11: 1}


@pytest.mark.parametrize("odd", [-1.0, None, float("nan"), float("inf")])
def test_a_weight_that_is_none_is_named(odd):
    with pytest.raises(lp.RecipeError, match=r"weight: 1 .*from 0 up"):
        len(table(w=[1.0, odd]).weight("w"))
    with pytest.raises(lp.RecipeError, match="'often' is no number"):
        len(table(w=["often"]).weight("w"))
