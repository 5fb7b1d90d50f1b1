"""StyleGAN2's modulated layers.

Most of a layer's operations are on its small tensors, and a GPU spends longer launching those than running them.
So `modulations` does that work for all layers at once, and leaves each one only what touches its feature maps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.shape import ImageShape
from tcgan.models.gan.layers import LRELU_GAIN, LRELU_SLOPE, Dense, clamped, random_filters
from tcgan.models.gan.ops import blur, constant, convolve, repeated


class Modulation(NamedTuple):
    """What a styled convolution needs for one batch, in the precision of the pass."""

    scales: Tensor  # (N, inputs)
    weight: Tensor  # (outputs, 3, 3, inputs), flattened
    demodulation: Tensor  # (N, outputs)
    noise: Tensor  # (pixels, 2): each pixel's noise, and a one
    offsets: Tensor  # (2, outputs): the noise's strength, and the bias


class StyledConv(nn.Module):
    """A modulated, demodulated 3×3 convolution with noise. `up` doubles the resolution."""

    noise: Tensor

    def __init__(
        self, inputs: int, outputs: int, latent_dim: int, shape: ImageShape, clamp: float, up: bool = False
    ) -> None:
        super().__init__()
        self.style = Dense(latent_dim, inputs, bias=1.0)
        self.weight = random_filters(inputs, outputs, 3)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.register_buffer("noise", torch.randn(shape.height, shape.width))
        self.clamp = clamp
        self.up = up

    def forward(self, x: Tensor, modulation: Modulation) -> Tensor:
        outputs = len(self.bias)
        weight = modulation.weight.view(outputs, 3, 3, -1).permute(0, 3, 1, 2)
        x = x * modulation.scales[:, :, None, None]
        if self.up:
            x = blur(convolve(x, weight.transpose(0, 1), stride=2, transposed=True), padding=1, gain=4.0)
        else:
            x = convolve(x, weight, padding=1)
        # Bias and noise as one product, because a CPU is slow to broadcast a sum over few bf16 channels.
        offset = (modulation.noise @ modulation.offsets).view(-1, *x.shape[2:], outputs).permute(0, 3, 1, 2)
        x = (x * modulation.demodulation[:, :, None, None]).add_(offset)
        return clamped(F.leaky_relu_(x, LRELU_SLOPE), self.clamp)


class ToImage(nn.Module):
    """A modulated 1×1 convolution to colour channels, in float32."""

    def __init__(self, inputs: int, channels: int, latent_dim: int, clamp: float) -> None:
        super().__init__()
        self.style = Dense(latent_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(channels, inputs))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.clamp = clamp

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        """Apply each image's own modulated `weights` (N, inputs, channels)."""
        count, inputs, height, width = x.shape
        pixels = torch.bmm(x.permute(0, 2, 3, 1).reshape(count, -1, inputs), weights)
        return clamped((pixels + self.bias).view(count, height, width, -1).permute(0, 3, 1, 2), self.clamp)


@constant
def _membership(owners: tuple[int, ...], counts: tuple[int, ...], device: torch.device) -> Tensor:
    """A matrix of zeros and ones, whose next `counts[i]` columns have their one in row `owners[i]`."""
    rows = torch.arange(max(owners) + 1, device=device, dtype=torch.float32)
    return (repeated(owners, counts, device) == rows[:, None]).float()


@constant
def _side_by_side(widths: tuple[int, ...], rows: int, device: torch.device) -> Tensor:
    """The order that turns matrices of these widths, one after another, into one whose rows run through them all."""
    places = torch.arange(rows * sum(widths), device=device).split([rows * width for width in widths])
    return torch.cat([part.view(rows, -1) for part in places], dim=1).flatten()


def affine_outputs(affines: Sequence[Dense], owners: Sequence[int], styles: Tensor) -> Tensor:
    """Each affine layer's output for the style that `owners` gives it, side by side."""
    weight = torch.cat([affine.weight for affine in affines])
    bias = torch.cat([affine.bias for affine in affines])
    of_every_style = (styles * affines[0].weight_gain) @ weight.t()
    is_own = _membership(tuple(owners), tuple(len(affine.bias) for affine in affines), styles.device)
    return (of_every_style * is_own[:, None]).sum(dim=0) + bias


