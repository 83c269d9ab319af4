"""The batch stages that run in the trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..core.rows import Rows
from ..core.stage import RowsStage
from ..plan.tables import Stream, identified
from ..stages.batch.devices import Pin, ToDevice
from ..stages.sample.fields import Drop, Rename, Select
from ..stages.sample.values import Cast
from ..tensors.dtypes import Dtypes
from ..tensors.tree import map_tensors, materialize
from .executor import Task
from .runner import running

Stages = Sequence[RowsStage | Pin | ToDevice]


def fold_cast(stages: Stages) -> tuple[Dtypes, Stages]:
    """The dtype that `collate` can apply already, because no stage before it looks at values, and the rest."""
    renamed = False
    for place, stage in enumerate(stages):
        if isinstance(stage, Cast | ToDevice) and not (renamed and isinstance(stage.dtype, Mapping)):
            return stage.dtype, [*stages[:place], replace(stage, dtype=None), *stages[place + 1 :]]
        if not isinstance(stage, Pin | Select | Rename | Drop):
            break
        renamed |= not isinstance(stage, Pin)
    return None, stages


class TrainerStages:
    """`begin` runs up to the start of the copy to the device, and `finish` the rest."""

    def __init__(self, stages: Stages, stream: Stream, seed: int) -> None:
        self._stream, self._seed = stream, seed
        named = iter(identified([stage for stage in stages if isinstance(stage, RowsStage)], "batch"))
        steps = [next(named) if isinstance(stage, RowsStage) else (stage, None) for stage in stages]
        cut = next((place for place, stage in enumerate(stages) if isinstance(stage, ToDevice)), len(stages))
        self._before, self._after = steps[:cut], steps[cut + 1 :]
        self._move = next((stage for stage in stages if isinstance(stage, ToDevice)), ToDevice(None))
        self._side: dict[torch.device, torch.cuda.Stream] = {}
        if self._move.device != "auto":  # which has to wait until the trainer has chosen its device
            self._move.resolve()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_side": {}}

    def device(self) -> torch.device | None:
        return self._move.resolve()

    def begin(self, batch: Any, task: Task, device: torch.device | None) -> tuple[Any, Any]:
        """The batch, and on CUDA the event of its copy."""
        batch = self._run(self._before, batch, task)
        if device is None or device.type != "cuda":
            return self._moved(batch, task, device), None
        if device not in self._side:
            self._side[device] = torch.cuda.Stream(device)
        with torch.cuda.stream(self._side[device]):
            return self._moved(batch, task, device), self._side[device].record_event()

    def finish(self, begun: tuple[Any, Any], task: Task, device: torch.device | None) -> Any:
        batch, copied = begun
        if copied is not None:
            current = torch.cuda.current_stream(device)
            current.wait_event(copied)
            map_tensors(lambda tensor: tensor.record_stream(current), batch)
        return self._run(self._after, batch, task)

    def _moved(self, batch: Any, task: Task, device: torch.device | None) -> Any:
        if device is not None and device.type != "cpu":
            with running(self._move):
                batch = map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), batch)
        return batch if self._move.dtype is None else self._run([(Cast(self._move.dtype), None)], batch, task)

    def _run(self, steps: Sequence[tuple[Any, object]], batch: Any, task: Task) -> Any:
        for stage, identity in steps:
            with running(stage):
                if isinstance(stage, Pin):
                    batch = stage.run(batch)
                    continue
                place, first = (self._seed, task.epoch, task.bucket), np.array(task.positions[:1])
                rows = Rows({}, first, place, self._stream.storage, self._stream.table, identity=identity)
                rows.replace([batch])  # to a stage, a batch is one sample
                stage.run(rows)
                batch = materialize(rows.samples()[0])
        return batch
