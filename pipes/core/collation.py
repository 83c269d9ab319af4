"""The settings of `collate` and `collate_as`. The collator in `execute/` applies them."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..errors import RecipeError, SampleError
from ..tensors.dtypes import is_small
from .rows import Rows

Side = Literal["left", "right"]


class Padding(NamedTuple):
    dim: int = 0
    value: float = 0
    to: int | None = None
    multiple: int | None = None
    truncate: bool = False
    side: Side = "right"
    cat: bool = False

    def length(self, longest: int, path: str, file: str | None = None) -> int:
        """Return the padded length of a batch whose longest sample has the length `longest`."""
        if self.to is not None and longest > self.to and not self.truncate:
            cause = f"{path} has the length {longest}, and pad_to is {self.to}. Raise that, or pass truncate=True."
            raise SampleError(cause, file=file, kind="shape")
        length = -(-longest // (self.multiple or 1)) * (self.multiple or 1)
        if self.to is None:
            return length
        return min(length, self.to) if self.multiple else self.to


Hints = Mapping[str, Any]  # from `collate_as`: the mode of each path, or its `Padding` if the mode is "pad"


@dataclass(frozen=True)
class Collation:
    """The arguments of `collate`. They take precedence over the `hints` of `collate_as`."""

    modes: Mapping[str, str] = field(default_factory=dict)  # by name, dotted path or glob
    pads: Mapping[str, Any] = field(default_factory=dict)  # fields of `Padding`: one value, or a mapping by path

    def mode(self, path: str, hints: Hints, inherited: str | None = None) -> str:
        """Return the mode of `path`. `inherited` is the mode of its parent, unless that is the sample itself."""
        return self._given(path, hints) or inherited or self.default(hints)

    def named_mode(self, path: str, hints: Hints) -> str | None:
        """Return the mode that was given for `path` or for a parent, or None if only the default applies."""
        return next(filter(None, (self._given(parent, hints) for parent in enclosing(path))), None)

    def effective_mode(self, path: str, hints: Hints) -> str:
        return self.named_mode(path, hints) or self.default(hints)

    def _given(self, path: str, hints: Hints) -> str | None:
        globs = (mode for name, mode in self.modes.items() if name != "*" and fnmatch.fnmatchcase(path, name))
        mode = self.modes.get(path) or next(globs, None) or hints.get(path)
        return _mode_name(mode) if mode else None

    def varies(self, path: str, hints: Hints) -> bool:
        """Tell whether the length of `path` is expected to differ from sample to sample."""
        return self.named_mode(path, hints) == "list" or self.effective_mode(path, hints) == "pad"

    def is_small(self, path: str, hints: Hints, shape: Sequence[int]) -> bool:
        """Tell whether a default dtype leaves a sample's tensor uncast. The answer is the same for any length."""
        if self.effective_mode(path, hints) == "cat":
            return is_small(shape[1:])
        return is_small(shape, self.varies(path, hints))

    def default(self, hints: Hints) -> str:
        return _mode_name(self.modes.get("*") or hints.get("*", "stack"))

    def padding(self, path: str, hints: Hints) -> Padding:
        parents = [name for name in hints if f"{path}.".startswith(f"{name}.")]
        hint = hints.get(max(parents, key=len, default="*"))
        given = {
            name: next((value[x] for x in enclosing(path) if x in value), None) if isinstance(value, Mapping) else value
            for name, value in self.pads.items()
        }
        known = hint if isinstance(hint, Padding) else Padding()
        return known._replace(**{name: value for name, value in given.items() if value is not None})

    def mask_padding(self, path: str, siblings: Collection[Any], hints: Hints) -> Padding | None:
        """Return how to pad `path` if it is the sample's own mask of a padded field among its `siblings`."""
        masked = path.removesuffix("_mask")
        if masked != path and masked.rpartition(".")[2] in siblings and self.effective_mode(masked, hints) == "pad":
            return self.padding(masked, hints)._replace(dim=-1, value=0)
        return None

    def padded_paths(self) -> list[str]:
        """Return the paths that the `pad_` arguments name."""
        return [path for value in self.pads.values() if isinstance(value, Mapping) for path in value]

    def require_used(self, padded: Collection[str]) -> None:
        """Raise for a `pad_` argument that applies to none of the `padded` paths."""
        reached = {parent for path in padded for parent in enclosing(path)}
        for name, value in self.pads.items():
            argument = name if name == "truncate" else f"pad_{name}"
            if isinstance(value, Mapping):
                for path in (path for path in value if path not in reached):
                    raise RecipeError(
                        f"{argument} names {path!r}, which is not padded. Give it the mode 'pad', as in "
                        f"{{{path!r}: 'pad'}}, and make sure that it holds tensors with a length."
                    )
            elif value and not padded:
                raise RecipeError(f"{argument} is given, but no field is padded. Name one, as in {{'text': 'pad'}}.")

    def agrees_across_sources(self, hints: Sequence[Hints], fields: Iterable[str]) -> bool:
        """Tell whether each field is collated in the same way under the hints of every source of a mix."""
        paths = {*fields, *(path for source_hints in hints for path in source_hints)} - {"*"}
        return all(len({self._mode_or_padding(path, source_hints) for source_hints in hints}) == 1 for path in paths)

    def _mode_or_padding(self, path: str, hints: Hints) -> str | Padding:
        mode = self.mode(path, hints)
        return self.padding(path, hints) if mode == "pad" else mode


def enclosing(path: str) -> list[str]:
    """Return a dotted path and all of its parents, the longest first."""
    return [path.rsplit(".", count)[0] for count in range(path.count(".") + 1)]


def has_path(rows: Rows, path: str) -> bool:
    """Tell whether `path` is a field, or a dotted path into one."""
    try:
        rows.require_paths([path])
    except RecipeError:
        return False
    return True


def _mode_name(mode: str | Padding) -> str:
    return "pad" if isinstance(mode, Padding) else mode
