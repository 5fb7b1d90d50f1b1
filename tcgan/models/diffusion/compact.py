"""A small U-Net for latents. It imports only torch and modules like itself, since an export carries a copy of it.

On maps this small, the papers' U-Net spends much of its time on group norms and on joined skips. This one normalises
each position by itself, and adds its skips.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.models.diffusion.layers import Stage, dropout, label_embedding, self_attention, zeroed
from tcgan.system.memory_format import laid_out, placed, safely_laid_out

_FREQUENCIES = 16
_HEAD_WIDTH = 32


def _normalised(x: Tensor) -> Tensor:
    return safely_laid_out(F.rms_norm(x.permute(0, 2, 3, 1), [x.shape[1]], eps=1e-5).permute(0, 3, 1, 2))


class Block(nn.Module):
    """Two convolutions around a modulation by the condition, and then attention where that is asked for."""

    def __init__(self, width: int, condition_width: int, dropout_share: float, attends: bool) -> None:
        super().__init__()
        self.dropout_share = dropout_share
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.modulation = nn.Linear(condition_width, 2 * width)
        self.conv2 = zeroed(nn.Conv2d(width, width, 3, padding=1))
        self.heads = width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1
        self.qkv = nn.Linear(width, 3 * width) if attends else None
        self.out = zeroed(nn.Linear(width, width)) if attends else None

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[:, :, None, None].chunk(2, dim=1)
        h = F.silu(torch.addcmul(shift, self.conv1(F.silu(_normalised(x))), 1 + scale))
        x = x + self.conv2(dropout(h, self.dropout_share) if self.training and self.dropout_share else h)
        if self.qkv is None or self.out is None:
            return x
        qkv = self.qkv(_normalised(x).permute(0, 2, 3, 1))
        return x + self.out(self_attention(qkv, self.heads)).permute(0, 3, 1, 2)


class CompactUNet(nn.Module):
    """The denoiser, conditioned on the time and on a label. Only its smallest level attends."""

    def __init__(self, channels: int, classes: int, widths: Sequence[int], blocks: int, dropout_share: float) -> None:
        super().__init__()
        self.condition_width = condition_width = 2 * widths[0]
        self.time = nn.Sequential(
            nn.Linear(2 * _FREQUENCIES, condition_width), nn.SiLU(), nn.Linear(condition_width, condition_width)
        )
        self.labels = nn.Embedding(classes, condition_width) if classes else None
        self.stem = nn.Conv2d(channels + 2, widths[0], 3, padding=1)

        def level(number: int, count: int) -> Stage:
            share = dropout_share if number else 0.0  # it would cost the most at full size
            return Stage(Block(widths[number], condition_width, share, number == len(widths) - 1) for _ in range(count))

        outer = range(len(widths) - 1)
        self.down = nn.ModuleList(level(number, blocks) for number in outer)
        self.middle = level(len(widths) - 1, 2 * blocks)
        self.up = nn.ModuleList(level(number, blocks) for number in outer)
        self.halvings = nn.ModuleList(nn.Conv2d(upper, lower, 2, stride=2) for upper, lower in pairwise(widths))
        self.doublings = nn.ModuleList(nn.Conv2d(lower, upper, 1) for upper, lower in pairwise(widths))
        self.last_conv = zeroed(nn.Conv2d(widths[0], channels, 3, padding=1))
        placed(self, self.stem.weight.device)

    def forward(
        self, x: Tensor, time: Tensor, labels: Tensor | None = None, augmentation: Tensor | None = None
    ) -> Tensor:
        """Predict float32 (N, C, H, W) from `x` of that shape and EDM's `time` (N,).

        NO_LABEL adds no embedding. `augmentation` is a further embedding, of what was done to each image.
        """
        angles = time[:, None] * 10 ** torch.linspace(0, 1.5, _FREQUENCIES, device=x.device)
        condition = self.time(torch.cat([angles.sin(), angles.cos()], dim=1).to(x.dtype))
        if self.labels is not None and labels is not None:
            condition = condition + label_embedding(self.labels, labels) / 2
        condition = F.silu(condition if augmentation is None else condition + augmentation)

        axes = [torch.linspace(-1, 1, size, device=x.device, dtype=x.dtype) for size in x.shape[2:]]
        places = torch.stack(torch.meshgrid(axes, indexing="ij")).expand(len(x), -1, -1, -1)
        x = self.stem(laid_out(torch.cat([x, places], dim=1)))
        skips = []
        for level, halving in zip(self.down, self.halvings, strict=True):
            skips.append(level(x, condition))
            x = halving(skips[-1])
        x = self.middle(x, condition)
        for level, doubling in zip(reversed(self.up), reversed(self.doublings), strict=True):
            x = level(skips.pop() + F.interpolate(doubling(x), scale_factor=2), condition)
        return self.last_conv(x).float()
