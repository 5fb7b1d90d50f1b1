"""Faster forms of an autoencoder's convolutions, which take nearly all of its time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.system.memory_format import laid_out

_FEWEST_INT8_CHANNELS = 32  # the narrow first and last layers cost little, and are the most sensitive
_FEWEST_WINOGRAD_CHANNELS = 128  # with fewer, the transforms cost what they save
_TILES_AT_ONCE = 128  # so that they stay in the processor's cache

# The transforms of F(4, 3), from Lavin and Gray (2016).
_OF_TILE = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_OF_FILTER_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OF_PRODUCT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def has_fast_int8() -> bool:
    """Whether this CPU has VNNI. Without it, 8-bit products are no faster, and their sums can overflow."""
    capabilities = torch.cpu.get_capabilities()
    return (
        bool(capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")) and torch.backends.mkldnn.is_available()
    )


class Int8Conv(nn.Module):
    """A convolution in 8 bits on a CPU. Its input's range is measured at each call, so give it one image at a time."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        weight = convolution.weight.detach().float()
        self.scales = weight.abs().amax(dim=(1, 2, 3)).clamp(min=1e-12) / 127
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self.bias = convolution.bias.detach().float()
        self.geometry = list(convolution.stride), list(convolution.padding), [1, 1], 1
        levels = (weight / self.scales.view(-1, 1, 1, 1)).round().to(torch.int8).contiguous()
        self.packed = torch.ops.onednn.qconv_prepack(levels, self.scales, 1.0, 0, *self.geometry, None)

    def forward(self, x: Tensor) -> Tensor:
        x = laid_out(x)
        lowest, highest = map(float, x.permute(0, 2, 3, 1).aminmax())
        lowest = min(lowest, 0.0)
        # One level is spare, so that rounding the zero point cannot push a value past 255.
        step = max((max(highest, 0.0) - lowest) / 254, 1e-12)
        zero_point = -int(lowest // step)
        # Going through int32 is several times faster than the direct conversion.
        levels = torch.add(x.new_tensor(zero_point + 0.5), x, alpha=1 / step).int().byte()
        weights = self.packed, self.scales, self.zero_points, self.bias
        return torch.ops.onednn.qconv_pointwise(
            levels, step, zero_point, *weights, *self.geometry, 1.0, 0, torch.float32, "none", [], ""
        )


def _along_both_axes(rows: list[list[int]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float32)
    return torch.kron(matrix, matrix)


class WinogradConv(nn.Module):
    """A 3×3 convolution in float32 on a CPU, which makes 4×4 outputs from 36 products instead of 144."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        taps = convolution.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)
        self.filters = torch.tensordot(_along_both_axes(_OF_FILTER_TIMES_24) / 24**2, taps, dims=1)
        self.bias = convolution.bias.detach()
        self.of_tile = _along_both_axes(_OF_TILE)
        self.of_product = _along_both_axes(_OF_PRODUCT)

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), [0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4])
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
        rows, columns = tiles.shape[3:5]
        result = x.new_empty(count, rows, 4, columns, 4, len(self.bias))
        places = result.permute(2, 4, 0, 1, 3, 5)
        band = max(_TILES_AT_ONCE // columns, 1)
        for source, target in zip(tiles.split(band, dim=3), places.split(band, dim=3), strict=True):
            products = (self.of_tile @ source.reshape(36, -1)).view(36, -1, channels) @ self.filters
            torch.add((self.of_product @ products.flatten(1)).view(target.shape), self.bias, out=target)
        return laid_out(result.view(count, 4 * rows, 4 * columns, -1)[:, :height, :width].permute(0, 3, 1, 2))


class SubpixelUpsample(nn.Module):
    """Doubling by nearest neighbour and then a 3×3 convolution, exactly, in 4/9 of the arithmetic.

    Each of the four output pixels of an input pixel sees only 2×2 different inputs.
    """

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        weight = convolution.weight.detach()
        taps = weight.new_tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])  # by phase: 3 taps summed into 2
        self.conv: nn.Module = nn.utils.skip_init(nn.Conv2d, weight.shape[1], 4 * len(weight), 2, padding=1)
        self.conv.weight = nn.Parameter(torch.einsum("pay,qbx,oiyx->pqoiab", taps, taps, weight).flatten(0, 2))
        self.conv.bias = nn.Parameter(convolution.bias.detach().repeat(4))

    def forward(self, x: Tensor, *unused: Any) -> Tensor:
        count, _, height, width = x.shape
        phases = self.conv(x).permute(0, 2, 3, 1).unflatten(3, (2, 2, -1))
        doubled = phases.new_empty(count, height, 2, width, 2, phases.shape[-1])
        for row in range(2):
            for column in range(2):
                doubled[:, :, row, :, column] = phases[:, row : row + height, column : column + width, row, column]
        return doubled.view(count, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)


def fold_upsampling(network: nn.Module) -> None:
    for name, layer in list(network.named_modules()):
        if type(layer).__name__ == "Upsample2D":
            network.set_submodule(name, SubpixelUpsample(layer.conv))


def _wide_convolutions(network: nn.Module, fewest_channels: int) -> list[tuple[str, nn.Conv2d]]:
    return [
        (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d) and min(layer.weight.shape[:2]) >= fewest_channels
    ]


def quantise(network: nn.Module) -> None:
    for name, layer in _wide_convolutions(network, _FEWEST_INT8_CHANNELS):
        network.set_submodule(name, Int8Conv(layer))


def use_winograd(network: nn.Module) -> None:
    for name, layer in _wide_convolutions(network, _FEWEST_WINOGRAD_CHANNELS):
        if (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1)):
            network.set_submodule(name, WinogradConv(layer))
