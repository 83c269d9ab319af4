"""Sources with many samples a file, the stages over pixels, and `probe`."""

import io
import os
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save, save_file

import latentpipes as lp
from latentpipes.formats.video.writer import write_clip
from tests.formats.clips import numbered, numbers
from tests.helpers import assert_same
from tests.stages.tools import column, manifest, metered, randn, saved, touch, whole

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def encoded(write, *content):
    write(*content, buffer := io.BytesIO())
    return buffer.getvalue()


def npy(array):
    return encoded(lambda out: np.save(out, array))


def png(pixels):
    return encoded(lambda out: Image.fromarray(pixels).save(out, "PNG"))


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def shard(root, name, count, metadata=None, **more):
    tensors = {"x": randn(count, 2, 6, seed=count), "n": torch.arange(count)} | more
    save_file(tensors, root / f"{name}.safetensors", metadata)
    return tensors


def test_safetensors_rows(tmp_path):
    a, _, c = shard(tmp_path, "a", 3), shard(tmp_path, "b", 0), shard(tmp_path, "c", 5, {"used": "2"})
    rows = lp.safetensors_rows(tmp_path, length_key="used", to="file")
    assert_same(whole(rows.load_safetensors("file"))["x"], torch.cat([a["x"], c["x"][:2]]))
    assert column(rows.probe("file", "x"), "shape") == [[2, 6]] * 5
    sliced = lp.safetensors_rows(tmp_path, files=["c.safetensors"]).load_safetensors(
        "shard", {"y": "x"}, slice={"dim": 1, "length": 2, "start": -2}
    )
    assert_same(whole(sliced)["y"], c["x"][..., -2:])
    assert len(rows.expect("index.json", 4, slack=1, shards=3)) == 5
    for arguments in ({"samples": 6}, {"samples": 4}, {"shards": 4}):
        with pytest.raises(lp.SampleError, match=r"index\.json: it lists"):
            len(rows.expect("index.json", **arguments))


@pytest.mark.parametrize(
    ("odd", "arguments", "cause"),
    [
        ({"extra": randn(2)}, {}, "other shards have"),
        ({"n": randn(3)}, {}, "one number of rows"),
        ({"n": randn()}, {}, "one number of rows"),
        ({"metadata": {"used": "3"}}, {"length_key": "used"}, "used=3, but it has 2 rows"),
        ({}, {"keys": "xx", "pattern": "c*"}, "Did you mean 'x'"),
    ],
)
def test_an_odd_shard_is_named_at_start(tmp_path, odd, arguments, cause):
    shard(tmp_path, "a", 2), shard(tmp_path, "b", 2), shard(tmp_path, "c", 2, **odd)
    with pytest.raises(lp.SampleError, match=rf"c\.safetensors: .*{cause}"):
        len(lp.safetensors_rows(tmp_path, **arguments))


def test_a_tensor_may_be_named_row(tmp_path):
    tensors = shard(tmp_path, "a", 3, row=torch.arange(3).flip(0))
    assert_same(
        whole(lp.safetensors_rows(tmp_path).load_safetensors("shard", ["row", "x", "n"]).drop("shard")), tensors
    )


