"""Stored images as pictures.

A stored image is uint8 (H, W, C): one or three colours, and then perhaps its alpha or its mask. Transparent colours are
stored as they look on mid-grey, which in [-1, 1] is premultiplied alpha. So the colours alone are always a picture.
"""

from typing import Literal

import numpy as np
from PIL import Image, ImageFilter

Extra = Literal["alpha", "mask"]  # what the channel after the colours holds

GROUND = 128
_CHECK = 8


def colours_of(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., : 1 if pixels.shape[-1] < 3 else 3]


def to_image(pixels: np.ndarray, extra: Extra | None = None) -> Image.Image:
    """The picture for a file: grey, RGB or RGBA. A mask is no part of it."""
    colours = colours_of(pixels)
    if extra != "alpha":
        return Image.fromarray(colours[:, :, 0] if colours.shape[2] == 1 else colours)
    alpha = pixels[:, :, -1:]
    straight = GROUND + (colours - np.float32(GROUND)) * 255 / alpha.clip(min=1)
    return Image.fromarray(np.dstack([(straight.round().clip(0, 255) * (alpha > 0)).astype(np.uint8), alpha]))


def mask_of(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray((pixels[:, :, -1] > 127) * np.uint8(255))


def shown(pixels: np.ndarray, extra: Extra | None, size: tuple[int, int]) -> Image.Image:
    """The picture for a grid: transparency lies on a chequerboard, and a mask is outlined in red."""
    extra = extra if pixels.shape[2] % 2 == 0 else None  # plain images may stand beside others
    resampling = Image.Resampling.NEAREST if size[0] >= pixels.shape[1] else Image.Resampling.LANCZOS
    image = to_image(pixels, extra).resize(size, resampling)
    if extra == "alpha":
        is_dark = (np.indices(size[::-1]) // _CHECK).sum(axis=0) % 2
        ground = Image.fromarray((200 - 40 * is_dark).astype(np.uint8))
        return Image.alpha_composite(ground.convert("RGBA"), image).convert("RGB")
    if extra == "mask":
        mask = mask_of(pixels).resize(size, Image.Resampling.NEAREST)
        # Outside the marked pixels, so that it hides none of them.
        outline = np.asarray(mask.filter(ImageFilter.MaxFilter(3))) > np.asarray(mask)
        image = image.convert("RGB")
        image.paste("red", mask=Image.fromarray(outline))
    return image
