"""However often the data changes within an epoch, each bucket and each source gets its share."""

from collections import Counter
from itertools import islice

import pytest

import latentpipes as lp

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

VIDEOS, IMAGES = {3: 900, 5: 400, 7: 140, 8: 60}, {1: 700, 3: 300}  # the samples of each length
SLACK = {"plain": 2, "buckets": 3, "per_rank": 3, "pack": 8}  # about one batch
BATCHINGS = {
    "plain": lambda pipe: pipe.batch(2),
    "buckets": lambda pipe: pipe.batch(2, by="tokens"),
    "per_rank": lambda pipe: pipe.batch(1, by="tokens", per_rank=True),
    "pack": lambda pipe: pipe.pack(10),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.release)


def source(name, lengths, prefix=""):
    tokens = [length for length, count in lengths.items() for _ in range(count)]
    ids = [f"{name}{prefix}-{number}" for number in range(len(tokens))]
    return lp.from_table({"id": ids, "name": [name] * len(ids), "tokens": tokens}, key="id")


def run(pipe_at, changes, steps, ledger, ranks=1):
    """Return (source, tokens) of each sample that all ranks get, with a new pipe after every `steps`."""
    state, found = {}, []
    for change in range(changes):
        pipe = pipe_at(change)
        for rank in range(ranks):
            loader = lp.Loader(pipe, rank=rank, world_size=ranks, ledger=ledger, on_change="continue")
            loader.load_state_dict(state)
            for batch in islice(loader, steps):
                found += zip(batch["name"], map(int, batch["tokens"]), strict=True)
        state = loader.state_dict()
    return found


def assert_shares(found, images, batching):
    assert sum(name == "image" for name, _ in found) == pytest.approx(len(found) * images, abs=SLACK[batching])
    if batching == "plain":  # the lengths are no buckets, so they come by chance
        return
    counts = Counter(found)
    for name, lengths, share in (("video", VIDEOS, 1 - images), ("image", IMAGES, images)):
        for tokens, count in lengths.items():
            expected = len(found) * share * count / sum(lengths.values())
            assert counts[name, tokens] == pytest.approx(expected, abs=SLACK[batching]), (name, tokens, counts)


@pytest.mark.parametrize(
    ("batching", "shuffle"),
    [
        ("plain", False),
        ("buckets", True),
        ("pack", False),
        *(slow(batching, batching != "buckets") for batching in BATCHINGS),
        slow("per_rank", False),
    ],
)
def test_a_weight_that_moves_at_every_step(batching, shuffle, tmp_path):
    sources = [source("video", VIDEOS), source("image", IMAGES)]

    def pipe_at(change):
        images = 0.35 + change % 2 / 1000
        pipe = lp.mix(sources, proportion=[1 - images, images], epoch_size=1500)
        return BATCHINGS[batching](pipe.shuffle() if shuffle else pipe)

    found = run(pipe_at, 60, 1, tmp_path, ranks=2 if batching == "per_rank" else 1)
    assert_shares(found, 0.35, batching)
    assert batching == "plain" or ("video", 8) in found


@pytest.mark.release
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_rare_source_within_one_bucket_whose_samples_are_all_replaced(shuffle, tmp_path):
    videos = source("video", VIDEOS)

    def pipe_at(change):
        pipe = lp.mix([videos, source("image", {1: 99}, change)], proportion=[19, 1], names=["video", "image"])
        return pipe.shuffle() if shuffle else pipe

    assert run(pipe_at, 80, 1, tmp_path).count(("image", 1)) == pytest.approx(4, abs=1)


@pytest.mark.parametrize("batching", ["plain", slow("buckets"), slow("pack")])
def test_a_schedule_is_followed_through_a_change_at_every_step(batching, tmp_path):
    sources = [source("video", VIDEOS), source("image", IMAGES)]

    def pipe_at(change):
        pipe = lp.mix(sources, proportion={0: [9, 1], 0.1: [5, 5 + change % 2 / 10]}, epoch_size=1500)
        return BATCHINGS[batching](pipe.shuffle())

    found = run(pipe_at, 50, 1, tmp_path)
    assert_shares(found, 0.1 + 0.4 * len(found) / 150 / 2, batching)


def test_a_take_that_cuts_nothing_repeats_nothing(tmp_path):
    def pipe_at(change):
        return lp.mix([source("a", {1: 20}), source("b", {1: 20 + 30 * change})]).take(1000).shuffle()

    first, second = (lp.Loader(pipe_at(change), ledger=tmp_path, on_change="continue") for change in (0, 1))
    seen = [batch["id"][0] for batch in islice(first, 30)]
    second.load_state_dict(first.state_dict())
    seen += [batch["id"][0] for batch in second]
    assert len(seen) == len(set(seen)) == 70


@pytest.mark.parametrize("kind", ["keys", "data"])
def test_a_start_on_unchanged_data_mends_its_snapshot(kind, tmp_path):
    def loader(count):
        return lp.Loader(source("a", {1: count}).shuffle(), ledger=tmp_path, on_change="continue")

    next(iter(first := loader(20)))
    for path in tmp_path.glob(f"{kind}-*"):
        path.write_bytes(path.read_bytes()[:-1])
    loader(20)
    (changed := loader(22)).load_state_dict(first.state_dict())
    assert len(list(changed)) == 21
