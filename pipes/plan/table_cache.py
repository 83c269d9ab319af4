"""A large table is built once a machine, and mapped by every rank and worker for as long as its data is unchanged."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import takewhile
from typing import Any

from .. import __version__
from ..core.context import TableContext
from ..core.stage import Stage
from ..core.table import AppliedSplit, Table
from ..errors import RecipeError, warn, warnings_said
from ..storage.cache.mapped import MappedTable, first_on_machine, open_table, write_table
from ..storage.secrets import holds_secret, table_holds_secret

LARGE = 100_000  # rows
_FACTS = [field.name for field in fields(Table) if field.name not in ("data", "file")]


def repeatable(stages: Sequence[Stage]) -> list[Any]:
    """The arguments of the first of `stages`, up to one that runs a user's code or holds a user's object."""
    return list(takewhile(lambda arguments: arguments is not None, map(_arguments, stages)))


def _arguments(stage: Any) -> str | None:
    with suppress(TypeError):
        if stage.is_repeatable:
            given = {field.name: getattr(stage, field.name) for field in fields(stage) if field.init}
            return json.dumps([type(stage).__module__, type(stage).__qualname__, given], default=os.fspath)
    return None


def shared_table(arguments: Sequence[Any], context: TableContext, build: Callable[[], Table]) -> Table:
    """What `build` gives, where `arguments` and the files that it reads decide that."""
    if not arguments or context.bad_files.is_collecting:
        return build()
    key = json.dumps(
        [__version__, _FACTS, os.getcwd(), os.path.expanduser("~"), arguments, context.source, context.exclusions.lines]
    )
    name = hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
    if (table := _load(name, context)) is None:
        with first_on_machine(name):
            table = _load(name, context)
            table = _build_and_keep(name, context, build) if table is None else table
    return table


def _load(name: str, context: TableContext) -> Table | None:
    if (file := open_table(context.storage.cache, name)) is None:
        return None
    about = _about(file)
    if not all(context.storage.each(lambda look: context.storage.look(*look[:2]) == look[2], about["looks"])):
        return None
    context.dropped = about["dropped"]
    context.exclusions.bad_keys.update(about["forgiven"])
    for message in about["warnings"]:
        warn(message)
    return _table(file)


def _table(file: MappedTable) -> Table:
    facts = _about(file)["facts"]
    return Table(file.data, file=file, **facts | {"splits": [AppliedSplit(*split) for split in facts["splits"]]})


def _about(file: MappedTable) -> Mapping[str, Any]:
    about: Mapping[str, Any] = json.loads(file.data.schema.metadata[b"latentpipes"])
    return about


def _build_and_keep(name: str, context: TableContext, build: Callable[[], Table]) -> Table:
    storage, said = context.storage, list[str]()
    looks: dict[tuple[str, str], object] = {}
    storage.looks = looks
    token = warnings_said.set(said)
    try:
        table = build()
    finally:
        storage.looks = None
        warnings_said.reset(token)
    if len(table) < LARGE or context.bad_files.num_tolerated:
        return table
    try:
        for root in (table.origin, *table.roots.values()):
            storage.check_outside(root)
    except RecipeError:
        return table
    about = {"looks": [[*look, found] for look, found in looks.items()], "warnings": said, "dropped": context.dropped}
    about |= {"forgiven": list(context.exclusions.bad_keys), "facts": {fact: getattr(table, fact) for fact in _FACTS}}
    metadata = json.dumps(about).encode()
    if holds_secret(metadata) or table_holds_secret(table.data):
        return table
    data = table.data.combine_chunks().replace_schema_metadata({"latentpipes": metadata})
    write_table(storage.cache, name, data)
    file = open_table(storage.cache, name)
    is_ours = file is not None and file.data.schema.metadata == data.schema.metadata
    return _table(file) if file and is_ours else table
