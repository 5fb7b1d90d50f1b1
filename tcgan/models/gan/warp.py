"""ADA's anti-aliased affine warp: reflect, double the resolution, sample, and halve it again.

Padding and both filters are separable and fixed, so each is one matrix product an axis.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.models.gan.ops import from_host, linear_map

_SYM6 = np.array(
    [
        *(0.0154041093, 0.0034907121, -0.1179901111, -0.0483117426, 0.4910559419, 0.7876411410),
        *(0.3379294217, -0.0726375228, -0.0210602925, 0.0447249018, 0.0017677119, -0.0078007083),
    ]
)
LOW_PASS = _SYM6 / _SYM6.sum()
_REACH = 6  # pixels beyond a point that the two filters read
_GROUP_VALUES = 8 * 3 * 32 * 32


def _banded(offsets: np.ndarray) -> np.ndarray:
    inside = (offsets >= 0) & (offsets < len(LOW_PASS))
    return np.where(inside, LOW_PASS[offsets % len(LOW_PASS)], 0.0)


@cache
def _doubling(size: int, device: torch.device) -> Tensor:
    """The matrix (2·(3·size − 2), size) that reflects by size − 1 on each side, and then upsamples."""
    source = np.pad(np.arange(size), size - 1, mode="reflect")
    upsample = 2 * _banded(np.arange(2 * len(source))[:, None] - 2 * np.arange(len(source)) + 5)
    return torch.tensor(upsample @ np.eye(size)[source], dtype=torch.float32, device=device)


@cache
def _halving(size: int, device: torch.device) -> Tensor:
    """The matrix (size, 2·size + 10) that filters, and keeps every second sample."""
    offsets = np.arange(2 * size + 10) - 2 * np.arange(size)[:, None]
    return torch.tensor(_banded(offsets), dtype=torch.float32, device=device)


def _margins(maps: np.ndarray, images: Tensor) -> np.ndarray:
    """The padding that each image needs on any side."""
    half = (np.array([images.shape[3], images.shape[2]]) - 1) / 2
    overhang = (np.abs(maps[:, :2, :2]) @ half + np.abs(maps[:, :2, 2]) - half).max(axis=1)
    return np.clip(np.ceil(overhang + _REACH), 0, max(images.shape[2:]) - 1).astype(int)


def _grid(maps: np.ndarray, size: Sequence[int], source_size: Sequence[int], device: torch.device) -> Tensor:
    """Where each doubled output point u reads: 2·M((u + ½) / 2) − ½, in grid_sample's units."""
    linear = maps[:, :2, :2]
    offset = 0.5 * linear.sum(axis=2) + 2 * maps[:, :2, 2] - 0.5
    affine = np.concatenate([linear, offset[:, :, None]], axis=2) * (2 / np.array(source_size[::-1])[:, None])
    across, down, origin = from_host(affine, device)[:, None].unbind(3)
    y, x = (torch.arange(side, device=device)[:, None] - (side - 1) / 2 for side in size)
    rows = (across * x + origin).view(len(maps), 1, -1)
    return (rows + (down * y).repeat(1, 1, len(x))).view(len(maps), *size, 2)


def _warp_group(images: Tensor, maps: np.ndarray) -> Tensor:
    margin = _margins(maps, images).max()

    def doubling(side: int) -> Tensor:
        unused = max(side - 1 - margin, 0)  # reflection gives at most side − 1
        return _doubling(side, images.device)[2 * unused : 2 * (3 * side - 2 - unused)]

    double_down, double_across = map(doubling, images.shape[2:])
    halve_down, halve_across = (_halving(side, images.device) for side in images.shape[2:])
    doubled_size = len(double_down), len(double_across)
    grid = _grid(maps, (halve_down.shape[1], halve_across.shape[1]), doubled_size, images.device)

    def function(x: Tensor) -> Tensor:
        sampled = F.grid_sample(double_down @ (x @ double_across.t()), grid, align_corners=False)
        return halve_down @ (sampled @ halve_across.t())

    def adjoint(gradient: Tensor) -> Tensor:
        sampled = halve_down.t() @ (gradient @ halve_across)
        shape_only = gradient.new_empty(()).expand(*gradient.shape[:2], *doubled_size)
        doubled, _ = torch.ops.aten.grid_sampler_2d_backward(sampled, shape_only, grid, 0, 0, False, [True, False])
        return double_down.t() @ (doubled @ double_across)

    return linear_map(images, function, adjoint)


def warp(images: Tensor, maps: np.ndarray) -> Tensor:
    """Resample images (N, C, H, W). `maps` (N, 3, 3) take an output (x, y, 1) to its source.

    Coordinates are pixels from the centre. The maps stay on the host, so sizing the padding never
    waits for the device.
    """
    moved = np.flatnonzero((maps != np.eye(3)).any(axis=(1, 2)))
    if not len(moved):
        return images
    # A CPU gains from small groups that need similar padding: less of it, and it stays in the cache.
    moved = moved[np.argsort(_margins(maps[moved], images), kind="stable")]
    size = max(_GROUP_VALUES // images[0].numel(), 2) if images.is_cpu else len(moved)
    index = from_host(moved, images.device)
    groups = zip(images.index_select(0, index).split(size), range(0, len(moved), size), strict=True)
    warped = [_warp_group(group, maps[moved[start : start + size]]) for group, start in groups]
    return images.index_copy(0, index, torch.cat(warped))
