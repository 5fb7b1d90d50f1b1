"""BigGAN (Brock et al., 2019) and ContraGAN (Kang and Park, 2020), with the same parts as StyleGAN2's networks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from tcgan.config.registry import register
from tcgan.config.schema.gan import BigGan
from tcgan.config.shape import ImageShape
from tcgan.models.gan.interfaces import BaseDiscriminator, BaseGenerator
from tcgan.system.memory_format import laid_out
from tcgan.training.batch_norm import SharedBatchNorm

_CHUNK = 20  # values of z for each block, and for the first layer
_CLASS_WIDTH = 128
_CONTRAST_WIDTH = 1024


def _normed[Layer: (nn.Linear, nn.Conv2d, nn.Embedding)](layer: Layer) -> Layer:
    nn.init.orthogonal_(layer.weight)
    if (bias := getattr(layer, "bias", None)) is not None:
        nn.init.zeros_(bias)
    return spectral_norm(layer)  # type: ignore[return-value]


def _conv(inputs: int, outputs: int, size: int, bias: bool = True) -> nn.Conv2d:
    return _normed(nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias))


class Attention(nn.Module):
    """SAGAN's self-attention, behind a gate that starts shut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        narrow = max(channels // 8, 1)
        self.query = _conv(channels, narrow, 1, False)
        self.key = _conv(channels, narrow, 1, False)
        self.value = _conv(channels, channels // 2, 1, False)
        self.out = _conv(channels // 2, channels, 1, False)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        key, value = (F.max_pool2d(layer(x), 2).flatten(2) for layer in (self.key, self.value))
        attended = (self.query(x).flatten(2).mT @ key).softmax(dim=2) @ value.mT
        return x + self.gate * self.out(attended.mT.unflatten(2, x.shape[2:]))


class _ConditionalNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = SharedBatchNorm(channels, eps=1e-4, affine=False)
        self.gain, self.shift = (_normed(nn.Linear(_CHUNK + _CLASS_WIDTH, channels, bias=False)) for _ in range(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        gain = 1 + self.gain(condition)
        shift = self.shift(condition)
        return torch.addcmul(shift[:, :, None, None], self.norm(x), gain[:, :, None, None]).relu_()


class _UpBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool) -> None:
        super().__init__()
        self.norm1 = _ConditionalNorm(inputs)
        self.conv1 = _conv(inputs, outputs, 3)
        self.norm2 = _ConditionalNorm(outputs)
        self.conv2 = _conv(outputs, outputs, 3)
        self.shortcut = _conv(inputs, outputs, 1)
        self.attention = Attention(outputs) if attends else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.conv1(F.interpolate(self.norm1(x, condition), scale_factor=2))
        return self.attention(self.conv2(self.norm2(h, condition)) + F.interpolate(self.shortcut(x), scale_factor=2))


class Mapping(nn.Module):
    """Puts z beside the class's embedding."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(max(classes, 1), _CLASS_WIDTH)
        nn.init.orthogonal_(self.embedding.weight)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return torch.cat([z, self.embedding(labels)], dim=1)


class Synthesis(nn.Module):
    """Residual blocks, each conditioned on the class and on its own chunk of z."""

    style_count = 1

    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.first = _normed(nn.Linear(_CHUNK, 16 * widths[0]))
        self.blocks = nn.ModuleList(
            _UpBlock(*pair, attends=index == len(widths) - 3) for index, pair in enumerate(pairwise(widths))
        )
        self.norm = SharedBatchNorm(widths[-1], eps=1e-4)
        self.to_image = _conv(widths[-1], channels, 3)

    def constant_noise(self) -> list[Tensor]:
        return []

    def forward(self, styles: Sequence[Tensor], noise: Sequence[Tensor]) -> Tensor:
        z, embedding = styles[0].tensor_split([-_CLASS_WIDTH], dim=1)
        first, *chunks = z.split(_CHUNK, dim=1)
        x = self.first(first).view(z.shape[0], 4, 4, -1).permute(0, 3, 1, 2)
        for block, chunk in zip(self.blocks, chunks, strict=True):
            x = block(x, torch.cat([embedding, chunk], dim=1))
        return self.to_image(self.norm(x).relu()).float().tanh()


@register("generator", "biggan", BigGan)
class Generator(BaseGenerator):
    """BigGAN's generator."""

    def __init__(self, config: BigGan, shape: ImageShape, classes: int) -> None:
        super().__init__()
        widths = [config.width * multiplier for multiplier in config.multipliers(shape.side)[0]]
        self.latent_dim = _CHUNK * len(widths)
        self.mapping = Mapping(classes)
        self.synthesis = Synthesis(widths, shape.channels)


class _DownBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, is_first: bool, pools: bool) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.Identity() if is_first else nn.ReLU(), _conv(inputs, outputs, 3), nn.ReLU(), _conv(outputs, outputs, 3)
        )
        self.shortcut = _conv(inputs, outputs, 1) if pools or inputs != outputs else nn.Identity()
        self.pool = nn.AvgPool2d(2) if pools else nn.Identity()
        self.attention = Attention(outputs) if is_first else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.attention(self.pool(self.main(x)) + self.shortcut(self.pool(x)))


@register("discriminator", "biggan", BigGan)
class Discriminator(BaseDiscriminator):
    """BigGAN's discriminator, with a projection or ContraGAN's contrastive head."""

    def __init__(self, config: BigGan, shape: ImageShape, classes: int) -> None:
        super().__init__()
        widths = [shape.channels, *(config.width * multiplier for multiplier in config.multipliers(shape.side)[1])]
        pooling = 2 if shape.side <= 32 else len(widths) - 2
        self.blocks = nn.Sequential(
            *(_DownBlock(*pair, index == 0, index < pooling) for index, pair in enumerate(pairwise(widths)))
        )
        self.plain_head = _normed(nn.Linear(widths[-1], 1))
        contrasts = config.conditioning == "contrastive" and classes > 0
        self.contrast_head = _normed(nn.Linear(widths[-1], _CONTRAST_WIDTH)) if contrasts else None
        self.embedding = (
            _normed(nn.Embedding(classes, _CONTRAST_WIDTH if contrasts else widths[-1])) if classes else None
        )

    def trunk(self, inputs: Tensor, parts: int = 1) -> Tensor:
        return self.blocks(laid_out(inputs)).relu().float().sum(dim=(2, 3))

    def heads(self, features: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            logits = self.plain_head(features)
            if self.embedding is None or self.contrast_head is not None:
                return logits
            return logits + (self.embedding(labels) * features).sum(dim=1, keepdim=True)

    def contrastive_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """ContraGAN's 2C loss at τ = 1: each image should be near its class's proxy and its classmates."""
        assert self.contrast_head is not None and self.embedding is not None
        with torch.autocast(features.device.type, enabled=False):
            images = F.normalize(self.contrast_head(features))
            proxies = F.normalize(self.embedding(labels))
            to_proxy = (images * proxies).sum(dim=1).exp()
            to_others = (images @ images.t()).exp() * (1 - torch.eye(len(images), device=images.device))
            to_classmates = (to_others * (labels[:, None] == labels)).sum(dim=1)
            return ((to_proxy + to_others.sum(dim=1)).log() - (to_proxy + to_classmates).log()).mean()
