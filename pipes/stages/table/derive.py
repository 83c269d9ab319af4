"""The `derive` stage computes a column from other columns."""

import hashlib
import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...core.cells import python_values
from ...core.columns import typed_column
from ...core.context import TableContext
from ...core.functions import as_function, seeded_for_table
from ...core.stage import Declaration, TableStage
from ...core.table import CHUNK, GROUP, HIDDEN, KEY, TEXT, Table
from ...errors import RecipeError, SampleError, add_note
from ...formats.manifest.numbers import require_clear_numbers
from ...messages import redact
from ...storage import paths
from ...tensors.numerals import plain_numeral

_NUMBER_SPEC = re.compile(r"0\d+|.*[dfx]")


class _Formatter(string.Formatter):
    """Formats numeric text as a number. A CSV holds numbers as text, and Python pads the text 7 to 70000."""

    def format_field(self, value: Any, format_spec: str) -> Any:
        if isinstance(value, str) and _NUMBER_SPEC.fullmatch(format_spec):
            value = plain_numeral(value) if "," in value else value
            value = float(value) if format_spec.endswith("f") else int(value)
        return format(value, format_spec)


@dataclass(frozen=True)
class Derive(TableStage):
    """Add a column that is computed from the others.

        pipe.derive("length", fn=lambda row: (row["frames"] - 1) // 4 * 4 + 1)
        pipe.derive("name", field="caption", hash="sha256")

    Args:
        to: the new column. `__group__` sets what `split` keeps on one side.
        field: the column to start from. `__key__` is the sample's key.
        template: or a text to start from, such as "{id:05}_{name}"
        stem: keep only the file's name, without its last extension
        pattern: then keep the first group of this regular expression
        hash: then take this hash, such as sha256, of the UTF-8 text, in hexadecimal
        fn: a function or its `module:name`. It gets the row as a dict, with full paths and `__key__`, or only the
            value of `field`. It returns a number, text, None, or a list or dict of those, of one kind for all rows.

    Without `fn` the column is text, and paths are relative to their root. `fn` runs at every start, on every rank, and
    must always give the same result. The global generators are seeded for it.
    """

    to: str
    _: KW_ONLY
    field: str | None = None
    template: str | None = None
    stem: bool = False
    pattern: str | None = None
    hash: str | None = None
    fn: Callable[[Any], Any] | str | None = None

    adds_columns_only = True
    is_repeatable = True

    def __post_init__(self) -> None:
        self.require(self.to == GROUP or self.to not in (*HIDDEN, KEY), "that name is reserved")
        if self.fn is not None:
            object.__setattr__(self, "fn", as_function(self.fn))
            self.require(
                not (self.template or self.stem or self.pattern or self.hash), "fn can be combined only with field"
            )
            return
        self.require((self.field is None) != (self.template is None), "give either field or template, or fn")
        known = self.hash is None or (self.hash in hashlib.algorithms_guaranteed and "shake" not in self.hash)
        self.require(known, "the hash must be one of hashlib's, such as md5 or sha256")
        try:
            re.compile(self.pattern or "")
            self._inputs()
        except (re.error, ValueError) as error:
            raise RecipeError(f"{self.describe()}: {error}.") from None

    def declare(self) -> Declaration:
        return Declaration(None if self.fn and self.field is None else self._inputs(), [self.to])

    def _inputs(self) -> Sequence[str]:
        if self.field is not None:
            return [self.field]
        names = [name for _, name, _, _ in string.Formatter().parse(self.template or "") if name is not None]
        return list(dict.fromkeys(re.split(r"[.\[]", name)[0] for name in names))

    def apply(self, table: Table, context: TableContext) -> Table:
        specs = string.Formatter().parse(self.template or "")
        require_clear_numbers(
            table, [name for _, name, spec, _ in specs if name and _NUMBER_SPEC.fullmatch(spec or "")]
        )
        derive, errors, gone = as_function(self.fn or self._derive), {}, table.drop_mask()

        def results() -> Iterator[Any]:
            for row, given in enumerate(self._arguments(table)):
                try:
                    yield None if gone[row] else derive(given)
                except SampleError as error:
                    errors[row] = error
                    yield None
                except Exception as error:
                    add_note(error, f"Raised in derive({self.to}), for the sample {redact(table.key(row))}.")
                    raise

        with seeded_for_table("derive", self.to):
            column = typed_column(self.to, results())
        table = context.reject_rows(table, errors, f"samples give no {self.to}")
        return table.with_column(self.to, (column if self.fn else column.cast(TEXT)).combine_chunks())

    def _arguments(self, table: Table) -> Iterator[Any]:
        if self.fn is not None:
            if self.field is not None:
                table.column(self.field)  # raises for an unknown column
            yield from (row if self.field is None else row[self.field] for row in table.records())
            return
        columns = {name: (table.text if self.field else table.column)(name) for name in self._inputs()}
        for start in range(0, len(table), CHUNK):
            part = {name: python_values(name, column[start : start + CHUNK]) for name, column in columns.items()}
            for row in range(min(CHUNK, len(table) - start)):
                yield {name: values[row] for name, values in part.items()}

    def _derive(self, values: dict[str, Any]) -> str:
        for name, value in values.items():
            if value is None:
                raise SampleError(f"{name!r} is empty. Fill it in, or filter such samples out.", kind="missing_key")
        template = self.template or ""
        try:
            text = _Formatter().vformat(template, (), values) if ":" in template else template.format_map(values)
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise RecipeError(f"{self.describe()}: the template does not fit {values}: {error}.") from None
        text = values[self.field] if self.field else text
        if self.stem:
            name = paths.basename(text.replace("\\", "/"))
            text = name.rpartition(".")[0] or name
        if self.pattern is not None:
            if not (match := re.search(self.pattern, text)):
                raise SampleError(f"{text!r} does not match {self.pattern!r}. Rename it, or filter it out.")
            text = match[min(match.re.groups, 1)] or ""
        return text if self.hash is None else hashlib.new(self.hash, text.encode()).hexdigest()
