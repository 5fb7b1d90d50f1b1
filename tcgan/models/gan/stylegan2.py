"""StyleGAN2's generator and discriminator: unconditional, stock conditional or transitional.

Under autocast the convolutions run in the lower precision, while the mappings, styles, the sum of
images and the discriminator's heads stay in float32.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from tcgan.config.registry import register
from tcgan.config.schema.gan import StyleGan2
from tcgan.config.shape import ImageShape
from tcgan.models.gan.interfaces import BaseDiscriminator, BaseGenerator
from tcgan.models.gan.layers import (
    Conv,
    Dense,
    LabelEmbedding,
    Shortcut,
    append_minibatch_std,
    unit_rms,
)
from tcgan.models.gan.modulation import StyledConv, ToImage, modulations
from tcgan.models.gan.ops import downsample, own_precision, pooled, upsample
from tcgan.system.memory_format import laid_out, memory_format

_LARGEST_LAST_SIDE = 8


def _mapping_layers(widths: Sequence[int], config: StyleGan2) -> nn.Sequential:
    return nn.Sequential(*(Dense(*pair, True, config.mapping_lr_scale) for pair in pairwise(widths)))


class Mapping(nn.Module):
    """Maps z and a label to w. The transitional form is first(z) + λ·projection(label), then the other layers."""

    transition: Tensor

    def __init__(self, config: StyleGan2, classes: int) -> None:
        super().__init__()
        width = config.latent_dim
        concatenates = classes > 0 and config.conditioning != "transitional"
        self.embedding = LabelEmbedding(classes, width) if classes else None
        self.first = Dense(2 * width if concatenates else width, width, True, config.mapping_lr_scale)
        self.rest = _mapping_layers([width] * config.mapping_layers, config)
        self.projection = None
        if classes and not concatenates:
            self.projection = Dense(width, width, True, config.mapping_lr_scale)
            self.register_buffer("transition", torch.zeros(()))

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        with own_precision(z.device):
            x = unit_rms(z)
            if self.embedding is None:
                return self.rest(self.first(x))
            if self.projection is None:
                return self.rest(self.first(torch.cat([x, self.embedding(labels)], dim=1)))
            return self.rest(self.first(x) + self.transition * self.projection(self.embedding(labels)))


class Synthesis(nn.Module):
    """Styled convolutions from about 4 px up, whose images at each size are summed."""

    def __init__(self, config: StyleGan2, shape: ImageShape) -> None:
        super().__init__()
        first = shape.pyramid[0]
        width = config.width(first.mean_side)
        self.start = nn.Parameter(torch.randn(width, first.height, first.width))
        self.convs = nn.ModuleList()
        self.to_images = nn.ModuleList()
        for level in shape.pyramid:
            inputs, width = width, config.width(level.mean_side)
            shared = (config.latent_dim, level, config.clamp)
            if level != first:
                self.convs.append(StyledConv(inputs, width, *shared, up=True))
            self.convs.append(StyledConv(width, width, *shared))
            self.to_images.append(ToImage(width, shape.channels, config.latent_dim, config.clamp))
        self.style_count = len(self.convs) + 1

    def constant_noise(self) -> list[Tensor]:
        return [cast(StyledConv, conv).noise for conv in self.convs]

    def forward(self, styles: Sequence[Tensor] | Tensor, noise: Sequence[Tensor]) -> Tensor:
        """Draw images (N, C, H, W) from `style_count` styles (N, W) and a noise map for each convolution."""
        convs = cast(list[StyledConv], list(self.convs))
        to_images = cast(list[ToImage], list(self.to_images))
        stacked = styles if isinstance(styles, Tensor) else torch.stack(list(styles))
        with own_precision(self.start.device) as dtype:
            of_convs, of_images = modulations(convs, to_images, stacked, noise, dtype)
            x = convs[0](laid_out(self.start.to(dtype).expand(stacked.shape[1], -1, -1, -1)), of_convs[0])
            image = to_images[0](x, of_images[0])
            for block in range(1, len(to_images)):
                for index in (2 * block - 1, 2 * block):
                    x = convs[index](x, of_convs[index])
                image = upsample(image) + to_images[block](x, of_images[block])
            return image


@register("generator", "stylegan2", StyleGan2)
class Generator(BaseGenerator):
    """StyleGAN2's generator."""

    def __init__(self, config: StyleGan2, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.latent_dim = config.latent_dim
        self.mapping = Mapping(config, classes)
        self.synthesis = Synthesis(config, shape)


class _DownBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, clamp: float) -> None:
        super().__init__()
        self.conv = Conv(inputs, inputs, 3, clamp)
        self.down = Conv(inputs, outputs, 3, clamp, down=True, gain=math.sqrt(0.5))
        self.shortcut = Shortcut(inputs, outputs, gain=math.sqrt(0.5))

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(downsample(x)).add_(self.down(self.conv(x)))


@register("discriminator", "stylegan2", StyleGan2)
class Discriminator(BaseDiscriminator):
    """StyleGAN2's residual discriminator, with an unconditional head, a conditional one, or both."""

    def __init__(self, config: StyleGan2, shape: ImageShape, classes: int) -> None:
        super().__init__()
        widths = [config.width(level.mean_side) for level in reversed(shape.pyramid)]
        width = widths[-1]
        self.std_group = config.std_group
        self.adds_heads = config.conditioning == "projection"
        self.from_image = Conv(shape.channels, widths[0], 1, config.clamp)
        self.blocks = nn.Sequential(*(_DownBlock(*pair, config.clamp) for pair in pairwise(widths)))
        self.last_conv = Conv(width + 1, width, 3, config.clamp)
        # A size that cannot be halved far would give the dense layer far too many weights.
        self.last_size = tuple(min(side, _LARGEST_LAST_SIDE) for side in shape.pyramid[0][:2])
        self.features = Dense(width * math.prod(self.last_size), width, activate=True)
        self.plain_head = None if classes and config.conditioning == "stock" else Dense(width, 1)
        self.class_head = Dense(width, width) if classes else None
        if classes:
            self.embedding = LabelEmbedding(classes, width)
            self.label_mapping = _mapping_layers([width] * (config.label_layers + 1), config)

    def trunk(self, inputs: Tensor, parts: int = 1) -> Tensor:
        with own_precision(inputs.device) as dtype:
            x = self.blocks(self.from_image(inputs.to(dtype, memory_format=memory_format(inputs.device))))
            x = self.last_conv(append_minibatch_std(x, self.std_group, parts))
            return self.features(pooled(x, self.last_size).flatten(1).float())

    def heads(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute logits (N, heads): the unconditional one, the conditional one, their sum, or both in that order."""
        with own_precision(features.device):
            logits = []
            if self.plain_head is not None:
                logits.append(self.plain_head(features))
            if self.class_head is not None:
                agreement = self.class_head(features) * self.label_mapping(self.embedding(labels))
                logits.append(agreement.sum(dim=1, keepdim=True) / math.sqrt(features.shape[1]))
            both = torch.cat(logits, dim=1)
            return both.sum(dim=1, keepdim=True) if self.adds_heads else both
