"""Seeded damage to a file of each kind that we parse gives a result or one of our own errors, never anything else.

pytest runs a few hundred mutations. For more, or for one again:

    python -m tests.test_mutations 100000
    python -m tests.test_mutations 1 --first 4711

A mutation's number is its seed, and also picks the file.
"""

import argparse
import collections
import contextlib
import csv
import decimal
import faulthandler
import io
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

import latentpipes as lp
from latentpipes.formats.video.writer import write_clip
from latentpipes.synth import synthesize
from tests.formats.clips import encode, numbered

MEMORY = 3 << 30  # bytes of address space, above what the imports took
SECONDS = 10  # of processor time for one mutation
COUNT = 600

WORDS = [b"null", b"true", b"[]", b"{}", b'""', b"-1", b"0", b"1e999", b"0.5", b"NaN", b"[[1]]", b'"\\ud800"']
NUMBERS = [0, 1, 127, 128, 255, 0x7FFF, 0xFFFF, 10**8, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1]


def mutate(good, rng):
    data = bytearray(good)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        if not data:
            break
        near = rng.randrange(min(len(data), 256))  # headers lie at either end
        at = rng.choice([near, len(data) - 1 - near, rng.randrange(len(data)), rng.randrange(len(data))])
        length, other = rng.choice([1, 2, 4, 8, 30]), rng.randrange(len(data))
        match rng.randrange(10):
            case 0 | 1 | 2:
                data[at] ^= 1 << rng.randrange(8)
            case 3:
                data[at] = rng.randrange(256)
            case 4:
                number = rng.choice(NUMBERS) % 256**length
                data[at : at + length] = number.to_bytes(length, rng.choice(["little", "big"]))
            case 5:
                del data[at : rng.choice([at + length, None])]
            case 6:
                data[at : at + rng.choice([0, length])] = data[other : other + length]
            case 7:
                data[at:at] = rng.randbytes(length)
            case _:  # another value in the place of one, so that text stays well formed
                if values := list(re.finditer(rb'"[^"\n]*"|[\w.]+', data)):
                    start, end = rng.choice(values).span()
                    values.clear()  # they hold on to the buffer
                    data[start:end] = rng.choice([*WORDS, *(b"%d" % number for number in NUMBERS)])
    return bytes(data)


def use(pipe):
    """The first and the last sample. What is allocated for a table of many rows shows here too."""
    if count := len(pipe):
        pipe[0], pipe[count - 1]


def files(path):
    return lp.list_files(path.parent, path.name)


def loaded_and_probed(load, key=None):
    def parse(path):
        with contextlib.suppress(lp.PipeError):
            len(files(path).probe("path", key))
        use(load(files(path)))

    return parse


def tensor_files(place):
    x = torch.arange(12.0).view(3, 4)
    plain = {"x": x, "views": [x.t()[1:], x[0].expand(2, 4)], "half": x.bfloat16(), "text": "a", "size": x.shape}
    special = {"x": x.to_sparse(), "csr": x.to_sparse_csr(), "q": torch.quantize_per_tensor(x, 0.5, 1, torch.qint8)}
    load = loaded_and_probed(lambda pipe: pipe.load_torch("path"), "x")
    for name, content in [("plain", plain), ("special", special)]:
        torch.save(content, path := place(f"{name}.pt"))
        yield path, load
        torch.save(content, old := place(f"old_{name}.pt"), _use_new_zipfile_serialization=False)
        yield old, load
    with (
        zipfile.ZipFile(path) as source,
        zipfile.ZipFile(path := place("deflated.pt"), "w", zipfile.ZIP_DEFLATED) as out,
    ):
        for name in source.namelist():
            out.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    yield path, load

    save_file({"x": x, "ids": torch.arange(3), "none": torch.zeros(3, 0)}, path := place("a.safetensors"), {"n": "3"})
    yield path, loaded_and_probed(lambda pipe: pipe.load_safetensors("path"), "x")
    shutil.copy(path, path := place("rows.safetensors"))
    yield path, lambda path: use(lp.safetensors_rows(path.parent, length_key="n").load_safetensors("shard"))

    load = loaded_and_probed(lambda pipe: pipe.load_numpy("path"))
    for name, array in [("numbers", x.numpy().T), ("big", x.numpy().astype(">f4")), ("texts", np.array(["a", "é"]))]:
        np.save(path := place(f"{name}.npy"), array)
        yield path, load
    for save in (np.savez, np.savez_compressed):
        save(path := place(f"{save.__name__}.npz"), x=x.numpy(), text=np.array("a"))
        yield path, load


