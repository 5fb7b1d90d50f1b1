"""Augmentation that does not leak (Karras et al., 2022): the network is told what was done to each image."""

import math

import torch
from torch import Tensor

from tcgan.models.warping import affine_maps, warped

PARAMETERS = 8
_MOST_EXACT_CHANCE = 0.8


def _whole_shifts(eighths: Tensor, images: Tensor) -> Tensor:
    """Round shifts (2, N), in eighths of the width and the height, to whole pixels, so that they blur nothing."""
    sides = images.shape[3], images.shape[2]
    return torch.stack([(shift * side / 8).round() * 2 / side for shift, side in zip(eighths, sides, strict=True)])


def augment(images: Tensor, chance: float | Tensor) -> tuple[Tensor, Tensor]:
    """The images, and what was done to each (N, PARAMETERS): all zeros where nothing was."""
    count = len(images)
    fires = (torch.rand(6, count, device=images.device) < chance).float()
    scale, aspect, right, down = torch.randn(4, count, device=images.device) * fires[[0, 1, 2, 2]]
    mirrored = fires[3]
    upended = fires[4] * (torch.rand(count, device=images.device) < 0.5)
    angle = (2 * torch.rand(count, device=images.device) - 1) * math.pi * fires[5]
    width = 2 ** (0.2 * (scale + aspect)) * (1 - 2 * mirrored)
    height = 2 ** (0.2 * (scale - aspect)) * (1 - 2 * upended)
    maps = affine_maps(width, height, angle, _whole_shifts(torch.stack([right, down]), images))
    told = torch.stack([scale, aspect, right, down, mirrored, upended, angle.cos() - 1, angle.sin()], dim=1)
    return warped(images, maps).clamp_(-1, 1), told


def augment_latents(latents: Tensor, strength: float | Tensor) -> tuple[Tensor, Tensor]:
    """The same for latents, which resampling blurs.

    So flips, transpositions and whole shifts come first, up to a `strength` of a half. Zooms and turns join above that.
    """
    count = len(latents)
    exact_chance = 2 * _MOST_EXACT_CHANCE * torch.as_tensor(strength).clamp(max=0.5)
    mirrored, upended, transposed = (torch.rand(3, count, device=latents.device) < exact_chance / 2).float()
    transposed = transposed * (latents.shape[2] == latents.shape[3])
    is_shifted = torch.rand(count, device=latents.device) < exact_chance
    is_resampled = torch.rand(count, device=latents.device) < strength - 0.5
    shifts = _whole_shifts(torch.randn(2, count, device=latents.device), latents) * is_shifted
    zoom, turn = torch.randn(2, count, device=latents.device) * is_resampled
    width = 2 ** (0.2 * zoom) * (1 - 2 * mirrored)
    height = 2 ** (0.2 * zoom) * (1 - 2 * upended)
    maps = affine_maps(width, height, 0.3 * turn, shifts)
    maps = torch.where(transposed.view(-1, 1, 1) > 0, maps.flip(1), maps)
    told = torch.stack([mirrored, upended, transposed, *(4 * shifts), zoom, turn, is_resampled.float()], dim=1)
    return warped(latents, maps), told
