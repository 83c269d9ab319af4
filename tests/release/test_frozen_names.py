"""Noise keys and fingerprints do not depend on Python names, and do depend on defaults."""

import dataclasses
import json
from pathlib import Path

import pytest

from latentpipes.core.stage import RowsStage
from latentpipes.pipe import STAGES
from latentpipes.stages.load.pixels import Flip
from latentpipes.stored import names as frozen
from tests.release import golden

GOLDEN = json.loads(Path(golden.__file__).with_suffix(".json").read_text())
SAMPLE_STAGES = {name: stage for name, stage in STAGES.items() if issubclass(stage, RowsStage)}


@pytest.mark.parametrize("name", GOLDEN)
def test_a_stage_has_its_released_noise_key_and_fingerprint(name):
    assert golden.describe(golden.examples()[name]) == GOLDEN[name]


@pytest.mark.parametrize("name", SAMPLE_STAGES)
def test_every_stage_has_an_example_and_every_argument_is_frozen(name):
    stage = SAMPLE_STAGES[name]
    entry = frozen.STAGES[stage.__name__]
    arguments = {entry.renamed.get(field.name, field.name) for field in dataclasses.fields(stage) if field.init}
    assert arguments == {*entry.defaults, *entry.ignored}
    assert name in GOLDEN


def test_renaming_a_stage_and_an_argument_changes_nothing(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Mirror(RowsStage):
        fields: str
        chance: float = 0.5

        def is_random(self):
            return True

        declare, noise_key, report, p = Flip.declare, Flip.noise_key, None, 0.5

    Mirror.__module__ = Flip.__module__
    monkeypatch.setitem(frozen.STAGES, "Mirror", frozen.STAGES["Flip"]._replace(renamed={"chance": "p"}))
    source = golden.lp.Pipe(golden.examples()["flip"].stages[:1])
    assert golden.describe(source.then(Mirror("y"))) == GOLDEN["flip"]
    assert golden.describe(source.then(Mirror("y", 0.25))) == golden.describe(source.flip("y", 0.25))


def test_a_changed_default_changes_the_fingerprint():
    source = golden.lp.Pipe(golden.examples()["resize"].stages[:1])
    found = golden.describe(source.resize("y", 8, flip=0.5))
    assert found["fingerprint"] != GOLDEN["resize"]["fingerprint"]
    assert found["noise keys"] == GOLDEN["resize"]["noise keys"]
