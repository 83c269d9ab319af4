"""Records the versions of the files that a table was built from, and detects later changes."""

import hashlib

import numpy as np

from .file import File


def _hash(text: str) -> int:
    """Return a hash that is the same in every process, unlike that of `hash`."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class FileVersions:
    """A map from hashed paths to hashed versions. It is a dict while recording, then 16 bytes a file in arrays."""

    def __init__(self) -> None:
        self._recording: dict[int, int] | None = {}
        self._paths = self._versions = np.empty(0, np.int64)

    def check(self, path: str, file: File) -> None:
        """Raise if another version of `path` was recorded. While recording, record this one if there is none."""
        key = _hash(path)
        if (recording := self._recording) is not None:
            recorded = recording.setdefault(key, _hash(file.version))
        else:
            index = self._paths.searchsorted(key)
            if index == len(self._paths) or self._paths.item(index) != key:
                return
            recorded = self._versions.item(index)
        if recorded != _hash(file.version):
            raise file.bad(
                "the file changed after the run started, so what was read from it at start-up is out of date. "
                "Restore the old file, or build the pipe again. Do not write to a dataset in use."
            )

    def is_recording(self, path: str) -> bool:
        """Return whether `path` has been recorded, and the recording has not stopped."""
        return _hash(path) in (self._recording or ())

    def stop_recording(self) -> None:
        recorded = dict(self._recording or {})  # a copy, since other threads may still be opening files
        paths = np.fromiter(recorded, np.int64, len(recorded))
        order = paths.argsort()
        self._paths, self._versions = paths[order], np.fromiter(recorded.values(), np.int64, len(recorded))[order]
        self._recording = None
