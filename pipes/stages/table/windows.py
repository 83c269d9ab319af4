"""The `windows` stage makes a sample of each of several parts of a clip."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from ...core.arguments import as_list
from ...core.columns import items_in
from ...core.context import TableContext
from ...core.identity import with_items
from ...core.stage import Declaration, RowsStage, TableStage
from ...core.table import TEXT, Table
from ...errors import SampleError, warn
from ...formats.video import playing_timing
from ...storage import File
from ..load.frames import DecodeFrames
from ..load.spans import Seconds, SpanStage, settle_times, span_of
from .probe import Cells, Probe

_SECONDS, _FPS = "__clip_seconds__", "__clip_fps__"
_ROUNDING = 0.0015  # seconds; containers and lists of scenes round times to a millisecond
_START = re.compile(r"((scene|clip|segment)[ _]?)?(start|begin)[ _(]*(s|ms|(sec|time|frame).*)?", re.IGNORECASE)
_END = re.compile(r"((scene|clip|segment)[ _]?)?(end|stop)[ _(]*(s|ms|(sec|time|frame).*)?|duration", re.IGNORECASE)


class _ProbeLength(Probe):
    def _clip_cells(self, file: File, has_picture: bool) -> Cells:
        timing = playing_timing(file)
        return {_SECONDS: [timing.certain_seconds], _FPS: [timing.fps]}


def _holds_times(table: Table, name: str) -> bool:
    """Return whether a column is like Panda-70M's `timestamp`, which has lists, and not a date."""
    first = table.values(name, np.arange(len(table))[:1]) if name.lower() in ("timestamp", "timestamps") else ()
    return any(items_in(cell) not in ([cell], []) for cell in first)


