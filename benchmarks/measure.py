"""Running a side in a process of its own, and timing it."""

import contextlib
import mmap
import multiprocessing
import os
import shutil
import signal
import statistics
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil
import torch

PAGE = 4096
THREADS = torch.get_num_threads()


def flat(batch):
    if isinstance(batch, dict):
        return [leaf for key in sorted(batch) for leaf in flat(batch[key])]
    return [leaf for item in batch for leaf in flat(item)] if isinstance(batch, list | tuple) else [batch]


def consume(batches):
    """Touch every page of every batch, as a copy to a GPU would. Returns the number of samples."""
    samples = 0
    for batch in batches:
        tensors = [leaf for leaf in flat(batch) if isinstance(leaf, torch.Tensor)]
        for tensor in tensors:
            storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            storage.numpy()[::PAGE].sum()
        samples += len(tensors[0])
    return samples


def rate(epoch, seconds):
    """Samples a second over whole epochs that last at least `seconds`."""
    start, samples = time.perf_counter(), 0
    while not samples or time.perf_counter() - start < seconds:
        samples += epoch()
    return samples / (time.perf_counter() - start)


def summary(values):
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


class Child:
    """An object made by `make(*args)` in another process, whose methods `call` runs there."""

    def __init__(self, make, *args, fresh=False):
        context = multiprocessing.get_context("spawn" if fresh else "fork")
        torch.set_num_threads(1)  # a child hangs if its parent has used OpenMP's threads
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, args))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        self.wait()

    def send(self, method, *args):
        self._pipe.send((method, args))

    def wait(self):
        failed, value = self._pipe.recv()
        if failed:
            raise RuntimeError(value)
        return value

    def call(self, method, *args):
        self.send(method, *args)
        return self.wait()

    def signal(self, number):
        """To the process and all below it."""
        with contextlib.suppress(psutil.NoSuchProcess):  # it has died, which `wait` said
            for process in tree(self.pid):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def close(self):
        """LitData leaves its buffers in /dev/shm when it is killed: 4 GB over the warm table."""
        mapped = set()
        with contextlib.suppress(psutil.NoSuchProcess):
            mapped.update(region.path for process in tree(self.pid) for region in process.memory_maps())
        self.signal(signal.SIGKILL)
        self._process.join()
        for path in mapped:
            if path.startswith("/dev/shm/ldshm_"):
                Path(path).unlink(missing_ok=True)


def _serve(pipe, make, args):
    multiprocessing.set_start_method("fork", force=True)  # for the side's own workers
    torch.set_num_threads(THREADS)
    try:
        made = make(*args)
        pipe.send((False, None))
        while True:
            method, args = pipe.recv()
            pipe.send((False, getattr(made, method)(*args)))
    except EOFError:
        pass
    except Exception:
        pipe.send((True, traceback.format_exc()))


def once(function, *args):
    """`function(*args)` in a new interpreter."""
    with contextlib.closing(Child(_Call, function, fresh=True)) as child:
        return child.call("run", *args)


class _Call:
    def __init__(self, function):
        self.run = function


def tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def pss(pid=None):
    """Of a process and all below it, in bytes."""
    total = 0
    for process in tree(pid or os.getpid()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


@contextlib.contextmanager
def peak_pss(pid):
    """Yields a list of samples, taken every 50 ms from outside the process."""
    samples, done = [pss(pid)], threading.Event()

    def watch():
        while not done.wait(0.05):
            samples.append(pss(pid))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def evict(folder):
    """Drop a folder's files from the page cache."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def claim_memory(size=4 << 30):
    """A virtual machine hands free memory back to its host, and to use that again can cost more than the disk does."""
    mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def cached(folder):
    """Bring a folder's files into the page cache."""
    block = bytearray(1 << 22)
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                while file.readinto(block):
                    pass


def made(folder, make):
    """`folder`, filled by `make(folder)` unless an earlier run finished that."""
    done = folder.with_name(f"{folder.name}.done")
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        print(f"Making {folder}", file=sys.stderr, flush=True)
        with contextlib.closing(Child(_Call, make)) as child:
            child.call("run", folder)
        done.touch()
    return folder
