"""Adaptive discriminator augmentation (Karras et al., 2020): the transforms and their controller.

Parameters are drawn on the host, where tiny arrays are cheapest, and only images that drew a
geometric transform are warped.
"""

import math
from collections.abc import Collection
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.config.schema.gan import Ada, Transform
from tcgan.config.shape import colours_among
from tcgan.models.gan.ops import from_host
from tcgan.models.gan.warp import warp

_LUMA = np.full(3, 1 / math.sqrt(3))
_ONTO_LUMA = np.outer(_LUMA, _LUMA)
_AROUND_LUMA = np.cross(np.eye(3), _LUMA)
_BAND_POWER = np.array([10, 1, 1, 1]) / 13


class Draws:
    """Random parameters for `count` images. Each fires with probability p, and is neutral otherwise."""

    def __init__(self, random: np.random.Generator, count: int, p: float) -> None:
        self.random = random
        self.count = count
        self.p = p

    def gated(self, values: np.ndarray, p: float | None = None) -> np.ndarray:
        """Zero the values (…, count) of the images for which the transform does not fire."""
        return values * (self.random.random(self.count) < (self.p if p is None else p))

    def choice(self, options: int) -> np.ndarray:
        return self.gated(self.random.integers(options, size=self.count))

    def normal(self, deviation: float, *shape: int) -> np.ndarray:
        return self.gated(self.random.normal(0, deviation, (*shape, self.count)))

    def uniform(self, bound: float, *shape: int, p: float | None = None) -> np.ndarray:
        return self.gated(self.random.uniform(-bound, bound, (*shape, self.count)), p)

    def factor(self, octaves: float) -> np.ndarray:
        return 2 ** self.normal(octaves)


def _stretch(x: np.ndarray, y: np.ndarray | float) -> np.ndarray:
    maps = np.tile(np.eye(3), (len(x), 1, 1))
    maps[:, 0, 0] = x
    maps[:, 1, 1] = y
    return maps


def _rotation(angle: np.ndarray) -> np.ndarray:
    maps = _stretch(np.cos(angle), np.cos(angle))
    maps[:, 0, 1] = -np.sin(angle)
    maps[:, 1, 0] = np.sin(angle)
    return maps


def _shift(offset: np.ndarray) -> np.ndarray:
    maps = np.tile(np.eye(3), (offset.shape[1], 1, 1))
    maps[:, :2, 2] = offset.T
    return maps


def blit_maps(draws: Draws, size: int | np.ndarray) -> np.ndarray:
    """Output-to-source maps of a flip, quarter turns and a whole-pixel shift."""
    flip = _stretch(1.0 - 2 * draws.choice(2), 1)
    return flip @ _rotation(draws.choice(4) * math.pi / 2) @ _shift(np.round(draws.uniform(0.125, 2) * size))


def geometry_maps(draws: Draws, size: int | np.ndarray) -> np.ndarray:
    """Output-to-source maps of a scale, rotation, stretch, second rotation and shift."""
    each_rotation = 1 - math.sqrt(1 - draws.p)  # so that either fires with probability p
    scale = draws.factor(0.2)
    aspect = draws.factor(0.2)
    before, after = (_rotation(draws.uniform(math.pi, p=each_rotation)) for _ in range(2))
    shift = _shift(draws.normal(0.125, 2) * size)
    return _stretch(scale, scale) @ before @ _stretch(aspect, 1 / aspect) @ after @ shift


