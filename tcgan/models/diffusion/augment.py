"""Augmentation that does not leak (Karras et al., 2022): the network is told what was done to each image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

PARAMETERS = 8
_MOST_EXACT_CHANCE = 0.8


def _maps(width: Tensor, height: Tensor, angle: Tensor, shifts: Tensor) -> Tensor:
    """The affine maps (N, 2, 3) that stretch, turn and then shift."""
    cos = angle.cos()
    sin = angle.sin()
    rows = width * cos, -height * sin, shifts[0], width * sin, height * cos, shifts[1]
    return torch.stack(rows, dim=1).view(-1, 2, 3)


def _warped(images: Tensor, maps: Tensor) -> Tensor:
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(maps, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)


def augment(images: Tensor, chance: float | Tensor) -> tuple[Tensor, Tensor]:
    """The images, and what was done to each (N, PARAMETERS): all zeros where nothing was."""
    count = len(images)
    size = images.shape[-1]
    fires = (torch.rand(6, count, device=images.device) < chance).float()
    scale, aspect, right, down = torch.randn(4, count, device=images.device) * fires[[0, 1, 2, 2]]
    mirrored = fires[3]
    upended = fires[4] * (torch.rand(count, device=images.device) < 0.5)
    angle = (2 * torch.rand(count, device=images.device) - 1) * math.pi * fires[5]
    width = 2 ** (0.2 * (scale + aspect)) * (1 - 2 * mirrored)
    height = 2 ** (0.2 * (scale - aspect)) * (1 - 2 * upended)
    # Shifts are by whole pixels, so that they blur nothing.
    maps = _maps(width, height, angle, (0.125 * size * torch.stack([right, down])).round() * 2 / size)
    told = torch.stack([scale, aspect, right, down, mirrored, upended, angle.cos() - 1, angle.sin()], dim=1)
    return _warped(images, maps).clamp_(-1, 1), told


def augment_latents(latents: Tensor, strength: float | Tensor) -> tuple[Tensor, Tensor]:
    """The same for square latents, which resampling blurs.

    So flips, transpositions and whole shifts come first, up to a `strength` of a half. Zooms and turns join above that.
    """
    count = len(latents)
    size = latents.shape[-1]
    exact_chance = 2 * _MOST_EXACT_CHANCE * torch.as_tensor(strength).clamp(max=0.5)
    mirrored, upended, transposed = (torch.rand(3, count, device=latents.device) < exact_chance / 2).float()
    is_shifted = torch.rand(count, device=latents.device) < exact_chance
    is_resampled = torch.rand(count, device=latents.device) < strength - 0.5
    shifts = (torch.randn(2, count, device=latents.device) * size / 8).round() * is_shifted
    zoom, turn = torch.randn(2, count, device=latents.device) * is_resampled
    width = 2 ** (0.2 * zoom) * (1 - 2 * mirrored)
    height = 2 ** (0.2 * zoom) * (1 - 2 * upended)
    maps = _maps(width, height, 0.3 * turn, shifts * 2 / size)
    maps = torch.where(transposed.view(-1, 1, 1) > 0, maps.flip(1), maps)
    told = torch.stack([mirrored, upended, transposed, *(shifts * 8 / size), zoom, turn, is_resampled.float()], dim=1)
    return _warped(latents, maps), told
