"""Recipe YAML against the same chains written in Python."""

import re
import sys
import textwrap
from dataclasses import dataclass

import pytest
import torch
from omegaconf import OmegaConf

import latentpipes as lp
from latentpipes.cli import main
from latentpipes.config import registry
from tests.helpers import assert_same, ids, numbers
from tests.stages.tools import randn, saved, touch

HERE = "tests.config.test_yaml"


@dataclass(frozen=True)
class AddTo(lp.SampleStage):
    field: str
    amount: float = 1

    def __call__(self, sample):
        return sample | {self.field: sample[self.field] + self.amount}


class Times:
    def __init__(self, factor: float):
        self.factor = factor

    def __call__(self, sample):
        return sample | {"id": sample["id"] * self.factor}


def tag(sample, rng, text: str, rate: float, plain=0.5, later: "Unknown" = None):  # noqa: F821
    return sample | {"tag": [text, rate, plain, rng.integers(1)]}


def counted(count: int, first: int = 0):
    return numbers(count, first)


def echo(anything=None, text: str = ""):
    return lp.from_dataset([{"anything": anything, "text": text}])


@pytest.fixture
def load(tmp_path):
    def load(content, /, **overrides):
        path = tmp_path / "my.yaml"
        path.unlink(missing_ok=True)
        data = content if isinstance(content, bytes) else textwrap.dedent(content).replace("HERE", HERE).encode()
        path.write_bytes(data)
        return lp.load_recipe(path, **overrides)

    return load


def test_the_recipe_form(load, dataset, monkeypatch):
    root = dataset("mochi_latents")
    monkeypatch.setenv("DATA", str(root.parent))
    loader = load(f"recipe: mochi_latents\ndata_dir: ${{oc.env:DATA}}/{root.name}\nbatch_size: 3\nseed: 4")
    assert_same(list(loader), list(lp.Loader(lp.recipes.mochi_latents(root).shuffle().batch(3), seed=4)))


def test_the_stages_form(load, tmp_path):
    files = saved(tmp_path / "data", [{"mean": randn(4, seed=n), "logvar": randn(4)} for n in range(5)], "pt")
    text = """
        folder: /overridden
        stages:
          - list_files: {root: "${folder}", pattern: "*.pt"}
          - filter: {where: {path: {ne: 001.pt}}}
          - shuffle
          - load_torch: {field: path, keys: [mean, logvar]}
          - sample_latent: {to: z, clamp: [-30, 2e1]}
          - normalize: {fields: z, mean: .50, scale: 1e-1}
          - cast: bf16
          - select: [z, {pair: {tuple: [path, z]}}]
          - batch: 2
          - collate:
    """
    pipe = files.filter({"path": {"ne": "001.pt"}}).shuffle().load_torch("path").sample_latent(to="z", clamp=(-30, 20))
    pipe = pipe.normalize("z", 0.5, scale=0.1).cast(torch.bfloat16).select("z", pair=("path", "z")).batch(2)
    assert_same(list(load(text, folder=tmp_path / "data")), list(lp.Loader(pipe)))


def test_mix_nests_both_forms(load):
    text = """
        stages:
          - mix:
              repeat: [2, 1]
              sources:
                - &small {recipe: "HERE:counted", count: 9, limit: 2}
                - stages:
                    - mix:
                        - {<<: *small, first: 10, limit: 1}
                        - stages: [from_dataset: {dataset: "string:digits", to: id}, take: 1, map: {fn: "builtins:int", field: id}]
                  extra_stages: [select: id, "HERE:AddTo": {field: id, amount: 100}]
          - select: id
    """  # noqa: E501
    assert sorted(ids(load(text))) == [0, 0, 1, 1, 100, 110]


