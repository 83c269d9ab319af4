from collections.abc import Sequence

from .. import Pipe, tar_rows
from ._common import Path


def webdataset_latents(
    data_dir: Path,
    pattern: str = "*.tar",
    members: Sequence[str] | None = None,
    allow_pickle: bool = False,
    raw: Sequence[str] = (),
    optional: Sequence[str] = (),
    encoding: str | None = None,
) -> Pipe:
    """Samples in uncompressed WebDataset tars, read by range in any order.

    Layout:
        *.tar, with members grouped by their name up to the first dot: .npy, .pth, .safetensors, .txt, .json,
            .cls, .id, .pyd, .pickle and images, each also with .gz after it; any other, such as .mp4, gives its bytes

    Batch:
        a field for each ending, such as npy or latent.pth: tensors stacked, txt and json as lists

    Params:
        data_dir: the folder of tars, one tar, or a range such as data/train-{0000..0146}.tar
        pattern: which of them
        members: the endings to read; by default all
        allow_pickle: read .pyd and .pickle, and let .pth hold any object; that can run code
        raw: more endings to give as bytes
        optional: endings that only some samples have; they come as lists, with None for the others
        encoding: of the text members, if they are not UTF-8
    """
    pipe = tar_rows(data_dir, pattern, members, optional=optional).load_file(
        "*", allow_pickle, raw=raw, encoding=encoding
    )
    pipe = pipe.check_finite(automatic=True)  # any member may be the latent
    return pipe.collate_as(dict.fromkeys(["*json", "*json.gz", *optional], "list"))
