"""Features for following a run without a download: fixed random filters, whitened on the real images.

A distance on pixels stops moving once colours and layout are right, long before the pictures are good.
Edge and texture energies go on telling snapshots apart.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.metrics.features import features_of
from tcgan.metrics.networks import Extractor
from tcgan.system.device import device

_WIDTHS = ((3, 32), (32, 64), (64, 96))
_LARGEST_SIDE = 64
_MAIN_AXES = 16


def texture_extractor(real: np.ndarray) -> Extractor:
    random = np.random.RandomState(0)
    filters = []
    for inputs, outputs in _WIDTHS:
        taps = random.randn(outputs, inputs, 3, 3) * (2 / (9 * inputs)) ** 0.5
        # Nearly zero-mean, so that they answer to structure more than to brightness.
        filters.append(torch.tensor(taps - 0.9 * taps.mean(axis=(2, 3), keepdims=True)).float().to(device()))

    def energies(images: Tensor) -> Tensor:
        x = images.expand(-1, 3, -1, -1) / 127.5 - 1
        means = []
        for weight in filters:
            x = F.conv2d(x, weight, padding=1).relu_()
            means.append(x.mean(dim=(2, 3)))
            x = F.avg_pool2d(x, 2)
        return (torch.cat(means, dim=1) + 1e-3).log()

    plain = Extractor("textures", "random", min(*real.shape[1:3], _LARGEST_SIDE), "area", energies)
    features = features_of(plain, real).double()
    variances, axes = torch.linalg.eigh(features.t().cov(correction=0))
    # Few images say little about the weak directions, which are then amplified less.
    floor = 1e-3 * max((400 / len(real)) ** 2, 1) * variances.mean() + 1e-9
    mean, whitening = (x.float().to(device()) for x in (features.mean(dim=0), axes * (variances + floor).rsqrt()))
    return replace(plain, network=lambda images: (energies(images) - mean) @ whitening)


def texture_gap(real: Tensor, fake: Tensor) -> float:
    """How far two sets' means and deviations differ along the main axes of texture, in real variances.

    `real` are the features that the extractor was whitened on, so its last axes are the main ones. Unlike the whole
    Fréchet distance, this is about 0 for unseen real images however few there are, so one threshold serves every set.
    """
    axes = min(max(len(real) // 8, 1), _MAIN_AXES)
    real_deviation, real_mean = torch.std_mean(real[:, -axes:], dim=0)
    fake_deviation, fake_mean = torch.std_mean(fake[:, -axes:], dim=0)
    squares = (real_mean - fake_mean).square() + (real_deviation - fake_deviation).square()
    by_chance = 1.5 * (1 / len(real) + 1 / len(fake))
    return max(float((squares / real_deviation.square().clamp(min=1e-2)).mean()) - by_chance, 0.0)


def contour_extractor() -> Extractor:
    """Measures how well neighbouring edges agree in direction, at two scales.

    Smears can have the real images' colours and textures, but they lack the long edges of objects.
    """

    def coherence(images: Tensor) -> Tensor:
        across = F.avg_pool2d(images.diff(dim=3), (2, 1), stride=1)
        down = F.avg_pool2d(images.diff(dim=2), (1, 2), stride=1)
        # The structure tensor of each window of 4 × 4, and the contrast between its two eigenvalues.
        xx, yy, xy = (F.avg_pool2d(p.mean(dim=1), 4, stride=1) for p in (across * across, down * down, across * down))
        return (torch.hypot(xx - yy, 2 * xy) / (xx + yy + 4)).mean(dim=(1, 2))

    def both_scales(images: Tensor) -> Tensor:
        return torch.stack([coherence(images), coherence(F.avg_pool2d(images, 2))], dim=1)

    return Extractor("contours", "none", 32, "area", both_scales)


def contour_deficit(real: Tensor, fake: Tensor) -> float:
    """How far the samples' contours fall short of the real images', in real standard deviations."""
    return float(((real.mean(dim=0) - fake.mean(dim=0)) / real.std(dim=0).clamp(min=0.03)).mean())
