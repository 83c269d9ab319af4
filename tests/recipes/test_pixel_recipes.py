"""i2v_flow and video_caption."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import latentpipes as lp
from tests.helpers import assert_same
from tests.plain import I2vFlow, VideoCaption
from tests.recipes.test_against_plain import assert_close_frames
from tests.recipes.tools import plain_batch, whole

SIZE = {"max_num_frames": 9, "height": 20, "width": 12}


@pytest.fixture
def flow(copy_of):
    root = copy_of("i2v_flow")
    (root / "video_latent/49x480x720").rename(root / "video_latent/9x20x12")
    return root


def test_first_frames_of_any_size_and_mode(flow):
    random = np.random.default_rng(0)
    modes = ["L", "LA", "P", "RGBA", "1", "RGB"]
    for number, (path, mode) in enumerate(zip(sorted(flow.glob("first_frames/*")), modes, strict=False)):
        Image.fromarray(random.integers(256, size=(5 + 9 * number, 31, 4), dtype=np.uint8)).convert(mode).save(path)
    assert_same(whole("i2v_flow", flow, **SIZE), plain_batch(I2vFlow(flow, **SIZE)))


def test_trainer_keys(flow):
    expected = plain_batch(I2vFlow(flow, **SIZE))
    expected |= {"images": expected.pop("image"), "encoded_videos": expected.pop("encoded_video")}
    assert_same(whole("i2v_flow", flow, trainer_keys=True, **SIZE), expected)


def test_the_revised_files_come_first_and_two_prompt_folders_are_asked_about(flow):
    lines = (flow / "metadata.jsonl").read_text().splitlines()
    (flow / "metadata_revised.jsonl").write_text("\n".join([lines[7], lines[2], lines[7]]))
    revised = (flow / "prompt_embeddings").rename(flow / "prompt_embeddings_revised")
    expected = plain_batch(I2vFlow(flow, **SIZE))
    assert len(expected["image"]) == 3
    assert_same(whole("i2v_flow", flow, **SIZE), expected)
    (flow / "prompt_embeddings").mkdir()
    with pytest.raises(lp.RecipeError, match=r"both.*prompt_dir"):
        whole("i2v_flow", flow, **SIZE)
    for prompt_dir in (revised.name, revised):
        assert_same(whole("i2v_flow", flow, prompt_dir=prompt_dir, **SIZE), expected)


def test_a_size_that_was_not_encoded_names_its_folder(flow):
    with pytest.raises(lp.PipeError, match="video_latent/49x480x720"):
        lp.load_recipe("i2v_flow", data_dir=flow)


def write_ramp(path, frames):
    """Ten frames a second, and frame n has the brightness 10n."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, options={"crf": "0"}, width=32, height=48)
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 32, 3), 10 * number, np.uint8))))
        container.mux(stream.encode())


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """A clip of 23 frames, and one of 3."""
    root = tmp_path_factory.mktemp("ramps")
    write_ramp(root / "video/long.mp4", 23)
    write_ramp(root / "video/short.mp4", 3)
    (root / "OpenVid-1M.csv").write_text('video,caption,fps\nlong.mp4,"a, ""b""\nc",10\nshort.mp4,007,10\n')
    return root


def frames_in(batch):
    return ((batch["video"].mean((2, 3, 4)) + 1) * 12.75).round().int().tolist()


UNIFORM = [[0, 5, 11, 16, 22], [0, 0, 1, 1, 2]]


@pytest.mark.parametrize("backend", ["av", "decord"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, UNIFORM),
        *[({"sample_method": name}, UNIFORM) for name in ("uniform_sequential", "uniform-sequential", "sequential")],
        ({"sample_method": "stride", "short": "repeat"}, [[0, 4, 8, 12, 16], [0, 1, 2, 2, 2]]),
        ({"max_seconds": 1}, [[0, 2, 4, 6, 9], UNIFORM[1]]),
    ],
    ids=str,
)
def test_frames(options, expected, backend, ramps):
    batch = whole("video_caption", ramps, num_frames=5, resolution=8, backend=backend, **options)
    assert batch["video"].shape == (2, 5, 3, 8, 8) and frames_in(batch) == expected
    assert batch["captions"] == ['a, "b"\nc', "007"]


