"""What `collate` says. It only declares; the collator does the work."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Collation:
    """`modes` is by name, dotted path or glob. It wins over `hints`, which is what `collate_as` said."""

    modes: Mapping[str, str] = field(default_factory=dict)
    pad_dim: int | Mapping[str, int] = 0
    pad_value: float | Mapping[str, float] = 0

    def mode(self, path: str, hints: Mapping[str, str], inherited: str | None = None) -> str:
        """`inherited` is the mode of what `path` lies in, unless that is the sample itself."""
        globs = (mode for name, mode in self.modes.items() if name != "*" and fnmatch.fnmatchcase(path, name))
        return self.modes.get(path) or next(globs, None) or hints.get(path) or inherited or self.default(hints)

    def default(self, hints: Mapping[str, str]) -> str:
        return self.modes.get("*") or hints.get("*", "stack")

    def padding(self, path: str) -> tuple[int, float]:
        dim, value = self.pad_dim, self.pad_value
        return (
            dim.get(path, 0) if isinstance(dim, Mapping) else dim,
            value.get(path, 0) if isinstance(value, Mapping) else value,
        )

    def settles(self, hints: Sequence[Mapping[str, str]], fields: Iterable[str]) -> bool:
        """Whether each field gets one mode, whichever of a mix's sources gives the hints."""
        paths = {*fields, *(path for own in hints for path in own)} - {"*"}
        return all(len({self.mode(path, own) for own in hints}) == 1 for path in paths)
