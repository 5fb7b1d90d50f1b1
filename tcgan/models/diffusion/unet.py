"""The U-Net of IDDPM (Nichol and Dhariwal, 2021) and ADM (Dhariwal and Nichol, 2021)."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.registry import register
from tcgan.config.schema.diffusion import UNetConfig
from tcgan.config.shape import ImageShape
from tcgan.models.diffusion.layers import Stage, dropout, label_embedding, self_attention, zeroed
from tcgan.system.memory_format import laid_out, placed

_halve = partial(F.avg_pool2d, kernel_size=2)
_double = partial(F.interpolate, scale_factor=2)


class Norm(nn.GroupNorm):
    """A group norm that always runs in float32, which on a CPU is also the faster kernel."""

    def __init__(self, channels: int, config: UNetConfig) -> None:
        super().__init__(math.gcd(config.norm_groups, channels), channels, config.norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


class Residual(nn.Module):
    """Two convolutions around a modulation by the time and the label."""

    def __init__(
        self, inputs: int, outputs: int, config: UNetConfig, resample: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        self.resample = resample
        self.adds = config.modulation == "added"
        self.norm1 = Norm(inputs, config)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.modulation = nn.Linear(4 * config.width, outputs if self.adds else 2 * outputs)
        self.norm2 = Norm(outputs, config)
        self.dropout = config.dropout
        self.conv2 = zeroed(nn.Conv2d(outputs, outputs, 3, padding=1))
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.norm1(x)
        h = F.silu(h, inplace=not h.requires_grad)
        if self.resample:
            h = self.resample(h)
            x = self.resample(x)
        h = self.conv1(h)
        modulation = self.modulation(condition)[:, :, None, None]
        if self.adds:
            h = self.norm2(h + modulation)
        else:
            scale, shift = modulation.chunk(2, dim=1)
            h = torch.addcmul(shift.float(), self.norm2(h), 1 + scale.float())
        h = F.silu(h, inplace=not h.requires_grad)
        return self.conv2(dropout(h, self.dropout) if self.training and self.dropout else h).add_(self.shortcut(x))


class Attention(nn.Module):
    """Self-attention among a feature map's positions."""

    def __init__(self, channels: int, config: UNetConfig) -> None:
        super().__init__()
        self.heads = config.heads_for(channels)
        self.norm = Norm(channels, config)
        self.qkv = nn.Linear(channels, 3 * channels)  # rows run (q/k/v, head, channel)
        self.out = zeroed(nn.Linear(channels, channels))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x).permute(0, 2, 3, 1))
        return x + self.out(self_attention(qkv, self.heads)).permute(0, 3, 1, 2)


class Resample(nn.Module):
    """IDDPM's change of resolution."""

    def __init__(self, channels: int, up: bool, padding: int) -> None:
        super().__init__()
        self.up = up
        self.conv = nn.Conv2d(channels, channels, 3, stride=1 if up else 2, padding=1 if up else padding)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        if self.up:
            return self.conv(_double(x))
        return self.conv(x if self.conv.padding[0] else F.pad(x, (0, 1, 0, 1)))


@register("denoiser", "unet", UNetConfig)
class UNet(nn.Module):
    """The denoiser, conditioned on the time and on a label."""

    def __init__(self, config: UNetConfig, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.config = config
        width = config.width
        channels = shape.channels
        size = shape.short_side // config.patch
        self.time = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, 4 * width))
        self.condition_width = 4 * width
        self.labels = nn.Embedding(classes, 4 * width) if classes else None
        self.stem = nn.Conv2d(channels * config.patch**2, width, 3, padding=1)

        def block(inputs: int, outputs: int, level: int) -> Stage:
            attends = size >> level in config.attention
            return Stage([Residual(inputs, outputs, config), *([Attention(outputs, config)] if attends else [])])

        def resampler(wide: int, up: bool) -> nn.Module:
            if config.resampling == "convolution":
                return Resample(wide, up, config.halving_padding)
            return Residual(wide, wide, config, _double if up else _halve)

        levels = list(enumerate(width * multiplier for multiplier in config.multipliers))
        self.down = nn.ModuleList()
        skips = [width]
        for level, wide in levels:
            if level:
                self.down.append(Stage([resampler(skips[-1], up=False)]))
                skips.append(skips[-1])
            for _ in range(config.blocks):
                self.down.append(block(skips[-1], wide, level))
                skips.append(wide)
        current = skips[-1]
        self.middle = Stage(
            [Residual(current, current, config), Attention(current, config), Residual(current, current, config)]
        )
        self.up = nn.ModuleList()
        for level, wide in reversed(levels):
            for index in range(config.blocks + 1):
                stage = block(current + skips.pop(), wide, level)
                current = wide
                if level and index == config.blocks:
                    stage.append(resampler(wide, up=True))
                self.up.append(stage)
        self.last_norm = Norm(current, config)
        self.last_conv = zeroed(nn.Conv2d(current, channels * config.patch**2, 3, padding=1))
        placed(self, self.stem.weight.device)

    @torch.no_grad()
    def initialise_skip_path(self) -> None:
        """A narrow network is slow to find that noise must pass from its input to its output, and to heed the time."""
        width, channels = self.stem.weight.shape[:2]
        spread = nn.init.orthogonal_(torch.empty(width, channels), gain=max(width / channels, 1) ** 0.5)
        self.stem.weight.mul_(0.3)[:, :, 1, 1] += spread
        shortcut = self.get_parameter(f"up.{len(self.up) - 1}.0.shortcut.weight")
        shortcut.mul_(0.3)[:width, -width:, 0, 0] += torch.eye(width)
        self.last_conv.weight[:, :width, 1, 1] = spread.t() * (-0.5 * channels / width)
        # EDM's times lie near 0, where the cosines are constant and the sines are faint.
        first = cast(nn.Linear, self.time[0])
        first.bias.normal_(std=0.5).sub_(first.weight.mul_(6)[:, : width // 2].sum(dim=1))

    def forward(
        self, x: Tensor, time: Tensor, labels: Tensor | None = None, augmentation: Tensor | None = None
    ) -> Tensor:
        """Predict float32 (N, C, H, W) from `x` of that shape and a `time` (N,), both as the process defines them.

        NO_LABEL adds no embedding. `augmentation` is a further embedding, of what was done to each image.
        """
        half = self.config.width // 2
        angles = time[:, None] * 10_000 ** (-torch.arange(half, device=x.device) / (half - self.config.frequency_shift))
        condition = self.time(torch.cat([angles.cos(), angles.sin()], dim=1))
        if self.labels is not None and labels is not None:
            condition = condition + label_embedding(self.labels, labels)
        condition = F.silu(condition if augmentation is None else condition + augmentation)

        skips = [self.stem(laid_out(F.pixel_unshuffle(x, self.config.patch)))]
        for stage in self.down:
            skips.append(stage(skips[-1], condition))
        x = self.middle(skips[-1], condition)
        for stage in self.up:
            x = stage(torch.cat([x, skips.pop()], dim=1), condition)
        return F.pixel_shuffle(self.last_conv(F.silu(self.last_norm(x))).float(), self.config.patch)
