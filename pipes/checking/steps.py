"""How a check runs each kind of sample stage, so that chance hides nothing and `quick` reads only headers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..core.arguments import as_list, call
from ..core.rows import Rows
from ..core.stage import RowsStage, SampleStage
from ..formats.image import image_size
from ..formats.video import video_info
from ..stages.load.files import LoadFile, LoadNumpy, LoadSafetensors, LoadTorch
from ..stages.load.pixels import DecodeFrames, LoadImage, Resize, fit_for
from ..stages.sample.chance import Choose, Dropout, Narrow
from ..stages.sample.values import CheckFinite, Map
from ..stages.sources.files import GetItem
from ..tensors.computed import Constant
from ..tensors.tree import tensors

NEEDS_VALUES = SampleStage, Map, Resize, GetItem


def steps_of(stage: RowsStage, rows: Rows, quick: bool, option: int) -> Iterator[RowsStage]:
    """What to run in place of `stage`, each before the next is asked for. `choose` takes its `option`-th field."""
    if isinstance(stage, Choose):
        taken = options_of(stage)[option % len(options_of(stage))]
        yield replace(stage, weights=[float(place == taken) for place in range(len(stage.fields))])
    elif isinstance(stage, LoadFile):  # so that one bad file does not hide the next
        yield from (replace(stage, fields=name) for name in rows.names(as_list(stage.fields)))
    elif isinstance(stage, LoadTorch | LoadSafetensors | LoadNumpy) and stage.slice and stage.is_random():
        before = dict(rows.columns)
        yield replace(stage, slice=None)
        fields = [name for name, new in rows.columns.items() if new is not before.get(name) and next(tensors(new), 0)]
        yield call(Narrow, "slice", (), {"fields": fields, **stage.slice})
    elif quick and isinstance(stage, LoadImage | DecodeFrames):
        yield _Measure(stage.field, stage)
    elif not isinstance(stage, Dropout | CheckFinite):
        yield stage


def options_of(stage: Choose) -> list[int]:
    return [place for place in range(len(stage.fields)) if stage.weights is None or stage.weights[place]]


def opened_by(stage: RowsStage, rows: Rows) -> str | bytes | None:
    """The path, or the bytes, that a stage is about to load."""
    name = stage.fields if isinstance(stage, LoadFile) else getattr(stage, "field", None)
    value = rows.columns.get(name, [None])[0] if isinstance(name, str) else None
    return value if isinstance(value, str | bytes) else None


@dataclass(frozen=True)
class _Measure(RowsStage):
    """Gives blank pixels of the shape that decoding would give."""

    field: str
    stage: LoadImage | DecodeFrames

    def stage_label(self) -> str:
        return self.stage.stage_label()

    def run(self, rows: Rows) -> None:
        stage, file = self.stage, rows.open(self.field, rows[self.field][0])
        if isinstance(stage, DecodeFrames):
            frames, size = [len(stage.indices or range(stage.num_frames))], video_info(file)[1:]
        else:
            frames, size = [], image_size(file)
        fit = fit_for(stage.size, stage.mode)
        rows[stage.to or self.field] = [Constant(0, (*frames, 3, *(fit.target(*size) if fit else size)), torch.uint8)]
