"""Checkpoints that release 0.2 wrote under each framework resume with the batches of that release's whole run.

The pipe has small buckets, for which a new run would choose `per_rank` and so have epochs of another length.
"""

import importlib
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.distributed.processes import ROOT, needs_trainer_resume

LIGHTNING = {"accumulate_grad_batches": 2, "max_epochs": 2, "estimate": True}


def modules():
    names = (
        "latentpipes",
        "tests.helpers",
        *(f"tests.distributed.test_{x}" for x in ("lightning", "transformers", "accelerate")),
    )
    return SimpleNamespace(**{name.rpartition(".")[2]: importlib.import_module(name) for name in names})


def switch_to_release():
    subprocess.run(["tar", "-xf", ROOT / "tests/release/code/0.2.tar.xz"], check=True)
    Path("recipes").rename(Path("pipes").rename("latentpipes") / "recipes")
    sys.path.insert(0, str(Path.cwd()))
    for name in [name for name in sys.modules if name.startswith(("latentpipes", "tests.helpers"))]:
        del sys.modules[name]
    assert Path(modules().latentpipes.__file__).is_relative_to(Path.cwd())


def loader():
    code = modules()
    pipe = code.helpers.numbers(7).derive("bucket", fn=lambda row: row["__key__"]).shuffle()
    return code.latentpipes.Loader(
        pipe.batch(1, by="bucket").map(lambda x: {name: x[name] for name in ("id", "noise")})
    )


def prepared(accelerator):
    return modules().latentpipes.integrations.prepare_loader(accelerator, loader())


def write_with_lightning_and_accelerate():
    switch_to_release()
    fit = modules().test_lightning.fit
    with mock.patch(
        "lightning.pytorch.trainer.connectors.callback_connector._load_external_callbacks", return_value=[]
    ):
        whole, _ = fit(1, "lightning", loader=loader(), **LIGHTNING)
        for hook, batch in (("backward", 4), ("backward", 7), ("fetched", 3), ("fetched", 6), ("fetched", 8)):
            try:
                fit(1, loader=loader(), fail=[hook, batch], **LIGHTNING)
            except KeyError:
                Path("failed.ckpt").rename(f"lightning/{batch - 1:02}-{hook}.ckpt")
    lightning = {"seen": whole.seen, "updates": whole.updates, "weight": whole.weight.tolist()}
    return lightning, whole.estimate, modules().test_accelerate.train_by_epochs(prepared, 6, "accelerate")


def resume_with_lightning_and_accelerate(lightning, estimate, accelerate):
    warnings.simplefilter("ignore")
    code, whole = modules(), SimpleNamespace(**lightning | {"weight": torch.tensor(lightning["weight"])})
    paths = sorted(Path("lightning").glob("0*.ckpt"))
    assert len(paths) == 15
    for path in paths:
        resumed, _ = code.test_lightning.fit(1, resume=path, loader=loader(), **LIGHTNING)
        code.test_lightning.check_resume(whole, resumed, int(path.name[:2]), path)
        assert resumed.estimate == estimate
    for step, within in [(1, False), (1, True), (3, False), (4, True)]:
        assert code.test_accelerate.train_by_epochs(prepared, 6, "accelerate", step, within) == accelerate[step:]


def test_lightning_and_accelerate(launch):
    ((lightning, estimate, accelerate),) = launch.ranks(1, write_with_lightning_and_accelerate)
    launch.ranks(1, resume_with_lightning_and_accelerate, lightning=lightning, estimate=estimate, accelerate=accelerate)


def train_with_transformers(resume=None):
    if resume is None:
        switch_to_release()
    return modules().test_transformers.train(loader(), resume, out="resumed" if resume else "whole")


@needs_trainer_resume
def test_transformers(launch):
    (whole,) = launch.ranks(1, train_with_transformers)
    for step in (2, 3):
        assert launch.ranks(1, train_with_transformers, resume=f"whole/checkpoint-{step}") == [whole[step:]]