def test_tar_rows(tmp_path):
    def members(name, n):
        data = {"npy": npy(randn(n + 1).numpy()), "latent.pth": encoded(torch.save, {"z": randn(2, seed=n)})}
        data |= {"safetensors": save({"t": randn(3)}), "TXT": b" a cat\n", "cls": b"%d" % n, "json": b'{"n": %d}' % n}
        return {f"{name}.{ending}": content for ending, content in (data | {"png": png(PIXELS)}).items()}

    write_tar(tmp_path / "0.tar", members("./a b", 0) | {"._a b.npy": b"", "README": b""} | members("d.1/a", 1))
    write_tar(tmp_path / "1.tar", members("a b", 2))
    pipe = lp.tar_rows(tmp_path).probe("npy").load_file(["npy", "*.pth", "safetensors", "txt", "cls", "json", "png"])
    expected = {"npy": randn(2), "latent.pth": {"z": randn(2, seed=1)}, "safetensors": {"t": randn(3)}, "txt": "a cat"}
    expected |= {"cls": 1, "json": {"n": 1}, "png": torch.from_numpy(PIXELS).permute(2, 0, 1), "shape": [2]}
    assert_same(pipe[1], expected)
    assert column(pipe, "cls") == [0, 1, 2]
    write_tar(tmp_path / "2.tar", {"lone.cls": b"3"})
    with pytest.raises(lp.SampleError, match=r"2\.tar::lone\.txt: .*missing"):
        len(lp.tar_rows(tmp_path, members=["cls", "txt"]))
    with pytest.warns(lp.PipeWarning, match="Dropped 1 of 4"):
        assert len(lp.tar_rows(tmp_path, members=["cls", "txt"], missing="drop")) == 3
    with pytest.raises(lp.RecipeError, match="Did you mean 'npy'"):
        len(lp.tar_rows(tmp_path, members=["npz"]))


def half(n):
    return randn(2, 3 + n % 2, seed=n, dtype=torch.bfloat16)


@pytest.fixture(scope="module", params=[None, "zstd"])
def mds(request, tmp_path_factory):
    streaming = pytest.importorskip("streaming")
    root = tmp_path_factory.mktemp("mds")
    columns = {"bits": "ndarray", "raw": "bytes", "dims": "json", "name": "str", "image": "png", "file": "bytes"}
    with streaming.MDSWriter(out=str(root), columns=columns, compression=request.param, size_limit=12_000) as writer:
        for n in range(5):
            bits = half(n).view(torch.uint16).numpy()
            row = {"bits": bits, "raw": bits.tobytes(), "dims": bits.shape, "name": f"s{n}"}
            writer.write(row | {"image": Image.fromarray(PIXELS), "file": png(PIXELS)})
    assert len(os.listdir(root)) > 2
    return root


def test_load_mds_and_its_views(mds):
    rows, halves = lp.mds_rows(mds), [half(n) for n in range(5)]
    for shape in ("dims", [2, -1]):
        pipe = rows.load_mds(view={"bits": "bf16", "raw": "bf16"}, shape={"raw": shape}).load_image("file")
        batch = whole(pipe.collate({"bits": "list", "raw": "list"}))
        assert_same([batch["bits"], batch["raw"], batch["name"][4]], [halves, halves, "s4"])
        assert_same([batch["image"][0], batch["file"][3]], [torch.from_numpy(PIXELS).permute(2, 0, 1)] * 2)
    assert rows.load_mds(columns={"x": "raw"})[1]["x"] == halves[1].view(torch.uint16).numpy().tobytes()
    assert set(rows.load_mds(columns="*i*s")[0]) == {"shard", "row", "bits", "dims"}
    for wrong, message in [
        (rows.load_mds(view={"raw": "bf16"}, shape={"raw": [5]}), "12 bytes of 'raw'.*bfloat16"),
        (rows.load_mds(view={"name": "bf16"}), "'name'.*view"),
        (rows.load_mds(columns="bts"), "Did you mean 'bits'"),
        (rows.load_mds("row"), "shard column of mds_rows"),
    ]:
        with pytest.raises(lp.PipeError, match=message):
            wrong[0]


def test_probe_mds_rows_and_their_partners(mds, tmp_path):
    for n in range(5):
        np.save(tmp_path / f"{n}.npy", np.zeros(n))
    pipe = lp.mds_rows(mds).filter({"row": {"ne": 1}}).pair("row", root=tmp_path, suffix=".npy", to="other")
    pipe = pipe.probe("shard", "bits").probe("other", to=["length"]).load_mds(columns="bits")
    assert all(x["shape"] == list(x["bits"].shape) and x["length"] == x["row"] for x in pipe) and len(pipe) > 2


