"""Bad samples, faulty encoders, kills and full disks."""

import itertools
import json
import os
import resource
import signal
import threading
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import latentpipes as lp
from latentpipes.stored import shard_writer
from tests.helpers import assert_same
from tests.precomputing.tools import (
    Counting,
    assert_holds,
    captions,
    clips,
    double,
    doubled,
    embed,
    forked,
    read,
    run,
    stored,
    strict,
    write_clip,
)


def reported(out):
    return sorted((line["key"], line["kind"]) for line in map(json.loads, (out / "bad.jsonl").read_text().splitlines()))


def spoil(data):
    (data / "001.npy").write_bytes(b"")  # which shows in the table
    (data / "002.txt").unlink()
    (data / "002.txt").symlink_to("gone")  # which shows in a worker
    write_clip(data, 4, value=3e38)  # which shows in the result
    return [("001.npy", "unreadable"), ("002.npy", "missing"), ("004.npy", "not_finite")]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (3, 0)])
def test_bad_samples_are_skipped_reported_and_tried_again(ranks, workers, data, out, tmp_path):
    expected, bad = doubled(data), spoil(data)
    with pytest.warns(lp.PipeWarning, match="Skipped . bad sample"):
        for rank in range(ranks):
            run(clips(data), double, out, rank=rank, world_size=ranks, num_workers=workers)
        run(captions(data), embed, tmp_path / "text")
    assert reported(out) == bad
    with pytest.warns(lp.PipeWarning, match="Left out . bad sample.*bad.jsonl"):
        found = read([tmp_path / "text", out], keys="mean")
    assert_same(found, {key: x for key, x in expected.items() if key not in dict(bad)})
    with pytest.warns(lp.PipeWarning, match="Left out"):
        assert len(clips(data).exclude(out / "bad.jsonl")) == 7
    assert run(clips(data), double, out, dry_run=True).todo == {"failed before": 2}

    write_clip(data, 1)
    (data / "002.txt").write_text("mended")  # its fingerprint stays
    with pytest.warns(lp.PipeWarning, match="Skipped 1 bad sample"):
        assert run(clips(data), double, out).computed == 2
    assert reported(out) == bad[2:]
    with pytest.warns(lp.PipeWarning, match="Left out"):
        assert run(clips(data).exclude(out / "bad.jsonl"), double, out, max_errors=0).todo == {}
    assert reported(out) == bad[2:]


def test_too_many_bad_samples_end_the_run_and_keep_its_work(data, out):
    spoil(data)
    with pytest.raises(lp.SampleError, match=r"(?s)more than max_errors=0.*001\.npy"):
        run(clips(data), double, out, max_errors=0)
    with pytest.raises(lp.SampleError, match=r"(?s)3 samples.*max_errors=2.*004\.npy.*Inf"):
        run(clips(data), double, out, max_errors=2)
    assert [key for _, key, _ in stored(out)] == ["000.npy"] and len(reported(out)) == 3


def test_samples_that_cannot_be_collated_are_the_pipes_fault(data, out):
    with pytest.raises(lp.SampleError, match="in the same batch"):
        run(lp.list_files(data, "*.npy").load_numpy("path").batch(2), double, out)


@pytest.mark.parametrize("error", [ZeroDivisionError(), lp.SampleError("mine"), KeyboardInterrupt()])
def test_an_error_of_the_encoder_is_raised_after_a_commit(error, data, out):
    def failing(batch):
        if batch["clip"][0, 0, 0] == 1:
            raise error
        return double(batch)

    with pytest.raises(type(error)) as caught:
        run(clips(data), failing, out)
    assert caught.value is error and len(stored(out)) == 5
    assert isinstance(error, KeyboardInterrupt) or "001.npy, 003.npy, 005.npy" in error.__notes__[0]
    assert run(clips(data), double, out).todo == {"unfinished": 5}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.ones(3), "Return a dict"),
        ({}, "Return a dict"),
        ({"x": ["a", "b", "c"]}, "must be a tensor"),
        ({"x": torch.ones(2, 3)}, r"shape \[2, 3\], for a batch of 3"),
        ({"x": torch.tensor(1)}, r"shape \[\]"),
        ({"x": [torch.ones(1)]}, "1 tensors, for a batch of 3"),
        ({"x": torch.ones(3, dtype=torch.complex128)}, "cannot hold complex128"),
    ],
)
@pytest.mark.filterwarnings("ignore:The encoder")
def test_a_result_of_the_wrong_form_is_refused(result, message, data, out):
    with pytest.raises(lp.RecipeError, match=message):
        run(clips(data), lambda _: result, out)
    assert not stored(out)


