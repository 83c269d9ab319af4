"""Starting and watching the processes of a test."""

import contextlib
import importlib.util
import itertools
import json
import os
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
import torch

ROOT = Path(__file__).parents[2]
PATIENCE = 180  # seconds; only a failing test waits so long

_numbers = itertools.count()


def needs(package):
    """A mark that skips a test without importing the package, which only the test's own processes use."""
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


needs_trainer_resume = pytest.mark.skipif(
    not importlib.util.find_spec("transformers") or torch.__version__ < "2.6",
    reason="needs transformers, and torch 2.6, below which its Trainer refuses to load an optimizer",
)


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Process:
    def __init__(self, ask, folder, function, arguments, environment):
        self._ask, self._path, self.code = ask, folder / f"process{next(_numbers)}", None
        request = {"module": function.__module__, "function": function.__name__, "arguments": arguments}
        self.pid = ask(request | {"environment": environment, "folder": str(folder), "name": self._path.name})

    @property
    def output(self):
        log = self._path.with_suffix(".log")
        return log.read_text() if log.exists() else ""

    def ended(self):
        if self.code is None:
            self.code = self._ask(self.pid)
        return self.code is not None

    def wait(self):
        until(self.ended, "a process to end")
        return self.code

    def wait_for(self, text):
        """Until it stands in a finished line: `print` writes the line's end apart."""
        until(lambda: text in self.output[: self.output.rfind("\n") + 1] or self.ended(), repr(text))
        assert text in self.output, self.output

    def result(self):
        assert self.wait() == 0, self.output
        return json.loads(self._path.with_suffix(".json").read_text())


class Launcher:
    """Runs top-level functions in new processes, in `folder`. Arguments and results travel as JSON."""

    def __init__(self, ask, folder):
        self._ask, self.folder, self._started = ask, folder, []

    def start(self, function, environment=None, **arguments):
        self._started.append(Process(self._ask, self.folder, function, arguments, environment or {}))
        return self._started[-1]

    def start_ranks(self, count, function, environment=None, **arguments):
        """With torchrun's variables, unless there is only one."""
        if count == 1:
            return [self.start(function, environment, **arguments)]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TORCHELASTIC_RUN_ID": "test"}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GROUP_RANK": "0"} | (environment or {})
        own = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        return [self.start(function, shared | variables, **arguments) for variables in own]

    def ranks(self, count, function, **arguments):
        ranks = self.start_ranks(count, function, **arguments)
        until(lambda: all([rank.ended() for rank in ranks]) or any(rank.code for rank in ranks), "the ranks")  # noqa: C419
        assert not any(rank.code for rank in ranks), "\n".join(rank.output for rank in ranks)
        return [rank.result() for rank in ranks]

    def close(self):
        for process in self._started:
            if not process.ended():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
