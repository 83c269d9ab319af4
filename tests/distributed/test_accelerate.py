"""Accelerate either leaves the loader alone or is told to."""

import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same, ids, numbers

ADVICE = r"leave it out of accelerator\.prepare.*register_for_checkpointing"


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
