"""`run --step-time`, on a clock that moves only when the test says so."""

from types import SimpleNamespace

import pytest

from latentpipes.cli import run
from latentpipes.tensors.timing import Cost


@pytest.fixture
def trainer(cli, monkeypatch):
    """trainer(work, step_time, workers) runs five steps of a loader whose batches take `work` seconds each."""
    clock = SimpleNamespace(now=0.0, slept=[], work=0.0)

    def sleep(seconds):
        clock.slept.append(seconds)
        clock.now += seconds

    class Loader(run.Loader):
        def __iter__(self):
            """Real batches, each of which seems to have taken `work`."""
            for step, batch in enumerate(super().__iter__(), 1):
                clock.now += clock.work
                self.stats.wait_seconds = step * clock.work
                self.stats.stages = {"decode": Cost(seconds=step * clock.work)}
                yield batch

    monkeypatch.setattr(run, "time", SimpleNamespace(sleep=sleep, perf_counter=lambda: clock.now))
    monkeypatch.setattr(run, "Loader", Loader)
    monkeypatch.setattr(run, "cores", lambda: 8)

    def go(data_dir, work, *words):
        clock.work, clock.slept = work, []
        return cli("run", "mochi_latents", f"data_dir={data_dir}", "batch_size=2", *words), clock.slept

    return go


@pytest.mark.parametrize(
    ("work", "advice"),
    [(0.001, "keeps up"), (1, "most of it in decode. Set num_workers=3."), (8, "20 workers, and there are 8 cores")],
)
def test_it_says_how_much_a_trainer_would_wait(trainer, dataset, work, advice):
    ran, slept = trainer(dataset("mochi_latents"), work, "--step-time", 0.5, "--json")
    [outcome] = ran.json["runs"]
    assert slept == [0.5] * 4 and outcome["samples"] == 10
    assert outcome["waiting_share"] == pytest.approx(work / (work + 0.5))
    assert advice in outcome["advice"]


def test_it_is_printed_only_when_asked_for(trainer, dataset):
    assert "spend 50.0% of its time waiting" in trainer(dataset("mochi_latents"), 2, "--step-time", 2)[0].out
    ran, slept = trainer(dataset("mochi_latents"), 2)
    assert "waiting" not in ran.out and not slept


@pytest.mark.parametrize("text", ["0", "nan", "3600", "soon"])
def test_it_must_be_a_time(cli, text):
    ran = cli("run", "mochi_latents", "--step-time", text)
    assert ran.status == 2 and "--step-time" in ran.err