def _powers(layers: Sequence[StyledConv], weights: Tensor, scales: Tensor) -> Tensor:
    """The squared norms (N, all outputs) of the modulated filters.

    Layers of one shape share a product. They are neighbours, since the widths never rise.
    """
    shapes = [(layer.weight.shape[0], layer.weight.shape[1]) for layer in layers]
    runs = [(shapes.count(shape), *shape) for shape in dict.fromkeys(shapes)]
    filters = weights.square().split([count * outputs * inputs * 9 for count, outputs, inputs in runs])
    gains = scales.square().t().split([count * inputs for count, _, inputs in runs])
    by_tap = [
        (own_filters.view(count, -1, inputs) @ own_gains.unflatten(0, (count, inputs))).flatten(0, 1)
        for own_filters, own_gains, (count, _, inputs) in zip(filters, gains, runs, strict=True)
    ]
    return torch.cat(by_tap).unflatten(0, (-1, 9)).sum(dim=1).t()


def _of_convolutions(
    layers: Sequence[StyledConv], scales: Tensor, noise: Sequence[Tensor], dtype: torch.dtype
) -> list[Modulation]:
    outputs = tuple(layer.weight.shape[0] for layer in layers)
    inputs = [layer.weight.shape[1] for layer in layers]
    sizes = [layer.weight.numel() for layer in layers]
    weights = torch.cat([layer.weight.permute(0, 2, 3, 1).flatten() for layer in layers])
    demodulation = (_powers(layers, weights, scales) + 1e-8).rsqrt() * LRELU_GAIN

    pixels = torch.cat([plane.flatten() for plane in noise]).to(dtype)
    is_own = _membership(tuple(range(len(layers))), outputs, scales.device)
    strengths = torch.stack([layer.noise_strength for layer in layers]) @ is_own
    offsets = torch.stack([strengths, torch.cat([layer.bias for layer in layers])]) * LRELU_GAIN
    parts = (
        scales.to(dtype).split(inputs, dim=1),
        weights.to(dtype).split(sizes),
        demodulation.to(dtype, memory_format=torch.contiguous_format).split(list(outputs), dim=1),
        F.pad(pixels[:, None], [0, 1], value=1).split([plane.numel() for plane in noise]),
        offsets.to(dtype).split(list(outputs), dim=1),
    )
    return [Modulation(*own) for own in zip(*parts, strict=True)]


def _of_images(layers: Sequence[ToImage], scales: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    inputs = tuple(layer.weight.shape[1] for layer in layers)
    gains = repeated(tuple(width**-0.5 for width in inputs), inputs, scales.device)
    # Joined flat, because each gradient would be copied if it were not one stretch of memory.
    places = _side_by_side(inputs, len(layers[0].bias), scales.device)
    weights = torch.cat([layer.weight.flatten() for layer in layers]).gather(0, places).view(-1, sum(inputs)) * gains
    return (scales[:, :, None] * weights.t()).to(dtype).split(list(inputs), dim=1)


def modulations(
    convs: Sequence[StyledConv],
    to_images: Sequence[ToImage],
    styles: Tensor,
    noise: Sequence[Tensor],
    dtype: torch.dtype,
) -> tuple[list[Modulation], Sequence[Tensor]]:
    """What each layer takes, from styles (layers, N, W). A level's image shares the next convolution's style."""
    owners = [*range(len(convs)), *range(1, 2 * len(to_images), 2)]
    scales = affine_outputs([layer.style for layer in convs] + [layer.style for layer in to_images], owners, styles)
    widths = [sum(layer.weight.shape[1] for layer in layers) for layers in (convs, to_images)]
    for_convs, for_images = scales.split(widths, dim=1)
    return _of_convolutions(convs, for_convs, noise, dtype), _of_images(to_images, for_images, dtype)
