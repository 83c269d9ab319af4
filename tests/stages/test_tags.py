"""The tags of a caption are shuffled and dropped with the stated probabilities."""

from collections import Counter
from itertools import permutations

import pytest

import latentpipes as lp
from tests.stages.tools import touch, whole


def visits(caption, count=1, **arguments):
    pipe = lp.from_table({"n": range(count), "caption": [caption] * count}).tags("caption", **arguments)
    return list(whole(pipe.collate_as({"caption": "list"}))["caption"])


def test_every_order_is_equally_likely_and_kept_tags_stay():
    counts = Counter(visits("sks dog ,a,b , c,", 1200, shuffle=True, keep=1))
    assert set(counts) == {", ".join(["sks dog", *order]) for order in permutations("abc")}
    assert all(155 < count < 245 for count in counts.values())


def test_tags_are_dropped_independently_and_the_rest_keep_their_order():
    counts = Counter(visits("k, a, b", 2000, keep=1, dropout=0.25))
    expected = {"k, a, b": 9 / 16, "k, a": 3 / 16, "k, b": 3 / 16, "k": 1 / 16}
    assert {caption: count / 2000 for caption, count in counts.items()} == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize(
    ("caption", "arguments", "expected"),
    [
        ("a, b ||| c, d ||| e", {"keep_separator": "|||", "keep": 1}, "a, b, e"),
        ("a, b ||| c", {"keep_separator": "|||"}, "a, b"),
        ("a, b, c", {"keep_separator": "|||", "keep": 1}, "a"),
        ("a, b. c. d", {"separator": ". ", "keep": 2}, "a, b. c"),
        ("a b  c", {"separator": " ", "keep": 2}, "a b"),
        (["a", "b", "c"], {"keep": 2}, "a, b"),
        ("a", {"keep": 5}, "a"),
        ("", {}, ""),
    ],
)
def test_what_is_kept(caption, arguments, expected):
    assert visits(caption, shuffle=True, dropout=1, **arguments) == [expected]


def test_draws_differ_by_epoch_and_repeat_with_the_seed():
    pipe = lp.from_table({"caption": [", ".join("abcdefgh")]}).tags("caption", shuffle=True)
    first, again = ([next(iter(batch["caption"])) for _ in range(3) for batch in x] for x in map(lp.Loader, [pipe] * 2))
    assert first == again and len(set(first)) == 3


def test_what_is_not_a_caption_raises(tmp_path):
    touch(tmp_path, "a.txt", text="a, b")
    files = lp.list_files(tmp_path)
    assert files.load_file("path").tags("path", keep=1, dropout=1)[0]["path"] == "a"
    with pytest.raises(lp.RecipeError, match="load_file"):
        files.tags("path", shuffle=True)[0]
    with pytest.raises(lp.SampleError, match=r"'caption' is 3"):
        visits(3)
    with pytest.raises(lp.RecipeError, match="probability"):
        visits("a", dropout=10)
