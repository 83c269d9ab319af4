"""Runs the stages after `collate`: in the workers, on the thread that receives batches, or on the trainer's."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.casting import Batching, CastStage
from ..core.rows import Rows, SampleIndices
from ..core.stage import DeviceStage, RowsStage
from ..plan import Plan
from ..plan.sources import PlannedSource, PlannedStage, with_noise_keys
from ..tensors.finite import finite_checks
from ..tensors.tree import map_tensors, materialize
from . import devices
from .executor import Work
from .runner import BatchResult, Task, run_stages, running
from .shared_memory import Allocate

BatchStep = PlannedStage | DeviceStage


class Devices(NamedTuple):
    target: torch.device | None
    gpu: torch.device | None  # the GPU that batches are pinned for or copied to, if any


@dataclass(frozen=True)
class _Steps:
    """Consecutive stages that run in one place."""

    steps: Sequence[BatchStep]
    source: PlannedSource
    seed: int
    batching: Batching
    checks_finite: bool

    def run(self, batch: Any, task: Task, device: torch.device | None) -> Any:
        for step in () if batch is None else self.steps:
            if isinstance(step, PlannedStage):
                first = np.array([task.step.start])
                picks = SampleIndices(self.seed, task.epoch, task.step.bucket, first, first, first)
                picks.segment, picks.portable_noise = task.segment, task.portable_noise
                rows = Rows({}, picks, self.source.storage, self.source.table, collated=True)
                rows.replace([batch])  # to a stage, a batch is one sample
                if isinstance(step.stage, CastStage):
                    step = step._replace(stage=step.stage.with_batching(replace(self.batching, size=task.samples)))
                with finite_checks(self.checks_finite):
                    batch = materialize(run_stages([step], rows).samples()[0])
                continue
            with running(step.stage_label()):
                if not step.moves:
                    batch = devices.pin(batch)
                elif device is not None and device.type != "cpu":
                    batch = map_tensors(partial(devices.move, device), batch)
        return batch

    def after(self, work: Work, task: Task, allocate: Allocate) -> BatchResult:
        result: BatchResult = work(task, allocate)
        return result._replace(batch=self.run(result.batch, task, None))


class TrainerStages:
    """`in_workers` adds the stages that ask for it to the workers' work.

    `begin` runs the early stages, which only arrange, pin and move the batch, on any thread. `finish` runs the rest,
    from the first custom stage on, because those rely on the autocast and grad modes of the trainer's thread.
    """

    def __init__(self, plan: Plan) -> None:
        stages = plan.after_collate[1]
        planned = iter(with_noise_keys([stage for stage in stages if isinstance(stage, RowsStage)], "batch"))
        steps: list[BatchStep] = []
        for stage in stages:
            if isinstance(stage, DeviceStage):
                steps += [stage, *map(PlannedStage, stage.last_stages())]
            else:
                steps.append(next(planned))
        declared = [(step.stage if isinstance(step, PlannedStage) else step).declare() for step in steps]
        early = max((place + 1 for place, step in enumerate(declared) if step.in_workers), default=0)
        late = next((place for place in range(early, len(steps)) if declared[place].needs_values), len(steps))
        self._in_workers, self._early, self._late = (
            _Steps(part, plan.sources[0], plan.seed, plan.chain.batching, plan.chain.checks_finite)
            for part in (steps[:early], steps[early:late], steps[late:])
        )
        self._device = next((stage.device for stage in stages if isinstance(stage, DeviceStage) and stage.moves), None)
        self._pins = any(isinstance(step, DeviceStage) and not step.moves for step in self._early.steps)
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}
        if self._device != "auto":  # fail early, but "auto" must wait until the trainer has selected a device
            devices.resolve(self._device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_side_streams": {}}

    def in_workers(self, work: Work) -> Work:
        return partial(self._in_workers.after, work) if self._in_workers.steps else work

    def resolve(self) -> Devices:
        """Return the devices to use. Call this on the trainer's thread, because the current device is per thread."""
        gpu = target = devices.with_index(devices.resolve(self._device))
        if self._pins and (target is None or target.type not in devices.GPUS):
            gpu = devices.resolve("auto")  # or pinning would start a context on device 0
        return Devices(target, gpu if gpu is not None and gpu.type in devices.GPUS else None)

    def begin(self, where: Devices, task: Task, result: BatchResult) -> tuple[BatchResult, Any]:
        """Run the early stages. A copy to CUDA runs on a side stream, and the event of its end is returned too."""
        stream = None
        with ExitStack() as selected:
            if where.gpu is not None:
                selected.enter_context(getattr(torch, where.gpu.type).device(where.gpu))
            if where.target is not None and where.target.type == "cuda":
                if (stream := self._side_streams.get(where.target)) is None:
                    stream = self._side_streams[where.target] = torch.cuda.Stream(where.target)
                selected.enter_context(torch.cuda.stream(stream))
            batch = self._early.run(result.batch, task, where.target)
            return result._replace(batch=batch), None if stream is None else stream.record_event()

    def finish(self, where: Devices, task: Task, batch: Any, copied: Any) -> Any:
        """Wait for the `copied` event of `begin`, and run the remaining stages."""
        if copied is not None:
            current = torch.cuda.current_stream(where.target)
            current.wait_event(copied)
            map_tensors(lambda tensor: tensor.is_cuda and tensor.record_stream(current), batch)
        return self._late.run(batch, task, where.target)
