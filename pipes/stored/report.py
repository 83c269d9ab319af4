"""The report of a check, in JSON Lines, or a plain list of keys."""

import json
from typing import Any

from ..errors import RecipeError, SampleError
from ..formats.text import decode_text
from ..storage import Storage, paths
from ..storage.signatures import unsigned

REPORT_VERSION = 1


def read_report(storage: Storage, path: paths.PathLike) -> list[dict[str, Any]]:
    """Its lines. One whose `source` is None is for all sources of a mix."""
    try:
        file = storage.open(paths.normalize(path))
    except SampleError as error:
        cause = "no such file. Write it with `latentpipes check --report`." if error.kind == "missing" else error.cause
        raise RecipeError(f"exclude: {error.file}: {cause}") from None
    found = []
    for number, line in enumerate(decode_text(file).split("\n") if file.size else (), 1):
        try:
            entry: Any = json.loads(line) if line.lstrip().startswith("{") else {"key": line.strip()}
            if entry.get("version", REPORT_VERSION) > REPORT_VERSION:
                raise ValueError("it was written by a newer latentpipes; upgrade")
            if entry["key"] != "":  # `encode` refuses half of a surrogate pair, which JSON can spell
                found.append(
                    entry | {"key": None if entry["key"] is None else unsigned(str(entry["key"]).encode().decode())}
                )
        except (ValueError, KeyError, TypeError) as error:
            raise RecipeError(f"{file.path}, line {number}: not a line of a check report ({error}).") from None
    return found
