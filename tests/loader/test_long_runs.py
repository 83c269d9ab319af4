"""Seeded runs whose data, weights, batching and ranks change within an epoch, against an oracle that only counts.

`python -m tests.loader.test_long_runs 10000` runs more of them. One case in eight changes something at every step.
"""

import json
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter

import numpy as np
import pytest

import latentpipes as lp

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

BUDGET = 12


def draw(sample, rng):
    return {"id": sample["id"], "draw": rng.integers(1 << 60)}


class World:
    """The data and the settings. A sample is (source, key)."""

    def __init__(self, pick):
        self.pick, self.named = pick, pick.random() < 0.3  # named sources all have the same keys
        self.lengths, self.made, self.sources, self.away, self.heirs = {}, Counter(), {}, {}, {}
        for _ in range(pick.randint(1, 3)):
            self.add_source()
        self.shuffle = pick.random() < 0.85
        self.reweigh()
        self.rebatch()

    def add_source(self):
        name = "abcdefghijklmnopqrstuvwxyz"[len(self.made)]
        self.sources[name] = []
        self.add_samples(name)

    def add_samples(self, name=None):
        name = name or self.pick.choice(list(self.sources))
        for _ in range(self.pick.choice([1, 2, 5, 12])):
            key = f"{'' if self.named else name}{self.made[name]}"
            self.made[name] += 1
            self.sources[name].insert(self.pick.randint(0, len(self.sources[name])), key)
            self.lengths[name, key] = self.pick.choice([2, 5, 9])

    def remove_samples(self):
        name = self.pick.choice(list(self.sources))
        keys = self.sources[name]
        # Without a name, a source is known by the keys that it keeps.
        for key in self.pick.sample(keys, self.pick.randint(0, len(keys) - 1)):
            if self.named or key != f"{name}0":
                keys.remove(key)
                self.away.setdefault(name, []).append(key)

    def remove_source(self):
        if len(self.sources) > 1:
            name = self.pick.choice(list(self.sources))
            self.away[name] = self.sources.pop(name) + self.away.get(name, [])

    def bring_back(self):
        if self.away:
            name = self.pick.choice(list(self.away))
            self.sources.setdefault(name, []).extend(self.away.pop(name))
            self.heirs.pop(name, None)  # its keys show that what it gave is its own again

    def reorder(self):
        self.sources = dict(self.pick.sample(list(self.sources.items()), len(self.sources)))

    def reweigh(self):
        self.kind = self.pick.choice([None, None, "repeat", "choose", "proportion", "proportion"])
        options = {"choose": [3, 7, 20], "proportion": [1, 2]}.get(self.kind, [1, 1, 2, 3])
        self.weights = {name: self.pick.choice(options) for name in "abcdefghijklmnopqrstuvwxyz"}
        self.epoch_size = self.pick.choice([None, 50]) if self.kind == "proportion" else None
        self.unit = self.pick.choice([None, "tokens"]) if self.kind == "proportion" else None
        self.later = None  # the weights from the middle of the epoch on, if the proportions are scheduled
        if self.kind == "proportion" and self.pick.random() < 0.5:
            self.later = {name: self.pick.choice([1, 4]) for name in self.weights}

    def rebatch(self):
        self.mode = self.pick.choice(["plain", "buckets", "per_rank", "automatic", "budget", "pack"])

    def change(self):
        ways = [self.add_source, self.add_samples, self.remove_samples, self.remove_source, self.bring_back]
        earlier = list(self.sources)
        for way in self.pick.sample([*ways, self.reorder, self.reweigh, self.rebatch], self.pick.randint(1, 3)):
            way()
        if not self.named and len(earlier) == len(self.sources) == 1:  # the only source, whatever its keys
            self.heirs |= {x: next(iter(self.sources)) for x in self.made if self.heirs.get(x, x) == earlier[0]}

    def samples(self):
        return {(name, key) for name, keys in self.sources.items() for key in keys}

    def pipe(self, size):
        sources = [
            lp.from_table({"id": keys, "tokens": [self.lengths[name, key] for key in keys]}, key="id")
            for name, keys in self.sources.items()
        ]
        options = {self.kind: [self.weights[name] for name in self.sources]} if self.kind else {}
        if self.later:
            options = {"proportion": {0: options["proportion"], 0.5: [self.later[name] for name in self.sources]}}
        names = list(self.sources) if self.named else None
        pipe = lp.mix(sources, **options, epoch_size=self.epoch_size, names=names, unit=self.unit).map(draw)
        pipe = pipe.stratified("t").select("id", "draw", "t", "__step__", "__slot__", "__step_size__", "__padding__")
        pipe = pipe.shuffle() if self.shuffle else pipe
        if self.mode == "pack":
            return pipe.pack(BUDGET)
        if self.mode == "budget":
            return pipe.batch(by="tokens", budget=BUDGET, cost="tokens")
        per_rank = None if self.mode == "automatic" else self.mode == "per_rank"
        return pipe.batch(size, by=None if self.mode == "plain" else "tokens", per_rank=per_rank)

    def proportions(self, fraction):
        """Return each source's share of the samples that follow `fraction` of the epoch."""
        times, rates = np.linspace(min(fraction, 1), 1, 1000), {}
        for name, keys in self.sources.items():
            cost = np.mean([self.lengths[name, key] for key in keys]) if self.unit else 1
            rates[name] = np.interp(times, [0, 0.5], [self.weights[name], (self.later or self.weights)[name]]) / cost
        return {name: float(np.mean(rate / sum(rates.values()))) for name, rate in rates.items()}

    def owed(self, seen):
        """By source, given what has come; and by how much rounding may miss that."""
        names = list(self.sources)
        if self.kind == "proportion":
            size = self.epoch_size or len(self.samples())
            rest = max(size - seen.total(), 0)
            return {name: rest * share for name, share in self.proportions(seen.total() / size).items()}, 2.5
        if self.kind == "choose":
            gave = Counter(self.heirs.get(name, name) for name, _ in seen.elements())
            return {name: max(self.weights[name] - gave[name], 0) for name in names}, 0
        return {x: sum(max(self.passes(x) - seen[x, key], 0) for key in self.sources[x]) for x in names}, 0

    def passes(self, name):
        return self.weights[name] if self.kind else 1


