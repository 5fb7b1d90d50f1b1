"""A generator that paints over a sketch, which it draws from a prior that was fitted to the images.

Its layout and colours therefore vary from the first step, and what it learns of one place serves all the others.
"""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.registry import register
from tcgan.config.schema.gan import StyleGan2
from tcgan.config.shape import ImageShape
from tcgan.models.gan import stylegan2
from tcgan.models.gan.interfaces import BaseGenerator
from tcgan.models.gan.layers import Dense
from tcgan.models.gan.modulation import affine_outputs
from tcgan.models.gan.ops import own_precision, repeated
from tcgan.models.gan.prior import THUMBNAIL_GAIN, Prior
from tcgan.system.memory_format import laid_out, safely_laid_out

SKETCH_CHANNELS = 32
_MOST_COMPONENTS = 64
_HIDDEN_DEVIATION = 0.12  # of the stored weights that Muon trains, which sets their pace beside Adam's
_OUTPUT_GAIN = 0.3
_STYLE_GAIN = 0.5

Filters = dict[nn.Module, tuple[Tensor, Tensor]]  # each convolution's weight and bias, as a pass uses them


def sketch_grid(config: StyleGan2, shape: ImageShape) -> ImageShape:
    return config.anchored_levels(shape)[0]._replace(channels=SKETCH_CHANNELS)


