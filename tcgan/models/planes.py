"""Finishing the alpha or the mask that a network draws. It imports only torch, since an export carries a copy of it."""

import torch
from torch import Tensor

_SNAP = 1.4  # a network only comes near to wholly opaque or transparent, so that last part is given to it


def finished(images: Tensor, extra: str | None) -> Tensor:
    """Clean images (N, C, H, W) in about [-1, 1], whose colours are premultiplied, or whose last channel is a mask."""
    if extra is None:
        return images
    colours = images[:, :-1]
    plane = images[:, -1:]
    if extra == "mask":
        return torch.cat([colours, (plane > 0).to(plane.dtype) * 2 - 1], dim=1)
    alpha = (plane * _SNAP).clamp(-1, 1)
    straight = (colours / ((plane + 1) / 2).clamp(1e-2, 1.0)).clamp(-1, 1)
    return torch.cat([straight * (alpha + 1) / 2, alpha], dim=1)


def for_other_tools(images: Tensor, extra: str | None) -> Tensor:
    """The same with straight alpha, as image files have it."""
    images = finished(images, extra).clamp(-1, 1)
    if extra != "alpha":
        return images
    return torch.cat([images[:, :-1] / ((images[:, -1:] + 1) / 2).clamp(min=1e-4), images[:, -1:]], dim=1)
