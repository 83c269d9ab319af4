"""Lays out a contact sheet, with one card per sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from PIL import Image, ImageDraw, ImageFont

TILE, WAVE = 96, 48  # the heights of a picture and of a waveform
GAP, MARGIN, LINE = 3, 12, 18
MIN_CARD, MAX_SHEET = 240, 1280  # widths
_PAPER, _CARD, _INK, _FAINT, _WAVE = "#15171c", "#232730", "#f0f2f5", "#9aa3b2", "#5ec8a8"

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@dataclass
class Card:
    key: str
    caption: str
    strips: dict[str, torch.Tensor] = field(default_factory=dict)  # by label: uint8 [F, H, W, 3]
    waves: dict[str, torch.Tensor] = field(default_factory=dict)  # by label: the lowest and highest levels [2, T]


def draw_sheet(title: str, cards: Sequence[Card]) -> Image.Image:
    font = _font()
    strips = [[_strip(label, frames, font) for label, frames in card.strips.items()] for card in cards]
    width = max(MIN_CARD, *(sum(strip.width + MARGIN for strip in row) + MARGIN for row in strips))
    captions = [_wrapped(card.caption, width - 2 * MARGIN, font) for card in cards]
    text_height = LINE * (1 + max(map(len, captions)))
    above_waves = text_height + any(strips) * (TILE + LINE)
    height = 2 * MARGIN + above_waves + max(len(card.waves) for card in cards) * (WAVE + LINE)
    rows = -(-len(cards) // max(MAX_SHEET // (width + MARGIN), 1))
    columns = -(-len(cards) // rows)
    sheet = Image.new(
        "RGB", (MARGIN + columns * (width + MARGIN), 2 * MARGIN + LINE + rows * (height + MARGIN)), _PAPER
    )
    draw = ImageDraw.Draw(sheet)
    draw.text((MARGIN, MARGIN), _truncate_left(title, sheet.width - 2 * MARGIN, font), _FAINT, font)
    for place, (card, card_strips, caption) in enumerate(zip(cards, strips, captions, strict=True)):
        left = MARGIN + place % columns * (width + MARGIN)
        top = 2 * MARGIN + LINE + place // columns * (height + MARGIN)
        draw.rounded_rectangle((left, top, left + width, top + height), 6, _CARD)
        left, top = left + MARGIN, top + MARGIN
        draw.text((left, top - GAP), _truncate_left(card.key, width - 2 * MARGIN, font), _FAINT, font)
        for number, line in enumerate(caption, 1):
            draw.text((left, top - GAP + number * LINE), line, _INK, font)
        for number, (label, levels) in enumerate(card.waves.items()):
            wave = _wave(label, levels, width - 2 * MARGIN, font)
            sheet.paste(wave, (left, top + above_waves + number * (WAVE + LINE)))
        for strip in card_strips:
            sheet.paste(strip, (left, top + text_height))
            left += strip.width + MARGIN
    return sheet


def _font() -> Font:
    try:
        return ImageFont.load_default(13)
    except TypeError:  # before release 10.1, Pillow has only a bitmap font of one size
        return ImageFont.load_default()


def _drawable(text: str, font: Font) -> str:
    """Return `text` on one line, so that it stays on its card. A bitmap font also needs it limited to Latin-1."""
    text = " ".join(text.splitlines())
    return text if isinstance(font, ImageFont.FreeTypeFont) else text.encode("latin-1", "replace").decode("latin-1")


def _strip(label: str, frames: torch.Tensor, font: Font) -> Image.Image:
    label = _drawable(label, font)
    count, height, width, _ = frames.shape
    scale = min(TILE / height, 3 * TILE / width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    method = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.LANCZOS  # a latent's cells stay visible
    strip = Image.new("RGB", (max(count * (size[0] + GAP) - GAP, int(font.getlength(label)) + 1), TILE + LINE), _CARD)
    for place, frame in enumerate(frames):
        strip.paste(Image.fromarray(frame.contiguous().numpy()).resize(size, method), (place * (size[0] + GAP), 0))
    ImageDraw.Draw(strip).text((0, TILE + 1), label, _FAINT, font)
    return strip


def _wave(label: str, levels: torch.Tensor, width: int, font: Font) -> Image.Image:
    wave = Image.new("RGB", (width, WAVE + LINE), _CARD)
    draw = ImageDraw.Draw(wave)
    for column, (low, high) in enumerate(((1 - levels.T) * (WAVE - 1) / 2).tolist()):
        across = column * width // levels.shape[1]
        draw.line((across, round(low), across, round(high)), _WAVE)
    draw.text((0, WAVE + 1), _drawable(label, font), _FAINT, font)
    return wave


def _truncate_left(text: str, width: int, font: Font) -> str:
    """Return as much of the end of `text` as fits, because keys differ at their end."""
    text = _drawable(text[-400:], font)
    while font.getlength(text) > width:
        text = f"...{text[4:]}"
    return text


def _wrapped(text: str, width: int, font: Font, most: int = 3) -> list[str]:
    lines: list[str] = []
    text = _drawable(text, font)
    while text and len(lines) < most:
        end = next((n for n in range(1, len(text)) if font.getlength(f"{text[: n + 1]}...") > width), len(text))
        if end < len(text) and " " in text[1:end]:
            end = text.rindex(" ", 1, end)
        lines.append(text[:end])
        text = text[end:].lstrip()
    return [*lines[:-1], f"{lines[-1]}..."] if text else lines
