"""Accelerate either leaves the loader alone or is told to."""

import importlib.metadata
import math
from itertools import islice
from pathlib import Path
from unittest import mock

import pytest
import torch
from packaging.version import Version

import latentpipes as lp
from tests.distributed import test_transformers
from tests.helpers import assert_same, ids, numbers

ADVICE = r"leave it out of accelerator\.prepare.*register_for_checkpointing"


def is_old():
    return Version(importlib.metadata.version("accelerate")) < Version("1.10")


def use_accelerate(processes):
    from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
    from accelerate.data_loader import prepare_data_loader

    pipe = numbers(24).shuffle().batch(2)
    loader = lp.Loader(pipe, num_workers=1)
    for option in ["even_batches", "split_batches", "dispatch_batches", "use_stateful_dataloader"]:
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**{option: True}))
        assert accelerator.num_processes == loader.world_size == processes
        with pytest.raises(lp.RecipeError, match=ADVICE):
            accelerator.prepare(torch.nn.Linear(1, 1), loader)
        with pytest.raises(lp.RecipeError, match=ADVICE):
            accelerator.prepare_data_loader(loader)
    for rebuild in (prepare_data_loader, skip_first_batches, accelerator.skip_first_batches):
        with pytest.raises(lp.RecipeError, match=ADVICE):
            next(iter(rebuild(loader)))

    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(loader)
    batches = iter(loader)
    head = [next(batches), next(batches)]
    accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    rest = list(batches) + list(loader)

    accelerator, resumed = Accelerator(cpu=True), lp.Loader(pipe)
    accelerator.register_for_checkpointing(resumed)
    accelerator.load_state("saved")
    assert_same(list(resumed) + list(resumed), rest)
    accelerator.end_training()
    return ids(head + rest[: len(loader) - 2])


@pytest.mark.parametrize("processes", [1, 2])
def test_prepare_is_refused_and_a_registered_loader_resumes(launch, processes):
    shares = launch.ranks(processes, use_accelerate, processes=processes)
    assert sorted(number for share in shares for number in share) == list(range(24))


