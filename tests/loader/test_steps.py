"""Optimizer steps: `accumulate`, `stratified` and the step's fields. A cluster without accumulation is the oracle."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import latentpipes as lp
from latentpipes.order.hashing import key_of
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

FIELDS = "id", "t", "__step__", "__slot__", "__step_size__", "__padding__"


def table(ids=range(45)):
    return lp.from_table([{"id": i, "length": [2, 3, 3, 5, 2, 2, 7][i % 7]} for i in ids], key="id")


def with_tokens(sample, rng):
    return sample | {"tokens": rng.normal([sample["length"]])}


def drawn(pipe):
    return pipe.stratified("t").select(*FIELDS).shuffle()


def packed(pipe):
    return pipe.map(with_tokens).stratified("t").select("tokens", *FIELDS).shuffle().pack(9, length="length")


SOURCES = [drawn(table(range(25))), drawn(table(range(25, 45)))]
PIPES = {
    "plain": drawn(table()).batch(2),
    "drop_last": drawn(table()).batch(2, drop_last=True),
    "buckets": drawn(table()).batch(by="length", sizes=lambda length: 7 // length, per_rank=False),
    "per_rank": drawn(table()).batch(by="length", sizes=lambda length: 7 // length, per_rank=True),
    "budget": drawn(table()).batch(by="length", budget=8, cost="length"),
    "automatic": drawn(table()).batch(1, by="length"),
    "pack": packed(table()),
    "mix": lp.mix(SOURCES).batch(2),
    "scheduled": lp.mix(SOURCES, proportion={0: [4, 1], 1: [1, 4]}, epoch_size=40).batch(2, by="stream"),
}


def samples_of(batch):
    return [dict(zip(FIELDS, values, strict=True)) for values in zip(*(batch[x].tolist() for x in FIELDS), strict=True)]


class Cluster:
    def __init__(self, pipe, ranks, accumulate, state=None, **options):
        options |= {"world_size": ranks, "accumulate": accumulate}
        self.accumulate, self.loaders = accumulate, [lp.Loader(pipe, rank=rank, **options) for rank in range(ranks)]
        for loader in self.loaders:
            loader.load_state_dict(state or {})
        self.streams = [loader.forever() for loader in self.loaders]

    def steps(self, count):
        """Return the samples of the next optimizer steps."""
        turns = self.streams * self.accumulate
        return [[sample for stream in turns for sample in samples_of(next(stream))] for _ in range(count)]

    def state(self):
        (text,) = {json.dumps(loader.state_dict()) for loader in self.loaders}
        return json.loads(text)


@pytest.mark.parametrize("name", PIPES)
def test_steps_and_states_depend_only_on_ranks_times_accumulate(name):
    wide = Cluster(PIPES[name], 4, 1)
    count = 2 * len(wide.loaders[0]) + 1
    expected = wide.steps(count)
    for ranks, accumulate in [(2, 2), (1, 4)]:
        cluster = Cluster(PIPES[name], ranks, accumulate)
        assert len(cluster.loaders[0]) == accumulate * len(wide.loaders[0])
        assert cluster.steps(count) == expected
        assert cluster.state() == wide.state()
        assert (cluster.loaders[0].global_step, cluster.loaders[0].step) == (count * accumulate, accumulate)


@pytest.mark.parametrize("name", PIPES)
def test_a_step_has_each_slot_and_each_stratum_once(name):
    for number, step in enumerate(Cluster(PIPES[name], 2, 3).steps(12)):
        real = [sample for sample in step if not sample["__padding__"]]
        assert {(sample["__step__"], sample["__step_size__"]) for sample in step} == {(number, len(real))}
        assert [sample["__slot__"] for sample in real] == list(range(len(real)))
        assert sorted(int(sample["t"] * len(real)) for sample in real) == list(range(len(real)))
        assert all(sample | {"__padding__": False} in real for sample in step)


def test_no_rank_keeps_the_low_values():
    loader = lp.Loader(drawn(table(range(8))).batch(1), rank=0, world_size=4)
    counts = Counter(int(batch["t"].item() * 8) for batch in islice(loader.forever(), 400))
    assert all(25 < counts[eighth] < 75 for eighth in range(8))


def test_a_fixed_epoch_has_the_same_draws_in_each_pass():
    loader = lp.Loader(PIPES["plain"], accumulate=2, fixed_epoch=0)
    next(iter(loader))  # an interrupted pass restarts, also within an optimizer step
    assert_same([batch["t"] for batch in loader], [batch["t"] for batch in loader])


def test_validation_by_key_keeps_its_draws_but_training_by_key_keeps_its_strata():
    def draws(ids, accumulate):
        loader = lp.Loader(drawn(table(ids)).batch(2), accumulate=accumulate, fixed_epoch=0, noise_by="key")
        return {sample["id"]: sample["t"] for batch in loader for sample in samples_of(batch)}

    assert draws(range(5, 20), 1).items() <= draws(range(30), 4).items()
    for step in Cluster(PIPES["plain"], 2, 2, noise_by="key").steps(5):
        assert sorted(int(sample["t"] * 8) for sample in step) == list(range(8))


def test_without_a_loader_each_sample_is_a_step():
    samples = list(PIPES["plain"].samples())
    assert {(x["__step__"], x["__slot__"], x["__step_size__"]) for x in samples} == {(0, 0, 1)}
    assert len({sample["t"] for sample in samples}) == 45
    assert {int(sample["t"] * 4) for sample in samples} == {0, 1, 2, 3}


@pytest.mark.parametrize("name", ["buckets", "pack"])
def test_seek_peek_replay_and_states_at_every_batch(name):
    def new():
        return lp.Loader(PIPES[name], rank=1, world_size=2, accumulate=3)

    loader, other = new(), new()
    batches = list(islice(new().forever(), len(loader) + 5))
    stream = loader.forever()
    for number, batch in enumerate(batches):
        place = divmod(number, len(loader))
        assert (loader.global_step, loader.epoch, loader.step) == (number, *place)
        assert [key.key for key in other.keys_at(*place)] == list(map(str, batch["id"].tolist()))
        other.seek(number)
        assert other.global_step == number
        assert_same([loader.peek(), loader.batch_at(*place), next(iter(other))], [batch] * 3)
        other.load_state_dict(loader.state_dict())
        assert other.global_step == number - number % 3
        assert_same(next(iter(other)), batches[number - number % 3])
        assert_same(next(stream), batch)
    loader.set_epoch(0)
    assert_same(list(loader), batches[: len(loader)])
    with pytest.raises(lp.RecipeError, match=f"0 to {len(loader) - 1}"):
        loader.keys_at(0, len(loader))


def test_workers_go_back_to_the_start_of_an_interrupted_step():
    expected = list(islice(lp.Loader(PIPES["per_rank"], accumulate=3).forever(), 40))
    loader = lp.Loader(PIPES["per_rank"], accumulate=3, num_workers=1)
    assert_same(list(islice(loader, 5)), expected[:5])
    loader.load_state_dict(loader.state_dict())
    assert_same(list(islice(loader.forever(), 37)), expected[3:])
    loader.close()


def test_a_replacement_takes_the_slot_and_draw_of_the_bad_sample():
    def reject(sample):
        if sample["id"] == 7:
            raise lp.SampleError("it is bad.")
        return sample

    good = Cluster(PIPES["plain"], 4, 1).steps(6)
    replaced = Cluster(drawn(table().map(reject)).batch(2), 1, 4, on_error="replace").steps(6)
    assert 7 not in [sample["id"] for step in replaced for sample in step]
    assert [[x | {"id": 0} for x in step] for step in replaced] == [[x | {"id": 0} for x in step] for step in good]


def test_changed_data_continues_from_the_start_of_the_step(tmp_path):
    options = {"ledger": tmp_path, "on_change": "continue"}
    first = Cluster(PIPES["plain"], 2, 2, **options)
    seen = first.steps(2)
    for stream in first.streams:
        next(stream)
    grown = drawn(table(range(60))).batch(2)
    rest = Cluster(grown, 1, 4, first.state(), **options).steps(8)
    assert rest == Cluster(grown, 4, 1, first.state(), **options).steps(8)
    assert [step[0]["__step__"] for step in rest] == list(range(2, 10))
    assert sorted(x["id"] for step in seen + rest[:6] for x in step if not x["__padding__"]) == list(range(60))


def test_a_run_keeps_its_choice_of_per_rank():
    def pipe(**options):
        return drawn(table()).batch(1, by="length", **options)

    for before, after, per_rank in [(8, 1, True), (1, 8, False)]:
        first = Cluster(pipe(), 1, before)
        first.steps(1)
        resumed, explicit = (Cluster(x, 1, after, first.state()) for x in (pipe(), pipe(per_rank=per_rank)))
        assert resumed.steps(50 // after) == explicit.steps(50 // after)
        assert resumed.state() == explicit.state()
        replayed = lp.Loader(pipe(), accumulate=after).batch_at(0, after, state=first.state())
        assert samples_of(replayed)[0] == Cluster(pipe(), 1, after, first.state()).steps(1)[0][0]


def as_format_2(state):
    content = json.loads(state["latentpipes"]) | {"version": 2, "rules": 2}
    del content["check"], content["per_rank"]
    for name in ("order", "origins", "splits", "contents"):
        content["data"].pop(name, None)
    return {"latentpipes": json.dumps(content | {"check": f"{key_of(content) >> 32:08x}"})}


def test_an_older_run_keeps_its_schedule():
    pipe = table().batch(2)
    old = lp.Loader(pipe)
    old.seek(3)
    state = as_format_2(old.state_dict())
    resumed = lp.Loader(pipe, accumulate=4)
    resumed.load_state_dict(state)
    assert (len(resumed), resumed.step, resumed.global_step) == (23, 3, 3)
    assert_same(list(islice(resumed.forever(), 30)), list(islice(old.forever(), 30)))
    for needs_steps in (pipe.stratified("t"), pipe.select(("id", "__step_size__"))):
        loader = lp.Loader(needs_steps, accumulate=4)
        loader.load_state_dict(state)
        with pytest.raises(lp.StateError, match="accumulate=1"):
            next(iter(loader))
    changed = lp.Loader(table(range(50)).batch(2), accumulate=4)
    with pytest.warns(lp.PipeWarning, match="Epoch 1 starts"):
        changed.load_state_dict(state, strict=False)
    assert (changed.epoch, changed.global_step) == (1, 4)


def test_from_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text("".join(f'{{"id": {i}}}\n' for i in range(12)))
    stages = "stages:\n- read_manifest: data.jsonl\n- stratified: t\n- select: [t, __slot__, __step_size__]\n"
    Path("pipe.yaml").write_text(stages + "batch_size: 2\naccumulate: 3\n")
    step = list(islice(lp.load_recipe("pipe.yaml"), 3))
    assert [batch["__slot__"].tolist() for batch in step] == [[0, 1], [2, 3], [4, 5]]
    assert sorted(int(t * 6) for batch in step for t in batch["t"]) == list(range(6))


@pytest.mark.parametrize("value", [0, -1, 1.5, "2", True])
def test_accumulate_must_be_a_count(value):
    with pytest.raises(lp.RecipeError, match="accumulate"):
        lp.Loader(PIPES["plain"], accumulate=value)


def test_a_loop_after_taking_one_batch_raises_because_it_would_start_within_a_step():
    pipe = lp.from_dataset(range(16))
    shuffled, ordered = lp.Loader(pipe.shuffle(), accumulate=4), lp.Loader(pipe, accumulate=4)
    for loader in (shuffled, ordered):
        next(iter(loader))
    assert len(list(ordered)) == 16  # it starts again
    with pytest.raises(lp.StateError, match="peek"):
        iter(shuffled)
    shuffled.seek(0)
    assert len(list(shuffled)) == 16
