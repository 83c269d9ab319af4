"""The pipes of docs/layouts.md, on files that are written as each project writes them."""

import base64
import gzip
import hashlib
import io
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from tests.helpers import assert_same
from tests.servers import http_server
from tests.stages.tools import randn, touch

PAGE = (Path(__file__).parent.parent / "docs/layouts.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def documented(title, old="", new=""):
    code = re.search(rf"^## {title}\n.*?^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]
    assert len([line for line in code.splitlines() if line]) <= 10
    exec(code.replace(old, new), namespace := {"lp": lp})
    return namespace["pipe"]


def assert_gives(pipe, expected, epoch=0):
    """Each of `expected` once, in any order. The first field tells samples apart."""
    loader, found = lp.Loader(pipe.shuffle()), []
    for batch in (loader.batch_at(epoch, step) for step in range(len(loader))):
        found += [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    name = next(iter(expected[0]))
    assert_same(*(sorted(samples, key=lambda x: x[name].flatten()[0]) for samples in (found, expected)))


def torch_bytes(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def test_laion():
    streaming = pytest.importorskip("streaming")
    columns = {"width": "int32", "height": "int32", "caption": "str", "jpg": "bytes", "aesthetic_score": "float64"}
    columns |= dict.fromkeys(["caption_latents", "latents_256", "latents_512"], "bytes")
    expected = []
    for gpu in range(8):
        with streaming.MDSWriter(out=f"laion/{gpu}", columns=columns) as writer:
            for number, (width, height) in enumerate([(511, 900), (512, 512 + gpu), (900, 200)], 3 * gpu):
                own = {"latents": randn(4, 64, 64, seed=number).half(), "text": randn(77, 1024, seed=number).half()}
                row = {"width": width, "height": height, "caption": "a cat", "jpg": b"jpg", "aesthetic_score": 5.0}
                for side, latents in ((256, randn(4, 32, 32).half()), (512, own["latents"])):
                    row[f"latents_{side}"] = latents.numpy().tobytes() if min(width, height) >= side else b""
                writer.write(row | {"caption_latents": own["text"].numpy().tobytes()})
                expected += [own] * bool(row["latents_512"])
    assert_gives(pipe := documented("LAION in MDS"), expected)
    assert not lp.check(pipe, num_workers=0).problems


def test_webdataset(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    expected = []
    Path("shards").mkdir()
    with webdataset.ShardWriter("shards/train-%06d.tar", maxcount=4, verbose=0) as writer:
        for n in range(16):
            own = {"latents": randn(4, 2, 3, seed=n), "mask": randn(1, 2, 3, seed=n), "caption": f"take {n}"}
            members = {"latent.npy": own["latents"].numpy(), "txt": own["caption"], "json": {"aesthetic": 4.5 + n % 3}}
            writer.write({"__key__": f"{n:09}", **members, **({"mask.npy": own["mask"].numpy()} if n > 6 else {})})
            expected += [own if n > 6 else own | {"mask": torch.ones(1, 2, 3)}] * (n % 3 > 0 and n < 12)
    assert_gives(pipe := documented("WebDataset"), expected)
    assert not lp.check(pipe, num_workers=0).problems
    assert_gives(documented("WebDataset", "{000000..000002}", "000001"), expected[2:5])
    with http_server(tmp_path) as server:
        assert_gives(documented("WebDataset", "shards/", f"{server.url}/shards/"), expected)


def test_simpletuner():
    def save(content, name, packed):
        touch(Path("cache"), name)
        Path("cache", name).write_bytes((gzip.compress if packed else bytes)(torch_bytes(content)))

    latents, texts = [], []
    for n in range(6):
        folder, stem, captions = ["", "sub/"][n % 2], f"cat.{n}", [f"an émeu {n} ", f"a bird {n}"][: 1 + n % 2]
        touch(Path("images"), f"{folder}{stem}.png")
        Path(f"images/{folder}{stem}.txt").write_text("\n\n".join(captions) + "\n", "utf-8")
        latents.append(randn(16, 2 + n // 4, 4, seed=n))
        save(latents[-1], f"vae/{folder}{hashlib.sha256(stem.encode()).hexdigest()}.pt", n % 3 == 0)
        texts.append([torch.full((1, 5, 8), 10.0 * n + line) for line in range(len(captions))])
        for caption, text in zip(captions, texts[-1], strict=True):
            content = {"prompt_embeds": text, "pooled_prompt_embeds": text[0, 0], "attention_masks": None}
            save(content, f"text/{hashlib.md5(caption.strip().encode()).hexdigest()}-flux.pt", n % 3 == 1)
    pipe, seen = documented("SimpleTuner"), set()
    for loader in [lp.Loader(pipe)] * 12:
        for batch in loader:
            for z, text, pooled in zip(
                *map(batch.get, ["latents", "prompt_embeds", "pooled_prompt_embeds"]), strict=True
            ):
                n, line = divmod(int(text[0, 0]), 10)
                assert_same([z, text, pooled], [latents[n], texts[n][line][0], texts[n][line][0, 0]])
                seen.add((n, line))
    assert len(seen) == 9 and not lp.check(pipe, num_workers=0).problems


def test_ai_toolkit():
    def save(content, folder, cache, stem, settings):
        digest = base64.urlsafe_b64encode(hashlib.md5(repr(settings).encode()).digest()).decode().replace("=", "")
        touch(Path("images", folder, cache), name := f"{stem}_{digest}.safetensors")
        save_file(content, Path("images", folder, cache, name))
        return digest

    expected, digests = [], []
    for n, (folder, stem) in enumerate([("", "a"), ("", "a_1"), ("", "a_1_b.c"), ("sub", "a"), ("sub", "[x]")]):
        text = {"text_embed": randn(1, 5, 8, seed=n), "pooled_embed": randn(1, 8, seed=n)}
        digests.append(save(text, folder, "_t_e_cache", stem, n))
        for side in (2, 4):
            latent = {"latent": randn(16, side, side, seed=10 * n + side)}
            digests.append(save(latent, folder, "_latent_cache", stem, (n, side)))
            expected.append(latent | {name: x[0] for name, x in text.items()})
    assert any("_" in digest for digest in digests)
    assert_gives(pipe := documented("ai-toolkit"), expected)
    assert not lp.check(pipe, num_workers=0).problems
    save(text, "", "_t_e_cache", "a_1", "edited")
    with pytest.raises(lp.SampleError, match="2 samples have several text files"):
        len(documented("ai-toolkit"))


def test_diffusion_pipe():
    def save(folder, items):
        Path(folder).mkdir(parents=True)
        with closing(sqlite3.connect(f"{folder}/metadata.db")) as db, db:
            db.execute("CREATE TABLE fingerprint(value)")
            db.execute("CREATE TABLE items(shard, shard_index)")
            for number, item in enumerate(items):
                shard, index = divmod(number, 3)
                db.execute(f"CREATE TABLE IF NOT EXISTS shard_{shard}(offset, size)")
                db.execute("INSERT INTO items VALUES(?, ?)", (shard, index))
                with open(f"{folder}/shard_{shard}.bin", "ab") as file:
                    db.execute(f"INSERT INTO shard_{shard} VALUES(?, ?)", (file.tell(), file.write(torch_bytes(item))))

    specs = [[None, f"/data/clip{n}.mp4"] for n in range(5)]
    videos = [{"latents": randn(16, 2, 4, 4, seed=n), "image_spec": specs[n], "mask": None} for n in range(5)]
    owners = [3, 0, 0, 4, 1, 2, 2]
    texts = [{"text_embeddings": randn(5, 8, seed=n), "seq_lens": torch.tensor(n % 5)} for n in range(7)]
    save("bucket/latents", videos)
    save("bucket/text_embeddings_1", [text | {"image_spec": specs[n]} for text, n in zip(texts, owners, strict=True)])
    expected = [text | {"latents": videos[owner]["latents"]} for text, owner in zip(texts, owners, strict=True)]
    assert_gives(pipe := documented("diffusion-pipe"), expected)
    assert not lp.check(pipe, num_workers=0).problems
