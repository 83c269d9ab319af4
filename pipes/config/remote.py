"""Checks that a YAML file from a URL does nothing that needs the user's consent."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ..core.arguments import conform
from ..core.trust import UntrustedFile, needs_consent, texts_in
from ..storage import paths

CONSENT = "trust_remote_code"

_ESCAPED = re.compile(r"\\\\|\\\$")
_REFERENCE = re.compile(r"\$\{(?![^}]*storage_options)[\w.\[\] -]*\}")  # to another key, without a resolver
_ABSENT = object()
_HARMLESS_OPTIONS = {"anon", "compare"}


def is_trusted(source: paths.PathLike, consent: Any) -> bool:
    return conform(consent, bool, CONSENT) or not paths.is_url(paths.normalize(source))


def check_interpolations(content: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Raise if resolving `content` would read the environment or the credentials, which a URL in it could leak."""
    for text in texts_in([value for key, value in content.items() if key not in overrides]):
        if "${" in _REFERENCE.sub("", _ESCAPED.sub("_", text)):
            raise needs_consent(f"resolve {text!r}")


def untrusted_file(source: paths.PathLike, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> UntrustedFile:
    """Check the part of the resolved `config` that the file supplied, and describe it for the checks while building."""
    supplied = _without(config, overrides)
    _check_arguments(supplied)
    return UntrustedFile(os.fspath(source), [*texts_in(supplied)], [*filter(paths.is_url, texts_in(overrides))])


def _without(config: Mapping[str, Any], overrides: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `config` without the values that came from `overrides`. An override's key may be dotted."""
    return {
        key: _without(value, overrides, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in config.items()
        if overrides.get(f"{prefix}{key}", _ABSENT) is not value
    }


def _check_arguments(value: Any, is_storage_option: bool = False) -> None:
    if isinstance(value, list | tuple):
        for item in value:
            _check_arguments(item)
    for key, item in value.items() if isinstance(value, Mapping) else ():
        if key == "allow_pickle" and item not in (False, None):
            raise needs_consent("set allow_pickle")
        # An endpoint or a proxy would be sent the login that is saved on this machine.
        if is_storage_option and key not in _HARMLESS_OPTIONS and not isinstance(item, Mapping):
            raise needs_consent(f"set {key!r} in storage_options")
        _check_arguments(item, is_storage_option or key == "storage_options")
