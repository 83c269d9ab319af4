import math
from collections import Counter

import numpy as np
import pytest

from latentpipes.order.hashing import key_of, word, words
from latentpipes.order.permutation import permute
from latentpipes.order.quotas import apportion

SIZES = sorted({1, *(base**power + step for base in (2, 4) for power in range(1, 9) for step in (-1, 0, 1)), 1057})


@pytest.mark.parametrize("size", SIZES)
def test_is_a_permutation_whatever_is_asked_together(size):
    whole = permute(np.arange(size), size, key_of(size))
    assert np.array_equal(np.sort(whole), np.arange(size))
    some = np.random.default_rng(size).integers(size, size=5)
    assert np.array_equal(permute(some, size, key_of(size)), whole[some])


def test_words_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # for the seed 1234567
    assert [word(1234567, n) for n in range(3)] == words(1234567, np.arange(3)).tolist() == published


def scalar_permute(value, size, key):
    """The network again, in Python's own integers."""
    width = math.isqrt(size - 1) + 1
    sides = -(-size // width), width
    while True:
        halves = list(divmod(value, width))
        for turn in range(6):
            side = turn % 2
            halves[side] = (halves[side] + (word(word(key, turn), halves[1 - side]) >> 1)) % sides[side]
        if (value := halves[0] * width + halves[1]) < size:
            return value


@pytest.mark.parametrize("size", [1025, 4097, 10**7, 2**32 + 1, 10**15])
def test_array_arithmetic_does_not_overflow(size):
    positions = [0, 1, size // 3, size - 1]
    key = 2**64 - 1
    assert permute(np.array(positions), size, key).tolist() == [scalar_permute(p, size, key) for p in positions]


@pytest.mark.parametrize(
    ("size", "first"),
    [
        (2, [1, 0]),
        (5, [3, 2, 4, 1, 0]),
        (16, [5, 10, 3, 6, 11, 2]),
        (1023, [579, 429, 851, 888, 797, 250]),
        (1024, [579, 429, 851, 888, 797, 250]),
        (1025, [808, 806, 224, 505, 421, 140]),
        (4096, [487, 59, 2609, 602, 2037, 1353]),
        (65537, [11294, 45110, 22948, 43804, 13540, 46319]),
        (10000000, [5049320, 245844, 5034076, 725354, 2952064, 752120]),
        (8589934592, [1988804672, 6944341833, 1376252682, 8209878134, 6135923485, 538038122]),
    ],
)
def test_golden(size, first):
    assert permute(np.arange(len(first)), size, key_of("golden")).tolist() == first


def test_every_order_of_four_is_about_as_likely():
    counts = Counter(tuple(permute(np.arange(4), 4, key_of(key))) for key in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 50  # chi-square, 23 degrees: p = 0.001


@pytest.mark.parametrize("size", [1025, 40_000])
def test_neighbours_land_independently(size):
    orders = [permute(np.arange(size), size, key_of(key)) * 10 // size for key in range(40_000 // size)]
    cells = np.bincount(np.concatenate([tenth[:-1:2] * 10 + tenth[1::2] for tenth in orders]), minlength=100)
    assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 149  # 99 degrees: p = 0.001


@pytest.mark.parametrize(
    ("total", "weights", "counts"),
    [
        (10, [0.1, 0.2, 0.7], [1, 2, 7]),
        (10, [1, 1, 1], [4, 3, 3]),
        (5, [1000, 1, 0], [4, 1, 0]),
        (1, [1, 3], [0, 1]),
        (0, [0, 0], [0, 0]),
    ],
)
def test_apportion(total, weights, counts):
    assert apportion(total, weights) == counts
