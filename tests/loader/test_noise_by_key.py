import pytest

import latentpipes as lp
from tests.helpers import with_noise


def noise(numbers, size=2, passes=1, **options):
    pipe = lp.from_table({"id": list(numbers)}, key="id").map(with_noise).shuffle().batch(size)
    loader = lp.Loader(pipe, **{"noise_by": "key"} | options)
    batches = [list(loader) for _ in range(passes)][-1]
    return {id: tuple(own) for x in batches for id, own in zip(x["id"].tolist(), x["noise"].tolist(), strict=True)}


def test_a_sample_keeps_its_noise_when_others_come_or_go():
    first, later = noise(range(20)), noise(range(29, 9, -1), size=3)
    assert all(first[number] == later[number] for number in range(10, 20))
    assert len(set(first.values())) == 20
    assert noise(range(20), rank=1, world_size=2).items() <= first.items()
    by_position = noise(range(20), noise_by="position"), noise(range(29, 9, -1), noise_by="position")
    assert any(by_position[0][number] != by_position[1][number] for number in range(10, 20))


def test_the_seed_and_the_epoch_still_count():
    first = noise(range(8))
    assert noise(range(8), passes=2, fixed_epoch=0) == first
    assert not (noise(range(8), passes=2).items() | noise(range(8), seed=1).items()) & first.items()


def test_a_misspelt_choice_is_refused():
    with pytest.raises(lp.RecipeError, match="Did you mean 'key'"):
        noise(range(2), noise_by="keys")
