"""Decides which of the `storage_options` each server gets, so that credentials reach only the one they were given for.

Options come in three levels: at the top, under a kind of storage ("https"), and under a server ("https://host"). The
first two name no server. They belong to the servers in the paths that the user gave, or else to the only one in use.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ...errors import RecipeError
from ...messages import format_list
from .. import paths

_KINDS = {"http": "https", "s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}  # other names of one kind of storage
_TOP = ""  # the level of the options that are not nested
_ENDPOINTS = {"endpoint", "endpoint_url", "client_kwargs", "account_name", "host"}
_NESTED = {"headers", "client_kwargs"}
# These options and headers reveal no secret to a server. Any other may be a credential.
_PUBLIC = {
    *("compare", "proxy", "proxy_auth", "ssl", "timeout", "trust_env", "auto_decompress", "read_bufsize"),
    *("user-agent", "accept", "accept-language", "cache-control", "referer"),
}


def address_of(url: str) -> str:
    """Return the scheme, the host or bucket, and the port of `url`, in one spelling."""
    scheme, _, rest = url.partition("://")
    scheme, host = scheme.lower(), re.split("[/?]", rest, maxsplit=1)[0].rpartition("@")[2].lower()
    if scheme in ("http", "https"):
        return f"{scheme}://{host.removesuffix(':80' if scheme == 'http' else ':443')}"
    return f"{_KINDS.get(scheme, scheme)}://{host}"


def origin_of(url: str) -> str:
    """Return who receives the requests for `url`. All buckets of an object store have one origin, such as "s3://"."""
    import fsspec

    kind = _kind_of(url)
    if kind not in ("https", "s3", "gs", "hf"):
        with suppress(ImportError, ValueError):  # connecting reports these
            found = fsspec.get_filesystem_class(url.partition("://")[0])._get_kwargs_from_urls(url)  # noqa: SLF001
            if found.keys() & {"host", "account_name"}:
                return address_of(url)
    return address_of(url) if kind == "https" else f"{kind}://"


def is_same_server(first: str, url: str) -> bool:
    """Return whether credentials for the web URL `first` may go to `url`. They may follow an upgrade to HTTPS."""
    origin = address_of(first)
    has_port = ":" in origin[5:]
    upgraded = origin if has_port else origin.replace("http:", "https:")
    return address_of(url) in (origin, upgraded)


def _kind_of(url: str) -> str:
    scheme = url.partition("://")[0].lower()
    return _KINDS.get(scheme, scheme)


def _public(options: Mapping[str, Any]) -> dict[str, Any]:
    nested = {name: _public(x) for name, x in options.items() if name in _NESTED and isinstance(x, Mapping)}
    kept = {name: value for name, value in options.items() if str(name).lower() in _PUBLIC}
    return kept | {name: value for name, value in nested.items() if value}


def _copied(value: Any) -> Any:
    """Return a copy in which every mapping, such as one from YAML, is a dict."""
    return {name: _copied(item) for name, item in value.items()} if isinstance(value, Mapping) else value


class Credentials:
    """The `storage_options`, and for those that name no server, the origins that they belong to."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options, Mapping | None):
            raise RecipeError("storage_options must be a mapping, such as {'anon': True}.")
        self.given: dict[str, Any] = _copied(options or {})
        self._levels: dict[str, dict[str, Any]] = {}
        for name, value in self.given.items():
            level = self._level_named(name, value)
            self._levels.setdefault(level, {}).update({name: value} if level == _TOP else value)
        self._owners: dict[str, set[str]] = {
            level: set()
            for level, options in self._levels.items()
            if "://" not in level and _public(options) != {name: x for name, x in options.items() if name != "anon"}
        }
        self._expected: dict[bool, set[str]] = {True: set(), False: set()}

    @staticmethod
    def _level_named(name: str, value: Any) -> str:
        import fsspec

        if not paths.is_url(str(name)):
            return _kind_of(name) if isinstance(value, dict) and name in fsspec.available_protocols() else _TOP
        if not isinstance(value, dict) or not re.fullmatch(r"[^/]+//[^/?@]+/?", name):
            raise RecipeError(
                f"storage_options has the key {name!r}. Write a server without a path or a login, and a mapping "
                f"under it: {{{address_of(name)!r}: {{...}}}}."
            )
        return address_of(name)

    @property
    def lacks_owner(self) -> bool:
        """This is true while some credentials could still go to any of several servers."""
        return any(not owners for level, owners in self._owners.items() if level not in ("s3", "gs", "hf"))

    def grant(self, url: str) -> None:
        """Record that the user gave `url` together with these options."""
        for level in self._owners.keys() & {_TOP, _kind_of(url)}:
            self._owners[level].add(origin_of(url))

    def expect(self, urls: Iterable[str], certainly: bool) -> None:
        """Record URLs that the data holds: `certainly` as paths to read, or else in columns that may be read."""
        self._expected[certainly] |= {origin_of(url) for url in urls if address_of(url) not in self._levels}

    def options_for(self, url: str, redirected: bool = False) -> dict[str, Any]:
        """Return the options for `url`. A server that a redirect leads to gets only the credentials under its name."""
        options: dict[str, Any] = {}
        for level in (_TOP, _kind_of(url)):
            given = self._levels.get(level, {})
            is_withheld = redirected or (level in self._owners and not self._is_owner(level, url))
            options |= _public(given) if is_withheld else given
        return dict(_copied(options | self._levels.get(address_of(url), {})))

    def _is_owner(self, level: str, url: str) -> bool:
        owners, origin = self._owners[level], origin_of(url)
        has_options = address_of(url) in self._levels
        if not owners and not (has_options and paths.is_web(url)):
            expected = self._expected[True] or self._expected[False]
            candidates = {origin, *(other for other in expected if level in (_TOP, _kind_of(other)))}
            if len(candidates) > 1:
                raise RecipeError(
                    f"storage_options holds credentials, and the data is on several servers: "
                    f"{format_list(sorted(candidates), 5)}. Put them under the one that they are for, as in "
                    f"storage_options={{{origin.removesuffix('://')!r}: {{...}}}}."
                )
            owners.add(origin)
        if origin in owners:
            return True
        has_options |= level == _TOP and _kind_of(url) in self._levels
        if self._levels[level].keys() & _ENDPOINTS and not paths.is_web(url) and not has_options:
            # Without the endpoint, the request would go to another service that may have a bucket of that name.
            raise RecipeError(
                f"storage_options names an endpoint, which could be for {format_list(sorted(owners))} or for "
                f"{origin}. Put "
                f"the options under the name of each, as in storage_options={{{origin.removesuffix('://')!r}: {{}}}}."
            )
        return False

    def withheld_for(self, url: str) -> set[str]:
        """Return the origins whose credentials the server of `url` does not get, unless options name that server."""
        levels = set() if address_of(url) in self._levels else self._owners.keys() & {_TOP, _kind_of(url)}
        return {x for level in levels if origin_of(url) not in self._owners[level] for x in self._owners[level]}

    def advice(self, url: str) -> str:
        """Return what to do when the server of `url` denies access."""
        if others := self.withheld_for(url):
            return (
                f"The credentials in storage_options go only to {format_list(sorted(others))}. Give this server's "
                f"under its name: storage_options={{{origin_of(url).removesuffix('://')!r}: {{...}}}}."
            )
        return "Check the credentials in storage_options and their permissions."
