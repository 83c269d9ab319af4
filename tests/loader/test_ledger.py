"""Changes of the data within an epoch, case by case. test_long_runs.py combines them at random."""

import os
import pickle
import random
import shutil
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import latentpipes as lp
from latentpipes.plan.tables import tables_of
from latentpipes.stored.key_hashes import HashIndex, KeyHashes
from tests.helpers import assert_same, ids, with_noise
from tests.loader.tools import as_format_1
from tests.recipes.tools import write_shard
from tests.servers import s3_server

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def table(numbers, **options):
    return lp.from_table({"id": list(numbers)}, key="id", **options).map(with_noise)


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "run/ledger"


@pytest.fixture
def after(ledger):
    """after(earlier, pipe) is a loader of `pipe` that has loaded the state of the loader `earlier`, if any."""

    def make(earlier, pipe, size=2, window=None, **options):
        options = {"ledger": ledger, "on_change": "continue"} | options
        loader = lp.Loader(pipe.shuffle(window).batch(size), **options)
        loader.load_state_dict(earlier.state_dict() if earlier is not None else {})
        return loader

    return make


def test_a_change_is_logged_and_what_follows_resumes_and_replays_bit_for_bit(after, caplog):
    first = after(None, table(range(20)))
    seen = ids(islice(first, 4))
    second = after(first, table(range(5, 30)), num_workers=1)
    assert "10 samples added and 5 removed; 0 sources added and 0 removed" in caplog.text
    assert f"had 8 samples, and {len(set(range(5, 30)) - set(seen))} are to come" in caplog.text
    assert (second.epoch, second.step, second.global_step) == (0, 4, 4)
    batches, iterator = [], iter(second)
    batches += islice(iterator, 2)
    caplog.clear()
    third = pickle.loads(pickle.dumps(after(second, table(range(5, 30)), on_change="raise")))
    assert not caplog.text
    batches += iterator
    assert sorted(ids(batches)) == sorted(set(range(5, 30)) - set(seen))
    assert_same(list(third), batches[2:])
    assert_same([third.batch_at(0, 4 + step) for step in range(len(batches))], batches)
    with pytest.raises(lp.StateError, match="changed at epoch 0, step 4"):
        third.keys_at(0, 3)
    plain = after(None, table(range(5, 30)))
    plain.set_epoch(1)
    assert_same(list(second), list(plain))
    assert after(second, table(range(5, 30)), ledger=None, on_change="raise").global_step == 4 + len(batches) + 13


def test_the_other_choices(after):
    first = after(None, table(range(20)))
    next(iter(first))
    with pytest.raises(lp.StateError, match="on_change='continue'"):
        after(first, table(range(21)), on_change="raise")
    with pytest.warns(lp.PipeWarning, match="skips 18 samples"):
        assert after(first, table(range(21)), on_change="next_epoch", ledger=None).epoch == 1
    with pytest.raises(lp.RecipeError, match="needs a ledger"):
        after(first, table(range(21)), ledger=None)
    with pytest.raises(lp.StateError, match="only the ledger knows"):
        after(after(first, table(range(21))), table(range(21)), ledger=None, on_change="raise")


def test_replacing_bad_samples_lets_only_losses_pass(after):
    def mix(numbers, share=1):
        return lp.mix([table(numbers), table(range(50, 60))], proportion=[share, 1])

    first, options = after(None, mix(range(20))), {"on_error": "replace", "on_change": "raise", "max_errors": 2}
    next(iter(first))
    assert after(first, mix(range(2, 20)), **options).step == 1
    for pipe, more in [
        (mix(range(3, 20)), {}),
        (mix(range(1, 21)), {}),
        (mix(range(19), 3), {}),
        (mix(range(19)), {"seed": 1}),
    ]:
        with pytest.raises(lp.StateError, match="does not fit"):
            after(first, pipe, **options, **more)


def test_new_samples_join_the_pass_that_is_under_way(after):
    def mix(numbers):
        return lp.mix([table(numbers), table(range(100, 110))], proportion=[1, 1], epoch_size=400)

    first = after(None, mix(range(10)), 1)
    seen = Counter(number for number in ids(islice(first, 112)) if number < 100)
    assert sorted(seen.values()) == [5] * 4 + [6] * 6
    second, due = after(first, mix(range(13)), 1), {n for n in range(13) if seen[n] < 6}
    came = [number for number in ids(islice(second, 8)) if number < 100]
    came += [number for number in ids(after(second, mix(range(14)), 1)) if number < 100]
    assert len(came) == 144 and sorted(came[:8]) == sorted(due | {13})
    assert all(sorted(came[start : start + 14]) == list(range(14)) for start in range(8, 130, 14))


