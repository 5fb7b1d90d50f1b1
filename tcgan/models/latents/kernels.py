"""Faster forms of an autoencoder's convolutions, which take nearly all of its time."""

from typing import Any

import torch
from torch import Tensor, nn

from tcgan.system.memory_format import laid_out

_FEWEST_INT8_CHANNELS = 32  # the narrow first and last layers cost little, and are the most sensitive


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


def quantise(network: nn.Module) -> None:
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Conv2d) and min(layer.weight.shape[:2]) >= _FEWEST_INT8_CHANNELS:
            network.set_submodule(name, Int8Conv(layer))
