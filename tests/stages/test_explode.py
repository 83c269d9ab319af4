"""Rows that `explode` makes have keys of their own and their parent's group, from every kind of source."""

import json
from itertools import islice

import pandas as pd
import pytest

import latentpipes as lp

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

RECORDS = [{"id": f"v{n}", "texts": [f"v{n} text {k}" for k in range(1 + n % 3)]} for n in range(30)]
TEXTS = [text for record in RECORDS for text in record["texts"]]


def from_csv(root, records):
    pd.DataFrame(records).to_csv(root / "m.csv", index=False)
    return lp.read_manifest(root / "m.csv")


def from_jsonl(root, records):
    alone = [record | {"texts": record["texts"][0]} if len(record["texts"]) == 1 else record for record in records]
    (root / "m.jsonl").write_text("".join(json.dumps(record) + "\n" for record in alone))
    return lp.read_manifest(root / "m.jsonl", key="id")


def from_parquet(root, records):
    pd.DataFrame({"id": [record["id"] for record in records]}).to_parquet(root / "0.parquet")
    texts = {record["id"]: record["texts"] for record in records}
    return lp.parquet_rows(root, columns=["id"]).derive("texts", field="id", fn=texts.get)


SOURCES = {
    "keyed": lambda root, records: lp.from_table(records, key="id"),
    "keyless": lambda root, records: lp.from_table(records),
    "csv": from_csv,
    "jsonl": from_jsonl,
    "parquet": from_parquet,
}


@pytest.fixture(params=SOURCES)
def source(request, tmp_path):
    return lambda records=RECORDS: SOURCES[request.param](tmp_path, records)


def values(pipe, name):
    return pipe.table[name].to_pylist()


def test_each_item_is_a_sample_with_its_own_key_and_its_parents_side(source):
    pipe = source().explode("texts", to="text")
    assert [(x["id"], x["text"]) for x in pipe] == [(text.split()[0], text) for text in TEXTS]
    assert "texts" not in pipe[0]
    assert [x["__key__"] for x in pipe.select("__key__")] == values(pipe, "__key__")
    assert len(set(values(pipe, "__key__"))) == len(TEXTS)
    held_out = values(source().split("val", 0.3), "id")
    assert values(pipe.split("val", 0.3), "text") == [text for text in TEXTS if text.split()[0] in held_out] != []


def test_a_list_excludes_one_item_or_all_items_of_a_parent(source, tmp_path):
    pipe = source().explode("texts", to="text")
    keys, parents = values(pipe, "__key__"), values(source(), "__key__")
    (tmp_path / "bad.txt").write_text(f"{keys[TEXTS.index('v5 text 1')]}\n{parents[2]}\n")
    left = [text for text in TEXTS if text != "v5 text 1" and not text.startswith("v2 ")]
    assert values(pipe.exclude(tmp_path / "bad.txt"), "text") == left
    with pytest.raises(lp.RecipeError, match="Move it after"):
        len(source().exclude(tmp_path / "bad.txt").explode("texts"))


@pytest.mark.parametrize("kind", ["keyed", "jsonl", "parquet"])
def test_the_ledger_follows_items_that_are_added_and_reordered(kind, tmp_path):
    def loader(records, **options):
        pipe = SOURCES[kind](tmp_path, records).explode("texts", to="text")
        return lp.Loader(pipe.shuffle().batch(4), ledger=tmp_path.parent / f"ledger-{kind}", **options)

    first = loader(RECORDS)
    seen = [text for batch in islice(first, 6) for text in batch["text"]]
    changed = [record | {"texts": [f"{record['id']} new", *reversed(record["texts"])]} for record in RECORDS]
    second = loader(changed, on_change="continue")
    second.load_state_dict(first.state_dict())
    seen += [text for batch in second for text in batch["text"]]
    assert sorted(seen) == sorted(text for record in changed for text in record["texts"])


def test_a_state_notices_other_items(source):
    first = lp.Loader(source().explode("texts").batch(4))
    next(iter(first))
    changed = [record | {"texts": [text.upper() for text in record["texts"]]} for record in RECORDS]
    with pytest.raises(lp.StateError):
        lp.Loader(source(changed).explode("texts").batch(4)).load_state_dict(first.state_dict())


def test_precomputed_items_keep_their_keys_and_sides(source, tmp_path_factory):
    pipe, out = source().explode("texts", to="text"), tmp_path_factory.mktemp("cache")
    numbered = pipe.select("text").map(TEXTS.index, "text").batch(8)
    lp.precompute(numbered, lambda batch: {"number": batch["text"]}, out, version="1", num_workers=0)
    cached = lp.precomputed_rows(out)
    assert values(cached, "__key__") == values(pipe, "__key__")
    assert [TEXTS[x["number"]] for x in cached.split("val", 0.3)] == values(pipe.split("val", 0.3), "text")


def test_dicts_parallel_lists_equal_items_and_two_levels():
    rows = [{"id": "a", "scenes": [{"start": 0, "end": 2}, {"start": 2, "end": 5}], "n": [7, 7], "k": ["x", "y"]}]
    pipe = lp.from_table(rows, key="id")
    assert [(x["start"], x["end"]) for x in pipe.explode("scenes")] == [(0, 2), (2, 5)]
    assert pipe.explode("scenes", to="scene")[1]["scene"] == {"start": 2, "end": 5}
    assert [(x["n"], x["k"]) for x in pipe.explode(["n", "k"])] == [(7, "x"), (7, "y")]
    assert values(pipe.explode("n"), "__key__") == ["a@7", "a@7~2"]
    assert len(set(values(pipe.explode("n").explode("k"), "__key__"))) == 4


@pytest.mark.parametrize("empty", [[], None, [None]])
def test_a_row_without_items_is_not_lost_silently(empty):
    pipe = lp.from_table({"id": ["a", "b"], "texts": [["x"], empty]}, key="id")
    with pytest.raises(lp.SampleError, match="missing='drop'") as raised:
        len(pipe.explode("texts"))
    assert raised.value.key == "b"
    assert values(pipe.explode("texts", missing="drop"), "texts") == ["x"]


def test_lists_of_unequal_lengths_name_their_row():
    pipe = lp.from_table({"id": ["a", "b"], "x": [[1], [1, 2]], "y": [[1], [1]]}, key="id")
    with pytest.raises(lp.SampleError, match=r"\[2, 1\]") as raised:
        len(pipe.explode(["x", "y"]))
    assert raised.value.key == "b"
