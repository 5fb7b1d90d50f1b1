"""Augmentation that does not leak (Karras et al., 2022): the network is told what was done to each image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

PARAMETERS = 8


def augment(images: Tensor, chance: float, bound: float | None = 1.0) -> tuple[Tensor, Tensor]:
    """The images, and what was done to each (N, PARAMETERS): all zeros where nothing was. Values stay in `bound`."""
    count = len(images)
    size = images.shape[-1]
    fires = (torch.rand(6, count, device=images.device) < chance).float()
    scale, aspect, right, down = torch.randn(4, count, device=images.device) * fires[[0, 1, 2, 2]]
    mirrored = fires[3]
    upended = fires[4] * (torch.rand(count, device=images.device) < 0.5)
    angle = (2 * torch.rand(count, device=images.device) - 1) * math.pi * fires[5]
    width = 2 ** (0.2 * (scale + aspect)) * (1 - 2 * mirrored)
    height = 2 ** (0.2 * (scale - aspect)) * (1 - 2 * upended)
    cos = angle.cos()
    sin = angle.sin()
    # Shifts are by whole pixels, so that they blur nothing.
    across, along = ((0.125 * size * shift).round() * 2 / size for shift in (right, down))
    maps = torch.stack([width * cos, -height * sin, across, width * sin, height * cos, along], dim=1).view(-1, 2, 3)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(maps, list(images.shape), align_corners=False)
        moved = F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    if bound:
        moved.clamp_(-bound, bound)
    return moved, torch.stack([scale, aspect, right, down, mirrored, upended, cos - 1, sin], dim=1)