def color_maps(draws: Draws, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw the matrices (N, C, C) and offsets (N, C, 1) of brightness, contrast, luma flip, hue and saturation."""
    brightness = draws.normal(0.2)[:, None, None]
    contrast = draws.factor(0.5)[:, None, None]
    luma_sign = 1.0 - 2 * draws.choice(2)[:, None, None]
    offset = np.repeat(brightness * contrast * luma_sign, channels, axis=1)
    if channels == 1:
        return contrast * luma_sign, offset
    # Hue and saturation act only in the plane across the grey axis, and the luma flip only along it.
    hue = draws.uniform(math.pi)[:, None, None]
    saturation = draws.factor(1)[:, None, None]
    chroma = saturation * (np.cos(hue) * (np.eye(3) - _ONTO_LUMA) + np.sin(hue) * _AROUND_LUMA)
    return contrast * (luma_sign * _ONTO_LUMA + chroma), offset


@cache
def filter_bank() -> np.ndarray:
    """Four octave band-pass filters (4, 43), low to high, that add up to the identity."""
    low = np.array([-1, 0, 9, 16, 9, 0, -1]) / 32
    high = np.array([1, 0, -9, 16, -9, 0, 1]) / 32
    bank = np.eye(4, 1)
    for band in range(1, 4):
        spread = np.zeros((4, 2 * bank.shape[1] - 1))
        spread[:, ::2] = bank
        bank = np.array([np.convolve(row, low) for row in spread])
        centre = bank.shape[1] // 2
        bank[band, centre - 3 : centre + 4] += high
    return bank


def band_gains(draws: Draws) -> np.ndarray:
    gains = np.ones((draws.count, 4))
    for band in range(4):
        boost = np.ones_like(gains)
        boost[:, band] = draws.factor(1)
        gains *= boost / np.sqrt(boost**2 @ _BAND_POWER)[:, None]
    return gains


def _filter_bands(images: Tensor, gains: np.ndarray) -> Tensor:
    bank = filter_bank()
    # Reflecting by index also works where the filter is wider than the image.
    rows, columns = (
        from_host(np.pad(np.arange(side), bank.shape[1] // 2, mode="reflect"), images.device)
        for side in images.shape[2:]
    )
    taps = from_host(np.repeat(gains @ bank, images.shape[1], axis=0), images.device)
    planes = images.index_select(2, rows).index_select(3, columns).flatten(0, 1)[None]
    planes = F.conv2d(planes, taps[:, None, None, :], groups=len(taps))
    return F.conv2d(planes, taps[:, None, :, None], groups=len(taps)).reshape(images.shape)


def _cut_out(images: Tensor, draws: Draws) -> Tensor:
    reach = draws.gated(np.full(draws.count, 0.25))[:, None]
    rows, columns = (
        from_host(np.abs((np.arange(side) + 0.5) / side - centre) < reach, images.device)
        for side, centre in zip(images.shape[2:], draws.random.random((2, draws.count, 1)), strict=True)
    )
    return images * (1 - rows[:, None, :, None] * columns[:, None, None, :])


def augment(images: Tensor, p: float, transforms: Collection[Transform]) -> Tensor:
    """Apply each transform to each image (N, C, H, W) with probability p, twice differentiably."""
    if p == 0:
        return images
    count, channels, height, width = images.shape
    size = np.array([[width], [height]])
    # Seeded from torch, so that one seed governs a whole training step.
    draws = Draws(np.random.default_rng(int(torch.randint(2**62, ()))), count, p)
    with torch.autocast(images.device.type, enabled=False):
        images = images.contiguous()
        maps = np.tile(np.eye(3), (count, 1, 1))
        if "blit" in transforms:
            maps = maps @ blit_maps(draws, size)
        if "geometry" in transforms:
            maps = maps @ geometry_maps(draws, size)
        images = warp(images, maps)
        if "color" in transforms:
            matrix, offset = (from_host(part, images.device) for part in color_maps(draws, colours_among(channels)))
            colours, *planes = images.split(colours_among(channels), dim=1)
            colours = torch.baddbmm(offset, matrix, colours.flatten(2)).view(colours.shape)
            images = torch.cat([colours, *planes], dim=1) if planes else colours
        if "filter" in transforms:
            images = _filter_bands(images, band_gains(draws))
        if "noise" in transforms:
            deviation = from_host(np.abs(draws.normal(0.1)), images.device)
            images = images + torch.randn_like(images) * deviation[:, None, None, None]
        if "cutout" in transforms:
            images = _cut_out(images, draws)
        return images


def adjusted_probability(p: float, real_sign: float, images: int, config: Ada) -> float:
    """Raise p if the discriminator was too sure of the last `images` real images; lower it if unsure."""
    change = np.sign(real_sign - config.target) * images / (1000 * config.horizon_kimg)
    return float(np.clip(p + change, 0, config.max_p))
