"""The batch stages that run in the trainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..core.rows import Picks, Rows
from ..core.stage import DeviceStage, RowsStage
from ..plan import Plan
from ..plan.sources import PlannedStage, keyed
from ..tensors.tree import map_tensors, materialize
from . import devices
from .runner import Task, run_stages, running

Step = PlannedStage | DeviceStage


class TrainerStages:
    """`begin` runs those that only arrange, pin and move the batch, and may run early. `finish` runs the rest."""

    def __init__(self, plan: Plan) -> None:
        self._source, self._seed = plan.sources[0], plan.seed
        stages = plan.after_collate[1]
        planned = iter(keyed([stage for stage in stages if isinstance(stage, RowsStage)], "batch"))
        steps: list[Step] = []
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

    def device(self) -> torch.device | None:
        device = devices.resolve(self._device)
        is_open = device is not None and device.type == "cuda" and device.index is None
        return torch.device("cuda", torch.cuda.current_device()) if is_open else device

    def begin(self, batch: Any, task: Task, device: torch.device | None) -> tuple[Any, Any]:
        """The batch, and on CUDA the event of its copy. The side stream sees nothing that a user's stage made."""
        if (
            device is None
            or device.type != "cuda"
            or not any(isinstance(x, DeviceStage) and x.moves for x in self._early)
        ):
            return self._run(self._early, batch, task, device), None
        if device not in self._side:
            self._side[device] = torch.cuda.Stream(device)
        with torch.cuda.stream(self._side[device]):
            return self._run(self._early, batch, task, device), self._side[device].record_event()

    def finish(self, begun: tuple[Any, Any], task: Task, device: torch.device | None) -> Any:
        batch, copied = begun
        if copied is not None:
            current = torch.cuda.current_stream(device)
            current.wait_event(copied)
            map_tensors(lambda tensor: tensor.record_stream(current), batch)
        return self._run(self._late, batch, task, device)

    def _run(self, steps: Sequence[Step], batch: Any, task: Task, device: torch.device | None) -> Any:
        for step in steps:
            if isinstance(step, PlannedStage):
                first = np.array(task.positions[:1])
                picks = Picks(self._seed, task.epoch, task.step.bucket, first, first, first)
                rows = Rows({}, picks, self._source.storage, self._source.table, collated=True)
                rows.replace([batch])  # to a stage, a batch is one sample
                batch = materialize(run_stages([step], rows).samples()[0])
                continue
            with running(step.stage_label()):
                if not step.moves:
                    batch = devices.pin(batch)
                elif device is not None and device.type != "cpu":
                    batch = map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), batch)
        return batch
