"""The versions of the files that a table was built from."""

import hashlib

import numpy as np

from .file import File


def _hash(text: str) -> int:
    """The same in every process, unlike `hash`."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class FileVersions:
    """Hashes of paths and of their versions: a dict while it records, then 16 bytes a file in sorted arrays."""

    def __init__(self) -> None:
        self._recording: dict[int, int] | None = {}
        self._paths = self._versions = np.empty(0, np.int64)

    def hold(self, path: str, file: File) -> None:
        """Refuse `file` if `path` is held to another version. While recording, hold it to this one."""
        key = _hash(path)
        if (recording := self._recording) is not None:
            held = recording.setdefault(key, _hash(file.version))
        else:
            index = self._paths.searchsorted(key)
            if index == len(self._paths) or self._paths.item(index) != key:
                return
            held = self._versions.item(index)
        if held != _hash(file.version):
            raise file.bad(
                "the file changed after the run started, so what was read from it then no longer fits. "
                "Put the old file back, or build the pipe again. Do not write to a dataset in use."
            )

    def stop_recording(self) -> None:
        held = dict(self._recording or {})  # a copy, since other threads may still be opening files
        paths = np.fromiter(held, np.int64, len(held))
        order = paths.argsort()
        self._paths, self._versions = paths[order], np.fromiter(held.values(), np.int64, len(held))[order]
        self._recording = None
