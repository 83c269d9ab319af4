import pytest

import latentpipes as lp
from tests.servers import http_server


@pytest.mark.parametrize("on_web", [False, True])
def test_looking_around(on_web, dataset):
    folder = dataset("latent_shards")
    with http_server(folder.parent) as server:
        root = lp.Location(f"{server.url}/{folder.name}/?token=secret" if on_web else f"{folder}/")
        index = root / "dataset_index.json"
        assert (root.name, index.name, str(index.parent)) == (folder.name, "dataset_index.json", str(root))
        assert root.is_dir() and index.is_file() and not root.is_file() and not (root / "other").is_dir()
        assert index.read_json()["total_samples"] == 10 and "secret" not in f"{index} {index!r}"
        shards = root.find("*.safetensors")
        assert shards == sorted(path.name for path in folder.glob("*.safetensors"))
        assert sorted((root / shards[0]).tensor_names("latents*")) == ["latents", "latents_flip"]


@pytest.mark.parametrize("top", ["/", "s3://bucket"])
def test_the_top_is_its_own_parent(top):
    assert str((lp.Location(top) / "videos").parent.parent) == top
