"""Hugging Face's Trainer resumes from every checkpoint with the updates of the whole run, or says why not."""

import json
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import latentpipes as lp
from tests.distributed.processes import needs_trainer_resume
from tests.helpers import ids, numbers

ADVICE = r"train_dataset to a class MyTrainer\(latentpipes\.integrations\.TrainerMixin, Trainer\)"


class Model(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.weight, self.dropout, self.seen = torch.nn.Parameter(torch.ones(3)), dropout, []

    def forward(self, id, noise, return_loss=True):
        if self.training:
            self.seen.append(id.tolist())
        return {"loss": (self.weight - torch.dropout(noise, self.dropout, self.training)).square().mean()}


def train_loader(batch=4, samples=32, **options):
    """Eight batches an epoch, or nine when it takes the Trainer's accumulation of three."""
    return lp.Loader(numbers(samples).shuffle().batch(batch), **options)


def make_trainer(data, out="out", kind=None, dropout=0.5, eval_dataset=None, **options):
    """Its `updates` are the batches, the epoch and the weights of each optimizer step."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from latentpipes.integrations import TrainerMixin

    class Mixed(TrainerMixin, Trainer):
        pass

    class Noting(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.updates.append([model.seen, state.epoch, model.weight.tolist()])
            model.seen = []

    defaults = {"max_steps": 8, "gradient_accumulation_steps": 3, "learning_rate": 0.1, "save_steps": 1}
    settings = TrainingArguments(out, use_cpu=True, report_to="none", disable_tqdm=True, **defaults | options)
    model = Model(dropout)
    trainer = (kind or Mixed)(model, settings, train_dataset=data, eval_dataset=eval_dataset, callbacks=[Noting()])
    trainer.remove_callback(PrinterCallback)
    trainer.updates = []
    return trainer


def train(data, resume=None, strict=True, **options):
    trainer = make_trainer(data, **options)
    trainer.train(resume, strict=strict)
    trainer.accelerator.wait_for_everyone()
    return trainer.updates


def batches_of(updates):
    return [batch for batches, *_ in updates for batch in batches]


def resume_everywhere(ranks, accumulate=None):
    warnings.simplefilter("error", lp.PipeWarning)
    size, last = 4 // ranks, 2 if accumulate else 3
    whole = train(train_loader(size, num_workers=1, accumulate=accumulate), out="whole")
    loader = train_loader(size, accumulate=accumulate or 3)
    assert [len(batches) for batches, *_ in whole] == [3, 3, last, 3, 3, last, 3, 3]
    assert batches_of(whole) == [ids([batch]) for _ in range(3) for batch in loader][: 18 + 2 * last]
    for step in range(1, 8):
        resumed = train(train_loader(size, accumulate=accumulate), f"whole/checkpoint-{step}", out=f"from{step}")
        assert resumed == whole[step:], step
    assert train(train_loader(size, accumulate=accumulate), True, out="from1", max_steps=9)[0][0] == [
        ids([loader.batch_at(2, step)]) for step in range(6, 6 + last)
    ]
    assert train(train_loader(size, accumulate=accumulate), "from1/checkpoint-4") == whole[4:]

    options = {"max_steps": -1, "num_train_epochs": 3, "save_strategy": "epoch", "eval_strategy": "epoch"}
    options |= {"eval_dataset": lp.Loader(numbers(8).batch(2), fixed_epoch=0)}
    by_epochs = train(train_loader(size), out="epochs", **options)
    assert len(by_epochs) == 9 and train(train_loader(size), "epochs/checkpoint-3", **options) == by_epochs[3:]
    log = json.loads(Path("epochs/checkpoint-9/trainer_state.json").read_text())["log_history"]
    noise = lp.Loader(numbers(8).batch(8), world_size=1).peek()["noise"]
    assert log[-1]["eval_loss"] == pytest.approx((torch.tensor(by_epochs[-1][2]) - noise).square().mean().item())
    return train(train_loader(size), out="steady", dropout=0)


def go_on_alone():
    return train(train_loader(), "steady/checkpoint-4", dropout=0)


@needs_trainer_resume
def test_one_process_resumes_from_every_checkpoint(launch):
    launch.ranks(1, resume_everywhere, ranks=1, accumulate=1)


@needs_trainer_resume
def test_two_ranks_resume_from_every_checkpoint_and_on_one_rank(launch):
    device = {"ACCELERATE_TORCH_DEVICE": "cpu"}  # the Trainer cannot load an optimizer to "cpu:0"
    first, second = launch.ranks(2, resume_everywhere, ranks=2, environment=device)
    (alone,) = launch.ranks(1, go_on_alone)
    together = [sorted({n for batch in a[0] + b[0] for n in batch}) for a, b in zip(first[4:], second[4:], strict=True)]
    assert [sorted({n for batch in batches for n in batch}) for batches, *_ in alone] == together
    assert alone[0][2] == pytest.approx(first[4][2], abs=1e-6)


def change_something():
    from transformers import TrainerCallback

    whole, path = train(train_loader(), out="whole"), "whole/checkpoint-4"
    for loader, options, cause in [
        (train_loader(seed=1), {}, "seed was 0 and is now 1"),
        (train_loader(samples=31), {}, "number of samples was 32 and is now 31"),
        (train_loader(batch=2), {}, "global batch .* has changed"),
        (train_loader(), {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps has changed"),
    ]:
        with pytest.raises(lp.StateError, match=rf"{cause}.*train\(\.\.\., strict=False\)"):
            train(loader, path, **options)

    halved = {"gradient_accumulation_steps": 6, "out": "halved"}  # the same samples in an optimizer step
    rest = train(train_loader(batch=2), path, **halved)
    samples = [[{n for batch in batches for n in batch} for batches, *_ in run] for run in (rest, whole[4:])]
    assert samples[0] == samples[1]
    assert train(train_loader(batch=2), "halved/checkpoint-5", **halved) == rest[1:]

    state = json.loads(Path(path, "trainer_state.json").read_text())
    del state["stateful_callbacks"]["latentpipes"]
    Path(path, "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(lp.StateError, match="no loader state"):
        train(train_loader(), path)
    with pytest.warns(lp.PipeWarning, match="no loader state"):
        assert train(train_loader(), path, strict=False) == whole[4:]

    class Meddling(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            next(iter(trainer.train_dataset))

    trainer = make_trainer(train_loader())
    trainer.add_callback(Meddling)
    with pytest.raises(lp.StateError, match=r"call loader\.peek"):
        trainer.train()
    trainer.remove_callback(Meddling)
    trainer.train()  # a new run starts at the first batch
    assert batches_of(trainer.updates[1:]) == batches_of(whole)


@needs_trainer_resume
def test_a_checkpoint_that_does_not_fit_is_refused(launch):
    launch.ranks(1, change_something)


def misuse():
    from transformers import Trainer

    from latentpipes.integrations import TrainerMixin

    class WorkAround(Trainer):
        def get_train_dataloader(self):
            return self.train_dataset

    with pytest.raises(lp.RecipeError, match=ADVICE):
        make_trainer(train_loader(), kind=Trainer).train()
    for options in ({}, {"ignore_data_skip": True}):
        trainer = make_trainer(train_loader(), kind=WorkAround, **options)
        with pytest.raises(lp.RecipeError, match=ADVICE):
            trainer.train()
        assert trainer.state.global_step == 0
    with pytest.raises(lp.RecipeError, match=ADVICE):
        make_trainer(train_loader().forever(), kind=WorkAround).train()
    with pytest.raises(lp.RecipeError, match=r"ignore_data_skip=True .* Remove it"):
        train(train_loader(), ignore_data_skip=True)
    trainer, config = make_trainer(train_loader()), mock.Mock(sp_size=2)  # a real one needs DeepSpeed and GPUs
    patched = mock.patch.object(type(trainer.accelerator), "parallelism_config", config, create=True)
    with patched, pytest.raises(lp.RecipeError, match=r"sp_size.*cp_size"):
        trainer.train()
    with pytest.raises(lp.RecipeError, match=r"class Backwards\(TrainerMixin, Trainer\)"):
        type("Backwards", (Trainer, TrainerMixin), {})

    samples = [{"id": torch.tensor(number), "noise": torch.ones(3)} for number in range(32)]
    plain = make_trainer(samples, kind=Trainer)
    plain.train()
    assert train(samples) == plain.updates


@needs_trainer_resume
def test_what_cannot_work_says_what_to_do(launch):
    launch.ranks(1, misuse)


def test_a_framework_is_needed_only_for_its_own_integration():
    program = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "accelerate", "lightning", "ray"]))
import latentpipes.integrations
from latentpipes.integrations import TrainerMixin
"""
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "MissingPackageError: TrainerMixin needs the package 'transformers'" in error
