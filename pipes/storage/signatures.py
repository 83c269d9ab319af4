"""Removes the signatures from URLs. They are secret and they expire, so they are not part of a sample's identity."""

import re

import pyarrow as pa
import pyarrow.compute as pc

# Each key is the parameter that holds a scheme's signature. The scheme's other parameters are removed only if that one
# is present, because `sp`, `se` or `policy` alone may select the file.
_SCHEMES = {
    "x-amz-signature": "x-amz-.*|x-id",  # S3 and the stores that are compatible with it
    "x-goog-signature": "x-goog-.*",
    "x-oss-signature": "x-oss-(?!process).*",
    "signature": "expires|policy|key-pair-id|keyname|(aws|oss)accesskeyid|googleaccessid|(x-amz-)?security-token",
    "sig": "s[vrptei]|ss|srt|sip|spr|ses|sdd|scid|s[au]+oid|sk(oid|tid|[tesv])",  # Azure
    "token": "expires?",
    "access_token": "expires?",
    "authorization": "b2.*",  # Backblaze
}

SIGNATURE = re.compile(rf"(?i)(?:\?|&|query=|%26)(?:{'|'.join(_SCHEMES)})(?:=|%3D)")


def unsigned(url: str) -> str:
    """Return `url` without its login and its signature parameters. The rest of the query stays."""
    if "://" not in url:
        return url
    base, _, query = re.sub(r"(?<=://)[^/\s]*@", "", url, count=1).partition("?")
    parameters = [(item.partition("=")[0].lower(), item) for item in query.split("&") if item]
    signing = "|".join(f"{name}|{_SCHEMES[name]}" for name, _ in parameters if name in _SCHEMES)
    kept = "&".join(item for name, item in parameters if not (signing and re.fullmatch(signing, name)))
    return f"{base}?{kept}" if kept else base


def unsigned_column(column: pa.Array) -> pa.Array:
    """Apply `unsigned` to a column of text. A column without secrets is returned as the same object."""
    if not pc.any(pc.match_substring_regex(column, rf"://(?:[^/\s]*@|.*{SIGNATURE.pattern})")).as_py():
        return column
    return pa.array([url and unsigned(url) for url in column.to_pylist()], column.type)
