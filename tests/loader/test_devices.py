"""What the loader asks of a GPU, as far as that shows without one. tests/test_gpu.py has the rest."""

import contextlib
import inspect
import os
import random
import threading

import pytest
import torch

import latentpipes as lp
from latentpipes.execute import devices
from tests.helpers import assert_same, numbers
from tests.recipes.tools import RECIPES

TRAINER_MODES = [
    (name, param)
    for name in RECIPES
    for param in inspect.signature(getattr(lp.recipes, name)).parameters
    if param.startswith("trainer_") and name != "repa_moments"  # whose sample data lacks the images for that mode
]


@pytest.mark.parametrize("device", ["cpu", None])
def test_batches_that_stay_on_the_cpu_do_not_start_a_gpu(device, monkeypatch):
    monkeypatch.setattr(devices, "accelerator", lambda: pytest.fail("the driver was started"))
    assert [x["noise"].dtype for x in lp.Loader(numbers(2).to_device(device, {"noise": "float16"}))] == [torch.half] * 2


@pytest.mark.parametrize(("name", "param"), TRAINER_MODES)
def test_a_recipe_s_trainer_mode_pins_ahead_of_the_trainer(name, param, dataset, monkeypatch):
    threads = []
    monkeypatch.setattr(devices, "pin", lambda batch: threads.append(threading.current_thread()) or batch)
    loader = lp.load_recipe(name, data_dir=dataset(name), device="meta", num_workers=1, limit=2, **{param: True})
    assert len(list(loader)) == 2
    loader.close()
    assert threads and threading.current_thread() not in threads


def stamped(batch):
    return batch | {"pid": os.getpid(), "draws": (torch.rand(2), random.random())}


def test_a_batch_map_in_the_workers_gives_the_same_batches():
    pipe = numbers(6).batch(2).collate().rename("noise", "z")
    expected = list(lp.Loader(pipe.map(stamped)))
    loader = lp.Loader(pipe.map(stamped, in_workers=True).map(lambda x: x | {"last": os.getpid()}), num_workers=1)
    assert_same(loader.peek(), expected[0] | {"last": os.getpid()})
    batches = list(loader)
    assert all(batch.pop("pid") != batch.pop("last") == os.getpid() for batch in batches)
    assert_same([batch | {"pid": os.getpid()} for batch in batches], expected)


@pytest.mark.parametrize("earlier", [lp.Pipe.pin, lp.Pipe.to_device, lambda pipe: pipe.collate().map(dict)])
def test_a_map_in_the_workers_cannot_follow_the_trainer_s_stages(earlier):
    with pytest.raises(lp.RecipeError, match=r"in_workers.*(pin|to_device|map)\("):
        earlier(numbers(2)).map(stamped, in_workers=True)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_only_a_copy_from_pinned_memory_is_asynchronous(is_pinned, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: is_pinned)
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking=False: non_blocking)
    assert devices.move(torch.device("cuda", 0), torch.zeros(2)) is is_pinned


def test_expanded_tensors_can_be_pinned(monkeypatch):
    def pin_memory(x):  # torch keeps the strides too
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)

    pipe = numbers(2).batch(2).collate().map(lambda noise: noise[:, None].expand(-1, 5, -1), "noise")
    expected = lp.Loader(pipe).peek()
    monkeypatch.setattr(devices, "accelerator", lambda: "cuda")
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    assert_same(lp.Loader(pipe.pin()).peek(), expected)


def test_the_thread_copies_to_the_xpu_that_the_trainer_selected(monkeypatch):
    trainer, targets = threading.current_thread(), set()
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 4)
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 3 if threading.current_thread() is trainer else 0)
    monkeypatch.setattr(torch.xpu, "device", contextlib.nullcontext)
    monkeypatch.setattr(devices, "move", lambda device, tensor: targets.add(device) or tensor)
    list(lp.Loader(numbers(2).to_device("xpu"), num_workers=1))
    assert targets == {torch.device("xpu", 3)}
