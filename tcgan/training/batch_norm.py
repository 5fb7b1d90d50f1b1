"""Batch normalisation whose statistics span all processes, on any kind of device."""

import torch
from torch import Tensor, nn

from tcgan.system import ranks


class SharedBatchNorm(nn.BatchNorm2d):
    """A batch norm of (N, C) or (N, C, H, W) that pools its statistics over the processes."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or ranks.count() == 1:
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        values = x.float()
        others = [0, *range(2, x.ndim)]
        mean, square = ranks.mean(torch.stack([values.mean(others), values.square().mean(others)]))
        variance = (square - mean.square()).clamp(min=0)
        count = ranks.count() * x.numel() // x.shape[1]
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        gain = (variance + self.eps).rsqrt() * (self.weight if self.affine else 1)
        shift = (self.bias if self.affine else 0) - mean * gain
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.view(shape), values, gain.view(shape)).to(x.dtype)
