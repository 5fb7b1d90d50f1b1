"""A Gaussian over sketches for each class, from which an anchored generator starts.

A sketch is a coarse grid that holds an image's thumbnail and the main directions of a pretrained network's features.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.shape import ImageShape

THUMBNAIL_GAIN = 4  # so that the thumbnail counts for about as much as the features
FEWEST_IMAGES = 5  # a Gaussian of fewer would give their sketches away
_EXAMPLES_FOR_HALF_TRUST = 50  # in a class's own covariance, rather than the one that all share
_SMALLEST_VARIANCE = 1e-6


def principal_axes(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The deviations (count,) and directions (count, D) of centred rows (N, D), with zeros where they have fewer."""
    is_wide = len(rows) < rows.shape[1]
    variances, vectors = torch.linalg.eigh((rows @ rows.t() if is_wide else rows.t() @ rows) / len(rows))
    variances = variances.flip(0)[:count]
    axes = vectors.flip(1)[:, :count].t()
    axes = F.normalize(axes @ rows) if is_wide else axes
    # An eigenvector's sign is arbitrary, and a run from --init must find the same ones again.
    axes = axes * axes.gather(1, axes.abs().argmax(dim=1, keepdim=True)).sign()
    is_real = variances > _SMALLEST_VARIANCE
    missing = count - len(axes)
    return F.pad((variances * is_real).sqrt(), [0, missing]), F.pad(axes * is_real[:, None], [0, 0, 0, missing])


class _ClassGaussians(nn.Module):
    """Each class's mean sketch, and the root of its covariance in the shared components, with that root's inverse."""

    means: Tensor
    roots: Tensor
    inverses: Tensor

    def __init__(self, classes: int, size: int, components: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(classes, size))
        self.register_buffer("roots", torch.eye(components).repeat(classes, 1, 1))
        self.register_buffer("inverses", self.roots.clone())


class Prior(nn.Module):
    """Maps standard normal codes to flat sketches, and back. It keeps only statistics of the images."""

    basis: Tensor  # orthogonal rows, each as long as its component's deviation

    def __init__(self, grid: ImageShape, components: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("basis", torch.zeros(components, math.prod(grid)))
        self.embedding = _ClassGaussians(max(classes, 1), math.prod(grid), components)

    def forward(self, codes: Tensor, labels: Tensor) -> Tensor:
        shared = (codes[:, None] @ self.embedding.roots[labels])[:, 0]
        return torch.addmm(self.embedding.means[labels], shared, self.basis)

    def codes_near(self, sketches: Tensor, labels: Tensor, noise: Tensor, deviation: float) -> Tensor:
        """Mix the sketches' codes with `noise`, so that the result is still standard normal."""
        variances = self.basis.square().sum(dim=1)
        shared = (sketches - self.embedding.means[labels]) @ self.basis.t() / variances.clamp(min=_SMALLEST_VARIANCE)
        codes = (shared[:, None] @ self.embedding.inverses[labels])[:, 0]
        return torch.add(deviation * noise, codes, alpha=math.sqrt(1 - deviation**2)).where(variances > 0, noise)

    def fit(self, sketches: Tensor, labels: Tensor, views: int) -> None:
        """Fit to flat sketches on the CPU, among which each image comes `views` times."""
        images = len(sketches) // views
        components = len(self.basis)
        members: Sequence[Tensor] = [(labels == label).nonzero()[:, 0] for label in range(len(self.embedding.means))]
        members = [rows if len(rows) >= FEWEST_IMAGES * views else rows[:0] for rows in members]
        overall = sketches.mean(dim=0) * (images >= FEWEST_IMAGES)
        means = torch.stack([sketches[rows].mean(dim=0) if len(rows) else overall for rows in members])
        residuals = sketches - means[labels]
        deviations, axes = principal_axes(residuals, components)
        # With a component for every image, a sample could be any one of them.
        deviations[images // 2 if images >= FEWEST_IMAGES else 0 :] = 0
        codes = (residuals @ axes.t() / deviations).where(deviations > 0, 0)

        shared = torch.eye(components)
        spreads = [codes[rows].t() @ codes[rows] + _EXAMPLES_FOR_HALF_TRUST * shared for rows in members]
        counts = torch.tensor([len(rows) + _EXAMPLES_FOR_HALF_TRUST for rows in members])
        variances, vectors = torch.linalg.eigh(torch.stack(spreads) / counts[:, None, None])
        roots = vectors * variances[:, None].sqrt() @ vectors.mT
        # In place, since the average of the weights keeps hold of these tensors.
        for kept, found in (
            (self.basis, deviations[:, None] * axes),
            (self.embedding.means, means),
            (self.embedding.roots, roots),
            (self.embedding.inverses, roots.inverse()),
        ):
            kept.copy_(found.to(kept))