def test_users_stages_and_functions(load, monkeypatch):
    monkeypatch.setattr(registry, "_stages", {})
    monkeypatch.setattr(registry, "_recipes", list(registry.all_recipes().values()))
    lp.register_stage(AddTo), lp.register_recipe(counted, "mine")
    text = """
        recipe: mine
        count: 1
        extra_stages:
          - add_to: id
          - HERE:AddTo: {field: id, amount: 0.50}
          - HERE:Times: 1e1
          - HERE:tag: {text: 7, rate: 1e-3, plain: 0.10}
          - drop: noise
    """
    assert load(text).pipe[0] == {"id": 15.0, "tag": ["7", 0.001, 0.1, 0]}


def test_a_module_in_the_working_folder(load, tmp_path, monkeypatch):
    touch(tmp_path, "my_own_data.py", text="import latentpipes\ndef pipe(): return latentpipes.from_dataset([7])")
    touch(tmp_path, "my_broken_data.py", text="import a_package_that_is_missing")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert load("recipe: my_own_data:pipe").pipe[0] == 7
    with pytest.raises(ImportError, match="a_package_that_is_missing"):
        load("recipe: my_broken_data:pipe")


def test_overrides_win_and_are_taken_literally(load):
    text = "recipe: HERE:echo\ntext: ${oc.env:UNSET_IN_TESTS}\nanything: [a, '${text}']\nseed: 1"
    loader = load(text, text="${x}", seed=2)
    assert (loader.pipe[0], loader.seed) == ({"anything": ["a", "${x}"], "text": "${x}"}, 2)
    assert load(text, text="", anything=print).pipe[0]["anything"] is print


@pytest.mark.parametrize(
    ("value", "expected"),
    [("8", 8), ("-0.5", -0.5), ("true", True), ("[a, 2]", ["a", 2]), ("007", "007"), ("~", "~"), ("a: b", "a: b")],
)
def test_environment_values_are_read_as_if_typed(load, monkeypatch, value, expected):
    monkeypatch.setenv("VALUE", value)
    text = "recipe: HERE:echo\nanything:\n  x:\n  - ${oc.env:VALUE}\ntext: /${oc.env:VALUE}\nseed: ${oc.env:UNSET_,3}"
    loader = load(text)
    assert (loader.pipe[0], loader.seed) == ({"anything": {"x": [expected]}, "text": f"/{value}"}, 3)


@pytest.mark.parametrize("text", ["007", "1e5", "no", "12:30", "2024-01-01", "1.10", "1.5", "0x10", "1_000", "猫"])
def test_text_arrives_as_it_was_written(load, text):
    assert load(f"recipe: HERE:echo\ntext: {text}").pipe[0]["text"] == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    loader = load(f"---\r\nrecipe: {HERE}:echo  \r\n\r\ntext: café # note\r\nshuffle: No\r\nseed: '2'".encode(encoding))
    assert (loader.pipe[0]["text"], loader.seed, "shuffle" in str(loader.pipe)) == ("café", 2, False)


def test_a_file_that_is_not_unicode_is_an_error(load):
    with pytest.raises(lp.RecipeError, match=r"my\.yaml: line 2 .*UTF-8"):
        load(f"recipe: {HERE}:echo\ntext: café".encode("cp1252"))


def test_text_pasted_from_a_web_page(load):
    text = "```yaml\nrecipe:\xa0HERE:echo\nanything:\n\xa0\xa0-\xa0a\xa0b\ntext: 'a, “b”' # c: “d”\n```\n"
    assert load(text).pipe[0] == {"anything": ["a\xa0b"], "text": "a, “b”"}


