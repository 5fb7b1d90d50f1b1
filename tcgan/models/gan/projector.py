"""Finding the style and the noise from which a generator draws a given image (Karras et al., 2020, appendix D)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.models.gan.interfaces import BaseGenerator
from tcgan.system.device import device, seeded

STEPS = 300
_CANDIDATES = 256
_LATENTS_FOR_A_SPREAD = 2048
_RATE = 0.1
_NOISE_FROM = 0.3  # the share of the steps in which the style alone must explain the image
_STYLE_PRIOR = 1e-4
_NOISE_PRIOR = 1.0
_SMALLEST_SIDE = 8


def _pyramid(images: Tensor) -> list[Tensor]:
    levels = [images]
    while min(levels[-1].shape[2:]) >= 2 * _SMALLEST_SIDE:
        levels.append(F.avg_pool2d(levels[-1], 2))
    return levels


def _distances(images: Tensor, targets: Tensor) -> Tensor:
    """Each image's error over all scales. The root keeps its gradient strong as the error vanishes."""
    return torch.stack([level.square().mean(dim=(1, 2, 3)) for level in _pyramid(images - targets)]).mean(0).sqrt()


def _structure(noise: Tensor) -> Tensor:
    """How far neighbouring values of each noise map agree, as they do once the image leaks into the noise."""
    products = [level * level.roll(1, axis) for level in _pyramid(noise) for axis in (2, 3)]
    return torch.stack([product.mean(dim=(1, 2, 3)).square() for product in products]).sum(dim=0)


def _unit(noise: Tensor) -> Tensor:
    return F.layer_norm(noise, noise.shape[1:])


def _styles(generator: BaseGenerator, labels: Tensor) -> Tensor:
    with seeded("projection"):
        return generator.mapping(torch.randn(len(labels), generator.latent_dim, device=device()), labels)


def _drawn(generator: BaseGenerator, styles: Tensor, noise: Sequence[Tensor]) -> Tensor:
    return generator.synthesis([styles] * generator.synthesis.style_count, noise)


@torch.no_grad()
def nearest_styles(generator: BaseGenerator, targets: Tensor, labels: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Of some random styles of these classes, the one whose image is nearest to each target, and its label."""
    candidates = torch.tensor(labels, device=device()).repeat(math.ceil(_CANDIDATES / len(labels)))
    styles = _styles(generator, candidates)
    noise = generator.synthesis.constant_noise()
    thumbnails = torch.cat([_pyramid(_drawn(generator, part, noise))[-1] for part in styles.split(8)])
    nearest = torch.cdist(_pyramid(targets)[-1].flatten(1), thumbnails.flatten(1)).argmin(dim=1)
    return styles[nearest], candidates[nearest]


def project(
    generator: BaseGenerator, targets: Tensor, label: int, on_step: Callable[[], None]
) -> tuple[Tensor, list[Tensor]]:
    """Optimise a style (N, W) and noise maps for images (N, C, H, W) of one class."""
    with torch.no_grad():
        # In units of the class's own spread, so that a style moves only where the generator has learnt to draw.
        typical = _styles(generator, torch.full((_LATENTS_FOR_A_SPREAD,), label, device=device()))
        _, deviations, axes = torch.linalg.svd((typical - typical.mean(dim=0)).cpu(), full_matrices=False)
        spread = (deviations[:, None] * axes / len(typical) ** 0.5).to(device())
        start, _ = nearest_styles(generator, targets, [label])
    offsets = targets.new_zeros(len(targets), len(spread)).requires_grad_()
    planes = generator.synthesis.constant_noise()
    noise = [plane.expand(len(targets), 1, -1, -1).clone().requires_grad_() for plane in planes]
    optimizer = torch.optim.Adam([offsets, *noise], betas=(0.9, 0.99))
    for step in range(STEPS):
        done = step / STEPS
        optimizer.param_groups[0]["lr"] = _RATE * min(1, 20 * (step + 1) / STEPS, 3 * (1 - done))
        moving = [offsets, *noise] if done >= _NOISE_FROM else [offsets]
        with torch.enable_grad():
            maps = list(map(_unit, noise))
            images = _drawn(generator, start + offsets @ spread, maps)
            # A file's pixels are clipped, so values beyond a saturated one are no error.
            images = images.where((targets.abs() < 1) | (images * targets < 1), targets)
            loss = _distances(images, targets) + _STYLE_PRIOR * offsets.square().mean(dim=1)
            loss = sum((_NOISE_PRIOR * _structure(plane) for plane in maps), loss)
            optimizer.zero_grad()
            loss.sum().backward(inputs=moving)
        optimizer.step()
        on_step()
    return (start + offsets @ spread).detach(), [_unit(plane).detach() for plane in noise]
