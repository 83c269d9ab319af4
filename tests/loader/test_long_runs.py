"""Seeded runs whose data, weights, batching and ranks change within an epoch, against an oracle that only counts.

`python -m tests.loader.test_long_runs 10000` runs more of them.
"""

import json
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter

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

    def reorder(self):
        self.sources = dict(self.pick.sample(list(self.sources.items()), len(self.sources)))

    def reweigh(self):
        self.kind = self.pick.choice([None, None, "repeat", "choose", "proportion"])
        options = {"choose": [3, 7, 20], "proportion": [1, 2]}.get(self.kind, [1, 1, 2, 3])
        self.weights = {name: self.pick.choice(options) for name in "abcdefghijklmnopqrstuvwxyz"}
        self.epoch_size = self.pick.choice([None, 50]) if self.kind == "proportion" else None

    def rebatch(self):
        self.mode = self.pick.choice(["plain", "buckets", "per_rank", "pack"])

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
        names = list(self.sources) if self.named else None
        pipe = lp.mix(sources, **options, epoch_size=self.epoch_size, names=names).map(draw)
        pipe = pipe.shuffle() if self.shuffle else pipe
        if self.mode == "pack":
            return pipe.pack(BUDGET)
        return pipe.batch(size, by=None if self.mode == "plain" else "tokens", per_rank=self.mode == "per_rank")

    def owed(self, seen):
        """By source, given what has come; and by how much rounding may miss that."""
        names = list(self.sources)
        if self.kind == "proportion":
            rest = max((self.epoch_size or len(self.samples())) - seen.total(), 0)
            return {name: rest * self.weights[name] / sum(map(self.weights.get, names)) for name in names}, 2.5
        if self.kind == "choose":
            gave = Counter(self.heirs.get(name, name) for name, _ in seen.elements())
            return {name: max(self.weights[name] - gave[name], 0) for name in names}, 0
        return {x: sum(max(self.passes(x) - seen[x, key], 0) for key in self.sources[x]) for x in names}, 0

    def passes(self, name):
        return self.weights[name] if self.kind else 1


def run_case(case, folder):
    """Returns the number of changes within the epoch."""
    pick = random.Random(case)
    world, seen, draws, state, steps, changes = World(pick), Counter(), set(), {}, 0, 0
    before, (owed, slack), present = Counter(), world.owed(Counter()), world.samples()
    always = set(present)
    for phase in reversed(range(pick.randint(2, 5))):
        ranks, size = pick.randint(1, 4), pick.randint(1, 3)
        options = {"world_size": ranks, "seed": case, "ledger": folder, "on_change": "continue"}
        try:
            loaders = [lp.Loader(world.pipe(size), rank=rank, **options) for rank in range(ranks)]
        except lp.RecipeError as error:  # a source with a share too small for its buckets
            assert "never be seen" in str(error)
            world.kind, world.epoch_size = None, None
            if not state:
                owed, slack = world.owed(seen)
            loaders = [lp.Loader(world.pipe(size), rank=rank, **options) for rank in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(state)
        first, names = loaders[0], list(world.sources)
        if first.epoch or json.loads(first.state_dict()["latentpipes"])["changes"] > changes:
            before, (owed, slack), changes, present = Counter(seen), world.owed(seen), changes + 1, world.samples()
            always &= present
        assert present == world.samples()
        assert first.global_step == steps
        passes, padded = [] if first.epoch else [iter(loader) for loader in loaders], 0
        for _ in range(pick.randint(1, 4) if phase else sys.maxsize):
            if first.epoch:
                break
            in_step = set()
            for loader, batches in zip(loaders, passes, strict=True):
                keys, repeats = first.keys_at(0, steps, rank=loader.rank), loader.stats.padded
                batch = next(batches)
                assert batch["id"] == [key.key for key in keys]
                samples = [(names[key.source], key.key) for key in keys]
                lengths = [world.lengths[sample] for sample in samples]
                assert sum(lengths) <= BUDGET if world.mode == "pack" else len(samples) <= size
                assert world.mode in ("plain", "pack") or len(set(lengths)) == 1
                in_step.update(lengths)
                if loader.stats.padded > repeats:
                    padded += 1
                    assert world.mode in ("plain", "buckets") or loader.epoch
                    continue
                seen.update(samples)
                draws.update(batch["draw"].tolist())
            assert world.mode != "buckets" or len(in_step) == 1
            steps += 1
        assert world.mode == "buckets" or padded < ranks
        assert len({loader.state_dict()["latentpipes"] for loader in loaders}) == 1
        state = first.state_dict()
        assert len(state["latentpipes"]) < 1000
        if first.epoch:
            break
        if pick.random() < 0.8:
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


@pytest.mark.parametrize("first", range(0, 60, 20))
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
