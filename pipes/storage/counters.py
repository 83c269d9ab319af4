"""Counts the bytes that this process has read, for profiles."""


class IoCounters:
    read = 0  # from local files and the cache
    fetched = 0  # from remote storage


IO_COUNTERS = IoCounters()
