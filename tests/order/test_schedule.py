import random

import numpy as np
import pytest

from latentpipes.order.order import Bucket, Order, Part
from latentpipes.order.packing import pack
from latentpipes.order.schedule import PackSchedule, PerRankSchedule, SameBucketSchedule


def cursors_after(schedule, cursor):
    return [share.after for share in schedule.shares(cursor, cursor.epoch, 0)]


@pytest.mark.parametrize("kind", [SameBucketSchedule, PerRankSchedule, PackSchedule])
@pytest.mark.parametrize("case", range(60))
def test_skipping_reaches_the_cursor_that_walking_does(case, kind):
    pick = random.Random(case)
    totals = [pick.randint(1, 40) for _ in range(pick.randint(1, 5))]
    sizes = [pick.randint(1, 7) for _ in totals]
    layouts = [pack(sizes, totals, 12, [range(len(totals))])] if kind is PackSchedule else []
    schedule = kind(totals, sizes, case % 3 == 0, pick.choice([None, case]), pick.randint(1, 3), *layouts)
    cursors = [schedule.start(2), *cursors_after(schedule, schedule.start(2))]
    assert len(cursors) == len(schedule) + 1
    if kind is SameBucketSchedule or not schedule.drop_last:  # the others only estimate what they drop
        assert sum(cursors[-1].done) == sum(totals) - schedule.dropped()
    for first in (0, len(cursors) // 2):
        assert cursors_after(schedule, cursors[first]) == cursors[first + 1 :]
        assert [schedule.skip(cursors[first], 2, count) for count in range(len(cursors) - first)] == cursors[first:]


def test_buckets_take_turns_through_the_epoch_and_differently_each_epoch():
    schedule = SameBucketSchedule([400, 100], [2, 2], False, 0, 1)
    turns = [[share.spans[0].bucket for share in schedule.shares(schedule.start(epoch), epoch, 0)] for epoch in (0, 1)]
    assert turns[0] != turns[1]
    assert all(9 <= sum(turns[0][start : start + 50]) <= 11 for start in range(0, 250, 50))


@pytest.mark.parametrize(
    ("length", "shares"),
    [(8, [[0, 1], [2, 3], [4, 5], [6, 7]]), (5, [[0, 1], [2], [3], [4]]), (3, [[0], [1], [2], [0]]), (1, [[0]] * 4)],
)
def test_a_short_step_is_split_evenly_and_padded_only_where_a_rank_would_get_nothing(length, shares):
    schedule = SameBucketSchedule([length], [2], False, None, 4)
    spans = [next(schedule.shares(schedule.start(0), 0, rank)).spans[0] for rank in range(4)]
    assert [list(range(start, start + count)) for _, start, count in spans] == shares


@pytest.mark.parametrize("window", [1, 2, 5])
def test_a_window_keeps_that_many_shards_open(window):
    edges = np.array([0, 30, 31, 90, 140, 200, 260, 300])
    order = Order([Bucket((), [Part(0, 300, 300, None, edges)])], 0, True, window)
    epochs = [order.locate(epoch, 0, np.arange(300))[1] for epoch in (0, 1)]
    assert epochs[0].tolist() != epochs[1].tolist()
    for rows in epochs:
        assert sorted(rows) == list(range(300))
        shards = np.searchsorted(edges, rows, "right") - 1
        spans = [np.flatnonzero(shards == shard)[[0, -1]] for shard in range(7)]
        assert max(sum(first <= place <= last for first, last in spans) for place in range(300)) == window
        assert (np.diff(rows) == 1).mean() < 0.1


def test_a_mix_of_billions_deals_each_position_once():
    parts = [Part(0, 5 * 10**9, 5 * 10**9), Part(1, 3 * 10**9, 3 * 10**9)]
    streams, rows = Order([Bucket((), parts)]).locate(0, 0, np.arange(8 * 10**9 - 8, 8 * 10**9))
    assert rows[streams == 0].tolist() == list(range(5 * 10**9 - 5, 5 * 10**9))
    assert rows[streams == 1].tolist() == list(range(3 * 10**9 - 3, 3 * 10**9))


@pytest.mark.parametrize("quotas", [(25500, 100), (100, 25500), (12800, 12000, 800), (23040, 2560)])
def test_a_rare_source_reaches_every_rank(quotas):
    order = Order([Bucket((), [Part(source, quota, quota) for source, quota in enumerate(quotas)])], 0, True)
    sources, rows = order.locate(0, 0, np.arange(25600))
    assert all(sorted(rows[sources == source]) == list(range(quota)) for source, quota in enumerate(quotas))
    rare = np.flatnonzero(sources == np.argmin(quotas))
    by_rank = np.bincount(rare // 32 % 8, minlength=8)
    assert np.abs(by_rank - len(rare) / 8).max() < 4 * (len(rare) / 8) ** 0.5 and by_rank.min() > 0
    assert np.diff(rare).max() <= 2.5 * 25600 / len(rare)


def test_a_windowed_source_that_is_drawn_in_part_is_reshuffled_and_covered():
    order = Order([Bucket((), [Part(0, 2000, 1800, None, np.arange(0, 2001, 100))])], 0, True, 4)
    epochs = [order.locate(epoch, 0, np.arange(1800))[1] for epoch in range(10)]
    assert all(len(set(rows)) == 1800 for rows in epochs)
    assert set(np.bincount(np.concatenate(epochs))) == {9}
    mates = [
        {(a, b) for batch in rows.reshape(-1, 20).tolist() for a in batch for b in batch if a < b}
        for rows in epochs[:2]
    ]
    assert len(mates[0] & mates[1]) < 0.05 * len(mates[0])
    assert all(len(set(part // 100)) <= 4 for rows in epochs for part in rows.reshape(-1, 200))
