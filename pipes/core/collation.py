"""What `collate` says. It only declares; the collator does the work."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import RecipeError, SampleError
from ..tensors.dtypes import is_small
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
        return self._given(path, hints) or inherited or self.default(hints)

    def named_mode(self, path: str, hints: Hints) -> str | None:
        """Return the mode that was given for `path` or for what it lies in, and None if only the default applies."""
        return next(filter(None, (self._given(place, hints) for place in enclosing(path))), None)

    def _given(self, path: str, hints: Hints) -> str | None:
        globs = (mode for name, mode in self.modes.items() if name != "*" and fnmatch.fnmatchcase(path, name))
        mode = self.modes.get(path) or next(globs, None) or hints.get(path)
        return _name(mode) if mode else None

    def varies(self, path: str, hints: Hints) -> bool:
        """Tell whether the length of `path` is expected to differ from sample to sample."""
        named = self.named_mode(path, hints)
        return named == "list" or (named or self.default(hints)) == "pad"

    def is_small(self, path: str, hints: Hints, shape: Sequence[int]) -> bool:
        """Tell whether one dtype for all fields spares a sample's tensor. The answer holds for any of its lengths."""
        if (self.named_mode(path, hints) or self.default(hints)) == "cat":
            return is_small(shape[1:])
        return is_small(shape, self.varies(path, hints))

    def default(self, hints: Hints) -> str:
        return _name(self.modes.get("*") or hints.get("*", "stack"))

    def padding(self, path: str, hints: Hints | None = None) -> Padding:
        around = [name for name in hints or () if f"{path}.".startswith(f"{name}.")]
        hint = (hints or {}).get(max(around, key=len, default="*"))
        given = {
            name: next((value[x] for x in enclosing(path) if x in value), None) if isinstance(value, Mapping) else value
            for name, value in self.pads.items()
        }
        known = hint if isinstance(hint, Padding) else Padding()
        return known._replace(**{name: value for name, value in given.items() if value is not None})

    def padded_paths(self) -> list[str]:
        """Those that `pads` names."""
        return [path for value in self.pads.values() if isinstance(value, Mapping) for path in value]

    def require_used(self, padded: Collection[str]) -> None:
        """Raise for a `pad_` argument that applies to none of the `padded` paths."""
        reached = {place for path in padded for place in enclosing(path)}
        for name, value in self.pads.items():
            argument = name if name == "truncate" else f"pad_{name}"
            if isinstance(value, Mapping):
                for path in (path for path in value if path not in reached):
                    raise RecipeError(
                        f"{argument} names {path!r}, which is not padded. Give it the mode 'pad', as in "
                        f"{{{path!r}: 'pad'}}, and make sure that it holds tensors with a length."
                    )
            elif value and not padded:
                raise RecipeError(f"{argument} is given, but no field is padded. Say which, as in {{'text': 'pad'}}.")

    def settles(self, hints: Sequence[Hints], fields: Iterable[str]) -> bool:
        """Whether each field is treated in one way, whichever of a mix's sources gives the hints."""
        paths = {*fields, *(path for own in hints for path in own)} - {"*"}
        return all(len({self._way(path, own) for own in hints}) == 1 for path in paths)

    def _way(self, path: str, hints: Hints) -> str | Padding:
        mode = self.mode(path, hints)
        return self.padding(path, hints) if mode == "pad" else mode


def enclosing(path: str) -> list[str]:
    """Return a dotted path and the paths that it lies in, the longest first."""
    return [path.rsplit(".", count)[0] for count in range(path.count(".") + 1)]


def has_path(rows: Rows, path: str) -> bool:
    """Whether it is a field, or a dotted path into one."""
    try:
        rows.require_paths([path])
    except RecipeError:
        return False
    return True


def _name(mode: str | Padding) -> str:
    return "pad" if isinstance(mode, Padding) else mode
