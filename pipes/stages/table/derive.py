"""A column worked out from others."""

import hashlib
import re
import string
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.context import TableContext
from ...core.stage import TableStage
from ...core.table import CHUNK, TEXT, Table
from ...errors import RecipeError, SampleError
from ...storage import paths


class _Formatter(string.Formatter):
    """A CSV holds numbers as text, and Python pads the text 7 to 70000."""

    def format_field(self, value: Any, format_spec: str) -> Any:
        if isinstance(value, str) and re.fullmatch(r"0\d+|.*[dfx]", format_spec):
            value = float(value) if format_spec.endswith("f") else int(value)
        return format(value, format_spec)


@dataclass(frozen=True)
class Derive(TableStage):
    """Add the text column `to`, from the column `field` or from a `template` such as "{id:05}_{name}".

    Then, in this order and where asked: keep the `stem` (the file's name less its last extension), keep the
    first group of the regular expression `pattern`, take the hexadecimal `hash` (such as sha256) of the UTF-8
    text. Paths count from their root, and the column `__key__` is the sample's key.
    """

    to: str
    _: KW_ONLY
    field: str | None = None
    template: str | None = None
    stem: bool = False
    pattern: str | None = None
    hash: str | None = None

    adds_columns_only = True

    def __post_init__(self) -> None:
        self.require((self.field is None) != (self.template is None), "give either field or template")
        known = self.hash is None or (self.hash in hashlib.algorithms_guaranteed and "shake" not in self.hash)
        self.require(known, "the hash must be one of hashlib's, such as md5 or sha256")
        try:
            re.compile(self.pattern or "")
            self.columns_read()
        except (re.error, ValueError) as error:
            raise RecipeError(f"{self.describe()}: {error}.") from None

    def columns_read(self) -> Sequence[str]:
        if self.field is not None:
            return [self.field]
        names = [name for _, name, _, _ in string.Formatter().parse(self.template or "") if name is not None]
        return list(dict.fromkeys(re.split(r"[.\[]", name)[0] for name in names))

    def apply(self, table: Table, context: TableContext) -> Table:
        columns = {name: (table.text if self.field else table.column)(name) for name in self.columns_read()}
        chunks, errors = [], []
        for start in range(0, len(table), CHUNK):
            part = {name: column[start : start + CHUNK].to_pylist() for name, column in columns.items()}
            texts: list[str | None] = []
            for row in range(start, min(start + CHUNK, len(table))):
                try:
                    texts.append(self._derive({name: values[row - start] for name, values in part.items()}))
                except SampleError as error:
                    error.file, error.key = table.where(row), table.keys(np.array([row]))[0]
                    errors.append((row, error))
                    texts.append(None)
            chunks.append(pa.array(texts, TEXT))
        gone = table.gone()
        context.refuse([error for row, error in errors if not gone[row]], f"samples give no {self.to}")
        column = pa.chunked_array(chunks, TEXT).combine_chunks()
        return table.with_column(self.to, column).marked(column.is_null().to_numpy(zero_copy_only=False))

    @staticmethod
    def _filled(template: str, values: dict[str, Any]) -> str:
        return _Formatter().vformat(template, (), values) if ":" in template else template.format_map(values)

    def _derive(self, values: dict[str, Any]) -> str:
        for name, value in values.items():
            if value is None:
                raise SampleError(f"{name!r} is empty. Fill it in, or filter such samples out.", kind="missing_key")
        try:
            text: str = values[self.field] if self.field else self._filled(self.template or "", values)
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise RecipeError(f"{self.describe()}: the template does not fit {values}: {error}.") from None
        if self.stem:
            name = paths.basename(text.replace("\\", "/"))
            text = name.rpartition(".")[0] or name
        if self.pattern is not None:
            if not (match := re.search(self.pattern, text)):
                raise SampleError(f"{text!r} does not match {self.pattern!r}. Rename it, or filter it out.")
            text = match[min(match.re.groups, 1)] or ""
        return text if self.hash is None else hashlib.new(self.hash, text.encode()).hexdigest()
