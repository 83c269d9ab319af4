"""A format of your own: uncompressed HDF5 datasets, whose rows are read in place. It needs h5py."""

import h5py
import torch

import latentpipes as lp


@lp.extend.register_format
class Hdf5(lp.extend.Format):
    endings = (".h5", ".hdf5")
    first_bytes = (b"\x89HDF\r\n\x1a\n",)

    def read(self, file: lp.extend.File) -> dict[str, lp.extend.Ref]:
        return dict(file.parsed(_references))  # once for each file, not for each batch


def _references(file: lp.extend.File) -> dict[str, lp.extend.Ref]:
    try:
        with h5py.File(file.stream()) as content:
            items = list(content.items())  # an unfinished iterator would hold h5py's global lock after an error
            return {name: _reference(file, item) for name, item in items if isinstance(item, h5py.Dataset)}
    except OSError as error:
        raise file.bad(f"this is no HDF5 file, or it is damaged ({error}). Copy it again.") from None


def _reference(file: lp.extend.File, dataset: h5py.Dataset) -> lp.extend.Ref:
    offset, dtype = dataset.id.get_offset(), getattr(torch, dataset.dtype.name, None)
    if offset is None or dtype is None or not dataset.dtype.isnative:
        raise file.bad(f"{dataset.name} cannot be read in place. Write little-endian numbers, without chunks.")
    return lp.extend.Ref(file, offset, dtype, dataset.shape)


def hdf5_latents(root: str) -> lp.Pipe:
    keys = ["latents", "labels"]
    return lp.file_rows(root, "*.h5", keys=keys).load_file("shard", keys=keys).select(*keys)
