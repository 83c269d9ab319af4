"""Marks path columns whose file a sample may lack. Load stages skip such a sample and leave None."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import pyarrow as pa

from .names import is_glob
from .rows import ABSENT, Rows
from .stage import RowsStage
from .table import Table

F = TypeVar("F", bound=Callable[..., None])

_MARK = b"optional"


def as_optional(table: Table, name: str) -> Table:
    return table.with_metadata(name, {_MARK: ""})


def is_optional(table: Table, name: str) -> bool:
    data = table.data
    return isinstance(data, pa.Table) and name in data.column_names and _MARK in (data.field(name).metadata or ())


def skips_absent_files(run: F) -> F:
    """Decorate the `run` of a load stage so that it gets only the samples that have a file."""

    @wraps(run)
    def run_present(stage: RowsStage, rows: Rows, **kwargs: Any) -> None:
        declared = stage.declare()
        name = (declared.reads or [""])[0]
        if not is_optional(rows.table, name) or all(path is not None for path in rows[name]):
            run(stage, rows, **kwargs)
            return
        present = [index for index, path in enumerate(rows[name]) if path is not None]
        before: dict[str, Any] = {key: [column[index] for index in present] for key, column in rows.columns.items()}
        part = replace(rows, columns=dict(before), picks=rows.picks.only(present))
        if present:
            run(stage, part, **kwargs)
        named = [key for key in declared.writes if not is_glob(key)]
        for key in [*named, *(key for key, column in part.columns.items() if column is not before.get(key))]:
            column = [None] * len(rows) if key in named else list(rows.columns.get(key, [ABSENT] * len(rows)))
            for index, value in zip(present, part.columns.get(key, [ABSENT] * len(present)), strict=True):
                column[index] = value
            rows[key] = column

    return cast(F, run_present)
