"""DiffAugment (Zhao et al., 2020), in a few operations whose gradients are cheap."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.config.shape import colours_among
from tcgan.models.gan.ops import constant


class Augmentation(NamedTuple):
    """The random choices for a batch, with which a second batch can be augmented alike."""

    colour: Tensor  # (3, N, 1, 1): the changes of saturation, contrast and brightness
    shifts: Tensor  # (2, N, 1): down and across
    centres: Tensor  # (2, N, 1): of the cut-outs
    ground: Tensor | None  # (N, 3, 1, 1): the tint behind an alpha or a mask

    @classmethod
    def drawn_for(cls, images: Tensor) -> Augmentation:
        count, channels, *sides = images.shape
        has_plane = channels > colours_among(channels)
        return cls(
            colour=torch.rand(3, count, 1, 1, device=images.device) - 0.5,
            shifts=torch.randint(2 * _reach(sides) + 1, (2, count, 1), device=images.device),
            centres=torch.randint(max(sides) + 1, (2, count, 1), device=images.device),
            ground=2 * torch.rand(count, 3, 1, 1, device=images.device) - 1 if has_plane else None,
        )


def _reach(sides: list[int]) -> int:
    return min(sides) // 8


@constant
def _saturations(colours: int, device: torch.device) -> Tensor:
    """The colour matrices that keep the saturation, and that triple it."""
    identity = torch.eye(colours, device=device)
    return torch.stack([identity, 3 * identity - 2 / colours])


@constant
def _places(height: int, width: int, padded_width: int, device: torch.device) -> Tensor:
    """Where each pixel of a window at the top left lies, in a flattened image of `padded_width`."""
    return (torch.arange(height, device=device)[:, None] * padded_width + torch.arange(width, device=device)).flatten()


@constant
def _cuts(side: int, centres: int, device: torch.device) -> Tensor:
    """Whether each pixel of an axis is in the half of it that is cut out, for so many evenly spaced centres."""
    starts = torch.arange(centres, device=device)[:, None] * side // (centres - 1) - side // 4
    places = torch.arange(side, device=device)
    return (places >= starts) & (places < starts + side // 2)


def _recoloured(colours: Tensor, changes: Tensor) -> Tensor:
    """Change the saturation, the contrast and the brightness."""
    saturation, contrast, brightness = changes
    pixels = colours.flatten(2)
    kept, tripled = _saturations(colours.shape[1], colours.device)
    matrix = kept.lerp(tripled, saturation)
    offset = torch.addcmul(brightness, pixels.mean(dim=(1, 2), keepdim=True), contrast, value=-1)
    return torch.baddbmm(offset, torch.addcmul(matrix, matrix, contrast), pixels).view(colours.shape)


def _shifted_and_cut(images: Tensor, augmentation: Augmentation) -> Tensor:
    _, channels, *sides = images.shape
    padded = F.pad(images, [_reach(sides)] * 4)
    down, across = augmentation.shifts
    places = _places(*sides, padded.shape[3], images.device) + across.add(down, alpha=padded.shape[3])
    shifted = padded.flatten(2).gather(2, places[:, None].expand(-1, channels, -1)).view(images.shape)
    centres = zip(sides, augmentation.centres, strict=True)
    rows, columns = (_cuts(side, max(sides) + 1, images.device)[centre] for side, centre in centres)
    return shifted.masked_fill(rows[..., None] & columns[:, :, None], 0)


def diff_augment(images: Tensor, augmentation: Augmentation | None = None) -> Tensor:
    """Recolour, shift and cut out every image, by fresh choices unless some are given.

    An alpha or a mask comes after three colours. It also shows in those, as a ground of any tint.
    """
    augmentation = augmentation or Augmentation.drawn_for(images)
    if augmentation.ground is None:
        return _shifted_and_cut(_recoloured(images, augmentation.colour), augmentation)
    colours, plane = images.split(colours_among(images.shape[1]), dim=1)
    colours = _recoloured(colours + (1 - plane) / 2 * augmentation.ground, augmentation.colour)
    return _shifted_and_cut(torch.cat([colours, plane], dim=1), augmentation)