def shards(place):
    from streaming import MDSWriter

    np.save(array := io.BytesIO(), np.arange(4))
    for name, format in [("pax", tarfile.PAX_FORMAT), ("gnu", tarfile.GNU_FORMAT)]:
        with tarfile.open(path := place(f"{name}.tar"), "w", format=format) as archive:
            for stem in ("a", "é" * 60):
                for ending, data in [("npy", array.getvalue()), ("cls", b"7")]:
                    info = tarfile.TarInfo(f"{stem}.{ending}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
            end = archive.offset + 1024
        os.truncate(path, end)  # the rest is padding
        yield path, lambda path: use(lp.tar_rows(path.parent).load_file(["npy", "cls"]))

    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    columns = {"x": "ndarray", "y": "ndarray:float32:2,3", "b": "bytes", "s": "str", "n": "int", "j": "json"}
    columns |= {"d": "str_decimal", "raw": "pil", "png": "png"}
    sample = {"x": x, "y": x, "b": b"ab", "s": "é", "n": 7, "j": {"a": [1]}, "d": decimal.Decimal("1.5")}
    sample |= dict.fromkeys(["raw", "png"], Image.new("RGB", (3, 2)))
    for name, compression in [
        ("index.json", None),
        ("index.json", "zstd"),
        ("shard.00000.mds", None),
        *((f"shard.00000.mds.{codec}", codec) for codec in ("br", "bz2", "gz", "snappy", "zstd")),
    ]:
        path = place(name, f"{name}-{compression}")
        with MDSWriter(out=str(path.parent), columns=columns, compression=compression) as writer:
            writer.write(sample)
            writer.write(sample)
        yield path, lambda path: use(lp.mds_rows(path.parent).load_mds())

    row = {"x": x.tolist(), "mask": [True, False], "s": "é", "z_bytes": x.tobytes(), "z_shape": [6], "z_dtype": "int32"}
    table = pa.Table.from_pylist([row] * 3).append_column("kind", pa.array("aba").dictionary_encode())
    pq.write_table(table, path := place("rows.parquet"), 2, compression="zstd")
    yield path, lambda path: use(lp.parquet_rows(path).load_columns())
    for name, new, codec in [("rows.arrow", pa.ipc.new_stream, None), ("rows.feather", pa.ipc.new_file, "lz4")]:
        with new(path := place(name), table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
            writer.write_table(table, 2)
        yield path, lambda path: use(lp.arrow_rows(path).load_columns())


def texts(place):
    rows = [{"file": f"{n}.pt", "caption": f'café, "{n}"\nmore', "score": n / 2, "n": n} for n in range(3)]
    nested = [row | {"tags": ["a", "b"], "size": {"h": 1}} for row in rows]

    def manifest(path):
        use(lp.read_manifest(path))
        use(lp.read_manifest(path, paths="file", key="n"))

    for name, encoding, delimiter in [("a.csv", "utf-8", ","), ("b.csv", "utf-8-sig", ";"), ("a.tsv", "utf-16", "\t")]:
        with open(path := place(name), "w", encoding=encoding, newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
        yield path, manifest
    pq.write_table(pa.Table.from_pylist(nested), path := place("a.parquet"))
    yield path, manifest
    for name, text, parse in [
        ("a.jsonl", "\n".join(map(json.dumps, nested)), manifest),
        ("list.json", json.dumps(nested, indent=1), manifest),
        ("keyed.json", json.dumps({"data": nested}), lambda path: use(lp.read_manifest(path, records="data"))),
        ("lines.txt", "a.pt\né.pt\n", lambda path: use(lp.read_manifest(path))),
        ("caption.txt", "Un café, s'il vous plaît.\n", lambda path: use(files(path).load_file("path"))),
        ("sidecar.json", json.dumps(nested[0]), lambda path: use(files(path).load_file("path"))),
        ("a.cls", "17\n", lambda path: use(files(path).load_file("path"))),
    ]:
        (path := place(name)).write_text(text, "utf-8")
        yield path, parse


def pixels(place):
    image, exif = Image.fromarray(numbered(1)[0][24:40, :24]), Image.Exif()
    exif[0x0112] = 6  # on its side
    for ending in ("png", "jpg", "webp", "gif", "tiff", "bmp", "ppm"):
        image.save(path := place(f"a.{ending}"), exif=exif)
        yield path, loaded_and_probed(lambda pipe: pipe.load_image("path", size=(8, 8)))
    frames = np.ascontiguousarray(numbered(5)[:, 24:40, :32])
    decode = loaded_and_probed(lambda pipe: pipe.decode_frames("path", num_frames=3, size=(8, 8)))
    for ending, codec in [("mp4", "libx264"), ("mkv", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")]:
        encode(path := place(f"a.{ending}"), frames, codec)
        yield path, decode


def sounds(place):
    def decode(path):
        with contextlib.suppress(lp.PipeError):
            len(files(path).probe("path", columns="audio_seconds"))
        with contextlib.suppress(lp.PipeError):
            use(files(path).decode_audio("path", 6000, channels=None))
        use(files(path).decode_audio("path", 8000, start=0.4, duration=0.2, short="pad"))

    def decode_windows(path):
        pipe = files(path).windows("path", 4, fps=12).decode_frames("path", 4, to="video", start="start", fps=12)
        use(pipe.decode_audio("path", 8000, start="start", duration="duration"))

    sound = np.sin(np.arange(8000, dtype=np.float32) / 3)[None] / 2
    for name, codec in {"wav": "pcm_s16le", "flac": "flac", "mp3": "mp3", "opus": "libopus", "m4a": "aac"}.items():
        with av.open(str(path := place(f"a.{name}")), "w") as container:
            stream, frame = (
                container.add_stream(codec, 8000),
                av.AudioFrame.from_ndarray(sound[:, :6000], "flt", "mono"),
            )
            frame.sample_rate, frame.pts = 8000, 0
            container.mux(stream.encode(frame) + stream.encode(None))
        yield path, decode
    frames = np.ascontiguousarray(numbered(24)[:, 24:40, :32])
    for ending in ("mp4", "mkv", "ts"):
        write_clip(path := place(f"sound.{ending}"), frames, options={"g": "8"}, sound=sound)
        yield path, decode_windows


def stored(place):
    """What users keep of a run."""
    data = place("", "data")
    for number in range(6):
        save_file({"x": torch.zeros(2, 3)}, data / f"{number}.safetensors")
    (data / "bad.safetensors").write_bytes(b"cut off")
    lp.check(lp.list_files(data).load_safetensors("path"), num_workers=0).write(path := place("report.jsonl"))
    yield path, lambda path: len(lp.list_files(data).exclude(path))

    stages = [
        {"list_files": {"root": "${oc.env:MUTATION_DATA}", "pattern": "[0-9].*"}},
        {"load_safetensors": {"field": "path", "keys": ["x"]}},
        {"narrow": {"fields": "x", "dim": 1, "length": "${length}"}},
        {"dropout": {"fields": ["x"], "p": 0.5}},
    ]
    os.environ["MUTATION_DATA"] = str(data)  # a damaged path must not lead to some other folder of this machine
    os.environ["MUTATION_MOCHI"] = str(synthesize("mochi_latents", place("", "mochi"), 2))
    options = {"batch_size": 2, "shuffle": True, "seed": 3}
    for name, content in [
        ("stages.yaml", {"length": 2, "stages": stages, **options}),
        ("mix.yaml", {"stages": [{"mix": {"proportion": [0.5, 0.5], "sources": [{"stages": stages[:2]}] * 2}}]}),
        ("recipe.yaml", {"recipe": "mochi_latents", "data_dir": "${oc.env:MUTATION_MOCHI}", **options}),
    ]:
        (path := place(name)).write_text(yaml.safe_dump(content))
        yield path, lambda path: len(lp.load_pipe(path))

    pipe = lp.list_files(data, "[0-9].*")
    loader = lp.Loader(lp.mix([pipe, pipe], proportion=[0.5, 0.5]).shuffle().batch(2), num_workers=0)
    next(iter(loader))
    ((key, text),) = loader.state_dict().items()

    def resume(path):
        loader.load_state_dict({key: path.read_bytes().decode("latin-1")})
        loader.peek()

    (path := place("state.json")).write_text(text)
    yield path, resume


class TooSlow(BaseException):
    """Not an `Exception`, which a parser would take for damage."""


def too_slow(*_):
    raise TooSlow(f"more than {SECONDS} s")


def run(folder, numbers):
    """The count of each outcome for each file. Anything but "read" and "refused" is a fault, and is printed."""

    def place(name, under=None):
        (parent := folder / (under or name.replace(".", "_"))).mkdir()
        return parent / name

    os.environ["LATENTPIPES_CACHE_DIR"] = str(folder / "cache")
    os.chdir(folder)
    targets = [target for kind in (tensor_files, shards, texts, pixels, sounds, stored) for target in kind(place)]
    goods = [path.read_bytes() for path, _ in targets]
    for path, parse in targets:
        parse(path)  # an error below then comes from the damage
    limit = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.signal(signal.SIGPROF, too_slow)
    outcomes = collections.defaultdict(collections.Counter)
    for number in numbers:
        (path, parse), good = targets[number % len(targets)], goods[number % len(targets)]
        path.write_bytes(mutate(good, random.Random(number)))
        for each in path.parent.iterdir():  # so that no cache takes them for an earlier version
            os.utime(each, (number, number))
        try:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            parse(path)
            outcome = "read"
        except lp.PipeError:
            outcome = "refused"
        except (Exception, TooSlow) as error:
            outcome = type(error).__name__
            print(f"Mutation {number}, of {path.parent.name}:\n{traceback.format_exc(-6)}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        outcomes[path.parent.name][outcome] += 1
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run(Path(folder), range(arguments.first, arguments.first + arguments.count))
    for name, counts in outcomes.items():
        print(f"{name:28}", dict(counts))
    total = sum(outcomes.values(), collections.Counter())
    print(json.dumps(total))
    sys.exit(bool(set(total) - {"read", "refused"}))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not cap memory")
def test_damage_gives_only_our_own_errors():
    """In a process of its own, because the cap on memory cannot be for less than a process."""
    command = [sys.executable, "-m", "tests.test_mutations", str(COUNT)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    total = json.loads(result.stdout.splitlines()[-1])
    assert total["read"] + total["refused"] == COUNT
    assert min(total.values()) > COUNT / 10


if __name__ == "__main__":
    main()
