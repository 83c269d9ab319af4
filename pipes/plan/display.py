"""Presents a pipe's table to the user, as one Arrow table or as HTML for notebooks."""

import html

import numpy as np
import pyarrow as pa

from ..core.stage import AnyPipe
from ..core.table import SOURCE
from ..errors import PipeError, RecipeError
from ..messages import redact
from .plan import Plan, compile

ROWS_SHOWN = 5  # per source
MAX_CELL_CHARS = 120


def _parts(plan: Plan, count: int | None) -> list[pa.Table]:
    parts = [built.table.shown(count) for built in plan.tables]
    return [x.add_column(1, SOURCE, [np.full(len(x), n)]) for n, x in enumerate(parts)] if plan.chain.inner else parts


def table_of(plan: Plan) -> pa.Table:
    try:
        return pa.concat_tables(_parts(plan, None), promote_options="permissive")
    except pa.ArrowException as error:
        raise RecipeError(f"the sources' columns do not fit together ({error}). Look at each one's table.") from None


def as_html(pipe: AnyPipe, stages: str) -> str:
    def line(tag: str, cells: list[object]) -> str:
        texts = [html.escape(redact(str(cell))[:MAX_CELL_CHARS]) for cell in cells]
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    text = f"<pre>{html.escape(stages)}</pre>"
    try:
        plan = compile(pipe)
        for part in _parts(plan, ROWS_SHOWN)[:ROWS_SHOWN]:
            rows = "".join(line("td", list(row.values())) for row in part.to_pylist())
            text += f"<table>{line('th', part.column_names)}{rows}</table>"
        return f"{text}<p>{plan.samples:,} samples an epoch</p>"
    except PipeError as error:
        return f"{text}<p>The table cannot be built: {html.escape(str(error))}</p>"
