"""Data that changes, or goes bad, under a run or a state."""

import os
import shutil
from itertools import islice

import numpy as np
import pytest
import torch

import latentpipes as lp
from examples.diffusion_pipe_source import diffusion_pipe_cache
from tests.extensions import write_diffusion_pipe
from tests.helpers import assert_same, ids, numbers
from tests.loader.tools import as_format_1
from tests.recipes.tools import write_mds, write_shard
from tests.stages.test_shards import write_tar
from tests.stages.tools import manifest, saved


def tar(folder, version):
    write_tar(folder / "0.tar", {f"{n}.txt": b"x" * (9 + version) for n in range(4)})
    return lp.tar_rows(folder).load_file("txt")


def shard(folder, version):
    write_shard(folder / "0.safetensors", range(version, 4 + version))
    return lp.safetensors_rows(folder).load_safetensors("shard")


def mds(folder, version):
    write_mds(new := folder.with_name(f"new{version}"), 4, first=version)
    shutil.copytree(new, folder, dirs_exist_ok=True)
    return lp.mds_rows(folder).load_mds()


def ranges(folder, version):
    (folder / "metadata.db").unlink(missing_ok=True)
    write_diffusion_pipe(folder, [4 + version])
    return diffusion_pipe_cache(str(folder))


def probed(folder, version):
    return saved(folder, [{"x": torch.zeros(1 + version)}] * 4).probe("path").batch(by="shape").load_safetensors("path")


@pytest.mark.parametrize(("write", "workers"), [(tar, 0), (tar, 1), (shard, 0), (mds, 0), (ranges, 0), (probed, 0)])
def test_what_the_table_was_built_from_is_held_to_that_version(write, workers, tmp_path):
    (folder := tmp_path / "data").mkdir()
    loader = lp.Loader(write(folder, 0), num_workers=workers)
    loader.peek()
    for path in folder.iterdir():  # a file system's clock may be coarse
        before = path.stat().st_mtime_ns
    new = write(folder, 1)
    for path in folder.iterdir():
        os.utime(path, ns=(before + 10**9, before + 10**9))
    with pytest.raises(lp.SampleError, match="changed after the run started"):
        list(loader)
    assert len(list(lp.Loader(new))) >= 4


def records(root, order, caption="a", **options):
    text = "id,file,caption\n" + "".join(f"{place},{root}/{n}.pt,{caption}\n" for place, n in enumerate(order))
    return lp.Loader(manifest(root, text, **options).shuffle().batch(2))


@pytest.mark.parametrize("options", [{}, {"paths": "file"}])
def test_a_manifest_without_keys_cannot_be_reordered_under_a_state(options, tmp_path):
    first = records(tmp_path / "a", range(6), **options)
    next(iter(first))
    state, reordered = first.state_dict(), records(tmp_path / "a", [1, 0, 2, 3, 4, 5], **options)
    with pytest.raises(lp.StateError, match="without `key` has other records"):
        reordered.load_state_dict(state)
    moved = records(tmp_path / "moved", range(6), "mended" if options else "a", **options)
    moved.load_state_dict(state)
    reordered.load_state_dict(as_format_1(state))
    assert moved.step == reordered.step == 1


def test_a_table_without_keys_cannot_either():
    with pytest.raises(lp.StateError, match="other records"):
        lp.Loader(lp.from_table({"n": [2, 1]})).load_state_dict(lp.Loader(lp.from_table({"n": [1, 2]})).state_dict())


def test_strict_false_says_what_it_passes_over():
    first, second = (lp.Loader(numbers(count).batch(3)) for count in (10, 11))
    list(islice(first, 2))
    with pytest.warns(lp.PipeWarning, match="10 .* 11.* 4 samples of epoch 0"):
        second.load_state_dict(first.state_dict(), strict=False)
    assert (second.stats.dropped, ids(second)) == (4, list(range(11)))


def arrays(folder):
    for n in range(8):
        np.save(folder / f"{n}.npy", np.full(200 + n % 2, n))
    pipe = lambda: lp.from_table({"path": [f"{n}.npy" for n in range(8)]}, "path", "path", folder)  # noqa: E731
    return "0.npy", lambda: pipe().probe("path").batch(by="shape").load_numpy("path", to="x")


def partners(folder):
    listed = saved(folder, [{"x": torch.full([200], n)} for n in range(8)])
    for n in range(8):
        torch.save(torch.ones(200), folder / f"{n:03}.pt")
    return "000.pt", lambda: listed.pair("path", suffix=".pt", to="y").probe("y").load_file(["path", "y"])


def shards(folder):
    for n in range(4):
        write_shard(folder / f"{n}.safetensors", [2 * n, 2 * n + 1])
    return "0.safetensors", lambda: lp.safetensors_rows(
        folder, files=[f"{n}.safetensors" for n in range(4)]
    ).load_safetensors("shard")


