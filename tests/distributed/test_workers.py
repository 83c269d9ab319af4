"""Workers and trainers that are killed, signalled, stuck or simply done."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import latentpipes as lp
from latentpipes import WorkerError
from latentpipes.execute.prefetcher import AHEAD
from tests.distributed.processes import gone, until
from tests.helpers import assert_same, numbers

METHODS = ["fork", "spawn", "forkserver"]


def with_bulk(sample):
    """One field goes through shared memory. The other overfills the pipe, so workers wait halfway through a write."""
    return sample | {"large": torch.full([20_000], sample["id"]), "text": "x" * 100_000}


def pipe():
    return numbers(24).map(with_bulk).shuffle().batch(2)


def make(method="fork", workers=2, **options):
    multiprocessing.set_forkserver_preload([__name__])
    return lp.Loader(pipe(), num_workers=workers, multiprocessing_context=method, **options)


def workers():
    return sorted(child.pid for child in multiprocessing.active_children())


def kill_a_worker():
    os.kill(pid := workers()[0], signal.SIGKILL)
    until(lambda: gone(pid), "the worker to die")
    time.sleep(0.05)  # no error may come from a signal handler, in the middle of a step


def lose_workers(method):
    reference, loader = lp.Loader(pipe()), make(method)
    batches = iter(loader)
    got = [next(batches) for _ in range(3)]
    kill_a_worker()
    with pytest.raises(WorkerError, match=r"exited unexpectedly, with SIGKILL.*lower num_workers"):
        for batch in batches:
            got.append(batch)
    assert not workers()
    resumed, expected = lp.Loader(pipe()), list(reference)
    resumed.load_state_dict(loader.state_dict())
    assert_same(got + list(resumed), expected)
    assert_same(got + list(loader), expected)

    kill_a_worker()  # between epochs, when the first batches of the next may be ready
    got, batches = [], iter(loader)
    with pytest.raises(WorkerError, match="SIGKILL"):
        got.extend(batches)
    assert (loader.epoch, loader.step) == (1, len(got))
    assert_same(got + list(batches), list(reference))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_killed_worker_is_an_error_and_loses_nothing(launch, method):
    launch.start(lose_workers, method=method).result()


def lose_a_writer():
    loader = make(workers=1)
    next(batches := iter(loader))
    worker, reader = psutil.Process(workers()[0]), loader._driver._executor._processes._reader
    until(lambda: loader._driver._executor._processes._prefetcher._ready.qsize() == AHEAD, "the thread to stop reading")
    until(reader.poll, "the start of a message")
    worker.suspend()
    threads = [Path(f"/proc/{worker.pid}/task/{thread.id}/status") for thread in worker.threads()]
    until(lambda: all("(stopped)" in thread.read_text() for thread in threads), "the writing thread to stop")
    threading.Timer(0.2, worker.kill).start()
    with pytest.raises(WorkerError, match="SIGKILL"):
        list(batches)
    assert loader.step == 1 + AHEAD


def test_a_worker_that_dies_while_its_message_is_read_does_not_hang_the_trainer(launch):
    launch.start(lose_a_writer).result()


def train_until_sigterm(method):
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    loader = make(method, workers=1 if method == "spawn" else 2)
    got = [next(batches := iter(loader))]
    print("training")
    until(lambda: signals, "SIGTERM")
    time.sleep(0.1)
    assert_same(got + list(batches), list(lp.Loader(pipe())))
    next(iter(loader))
    print(f"saved {loader.epoch} {loader.step}")
    signal.pause()


def shared_files(processes):
    """The inodes of what they have mapped from /dev/shm."""
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes if not gone(process.pid))
    assert "memfd:latentpipes" in maps  # which has no name, and goes with the last process
    return {int(line.split()[4]) for line in maps.splitlines() if " /dev/shm/" in line}


@pytest.mark.parametrize("method", METHODS)
def test_workers_outlive_a_sigterm_to_the_group_but_not_the_trainer(launch, method):
    trainer = launch.start(train_until_sigterm, method=method)
    trainer.wait_for("training")
    os.killpg(trainer.pid, signal.SIGTERM)
    trainer.wait_for("saved 1 1")
    assert trainer.output == "training\nsaved 1 1\n"

    family = psutil.Process(trainer.pid).children(recursive=True)
    inodes = shared_files([psutil.Process(trainer.pid), *family])
    assert family and inodes
    os.kill(trainer.pid, signal.SIGKILL)
    until(lambda: all(gone(process.pid) for process in family), "the workers to follow the trainer")
    assert not inodes & {entry.inode() for entry in os.scandir("/dev/shm")}


def terminate_once(_):
    if not Path("terminated").exists():
        Path("terminated").touch()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as it is while a worker starts
        signal.raise_signal(signal.SIGTERM)


def start_during_sigterm():
    assert_same(list(make(workers=1, worker_init_fn=terminate_once)), list(lp.Loader(pipe())))
    return Path("terminated").exists()


def test_a_sigterm_while_workers_start_does_not_stop_the_trainer(launch):
    assert launch.start(start_during_sigterm).result()


def stuck_at(number, sample):
    if sample["id"] == number and not Path("mended").exists():
        Path("stuck").touch()
        signal.pause()
        signal.pause()
    return sample


def stuck_loader(**options):
    return lp.Loader(numbers(12).map(partial(stuck_at, 4)).batch(2), num_workers=2, **options)


def time_out():
    loader, got = stuck_loader(timeout=1), []
    while not Path("stuck").exists() or len(got) < 2:  # a busy machine may time out sooner
        with pytest.raises(WorkerError, match="timed out"):
            for batch in loader:
                got.append(batch)
    assert (loader.step, workers()) == (2, [])
    Path("mended").touch()
    loader.timeout = 0
    assert_same(got + list(loader), list(lp.Loader(numbers(12).batch(2))))


def test_timeout_ends_stuck_workers_and_the_pass_can_go_on(launch):
    launch.start(time_out).result()


def wait_for_ever():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
    loader = stuck_loader()
    try:
        for _ in loader:
            print(f"step {loader.step}")
    finally:
        print(f"ended at {loader.step}")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_trainer_with_a_stuck_worker_can_be_ended(launch, number):
    trainer = launch.start(wait_for_ever)
    trainer.wait_for("step 2\n")
    until((launch.folder / "stuck").exists, "the worker")
    family = psutil.Process(trainer.pid).children()
    (os.kill if number == signal.SIGKILL else os.killpg)(trainer.pid, number)
    assert trainer.wait() == -number
    until(lambda: all(gone(process.pid) for process in family), "the workers")
    assert len(family) == 2
    if number == signal.SIGINT:
        assert "ended at 2" in trainer.output and trainer.output.count("Traceback") == 1


def leave(method):
    sys.kept = [loader := make(method), next(iter(loader)), stuck := stuck_loader(), next(iter(stuck))]
    until(Path("stuck").exists, "the worker")
    return workers()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_exit_with_live_workers_is_silent(launch, method):
    trainer = launch.start(leave, method=method)
    pids = trainer.result()
    assert len(pids) == 4 and all(map(gone, pids))
    assert trainer.output == ""


def fail_to_start(worker):
    if worker == 1:
        raise KeyError("no such setting")


def start_badly():
    with pytest.raises(lp.RecipeError, match="top level of a module"):
        list(make("spawn", worker_init_fn=lambda _: None))
    try:
        list(make(worker_init_fn=fail_to_start))
    finally:
        print(f"workers: {workers()}")


def test_a_failed_start_leaves_no_worker_to_hang_the_exit(launch):
    trainer = launch.start(start_badly)
    assert trainer.wait() == 1
    assert "workers: []" in trainer.output and "no such setting" in trainer.output


def remember(worker):
    os.environ["WORKER"] = str(worker)


def about_worker(sample):
    assert gc.isenabled()  # though the trainer's is off
    return {"worker": int(os.environ["WORKER"]), "pid": os.getpid(), "draw": torch.rand(())}


def live_and_go():
    gc.disable()  # workers must not wait for a collection
    source, descriptors = numbers(8).map(about_worker).batch(2), psutil.Process().num_fds()
    for persistent in (True, False):
        loader = lp.Loader(source, num_workers=2, worker_init_fn=remember, persistent_workers=persistent)
        next(iter(loader))
        batches = list(loader) + list(loader)
        assert sorted(batch["worker"].tolist() for batch in batches) == [[0, 0]] * 4 + [[1, 1]] * 4
        assert len({int(batch["pid"][0]) for batch in batches}) == (2 if persistent else 4)
        assert len({float(batch["draw"][0]) for batch in batches}) == 8
        assert len(workers()) == (2 if persistent else 0)
        del loader
        assert not workers()
    until(lambda: psutil.Process().num_fds() <= descriptors, "descriptors to close")
    ranks = [lp.Loader(source, num_workers=1, worker_init_fn=remember, rank=rank, world_size=2) for rank in (0, 1)]
    assert len({float(next(iter(loader))["draw"][0]) for loader in ranks}) == 2


def test_worker_init_fn_and_how_long_workers_live(launch):
    launch.start(live_and_go).result()


class Garbage:
    """Like a decoder with threads, it must be freed only in the process that made it."""

    def __init__(self, folder):
        self.folder, self.cycle = folder, self

    def __del__(self):
        (self.folder / str(os.getpid())).touch()


def test_a_forked_worker_does_not_collect_the_trainer_s_garbage(tmp_path, monkeypatch):
    def fork_with_garbage(fork=os.fork):
        garbage = Garbage(tmp_path)
        pid = fork()
        del garbage
        if pid == 0:
            _ = [[] for _ in range(500_000)]  # as if the collector's threshold were reached while the worker starts
        return pid

    monkeypatch.setattr(os, "fork", fork_with_garbage)
    assert len(list(lp.Loader(numbers(4), num_workers=1, multiprocessing_context="fork"))) == 4
    assert gc.isenabled()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
