"""From every checkpoint that Lightning can write, it resumes with the batches of the whole run."""

import importlib
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import warnings
from itertools import islice
from pathlib import Path

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import latentpipes as lp
from tests.distributed.processes import needs
from tests.helpers import ids, numbers

STEPS = 3  # an epoch


def train_loader(ranks, **options):
    return lp.Loader(numbers(4 * STEPS).shuffle().batch(4 // ranks), **options)


def val_loader():
    return lp.Loader(numbers(8, first=100).batch(1))


def noted(batch):
    return [batch["id"].tolist(), batch["noise"].tolist()]


def fit(
    world_size,
    folder=None,
    resume=None,
    module=False,
    val=None,
    workers=0,
    package="lightning.pytorch",
    loader=None,
    fail=None,
    estimate=False,
    manual=False,
    **options,
):
    """What the model saw, and the trainer. With `folder`, a checkpoint goes there at each place where one can."""
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen, self.checked = torch.nn.Parameter(torch.ones(3)), [], []
            self.automatic_optimization = not manual
            self.begun, self.ended, self.updates, self.logged, self.fetched = [], [], [], [], 0

        def on_train_epoch_start(self):
            self.begun.append(self.current_epoch)

        def on_train_epoch_end(self):
            self.ended.append(self.current_epoch)

        def on_before_batch_transfer(self, batch, _):
            self.fetched += self.trainer.training
            self.reach("fetched")
            return batch

        def on_before_backward(self, _):
            self.reach("backward")

        def reach(self, hook):
            if fail == [hook, self.fetched]:
                raise KeyError(hook)

        def training_step(self, batch, index):
            if isinstance(batch, list):  # from several loaders
                batch = {name: torch.cat([part[name] for part in batch if part]) for name in ("id", "noise")}
            self.logged.append(self.trainer.fit_loop.epoch_loop._batches_that_stepped)  # the step that loggers get
            self.seen.append([self.current_epoch, *noted(batch)])
            self.updates.append(self.global_step)
            loss = (self.weight - batch["noise"]).square().mean()
            if manual:
                self.manual_backward(loss)
                if index != 1:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def validation_step(self, batch, index):
            if not self.trainer.sanity_checking:
                self.reach(f"validation {index}")
                self.checked += [[]] * (index == 0)
                self.checked[-1] += batch["id"].tolist()

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            self.estimate = estimate and self.trainer.estimated_stepping_batches
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]  # after each epoch

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader(self.trainer) if loader else train_loader(world_size, num_workers=workers)

        def val_dataloader(self):
            return val()

    class Saver(lightning.callbacks.Checkpoint):
        def save(self, trainer, place):
            if folder and not trainer.sanity_checking:
                trainer.save_checkpoint(f"{folder}/{len(model.seen):02}-{place}.ckpt")

        def on_train_batch_end(self, trainer, *_):
            self.save(trainer, "batch")

        def on_validation_end(self, trainer, _):
            self.save(trainer, "validation")

        def on_train_epoch_end(self, trainer, _):
            self.save(trainer, "epoch")

        def on_exception(self, trainer, *_):
            if fail:
                trainer.save_checkpoint("failed.ckpt")

    logging.getLogger(package).setLevel(logging.ERROR)
    model = Model()
    data = {
        "train_dataloaders": train_loader(world_size, num_workers=workers) if loader is None else loader,
        "val_dataloaders": val and val(),
    }
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "limit_val_batches": 1.0 if val else 0, "callbacks": [Saver()]} | options
    options.setdefault("strategy", "ddp" if world_size > 1 else "auto")
    if schedule := options.pop("schedule", None):
        options["callbacks"].append(lightning.callbacks.GradientAccumulationScheduler(schedule))
    trainer = lightning.Trainer(accelerator="cpu", devices=world_size, **quiet, **options)
    trainer.fit(model, ckpt_path=resume, **({"datamodule": Data()} if module else data))
    return model, trainer


