"""Reframed views of training images: zoomed, turned and shifted before they are encoded.

Moving latents only repeats their values, and resampling blurs them. Each view has latents of its own, which are as
sharp as the image's, so they are far harder to learn by heart.
"""

import zlib

import numpy as np
import torch

from tcgan.models.warping import affine_maps, warped
from tcgan.system.pixels import GROUND

MOST_VIEWS = 64  # of one image
PARAMETERS = 5
_ZOOM_OCTAVES = 0.2
_ZOOM_BIAS = 0.5  # deviations: into a photograph, whose borders are reflected, and out of a sprite, which would be cut
_TURN = 0.25  # radians
_SHIFT = 0.1  # half sides


def reframed(images: np.ndarray, view: int, mirror: bool, has_alpha: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A view of each uint8 image (N, H, W, C), which depends on it alone, and what was done (N, PARAMETERS).

    Odd views are mirrored. The network is told so, unless mirror images are as true as the originals.
    """
    draws = [np.random.default_rng([view, zlib.crc32(image.tobytes())]).standard_normal(4) for image in images]
    zoom, turn, *shifts = torch.tensor(np.array(draws)).float().clamp(-2, 2).T
    zoom = zoom + (_ZOOM_BIAS if has_alpha else -_ZOOM_BIAS)
    scale = 2 ** (_ZOOM_OCTAVES * zoom)
    maps = affine_maps(-scale if view % 2 else scale, scale, _TURN * turn, _SHIFT * torch.stack(shifts))
    values = torch.tensor(images).permute(0, 3, 1, 2).float()
    if has_alpha:  # beyond a sprite's frame lies nothing, and not its reflection
        nothing = torch.tensor([GROUND, GROUND, GROUND, 0]).view(-1, 1, 1)
        moved = warped(values - nothing, maps, "zeros") + nothing
    else:
        moved = warped(values, maps)
    told = torch.stack([zoom, turn, *shifts, torch.full_like(zoom, view % 2 and not mirror)], dim=1)
    if view % 2:  # the same framing of the mirror image
        told[:, 1:3] *= -1
    return moved.round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy(), told.numpy()
