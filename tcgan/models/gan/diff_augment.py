"""DiffAugment (Zhao et al., 2020), as a few matrix products, whose gradients are cheap."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.config.shape import colours_among
from tcgan.models.gan.ops import constant


@constant
def _saturations(colours: int, device: torch.device) -> Tensor:
    """The colour matrices that keep the saturation, and that triple it."""
    identity = torch.eye(colours, device=device)
    return torch.stack([identity, 3 * identity - 2 / colours])


@constant
def _shifts(side: int, reach: int, device: torch.device) -> Tensor:
    """The matrix (side, side) of each shift by up to `reach` pixels either way."""
    return F.pad(torch.eye(side, device=device), [reach, reach]).unfold(1, side, 1).transpose(0, 1)


@constant
def _cuts(side: int, centres: int, device: torch.device) -> Tensor:
    """Whether each pixel of an axis is in the half of it that is cut out, for so many evenly spaced centres."""
    starts = torch.arange(centres, device=device)[:, None] * side // (centres - 1) - side // 4
    places = torch.arange(side, device=device)
    return (places >= starts) & (places < starts + side // 2)


def _recoloured(colours: Tensor) -> Tensor:
    """Change the saturation, the contrast and the brightness."""
    saturation, contrast, brightness = torch.rand(3, len(colours), 1, 1, device=colours.device) - 0.5
    pixels = colours.flatten(2)
    kept, tripled = _saturations(colours.shape[1], colours.device)
    matrix = kept.lerp(tripled, saturation)
    offset = torch.addcmul(brightness, pixels.mean(dim=(1, 2), keepdim=True), contrast, value=-1)
    return torch.baddbmm(offset, torch.addcmul(matrix, matrix, contrast), pixels).view(colours.shape)


def _shifted_and_cut(images: Tensor) -> Tensor:
    count, channels, *sides = images.shape
    reach = min(sides) // 8
    shifts = torch.randint(2 * reach + 1, (2, count, 1), device=images.device).expand(-1, -1, channels)
    centres = torch.randint(max(sides) + 1, (2, count, 1), device=images.device)
    down, across = (_shifts(side, reach, images.device)[shift] for side, shift in zip(sides, shifts, strict=True))
    rows, columns = (_cuts(side, max(sides) + 1, images.device)[at] for side, at in zip(sides, centres, strict=True))
    return (down @ images @ across).masked_fill_(rows[..., None] & columns[:, :, None], 0)


def diff_augment(images: Tensor) -> Tensor:
    """Recolour, shift and cut out every image.

    An alpha or a mask comes after three colours. It also shows in those, as a ground of any tint.
    """
    count, channels = images.shape[:2]
    if channels == colours_among(channels):
        return _shifted_and_cut(_recoloured(images))
    colours, plane = images.split(colours_among(channels), dim=1)
    colours = colours + (1 - plane) / 2 * (2 * torch.rand(count, 3, 1, 1, device=images.device) - 1)
    return _shifted_and_cut(torch.cat([_recoloured(colours), plane], dim=1))