class _Convolution(nn.Module):
    """A convolution whose weights are stored at `deviation`, and start at `start` of their usual effect."""

    def __init__(
        self, inputs: int, outputs: int, size: int, gain: float = 1.0, deviation: float = 1.0, start: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(laid_out(torch.randn(outputs, inputs, size, size) * deviation * start))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.gain = gain / deviation / math.sqrt(inputs * size**2)

    def forward(self, x: Tensor, filters: Filters) -> Tensor:
        weight, bias = filters[self]
        return F.conv2d(safely_laid_out(x), weight, bias, padding=weight.shape[2] // 2)


def _filters(layers: Sequence[_Convolution], dtype: torch.dtype) -> Filters:
    """Scale and cast all layers' weights at once, since a GPU would spend longer launching that for each."""
    weights = [layer.weight.permute(0, 2, 3, 1) for layer in layers]
    sizes = tuple(weight.numel() for weight in weights)
    gains = repeated(tuple(layer.gain for layer in layers), sizes, weights[0].device)
    scaled = (torch.cat([weight.flatten() for weight in weights]) * gains).to(dtype).split(list(sizes))
    biases = torch.cat([layer.bias for layer in layers]).to(dtype).split([len(layer.bias) for layer in layers])
    return {
        layer: (safely_laid_out(flat.view(weight.shape).permute(0, 3, 1, 2)), bias)
        for layer, weight, flat, bias in zip(layers, weights, scaled, biases, strict=True)
    }


class _Block(nn.Module):
    """Two convolutions around a modulation by the style, and noise. `up` first doubles the resolution."""

    noise: Tensor

    def __init__(self, inputs: int, width: int, latent_dim: int, level: ImageShape, up: bool) -> None:
        super().__init__()
        self.doubling = _Convolution(inputs, width, 1) if up else None
        self.conv1 = _Convolution(width, width, 3, deviation=_HIDDEN_DEVIATION)
        self.conv2 = _Convolution(width, width, 3, gain=0.5, deviation=_HIDDEN_DEVIATION)
        self.style = Dense(latent_dim, 2 * width)
        self.style.weight_gain *= _STYLE_GAIN
        self.style.bias.data[:width] = 1  # the scales
        self.noise_strength = nn.Parameter(torch.zeros(width, 1, 1))
        self.register_buffer("noise", torch.randn(level.height, level.width))

    def forward(
        self, x: Tensor, scale: Tensor, shift: Tensor, noise: Tensor, strength: Tensor, filters: Filters
    ) -> Tensor:
        if self.doubling is not None:
            x = F.interpolate(self.doubling(x, filters), scale_factor=2)
        normalised = F.layer_norm(x.permute(0, 2, 3, 1), [x.shape[1]]).permute(0, 3, 1, 2)
        h = (self.conv1(F.silu(normalised), filters) * scale).add_(shift)
        return x + self.conv2(F.silu(h.addcmul(noise, strength)), filters)


class Mapping(stylegan2.Mapping):
    """A style is w, followed by the sketch that z's first values stand for."""

    def __init__(self, config: StyleGan2, shape: ImageShape, classes: int) -> None:
        super().__init__(config, classes)
        components = min(-(-config.latent_dim // 2), _MOST_COMPONENTS)
        self.prior = Prior(sketch_grid(config, shape), components, classes)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        with own_precision(z.device):
            sketches = self.prior(z[:, : len(self.prior.basis)], labels)
            return torch.cat([super().forward(z, labels), sketches], dim=1)


class Synthesis(nn.Module):
    """Residual blocks from the sketch's size up. Each place of the last one draws 2 × 2 pixels."""

    def __init__(self, config: StyleGan2, shape: ImageShape) -> None:
        super().__init__()
        self.shape = shape
        self.grid = sketch_grid(config, shape)
        self.latent_dim = config.latent_dim
        levels = config.anchored_levels(shape)
        widths = config.anchored_widths(shape)
        self.stem = _Convolution(SKETCH_CHANNELS, widths[0], 3)
        self.blocks = nn.ModuleList(_Block(widths[0], widths[0], config.latent_dim, levels[0], False) for _ in range(2))
        for inputs, width, level in zip(widths, widths[1:], levels[1:], strict=False):
            self.blocks.append(_Block(inputs, width, config.latent_dim, level, True))
        self.to_image = _Convolution(widths[-1], shape.channels, 1, _OUTPUT_GAIN, start=0.1)
        self.to_patches = _Convolution(widths[-1], 4 * shape.channels, 3, _OUTPUT_GAIN, start=0.02)
        self.style_count = len(self.blocks) + 1

    def hidden_weights(self) -> list[nn.Parameter]:
        return [conv.weight for block in cast(Sequence[_Block], self.blocks) for conv in (block.conv1, block.conv2)]

    def constant_noise(self) -> list[Tensor]:
        return [cast(_Block, block).noise for block in self.blocks]

    def _block_inputs(self, ws: Tensor, noise: Sequence[Tensor], dtype: torch.dtype) -> Iterator[tuple[Tensor, ...]]:
        """Each block's scale, shift, noise and strength of noise, which are likewise made all at once."""
        blocks = cast(Sequence[_Block], self.blocks)
        widths = [len(block.noise_strength) for block in blocks]
        affines = affine_outputs([block.style for block in blocks], range(1, self.style_count), ws)
        halves = affines.to(dtype)[:, :, None, None].split([width for width in widths for _ in range(2)], dim=1)
        strengths = torch.cat([block.noise_strength for block in blocks]).to(dtype).split(widths)
        return zip(halves[::2], halves[1::2], (plane.to(dtype) for plane in noise), strengths, strict=True)

    def forward(self, styles: Sequence[Tensor] | Tensor, noise: Sequence[Tensor]) -> Tensor:
        """Draw images (N, C, H, W) from the first style's sketch, and the others' w."""
        stacked = styles if isinstance(styles, Tensor) else torch.stack(list(styles))
        ws, sketches = stacked.split([self.latent_dim, math.prod(self.grid)], dim=2)
        sketch = sketches[0].unflatten(1, self.grid).permute(0, 3, 1, 2)
        with own_precision(sketch.device) as dtype:
            filters = _filters([layer for layer in self.modules() if isinstance(layer, _Convolution)], dtype)
            x = self.stem(laid_out(sketch.to(dtype)), filters)
            for block, own in zip(self.blocks, self._block_inputs(ws, noise, dtype), strict=True):
                x = block(x, *own, filters)
            thumbnail = sketch[:, : self.shape.channels] / THUMBNAIL_GAIN
            smooth = F.interpolate(thumbnail, x.shape[2:], mode="bilinear") + self.to_image(x, filters)
            detail = F.pixel_shuffle(self.to_patches(x, filters), 2)
            return F.interpolate(smooth, self.shape[:2], mode="bilinear") + detail


@register("generator", "anchored", StyleGan2)
class Generator(BaseGenerator):
    """The anchored generator."""

    def __init__(self, config: StyleGan2, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.latent_dim = config.latent_dim
        self.mapping = Mapping(config, shape, classes)
        self.synthesis = Synthesis(config, shape)
