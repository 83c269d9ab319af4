"""Leaving out what a check reported."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.context import TableContext
from ...core.stage import TableStage
from ...core.table import NAME, TEXT, Mask, Table
from ...errors import RecipeError, SampleError, warn
from ...formats.text import decode_text
from ...storage import Storage, paths

REPORT_VERSION = 1


@dataclass(frozen=True)
class Exclude(TableStage):
    """Leave out the samples in a `report` of `latentpipes check`, or in a plain list of keys.

    Earlier stages no longer refuse them. The key of a shard stands for all of its rows. Of a key that is
    reported only as a duplicate, the first sample stays.
    """

    report: paths.PathLike

    def entries(self, storage: Storage, stream: int) -> list[tuple[str, bool]]:
        """Each key, and whether it is there as a duplicate."""
        return [(line["key"], line.get("kind") == "duplicate") for line in self.lines(storage, stream) if line["key"]]

    def lines(self, storage: Storage, stream: int) -> list[dict[str, Any]]:
        """Those for one source of a mix. A line that names no source is for all of them."""
        try:
            file = storage.open(paths.normalize(self.report))
        except SampleError as error:
            cause = (
                "no such file. Write it with `latentpipes check --report`." if error.kind == "missing" else error.cause
            )
            raise RecipeError(f"exclude: {error.file}: {cause}") from None
        found = []
        for number, line in enumerate(decode_text(file).split("\n") if file.size else (), 1):
            try:
                entry: Any = json.loads(line) if line.lstrip().startswith("{") else {"key": line.strip()}
                if entry.get("version", REPORT_VERSION) > REPORT_VERSION:
                    raise ValueError("it was written by a newer latentpipes; upgrade")
                if entry["key"] != "" and entry.get("source") in (None, stream):
                    found.append(entry | {"key": None if entry["key"] is None else str(entry["key"])})
            except (ValueError, KeyError, TypeError) as error:
                raise RecipeError(f"{file.path}, line {number}: not a line of a check report ({error}).") from None
        return found

    def apply(self, table: Table, context: TableContext) -> Table:
        entries = self.entries(context.storage, context.stream)
        out = _with_keys(table, [key for key, is_repeat in entries if not is_repeat])
        repeated = np.flatnonzero(_with_keys(table, [key for key, is_repeat in entries if is_repeat]))
        _, firsts = np.unique(np.array(table.keys(repeated), str), return_index=True)
        out[np.delete(repeated, firsts)] = True
        if out.any() or context.forgiven:
            earlier = f" Faults at start that it excuses: {len(context.forgiven):,}." if context.forgiven else ""
            warn(f"Left out {out.sum():,} samples of {table.source()} that {self.describe()} names.{earlier}")
            context.forgiven.clear()
        return table.keep(~out)


def _with_keys(table: Table, keys: list[str]) -> Mask:
    rows = table.row_numbers()
    if rows is None:
        found = pc.is_in(table.text(NAME), pa.array(keys, TEXT))
        mask: Mask = found.to_numpy(zero_copy_only=False).copy()
        return mask
    codes, names = table.codes(NAME)
    places = {name: code for code, name in enumerate(names)}
    split = [key.rpartition("#") for key in keys]
    pairs = [places[name] << 40 | int(row) for name, _, row in split if name in places and row.isdecimal()]
    whole = np.isin(codes, [places[key] for key in keys if key in places])
    return whole | np.isin(codes.astype(np.int64) << 40 | rows, pairs)