WRITERS = {
    "pt": lambda path, h: torch.save({"x": [torch.zeros(h, 32)], "n": 1}, path),
    "safetensors": lambda path, h: save_file({"x": torch.zeros(h, 32)}, path),
    "npy": lambda path, h: np.save(path, np.zeros((h, 32), ">f4")),
    "npz": lambda path, h: np.savez_compressed(path, x=np.zeros((h, 32))),
    "png": lambda path, h: Image.new("L", (32, h)).save(path),
    "mp4": lambda path, h: write_clip(path, np.zeros((3, h, 32, 3), np.uint8)),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_probe_is_cached_and_refreshed(tmp_path, ending):
    def heights():
        shapes = column(lp.list_files(tmp_path).probe("path"), "shape")
        assert all(shape[:-2] == [3] * (ending == "mp4") and shape[-1] == 32 for shape in shapes)
        return [shape[-2] for shape in shapes]

    for name, height in [("a", 16), ("b", 32)]:
        WRITERS[ending](tmp_path / f"{name}.{ending}", height)
    assert heights() == [16, 32]
    status = (first := tmp_path / f"a.{ending}").stat()
    first.write_bytes(bytes(status.st_size))  # unreadable, but with its old size and time
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert heights() == [16, 32]
    WRITERS[ending](first, 48)
    assert heights() == [48, 32] and len(os.listdir(tmp_path)) == 2


def test_probe_s_arguments_and_errors(tmp_path):
    files = saved(tmp_path / "data", [{"x": torch.zeros(3, 90, 160), "y": torch.zeros(1 << 20)}] * 2)
    with metered() as read:
        sample = files.probe("path", "x", to=["c", "h", "w"], size=[(64, 64), (48, 80)]).drop("path")[0]
    assert sample == {"c": 3, "h": 48, "w": 80} and read.bytes < 5000
    assert len(files.probe("path", "y").filter({"shape": str(1 << 20)})) == 2
    with pytest.raises(lp.SampleError, match="does not fit"):
        len(files.probe("path", "x", to=["h", "w"]))
    touch(tmp_path / "data", "001.safetensors")
    with pytest.raises(lp.SampleError, match=r"(?s)2 samples cannot be probed.*Name it with `key`.*001.*empty"):
        len(files.probe("path"))
    with pytest.raises(lp.RecipeError, match="inside the dataset"):
        len(lp.list_files(tmp_path / "data", cache_dir=tmp_path / "data/cache").probe("path"))
    pickled = saved(tmp_path / "pickled", [{"x": np.zeros(4)}], "pt")
    assert column(pickled.probe("path", "x", allow_pickle=True), "shape") == [[4]]


def test_images(tmp_path):
    (tmp_path / "a.png").write_bytes(png(PIXELS))
    files = manifest(tmp_path, "file,n\na.png,1\na.png,2\n", paths="file")
    expected = torch.from_numpy(np.array(Image.fromarray(PIXELS).resize((12, 8), Image.BICUBIC))).permute(2, 0, 1)
    assert_same(files.load_image("file", to="x", size=(8, 12))[0]["x"], expected)
    assert_same(files.load_image("file").resize("file", [(9, 9), (8, 12)])[0]["file"], expected)
    assert files.load_image("file").resize("file", 8, "cover")[0]["file"].shape == (3, 8, 8)
    inverted = files.load_image("file", size=[8, 12]).map(lambda x: x.bitwise_not_(), "file")
    assert_same(whole(inverted)["file"], torch.stack([~expected] * 2))


def test_frames(tmp_path):
    write_clip(tmp_path / "a.mp4", numbered(24), fps=12)

    def frames(*args, seed=0, **kwargs):
        pipe = lp.list_files(tmp_path).decode_frames("path", *args, to="video", **kwargs)
        return numbers(lp.Loader(pipe, seed=seed).peek()["video"][0])

    assert frames(3) == [0, 11, 23] and frames(3, method="stride", size=(32, 64)) == [0, 8, 16]
    assert frames(indices=[0]) == [0] and frames(2, max_seconds=1) == [0, 11]
    clips = [frames(2, method="clip", seed=seed) for seed in (0, 0, 1, 2, 3)]
    assert clips[0] == clips[1] and len(set(map(tuple, clips))) > 1 and all(b == a + 1 for a, b in clips)
