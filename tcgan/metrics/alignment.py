"""Laying one image over another, whatever their brightness, contrast and colour.

Images are grey thumbnails (..., SIDE, SIDE) in grey levels. Only their central window is compared, since a
shifted or turned copy has lost its border. A pose is a 3 × 3 matrix that takes a point of the window to a point
of a thumbnail, which runs from −1 to 1 along both axes.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.system.device import device
from tcgan.system.pixels import colours_of

SIDE = 32
_BORDER = 4
WINDOW = SIDE - 2 * _BORDER
_SKETCH = 12
_LUMA = (0.299, 0.587, 0.114)
_PIXELS_AT_ONCE = 2**20
_SHIFTS = tuple(step / 12 for step in range(-3, 4))  # up to an eighth of the image, which is 2 wide
_ZOOMS = (0.83, 0.91, 1, 1.1, 1.2)
_DEGREES = (-10, -5, 0, 5, 10)
_REFINEMENTS = 4
_LONGEST_STEP = 0.06
_DAMPING = 0.3
# In squared grey levels. Contrast below this is rounding, which must not be raised to look like texture.
_FAINTEST_CONTRAST = 0.1


def thumbnails(pixels: np.ndarray) -> Tensor:
    """Turn uint8 images (N, H, W, C) into thumbnails (N, SIDE, SIDE) of mean 0."""
    pixels = colours_of(pixels)
    count, height, width, channels = pixels.shape
    weights = torch.tensor(_LUMA if channels == 3 else (1.0,), device=device())
    down = _resizing(height)
    across = torch.kron(_resizing(width), weights[None])
    small = torch.empty(count, SIDE, SIDE, device=device())
    step = max(_PIXELS_AT_ONCE // (height * width), 1)
    for start in range(0, count, step):
        images = torch.from_numpy(np.array(pixels[start : start + step])).to(device())
        small[start : start + step] = down @ (images.flatten(2).float() @ across.T)
    return small - small.mean(dim=(1, 2), keepdim=True)


def window(images: Tensor) -> Tensor:
    """The central windows (..., WINDOW, WINDOW) of thumbnails."""
    return images[..., _BORDER:-_BORDER, _BORDER:-_BORDER]


def blurred(images: Tensor, sigma: float) -> Tensor:
    """Blur square images (..., S, S) with a Gaussian of `sigma` pixels."""
    matrix = _gaussian(images.shape[-1], sigma)
    return matrix @ images @ matrix.T


def normalised_detail(windows: Tensor) -> Tensor:
    """Divide the detail of windows by its local contrast, so that lighting has no effect."""
    detail = blurred(windows, 0.7) - blurred(windows, 1.5)
    energy = detail.square()
    # The floor rises with the image's contrast, or a JPEG's ringing on a plain ground would count as texture.
    floor = _FAINTEST_CONTRAST + 0.05 * energy.mean(dim=(-2, -1), keepdim=True)
    return detail * (blurred(energy, 2.0) + floor).rsqrt()


def unit(images: Tensor) -> Tensor:
    """Flatten images (..., S, S) to vectors of length 1. A blank one stays near 0."""
    return F.normalize(images.flatten(-2), dim=-1, eps=0.1)


def starting_poses(aspect: float) -> Tensor:
    """Poses (P, 3, 3), plain and mirrored, near enough together for `refined_poses` to reach those between them.

    `aspect` is the images' width over their height.
    """
    shifted = [(1.0, 0.0, x, y) for x in _SHIFTS for y in _SHIFTS if x or y]
    turned = [(zoom, math.radians(degrees), 0.0, 0.0) for zoom in _ZOOMS for degrees in _DEGREES]
    steps = [(zoom * math.cos(angle) - 1, zoom * math.sin(angle), x, y) for zoom, angle, x, y in shifted + turned]
    poses = _poses(torch.tensor(steps, device=device()), aspect)
    mirror = torch.diag(torch.tensor([-1.0, 1, 1], device=device()))
    return torch.cat([poses, mirror @ poses])


def sketches(images: Tensor, poses: Tensor) -> Tensor:
    """Describe N thumbnails at each of P poses by short unit vectors (N, P, D), whose products rank matches."""
    grid = _points(_SKETCH) @ poses[:, :2].mT
    # All images share the poses, so they pass as the channels of one.
    sampled = F.grid_sample(blurred(images, 0.8)[None], grid[None], padding_mode="border", align_corners=False)
    coarse = sampled[0].unflatten(-1, (_SKETCH, _SKETCH))
    detail = coarse - blurred(coarse, 1.0)
    detail = detail * (blurred(detail.square(), 1.5) + _FAINTEST_CONTRAST).rsqrt()
    # Stripes and horizons are common to many images, and would crowd the true source out.
    for axis in (-1, -2):
        detail = detail - 0.7 * detail.mean(dim=axis, keepdim=True)
    return unit(detail)


def windows_at(images: Tensor, poses: Tensor, mode: str = "bilinear") -> Tensor:
    """The windows (N, K, WINDOW, WINDOW) of thumbnails (N, K, SIDE, SIDE), each at its own pose."""
    grid = _points(WINDOW) @ poses.flatten(0, 1)[:, :2].mT
    sampled = F.grid_sample(images.flatten(0, 1)[:, None], grid[:, None], mode, "border", align_corners=False)
    return sampled.reshape(*images.shape[:2], WINDOW, WINDOW)


def refined_poses(windows: Tensor, candidates: Tensor, poses: Tensor, aspect: float) -> Tensor:
    """Improve the poses (N, K, 3, 3) that lay K thumbnails (N, K, SIDE, SIDE) over each of N windows.

    This is inverse compositional Lucas-Kanade, with a correlation as its objective.
    """
    contrast = blurred(_band(windows).square(), 3.0)
    weights = (contrast + _FAINTEST_CONTRAST).rsqrt()[:, None]

    def features(images: Tensor) -> Tensor:
        return (_band(images) * weights).flatten(2)

    target = features(windows[:, None])
    length = target.norm(dim=2, keepdim=True).clamp(min=0.1)
    target = target / length
    jacobian = features(_motions(windows, aspect)) / length
    # A change along the target is one of contrast alone, which a correlation ignores.
    jacobian = jacobian - jacobian @ target.mT * target
    # Damping keeps a pose still where the image does not fix it, as along a stripe.
    hessian = jacobian @ jacobian.mT + _DAMPING * torch.eye(4, device=device())
    solver = torch.linalg.solve(hessian, jacobian)
    for _ in range(_REFINEMENTS):
        seen = F.normalize(features(windows_at(candidates, poses)), dim=2)
        steps = -(seen @ solver.mT) / (seen @ target.mT).clamp(min=0.5)
        poses = poses @ _poses(steps.clamp(-_LONGEST_STEP, _LONGEST_STEP), aspect)
    return poses


@cache
def _resizing(length: int) -> Tensor:
    """Antialiased bicubic resizing of one axis, as a matrix (SIDE, length)."""
    resized = F.interpolate(torch.eye(length)[None, None], (SIDE, length), mode="bicubic", antialias=True)
    return resized[0, 0].contiguous().to(device())


@cache
def _gaussian(length: int, sigma: float) -> Tensor:
    places = torch.arange(length, device=device())
    return torch.softmax(-0.5 * ((places[:, None] - places) / sigma) ** 2, dim=1)


@cache
def _points(count: int) -> Tensor:
    """A grid of `count` × `count` points over the window, as rows (x, y, 1)."""
    places = ((torch.arange(count, device=device()) + 0.5) * 2 / count - 1) * WINDOW / SIDE
    y, x = torch.meshgrid(places, places, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=-1).flatten(0, 1)


def _band(images: Tensor) -> Tensor:
    return blurred(images, 0.8) - blurred(images, 2.0)


def _poses(steps: Tensor, aspect: float) -> Tensor:
    """The poses (..., 3, 3) that lie `steps` (..., 4) of zoom, turn, x and y from the identity."""
    zoom, turn, x, y = steps.unbind(-1)
    zero = torch.zeros_like(zoom)
    rows = [1 + zoom, -turn / aspect, x], [turn * aspect, 1 + zoom, y], [zero, zero, zero + 1]
    return torch.stack([torch.stack(row, dim=-1) for row in rows], dim=-2)


def _motions(windows: Tensor, aspect: float) -> Tensor:
    """The derivatives (N, 4, WINDOW, WINDOW) of windows by the four steps of `_poses`."""
    by_y, by_x = torch.gradient(windows, spacing=2 / SIDE, dim=(1, 2))
    x, y, _ = _points(WINDOW).T.unflatten(1, (WINDOW, WINDOW))
    return torch.stack([by_x * x + by_y * y, by_y * x * aspect - by_x * y / aspect, by_x, by_y], dim=1)
