"""Manipulates paths and URLs as text, with forward slashes.

A normalized path is literal on every storage, so names are joined and split as plain text. To allow that, a web URL is
percent-decoded and its query moves in front of the host, beside the password. There it is inherited by every derived
path and is masked in every message: `https://;query=sig%3D1@host/a b`.
"""

import os
import re
import unicodedata
from urllib.parse import quote, unquote

from ..errors import RecipeError
from ..messages import redact as redact

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_PARTS = re.compile(r"([^:]+://)(?:([^/?]*)@)?([^/?]*)(.*)", re.DOTALL)  # scheme, login, host, the rest
_QUERY = ";query="
_LOOKS_LIKE_QUERY = re.compile(r"\?[^?]*=.*", re.DOTALL)
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _parts(url: str) -> tuple[str, str, str, str]:
    match = _PARTS.fullmatch(url)
    assert match is not None
    if "@" in match[4] and not re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", match[3]) and is_web(url):
        raise RecipeError("a URL's password holds '/' or '?'. Write them as %2F and %3F.")
    return match[1], match[2] or "", match[3], match[4]


def normalize(path: PathLike) -> str:
    """Return an absolute path or a URL, without a trailing slash. Links are not resolved."""
    text = os.fspath(path).removeprefix("file://")
    if is_web(text) and _QUERY not in _parts(text)[1]:
        scheme, login, host, rest = _parts(text)
        rest, _, query = rest.partition("?")
        rest = unquote(rest, errors="surrogateescape")
        if query or "%" in rest or "?" in rest:  # the marker also prevents decoding it twice
            login += _QUERY + quote(query, safe="")
        text = f"{scheme}{login and login + '@'}{host}{rest}"
    if is_url(text):
        return text.rstrip("/")
    text = os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
    if text.isascii():
        return text
    spellings = text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))  # macOS separates accents
    return next(filter(os.path.exists, spellings), text)


def is_absolute(path: str) -> bool:
    return os.path.isabs(path) or is_url(path)


def join(root: str, name: str) -> str:
    """Return `name` under `root`, or `name` itself if it is absolute."""
    return name if not root or is_absolute(name) else f"{root.rstrip('/')}/{name}"


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def shown(url: str, listed: bool = False) -> str:
    """Return `url` with its secrets masked. In a name from a listing (`listed`), a "?" does not start a query."""
    scheme, login, host, rest = _parts(url)
    if not listed and _QUERY not in login:
        query_pattern = r"\?.*" if is_web(url) else _LOOKS_LIKE_QUERY
        rest = re.sub(query_pattern, "?***", rest, count=1)
    masked_login = "***@" if login.partition(_QUERY)[0] else ""
    return f"{scheme}{masked_login}{host}{rest}"


def secrets(url: str) -> list[str]:
    """Return the parts of `url` to mask when we quote another library's error message."""
    _, login, _, rest = _parts(url)
    parts = [*login.split(":"), rest.partition("?")[2]]
    return parts + [unquote(part) for part in parts]


def may_be_unlisted(name: str) -> bool:
    """Return whether an index page could omit `name`, because it is hidden or has a query or an escape."""
    return name.startswith(".") or bool(_LOOKS_LIKE_QUERY.search(name) or _ESCAPE.search(name))


def wire_urls(path: str, listed: bool) -> list[str]:
    """Return the URLs to try in turn. There are two if `path` may be a manifest's URL that was never normalized."""
    if not is_web(path):
        return [path]
    scheme, login, host, rest = _parts(path)
    login, mark, query = login.partition(_QUERY)
    base, query = f"{scheme}{login and login + '@'}{host}", unquote(query)
    keep = "%/?:@!$&'()*+,;=[]"
    literal = base + quote(rest, errors="surrogateescape") + (query and "?" + quote(query, safe=keep))
    if listed or mark:
        return [literal]
    as_written = base + quote(rest, safe=keep, errors="surrogateescape")
    if _LOOKS_LIKE_QUERY.search(rest):
        return [as_written, literal]
    return [literal, as_written] if _ESCAPE.search(rest) and "?" not in rest else [literal]
