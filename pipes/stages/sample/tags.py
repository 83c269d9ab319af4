"""The stage that shuffles and drops the tags of a caption."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...core.arguments import as_list
from ...core.rng import Rng
from ...core.rows import ABSENT, Rows
from ...core.stage import Declaration, Fields, RowsStage
from ...errors import SampleError


@dataclass(frozen=True)
class Tags(RowsStage):
    """Shuffle and drop the tags of a caption such as "sks dog, grass, sunny", anew at each visit.

        pipe.tags("caption", shuffle=True, keep=1, dropout=0.1)

    Args:
        fields: the fields with text, or with a list of tags, which becomes text. Each has draws of its own.
        shuffle: put the tags in a random order
        keep: the number of tags at the start that are neither moved nor dropped, such as a trigger word
        dropout: the probability of leaving out each of the others. To empty whole captions, use the stage `dropout`.
        separator: what divides the tags. They are stripped, and joined by it, with a space after a comma.
        keep_separator: a mark such as "|||". In a caption that has it, the tags before it are kept in place of the
            first `keep`, and those after a second one stay at the end.
    """

    fields: Fields
    _: KW_ONLY
    shuffle: bool = False
    keep: int = 0
    dropout: float = 0.0
    separator: str = ","
    keep_separator: str | None = None

    def __post_init__(self) -> None:
        self.require(0 <= self.dropout <= 1, "dropout is a probability, between 0 and 1")
        self.require(self.keep >= 0, "keep is a number of tags, from 0 up")
        self.require(self.separator and self.keep_separator != "", "a separator cannot be empty")

    def is_random(self) -> bool:
        return self.shuffle or 0 < self.dropout < 1

    def declare(self) -> Declaration:
        return Declaration(as_list(self.fields), as_list(self.fields))

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *as_list(self.fields)]

    def run(self, rows: Rows) -> None:
        for name in rows.require_names(as_list(self.fields)):
            if name in rows.table.roots and any(rows[name]):
                is_loaded = list(rows[name]) != rows.table.values(name, rows.picks.rows)
                self.require(is_loaded, f"{name!r} holds paths. Read the captions first, with load_file")
            rows[name] = [self._caption(name, x, rng) for x, rng in zip(rows[name], rows.rngs(name), strict=True)]

    def _caption(self, name: str, value: Any, rng: Rng) -> Any:
        if value is None or value is ABSENT:
            return value
        first, free, last = self._parts(name, value)
        # Each tag gets both draws, so that turning one option on does not change what the other does.
        draws = [(rng.uniform(), rng.uniform(), tag) for tag in free]
        free = [tag for _, chance, tag in (sorted(draws) if self.shuffle else draws) if chance >= self.dropout]
        return (", " if self.separator == "," else self.separator).join([*first, *free, *last])

    def _parts(self, name: str, value: Any) -> Sequence[list[str]]:
        """Return the tags that stay at the start, those that may change, and those that stay at the end."""
        if isinstance(value, str) and self.keep_separator and self.keep_separator in value:
            return [self._split(part) for part in [*value.split(self.keep_separator, 2), ""][:3]]
        if isinstance(value, str):
            tags = self._split(value)
        elif isinstance(value, list | tuple) and all(isinstance(tag, str) for tag in value):
            tags = list(value)
        else:
            raise SampleError(f"{name!r} is {value!r:.60}, where text or a list of tags is needed.", kind="dtype")
        return tags[: self.keep], tags[self.keep :], []

    def _split(self, text: str) -> list[str]:
        return [tag for part in text.split(self.separator.strip() or self.separator) if (tag := part.strip())]