CASES = {
    "plain": {},
    "limited": {"limit_train_batches": 2},
    "by steps": {"max_epochs": -1, "max_steps": 8},
    "limited, by steps": {"max_epochs": -1, "max_steps": 6, "limit_train_batches": 2},
    "accumulated, by steps": {"max_epochs": -1, "max_steps": 6, "accumulate_grad_batches": 2},
    "accumulated": {"accumulate_grad_batches": 2},
    "accumulated and validated": {"accumulate_grad_batches": 2, "val": val_loader, "val_check_interval": 3},
    "estimated": {"estimate": True},
    "estimated and reloaded": {"estimate": True, "module": True, "reload_dataloaders_every_n_epochs": 1},
    "validated": {"val": val_loader},
    "validated, by steps": {"max_epochs": -1, "max_steps": 8, "val": val_loader},
    "validated often": {"val": val_loader, "val_check_interval": 2},
    "limited and validated": {"val": val_loader, "limit_train_batches": 2},
    "reloaded": {"val": val_loader, "module": True, "reload_dataloaders_every_n_epochs": 1},
}


def check_resume(whole, resumed, batches, what):
    """`resumed` must repeat `whole` from the start of the optimizer step that has batch number `batches`."""
    start = whole.updates.index(whole.updates[batches]) if batches < len(whole.seen) else batches
    assert resumed.seen == whole.seen[start:], what
    assert resumed.updates == resumed.logged == whole.updates[start:], what
    assert torch.equal(resumed.weight, whole.weight), what


def resume_from_each(whole, folder, world_size=1, make=lambda: None, **options):
    paths = sorted(Path(folder).glob("0[1-6]-*.ckpt"))
    assert len(paths) >= 7
    for path in paths:
        check_resume(whole, fit(world_size, resume=path, loader=make(), **options)[0], int(path.name[:2]), path)


def resume_everywhere(world_size, cases):
    warnings.simplefilter("ignore")
    rank = int(os.environ.get("RANK", 0))
    for case in cases:
        options = CASES[case]
        whole, _ = fit(world_size, case, workers=1, **options)
        accumulation = options.get("accumulate_grad_batches", 1)
        loader = train_loader(world_size, rank=rank, accumulate=accumulation)
        limit = options.get("limit_train_batches", len(loader))
        expected = [[epoch, *noted(loader.batch_at(epoch, step))] for epoch in range(3) for step in range(limit)]
        assert whole.seen == expected[: options.get("max_steps", 9) * accumulation], case
        assert len(whole.seen[0][1]) == 4 // world_size
        validations = len(whole.seen) // limit if "val" in options else 0
        assert whole.checked == [list(range(100 + rank, 108, world_size))] * validations, case
        resume_from_each(whole, case, world_size, **options)


def test_one_process_resumes_from_every_checkpoint(launch):
    launch.ranks(1, resume_everywhere, world_size=1, cases=list(CASES))


def move_to_one_process():
    resumed, _ = fit(1, resume="plain/04-batch.ckpt")
    assert resumed.seen == fit(1)[0].seen[4:]


def test_ddp_resumes_from_every_checkpoint_and_on_fewer_ranks(launch):
    launch.ranks(2, resume_everywhere, world_size=2, cases=["plain", "limited", "reloaded"])
    launch.ranks(1, move_to_one_process)