@dataclass(frozen=True)
class Windows(TableStage):
    """Cut each clip into windows, and make a sample of each, with the columns `start`, `duration` and `length`.

        pipe.windows("path", [33, 81], fps=16).decode_frames("path", "length", start="start", fps=16).batch(by="length")

    Args:
        field: the column with the clip's path
        frames: the frames of a window, or several lengths, of which each window takes the longest that still fits
        fps: the rate at which frames are counted. Without it, that is each clip's own, in the new column `fps`.
        hop: the frames from one window's start to the next; by default the window's length
        max_per_file: keep at most this many windows of a row, spread evenly over it
        start, end, duration: take windows from this part only, as for `decode_frames`. Name the columns of a list of
            scenes. For a column of pairs, such as Panda-70M's `timestamp` after `explode`, name it as start and end.
        short: for a clip or scene that is too short for any window, "error" to make it a bad sample, or "drop"

    `start` and `duration` are in seconds, and `length` is in frames. Keys and groups are as for `explode`, so `split`
    keeps the windows of a clip on one side. The clips' lengths are read once and cached, as by `probe`.
    """

    field: str
    frames: int | Sequence[int]
    _: KW_ONLY
    fps: float | None = None
    hop: int | None = None
    max_per_file: int | None = None
    start: Seconds = None
    end: Seconds = None
    duration: Seconds = None
    short: Literal["error", "drop"] = "error"

    def __post_init__(self) -> None:
        settle_times(self, "start", "end", "duration")
        self.require(self.end is None or self.duration is None, "give either end or duration")
        self.require(min(as_list(self.frames), default=0) > 0, "a window has at least one frame")
        for name in ("fps", "hop", "max_per_file"):
            self.require(getattr(self, name) is None or 0 < getattr(self, name) < math.inf, f"{name} must be above 0")

    def declare(self) -> Declaration:
        return Declaration(self._time_columns(), ["start", "duration", "length", *["fps"] * (self.fps is None)])

    def _time_columns(self) -> list[str]:
        return [name for name in (self.start, self.end, self.duration) if isinstance(name, str)]

    def check_beside(self, stages: Sequence[RowsStage]) -> None:
        """Raise if a stage would decode something else than the window, which the shapes need not show."""
        fps = self.fps or "fps"
        for stage in (stage for stage in stages if isinstance(stage, SpanStage)):
            fits = stage.duration is not None and not (stage.start == "random" and self.field in as_list(stage.field))
            arguments = "duration='duration'"
            if isinstance(stage, DecodeFrames):
                has_length = stage.num_frames == "length" or [stage.num_frames] == as_list(self.frames)
                fits = fits if stage.fps is None else stage.fps == fps and has_length and not stage.draws_start()
                fits = fits or stage.indices is not None or (stage.draws_start() and stage.duration is not None)
                arguments = f"num_frames='length', fps={fps!r}"
            stage.require(
                stage.start is not None and (stage.start not in ("start", "random") or fits),
                f"it would not decode the samples of {self.describe()}. Give it start='start', {arguments}. For a "
                "file that is not cut into those windows, give start=0",
            )

    def _check_scenes(self, table: Table) -> None:
        """Raise if a column seems to bound a scene and is not used, since its caption would go to other scenes."""
        unused = []
        if self.start is None:
            unused = [name for name in table.names if _START.fullmatch(name) or _holds_times(table, name)]
        elif isinstance(self.start, str) and self.end is None and self.duration is None:
            unused = [name for name in table.names if _END.fullmatch(name)]
        self.require(
            not unused,
            f"the table has the columns {unused}. If they hold the times of scenes in the clip, name those with "
            "`start`, and `end` or `duration`. If the clips are cut already, give start=0",
        )

    def apply(self, table: Table, context: TableContext) -> Table:
        self._check_scenes(table)
        for name in self._time_columns():
            table.stored(name)  # raises for an unknown column
        table = _ProbeLength(self.field, columns=[_SECONDS, _FPS], format="video").apply(table, context).settled()
        columns = {name: table.values(name, np.arange(len(table))) for name in (_SECONDS, _FPS, *self._time_columns())}
        windows: list[tuple[int, float, int, float]] = []
        errors, too_short = {}, []
        for row in range(len(table)):
            cells = {name: values[row] for name, values in columns.items()}
            try:
                found = self._windows_of(table, cells)
            except SampleError as error:
                errors[row] = SampleError(error.cause, file=table.files(row).get(self.field), kind=error.kind)
                continue
            windows += [(row, *window) for window in found]
            too_short += [] if found else [row]
        context.reject_rows(table, errors, "clips give no window")
        if too_short:
            context.dropped += len(too_short)
            warn(
                f"Dropped {len(too_short):,} of {len(table):,} rows without a window, such as {table.key(too_short[0])}"
            )
        parents, starts, lengths, rates = np.array(windows).reshape(-1, 4).T
        items = {"start": starts, "duration": lengths / rates, "length": lengths.astype(np.int64), "fps": rates}
        labels = pa.array([f"{start:.3f}+{length}" for _, start, length, _ in windows], TEXT)
        columns = {name: pa.array(items[name]) for name in self.declare().writes}
        return with_items(table.without(_SECONDS).without(_FPS), parents.astype(np.int64), columns, labels)

    def _windows_of(self, table: Table, cells: dict[str, float]) -> list[tuple[float, int, float]]:
        """Return the start, length and rate of each window of one row."""
        if cells[_SECONDS] is None:
            raise SampleError(f"{self.field!r} is empty where a clip is needed. Filter it out.", kind="missing")
        span, fps = span_of(table, (self.start, self.end, self.duration), cells), self.fps or cells[_FPS]
        start = span.start or 0
        if span.seconds and start + span.seconds > cells[_SECONDS] + 1:
            cause = f"a scene ends at {start + span.seconds:g} s, and the clip at {cells[_SECONDS]:g} s."
            advice = "Times are in seconds. If the clips are cut already, leave out `end` and give start=0."
            raise SampleError(f"{cause} {advice}", kind="index")
        seconds = min(cells[_SECONDS] - start, span.seconds or math.inf)
        available = max(math.floor((seconds + _ROUNDING) * fps), 0)
        found = list(self._cut(available))
        if not found and self.short == "error":
            part = "" if span.start is None else f" in the part from {start:g} s"
            cause = f"it has {available} frames at {fps:g} fps{part}, and a window needs {min(as_list(self.frames))}."
            raise SampleError(f"{cause} Add a shorter length to frames, or pass short='drop'.", kind="shape")
        count = min(self.max_per_file or len(found), len(found))
        kept = [found[(2 * number + 1) * len(found) // (2 * count)] for number in range(count)]
        return [(start + first / fps, length, fps) for first, length in kept]

    def _cut(self, available: int) -> Iterator[tuple[int, int]]:
        """Yield the first frame and the length of each window in `available` frames."""
        first = 0
        while length := max((size for size in as_list(self.frames) if first + size <= available), default=0):
            yield first, length
            first += self.hop or length
