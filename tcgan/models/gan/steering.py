"""A transition that steers itself: the generator's λ rises while classes keep their variety, and falls when not."""

import torch
from torch import Tensor, nn

from tcgan.metrics.thumbnails import normalised_thumbnails

_THUMBNAIL = 8
_MEMORY_PAIRS = 1000
_LOWEST = 0.05  # below which the labels could not come back


def spreads(images: Tensor, labels: Tensor) -> Tensor:
    """Sum the squared distances of pairs within each set of images (sets, N, C, H, W), and count the pairs.

    The result is (sets, 2, 2): among classmates and among all, the sum and the count.
    """
    with torch.autocast(images.device.type, enabled=False):
        shapes = normalised_thumbnails(images.flatten(0, 1), _THUMBNAIL).unflatten(0, labels.shape)
        distances = torch.cdist(shapes, shapes).square()
        are_classmates = labels[:, :, None] == labels[:, None]
        pairs = torch.stack([are_classmates, torch.ones_like(are_classmates)], dim=1).triu(1)
        return torch.stack([distances[:, None] * pairs, pairs], dim=2).sum(dim=(3, 4))


class Steering(nn.Module):
    """Holds the share of the fakes' spread that lies within classes, over the real images' share, at a target."""

    ceiling: Tensor
    sums: Tensor  # fading sums of `spreads`, for fakes and for real images

    def __init__(self, target: float, step_size: float) -> None:
        super().__init__()
        self.target = target
        self.step_size = step_size
        self.register_buffer("ceiling", torch.zeros(()))
        self.register_buffer("sums", torch.zeros(2, 2, 2))

    def share(self) -> Tensor:
        within, overall = (self.sums[..., 0] / self.sums[..., 1]).unbind(1)
        fake, real = within / overall
        return (fake / real).nan_to_num(1.0, posinf=1.0)

    def update(self, measured: Tensor, most: float) -> None:
        measured = measured.masked_fill(measured.sum().isnan(), 0)
        self.sums.mul_((measured[:, :1, 1:] / -_MEMORY_PAIRS).exp()).add_(measured)
        self.ceiling.add_((self.share() - self.target).sign(), alpha=self.step_size).clamp_(min(_LOWEST, most), most)
