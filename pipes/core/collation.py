"""What `collate` says. It only declares; the collator does the work."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import RecipeError, SampleError
from .rows import Rows


class Padding(NamedTuple):
    dim: int = 0
    value: float = 0
    to: int | None = None
    multiple: int | None = None
    truncate: bool = False

    def length(self, longest: int, path: str, file: str | None = None) -> int:
        """Of a batch with this `longest` sample."""
        if self.to is not None and longest > self.to and not self.truncate:
            cause = f"{path} has the length {longest}, and pad_to is {self.to}. Raise that, or pass truncate=True."
            raise SampleError(cause, file=file, kind="shape")
        length = -(-longest // (self.multiple or 1)) * (self.multiple or 1)
        return length if self.to is None else min(length, self.to) if self.multiple else self.to


Hints = Mapping[str, Any]  # what `collate_as` said of each path: a mode, or a `Padding` for "pad"


@dataclass(frozen=True)
class Collation:
    """`modes` is by name, dotted path or glob. It wins over `hints`, and so does `pads`."""

    modes: Mapping[str, str] = field(default_factory=dict)
    pads: Mapping[str, Any] = field(default_factory=dict)  # entries of `Padding`: each for all, or a mapping by path

    def mode(self, path: str, hints: Hints, inherited: str | None = None) -> str:
        """`inherited` is the mode of what `path` lies in, unless that is the sample itself."""
        globs = (mode for name, mode in self.modes.items() if name != "*" and fnmatch.fnmatchcase(path, name))
        return _name(self.modes.get(path) or next(globs, None) or hints.get(path) or inherited or self.default(hints))

    def default(self, hints: Hints) -> str:
        return _name(self.modes.get("*") or hints.get("*", "stack"))

    def padding(self, path: str, hints: Hints | None = None) -> Padding:
        around = [name for name in hints or () if f"{path}.".startswith(f"{name}.")]
        hint = (hints or {}).get(max(around, key=len, default="*"))
        own = {name: value.get(path) if isinstance(value, Mapping) else value for name, value in self.pads.items()}
        known = hint if isinstance(hint, Padding) else Padding()
        return known._replace(**{name: value for name, value in own.items() if value is not None})

    def padded_paths(self) -> list[str]:
        """Those that `pads` names."""
        return [path for value in self.pads.values() if isinstance(value, Mapping) for path in value]

    def settles(self, hints: Sequence[Hints], fields: Iterable[str]) -> bool:
        """Whether each field is treated in one way, whichever of a mix's sources gives the hints."""
        paths = {*fields, *(path for own in hints for path in own)} - {"*"}
        return all(len({self._way(path, own) for own in hints}) == 1 for path in paths)

    def _way(self, path: str, hints: Hints) -> str | Padding:
        mode = self.mode(path, hints)
        return self.padding(path, hints) if mode == "pad" else mode


def has_path(rows: Rows, path: str) -> bool:
    """Whether it is a field, or a dotted path into one."""
    try:
        rows.require_paths([path])
    except RecipeError:
        return False
    return True


def _name(mode: str | Padding) -> str:
    return "pad" if isinstance(mode, Padding) else mode
