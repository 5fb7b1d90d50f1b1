"""A discriminator on frozen pretrained features (Sauer et al., 2021), with an unconditional and a conditional head."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.registry import register
from tcgan.config.schema.gan import StyleGan2
from tcgan.config.shape import ImageShape
from tcgan.metrics.networks import fold_norms, pretrained_timm
from tcgan.models.gan.diff_augment import Augmentation, diff_augment
from tcgan.models.gan.interfaces import BaseDiscriminator
from tcgan.models.gan.ops import linear_map, own_precision, pooled, spread_out
from tcgan.models.gan.spectral import SpectralConvolution, normalised_filters
from tcgan.system.device import device
from tcgan.system.memory_format import laid_out, placed, safely_laid_out

BACKBONE = "mobilenetv3_small_100.lamb_in1k"
CREDIT = f"timm/{BACKBONE} (Apache-2.0, trained on ImageNet-1k), in the discriminator"
_STAGES = {0: 16, 1: 24, 3: 48, 4: 96}  # by block, its channels, at strides 4, 8, 16 and 32
_WIDTHS = (32, 64, 64, 64)
_COARSEST_STRIDE = 32
FINE_CHANNELS = _STAGES[3]
LAST_CHANNELS = 576
_HEAD_WIDTH = 64
_HEAD_GAIN = 4  # makes the heads learn that much faster
_PATCHES_A_SIDE = 4


class _StridedDepthwise(nn.Module):
    """A frozen depthwise convolution of stride 2. PyTorch's own gradient of it is many times slower in bf16."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.flipped = nn.Parameter(convolution.weight.detach().flip(2, 3))
        self.bias = convolution.bias
        self.padding = convolution.kernel_size[0] // 2

    def forward(self, x: Tensor) -> Tensor:
        groups = len(self.weight)

        def function(x: Tensor) -> Tensor:
            return F.conv2d(x, self.weight, self.bias, 2, self.padding, groups=groups)

        def adjoint(gradient: Tensor) -> Tensor:
            return F.conv2d(spread_out(gradient, *x.shape[2:]), self.flipped, None, 1, self.padding, groups=groups)

        return linear_map(x, function, adjoint)


@cache
def backbone(dtype: torch.dtype = torch.float32) -> Any:
    """Load the pretrained network, in the precision of its passes. It is frozen, so it is no part of a run's state."""
    with torch.random.fork_rng([]):
        network: Any = fold_norms(pretrained_timm(BACKBONE))
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Conv2d) and min(layer.groups, layer.stride[0]) > 1:
            network.set_submodule(name, _StridedDepthwise(layer))
        elif isinstance(layer, nn.Hardswish):
            layer.inplace = False  # or its gradient would need a copy of the input
    mean, deviation = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    placed(network.requires_grad_(False), device()).to(dtype)
    # These take images in [-1, 1] to what it was trained on.
    network.gain = (0.5 / deviation).to(device())
    network.offset = ((0.5 - mean) / deviation).to(device())
    return network


