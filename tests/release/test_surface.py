import json

import pytest

from tests.release.surface import RECORD, breaks, current


def test_the_public_surface_is_as_recorded():
    recorded, now = json.loads(RECORD.read_text()), current()
    assert list(breaks(recorded, now)) == []
    assert now == recorded, "if the addition is meant, run python -m tests.release.surface"


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ({"f": ["a", "b=1", "d=3", "*c=2"]}, False),
        ({}, True),
        ({"f": ["b=1", "a", "*c=2"]}, True),
        ({"f": ["a", "b=2", "*c=2"]}, True),
        ({"f": ["a", "b=1"]}, True),
        ({"f": ["a", "b=1", "*c=2", "*d"]}, True),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert bool(list(breaks({"f": ["a", "b=1", "*c=2"]}, new))) == broken
