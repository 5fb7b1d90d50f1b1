"""An example plug-in: a small generator, and the mode-seeking loss of Mao et al. (2019).

tcgan train-gan --recipe examples/mode_seeking.toml --plugin examples/mode_seeking.py
"""

import torch
from pydantic import PositiveInt
from torch import nn

import tcgan


class UpsamplerSettings(tcgan.Settings):
    width: PositiveInt = 32
    latent_dim: PositiveInt = 64


@tcgan.register("generator", "upsampler", UpsamplerSettings)
class Upsampler(nn.Module):
    """A plain convolutional generator. `classes` is the one-hot label times λ, so the labels fade in."""

    def __init__(self, settings, shape, classes):
        super().__init__()
        self.latent_dim = settings.latent_dim
        width = settings.width
        layers = [nn.Linear(self.latent_dim + classes, 16 * width), nn.Unflatten(1, (width, 4, 4))]
        for _ in range(shape.side.bit_length() - 3):
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
            layers += [nn.GroupNorm(1, width), nn.SiLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, shape.channels, 1))

    def forward(self, z, classes):
        return self.layers(torch.cat([z, self.latent_dim**0.5 * classes], dim=1))


class ModeSeekingSettings(tcgan.Settings):
    pairs: PositiveInt = 4


@tcgan.register("generator_loss", "mode-seeking", ModeSeekingSettings)
class ModeSeeking(nn.Module):
    """Grows as two latents with the same label come to give the same image."""

    def __init__(self, settings, shape, classes):
        super().__init__()
        self.pairs = settings.pairs

    def forward(self, step):
        labels = step.fake_labels[: self.pairs]
        z = torch.randn(2 * len(labels), step.latent_dim, device=labels.device)
        first_z, second_z = z.chunk(2)
        first, second = step.generate(z, labels.repeat(2)).chunk(2)
        return (first_z - second_z).abs().mean() / ((first - second).abs().mean() + 1e-3)