def feature_maps(colours: Tensor, size: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """The backbone's maps at strides 4, 8, 16 and 32, and then its last one, of images that are resized to `size`."""
    network = backbone(dtype)
    x = laid_out(torch.addcmul(network.offset, colours, network.gain))
    if list(x.shape[2:]) != list(size):
        x = F.interpolate(x, size, mode="bilinear")
    x = network.bn1(network.conv_stem(x.to(dtype)))
    maps = []
    for number, block in enumerate(network.blocks):
        x = block(x)
        if number in _STAGES:
            maps.append(x)
    return [*maps, x]


class Projection(nn.Module):
    """Maps images to the backbone's features at four scales, mixed across channels and scales by fixed weights."""

    def __init__(self, shape: ImageShape, doubled_up_to: int) -> None:
        super().__init__()
        side = shape.short_side
        scale = max(min(2 * side, doubled_up_to), side, 64) / side
        self.size = [round(scale * length / _COARSEST_STRIDE) * _COARSEST_STRIDE for length in shape[:2]]
        self.shapes = [(*(n // 4 >> level for n in self.size), width) for level, width in enumerate(_WIDTHS)]
        for level, (channels, width) in enumerate(zip(_STAGES.values(), _WIDTHS, strict=True)):
            self.register_buffer(f"within{level}", torch.randn(width, channels, 1, 1) / channels**0.5)
        for level, (width, coarser) in enumerate(pairwise(_WIDTHS)):
            self.register_buffer(f"across{level}", torch.randn(width, coarser, 1, 1) / coarser**0.5)
        if shape.channels > shape.colours:
            self.register_buffer("of_plane", torch.randn(_WIDTHS[0], 1, 4, 4) / 4)

    def _mixers(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """The fixed weights by their names, cast all at once."""
        stored = dict(self.named_buffers())
        joined = torch.cat([weight.flatten() for weight in stored.values()]).to(dtype)
        parts = joined.split([weight.numel() for weight in stored.values()])
        return {name: part.view_as(stored[name]) for name, part in zip(stored, parts, strict=True)}

    def forward(self, images: Tensor, augmentation: Augmentation | None = None) -> Tensor:
        """A row an image, holding all scales and then the last features, pooled."""
        with own_precision(images.device) as dtype:
            colours, *planes = diff_augment(images, augmentation).split(3, dim=1)
            *maps, last = feature_maps(colours, self.size, dtype)
            mixers = self._mixers(dtype)
            stages = [F.conv2d(x, mixers[f"within{level}"]) for level, x in enumerate(maps)]
            for level in reversed(range(len(stages) - 1)):
                coarser = F.conv2d(stages[level + 1], mixers[f"across{level}"])
                stages[level] = stages[level] + F.interpolate(coarser, scale_factor=2)
            if planes:  # a backbone for photographs would not tell a faint alpha from none
                plane = F.interpolate(planes[0], self.size, mode="bilinear")
                stages[0] = stages[0] + F.conv2d(plane.to(dtype), mixers["of_plane"], stride=4)
            means = last.mean(dim=(2, 3))
            return torch.cat([*(stage.permute(0, 2, 3, 1).flatten(1) for stage in stages), means], dim=1)

    def scales_of(self, rows: Tensor) -> list[Tensor]:
        """Split rows into each scale's flat features."""
        return list(rows.split([*map(math.prod, self.shapes), LAST_CHANNELS], dim=1)[:-1])


def _scale(side: int, inputs: int) -> nn.Sequential:
    """Build the layers from one scale's features to those of about 4 × 4 patches."""
    layers: list[nn.Module] = []
    for _ in range(max((side // _PATCHES_A_SIDE).bit_length() - 1, 1)):
        convolution = SpectralConvolution(inputs, _HEAD_WIDTH, stride=2 if side > _PATCHES_A_SIDE else 1)
        layers += [convolution, nn.GroupNorm(8, _HEAD_WIDTH), nn.LeakyReLU(0.2, inplace=True)]
        inputs = _HEAD_WIDTH
    return nn.Sequential(*layers, nn.Upsample(_PATCHES_A_SIDE) if side < _PATCHES_A_SIDE else nn.Identity())


@register("discriminator", "projected", StyleGan2)
class Discriminator(BaseDiscriminator):
    """Judges patches of each scale of the projection."""

    def __init__(self, config: StyleGan2, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.projection = Projection(shape, config.doubled_up_to)
        self.scales = nn.ModuleList(_scale(min(size), width) for *size, width in self.projection.shapes)
        self.plain_head = nn.Parameter(torch.randn(len(_WIDTHS), _HEAD_WIDTH) / _HEAD_GAIN)
        self.bias = nn.Parameter(torch.zeros(len(_WIDTHS), 1))
        self.embedding = nn.Embedding(classes, self.plain_head.numel()) if classes else None
        if self.embedding is not None:
            nn.init.normal_(self.embedding.weight, std=1 / _HEAD_GAIN)
            self.class_embedding = nn.Linear(LAST_CHANNELS, classes)

    def hidden_weights(self) -> list[nn.Parameter]:
        """The heads' filters, but for the one narrower layer that reads the finest features."""
        return [weight for weight in self.scales.parameters() if weight.ndim > 1][1:]

    def preprocess(self, images: Tensor) -> Tensor:
        return self.projection(images)

    def trunk(self, inputs: Tensor, parts: int = 1) -> Tensor:
        """Compute features (N, scales, patches, W) from `Projection`'s rows."""
        levels = zip(self.scales, self.projection.shapes, self.projection.scales_of(inputs), strict=True)
        convolutions = [layer for layer in self.scales.modules() if isinstance(layer, SpectralConvolution)]
        norms = [layer for layer in self.scales.modules() if isinstance(layer, nn.GroupNorm)]
        # Autocast would cast each weight by itself, and on a GPU also every map, before and after its norm.
        with own_precision(inputs.device) as dtype:
            filters = iter(normalised_filters(convolutions, dtype))
            vectors = [(layer.bias, norm.weight, norm.bias) for layer, norm in zip(convolutions, norms, strict=True)]
            affines = iter(torch.stack(list(chain.from_iterable(vectors))).to(dtype))
            maps = []
            for scale, shape, rows in levels:
                x = safely_laid_out(rows.unflatten(1, shape).permute(0, 3, 1, 2))
                for layer in scale.children():
                    if isinstance(layer, SpectralConvolution):
                        x = F.conv2d(x, next(filters), next(affines), layer.stride, 1)
                    elif isinstance(layer, nn.GroupNorm):
                        x = F.group_norm(x, layer.num_groups, next(affines), next(affines))
                    else:
                        x = layer(x)
                maps.append(x)
            return torch.stack([pooled(x, maps[0].shape[2:]).flatten(2).mT for x in maps], dim=1).float()

    def heads(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute logits (N, heads, scales, patches): the unconditional ones, and then the conditional ones."""
        directions = [self.plain_head.expand(len(features), -1, -1)]
        if self.embedding is not None:
            directions.append(self.embedding(labels).view_as(directions[0]))
        with torch.autocast(features.device.type, enabled=False):
            logits = features @ torch.stack(directions, dim=3) * (_HEAD_GAIN / _HEAD_WIDTH**0.5)
        return logits.permute(0, 3, 1, 2) + self.bias

    def class_loss(self, rows: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy of a linear classifier on the backbone's last features. Patches alone tell little."""
        with own_precision(rows.device):
            features = F.layer_norm(rows[:, -LAST_CHANNELS:].float(), [LAST_CHANNELS]) / 4
            return F.cross_entropy(self.class_embedding(features), labels)