@pytest.mark.parametrize("method", ["random", "clip"])
def test_frames_at_random(method, ramps):
    pipe = lp.recipes.video_caption(ramps, num_frames=5, resolution=8, sample_method=method, short="repeat")
    loader = lp.Loader(pipe.batch(2))
    epochs = [frames_in(batch) for _ in range(8) for batch in loader]
    for long, short in epochs:
        assert long == (sorted(set(long)) if method == "random" else list(range(long[0], long[0] + 5)))
        assert short == (sorted(short) if method == "random" else [0, 1, 2, 2, 2]) and set(short) == {0, 1, 2}
    assert len({tuple(long) for long, _ in epochs}) > 3


def test_the_manifest_and_its_columns_can_be_named(ramps, tmp_path):
    root = shutil.copytree(ramps, tmp_path / "data")
    (root / "more.csv").write_text("Clip.Path,Long Text\nshort.mp4,a\nvideo/long.mp4,\nshort.mp4,b\n")
    with pytest.raises(lp.RecipeError, match=r"OpenVid-1M\.csv, more\.csv.*manifest"):
        whole("video_caption", root)
    columns = {"video_column": "Clip.Path", "caption_column": "Long Text"}
    batch = whole("video_caption", root, manifest="more.csv", num_frames=2, resolution=8, **columns)
    assert frames_in(batch) == [[0, 2], [0, 22], [0, 2]] and batch["captions"] == ["a", "", "b"]


@pytest.fixture
def llava(dataset, tmp_path):
    """One name stands for another clip in each config, and one clip lies under the root."""
    clips = sorted(dataset("video_caption").glob("video/*"))
    for clip, place in zip(clips, ["0_30_s/source/a.mp4", "30_60_s/source/a.mp4", "source/b.mp4"], strict=False):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, tmp_path / place)
    for manifest, videos in {"0_30_s/cap": "ab", "0_30_s/qa": "aa", "30_60_s/cap": "a"}.items():
        turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": manifest}]
        rows = [{"id": n, "conversations": turns * (n + 1), "video": f"source/{v}.mp4"} for n, v in enumerate(videos)]
        (tmp_path / f"{manifest}_processed.json").write_text(json.dumps(rows))
    return tmp_path


def test_llava_video(llava):
    batch, expected = whole("video_caption", llava, resolution=32), plain_batch(VideoCaption(llava, resolution=32))
    assert_close_frames(batch["video"], expected["video"])
    assert batch["captions"] == expected["captions"]
    for options in ({"skip_configs": ["0_30_s"]}, {"manifest": "30_60_s/*_processed.json"}):
        assert_same(whole("video_caption", llava, resolution=32, **options), {k: v[4:] for k, v in batch.items()})
    assert torch.equal(whole("video_caption", llava / "30_60_s", resolution=32)["video"], batch["video"][4:])


def test_skip_configs_that_do_not_fit(llava):
    with pytest.raises(lp.RecipeError, match="names 0_30s, but the configs are 0_30_s, 30_60_s"):
        lp.recipes.video_caption(llava, skip_configs=["0_30s"])
    with pytest.raises(lp.RecipeError, match="every config"):
        lp.recipes.video_caption(llava, skip_configs=["0_30_s", "30_60_s"])
    with pytest.raises(lp.RecipeError, match=r"manifest.*skip_configs"):
        lp.recipes.video_caption(llava, manifest="*/*_processed.json", skip_configs=["0_30_s"])


def test_a_hub_id_asks_for_a_folder():
    with pytest.raises(lp.RecipeError, match=r"Hub.*folder"):
        lp.load_recipe("video_caption", data_dir="lmms-lab/LLaVA-Video-178K")


def test_a_split_keeps_the_scenes_of_a_video_together(tmp_path):
    names = [f"{video}-Scene-00{scene}.mp4" for video in "abcdefgh" for scene in range(4)]
    (tmp_path / "clips.csv").write_text("video,caption\n" + "".join(f"{name},{name[0]}\n" for name in names))
    for name in names:
        (tmp_path / name).touch()
    pipe = lp.recipes.video_caption(tmp_path)
    train, val = (set(pipe.split(side, 0.5).table["caption"].to_pylist()) for side in ("train", "val"))
    assert train and val and not train & val
