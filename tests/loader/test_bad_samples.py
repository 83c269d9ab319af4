import os

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from tests.helpers import assert_same, ids, numbers, with_noise

either_way = pytest.mark.parametrize("workers", [0, 2])


def cut(folder, *which):
    for number in which:
        os.truncate(folder / f"{number:03}.safetensors", 30)


@either_way
def test_an_error_comes_when_its_batch_is_due_and_moves_nothing(files, tmp_path, workers):
    loader = lp.Loader(files(8).batch(2), num_workers=workers)
    cut(tmp_path, 5)
    batches = iter(loader)
    assert ids([next(batches), next(batches)]) == [0, 1, 2, 3]
    state = loader.state_dict()
    for attempt in (batches, None):
        with pytest.raises(lp.SampleError, match="cut off") as caught:
            next(attempt or iter(loader))
        error = caught.value
        assert (error.file, error.key) == (str(tmp_path / "005.safetensors"), "005.safetensors")
        assert (error.stage, error.kind) == ("load_safetensors(path)", "unreadable")
        assert loader.state_dict() == state
    files(8)
    assert ids(loader) == [4, 5, 6, 7]


@either_way
def test_a_read_that_fails_in_collate_is_still_that_sample_s(files, tmp_path, workers):
    def cut_after_the_header(number):
        if number == 2:
            cut(tmp_path, 2)
        return number

    pipe = files(4).map(cut_after_the_header, "id").batch(4)
    with pytest.raises(lp.SampleError) as caught:
        list(lp.Loader(pipe, num_workers=workers))
    assert (caught.value.key, caught.value.stage) == ("002.safetensors", "load_safetensors(path)")


@either_way
def test_a_stopped_run_resumes_with_replace(files, tmp_path, workers, caplog):
    files(12, lambda number: 2 + number % 2)
    pipe = files(0).probe("path", "x").map(with_noise).shuffle().batch(3, by="shape")
    good = list(lp.Loader(pipe))
    bad = good[1]["id"][1].item()
    cut(tmp_path, bad)
    first = lp.Loader(pipe, num_workers=workers)
    with pytest.raises(lp.SampleError):
        list(first)
    loader = lp.Loader(pipe, num_workers=workers, on_error="replace")
    loader.load_state_dict(first.state_dict())
    rest = list(loader)
    assert_same(rest[1:], good[2:])
    stand_in = rest[0]["id"][1].item()
    assert stand_in != bad
    assert stand_in % 2 == bad % 2
    assert_same([rest[0]["id"][::2], rest[0]["noise"]], [good[1]["id"][::2], good[1]["noise"]])
    assert_same(loader.batch_at(0, 1), rest[0])
    assert loader.keys_at(0, 1)[1].key == f"{stand_in:03}.safetensors"
    list(loader)
    assert (loader.stats.replaced, loader.stats.errors) == (2, 1)
    assert list(loader.stats.bad_files) == [str(tmp_path / f"{bad:03}.safetensors")]
    assert caplog.text.count(f"Replacing a bad sample: {tmp_path}") == 1


def test_replacements_do_not_depend_on_ranks_or_batch_size(files, tmp_path):
    pipe = files(12).shuffle()
    cut(tmp_path, 1, 2, 3, 7, 8)
    alone = ids(lp.Loader(pipe, on_error="replace"))
    ranks = [list(lp.Loader(pipe.batch(2), on_error="replace", rank=rank, world_size=3)) for rank in range(3)]
    assert ids(batch for step in zip(*ranks, strict=True) for batch in step) == alone
    assert set(alone) == set(range(12)) - {1, 2, 3, 7, 8}


def test_max_errors_stops_a_run_on_broken_data(files, tmp_path):
    loader = lp.Loader(files(20), on_error="replace", max_errors=3)
    cut(tmp_path, *range(2, 18))
    with pytest.raises(lp.SampleError, match="more than max_errors=3"):
        list(loader)
    assert loader.step < 6


def test_a_bucket_without_a_good_sample_stops_the_run(files, tmp_path):
    loader = lp.Loader(files(3), on_error="replace")
    cut(tmp_path, 0, 1, 2)
    with pytest.raises(lp.SampleError, match="cannot be replaced: of 2 other"):
        list(loader)


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_check_finite_makes_a_sample_bad(files, tmp_path, value):
    pipe = files(4).check_finite().batch(4)
    save_file({"x": torch.tensor([0, value, 0, 0]), "id": torch.tensor(1)}, tmp_path / "001.safetensors")
    with pytest.raises(lp.SampleError, match=r"001\.safetensors: x holds"):
        list(lp.Loader(pipe))
    assert 1 not in ids(lp.Loader(pipe, on_error="replace"))


def test_unequal_shapes_are_nobody_s_fault_and_are_not_replaced(files):
    with pytest.raises(lp.SampleError, match=r"002\.safetensors: x is float32 \[5\], but float32 \[4\] for 000"):
        list(lp.Loader(files(4, lambda number: 4 + (number == 2)).batch(4), on_error="replace"))


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def failing(error):
    def stage(sample):
        if sample["id"] == 3:
            raise error
        return sample

    return numbers(6).map(stage).batch(2)


@either_way
@pytest.mark.parametrize("error", [KeyError("y"), ImportError("no decoder"), MemoryError(), OSError(5, "mine")])
def test_bugs_are_never_swallowed(workers, error):
    loader = lp.Loader(failing(error), on_error="replace", num_workers=workers)
    with pytest.raises(type(error)) as caught:
        list(loader)
    assert caught.value.args == error.args
    assert "map(stage)" in "".join(caught.value.__notes__)
    assert isinstance(error, MemoryError) or "dataset#3" in "".join(caught.value.__notes__)
    assert loader.step == 1


@either_way
def test_stop_iteration_in_a_stage_does_not_end_the_epoch(workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(lp.Loader(failing(StopIteration()), num_workers=workers))


def test_a_user_s_stage_can_call_a_sample_bad():
    assert 3 not in ids(lp.Loader(failing(lp.SampleError("too dark")), on_error="replace", num_workers=1))


def test_what_cannot_leave_a_worker_is_an_error_not_a_hang():
    with pytest.raises(lp.PipeError, match="Unpicklable: 1 and 2"):
        list(lp.Loader(failing(Unpicklable(1, 2)), num_workers=1))
    with pytest.raises(lp.PipeError, match="cannot leave its worker"):
        list(lp.Loader(numbers(2).map(lambda sample: {"f": lambda: 0}), num_workers=1))


def test_an_error_in_a_batch_stage_moves_nothing():
    loader = lp.Loader(numbers(4).collate().map(lambda batch: 1 // (batch["id"].item() - 2)))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert loader.step == 2
