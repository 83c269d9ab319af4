"""Paths and URLs as text, with forward slashes."""

import os
import re

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def normalize(path: PathLike) -> str:
    """An absolute path or a URL, without a trailing slash. Links are left as they are."""
    text = os.fspath(path).removeprefix("file://")
    if is_url(text):
        return text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")


def is_absolute(path: str) -> bool:
    return os.path.isabs(path) or is_url(path)


def join(root: str, name: str) -> str:
    """`name` under `root`, unless it is absolute already."""
    return name if not root or is_absolute(name) else f"{root.rstrip('/')}/{name}"


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(r"(https?://[^\s?'\"]*)\?[^\s'\"]*", r"\1?***", text)
