"""Loss scaling for fp16, kept on the device.

PyTorch's GradScaler shares one scale among the phases of a step, whose gradients differ greatly in size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_FIRST = 2.0**10
_MOST = 2.0**16
_UPDATES_TO_DOUBLE = 1000


class LossScales(nn.Module):
    """A power of two for each phase, which halves at an overflow and doubles after many updates without one."""

    scales: Tensor
    sound_updates: Tensor

    def __init__(self, phases: int) -> None:
        super().__init__()
        self.register_buffer("scales", torch.full((phases,), _FIRST))
        self.register_buffer("sound_updates", torch.zeros(phases))

    def unscale(self, phase: int, gradients: Sequence[Tensor]) -> None:
        torch._foreach_mul_(list(gradients), self.scales[phase].reciprocal())

    def update(self, phase: int, is_broken: Tensor) -> None:
        count = self.sound_updates[phase].add_(1).mul_(1 - is_broken)
        grows = count >= _UPDATES_TO_DOUBLE
        self.scales[phase].mul_(1 + grows - is_broken / 2).clamp_(max=_MOST)
        count.mul_(~grows)
