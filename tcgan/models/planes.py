"""Finishing the alpha or the mask that a network draws. It imports only torch, since an export carries a copy of it."""

import torch
from torch import Tensor
from torch.nn import functional as F

# A network only comes near to wholly opaque or transparent, so alpha is stretched by this much.
_STRETCH = 1.4
_STRETCH_IF_TRANSLUCENT = 1.05
_MOST_HAZE_OF_CUT_OUTS = 0.05


def _is_near_solid(alpha: Tensor) -> Tensor:
    return F.max_pool2d(alpha, 3, stride=1, padding=1) > 0


def is_translucent(images: Tensor) -> bool:
    """Whether real images (N, C, H, W) in [-1, 1] have faint parts away from any edge, as smoke and shadows do."""
    alpha = images[:, -1:]
    is_visible = alpha > -0.9
    return bool((is_visible & ~_is_near_solid(alpha)).sum() > _MOST_HAZE_OF_CUT_OUTS * is_visible.sum())


def finished(images: Tensor, extra: str | None, translucent: bool = False) -> Tensor:
    """Clean images (N, C, H, W) in about [-1, 1], whose colours are premultiplied, or whose last channel is a mask."""
    if extra is None:
        return images
    colours = images[:, :-1]
    plane = images[:, -1:]
    if extra == "mask":
        return torch.cat([colours, (plane > 0).to(plane.dtype) * 2 - 1], dim=1)
    alpha = (plane * (_STRETCH_IF_TRANSLUCENT if translucent else _STRETCH)).clamp(-1, 1)
    if not translucent:
        alpha = alpha.where(_is_near_solid(plane), -1.0)
    straight = (colours / ((plane + 1) / 2).clamp(1e-2, 1.0)).clamp(-1, 1)
    return torch.cat([straight * (alpha + 1) / 2, alpha], dim=1)


def for_other_tools(images: Tensor, extra: str | None, translucent: bool = False) -> Tensor:
    """The same with straight alpha, as image files have it."""
    images = finished(images, extra, translucent).clamp(-1, 1)
    if extra != "alpha":
        return images
    return torch.cat([images[:, :-1] / ((images[:, -1:] + 1) / 2).clamp(min=1e-4), images[:, -1:]], dim=1)