def mds_shards(folder):
    write_mds(folder, 8, size_limit=1600)
    return "shard.00000.mds", lambda: lp.mds_rows(folder).load_mds()


def tars(folder):
    for n in range(4):
        write_tar(folder / f"{n}.tar", {f"{n}{k}.txt": b"words" for k in range(2)})
    return "0.tar", lambda: lp.tar_rows(folder).load_file("txt")


HARMS = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[: -10 if path.suffix != ".tar" else 1100]),
    "emptied": lambda path: path.write_bytes(b""),
    "lost": lambda path: path.unlink(),
}


@pytest.mark.parametrize(
    ("write", "harm"),
    [(w, h) for w in (arrays, partners, shards, mds_shards, tars) for h in HARMS if (w, h) != (tars, "lost")],
)
def test_a_file_that_goes_bad_does_not_block_a_resume(write, harm, tmp_path):
    name, pipe = write(tmp_path)
    first = lp.Loader(pipe().select("__key__", "*").shuffle().batch(2), on_error="replace")
    next(iter(first))
    state, planned = first.state_dict(), [key for _ in range(2) for batch in first for key in batch["__key__"]]
    HARMS[harm](tmp_path / name)
    with pytest.raises(lp.SampleError, match=name):
        lp.Loader(pipe())
    with pytest.raises(lp.SampleError, match=name):
        lp.Loader(pipe(), on_error="replace", max_errors=0)
    with pytest.warns(lp.PipeWarning, match="replace.* 1 bad file"):
        second = lp.Loader(pipe().select("__key__", "*").shuffle().batch(2), on_error="replace")
    second.load_state_dict(state)
    got = [key for _ in range(2) for batch in second for key in batch["__key__"]]
    is_bad = [key.startswith(name.removesuffix("pt")) for key in planned]
    assert [old != new for old, new in zip(planned, got, strict=True)] == is_bad and any(is_bad)


@pytest.mark.parametrize("write", [arrays, partners, shards, mds_shards, tars])
@pytest.mark.parametrize("harm", ["emptied", "lost"])
@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_with_a_ledger_a_new_machine_goes_on_without_the_file(write, harm, tmp_path):
    (folder := tmp_path / "data").mkdir()
    name, pipe = write(folder)

    def loader(**options):
        return lp.Loader(pipe().select("__key__", "*").shuffle().batch(2), ledger=tmp_path / "ledger", **options)

    first = loader()
    next(iter(first))
    state, planned = first.state_dict(), [key for batch in first for key in batch["__key__"]]
    HARMS[harm](folder / name)
    with lp.Storage(cache_dir=tmp_path / "new"):
        second = loader(on_error="replace")
        with pytest.raises(lp.PipeError):
            loader(on_error="replace", max_errors=0).load_state_dict(state)
    second.load_state_dict(state)
    assert (second.epoch, second.step) == (0, 1)
    good = [key for key in planned if not key.startswith(name.removesuffix("pt").removesuffix(".tar"))]
    assert sorted(key for batch in second for key in batch["__key__"]) == sorted(good)


@pytest.mark.parametrize("write", [arrays, shards])
def test_on_a_new_machine_a_whole_header_is_enough(write, tmp_path):
    (folder := tmp_path / "data").mkdir()
    name, pipe = write(folder)
    state = lp.Loader(pipe()).state_dict()
    HARMS["cut"](folder / name)
    with lp.Storage(cache_dir=tmp_path / "new"), pytest.warns(lp.PipeWarning, match="replace.* 1 bad file"):
        loader = lp.Loader(pipe(), on_error="replace")
    loader.load_state_dict(state)
    assert len(list(loader)) == 8 and list(loader.stats.bad_files) == [str(folder / name)]
    HARMS["emptied"](folder / name)
    with lp.Storage(cache_dir=tmp_path / "newer"), pytest.raises(lp.SampleError, match=name):
        lp.Loader(pipe(), on_error="replace")


@pytest.mark.parametrize("options", [{"fixed_epoch": 0}, {}])
def test_a_capped_validation_pass_takes_the_same_samples_after_a_restore(options):
    live, restored = (lp.Loader((numbers(12).shuffle() if options else numbers(12)).batch(2), **options) for _ in "ab")
    first = list(islice(live, 2))
    restored.load_state_dict(live.state_dict())
    list(islice(restored, 2))  # the state cannot tell a pass that was cut short from one that is under way
    assert_same(list(islice(restored, 2)), first)


def test_a_look_at_a_restored_unshuffled_loader_repeats_nothing():
    loader = lp.Loader(numbers(6).batch(2))
    loader.seek(1)
    next(iter(loader))
    assert ids(loader) == [2, 3, 4, 5]