def stop_and_go_on(world_size, package):
    """With the default ModelCheckpoint, which saves where an epoch or the run ends."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", lp.PipeWarning)
    for val in (None, val_loader):
        options = {"package": package, "val": val, "max_epochs": None, "accumulate_grad_batches": 2, "callbacks": []}
        whole, _ = fit(world_size, max_steps=8, default_root_dir="whole", **options)
        assert whole.updates == [step for step in range(8) for _ in range(2)]
        parts, path = [], None
        for stop in (1, 2, 3, 6, 8):  # within the first epoch, at its end, within the next, at the end of a later one
            model, trainer = fit(world_size, resume=path, max_steps=stop, default_root_dir=f"{bool(val)}", **options)
            parts.append(model)
            path = trainer.checkpoint_callback.best_model_path
            if stop == 3:  # counted differently from one that is written during fit
                trainer.save_checkpoint(path := "by hand.ckpt")
        for record in ("seen", "updates", "begun", "checked"):
            assert [entry for part in parts for entry in getattr(part, record)] == getattr(whole, record), record
        assert [part.ended for part in parts] == [[0], [0], [1], [1, 2], [3]]
        assert torch.equal(model.weight, whole.weight)


@pytest.mark.parametrize(
    ("ranks", "package"),
    [(2, "lightning.pytorch"), pytest.param(1, "pytorch_lightning", marks=needs("pytorch_lightning"))],
)
def test_max_steps_with_the_default_checkpoints(launch, ranks, package):
    launch.ranks(ranks, stop_and_go_on, world_size=ranks, package=package)


def samples(*runs):
    return [number for seen in runs for _, batch, _ in seen for number in batch]


def stop_or_fail():
    warnings.simplefilter("ignore")
    whole, _ = fit(1)
    stopped = fit(1, max_steps=4, callbacks=[])[1].checkpoint_callback.best_model_path
    for epochs, steps, end in [(3, -1, 9), (2, -1, 6), (2, 100, 6), (3, 4, 4)]:
        assert fit(1, resume=stopped, max_epochs=epochs, max_steps=steps)[0].seen == whole.seen[4:end], (epochs, steps)

    for accumulate in (None, 1):  # with 1, the loader knows nothing of the trainer's steps
        options = {"accumulate_grad_batches": 2, "max_epochs": 2, "val": val_loader}
        whole, _ = fit(1, loader=train_loader(1, accumulate=accumulate), **options)
        for failure in [[hook, batch] for hook in ("fetched", "backward") for batch in range(1, 6)]:
            with pytest.raises(KeyError):
                fit(1, loader=train_loader(1, accumulate=accumulate), fail=failure, **options)
            resumed, _ = fit(1, resume="failed.ckpt", loader=train_loader(1, accumulate=accumulate), **options)
            check_resume(whole, resumed, failure[1] - 1, (accumulate, failure))

    whole, _ = fit(1, val=val_loader)
    with pytest.raises(KeyError):
        fit(1, val=val_loader, fail=["validation 5", 3])
    resumed, _ = fit(1, val=val_loader, resume="failed.ckpt")
    assert (resumed.seen, resumed.checked, resumed.ended) == (whole.seen[3:], whole.checked, whole.ended)


def test_a_run_resumes_wherever_it_was_stopped_or_failed(launch):
    launch.ranks(1, stop_or_fail)


def use_again():
    warnings.simplefilter("ignore")
    whole, _ = fit(1)
    model, trainer = fit(1, max_steps=1, loader=(used := train_loader(1)))
    for steps, loader in [(2, used), (4, train_loader(1))]:
        trainer.fit_loop.epoch_loop.max_steps = steps
        trainer.fit(model, loader)
    assert model.seen == whole.seen[:4]
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit(model, lp.Loader(numbers(4, first=100).batch(4)))
    assert model.seen[4][:2] == [2, [100, 101, 102, 103]]

    assert used.step == 2 and fit(1, loader=used)[0].seen == whole.seen
    next(iter(looked_at := train_loader(1)))
    assert fit(1, loader=looked_at, accumulate_grad_batches=3)[0].seen == whole.seen


def test_a_trainer_or_a_loader_that_was_used_before_loses_no_batch(launch):
    launch.ranks(1, use_again)


def change_something():
    def batches_of(size, count=4 * STEPS, **options):
        return lp.Loader(numbers(count).shuffle().batch(size), **options)

    warnings.simplefilter("ignore")
    whole, _ = fit(1, "whole", val=val_loader)
    for path in ("01-batch", "02-batch", "03-batch", "03-validation", "03-epoch"):
        for size, accumulation in ((1, 1), (6, 1), (12, 1), (2, 3)):
            options = {"accumulate_grad_batches": accumulation, "val": val_loader}
            resumed, _ = fit(1, resume=f"whole/{path}.ckpt", loader=batches_of(size), **options)
            seen, expected = samples(resumed.seen), samples(whole.seen[int(path[:2]) :])
            assert seen[-24:] == expected[-24:] and set(seen[:-24]) == set(expected[:-24]), (path, size)
            assert seen == expected or accumulation > 1  # which pads a last step
            assert len(resumed.checked) == (2 if path > "03" else 3), (path, size)

    for path in ("whole/01-batch.ckpt", "whole/03-epoch.ckpt"):
        with pytest.raises(lp.StateError, match=r"samples was 12 and is now 16.*on_change='next_epoch'"):
            fit(1, resume=path, loader=batches_of(4, 16))
        grown, _ = fit(1, resume=path, loader=batches_of(4, 16, on_change="next_epoch"))
        assert [epoch for epoch, *_ in grown.seen] == [1] * 4 + [2] * 4

    samples_of = [{"id": number, "noise": torch.ones(3)} for number in range(12)]
    for kind in (torch.utils.data.DataLoader, StatefulDataLoader):
        fit(1, "stock", loader=kind(samples_of, batch_size=4))
        assert fit(1, resume="stock/03-epoch.ckpt")[0].seen == whole.seen[3:]
        with pytest.raises(lp.StateError, match=r"no state of this loader.*loader\.seek\(4\)"):
            fit(1, resume="stock/04-batch.ckpt")
        (loader := train_loader(1)).seek(4)
        assert fit(1, resume="stock/04-batch.ckpt", loader=loader)[0].seen == whole.seen[4:]


def test_another_batch_size_data_or_loader(launch):
    launch.ranks(1, change_something)


def vary_the_epochs():
    from lightning.pytorch.utilities import CombinedLoader

    def beside(pipe, mode="max_size_cycle"):
        return lambda: CombinedLoader([train_loader(1), lp.Loader(pipe.batch(1))], mode)

    def grow(trainer):
        return lp.Loader(numbers(6 + 2 * trainer.current_epoch).shuffle().batch(2))

    warnings.simplefilter("ignore")
    growing = {"module": True, "reload_dataloaders_every_n_epochs": 1, "estimate": True}
    for name, make, options, lengths in [
        ("scheduled", lambda: None, {"schedule": {1: 2}}, [3, 4, 4]),
        ("repeated", beside(numbers(1).shuffle()), {"val": val_loader}, [3, 3, 3]),
        ("unshuffled", beside(numbers(2)), {}, [3, 3, 3]),
        ("ended", beside(numbers(2).shuffle(), "max_size"), {}, [3, 3, 3]),
        ("growing", lambda: grow, growing, [3, 4, 5]),
    ]:
        whole, _ = fit(1, name, loader=make(), **options)
        assert [sum(epoch == seen[0] for seen in whole.seen) for epoch in range(3)] == lengths
        resume_from_each(whole, name, make=make, **options)

    whole, _ = fit(1, "manual", manual=True)
    resumed, _ = fit(1, resume="manual/05-batch.ckpt", manual=True)
    assert resumed.seen == whole.seen[4:] and torch.equal(resumed.weight, whole.weight)


def test_scheduled_accumulation_several_loaders_and_data_that_changes_with_the_epoch(launch):
    launch.ranks(1, vary_the_epochs)


def cycle_a_short_loader():
    warnings.simplefilter("ignore")
    reloaded = {"module": True, "reload_dataloaders_every_n_epochs": 2}
    for name, pipe, options in [
        ("one batch", numbers(2).shuffle(), {}),
        ("two batches", numbers(4).shuffle(), {"val": val_loader}),
        ("unshuffled", numbers(4), {}),
        ("reloaded", numbers(4).shuffle(), reloaded),
    ]:

        def make(pipe=pipe, options=options):
            def loaders(trainer=None):
                return [train_loader(1), lp.Loader(pipe.batch(2))]

            return loaders if options is reloaded else loaders()

        whole, _ = fit(1, name, loader=make(), **options)
        short = lp.Loader(pipe.batch(2))
        batches = [noted(batch) for batch in islice(short.forever(), 12)]
        expected = batches[:9] if len(short) == 1 else batches[:3] + batches[4:7] + batches[8:11]
        assert [[keys[4:], noise[4:]] for _, keys, noise in whole.seen] == expected, name
        resume_from_each(whole, name, make=make, **options)


def test_a_cycled_loader_has_another_order_and_noise_in_each_cycle(launch):
    launch.ranks(1, cycle_a_short_loader)


def share_a_model():
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Strategy(ModelParallelStrategy):
        def setup(self, trainer):  # the model is not sharded, so it needs no configure_model
            self.accelerator.setup(trainer)
            self.setup_optimizers(trainer)

    strategy = Strategy(data_parallel_size=2, tensor_parallel_size=2)
    model, _ = fit(4, loader=train_loader(2), val=val_loader, strategy=strategy, estimate=True)
    return samples(model.seen), model.checked[0], model.estimate


def test_tensor_parallel_ranks_get_the_same_batches(launch):
    shares = [ids(islice(train_loader(2, rank=rank, world_size=2).forever(), 9)) for rank in (0, 1)]
    expected = [[shares[rank], list(range(100 + rank, 108, 2)), 9] for rank in (0, 0, 1, 1)]
    assert launch.ranks(4, share_a_model) == expected


def test_a_program_without_a_loader_is_left_alone(tmp_path):
    program = """
