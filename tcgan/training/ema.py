"""The running average of a network's weights."""

import copy

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tcgan.config.schema.common import Train


def decay(config: Train, images_seen: int) -> float:
    """The share of the average that survives one step. The ramp makes a young run forget quickly."""
    half_life = 1000 * config.ema_half_life
    if config.ema_ramp:
        half_life = min(half_life, config.ema_ramp * images_seen)
    return 0.5 ** (config.batch_size / half_life) if half_life else 0.0


class Average:
    """A copy of a network that trails its weights, and takes its buffers as they are."""

    def __init__(self, source: nn.Module) -> None:
        self.network = copy.deepcopy(source).eval().requires_grad_(False)
        self._weights = list(self.network.parameters()), list(source.parameters())
        self._buffers = list(self.network.buffers()), list(source.buffers())

    @torch.no_grad()
    def update(self, decay: float) -> None:
        get_ema_multi_avg_fn(decay)(*self._weights, None)
        if self._buffers[0]:
            torch._foreach_copy_(*self._buffers)
