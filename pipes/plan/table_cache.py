"""Caches a large table once per machine. Every rank and worker maps it for as long as its data is unchanged."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import takewhile
from typing import Any

from .. import __version__
from ..core.context import TableContext
from ..core.stage import Stage
from ..core.table import AppliedSplit, Table
from ..errors import RecipeError, emitted_warnings, warn
from ..storage.cache.mapped import MappedTable, first_on_machine, open_table, write_table
from ..storage.secrets import holds_secret, table_holds_secret

LARGE = 100_000  # rows
_FACTS = [field.name for field in fields(Table) if field.name not in ("data", "file")]


def repeatable(stages: Sequence[Stage]) -> list[Any]:
    """Return the arguments of the leading stages, up to one that runs the user's code or holds the user's object."""
    return list(takewhile(lambda arguments: arguments is not None, map(_arguments, stages)))


def _arguments(stage: Any) -> str | None:
    with suppress(TypeError):
        if stage.is_repeatable:
            given = {field.name: getattr(stage, field.name) for field in fields(stage) if field.init}
            return json.dumps([type(stage).__module__, type(stage).__qualname__, given], default=os.fspath)
    return None


def shared_table(arguments: Sequence[Any], context: TableContext, build: Callable[[], Table]) -> Table:
    """Return the result of `build`, cached until `arguments` or one of the files that it reads changes."""
    if not arguments or context.bad_files.is_collecting:
        return build()
    environment = [__version__, _FACTS, os.getcwd(), os.path.expanduser("~")]
    key = json.dumps([environment, arguments, context.source, context.exclusions.lines, context.ignored])
    name = hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
    if (table := _load(name, context)) is None:
        with first_on_machine(name):
            table = _load(name, context)
            table = _build_and_store(name, context, build) if table is None else table
    return table


def _load(name: str, context: TableContext) -> Table | None:
    if (file := open_table(context.storage.cache, name)) is None:
        return None
    about = json.loads(file.data.schema.metadata[b"latentpipes"])
    if not all(
        context.storage.each(lambda entry: context.storage.freshness_token(*entry[:2]) == entry[2], about["freshness"])
    ):
        return None
    context.dropped = about["dropped"]
    context.exclusions.bad_keys.update(about["excluded_bad_keys"])
    for message in about["warnings"]:
        warn(message)
    return _mapped(file, about["facts"])


def _mapped(file: MappedTable, facts: dict[str, Any]) -> Table:
    facts["splits"] = [AppliedSplit(*split) for split in facts["splits"]]  # JSON holds them as lists
    return Table(file.data, file=file, **facts)


def _build_and_store(name: str, context: TableContext, build: Callable[[], Table]) -> Table:
    storage, warnings = context.storage, list[str]()
    tokens: dict[tuple[str, str], object] = {}
    storage.freshness_tokens = tokens
    previous = emitted_warnings.set(warnings)
    try:
        table = build()
    finally:
        storage.freshness_tokens = None
        emitted_warnings.reset(previous)
    if len(table) < LARGE or context.bad_files.num_tolerated:
        return table
    try:
        for root in (table.origin, *table.roots.values()):
            storage.check_cache_outside(root)
    except RecipeError:
        return table
    facts = {fact: getattr(table, fact) for fact in _FACTS}
    about = {
        "freshness": [[*query, token] for query, token in tokens.items()],
        "warnings": warnings,
        "dropped": context.dropped,
        "excluded_bad_keys": list(context.exclusions.bad_keys),
        "facts": facts,
    }
    metadata = json.dumps(about).encode()
    if holds_secret(metadata) or table_holds_secret(table.data):
        return table
    data = table.data.combine_chunks().replace_schema_metadata({"latentpipes": metadata})
    write_table(storage.cache, name, data)
    file = open_table(storage.cache, name)
    is_ours = file is not None and file.data.schema.metadata == data.schema.metadata
    return _mapped(file, facts) if file and is_ours else table
