"""StyleGAN2's layers. Weights are stored at unit variance and scaled as they are used.

Leaky ReLU commutes with a positive gain, so each gain is folded into the small weights and bias
rather than applied to the large activations.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.shape import ImageShape
from tcgan.models.gan.ops import blur, convolve
from tcgan.system.memory_format import laid_out

LRELU_SLOPE = 0.2
LRELU_GAIN = math.sqrt(2)


def unit_rms(x: Tensor) -> Tensor:
    return x * (x.square().mean(dim=1, keepdim=True) + 1e-8).rsqrt()


def _clamped(x: Tensor, bound: float) -> Tensor:
    return F.hardtanh(x, -bound, bound) if bound else x


def _filters(inputs: int, outputs: int, size: int) -> nn.Parameter:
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
        self.weight = _filters(inputs, outputs, size)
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
        return _clamped(F.leaky_relu_(x, LRELU_SLOPE), self.clamp)


class Shortcut(nn.Module):
    """A bias-free 1×1 convolution."""

    def __init__(self, inputs: int, outputs: int, gain: float) -> None:
        super().__init__()
        self.weight = _filters(inputs, outputs, 1)
        self.weight_gain = gain / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight * self.weight_gain)


class StyledConv(nn.Module):
    """A modulated, demodulated 3×3 convolution with noise. `up` doubles the resolution."""

    noise: Tensor

    def __init__(
        self, inputs: int, outputs: int, latent_dim: int, shape: ImageShape, clamp: float, up: bool = False
    ) -> None:
        super().__init__()
        self.style = Dense(latent_dim, inputs, bias=1.0)
        self.weight = _filters(inputs, outputs, 3)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.register_buffer("noise", torch.randn(shape.height, shape.width))
        self.clamp = clamp
        self.up = up

    def forward(self, x: Tensor, w: Tensor, noise: Tensor) -> Tensor:
        style = self.style(w)
        power = F.linear(style.square(), self.weight.square().sum(dim=(2, 3)))
        demodulation = (power + 1e-8).rsqrt() * LRELU_GAIN
        x = x * style.to(x.dtype)[:, :, None, None]
        if self.up:
            x = blur(convolve(x, self.weight.transpose(0, 1), stride=2, transposed=True), padding=1, gain=4.0)
        else:
            x = convolve(x, self.weight, padding=1)
        # Bias and noise as one product, because a CPU is slow to broadcast a sum over few bf16 channels.
        terms = self.bias, noise.reshape(-1, 1), self.noise_strength.expand(1, len(self.bias))
        offset = torch.addmm(*(term.to(x.dtype) for term in terms), beta=LRELU_GAIN, alpha=LRELU_GAIN)
        offset = offset.view(-1, *x.shape[2:], len(self.bias)).permute(0, 3, 1, 2)
        x = (x * demodulation.to(x.dtype)[:, :, None, None]).add_(offset)
        return _clamped(F.leaky_relu_(x, LRELU_SLOPE), self.clamp)


class ToImage(nn.Module):
    """A modulated 1×1 convolution to colour channels, in float32."""

    def __init__(self, inputs: int, channels: int, latent_dim: int, clamp: float) -> None:
        super().__init__()
        self.style = Dense(latent_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(channels, inputs))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.clamp = clamp

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        count, inputs, height, width = x.shape
        weight = self.style(w)[:, :, None] * (self.weight.t() / math.sqrt(inputs))
        pixels = torch.bmm(x.permute(0, 2, 3, 1).reshape(count, -1, inputs), weight.to(x.dtype))
        image = (pixels + self.bias).view(count, height, width, -1).permute(0, 3, 1, 2)
        return _clamped(image, self.clamp)


def append_minibatch_std(x: Tensor, group: int, parts: int) -> Tensor:
    """Add a channel holding the spread within groups of images, for each of `parts` stacked batches."""
    count, _, height, width = x.shape
    group = max(size for size in range(1, min(group, count // parts) + 1) if count // parts % size == 0)
    x = x.permute(0, 2, 3, 1)
    groups = x.reshape(parts, group, count // parts // group, -1).float()
    variance = (groups - groups.mean(dim=1, keepdim=True)).square().mean(dim=1, keepdim=True)
    spread = (variance + 1e-8).sqrt().mean(dim=3).expand(-1, group, -1).reshape(count, 1, 1, 1)
    return torch.cat([x, spread.to(x.dtype).expand(-1, height, width, 1)], dim=3).permute(0, 3, 1, 2)
