"""A state loads only where the rest of its epoch is right, and it does load where only the data's place has changed."""

import random
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import latentpipes as lp
from tests.helpers import ids

CHOICES = {
    "count": [24, 25],
    "sources": ["a", "b", "ab", "ba"],
    "mix": [{}, {"repeat": 1}, {"repeat": 1.5}, {"choose": 12}],
    "weight": [None, "one", "two", "varied"],
    "balance": [None, "same", "parity"],
    "shuffle": [False, True],
    "by": [None, "same", "parity", "parity_text", "third", "stream"],
    "size": [1, 3],
    "per_rank": [None, True],
    "seed": [0, 1],
}


def loader_of(settings, **options):
    sources = []
    for name in settings["sources"]:
        first = 100 * "ab".index(name)
        rows = [
            {"id": n, "same": 0, "parity": n % 2, "parity_text": "xy"[n % 2], "third": n % 3}
            | {"one": 1, "two": 2, "varied": 1 + n % 4 // 2}
            for n in range(first, first + settings["count"])
        ]
        source = lp.from_table(rows, key="id")
        if settings["weight"] or settings["balance"]:
            source = source.weight(settings["weight"], balance=settings["balance"])
        sources.append(source)
    pipe = lp.mix(sources, **{name: [value] * len(sources) for name, value in settings["mix"].items()}).select("id")
    pipe = pipe.batch(settings["size"], by=settings["by"], per_rank=settings["per_rank"])
    return lp.Loader(pipe.shuffle() if settings["shuffle"] else pipe, seed=settings["seed"], **options)


def test_if_a_state_loads_the_rest_of_the_epoch_is_right():
    pick, loaded = random.Random(0), 0
    for _ in range(200):
        before = {name: pick.choice(values) for name, values in CHOICES.items()}
        before |= {"weight": None, "balance": None} if pick.random() < 0.5 else {}
        name = pick.choice([*CHOICES, "weight", "weight", "balance"])
        after = before | {name: pick.choice([value for value in CHOICES[name] if value != before[name]])}
        try:
            first, second = loader_of(before), loader_of(after)
        except lp.RecipeError:  # an epoch that is too short for its buckets
            continue
        seen = ids(islice(first, pick.randrange(1, len(first))))
        try:
            second.load_state_dict(first.state_dict())
        except lp.StateError:
            assert name not in ("size", "per_rank")
            continue
        loaded += 1
        assert Counter(seen + ids(second)) == Counter(ids(loader_of(after))), (before, after)
    assert loaded > 30


def test_even_weights_are_a_change_that_the_ledger_can_follow(tmp_path):
    plain = {name: values[0] for name, values in CHOICES.items()} | {"shuffle": True, "by": "parity"}
    first = loader_of(plain, ledger=tmp_path / "run::1")
    seen = ids(islice(first, 11))
    with pytest.raises(lp.StateError, match="another order"):
        loader_of(plain | {"weight": "one"}).load_state_dict(first.state_dict())
    second = loader_of(plain | {"weight": "one"}, ledger=tmp_path / "run::1", on_change="continue")
    second.load_state_dict(first.state_dict())
    seen += ids(islice(second, 5))
    third = loader_of(plain, ledger=tmp_path / "run::1", on_change="continue")
    third.load_state_dict(second.state_dict())
    assert sorted(seen + ids(third)) == list(range(24))
    assert [path.name for path in tmp_path.iterdir()] == ["run::1"]


@pytest.mark.parametrize("folders", [("moved/a", "moved/b"), ("x", "y"), ("data/b", "data/a"), ("moved/b", "moved/a")])
def test_sources_with_the_same_file_names_may_move_but_not_swap_unnoticed(tmp_path, folders):
    def loader(folders, **options):
        sources = [lp.list_files(tmp_path / folder, "*.txt").map(read) for folder in folders]
        return lp.Loader(lp.mix(sources).shuffle(), ledger=tmp_path / "ledger", **options)

    def read(sample):
        return {"text": Path(sample["path"]).read_text()}

    def texts(batches):
        return [text for batch in batches for text in batch["text"]]

    for name in "ab":
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(10):
            (tmp_path / "data" / name / f"{number}.txt").write_text(f"{name}{number}")
    first = loader(["data/a", "data/b"])
    seen = texts(islice(first, 9))
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    for old, new in zip("ab", "xy", strict=True):
        shutil.copytree(tmp_path / "data" / old, tmp_path / new)
    second = loader(folders)
    if folders[0].endswith("b"):
        with pytest.raises(lp.StateError, match="changed places"):
            second.load_state_dict(first.state_dict())
        second = loader(folders, on_change="continue")
    second.load_state_dict(first.state_dict())
    assert sorted(seen + texts(second)) == [f"{name}{number}" for name in "ab" for number in range(10)]
