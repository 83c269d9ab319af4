"""Draws a batch as a contact sheet."""

from typing import Any

from PIL import Image

from ...config.load import Config, pipe_and_options
from ...pipe import Pipe
from ...tensors.finite import finite_checks
from ...tracebacks import short_tracebacks
from .cards import cards_of
from .sheet import draw_sheet

__all__ = ["preview"]


@short_tracebacks
def preview(
    source: Pipe | Config, /, *, epoch: int = 0, step: int = 0, max_samples: int = 32, **overrides: Any
) -> Image.Image:
    """Draw one step of a pipe, or of what `load_recipe` takes, as a contact sheet. A notebook displays the result.

    `max_samples` 0 shows the whole batch. With a pipe, `overrides` are those options of `Loader` that pick a batch.
    """
    pipe, options = pipe_and_options(source, overrides, ["seed", "rank", "world_size", "fixed_epoch", "on_error"])
    with finite_checks(options.get("on_error") == "replace"):  # show NaN, unless training would replace the sample
        cards, shown = cards_of(pipe, options, epoch, step, max_samples)
    return draw_sheet(f"Epoch {epoch}, step {step}, {shown}", cards)
