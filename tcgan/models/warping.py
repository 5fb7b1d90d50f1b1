"""Resampling images by affine maps."""

import torch
from torch import Tensor
from torch.nn import functional as F


def affine_maps(width: Tensor, height: Tensor, angle: Tensor, shifts: Tensor) -> Tensor:
    """The affine maps (N, 2, 3) that stretch, turn and then shift."""
    cos = angle.cos()
    sin = angle.sin()
    rows = width * cos, -height * sin, shifts[0], width * sin, height * cos, shifts[1]
    return torch.stack(rows, dim=1).view(-1, 2, 3)


def warped(images: Tensor, maps: Tensor, padding: str = "reflection") -> Tensor:
    """Resample images (N, C, H, W). Shifts are in half sides; the other terms act on pixels, so turns shear nothing."""
    aspect = images.shape[3] / images.shape[2]
    maps = maps.clone()
    maps[:, 0, 1] /= aspect
    maps[:, 1, 0] *= aspect
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(maps, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, "bicubic", padding, align_corners=False)
