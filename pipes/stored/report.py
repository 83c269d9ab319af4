"""Writes and reads the report of a check, which is in JSON Lines. A plain list of keys can be read too."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import RecipeError, SampleError
from ..formats.text import decode_text
from ..messages import format_list
from ..storage import Storage, paths
from ..storage.signatures import unsigned

REPORT_VERSION = 1


@dataclass(frozen=True)
class Problem:
    """One line of a report. Its fields are a stored format."""

    kind: str
    key: str | None  # the key of a sample or of a whole shard; an orphan has none
    source: int | None  # the source of a mix, or None for all sources
    file: str | None
    stage: str | None
    message: str
    content: str | None = None  # for a row of a shard, the shard's content digest


def problem_of(error: SampleError) -> Problem:
    file = error.file and paths.redact(error.file)
    return Problem(error.kind, error.key, error.source, file, error.stage, paths.redact(error.cause))


def problem_in(line: Mapping[str, Any], source: int | None) -> Problem:
    """Convert a line from `read_report`, which may hold nothing but a key."""
    kind, message = line.get("kind") or "listed", line.get("message") or "it is on a list of keys to leave out."
    return Problem(kind, line["key"], source, line.get("file"), line.get("stage"), message, line.get("content"))


def format_problems(problems: Sequence[Problem]) -> str:
    """List the first few problems for an error message, each on a new line."""
    lines = [f"{problem.file}: {problem.message}" for problem in problems]
    return "\n  " + format_list(lines, 5, "\n  ") if lines else ""


def encode_report(problems: Iterable[Problem]) -> bytes:
    lines = []
    for problem in problems:
        entry = {name: value for name, value in asdict(problem).items() if name != "content" or value}
        lines.append(json.dumps({"version": REPORT_VERSION} | entry) + "\n")
    return "".join(lines).encode()


def read_report(storage: Storage, path: paths.PathLike) -> list[dict[str, Any]]:
    """Return the lines of a report. A line whose `source` is None applies to all sources of a mix."""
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
            if not isinstance(entry.get("file") or "", str):
                raise ValueError("its file is not text")
            if entry["key"] is not None:  # `encode` rejects a lone surrogate, which JSON allows
                entry["key"] = unsigned(str(entry["key"]).encode().decode())
            if entry["key"] != "":
                found.append(entry)
        except (ValueError, KeyError, TypeError) as error:
            raise RecipeError(f"{file.path}, line {number}: not a line of a check report ({error}).") from None
    return found
