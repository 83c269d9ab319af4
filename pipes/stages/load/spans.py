"""The arguments that say which part of a clip or a sound to decode: start, end and duration."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import time, timedelta
from typing import Any

from ...core.arguments import as_list, conform
from ...core.columns import items_in
from ...core.rows import Rows
from ...core.stage import Fields, RowsStage
from ...core.table import Table
from ...errors import RecipeError, SampleError
from ...formats.manifest import DECIMAL_COMMA
from ...formats.video.timing import Span
from ...tensors.numerals import plain_numeral
from ...tensors.tree import TENSORS, materialize
from .framing import cells_in

Seconds = float | str | None

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d?(?:[.,]\d+)?)")


def seconds_of(value: Any, decimal_comma: bool = False) -> float | None:
    """Return the seconds that a number, a duration or a text such as "00:01:30.5" stands for, or None."""
    value = materialize(value).tolist() if isinstance(value, TENSORS) else value
    value = value.total_seconds() if isinstance(value, timedelta) else str(value) if isinstance(value, time) else value
    with suppress(RecipeError, ValueError):
        if isinstance(value, str) and (clock := _CLOCK.fullmatch(value.strip())):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
        if isinstance(value, str):
            value = float(plain_numeral(value, "," if decimal_comma and "," in value else None))
        return seconds if 0 <= (seconds := conform(value, float, "seconds")) < 1e9 else None
    return None


def span_of(table: Table, arguments: Sequence[Seconds], cells: Mapping[str, Any]) -> Span:
    """Return one sample's span. Each of the `arguments` start, end and duration may name one of its `cells`.

    Start and end may name the same cell, which then holds both.
    """

    def resolved(place: int, argument: Seconds) -> float | None:
        if not isinstance(argument, str):
            return argument
        metadata = (argument in table.names and table.data.field(argument).metadata) or {}
        items = items_in(cells[argument]) if arguments[0] == arguments[1] else ()
        value = items[place] if len(items) == 2 else cells[argument]
        if (seconds := seconds_of(value, DECIMAL_COMMA.items() <= metadata.items())) is None:
            raise SampleError(
                f"{argument!r} is {cells[argument]!r:.60}, where seconds such as 90.5 or 00:01:30.5 are needed. "
                "Correct it, or filter it out.",
                kind="dtype",
            )
        return seconds

    start, end, duration = map(resolved, range(3), arguments)
    seconds = duration if end is None else end - (start or 0)
    if seconds is not None and seconds <= 0:
        raise SampleError(f"the part from {start or 0:g} s lasts {seconds:g} s. Correct its times.", kind="index")
    return Span(start if seconds is None else start or 0, seconds)


def values_in(rows: Rows, name: str, hint: Any, wanted: str) -> list[Any]:
    """Return each sample's positive number or non-empty list in the column `name`, with the type `hint`."""

    def convert(value: Any) -> Any:
        result = conform(value if hint in (int, float) else items_in(value), hint, name)
        return result if 0 < (len(result) if isinstance(result, list) else result) < math.inf else None

    return cells_in(rows, name, convert, wanted)


def settle_times(stage: Any, *names: str) -> None:
    """Turn the arguments `names` into seconds where they spell a time. Other text names a column."""
    for name in names:
        given = getattr(stage, name)
        seconds = seconds_of(given)
        stage.require(seconds is not None or not isinstance(given, int | float), f"{name} is in seconds, from 0 up")
        object.__setattr__(stage, name, given if seconds is None else seconds)


class SpanStage(RowsStage):
    """The base class of stages that decode a part of a file. A subclass declares these fields."""

    field: Fields
    start: Seconds
    end: Seconds
    duration: Seconds
    report: str | Mapping[str, str] | None

    def __post_init__(self) -> None:
        settle_times(self, "start", "end", "duration")
        self.require(self.end is None or self.duration is None, "give either end or duration")

    def draws_start(self) -> bool:
        raise NotImplementedError

    def span_columns(self) -> list[str]:
        return [name for name in self._times() if isinstance(name, str)]

    def spans(self, rows: Rows) -> list[Span]:
        columns = {name: rows[name] for name in self.span_columns()}
        cells = ({name: column[index] for name, column in columns.items()} for index in range(len(rows)))
        return [span_of(rows.table, self._times(), sample) for sample in cells]

    def _times(self) -> Sequence[Seconds]:
        return None if self.start == "random" else self.start, self.end, self.duration

    def starts(self) -> set[float | str]:
        """Return the numbers and fields that say where the decoded part starts."""
        items = self.report.items() if isinstance(self.report, Mapping) else ()
        return {name for name, item in items if item == "start"} | (set() if self.draws_start() else {self.start or 0})

    def shares_file(self, other: "SpanStage") -> bool:
        return not set(as_list(self.field)).isdisjoint(as_list(other.field))
