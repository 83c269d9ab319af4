"""Converts tensors to pictures: pixels as they are, and latents by their first three principal components."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...tensors.computed import Affine, Converted
from ...tensors.lazy import Lazy, Tensorlike

FRAMES = 4  # the number shown of each clip
WAVE_COLUMNS = 512
NOT_FINITE = torch.tensor([255, 0, 255], dtype=torch.uint8)


@dataclass(frozen=True)
class Frames:
    values: torch.Tensor  # [F, H, W, C]: uint8 pixels, or float32 latents
    shape: list[int]  # the shape of the sample's tensor


def frames_of(value: Tensorlike) -> Frames | None:
    """Return a few evenly spaced frames, or None if the tensor is not an image, a clip or a latent."""
    sizes = list(value.shape)
    while len(sizes) > 3 and sizes[0] == 1:
        sizes.pop(0)
    if len(sizes) not in (3, 4) or (sizes[0] == 1 and value.dtype != torch.uint8):  # [1, L, D] is an embedding
        return None
    source = value
    while isinstance(source, Affine | Converted):  # pixels look best before they are normalised
        source = source.source
    source = source if source.dtype == torch.uint8 else value
    tensor = (source.tensor() if isinstance(source, Lazy) else source.detach().cpu()).reshape(sizes)
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return None
    is_pixels = tensor.dtype == torch.uint8 or (min(sizes[-2:]) >= 16 and bool(tensor.float().abs().max() <= 1.05))
    tensor = tensor if tensor.dim() == 4 else tensor[None]
    channels = next((dim for dim in (1, 0, 3) if is_pixels and tensor.shape[dim] == 3), None)
    if channels is None and tensor.dtype == torch.uint8 and tensor.shape[1] == 1:
        tensor, channels = tensor.expand(-1, 3, -1, -1), 1
    tensor = tensor.movedim(int(len(sizes) == 3) if channels is None else channels, 3)
    tensor = tensor[torch.linspace(0, len(tensor) - 1, min(FRAMES, len(tensor))).long()]
    if channels is None:
        return Frames(tensor.float(), list(value.shape))
    if tensor.is_floating_point():
        tensor = _bytes((tensor.float() + 1) / 2 if tensor.float().min() < 0 else tensor.float())
    return Frames(tensor, list(value.shape))


def waveform_of(value: Tensorlike) -> torch.Tensor | None:
    """Return the lowest and highest level [2, columns] over time, or None if the tensor is not a sound."""
    is_sound = len(value.shape) == 2 and value.shape[0] <= 8 and value.shape[1] >= WAVE_COLUMNS
    if not is_sound or not value.dtype.is_floating_point:
        return None
    samples = (value.tensor() if isinstance(value, Lazy) else value.detach().cpu()).float().nan_to_num()
    extremes = torch.stack([-samples.amin(0), samples.amax(0)])
    return torch.nn.functional.adaptive_max_pool1d(extremes, WAVE_COLUMNS).clamp(-1, 1) * torch.tensor([[-1], [1]])


def projected(latents: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Project [F, H, W, C] latents to RGB. All share one projection, so equal values have equal colours."""
    points = torch.cat([latent.flatten(0, 2) for latent in latents]).double()
    points = points[points.isfinite().all(1)]
    points = points[:: len(points) // 100_000 + 1] if len(points) else points.new_zeros(1, points.shape[1])
    centred = points - points.mean(0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)  # [C, C], the strongest first
    axes = axes[:, torch.arange(3).clamp(max=len(axes) - 1)]
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # an eigenvector's sign is arbitrary
    low, high = (points @ axes).quantile(points.new_tensor([0.01, 0.99]), dim=0)
    pictures = [_bytes((latent.double() @ axes - low) / (high - low).clamp(min=1e-12)) for latent in latents]
    return [x.where(y.isfinite().all(3, keepdim=True), NOT_FINITE) for x, y in zip(pictures, latents, strict=True)]


def _bytes(unit: torch.Tensor) -> torch.Tensor:
    return unit.nan_to_num().clamp(0, 1).mul(255).round().to(torch.uint8)
