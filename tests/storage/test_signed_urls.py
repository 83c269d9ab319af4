"""Manifests that name each file by a signed URL."""

import pytest
import torch

import latentpipes as lp

QUERY = "sig=hush%2Fword&v=1.0"


@pytest.fixture
def manifest(data, web, tmp_path):
    torch.save({"x": torch.ones(2)}, data / "a b.pt")
    torch.save({"x": torch.ones(3)}, data / "longer.pt")
    (data / "bad.pt").write_bytes(b"junk")
    web.allow = lambda query, headers: query == QUERY

    def read(*names, **options):
        (tmp_path / "list.csv").write_text("file\n" + "".join(f"{web.url}/{name}?{QUERY}\n" for name in names))
        return lp.read_manifest(tmp_path / "list.csv", paths="file", **options)

    return read


def test_the_ending_stands_before_the_query(manifest):
    sample = manifest("a b.pt").probe("file", "x").load_file("file")[0]
    assert (sample["shape"], sample["file"]["x"].tolist()) == ([2], [1, 1])


def test_replay_hides_the_query_after_a_space(manifest, web):
    [key] = lp.Loader(manifest("a b.pt")).keys_at(0, 0)
    assert key.files == {"file": f"{web.url}/a b.pt?***"}


@pytest.mark.parametrize(
    ("names", "function"), [(["bad.pt"], dict), (["a b.pt", "longer.pt"], dict), (["a b.pt"], lambda sample: 1 / 0)]
)
def test_errors_hide_the_query_of_a_key(manifest, names, function):
    with pytest.raises((lp.SampleError, ZeroDivisionError)) as caught:
        lp.Loader(manifest(*names, key="file").load_torch("file").map(lambda x: function(x)).batch(2)).peek()
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert f"{names[0]}?***" in text and "hush" not in text