def test_sources_with_the_same_keys_are_told_apart_by_their_folders(after):
    first = after(
        None, lp.mix([table(range(10), root="/a/x"), table(range(10), root="/b/x")]).select("id", "__source__")
    )
    seen = {("ab"[s], n) for x in islice(first, 5) for s, n in zip(x["__source__"].tolist(), ids([x]), strict=True)}
    sources = [table(range(12), root=f"/moved/{name}/x") for name in "cba"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", lp.PipeWarning)
        second = after(first, lp.mix(sources).select("id", "__source__"))
    rest = [("cba"[s], n) for x in second for s, n in zip(x["__source__"].tolist(), ids([x]), strict=True)]
    assert sorted([*seen, *rest]) == [(name, number) for name in "abc" for number in range(12)]


@pytest.mark.parametrize(("before", "later"), [("ab", "xyz"), ("abc", "xy"), ("aa", "caa")])
def test_sources_that_nothing_tells_apart_need_names(after, before, later):
    def mix(folders, names=None):
        sources = [table(range(10), root=f"/{folder}") for folder in folders]
        return lp.mix(sources, names=names and list(names)).select("id", "__source__")

    def pairs(batches, names):
        return [(names[s], n) for x in batches for s, n in zip(x["__source__"].tolist(), ids([x]), strict=True)]

    old_names, new_names = "pqr"[: len(before)], "qpr"[: len(later)]
    first = after(None, mix(before))
    seen = pairs(islice(first, 4), old_names)
    with pytest.raises(lp.StateError, match=rf"/{later[-1]}.*/{before[0]}.*names="):
        after(first, mix(later))
    rest = pairs(after(after(first, mix(before, old_names)), mix(later, new_names)), new_names)
    assert sorted(rest) == sorted({(name, n) for name in new_names for n in range(10)} - set(seen))


def test_sources_with_the_same_keys_that_keep_their_positions_need_no_names(after):
    first = after(None, lp.mix([table(range(10), root=f"/{folder}") for folder in "ab"]))
    seen = ids(islice(first, 4))
    rest = ids(after(first, lp.mix([table(range(12), root=f"/{folder}") for folder in "xy"])))
    assert sorted(seen + rest) == sorted([*range(12)] * 2)


def test_a_source_may_be_split_and_joined_again(after):
    first = after(None, table(range(30)))
    seen = ids(islice(first, 4))
    second = after(first, lp.mix([table(range(10)), table(range(10, 30))]))
    seen += ids(islice(second, 4))
    assert sorted(seen + ids(after(second, table(range(31))))) == list(range(31))


@pytest.mark.parametrize("key", [None, "id"])
def test_records_without_keys_and_with_equal_ones_keep_their_identity(after, key):
    numbers = [*range(10), 7, 7, 8]
    first = after(None, lp.from_table({"id": numbers}, key=key))
    seen = ids(islice(first, 3))
    rest = ids(after(first, lp.from_table({"id": [20, 7, *reversed(numbers)]}, key=key)))
    assert sorted(seen + rest) == sorted([20, 7, *numbers])


def test_weights_for_each_sample_may_change(after):
    def weighted(weights):
        return lp.from_table({"id": range(12), "w": weights * 4}, key="id").weight("w")

    first = after(None, weighted([1, 2, 0]))
    seen = Counter(ids(islice(first, 3)))
    total = seen + Counter(ids(after(first, weighted([3, 0, 1]))))
    assert total == Counter({number: max([3, 0, 1][number % 3], seen[number]) for number in range(12)})


def test_shards_cost_a_few_bytes_each_and_keep_their_window(after, ledger, tmp_path):
    (data := tmp_path / "data").mkdir()
    for shard in range(20):
        write_shard(data / f"{shard:02}.safetensors", list(range(shard * 500, shard * 500 + 500)))

    def loader(earlier):
        return after(earlier, lp.safetensors_rows(data).select("__key__"), 250, window=2)

    first = loader(None)
    assert sum(file.stat().st_size for file in ledger.iterdir()) < 700 + 16 * 20
    seen = [key for batch in islice(first, 9) for key in batch["__key__"]]
    (data / "00.safetensors").rename(data / "20.safetensors")
    rest = [key for batch in loader(first) for key in batch["__key__"]]
    every = {f"{shard:02}.safetensors#{row}" for shard in range(1, 21) for row in range(500)}
    assert sorted(rest) == sorted(every - set(seen))
    shards = np.array([int(key[:2]) for key in rest])
    spans = np.array([np.flatnonzero(shards == shard)[[0, -1]] for shard in set(shards)])
    assert max(((spans[:, 0] <= start) & (start <= spans[:, 1])).sum() for start in spans[:, 0]) == 2


def test_a_snapshot_takes_under_16_bytes_a_sample_and_other_weights_add_little(ledger):
    pick = random.Random(0)
    rows = [{"id": pick.randbytes(16).hex(), "shape": pick.randrange(41)} for _ in range(5000)]
    for repeat in (1, 2):
        lp.Loader(lp.mix([lp.from_table(rows, key="id")], repeat=[repeat]).batch(by="shape"), ledger=ledger)
    assert sum(file.stat().st_size for file in ledger.iterdir()) < 11 * 5000


def test_a_key_has_one_hash_wherever_it_stands():
    keys = [prefix + "é" * count for prefix in ("", "a", "ab", "\0") for count in range(1, 40)]

    def hashes(column):
        return KeyHashes.of(tables_of(lp.from_table(pa.table({"id": column}), key="id"))[0]).hashes().tolist()

    assert len(set(hashes(keys))) == len(keys)
    assert hashes(pa.array(keys[::-1]).dictionary_encode())[::-1] == hashes(keys)
    assert hashes(pa.array(keys).slice(7)) == hashes(keys)[7:]


@pytest.mark.parametrize("kind", ["keys", "data", "segment"])
@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_missing_or_damaged_file_is_named_with_a_way_out(after, ledger, kind, fault):
    first = after(None, table(range(20)))
    next(iter(first))
    second = after(first, table(range(21)))
    for file in ledger.glob(f"{kind}-*"):
        file.unlink() if fault == "missing" else file.write_bytes(file.read_bytes()[:-1] + b"\xa5")
    third = after(None, table(range(22)))
    with pytest.raises(lp.StateError, match=rf"{kind}-\w+\.ledger, which is {fault}\. Give.*strict=False"):
        third.load_state_dict(second.state_dict())
    assert third.global_step == 0
    third.load_state_dict(second.state_dict(), strict=False)
    assert (third.epoch, third.global_step) == (1, 1)


def test_a_run_of_the_first_release_can_adopt_a_ledger(after):
    def mix(count):  # one source has keys that only number its records
        return lp.mix([lp.from_table({"id": range(count)}), table(range(50, 54))], repeat=[2, 1]).select("id")

    first = after(None, mix(10), ledger=None, on_change="raise")
    state = as_format_1(first.state_dict())
    first.load_state_dict(state)
    seen = ids(islice(first, 3))
    state, second = as_format_1(first.state_dict()), after(None, mix(12))
    with pytest.raises(lp.StateError, match="build a loader with ledger= on the data as it was"):
        second.load_state_dict(state)
    after(None, mix(10))
    second.load_state_dict(state)
    assert sorted(seen + ids(second)) == sorted([*range(12), *range(12), *range(50, 54)])


def test_a_kill_while_it_is_written_does_no_harm(after, ledger):
    first = after(None, table(range(20)))
    seen = ids(islice(first, 3))
    for survived in range(3):  # the keys, the order, the segment
        if not (child := os.fork()):
            calls = iter(range(survived))
            os.fsync = lambda file, calls=calls: next(calls, None) is None and (os.ftruncate(file, 30), os._exit(9))
            try:
                after(first, table(range(25 + survived)))
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        assert sorted(seen + ids(after(first, table(range(25 + survived))))) == list(range(25 + survived))


def test_it_may_move_and_be_a_url(after, ledger, tmp_path):
    first = after(None, table(range(20)))
    seen = ids(islice(first, 3))
    with s3_server() as server:
        url, options = server.upload(ledger)
        shutil.rmtree(ledger)
        second = after(first, table(range(25), storage_options=options), ledger=url)
        seen += ids(islice(second, 2))
        seen += ids(after(second, table(range(27), storage_options=options), ledger=url))
    assert sorted(seen) == list(range(27))
    memory = f"memory://{tmp_path.name}"
    first = after(None, table(range(20)), ledger=memory)
    assert sorted(ids(islice(first, 3)) + ids(after(first, table(range(22)), ledger=memory))) == list(range(22))


def test_one_that_cannot_be_written_is_an_error_at_start(after, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(lp.StorageError, match=r"the ledger .*file cannot be used"):
        after(None, table(range(3)), ledger=tmp_path / "file")


def test_hashes_that_agree_but_for_their_last_bits_are_found():
    pick = np.random.default_rng(0)
    ours, theirs = (pick.permutation(3000)[:2000].astype(np.uint64) * np.uint64(300) for _ in range(2))
    here, there = HashIndex(ours).common(HashIndex(theirs))
    assert ours[here].tolist() == theirs[there].tolist() == sorted(set(ours.tolist()) & set(theirs.tolist()))
