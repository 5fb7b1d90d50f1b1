"""Thumbnails that show an image's layout, and nothing of its exposure."""

from torch import Tensor
from torch.nn import functional as F

from tcgan.metrics.networks import Extractor

LAYOUTS = "layouts"
_LEAST_CONTRAST = 0.04  # keeps a nearly flat image from being amplified into noise


def normalised_thumbnails(images: Tensor, side: int) -> Tensor:
    """Reduce images (N, C, H, W) in [-1, 1] to rows (N, C·side²) without their brightness, contrast and tint.

    A collapsed class often still varies in those three.
    """
    planes = F.adaptive_avg_pool2d(images, side).flatten(2)
    centred = (planes - planes.mean(dim=2, keepdim=True)).flatten(1)
    return centred / (centred.std(dim=1, keepdim=True) + _LEAST_CONTRAST)


def layout_extractor() -> Extractor:
    """The features on which variety is measured wherever no network is named: normalised thumbnails of 16 px."""
    return Extractor(
        LAYOUTS, "none", 16, "area", lambda x: normalised_thumbnails(x.expand(-1, 3, -1, -1) / 127.5 - 1, 16)
    )