STAGES = "stages:\n- list_files: data\n"
BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("recipe: mochi_latent", ["'mochi_latent'", "Did you mean 'mochi_latents'"]),
        ("recpie: mochi_latents", ["'recpie'", "Did you mean 'recipe'"]),
        ("recipe: mochi_latents\ndatadir: x", ["'datadir'", "Did you mean 'data_dir'"]),
        ("recipe: mochi_latents", ["missing", "'data_dir'"]),
        ("recipe: HERE:countde", ["Did you mean 'counted'"]),
        ("recipe: no_such_module_:x", ["no module 'no_such_module_'"]),
        ("recipe: ./my.py:x", ["package.module:name"]),
        ("recipe: builtins:globals", ["not a Pipe"]),
        ("recipe: x\nstages: []", ["either"]),
        (STAGES + "batchsize: 2", ["'batchsize'", "Did you mean 'batch_size'"]),
        (STAGES + "num_worker: 2", ["Did you mean 'num_workers'"]),
        (STAGES + "batch_size: two", ["batch_size must be a whole number"]),
        (STAGES + "on_error: replce", ["on_error", "Did you mean 'replace'"]),
        (STAGES + "dtype: bflaot16", ["Did you mean 'bfloat16'"]),
        (STAGES + "val_fraction: 0.1", ["needs split"]),
        (STAGES + "- load_troch: path", ["stages[1]", "Did you mean 'load_torch'"]),
        (STAGES + "- load_torch: {feild: path}", ["stages[1]", "'feild'", "Did you mean 'field'"]),
        (STAGES + "- load_torch:\n  field: path", ["stages[1]", "indented"]),
        (STAGES + "- collate\n- sample_latent", ["stages[2]", "Move it before"]),
        (STAGES + "- HERE:tag: {text: a, rat: 1}", ["stages[1]", "Did you mean 'rate'"]),
        (STAGES + "- HERE:tag: {text: a}", ["stages[1]", "missing", "'rate'"]),
        (STAGES + "extra_stages: [HERE:AddTo: {fild: a}]", ["extra_stages[0]", "Did you mean 'field'"]),
        ("stages: [mix: [stages: [list_files: {rot: x}]]]", ["sources[0]: stages[0]", "Did you mean 'root'"]),
        ("stages: [mix: [{stages: [list_files: x], seed: 1}]]", ["sources[0]", "seed is for the whole mix"]),
        ("stages: [shuffle]", ["starts with a source"]),
        ("stages:", ["stages must be a list"]),
        (STAGES + "seed: ${oc.env:UNSET_IN_TESTS}", ["seed", "UNSET_IN_TESTS"]),
        (STAGES + "seed: ${seed}", ["seed"]),
        (STAGES + "seed: ${", ["seed"]),
        (STAGES + "seed: ???", ["seed", "Missing"]),
        (STAGES + "seed: 1\nseed: 2", ["line 4", "'seed'"]),
        ("stages:\n\t- list_files: x", ["line 2", "tabs"]),
        ('recipe: x\ndata_dir: "C:\\data"', ["line 2", "single quotes"]),
        ("stages:\n- list_files:\n    pattern: *.pt", ["line 3", "quotes"]),
        ("recipe: !!python/name:os.getcwd ''", ["line 1"]),
        (STAGES + "- drop: [a, “b”]", ["line 3", "curly quotes"]),
        ("", ["must be a mapping"]),
        ("a: " + "[" * 5000, ["nested"]),
        ("a: &a [*a]", ["nested"]),
        (BOMB, ["items"]),
        ("#" * (1 << 21), []),
    ],
    ids=lambda value: re.sub(r"\W+", " ", str(value))[-30:],
)
def test_errors_name_the_file_the_key_and_the_fix(load, text, parts):
    with pytest.raises(lp.RecipeError) as caught:
        load(text)
    for part in ["my.yaml", *parts]:
        assert part in str(caught.value)


def test_other_sources_of_a_recipe(tmp_path):
    content = {"recipe": f"{HERE}:counted", "count": 5, "shuffle": False}
    touch(tmp_path, "r.json", text=str(content).replace("'", '"').lower())
    nested = OmegaConf.create({"n": 5, "data": content | {"count": "${n}"}}).data
    for source in (content, nested, tmp_path / "r.json"):
        assert ids(lp.load_recipe(source, first=1)) == [1, 2, 3, 4, 5]
    assert len(lp.load_pipe(counted, count=2)) == 2
    with pytest.raises(lp.RecipeError, match=r"none\.yaml: no such file"):
        lp.load_recipe(tmp_path / "none.yaml")


