"""Names in a dataset stay text, and YAML from a URL does nothing dangerous without consent."""

import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import latentpipes as lp
from tests.servers import http_server

NAMES = ["a\\${oc.env:HOME}", "${x}\\\\${y}\\", "a\n  - take: 1 # b", "it's, “b”: \xa0\u2028 $(c)", "caf\udce9 😀"]
ROWS = "stages:\n  - from_table: {rows: {n: [1]}}\n"
NEED_CONSENT = [
    "recipe: os:makedirs\nname: ran",
    "a: os\nrecipe: '${a}:makedirs'\nname: ran",
    ROWS + "  - 'builtins:dict'",
    ROWS + "  - map: 'builtins:dict'",
    ROWS + "  - filter: 'builtins:bool'",
    ROWS + "  - derive: {to: m, fn: 'builtins:len'}",
    ROWS + "extra_stages: ['builtins:dict']",
    "stages: [from_table: 'os:getcwd']",
    "stages: [from_dataset: 'os:getcwd']",
    "stages: [mix: {sources: [{recipe: 'os:getcwd'}]}]",
    ROWS + "  - load_file: {fields: n, allow_pickle: 'yes'}",
    "recipe: mochi_latents\ndata_dir: ${oc.env:HOME}",
    "a: env\nrecipe: mochi_latents\ndata_dir: \\\\${oc.${a}:HOME}",
    ROWS + "  - filter: {where: {n: '${storage_options.token}'}}",
    ROWS + "storage_options: {hf: {endpoint: 'http://127.0.0.1'}}",
]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with http_server(tmp_path) as server:

        def write(text):
            (tmp_path / "pipe.yaml").write_text(text)
            return f"{server.url}/pipe.yaml"

        yield write


@pytest.mark.parametrize("name", NAMES)
def test_what_inspect_prints_for_a_recipe_names_the_folder(cli, tmp_path, name):
    lp.synthesize("wan_tensors", tmp_path / "plain", samples=2)
    root = (tmp_path / "plain").rename(tmp_path / name)
    [command] = [line for line in cli("inspect", root).out.splitlines() if line.startswith("  latentpipes run")]
    assert cli(*shlex.split(command)[1:]).status == 0
    for words in (["inspect", root], ["recipes", "wan_tensors", f"data_dir={root}"]):
        (tmp_path / "pipe.yaml").write_text(cli(*words, "--yaml").out)
        assert len(lp.load_pipe("pipe.yaml")) == 2
    (tmp_path / "pipe.yaml").write_text("recipe: wan_tensors\ndata_dir: ${root}")
    assert len(lp.load_pipe("pipe.yaml", root=root)) == 2


def test_names_of_columns_and_splits_stay_text(cli, tmp_path):
    table = pa.table({name: [b"1", b"2", b"3", b"4"] for name in NAMES[:-1]})
    for split in ("train", NAMES[2]):
        (tmp_path / "data" / split).mkdir(parents=True)
        pq.write_table(table, tmp_path / "data" / split / "part.parquet")
    (tmp_path / "data/dataset_dict.json").write_text("{}")
    (tmp_path / "pipe.yaml").write_text(cli("inspect", "data", "--yaml").out)
    assert lp.load_pipe("pipe.yaml")[0] == table.to_pylist()[0]


@pytest.mark.parametrize("manifest", [False, True])
def test_inspect_takes_the_encoding_of_text(cli, tmp_path, manifest):
    (root := tmp_path / "data").mkdir()
    for number in range(5):
        np.save(root / f"s{number}.npy", np.ones(3))
        if not manifest:
            (root / f"s{number}.txt").write_text("un café", "cp1252")
    if manifest:
        (root / "m.csv").write_text("file,caption\n" + "".join(f"s{n}.npy,un café\n" for n in range(5)), "cp1252")
    ran = cli("inspect", "data", "--yaml")
    assert ran.status == 1 and "--encoding" in ran.err
    (tmp_path / "pipe.yaml").write_text(cli("inspect", "data", "--yaml", "--encoding", "cp1252").out)
    assert "un café" in [value for value in lp.load_pipe("pipe.yaml")[0].values() if isinstance(value, str)]


def test_a_folder_is_found_however_its_accents_are_encoded(tmp_path):
    lp.synthesize("wan_tensors", tmp_path / "caf\xe9", samples=2)
    assert len(lp.load_pipe("wan_tensors", data_dir=tmp_path / "cafe\u0301")) == 2


@pytest.mark.parametrize("text", NEED_CONSENT)
def test_yaml_from_a_url_needs_consent(cli, publish, tmp_path, text):
    with pytest.raises(lp.RecipeError, match=r"pipe\.yaml.*trust_remote_code=True"):
        lp.load_pipe(publish(text))
    assert "--trust-remote-code" in cli("run", publish(text)).err
    assert not (tmp_path / "ran").exists()


def test_the_file_cannot_consent(publish, tmp_path):
    with pytest.raises(lp.RecipeError, match="trust_remote_code"):
        lp.load_pipe(publish(f"{NEED_CONSENT[0]}\ntrust_remote_code: true"))
    assert not (tmp_path / "ran").exists()


def test_consent_and_local_files_may_import(cli, publish):
    url = publish(ROWS + "  - map: '${oc.env:UNSET_VARIABLE,builtins}:dict'")
    assert lp.load_pipe(url, trust_remote_code=True)[0] == lp.load_pipe("pipe.yaml")[0] == {"n": 1}
    assert lp.check(url, trust_remote_code=True, num_workers=0).ok
    assert cli("run", url, "--trust-remote-code").status == cli("recipes", url, "--trust-remote-code").status == 0


def test_built_in_names_and_overrides_need_no_consent(cli, publish):
    url = publish(ROWS + "size: 1\nbatch_size: ${size}\nseed: ${oc.env:SEED}\nstorage_options: {s3: {anon: true}}")
    assert lp.load_pipe(url, extra_stages=["copy:copy"], seed=1)[0] == {"n": 1}
    assert cli("run", url, "seed=1", "extra_stages=[copy:copy]", "storage_options.token=dummy").status == 0


def test_encoders_and_flows_need_consent(cli, publish, tmp_path):
    url = publish(ROWS + "precompute: {encoder: 'builtins:dict', output: out, version: a}")
    assert "--trust-remote-code" in cli("precompute", url).err
    url = publish("flows: {a: {recipe: 'os:makedirs', name: ran}}")
    assert "--trust-remote-code" in cli("run", url).err
    url = publish("allow_pickle: false\nflows: {a: {recipe: diffsynth_cache, data_dir: ., allow_pickle: true}}")
    assert "--trust-remote-code" in cli("run", url, "allow_pickle=false").err
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()


def test_yaml_from_a_url_cannot_choose_who_gets_credentials(publish, tmp_path):
    (tmp_path / "m.csv").write_text("n,m\n1,2\n")
    with http_server(tmp_path) as other:
        url = publish(f"stages: [read_manifest: '{other.url}/m.csv']")
        assert len(lp.load_pipe(url, storage_options={"headers": {"Authorization": "dummy"}})) == 1
    assert other.requests and "dummy" not in str(other.requests)
