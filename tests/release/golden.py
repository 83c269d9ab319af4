"""An example of every built-in sample stage, with its noise key and fingerprint. Run it to print them as JSON.

golden.json is what release 0.2 printed. Add entries for new stages, and never change the existing ones.
"""

import inspect
import json

import latentpipes as lp
from latentpipes.tools.precompute.inputs import read_inputs

# Where a default has changed, an example gives 0.2's. Release 0.2 itself lacks some of these arguments.
OLD_PIXELS = {"mode": "stretch", "background": None, "icc": False, "tone_map": False}
OLD_FRAMES = OLD_PIXELS | {"square_pixels": False, "short": "repeat"}
WINDOW = {"dim": 0, "length": 2, "start": "random"}


def known(function, arguments):
    return {name: value for name, value in arguments.items() if name in inspect.signature(function).parameters}


def jitter(value, rng):
    return value + rng.uniform()


def examples():
    rows = lp.from_table({"id": ["a"], "x": ["a.bin"], "y": [1.5], "z": [2.5]}, key="id", paths="x", root="/data")
    return {
        "load_torch": rows.load_torch("x", ["w"], slice=WINDOW),
        "load_safetensors": rows.load_safetensors("x", {"v": "w"}, slice=WINDOW),
        "load_numpy": rows.load_numpy("x", to="w", slice=WINDOW),
        "load_file": rows.load_file("x", format="text"),
        "load_file with keys": rows.load_file("x", keys=["w"], slice=WINDOW),
        "load_mds": rows.load_mds("x", columns=["w"], **known(rows.load_mds, OLD_PIXELS)),
        "load_columns": rows.load_columns("x", columns=["w"], **known(rows.load_columns, OLD_PIXELS)),
        "load_image": rows.load_image("x", to="w", size=8, flip=0.5, **known(rows.load_image, OLD_PIXELS)),
        "decode_frames": rows.decode_frames("x", 2, method="clip", **known(rows.decode_frames, OLD_FRAMES)),
        "decode_audio": rows.decode_audio("x", 16000, start="random", duration=1),
        "resize": rows.resize("y", 8, "stretch", flip=0.5),
        "flip": rows.flip("y"),
        "narrow": rows.narrow("y", **WINDOW),
        "sample_latent": rows.sample_latent("y", "z"),
        "normalize": rows.normalize("y", 1, 2),
        "dropout": rows.dropout("y", 0.5).dropout("y", 0.25, value=0),
        "fill_missing": rows.fill_missing("y"),
        "choose": rows.choose(["y", "z"], to="w"),
        "stratified": rows.stratified("t"),
        "variants": rows.variants({"w": [False, True]}),
        "tags": rows.tags("y", shuffle=True),
        "cast": rows.cast("float16"),
        "check_finite": rows.check_finite("y"),
        "shape_of": rows.shape_of("y", "w", {"height": 0}),
        "select": rows.select("y", w="z"),
        "drop": rows.drop("y"),
        "rename": rows.rename("^y", "w"),
        "map": rows.map(jitter, "y").map(abs, "z").map(abs, "z", seeded=True),
        "collate_as": rows.collate_as({"y": "pad"}, pad_to=4),
        "collate": rows.collate({"y": "pad"}, pad_dim=0, pad_value=1),
        "to_device": rows.to_device("cpu", "float16", keep="y"),
        "from_dataset": lp.from_dataset(range(2), to="x", seeded=True),
    }


def describe(pipe):
    inputs = read_inputs(pipe, "1", 0)
    return {
        "noise keys": [list(planned.noise_key) for planned in inputs.plan.sources[0].stages],
        "fingerprint": inputs.samples["__fingerprint__"][0].as_py(),
    }


if __name__ == "__main__":
    print("{\n" + ",\n".join(f" {json.dumps(x)}: {json.dumps(describe(y))}" for x, y in examples().items()) + "\n}")
