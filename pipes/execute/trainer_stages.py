"""Runs the stages after `collate`, in the trainer's process."""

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
    """`begin` runs the early stages, which only arrange, pin and move the batch, on any thread.

    `finish` runs the rest, from the first custom stage on, because those rely on the autocast and grad modes of the
    trainer's thread.
    """

    def __init__(self, plan: Plan) -> None:
        self._source, self._seed = plan.sources[0], plan.seed
        self._batching, self._checks_finite = plan.chain.batching, plan.chain.checks_finite
        stages = plan.after_collate[1]
        planned = iter(with_noise_keys([stage for stage in stages if isinstance(stage, RowsStage)], "batch"))
        steps: list[TrainerStep] = []
        for stage in stages:
            if isinstance(stage, DeviceStage):
                steps += [stage, *map(PlannedStage, stage.last_stages())]
            else:
                steps.append(next(planned))
        is_late = [isinstance(step, PlannedStage) and step.stage.declare().needs_values for step in steps]
        cut = is_late.index(True) if any(is_late) else len(steps)
        self._early, self._late = steps[:cut], steps[cut:]
        self._device = next((stage.device for stage in stages if isinstance(stage, DeviceStage) and stage.moves), None)
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}
        if self._device != "auto":  # fail early, but "auto" must wait until the trainer has selected a device
            devices.resolve(self._device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_side_streams": {}}

    def resolve(self) -> Devices:
        """Return the devices to use. Call this on the trainer's thread, because the current device is per thread."""
        target = devices.resolve(self._device)
        if target is not None and target.type == "cuda" and target.index is None:
            target = torch.device("cuda", torch.cuda.current_device())
        if target is not None and target.type == "cuda":
            return Devices(target, target)
        pins = any(isinstance(step, DeviceStage) for step in self._early)
        gpu = devices.resolve("auto") if pins else None
        return Devices(target, gpu if gpu is not None and gpu.type == "cuda" else None)

    def begin(self, where: Devices, task: Task, result: BatchResult) -> tuple[BatchResult, Any]:
        """Run the early stages. With a GPU, they run on a side stream, and the event of their end is returned too."""
        if result.batch is None:
            return result, None
        if where.cuda is None:
            return result._replace(batch=self._run(self._early, result.batch, task, where.target)), None
        if where.cuda not in self._side_streams:
            self._side_streams[where.cuda] = torch.cuda.Stream(where.cuda)
        with torch.cuda.device(where.cuda), torch.cuda.stream(self._side_streams[where.cuda]):
            batch = self._run(self._early, result.batch, task, where.target)
            return result._replace(batch=batch), self._side_streams[where.cuda].record_event()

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
    if device.type == "mps" and tensor.dtype == torch.float64:  # Python floats collate to float64, which MPS lacks
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")