def test_common_options():
    def load(**options):
        return lp.load_recipe(lambda: numbers(20).shuffle().batch(3).select(("id", "noise")), **options)

    def order(**options):
        return torch.cat([batch[0] for batch in load(**options)]).tolist()

    assert order(shuffle=False, limit=5, extra_stages=[AddTo("id")]) == [1, 2, 3, 4, 5]
    assert order() != order(seed=1) and sorted(order()) == list(range(20))
    assert sorted(order(split="train", val_fraction=0.5) + order(split="val", val_fraction=0.5)) == list(range(20))
    assert (len(load()), len(load(batch_size=5)), len(load(batch_size=4, drop_last=True))) == (7, 4, 5)
    _, noise = load(device="meta", dtype={"noise": "float16"}).peek()
    assert (noise.device.type, noise.dtype) == ("meta", torch.float16)
    assert ["pin()" in str(load(device="meta", pin_memory=pin).pipe) for pin in (None, False)] == [True, False]


def test_options_win_over_the_stages_own(tmp_path):
    touch(tmp_path, "a.pt", "b.pt", "b.txt")
    pipe = lp.mix([lp.list_files(tmp_path, "*.pt").pair("path", suffix=".txt", to="text")])
    with pytest.warns(lp.PipeWarning, match="Dropped 1"):
        assert len(lp.load_recipe(lambda: pipe, missing="drop")) == 1
    noise = lp.from_dataset([{"noise": torch.rand(9)}])
    batch = lp.load_recipe(lambda: noise.to_device("cuda", "bf16"), device="cpu", dtype="float64").peek()
    assert batch["noise"].dtype == torch.float64


@pytest.mark.parametrize("collated", [False, True])
def test_dtype_wins_over_a_closing_cast(collated):
    noise = lp.from_dataset([{"noise": torch.rand(9)}])
    pipe = (noise.collate() if collated else noise).cast("float16")
    assert_same(lp.load_recipe(lambda: pipe, dtype="float32").peek(), lp.load_recipe(lambda: noise).peek())


def shifted(sample, by=(0, 0)):
    return sample


@pytest.mark.parametrize(
    ("stage", "advice"),
    [
        ("load_image:\n    field: path\n    size: (32, 32)", "size: Write [32, 32]"),
        ("load_image: {field: path, size: (32, 48)}", "Write [32, 48]"),
        ("load_image: {field: path, size: [(32, 48)]}", "Write [32, 48]"),
        ("load_image:\n    field: path\n    size: ((32,48),(48,32))", "Write [[32, 48], [48, 32]]"),
        ("resize:\n    fields: path\n    size: 8\n    to_range:\n      path: (-1, 1)", "Write [-1, 1]"),
        ("normalize: {field: x, mean: (0.5, 0.4, 0.3)}", "Write [0.5, 0.4, 0.3]"),
        ("drop: ('a',)", "Write ['a']"),
        ("HERE:shifted:\n    by: (1, 2)", "by: Write [1, 2]"),
    ],
)
def test_a_python_tuple_raises_and_shows_the_list_to_write(load, stage, advice):
    with pytest.raises(lp.RecipeError, match=re.escape(advice)):
        load(f"stages:\n- list_files: .\n- {stage}")


def test_a_python_tuple_in_an_override_raises(tmp_path, capsys):
    (tmp_path / "my.yaml").write_text("size: 8\nstages:\n- list_files: .\n- resize: {fields: x, size: '${size}'}")
    assert main(["check", str(tmp_path / "my.yaml"), "size=(32,32)"]) == 2
    assert "Write [32, 32]" in capsys.readouterr().err


def test_text_in_parentheses_is_valid_where_no_list_is(load):
    assert load("recipe: HERE:echo\ntext: (masterpiece, best quality)").peek()["text"] == [
        "(masterpiece, best quality)"
    ]