def test_other_fields_need_another_version(data, out):
    run(clips(data).take(4), double, out)
    with pytest.raises(lp.RecipeError, match=r"returned other.*mean.*version"):
        run(clips(data), lambda batch: {"other": batch["clip"]}, out)


def test_the_encoder_runs_here_without_gradients_and_may_reuse_its_memory(data, out):
    class Model(torch.nn.Module):
        def __init__(self, device):
            super().__init__()
            self.weight, self.memory = torch.nn.Parameter(torch.tensor(2.0, device=device)), torch.zeros(3, 2, 3)
            self.home = os.getpid(), threading.get_ident()

        def forward(self, batch):
            assert not (self.training or torch.is_grad_enabled()) and self.home == (os.getpid(), threading.get_ident())
            count, _, width = batch["clip"].shape
            return {"mean": self.memory[:count, :, :width].copy_(batch["clip"] * self.weight)}

    run(clips(data), Model, out, num_workers=1, device="cpu")
    assert_holds(out, doubled(data))


@pytest.mark.parametrize(
    ("options", "sizes"), [({}, [10]), ({"shard_size": 4000}, [5, 5]), ({"shard_seconds": 0}, [3, 2] * 2)]
)
def test_shards_close_by_size_and_by_time(options, sizes, data, out):
    run(clips(data), double, out, **options)
    assert [len(pq.read_table(path)) for path in sorted(out.glob("shards/*.parquet"))] == sizes


def test_the_encoder_goes_on_while_a_shard_is_written_but_only_one_shard_ahead(data, out, monkeypatch):
    put, calls, ahead, went_on = shard_writer.write_atomically, [], [], threading.Event()

    def slow(storage, path, chunks):
        assert went_on.wait(60)
        put(storage, path, chunks)
        if path.endswith(".parquet"):
            ahead.append(len(calls) - len(ahead))

    def encode(batch):
        calls.append(1)
        if len(calls) == 2:
            went_on.set()
        return double(batch)

    monkeypatch.setattr(shard_writer, "write_atomically", slow)
    run(clips(data), encode, out, shard_size=1)
    assert len(ahead) == 4 and max(ahead) == 2


def finish(data, out, ranks):
    """On other ranks; only what was not committed is done."""
    committed, encoder = {int(result["mean"][0, 0]) // 2 for *_, result in stored(out)}, Counting(double)
    for rank in range(ranks):
        run(clips(data), encoder, out, rank=rank, world_size=ranks)
    assert sorted(encoder.seen) == sorted(set(range(10)) - committed)
    assert_holds(out, doubled(data))
    return len(committed)


def killed_at(moment, work):
    """Before or after one of the calls that make a change on disk visible."""

    def doomed():
        moments = itertools.count()

        def watched(call):
            def wrapper(*args, **kwargs):
                if next(moments) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*args, **kwargs)

            return wrapper

        os.fsync, os.unlink = watched(os.fsync), watched(os.unlink)
        Path.unlink = watched(Path.unlink)  # which follows each rename
        work()

    code = forked(doomed)
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.filterwarnings("ignore:Dropped")
def test_sigkill_at_any_moment(data, tmp_path):
    counts = []
    for moment in itertools.count():
        out = tmp_path / str(moment)
        if not killed_at(moment, lambda: run(clips(data), double, out, shard_size=4000)):  # noqa: B023
            break
        if stored(out):
            expected = doubled(data)
            assert_same(read(out, missing="drop"), {key: expected[key] for _, key, _ in stored(out)})
        counts.append(finish(data, out, ranks=1 + moment % 3))
    assert set(counts) == {0, 5, 10} and len(counts) >= 12


