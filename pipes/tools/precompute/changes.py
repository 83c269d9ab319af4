"""Stops a run whose encoder or functions differ from those that made the folder's results."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import RecipeError, warn
from ...messages import format_list
from ...stored.precomputed import PrecomputedFolder
from ...stored.signatures import Signature, changed_parts, read_signature, write_signature
from .signature import take_signature


class _Subject(NamedTuple):
    roots: Mapping[str, Any]
    before: Mapping[str, str]  # its signature before the first call
    kept: Signature  # what stays of the stored one


class ChangeCheck:
    """Compares and stores the signatures of one `version`. With `accepts`, a changed one replaces the stored one."""

    def __init__(self, folder: PrecomputedFolder, version: str, accepts: bool) -> None:
        self._folder, self._version, self._accepts = folder, version, accepts
        self._subjects: dict[str, _Subject] = {}
        self._stored: dict[str, Signature | None] = {}
        self.changes: list[str] = []  # the names of the parts that differ

    def add(self, subject: str, roots: Mapping[str, Any]) -> None:
        """Take the signature of `roots`, which must not have been called yet, and compare it."""
        if not (before := take_signature(roots)):
            return
        try:
            stored = read_signature(self._folder, self._version, subject)
        except ValueError:
            warn(f"A signature in {self._folder} is damaged, so a change to {format_list(list(roots))} goes unnoticed.")
            stored = None
        changes = changed_parts(stored or {}, before)
        self.changes += changes
        self._stored[subject] = stored
        self._subjects[subject] = _Subject(roots, before, {} if changes else stored or {})

    def require_unchanged(self) -> None:
        if self.changes and not self._accepts:
            raise RecipeError(
                f"{self._folder} has results of version {self._version!r}, and these have changed since they were "
                f"made: {format_list(self.changes, 8)}. Give a new `version` to encode everything again, or pass "
                "accept_changes=True if the stored results are still right."
            )

    def save(self) -> None:
        """Store the signatures. A part that has changed since `add` is no setting, and is never compared again."""
        for subject, (roots, before, kept) in self._subjects.items():
            now = take_signature(roots)
            signature: dict[str, str | None] = {**before, **kept}
            signature |= {name: None for name, digest in before.items() if now.get(name) != digest}
            if signature != self._stored[subject]:
                write_signature(self._folder, self._version, subject, signature)
                self._stored[subject] = signature
