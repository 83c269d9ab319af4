"""Every recipe uses each data file under its root, knows why it is not needed, or names it."""

import ast
import fnmatch
import io
import random
import re
import shutil
import tarfile
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import latentpipes as lp
from tests.recipes.tools import every_recipe

LITTER = [
    *("README.md", "README.txt", "LICENSE", "License.txt", "SHA256SUMS.txt", "Thumbs.db", "desktop.ini", ".DS_Store"),
    *("._a.png", ".git/objects/a.pt", ".ipynb_checkpoints/a.png", "@eaDir/a.png/THUMB.jpg", "train.py", "run.log"),
]


def write_tar(path):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())


STRAYS = {
    "stray.png": lambda path: Image.new("RGB", (64, 64)).save(path),
    "stray.MP4": lambda path: path.write_bytes(b"\0\0\0\x18ftypmp42"),
    "stray.wav": lambda path: path.write_bytes(b"RIFF\0\0\0\0WAVE"),
    "stray.pt": lambda path: torch.save({"z": torch.ones(2)}, path),
    "stray.npz": lambda path: np.savez(path, z=np.ones(2)),
    "stray.safetensors": lambda path: save_file({"z": torch.ones(2)}, path),
    "stray.tar.gz": write_tar,
    "stray.parquet": lambda path: pq.write_table(pa.table({"z": [1]}), path),
    "stray.txt": lambda path: path.write_text("a kite"),
    "stray.jsonl": lambda path: path.write_text('{"z": 1}\n'),
}
TENSORS = {"stray.pt", "stray.safetensors", "stray.parquet"}  # some layouts have caches in .npz and archives


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("a note")


def keys_of(pipe):
    return pipe.table["__key__"].to_pylist()


def advice(error):
    return ast.literal_eval(re.search(r"ignore=(\[.*\])", str(error))[1])


def accounted_folder(data_dir):
    """A cache in a folder of its own is all that its recipe looks at."""
    return next((data_dir / x for x in (".precomputed", "vae-sd") if (data_dir / x).is_dir()), data_dir)


@every_recipe
def test_a_stray_data_file_gives_the_right_dataset_or_is_named(name, copy_of):
    data_dir, recipe = copy_of(name), getattr(lp.recipes, name)
    right, root = keys_of(recipe(data_dir)), accounted_folder(data_dir)
    beside_samples = max(sorted({x.parent for x in root.rglob("*")}), key=lambda x: len(list(x.iterdir())))
    for folder in dict.fromkeys([root, root / "more", beside_samples]):
        folder.mkdir(exist_ok=True)
        for stray, write in STRAYS.items():
            write(path := folder / stray)
            try:
                pipe = recipe(data_dir)
                found = keys_of(pipe)
                if found != right:  # the recipe took it for a sample
                    assert lp.check(pipe, num_workers=0).problems[0].file == str(path)
                else:
                    assert stray not in TENSORS or folder.name != "more", "tensors in an unknown folder are skipped"
            except lp.PipeError as error:
                assert "stray" in str(error), path
            assert keys_of(recipe(data_dir, ignore=str(path.relative_to(root)))) == right, path
            path.unlink()


@every_recipe
def test_notes_and_litter_stop_nothing(name, copy_of):
    data_dir, recipe = copy_of(name), getattr(lp.recipes, name)
    right = keys_of(recipe(data_dir))
    for folder in {data_dir, *(path for path in data_dir.rglob("*") if path.is_dir())}:
        touch(folder, *LITTER)
    assert keys_of(recipe(data_dir)) == right


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("fastvideo_parquet", ["map_style_cache/file_info.pkl", "sharding_info_1_sp_groups_1_workers/a.pkl", "a.mp4"]),
        ("webdataset_latents", ["00000.parquet", "00000_stats.json"]),
        ("ltx_precomputed", ["dataset.json", "videos/a.mp4", ".precomputed/decoded_videos/a.mp4"]),
        ("cogvideox_cache", ["videos/a.mp4", "images.txt", "cache/prompt_embeddings/old.safetensors"]),
        ("wan_tensors", ["train/video_00000.mp4", "train/removed.mp4.tensors.pth", "test/a.mp4.tensors.pth"]),
    ],
)
def test_what_a_trainer_keeps_beside_its_cache_stops_nothing(name, files, copy_of):
    touch(data_dir := copy_of(name), *files)
    assert len(getattr(lp.recipes, name)(data_dir)) == 10


def test_the_advice_settles_it_and_keeps_every_sample(tmp_path):
    used = ["a/1.pt", "a/2.pt", "b [1]/3.pt"]
    touch(tmp_path, *used, "a/1.wav", "b [1]/3.WAV", "b [1]/x.pth", "old/deep/1.npy", "old/2.png", "other.csv")
    (tmp_path / "list.csv").write_text("\n".join(["file", *used]))
    pipe = lp.read_manifest(tmp_path / "list.csv", paths="file")
    with pytest.raises(lp.RecipeError, match=r"6 data files.*a/1\.wav") as caught:
        len(pipe.account_for(tmp_path))
    assert sorted(advice(caught.value)) == ["*.pth", "*.wav", "old", "other.csv"]
    assert keys_of(pipe.account_for(tmp_path, advice(caught.value))) == used


