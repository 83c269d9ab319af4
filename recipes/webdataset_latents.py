import io
import json
import tarfile
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from .. import LayoutPattern, Pipe, SampleWriter, register_recipe, tar_rows
from ._common import Path, Patterns
from ._missing_files import RequireNoGaps


def webdataset_latents(
    data_dir: Path,
    pattern: str = "*.tar",
    members: Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
    allow_pickle: bool = False,
    raw: Sequence[str] = (),
    optional: Sequence[str] = (),
    encoding: str | None = None,
    ignore: Patterns = (),
) -> Pipe:
    """Samples in uncompressed WebDataset tars, read by range in any order.

    Compared with webdataset/webdataset at e0953f9.

    Layout:
        *.tar, with members grouped by their name up to the first dot: .npy, .pth, .safetensors, .txt, .json,
            .cls, .id, .pyd, .pickle and images, each also with .gz after it; any other, such as .mp4, gives its bytes

    Batch:
        a field for each extension, such as npy or latent.pth: tensors stacked, txt and json as lists

    Params:
        data_dir: the folder of tars, one tar, or a range such as data/train-{0000..0146}.tar
        pattern: a glob for the tars in the folder
        members: the extensions to read, or a mapping from field to extensions, such as {image: [jpg, png]}; by
            default all
        allow_pickle: read .pyd and .pickle, and let .pth hold any object; that can run code
        raw: more extensions to give as bytes
        optional: extensions that only some samples have; they come as lists, with None for the others
        encoding: of the text members, if they are not UTF-8
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    pipe = tar_rows(data_dir, pattern, members, optional=optional)
    indexes = ["*.json", "*[0-9].parquet"]  # what img2dataset and wids keep beside the tars
    pipe = pipe.account_for(data_dir, ignore, unneeded=[*indexes, *["*.tar"] * (pattern != "*.tar")])
    if pattern == "*.tar" and "{" not in str(data_dir):
        pipe = pipe.then(RequireNoGaps([r"(?<!\d)(0\d+)\.tar$"]))
    pipe = pipe.load_file("*", allow_pickle, raw=raw, encoding=encoding)
    pipe = pipe.check_finite(automatic=True)  # any member may be the latent
    return pipe.collate_as(dict.fromkeys(["*json", "*json.gz", *optional], "list"))


def _write_sample_data(writer: SampleWriter) -> None:
    from safetensors.torch import save

    side, text = writer.size(16, 64), writer.size((8, 32), (77, 768))
    for shard, numbers in enumerate(writer.shards()):
        with tarfile.open(writer.path(f"{shard:05}.tar"), "w") as archive:
            for number in numbers:
                latent, embedding = io.BytesIO(), io.BytesIO()
                np.save(latent, writer.latent(4, side, side).numpy())
                torch.save(writer.noise(*text).half(), embedding)
                members = {
                    "npy": latent.getvalue(),
                    "pth": embedding.getvalue(),
                    "safetensors": save({"pooled": writer.noise(text[1])}),
                    "txt": writer.caption(number).encode(),
                    "json": json.dumps({"id": number, "score": number % 7 / 2}).encode(),
                }
                for extension, data in members.items():
                    info = tarfile.TarInfo(f"{number:08}.{extension}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))


_LAYOUTS = [LayoutPattern(r"[^/]*\.tar", takes_file=True, optional_param="optional")]
register_recipe(webdataset_latents, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=-1)
