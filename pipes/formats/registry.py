"""The reader for a file, told by its name's ending."""

from typing import Any

from ..errors import RecipeError
from ..storage import File
from .image import read_image
from .numpy import read_numpy
from .safetensors import read_header
from .text import decode_text, read_json
from .torch_file import read_torch

_ENDINGS = {
    "safetensors": "safetensors sft",
    "torch": "pt pth ckpt bin",
    "numpy": "npy npz",
    "json": "json",
    "text": "txt text caption",
    "number": "cls",
    "image": "png jpg jpeg webp bmp gif tif tiff avif ppm",
    "video": "mp4 mov mkv webm avi m4v mpg mpeg ts flv wmv",
}
_FORMATS = {ending: name for name, endings in _ENDINGS.items() for ending in endings.split()}
MAX_TEXT = 1 << 26  # bytes of one caption file


def format_of(file: File) -> str:
    ending = file.path.removesuffix("?***").rpartition(".")[2].lower()  # a signed URL's query is shown so
    if ending not in _FORMATS:
        raise RecipeError(f"{file.path}: its format cannot be told from its ending. Use the load stage for its format.")
    return _FORMATS[ending]


def read_any(file: File, allow_pickle: bool = False) -> Any:
    match format_of(file):
        case "safetensors":
            return dict(read_header(file).tensors)
        case "torch":
            return read_torch(file, allow_pickle)
        case "numpy":
            return read_numpy(file)
        case "json":
            return read_json(file)
        case "text":
            return decode_text(file, MAX_TEXT).strip()
        case "number":
            text = decode_text(file, MAX_TEXT).strip()
            if not text.removeprefix("-").isdecimal():
                raise file.bad(f"it must hold a class number, not {text!r:.40}. Write it again.")
            return int(text)
        case "image":
            return read_image(file)
    raise RecipeError(f"{file.path}: a video needs decode_frames, which says which frames to take.")
