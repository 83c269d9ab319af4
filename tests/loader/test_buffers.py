import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from latentpipes.execute.shared_memory import BatchMemory, SlotPool
from tests.helpers import assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use torch's shared memory")
either_way = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture
def pipe(files):
    return files(24, lambda _: 20_000).select("x", "id").shuffle().batch(2)


def intact(batch):
    return bool((batch["x"] == batch["id"][:, None]).all())


@either_way
def test_buffers_are_reused(pipe, workers):
    loader = lp.Loader(pipe, num_workers=workers)
    assert len({batch["x"].data_ptr() for _ in range(5) for batch in loader}) <= 10


@either_way
def test_kept_batches_and_views_never_change(pipe, workers):
    loader = lp.Loader(pipe, num_workers=workers)
    kept = list(loader)
    views = [(batch["id"][1].item(), batch["x"][1, 5:].detach()) for batch in loader]
    arrays = [(batch["id"][0].item(), batch["x"].numpy()[0]) for batch in loader]
    storages = [(batch["id"][0].item(), batch["x"].untyped_storage()) for batch in loader]
    for batch in loader:
        batch["x"].fill_(-1)
    assert all(map(intact, loader))
    loader.close()
    del loader
    gc.collect()
    assert all(map(intact, kept))
    assert all((view == number).all() for number, view in views + arrays)
    assert all(torch.empty(0).set_(storage)[0] == number for number, storage in storages)


@either_way
def test_a_tensor_saved_for_backward_keeps_its_buffer(pipe, workers):
    weight = torch.ones((), requires_grad=True)
    sum((weight * batch["x"]).mean() for batch in lp.Loader(pipe, num_workers=workers)).backward()
    assert weight.grad.item() == pytest.approx(sum(range(24)) / 2)


@either_way
def test_a_forked_child_does_not_free_the_trainer_s_batches(pipe, workers):
    loader = lp.Loader(pipe, num_workers=workers)
    kept = list(loader)
    if not (child := os.fork()):
        kept.clear()
        os._exit(0)
    os.waitpid(child, 0)
    assert all(map(intact, loader))
    assert all(map(intact, kept))


def test_each_field_has_its_own_storage(files):
    [batch] = lp.Loader(
        files(2, lambda _: 20_000).select("x").map(lambda s: s | {"y": -s["x"]}).batch(2), num_workers=1
    )
    assert batch["x"].untyped_storage().nbytes() == batch["y"].untyped_storage().nbytes() == 160_000


def test_without_memfd_torch_shares_the_batches(pipe, monkeypatch):
    expected = list(lp.Loader(pipe))
    monkeypatch.delattr(os, "memfd_create")
    assert_same(list(lp.Loader(pipe, num_workers=2)), expected)


def shared_bytes(loader):
    return os.fstat(loader._driver._executor._processes.memory._descriptor).st_blocks * 512


@pytest.mark.parametrize("persistent", [True, False])
def test_memory_and_descriptors_stay_flat(pipe, persistent):
    loader, process = lp.Loader(pipe, num_workers=2, persistent_workers=persistent), psutil.Process()

    def usage(epochs):
        for _ in range(epochs):
            next(iter(loader))  # what an abandoned pass had in flight is given back too
            assert all(map(intact, loader))
        batch = next(iter(loader))
        workers = [psutil.Process(worker.pid) for worker in loader._driver._executor._processes._workers]
        mappings = Path("/proc/self/maps").read_text().count("memfd:latentpipes")
        assert intact(batch)
        return process.num_fds() + max(w.num_fds() for w in workers), mappings, shared_bytes(loader)

    early, late = usage(3), usage(60 if persistent else 8)
    assert late[0] <= early[0] + 8  # a queue's thread closes its pipe a moment later
    assert late[1] <= early[1] + 2
    assert late[2] <= 12 * 164_000


def test_the_pool_shrinks_after_kept_batches_are_let_go(pipe):
    loader = lp.Loader(pipe, num_workers=1)
    kept = [batch for _ in range(5) for batch in loader]
    assert shared_bytes(loader) >= 60 * 160_000
    del kept
    for _ in range(50):
        assert all(map(intact, loader))
    assert shared_bytes(loader) <= 8 * 164_000


def test_slots_never_overlap_or_cross_a_segment():
    pool = SlotPool(BatchMemory(2), 1)
    sizes = [40_000, 1 << 27, 50_000, 1 << 28, (1 << 30) + 1, 40_000, 3 << 27]  # untouched, so they cost nothing
    tensors = [pool.allocate((size,), torch.uint8) for size in sizes]
    for number, tensor in enumerate(tensors):
        tensor[0] = tensor[-1] = number
    assert [(tensor[0], tensor[-1]) for tensor in tensors] == [(number, number) for number in range(7)]
    spans = sorted((slot.offset, len(tensor)) for tensor, slot, _ in pool.leases.values())
    assert len(spans) == 7
    assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))


def test_2000_shards_and_2000_kept_batches_under_256_descriptors(tmp_path):
    for number in range(2000):
        tensors = {"latents": torch.full([1, 9000], float(number)), "labels": torch.tensor([number])}
        save_file(tensors, tmp_path / f"latents_rank00_shard{number:04}.safetensors")
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import latentpipes as lp
for workers, size in ((0, 500), (2, 500), (2, 1)):
    kept = list(lp.load_recipe("latent_shards", data_dir=sys.argv[1], num_workers=workers, batch_size=size))
    assert all((latents == labels[:, None]).all() for latents, labels, _ in kept)
    print(len({label for _, labels, _ in kept for label in labels.tolist()}))
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=200)
    assert (result.stdout, result.stderr) == ("2000\n" * 3, "")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("width", [8, 20_000])
def test_a_numpy_view_keeps_its_values_when_the_batch_moves_to_shared_memory(files, workers, width):
    """A multiprocessing queue does that to what it sends. Small tensors of one process are torch's own."""
    views = []
    for batch in lp.Loader(files(12, lambda _: width if workers else 20_000), num_workers=workers):
        views.append(batch["x"].numpy())
        batch["x"].share_memory_()
    assert [set(view.flat) for view in views] == [{number} for number in range(12)]


def pooled_bytes():
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    pools = [os.stat(link) for link in links if os.path.exists(link) and "memfd:latentpipes" in os.readlink(link)]
    return sum({status.st_ino: status.st_blocks * 512 for status in pools}.values())


def test_a_kept_tensor_holds_only_its_own_pages_once_the_workers_have_gone(files):
    gc.collect()
    before = pooled_bytes()
    loader = lp.Loader(files(8, lambda number: 250_000 if number else 10_000), num_workers=2, persistent_workers=False)
    first, *others = (batch["x"] for batch in loader)
    assert pooled_bytes() - before > 7_000_000
    del others
    assert pooled_bytes() - before < 100_000 and not first.any()
