import random
from collections import Counter

import pytest

import latentpipes as lp
from latentpipes.formats.video.sampling import METHODS, frame_indices


@pytest.mark.parametrize(
    "method, n, expected",
    [
        ("uniform", 11, [0, 3, 6, 10]),
        ("uniform-sequential", 11, [0, 3, 6, 10]),
        ("uniform_sequential", 2, [0, 0, 0, 1]),
        ("sequential", 1, [0, 0, 0, 0]),
        ("stride", 11, [0, 2, 4, 6]),
        ("stride", 3, [0, 1, 2, 2]),
        ("clip", 2, [0, 1, 1, 1]),
        ("clip", 4, [0, 1, 2, 3]),
        ("random", 4, [0, 1, 2, 3]),
        ("random", 2, [0, 0, 1, 1]),
    ],
)
def test_cases_that_draw_nothing(method, n, expected):
    assert frame_indices(method, n, 4, None) == expected


@pytest.mark.parametrize("method", METHODS)
def test_always_the_count_in_order_and_in_range(method):
    for n in range(1, 20):
        for count in range(1, 12):
            indices = frame_indices(method, n, count, random.Random(n).randrange)
            assert len(indices) == count and indices == sorted(indices)
            assert set(indices) <= set(range(n)) and len(set(indices)) == min(n, count)


@pytest.mark.parametrize("method, outcomes", [("random", 10), ("clip", 3)])
def test_every_outcome_is_equally_likely(method, outcomes):
    draw = random.Random(0).randrange
    seen = Counter(tuple(frame_indices(method, 5, 3, draw)) for _ in range(500 * outcomes))
    assert len(seen) == outcomes and all(420 < times < 580 for times in seen.values())


@pytest.mark.parametrize(
    "arguments, fact",
    [
        ({"method": "unifrom"}, "Did you mean 'uniform'"),
        ({"num_frames": 0}, "at least one frame"),
        ({"indices": []}, "at least one frame"),
        ({"backend": "decrod"}, "'decord'"),
        ({"max_seconds": 0}, "max_seconds"),
    ],
)
def test_bad_arguments_raise_when_the_stage_is_added(arguments, fact, tmp_path):
    with pytest.raises(lp.RecipeError, match=fact):
        lp.list_files(tmp_path, "*.mp4").decode_frames("path", **arguments)
