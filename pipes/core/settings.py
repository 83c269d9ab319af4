"""What the order stages say. They only declare; the plan does the work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class OrderSettings:
    shuffle: bool = False
    window: int | None = None
    size: int | None = None
    by: str | Sequence[str] | None = None
    sizes: Mapping[Any, int] | Callable[[Any], int] | None = None
    drop_last: bool | None = None
    apart: str | Sequence[str] | None = None
