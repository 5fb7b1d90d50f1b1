"""How images and filters lie in memory. It imports only torch, since an export carries a copy of it."""

from typing import Any

import torch
from torch import Tensor, nn


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels last is the fastest, except on MPS, where it is reported to be slow or wrong."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def laid_out(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=memory_format(images.device))


def safely_laid_out(values: Tensor) -> Tensor:
    """Lay out a permuted view only where convolutions cannot be trusted with one."""
    return laid_out(values) if memory_format(values.device) == torch.contiguous_format else values


def placed[Network: nn.Module](network: Network, device: torch.device) -> Network:
    """Move a network to a device, with its filters laid out for it."""
    module: Any = network
    return module.to(device, memory_format=memory_format(device))
