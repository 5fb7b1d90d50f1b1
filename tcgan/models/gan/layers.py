"""StyleGAN2's layers. Weights are stored at unit variance and scaled as they are used.

Leaky ReLU commutes with a positive gain, so each gain is folded into the small weights and bias
rather than applied to the large activations.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.models.gan.ops import blur, convolve
from tcgan.system.memory_format import laid_out

LRELU_SLOPE = 0.2
LRELU_GAIN = math.sqrt(2)


def unit_rms(x: Tensor) -> Tensor:
    return x * (x.square().mean(dim=1, keepdim=True) + 1e-8).rsqrt()


def clamped(x: Tensor, bound: float) -> Tensor:
    return F.hardtanh(x, -bound, bound) if bound else x


def random_filters(inputs: int, outputs: int, size: int) -> nn.Parameter:
    return nn.Parameter(laid_out(torch.randn(outputs, inputs, size, size)))


class Dense(nn.Module):
    """A fully connected layer with an equalised learning rate."""

    def __init__(
        self, inputs: int, outputs: int, activate: bool = False, lr_scale: float = 1.0, bias: float = 0.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / lr_scale)
        self.bias = nn.Parameter(torch.full((outputs,), bias))
        self.activate = activate
        self.bias_gain = lr_scale * (LRELU_GAIN if activate else 1.0)
        self.weight_gain = self.bias_gain / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addmm(self.bias, x, self.weight.t(), beta=self.bias_gain, alpha=self.weight_gain)
        return F.leaky_relu_(x, LRELU_SLOPE) if self.activate else x


class LabelEmbedding(Dense):
    """A dense layer on one-hot labels, normalised."""

    def forward(self, labels: Tensor) -> Tensor:
        return unit_rms(torch.add(self.bias, F.embedding(labels, self.weight.t()), alpha=self.weight_gain))


class Conv(nn.Module):
    """The discriminator's convolution with bias, leaky ReLU and clamp. `down` halves the resolution."""

    def __init__(
        self, inputs: int, outputs: int, size: int, clamp: float, down: bool = False, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = random_filters(inputs, outputs, size)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.down = down
        self.padding = size // 2
        self.clamp = clamp * gain
        self.bias_gain = LRELU_GAIN * gain
        self.weight_gain = self.bias_gain / math.sqrt(inputs * size**2)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.weight_gain
        bias = self.bias * self.bias_gain
        if self.down:
            x = convolve(blur(x, padding=2), weight, bias, stride=2)
        else:
            x = convolve(x, weight, bias, padding=self.padding)
        return clamped(F.leaky_relu_(x, LRELU_SLOPE), self.clamp)


class Shortcut(nn.Module):
    """A bias-free 1×1 convolution."""

    def __init__(self, inputs: int, outputs: int, gain: float) -> None:
        super().__init__()
        self.weight = random_filters(inputs, outputs, 1)
        self.weight_gain = gain / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight * self.weight_gain)


def append_minibatch_std(x: Tensor, group: int, parts: int) -> Tensor:
    """Add a channel holding the spread within groups of images, for each of `parts` stacked batches."""
    count, _, height, width = x.shape
    group = max(size for size in range(1, min(group, count // parts) + 1) if count // parts % size == 0)
    x = x.permute(0, 2, 3, 1)
    groups = x.reshape(parts, group, count // parts // group, -1).float()
    variance = (groups - groups.mean(dim=1, keepdim=True)).square().mean(dim=1, keepdim=True)
    spread = (variance + 1e-8).sqrt().mean(dim=3).expand(-1, group, -1).reshape(count, 1, 1, 1)
    return torch.cat([x, spread.to(x.dtype).expand(-1, height, width, 1)], dim=3).permute(0, 3, 1, 2)
