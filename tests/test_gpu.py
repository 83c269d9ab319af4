"""Batches on a device. `.ci/gpu` runs these on CUDA with large batches; elsewhere they rehearse on the CPU."""

import os

import pytest
import torch

import latentpipes as lp
from latentpipes.execute import devices
from tests.helpers import assert_same, numbers

DEVICE = torch.device(os.environ.get("LATENTPIPES_TEST_DEVICE", "cpu"))
IS_CUDA = DEVICE.type == "cuda"
BATCH, STEPS = 4, 12
VALUES = (256 << 20 if IS_CUDA else 256 << 10) // BATCH // 4  # in one sample, of float32
needs_cuda = pytest.mark.skipif(not IS_CUDA, reason=".ci/gpu runs it")


def filled(sample):
    return sample | {"latents": torch.full([VALUES], float(sample["id"]))}


def large(first=1):
    """Every value of a sample is its id, so a batch that is read too early or too late shows another id."""
    return lp.from_dataset(range(first, first + BATCH * STEPS), to="id").map(filled).batch(BATCH)


def stall():
    """Hold back what is queued next on the current stream, for about a quarter of a second."""
    if IS_CUDA:
        torch.cuda._sleep(500_000_000)


def wrong_steps(pipe, workers, before_reading=lambda: None, first=1):
    """Return the steps whose batch has wrong values. Like a trainer, it does not wait for the device until the end."""
    bounds, loader = [], lp.Loader(pipe, num_workers=workers)
    for batch in loader:
        assert batch["latents"].device.type == DEVICE.type
        before_reading()
        bounds.append(torch.stack(batch["latents"].aminmax(dim=1)))
        del batch
    loader.close()
    expected = torch.arange(first, first + BATCH * STEPS).view(STEPS, 1, BATCH)
    return (torch.stack(bounds).cpu() != expected).flatten(1).any(1).nonzero().flatten().tolist()


@pytest.fixture
def slow_copies(monkeypatch):
    pin = devices.pin
    monkeypatch.setattr(devices, "pin", lambda batch: (pin(batch), stall())[0])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_is_not_read_before_its_copy_ends(workers, slow_copies):
    assert wrong_steps(large().pin().to_device(DEVICE), workers) == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_is_not_overwritten_while_the_device_lags_behind(workers):
    assert wrong_steps(large().pin().to_device(DEVICE), workers, stall) == []


@needs_cuda
def test_a_missing_wait_event_is_noticed(slow_copies, monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda *_: None)
    assert wrong_steps(large(100).pin().to_device(DEVICE), 2, first=100)  # ids that no earlier test left in memory


@needs_cuda
def test_a_missing_record_stream_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    assert wrong_steps(large().pin().to_device(DEVICE), 2, stall)


@pytest.mark.parametrize(
    "chain",
    [
        lambda pipe: pipe.to_device(DEVICE),
        lambda pipe: pipe.pin().to_device(DEVICE, "bfloat16"),
        lambda pipe: pipe.collate().map(dict, in_workers=True).pin().to_device(DEVICE, "bfloat16"),
        lambda pipe: pipe.collate().map(dict).pin().to_device(DEVICE),
        lambda pipe: pipe.pin().to_device(DEVICE).map(torch.abs, "latents"),
    ],
    ids=["unpinned", "cast", "map in workers", "map before", "map after"],
)
def test_batches_are_right_beside_competing_work(chain):
    weights = torch.randn([8192 if IS_CUDA else 8] * 2, device=DEVICE)
    assert wrong_steps(chain(large()), 2, lambda: [weights @ weights for _ in range(8)]) == []


@pytest.mark.parametrize("workers", [0, 2])
def test_small_and_expanded_fields_equal_those_on_the_cpu(workers):
    pipe = numbers(40).batch(4).collate().map(lambda noise: noise[:, None].expand(-1, 5, -1), "noise")
    assert lp.Loader(pipe.pin()).peek()["noise"].is_pinned() == IS_CUDA
    batches = list(lp.Loader(pipe.pin().to_device(DEVICE, "bfloat16"), num_workers=workers))
    assert {x.device.type for batch in batches for x in batch.values()} == {DEVICE.type}
    expected = list(lp.Loader(pipe.to_device(None, "bfloat16")))
    assert_same([{name: x.cpu() for name, x in batch.items()} for batch in batches], expected)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([2.0]))

    def forward(self, batch):
        assert batch["latents"].device.type == self.scale.device.type == DEVICE.type
        stall()
        return {"bounds": torch.stack(batch["latents"].aminmax(dim=1), 1) * self.scale}


def test_precompute_encodes_on_the_device(tmp_path):
    lp.precompute(large().select("latents"), Encoder, tmp_path / "out", version="1", device=DEVICE, num_workers=2)
    stored = sorted(sample["bounds"].tolist() for sample in lp.recipes.precomputed(tmp_path / "out").samples())
    assert stored == [[2 * number] * 2 for number in range(1, BATCH * STEPS + 1)]
