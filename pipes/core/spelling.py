"""Names that differ only in how Unicode spells an accent, as those from macOS often do."""

import unicodedata
from typing import Literal

import pyarrow as pa

from ..errors import SampleError
from .table import TEXT

Form = Literal["NFC", "NFD"]
FORMS: tuple[Form, ...] = ("NFC", "NFD")


def respelled(names: pa.Array, form: Form) -> pa.Array:
    """Null where that changes nothing."""
    pairs = ((name, name and unicodedata.normalize(form, name)) for name in names.to_pylist())
    return pa.array([None if new == old else new for old, new in pairs], TEXT)


def not_respelled(file: str) -> SampleError:
    """Saved states count on which samples `missing="drop"` leaves out, so it takes in no more."""
    cause = "its name differs from a sample's only in Unicode normalisation. It pairs unless missing='drop' is set."
    return SampleError(cause, file=file, kind="passed_over")
