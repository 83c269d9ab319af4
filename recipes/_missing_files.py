"""Holds the stages that notice a deleted latent or shard in a cache which is read by listing its folder."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from glob import escape
from typing import Any, ClassVar, Literal

from .. import Location, PipeWarning, SampleError, extend


@dataclass(frozen=True)
class RequireFiles(extend.TableStage):
    """Raise for the files that the rest of the dataset implies, but that the source did not list."""

    _: KW_ONLY
    missing: Literal["error", "drop"] = "error"

    evidence: ClassVar[str]  # a clause that says why such a file should exist
    adds_columns_only = True
    is_repeatable = True

    def declare(self) -> extend.Declaration:
        return extend.Declaration(())

    def expected(self, names: list[str]) -> Iterable[str]:
        """Return the files that should exist if `names` do. They may include `names`."""
        raise NotImplementedError

    def apply(self, table: Any, context: Any) -> Any:
        root, names = table.origin, table.shard_runs()[2] if table.shards else table.codes("__name__")[1]
        absent = sorted(set(self.expected(names)).difference(names))
        for ignored in context.ignored:
            absent = ignored.others(root, absent)
        listed = set(map(_folded, names)) if absent else set()
        exist = context.storage.existing([f"{root}/{name}" for name in absent])  # such as a link, or a bad shard
        absent = [x for x, exists in zip(absent, exist, strict=True) if not exists and _folded(x) not in listed]
        if self.missing == "error":
            cause = f"it is missing, although {self.evidence}. Restore it, list it in `ignore`, or pass missing='drop'."
            errors = [SampleError(cause, file=str(Location(root) / x), kind="missing", key=x) for x in absent]
            context.reject(errors, "files are missing")
        elif absent:
            message = f"{table.origin_name()} lacks {len(absent):,} of its files, such as {absent[0]}."
            warnings.warn(message, PipeWarning, stacklevel=1)
        return table


@dataclass(frozen=True)
class RequireNoGaps(RequireFiles):
    """Expects every number of a counter. The first group of each of `patterns` finds one in a path."""

    patterns: Sequence[str]
    first: int | None = None  # where the writer starts to count; by default at the lowest number that is there

    evidence = "files with higher numbers exist"

    def expected(self, names: list[str]) -> Iterator[str]:
        for pattern in self.patterns:
            series = defaultdict[tuple[str, str], list[str]](list)
            for match in filter(None, map(re.compile(pattern).search, names)):
                series[match.string[: match.start(1)], match.string[match.end(1) :]].append(match[1])
            every = [int(digits) for found in series.values() for digits in found]
            shared = set(every) if len(set(every)) == len(every) else ()  # all series then use one counter
            for (before, after), found in series.items():
                numbers, width = list(map(int, found)), min(map(len, found))
                span = range(min(numbers) if self.first is None else self.first, max(numbers))
                if span.stop - span.start < 4 * len(found):  # sparser numbers are ids or offsets
                    yield from (f"{before}{number:0{width}}{after}" for number in span if number not in shared)


@dataclass(frozen=True)
class RequireLatentOfEachText(RequireFiles):
    """Expects a latent with the relative path of each text file in `root`."""

    root: Location
    text_suffix: str
    suffix: str

    evidence = "its text is cached"

    def expected(self, names: list[str]) -> Iterable[str]:
        texts = self.root.find(f"*{escape(self.text_suffix)}", recursive=True)
        are_longer = len(self.suffix) > len(self.text_suffix)  # the pattern may then match latents too
        return (
            x[: -len(self.text_suffix)] + self.suffix for x in texts if not (are_longer and x.endswith(self.suffix))
        )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
