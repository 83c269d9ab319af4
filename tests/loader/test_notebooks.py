"""What a user sees of an error, and workers for code that is defined in a notebook."""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import latentpipes as lp
from tests.helpers import numbers

either_way = pytest.mark.parametrize("workers", [0, 1])


def printed(action, kind):
    """Return the traceback that Python prints for `action`, and the number of the library's frames in it."""
    with pytest.raises(kind) as caught:
        action()
    text = "".join(traceback.format_exception(caught.value))
    return text, text.count(f'File "{Path(lp.__file__).parent}')


@pytest.mark.parametrize(
    "action",
    [
        lambda: numbers(2).batch("many"),
        lambda: len(lp.list_files("nowhere")),
        lambda: lp.list_files("nowhere").table,
        lambda: lp.Loader(lp.list_files("nowhere")),
        lambda: lp.load_recipe("image_caption", data_dir="nowhere"),
        lambda: lp.check(numbers(2).select("other"), num_workers=0),
        lambda: lp.preview(numbers(2).select("other")),
        lambda: numbers(2).select("other")[0],
        lambda: list(lp.Loader(numbers(2).select("other"))),
        lambda: list(lp.Loader(numbers(2).select("other"), num_workers=1)),
        lambda: lp.Loader(numbers(2)).load_state_dict({"other": 1}),
    ],
)
def test_bad_input_shows_one_frame_of_the_library(action):
    text, frames = printed(action, lp.PipeError)
    assert frames == 1 and "in <lambda>" in text


@either_way
@pytest.mark.parametrize("kind", [KeyError, lp.SampleError])
def test_the_frames_of_a_user_s_function_stay(workers, kind):
    def inner():
        raise kind("no good")

    def outer(sample):
        inner()

    text, frames = printed(lambda: list(lp.Loader(numbers(2).map(outer).batch(2), num_workers=workers)), kind)
    assert frames == 1 and "in outer" in text and "in inner" in text


@either_way
def test_a_bug_in_the_library_keeps_its_traceback(workers, monkeypatch):
    monkeypatch.setattr("latentpipes.execute.runner.collate", traceback.format_tb)  # it takes other arguments
    text, frames = printed(lambda: list(lp.Loader(numbers(2), num_workers=workers)), TypeError)
    assert frames > 4 and "in _collated" in text


def test_the_full_traceback_is_available(monkeypatch):
    monkeypatch.setenv("LATENTPIPES_FULL_TRACEBACK", "1")
    assert printed(lambda: lp.Loader(lp.list_files("nowhere")), lp.RecipeError)[1] > 4


NOTEBOOK = """
import latentpipes as lp

def double(value):
    return 2 * value

class Squares(list):
    pass

pipe = lp.from_dataset(range(2), to="id")
for method, pipe, init in [
    ("spawn", pipe.map(double, "id", name="twice"), None),
    ("forkserver", lp.from_dataset(Squares([0, 1]), to="id"), None),
    ("spawn", pipe, double),
    ("fork", pipe.map(double, "id"), double),
    ("spawn", pipe.map(abs, "id"), None),
]:
    try:
        print(len(list(lp.Loader(pipe, num_workers=1, multiprocessing_context=method, worker_init_fn=init))))
    except lp.RecipeError as error:
        print(error)
"""


def test_a_definition_that_workers_cannot_import_is_named_with_its_stage():
    ran = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True, check=True)
    function, dataset, init, *lengths = ran.stdout.splitlines()
    assert all(fact in function for fact in ("map(twice)", "'double'", "notebook", "'spawn'", ".py file"))
    assert "'Squares'" in dataset and "'forkserver'" in dataset and "get_item" in dataset
    assert "worker_init_fn" in init
    assert lengths == ["2", "2"] and "Traceback" not in ran.stderr
