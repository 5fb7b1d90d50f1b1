"""The schedule of a learning rate."""

import math

from torch import Tensor
from torch.optim import Optimizer

from tcgan.config.schema.common import Rate


def follow(optimizer: Optimizer, rate: Rate, kimg: float) -> float:
    """Set and return the rate after `kimg`: a linear warm-up, times a half cosine down to `decay_to`."""
    lr = rate.lr * (min(kimg / rate.warmup_kimg, 1) if rate.warmup_kimg else 1)
    if rate.decay_kimg:
        lr *= rate.decay_to + (1 - rate.decay_to) * (1 + math.cos(math.pi * min(kimg / rate.decay_kimg, 1))) / 2
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):  # which a captured step reads
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr
    return lr
