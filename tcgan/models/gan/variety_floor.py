"""A floor under variety: fakes of one class are pushed apart where they lie closer than its real images do."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.data.dataset import evenly_spaced
from tcgan.metrics.thumbnails import normalised_thumbnails
from tcgan.models.gan.ops import own_precision, pooled
from tcgan.training.batches import Batches

_THUMBNAIL = 8
_CLOSER_PAIRS = 0.25  # the share of a class's real pairs that lie below its floor
_MOST_FITTED = 64  # images a class
_SMALLEST_DISTANCE = 1e-3


def _layouts(images: Tensor) -> Tensor:
    return normalised_thumbnails(pooled(images.float(), [_THUMBNAIL] * 2), _THUMBNAIL)


class VarietyFloor(nn.Module):
    """Without labels, all images are one class."""

    floors: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("floors", torch.zeros(max(classes, 1)))

    def fit(self, batches: Batches) -> None:
        for label, members in batches.rows_by_class().items():
            rows = evenly_spaced(members, _MOST_FITTED)
            if len(rows) > 1:
                layouts = _layouts(batches.gather(rows, np.zeros_like(rows)).images).cpu()
                self.floors[label] = F.pdist(layouts).quantile(_CLOSER_PAIRS)

    def forward(self, fakes: Tensor, labels: Tensor) -> Tensor:
        """How far pairs of classmates fall short of their floor, on average: 1 if they are all alike."""
        with own_precision(fakes.device):
            layouts = _layouts(fakes)
            squares = (layouts[:, None] - layouts).square().sum(dim=2)
            distances = (squares + _SMALLEST_DISTANCE**2).sqrt()
            shortfalls = F.relu(1 - distances / self.floors[labels].clamp(min=_SMALLEST_DISTANCE))
            pairs = (labels[:, None] == labels).triu(1)
            return (shortfalls * pairs).sum() / pairs.sum().clamp(min=1)
