"""A transition that steers itself: the generator's λ rises while classes keep their variety, and falls when not."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.training.objective import Batch

_THUMBNAIL = 8
_MEMORY_IMAGES = 500


def spread_within_classes(batch: Batch) -> Tensor:
    """The summed squared distance between classmates, and the number of such pairs."""
    with torch.autocast(batch.images.device.type, enabled=False):
        planes = F.adaptive_avg_pool2d(batch.images.detach(), _THUMBNAIL).flatten(2)
        # Without brightness, contrast and tint, in which a collapsed class often still varies.
        centred = (planes - planes.mean(dim=2, keepdim=True)).flatten(1)
        shapes = centred / (centred.std(dim=1, keepdim=True) + 0.04)
        are_classmates = (batch.labels[:, None] == batch.labels).triu(1)
        return torch.stack([(torch.cdist(shapes, shapes).square() * are_classmates).sum(), are_classmates.sum()])


class Steering(nn.Module):
    ceiling: Tensor
    spreads: Tensor  # running sums of `spread_within_classes`, for fakes and for real images

    def __init__(self, target: float, batch_size: int, horizon_kimg: float) -> None:
        super().__init__()
        self.target, self.rate = target, min(batch_size / _MEMORY_IMAGES, 1)
        self.stride = batch_size / (1000 * horizon_kimg)
        self.register_buffer("ceiling", torch.zeros(()))
        self.register_buffer("spreads", torch.zeros(2, 2))

    def update(self, spreads: Tensor, most: float) -> None:
        self.spreads.lerp_(spreads.where(spreads.isfinite().all(), self.spreads), self.rate)
        fake, real = self.spreads[:, 0] / self.spreads[:, 1].clamp(min=1e-8)
        self.ceiling.add_((fake - self.target * real).sign(), alpha=self.stride).clamp_(min(0.1, most), most)