def test_a_check_reports_the_files_and_its_report_settles_it(tmp_path):
    touch(tmp_path / "data", "a.txt", "b.txt", "c.wav")
    pipe = lp.list_files(tmp_path / "data", "*.txt").account_for(tmp_path / "data")
    report = lp.check(pipe, num_workers=0)
    assert [(x.kind, x.file) for x in report.problems] == [("passed_over", f"{tmp_path}/data/c.wav")]
    report.write(tmp_path / "data/bad.jsonl")
    assert len(pipe.exclude(tmp_path / "data/bad.jsonl")) == 2


def test_ignore_leaves_out_samples_before_their_sidecars_are_missed(copy_of):
    videos = copy_of("mochi_latents")
    shutil.copytree(videos / "part0", videos / "old")
    assert len(lp.recipes.mochi_latents(videos, ignore="old/")) == 10
    assert len(lp.recipes.mochi_latents(videos, ignore=["old", "part1/*_0000[13].latent.pt"])) == 8
    assert len(lp.recipes.wan_tensors(copy_of("wan_tensors", "wan"), ignore="*00003*")) == 9


def test_a_file_is_used_in_any_spelling_of_its_path(tmp_path):
    root = tmp_path / "data"
    touch(root, "a.pt", "sub/b.pt", "c.pt", unicodedata.normalize("NFD", "é.pt"), "d.pt", "d.pt.gz")
    (tmp_path / "link").symlink_to(root)
    (root / "latest.pt").symlink_to("a.pt")
    names = ["./a.pt", "sub/../sub//b.pt", f"{tmp_path}/link/c.pt", "é.pt", f"{root}/d.pt"]
    assert len(lp.from_table({"file": names}, paths="file", root=root).account_for(root)) == 5


def test_data_beside_the_folders_of_splits_is_named(tmp_path):
    for folder in ("train", "test", "tram"):
        lp.synthesize("image_caption", tmp_path / folder, 2)
    options = {"data_dir": tmp_path, "split": "train"}
    with pytest.raises(lp.RecipeError, match="tram/") as caught:
        len(lp.load_pipe("image_caption", **options))
    assert len(lp.load_pipe("image_caption", ignore=[*advice(caught.value), "train/images/00001.jpg"], **options)) == 1


def test_patterns_match_as_fnmatch_does(tmp_path):
    rng, names = random.Random(0), [f"{a}/{b}" for a in ("a", "b-", "[a]", "é+") for b in ("a", "ab", "b/a", "!^")]
    touch(tmp_path, *names)
    for _ in range(300):
        pattern = "".join(rng.choices(["a", "b", "?", "*", "/a", "[ab]", "[!a]", "[a-c]", "[", "-", "é+", "[[]"], k=3))
        pattern = pattern.replace("**", "*")
        kept = [x for x in names if not (f"{x}/".startswith(f"{pattern}/") or fnmatch.fnmatch(f"{x}/", f"{pattern}/*"))]
        assert lp.Location(tmp_path, pattern).find("**") == sorted(kept), pattern


@pytest.mark.parametrize("is_clean", [True, False])
def test_the_report_of_a_check_stops_nothing(copy_of, is_clean):
    root = copy_of("image_caption")
    if not is_clean:
        next(root.rglob("*.jpg")).write_bytes(next(root.rglob("*.jpg")).read_bytes()[:-200])
    before = lp.load_recipe("image_caption", data_dir=root, batch_size=1)
    state = before.state_dict()
    lp.check("image_caption", data_dir=root, num_workers=0).write(root / "bad.jsonl")
    assert ((root / "bad.jsonl").read_text() == "") == is_clean
    after = lp.load_recipe("image_caption", data_dir=root, batch_size=1)
    after.load_state_dict(state)
    assert len(after) == len(before)


@pytest.mark.parametrize("name", ["cogvideox_cache", "ltx_precomputed"])
def test_a_file_is_shared_only_on_request(name, copy_of):
    root, recipe = copy_of(name), getattr(lp.recipes, name)
    count = len(recipe(root))
    if name == "cogvideox_cache":
        for file, prefix in {"videos.txt": "other/", "prompts.txt": ""}.items():
            lines = (root / file).read_text().splitlines()
            (root / file).write_text("\n".join([*lines, prefix + lines[0]]))
        count += 1
    else:
        latents, texts = root / ".precomputed/latents", root / ".precomputed/conditions"
        shutil.copy(next(texts.rglob("*.pt")), texts / "condition_0.pt")
        for folder in "ab":
            (latents / folder).mkdir()
            shutil.copy(next(latents.rglob("clip*.pt")), latents / folder / "latent_0.pt")
        count += 2
    with pytest.raises(lp.SampleError, match="both"):
        len(recipe(root))
    assert len(recipe(root, allow_shared=True)) == count
