"""Converts HDR and wide-gamut pixels to what an ordinary sRGB screen shows.

Files name their colour space by the code points of ITU-T H.273. The transfer functions are those of ITU-R BT.2100,
and the reference white and the tone curve are those of ITU-R BT.2408.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .pixels import Pixels

Floats = NDArray[np.floating[Any]]

_UNSPECIFIED, _BT709, _BT2020, _DCI_P3, _DISPLAY_P3 = 2, 1, 9, 11, 12  # primaries
_SRGB, _PQ, _HLG = 13, 16, 18  # transfer functions

_P3 = (0.68, 0.32), (0.265, 0.69), (0.15, 0.06)
_CHROMATICITIES = {  # (x, y) of red, green and blue. A viewer adapts to the white point, so all use D65.
    _BT709: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    _DCI_P3: _P3,
    _DISPLAY_P3: _P3,
}
_D65 = 0.3127, 0.329

_WHITE_NITS, _PEAK_NITS, _PQ_NITS = 203, 1000, 10_000
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128  # PQ
_A, _B, _C = 0.17883277, 0.28466892, 0.55991073  # HLG
_GAMMA = 2.4  # of SDR video, by BT.1886

_STEPS = 65535  # of each lookup table
_PIXELS_AT_ONCE = 1 << 14  # so that the temporary arrays stay in the CPU's cache


class ColourSpace(NamedTuple):
    """A colour space that must be converted to display correctly on an sRGB screen."""

    primaries: int
    transfer: int

    @classmethod
    def to_convert(cls, primaries: int, transfer: int, *, icc: bool, tone_map: bool) -> "ColourSpace | None":
        """Return the colour space that a file's tags name, or None if its pixels need no conversion."""
        if transfer in (_PQ, _HLG):
            primaries = _BT2020 if primaries == _UNSPECIFIED else primaries
            return cls(primaries if primaries in _CHROMATICITIES else _BT709, transfer) if tone_map else None
        return cls(primaries, transfer) if icc and primaries in (_BT2020, _DCI_P3, _DISPLAY_P3) else None

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    def to_srgb(self, pixels: NDArray[Any]) -> Pixels:
        """Convert uint8 or uint16 RGB of shape [H, W, 3]."""
        flat, result = pixels.reshape(-1, 3), np.empty(pixels.shape, np.uint8)
        to_light = _decoding_table(self.transfer)[:: _STEPS // np.iinfo(pixels.dtype).max].copy()
        for start in range(0, len(flat), _PIXELS_AT_ONCE):
            block = slice(start, start + _PIXELS_AT_ONCE)
            result.reshape(-1, 3)[block] = self._from_light(to_light.take(flat[block].T)).T
        return result

    def _from_light(self, light: Floats) -> Pixels:
        """Convert linear light of shape [3, N]."""
        to_bt709, luminance = _matrices(self.primaries)
        if self.transfer == _HLG:  # from the scene's light to the screen's, with a system gamma of 1.2
            light *= _weighted(luminance, light) ** np.float32(0.2)
        light = np.stack([_weighted(row, light) for row in to_bt709])
        if self.is_hdr:  # one gain for all three channels keeps the hue
            brightest = np.maximum(light.max(0), np.float32(1e-9))
            light *= _read_table(_tone_table(), brightest) / brightest
        return _read_table(_encoding_table(self.transfer == _SRGB), light)


def _weighted(weights: Floats, light: Floats) -> Floats:
    """Sum the channels without a matrix product, which would start the threads of BLAS."""
    total: Floats = weights[0] * light[0] + weights[1] * light[1] + weights[2] * light[2]
    return total


def _read_table(table: NDArray[Any], light: Floats) -> NDArray[Any]:
    """Read a table that is indexed by the square root of light in [0, 1], which keeps the shadows precise."""
    values: NDArray[Any] = table.take((np.sqrt(light.clip(0, 1)) * _STEPS + 0.5).astype(np.intp))
    return values


@cache
def _matrices(primaries: int) -> tuple[Floats, Floats]:
    """Return the matrix from these primaries to those of BT.709, and each primary's share of the luminance."""

    def to_xyz(code: int) -> Floats:
        xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_CHROMATICITIES[code], _D65)]).T
        matrix: Floats = xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])
        return matrix

    source = to_xyz(primaries)
    return np.linalg.solve(to_xyz(_BT709), source).astype(np.float32), source[1].astype(np.float32)


@cache
def _decoding_table(transfer: int) -> Floats:
    """Return the linear light of each 16-bit value. 1 is white for SDR, and 1,000 nits for HDR."""
    signal = np.linspace(0, 1, _STEPS + 1)
    if transfer == _PQ:
        light = _from_pq(signal) / _PEAK_NITS
    elif transfer == _HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _C) / _A) + _B) / 12)
    elif transfer == _SRGB:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        light = signal**_GAMMA
    return light.astype(np.float32)


@cache
def _encoding_table(srgb: bool) -> Pixels:
    light = np.linspace(0, 1, _STEPS + 1) ** 2
    curved = light ** (1 / _GAMMA)
    signal = np.where(light <= 0.0031308, light * 12.92, 1.055 * curved - 0.055) if srgb else curved
    levels: Pixels = np.rint(signal * 255).astype(np.uint8)
    return levels


@cache
def _tone_table() -> Floats:
    """Return BT.2408's EETF from a peak of 1,000 nits to one of 203, which becomes 1. It only bends the highlights."""
    peak = _to_pq(_PEAK_NITS)
    signal, top = _to_pq(np.linspace(0, 1, _STEPS + 1) ** 2 * _PEAK_NITS) / peak, _to_pq(_WHITE_NITS) / peak
    knee = 1.5 * top - 0.5
    t = (signal - knee) / (1 - knee)
    bent = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * top
    return (_from_pq(np.where(signal < knee, signal, bent) * peak) / _WHITE_NITS).astype(np.float32)


def _to_pq(nits: Any) -> Any:
    power = (nits / _PQ_NITS) ** _M1
    return ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2


def _from_pq(signal: Floats) -> Floats:
    root = signal ** (1 / _M2)
    nits: Floats = _PQ_NITS * (np.maximum(root - _C1, 0) / (_C2 - _C3 * root)) ** (1 / _M1)
    return nits