@pytest.mark.filterwarnings("ignore:Dropped")
def test_sigkill_at_any_moment_with_variants_and_constants(data, tmp_path):
    def encode(batch):
        return {"mean": batch["clip"] * 2}

    def work(out, **options):
        pipe = clips(data).take(3).variants({"by": [1, 10]}).variants(2).map(shaken).select("clip")
        return strict(pipe, encode, out, shard_size=7000, constants={"one": {"clip": torch.ones(2, 2)}}, **options)

    def visits(out, **options):
        loader = lp.Loader(
            lp.precomputed_rows(out, **options).select("*", "__key__").dropout("mean", 0.2, constant="one")
        )
        return [(batch["__key__"], batch["mean"].flatten()[0].item()) for _ in range(3) for batch in loader]

    work(tmp_path / "whole")
    whole, counts = {fingerprint: result for fingerprint, _, result in stored(tmp_path / "whole")}, set()
    for moment in itertools.count():
        out = tmp_path / str(moment)
        if not killed_at(moment, lambda: work(out)):  # noqa: B023
            break
        counts.add(before := len(stored(out)))
        if 1 < before < 13:  # a sample that lacks one of its variants is not served
            assert len(lp.precomputed_rows(out, missing="drop")) <= (before - 1) // 4
        for rank in range(2):
            work(out, rank=rank, world_size=2)
        assert len(stored(out)) == 13 and visits(out) == visits(tmp_path / "whole")
        assert_same(
            {
                fingerprint: result
                for fingerprint, _, result in sorted(stored(out), key=lambda x: list(whole).index(x[0]))
            },
            whole,
        )
    assert {0, 1, 13} < counts


def shaken(sample, rng):
    return {"clip": sample["clip"] * sample["by"] + rng.uniform()}


def test_sigkill_at_any_moment_of_a_prune(data, tmp_path):
    for moment in itertools.count():
        out = tmp_path / str(moment)
        run(clips(data), double, out, shard_size=4000)
        killed = killed_at(moment, lambda: run(clips(data).take(9), double, out, prune=True))  # noqa: B023
        assert run(clips(data).take(9), double, out, prune=True).todo == {}
        assert_holds(out, dict(list(doubled(data).items())[:9]))
        assert len(stored(out)) == 9 and len(list(out.glob("shards/*"))) == 4
        if not killed:
            break
    assert moment > 6


def test_a_full_disk_is_an_error_and_leaves_whole_shards(data, out):
    def encode(batch):
        if batch["clip"][0, 0, 0] == 1:
            while not list(out.glob("shards/*.parquet")):
                time.sleep(0.001)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))  # room for a shard, but not for its index
        return double(batch)

    def work():
        with pytest.raises(lp.StorageError, match=r"shards/.*File too large"):
            run(clips(data), encode, out, shard_size=4000)

    assert forked(work) == 0 and not list(out.rglob("*.partial"))
    assert finish(data, out, ranks=2) == 5


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_commits_what_is_in_hand_and_then_ends_the_process(workers, data, out):
    def encode(batch):
        if batch["clip"][0, 0, 0] == 7:
            os.killpg(0, signal.SIGTERM)  # as a scheduler does
            time.sleep(600)  # which the signal breaks off
        return double(batch)

    def work():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        run(clips(data), encode, out, num_workers=workers)

    assert forked(work) == -signal.SIGTERM
    assert finish(data, out, ranks=2) == 8


def test_a_programs_own_handler_of_sigterm_is_called_after_the_commit(data, out):
    def encode(batch):
        if batch["clip"][0, 0, 0] == 1:
            signal.raise_signal(signal.SIGTERM)
        return double(batch)

    seen = []
    usual = signal.signal(signal.SIGTERM, mine := lambda *_: seen.append(len(stored(out))))
    try:
        report = run(clips(data), encode, out)
    finally:
        assert signal.signal(signal.SIGTERM, usual) is mine
    assert (report.interrupted, report.computed, seen) == (True, 5, [5])