def take_step(world, loaders, passes, step, size):
    """Check one optimizer step of all ranks. Return its samples, their draws, and the number of padded batches."""
    names, accumulate = list(world.sources), loaders[0].accumulate
    samples, batches, in_step = [], [], set()
    for loader, remaining in zip(loaders, passes, strict=True):
        for _ in range(accumulate):
            keys, batch = loader.keys_at(0, loader.step), next(remaining)
            assert batch["id"] == [key.key for key in keys]
            assert set(batch["__step__"].tolist()) == {step}
            given = [(names[key.source], key.key) for key in keys]
            lengths = [world.lengths[sample] for sample in given]
            assert sum(lengths) <= BUDGET if world.mode in ("pack", "budget") else len(given) <= size
            assert world.mode in ("plain", "pack") or len(set(lengths)) == 1
            in_step.update(lengths)
            if not batch["__padding__"].any():
                samples += given
                batches.append(batch)
    assert world.mode != "buckets" or len(in_step) == 1
    padded = len(loaders) * accumulate - len(batches)
    assert not padded or world.mode not in ("per_rank", "pack") or loaders[0].epoch
    found = {name: [x for batch in batches for x in batch[name].tolist()] for name in batches[0] if name != "id"}
    assert set(found["__step_size__"]) == {len(samples)}
    assert sorted(found["__slot__"]) == sorted(int(t * len(samples)) for t in found["t"]) == list(range(len(samples)))
    return samples, found["draw"], padded


def run_case(case, folder):
    """Returns the number of changes within the epoch."""
    pick = random.Random(case)
    world, seen, draws, state, steps, changes = World(pick), Counter(), set(), {}, 0, 0
    before, (owed, slack), present = Counter(), world.owed(Counter()), world.samples()
    always = set(present)
    is_frequent = case % 8 == 0
    for phase in reversed(range(20 if is_frequent else pick.randint(2, 5))):
        ranks, size, accumulate = pick.randint(1, 2 if is_frequent else 4), pick.randint(1, 3), pick.choice([1, 1, 2])
        options = {"world_size": ranks, "accumulate": accumulate, "seed": case}
        options |= {"ledger": folder, "on_change": "continue"}
        try:
            loaders = [lp.Loader(world.pipe(size), rank=rank, **options) for rank in range(ranks)]
        except lp.RecipeError as error:  # a source with a share too small for its buckets
            assert "never be seen" in str(error)
            world.kind = world.epoch_size = world.unit = world.later = None
            if not state:
                owed, slack = world.owed(seen)
            loaders = [lp.Loader(world.pipe(size), rank=rank, **options) for rank in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(state)
        first = loaders[0]
        if first.epoch or json.loads(first.state_dict()["latentpipes"])["changes"] > changes:
            before, (owed, slack), changes, present = Counter(seen), world.owed(seen), changes + 1, world.samples()
            always &= present
        assert present == world.samples()
        assert first.global_step == steps * accumulate
        passes, padded = [] if first.epoch else [iter(loader) for loader in loaders], 0
        for _ in range(pick.randint(1, 1 if is_frequent else 4) if phase else sys.maxsize):
            if first.epoch:
                break
            samples, noise, repeats = take_step(world, loaders, passes, steps, size)
            seen.update(samples)
            draws.update(noise)
            steps, padded = steps + 1, padded + repeats
        assert world.mode in ("buckets", "automatic", "budget") or padded < ranks * accumulate
        assert len({loader.state_dict()["latentpipes"] for loader in loaders}) == 1
        state = first.state_dict()
        assert len(state["latentpipes"]) < (2000 if world.later and world.mode == "pack" else 1000)
        if first.epoch:
            break
        if is_frequent or pick.random() < 0.8:
            world.change()

    came = seen - before
    assert set(came) <= present
    assert len(draws) == seen.total(), "noise came twice"
    for name, count in owed.items():
        own = [(name, key) for key in world.sources[name]]
        assert abs(sum(came[sample] for sample in own) - count) <= slack
        if world.kind in (None, "repeat"):
            assert all(seen[sample] == max(world.passes(name), before[sample]) for sample in own)
        elif changes:  # none has come again while another is a pass behind
            most = max((seen[sample] for sample in own if came[sample] and sample in always), default=0)
            assert all(seen[sample] >= most - 1 for sample in own if sample in always)
            if max(before.values()) == 1 and most > 1:
                assert all(seen[sample] for sample in own)
    assert abs(came.total() - sum(owed.values())) < 0.01
    return changes


@pytest.mark.parametrize("first", [0, 20, pytest.param(40, marks=pytest.mark.release)])
def test_each_sample_comes_as_often_as_promised(first, tmp_path):
    assert sum(run_case(case, tmp_path / str(case)) for case in range(first, first + 20)) > 10


if __name__ == "__main__":
    warnings.simplefilter("ignore", lp.PipeWarning)
    logging.disable()
    total = 0
    for case in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                total += run_case(case, folder)
            except Exception as error:
                raise SystemError(f"case {case} fails") from error
    print(f"All pass, with {total:,} changes within an epoch.")
