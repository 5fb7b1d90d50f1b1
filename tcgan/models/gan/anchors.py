"""Anchors: fakes that start from the code of a real image's sketch, and are asked to resemble that image."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.shape import ImageShape, colours_among
from tcgan.data.dataset import evenly_spaced
from tcgan.models.gan import projected
from tcgan.models.gan.ops import own_precision, pooled, repeated
from tcgan.models.gan.prior import FEWEST_IMAGES, THUMBNAIL_GAIN, Prior, principal_axes
from tcgan.system import device
from tcgan.training.batches import Batch, Batches

_PIXELS_A_CELL = 16  # as the backbone sees them
_COARSE_AXES = 16  # the finer features get the rest of a sketch's channels
_CODE_NOISE = 0.3
_MOST_CELLS_FITTED = 2**17
_FEWEST_FITTED = 32
_CELLS_A_PASS = 2**12
_COMPARED_SIDE = 16
_PIXEL_WEIGHT = 5
_FEATURE_WEIGHT = 3


class _Axes(nn.Module):
    """The main directions of one of the backbone's maps, scaled so that together they have unit variance."""

    mean: Tensor
    axes: Tensor

    def __init__(self, channels: int, count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("axes", torch.zeros(count, channels))

    def fit(self, features: Tensor) -> None:
        rows = features.flatten(0, -2)
        mean = rows.mean(dim=0)
        deviations, axes = principal_axes(rows - mean, len(self.axes))
        self.mean = mean.to(self.mean)
        self.axes = (axes / deviations.square().mean().sqrt().clamp(min=1e-6)).to(self.axes)

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) @ self.axes.t()).permute(0, 3, 1, 2)


class Sketcher(nn.Module):
    """Turns images into flat sketches on `grid`."""

    def __init__(self, grid: ImageShape, image_channels: int, precision: str) -> None:
        super().__init__()
        self.grid = grid
        self.precision = precision
        self.fine = _Axes(projected.FINE_CHANNELS, grid.channels - image_channels - _COARSE_AXES)
        self.coarse = _Axes(projected.LAST_CHANNELS, _COARSE_AXES)

    def _features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The backbone's maps (N, H, W, C) at the grid's size, and at half of that."""
        size = [_PIXELS_A_CELL * side for side in self.grid[:2]]
        with own_precision(images.device) as dtype:
            *_, fine, _, last = projected.feature_maps(images[:, : colours_among(images.shape[1])], size, dtype)
            coarse = F.layer_norm(last.permute(0, 2, 3, 1).float(), [projected.LAST_CHANNELS])
            return fine.permute(0, 2, 3, 1).float(), coarse

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        fine, coarse = self._features(images)
        with own_precision(images.device):
            enlarged = F.interpolate(self.coarse(coarse), self.grid[:2], mode="bilinear")
            planes = [THUMBNAIL_GAIN * pooled(images, self.grid[:2]), self.fine(fine), enlarged]
            return torch.cat(planes, dim=1).permute(0, 2, 3, 1).flatten(1)

    def _examples(self, batches: Batches, rows: np.ndarray) -> Iterator[Batch]:
        """These images and any mirror images, a pass at a time."""
        step = max(_CELLS_A_PASS // self.grid.area // batches.plain_views, 1)
        for start in range(0, len(rows), step):
            part = rows[start : start + step].repeat(batches.plain_views)
            yield batches.gather(part, np.arange(len(part)) % batches.plain_views)

    def _most_images(self, batches: Batches) -> int:
        return max(_MOST_CELLS_FITTED // self.grid.area // batches.plain_views, _FEWEST_FITTED)

    def fit_axes(self, batches: Batches) -> None:
        examples = self._examples(batches, evenly_spaced(batches.rows, self._most_images(batches)))
        with device.autocast(device.resolve_precision(self.precision)):
            passes = [[features.cpu() for features in self._features(batch.images)] for batch in examples]
        for axes, maps in zip((self.fine, self.coarse), zip(*passes, strict=True), strict=True):
            axes.fit(torch.cat(maps))

    def fit_prior(self, prior: Prior, batches: Batches) -> None:
        """Fit to a share of each class, so that a rare one in a large set still gets its own Gaussian."""
        members = batches.rows_by_class().values()
        share = max(self._most_images(batches) // len(members), FEWEST_IMAGES)
        rows = np.concatenate([evenly_spaced(own, share) for own in members])
        with device.autocast(device.resolve_precision(self.precision)):
            sketches = torch.cat([self(batch.images).cpu() for batch in self._examples(batches, rows)])
        prior.fit(sketches, torch.tensor(batches.all_labels[rows].repeat(batches.plain_views)), batches.plain_views)

    def latents_near(self, real: Batch, prior: Prior, z: Tensor) -> Tensor:
        """Move the part of each z that chooses the sketch close to a real image's code."""
        sketches = self(real.images)
        noise, rest = z.tensor_split([len(prior.basis)], dim=1)
        with own_precision(z.device):
            return torch.cat([prior.codes_near(sketches, real.labels, noise, _CODE_NOISE), rest], dim=1)


def anchored_part(batch: Batch) -> slice:
    """The rows whose fakes are anchored. The others are drawn from the prior, as samples will be."""
    return slice(-(-len(batch.labels) // 2))


def unlikeness(
    projection: projected.Projection, fake: Tensor, real: Tensor, fake_rows: Tensor, real_rows: Tensor
) -> Tensor:
    """How far fakes lie from their images, in small thumbnails and in the projection's rows."""
    with own_precision(fake.device):
        pixels = F.avg_pool2d(fake - real, max(min(real.shape[2:]) // _COMPARED_SIDE, 1)).abs().mean()
        # Each scale counts alike, whatever its size and its spread.
        scales = projection.scales_of(real_rows)
        sizes = tuple(scale.shape[1] for scale in scales)
        weights = repeated(tuple(_FEATURE_WEIGHT / len(sizes) / size for size in sizes), sizes, real.device)
        spreads = torch.cat([scale.std().expand(scale.shape[1]) for scale in scales]).clamp(min=1e-4)
        errors = (fake_rows - real_rows)[:, : sum(sizes)].abs().mean(dim=0, dtype=torch.float32)
        return torch.add(errors @ (weights / spreads), pixels, alpha=_PIXEL_WEIGHT)
