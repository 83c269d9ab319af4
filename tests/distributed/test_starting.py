"""What goes wrong while workers start, or after their trainer has gone."""

import multiprocessing
import os
import re
import resource
import signal
import time

import pytest
from torch.utils.data._utils import signal_handling

import latentpipes as lp
from tests.distributed.processes import gone, until
from tests.helpers import ids, numbers


def interrupt_a_fork(handled):
    """The signal reaches the trainer inside a fork's handlers, and the new worker before it has run anything."""
    loader, caught, signalled = lp.Loader(numbers(4), num_workers=2), [], []

    def interrupt():
        if not signalled:
            signalled.append(1)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)

    signal.signal(signal.SIGINT, (lambda *_: caught.append(1)) if handled else signal.default_int_handler)
    os.register_at_fork(after_in_parent=interrupt, after_in_child=interrupt)
    if not handled:
        with pytest.raises(KeyboardInterrupt):
            list(loader)
        assert not multiprocessing.active_children()
    assert ids(loader) == [0, 1, 2, 3] and len(caught) == handled


@pytest.mark.parametrize("handled", [False, True])
def test_ctrl_c_while_workers_start_reaches_the_trainer_alone(launch, handled):
    launch.start(interrupt_a_fork, handled=handled).result()


def lose_a_new_worker():
    usual = signal_handling._set_SIGCHLD_handler

    def then_kill():
        usual()
        signal_handling._set_SIGCHLD_handler = usual
        os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
        time.sleep(5)  # until torch's handler raises

    signal_handling._set_SIGCHLD_handler = then_kill
    loader = lp.Loader(numbers(4), num_workers=1)
    with pytest.raises(lp.WorkerError, match="SIGKILL"):
        list(loader)
    assert ids(loader) == [0, 1, 2, 3]


def test_a_worker_that_dies_at_once_is_a_worker_error(launch):
    launch.start(lose_a_new_worker).result()


def lack_descriptors():
    loader, usual = lp.Loader(numbers(4), num_workers=2), resource.getrlimit(resource.RLIMIT_NOFILE)
    assert ids(lp.Loader(numbers(1), num_workers=1)) == [0]  # so that everything is imported
    for spare in (2, 5, 8):
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + spare, usual[1]))
        with pytest.raises(lp.WorkerError, match="ulimit -n"):
            list(loader)
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    assert ids(loader) == [0, 1, 2, 3]


def test_too_few_descriptors_is_a_worker_error(launch):
    launch.start(lack_descriptors).result()


def hold_the_gil():
    read, write = os.pipe()

    def backtrack(sample):
        os.write(write, b"%10d" % os.getpid())
        return re.match(r"(a+)+$", "a" * 99 + "!")

    if not (trainer := os.fork()):
        list(lp.Loader(numbers(2).map(backtrack), num_workers=2))
        os._exit(1)
    workers = [int(os.read(read, 10)) for _ in range(2)]
    time.sleep(0.2)
    os.kill(trainer, signal.SIGKILL)
    until(lambda: all(map(gone, workers)), "the workers to go")


def test_workers_that_hold_the_gil_go_with_their_trainer(launch):
    launch.start(hold_the_gil).result()