def train_by_epochs(make_batches, max_steps, folder=None, resume=0, within=False):
    """With the counts of diffusers' scripts. For each update: its samples, the learning rate and the weights."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    torch.manual_seed(0)
    model, batches = torch.nn.Linear(3, 1), make_batches(accelerator)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, max_steps * accelerator.num_processes)
    model, optimizer, batches, schedule = accelerator.prepare(model, optimizer, batches, schedule)
    per_epoch, updates, samples = math.ceil(len(batches) / 3), [], []
    if resume:
        accelerator.load_state(f"{folder}/{resume}" + "-within" * within)
        batches.take_over(resume)
    for _ in range(resume // per_epoch, math.ceil(max_steps / per_epoch)):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["noise"]).square().mean())
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            samples += batch["id"].tolist()
            if accelerator.sync_gradients:
                updates.append([samples, schedule.get_last_lr(), [weight.tolist() for weight in model.parameters()]])
                samples = []
            if folder and (not resume or not samples) and accelerator.is_main_process:
                accelerator.save_state(f"{folder}/{resume + len(updates)}" + "-within" * bool(samples))
            if resume + len(updates) >= max_steps:
                break
    accelerator.wait_for_everyone()
    return updates


def port_the_loop(accumulate):
    from accelerate import Accelerator

    from latentpipes.integrations import prepare_loader

    def ours(accelerator):
        return prepare_loader(accelerator, lp.Loader(pipe.batch(2), accumulate=accumulate))

    def stock(accelerator):
        """The global batches of three epochs, which Accelerate splits between the ranks."""

        class Epochs(torch.utils.data.Sampler):
            def __len__(self):
                return len(samples) // 3

            def __iter__(self):
                return (next(numbers_left) for _ in range(len(self)))

        loader = lp.Loader(pipe.batch(2 * accelerator.num_processes), world_size=1)
        rows = [zip(batch["id"], batch["noise"], strict=True) for _ in range(3) for batch in loader]
        samples = [{"id": number, "noise": noise} for batch in rows for number, noise in batch]
        numbers_left = iter(range(len(samples)))
        return torch.utils.data.DataLoader(samples, batch_size=2, sampler=Epochs())

    accelerator = Accelerator(cpu=True)
    last = 1 if accumulate else 3  # the batches of an epoch's last update
    pipe = numbers(2 * (6 + last) * accelerator.num_processes).shuffle()
    whole = train_by_epochs(ours, 8, "saved")
    assert [len(samples) // 2 for samples, *_ in whole] == [3, 3, last, 3, 3, last, 3, 3]
    assert whole == train_by_epochs(stock, 8, "stock") and whole[-1][1] == [0]
    for step in range(1, 8):
        assert train_by_epochs(ours, 8, "saved", step) == whole[step:], step
    for step in (1, 3, 4):
        assert train_by_epochs(ours, 8, "saved", step, within=True) == whole[step:], step

    assert not list(Path("stock/4").glob("custom*"))
    assert train_by_epochs(ours, 8, "stock", 4) == whole[4:]
    assert list(Path("stock/5").glob("custom*")) and train_by_epochs(ours, 8, "stock", 5) == whole[5:]
    other = Accelerator(cpu=True)
    loader = ours(other)
    other.load_state("stock/2")
    with pytest.raises(lp.StateError, match=r"stock/2 has no loader state.*take_over"):
        next(iter(loader))

    with pytest.raises(lp.RecipeError, match=ADVICE):
        next(iter(accelerator.skip_first_batches(ours(accelerator), 1)))
    with pytest.raises(lp.RecipeError, match="takes a latentpipes Loader, not DataLoader"):
        prepare_loader(accelerator, stock(accelerator))
    accelerator.end_training()


@pytest.mark.parametrize(("processes", "accumulate"), [(1, 1), (2, None)])
def test_a_prepared_loader_makes_the_updates_of_a_stock_one_and_resumes_from_each(launch, processes, accumulate):
    launch.ranks(processes, port_the_loop, accumulate=accumulate)


def count_steps(loader, accumulation=3, forever=False, folder=None, resume=None, steps=6):
    """The samples of each optimizer step and of a short validation after it. With `folder`, it saves at each batch."""
    from accelerate import Accelerator

    from latentpipes.integrations import prepare_loader

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    batches, updates, samples = prepare_loader(accelerator, loader), [], []
    val = prepare_loader(accelerator, lp.Loader(numbers(9, first=100).batch(1))) if loader.is_reshuffled else []
    if resume:
        accelerator.load_state(resume)
    while True:
        for batch in batches.forever() if forever else batches:
            with accelerator.accumulate():
                samples += ids([batch])
            if accelerator.sync_gradients:
                updates, samples = [*updates, samples + ids(islice(val, 2))], []
            if len(updates) == steps:
                return updates
            if folder:
                accelerator.save_state(f"{folder}/{len(updates)}-{len(samples)}")


def resume_within_steps():
    shuffled = numbers(7).shuffle().batch(1)
    for name, make, forever in [
        ("unshuffled", lambda: lp.Loader(numbers(7).batch(1)), False),
        ("across epochs", lambda: lp.Loader(shuffled, accumulate=1), True),
        ("plain", lambda: lp.Loader(shuffled), False),
    ]:
        whole = count_steps(make(), forever=forever, folder=name)
        for path in Path(name).iterdir():
            done = int(path.name[0])
            assert count_steps(make(), forever=forever, resume=path, steps=6 - done) == whole[done:], path
    changed = count_steps(lp.Loader(shuffled, accumulate=1), 2, resume="across epochs/1-0", steps=1)
    assert changed == [[*ids(lp.Loader(shuffled))[3:5], 100, 101]]


def test_any_loop_resumes_at_its_last_step_and_validates_from_the_start(launch):
    launch.ranks(1, resume_within_steps)


def follow_the_accelerator():
    from accelerate import Accelerator, DeepSpeedPlugin

    from latentpipes.integrations import prepare_loader

    accelerator, pipe = Accelerator(cpu=True, gradient_accumulation_steps=4), numbers(21).shuffle().batch(2)
    prepared = prepare_loader(accelerator, lp.Loader(pipe))
    assert prepared.accumulate == 4
    assert_same(list(islice(prepared.forever(), 24)), list(islice(lp.Loader(pipe, accumulate=4).forever(), 24)))
    assert ids(prepare_loader(accelerator, lp.Loader(numbers(9).batch(1)))) == list(range(9))  # validation
    with pytest.raises(lp.RecipeError, match=r"accumulate=2.*gradient_accumulation_steps=4"):
        prepare_loader(accelerator, lp.Loader(pipe, accumulate=2))

    (early := lp.Loader(pipe)).seek(16)
    assert (prepare_loader(accelerator, early).epoch, early.step) == (1, 4)

    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 3, "zero_optimization": {}}
    plugin = DeepSpeedPlugin(hf_ds_config=config)
    with mock.patch.object(type(accelerator.state), "deepspeed_plugin", plugin):  # DeepSpeed itself is not needed
        assert prepare_loader(accelerator, lp.Loader(pipe)).accumulate == 3
    assert plugin.get_value("train_micro_batch_size_per_gpu") == 2


def test_a_prepared_loader_takes_the_accumulation_and_gives_deepspeed_its_batch_size(launch):
    launch.ranks(1, follow_the_accelerator)


def share_a_model():
    """Accelerate accepts a ParallelismConfig only on GPUs, so it is set afterwards. Its own loader is the oracle."""
    from accelerate import Accelerator, ParallelismConfig
    from accelerate.data_loader import prepare_data_loader

    from latentpipes.integrations import prepare_loader

    trainer = test_transformers.make_trainer(None, max_steps=1, save_strategy="no")
    accelerator, pipe = Accelerator(cpu=True), numbers(16).batch(2)
    for sizes in ({"dp_shard_size": 2, "tp_size": 2}, {"dp_shard_size": 2, "cp_size": 2}, {"cp_size": 2, "tp_size": 2}):
        config = accelerator.state.parallelism_config = ParallelismConfig(**sizes)
        stock = torch.utils.data.DataLoader(range(16), batch_size=2)
        expected = torch.cat(list(prepare_data_loader(stock, torch_device_mesh=config.build_device_mesh("cpu"))))
        assert ids(prepare_loader(accelerator, lp.Loader(pipe))) == expected.tolist()
        trainer.train_dataset = lp.Loader(pipe)
        assert ids(trainer.get_train_dataloader()) == ids(trainer.get_eval_dataloader(lp.Loader(pipe)))
        assert ids(trainer.get_train_dataloader()) == expected.tolist()
        assert ids(prepare_loader(accelerator, lp.Loader(pipe, world_size=1))) == list(range(16))
    accelerator.wait_for_everyone()


@pytest.mark.skipif(is_old() or torch.__version__ < "2.5", reason="needs ParallelismConfig, which needs torch 2.5")
def test_tensor_and_context_parallel_ranks_get_the_same_batches(launch):
    launch.ranks(4, share_a_model)
