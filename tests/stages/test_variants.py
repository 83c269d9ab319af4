"""The live `variants` stage."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
import torch
from PIL import Image

import latentpipes as lp

CAPTIONS = {"a": ["a0"], "b": ["b0", None, "b1", "b2"], "c": ["c0", "c1"]}


def rows():
    return lp.from_table({"id": list(CAPTIONS), "captions": list(CAPTIONS.values())}, key="id")


def draw(sample, rng):
    return sample | {"u": rng.uniform()}


def choose(pipe):
    """Add a random stage of the library, whose draw becomes the field `u`."""
    return pipe.map(lambda sample: sample | {"all": list(range(1000))}).choose("all", to="u")


def visits(pipe, *fields, epochs=120, **options):
    """Return the values of `fields` at each visit of each sample."""
    loader, found = lp.Loader(pipe.select("id", *fields).shuffle().batch(3), **options), defaultdict(list)
    for batch in (batch for _ in range(epochs) for batch in loader):
        columns = [batch[name].tolist() if torch.is_tensor(batch[name]) else batch[name] for name in fields]
        for key, *values in zip(batch["id"], *columns, strict=True):
            found[key].append(tuple(values))
    return found


def test_stages_and_columns_multiply_without_lengthening_the_epoch():
    pipe = rows().variants({"flip": [False, True], "gain": [1, 2]}).variants("captions", to="caption")
    assert len(pipe) == 3 and "captions" not in pipe[0]
    for key, seen in visits(pipe, "flip", "gain", "caption", epochs=240).items():
        expected = set(itertools.product([False, True], [1, 2], filter(None, CAPTIONS[key])))
        assert set(seen) == expected and len(seen) == 240
        assert max(Counter(seen).values()) < 2 * 240 / len(expected)


@pytest.mark.parametrize("counts", [[1], [4], [2, 3]])
def test_a_number_limits_the_draws_of_later_stages_only(counts):
    pipe = rows().map(draw).rename("^u$", "before")
    for count in counts:
        pipe = pipe.variants(count)
    found = visits(choose(pipe).stratified("t").variants({"flip": [0, 1]}), "before", "u", "t", "flip")
    for seen in found.values():
        assert [len(set(column)) for column in zip(*seen, strict=True)] == [120, torch.tensor(counts).prod(), 120, 2]
    assert not {x[1] for x in found["a"]} & {x[1] for x in found["b"]}


@dataclass(frozen=True)
class Draw(lp.SampleStage):
    def __call__(self, sample, rng):
        return draw(sample, rng)


@pytest.mark.parametrize(
    "add",
    [
        lambda pipe: pipe.map(draw),
        lambda pipe: pipe.map(lambda sample: sample | {"u": torch.rand(()).item()}),
        lambda pipe: pipe.then(Draw()),
    ],
)
def test_a_users_function_draws_at_each_visit_after_variants(add):
    found = visits(add(rows().variants(2)), "u", epochs=10)
    assert found == visits(add(rows()), "u", epochs=10) and len(set(found["a"])) == 10


def test_the_first_draw_is_that_of_a_pipe_without_variants():
    plain = visits(choose(rows()), "u", epochs=1, noise_by="key")
    for key, seen in visits(choose(rows().variants(3, to="n")), "n", "u", epochs=30).items():
        assert len(set(seen)) == 3 and dict(seen)[0] == plain[key][0][0]


def test_columns_leave_later_draws_alone():
    assert visits(rows().variants({"flip": [0, 1]}).map(draw), "u") == visits(rows().map(draw), "u")


def test_a_pick_depends_on_the_column_and_not_on_other_stages():
    alone, late = rows().variants({"flip": [0, 1]}), rows().variants(2).variants("captions").variants({"flip": [0, 1]})
    assert visits(alone, "flip") == visits(late, "flip", num_workers=1) != visits(alone, "flip", seed=1)


@pytest.mark.parametrize(
    "read",
    [
        lambda pipe: pipe.filter({"flip": True}),
        lambda pipe: pipe.filter(lambda row: row["flip"]),
        lambda pipe: pipe.derive("name", template="{flip}"),
        lambda pipe: len(pipe.derive("name", fn=lambda row: row["flip"])),
        lambda pipe: pipe.probe("flip"),
        lambda pipe: pipe.weight("flip"),
        lambda pipe: pipe.split("train", val_fraction=0.5, by="flip"),
        lambda pipe: pipe.batch(2, by="flip"),
        lambda pipe: lp.mix([pipe, rows()]).batch(2, by="flip"),
    ],
)
def test_the_table_cannot_read_a_variants_column(read):
    with pytest.raises(lp.RecipeError, match=r"variants\(.*flip.*bucket"):
        read(rows().variants({"flip": [False, True]}))


@pytest.mark.parametrize(
    ("make", "fact"),
    [
        (lambda: rows().variants(0), "starts at 1"),
        (lambda: rows().variants({"flip": []}), "at least one"),
        (lambda: rows().variants({"flip": [1]}, to="x"), "`to`"),
        (lambda: rows().variants({"flip": [1]}).variants(2, to="flip"), "already"),
        (lambda: rows().variants("caption")[0], "captions"),
        (lambda: rows().map(lambda x: x[:1], "captions").variants("captions")[2], "length"),
    ],
)
def test_wrong_arguments(make, fact):
    with pytest.raises(lp.RecipeError, match=fact):
        make()


def test_check_examines_every_variant(tmp_path):
    files = [str(tmp_path / f"{n}.pt") for n in range(3)]
    for number, file in enumerate(files):
        torch.save(torch.full([2], float("nan") if number == 2 else 1.0), file)
    table = {"id": ["good", "bad", "empty"], "files": [files[:2], files, []]}
    seen = []

    def note(sample):
        seen.append((sample["id"], sample["file"], sample["flip"], sample["pick"]))
        return sample

    pipe = lp.from_table(table, key="id").variants("files", to="file").variants({"flip": [0, 1], "x": [[5, 6]]})
    report = lp.check(pipe.choose("x", to="pick").map(note).load_torch("file", to="z"), num_workers=0)
    assert sorted(x[1:] for x in seen if x[0] == "bad") == list(itertools.product(files, [0, 1], [5, 6]))
    assert {(problem.key, problem.kind) for problem in report.problems} == {
        ("bad", "not_finite"),
        ("empty", "missing_key"),
    }


def test_a_variant_keeps_its_draws_beside_samples_without_an_optional_file(tmp_path):
    for name in ("0.txt", "1.txt", "1.png", "2.txt", "2.png"):
        Image.new("RGB", (400, 4)).save(tmp_path / name, "png")
    pipe = lp.list_files(tmp_path, "*.txt").pair("path", suffix=".png", to="image", optional=True).variants(2, to="n")
    pipe = pipe.load_image("image", size=4, crop="random", report={"at": "offset"}).select("__key__", "n", "at")
    loader = lp.Loader(pipe.shuffle().batch(3).collate("list"))
    seen = {repr(sample) for _ in range(30) for batch in loader for sample in zip(*batch.values(), strict=True)}
    assert len(seen) == 3 * 2


def test_dropout_and_latents_draw_at_each_visit_after_variants():
    pipe = choose(rows().variants(2)).map(lambda sample: sample | {"text": "a"}).dropout("text", 0.5, report="dropped")
    for seen in visits(pipe, "u", "dropped").values():
        assert len(set(seen)) == 2 * 2
    pipe = pipe.map(lambda sample: sample | {"mean": torch.zeros(()), "logvar": torch.zeros(())}).sample_latent()
    assert len(set(visits(pipe, "latents", epochs=10)["a"])) == 10
