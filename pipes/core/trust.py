"""Separates the user's arguments, which are trusted, from the contents of manifests and remote YAML files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..errors import RecipeError
from ..storage import Storage, paths
from ..storage.remote.credentials import origin_of
from ..storage.secrets import servers_in
from .table import Table


def texts_in(value: Any) -> Iterator[str]:
    """Yield every key, text and path in nested mappings and lists."""
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def needs_consent(action: str) -> RecipeError:
    return RecipeError(
        f"a YAML file from a URL may not {action} without your consent. If you trust the file, pass "
        "trust_remote_code=True, or --trust-remote-code on the command line."
    )


@dataclass(frozen=True)
class UntrustedFile:
    """A YAML file from a URL, for which the user gave no consent."""

    url: str
    texts: list[str]  # the strings that the file supplies, after interpolation
    user_urls: list[str]  # the URLs in the user's overrides


_loading: ContextVar[UntrustedFile | None] = ContextVar("latentpipes_untrusted", default=None)


@contextmanager
def distrusting(file: UntrustedFile | None) -> Iterator[None]:
    """Within the block, `file` can neither have code imported nor choose a server that gets credentials."""
    token = _loading.set(file)
    try:
        yield
    finally:
        _loading.reset(token)


def check_import(name: str) -> None:
    if (file := _loading.get()) and any(name in text for text in file.texts):
        raise needs_consent(f"import {name!r}")


def grant_credentials(storage: Storage, given: Any) -> None:
    """Let the servers of the URLs in `given`, which are arguments and not data, have the credentials of `storage`."""
    file = _loading.get()
    for url in filter(paths.is_url, texts_in(given)):
        if file and not origin_of(url).endswith("://") and origin_of(url) not in map(origin_of, file.user_urls):
            url = file.url
        storage.credentials.grant(url)


def expect_servers(storage: Storage, table: Table) -> None:
    """Register the servers that `table` names, so that `storage` raises rather than guess which gets credentials."""
    if not storage.credentials.lacks_owner:
        return
    columns = table.data.column_names if isinstance(table.data, pa.Table) else []
    servers = set(filter(paths.is_url, table.roots.values()))
    servers.update(*(servers_in(table.data[name]) for name in columns if name in table.roots))
    storage.credentials.expect(servers or {x for name in columns for x in servers_in(table.data[name])}, bool(servers))
