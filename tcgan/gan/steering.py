"""A transition that steers itself: the generator's λ rises while classes keep their variety, and falls when not."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.training.objective import Batch

_THUMBNAIL = 8
_MEMORY_PAIRS = 1000
_LOWEST = 0.05  # below which the labels could not come back


def spreads(batch: Batch) -> Tensor:
    """(2, 2): among classmates and among all, the summed squared distance of pairs, and their number."""
    with torch.autocast(batch.images.device.type, enabled=False):
        planes = F.adaptive_avg_pool2d(batch.images.detach(), _THUMBNAIL).flatten(2)
        # Without brightness, contrast and tint, in which a collapsed class often still varies.
        centred = (planes - planes.mean(dim=2, keepdim=True)).flatten(1)
        shapes = centred / (centred.std(dim=1, keepdim=True) + 0.04)
        are_classmates = batch.labels[:, None] == batch.labels
        pairs = torch.stack([are_classmates, torch.ones_like(are_classmates)]).triu(1)
        return torch.stack([(torch.cdist(shapes, shapes).square() * pairs).sum(dim=(1, 2)), pairs.sum(dim=(1, 2))], 1)


class Steering(nn.Module):
    """Variety is the share of the fakes' spread that lies within classes, over that share in the real images."""

    ceiling: Tensor
    sums: Tensor  # fading sums of `spreads`, for fakes and for real images

    def __init__(self, target: float, stride: float) -> None:
        super().__init__()
        self.target, self.stride = target, stride
        self.register_buffer("ceiling", torch.zeros(()))
        self.register_buffer("sums", torch.zeros(2, 2, 2))

    def variety(self) -> Tensor:
        within, overall = (self.sums[..., 0] / self.sums[..., 1]).unbind(1)
        fake, real = within / overall
        return (fake / real).nan_to_num(1.0)

    def update(self, measured: Tensor, most: float) -> None:
        measured = measured.where(measured.isfinite().all(), 0)
        self.sums.mul_((-measured[:, :1, 1:] / _MEMORY_PAIRS).exp()).add_(measured)
        self.ceiling.add_((self.variety() - self.target).sign(), alpha=self.stride).clamp_(min(_LOWEST, most), most)
