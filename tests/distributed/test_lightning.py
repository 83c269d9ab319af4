"""From every checkpoint that Lightning can write, it resumes with the batches of the whole run, or raises."""

import importlib
import logging
import multiprocessing
import os
import warnings
from pathlib import Path

import pytest
import torch

import latentpipes as lp
from tests.distributed.processes import needs
from tests.helpers import ids, numbers

STEPS = 3  # an epoch


def train_loader(world_size, **options):
    return lp.Loader(numbers(4 * STEPS).shuffle().batch(4 // world_size), **options)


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
    strict=True,
    estimate=False,
    **options,
):
    """What the model saw, and the trainer. With `folder`, a checkpoint goes there at each place where one can."""
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen, self.checked = torch.nn.Parameter(torch.ones(3)), [], []
            self.begun, self.ended, self.updates = [], [], []
            self.strict_loading = strict

        def on_train_epoch_start(self):
            self.begun.append(self.current_epoch)

        def on_train_epoch_end(self):
            self.ended.append(self.current_epoch)

        def training_step(self, batch):
            self.seen.append([self.current_epoch, *noted(batch)])
            self.updates.append(self.global_step)
            return (self.weight - batch["noise"]).square().mean()

        def validation_step(self, batch, index):
            if not self.trainer.sanity_checking:
                self.checked += [[]] * (index == 0)
                self.checked[-1] += batch["id"].tolist()

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            assert not estimate or self.trainer.estimated_stepping_batches
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]  # after each epoch

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return train_loader(world_size, num_workers=workers)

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

    logging.getLogger(package).setLevel(logging.ERROR)
    model = Model()
    data = {
        "train_dataloaders": loader or train_loader(world_size, num_workers=workers),
        "val_dataloaders": val and val(),
    }
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    strategy = "ddp" if world_size > 1 else "auto"
    options = {"max_epochs": 3, "limit_val_batches": 1.0 if val else 0, "callbacks": [Saver()]} | options
    trainer = lightning.Trainer(accelerator="cpu", devices=world_size, strategy=strategy, **quiet, **options)
    trainer.fit(model, ckpt_path=resume, **({"datamodule": Data()} if module else data))
    return model, trainer


CASES = {
    "plain": {},
    "limited": {"limit_train_batches": 2},
    "by steps": {"max_epochs": -1, "max_steps": 8},
    "limited, by steps": {"max_epochs": -1, "max_steps": 6, "limit_train_batches": 2},
    "accumulated, by steps": {"max_epochs": -1, "max_steps": 6, "accumulate_grad_batches": 2},
    "validated": {"val": val_loader},
    "validated, by steps": {"max_epochs": -1, "max_steps": 8, "val": val_loader},
    "validated often": {"val": val_loader, "val_check_interval": 2},
    "limited and validated": {"val": val_loader, "limit_train_batches": 2},
    "reloaded": {"val": val_loader, "module": True, "reload_dataloaders_every_n_epochs": 1},
}


def resume_everywhere(world_size, cases):
    warnings.simplefilter("ignore")
    rank, wrong = int(os.environ.get("RANK", 0)), []
    for case in cases:
        options = CASES[case]
        whole, _ = fit(world_size, case, workers=1, **options)
        loader, limit = train_loader(world_size, rank=rank), options.get("limit_train_batches", STEPS)
        expected = [[epoch, *noted(loader.batch_at(epoch, step))] for epoch in range(3) for step in range(limit)]
        accumulation = options.get("accumulate_grad_batches", 1)
        assert whole.seen == expected[: options.get("max_steps", 9) * accumulation], case
        assert len(whole.seen[0][1]) == 4 // world_size
        validations = len(whole.seen) // limit if "val" in options else 0
        assert whole.checked == [list(range(100 + rank, 108, world_size))] * validations, case
        paths = sorted(Path(case).glob("0[1-6]-*.ckpt"))
        assert len(paths) >= 8
        for path in paths:
            if int(path.name[:2]) % STEPS % accumulation:
                with pytest.raises(lp.StateError, match="does not save their gradients"):
                    fit(world_size, resume=path, **options)
                continue
            resumed, _ = fit(world_size, resume=path, **options)
            if resumed.seen != whole.seen[int(path.name[:2]) :] or not torch.equal(resumed.weight, whole.weight):
                wrong.append(f"{path}: {[step[:2] for step in resumed.seen]}")
    assert not wrong, "\n".join(wrong)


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
        assert whole.updates == [0, 0, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7]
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


def lose_batches():
    warnings.simplefilter("ignore")
    whole, _ = fit(1, "whole")
    stopped = fit(1, max_steps=4, callbacks=[])[1].checkpoint_callback.best_model_path
    for limits in ({"max_epochs": 3}, {"max_epochs": 2}, {"max_epochs": 2, "max_steps": 100}):
        with pytest.raises(lp.StateError, match=r"stopped after 1 batches.*max_steps.*strict_loading"):
            fit(1, resume=stopped, **limits)
    assert fit(1, resume=stopped, max_epochs=-1, max_steps=6)[0].seen == whole.seen[4:6]
    assert fit(1, resume=stopped, max_epochs=2, max_steps=4)[0].seen == []
    with pytest.warns(lp.PipeWarning, match="stopped after 1 batches"):
        assert fit(1, resume=stopped, strict=False)[0].seen == whole.seen[6:]

    def batches_of(size):
        return lp.Loader(numbers(4 * STEPS).shuffle().batch(size))

    for path, size in (("01-batch", 6), ("01-batch", 12), ("03-batch", 2)):
        with pytest.raises(lp.StateError, match="global batch"):
            fit(1, resume=f"whole/{path}.ckpt", loader=batches_of(size))
    for path, size in (("01-batch", 2), ("03-batch", 6), ("03-epoch", 6), ("03-epoch", 2)):
        resumed, _ = fit(1, resume=f"whole/{path}.ckpt", loader=batches_of(size))
        expected = [number for _, batch, _ in whole.seen[int(path[:2]) :] for number in batch]
        assert [number for _, batch, _ in resumed.seen for number in batch] == expected, (path, size)
    with pytest.raises(lp.StateError, match="estimated_stepping_batches"):
        fit(1, resume="whole/04-batch.ckpt", estimate=True)
    assert fit(1, resume="whole/04-batch.ckpt", estimate=True, max_epochs=-1, max_steps=9)[0].seen == whole.seen[4:]
    grown = lp.Loader(numbers(16).shuffle().batch(4), on_change="next_epoch")
    assert [epoch for epoch, *_ in fit(1, resume="whole/01-batch.ckpt", loader=grown)[0].seen] == [1] * 4 + [2] * 4


def test_a_resume_that_would_lose_batches_raises(launch):
    launch.ranks(1, lose_batches)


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

    loader = train_loader(1)
    loader.seek(STEPS + 1)
    with pytest.raises(lp.StateError, match="leave the loader out of setup_dataloaders"):
        next(iter(lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)))
    assert (loader.epoch, loader.step) == (1, 1)

    kept = fit(1, workers=1, **CASES["reloaded"])
    assert len(multiprocessing.active_children()) <= 1, kept  # those of earlier epochs' loaders have gone


def test_what_cannot_work_says_what_to_do(launch):
    launch.ranks(1, misuse)
