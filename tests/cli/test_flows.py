from pathlib import Path

import pytest

from latentpipes.config import yaml_file
from latentpipes.config.flows import read_flows

TRAINER = """
wandb: {entity: "${oc.env:NO_SUCH_VARIABLE}", key: "???", run: "${now:%Y}"}
root: ROOT
training: {batch_size_v2t: 3, batch_size_t2i: 2, learning_rate: 1e-4}
dataset:
  preprocessing: {resolution: 32}
  params:
    num_workers: 1
    pin_memory: True
    persistent_workers: False
    video_speech_dataset:
      llavavid_path: ${root}
      num_frames: 4
      llavavid_max_video_seconds: 0.5
      llavavid_max_samples: 7
      llavavid_skip_configs: [llava_hound]
      llavavid_local_files_only: true
      v2t_sample_method: uniform_sequential
      speech_path: ${oc.env:NO_SUCH_VARIABLE}
"""
FLOWS = """
flows:
  latents: {recipe: repa_moments, data_dir: MOMENTS, batch_size: "${training.batch_size_t2i}"}
"""


@pytest.fixture
def config(cli, dataset):
    text = (TRAINER + FLOWS).replace("ROOT", str(dataset("video_caption"))).replace("[llava_hound]", "[]")
    Path("train.yaml").write_text(text.replace("MOMENTS", str(dataset("repa_moments"))))
    return "config=train.yaml"


def test_v2t_takes_every_key():
    flows = read_flows(yaml_file.parse(TRAINER, "x"), ["all"], {"root": "a${b}", "backend": "decord"})
    assert flows == {
        "v2t": {"recipe": "video_caption", "data_dir": "a${b}", "batch_size": 3, "resolution": 32, "num_workers": 1}
        | {"pin_memory": True, "persistent_workers": False, "num_frames": 4, "max_seconds": 0.5, "limit": 7}
        | {"skip_configs": ["llava_hound"], "sample_method": "uniform_sequential", "backend": "decord"}
        | {"short": "repeat", "background": None, "icc": False, "tone_map": False, "square_pixels": False}
    }


def test_a_trainers_config_runs_unchanged(cli, config):
    ran = cli("run", config, "--flows", "v2t,latents", "--json")
    assert ran.status == 0 and not ran.err
    seen = [(run["name"], run["batch"][0]["shape"], run["samples"]) for run in ran.json["runs"]]
    assert seen == [("v2t", [3, 4, 3, 32, 32], 7), ("latents", [2, 4, 16, 16], 10)]
    ran = cli("run", config, "--flows", "all", "training.batch_size_t2i=5", "limit=6", "--num-workers", 0, "--json")
    assert [(run["name"], run["steps"], run["samples"]) for run in ran.json["runs"]] == [
        ("latents", 2, 6),
        ("v2t", 2, 6),
    ]
    assert cli("check", config, "--flows", "latents", "--num-workers", 0).status == 0


def test_mistakes(cli, config):
    assert "Did you mean 'latents'" in cli("run", config, "--flows", "latent").err
    key = "dataset.params.video_speech_dataset.llavavid_skip_video_patterns"
    assert f"{key}=null" in cli("run", config, f"{key}=[a]").err
    assert "one flow at a time" in cli("check", config).err
    ran = cli("run", config, "--flows", "v2t,latents", "root=lmms-lab/LLaVA-Video-178K")
    assert ran.status == 2 and "give its folder" in ran.err and "samples 10, failures 0" in ran.out
    ran = cli("run", config, "--flows", "v2t", "dataset.params.video_speech_dataset.llavavid_path=null")
    assert "needs dataset.params.video_speech_dataset.llavavid_path" in ran.err
