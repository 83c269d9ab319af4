"""Runs that would keep stale results or lose good ones raise before they write, and so do readers of such results."""

import collections
import shutil

import numpy as np
import pytest
import torch

import latentpipes as lp
from tests.precomputing.tools import assert_holds, clips, double, doubled, files_in, read, run, stored, strict
from tests.servers import http_server

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def numbers(count, **columns):
    return lp.from_table({"id": range(count), **columns}, key="id").batch(50)


def copy(name):
    return lambda batch: {name: batch["id"] * 1.0}


@pytest.mark.parametrize("prune", [False, True, "only"])
def test_a_trial_on_a_few_samples_changes_nothing_unless_that_is_confirmed(prune, data, out):
    run(clips(data), double, out)
    before = files_in(out)
    with pytest.raises(lp.RecipeError, match=r"10 samples.*lacks 2.*accept_removals"):
        run(clips(data).take(8), double, out, prune=prune)
    assert run(clips(data).take(8), double, out, dry_run=True).removed == 2 and files_in(out) == before
    assert run(clips(data).take(4), double, out, prune=prune, accept_removals=True).pruned == 6 * bool(prune)
    assert len(read(out)) == 4


@pytest.mark.parametrize("probes", [False, True])
@pytest.mark.parametrize("prune", [True, "only"])
def test_prune_spares_the_results_of_inputs_that_are_out_of_reach(probes, prune, data, out, tmp_path):
    def pipe(ids):  # "a" and "b" share one result
        rows = [{"id": x, "clip": f"00{n}.npy"} for x, n in zip("abcd", (0, 0, 1, 2), strict=True) if x in ids]
        table = lp.from_table(rows, key="id", paths="clip", root=data)
        return (table.probe("clip") if probes else table).load_numpy("clip").select("clip")

    run(pipe("abcd"), double, out)
    (data / "000.npy").rename(tmp_path / "away")
    pruned = [run(pipe("bc"), double, out, prune=prune, accept_removals=True).pruned for _ in range(3)]
    (tmp_path / "away").rename(data / "000.npy")
    assert pruned == [1, 0, 0] and run(pipe("bc"), double, out).todo == {}


def test_prune_can_make_room_before_the_work_is_done(data, out):
    run(clips(data), double, out)
    report = run(clips(data), double, out, version="2", prune="only")
    assert (report.pruned, report.computed, list(out.glob("shards/*"))) == (10, 0, [])
    assert run(clips(data), double, out, version="2").todo == {"unfinished": 10}


def test_a_run_stops_after_one_batch_of_each_bucket_if_the_disk_is_too_small(out, monkeypatch, capsys):
    def encode(batch):
        return {"z": torch.ones(len(batch["id"]), int(batch["size"][0]))}

    pipe = numbers(1000, size=[10, 1000] * 500).batch(by="size")  # 2.02 MB in all
    usage = collections.namedtuple("usage", "total free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(10**9, 1_900_000))
    with pytest.raises(lp.StorageError, match=r"about 2\.0 MB.*1\.9 MB free"):
        run(pipe, encode, out)
    assert len(stored(out)) == 100
    monkeypatch.setattr("latentpipes.progress.LOG_EVERY", 0)
    assert run(pipe, encode, out).computed == 900
    assert "900 of 900" in (last := capsys.readouterr().err.splitlines()[-1]) and "1.8 MB" in last


def test_a_server_without_versions_needs_consent_to_compare_sizes(data, out):
    def remote(**options):
        return lp.list_files(server.url, "*.npy", to="clip", **options).load_numpy("clip").select("clip")

    with http_server(data, versions=False) as server:
        with pytest.raises(lp.RecipeError, match=r"000\.npy.*ETag.*compare"):
            run(remote(), double, out)
        assert [run(remote(storage_options={"compare": "size"}), double, out).computed for _ in range(2)] == [10, 0]
    assert_holds(out, doubled(data))


@pytest.mark.parametrize(("count", "failed", "stops"), [(100, 10, False), (100, 11, True), (1100, 11, False)])
def test_many_failed_samples_must_be_excluded(count, failed, stops, out):
    strict(numbers(count), lambda batch: {"z": (batch["id"] - float(failed)).sqrt()}, out)
    excluding = lp.recipes.precomputed(out).exclude(out / "bad.jsonl")
    assert len(excluding) == count - failed and len(lp.mix([excluding, excluding])) == 2 * (count - failed)
    if stops:
        with pytest.raises(lp.SampleError, match=r"11 of its 100.*exclude\(.*bad\.jsonl"):
            read(out)
        run(numbers(count).exclude(out / "bad.jsonl"), copy("z"), out)
    assert len(read(out)) == count - failed


def test_files_that_fail_at_start_up_count_as_failed(tmp_path, out):
    for number in range(20):
        np.save(tmp_path / f"{number}.npy", np.ones(2)) if number < 9 else (tmp_path / f"{number}.npy").touch()
    run(lp.list_files(tmp_path, "*.npy", to="clip").probe("clip").load_numpy("clip").select("clip"), double, out)
    with pytest.raises(lp.SampleError, match="11 of its 20"):
        read(out)


def test_outputs_that_disagree_about_a_column_are_not_joined(tmp_path):
    both = [tmp_path / "video", tmp_path / "audio"]
    for folder, start in zip(both, (17, 33), strict=True):
        strict(numbers(3, start=[0, start, 0], score=[float("nan")] * 3), copy(folder.name), folder)
    with pytest.raises(lp.RecipeError, match=r"video and .*audio disagree about 'start' for 1 sample: 1 has 17 and 33"):
        read(both)
    assert read(both, may_differ="start", columns="start")["1"]["start"] == 33


def test_a_reader_pins_a_version_and_a_state_keeps_to_it(out, tmp_path):
    def loader(on_change="continue", **options):
        return lp.Loader(
            lp.recipes.precomputed(out, **options).batch(2), ledger=tmp_path / "ledger", on_change=on_change
        )

    strict(numbers(8), lambda batch: {"z": batch["id"] + 1}, out, version="one")
    next(iter(first := loader()))
    strict(numbers(9), lambda batch: {"z": -batch["id"]}, out, version="two")
    for on_change in ("raise", "continue", "next_epoch"):
        with pytest.raises(lp.StateError, match=r"one.*two.*version="):
            loader(on_change).load_state_dict(first.state_dict())
    (pinned := loader(version="one")).load_state_dict(first.state_dict())
    assert [x for batch in pinned for x in batch["z"].tolist()] == [3, 4, 5, 6, 7, 8]
    with pytest.raises(lp.RecipeError, match=r"'three'.*one.*two"):
        loader(version="three")


def test_a_state_resumes_when_an_output_is_added(tmp_path):
    for name in "ab":
        strict(numbers(4), copy(name), tmp_path / name, version=name)
    next(iter(first := lp.Loader(lp.precomputed_rows(tmp_path / "a"))))
    (second := lp.Loader(lp.precomputed_rows([tmp_path / "a", tmp_path / "b"]))).load_state_dict(first.state_dict())
    assert [int(batch["b"]) for batch in second] == [1, 2, 3]
