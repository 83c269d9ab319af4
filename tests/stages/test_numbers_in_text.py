import random

import pytest

from latentpipes.tensors.numerals import plain_numeral


@pytest.mark.parametrize("point", ".,")
def test_numbers_come_back_however_they_are_grouped(point):
    rng = random.Random(0)
    for _ in range(500):
        value = round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 9), 2)
        gap = rng.choice(["", " ", "\xa0", "'", "," if point == "." else "."])
        text = f"{value:,.2f}".translate(str.maketrans({",": gap, ".": point}))
        assert float(plain_numeral(text)) == value, text


@pytest.mark.parametrize(
    ("text", "plain"),
    [("0,125", "0.125"), ("1,5E-3", "1.5E-3"), ("1.2345", "1.2345"), ("1,234,567", "1234567"), ("−2", "-2")],
)
def test_numerals_with_one_meaning(text, plain):
    assert plain_numeral(text) == plain_numeral(text, ",") == plain_numeral(text, ".") == plain


def test_three_digits_after_a_comma_need_the_decimal_mark():
    assert plain_numeral("23,976", ",") == plain_numeral("23.976", ".") == plain_numeral("23.976") == "23.976"
    assert plain_numeral("23,976", ".") == plain_numeral("23.976", ",") == "23976"
    with pytest.raises(ValueError, match=r"may be 23976 or 23\.976"):
        plain_numeral("23,976")


@pytest.mark.parametrize("text", ["", "-", ",", "n/a", "1,2,3", "1 2", "5 s", "50%", "1_0", "e5", "--inf"])
def test_what_is_no_number(text):
    with pytest.raises(ValueError, match="is no number"):
        plain_numeral(text)
