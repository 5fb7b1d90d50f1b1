"""The random views of contrastive learning, drawn for a whole batch on its device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_JITTER = 0.4
_HUE_TURNS = 0.1
_JITTER_CHANCE = 0.8
_GREY_CHANCE = 0.2
_LUMA = (0.299, 0.587, 0.114)


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(images), device=images.device).uniform_(low, high)


def crop(images: Tensor, size: int, least_area: float, flip: bool) -> Tensor:
    """A random part of each image, with an aspect from 3:4 to 4:3, resized to `size`."""
    if images.shape[-1] > 2 * size:  # sampling much more sparsely than this would alias
        images = F.interpolate(images, 2 * size, mode="area")
    area = _uniform(images, least_area, 1)
    aspect = _uniform(images, -math.log(4 / 3), math.log(4 / 3)).exp()
    width = (area * aspect).sqrt().clamp(max=1)
    height = (area / aspect).sqrt().clamp(max=1)
    across, down = ((1 - side) * _uniform(images, -1, 1) for side in (width, height))
    if flip:
        width = width * torch.where(_uniform(images, 0, 1) < 0.5, -1, 1)
    zero = torch.zeros_like(width)
    maps = torch.stack([width, zero, across, zero, height, down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(maps, [len(images), 1, size, size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue


def recolour(images: Tensor) -> Tensor:
    """Jitter brightness, contrast, saturation and hue, and sometimes drop colour. Values are in [0, 1]."""
    jittered = _uniform(images, 0, 1) < _JITTER_CHANCE

    def change(bound: float) -> Tensor:
        return (_uniform(images, -bound, bound) * jittered).view(-1, 1, 1, 1)

    images = (images * (1 + change(_JITTER))).clamp_(0, 1)
    images = _grey(images).mean(dim=(2, 3), keepdim=True).lerp(images, 1 + change(_JITTER)).clamp_(0, 1)
    if images.shape[1] == 1:
        return images
    images = _grey(images).lerp(images, 1 + change(_JITTER)).clamp_(0, 1)
    # Hue turns about the grey axis.
    angle = change(2 * math.pi * _HUE_TURNS)
    centre = images.mean(dim=1, keepdim=True)
    sideways = (images.roll(1, dims=1) - images.roll(-1, dims=1)) / math.sqrt(3)
    images = (centre + (images - centre) * angle.cos() + sideways * angle.sin()).clamp_(0, 1)
    return torch.where((_uniform(images, 0, 1) < _GREY_CHANCE).view(-1, 1, 1, 1), _grey(images), images)


def two_views(images: Tensor, size: int, least_area: float, flip: bool) -> Tensor:
    """Draw a view of each image, and then a second view of each: (2N, C, size, size) in [-1, 1]."""
    with torch.autocast(images.device.type, enabled=False):
        both = (images.contiguous() / 2 + 0.5).repeat(2, 1, 1, 1)
        return recolour(crop(both, size, least_area, flip)) * 2 - 1
