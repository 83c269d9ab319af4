"""A file that counts as remote, and notes each read."""

from latentpipes.storage import MemoryFile


class CountedFile(MemoryFile):
    remote = True

    def __init__(self, path, data):
        super().__init__(path, data)
        self.reads = []

    def read_into(self, offset, target):
        self.reads.append((offset, len(target)))
        super().read_into(offset, target)

    @property
    def bytes_read(self):
        return sum(length for _, length in self.reads)
