"""The batch stages that run in the trainer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.casting import CastStage
from ..core.rows import Rows, SampleIndices
from ..core.stage import DeviceStage, RowsStage
from ..plan import Plan
from ..plan.sources import PlannedStage, with_noise_keys
from ..tensors.finite import finite_checks
from ..tensors.tree import map_tensors, materialize
from . import devices
from .runner import BatchResult, Task, run_stages, running

TrainerStep = PlannedStage | DeviceStage


class Devices(NamedTuple):
    target: torch.device | None
    cuda: torch.device | None  # the GPU that early stages work with, if any


class TrainerStages:
    """`begin` runs those that only arrange, pin and move the batch, on any thread. `finish` runs the rest.

    Users' own stages are among those, because they rely on the autocast and grad modes of the trainer's thread.
    """

    def __init__(self, plan: Plan) -> None:
        self._source, self._seed = plan.sources[0], plan.seed
        self._batching, self._checks_finite = plan.chain.batching, plan.chain.checks_finite
        stages = plan.after_collate[1]
        planned = iter(with_noise_keys([stage for stage in stages if isinstance(stage, RowsStage)], "batch"))
        steps: list[TrainerStep] = []
        for stage in stages:
            steps += (
                [stage, *map(PlannedStage, stage.last_stages())] if isinstance(stage, DeviceStage) else [next(planned)]
            )
        users = (
            place for place, x in enumerate(steps) if isinstance(x, PlannedStage) and x.stage.declare().needs_values
        )
        cut = next(users, len(steps))
        self._early, self._late = steps[:cut], steps[cut:]
        self._device = next((stage.device for stage in stages if isinstance(stage, DeviceStage) and stage.moves), None)
        self._side: dict[torch.device, torch.cuda.Stream] = {}
        if self._device != "auto":  # which has to wait until the trainer has chosen its device
            devices.resolve(self._device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_side": {}}

    def resolve(self) -> Devices:
        """Ask on the trainer's thread: each thread has its own current device."""
        target = devices.resolve(self._device)
        if target is not None and target.type == "cuda" and target.index is None:
            target = torch.device("cuda", torch.cuda.current_device())
        pins = any(isinstance(step, DeviceStage) for step in self._early)
        own = target if target is not None and target.type == "cuda" else devices.resolve("auto") if pins else None
        return Devices(target, own if own is not None and own.type == "cuda" else None)

    def begin(self, where: Devices, task: Task, made: BatchResult) -> tuple[BatchResult, Any]:
        """Run the early stages. With a GPU, they run on a side stream, and the event of their end is returned too."""
        if made.batch is None:
            return made, None
        if where.cuda is None:
            return made._replace(batch=self._run(self._early, made.batch, task, where.target)), None
        if where.cuda not in self._side:
            self._side[where.cuda] = torch.cuda.Stream(where.cuda)
        with torch.cuda.device(where.cuda), torch.cuda.stream(self._side[where.cuda]):
            batch = self._run(self._early, made.batch, task, where.target)
            return made._replace(batch=batch), self._side[where.cuda].record_event()

    def finish(self, where: Devices, task: Task, batch: Any, copied: Any) -> Any:
        """Wait for the `copied` event of `begin`, and run the remaining stages."""
        if batch is None:
            return None
        if copied is not None:
            current = torch.cuda.current_stream(where.cuda)
            current.wait_event(copied)
            map_tensors(lambda tensor: tensor.is_cuda and tensor.record_stream(current), batch)
        return self._run(self._late, batch, task, where.target)

    def _run(self, steps: Sequence[TrainerStep], batch: Any, task: Task, device: torch.device | None) -> Any:
        for step in steps:
            if isinstance(step, PlannedStage):
                first = np.array([task.step.start])
                picks = SampleIndices(
                    self._seed, task.epoch, task.step.bucket, first, first, first, segment=task.segment
                )
                rows = Rows({}, picks, self._source.storage, self._source.table, collated=True)
                rows.replace([batch])  # to a stage, a batch is one sample
                if isinstance(step.stage, CastStage):
                    step = step._replace(stage=step.stage.with_batching(replace(self._batching, size=task.samples)))
                with finite_checks(self._checks_finite):
                    batch = materialize(run_stages([step], rows).samples()[0])
                continue
            with running(step.stage_label()):
                if not step.moves:
                    batch = devices.pin(batch)
                elif device is not None and device.type != "cpu":
                    batch = map_tensors(partial(_moved, device), batch)
        return batch


def _moved(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    if device.type == "mps" and tensor.dtype == torch.float64:  # Python's floats are collated so, and MPS lacks it
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")