import sys, torch, lightning
from lightning.pytorch.demos.boring_classes import BoringModel

def fit(steps, resume=None):
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, logger=False, enable_progress_bar=False)
    assert "LoaderCallback" in [type(callback).__name__ for callback in trainer.callbacks]
    trainer.fit(BoringModel(), ckpt_path=resume)
    assert "process_dataloader" not in vars(trainer.strategy)
    return trainer.checkpoint_callback.best_model_path

assert "latentpipes" not in str(torch.load(fit(4, fit(2))))
assert not {"latentpipes.plan", "latentpipes.storage", "torchdata"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def misuse():
    import lightning

    shuffled = numbers(8).shuffle().batch(1)
    with pytest.warns(UserWarning, match="turn shuffling off"):
        fit(1, val=lambda: lp.Loader(shuffled))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*shuffling")
        model, trainer = fit(1, val=lambda: lp.Loader(shuffled, fixed_epoch=0))
    assert model.checked == [ids(lp.Loader(shuffled))] * 3

    with pytest.raises(lp.RecipeError, match=r"predict\(\) iter\(loader\)"):
        trainer.predict(model, val_loader())
    assert ids(trainer.predict(model, iter(val_loader()))) == list(range(100, 108))
    with pytest.raises(lp.RecipeError, match=r"overfit_batches use pipe\.take"):
        fit(1, overfit_batches=2)

    with pytest.raises(lp.RecipeError, match="out of setup_dataloaders"):
        lightning.Fabric(accelerator="cpu").setup_dataloaders(train_loader(1))
    for iterator in (train_loader(1).forever(), iter(train_loader(1))):
        with pytest.raises(lp.RecipeError, match=r"forever\(\).*the loader itself"):
            fit(1, loader=iterator)
    with pytest.raises(lp.RecipeError, match=r"drop_last.*or the accumulation"):
        fit(1, loader=lp.Loader(numbers(5).batch(2, drop_last=True)), accumulate_grad_batches=4)
    with pytest.raises(lp.RecipeError, match="no length"):
        fit(1, loader=[train_loader(1), iter(range(9))])
    with pytest.raises(lp.RecipeError, match=r"accumulate=2.*accumulate_grad_batches=3"):
        fit(1, loader=train_loader(1, accumulate=2), accumulate_grad_batches=3)

    whole, trainer = fit(1, "whole")
    twice = [pickle.loads(pickle.dumps(lp.integrations.lightning_callback()))]
    assert fit(1, resume="whole/04-batch.ckpt", callbacks=twice)[0].seen == whole.seen[4:]
    trainer = lightning.Trainer(accelerator="cpu", logger=False, max_epochs=1)
    trainer.callbacks.clear()
    with pytest.raises(lp.RecipeError, match=r"Install latentpipes again.*lightning_callback\(\)"):
        trainer.fit(whole, train_loader(1))

    kept = fit(1, workers=1, **CASES["reloaded"])
    assert len(multiprocessing.active_children()) <= 1, kept  # those of earlier epochs' loaders have gone


def test_what_cannot_work_says_what_to_do(launch):
    launch.ranks(1, misuse)
