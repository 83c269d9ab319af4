"""Prints output. Names and captions come from the data, so they are never interpreted as markup or terminal codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def escape_controls(value: object, keep: str = "") -> str:
    """Return `value` as text, with all control characters escaped except those in `keep`."""
    text = "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in str(value))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_lines(*lines: object) -> None:
    for line in lines:
        print(escape_controls(line), flush=True)


def print_json(facts: Any) -> None:
    print(json.dumps(facts, indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> None:
    """Print a table whose last `numbers` columns are right-aligned."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for place, header in enumerate(headers, 1):
        grid.add_column(header, justify="right" if place > len(headers) - numbers else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(escape_controls(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)  # lines in a log are not wrapped
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
