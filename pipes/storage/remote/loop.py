"""Runs the event loop and sets its limits. A forked child starts a new loop, and never touches its parent's."""

import asyncio
import atexit
import os
import selectors
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from ..threads import about_to_wait, keyed_lock
from .driver import Driver

T = TypeVar("T")

MAX_REQUESTS = 128  # in flight from one process, and the size of each connection pool
CONNECT_SECONDS = 15
READ_SECONDS = 30  # the timeout between two bytes, so that a long download does not time out


class NetworkLoop:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.drivers: dict[tuple[str, str], Driver] = {}
        self.requests = asyncio.Semaphore(MAX_REQUESTS)
        # Use poll, because an epoll set is shared with forked children, whose clean-up would empty it.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        threading.Thread(target=self._loop.run_forever, name="latentpipes-network", daemon=True).start()
        atexit.register(self._close)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            about_to_wait()
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _close(self) -> None:
        if self.pid == os.getpid():
            for driver in self.drivers.values():
                with suppress(Exception):
                    asyncio.run_coroutine_threadsafe(driver.close(), self._loop).result(2)


_loops: list[NetworkLoop] = []  # keeps the ancestors' loops too: collecting them would warn about open connections


def current() -> NetworkLoop:
    if not _loops or _loops[-1].pid != os.getpid():
        with keyed_lock(NetworkLoop):
            if not _loops or _loops[-1].pid != os.getpid():
                _loops.append(NetworkLoop())
    return _loops[-1]
